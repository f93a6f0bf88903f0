//! Working out what the script wants of each module.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use hashbrown::HashMap;

use super::drivers::Revisions;
use super::syscalls::{self, Needs, Syscalls};
use super::{Drivers, Loaded, Plans, Space, Wanted};
use crate::address::{Address, Point};
use crate::elf::{Error, Files, Module};
use crate::os::memory::Memory;
use crate::probe::{self, Caveat, Description, Name, Probe, Process, Site, source};
use crate::procfs;
use crate::tracer::script::{Hook, LinkedProbes, Script};
use crate::vm::VerifyError;

fn has_returns(script: &Script, process: Process) -> bool {
    script.descriptions().iter().any(|(it, _)| it.could_match("pid", process.pid, "return"))
}

/// Whether a module has changed only in that the program has made some of its code fault, which keeps its patches.
fn is_protected(before: &Module, now: &Module, tid: i32) -> bool {
    let lie_within = |parts: &[Range<Address>], all: &[Range<Address>]| {
        let size = |range: &Range<Address>| range.end.0.saturating_sub(range.start.0);
        let shared = |part: &Range<Address>| {
            all.iter().map(|it| size(&(it.start.max(part.start)..it.end.min(part.end)))).sum::<u64>()
        };
        parts.iter().all(|part| shared(part) == size(part))
    };
    let mapped = || procfs::mappings(tid).into_iter().flatten().filter(|it| it.path == before.path).map(|it| it.range);
    lie_within(&now.executable, &before.executable) && lie_within(&before.executable, &Vec::from_iter(mapped()))
}

/// The probes that a description matches in a module, with its clauses.
pub(super) type Found<'a> = (&'a (Description, Vec<u32>), Rc<[Probe]>);

fn fatal(text: String) -> Caveat {
    Caveat { argument: None, fatal: true, text: text.into() }
}

impl Wanted {
    /// Links the clauses of the probes that have been `found` in `module`.
    pub(super) fn linked(
        found: &[Found],
        module: &Module,
        (script, process): (&Script, Process),
        linked: &mut LinkedProbes,
        caveats: &mut Vec<Caveat>,
    ) -> Wanted {
        let (mut wanted, mut shortfalls) = (Wanted::default(), Vec::new());
        // Two descriptions may give a probe different sites, and a probe may have several at one point.
        let mut enabled = BTreeMap::<(&Name, Point, usize), (&Probe, &Site, Vec<u32>)>::new();
        for ((description, clauses), probes) in found {
            let lacks = script.code(clauses).flat_map(|code| source::shortfalls(probes.iter(), code));
            shortfalls.extend(lacks.map(|(_, text)| Caveat { argument: None, fatal: false, text: text.into() }));
            // A wildcard keeps entries and returns in pairs, for the scripts that follow the flow of calls.
            let is_exact = !probes.is_empty() && description.is_exact();
            let has_inlined = is_exact || !has_returns(script, process);
            for probe in probes.iter() {
                let mut counts = BTreeMap::new();
                for site in
                    probe.sites.iter().filter(|it| has_inlined || it.scope.as_ref().is_none_or(|it| !it.is_inlined()))
                {
                    let Some(point) = site.place.point_in(module) else { continue };
                    let nth = *counts.entry(point).and_modify(|count| *count += 1).or_insert(0);
                    enabled.entry((&probe.name, point, nth)).or_insert((probe, site, Vec::new())).2.extend(clauses);
                    wanted.named.extend(is_exact.then_some(point));
                }
            }
        }

        let mut last_name: Option<Rc<Name>> = None;
        for ((_, point, _), (probe, site, mut clauses)) in enabled {
            clauses.sort_unstable();
            clauses.dedup();
            if let Err(why) = probe.check_floats(script.floats(&clauses)) {
                caveats.push(fatal(why));
                continue;
            }
            let name =
                last_name.take().filter(|last| **last == probe.name).unwrap_or_else(|| Rc::new(probe.name.clone()));
            let (name, read) = (last_name.insert(name), script.facts(&clauses).arguments);
            shortfalls.extend(site.caveats(|argument| argument < 16 && read & 1 << argument != 0).cloned());
            let link = |hook: &mut Hook| script.link(linked, (probe, site), &clauses, hook);
            let hook = Rc::make_mut(wanted.hooks.entry(point).or_default());
            caveats.extend(wanted.steps.link((site, point), hook, link).err().map(|error| fatal(error.to_string())));
            wanted.names.insert(point, name.clone());
            wanted.semaphores.extend(&site.semaphores);
        }
        caveats.append(&mut shortfalls);
        wanted
    }

    fn hook(&mut self, point: Point) -> &mut Hook {
        Rc::make_mut(self.hooks.entry(point).or_default())
    }

    fn is_empty(&self) -> bool {
        self.hooks.is_empty() && self.semaphores.is_empty()
    }
}

impl Loaded {
    pub(super) fn new(module: Module) -> Loaded {
        let (found, driven, questions, revisions, wanted, patches, raised, arrivals) = Default::default();
        let (generation, current, settled) = (0, true, 0);
        Loaded {
            module,
            found,
            driven,
            questions,
            revisions,
            generation,
            wanted,
            current,
            settled,
            patches,
            raised,
            arrivals,
        }
    }

    /// The probes that drivers have in it, but perhaps not those that are as they were `since`.
    pub(super) fn driven_since(
        &self,
        since: &Revisions,
        drivers: &Drivers,
        (script, process): (&Script, Process),
    ) -> HashMap<Description, Rc<[Probe]>> {
        let each = script.descriptions().iter().map(|(it, _)| (it, drivers.find(it, process, &self.module, since)));
        let each = each.filter(|(_, probes)| !probes.is_empty());
        each.map(|(description, probes)| (description.clone(), probes.into())).collect()
    }

    /// Takes the probes and the questions that drivers have in it now.
    fn consult(&mut self, drivers: &Drivers, script: &Script, process: Process) {
        let had_any = !self.driven.is_empty() || !self.questions.is_empty();
        self.revisions = drivers.revisions();
        self.driven = self.driven_since(&Revisions::default(), drivers, (script, process));
        self.questions = drivers.questions(&self.module);
        if had_any || !self.driven.is_empty() || !self.questions.is_empty() {
            self.generation = 0;
        }
    }

    pub(super) fn hooks_loader(&self) -> bool {
        self.wanted.hooks.values().any(|hook| hook.loader)
    }

    fn find(&mut self, description: &Description, process: Process) -> Result<Rc<[Probe]>, Error> {
        if self.module.is_vdso() {
            return Ok(Rc::default());
        } else if !self.found.contains_key(description) {
            self.found.insert(description.clone(), probe::find(description, process, &self.module)?.into());
        }
        Ok(self.found.get(description).cloned().unwrap_or_default())
    }

    fn want(
        &mut self,
        script: &Script,
        process: Process,
        (syscalls, plans): (&Syscalls, Option<&mut Plans>),
        linked: &mut LinkedProbes,
        caveats: &mut Vec<Caveat>,
    ) -> Wanted {
        let mut found = Vec::new();
        for entry @ (description, _) in script.descriptions() {
            let in_file = self.find(description, process).inspect_err(|error| caveats.push(fatal(error.to_string())));
            found.extend(in_file.into_iter().chain(self.driven.get(description).cloned()).map(|it| (entry, it)));
        }
        let mut wanted = Wanted::linked(&found, &self.module, (script, process), linked, caveats);
        let has_descriptions = !script.descriptions().is_empty();
        if let Some(point) = self.module.linker_hook().filter(|_| has_descriptions || syscalls.needs().guards) {
            wanted.hook(point).loader = true;
            wanted.optional.extend((!has_descriptions).then_some((point, true)));
        }
        for &point in &self.questions {
            wanted.hook(point).asks = true;
        }
        if let Some(plans) = plans.filter(|_| syscalls.concern(&self.module) && !self.module.is_own_library()) {
            let (study, in_go) = (plans.study(&self.module.elf), self.module.elf.is_go());
            let mapped = study.syscall_sites().iter().filter(|site| self.module.maps_code(site.address));
            for (point, hook, serves_probes) in mapped.flat_map(|site| syscalls.wanted_at(site, in_go)) {
                wanted.hooks.insert(point, Rc::new(hook));
                wanted.optional.insert(point, serves_probes);
            }
        }
        wanted
    }
}

impl Space {
    /// Notes the modules loaded since the last time, and forgets those unloaded. Gives those that cannot be read.
    pub fn rescan(&mut self, files: &std::cell::RefCell<Files>) -> Result<Vec<Error>, Error> {
        self.walker.set_libraries(self.drivers.libraries());
        let is_copy = std::mem::take(&mut self.has_parents_modules);
        let Some(&tid) = self.threads.first().filter(|_| !is_copy) else { return Ok(Vec::new()) };
        let mut modules = files.borrow_mut().modules(tid)?;
        let vdso = self.modules.iter().map(|loaded| &loaded.module).find(|module| module.is_vdso());
        modules.loaded.extend(vdso.cloned().into_iter().chain(self.drivers.libraries()));
        if let Some(error) = modules.unreadable.first() {
            self.syscalls.obstruct(format!("one of its files was not searched for system calls: {error}"));
        }
        let (mut before, mut changed) = (std::mem::take(&mut self.modules), false);
        for module in modules.loaded {
            let known =
                before.iter().position(|loaded| loaded.module.same(&module)).map(|index| before.swap_remove(index));
            changed |= known.is_none();
            self.modules.push(match known {
                // Part of its code was not mapped yet, or not executable, when it was last seen.
                Some(known)
                    if known.module.executable != module.executable && !is_protected(&known.module, &module, tid) =>
                {
                    Loaded { module, found: Default::default(), generation: 0, ..known }
                }
                Some(known) => known,
                None => Loaded::new(module),
            });
        }
        for gone in &before {
            self.destinations.clear();
            // Its trampolines can be used for others only if it is certain that no jump leads to them any more.
            let mut writes = gone.patches.iter().flat_map(|installed| installed.1.writes.last());
            if !gone.patches.is_empty() && !writes.any(|write| self.text.holds(write.address.0, &write.patched)) {
                self.span.iter_mut().for_each(|span| span.forget(&gone.module));
            }
            self.breakpoints.retain(|&address, _| !gone.module.extent().contains(&Address(address)));
        }
        if changed || !before.is_empty() {
            let files = Vec::from_iter(self.modules().cloned());
            self.walker.modules_changed(files.into_iter(), &Memory(tid));
        }
        Ok(modules.unreadable)
    }

    /// The modules as a list that is replaced only when they change.
    pub fn shared_modules(&mut self) -> Rc<[Module]> {
        let known = &self.shared_modules;
        if self.modules().count() != known.len()
            || !self.modules().zip(known.iter()).all(|(one, other)| one.same(other))
        {
            self.shared_modules = self.modules().cloned().collect();
        }
        self.shared_modules.clone()
    }

    /// Looks whether the process has begun to use tasks, in which case the next [`Self::prepare`] links every probe
    /// anew. Returns whether it has, or else why they cannot be told apart.
    pub fn find_tasks(&mut self) -> Result<bool, &'static str> {
        if self.probes.for_tasks {
            return Ok(false);
        }
        let (modules, memory) = (self.shared_modules(), self.memory());
        self.probes.for_tasks = self.tasks.are_in_use(&modules, memory)?;
        if self.probes.for_tasks {
            self.modules.iter_mut().for_each(|loaded| loaded.generation = 0);
            self.syscalls.unlink();
        }
        Ok(self.probes.for_tasks)
    }

    /// How many probes `description` matches here.
    pub fn count(&mut self, description: &Description, process: Process) -> Result<usize, Error> {
        self.modules.iter_mut().map(|loaded| Ok(loaded.find(description, process)?.len())).sum()
    }

    /// Whether a driver has a probe here that `description` matches.
    pub fn has_driven(&self, description: &Description) -> bool {
        self.modules.iter().any(|loaded| loaded.driven.contains_key(description))
    }

    /// The provider, without its pid, and the name of each enabled probe.
    pub fn enabled(&self, script: &Script) -> impl Iterator<Item = (&str, &str)> {
        let found = script
            .descriptions()
            .iter()
            .flat_map(|(description, _)| self.modules.iter().filter_map(|loaded| loaded.found.get(description)));
        let pid = self.pid.to_string();
        found.flat_map(|probes| probes.iter()).map(move |Probe { name, .. }| {
            (name.provider.strip_suffix(&pid).unwrap_or(&name.provider), name.name.as_str())
        })
    }

    /// Whether glibc's dynamic linker has yet to announce the C library, in which it makes calls before it does.
    fn awaits_libc(&self) -> bool {
        let has = |name| self.modules().any(|module| module.names().any(|known| known == name));
        has("ld.so") && !has("libc")
    }

    /// Works out for which ends `syscall` instructions are to be hooked, given whether any `jumps` are wanted.
    fn prepare_syscalls(&mut self, script: &Script, jumps: bool) -> Result<(), VerifyError> {
        if let Some(reason) = &self.barred {
            self.syscalls.obstruct(reason.clone());
        }
        self.is_threaded |= self.threads.len() > 1;
        // Tracing alone can cut a wait short or get in a sanitizer's way, even with no script.
        let guards = jumps && self.barred.is_none() && !self.modules.is_empty();
        let has_probes = guards && syscalls::has_probes(script) && self.syscalls.obstacle().is_none();
        let descriptors = guards && script.for_targets().descriptors && !self.awaits_libc();
        // These go in before they are known to be needed, since a later halt could cut a system call short.
        let brackets = guards && script.samples() && !self.awaits_libc();
        let waits = guards && self.is_threaded;
        let needs = Needs { probes: has_probes && !self.awaits_libc(), guards, waits, descriptors, brackets };
        if needs.probes && !self.modules.iter().any(|loaded| loaded.module.is_vdso()) {
            self.modules.extend(Module::vdso_of(self.any_thread()).map(Loaded::new));
        }
        if self.syscalls.prepare(needs, script, &mut self.probes)? {
            self.inspector.forget_descriptors();
            self.modules.iter_mut().for_each(|loaded| loaded.generation = 0);
        }
        Ok(())
    }

    /// Finds the program's globals that `script` reads. If any has come or gone, every clause is linked anew.
    fn place_globals(&mut self, script: &Script) {
        let modules = self.modules.iter().map(|loaded| &loaded.module);
        let globals =
            script.program_globals().filter_map(|it| Some((*it, source::address_of(it, modules.clone())?))).collect();
        if self.probes.globals != globals {
            self.probes.globals = globals;
            self.syscalls.unlink();
            self.modules.iter_mut().for_each(|loaded| loaded.generation = 0);
        }
    }

    /// Works out what `script` wants of the modules. Without `plans`, no jumps are wanted.
    pub fn prepare(&mut self, script: &Script, process: Process, mut plans: Option<&mut Plans>) -> Vec<Caveat> {
        let mut caveats = Vec::new();
        self.place_globals(script);
        if let Err(error) = self.prepare_syscalls(script, plans.is_some()) {
            caveats.push(fatal(error.to_string()));
        }
        if !has_returns(script, process) {
            self.destinations.clear();
            self.modules.iter_mut().for_each(|loaded| loaded.arrivals.clear());
        }
        let has_news = self.drivers.take_news();
        for loaded in self.modules.iter_mut().filter(|it| has_news || it.generation != script.generation()) {
            let (context, plans) = ((script, process), plans.as_deref_mut());
            if !loaded.take_additions(&self.drivers, context, plans, &mut self.probes, &mut caveats) {
                loaded.consult(&self.drivers, script, process);
            }
        }
        let memory = self.memory();
        let is_stale =
            |it: &Loaded| it.generation != script.generation() || !it.wanted.steps.has_followed(&it.arrivals);
        for loaded in self.modules.iter_mut().filter(|loaded| is_stale(loaded)) {
            let mut wanted = if loaded.generation == script.generation() {
                Wanted::clone(&loaded.wanted)
            } else {
                loaded.want(script, process, (&self.syscalls, plans.as_deref_mut()), &mut self.probes, &mut caveats)
            };
            if loaded.generation != script.generation() {
                wanted.semaphores.extend(loaded.switches(script, process.pid, memory));
            }
            wanted.follow((&loaded.module, process.pid), &loaded.arrivals, script.for_target(&self.probes));
            (loaded.generation, loaded.settled) = (script.generation(), 0);
            loaded.current &= wanted.is_empty() && loaded.wanted.is_empty();
            if !wanted.hooks.is_empty() {
                // A plan that is in place stays good. A new one would have less room in Go code that has run since.
                let kept = loaded.wanted.plan.clone().filter(|_| wanted.hooks.keys().eq(loaded.wanted.hooks.keys()));
                let points = || wanted.hooks.keys().copied().collect();
                wanted.plan = plans
                    .as_mut()
                    .map(|plans| kept.unwrap_or_else(|| plans.study(&loaded.module.elf).plan(points(), self.has_run)));
                self.wants_advice |= !wanted.names.is_empty();
            }
            self.wants_advice |= script.anywhere().mixed_stacks;
            loaded.wanted = Rc::new(wanted);
        }
        self.tabulate_steps();
        caveats
    }

    /// Has [`Self::install`] take everything out.
    pub fn want_nothing(&mut self) {
        self.syscalls = Syscalls::default();
        for loaded in &mut self.modules {
            loaded.current &= loaded.wanted.is_empty();
            (loaded.wanted, loaded.settled) = (Rc::default(), 0);
        }
    }
}
