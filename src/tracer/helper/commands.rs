//! Carrying out what the front asks.

use std::ffi::OsString;
use std::sync::atomic::Ordering::SeqCst;

use hashbrown::HashMap;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, setpgid};

use super::{Helper, Phase};
use crate::probe::{self, Description, Kind, Modules};
use crate::runtime;
use crate::stack::Detail;
use crate::tracer::channel::{Command, Message, Reply};
use crate::tracer::launch::Launch;
use crate::tracer::os::procfs::Stat;
use crate::tracer::os::{MILLISECOND, now};
use crate::tracer::script::needs_target;
use crate::tracer::{Clause, Engine, Error, Event, Match};

type Result<T> = std::result::Result<T, Error>;

/// How one description fares: the probes it matches, whether it may match later, and why it matches none.
type Verdict = (usize, bool, Option<String>);

/// Whether `module` is the known runtime that the description's provider names, so that no other will have its probe.
fn has_its_runtime(
    description: &Description,
    process: probe::Process,
    module: &probe::Module,
) -> std::result::Result<bool, probe::Error> {
    let is_known = probe::catalogue::providers().any(|provider| description.provider.starts_with(provider));
    Ok(is_known && !probe::find(&Description::new(&description.provider, "", "", ""), process, module)?.is_empty())
}

impl Helper {
    pub(super) fn run_commands(&mut self) {
        while !self.is_over() {
            let Some(command) = self.outbox.command() else { return };
            let done = |result: Result<()>| result.map(|()| Reply::Done);
            let reply = match command {
                Command::Configure(config) => {
                    self.config = config;
                    Ok(Reply::Done)
                }
                Command::Declare(signatures) => {
                    self.script.declared = signatures;
                    Ok(Reply::Done)
                }
                Command::Spawn(arguments) => self.spawn(&arguments).map(|pid| Reply::Pids(vec![pid])),
                Command::Attach(pid) => done(self.attach_named(pid).and_then(|()| self.reconcile_all())),
                Command::Detach(pid) => done(self.detach(pid)),
                Command::Enable(clauses) => self.enable(clauses).map(Reply::Matches),
                Command::Disable(ids) => done(self.disable(&ids)),
                Command::Go => done(self.go()),
                Command::Release => {
                    self.release_commands();
                    Ok(Reply::Done)
                }
                Command::Targets => Ok(Reply::Pids(self.targets())),
                Command::Symbolize(address) => Ok(Reply::Symbol(self.symbolize(address, Detail::Address))),
                Command::Sync => {
                    self.collect_everything();
                    self.outbox.event(Event::Synced);
                    continue;
                }
                Command::Wake => {
                    self.outbox.event(Event::Woken);
                    continue;
                }
                Command::Stop => return self.stop(),
            };
            self.outbox.send(&Message::Reply(reply));
        }
    }

    /// Once tracing is over, answers the front until it goes. It may not have read that far yet, and threads
    /// that were slow to stop are still to be detached.
    pub(super) fn answer_last_commands(&mut self) {
        while !self.outbox.closed {
            self.outbox.flush();
            let Some(command) = self.outbox.command() else {
                self.work(if self.outbox.closed { 0 } else { now() + 1000 * MILLISECOND }, true);
                continue;
            };
            let reply = match command {
                Command::Sync | Command::Wake | Command::Stop => continue,
                Command::Symbolize(address) => Ok(Reply::Symbol(self.symbolize(address, Detail::Address))),
                Command::Targets => Ok(Reply::Pids(Vec::new())),
                Command::Spawn(_) | Command::Attach(_) | Command::Enable(_) => Err(Error("tracing has ended".into())),
                _ => Ok(Reply::Done),
            };
            self.outbox.send(&Message::Reply(reply));
        }
    }

    fn targets(&self) -> Vec<i32> {
        let mut pids: Vec<_> = self.processes.keys().copied().collect();
        pids.sort_unstable();
        pids
    }

    pub(super) fn set_phase(&mut self, phase: Phase) {
        self.phase = phase;
        let spaces: Vec<_> = self.spaces.keys().copied().collect();
        spaces.into_iter().for_each(|space| self.set_gates(space));
    }

    /// Tells a space's agent which hooks it may run by itself.
    pub(super) fn set_gates(&mut self, id: crate::tracer::space::SpaceId) {
        use crate::agent::layout::{ANY, LOADER, SANDBOX, USES_GLOBALS};
        let Some(header) = self.spaces.get(&id).and_then(|space| space.span.as_ref()).map(|span| span.header()) else {
            return;
        };
        let closed = self.phase != Phase::Running;
        let globals = if self.globals.is_lent_to(id) { 0 } else { USES_GLOBALS };
        header.closed.store(closed.into(), SeqCst);
        header.divert.store(if closed { ANY } else { LOADER | SANDBOX | globals }, SeqCst);
    }

    /// Ends tracing, and with it the commands: each, and those of its descendants that Ctrl-C would reach.
    pub(super) fn stop(&mut self) {
        self.set_phase(Phase::Ending);
        let group = |pid| Stat::of(pid).map(|stat| stat.group);
        for launch in &self.launches {
            let its_group = group(launch.pid);
            let family =
                self.processes.iter().filter(|(pid, process)| process.root == launch.pid && group(**pid) == its_group);
            family.for_each(|(&pid, _)| _ = kill(Pid::from_raw(pid), Signal::SIGKILL));
        }
    }

    fn spawn(&mut self, arguments: &[OsString]) -> Result<i32> {
        let launch = Launch::fork(arguments, self.inheritance, &self.config)?;
        let pid = launch.pid;
        if let Err(error @ probe::Error::Is32Bit { .. }) = probe::Elf::open(&launch.program) {
            return Err(Error(error.to_string()));
        }
        self.seize(pid, Some(pid), pid)?;
        self.launches.push(launch);
        self.processes.entry(pid).and_modify(|process| process.started = false);
        self.name(pid);
        self.reconcile_all().map(|()| pid)
    }

    fn release_commands(&mut self) {
        if self.config.engine != Engine::Breakpoint {
            self.plans.work_ahead();
        }
        let (descriptions, mut settings) = (&self.script.descriptions, Vec::new());
        for launch in self.launches.iter_mut().filter(|launch| !launch.is_released() && self.phase == Phase::Running) {
            let enables = |(provider, name): (&str, &str)| {
                descriptions.iter().any(|(description, _)| description.could_match(provider, launch.pid, name))
            };
            let samples = self.script.has_builtin(|kind| matches!(kind, Kind::Profile(_)));
            let script = runtime::Script {
                enables: &enables,
                reads: &|probe, argument| self.script.reads(probe, launch.pid, argument),
                jstack: self.script.anywhere.mixed_stacks,
                samples,
            };
            settings.clear();
            for setting in runtime::environment(&script, &|name| std::env::var_os(name)) {
                settings.push((setting.variable.into(), setting.value));
                setting.notice.into_iter().for_each(|notice| self.outbox.notice(notice));
            }
            launch.release(&settings);
        }
    }

    fn go(&mut self) -> Result<()> {
        if !std::mem::replace(&mut self.began, true) {
            self.fire_own(Kind::Begin);
            if self.phase == Phase::Starting {
                self.set_phase(Phase::Running);
                self.timers.restart(self.builtins.keys().copied());
            }
        }
        Ok(())
    }

    /// The modules of each traced process, and those that each command which has not started will have.
    fn searched(&self) -> Vec<(probe::Process, Modules)> {
        let traced =
            self.spaces.values().filter(|space| self.processes.get(&space.pid).is_some_and(|process| process.started));
        let traced = traced
            .filter_map(|space| Some((space.pid, self.files.borrow_mut().modules(*space.threads.first()?).ok()?)));
        let waiting = self.launches.iter().filter(|launch| !launch.is_released());
        let waiting =
            waiting.filter_map(|launch| Some((launch.pid, self.files.borrow_mut().program(&launch.program).ok()?)));
        traced.chain(waiting).map(|(pid, modules)| (self.matched_as(pid), modules)).collect()
    }

    fn judge(&mut self, description: &Description, searched: &[(probe::Process, Modules)]) -> Result<Verdict> {
        let mut probes = probe::builtins(description).len();
        let (mut pending, mut settled) = (false, false);
        if description.could_match_a_module() {
            let processes: Vec<_> = self.spaces.iter().map(|(&id, space)| (id, self.matched_as(space.pid))).collect();
            let mut count = || -> std::result::Result<(), probe::Error> {
                for (id, process) in &processes {
                    probes += self.spaces.get_mut(id).map_or(Ok(0), |space| space.count(description, *process))?;
                }
                for (process, modules) in searched
                    .iter()
                    .filter(|(process, _)| self.processes.get(&process.pid).is_some_and(|process| !process.started))
                {
                    for module in &modules.loaded {
                        let found = probe::find(description, *process, module)?;
                        self.plans
                            .expect(&module.elf, found.iter().flat_map(|probe| &probe.sites).map(|site| site.point));
                        probes += found.len();
                        settled |= description.names_module(module)
                            || (probes == 0 && has_its_runtime(description, *process, module)?);
                    }
                }
                Ok(())
            };
            count().map_err(|error| Error(error.to_string()))?;
            pending = probes == 0 && !settled && !self.launches.iter().all(Launch::is_released);
        }
        let searched: Vec<_> = searched.iter().map(|(process, modules)| (*process, modules)).collect();
        Ok((probes, pending, (probes == 0).then(|| probe::explain(description, &searched))))
    }

    fn enable(&mut self, clauses: Vec<Clause>) -> Result<Vec<Match>> {
        // The commands have been forked in the front's process group; from here on, job control must not reach us.
        let _ = setpgid(Pid::from_raw(0), Pid::from_raw(0));
        let mut verdicts: HashMap<Description, Verdict> = clauses
            .iter()
            .flat_map(|clause| &clause.descriptions)
            .map(|description| (description.clone(), Verdict::default()))
            .collect();
        let wanted: Vec<_> =
            verdicts.keys().filter(|description| description.could_match_a_module()).cloned().collect();
        let mut searched = Vec::new();
        if !wanted.is_empty() {
            let unmatched = if self.config.all_processes { self.search_all(&wanted)? } else { Vec::new() };
            let spaces: Vec<_> = self.spaces.keys().copied().collect();
            spaces.into_iter().for_each(|space| self.rescan(space));
            searched = self.searched();
            searched.extend(unmatched);
        }
        for (description, verdict) in &mut verdicts {
            *verdict = self.judge(description, &searched)?;
        }
        let matches: Vec<_> = (clauses.iter())
            .flat_map(|clause| {
                clause
                    .descriptions
                    .iter()
                    .enumerate()
                    .map(|(index, description)| (clause.id, index, &verdicts[description]))
            })
            .map(|(clause, description, (probes, pending, hint))| Match {
                clause,
                description,
                probes: *probes,
                pending: *pending,
                hint: hint.clone(),
            })
            .collect();
        if !self.config.allow_unmatched {
            if matches.iter().any(|found| found.probes == 0 && !found.pending) {
                return Ok(matches);
            }
            let has_no_process = |description: &&Description| {
                let builtins = probe::builtins(description);
                self.processes.is_empty()
                    && !builtins.is_empty()
                    && builtins.iter().all(|builtin| needs_target(builtin.kind))
            };
            if let Some(description) = verdicts.keys().find(has_no_process) {
                return Err(Error(format!(
                    "`{description}` fires in traced processes, and there is none; name one with -p PID or -c COMMAND"
                )));
            }
            let pending = verdicts.into_iter().filter(|(_, verdict)| verdict.1);
            self.pending.extend(pending.map(|(description, verdict)| (description, verdict.2.unwrap_or_default())));
        }

        let ids: Vec<_> = clauses.iter().map(|clause| clause.id).collect();
        self.script.add(clauses);
        let result = self.relink(ids.iter().copied().min().unwrap_or(u32::MAX));
        if result.is_err() {
            let _ = self.disable(&ids);
        }
        result.map(|()| matches)
    }

    fn disable(&mut self, ids: &[u32]) -> Result<()> {
        self.script.remove(ids);
        self.pending
            .retain(|(pending, _)| self.script.descriptions.iter().any(|(description, _)| description == pending));
        self.relink(u32::MAX)
    }

    /// Puts a changed script into effect. The `BEGIN` clauses from `first_new` on have yet to run.
    fn relink(&mut self, first_new: u32) -> Result<()> {
        let link = |helper: &mut Helper, first, wanted: fn(Kind) -> bool| {
            helper.script.link_builtins(&mut helper.image, first, wanted).map_err(|error| Error(error.to_string()))
        };
        self.recall_replicas();
        if self.began {
            self.builtins.remove(&Kind::Begin);
            let begin = link(self, first_new, |kind| kind == Kind::Begin)?;
            self.builtins.extend(begin);
            self.fire_own(Kind::Begin);
        }
        self.builtins = link(self, 0, |_| true)?;
        self.traces_syscalls = self.script.has_builtin(|kind| matches!(kind, Kind::Syscall { .. }));
        self.timers.restart(self.builtins.keys().copied().filter(|_| self.began));
        self.reconcile_all()
    }

    /// Brings every space into line with the script, and waits for that.
    fn reconcile_all(&mut self) -> Result<()> {
        let spaces: Vec<_> = self.spaces.keys().copied().collect();
        for space in spaces {
            // One at a time, so that none is held while another is worked on.
            self.reconcile(space);
            self.work_until(|helper| !helper.halting.contains(&space));
        }
        self.failure.take().map_or(Ok(()), |why| Err(Error(why)))
    }

    fn detach(&mut self, pid: i32) -> Result<()> {
        if !self.processes.contains_key(&pid) {
            return Err(Error(format!("process {pid} is not being traced; the traced ones are {:?}", self.targets())));
        }
        let leaves = |of: i32| {
            std::iter::successors(Some(of), |of| Some(self.processes.get(of)?.parent))
                .take(4096)
                .any(|ancestor| ancestor == pid)
        };
        let leaves = |of: i32| leaves(of) || self.processes.get(&of).is_some_and(|process| process.root == pid);
        let spaces: Vec<_> = self.spaces.iter().filter(|(_, space)| leaves(space.pid)).map(|(&id, _)| id).collect();
        for id in spaces {
            self.discovery.shun(self.spaces[&id].pid);
            self.release(id);
        }
        self.named.retain(|&named| named != pid);
        self.work_until(|helper| helper.halting.is_empty());
        Ok(())
    }
}
