//! What the helper knows of one traced thread.

use super::slot::SlotRef;
use super::space::SpaceId;
use super::waits::Waiting;
use crate::arch::inject::Parked;

pub struct Thread {
    pub tid: i32,
    pub pid: i32,
    pub space: SpaceId,
    /// Set while it is held for a change to its address space. A parked thread is never in a firing.
    pub parked: Option<Parked>,
    /// It is to be brought to a trap outside any firing.
    pub wants_trap: bool,
    /// It is in a firing, and will make a system call as it leaves.
    pub leaving: bool,
    /// It did not stop in time for a change, and catches up at its next trap.
    pub missed: bool,
    /// It has not run yet: its `proc` probes are still to fire.
    pub newborn: bool,
    pub slot: Option<SlotRef>,
    pub waiting: Waiting,
    /// The system call that was interrupted and is about to run again.
    pub restarting: Option<i64>,
    /// The system call whose return is to fire.
    pub in_syscall: Option<i64>,
    pub retry: Option<Retry>,
    pub sampling: Sampling,
    /// The aggregation table that it was switched away from, and the firing that it was in then.
    pub flipped: Option<(usize, Option<u32>)>,
    /// A firing that it was seen in, and a time before which that firing can have no record still to come.
    pub firing_since: Option<(u32, u64)>,
    /// A firing that it never finished, which is not waited for again.
    pub stuck_in: Option<u32>,
    /// When it began to wait for room for its records.
    pub throttled_since: Option<u64>,
}

/// A moved instruction that has faulted, and that the program's handler may return to.
pub struct Retry {
    pub original: u64,
    pub copy: u64,
    pub sp: u64,
    pub stops_left: u32,
}

/// A thread's account with the `profile` probes.
#[derive(Default)]
pub struct Sampling {
    /// For each period, the CPU time that its samples have stood for.
    pub accounted: hashbrown::HashMap<u64, u64>,
    /// Its CPU time when it was last looked at.
    pub used: u64,
    /// The periods whose probes fire at its next trap.
    pub due: Vec<u64>,
    /// How many turns in a row it has used no CPU.
    pub idle: u32,
}

impl Thread {
    pub fn new(tid: i32, pid: i32, space: SpaceId) -> Thread {
        Thread {
            tid,
            pid,
            space,
            parked: None,
            wants_trap: false,
            leaving: false,
            missed: false,
            newborn: false,
            slot: None,
            waiting: Waiting::default(),
            restarting: None,
            in_syscall: None,
            retry: None,
            sampling: Sampling::default(),
            flipped: None,
            firing_since: None,
            stuck_in: None,
            throttled_since: None,
        }
    }

    pub fn needs_syscall_stops(&self) -> bool {
        self.leaving || self.waiting.deadline.is_some() || self.retry.is_some()
    }

    /// Its slot, if the agent can use it.
    pub fn shared_slot(&self) -> Option<&SlotRef> {
        self.slot.as_ref().filter(|slot| slot.address.is_some())
    }
}
