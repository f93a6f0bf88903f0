//! Telling the user of probes that will not fire, or will fire slowly.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::Enabler;
use crate::elf::Modules;
use crate::os::memory::Memory;
use crate::probe::Name;
use crate::tracer::Engine;
use crate::tracer::ids::SpaceId;
use crate::tracer::space::{Fallback, Shortfall, Space};
use crate::{probe, procfs, runtime};

const BREAKPOINT_REMEDY: &str =
    "; `-x engine=breakpoint` can enable it, but the process then dies if rdtrace's helper is killed";
/// How many of the probes that one notice concerns are named in it.
const MOST_NAMED: usize = 5;

/// The sites of these probes, in words. With none, the site is the dynamic linker's.
fn sites(probes: &[Rc<Name>]) -> String {
    let named = Vec::from_iter(probes.iter().take(MOST_NAMED).map(|probe| format!("`{probe}`"))).join(", ");
    match probes.len() {
        0 => "the dynamic linker's hook, by which new libraries are seen,".into(),
        1..=MOST_NAMED => named,
        count => format!("{named} and {} more sites", count - MOST_NAMED),
    }
}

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
        for Shortfall { probe, reason, fallback, is_named } in shortfalls {
            causes.entry((reason, fallback, is_named && fallback != Fallback::Breakpoint)).or_default().extend(probe);
        }
        let process = procfs::describe(pid);
        // One of the many processes that a wildcard has found is no reason to give up on the others.
        let is_chosen = self.tracees.matched_as(pid).named.is_some();
        for ((reason, fallback, is_named), probes) in causes {
            let sites = sites(&probes);
            let remedy = if fallback == Fallback::LeftOut { BREAKPOINT_REMEDY } else { "" };
            let first = probes.first().map(|probe| (&probe.function, &probe.name));
            let key = format!("{reason} {} {first:?} {}", fallback as u8, probes.len());
            if fallback == Fallback::Breakpoint {
                let notice = || format!("using breakpoints, which are slower, for {sites} in {process}: {reason}");
                self.outbox.notice_once(key, notice);
            } else if self.config.engine == Engine::Jump && fallback == Fallback::LeftOut || is_named && is_chosen {
                self.outbox.fail(format!("cannot enable {sites} in {process}: {reason}{remedy}"));
            } else {
                self.outbox.leave_out(key, probes.len(), || {
                    format!("leaving out {sites} in {process}, whose firings will be missing: {reason}{remedy}")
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
