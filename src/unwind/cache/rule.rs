//! The rules that lead from a frame to its caller with nothing but the stack pointer, the frame pointer and the stack.

/// The registers of a frame that a rule can use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    pub pc: u64,
    pub sp: u64,
    /// This is [`Position::UNKNOWN`] if it could not be found.
    pub fp: u64,
    /// The frame stands at an arbitrary instruction, rather than at the return address of a call.
    pub interrupted: bool,
}

impl Position {
    /// A walk reads only aligned words, so it fails at any rule that goes through this odd value.
    pub const UNKNOWN: u64 = 1;
}

/// The value that a [`Source`] starts from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Base {
    StackPointer = 0,
    FramePointer = 1,
    /// The caller's stack pointer, which a rule works out first.
    Caller = 2,
    Zero = 3,
}

/// A base plus an offset, or the word at that address. The offset is in the high bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Source(pub u32);

impl Source {
    const LOADS: u32 = 4;
    const OFFSET_SHIFT: u32 = 3;
    pub const ZERO: Source = Source::sum(Base::Zero, 0);
    pub const UNKNOWN: Source = Source::sum(Base::Zero, Position::UNKNOWN as i32);

    /// The offset must fit in 29 bits.
    pub const fn sum(base: Base, offset: i32) -> Source {
        Source((offset as u32) << Self::OFFSET_SHIFT | base as u32)
    }

    pub const fn word_at(base: Base, offset: i32) -> Source {
        Source(Source::sum(base, offset).0 | Self::LOADS)
    }

    #[inline(always)]
    pub fn value(self, at: Position, caller: u64, load: &mut impl FnMut(u64) -> Option<u64>) -> Option<u64> {
        let base = match self.0 & 3 {
            0 => at.sp,
            1 => at.fp,
            2 => caller,
            _ => 0,
        };
        let sum = base.wrapping_add_signed((self.0 as i32 >> Self::OFFSET_SHIFT).into());
        if self.0 & Self::LOADS == 0 { Some(sum) } else { load(sum) }
    }
}

/// Where the caller's registers are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rule {
    pub sp: Source,
    pub pc: Source,
    pub fp: Source,
    /// The caller did not make a call: a signal interrupted it.
    pub interrupts: bool,
}

impl Rule {
    #[inline(always)]
    pub fn caller(self, at: Position, load: &mut impl FnMut(u64) -> Option<u64>) -> Option<Position> {
        let sp = self.sp.value(at, 0, load)?;
        let (pc, fp) = (self.pc.value(at, sp, load)?, self.fp.value(at, sp, load)?);
        Some(Position { pc, sp, fp, interrupted: self.interrupts })
    }
}
