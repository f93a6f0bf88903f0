//! Carrying out what the front asks.

use std::sync::atomic::Ordering::SeqCst;

use super::{Helper, Phase};
use crate::events::Event;
use crate::os::{MILLISECOND, now};
use crate::probe::Kind;
use crate::stack::Detail;
use crate::tracer::Error;
use crate::tracer::channel::{Command, Message, Reply};

pub type Result<T, E = Error> = std::result::Result<T, E>;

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
        let Some(span) = self.spaces.get(&id).and_then(|space| space.span.as_ref()) else { return };
        let closed = self.phase != Phase::Running;
        let globals = if self.globals.is_lent_to(id) { 0 } else { USES_GLOBALS };
        span.header().closed.store(closed.into(), SeqCst);
        span.divert(if closed { ANY } else { LOADER | SANDBOX | globals });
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
        for &id in &spaces {
            self.discovery.shun(self.spaces[&id].pid);
            self.release(id);
        }
        self.named.retain(|&named| named != pid);
        self.work_until(|helper| spaces.iter().all(|id| !helper.spaces.contains_key(id)));
        Ok(())
    }
}
