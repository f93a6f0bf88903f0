//! The frame with which the helper sends a thread on a *detour*: a call of a function in one of rdtrace's libraries,
//! after which the thread carries on from where it was. The libraries include this file.

/// Memory below the stack pointer that leaf functions use.
pub const RED_ZONE: u64 = 128;

/// It lies just below the red zone, and the thread's stack pointer points to it.
#[repr(C)]
pub struct DetourFrame {
    pub function: u64,
    /// The thread's own signal mask. It sets out with nearly every signal blocked.
    pub mask: u64,
    /// What a signal handler does to the system call at `pc`: one of the three values below.
    pub on_signal: u64,
    pub rax: u64,
    /// `rcx`, `rdx`, `rsi`, `rdi`, `r8` to `r11`, and the flags.
    pub others: [u64; 9],
    pub pc: u64,
    /// [`MARK`] plus its own address, by which `pc` is found when the code there is about to move. The thread adds one
    /// more as it starts to pop the frame, so that what it leaves on the stack is not taken for a live one.
    pub mark: u64,
}

/// The thread was in no call.
pub const NO_CALL: u64 = 0;
pub const INTERRUPTS: u64 = 1;
pub const INTERRUPTS_WITHOUT_SA_RESTART: u64 = 2;

pub const MARK: u64 = 0x7264_9e31_d37a_0000;
