//! What the helper does by the clock: `tick` probes, waits whose time is up, and its chores.

use std::sync::atomic::Ordering::Relaxed;

use super::owners::Owners;
use super::{sampling, wall};
use crate::arch::abi::PAGE;
use crate::os::{MILLISECOND, now};
use crate::probe::Trigger;
use crate::tracer::inspection;
use crate::tracer::tracees::{Phase, Purpose};

const CHORES: u64 = 100 * MILLISECOND;
/// How often records are gathered while they keep coming.
const RECORDS: u64 = 10 * MILLISECOND;
/// Aggregations and losses are gathered at every so many chores, so that a killed helper loses little.
const CHORES_PER_DRAIN: u64 = 10;
const OBSERVED_PER_CHORE: usize = 8;
/// Ticks that are later than this are skipped, as after a suspend.
const LATEST_TICK: u64 = 1000 * MILLISECOND;

struct Timer {
    trigger: Trigger,
    period: u64,
    next: u64,
}

#[derive(Default)]
pub struct Timers {
    probes: Vec<Timer>,
    /// The periods of CPU time for the `profile` and `wall` probes, the shortest first. The kernel times those.
    sampled: Vec<u64>,
    /// The periods of the `wall` probes.
    walls: Vec<u64>,
    next_chores: u64,
    chores: u64,
    last_records: u64,
    /// The threads that are next to be observed. First threads have a queue of their own, since a signal that is sent to a
    /// process wakes that one unless it blocks the signal.
    unobserved: [Vec<i32>; 2],
}

impl Timers {
    /// Runs the timers among `triggers`. Those that already run keep their phase.
    pub fn restart(&mut self, triggers: impl Iterator<Item = Trigger>) {
        let (start, mut before) = (now(), std::mem::take(&mut self.probes));
        self.sampled.clear();
        self.walls.clear();
        for trigger in triggers {
            let (Trigger::Tick(period) | Trigger::Profile(period) | Trigger::Wall(period)) = trigger else { continue };
            let period = u64::try_from(period.as_nanos()).unwrap_or(u64::MAX);
            if let Trigger::Profile(_) = trigger {
                self.sampled.push(period);
                continue;
            } else if let Trigger::Wall(_) = trigger {
                self.walls.push(period);
                self.sampled.push(wall::interval(period));
                continue;
            }
            let running =
                before.iter().position(|timer| timer.trigger == trigger).map(|index| before.swap_remove(index));
            self.probes.push(running.unwrap_or(Timer { trigger, period, next: start.saturating_add(period) }));
        }
        // Of two that are due at once, the faster fires first.
        self.probes.sort_by_key(|timer| timer.period);
        self.sampled.sort_unstable();
        self.sampled.dedup();
    }

    /// Does what is due, and gives the time at which something next is. `calls_wait` says whether a thread waits for
    /// an answer that has been postponed.
    pub fn run(&mut self, owners: &mut Owners, calls_wait: bool) -> u64 {
        let time = now();
        sampling::follow(owners, &self.sampled);
        owners.walls.restart(&self.walls);
        let next_round = wall::run(owners, time);
        self.fire_probes(owners, time);
        if time >= self.next_chores {
            self.next_chores = time + CHORES;
            self.do_chores(owners);
        } else if owners.gathering.expects_records() && time >= self.last_records + RECORDS {
            self.last_records = time;
            owners.gatherer().collect_records(false);
        }
        owners.gatherer().send_surplus();

        let mut next = self.next_chores.min(next_round);
        let free = owners.tracees.threads().filter(|thread| !thread.hold.is_wanted());
        for (tid, deadline) in Vec::from_iter(free.filter_map(|it| Some((it.id.tid, it.deadline()?)))) {
            if deadline <= time { owners.tracees.request_trap(tid) } else { next = next.min(deadline) }
        }
        if owners.gathering.expects_records() || calls_wait {
            next = next.min(time + RECORDS);
        }
        self.probes.iter().map(|timer| timer.next).fold(next, u64::min)
    }

    fn fire_probes(&mut self, owners: &mut Owners, time: u64) {
        while owners.tracees.phase() == Phase::Running {
            let due = self.probes.iter_mut().filter(|timer| timer.next <= time);
            let Some(timer) = due.min_by_key(|timer| timer.next) else { break };
            let skipped = (time - timer.next).saturating_sub(LATEST_TICK) / timer.period;
            timer.next = timer.next.saturating_add((skipped + 1).saturating_mul(timer.period));
            owners.services().fire_own(timer.trigger);
        }
    }

    fn do_chores(&mut self, owners: &mut Owners) {
        self.chores += 1;
        let (epoch, drains) = (self.chores % (PAGE - 1) + 1, self.chores.is_multiple_of(CHORES_PER_DRAIN));
        let spans = owners.tracees.spaces().filter_map(|(_, space)| space.span.as_ref());
        spans.for_each(|span| span.header().epoch.store(epoch, Relaxed));
        owners.gatherer().collect_records(false);
        for id in owners.tracees.space_ids() {
            if owners.gatherer().collect_strays(id) && owners.tracees.space(id).is_some_and(|it| it.gives_slots()) {
                // The program has taken the register that points to the slot, and the change gives it breakpoints.
                owners.tracees.halt(id, Purpose::Change);
            }
            if drains {
                owners.enabler().report_unraised(id);
            }
        }
        if drains && !owners.outbox.is_full() {
            owners.gatherer().collect_aggregations();
            owners.gatherer().collect_losses();
        }
        for (queue, are_first) in self.unobserved.iter_mut().zip([true, false]) {
            if queue.is_empty() {
                let ids = owners.tracees.threads().map(|thread| thread.id);
                queue.extend(ids.filter(|id| (id.tid == id.pid) == are_first).map(|id| id.tid));
            }
            let turn = queue.split_off(queue.len().saturating_sub(OBSERVED_PER_CHORE));
            turn.into_iter().for_each(|tid| owners.tracees.observe(tid));
        }
        owners.sampler.check_masks(&mut owners.tracees, || owners.walls.idle_threads());
        owners.tracees.spaces_mut().for_each(|(_, space)| inspection::review(space));
        if owners.tracees.phase() == Phase::Running {
            owners.enabler().search_new();
        }
    }
}
