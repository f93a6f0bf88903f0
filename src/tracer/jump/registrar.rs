//! The thread that registers a process with `membarrier`. A run waits for its end, since the next would take it for one of
//! the program's.

use std::time::Duration;

use crate::os::{MILLISECOND, now};
use crate::procfs::{self, Stat};

/// It needs some 10 ms. After this long it is not looked for, as its id may be another thread's.
const LONGEST_LIFE: u64 = 1000 * MILLISECOND;

#[derive(Clone, Copy)]
pub struct Registrar {
    pid: i32,
    /// Its id in the process's own pid namespace.
    own_id: i32,
    deadline: u64,
}

impl Registrar {
    /// One that has just been started.
    pub fn new(pid: i32, own_id: i32) -> Registrar {
        Registrar { pid, own_id, deadline: now() + LONGEST_LIFE }
    }

    pub fn may_be_alive(&self) -> bool {
        now() < self.deadline
    }

    /// Waits until it has ended, unless its process has been stopped.
    pub fn await_end(&self) {
        let Some(tid) = self.may_be_alive().then(|| procfs::thread_known_as(self.pid, self.own_id)).flatten() else {
            return;
        };
        while self.may_be_alive() && Stat::of(tid).is_ok_and(|stat| stat.state != 'T') {
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}
