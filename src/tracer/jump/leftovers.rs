//! What a process holds of the jump engine before this run has mapped anything: from an earlier run, or from its parent.

use std::ops::Range;

use super::Journal;
use crate::agent::layout::{CONSTANTS, HEADER, SPAN_BYTES};
use crate::arch::agent::AGENT;
use crate::arch::inject::MEMFD_PATH;
use crate::elf::vdso;
use crate::os::memory::CodeMemory;
use crate::procfs::Mapping;

/// What earlier runs have left in a process.
#[derive(Default)]
pub struct Leftovers {
    /// The base of each span, with its agent's version and its journal.
    pub spans: Vec<(u64, Option<(u64, Journal)>)>,
    /// The shared memory, outside its span, of a run that was killed.
    pub slots: Vec<Range<u64>>,
    pub vdso: Range<u64>,
    /// Whether the process is known to have registered with `membarrier`. A fork passes that on.
    pub is_unfenced: bool,
    /// Whether the span is a parent's, whose header still lets firings through.
    pub is_live: bool,
}

impl Leftovers {
    pub fn find(mappings: &[Mapping], text: &CodeMemory) -> Leftovers {
        let vdso = mappings.iter().find(|mapping| mapping.path.as_os_str() == vdso::NAME);
        let vdso = vdso.map_or(0..0, |mapping| mapping.range.start.0..mapping.range.end.0);
        let mut found = Leftovers { vdso, ..Leftovers::default() };
        let ours = || mappings.iter().filter(|mapping| mapping.path.as_os_str() == MEMFD_PATH);
        let is_in_span = |mapping: &Mapping, header: &Mapping| {
            mapping.range.start.0.wrapping_sub(header.range.start.0) < (SPAN_BYTES - HEADER) as u64
        };
        for mapping in ours() {
            let header = ours().find(|other| other.inode == mapping.inode && other.offset == HEADER as u64);
            match mapping.range.start.0.checked_sub(mapping.offset) {
                Some(base) if mapping.offset == HEADER as u64 => found.spans.push((base, Journal::read(text, base))),
                _ if mapping.offset == 0 || header.is_some_and(|header| !is_in_span(mapping, header)) => {
                    found.slots.push(mapping.range.start.0..mapping.range.end.0);
                }
                // This may be the header of an agent with another layout, which its trampolines still read.
                _ => {}
            }
        }
        found
    }

    /// Whether `pc` is in an agent or a trampoline.
    pub fn runs_at(&self, pc: u64) -> bool {
        self.spans.iter().any(|(base, journal)| {
            pc.wrapping_sub(*base) < CONSTANTS as u64 || journal.iter().any(|found| found.1.has_trampoline_at(pc))
        })
    }
}

/// What a forked child has of its parent's span: the private part, and mappings that it must replace.
#[derive(Clone)]
pub struct Inherited {
    pub base: u64,
    pub(super) journal: Journal,
    pub(super) slots: Vec<Range<u64>>,
    pub(super) vdso: Range<u64>,
    pub(super) is_unfenced: bool,
}

impl Inherited {
    pub fn has_slot_at(&self, address: u64) -> bool {
        address.wrapping_sub(self.base) < SPAN_BYTES as u64 || self.slots.iter().any(|range| range.contains(&address))
    }
}

impl From<Inherited> for Leftovers {
    fn from(Inherited { base, journal, slots, vdso, is_unfenced }: Inherited) -> Leftovers {
        Leftovers { spans: vec![(base, Some((AGENT.version, journal)))], slots, vdso, is_unfenced, is_live: true }
    }
}
