//! Working out what the script wants of each process, and telling the user what it will not get.
//!
//! All of this is done while the processes run. The changes themselves are made during a halt.

mod discovery;
mod judging;
mod notices;

use self::discovery::Discovery;
use super::commands::Commands;
use super::ids::SpaceId;
use super::outbox::Outbox;
use super::script::Script;
use super::space::{self, Plans, Space};
use super::tracees::{Purpose, Refused, Tracees};
use super::{Config, Engine};
use crate::probe::Description;
use crate::{elf, procfs};

#[derive(Default)]
pub struct Enabling {
    /// The descriptions that have yet to match in a command, each with why it has not so far.
    pending: Vec<(Description, String)>,
    /// Whether they are awaited in commands, and not in running processes.
    awaits_commands: bool,
    plans: Plans,
    discovery: Discovery,
}

impl Enabling {
    /// Starts on what the first change of a process needs, whichever it is.
    pub fn warm_up(&self, config: &Config) {
        if config.engine != Engine::Breakpoint {
            self.plans.warm_up();
        }
    }

    /// Starts to plan the patches that the commands are expected to need.
    pub fn plan_ahead(&mut self) {
        self.plans.foresee_expected();
    }

    /// Keeps a process from being found again by a description without a pid.
    pub fn shun(&mut self, pid: i32) {
        self.discovery.shun(pid);
    }

    /// Stops waiting for the descriptions that `script` no longer has.
    pub fn prune_pending(&mut self, script: &Script) {
        self.pending.retain(|(pending, _)| script.descriptions().iter().any(|(description, _)| description == pending));
    }

    /// Stops waiting for any description, as the command that might have matched it never ran.
    pub fn clear_pending(&mut self) {
        self.pending.clear();
    }

    /// The error for a description that no command has matched, if there is one.
    pub fn unmatched(&self) -> Option<String> {
        let (description, why) = self.pending.first()?;
        let place = if self.awaits_commands { "in the command" } else { "while it was traced" };
        Some(format!("`{description}` matched no probe {place}: {why}"))
    }
}

/// Whether a file could not be read because rdtrace itself has run out of something. Counts would then be short.
fn is_own_want(error: &elf::Error) -> bool {
    let (elf::Error::Read { source, .. } | elf::Error::Maps { source, .. }) = error else { return false };
    matches!(source.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM))
}

/// The [`Enabling`] at work, with all that it needs of the helper's other parts.
pub struct Enabler<'a> {
    pub enabling: &'a mut Enabling,
    pub tracees: &'a mut Tracees,
    pub script: &'a Script,
    pub commands: &'a Commands,
    pub outbox: &'a mut Outbox,
    pub config: &'a Config,
}

impl Enabler<'_> {
    /// Brings the list of a space's modules up to date.
    pub fn rescan(&mut self, id: SpaceId) {
        let is_started = self.tracees.space(id).is_some_and(|space| self.tracees.is_started(space.pid));
        let files = self.tracees.files();
        let Some(space) = self.tracees.space_mut(id).filter(|_| is_started) else { return };
        match space.rescan(&files) {
            Ok(unreadable) => match unreadable.iter().find(|error| is_own_want(error)) {
                Some(error) => {
                    self.outbox.fail(format!("{error}; raise rdtrace's `ulimit -Hn`, or give it more memory"))
                }
                None => unreadable.into_iter().for_each(|error| self.outbox.notice(error.to_string())),
            },
            Err(error) if is_own_want(&error) => {
                self.outbox.fail(format!("rdtrace is short of descriptors or memory: {error}"))
            }
            Err(elf::Error::NoProcess { .. }) => {}
            Err(error) => self.outbox.notice(format!("{} is not traced: {error}", procfs::describe(space.pid))),
        }
    }

    /// Returns whether a space has just been found to have tasks that the script must follow.
    fn find_tasks(&mut self, id: SpaceId) -> bool {
        let Some(space) = self.tracees.space_mut(id).filter(|_| self.script.follows_tasks()) else { return false };
        space.find_tasks().unwrap_or_else(|why| {
            let process = procfs::describe(space.pid);
            self.outbox.fail(format!("`self->` and the nesting of calls would be wrong in {process}: {why}"));
            false
        })
    }

    /// Must be called before a new thread runs, since it may be the first to carry a task.
    pub fn expect_tasks(&mut self, id: SpaceId) {
        // A runtime is loaded before it makes its threads, whether or not the dynamic linker is hooked.
        if (self.script.follows_tasks() || self.script.for_targets().inspects)
            && self.tracees.space(id).is_some_and(|space| space.threads.len() == 2)
        {
            self.rescan(id);
        }
        if self.find_tasks(id) {
            self.tracees.halt(id, Purpose::Change);
        }
    }

    /// Passes on what the drivers of a space have to tell. Returns whether the space must be changed for them.
    pub fn poll_drivers(&mut self, id: SpaceId) -> bool {
        let polled = self.tracees.with_drivers(id, |drivers, scene| (scene.process.pid, drivers.poll(scene)));
        let Some((pid, progress)) = polled else { return false };
        let root = self.tracees.process(pid).map_or(pid, |process| process.root);
        for text in progress.notices {
            self.outbox.notice_once(format!("{root} {text}"), || format!("{}: {text}", procfs::describe(pid)));
        }
        progress.failure.into_iter().for_each(|why| self.outbox.fail(format!("{}: {why}", procfs::describe(pid))));
        progress.has_changed || progress.wants_halt
    }

    /// Tells the drivers of a space what the script wants of them.
    pub fn instruct_drivers(&mut self, id: SpaceId) {
        self.tracees.with_drivers(id, |drivers, scene| drivers.follow(self.script, scene));
        if self.tracees.space(id).is_some_and(|space| space.drivers.due().is_some()) && self.poll_drivers(id) {
            self.rescan(id);
        }
    }

    /// Works out what the script wants of a space as it is now.
    pub fn prepare(&mut self, id: SpaceId) {
        let Some(space) = self.tracees.space(id) else { return };
        let jumps = self.config.engine != Engine::Breakpoint;
        let needs_sites = jumps || !self.script.descriptions().is_empty();
        let facts = self.script.anywhere();
        let needs_modules = needs_sites || facts.mixed_stacks || facts.inspects || self.script.follows_tasks();
        if !needs_modules && space.modules().next().is_none() {
            return;
        }
        let process = self.tracees.matched_as(space.pid);
        self.rescan(id);
        self.instruct_drivers(id);
        self.find_tasks(id);
        let Some(space) = self.tracees.space_mut(id) else { return };
        let plans = jumps.then_some(&mut self.enabling.plans);
        let caveats = space.prepare(self.script, process, plans);
        let pending = &mut self.enabling.pending;
        pending.retain(|(it, _)| !space.has_driven(it) && space.count(it, process).is_ok_and(|count| count == 0));
        for caveat in caveats {
            if caveat.fatal { self.outbox.fail(caveat.text.into()) } else { self.outbox.notice(caveat.text.into()) }
        }
    }

    /// Whether the threads of a space must stop at each system call for the script's sake.
    fn wants_syscall_stops(&self, space: &Space) -> bool {
        space::has_syscall_probes(self.script) && !space.syscalls.are_sites()
    }

    /// Decides whether the parked threads of a space go on with stops at system calls, and says so if that is a loss.
    pub fn choose_syscall_stops(&mut self, id: SpaceId) {
        let stops = self.tracees.space(id).is_some_and(|space| self.wants_syscall_stops(space));
        let Some(space) = self.tracees.space_mut(id) else { return };
        space.stops_at_syscalls = stops;
        if let Some(reason) = space.syscalls.obstacle().filter(|_| stops) {
            let process = procfs::describe(space.pid);
            let notice = || format!("every system call of {process} stops its thread, which is slower: {reason}");
            self.outbox.notice_once(format!("stops {reason}"), notice);
        }
    }

    /// Starts to plan the hooks that a process which has just been named will need in any case.
    pub fn foresee_guards(&mut self, pid: i32) {
        if self.config.engine == Engine::Breakpoint {
            return;
        }
        let (files, program) = (self.tracees.files(), self.commands.held().find(|&(held, _)| held == pid));
        let modules = match program {
            Some((_, path)) => files.borrow_mut().program(path),
            None => files.borrow_mut().modules(pid),
        };
        let is_threaded = self.tracees.process(pid).is_some_and(|process| process.threads > 1);
        modules.into_iter().for_each(|modules| self.enabling.plans.foresee_guards(&modules.loaded, is_threaded));
    }

    /// Works out what the script wants of a space that is only enrolled, and then seizes it and starts that change.
    pub fn seize(&mut self, id: SpaceId) {
        self.prepare(id);
        for Refused { pid, is_named, why } in self.tracees.seize(id) {
            self.enabling.shun(pid);
            if is_named { self.outbox.fail(why.0) } else { self.outbox.notice(why.0) }
        }
    }

    /// Enrols the descendants of `-p` processes that are not known yet.
    pub fn enrol_descendants(&mut self) {
        self.tracees.enrol_descendants().into_iter().for_each(|refusal| self.outbox.notice(refusal.0));
    }

    /// Starts to bring a space into line with the script, if it is not.
    pub fn reconcile(&mut self, id: SpaceId) {
        if self.tracees.is_halting(id) {
            return;
        }
        self.prepare(id);
        let wants_stops = self.tracees.space(id).is_some_and(|space| self.wants_syscall_stops(space));
        let Some(space) = self.tracees.space_mut(id) else { return };
        space.stops_at_syscalls &= wants_stops;
        if space.is_behind() || space.drivers.wants_halt() || space.stops_at_syscalls != wants_stops {
            self.tracees.halt(id, Purpose::Change);
        } else {
            self.advise(id);
        }
    }
}
