//! What the helper does by the clock: `tick` and `profile` probes, waits whose time is up, and its chores.

use std::sync::atomic::Ordering::Relaxed;

use super::{Helper, Phase};
use crate::arch::abi::PAGE;
use crate::os::{MILLISECOND, now};
use crate::probe::Kind;
use crate::tracer::space::Purpose;

const CHORES: u64 = 100 * MILLISECOND;
/// How often records are gathered while they keep coming.
const RECORDS: u64 = 10 * MILLISECOND;
/// Aggregations and losses are gathered at every so many chores, so that a killed helper loses little.
const CHORES_PER_DRAIN: u64 = 10;
const OBSERVED_PER_CHORE: usize = 8;
/// Ticks that are later than this are skipped, as after a suspend.
const LATEST_TICK: u64 = 1000 * MILLISECOND;

struct Timer {
    kind: Kind,
    period: u64,
    next: u64,
    turn: u32,
}

#[derive(Default)]
pub struct Timers {
    probes: Vec<Timer>,
    next_chores: u64,
    chores: u64,
    last_records: u64,
    /// The threads that are next to be observed.
    unobserved: Vec<i32>,
}

impl Timers {
    /// Runs the timers among `kinds`. Those that already run keep their phase.
    pub fn restart(&mut self, kinds: impl Iterator<Item = Kind>) {
        let (start, mut before) = (now(), std::mem::take(&mut self.probes));
        for kind in kinds {
            let (Kind::Tick(period) | Kind::Profile(period)) = kind else { continue };
            let period = u64::try_from(period.as_nanos()).unwrap_or(u64::MAX);
            let running = before.iter().position(|timer| timer.kind == kind).map(|index| before.swap_remove(index));
            self.probes.push(running.unwrap_or(Timer { kind, period, next: start.saturating_add(period), turn: 0 }));
        }
        // Of two that are due at once, the faster fires first.
        self.probes.sort_by_key(|timer| timer.period);
    }
}

impl Helper {
    /// Does what is due, and gives the time at which something next is.
    pub(super) fn run_timers(&mut self) -> u64 {
        let time = now();
        while self.phase == Phase::Running {
            let Some(timer) =
                self.timers.probes.iter_mut().filter(|timer| timer.next <= time).min_by_key(|timer| timer.next)
            else {
                break;
            };
            let latest = if matches!(timer.kind, Kind::Tick(_)) { LATEST_TICK } else { 0 };
            let skipped = (time - timer.next).saturating_sub(latest) / timer.period;
            timer.next = timer.next.saturating_add((skipped + 1).saturating_mul(timer.period));
            timer.turn = timer.turn.wrapping_add(1);
            match (timer.kind, timer.period, timer.turn) {
                (Kind::Profile(_), period, turn) => self.request_samples(period, turn),
                (kind, ..) => self.fire_own(kind),
            }
        }
        if time >= self.timers.next_chores {
            self.timers.next_chores = time + CHORES;
            self.do_chores();
        } else if self.records.expected && time >= self.timers.last_records + RECORDS {
            self.timers.last_records = time;
            self.collect_records(false);
        }
        self.send_surplus();

        let mut next = self.timers.next_chores;
        let deadlines = self
            .threads
            .values()
            .filter(|thread| !thread.wants_trap)
            .filter_map(|thread| Some((thread.tid, thread.waiting.deadline?)));
        for (tid, deadline) in deadlines.collect::<Vec<_>>() {
            if deadline <= time { self.request_trap(tid) } else { next = next.min(deadline) }
        }
        if self.records.expected || self.calls.are_waiting() {
            next = next.min(time + RECORDS);
        }
        self.timers.probes.iter().map(|timer| timer.next).fold(next, u64::min)
    }

    fn do_chores(&mut self) {
        self.timers.chores += 1;
        let epoch = self.timers.chores % (PAGE - 1) + 1;
        self.spaces
            .values()
            .filter_map(|space| space.span.as_ref())
            .for_each(|span| span.header().epoch.store(epoch, Relaxed));
        self.collect_records(false);
        for id in Vec::from_iter(self.spaces.keys().copied()) {
            if self.collect_strays(id) && self.spaces[&id].gives_slots() {
                // The program has taken the gs register for itself, and the change gives it breakpoints.
                self.halt(id, Purpose::Change);
            }
        }
        if self.timers.chores.is_multiple_of(CHORES_PER_DRAIN) && !self.outbox.is_full() {
            self.collect_aggregations();
            self.collect_losses();
        }
        if self.timers.chores.is_multiple_of(CHORES_PER_DRAIN) {
            self.spaces.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| self.report_unraised(id));
        }
        if self.timers.unobserved.is_empty() {
            self.timers.unobserved.extend(self.threads.keys());
        }
        for tid in self.timers.unobserved.split_off(self.timers.unobserved.len().saturating_sub(OBSERVED_PER_CHORE)) {
            self.threads.entry(tid).and_modify(|thread| thread.waiting.observe(tid));
        }
        if self.phase == Phase::Running {
            self.search_new();
        }
    }
}
