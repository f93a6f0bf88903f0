//! Gathering records from the slots, and sending them to the front in order.
//!
//! Each thread's records are in order already. They are held back until no firing under way can still add an earlier
//! one, and then merged by time.

use super::grace::FIRING_PATIENCE;
use super::{Helper, Phase};
use crate::events::{Event, Loss};
use crate::os::{MILLISECOND, now, pause};
use crate::vm::Record;
use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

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
pub struct Records {
    held: Vec<Held>,
    bytes: Vec<u8>,
    /// How many of those bytes were kept back the last time.
    kept: usize,
    last_pass: u64,
    stalled: bool,
    /// Whether any have been seen lately.
    pub expected: bool,
}

impl Records {
    pub fn have_piled_up(&self) -> bool {
        self.bytes.len() - self.kept > HELD_BYTES
    }
}

impl Helper {
    /// Empties a thread's ring, and gives the time of the last record.
    pub(super) fn take_records(&mut self, tid: Option<i32>) -> Option<u64> {
        let thread = tid.map_or(Some(&self.own), |tid| self.threads.get(&tid))?;
        let slot = thread.slot.as_ref().filter(|slot| slot.state.has_records())?;
        let (mut space, present) = (self.spaces.get_mut(&thread.space), now());
        let ids = [slot.pid.load(Relaxed) as i32, slot.tid.load(Relaxed) as i32];
        let ids = if slot.address.is_some() { [thread.pid, thread.tid] } else { ids }.map(i32::to_ne_bytes);
        let (mut last, mut announced) = (None, None);
        let facts_of = |clause| {
            let may_run = tid.is_none() || self.script.runs_in_targets(clause);
            (clause, may_run, self.script.acts_on_aggregations(clause))
        };
        let mut facts = facts_of(0);
        slot.state.drain_records(|bytes| {
            let Some(record) = Record::parse(bytes) else { return self.collector.lose(Loss::Corrupt, 1) };
            if facts.0 != record.clause {
                facts = facts_of(record.clause);
            }
            let (_, true, acts_on_aggregations) = facts else { return self.collector.lose(Loss::Corrupt, 1) };
            if announced.replace(record.probe) != Some(record.probe) {
                let probe = space.as_mut().and_then(|space| space.image.announce(record.probe));
                probe
                    .or_else(|| self.image.announce(record.probe))
                    .into_iter()
                    .for_each(|probe| self.outbox.event(Event::Probe(probe)));
            }
            let Records { held, bytes: all, .. } = &mut self.records;
            let start = all.len();
            all.extend_from_slice(ids.as_flattened());
            all.extend_from_slice(&(bytes.len() as i32).to_ne_bytes());
            all.extend_from_slice(bytes);
            // A record from the future is garbage, or from another time namespace, or only just written.
            let time = if record.time > present + 100 * MILLISECOND { present } else { record.time };
            held.push(Held { time, bytes: start..all.len(), acts_on_aggregations });
            last = Some(time);
        });
        self.records.expected = true;
        last
    }

    /// Sends the records that are known to be in order; or `all`, whatever the consumer and the firings are doing.
    pub(super) fn collect_records(&mut self, all: bool) {
        if self.outbox.is_full() && !all {
            return;
        }
        self.set_stalled(false);
        let (start, last_pass) = (now(), self.records.last_pass);
        let mut horizon = start;
        if self.script.for_targets.records {
            self.fence();
        }
        for tid in self.slotted() {
            let firing = self.thread_mut(tid).and_then(|thread| thread.slot.as_ref()?.firing());
            let last = self.take_records(tid);
            let Some(thread) = self.thread_mut(tid) else { continue };
            let known = thread
                .firing_since
                .filter(|&(earlier, _)| Some(earlier) == firing)
                .map_or(last_pass, |(_, since)| since);
            thread.firing_since = firing.map(|firing| (firing, known.max(last.unwrap_or(0))));
            horizon = thread.firing_since.map_or(horizon, |(_, since)| horizon.min(since));
        }
        let horizon = if all { u64::MAX } else { horizon.max(start.saturating_sub(FIRING_PATIENCE)) };

        let Records { held, bytes, .. } = &mut self.records;
        let in_order = held.is_sorted_by_key(|record| record.time);
        if !in_order {
            held.sort_by_key(|record| record.time);
        }
        let later = held.split_off(held.partition_point(|record| record.time <= horizon));
        // The next batch is likely to be as large, and growing to that would copy it twice over.
        let room = (Vec::with_capacity(held.len()), Vec::with_capacity(bytes.len()));
        let (due, all_bytes) = (std::mem::replace(held, room.0), std::mem::replace(bytes, room.1));
        for record in later {
            let start = bytes.len();
            bytes.extend(&all_bytes[record.bytes]);
            held.push(Held { bytes: start..bytes.len(), ..record });
        }
        (self.records.last_pass, self.records.kept) = (start, self.records.bytes.len());
        self.records.expected = !due.is_empty() || !self.records.held.is_empty();
        let Some(last) = due.last() else { return };
        if due.iter().any(|record| record.acts_on_aggregations) {
            self.collect_aggregations();
        }
        let mut batch = all_bytes;
        if in_order {
            batch.truncate(last.bytes.end);
        } else {
            batch = due.into_iter().map(|record| &batch[record.bytes]).collect::<Vec<_>>().concat();
        }
        self.outbox.event(Event::Records(batch));
        self.outbox.flush();
    }

    fn set_stalled(&mut self, stalled: bool) {
        if std::mem::replace(&mut self.records.stalled, stalled) || stalled {
            self.spaces
                .values()
                .filter_map(|space| space.span.as_ref())
                .for_each(|span| span.header().stalled.store(stalled.into(), SeqCst));
        }
    }

    /// Whether a thread whose ring is full is to wait on for the consumer.
    pub(super) fn throttles(&mut self, tid: i32) -> bool {
        self.outbox.flush();
        let Some(thread) = self.threads.get_mut(&tid) else { return false };
        let may_wait = self.config.waits_for_consumer && !self.records.stalled && !thread.wants_trap;
        let since = thread.throttled_since.take().unwrap_or_else(now);
        thread.throttled_since = (may_wait && self.outbox.is_worth_waiting(since)).then_some(since);
        thread.throttled_since.is_some()
    }

    /// The same wait, for a firing that runs in the helper.
    pub(super) fn await_consumer(&mut self) {
        let since = now();
        self.outbox.flush();
        while self.config.waits_for_consumer && !self.records.stalled && self.outbox.is_worth_waiting(since) {
            pause(u64::MAX);
            self.outbox.flush();
        }
    }

    pub(super) fn make_room_for_records(&mut self, tid: Option<i32>) -> bool {
        let must_get_on = self.thread_mut(tid).is_some_and(|thread| thread.wants_trap) && !self.records.stalled;
        if self.outbox.is_full() && !must_get_on {
            self.set_stalled(true);
            return false;
        }
        let last = self.take_records(tid).unwrap_or(0);
        let floor = last.max(self.records.last_pass);
        if let Some(thread) = self.thread_mut(tid) {
            let firing = thread.slot.as_ref().and_then(|slot| slot.firing());
            let known = thread
                .firing_since
                .filter(|&(earlier, _)| Some(earlier) == firing)
                .map_or(floor, |(_, since)| since.max(last));
            thread.firing_since = firing.map(|firing| (firing, known));
        }
        true
    }

    /// Drops the records of a thread that is ending, if too many are held for a consumer that takes none.
    pub(super) fn shed_records(&mut self, tid: i32) {
        if self.records.bytes.len() < MOST_HELD_BYTES || self.phase == Phase::Ending {
            return;
        }
        self.await_consumer();
        self.collect_records(false);
        if let Some(slot) =
            self.threads.get(&tid).and_then(|thread| thread.slot.clone()).filter(|_| self.outbox.is_full())
        {
            self.set_stalled(true);
            slot.state.drain_records(|_| self.collector.lose(Loss::Records, 1));
        }
    }
}
