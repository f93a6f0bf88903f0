//! Choosing the threads in which `profile` probes are to fire.

use hashbrown::HashMap;

use crate::procfs::{self, Stat};
use crate::tracer::tracees::Tracees;

/// A thread that has used no CPU for this many periods is looked at only once in as many.
const IDLE_TURNS: u32 = 16;

/// A thread's account with the `profile` probes.
#[derive(Default)]
struct Account {
    /// For each period, the CPU time that its samples have stood for.
    accounted: HashMap<u64, u64>,
    /// Its CPU time when it was last looked at.
    used: u64,
    /// The periods whose probes fire at its next trap.
    due: Vec<u64>,
    /// How many turns in a row it has used no CPU.
    idle: u32,
}

#[derive(Default)]
pub struct Sampler(HashMap<i32, Account>);

impl Sampler {
    /// Interrupts the threads that are on a CPU. One that only waits for a CPU looks the same, so each gets as many
    /// samples as there are periods in the CPU time that it uses.
    pub fn request(&mut self, tracees: &mut Tracees, period: u64, turn: u32) {
        let mut running = Vec::new();
        for thread in tracees.threads().filter(|thread| tracees.is_started(thread.id.pid)) {
            let tid = thread.id.tid;
            let account = self.0.entry(tid).or_default();
            if account.idle >= IDLE_TURNS && !turn.wrapping_add(tid as u32).is_multiple_of(IDLE_TURNS) {
                continue;
            }
            let Ok(used) = procfs::cpu_time(tid) else { continue };
            let is_idle = std::mem::replace(&mut account.used, used) == used;
            account.idle = if is_idle { account.idle.saturating_add(1) } else { 0 };
            let accounted = account.accounted.entry(period).or_insert(used);
            *accounted = used.saturating_sub(period.saturating_mul(2 * u64::from(IDLE_TURNS))).max(*accounted);
            let is_running = || Stat::of(tid).is_ok_and(|stat| stat.state == 'R');
            if used >= *accounted && !account.due.contains(&period) && is_running() {
                account.due.push(period);
                running.push(tid);
            }
        }
        running.into_iter().for_each(|tid| tracees.request_trap(tid));
    }

    /// The periods for which a thread has been interrupted.
    pub fn take_due(&mut self, tid: i32) -> Vec<u64> {
        self.0.get_mut(&tid).map(|account| std::mem::take(&mut account.due)).unwrap_or_default()
    }

    /// Notes that a sample has been taken.
    pub fn account(&mut self, tid: i32, period: u64) {
        *self.0.entry(tid).or_default().accounted.entry(period).or_default() += period;
    }

    pub fn forget(&mut self, tid: i32) {
        self.0.remove(&tid);
    }
}
