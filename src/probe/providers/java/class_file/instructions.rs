//! The lengths of instructions, and where they keep the offsets of their branches.

use super::Cursor;

pub const NOP: u8 = 0x00;
pub const ASTORE: u8 = 0x3a;
const ASTORE_0: u8 = 0x4b;
const IINC: u8 = 0x84;
const TABLESWITCH: u8 = 0xaa;
const LOOKUPSWITCH: u8 = 0xab;
pub const INVOKESPECIAL: u8 = 0xb7;
pub const NEW: u8 = 0xbb;
pub const WIDE: u8 = 0xc4;

pub struct Instruction<'a> {
    pub offset: usize,
    pub bytes: &'a [u8],
}

/// Where the operands of a switch at `offset` begin within it: at the next multiple of four.
fn switch_operands(offset: usize) -> usize {
    4 - offset % 4
}

fn length(code: &[u8], offset: usize) -> Option<usize> {
    let switch = || code.get(offset + switch_operands(offset) + 4..).map(Cursor);
    Some(match *code.get(offset)? {
        0x10 | 0x12 | 0x15..=0x19 | 0x36..=ASTORE | 0xa9 | 0xbc => 2,
        0x11 | 0x13 | 0x14 | IINC | 0x99..=0xa8 | 0xb2..=0xb8 | NEW | 0xbd | 0xc0 | 0xc1 | 0xc6 | 0xc7 => 3,
        0xc5 => 4,
        0xb9 | 0xba | 0xc8 | 0xc9 => 5,
        WIDE if code.get(offset + 1) == Some(&IINC) => 6,
        WIDE => 4,
        TABLESWITCH => {
            let mut operands = switch()?;
            let (low, high) = (operands.u32()?, operands.u32()?);
            switch_operands(offset) + 16 + 4 * high.wrapping_sub(low) as usize
        }
        LOOKUPSWITCH => switch_operands(offset) + 8 + 8 * switch()?.u32()? as usize,
        0xca.. => return None,
        _ => 1,
    })
}

pub fn decode(code: &[u8]) -> Option<Vec<Instruction<'_>>> {
    let (mut all, mut offset) = (Vec::new(), 0);
    while offset < code.len() {
        let bytes = code.get(offset..offset + length(code, offset)?)?;
        all.push(Instruction { offset, bytes });
        offset += bytes.len();
    }
    Some(all)
}

impl Instruction<'_> {
    pub fn is_return(&self) -> bool {
        matches!(self.bytes[0], 0xac..=0xb1)
    }

    /// Whether it stores anything in the first local variable.
    pub fn overwrites_receiver(&self) -> bool {
        matches!(self.bytes, [0x3b | 0x3f | 0x43 | 0x47 | ASTORE_0] | [0x36..=ASTORE, 0] | [WIDE, 0x36..=ASTORE, 0, 0])
    }

    /// The place and the size of each of its branches.
    fn branches(&self) -> Vec<(usize, usize)> {
        let (first, end) = (switch_operands(self.offset), self.bytes.len());
        let cases = |step| [first].into_iter().chain((first + 12..end).step_by(step)).map(|at| (at, 4)).collect();
        match self.bytes[0] {
            0x99..=0xa8 | 0xc6 | 0xc7 => vec![(1, 2)],
            0xc8 | 0xc9 => vec![(1, 4)],
            TABLESWITCH => cases(4),
            LOOKUPSWITCH => cases(8),
            _ => Vec::new(),
        }
    }

    /// Appends it to `code`, where it must have the same offset modulo four. `moved` gives the new offset of an old one.
    /// Fails if a branch can no longer reach.
    pub fn copy(&self, code: &mut Vec<u8>, moved: impl Fn(usize) -> Option<usize>) -> Option<()> {
        let start = code.len();
        code.extend(self.bytes);
        for (at, size) in self.branches() {
            let mut old = Cursor(&self.bytes[at..]);
            let old = if size == 2 { old.u16()? as i16 as isize } else { old.u32()? as i32 as isize };
            let new = moved(self.offset.checked_add_signed(old)?)? as i32 - start as i32;
            (size == 4 || i16::try_from(new).is_ok()).then_some(())?;
            code[start + at..][..size].copy_from_slice(&new.to_be_bytes()[4 - size..]);
        }
        Some(())
    }
}
