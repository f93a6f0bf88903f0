//! Firing the probes of the `proc` provider.

use super::firing::{Extra, STRUCTURE};
use super::stops::Stop;
use super::{Helper, Process};
use crate::arch::registers;
use crate::os::ptrace::Stopped;
use crate::probe::{Kind, Proc};
use crate::procfs;
use crate::tracer::slot::{Identity, SlotRef};

/// How many processes keep their names after they have gone.
const REMEMBERED: usize = 64;

/// A process that has ended, whose signals may be yet to arrive.
pub struct Departed {
    identity: Identity,
    own_id: Option<i32>,
    parent: i32,
}

impl Helper {
    pub(super) fn fire_proc(&mut self, stop: &Stop, event: Proc, arguments: Extra) {
        self.fire_builtin(stop.tid, Kind::Proc(event), &registers::general(&stop.registers), arguments);
    }

    /// Fires the probes of a new thread, as it is about to run for the first time.
    pub(super) fn greet(&mut self, stopped: &Stopped) {
        let Some(thread) = self.threads.get_mut(&stopped.tid()).filter(|thread| thread.newborn) else { return };
        thread.newborn = false;
        let (tid, first) = (thread.tid, thread.tid == thread.pid);
        for event in [Proc::Start, Proc::LwpStart].into_iter().filter(|&event| first || event == Proc::LwpStart) {
            if let Some(Ok(registers)) = self.builtins.contains_key(&Kind::Proc(event)).then(|| stopped.registers()) {
                self.fire_builtin(tid, Kind::Proc(event), &registers::general(&registers), Extra::Given(&[]));
            }
        }
    }

    /// Keeps the name of a process that has ended and is about to be reaped.
    pub(super) fn remember(&mut self, Process { identity, parent, .. }: Process) {
        if self.builtins.contains_key(&Kind::Proc(Proc::SignalSend)) {
            self.departed.push_front(Departed { own_id: procfs::own_id(identity.pid), identity, parent });
            self.departed.truncate(REMEMBERED);
        }
    }

    /// The process that `receiver` knows as `sender`, which in a container is not the helper's number for it.
    fn identify(&self, sender: i32, receiver: i32) -> Option<Identity> {
        let is_its_child = |gone: &&Departed| (gone.own_id, gone.parent) == (Some(sender), receiver);
        if let Some(gone) = self.departed.iter().find(is_its_child) {
            return Some(gone.identity.clone());
        }
        let namespace = procfs::namespace(receiver, "pid");
        let pid = if namespace == procfs::namespace(std::process::id() as i32, "pid") {
            sender
        } else {
            let is_it = |&pid: &i32| procfs::namespace(pid, "pid") == namespace && procfs::own_id(pid) == Some(sender);
            // One that has gone unseen is nobody: its number would name another process here.
            procfs::processes().into_iter().find(is_it).unwrap_or(0)
        };
        let known = self.processes.get(&pid).map(|process| &process.identity);
        let known = known.or_else(|| self.departed.iter().map(|gone| &gone.identity).find(|gone| gone.pid == pid));
        (pid != receiver).then(|| known.cloned().unwrap_or_else(|| Identity::of(pid)))
    }

    /// ptrace sees a signal as it arrives, but the probe belongs to its sender: `pid` and `execname` are theirs.
    pub(super) fn fire_signal_send(&mut self, stop: &Stop, signal: i32) {
        let pid = self.threads[&stop.tid].pid;
        let sender = stop.thread.signal().ok().and_then(|info| info.sender).and_then(|from| self.identify(from, pid));
        let receiver = self.processes.get(&pid).map(|process| process.identity.psinfo(stop.tid)).unwrap_or_default();
        let arguments = Extra::Structure(&[STRUCTURE, STRUCTURE, signal as u64], &receiver);
        let Some((sender, Ok(slot))) = sender.map(|sender| (sender, SlotRef::private())) else {
            return self.fire_proc(stop, Proc::SignalSend, arguments);
        };
        slot.assign(&sender, sender.pid);
        let own = self.threads.get_mut(&stop.tid).and_then(|thread| thread.slot.replace(slot));
        let flipped = self.threads.get_mut(&stop.tid).and_then(|thread| thread.flipped.take());
        self.fire_proc(stop, Proc::SignalSend, arguments);
        self.empty_slot(stop.tid);
        self.threads.entry(stop.tid).and_modify(|thread| (thread.slot, thread.flipped) = (own, flipped));
    }
}
