//! Gathering records, aggregations and losses from the slots, and sending them to the front in order.
//!
//! Each thread's records are in order already. They are held back until no firing under way can still add an earlier
//! one, and then merged by time.

use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use hashbrown::HashMap;

use super::{Helper, Phase};
use crate::agent::layout::CALL_FIRE;
use crate::tracer::arch::agent::Zone;
use crate::tracer::os::ptrace::{self, Cause, Report};
use crate::tracer::os::{MILLISECOND, now, pause};
use crate::tracer::space::SpaceId;
use crate::tracer::thread::Thread;
use crate::tracer::{Event, Loss};
use crate::vm::{Deltas, Record};

/// How long a firing under way is waited for. Only a thread that gets no CPU takes this long.
const FIRING_PATIENCE: u64 = 2000 * MILLISECOND;
/// Past these sizes, what has been gathered is sent without waiting for its time.
const HELD_BYTES: usize = 256 << 10;
const DELTA_BYTES: usize = 4 << 20;
const MOST_HELD_BYTES: usize = 8 << 20;

/// What a firing must have done to count as out of the way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Until {
    /// Ended, or be waiting for the helper.
    Waiting,
    Ended,
}

struct Held {
    time: u64,
    bytes: Range<usize>,
    acts_on_aggregations: bool,
}

pub struct Collector {
    held: Vec<Held>,
    bytes: Vec<u8>,
    /// How many of those bytes were kept back the last time.
    kept: usize,
    last_pass: u64,
    deltas: Deltas,
    losses: HashMap<Loss, u64>,
    stalled: bool,
    /// Whether records have been seen lately.
    pub expect_records: bool,
    /// The spaces with a call that has not been answered yet.
    pub postponed: Vec<SpaceId>,
    /// The thread whose firing the helper is running.
    pub firing: Option<i32>,
    /// Whether an agent and the helper can run at once, so that either gains by spinning.
    pub polls: bool,
}

impl Default for Collector {
    fn default() -> Collector {
        let cpus = nix::sched::sched_getaffinity(nix::unistd::Pid::from_raw(0));
        let polls = cpus
            .is_ok_and(|cpus| (0..nix::sched::CpuSet::count()).filter(|&cpu| cpus.is_set(cpu) == Ok(true)).count() > 1);
        Collector {
            held: Vec::new(),
            bytes: Vec::new(),
            kept: 0,
            last_pass: 0,
            deltas: Deltas::default(),
            losses: HashMap::new(),
            stalled: false,
            expect_records: false,
            postponed: Vec::new(),
            firing: None,
            polls,
        }
    }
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
    fn thread_mut(&mut self, tid: Option<i32>) -> Option<&mut Thread> {
        tid.map_or(Some(&mut self.own), |tid| self.threads.get_mut(&tid))
    }

    fn slotted(&self) -> Vec<Option<i32>> {
        self.threads
            .values()
            .filter(|thread| thread.slot.is_some())
            .map(|thread| Some(thread.tid))
            .chain([None])
            .collect()
    }

    /// Empties a thread's ring, and gives the time of the last record.
    fn take_records(&mut self, tid: Option<i32>) -> Option<u64> {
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
            let Collector { held, bytes: all, .. } = &mut self.collector;
            let start = all.len();
            all.extend_from_slice(ids.as_flattened());
            all.extend_from_slice(&(bytes.len() as i32).to_ne_bytes());
            all.extend_from_slice(bytes);
            // A record from the future is garbage, or from another time namespace, or only just written.
            let time = if record.time > present + 100 * MILLISECOND { present } else { record.time };
            held.push(Held { time, bytes: start..all.len(), acts_on_aggregations });
            last = Some(time);
        });
        self.collector.expect_records = true;
        last
    }

    /// Sends the records that are known to be in order; or `all`, whatever the consumer and the firings are doing.
    pub(super) fn collect_records(&mut self, all: bool) {
        if self.outbox.is_full() && !all {
            return;
        }
        self.set_stalled(false);
        let (start, last_pass) = (now(), self.collector.last_pass);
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

        let Collector { held, bytes, .. } = &mut self.collector;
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
        (self.collector.last_pass, self.collector.kept) = (start, self.collector.bytes.len());
        self.collector.expect_records = !due.is_empty() || !self.collector.held.is_empty();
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

    /// Sends what has grown large.
    pub(super) fn send_surplus(&mut self) {
        if self.collector.bytes.len() - self.collector.kept > HELD_BYTES {
            self.collect_records(false);
        }
        if self.collector.deltas.size() > DELTA_BYTES && !self.outbox.is_full() {
            self.send_deltas();
        }
    }

    fn set_stalled(&mut self, stalled: bool) {
        if std::mem::replace(&mut self.collector.stalled, stalled) || stalled {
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
        let may_wait = self.config.waits_for_consumer && !self.collector.stalled && !thread.wants_trap;
        let since = thread.throttled_since.take().unwrap_or_else(now);
        thread.throttled_since = (may_wait && self.outbox.is_worth_waiting(since)).then_some(since);
        thread.throttled_since.is_some()
    }

    /// The same wait, for a firing that runs in the helper.
    pub(super) fn await_consumer(&mut self) {
        let since = now();
        self.outbox.flush();
        while self.config.waits_for_consumer && !self.collector.stalled && self.outbox.is_worth_waiting(since) {
            pause(u64::MAX);
            self.outbox.flush();
        }
    }

    pub(super) fn make_room_for_records(&mut self, tid: Option<i32>) -> bool {
        let must_get_on = self.thread_mut(tid).is_some_and(|thread| thread.wants_trap) && !self.collector.stalled;
        if self.outbox.is_full() && !must_get_on {
            self.set_stalled(true);
            return false;
        }
        let last = self.take_records(tid).unwrap_or(0);
        let floor = last.max(self.collector.last_pass);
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

    pub(super) fn collect_strays(&mut self, id: SpaceId) {
        let span = self.spaces.get(&id).and_then(|space| space.span.as_ref());
        self.collector.lose(Loss::Firings, span.map_or(0, |span| span.header().strays.swap(0, Relaxed)));
    }

    /// Takes everything from the slot of a thread that is not running.
    pub(super) fn empty_slot(&mut self, tid: i32) {
        self.take_records(Some(tid));
        self.drain_both_tables(Some(tid));
        self.take_losses(Some(tid));
    }

    /// Drops the records of a thread that is ending, if too many are held for a consumer that takes none.
    pub(super) fn shed_records(&mut self, tid: i32) {
        if self.collector.bytes.len() < MOST_HELD_BYTES || self.phase == Phase::Ending {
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

    pub(super) fn empty_private_slot(&mut self, tid: i32) {
        if self.threads.get(&tid).is_some_and(|thread| thread.shared_slot().is_none()) {
            self.empty_slot(tid);
        }
    }

    /// Waits for a thread to be done with `firing`. Returns false if it takes too long.
    fn await_firing(&mut self, tid: i32, firing: Option<u32>, until: Until, deadline: u64) -> bool {
        for round in 0.. {
            let Some(thread) = self.threads.get_mut(&tid) else { break };
            let Some(slot) = thread.slot.clone() else { break };
            if firing.is_none()
                || slot.firing() != firing
                || thread.parked.is_some()
                || self.collector.firing == Some(tid)
            {
                break;
            }
            match slot.call() {
                Some((call, _)) if until == Until::Waiting || call == CALL_FIRE => break,
                _ if thread.stuck_in == firing || now() > deadline => {
                    thread.stuck_in = firing;
                    return false;
                }
                Some(_) => self.serve_thread(tid),
                None => match ptrace::peek_thread(tid) {
                    None => pause(round),
                    // In a firing, none of these stops fires a probe, so they can be served from inside another.
                    Some(Report::Stopped(
                        stopped,
                        cause @ (Cause::Signal(_) | Cause::Trap { .. } | Cause::Syscall),
                    )) if stopped.registers().is_ok_and(|registers| {
                        self.spaces[&thread.space].zone(thread, registers.rip) == Zone::Firing
                    }) =>
                    {
                        self.on_report(Report::Stopped(stopped, cause));
                    }
                    Some(_) => break,
                },
            }
        }
        true
    }

    /// After this, a firing either shows in its slot or sees all that the helper has done so far.
    fn fence(&self) {
        if self.spaces.values().any(|space| space.span.as_ref().is_some_and(|span| span.is_unfenced())) {
            crate::tracer::os::fence::all_threads();
        }
    }

    /// Waits for the firings that are under way in a space.
    pub(super) fn await_firings(&mut self, id: SpaceId, until: Until) -> bool {
        self.fence();
        let tids = self.spaces.get(&id).map_or(&[][..], |space| &space.threads);
        let firings: Vec<_> =
            tids.iter().map(|tid| (*tid, self.threads[tid].shared_slot().and_then(|slot| slot.firing()))).collect();
        let deadline = now() + FIRING_PATIENCE;
        firings.into_iter().filter(|&(tid, firing)| !self.await_firing(tid, firing, until, deadline)).count() == 0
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
        self.spaces.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| self.collect_strays(id));
        self.collector.losses.drain().for_each(|(what, count)| self.outbox.event(Event::Lost { what, count }));
    }

    pub(super) fn collect_everything(&mut self) {
        self.collect_records(true);
        self.collect_aggregations();
        self.collect_losses();
    }
}
