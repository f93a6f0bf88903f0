//! Finds every call of a few functions, without decoding the file.
//!
//! Any four bytes of code may be a displacement or an address. Those that would lead to one of the functions are checked
//! by decoding the function that holds them.

use hashbrown::HashMap;

use super::calls::passing;
use super::indirect::mention;
use super::{Code, direct_target};
use crate::address::{FileAddress, Point};

/// A call of a function, or a jump to it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Call {
    /// Where control is certain to pass to the function.
    pub point: Point,
    /// Whether the stack then lacks the return address that the function will find there.
    pub pushes_return: bool,
    /// The instruction after it.
    pub next: FileAddress,
}

impl Code<'_> {
    /// The calls and jumps to each of `functions`, which only this file can name. One that may also be reached through a
    /// pointer, or from code that cannot be decoded, is left out.
    pub fn callers(&self, functions: &[FileAddress]) -> HashMap<FileAddress, Vec<Call>> {
        let mut callers: HashMap<_, _> = functions.iter().map(|&start| (start, Vec::new())).collect();
        let (Some(&first), Some(&last)) = (functions.iter().min(), functions.iter().max()) else { return callers };
        let guesses = self.elf.scan_code(3, |start, block, guesses| {
            for (bytes, offset) in block.windows(4).zip(0..) {
                let value = i32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]) as u64;
                for target in [start + offset + 4 + value, FileAddress(value)] {
                    if (first..=last).contains(&target) && callers.contains_key(&target) {
                        guesses.push((start + offset, target));
                    }
                }
            }
        });
        for (at, target) in guesses {
            let Some(function) = self.function_at(at) else { continue };
            match function.holding(at) {
                Some(call) if direct_target(call) == Some(target) => {
                    let call = Call {
                        point: passing(call),
                        pushes_return: call.is_call_near(),
                        next: FileAddress(call.next_ip()),
                    };
                    callers.entry(target).and_modify(|calls| calls.push(call));
                }
                Some(other) if mention(other) != Some(target) => {}
                _ => _ = callers.remove(&target),
            }
        }
        // The offset table of a file that is not position-independent needs no relocations.
        let table = self.elf.section(".got").map_or(&[][..], |section| section.data.as_chunks().0);
        let relocated = self.elf.code_pointers().iter().map(|&(_, target)| target);
        for target in relocated.chain(table.iter().map(|&word| FileAddress(u64::from_le_bytes(word)))) {
            callers.remove(&target);
        }
        callers.values_mut().for_each(Vec::dedup);
        callers
    }
}
