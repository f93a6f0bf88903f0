//! Draining the threads' aggregation tables while the threads run.
//!
//! A thread adds to one of its two tables. The helper switches it to the other, waits for the firing that may still be
//! using the first, and drains that.

use hashbrown::HashMap;

use super::{Gatherer, Gathering};
use crate::events::Event;
use crate::os::now;
use crate::tracer::slot::{SlotKey, SlotRef};
use crate::tracer::tracees::{Awaited, FIRING_PATIENCE};
use crate::vm::Deltas;

/// Past this size, changes to aggregations are sent without waiting for their time. More would outgrow the processor's cache.
const DELTA_BYTES: usize = 1 << 20;

/// A table that a thread has been switched away from, and that has yet to be drained.
#[derive(Clone, Copy)]
struct Switched {
    table: usize,
    /// The firing that the thread was in then.
    firing: Option<u32>,
}

#[derive(Default)]
pub(super) struct Aggregations {
    deltas: Deltas,
    switched: HashMap<SlotKey, Switched>,
}

impl Aggregations {
    pub(super) fn take_dropped(&mut self) -> u64 {
        self.deltas.take_dropped()
    }

    pub(super) fn have_piled_up(&self) -> bool {
        self.deltas.size() > DELTA_BYTES
    }
}

impl Gathering {
    /// Drains the tables of a thread that is in no firing, or that waits for the helper.
    pub fn drain_both_tables(&mut self, slot: &SlotRef) {
        self.aggregations.switched.remove(&slot.key());
        [0, 1].into_iter().for_each(|table| slot.state.drain_aggregations(table, &mut self.aggregations.deltas));
    }
}

impl Gatherer<'_> {
    pub(super) fn send_deltas(&mut self) {
        let deltas = &mut self.gathering.aggregations.deltas;
        if !deltas.is_empty() {
            self.outbox.event(Event::Deltas(deltas.take()));
        }
    }

    /// Switches each thread to its other table, and drains the one that it was using.
    fn drain_tables(&mut self, deadline: u64) {
        let sources = self.sources();
        let Aggregations { deltas, switched } = &mut self.gathering.aggregations;
        let due = sources
            .iter()
            .filter(|source| source.slot.state.has_aggregations() && !switched.contains_key(&source.slot.key()));
        let flipped = Vec::from_iter(due.map(|source| (source, source.slot.flip())));
        if flipped.iter().any(|(source, _)| source.thread.is_some()) {
            self.tracees.fence();
        }
        for (source, table) in flipped {
            switched.insert(source.slot.key(), Switched { table, firing: source.slot.firing() });
        }
        for source in &sources {
            let Some(&Switched { table, firing }) = switched.get(&source.slot.key()) else { continue };
            if source.tid().is_none_or(|tid| self.tracees.await_firing(tid, firing, deadline) != Awaited::TooLong) {
                switched.remove(&source.slot.key());
                source.slot.state.drain_aggregations(table, deltas);
                if deltas.size() > DELTA_BYTES {
                    self.outbox.event(Event::Deltas(deltas.take()));
                }
            }
        }
    }

    /// Sends every change to an aggregation made so far.
    pub fn collect_aggregations(&mut self) {
        let deadline = now() + FIRING_PATIENCE;
        if !self.gathering.aggregations.switched.is_empty() {
            self.drain_tables(deadline);
        }
        self.drain_tables(deadline);
        self.send_deltas();
    }
}
