//! A stopped thread's registers, and what they mean at a system call. Only this folder can name one of them.

use nix::errno::Errno;
use nix::sys::ptrace::{getregset, regset::NT_PRFPREG};

use super::abi::{FIRST_VECTOR, THREAD_POINTER};
pub use super::abi::{General, PC};
pub use super::calls::ARGUMENTS as SYSCALL_ARGUMENTS;
pub use super::detour_frame::RED_ZONE;
use crate::os::memory::Memory;
use crate::os::ptrace::Stopped;
use crate::procfs;

/// The one-byte `int3`; the trap leaves the instruction pointer after it.
pub const BREAKPOINT: [u8; 1] = [0xcc];
pub const SYSCALL: [u8; 2] = [0x0f, 0x05];

/// Results with which the kernel asks for a system call to be run again. They never reach the program.
pub const RESTART_UNLESS_HANDLED: i64 = -514;
const RESTART_FROM_BLOCK: i64 = -516;
/// These two can outlast a handler: the first if that has `SA_RESTART`, and the second always.
const RESTARTS_AFTER_HANDLER: [i64; 2] = [-512, -513];
const RESTARTS: [i64; 4] =
    [RESTARTS_AFTER_HANDLER[0], RESTARTS_AFTER_HANDLER[1], RESTART_UNLESS_HANDLED, RESTART_FROM_BLOCK];

/// The zero flag and the sign flag, which no comparison leaves set together.
const MARK: u64 = 0xc0;

pub const USER_CODE_SEGMENT: u64 = 0x33;
/// Why a program that keeps something of its own in [`Registers::slot_base`] cannot have jumps.
pub const SLOT_REGISTER_OBJECTION: &str = "it uses the gs register, which the jump engine needs";

macro_rules! registers {
    ($($name:ident)*) => {
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct Registers {
            $(pub(super) $name: u64,)*
        }

        impl Stopped {
            pub fn registers(&self) -> nix::Result<Registers> {
                let pete::Registers { $($name),* } = self.tracee().registers().map_err(|_| Errno::ESRCH)?;
                Ok(Registers { $($name),* })
            }

            pub fn set_registers(&self, &Registers { $($name),* }: &Registers) -> nix::Result<()> {
                self.tracee().set_registers(pete::Registers { $($name),* }).map_err(|_| Errno::ESRCH)
            }
        }
    };
}

registers!(r15 r14 r13 r12 rbp rbx r11 r10 r9 r8 rax rcx rdx rsi rdi orig_rax rip cs eflags rsp ss fs_base gs_base ds es fs gs);

impl Stopped {
    fn tracee(&self) -> pete::Tracee {
        pete::Tracee::new(self.pid(), None, pete::Stop::Attach)
    }

    /// The thread pointer, or the low half of the vector register with this DWARF number.
    pub fn other_register(&self, number: u8) -> Option<u64> {
        if number == THREAD_POINTER {
            return Some(self.registers().ok()?.fs_base);
        }
        let all = getregset::<NT_PRFPREG>(self.pid()).ok()?;
        let &[low, high, ..] = all.xmm_space.as_chunks::<4>().0.get(usize::from(number.checked_sub(FIRST_VECTOR)?))?;
        Some(u64::from(low) | u64::from(high) << 32)
    }
}

impl Registers {
    pub fn pc(&self) -> u64 {
        self.rip
    }

    pub fn set_pc(&mut self, pc: u64) {
        self.rip = pc;
    }

    pub fn sp(&self) -> u64 {
        self.rsp
    }

    /// Where the agent looks for the thread's slot. The gs base serves, since later threads reuse fs bases.
    pub fn slot_base(&self) -> u64 {
        self.gs_base
    }

    pub fn thread_pointer(&self) -> u64 {
        self.fs_base
    }

    pub fn set_slot_base(&mut self, base: u64) {
        self.gs_base = base;
    }

    pub fn general(&self) -> General {
        let Registers { rax, rdx, rcx, rbx, rsi, rdi, rbp, rsp, r8, r9, r10, r11, r12, r13, r14, r15, rip, .. } = *self;
        [rax, rdx, rcx, rbx, rsi, rdi, rbp, rsp, r8, r9, r10, r11, r12, r13, r14, r15, rip]
    }

    pub fn set_general(&mut self, general: General) {
        let Registers { rax, rdx, rcx, rbx, rsi, rdi, rbp, rsp, r8, r9, r10, r11, r12, r13, r14, r15, rip, .. } = self;
        [*rax, *rdx, *rcx, *rbx, *rsi, *rdi, *rbp, *rsp, *r8, *r9, *r10, *r11, *r12, *r13, *r14, *r15, *rip] = general;
    }

    pub fn is_64_bit(&self) -> bool {
        self.cs == USER_CODE_SEGMENT
    }

    /// Where the breakpoint is, if the thread has just run one.
    pub fn breakpoint_address(&self) -> u64 {
        self.rip.wrapping_sub(BREAKPOINT.len() as u64)
    }

    /// The system call that the thread is in or is just leaving.
    pub fn syscall(&self) -> Option<i64> {
        Some(self.orig_rax as i64).filter(|&number| number >= 0)
    }

    pub(super) fn syscall_argument(&mut self, index: usize) -> &mut u64 {
        let Registers { rdi, rsi, rdx, r10, r8, r9, .. } = self;
        [rdi, rsi, rdx, r10, r8, r9].into_iter().nth(index).expect("a system call has six arguments")
    }

    pub fn syscall_result(&self) -> i64 {
        self.rax as i64
    }

    pub fn set_syscall_result(&mut self, result: i64) {
        self.rax = result as u64;
    }

    /// Whether a system-call stop could be at the call's entry. Every call is entered with this result, and few leave
    /// with it.
    pub fn may_be_entering_syscall(&self) -> bool {
        self.syscall_result() == -i64::from(libc::ENOSYS)
    }

    /// Makes the kernel take the thread to be in no system call, so that it restarts none.
    pub fn leave_syscall(&mut self) {
        self.orig_rax = u64::MAX;
    }

    /// Whether the kernel will run the thread's system call again, unless a signal handler comes first.
    pub fn will_restart(&self) -> bool {
        self.syscall().is_some() && RESTARTS.contains(&self.syscall_result())
    }

    /// Marks the system call that is about to run again, to tell it from any later one. Whatever looks at its result
    /// overwrites the mark.
    pub fn mark(&mut self) {
        self.eflags |= MARK;
    }

    pub fn is_marked(&self) -> bool {
        self.eflags & MARK == MARK
    }

    /// Whether the kernel has already taken the thread back to a system call, to run it again.
    pub fn is_rewound(&self) -> bool {
        self.rcx == self.rip.wrapping_add(SYSCALL.len() as u64) && self.syscall().is_some()
    }

    /// Whether the kernel may run the thread's system call again even after a signal handler.
    pub fn may_restart_after_handler(&self) -> bool {
        self.syscall().is_some() && RESTARTS_AFTER_HANDLER.contains(&self.syscall_result())
    }

    /// Whether the thread's system call has a 64-bit number. `int $0x80` takes those of the 32-bit interface.
    pub fn is_native_syscall(&self, memory: Memory) -> bool {
        // Only that instruction leaves `rcx` alone, so memory need hardly ever be read.
        self.rcx == self.rip || memory.bytes(self.rip.wrapping_sub(2)) != Some([0xcd, 0x80])
    }

    /// The registers as a stop at its entry shows them, for a thread that stands at a system call.
    pub fn past_syscall(self) -> Registers {
        Registers { rip: self.rip + SYSCALL.len() as u64, orig_rax: self.rax, ..self }
    }

    /// The registers of a thread that has just left call `number`, from those that the hook after it has saved.
    pub fn after_syscall(general: &General, number: i64) -> Registers {
        let [rax, rdx, rcx, rbx, rsi, rdi, rbp, rsp, r8, r9, r10, r11, r12, r13, r14, r15, rip] = *general;
        // The processor has copied the flags to `r11`.
        let (orig_rax, eflags, rest) = (number as u64, r11, Registers::default());
        Registers {
            rax,
            rdx,
            rcx,
            rbx,
            rsi,
            rdi,
            rbp,
            rsp,
            r8,
            r9,
            r10,
            r11,
            r12,
            r13,
            r14,
            r15,
            rip,
            orig_rax,
            eflags,
            ..rest
        }
    }

    /// Takes the thread back to `earlier`, which [`Self::after_syscall`] has given.
    pub fn go_back_to(&mut self, earlier: Registers) {
        const ARITHMETIC_AND_DIRECTION: u64 = 0xcd5;
        let eflags = self.eflags & !ARITHMETIC_AND_DIRECTION | earlier.eflags & ARITHMETIC_AND_DIRECTION;
        let Registers { cs, ss, fs_base, gs_base, ds, es, fs, gs, .. } = *self;
        *self = Registers { eflags, cs, ss, fs_base, gs_base, ds, es, fs, gs, ..earlier };
    }

    /// The registers with which the thread next runs its own code, if no signal comes.
    pub fn on_return(mut self) -> Registers {
        if self.will_restart() {
            let from_block = self.syscall_result() == RESTART_FROM_BLOCK;
            self.rax = if from_block { libc::SYS_restart_syscall as u64 } else { self.orig_rax };
            self.rip -= SYSCALL.len() as u64;
            self.leave_syscall();
        }
        self
    }

    /// The `CLONE_*` flags of the thread's system call, if that is one which makes a child.
    pub fn clone_flags(&self, memory: Memory) -> Option<i32> {
        match self.syscall()? {
            libc::SYS_fork => Some(0),
            libc::SYS_vfork => Some(libc::CLONE_VM | libc::CLONE_VFORK),
            libc::SYS_clone => Some(self.rdi as i32),
            libc::SYS_clone3 => memory.word(self.rdi).map(|flags| flags as i32),
            _ => None,
        }
    }

    /// Does an `rdtsc` or `rdtscp` for a thread that has forbidden itself those. Returns whether it stood at one.
    pub fn read_counter(&mut self, memory: Memory) -> bool {
        match memory.bytes(self.rip) {
            Some([0x0f, 0x31, _]) => self.rip += 2,
            Some([0x0f, 0x01, 0xf9]) => (self.rip, self.rcx) = (self.rip + 3, 0),
            _ => return false,
        }
        // SAFETY: reads a counter.
        let counter = unsafe { std::arch::x86_64::_rdtsc() };
        (self.rdx, self.rax) = (counter >> 32, counter & u64::from(u32::MAX));
        true
    }

    /// Whether the instruction at the program counter has been begun, as one has that took a page fault.
    pub fn is_resuming(&self) -> bool {
        const RESUME_FLAG: u64 = 1 << 16;
        self.eflags & RESUME_FLAG != 0
    }

    /// Whether the thread is one of the kernel's `io_uring` workers, which never run in user space.
    pub fn is_kernel_worker(&self) -> bool {
        self.rip == 0 && self.rsp == 0
    }
}

/// Whether the thread sleeps in a system call that makes a child, as a parent does in `vfork`.
pub fn awaits_child(tid: i32) -> bool {
    matches!(procfs::sleeps_in(tid), Some(libc::SYS_vfork | libc::SYS_clone | libc::SYS_clone3))
}

/// Where a thread inside a restartable sequence must go before it runs anywhere else; the kernel would send it there.
pub fn rseq_abort(rseq: u64, pc: u64, memory: Memory) -> Option<u64> {
    let [_, start, length, abort] = memory.words(memory.word(rseq + 8)?, 4)[..] else { return None };
    (pc.wrapping_sub(start) < length).then_some(abort)
}
