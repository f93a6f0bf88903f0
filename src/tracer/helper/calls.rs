//! Answering the calls that agents leave in their mailboxes.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

use super::Helper;
use super::firing::Extra;
use super::requests::REFUSED;
use crate::agent::layout::{CALL_ASK, CALL_BUILTIN, CALL_FIRE, CALL_ROOM};
use crate::arch::registers::General;
use crate::arch::seccomp;
use crate::os::memory::Memory;
use crate::os::now;
use crate::tracer::space::SpaceId;
use crate::vm::{Builtin, Need, Request};

pub struct Calls {
    /// The spaces with a call that has not been answered yet.
    postponed: Vec<SpaceId>,
    /// Whether an agent and the helper can run at once, so that either gains by spinning.
    polls: bool,
}

impl Calls {
    pub fn new() -> Calls {
        let cpus = sched_getaffinity(Pid::from_raw(0)).unwrap_or_default();
        let usable = (0..CpuSet::count()).filter(|&cpu| cpus.is_set(cpu) == Ok(true)).count();
        Calls { postponed: Vec::new(), polls: usable > 1 }
    }

    pub fn are_waiting(&self) -> bool {
        !self.postponed.is_empty()
    }
}

impl Helper {
    /// Answers the threads that wait on a call. Returns whether a bell had rung.
    pub(super) fn serve_calls(&mut self) -> bool {
        let mut rung = Vec::new();
        for (&id, space) in &mut self.spaces {
            let Some(header) = space.span.as_ref().map(|span| span.header()) else { continue };
            let bell = header.bell.load(SeqCst);
            if std::mem::replace(&mut space.heard, bell) != bell {
                header.polling.store((self.calls.polls && now() >= self.shy_until).into(), SeqCst);
                rung.push(id);
            }
        }
        let any = !rung.is_empty();
        rung.append(&mut self.calls.postponed);
        rung.sort_unstable();
        rung.dedup();
        rung.into_iter().for_each(|id| self.serve_space(id));
        any
    }

    /// Has the agents wake the helper again. Returns whether one has called without doing so.
    pub(super) fn stop_polling(&mut self) -> bool {
        let spans = self.spaces.values().filter_map(|space| Some((space.heard, space.span.as_ref()?.header())));
        spans
            .filter(|(heard, header)| header.polling.swap(0, SeqCst) != 0 && header.bell.load(SeqCst) != *heard)
            .count()
            > 0
    }

    pub(super) fn serve_space(&mut self, id: SpaceId) {
        let tids = self.spaces.get(&id).map_or(&[][..], |space| &space.threads);
        let is_calling = |tid: &i32| self.threads[tid].shared_slot().is_some_and(|slot| slot.call().is_some());
        let calling: Vec<_> = tids.iter().copied().filter(is_calling).collect();
        calling.into_iter().for_each(|tid| self.serve_thread(tid));
    }

    pub(super) fn serve_thread(&mut self, tid: i32) {
        let Some((id, Some(slot))) = self.threads.get(&tid).map(|thread| (thread.space, thread.slot.clone())) else {
            return;
        };
        let Some((call, words)) = slot.call() else { return };
        let registers = || slot.mailbox.registers.each_ref().map(|cell| cell.load(Relaxed));
        let general = || -> General { std::array::from_fn(|number| slot.mailbox.registers[number].load(Relaxed)) };
        let answer = match call {
            CALL_FIRE => {
                let hook =
                    self.spaces[&id].hooks.get(&(words[0] as u32)).map(|(_, hook)| hook.clone()).unwrap_or_default();
                if hook.loader {
                    self.reconcile(id);
                } else if hook.sandbox && seccomp::is_installing_obstacle(&general(), Memory(tid)) {
                    self.spaces.entry(id).and_modify(|space| space.bar(&std::io::Error::other(seccomp::OBJECTION)));
                    self.reconcile(id);
                }
                if (hook.loader || hook.sandbox) && self.spaces[&id].halt.is_some() && !self.threads[&tid].leaving {
                    // The thread must not run on before the change is made, so the answer waits for its trap.
                    return self.calls.postponed.push(id);
                }
                let extra =
                    Extra::Handed { vectors: &registers()[general().len()..], vtimestamp: words[1], cpu: words[2] };
                self.fire_site(tid, &hook, &general(), extra);
                if hook.reads_globals || hook.writes_globals {
                    self.lend_globals(tid);
                }
                Ok(0)
            }
            CALL_ROOM => match Need::from_number(words[0]) {
                Some(Need::Records) if self.throttles(tid) => return self.calls.postponed.push(id),
                need => Ok(need.is_some_and(|need| self.make_room(Some(tid), need)).into()),
            },
            CALL_ASK => Request::from_words(words)
                .map_or(Err(REFUSED), |request| self.serve_request(Some(tid), &slot, &general(), request)),
            CALL_BUILTIN => Ok(Builtin::from_number(words[0]).map_or(0, |which| self.builtin(Some(tid), which))),
            _ => Err(REFUSED),
        };
        slot.answer(answer);
        self.send_surplus();
    }
}
