//! The helper process: the one loop that serves ptrace, the agents, the timers and the front.
//!
//! The other files here handle one kind of event each. They are functions of the [`Owners`], and keep no state but
//! what is their own.

mod calls;
mod changes;
mod departures;
mod drivers;
mod exec;
mod family;
mod flights;
mod front;
mod guards;
mod owners;
mod proc_probes;
mod sampling;
mod steps;
mod stops;
mod syscalls;
mod timers;
mod wall;

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

use self::calls::Calls;
use self::owners::Owners;
use self::timers::Timers;
use super::ids::SpaceId;
use super::jump::Registrar;
use super::outbox::Outbox;
use super::tracees::{Phase, Purpose};
use super::{Config, Error, channel};
use crate::os::{MILLISECOND, fork, now};
use crate::probe::Trigger;

/// How long the helper keeps looking for more work before it sleeps. Waking it costs about as much.
const LINGER: u64 = 50_000;
/// A yield that lasts this long has given the CPU to a busy thread, which only a sleeper's wake-up would preempt.
const CROWDED: u64 = 500_000;
/// How long the helper then sleeps as soon as it has no work, and does not linger.
const CROWDED_FOR: u64 = 200 * MILLISECOND;
/// How long the results wait for threads that were slow to stop, and for processes that are dying.
const STRAGGLERS: u64 = 1000 * MILLISECOND;

struct Helper {
    owners: Owners,
    calls: Calls,
    timers: Timers,
    /// Whether `BEGIN` has fired.
    began: bool,
    signals: SignalFd,
    doorbell: Arc<EventFd>,
    crowded_until: u64,
    /// Whether the last sleep has ended with no SIGCHLD, so that no thread can have anything new to report.
    is_undisturbed: bool,
}

/// Runs in the forked helper, and gives its exit status.
pub fn main(config: Config, socket: UnixStream) -> i32 {
    static PANIC: OnceLock<String> = OnceLock::new();
    fork::close_private_descriptors(socket.as_raw_fd());
    fork::allocate_in_bulk();
    super::logging::after_fork();
    // The front says what went wrong: the helper never writes to the terminal.
    std::panic::set_hook(Box::new(|panic| {
        log::error!("{panic}");
        let _ = PANIC.set(panic.to_string().replace('\n', " "));
    }));
    let mut helper = match Helper::new(config, &socket) {
        Ok(helper) => helper,
        Err(error) => {
            channel::refuse_commands(&socket, &Error::cannot_start(&error));
            return 1;
        }
    };
    drop(socket);
    if catch_unwind(AssertUnwindSafe(|| helper.run())).is_err() {
        let panic = PANIC.get().map_or("panicked", String::as_str);
        helper.owners.outbox.fail(format!("rdtrace has a bug, please report it: its helper {panic}"));
    }
    helper.finish();
    // The front waits for the helper's end, which frees the plans and their files sooner than dropping them does.
    std::mem::forget(helper.owners.enabling);
    0
}

impl Helper {
    fn new(config: Config, socket: &UnixStream) -> io::Result<Helper> {
        let doorbell = Arc::new(EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?);
        let owners = Owners::new(config, Outbox::new(socket.try_clone()?)?, doorbell.clone())?;
        // While SIGCHLD is ignored, the kernel sends none.
        fork::restore_default_action(Signal::SIGCHLD);
        let heeded = SigSet::from_iter([Signal::SIGCHLD, Signal::SIGTERM]);
        let signals = SignalFd::with_flags(&heeded, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        let (calls, timers) = (Calls::default(), Timers::default());
        Ok(Helper { owners, calls, timers, began: false, signals, doorbell, crowded_until: 0, is_undisturbed: false })
    }

    fn is_over(&self) -> bool {
        let Owners { config, tracees, outbox, .. } = &self.owners;
        let deserted = config.end_with_targets && self.began && tracees.is_deserted();
        tracees.phase() == Phase::Ending || outbox.has_failed() || outbox.is_closed() || deserted
    }

    fn run(&mut self) {
        while !self.is_over() {
            self.run_commands();
            let due = self.timers.run(&mut self.owners, self.calls.are_waiting());
            self.owners.outbox.flush();
            if !self.is_over() {
                self.work(due, true);
            }
        }
    }

    /// Serves the targets until `until`, or until they have been quiet for a moment and a wait has then ended.
    fn work(&mut self, until: u64, heed_front: bool) {
        let start = now();
        let mut quiet_since = None;
        loop {
            let owners = &mut self.owners;
            // The kernel looks through every thread for a report, which a fast timer should not have to pay for.
            let may_have_reports = !std::mem::take(&mut self.is_undisturbed) || owners.tracees.is_any_halting();
            let worked = stops::serve(owners, may_have_reports)
                | self.calls.serve(owners, self.crowded_until)
                | changes::advance(owners);
            let worked = worked | drivers::serve(owners);
            let time = now();
            if worked {
                quiet_since = Some(time);
                if time >= until.min(start + MILLISECOND) || self.is_over() || !heed_front {
                    return;
                }
            } else if time >= self.crowded_until && quiet_since.is_some_and(|since| time < until.min(since + LINGER)) {
                std::thread::yield_now();
                if now() - time > CROWDED {
                    self.crowded_until = time + CROWDED_FOR;
                }
            } else if !calls::stop_polling(&owners.tracees) {
                // Whatever the work has left to do is done before sleeping.
                if quiet_since.is_none() {
                    self.sleep(until, heed_front);
                }
                return;
            }
        }
    }

    fn sleep(&mut self, until: u64, heed_front: bool) {
        let Owners { outbox, tracees, .. } = &self.owners;
        let mut front = PollFlags::empty();
        front.set(PollFlags::POLLIN, heed_front);
        front.set(PollFlags::POLLOUT, !outbox.is_empty());
        let readable = [self.signals.as_fd(), self.doorbell.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let mut sources = Vec::from(readable);
        sources.extend((!front.is_empty()).then(|| PollFd::new(outbox.as_fd(), front)));
        let until = if tracees.is_any_halting() { until.min(now() + MILLISECOND) } else { until };
        let until = until.min(drivers::due(tracees));
        let _ = ppoll(&mut sources, Some(Duration::from_nanos(until.saturating_sub(now())).into()), None);
        let [signalled, rung] = [0, 1].map(|index| sources[index].any() == Some(true));
        self.is_undisturbed = !signalled && !rung;
        if rung {
            let _ = self.doorbell.read();
        }
        let signal = signalled.then(|| self.signals.read_signal().ok().flatten()).flatten();
        if signal.is_some_and(|signal| signal.ssi_signo == Signal::SIGTERM as u32) {
            self.stop();
        }
    }

    /// Serves the targets until `done`.
    fn work_until(&mut self, done: impl Fn(&Owners) -> bool) {
        while !done(&self.owners) {
            self.work(now() + 10 * MILLISECOND, false);
            self.owners.outbox.flush();
        }
    }

    /// Serves the targets until the drivers of these spaces have done what was asked of them, or time is up.
    fn await_drivers(&mut self, spaces: &[SpaceId], patience: u64) {
        let deadline = now() + patience;
        self.work_until(|owners| !drivers::are_busy(&owners.tracees, spaces) || now() > deadline);
    }

    /// Starts to let these spaces go, once their runtimes have been restored.
    fn release(&mut self, spaces: &[SpaceId]) {
        self.owners.tracees.forget_unseized(|id, _| spaces.contains(&id.space));
        drivers::retire(&mut self.owners, spaces);
        self.await_drivers(spaces, drivers::RELEASE_PATIENCE);
        spaces.iter().for_each(|&id| self.owners.tracees.halt(id, Purpose::Release));
    }

    /// Ends tracing, and with it the commands.
    fn stop(&mut self) {
        self.owners.tracees.set_phase(Phase::Ending);
        self.owners.commands.condemn(&self.owners.tracees);
        // An `END` clause that may read the target's memory needs the target alive.
        let end = self.owners.script.facts_at(Trigger::End);
        if !(end.reads_numbers || end.reads_strings) || self.owners.commands.held().next().is_some() {
            self.owners.commands.kill();
        }
    }

    /// Releases every target, runs `END` and sends what is left.
    fn finish(&mut self) {
        // When the front has died, no one has asked for the commands to end.
        if !self.owners.outbox.is_closed() {
            self.stop();
        }
        self.owners.tracees.set_phase(Phase::Ending);
        self.release(&self.owners.tracees.space_ids());
        self.work_until(|owners| owners.tracees.spaces().next().is_none());
        let deadline = now() + STRAGGLERS;
        self.work_until(|owners| !owners.tracees.has_stragglers() || now() > deadline);
        let owners = &mut self.owners;
        owners.tracees.detach_unclaimed();
        owners.gatherer().collect_everything();
        if self.began {
            owners.services().fire_own(Trigger::End);
            owners.gatherer().collect_everything();
        }
        owners.commands.kill();
        owners.registrars.iter().for_each(Registrar::await_end);
        let unmatched = owners.enabling.unmatched().filter(|_| owners.commands.held().next().is_none());
        unmatched.into_iter().for_each(|why| owners.outbox.fail(why));
        owners.outbox.end();
        self.answer_last_commands();
    }
}
