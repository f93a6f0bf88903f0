//! Unwinding Go, whose linker writes no `.eh_frame`, by the frame sizes in the runtime's own function table.

use super::{Cursor, Reader, Step};
use crate::address::FileAddress;
use crate::arch::unwind::{caller_in_go, caller_of_linked};
use crate::elf::Elf;

/// Functions that start the thread's own stack afresh.
const OUTERMOST: [&str; 3] = ["runtime.mcall", "runtime.morestack", "runtime.clone"];
/// Functions that a signal handler makes a goroutine call, wherever it stands.
const INJECTED: [&str; 3] = ["runtime.asyncPreempt", "runtime.sigpanic", "runtime.sigpanic0"];

/// How to find the caller at one address.
pub enum Rule {
    /// The return address lies so many bytes above the stack pointer.
    Sized {
        size: u64,
        injected: bool,
    },
    /// The function may be on another stack than its caller.
    Borrowing {
        has_frame: bool,
    },
    Outermost,
}

impl Rule {
    pub fn find(elf: &Elf, address: FileAddress) -> Option<Rule> {
        let frame = elf.go_frame(address)?;
        let name = elf.symbol_at(address).map_or("", |symbol| symbol.name.trim_end_matches(".abi0"));
        Some(if frame.outermost || OUTERMOST.contains(&name) {
            Rule::Outermost
        } else if frame.switches_stack {
            Rule::Borrowing { has_frame: frame.size > 0 }
        } else {
            Rule::Sized { size: frame.size, injected: INJECTED.contains(&name) }
        })
    }

    pub fn step(&self, cursor: &Cursor, reader: &Reader) -> Step {
        match *self {
            Rule::Outermost => Step::End,
            Rule::Sized { size, injected } => {
                caller_in_go(cursor, size, reader).map(|caller| Cursor { interrupted: injected, ..caller }).into()
            }
            Rule::Borrowing { has_frame } => {
                match cursor.fp().and_then(|fp| caller_of_linked(fp, reader)) {
                    Some(caller) if has_frame && !cursor.interrupted => Step::Caller(caller),
                    // The frame pointer may still be the caller's own, and then the caller is passed over.
                    Some(caller) => Step::Gap(caller),
                    None => Step::Lost,
                }
            }
        }
    }
}
