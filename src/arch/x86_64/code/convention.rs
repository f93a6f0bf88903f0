//! Calling conventions: where a function's arguments and result are.

use std::ops::Range;

use super::Code;
use crate::address::FileAddress;
use crate::vm::{Location, Operand};

const RAX: u8 = 0;
const RSP: u8 = 7;
pub(super) const ARGUMENTS: usize = 10;

/// How a function takes its integer arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Convention {
    SystemV,
    Go,
    /// Go's assembly functions take everything on the stack.
    GoAssembly,
}

impl Convention {
    /// That of C.
    pub const NATIVE: Convention = Self::SystemV;

    pub(super) fn integer_registers(self) -> &'static [u8] {
        match self {
            Self::SystemV => &[5, 4, 1, 2, 8, 9],
            Self::Go => &[0, 3, 2, 5, 4, 8, 9, 10, 11],
            Self::GoAssembly => &[],
        }
    }

    /// `arg0` to `arg9` at the entry.
    pub fn arguments(self) -> impl Iterator<Item = Operand> {
        self.all_arguments().take(ARGUMENTS)
    }

    /// The same, without end.
    pub fn all_arguments(self) -> impl Iterator<Item = Operand> {
        let registers = self.integer_registers().iter().map(|&number| Location::Register { number, shift: 0 });
        registers.map(Operand::word).chain((0..).map(|slot| on_stack(slot * 8)))
    }

    /// The values of the first two, in a thread that stands at the entry.
    pub fn first_arguments(self, general: &crate::arch::abi::General) -> [u64; 2] {
        [0, 1].map(|index| self.integer_registers().get(index).map_or(0, |&number| general[usize::from(number)]))
    }
}

/// The word that lies `offset` bytes after the return address, at a function's entry or at its `ret`.
pub(super) fn on_stack(offset: u64) -> Operand {
    Operand::word(Location::Memory { base: Some(RSP), index: None, scale: 1, displacement: offset + 8 })
}

impl Code<'_> {
    /// The convention of the function at `start`.
    pub fn convention_at(&self, start: FileAddress) -> Convention {
        let name = || self.elf.symbol_at(start).map_or("", |symbol| symbol.name);
        if self.elf.is_go() { self.convention_in_go(name(), start) } else { Convention::NATIVE }
    }

    /// The convention of the function `name` at `start`, in a file that holds Go code.
    pub fn convention_in_go(&self, name: &str, start: FileAddress) -> Convention {
        match self.is_go_at(start) {
            false => Convention::SystemV,
            true if self.is_abi0(name, start) => Convention::GoAssembly,
            true => Convention::Go,
        }
    }

    /// The integer result of the function in `range`, at its `ret`.
    pub fn result(&self, range: &Range<FileAddress>, convention: Convention) -> Operand {
        match convention {
            Convention::GoAssembly => self.abi0_result(range),
            Convention::SystemV | Convention::Go => Operand::word(Location::Register { number: RAX, shift: 0 }),
        }
    }
}

/// Where an operand of a function's entry is before the call has pushed its return address.
pub fn before_call(mut operand: Operand) -> Operand {
    if let Location::Memory { base: Some(RSP), displacement, .. } = &mut operand.location {
        *displacement = displacement.wrapping_sub(8);
    }
    operand
}
