//! Finding the processes that match when none is named. They are matched from their files, and only then seized.

use hashbrown::{HashMap, HashSet};

use super::Enabler;
use crate::elf::Modules;
use crate::os::{MILLISECOND, now};
use crate::probe::{self, Description, Process};
use crate::procfs::{self, Fields, Stat};
use crate::tracer::Error;
use crate::tracer::ids::SpaceId;

/// A process is looked at again after half its age, as libraries are mostly loaded early, but at least this often.
const LONGEST_INTERVAL: u64 = 5000 * MILLISECOND;

struct Candidate {
    first_seen: u64,
    next_look: u64,
    /// The sizes of its program and its libraries, which are far cheaper to read than its map.
    code: (Option<u64>, Option<u64>),
}

#[derive(Default)]
pub(super) struct Discovery {
    candidates: HashMap<i32, Candidate>,
    /// Those that refused, and those that the user has detached.
    shunned: HashSet<i32>,
}

impl Discovery {
    pub(super) fn shun(&mut self, pid: i32) {
        self.shunned.insert(pid);
    }

    /// Whether the process's code has changed since it was last looked at, if it is time to look.
    fn has_changed(&mut self, pid: i32) -> bool {
        let time = now();
        let candidate =
            self.candidates.entry(pid).or_insert(Candidate { first_seen: time, next_look: 0, code: (None, None) });
        if time < candidate.next_look {
            return false;
        }
        candidate.next_look = time + ((time - candidate.first_seen) / 2).min(LONGEST_INTERVAL);
        let Ok(status) = Fields::status(pid) else { return false };
        let code = (status.get("VmExe"), status.get("VmLib"));
        std::mem::replace(&mut candidate.code, code) != code
    }
}

fn matches<'a>(mut descriptions: impl Iterator<Item = &'a Description>, process: Process, modules: &Modules) -> bool {
    descriptions.any(|description| {
        modules
            .loaded
            .iter()
            .any(|module| probe::find(description, process, module).is_ok_and(|probes| !probes.is_empty()))
            || !probe::in_process(description, process, &modules.loaded).is_empty()
    })
}

impl Enabler<'_> {
    fn untraced(&self) -> Vec<i32> {
        let is_taken = |pid| self.tracees.is_rdtrace(pid) || self.tracees.process(pid).is_some();
        let is_free = |&pid: &i32| !is_taken(pid) && !self.enabling.discovery.shunned.contains(&pid);
        procfs::processes().into_iter().filter(is_free).collect()
    }

    /// Enrols a process that matches. One that refuses is not tried again.
    fn adopt(&mut self, pid: i32) -> Result<Option<SpaceId>, Error> {
        self.tracees.enrol_found(pid).inspect_err(|_| self.enabling.shun(pid))
    }

    /// Enrols every process that one of `descriptions` matches, and gives those that none does.
    pub(super) fn search_all(&mut self, descriptions: &[&Description]) -> Result<Vec<(Process, Modules)>, Error> {
        let (mut unmatched, mut refusals, files) = (Vec::new(), Vec::new(), self.tracees.files());
        for pid in self.untraced() {
            let process = Process { pid, named: None };
            self.enabling.discovery.has_changed(pid);
            let Ok(mut modules) = files.borrow_mut().modules(pid) else { continue };
            if matches(descriptions.iter().copied(), process, &modules) {
                refusals.extend(self.adopt(pid).err());
            } else {
                modules.keep_likely();
                unmatched.push((process, modules));
            }
        }
        let last = refusals.pop_if(|_| self.tracees.processes().next().is_none() && !self.config.allow_unmatched);
        refusals.into_iter().for_each(|refusal| self.outbox.notice(refusal.0));
        last.map_or(Ok(unmatched), |refusal| {
            self.enabling.discovery.shunned.clear();
            Err(refusal)
        })
    }

    /// Picks up the processes that have started, or loaded a library, and now match.
    pub fn search_new(&mut self) {
        let descriptions = self.script.descriptions();
        if !self.config.all_processes || descriptions.is_empty() {
            return;
        }
        let (untraced, files) = (self.untraced(), self.tracees.files());
        self.enabling.discovery.candidates.retain(|pid, _| untraced.binary_search(pid).is_ok());
        self.enabling.discovery.shunned.retain(|&pid| !Stat::of(pid).is_err_and(|error| procfs::is_gone(&error)));
        for pid in untraced {
            let modules = self.enabling.discovery.has_changed(pid).then(|| files.borrow_mut().modules(pid));
            let descriptions = descriptions.iter().map(|(description, _)| description);
            if !matches!(modules, Some(Ok(modules)) if matches(descriptions, Process { pid, named: None }, &modules)) {
                continue;
            }
            match self.adopt(pid) {
                Ok(Some(space)) => {
                    self.outbox.notice_once(format!("late {}", procfs::name(pid)), || {
                        let process = procfs::describe(pid);
                        format!("now tracing {process} too; to see a program's firings from its start, run it with -c")
                    });
                    self.seize(space);
                }
                Ok(None) => {}
                Err(refusal) => self.outbox.notice(refusal.0),
            }
        }
    }
}
