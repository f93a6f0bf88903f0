//! What a firing cannot do by itself, wherever it runs: stacks, symbols, facts from `/proc` and destructive actions.
//!
//! A target can forge any request, so each acts only on the process that made it, and only as the script could have.
//! Nothing here fires a probe, so it can be used from inside a firing.

use std::sync::atomic::Ordering::Relaxed;

use super::gathering::{Gatherer, Source};
use super::globals::Globals;
use super::ids::SpaceId;
use super::symbols::Symbols;
use super::tracees::{Awaited, FIRING_PATIENCE, Phase, tasks};
use super::{inspection, process_facts};
use crate::agent::layout::{
    CALL_ASK, CALL_BUILTIN, CALL_FACT, CALL_FIRE, CALL_MAPPED, CALL_PREPARE, CALL_PROOFS, CALL_ROOM,
};
use crate::arch::abi::General;
use crate::os::memory::Memory;
use crate::os::{now, ptrace};
use crate::probe::source::address_of;
use crate::procfs::{self, Stat};
use crate::vm::{Builtin, Fact, Fault, FaultKind, Formula, Global, Request};

const REFUSED: Fault = Fault { kind: FaultKind::IllegalOperation, value: 0 };

/// The parts of the helper that a firing can reach.
pub struct Services<'a> {
    pub gatherer: Gatherer<'a>,
    pub globals: &'a mut Globals,
    pub symbols: &'a mut Symbols,
}

impl Services<'_> {
    pub fn builtin(&mut self, source: &Source, which: Builtin) -> u64 {
        if which == Builtin::ErrnoOffset {
            return self.errno_offset(source);
        }
        let thread = source.thread;
        let Gatherer { tracees, outbox, gathering, .. } = &mut self.gatherer;
        if let Some(process) = thread.filter(|_| which == Builtin::Nlwp).and_then(|id| tracees.process(id.pid)) {
            // For a moment, `/proc` counts one more thread than the target's own.
            return process.threads as u64;
        }
        let front = gathering.own().slot.pid.load(Relaxed) as i32;
        process_facts::read(thread.map(|thread| thread.tid), front, which).unwrap_or_else(|error| {
            if !thread.is_some_and(|thread| procfs::has_ended(thread.tid)) {
                outbox.fail(format!("cannot read the value of a built-in variable ({which:?}) from /proc: {error}"));
            }
            // No user, group or process has this id.
            u64::MAX
        })
    }

    /// A fact about the thread of `source`, whose state has this letter.
    pub fn fact(&mut self, source: &Source, fact: Fact, descriptor: u32, state: char) -> Vec<u8> {
        let is_of_files = fact.concerns_descriptor() || matches!(fact, Fact::WorkingFolder | Fact::RootFolder);
        let target =
            (is_of_files && source.thread.is_none()).then(|| self.gatherer.tracees.thread_of_target()).flatten();
        match source.thread.and_then(|id| Some((self.gatherer.tracees.space_mut(id.space)?, id))) {
            Some((space, id)) => inspection::of_thread(space, id, fact, descriptor, state),
            // A firing in no thread sees the files of `$target`, as it does its memory.
            None if let Some(tid) = target => inspection::of_untraced(tid, fact, descriptor, state),
            // The helper may not be allowed to read the front, but is a fork of it.
            None => inspection::of_untraced(std::process::id() as i32, fact, descriptor, state),
        }
    }

    /// The name of the thread that a sample is of.
    pub fn thread_name(&mut self, source: &Source) -> inspection::ThreadName {
        match source.thread.and_then(|id| Some((self.gatherer.tracees.space_mut(id.space)?, id))) {
            Some((space, id)) => inspection::name_of(space, id),
            None => inspection::ThreadName::of_kernel(
                std::process::id() as i32,
                inspection::Origin::Kernel { may_be_named: false },
            ),
        }
    }

    /// Leaves a fact in a thread's mailbox, from an offset on, and gives its whole length.
    fn deliver_fact(&mut self, source: &Source, [fact, descriptor, offset]: [u64; 3]) -> Result<u64, Fault> {
        let text = self.fact(source, Fact::from_number(fact).ok_or(REFUSED)?, descriptor as u32, 'R');
        let words = crate::agent::facts::pack(text.get(offset as usize..).unwrap_or_default());
        source.slot.mailbox.registers.iter().zip(words).for_each(|(cell, word)| cell.store(word, Relaxed));
        Ok(text.len() as u64)
    }

    /// Where the thread's `errno` lies from its thread pointer. The answer is left in its slot, for later firings.
    fn errno_offset(&mut self, Source { slot, thread }: &Source) -> u64 {
        let Gatherer { tracees, outbox, .. } = &mut self.gatherer;
        if slot.errno_offset.load(Relaxed) == 0
            && let Some((thread, space)) = thread.and_then(|thread| Some((thread, tracees.space(thread.space)?)))
        {
            match crate::probe::errno_offset(space.modules(), Memory(thread.tid)) {
                Ok(offset) => slot.errno_offset.store(offset, Relaxed),
                Err(why) => outbox.fail(format!("cannot read `errno` in {}: {why}", procfs::describe(thread.pid))),
            }
        }
        slot.errno_offset.load(Relaxed)
    }

    pub fn ask(
        &mut self,
        source: &Source,
        registers: &General,
        request: Request,
        from_agent: bool,
    ) -> Result<u64, Fault> {
        let Gatherer { tracees, outbox, script, .. } = &mut self.gatherer;
        if let Some(answer) = self.symbols.answer((tracees, outbox), source.thread, registers, (request, from_agent)) {
            return Ok(answer);
        }
        let own = || [source.slot.pid.load(Relaxed) as i32; 2];
        let [pid, tid] = source.thread.map_or_else(own, |thread| [thread.pid, thread.tid]);
        let facts = if source.thread.is_some() { script.for_targets() } else { script.anywhere() };
        let send = |signal| ptrace::signal_thread(pid, tid, signal).map(|()| 0).map_err(|_| REFUSED);
        match request {
            Request::ProgenyOf(ancestor) => {
                let mut line = std::iter::successors(Some(pid), |&pid| Some(Stat::of(pid).ok()?.parent));
                Ok(line.any(|pid| pid == ancestor).into())
            }
            Request::Exit(status) if facts.exits => {
                let in_end = source.thread.is_none() && tracees.phase() == Phase::Ending;
                // The first status stands, unless END gives another.
                outbox.set_exit(status, in_end);
                tracees.set_phase(Phase::Ending);
                Ok(in_end.into())
            }
            Request::Global { file, place } => {
                let (global, tid) = (
                    Global { file, place, is_thread_local: false },
                    source.tid().or_else(|| tracees.thread_of_target()),
                );
                let space = tid.and_then(|tid| tracees.spaces().find(|(_, space)| space.threads.contains(&tid)));
                // A library may have gone since the space was last scanned, but the executable cannot have.
                let in_executable =
                    space.and_then(|(_, space)| address_of(&global, space.modules().find(|it| it.is_main).into_iter()));
                let in_any = || address_of(&global, tracees.files().borrow_mut().modules(tid?).ok()?.loaded.iter());
                match in_executable.or_else(in_any) {
                    Some(Formula::Constant(address)) => Ok(address),
                    _ => Err(Fault { kind: FaultKind::NotLoaded, value: 0 }),
                }
            }
            Request::Raise(signal) if facts.destructive => send(signal),
            Request::Stop if facts.destructive => send(libc::SIGSTOP),
            Request::CopyOut { address, data } if facts.destructive => {
                let bytes = source.thread.and_then(|_| source.slot.state.bytes(data));
                let written = bytes.is_some_and(|bytes| Memory(tid).write(address, &bytes));
                if written { Ok(0) } else { Err(Fault { kind: FaultKind::BadAddress, value: address }) }
            }
            _ => Err(REFUSED),
        }
    }

    /// Answers the call that a thread has made from a firing in its agent. Returns false if the thread is to wait on
    /// for the consumer instead.
    pub fn answer(&mut self, source: &Source, call: u32, words: [u64; 3]) -> bool {
        let answer = match call {
            CALL_ROOM | CALL_PREPARE | CALL_PROOFS | CALL_MAPPED => return self.answer_for_memory(source, call, words),
            CALL_ASK => Request::from_words(words)
                .map_or(Err(REFUSED), |request| self.ask(source, &source.slot.general_registers(), request, true)),
            CALL_FACT => self.deliver_fact(source, words),
            CALL_BUILTIN if words[0] == Builtin::Task as u64 => {
                source.tid().into_iter().for_each(|tid| tasks::find_path(self.gatherer.tracees, tid, &source.slot));
                Ok(0)
            }
            CALL_BUILTIN => Ok(Builtin::from_number(words[0]).map_or(0, |which| self.builtin(source, which))),
            _ => Err(REFUSED),
        };
        source.slot.answer(answer);
        self.gatherer.send_surplus();
        true
    }

    /// Waits for one firing to end, and answers its calls meanwhile. Returns false if it takes too long.
    fn see_through(&mut self, tid: i32, firing: u32, deadline: u64) -> bool {
        loop {
            let awaited = self.gatherer.tracees.await_firing(tid, Some(firing), deadline);
            let Some(thread) = self.gatherer.tracees.thread(tid).filter(|_| awaited == Awaited::Calling) else {
                return awaited != Awaited::TooLong;
            };
            let is_hopeless = thread.stuck_in == Some(firing) || now() > deadline;
            match Source::of(thread).and_then(|source| Some((source.slot.call()?, source))) {
                // A firing that has been handed over runs in the helper, and uses nothing in the target.
                Some(((CALL_FIRE, _), _)) => return true,
                _ if is_hopeless => {
                    self.gatherer.tracees.give_up_firing(tid);
                    return false;
                }
                Some(((call, words), source)) => _ = self.answer(&source, call, words),
                None => {}
            }
        }
    }

    /// Waits for every firing under way in a space to end. Returns false if one takes too long.
    pub fn see_all_through(&mut self, id: SpaceId) -> bool {
        let (firings, deadline) = (self.gatherer.tracees.firings(id), now() + FIRING_PATIENCE);
        firings.into_iter().filter(|&(tid, firing)| !self.see_through(tid, firing, deadline)).count() == 0
    }
}
