//! The helper process: its state, and the one loop that serves ptrace, the agents, the timers and the front.

mod attach;
mod calls;
mod collect;
mod commands;
mod discovery;
mod enabling;
mod exec;
mod family;
mod faults;
mod firing;
mod globals;
mod grace;
mod halts;
mod launches;
mod moved;
mod notices;
mod proc_probes;
mod records;
mod requests;
mod sampling;
mod stops;
mod syscalls;
mod timers;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

use super::Config;
use super::launch::{Inheritance, Launch};
use super::outbox::Outbox;
use super::script::{Hook, Image, Script};
use super::slot::{Identity, SlotRef};
use super::space::{Plans, Space, SpaceId};
use super::thread::Thread;
use crate::elf::Files;
use crate::events::Event;
use crate::os::ptrace::Stopped;
use crate::os::{MILLISECOND, fork, now};
use crate::probe::{self, Kind};
use crate::stack::{Interner, Walker};

/// How long the helper keeps looking for more work before it sleeps. Waking it costs about as much.
const LINGER: u64 = 50_000;
/// A yield that lasts this long has given the CPU to a busy thread, which only a sleeper's wake-up would preempt.
const CROWDED: u64 = 500_000;
/// How long the helper then does not linger.
const SHY: u64 = 200 * MILLISECOND;
/// How long the results wait for threads that were slow to stop, and for processes that are dying.
const STRAGGLERS: u64 = 1000 * MILLISECOND;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// Sites may be enabled, but nothing fires before `BEGIN`.
    Starting,
    Running,
    /// Nothing fires but `END`.
    Ending,
}

struct Process {
    identity: Identity,
    /// The process named by `-c` or `-p` that it is or descends from.
    named: Option<i32>,
    /// The first of its ancestors to be traced, or itself.
    root: i32,
    parent: i32,
    threads: usize,
    /// False while a command still runs the helper's code, before its exec.
    started: bool,
}

struct Helper {
    config: Config,
    phase: Phase,
    began: bool,
    exit: Option<i32>,
    /// Why tracing cannot give a right answer.
    failure: Option<String>,
    outbox: Outbox,
    signals: SignalFd,
    /// Until when the helper sleeps as soon as it has no work.
    shy_until: u64,
    ring: Arc<EventFd>,
    inheritance: Inheritance,
    front: Identity,

    script: Script,
    /// The built-in probes, which run in the helper alone.
    image: Image,
    builtins: HashMap<Kind, Rc<Hook>>,
    /// The slot of `BEGIN`, `END` and `tick`.
    own: Thread,
    /// The thread whose firing the helper is running.
    firing_for: Option<i32>,
    traces_syscalls: bool,
    /// The descriptions that have yet to match in a command, each with why it has not so far.
    pending: Vec<(probe::Description, String)>,

    threads: HashMap<i32, Thread>,
    processes: HashMap<i32, Process>,
    /// The latest first.
    departed: VecDeque<proc_probes::Departed>,
    spaces: HashMap<SpaceId, Space>,
    last_space: SpaceId,
    halting: Vec<SpaceId>,
    /// Threads that stopped before their parent reported them.
    unclaimed: HashMap<i32, (Stopped, bool)>,
    /// Threads that were given up before they stopped, to be detached when they do; each with whether its gs base is to be cleared.
    abandoned: HashMap<i32, bool>,
    /// Threads to resume once the others have had their turn.
    served: Vec<Stopped>,
    /// The live processes named by `-c` and `-p`.
    named: Vec<i32>,
    first_named: Option<i32>,
    launches: Vec<Launch>,

    files: Rc<RefCell<Files>>,
    plans: Plans,
    interner: Interner,
    /// That of the first process named, kept after it has gone.
    last_walker: Option<Walker>,
    globals: globals::Globals,
    calls: calls::Calls,
    records: records::Records,
    collector: collect::Collector,
    timers: timers::Timers,
    discovery: discovery::Discovery,
}

/// Runs in the forked helper, and gives its exit status.
pub fn main(config: Config, socket: UnixStream) -> i32 {
    fork::close_private_descriptors(socket.as_raw_fd());
    // The front says what went wrong: the helper never writes to the terminal.
    std::panic::set_hook(Box::new(|_| {}));
    let Ok(mut helper) = Helper::new(config, socket) else { return 1 };
    if let Err(panic) = catch_unwind(AssertUnwindSafe(|| helper.run())) {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        helper.fail(format!("rdtrace has a bug, please report it: {}", message.unwrap_or("its helper panicked")));
    }
    helper.finish();
    0
}

impl Helper {
    fn new(config: Config, socket: UnixStream) -> io::Result<Helper> {
        let inheritance = Inheritance::set_aside()?;
        // While SIGCHLD is ignored, the kernel sends none.
        fork::restore_default_action(Signal::SIGCHLD);
        let heeded = SigSet::from_iter([Signal::SIGCHLD, Signal::SIGTERM]);
        let front = Identity::of(nix::unistd::getppid().as_raw());
        let slot = SlotRef::private()?;
        slot.assign(&front, front.pid);
        Ok(Helper {
            config,
            phase: Phase::Starting,
            began: false,
            exit: None,
            failure: None,
            outbox: Outbox::new(socket)?,
            signals: SignalFd::with_flags(&heeded, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?,
            ring: Arc::new(EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?),
            inheritance,
            shy_until: 0,
            script: Script::default(),
            image: Image::default(),
            builtins: HashMap::new(),
            own: Thread { slot: Some(slot), ..Thread::new(front.pid, front.pid, 0) },
            firing_for: None,
            front,
            traces_syscalls: false,
            pending: Vec::new(),
            threads: HashMap::new(),
            processes: HashMap::new(),
            departed: VecDeque::new(),
            spaces: HashMap::new(),
            last_space: 0,
            halting: Vec::new(),
            unclaimed: HashMap::new(),
            abandoned: HashMap::new(),
            served: Vec::new(),
            named: Vec::new(),
            first_named: None,
            launches: Vec::new(),
            files: Rc::default(),
            plans: Plans::default(),
            interner: Interner::default(),
            last_walker: None,
            globals: globals::Globals::default(),
            calls: calls::Calls::new(),
            records: records::Records::default(),
            collector: collect::Collector::default(),
            timers: timers::Timers::default(),
            discovery: discovery::Discovery::default(),
        })
    }

    fn fail(&mut self, why: String) {
        self.failure.get_or_insert(why);
    }

    fn is_over(&self) -> bool {
        let deserted =
            self.config.end_with_targets && self.began && self.first_named.is_some() && self.named.is_empty();
        self.phase == Phase::Ending || self.failure.is_some() || self.outbox.closed || deserted
    }

    fn run(&mut self) {
        while !self.is_over() {
            self.run_commands();
            let due = self.run_timers();
            self.outbox.flush();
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
            let worked = self.serve_stops() | self.serve_calls() | self.advance_halts();
            let time = now();
            if worked {
                quiet_since = Some(time);
                if time >= until.min(start + MILLISECOND) || self.is_over() || !heed_front {
                    return;
                }
            } else if time >= self.shy_until && quiet_since.is_some_and(|since| time < until.min(since + LINGER)) {
                std::thread::yield_now();
                if now() - time > CROWDED {
                    self.shy_until = time + SHY;
                }
            } else if !self.stop_polling() {
                // Whatever the work has left to do is done before sleeping.
                return if quiet_since.is_none() {
                    self.sleep(until, heed_front)
                };
            }
        }
    }

    fn sleep(&mut self, until: u64, heed_front: bool) {
        let mut front = PollFlags::empty();
        front.set(PollFlags::POLLIN, heed_front);
        front.set(PollFlags::POLLOUT, !self.outbox.is_empty());
        let mut sources = vec![
            PollFd::new(self.signals.as_fd(), PollFlags::POLLIN),
            PollFd::new(self.ring.as_fd(), PollFlags::POLLIN),
        ];
        sources.extend((!front.is_empty()).then(|| PollFd::new(self.outbox.as_fd(), front)));
        let until = if self.halting.is_empty() { until } else { until.min(now() + MILLISECOND) };
        let _ = ppoll(&mut sources, Some(Duration::from_nanos(until.saturating_sub(now())).into()), None);
        let [signalled, rung] = [0, 1].map(|index| sources[index].any() == Some(true));
        if rung {
            let _ = self.ring.read();
        }
        if signalled
            && self
                .signals
                .read_signal()
                .ok()
                .flatten()
                .is_some_and(|signal| signal.ssi_signo == Signal::SIGTERM as u32)
        {
            self.stop();
        }
    }

    /// Serves the targets until `done`.
    fn work_until(&mut self, done: impl Fn(&Helper) -> bool) {
        while !done(self) {
            self.work(now() + 10 * MILLISECOND, false);
            self.outbox.flush();
        }
    }

    /// Releases every target, runs `END` and sends what is left.
    fn finish(&mut self) {
        // When the front has died, no one has asked for the commands to end.
        if !self.outbox.closed {
            self.stop();
        }
        self.set_phase(Phase::Ending);
        let spaces: Vec<_> = self.spaces.keys().copied().collect();
        spaces.into_iter().for_each(|space| self.release(space));
        self.work_until(|helper| helper.spaces.is_empty());
        let deadline = now() + STRAGGLERS;
        self.work_until(|helper| (helper.abandoned.is_empty() && helper.processes.is_empty()) || now() > deadline);
        self.unclaimed.drain().for_each(|(_, (stopped, _))| stopped.detach(0));
        self.collect_everything();
        if self.began {
            self.fire_own(Kind::End);
            self.collect_everything();
        }
        if let Some((description, why)) = self.pending.first().filter(|_| self.launches.iter().all(Launch::is_released))
        {
            self.fail(format!("`{description}` matched no probe in the command: {why}"));
        }
        if let Some(why) = self.failure.take() {
            self.outbox.event(Event::Failed(why));
        }
        self.outbox.event(Event::Ended { exit: self.exit });
        self.answer_last_commands();
    }
}
