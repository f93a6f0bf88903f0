//! The `wall` probes, which fire in every thread whether it runs or not, and interrupt none.
//!
//! In each period every thread earns one firing. A thread that is asleep is looked at through `/proc`, and its firing
//! runs at once, with the stack that it had when it was first seen there. A thread that is awake is *owed* its firing
//! until the kernel next samples it, as for a `profile` probe, since any other stop could cut a system call short.
//!
//! On a busy CPU the helper runs when the target sleeps, and so finds it asleep too often. The scheduler's own counts
//! of each thread's time put that right.

mod movement;
mod names;
pub mod once;
mod sleeper;

use std::time::Duration;

use hashbrown::{HashMap, HashSet};

use self::movement::{Watch, Watched};
use self::sleeper::{Look, Visit};
use super::owners::Owners;
use crate::arch::abi::{General, PC};
use crate::os::{MILLISECOND, now};
use crate::probe::Trigger;
use crate::tracer::firing::Context;
use crate::tracer::ids::{SpaceId, ThreadId};
use crate::tracer::tracees::Phase;

/// A thread that is awake is sampled at least this often, in its own CPU time.
const LONGEST_INTERVAL: u64 = 10 * MILLISECOND;
/// A firing that has been owed for this long is made wherever its thread is next seen.
const PATIENCE: u64 = 1000 * MILLISECOND;
/// By how many periods a thread's time awake may be ahead of its firings there.
const LEEWAY: i64 = 2;
/// The most firings that one round makes up for, when the helper is late.
const MOST_FIRINGS: u64 = 200_000;

/// The firings that a thread has earned and not yet had.
#[derive(Default)]
struct Debt {
    count: u64,
    since: u64,
}

impl Debt {
    fn add(&mut self, count: u64, time: u64) {
        self.since = if self.count == 0 { time } else { self.since };
        self.count += count;
    }

    /// Takes the firings that are due with those of `self`: those of `other` too, if they have waited long enough.
    fn take(&mut self, other: &mut Debt, time: u64) -> u64 {
        let is_overdue = time.saturating_sub(other.since) > PATIENCE;
        std::mem::take(&mut self.count) + if is_overdue { std::mem::take(&mut other.count) } else { 0 }
    }
}

impl Watched {
    /// Earns `count` firings, having been found awake or not.
    fn earn(&mut self, count: u64, is_awake: bool, period: u64, time: u64) {
        let owed_awake = if is_awake { count } else { count.min((self.lead / period as i64 - LEEWAY).max(0) as u64) };
        self.lead = self.lead.saturating_sub_unsigned(owed_awake.saturating_mul(period));
        self.awake.add(owed_awake, time);
        self.asleep.add(count - owed_awake, time);
    }
}

/// One `wall-N`.
struct Wall {
    period: u64,
    next: u64,
    /// That of the script for which the sleepers' stacks were taken.
    generation: u64,
    spaces: HashMap<SpaceId, Watch>,
}

#[derive(Default)]
pub struct Walls(Vec<Wall>);

fn trigger(period: u64) -> Trigger {
    Trigger::Wall(Duration::from_nanos(period))
}

/// The CPU time between the kernel's samples that a probe of this period needs.
pub fn interval(period: u64) -> u64 {
    period.min(LONGEST_INTERVAL)
}

impl Walls {
    /// Runs a probe for each of `periods`. Those that already run keep their phase.
    pub fn restart(&mut self, periods: &[u64]) {
        self.0.retain(|wall| periods.contains(&wall.period));
        for &period in periods {
            if self.0.iter().all(|wall| wall.period != period) {
                self.0.push(Wall { period, next: now().saturating_add(period), generation: 0, spaces: HashMap::new() });
            }
        }
    }

    /// The threads that are known to have been asleep of late.
    pub fn idle_threads(&self) -> HashSet<i32> {
        let threads = self.0.iter().take(1).flat_map(|wall| wall.spaces.values()).flat_map(|watch| &watch.threads);
        threads.filter(|thread| thread.is_idle()).map(|thread| thread.tid).collect()
    }
}

impl Wall {
    fn round(&mut self, owners: &mut Owners, time: u64) {
        let due = (time - self.next) / self.period + 1;
        self.next = self.next.saturating_add(due.saturating_mul(self.period));
        let count = due.min(PATIENCE / self.period).min(MOST_FIRINGS / owners.tracees.threads().count().max(1) as u64);
        if count.max(1) < due {
            let text = "a `wall` probe has fallen behind, so some of its firings are missing; give it a lower rate";
            owners.outbox.notice(text.into());
        }
        let is_outdated = std::mem::replace(&mut self.generation, owners.script.generation()) != self.generation;
        self.spaces.retain(|&id, _| owners.tracees.space(id).is_some());
        for id in owners.tracees.space_ids() {
            let Some(mut visit) = Visit::new(owners, id, trigger(self.period)) else { continue };
            let watch = self.spaces.entry(id).or_default();
            watch.update(&owners.tracees, id, time);
            for thread in &mut watch.threads {
                let mut is_awake = false;
                if is_outdated || !thread.is_idle() {
                    let look = visit.look(owners, thread.tid, thread.sight.take().filter(|_| !is_outdated));
                    is_awake = matches!(look, Look::Awake);
                    thread.sight = if let Look::Asleep(sight) = look { Some(sight) } else { None };
                }
                thread.earn(count.max(1), is_awake, self.period, time);
            }
            names::check(watch, visit.pid(), time);
            visit.borrow_slots(owners, watch.threads.iter().filter(|it| it.sight.is_some()).map(|it| it.tid));
            for Watched { tid, sight, asleep, awake, .. } in &mut watch.threads {
                sight.iter().for_each(|sight| visit.fire(owners, *tid, sight, || asleep.take(awake, time)));
            }
            visit.end();
        }
    }
}

/// Fires what is due, and gives the time at which something next is.
pub fn run(owners: &mut Owners, time: u64) -> u64 {
    // In a halt no thread is where it wants to be. The round waits, and makes up for the time.
    let is_halting = || owners.tracees.spaces().any(|(id, _)| owners.tracees.is_worth_awaiting(id));
    if owners.walls.0.is_empty() || owners.tracees.phase() != Phase::Running || is_halting() {
        return u64::MAX;
    }
    let mut walls = std::mem::take(&mut owners.walls);
    walls.0.iter_mut().filter(|wall| wall.next <= time).for_each(|wall| wall.round(owners, time));
    owners.walls = walls;
    owners.walls.0.iter().map(|wall| wall.next).fold(u64::MAX, u64::min)
}

/// Makes the firings that a thread is owed, now that the kernel has stopped it after `sampled` of its CPU time.
pub fn pay(owners: &mut Owners, id: ThreadId, sampled: u64, general: &General) {
    let owed = |wall: &mut Wall| {
        let thread = wall.spaces.get_mut(&id.space)?.threads.iter_mut().find(|thread| thread.tid == id.tid)?;
        Some((wall.period, thread.awake.take(&mut thread.asleep, now())))
    };
    let walls = owners.walls.0.iter_mut().filter(|wall| interval(wall.period) == sampled);
    for (period, count) in Vec::from_iter(walls.filter_map(owed)) {
        for _ in 0..count {
            owners.services().fire_event(id.tid, trigger(period), general, Context::given(&[general[PC]]));
        }
    }
}
