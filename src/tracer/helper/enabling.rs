//! Adding clauses to the script and taking them out: what each description matches, and putting that into effect.

use super::Helper;
use super::commands::Result;
use crate::elf::Modules;
use crate::probe::{self, Description, Kind};
use crate::tracer::launch::Launch;
use crate::tracer::script::needs_target;
use crate::tracer::{Clause, Error, Match};
use hashbrown::HashMap;

/// How one description fares: the probes it matches, whether it may match later, and why it matches none.
type Verdict = (usize, bool, Option<String>);

/// Whether `module` is the known runtime that the description's provider names, so that no other will have its probe.
fn has_its_runtime(
    description: &Description,
    process: probe::Process,
    module: &crate::elf::Module,
) -> Result<bool, crate::elf::Error> {
    let is_known = probe::catalogue::providers().any(|provider| description.provider.starts_with(provider));
    Ok(is_known && !probe::find(&Description::new(&description.provider, "", "", ""), process, module)?.is_empty())
}

impl Helper {
    /// The modules of each traced process, and those that each command which has not started will have.
    fn searched(&self) -> Vec<(probe::Process, Modules)> {
        let traced =
            self.spaces.values().filter(|space| self.processes.get(&space.pid).is_some_and(|process| process.started));
        let traced = traced
            .filter_map(|space| Some((space.pid, self.files.borrow_mut().modules(*space.threads.first()?).ok()?)));
        let waiting = self.launches.iter().filter(|launch| !launch.is_released());
        let waiting =
            waiting.filter_map(|launch| Some((launch.pid, self.files.borrow_mut().program(&launch.program).ok()?)));
        traced.chain(waiting).map(|(pid, modules)| (self.matched_as(pid), modules)).collect()
    }

    fn judge(&mut self, description: &Description, searched: &[(probe::Process, Modules)]) -> Result<Verdict> {
        let mut probes = probe::builtins(description).len();
        let (mut pending, mut settled) = (false, false);
        if description.could_match_a_module() {
            let processes: Vec<_> = self.spaces.iter().map(|(&id, space)| (id, self.matched_as(space.pid))).collect();
            let mut count = || -> Result<(), crate::elf::Error> {
                for (id, process) in &processes {
                    probes += self.spaces.get_mut(id).map_or(Ok(0), |space| space.count(description, *process))?;
                }
                for (process, modules) in searched
                    .iter()
                    .filter(|(process, _)| self.processes.get(&process.pid).is_some_and(|process| !process.started))
                {
                    for module in &modules.loaded {
                        let found = probe::find(description, *process, module)?;
                        self.plans
                            .expect(&module.elf, found.iter().flat_map(|probe| &probe.sites).map(|site| site.point));
                        probes += found.len();
                        settled |= description.names_module(module)
                            || (probes == 0 && has_its_runtime(description, *process, module)?);
                    }
                }
                Ok(())
            };
            count().map_err(|error| Error(error.to_string()))?;
            pending = probes == 0 && !settled && !self.launches.iter().all(Launch::is_released);
        }
        let searched: Vec<_> = searched.iter().map(|(process, modules)| (*process, modules)).collect();
        Ok((probes, pending, (probes == 0).then(|| probe::explain(description, &searched))))
    }

    pub(super) fn enable(&mut self, clauses: Vec<Clause>) -> Result<Vec<Match>> {
        self.leave_job_control();
        let mut verdicts: HashMap<Description, Verdict> = clauses
            .iter()
            .flat_map(|clause| &clause.descriptions)
            .map(|description| (description.clone(), Verdict::default()))
            .collect();
        let wanted: Vec<_> =
            verdicts.keys().filter(|description| description.could_match_a_module()).cloned().collect();
        let mut searched = Vec::new();
        if !wanted.is_empty() {
            let unmatched = if self.config.all_processes { self.search_all(&wanted)? } else { Vec::new() };
            let spaces: Vec<_> = self.spaces.keys().copied().collect();
            spaces.into_iter().for_each(|space| self.rescan(space));
            searched = self.searched();
            searched.extend(unmatched);
        }
        for (description, verdict) in &mut verdicts {
            *verdict = self.judge(description, &searched)?;
        }
        let matches: Vec<_> = (clauses.iter())
            .flat_map(|clause| {
                clause
                    .descriptions
                    .iter()
                    .enumerate()
                    .map(|(index, description)| (clause.id, index, &verdicts[description]))
            })
            .map(|(clause, description, (probes, pending, hint))| Match {
                clause,
                description,
                probes: *probes,
                pending: *pending,
                hint: hint.clone(),
            })
            .collect();
        if !self.config.allow_unmatched {
            if matches.iter().any(|found| found.probes == 0 && !found.pending) {
                return Ok(matches);
            }
            let has_no_process = |description: &&Description| {
                let builtins = probe::builtins(description);
                self.processes.is_empty()
                    && !builtins.is_empty()
                    && builtins.iter().all(|builtin| needs_target(builtin.kind))
            };
            if let Some(description) = verdicts.keys().find(has_no_process) {
                return Err(Error(format!(
                    "`{description}` fires in traced processes, and there is none; name one with -p PID or -c COMMAND"
                )));
            }
            let pending = verdicts.into_iter().filter(|(_, verdict)| verdict.1);
            self.pending.extend(pending.map(|(description, verdict)| (description, verdict.2.unwrap_or_default())));
        }

        let ids: Vec<_> = clauses.iter().map(|clause| clause.id).collect();
        self.script.add(clauses);
        let result = self.relink(ids.iter().copied().min().unwrap_or(u32::MAX));
        if result.is_err() {
            let _ = self.disable(&ids);
        }
        result.map(|()| matches)
    }

    pub(super) fn disable(&mut self, ids: &[u32]) -> Result<()> {
        self.script.remove(ids);
        self.pending
            .retain(|(pending, _)| self.script.descriptions.iter().any(|(description, _)| description == pending));
        self.relink(u32::MAX)
    }

    /// Puts a changed script into effect. The `BEGIN` clauses from `first_new` on have yet to run.
    fn relink(&mut self, first_new: u32) -> Result<()> {
        let link = |helper: &mut Helper, first, wanted: fn(Kind) -> bool| {
            helper.script.link_builtins(&mut helper.image, first, wanted).map_err(|error| Error(error.to_string()))
        };
        self.recall_replicas();
        if self.began {
            self.builtins.remove(&Kind::Begin);
            let begin = link(self, first_new, |kind| kind == Kind::Begin)?;
            self.builtins.extend(begin);
            self.fire_own(Kind::Begin);
        }
        self.builtins = link(self, 0, |_| true)?;
        self.traces_syscalls = self.script.has_builtin(|kind| matches!(kind, Kind::Syscall { .. }));
        self.timers.restart(self.builtins.keys().copied().filter(|_| self.began));
        self.reconcile_all()
    }

    /// Brings every space into line with the script, and waits for that.
    pub(super) fn reconcile_all(&mut self) -> Result<()> {
        let spaces: Vec<_> = self.spaces.keys().copied().collect();
        for space in spaces {
            // One at a time, so that none is held while another is worked on.
            self.reconcile(space);
            self.work_until(|helper| !helper.is_worth_awaiting(space));
        }
        self.failure.take().map_or(Ok(()), |why| Err(Error(why)))
    }
}
