//! Deciding whether new clauses may be enabled: what each of their descriptions matches, or why it matches nothing.

use hashbrown::{HashMap, HashSet};

use super::Enabler;
use crate::elf::{self, Module, Modules};
use crate::os::memory::Memory;
use crate::probe::{self, Description, Probe, Process, Trigger};
use crate::tracer::{Engine, Error, Match, TracedClause};
use crate::{procfs, runtime};

/// How one description fares.
#[derive(Default)]
struct Verdict {
    probes: usize,
    /// Nothing matches yet, but code that is loaded later may.
    pending: bool,
    /// Why nothing matches.
    hint: Option<String>,
}

/// Whether `module` is the known runtime that the description's provider names, so that no other will have its probe.
fn has_its_runtime(description: &Description, process: Process, module: &Module) -> Result<bool, elf::Error> {
    let is_known = probe::catalogue::providers().any(|provider| description.provider.starts_with(provider));
    Ok(is_known && !probe::find(&Description::new(&description.provider, "", "", ""), process, module)?.is_empty())
}

/// Whether every probe that the description matches needs a traced thread to fire in.
fn needs_target(description: &Description) -> bool {
    let probes = probe::standing(description);
    !probes.is_empty() && probes.iter().flat_map(|probe| probe.triggers()).all(Trigger::needs_target)
}

/// Why the clause must not run on the probes that `description` matches, if it must not.
fn objection(clause: &TracedClause, description: &Description, searched: &[(Process, Modules)]) -> Option<String> {
    let must_fire = clause.tool.is_some() && !clause.is_optional && !description.provider.starts_with("pid");
    let reads_variables = description.has_variables()
        && (!clause.code.holes.is_empty() || description.is_exact() && clause.code.facts().arguments != 0);
    if clause.floats == 0 && !must_fire && !reads_variables {
        return None;
    }
    let find = |(process, modules): &(Process, Modules)| -> Vec<Probe> {
        modules
            .loaded
            .iter()
            .flat_map(|module| probe::find(description, *process, module).unwrap_or_default())
            .collect()
    };
    let (standing, found) = (probe::standing(description), Vec::from_iter(searched.iter().map(find)));
    if let Err(why) = standing.iter().chain(found.iter().flatten()).try_for_each(|it| it.check_floats(clause.floats)) {
        return Some(why);
    }
    let mut shortfalls = probe::source::shortfalls(found.iter().flatten(), &clause.code).into_iter();
    if let Some((_, why)) = shortfalls.find(|(is_everywhere, _)| *is_everywhere) {
        return Some(why);
    }
    let tool = clause.tool.as_ref().filter(|_| must_fire && standing.is_empty())?;
    let with_probes = searched.iter().zip(&found).filter(|(_, probes)| !probes.is_empty());
    let reasons: Option<Vec<_>> =
        with_probes.map(|((it, modules), probes)| why_silent(it.pid, modules, probes)).collect();
    Some(format!("{tool} cannot run on {}", reasons?.first()?))
}

/// Why the runtime of a running process will never fire these probes, if it will not.
fn why_silent(pid: i32, modules: &Modules, probes: &[Probe]) -> Option<String> {
    let enables = |(provider, name): runtime::ProbeName| {
        probes.iter().any(|probe| probe.name.name == name && probe.name.provider == format!("{provider}{pid}"))
    };
    let script = runtime::Script { enables: &enables, reads: &|_, _| false, jstack: false, samples: false };
    runtime::advice(&modules.loaded, &Memory(pid), &script)?.into_iter().find_map(|advice| match advice {
        runtime::Advice::Silent(why) => Some(format!("{}, where {why}", procfs::describe(pid))),
        _ => None,
    })
}

impl Enabler<'_> {
    /// The modules of each traced process, and those that each command which has not started will have.
    fn searched(&self) -> Vec<(Process, Modules)> {
        let files = self.tracees.files();
        let traced = self.tracees.spaces().filter(|(_, space)| self.tracees.is_started(space.pid));
        let traced = traced
            .filter_map(|(_, space)| Some((space.pid, files.borrow_mut().modules(*space.threads.first()?).ok()?)));
        let held = self.commands.held().filter_map(|(pid, path)| Some((pid, files.borrow_mut().program(path).ok()?)));
        traced.chain(held).map(|(pid, modules)| (self.tracees.matched_as(pid), modules)).collect()
    }

    /// How many probes the description matches in modules, and whether a command's files show that no more will come.
    fn count(
        &mut self,
        description: &Description,
        searched: &[(Process, Modules)],
    ) -> Result<(usize, bool), elf::Error> {
        let (mut probes, mut settled) = (0, false);
        for (id, process) in Vec::from_iter(self.tracees.spaces().map(|(id, it)| (id, self.tracees.matched_as(it.pid))))
        {
            probes += self.tracees.space_mut(id).map_or(Ok(0), |space| space.count(description, process))?;
        }
        for (process, modules) in searched.iter().filter(|(process, _)| !self.tracees.is_started(process.pid)) {
            for module in &modules.loaded {
                let found = probe::find(description, *process, module)?;
                let sites = found.iter().flat_map(|probe| &probe.sites);
                if self.config.engine != Engine::Breakpoint {
                    self.enabling.plans.expect(module, sites.filter_map(|site| site.place.point_in(module)));
                }
                probes += found.len();
                settled |= description.names_module(module)
                    || (probes == 0 && has_its_runtime(description, *process, module)?);
            }
        }
        Ok((probes, settled))
    }

    fn judge(&mut self, description: &Description, searched: &[(Process, Modules)]) -> Result<Verdict, Error> {
        let (mut probes, mut pending) = (probe::standing(description).len(), false);
        if description.could_match_a_module() {
            let (found, settled) = self.count(description, searched).map_err(|error| Error(error.to_string()))?;
            let traced = || searched.iter().filter(|(process, _)| self.tracees.process(process.pid).is_some());
            let driven = traced().map(|(it, modules)| probe::in_process(description, *it, &modules.loaded).len());
            probes += found + driven.sum::<usize>();
            let is_foreseen = || traced().any(|(it, modules)| probe::foresees(description, *it, &modules.loaded));
            pending = probes == 0 && (!settled && self.commands.held().next().is_some() || is_foreseen());
        }
        let searched: Vec<_> = searched.iter().map(|(process, modules)| (*process, modules)).collect();
        Ok(Verdict { probes, pending, hint: (probes == 0).then(|| probe::explain(description, &searched)) })
    }

    /// How each description of `clauses` fares, and whether the clauses may therefore be enabled.
    pub fn admit(&mut self, clauses: &[TracedClause]) -> Result<(Vec<Match>, bool), Error> {
        let descriptions = clauses.iter().flat_map(|clause| &clause.descriptions);
        let mut verdicts: HashMap<_, _> = descriptions.map(|description| (description, Verdict::default())).collect();
        let wanted = Vec::from_iter(verdicts.keys().copied().filter(|description| description.could_match_a_module()));
        let mut searched = Vec::new();
        if !wanted.is_empty() {
            let unmatched = if self.config.all_processes { self.search_all(&wanted)? } else { Vec::new() };
            self.tracees.space_ids().into_iter().for_each(|space| self.rescan(space));
            searched = self.searched();
            searched.extend(unmatched);
        }
        for (description, verdict) in &mut verdicts {
            *verdict = self.judge(description, &searched)?;
        }
        let mut matches = Vec::new();
        for clause in clauses {
            let verdicts = clause.descriptions.iter().filter_map(|description| verdicts.get(description));
            matches.extend(verdicts.enumerate().map(|(description, verdict)| Match {
                clause: clause.id,
                description,
                probes: verdict.probes,
                pending: verdict.pending,
                hint: verdict.hint.clone(),
                objection: objection(clause, &clause.descriptions[description], &searched),
            }));
        }
        if matches.iter().any(|found| found.objection.is_some()) {
            return Ok((matches, false));
        }
        let required = clauses.iter().filter(|clause| !clause.is_optional).flat_map(|clause| &clause.descriptions);
        let required: HashSet<_> = required.collect();
        verdicts.retain(|description, _| required.contains(description));
        if self.config.allow_unmatched {
            return Ok((matches, true));
        } else if verdicts.values().any(|verdict| verdict.probes == 0 && !verdict.pending) {
            return Ok((matches, false));
        }
        let has_no_process = self.tracees.processes().next().is_none();
        if let Some(description) = verdicts.keys().find(|description| has_no_process && needs_target(description)) {
            return Err(Error(format!(
                "`{description}` fires in traced processes, and there is none; name one with -p PID or -c COMMAND"
            )));
        }
        let pending = verdicts.into_iter().filter(|(_, verdict)| verdict.pending);
        let pending = pending.map(|(description, verdict)| (description.clone(), verdict.hint.unwrap_or_default()));
        for (description, why) in pending {
            self.enabling.awaits_commands = self.commands.held().next().is_some();
            if !self.enabling.awaits_commands {
                self.outbox.notice(format!("`{description}` matches no probe yet, and is waited for: {why}"));
            }
            self.enabling.pending.push((description, why));
        }
        Ok((matches, true))
    }
}
