//! Carrying out what the front asks. Some commands wait for a halt, and serve the targets meanwhile.

use super::owners::Owners;
use super::{Helper, drivers};
use crate::events::Event;
use crate::os::{MILLISECOND, now};
use crate::probe::Trigger;
use crate::stack::Detail;
use crate::tracer::channel::{Command, Message, Reply};
use crate::tracer::tracees::{Phase, Purpose, Tracees};
use crate::tracer::{Engine, Error, Match, TracedClause};

type Result<T> = std::result::Result<T, Error>;

/// No line of ancestors is followed further than this.
const MOST_ANCESTORS: usize = 4096;

fn targets(tracees: &Tracees) -> Vec<i32> {
    let mut pids = Vec::from_iter(tracees.processes().map(|(pid, _)| pid));
    pids.sort_unstable();
    pids
}

fn symbolize(owners: &mut Owners, address: u64) -> Reply {
    Reply::Symbol(owners.symbols.symbolize(&mut owners.tracees, address, Detail::Address))
}

fn start_commands(owners: &mut Owners) {
    if owners.config.engine != Engine::Breakpoint {
        owners.enabling.plan_ahead();
    }
    if owners.tracees.phase() == Phase::Running {
        owners.commands.start(&owners.script, &mut owners.outbox);
    }
}

impl Helper {
    pub(super) fn run_commands(&mut self) {
        while !self.is_over() {
            let Some(command) = self.owners.outbox.command() else { return };
            log::debug!("the front asks: {:.200}", format!("{command:?}"));
            let reply = self.carry_out(command).transpose();
            reply.into_iter().for_each(|reply| self.owners.outbox.send(&Message::Reply(reply)));
        }
    }

    /// Gives no reply for a command that is answered by an event.
    fn carry_out(&mut self, command: Command) -> Result<Option<Reply>> {
        let owners = &mut self.owners;
        match command {
            Command::Configure(config) => owners.config = config,
            Command::Declare(signatures) => owners.script.declare(signatures),
            Command::Spawn(arguments) => {
                // A fork would hold up a thread that was already at work, so the warm-up begins after it.
                let warm_up = || owners.enabling.warm_up(&owners.config);
                let pid = owners.commands.spawn(&arguments, &owners.config, &mut owners.tracees, warm_up)?;
                owners.enabler().foresee_guards(pid);
                return self.take_in().map(|()| Some(Reply::Pids(vec![pid])));
            }
            Command::Attach(pid) => {
                owners.enabling.warm_up(&owners.config);
                owners.tracees.enrol_named(pid)?;
                owners.enabler().foresee_guards(pid);
                owners.enabler().enrol_descendants();
                self.take_in()?;
            }
            Command::Detach(pid) => self.detach(pid)?,
            Command::Enable(clauses) => return self.enable(clauses).map(|matches| Some(Reply::Matches(matches))),
            Command::Disable(ids) => self.disable(&ids)?,
            Command::Go => self.go()?,
            Command::StartCommands => start_commands(owners),
            Command::Targets => return Ok(Some(Reply::Pids(targets(&owners.tracees)))),
            Command::Symbolize(address) => return Ok(Some(symbolize(owners, address))),
            Command::Sync => {
                owners.gatherer().collect_everything();
                owners.outbox.event(Event::Synced);
                return Ok(None);
            }
            Command::Wake => {
                owners.outbox.event(Event::Woken);
                return Ok(None);
            }
            Command::Stop => {
                self.stop();
                return Ok(None);
            }
        }
        Ok(Some(Reply::Done))
    }

    /// Once tracing is over, answers the front until it goes. It may not have read that far yet, and threads
    /// that were slow to stop are still to be detached.
    pub(super) fn answer_last_commands(&mut self) {
        while !self.owners.outbox.is_closed() {
            self.owners.outbox.flush();
            let Some(command) = self.owners.outbox.command() else {
                self.work(if self.owners.outbox.is_closed() { 0 } else { now() + 1000 * MILLISECOND }, true);
                continue;
            };
            let reply = match command {
                Command::Sync | Command::Wake | Command::Stop => continue,
                Command::Symbolize(address) => Ok(symbolize(&mut self.owners, address)),
                Command::Targets => Ok(Reply::Pids(Vec::new())),
                Command::Spawn(_) | Command::Attach(_) | Command::Enable(_) => Err(Error("tracing has ended".into())),
                _ => Ok(Reply::Done),
            };
            self.owners.outbox.send(&Message::Reply(reply));
        }
    }

    /// Brings a new process into line with the script. Until there is one, a running process is left alone.
    fn take_in(&mut self) -> Result<()> {
        if self.began || !self.owners.script.is_empty() { self.reconcile_all() } else { Ok(()) }
    }

    fn go(&mut self) -> Result<()> {
        if self.began {
            return Ok(());
        }
        self.seize_all();
        self.owners.outbox.take_failure()?;
        self.began = true;
        self.owners.services().fire_own(Trigger::Begin);
        if self.owners.tracees.phase() == Phase::Starting {
            self.owners.tracees.set_phase(Phase::Running);
            self.fire_once();
            self.timers.restart(self.owners.script.triggers());
        }
        Ok(())
    }

    /// Fires `wall-once` in each process that runs its own program, if it is enabled.
    fn fire_once(&mut self) {
        let is_enabled = self.owners.script.has(Trigger::WallOnce);
        for id in self.owners.tracees.space_ids().into_iter().filter(|_| is_enabled) {
            let Owners { tracees, awaiting_once, .. } = &mut self.owners;
            if tracees.space(id).is_some_and(|space| tracees.is_started(space.pid)) {
                *awaiting_once = Some(id);
                tracees.halt(id, Purpose::Change);
                self.work_until(|owners| !owners.tracees.is_worth_awaiting(id));
                // None of its threads may have stopped.
                super::wall::once::fire(&mut self.owners, id);
            }
        }
    }

    fn detach(&mut self, pid: i32) -> Result<()> {
        let Owners { tracees, enabling, .. } = &mut self.owners;
        if tracees.process(pid).is_none() {
            let traced = targets(tracees);
            return Err(Error(format!("process {pid} is not being traced; the traced ones are {traced:?}")));
        }
        let ancestors = |of| std::iter::successors(Some(of), |&of| Some(tracees.process(of)?.parent));
        let descends = |of| ancestors(of).take(MOST_ANCESTORS).any(|ancestor| ancestor == pid);
        let leaves = |of| descends(of) || tracees.process(of).is_some_and(|process| process.root == pid);
        let spaces = Vec::from_iter(tracees.spaces().map(|(id, space)| (id, space.pid)).filter(|&(_, of)| leaves(of)));
        spaces.iter().for_each(|&(_, of)| enabling.shun(of));
        tracees.unname(pid);
        self.release(&Vec::from_iter(spaces.iter().map(|&(id, _)| id)));
        self.work_until(|owners| spaces.iter().all(|&(id, _)| owners.tracees.space(id).is_none()));
        Ok(())
    }

    fn enable(&mut self, clauses: Vec<TracedClause>) -> Result<Vec<Match>> {
        self.owners.commands.leave_job_control();
        let admission = self.owners.enabler().admit(&clauses);
        if !matches!(admission, Ok((_, true))) {
            self.owners.tracees.forget_unseized(|_, process| process.named.is_none());
        }
        let (matches, admitted) = admission?;
        if admitted {
            let ids = Vec::from_iter(clauses.iter().map(|clause| clause.id));
            self.owners.script.add(clauses);
            self.relink(ids.iter().copied().min().unwrap_or(u32::MAX)).inspect_err(|_| _ = self.disable(&ids))?;
        }
        Ok(matches)
    }

    fn disable(&mut self, ids: &[u32]) -> Result<()> {
        self.owners.script.remove(ids);
        self.owners.enabling.prune_pending(&self.owners.script);
        self.relink(u32::MAX)
    }

    /// Puts a changed script into effect. The `BEGIN` and `wall-once` clauses from `first_new` on have yet to run.
    fn relink(&mut self, first_new: u32) -> Result<()> {
        let (owners, invalid) = (&mut self.owners, |error: crate::vm::VerifyError| Error(error.to_string()));
        owners.services().recall_shares();
        owners.globals.note_script(&mut owners.tracees, &owners.script);
        if self.began {
            owners.script.relink(first_new, |trigger| trigger == Trigger::Begin).map_err(invalid)?;
            owners.services().fire_own(Trigger::Begin);
        }
        owners.script.relink(0, |_| true).map_err(invalid)?;
        self.timers.restart(owners.script.triggers().filter(|_| self.began));
        self.reconcile_all()?;
        if self.began {
            self.owners.script.relink(first_new, |trigger| trigger == Trigger::WallOnce).map_err(invalid)?;
            self.fire_once();
        }
        Ok(())
    }

    /// Seizes and changes every process that is enrolled, and the children that they have had since.
    fn seize_all(&mut self) {
        while self.owners.tracees.next_unseized().is_some() {
            while let Some(space) = self.owners.tracees.next_unseized() {
                self.owners.enabler().seize(space);
                self.work_until(|owners| !owners.tracees.is_worth_awaiting(space));
            }
            self.owners.enabler().enrol_descendants();
        }
    }

    /// Brings every space into line with the script, and waits for that.
    fn reconcile_all(&mut self) -> Result<()> {
        let seized =
            Vec::from_iter(self.owners.tracees.space_ids().into_iter().filter(|&id| self.owners.tracees.is_seized(id)));
        self.seize_all();
        for space in seized {
            // One at a time, so that none is held while another is worked on.
            self.owners.enabler().reconcile(space);
            self.work_until(|owners| !owners.tracees.is_worth_awaiting(space));
        }
        self.await_drivers(&self.owners.tracees.space_ids(), drivers::ENABLING_PATIENCE);
        self.owners.outbox.take_failure()
    }
}
