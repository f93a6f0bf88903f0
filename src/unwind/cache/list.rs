//! The linked list in which an interpreter keeps the frames that a thread is running.
//!
//! Each call of the interpreter's native function runs some of those frames, and leaves a mark in its own native frame.
//! The address of that mark, the *anchor*, says where among the native frames they belong.

/// No call is taken to run more frames than this.
const MAX_FRAMES: u32 = 1 << 20;

/// The offsets of a list's members.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrameList {
    /// The member of a thread's state that leads to its innermost call.
    pub head: u16,
    pub marks: Marks,
    /// The members of a frame: its caller, its code, and the instruction of that code which it is running.
    pub previous: u16,
    pub code: u16,
    pub instruction: u16,
    /// The byte in a frame that tells whether a call's frames end there, and the value with which it says so.
    pub tag: u16,
    pub last_tag: u8,
}

/// What each call keeps in its native frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Marks {
    /// A record that points to the call's innermost frame and to the next record. The call's last frame is tagged.
    Records { frame: u16, next: u16 },
    /// A tagged dummy frame, which follows the call's real ones. With a `holder`, the thread's state points to a
    /// structure, and that has the innermost frame at this offset.
    Dummies { holder: Option<u16> },
}

impl FrameList {
    /// What [`FrameList::call`] takes for the innermost call of the thread whose state is at `state`.
    #[inline(always)]
    pub fn first(&self, state: u64, load: &mut impl FnMut(u64) -> Option<u64>) -> Option<u64> {
        let head = load(member(state, self.head))?;
        match self.marks {
            Marks::Dummies { holder: Some(frame) } => load(member(head, frame)),
            _ => Some(head),
        }
    }

    /// Shows `visit` the address of each frame of one call, innermost first. Gives the call's anchor, and the `start` of
    /// the next call, which is zero after the last.
    #[inline(always)]
    pub fn call<M>(
        &self,
        start: u64,
        memory: &mut M,
        load: impl Fn(&mut M, u64) -> Option<u64>,
        mut visit: impl FnMut(&mut M, u64) -> Option<()>,
    ) -> Option<(u64, u64)> {
        let mut frame = match self.marks {
            Marks::Records { frame, .. } => load(memory, member(start, frame))?,
            Marks::Dummies { .. } => start,
        };
        for _ in 0..MAX_FRAMES {
            let tag = member(frame, self.tag);
            let is_tagged = (load(memory, tag & !7)? >> (tag % 8 * 8)) as u8 == self.last_tag;
            let previous = load(memory, member(frame, self.previous))?;
            if is_tagged && matches!(self.marks, Marks::Dummies { .. }) {
                return Some((frame, previous));
            }
            visit(memory, frame)?;
            if let (true, Marks::Records { next, .. }) = (is_tagged, self.marks) {
                return Some((start, load(memory, member(start, next))?));
            }
            frame = previous;
        }
        None
    }

    /// The addresses of the code and the instruction that the frame at `frame` is running.
    #[inline(always)]
    pub fn running(&self, frame: u64, load: &mut impl FnMut(u64) -> Option<u64>) -> Option<(u64, u64)> {
        // The low bits of a reference may hold flags.
        Some((load(member(frame, self.code))? & !7, load(member(frame, self.instruction))?))
    }

    pub fn to_words(self) -> [u64; 2] {
        let (form, first, second) = match self.marks {
            Marks::Records { frame, next } => (0, frame, next),
            Marks::Dummies { holder } => (1 + u16::from(holder.is_some()), holder.unwrap_or(0), 0),
        };
        let pack = |parts: [u16; 4]| parts.iter().rfold(0, |word, &part| word << 16 | u64::from(part));
        let kinds = form << 8 | u16::from(self.last_tag);
        [pack([self.head, first, second, kinds]), pack([self.previous, self.code, self.instruction, self.tag])]
    }

    #[inline(always)]
    pub fn from_words(words: [u64; 2]) -> FrameList {
        let unpack = |word: u64| [word as u16, (word >> 16) as u16, (word >> 32) as u16, (word >> 48) as u16];
        let ([head, first, second, kinds], [previous, code, instruction, tag]) = (unpack(words[0]), unpack(words[1]));
        let marks = match kinds >> 8 {
            0 => Marks::Records { frame: first, next: second },
            form => Marks::Dummies { holder: (form == 2).then_some(first) },
        };
        FrameList { head, marks, previous, code, instruction, tag, last_tag: kinds as u8 }
    }
}

#[inline(always)]
fn member(structure: u64, offset: u16) -> u64 {
    structure.wrapping_add(offset.into())
}
