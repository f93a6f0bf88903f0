//! The hooks that carry a `return` through tail calls, as [`crate::agent::tails`] describes it.
//!
//! What a direct jump leads to is followed from the start. What a pointer or the PLT leads to is followed when a thread
//! is first about to go there.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;

use hashbrown::HashMap;

use super::{Loaded, Space, Wanted};
use crate::address::{Address, FileAddress, Point};
use crate::agent::tails::{ENTERS, HANDS_OVER, JUMPS, LODGES, ROAMS, Step, Target};
use crate::arch::code::Code;
use crate::elf::vdso::clock_offset;
use crate::elf::{Module, demangle};
use crate::probe::{Name, Passage, Site};
use crate::tracer::script::Hook;
use crate::vm::{Facts, VerifyError};

/// Where tail calls through pointers have been seen to arrive in a module.
pub(super) type Arrivals = BTreeSet<FileAddress>;

/// A step, in the addresses of a file.
#[derive(Clone)]
struct Planned {
    function: Range<FileAddress>,
    flags: u8,
    /// `None` until its instruction has been looked at.
    target: Option<Target>,
    sites: Vec<u32>,
}

/// The steps that are wanted in one module.
#[derive(Clone, Default)]
pub(super) struct Steps {
    planned: BTreeMap<Point, Planned>,
    /// The addresses at which code has been looked for to follow, each with whether there was any.
    followed: BTreeMap<FileAddress, bool>,
    /// The starts of the functions whose `return` is enabled.
    returning: BTreeSet<FileAddress>,
}

impl Steps {
    fn plan(&mut self, point: Point, function: &Range<FileAddress>, flags: u8) -> &mut Planned {
        let new = || Planned { function: function.clone(), flags, target: None, sites: Vec::new() };
        let step = self.planned.entry(point).or_insert_with(new);
        // Two functions can share their end.
        step.function = step.function.start.min(function.start)..step.function.end.max(function.end);
        step.flags |= flags;
        step
    }

    /// Has `link` add a site to the `hook` at its `point`, unless it is a step's to fire or fires nothing.
    pub fn link(
        &mut self,
        (site, point): (&Site, Point),
        hook: &mut Hook,
        link: impl FnOnce(&mut Hook) -> Result<(), VerifyError>,
    ) -> Result<(), VerifyError> {
        let Some((passage, function)) = &site.passage else { return link(hook) };
        let (flags, fires) = match passage {
            Passage::Return => {
                self.returning.insert(function.start);
                return link(hook);
            }
            Passage::SharedReturn => (0, true),
            Passage::TailCall => (JUMPS, true),
            Passage::Lodger => (JUMPS | LODGES, false),
            Passage::Handover => (JUMPS | HANDS_OVER, false),
            Passage::SharedEntry => (ENTERS, true),
        };
        self.returning.extend((*passage == Passage::TailCall).then_some(function.start));
        let step = self.plan(point, function, flags);
        if fires {
            link(hook)?;
            step.sites.extend(hook.sites.pop());
        }
        Ok(())
    }

    /// Plans a step at each exit of the code at `arrivals`, and of all the code that direct jumps lead on to.
    fn close(&mut self, module: &Module, mut arrivals: Vec<FileAddress>) {
        let code = Code::new(&module.elf);
        loop {
            for (&point, step) in self.planned.iter_mut().filter(|(_, it)| it.flags & JUMPS != 0 && it.target.is_none())
            {
                let target = step.target.insert(code.jump_target(point, module.bias).unwrap_or_default());
                arrivals.extend(target.is_fixed().then(|| module.file_address(Address(target.displacement))));
            }
            if arrivals.is_empty() {
                let in_go = self.planned.values_mut().filter(|step| code.is_go_at(step.function.start));
                return in_go.for_each(|step| step.flags |= ROAMS);
            }
            for address in std::mem::take(&mut arrivals) {
                if self.followed.contains_key(&address) {
                    continue;
                }
                let callee = module.maps_code(address).then(|| code.callee(address)).flatten();
                self.followed.insert(address, callee.is_some());
                let Some((function, exits)) = callee else { continue };
                exits
                    .iter()
                    .for_each(|exit| _ = self.plan(exit.point, &function, if exit.is_tail_call { JUMPS } else { 0 }));
            }
        }
    }

    pub fn has_followed(&self, arrivals: &Arrivals) -> bool {
        arrivals.iter().all(|address| self.followed.contains_key(address))
    }
}

impl Wanted {
    /// Adds the hooks for its steps, given the `arrivals` that threads have been seen to jump to. `facts` are those of
    /// every clause that a step may come to fire.
    pub(super) fn follow(&mut self, (module, pid): (&Module, i32), arrivals: &Arrivals, facts: Facts) {
        let steps = &mut self.steps;
        if steps.planned.is_empty() && arrivals.is_empty() {
            return;
        }
        // A table of commands leads to many probed functions, and each would stop the process in its turn.
        let others = steps.returning.iter().filter(|_| !arrivals.is_disjoint(&steps.returning));
        steps.close(module, arrivals.iter().chain(others).copied().collect());
        for (&point, step) in &steps.planned {
            let hook = Rc::make_mut(self.hooks.entry(point).or_default());
            hook.step = Some(Step::key(module.address(point.address).0, step.flags & ENTERS != 0));
            if step.flags & (JUMPS | ENTERS) == 0 {
                hook.reads_globals |= facts.reads_globals;
                hook.writes_globals |= facts.writes_globals;
                hook.reach = hook.reach.merge(facts.reach);
                hook.names_code |= facts.stacks || facts.symbols;
            }
            self.names.entry(point).or_insert_with(|| {
                let symbol = module.elf.symbol_at(step.function.start).map(|symbol| demangle(symbol.name).into());
                let function = symbol.unwrap_or_else(|| step.function.start.to_string());
                Rc::new(Name {
                    provider: format!("pid{pid}"),
                    module: module.name.clone(),
                    function,
                    name: "return".into(),
                })
            });
        }
    }
}

impl Space {
    fn loaded_at(&mut self, address: u64) -> Option<(&mut Loaded, FileAddress)> {
        let loaded = self.modules.iter_mut().find(|loaded| loaded.module.extent().contains(&Address(address)))?;
        let within = loaded.module.file_address(Address(address));
        loaded.module.maps_code(within).then_some((loaded, within))
    }

    /// Finds the runtimes that [`Self::tasks`] can ask, whether or not the script has `self->` variables.
    pub fn look_for_tasks(&mut self) {
        let (modules, memory) = (self.shared_modules(), self.memory());
        let _ = self.tasks.are_in_use(&modules, memory);
    }

    /// Brings the helper's own tables up to date.
    pub(super) fn tabulate_steps(&mut self) {
        self.steps = tables(&self.modules, &self.destinations, &HashMap::new()).into();
    }

    /// Has the next [`Self::prepare`] follow the code at `address`. Returns false if that is in no file.
    pub fn follow(&mut self, address: u64) -> bool {
        if self.loaded_at(address).is_none() && !self.modules.iter().any(|loaded| loaded.module.is_vdso()) {
            self.modules.extend(Module::vdso_of(self.any_thread()).map(Loaded::new));
        }
        let memory = self.memory();
        let binder = self.loaded_at(address).and_then(|(loaded, within)| {
            memory.word(loaded.module.address(Code::new(&loaded.module.elf).binder(within)?).0)
        });
        let lead = binder.unwrap_or(address);
        log::debug!("following a tail call to {address:#x}");
        // The agent itself calls that function.
        let is_clock =
            |loaded: &Loaded, within: FileAddress| loaded.module.is_vdso() && clock_offset() == Some(within.0);
        let found = self.loaded_at(lead).filter(|(loaded, within)| !is_clock(loaded, *within));
        let is_found = found.map(|(loaded, within)| loaded.arrivals.insert(within)).is_some();
        self.destinations.insert(address, if is_found { lead } else { 0 });
        self.tabulate_steps();
        // The agent's tables are written only with a change.
        let hooked = self.modules.iter_mut().filter(|it| !it.wanted.hooks.is_empty());
        hooked.min_by_key(|it| it.wanted.hooks.len()).into_iter().for_each(|it| it.current = false);
        is_found
    }
}

/// The words of [`crate::agent::tails::Tables`]. `indexes` has those of the hooks with jumps, by their keys.
pub(super) fn tables(modules: &[Loaded], destinations: &BTreeMap<u64, u64>, indexes: &HashMap<u64, u32>) -> Vec<u64> {
    let (mut steps, mut destinations, mut sites) = (Vec::new(), destinations.clone(), Vec::new());
    for Loaded { module, wanted, .. } in modules {
        let at = |address| module.address(address).0;
        let Steps { planned, followed, .. } = &wanted.steps;
        destinations.extend(followed.iter().map(|(&address, &is)| (at(address), if is { at(address) } else { 0 })));
        for (&point, step) in planned {
            let is_dead_end = |to: &Target| to.is_fixed() && destinations.get(&to.displacement) == Some(&0);
            steps.push(
                Step {
                    pc: at(point.address),
                    function: [step.function.start, step.function.end].map(at),
                    target: step.target.filter(|target| !is_dead_end(target)).unwrap_or_default(),
                    flags: step.flags,
                    hook: indexes.get(&Step::key(at(point.address), step.flags & ENTERS != 0)).copied(),
                    sites: [sites.len(), step.sites.len()].map(|number| number as u32),
                }
                .to_words(),
            );
            sites.extend(step.sites.iter().copied().map(u64::from));
        }
    }
    steps.sort_unstable();
    let rows = steps.iter().flatten().copied().chain(destinations.iter().flat_map(|(&from, &to)| [from, to]));
    [steps.len() as u64, destinations.len() as u64].into_iter().chain(rows).chain(sites).collect()
}
