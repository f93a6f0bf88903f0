//! Listing in the journal every change to an address space's code and semaphores, so that a later run can undo them.

use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;

use hashbrown::HashSet;

use super::goals::Goal;
use super::slots::shelf_mapper;
use super::{Loaded, Space, semaphores};
use crate::address::Address;
use crate::arch::patch::{Patch, Trampoline};
use crate::arch::registers::BREAKPOINT;
use crate::tracer::jump::{Change, Undo};
use crate::tracer::thread::Thread;

fn change(address: u64, original: &[u8], patched: &[u8]) -> Change {
    Change { address, original: original.into(), patched: patched.into() }
}

fn jumps<'a>(patches: impl Iterator<Item = &'a Rc<(Patch, Trampoline)>>) -> impl Iterator<Item = Change> {
    let writes = patches.flat_map(|installed| &installed.1.writes);
    writes.map(|write| change(write.address.0, &write.original, &write.patched))
}

impl Loaded {
    fn undo(&self, changes: impl Iterator<Item = Change>) -> Undo {
        Undo { path: self.module.path.clone(), bias: self.module.bias, changes: changes.collect() }
    }
}

impl Space {
    /// What is in place in a module, and then what `goal` will add.
    fn undo(&self, loaded: &Loaded, goal: &Goal) -> Undo {
        let present: HashSet<_> = loaded.patches.iter().map(Rc::as_ptr).collect();
        let coming = goal.patches.iter().filter(|installed| !present.contains(&Rc::as_ptr(installed)));
        let jumps = jumps(loaded.patches.iter().chain(coming));

        let extent = loaded.module.extent();
        let present = self.breakpoints.iter().filter(|(address, _)| extent.contains(&Address(**address)));
        let coming = goal.breakpoints.iter().filter(|(address, _)| !self.breakpoints.contains_key(*address));
        let breakpoints = present.chain(coming).map(|(&at, it)| change(at, &it.instruction.bytes()[..1], &BREAKPOINT));

        let raised = loaded.raised.iter().chain(goal.raisable.iter().map(|(address, before)| (address, before)));
        loaded.undo(jumps.chain(breakpoints).chain(raised.map(semaphores::change)))
    }

    /// Records what is in place, and what `goals` will add.
    pub(super) fn write_journal(
        &mut self,
        threads: &mut [&mut Thread],
        goals: &BTreeMap<usize, Goal>,
    ) -> io::Result<()> {
        let none = Goal::default();
        let modules = self.modules.iter().enumerate().filter(|_| self.span.is_some());
        let each = modules.map(|(index, loaded)| self.undo(loaded, goals.get(&index).unwrap_or(&none)));
        let undo = each.filter(|undo| !undo.changes.is_empty()).collect();
        let Some(span) = &mut self.span else { return Ok(()) };
        span.journal.undo = undo;
        span.write_journal(&self.text, &mut shelf_mapper(threads, &self.text))
    }

    /// Records `goals` that only add jumps and semaphores to what is in place.
    pub(super) fn extend_journal(
        &mut self,
        threads: &mut [&mut Thread],
        goals: &BTreeMap<usize, Goal>,
    ) -> io::Result<()> {
        let undo = goals.iter().map(|(&index, goal)| {
            let raised = goal.raisable.iter().map(|(address, before)| semaphores::change((address, before)));
            self.modules[index].undo(jumps(goal.patches.iter()).chain(raised))
        });
        let Some(span) = &mut self.span else { return Ok(()) };
        match span.journal.append(&self.text, span.base, undo.collect())? {
            true => Ok(()),
            false => span.write_journal(&self.text, &mut shelf_mapper(threads, &self.text)),
        }
    }

    /// Takes out of the journal what has just been undone, if anything has.
    pub(super) fn prune_journal(&mut self, threads: &mut [&mut Thread]) -> io::Result<()> {
        let listed: usize = self.span.iter().flat_map(|span| &span.journal.undo).map(|undo| undo.changes.len()).sum();
        let jumps: usize = self.trampolines().map(|trampoline| trampoline.writes.len()).sum();
        let raised: usize = self.modules.iter().map(|loaded| loaded.raised.len()).sum();
        if listed == jumps + self.breakpoints.len() + raised {
            Ok(())
        } else {
            self.write_journal(threads, &BTreeMap::new())
        }
    }
}
