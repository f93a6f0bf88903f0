//! A position in a stack: the registers of one frame, as far as they are known.

use super::Reader;

// DWARF's numbers.
pub const RBX: usize = 3;
pub const RBP: usize = 6;
pub const RSP: usize = 7;
pub const R13: usize = 13;
pub const RIP: usize = 16;
/// What the System V ABI has a function preserve.
pub const CALLEE_SAVED: [usize; 6] = [RBX, RBP, 12, R13, 14, 15];

/// One frame's registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cursor {
    /// By DWARF number.
    pub registers: [Option<u64>; 17],
    /// The frame stands at an arbitrary instruction, rather than at the return address of a call.
    pub interrupted: bool,
}

/// What lies beyond a frame.
#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    Caller(Cursor),
    /// Some frames that cannot be found, and then this one.
    Gap(Cursor),
    /// Nothing: the frame is the outermost.
    End,
    Lost,
}

impl From<Option<Cursor>> for Step {
    fn from(caller: Option<Cursor>) -> Step {
        caller.map_or(Step::Lost, Step::Caller)
    }
}

impl Cursor {
    /// A frame that is in a call, of which nothing more is known.
    pub fn new(pc: u64, sp: u64, fp: Option<u64>) -> Cursor {
        let mut registers = [None; 17];
        (registers[RIP], registers[RSP], registers[RBP]) = (Some(pc), Some(sp), fp);
        Cursor { registers, interrupted: false }
    }

    pub fn pc(&self) -> u64 {
        self.registers[RIP].unwrap_or(0)
    }

    pub fn sp(&self) -> u64 {
        self.registers[RSP].unwrap_or(0)
    }

    pub fn fp(&self) -> Option<u64> {
        self.registers[RBP]
    }

    /// An address inside the instruction that the frame is running. A call may be the last of its function, so that
    /// its return address belongs to the next.
    pub fn inside(&self) -> u64 {
        self.pc().wrapping_sub(u64::from(!self.interrupted))
    }

    /// The caller of a frame that ends at `end` with a saved frame pointer and a return address.
    pub fn above(reader: &Reader, end: u64) -> Option<Cursor> {
        Some(Cursor::new(reader.word(end.wrapping_sub(8))?, end, reader.word(end.wrapping_sub(16))))
    }

    /// The caller, if this frame keeps a frame pointer.
    pub fn by_frame_pointer(&self, reader: &Reader) -> Option<Cursor> {
        Cursor::above(reader, self.fp().filter(|&fp| fp >= self.sp() && fp % 8 == 0)?.checked_add(16)?)
    }

    /// The interrupted frame, if this one is about to call `rt_sigreturn` and so has a `ucontext_t` on top.
    pub fn by_signal_context(&self, reader: &Reader) -> Option<Cursor> {
        use libc::{REG_R8, REG_RAX, REG_RBP, REG_RBX, REG_RCX, REG_RDI, REG_RDX, REG_RIP, REG_RSI, REG_RSP};
        const SIGRETURN: [u8; 9] = [0x48, 0xc7, 0xc0, 15, 0, 0, 0, 0x0f, 0x05];
        if reader.array(self.pc())? != SIGRETURN {
            return None;
        }
        let context = self.sp().wrapping_add(std::mem::offset_of!(libc::ucontext_t, uc_mcontext) as u64);
        let low = [REG_RAX, REG_RDX, REG_RCX, REG_RBX, REG_RSI, REG_RDI, REG_RBP, REG_RSP];
        let mut slots = low.into_iter().chain(REG_R8..REG_R8 + 8).chain([REG_RIP]);
        let registers = std::array::from_fn(|_| reader.word(context.wrapping_add(slots.next()? as u64 * 8)));
        Some(Cursor { registers, interrupted: true })
    }
}
