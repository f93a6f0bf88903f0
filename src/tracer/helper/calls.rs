//! Serving the calls that a firing makes: from an agent through its mailbox, or from the VM in the helper.
//!
//! A target can forge any call, so each acts only on the process that made it, and only as the script could have.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::firing::Extra;
use super::{Helper, Phase};
use crate::agent::layout::{CALL_ASK, CALL_BUILTIN, CALL_FIRE, CALL_ROOM};
use crate::stack::{self, Detail, Frame, Interned};
use crate::tracer::Event;
use crate::tracer::arch::registers::General;
use crate::tracer::arch::seccomp;
use crate::tracer::os::memory::Memory;
use crate::tracer::os::procfs::{self, Fields, Stat};
use crate::tracer::os::{now, ptrace};
use crate::tracer::slot::SlotRef;
use crate::tracer::space::SpaceId;
use crate::vm::{Builtin, DEFAULT_DYNVARSIZE, Fault, FaultKind, Need, Request};

const DEFAULT_FRAMES: usize = 256;
const MOST_FRAMES: usize = 4096;

const REFUSED: Fault = Fault { kind: FaultKind::IllegalOperation, value: 0 };

impl Helper {
    /// Answers the threads that wait on a call. Returns whether a bell had rung.
    pub(super) fn serve_calls(&mut self) -> bool {
        let mut rung = Vec::new();
        for (&id, space) in &mut self.spaces {
            let Some(header) = space.span.as_ref().map(|span| span.header()) else { continue };
            let bell = header.bell.load(SeqCst);
            if std::mem::replace(&mut space.heard, bell) != bell {
                header.polling.store((self.collector.polls && now() >= self.shy_until).into(), SeqCst);
                rung.push(id);
            }
        }
        let any = !rung.is_empty();
        rung.append(&mut self.collector.postponed);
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
                    return self.collector.postponed.push(id);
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
                Some(Need::Records) if self.throttles(tid) => return self.collector.postponed.push(id),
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

    /// The built-in variables that only `/proc` has.
    pub(super) fn builtin(&self, tid: Option<i32>, which: Builtin) -> u64 {
        let id = tid.unwrap_or(self.front.pid);
        let field = |name| Fields::status(id).get(name).unwrap_or(0);
        // The helper may not be allowed to read the front, but is a fork of it.
        let twin = tid.unwrap_or(std::process::id() as i32);
        let stack_start = || Stat::of(twin).map(|stat| stat.stack_start).filter(|&address| address != 0);
        match which {
            Builtin::Vtimestamp => procfs::cpu_time(twin),
            Builtin::Cpu => Stat::of(id).map_or(0, |stat| stat.cpu as u64),
            Builtin::Ppid => match field("PPid") {
                // To a script, a command's parent is rdtrace.
                parent if parent == u64::from(std::process::id()) => self.front.pid as u64,
                parent => parent,
            },
            Builtin::Uid => field("Uid"),
            Builtin::Gid => field("Gid"),
            Builtin::Euid => Fields::status(id).nth("Uid", 1).unwrap_or(0),
            Builtin::Egid => Fields::status(id).nth("Gid", 1).unwrap_or(0),
            Builtin::Pgid => Stat::of(id).map_or(0, |stat| stat.group as u64),
            Builtin::Sid => Stat::of(id).map_or(0, |stat| stat.session as u64),
            Builtin::Nlwp => field("Threads"),
            Builtin::Size => field("VmSize"),
            Builtin::Rssize => field("VmRSS"),
            Builtin::Argc => stack_start().and_then(|address| Memory(twin).word(address)).unwrap_or(0),
            Builtin::Argv => stack_start().map_or(0, |address| address + 8),
            _ => 0,
        }
    }

    pub(super) fn make_room(&mut self, tid: Option<i32>, need: Need) -> bool {
        let limit = self.config.dynvarsize.unwrap_or(DEFAULT_DYNVARSIZE);
        let thread = tid.map_or(Some(&self.own), |tid| self.threads.get(&tid));
        let Some(slot) = thread.and_then(|thread| thread.slot.clone()) else { return false };
        match need {
            Need::Records => self.make_room_for_records(tid),
            Need::Aggregations => {
                self.drain_both_tables(tid);
                true
            }
            Need::ThreadArrays => slot.state.compact(limit),
            Need::GlobalArrays => self.compact_globals(tid, limit),
        }
    }

    fn announce(&mut self, Interned { id, new }: Interned) -> u64 {
        new.into_iter().for_each(|frames| self.outbox.event(Event::Stack { id, frames }));
        id
    }

    fn symbol(&mut self, tid: Option<i32>, address: u64, detail: Detail) -> u64 {
        let frame = match tid.and_then(|tid| Some((tid, self.spaces.get_mut(&self.threads.get(&tid)?.space)?))) {
            Some((tid, space)) => space.walker.symbol(&Memory(tid), address, detail),
            None => self.symbolize(address, detail),
        };
        let interned = self.interner.intern(vec![frame]);
        self.announce(interned)
    }

    /// The name of an address in the first process named.
    pub(super) fn symbolize(&mut self, address: u64, detail: Detail) -> Frame {
        let pid = self.first_named.unwrap_or(0);
        let live = self.spaces.values_mut().find(|space| space.pid == pid).map(|space| &mut space.walker);
        let walker = live.or(self.last_walker.as_mut());
        walker.map_or(Frame::Address(address), |walker| walker.symbol(&Memory(pid), address, detail))
    }

    pub(super) fn serve_request(
        &mut self,
        tid: Option<i32>,
        slot: &SlotRef,
        registers: &General,
        request: Request,
    ) -> Result<u64, Fault> {
        let thread = tid.and_then(|tid| self.threads.get(&tid));
        let (pid, id) = thread.map_or((self.front.pid, self.front.pid), |thread| (thread.pid, thread.tid));
        let facts = if tid.is_some() { self.script.for_targets } else { self.script.anywhere };
        let walker = thread.and_then(|thread| self.spaces.get_mut(&thread.space)).map(|space| &mut space.walker);
        let walked = stack::Thread { tid: id, registers: *registers, memory: &Memory(id) };
        match request {
            Request::Stack { mixed, frames } => {
                let limit = if frames == 0 { DEFAULT_FRAMES } else { MOST_FRAMES.min(frames as usize) };
                let interned = match walker {
                    Some(walker) if mixed => walker.mixed(&walked, limit, &mut self.interner),
                    Some(walker) => walker.native(&walked, limit, &mut self.interner),
                    None => self.interner.intern(Vec::new()),
                };
                Ok(self.announce(interned))
            }
            Request::Caller => Ok(walker.map_or(0, |walker| walker.caller(&walked))),
            Request::StackDepth => Ok(walker.map_or(0, |walker| walker.depth(&walked))),
            Request::Address(address) => Ok(self.symbol(tid, address, Detail::Address)),
            Request::Function(address) => Ok(self.symbol(tid, address, Detail::Function)),
            Request::Module(address) => Ok(self.symbol(tid, address, Detail::Module)),
            Request::ProgenyOf(ancestor) => {
                let mut line = std::iter::successors(Some(pid), |&pid| Some(Stat::of(pid)?.parent));
                Ok(line.any(|pid| pid == ancestor).into())
            }
            Request::Exit(status) if facts.exits => {
                let in_end = tid.is_none() && self.phase == Phase::Ending;
                // The first status stands, unless END gives another.
                self.exit = self.exit.filter(|_| !in_end).or(Some(status));
                self.set_phase(Phase::Ending);
                Ok(in_end.into())
            }
            Request::Raise(signal) if facts.destructive => {
                ptrace::signal_thread(pid, id, signal).map(|()| 0).map_err(|_| REFUSED)
            }
            Request::Stop if facts.destructive => {
                ptrace::signal_thread(pid, id, libc::SIGSTOP).map(|()| 0).map_err(|_| REFUSED)
            }
            Request::CopyOut { address, data } if facts.destructive => {
                let written =
                    tid.zip(slot.state.bytes(data)).is_some_and(|(tid, bytes)| Memory(tid).write(address, &bytes));
                if written { Ok(0) } else { Err(Fault { kind: FaultKind::BadAddress, value: address }) }
            }
            _ => Err(REFUSED),
        }
    }
}
