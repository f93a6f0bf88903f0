//! Gathering records from the slots, and sending them to the front in order.
//!
//! Each thread's records are in order already. They are held back until no firing under way can still add an earlier
//! one, and then merged by time.

use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use hashbrown::HashMap;

use super::{Gatherer, Gathering, Source};
use crate::events::{Event, Loss};
use crate::os::{MILLISECOND, now, pause};
use crate::tracer::slot::{SlotKey, SlotRef};
use crate::tracer::tracees::{FIRING_PATIENCE, Phase};
use crate::vm::{Need, Record};

/// Past this size, what has been gathered is sent without waiting for its time.
const HELD_BYTES: usize = 256 << 10;
/// Past this one, the records of threads that end are dropped.
const MOST_HELD_BYTES: usize = 8 << 20;

struct Held {
    time: u64,
    bytes: Range<usize>,
    acts_on_aggregations: bool,
}

#[derive(Default)]
pub(super) struct Records {
    held: Vec<Held>,
    bytes: Vec<u8>,
    /// How many of those bytes were kept back the last time.
    kept: usize,
    last_pass: u64,
    /// Set while the consumer takes nothing, and records are therefore dropped.
    stalled: bool,
    /// Whether any have been seen lately.
    expected: bool,
    /// The firing that each slot was last seen in, and a time before which that firing has no record still to come.
    firings: HashMap<SlotKey, (u32, u64)>,
    /// When each thread that waits for room began to.
    throttled: HashMap<SlotKey, u64>,
}

impl Records {
    pub(super) fn have_piled_up(&self) -> bool {
        self.bytes.len() - self.kept > HELD_BYTES
    }

    pub(super) fn forget(&mut self, slot: &SlotRef) {
        self.firings.remove(&slot.key());
        self.throttled.remove(&slot.key());
    }

    /// Notes the `firing` that a slot is in, given the time of the `last` record taken from it. Gives a time before
    /// which that firing has no record still to come.
    fn note_firing(&mut self, slot: &SlotRef, firing: Option<u32>, last: Option<u64>) -> Option<u64> {
        let known = self.firings.remove(&slot.key()).filter(|&(earlier, _)| Some(earlier) == firing);
        let since = known.map_or(self.last_pass, |(_, since)| since).max(last.unwrap_or(0));
        self.firings.insert(slot.key(), (firing?, since));
        Some(since)
    }

    /// Takes out the records up to the time `horizon`, in order, and says whether any of them acts on aggregations.
    fn take_due(&mut self, horizon: u64) -> (Vec<u8>, bool) {
        let Records { held, bytes, .. } = self;
        let in_order = held.is_sorted_by_key(|record| record.time);
        if !in_order {
            held.sort_by_key(|record| record.time);
        }
        let later = held.split_off(held.partition_point(|record| record.time <= horizon));
        // The next batch is likely to be as large, and growing to that would copy it twice over.
        let room = (Vec::with_capacity(held.len()), Vec::with_capacity(bytes.len()));
        let (due, mut batch) = (std::mem::replace(held, room.0), std::mem::replace(bytes, room.1));
        for record in later {
            let start = bytes.len();
            bytes.extend(&batch[record.bytes]);
            held.push(Held { bytes: start..bytes.len(), ..record });
        }
        (self.kept, self.expected) = (self.bytes.len(), !due.is_empty() || !self.held.is_empty());
        let acts_on_aggregations = due.iter().any(|record| record.acts_on_aggregations);
        if in_order {
            batch.truncate(due.last().map_or(0, |last| last.bytes.end));
        } else {
            batch = due.into_iter().map(|record| &batch[record.bytes]).collect::<Vec<_>>().concat();
        }
        (batch, acts_on_aggregations)
    }
}

impl Gathering {
    /// Whether records are worth looking for often.
    pub fn expects_records(&self) -> bool {
        self.records.expected
    }

    /// Notes a firing that the helper has run in `slot`.
    pub fn note_records(&mut self, slot: &SlotRef) {
        self.records.expected |= slot.state.has_records();
    }
}

impl Gatherer<'_> {
    /// Empties a slot's ring, and gives the time of the last record.
    pub fn take_records(&mut self, Source { slot, thread }: &Source) -> Option<u64> {
        if !slot.state.has_records() {
            return None;
        }
        let (mut space, present) = (thread.and_then(|thread| self.tracees.space_mut(thread.space)), now());
        // A target could have written other ids in a slot that it shares.
        let ids = match thread.filter(|_| slot.address.is_some()) {
            Some(thread) => [thread.pid, thread.tid],
            None => [slot.pid.load(Relaxed) as i32, slot.tid.load(Relaxed) as i32],
        };
        let (ids, mut last, mut announced) = (ids.map(i32::to_ne_bytes), None, None);
        let mut clause = (0, self.script.record_rule(0, thread.is_some()));
        slot.state.drain_records(|bytes| {
            let Some(record) = Record::parse(bytes) else { return self.gathering.lose(Loss::Corrupt, 1) };
            if clause.0 != record.clause {
                clause = (record.clause, self.script.record_rule(record.clause, thread.is_some()));
            }
            let Some(rule) = clause.1 else { return self.gathering.lose(Loss::Corrupt, 1) };
            if announced.replace(record.probe) != Some(record.probe) {
                let probe = space.as_mut().and_then(|space| space.probes.announce(record.probe));
                let probe = probe.or_else(|| self.script.announce(record.probe));
                probe.into_iter().for_each(|probe| self.outbox.event(Event::Probe(probe)));
            }
            let Records { held, bytes: all, .. } = &mut self.gathering.records;
            let start = all.len();
            all.extend_from_slice(ids.as_flattened());
            all.extend_from_slice(&(bytes.len() as i32).to_ne_bytes());
            all.extend_from_slice(bytes);
            // A record from the future is garbage, or from another time namespace, or only just written.
            let time = if record.time > present + 100 * MILLISECOND { present } else { record.time };
            held.push(Held { time, bytes: start..all.len(), acts_on_aggregations: rule.acts_on_aggregations });
            last = Some(time);
        });
        self.gathering.records.expected = true;
        last
    }

    /// Sends the records that are known to be in order; or `all`, whatever the consumer and the firings are doing.
    pub fn collect_records(&mut self, all: bool) {
        if self.outbox.is_full() && !all {
            return;
        }
        self.set_stalled(false);
        let start = now();
        let mut horizon = start;
        if self.script.for_targets().records {
            self.tracees.fence();
        }
        for source in self.sources_where(|slot| slot.firing().is_some() || slot.state.has_records()) {
            let firing = source.slot.firing();
            let last = self.take_records(&source);
            horizon = horizon.min(self.gathering.records.note_firing(&source.slot, firing, last).unwrap_or(start));
        }
        let horizon = if all { u64::MAX } else { horizon.max(start.saturating_sub(FIRING_PATIENCE)) };
        self.gathering.records.last_pass = start;
        let (batch, acts_on_aggregations) = self.gathering.records.take_due(horizon);
        if acts_on_aggregations {
            self.collect_aggregations();
        }
        if !batch.is_empty() {
            self.outbox.event(Event::Records(batch));
            self.outbox.flush();
        }
    }

    fn set_stalled(&mut self, stalled: bool) {
        if std::mem::replace(&mut self.gathering.records.stalled, stalled) || stalled {
            let spans = self.tracees.spaces().filter_map(|(_, space)| space.span.as_ref());
            spans.for_each(|span| span.header().stalled.store(stalled.into(), SeqCst));
        }
    }

    /// Whether the helper is waiting for the thread of `source` to stop.
    fn is_wanted(&self, source: &Source) -> bool {
        source.tid().and_then(|tid| self.tracees.thread(tid)).is_some_and(|thread| thread.hold.is_wanted())
    }

    /// Whether a firing that has waited for room `since` then should go on waiting for the consumer.
    fn is_worth_waiting(&mut self, need: Need, since: u64) -> bool {
        let may_wait = match need {
            Need::Records => self.config.waits_for_consumer && !self.gathering.records.stalled,
            Need::Aggregations => self.gathering.aggregations.have_piled_up(),
            _ => false,
        };
        if may_wait {
            self.outbox.flush();
        }
        may_wait && self.outbox.is_worth_waiting(since)
    }

    /// Whether a thread whose ring or table is full is to wait on for the consumer.
    pub fn throttles(&mut self, source: &Source, need: Need) -> bool {
        let since = self.gathering.records.throttled.remove(&source.slot.key()).unwrap_or_else(now);
        let waits = self.is_worth_waiting(need, since) && !self.is_wanted(source);
        self.gathering.records.throttled.extend(waits.then_some((source.slot.key(), since)));
        waits
    }

    /// The same wait, for a firing that runs in the helper.
    pub fn await_consumer(&mut self, need: Need) {
        let since = now();
        while self.is_worth_waiting(need, since) {
            pause(u64::MAX);
        }
    }

    pub fn make_room_for_records(&mut self, source: &Source) -> bool {
        let must_get_on = self.is_wanted(source) && !self.gathering.records.stalled;
        if self.outbox.is_full() && !must_get_on {
            self.set_stalled(true);
            return false;
        }
        let last = self.take_records(source);
        self.gathering.records.note_firing(&source.slot, source.slot.firing(), last);
        true
    }

    /// Drops the records of a thread that is ending, if too many are held for a consumer that takes none.
    pub fn shed_records(&mut self, tid: i32) {
        if self.gathering.records.bytes.len() < MOST_HELD_BYTES || self.tracees.phase() == Phase::Ending {
            return;
        }
        self.await_consumer(Need::Records);
        self.collect_records(false);
        if let Some(source) = self.tracees.thread(tid).and_then(Source::of).filter(|_| self.outbox.is_full()) {
            self.set_stalled(true);
            source.slot.state.drain_records(|_| self.gathering.lose(Loss::Records, 1));
        }
    }
}
