//! Finding the processes that match when none is named. They are matched from their files, and only then seized.

use hashbrown::{HashMap, HashSet};

use super::Helper;
use crate::elf::Modules;
use crate::os::{MILLISECOND, now};
use crate::probe::{self, Description, Process};
use crate::procfs::{self, Fields};
use crate::tracer::Error;

/// A process is looked at again after half its age, as libraries are mostly loaded early, but at least this often.
const LONGEST_INTERVAL: u64 = 5000 * MILLISECOND;

struct Candidate {
    first_seen: u64,
    next_look: u64,
    /// The sizes of its program and its libraries, which are far cheaper to read than its map.
    code: (Option<u64>, Option<u64>),
}

#[derive(Default)]
pub struct Discovery {
    candidates: HashMap<i32, Candidate>,
    /// Those that refused, and those that the user has detached.
    shunned: HashSet<i32>,
}

impl Discovery {
    pub fn shun(&mut self, pid: i32) {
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
        let status = Fields::status(pid);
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
    })
}

impl Helper {
    fn untraced(&self) -> Vec<i32> {
        let is_free = |pid: &i32| {
            !self.is_rdtrace(*pid) && !self.processes.contains_key(pid) && !self.discovery.shunned.contains(pid)
        };
        procfs::processes().into_iter().filter(is_free).collect()
    }

    /// Seizes a process that matches, unless it has gone or turns out to be the child of one that is traced.
    fn adopt(&mut self, pid: i32) -> Result<bool, Error> {
        let result = self.seize(pid, None, pid);
        let tracer = Fields::status(pid).get::<u32>("TracerPid");
        if result.is_err() && (tracer.is_none() || tracer == Some(std::process::id())) {
            return Ok(false);
        }
        result.map(|()| true).inspect_err(|_| self.discovery.shun(pid))
    }

    /// Seizes every process that one of `descriptions` matches, and gives those that none does.
    pub(super) fn search_all(&mut self, descriptions: &[Description]) -> Result<Vec<(Process, Modules)>, Error> {
        let (mut unmatched, mut refusals) = (Vec::new(), Vec::new());
        for pid in self.untraced() {
            let process = Process { pid, named: None };
            self.discovery.has_changed(pid);
            let Ok(mut modules) = self.files.borrow_mut().modules(pid) else { continue };
            if matches(descriptions.iter(), process, &modules) {
                refusals.extend(self.adopt(pid).err());
            } else {
                modules.keep_likely();
                unmatched.push((process, modules));
            }
        }
        let last = refusals.pop_if(|_| self.processes.is_empty() && !self.config.allow_unmatched);
        refusals.into_iter().for_each(|refusal| self.outbox.notice(refusal.0));
        last.map_or(Ok(unmatched), |refusal| {
            self.discovery.shunned.clear();
            Err(refusal)
        })
    }

    /// Picks up the processes that have started, or loaded a library, and now match.
    pub(super) fn search_new(&mut self) {
        if !self.config.all_processes || self.script.descriptions.is_empty() {
            return;
        }
        let untraced = self.untraced();
        self.discovery.candidates.retain(|pid, _| untraced.binary_search(pid).is_ok());
        self.discovery.shunned.retain(|&pid| procfs::Stat::of(pid).is_some());
        for pid in untraced {
            let Some(Ok(modules)) = self.discovery.has_changed(pid).then(|| self.files.borrow_mut().modules(pid))
            else {
                continue;
            };
            if !matches(
                self.script.descriptions.iter().map(|(description, _)| description),
                Process { pid, named: None },
                &modules,
            ) {
                continue;
            }
            match self.adopt(pid) {
                Ok(true) => {
                    self.outbox.notice_once(format!("late {}", procfs::name(pid)), || {
                        let process = procfs::describe(pid);
                        format!("now tracing {process} too; to see a program's firings from its start, run it with -c")
                    });
                    self.reconcile(self.last_space);
                }
                Ok(false) => {}
                Err(refusal) => self.outbox.notice(refusal.0),
            }
        }
    }
}
