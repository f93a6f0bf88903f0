//! Keeping threads out of step with the scheduler's tick, at which their timers expire.
//!
//! A tick is a fair sample only if what a thread does has nothing to do with it. That fails in two ways for a thread that
//! works in *bursts* of a few ticks or less:
//!
//! - If it must wait for a busy CPU, it gets one at a tick. So the next tick always finds it equally far into its burst,
//!   or asleep again. A [`Stirrer`] on that CPU makes the waits end at other times.
//! - Each sample holds the thread up, which moves its later bursts against the ticks. If the bursts are regular, the next
//!   samples then crowd into some parts of them. Leaving a few ticks between samples spreads that error and shrinks it.
//!
//! Neither helps a thread that a timer wakes, and that then gets its CPU at once. Such threads are picked out here for [`super::looks`].

use hashbrown::{HashMap, HashSet};

use super::rhythm::{Regularity, Rhythm};
use crate::os::stirrer::Stirrer;
use crate::os::{now, random, tick};
use crate::procfs::sleep::Usage;
use crate::procfs::{Fields, Stat};

/// A thread works in bursts if it sleeps at least once in this many ticks of CPU time.
const LONGEST_BURST: u64 = 8;
/// Its CPU is busy if it runs for less than this many times as long as it waits.
const RUNS_PER_WAIT: u64 = 8;
/// How many threads are looked at in one turn.
const LOOKED_AT_ONCE: usize = 32;
/// Going through a thousand idle threads in every round would cost more than the looks do.
const ROUNDS_PER_CENSUS: u64 = 10;
const MOST_STIRRERS: usize = 16;
/// A short profile suffers more from chance than from crowding. So the gap grows by a tick with each so many samples.
const SAMPLES_PER_WIDENING: u64 = 128;
/// The mean gap at its widest, in ticks.
const WIDEST_GAP: u64 = 4;
/// A thread gets a new gap after this many samples, in case the last was in step with its bursts.
const SAMPLES_PER_GAP: u64 = 32;
/// After so many traps, a thread's system calls are dense if they have come before one trap in a few.
const TELLING_TRAPS: u64 = 48;
const TRAPS_PER_LATE_ONE: u64 = 4;

/// What is known of how one thread runs.
#[derive(Default)]
struct Pace {
    /// Its times, and how often it had given up its CPU, at the last look.
    seen: (Usage, u64),
    /// How often samples have stopped it since.
    stops: u64,
    has_bursts: bool,
    /// The traps that looks have brought it to, and those of them that a system call came before.
    traps: u64,
    late_traps: u64,
    rhythm: Rhythm,
    /// The CPU for which its bursts have to wait.
    busy_cpu: Option<usize>,
    /// The ticks that have sampled it since it was last given a gap.
    samples: u64,
    has_gap: bool,
    samples_in_step: u64,
}

impl Pace {
    /// Waiting for a CPU can hide a thread's rhythm, and yet leave it in step with the ticks.
    fn may_be_in_step(&self) -> bool {
        match self.rhythm.regularity() {
            Regularity::Certain => true,
            _ if self.busy_cpu.is_some() => {
                self.traps < TELLING_TRAPS || self.late_traps * TRAPS_PER_LATE_ONE < self.traps
            }
            regularity => regularity == Regularity::Likely,
        }
    }

    fn look(&mut self, tid: i32) -> Option<()> {
        self.busy_cpu = None;
        let (before, times) = (self.seen.0, Usage::counted(tid).ok()??);
        let run = times.cpu.checked_sub(before.cpu).filter(|&run| run >= tick())?;
        let switches: u64 = Fields::status(tid).ok()?.get("voluntary_ctxt_switches")?;
        let sleeps = switches.saturating_sub(self.seen.1 + std::mem::take(&mut self.stops));
        self.seen = (times, switches);
        self.has_bursts = sleeps * LONGEST_BURST * tick() >= run;
        self.rhythm.add(now(), sleeps, run);
        if self.has_bursts && times.delay.saturating_sub(before.delay) * RUNS_PER_WAIT > run {
            self.busy_cpu = Some(Stat::of(tid).ok()?.cpu);
        }
        Some(())
    }
}

#[derive(Default)]
pub struct Pacing {
    threads: HashMap<i32, Pace>,
    /// Those that were not idle when that was last asked, and how many rounds of looks at them have begun.
    awake: HashSet<i32>,
    rounds: u64,
    unseen: Vec<i32>,
    stirrers: HashMap<usize, Stirrer>,
    /// The samples that ticks have taken of threads with bursts.
    samples: u64,
}

impl Pacing {
    pub fn add(&mut self, tid: i32) {
        self.threads.insert(tid, Pace::default());
        self.awake.insert(tid);
    }

    pub fn forget(&mut self, tid: i32) {
        self.threads.remove(&tid);
        self.awake.remove(&tid);
    }

    fn awake(&self) -> impl Iterator<Item = (i32, &Pace)> {
        self.awake.iter().filter_map(|&tid| Some((tid, self.threads.get(&tid)?)))
    }

    /// Notes that a tick has sampled a thread that is in step with the ticks, whatever its rhythm. Returns whether that has
    /// gone on for too long to hope that it will be sampled otherwise.
    pub fn note_in_step(&mut self, tid: i32) -> bool {
        self.threads.get_mut(&tid).is_some_and(|pace| {
            pace.rhythm.presume();
            pace.samples_in_step += 1;
            pace.samples_in_step > SAMPLES_PER_WIDENING
        })
    }

    /// Notes that a sample has stopped a thread.
    pub fn note_stop(&mut self, tid: i32) {
        self.threads.entry(tid).and_modify(|pace| pace.stops += 1);
    }

    /// Notes that a tick has sampled a thread. Gives the least CPU time between its samples from now on, if that is to
    /// change.
    pub fn next_gap(&mut self, tid: i32) -> Option<u64> {
        let pace = self.threads.get_mut(&tid)?;
        if !pace.has_bursts {
            return std::mem::take(&mut pace.has_gap).then_some(0);
        }
        (self.samples, pace.samples) = (self.samples + 1, pace.samples + 1);
        if pace.samples < SAMPLES_PER_GAP || self.samples < SAMPLES_PER_WIDENING {
            return None;
        }
        (pace.samples, pace.has_gap) = (0, true);
        let mean = (tick() + tick() * self.samples / SAMPLES_PER_WIDENING).min(tick() * WIDEST_GAP);
        Some(mean * 3 / 4 + random() % (mean / 2))
    }

    /// Notes that a look has brought a thread to a trap, and whether it was still in its own code by then.
    pub fn note_trap(&mut self, tid: i32, is_in_time: bool) {
        let Some(pace) = self.threads.get_mut(&tid) else { return };
        (pace.stops, pace.traps, pace.late_traps) =
            (pace.stops + 1, pace.traps + 1, pace.late_traps + u64::from(!is_in_time));
    }

    /// The threads that ticks may not sample fairly: first the regular ones, and of those alike the busiest.
    pub fn out_of_reach(&self) -> Vec<i32> {
        let bursting = self.awake().filter(|(_, pace)| pace.has_bursts && pace.may_be_in_step());
        let ranked =
            bursting.filter_map(|(tid, pace)| Some((pace.rhythm.regularity(), pace.rhythm.share(now())?, tid)));
        let mut threads = Vec::from_iter(ranked);
        threads.sort_by(|one, other| other.0.cmp(&one.0).then(other.1.total_cmp(&one.1)));
        threads.into_iter().map(|(.., tid)| tid).collect()
    }

    /// Looks at the next few threads, leaving out those that are `idle`, and stirs the CPUs that bursts wait for.
    pub fn review(&mut self, idle: impl FnOnce() -> HashSet<i32>) {
        if self.unseen.is_empty() && !self.threads.is_empty() {
            if self.rounds % ROUNDS_PER_CENSUS == 1 {
                let idle = idle();
                self.awake = self.threads.keys().copied().filter(|tid| !idle.contains(tid)).collect();
            }
            self.rounds += 1;
            self.unseen.extend(&self.awake);
        }
        for tid in self.unseen.split_off(self.unseen.len().saturating_sub(LOOKED_AT_ONCE)) {
            self.threads.get_mut(&tid).and_then(|pace| pace.look(tid));
        }
        let busy = HashSet::<usize>::from_iter(self.awake().filter_map(|(_, pace)| pace.busy_cpu));
        self.stirrers.retain(|cpu, _| busy.contains(cpu));
        for cpu in busy {
            if self.stirrers.len() < MOST_STIRRERS && !self.stirrers.contains_key(&cpu) {
                self.stirrers.extend(Stirrer::start(cpu).map(|stirrer| (cpu, stirrer)));
            }
        }
    }
}
