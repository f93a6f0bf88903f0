//! What a firing cannot do by itself, wherever it runs: stacks, symbols, facts from `/proc`, room and destructive actions.
//!
//! A target can forge any request, so each acts only on the process that made it, and only as the script could have.

use super::{Helper, Phase};
use crate::arch::registers::General;
use crate::events::{Event, Frame};
use crate::os::memory::Memory;
use crate::os::ptrace;
use crate::procfs::{self, Fields, Stat};
use crate::stack::{self, Detail, Interned};
use crate::tracer::slot::SlotRef;
use crate::vm::{Builtin, DEFAULT_DYNVARSIZE, Fault, FaultKind, Need, Request};

const DEFAULT_FRAMES: usize = 256;
const MOST_FRAMES: usize = 4096;

pub(super) const REFUSED: Fault = Fault { kind: FaultKind::IllegalOperation, value: 0 };

impl Helper {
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
            // For a moment, a target has one more thread than its own.
            Builtin::Nlwp => (tid.and_then(|tid| self.processes.get(&self.threads.get(&tid)?.pid)))
                .map_or_else(|| field("Threads"), |process| process.threads as u64),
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
