//! Gathering aggregations and losses from the slots, and emptying slots that are about to go.

use std::sync::atomic::Ordering::Relaxed;

use hashbrown::HashMap;

use super::Helper;
use super::grace::{FIRING_PATIENCE, Until};
use crate::events::{Event, Loss};
use crate::os::now;
use crate::tracer::space::SpaceId;
use crate::tracer::thread::Thread;
use crate::vm::Deltas;

/// Past this size, changes to aggregations are sent without waiting for their time.
const DELTA_BYTES: usize = 4 << 20;

#[derive(Default)]
pub struct Collector {
    deltas: Deltas,
    losses: HashMap<Loss, u64>,
}

impl Collector {
    pub fn lose(&mut self, what: Loss, count: u64) {
        if count > 0 {
            let total = self.losses.entry(what).or_default();
            *total = total.saturating_add(count);
        }
    }
}

impl Helper {
    pub(super) fn thread_mut(&mut self, tid: Option<i32>) -> Option<&mut Thread> {
        tid.map_or(Some(&mut self.own), |tid| self.threads.get_mut(&tid))
    }

    pub(super) fn slotted(&self) -> Vec<Option<i32>> {
        self.threads
            .values()
            .filter(|thread| thread.slot.is_some())
            .map(|thread| Some(thread.tid))
            .chain([None])
            .collect()
    }

    /// Sends what has grown large.
    pub(super) fn send_surplus(&mut self) {
        if self.records.have_piled_up() {
            self.collect_records(false);
        }
        if self.collector.deltas.size() > DELTA_BYTES && !self.outbox.is_full() {
            self.send_deltas();
        }
    }

    /// Drains the tables of a thread that is in no firing, or waits for the helper.
    pub(super) fn drain_both_tables(&mut self, tid: Option<i32>) {
        let Some(thread) = self.thread_mut(tid) else { return };
        thread.flipped = None;
        if let Some(slot) = thread.slot.clone().filter(|slot| slot.state.has_aggregations()) {
            [0, 1].into_iter().for_each(|table| slot.state.drain_aggregations(table, &mut self.collector.deltas));
        }
    }

    fn take_losses(&mut self, tid: Option<i32>) {
        let Some(drops) = self.thread_mut(tid).and_then(|thread| Some(thread.slot.as_ref()?.state.take_drops())) else {
            return;
        };
        self.collector.lose(Loss::Records, drops.records);
        self.collector.lose(Loss::DynamicVariables, drops.dynamic_variables);
        self.collector.lose(Loss::Aggregations, drops.aggregations);
        self.collector.lose(Loss::CutStrings, drops.cut_strings);
        self.collector.lose(Loss::Speculations, drops.speculations);
    }

    /// Counts the firings that found no slot at their thread's gs base. Returns whether there were any.
    pub(super) fn collect_strays(&mut self, id: SpaceId) -> bool {
        let span = self.spaces.get(&id).and_then(|space| space.span.as_ref());
        let strays = span.map_or(0, |span| span.header().strays.swap(0, Relaxed));
        self.collector.lose(Loss::Firings, strays);
        strays > 0
    }

    /// Takes everything from the slot of a thread that is not running.
    pub(super) fn empty_slot(&mut self, tid: i32) {
        self.take_records(Some(tid));
        self.drain_both_tables(Some(tid));
        self.take_losses(Some(tid));
    }

    pub(super) fn empty_private_slot(&mut self, tid: i32) {
        if self.threads.get(&tid).is_some_and(|thread| thread.shared_slot().is_none()) {
            self.empty_slot(tid);
        }
    }

    fn send_deltas(&mut self) {
        if !self.collector.deltas.is_empty() {
            self.outbox.event(Event::Deltas(self.collector.deltas.take()));
        }
    }

    /// Switches each thread to its other table, and drains the one that it was using.
    fn drain_tables(&mut self, deadline: u64) {
        let slotted = self.slotted();
        let mut switched = Vec::new();
        for &tid in &slotted {
            let Some(Thread { slot: Some(slot), flipped: flipped @ None, .. }) = self.thread_mut(tid) else { continue };
            *flipped = slot.state.has_aggregations().then(|| (slot.state.flip(), None));
            switched.extend(tid.filter(|_| flipped.is_some()));
        }
        if !switched.is_empty() {
            self.fence();
        }
        for tid in switched {
            if let Some(Thread { slot: Some(slot), flipped: Some((_, firing)), .. }) = self.threads.get_mut(&tid) {
                *firing = slot.firing();
            }
        }
        for tid in slotted {
            let Some((table, firing)) = self.thread_mut(tid).and_then(|thread| thread.flipped) else { continue };
            if tid.is_none_or(|tid| self.await_firing(tid, firing, Until::Waiting, deadline))
                && let Some(slot) =
                    self.thread_mut(tid).and_then(|thread| thread.flipped.take().and(thread.slot.clone()))
            {
                slot.state.drain_aggregations(table, &mut self.collector.deltas);
            }
        }
    }

    /// Sends every change to an aggregation made so far.
    pub(super) fn collect_aggregations(&mut self) {
        let deadline = now() + FIRING_PATIENCE;
        if self.threads.values().any(|thread| thread.flipped.is_some()) {
            self.drain_tables(deadline);
        }
        self.drain_tables(deadline);
        self.send_deltas();
    }

    pub(super) fn collect_losses(&mut self) {
        self.slotted().into_iter().for_each(|tid| self.take_losses(tid));
        self.collector.losses.drain().for_each(|(what, count)| self.outbox.event(Event::Lost { what, count }));
    }

    pub(super) fn collect_everything(&mut self) {
        self.collect_records(true);
        self.collect_aggregations();
        self.collect_losses();
    }
}
