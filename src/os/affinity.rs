//! Which CPUs the helper's main thread runs on.

use std::sync::LazyLock;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

const OWN: Pid = Pid::from_raw(0);

/// The CPUs that the user has allowed. They are read before any is given up.
static ALLOWED: LazyLock<Option<CpuSet>> = LazyLock::new(|| sched_getaffinity(OWN).ok());

/// Moves the calling thread to any allowed CPU but `cpus`. It fails if that leaves none.
pub fn avoid(cpus: impl IntoIterator<Item = usize>) -> nix::Result<()> {
    let Some(mut rest) = *ALLOWED else { return Ok(()) };
    cpus.into_iter().try_for_each(|cpu| rest.unset(cpu))?;
    sched_setaffinity(OWN, &rest)
}

/// Lets the calling thread run on every allowed CPU again.
pub fn restore() {
    LazyLock::get(&ALLOWED).into_iter().flatten().for_each(|allowed| _ = sched_setaffinity(OWN, allowed));
}
