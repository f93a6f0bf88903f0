//! Finding where the signal handlers that a thread is running will return to.
//!
//! The kernel keeps no list of them, so the stack is searched for the shape of its `rt_sigframe`. A detour's frame
//! is found by its mark, and counts as one too.

use super::detour_frame::{DetourFrame, MARK};
use super::registers::USER_CODE_SEGMENT;
use crate::os::memory::Memory;

/// How far above the stack pointer a frame is looked for. A handler seldom uses a tenth of this.
const DEPTH: usize = 32 << 10;
const MOST_STACKS: usize = 4;

// Words from the start of a frame.
const FLAGS: usize = 1;
const LINK: usize = 2;
const SP: usize = 21;
const PC: usize = 22;
const SEGMENTS: usize = 24;
const FLOAT_STATE: usize = 29;

/// A saved instruction pointer and where it is kept.
pub struct SavedPc {
    pub at: u64,
    pub pc: u64,
    /// The stack pointer that goes with it, unless it is a detour's.
    pub sp: Option<u64>,
}

/// The frames above `sp`, and above the stack pointers saved in them, since a handler may run on a stack of its own.
pub fn saved_pcs(sp: u64, memory: Memory) -> Vec<SavedPc> {
    let mut found = Vec::new();
    // At `sigreturn` the frame's first word has already been popped.
    let mut stacks = vec![sp.wrapping_sub(8) & !7];
    for index in 0..MOST_STACKS {
        let Some(&base) = stacks.get(index) else { break };
        let searched = base..base.saturating_add(DEPTH as u64);
        let words = memory.words(base, DEPTH / 8);
        for (at, pair) in (base..).step_by(8).zip(words.windows(2)) {
            let (mark, is_near) =
                (pair[1].wrapping_sub(MARK.wrapping_add(at + 8)), at < sp + size_of::<DetourFrame>() as u64);
            if at >= sp && (mark == 0 || mark == 1 && is_near) {
                found.push(SavedPc { at, pc: pair[0], sp: None });
            }
        }
        for (offset, frame) in words.windows(FLOAT_STATE + 1).enumerate() {
            let start = base + 8 * offset as u64;
            let is_frame = frame[SEGMENTS] & 0xffff_ffff_ffff == USER_CODE_SEGMENT
                && frame[FLAGS] < 8
                && frame[LINK] == 0
                && frame[FLOAT_STATE].wrapping_sub(start) < 1024;
            if is_frame {
                found.push(SavedPc { at: start + 8 * PC as u64, pc: frame[PC], sp: Some(frame[SP]) });
                if !searched.contains(&frame[SP]) {
                    stacks.push(frame[SP] & !7);
                }
            }
        }
    }
    found
}
