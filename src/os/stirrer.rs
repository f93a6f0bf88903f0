//! A thread that makes one CPU's scheduler choose anew at random instants.
//!
//! A busy CPU otherwise changes hands at its ticks, since that is when the kernel sees that a time slice has ended. It also
//! sees that whenever a thread wakes there, so this one does nothing but wake.

use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;

use super::{random, tick};

/// About one change of hands in this many still happens at a tick.
const WAKES_PER_TICK: u64 = 12;

/// The thread ends soon after this is dropped.
pub struct Stirrer {
    _wanted: Arc<()>,
}

fn stir(cpu: usize, wanted: Weak<()>) -> nix::Result<()> {
    let mut only = CpuSet::new();
    only.set(cpu)?;
    sched_setaffinity(Pid::from_raw(0), &only)?;
    // With slack, the kernel would join some of the wakes to a tick.
    nix::sys::prctl::set_timerslack(1)?;
    let longest = 2 * tick() / WAKES_PER_TICK;
    while wanted.strong_count() > 0 {
        std::thread::sleep(Duration::from_nanos(random() % longest));
    }
    Ok(())
}

impl Stirrer {
    pub fn start(cpu: usize) -> io::Result<Stirrer> {
        let wanted = Arc::new(());
        let weak = Arc::downgrade(&wanted);
        let run = move || stir(cpu, weak).inspect_err(|why| log::debug!("cannot stir CPU {cpu}: {why}"));
        std::thread::Builder::new().name("stirrer".into()).stack_size(64 << 10).spawn(run)?;
        Ok(Stirrer { _wanted: wanted })
    }
}
