//! Telling the user of probes that will not fire, or will fire slowly.

use std::collections::BTreeMap;

use super::Enabler;
use crate::elf::Modules;
use crate::os::memory::Memory;
use crate::tracer::Engine;
use crate::tracer::ids::SpaceId;
use crate::tracer::space::{Shortfall, Space};
use crate::{probe, procfs, runtime};

impl Enabler<'_> {
    /// Explains again why each pending description has not matched, from all that this space has loaded by now.
    pub fn explain_pending(&mut self, id: SpaceId) {
        let Some(space) = self.tracees.space(id).filter(|space| self.tracees.is_started(space.pid)) else { return };
        let mut modules = Modules { loaded: space.modules().cloned().collect(), unreadable: Vec::new() };
        if !self.tracees.is_named(space.pid) {
            modules.keep_likely();
        }
        let is_telling = !modules.loaded.is_empty();
        let searched = [(self.tracees.matched_as(space.pid), &modules)];
        for (description, why) in self.enabling.pending.iter_mut().filter(|_| is_telling) {
            *why = probe::explain(description, &searched);
        }
    }

    /// Says which sites did not get a jump, in one line for each cause.
    pub fn report(&mut self, pid: i32, shortfalls: Vec<Shortfall>) {
        let mut causes = BTreeMap::<_, Vec<_>>::new();
        for Shortfall { probe, reason, breakpoint } in shortfalls {
            causes.entry((reason, breakpoint)).or_default().extend(probe);
        }
        for ((reason, breakpoint), probes) in causes {
            let sites = match &probes[..] {
                [] => "the dynamic linker's hook".into(),
                [probe] => format!("`{probe}`"),
                [probe, others @ ..] => format!("`{probe}` and {} more sites", others.len()),
            };
            let process = procfs::describe(pid);
            let key = format!(
                "{reason} {breakpoint} {:?} {}",
                probes.first().map(|probe| (&probe.function, &probe.name)),
                probes.len()
            );
            if breakpoint {
                self.outbox.notice_once(key, || {
                    format!("using breakpoints, which are slower, for {sites} in {process}: {reason}")
                });
            } else if self.config.engine == Engine::Jump {
                self.outbox.fail(format!(
                    "cannot use a jump for {sites} in {process}: {reason}; with -x engine=auto a breakpoint is tried"
                ));
            } else {
                self.outbox.notice_once(key, || {
                    format!("cannot enable {sites} in {process}, so its firings are missing: {reason}")
                });
            }
        }
    }

    pub fn report_unraised(&mut self, id: SpaceId) {
        for module in
            self.tracees.space(id).filter(|_| !self.tracees.is_halting(id)).into_iter().flat_map(Space::unraised)
        {
            self.outbox.notice(format!(
                "a probe's semaphore in {:?} is not in writable memory, so firings that it guards are missing; define it \
                 in the `.probes` section, as `rdtrace -G` does",
                module.path
            ));
        }
    }

    /// Says why enabled probes will not fire in this process's runtime, if they will not.
    pub fn advise(&mut self, id: SpaceId) {
        let Some(space) = self.tracees.space(id).filter(|space| space.wants_advice) else { return };
        let Some(&tid) = space.threads.first() else { return };
        let enabled: hashbrown::HashSet<_> = space.enabled(self.script).collect();
        let modules: Vec<_> = space.modules().cloned().collect();
        let advise = |script: &runtime::Script| runtime::advice(&modules, &Memory(tid), script);
        let advice = self.script.for_runtime(space.pid, &|probe| enabled.contains(&probe), advise);
        let pid = space.pid;
        drop(enabled);
        self.tracees.space_mut(id).into_iter().for_each(|space| space.wants_advice = advice.is_none());
        for advice in advice.into_iter().flatten() {
            let text = match advice {
                runtime::Advice::Notice(text) | runtime::Advice::Silent(text) => text,
                runtime::Advice::Refusal(text) => {
                    return self.outbox.fail(format!("{}: {text}", procfs::describe(pid)));
                }
            };
            self.outbox.notice_once(
                format!("{} {text}", self.tracees.process(pid).map_or(pid, |process| process.root)),
                || format!("{}: {text}", procfs::describe(pid)),
            );
        }
    }
}
