//! Telling who sent a signal, which may be a process that has gone by the time that the signal arrives.

use std::collections::VecDeque;

use crate::probe::{Proc, Trigger};
use crate::procfs;
use crate::tracer::script::Script;
use crate::tracer::slot::Identity;
use crate::tracer::tracees::{Process, Tracees};

/// How many processes keep their names after they have gone.
const REMEMBERED: usize = 64;

struct Departed {
    identity: Identity,
    own_id: Option<i32>,
    parent: i32,
}

/// The processes that have ended lately, the latest first.
#[derive(Default)]
pub struct Departures(VecDeque<Departed>);

impl Departures {
    /// Keeps the name of a process that has ended and is about to be reaped, if the script may need it.
    pub fn remember(&mut self, Process { identity, parent, .. }: Process, script: &Script) {
        if script.has(Trigger::Proc(Proc::SignalSend)) {
            self.0.push_front(Departed { own_id: procfs::own_id(identity.pid), identity, parent });
            self.0.truncate(REMEMBERED);
        }
    }

    /// The other process that `receiver` knows as `sender`, which in a container is not the helper's number for it.
    pub fn identify(&self, tracees: &Tracees, sender: i32, receiver: i32) -> Option<Identity> {
        if let Some(gone) = self.0.iter().find(|gone| (gone.own_id, gone.parent) == (Some(sender), receiver)) {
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
        let known = tracees.process(pid).map(|process| &process.identity);
        let known = known.or_else(|| self.0.iter().map(|gone| &gone.identity).find(|gone| gone.pid == pid));
        (pid != receiver).then(|| known.cloned().unwrap_or_else(|| Identity::of(pid)))
    }
}
