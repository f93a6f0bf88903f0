//! Reads an IFUNC's resolver, to learn what it can choose without running it.

use std::rc::Rc;

use super::{Code, direct_target};
use crate::address::FileAddress;

impl Code<'_> {
    /// Every function that the IFUNC resolver at `start` can return. The choice depends on the CPU and is made during
    /// relocation, which may be yet to come; those that are not chosen are never called.
    pub fn implementations(&self, start: FileAddress) -> Vec<FileAddress> {
        const MOST_HELPERS: usize = 8;
        let mut resolvers = Vec::from_iter(self.extent(start).map(|range| self.decode(range)));
        let mut found = Vec::new();
        let mut next = 0;
        while let Some(resolver) = resolvers.get(next).cloned().filter(|_| next < MOST_HELPERS) {
            next += 1;
            for address in self.mentioned(&resolver) {
                // An exported implementation's address is loaded from the global offset table.
                let pointers = self.elf.code_pointers();
                let loaded = pointers.binary_search_by_key(&address, |&(place, _)| place).map(|at| pointers[at].1);
                found.push(loaded.unwrap_or(address));
            }
            let callees = resolver.instructions.iter().filter_map(direct_target);
            for callee in callees.filter(|&callee| self.starts_function(callee)).filter_map(|at| self.function_at(at)) {
                if !resolvers.iter().any(|known| Rc::ptr_eq(known, &callee)) {
                    resolvers.push(callee);
                }
            }
        }
        found.retain(|&address| self.elf.is_code(address) && self.starts_function(address));
        found.sort_unstable();
        found.dedup();
        found
    }
}
