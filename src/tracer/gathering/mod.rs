//! Gathering records, aggregations and losses from the slots, and sending them to the front.

mod aggregations;
mod reclaiming;
mod records;

use std::sync::atomic::Ordering::Relaxed;

use hashbrown::HashMap;

use super::Config;
use super::ids::{SpaceId, ThreadId};
use super::outbox::Outbox;
use super::script::Script;
use super::slot::SlotRef;
use super::thread::Thread;
use super::tracees::Tracees;
use crate::events::{Event, Loss};

/// A slot in which firings leave their results.
#[derive(Clone)]
pub struct Source {
    pub slot: SlotRef,
    /// The thread that fires there. There is none for `BEGIN`, `END` and `tick`.
    pub thread: Option<ThreadId>,
}

impl Source {
    pub fn of(thread: &Thread) -> Option<Source> {
        Some(Source { slot: thread.slot.clone()?, thread: Some(thread.id) })
    }

    /// The `pid` and `tid` of its firings. A target could put another process's in a slot that it shares.
    pub fn ids(&self) -> [i32; 2] {
        match self.thread {
            Some(thread) if self.slot.address.is_some() => [thread.pid, thread.tid],
            _ => [&self.slot.pid, &self.slot.tid].map(|id| id.load(std::sync::atomic::Ordering::Relaxed) as i32),
        }
    }

    pub fn tid(&self) -> Option<i32> {
        self.thread.map(|thread| thread.tid)
    }
}

/// What has been taken from the slots and not yet sent.
pub struct Gathering {
    /// The slot of `BEGIN`, `END` and `tick`.
    own: SlotRef,
    /// The slot in which probes fire for threads that are asleep.
    guest: SlotRef,
    records: records::Records,
    aggregations: aggregations::Aggregations,
    losses: HashMap<Loss, u64>,
}

impl Gathering {
    pub fn new(own: SlotRef) -> Gathering {
        Gathering {
            own,
            guest: SlotRef::private(),
            records: Default::default(),
            aggregations: Default::default(),
            losses: HashMap::new(),
        }
    }

    pub fn own(&self) -> Source {
        Source { slot: self.own.clone(), thread: None }
    }

    /// Its records must be taken before it serves another thread.
    pub fn guest(&self) -> Source {
        Source { slot: self.guest.clone(), thread: None }
    }

    pub fn lose(&mut self, what: Loss, count: u64) {
        if count > 0 {
            let total = self.losses.entry(what).or_default();
            *total = total.saturating_add(count);
        }
    }

    fn take_losses(&mut self, slot: &SlotRef) {
        let drops = slot.state.take_drops();
        self.lose(Loss::Records, drops.records);
        self.lose(Loss::DynamicVariables, drops.dynamic_variables);
        self.lose(Loss::Aggregations, drops.aggregations);
        self.lose(Loss::CutStrings, drops.cut_strings);
        self.lose(Loss::Speculations, drops.speculations);
    }
}

/// The [`Gathering`] at work, with all that it needs of the helper's other parts.
pub struct Gatherer<'a> {
    pub gathering: &'a mut Gathering,
    pub tracees: &'a mut Tracees,
    pub script: &'a mut Script,
    pub outbox: &'a mut Outbox,
    pub config: &'a Config,
}

impl Gatherer<'_> {
    fn sources(&self) -> Vec<Source> {
        self.sources_where(|_| true)
    }

    /// The helper's own sources, and those of the threads whose slots are `wanted`.
    fn sources_where(&self, wanted: impl Fn(&SlotRef) -> bool) -> Vec<Source> {
        let threads = self.tracees.threads().filter(|thread| thread.slot.as_ref().is_some_and(&wanted));
        threads.filter_map(Source::of).chain([self.gathering.own(), self.gathering.guest()]).collect()
    }

    /// Sends what has grown large.
    pub fn send_surplus(&mut self) {
        if self.gathering.records.have_piled_up() {
            self.collect_records(false);
        }
        self.send_deltas_if_large();
    }

    pub fn send_deltas_if_large(&mut self) {
        if self.gathering.aggregations.have_piled_up() && !self.outbox.is_full() {
            self.send_deltas();
        }
    }

    /// Counts the firings in a space whose threads had no slot. Returns whether there were any.
    pub fn collect_strays(&mut self, id: SpaceId) -> bool {
        let span = self.tracees.space(id).and_then(|space| space.span.as_ref());
        let strays = span.map_or(0, |span| span.header().strays.swap(0, Relaxed));
        self.gathering.lose(Loss::Firings, strays);
        strays > 0
    }

    /// Takes everything from a slot in which nothing is firing.
    pub fn empty(&mut self, source: &Source) {
        self.take_records(source);
        self.gathering.records.forget(&source.slot);
        self.gathering.drain_both_tables(&source.slot);
        self.gathering.take_losses(&source.slot);
    }

    /// Takes everything from the slot of a thread that is not running.
    pub fn empty_slot(&mut self, tid: i32) {
        self.tracees.thread(tid).and_then(Source::of).into_iter().for_each(|source| self.empty(&source));
    }

    /// Empties a thread's slot if it lies in the helper's own memory, and so may be about to be replaced.
    pub fn empty_private_slot(&mut self, tid: i32) {
        if self.tracees.thread(tid).is_some_and(|thread| thread.shared_slot().is_none()) {
            self.empty_slot(tid);
        }
    }

    pub fn collect_losses(&mut self) {
        self.sources().iter().for_each(|source| self.gathering.take_losses(&source.slot));
        let dropped = self.gathering.aggregations.take_dropped();
        self.gathering.lose(Loss::Aggregations, dropped);
        self.gathering.losses.drain().for_each(|(what, count)| self.outbox.event(Event::Lost { what, count }));
    }

    pub fn collect_everything(&mut self) {
        self.collect_records(true);
        self.collect_aggregations();
        self.collect_losses();
    }
}
