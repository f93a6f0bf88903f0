//! Finds the code of a file in memory that no longer maps that file.
//!
//! A program may copy its text to huge pages and put the copy in place of the original, and a packed executable unpacks
//! itself into anonymous memory. Such memory counts as a file's code only if it is seen to hold that code.

use std::ops::Range;
use std::sync::Arc;

use super::{Elf, Module, Modules, Segment};
use crate::address::Address;
use crate::arch::abi::PAGE;
use crate::os::memory::Memory;
use crate::procfs::maps::Mapping;

/// How many bytes are compared with the file.
const SAMPLE: u64 = 2048;

/// Whether this is private memory with code in it, and with no ordinary file behind it.
pub(super) fn is_anonymous_code(mapping: &Mapping) -> bool {
    let path = mapping.path.as_os_str().as_encoded_bytes();
    let is_anonymous = path.is_empty() || path.starts_with(b"[anon:") || path == b"/anon_hugepage";
    mapping.executable && !mapping.shared && is_anonymous
}

/// The biases at which `elf` could be loaded, given one `mapping` of it.
pub(super) fn biases_by_offset(elf: &Elf, mapping: &Mapping) -> Vec<u64> {
    elf.segments().iter().filter_map(|segment| segment.bias_in(mapping)).collect()
}

/// The biases at which `elf` would be loaded if one of its segments of code started at `code`.
pub(super) fn biases_by_start(elf: &Elf, code: &Mapping) -> Vec<u64> {
    let bias = |segment: &Segment| code.range.start.0.wrapping_sub(segment.address.0 / PAGE * PAGE);
    elf.segments().iter().filter(|segment| segment.executable).map(bias).collect()
}

impl Modules {
    /// Adds `code` to the module that `candidate` describes, if it holds that module's code. Says whether it does.
    pub(super) fn add_moved(&mut self, pid: i32, candidate: Module, code: &Range<Address>) -> bool {
        let Some(part) = copied_part(pid, &candidate, code) else { return false };
        match self
            .loaded
            .iter_mut()
            .find(|module| Arc::ptr_eq(&module.elf, &candidate.elf) && module.bias == candidate.bias)
        {
            Some(module) => module.executable.push(part),
            None => self.loaded.push(Module { executable: vec![part], ..candidate }),
        }
        true
    }
}

/// The part of `code` that is a copy of the module's.
fn copied_part(pid: i32, module: &Module, code: &Range<Address>) -> Option<Range<Address>> {
    module.elf.segments().iter().filter(|segment| segment.executable).find_map(|segment| {
        let (start, end) = (module.address(segment.address), module.address(segment.range().end));
        let (start, end) = (start.max(code.start), end.min(code.end));
        let expected = module.elf.bytes(module.file_address(start), end.0.checked_sub(start.0)?.min(SAMPLE));
        let mut found = vec![0; expected.len()];
        Memory(pid).read(start.0, &mut found);
        // Some bytes may differ because they hold probes. Zeroes prove nothing.
        let telling = || expected.iter().zip(&found).filter(|(expected, _)| **expected != 0);
        let is_copy = 2 * telling().filter(|(expected, found)| expected == found).count() > telling().count();
        is_copy.then(|| Address(start.0 / PAGE * PAGE)..Address(end.0.next_multiple_of(PAGE)))
    })
}
