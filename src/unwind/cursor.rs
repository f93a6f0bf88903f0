//! A position in a stack: the registers of one frame, as far as they are known.

use crate::arch::abi::{FP, PC, SP};

/// The values of the general registers by their DWARF numbers, where they are known.
pub type Known = [Option<u64>; PC + 1];

/// One frame's registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cursor {
    pub registers: Known,
    /// The frame stands at an arbitrary instruction, rather than at the return address of a call.
    pub interrupted: bool,
}

/// What lies beyond a frame.
#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    Caller(Cursor),
    /// Some frames cannot be found, and this one follows them.
    Gap(Cursor),
    /// The frame is the outermost.
    End,
    /// The caller cannot be found.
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
        let mut registers = Known::default();
        (registers[PC], registers[SP], registers[FP]) = (Some(pc), Some(sp), fp);
        Cursor { registers, interrupted: false }
    }

    pub fn pc(&self) -> u64 {
        self.registers[PC].unwrap_or(0)
    }

    pub fn sp(&self) -> u64 {
        self.registers[SP].unwrap_or(0)
    }

    pub fn fp(&self) -> Option<u64> {
        self.registers[FP]
    }

    /// An address inside the instruction that the frame is running. A call may be the last of its function, so that
    /// its return address belongs to the next.
    pub fn inside(&self) -> u64 {
        self.pc().wrapping_sub(u64::from(!self.interrupted))
    }
}
