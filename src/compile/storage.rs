//! Where variables lie. Each is given its place when a clause first uses it, and keeps it.

use hashbrown::HashMap;

use crate::lang::tree::{Repr, Scope, Variable};
use crate::vm::{self, Header};

use super::{Result, TooLarge};

#[derive(Clone, Copy, Debug)]
pub struct Slot {
    /// Among the globals, or among a thread's variables. Not used for an associative array.
    pub offset: u32,
    /// The bytes of a structure, or the most characters in a string.
    pub size: u32,
}

#[derive(Clone, Debug, Default)]
pub struct Storage {
    slots: HashMap<u32, Slot>,
    pub variable_bytes: u32,
    pub global_bytes: u32,
}

impl Storage {
    pub fn slot(&mut self, variable: &Variable, strsize: u32) -> Result<Slot> {
        if let Some(&slot) = self.slots.get(&variable.id) {
            return Ok(slot);
        }
        let (size, bytes) = match variable.repr {
            // A word that says whether it is null, the characters, and their NUL.
            Repr::String => (strsize, 8 + u64::from(strsize) + 1),
            Repr::Bytes(size) => (size, size.max(1).into()),
            _ => (0, 8),
        };
        let (used, limit, what) = match variable.scope {
            _ if !variable.keys.is_empty() => (&mut 0, Header::LIMITS.1 as usize / 64, "an array's element"),
            Scope::Global => (&mut self.global_bytes, vm::GLOBAL_BYTES, "global variables"),
            _ => (&mut self.variable_bytes, vm::VARIABLE_BYTES, "`self->` and `this->` variables"),
        };
        let (slot, end) = (Slot { offset: *used, size }, u64::from(*used) + bytes.next_multiple_of(8));
        if end > limit as u64 {
            return Err(TooLarge {
                cause: format!("`{}` does not fit in the {} KiB that {what} may take", variable.name, limit >> 10),
                remedy: "use fewer or smaller variables; each string takes `strsize` bytes",
            });
        }
        *used = end as u32;
        self.slots.insert(variable.id, slot);
        Ok(slot)
    }
}
