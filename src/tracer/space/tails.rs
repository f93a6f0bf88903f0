//! The hooks that carry a `return` through tail calls, as [`crate::agent::tails`] describes it.
//!
//! What a direct jump leads to is followed from the start. What a pointer or the PLT leads to is followed when a thread
//! is first about to go there. If that is generated code, the call instruction that the thread has come from gets steps.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;

use hashbrown::HashMap;

use super::{Loaded, Space, Wanted};
use crate::address::{Address, FileAddress, Point};
use crate::agent::step_tables::{
    BESIDE_CALL, ENTERS, HANDS_OVER, JUMPS, LODGES, LOOPS, NewStep, RETURN_MARK, ROAMS, Step, Tables, Target,
};
use crate::arch::code::{Callee, Code};
use crate::elf::vdso::clock_offset;
use crate::elf::{Module, demangle};
use crate::probe::{Name, Passage, Site};
use crate::tracer::script::Hook;
use crate::vm::{Facts, VerifyError};

/// Of so many tail calls through pointers, one is all but sure to lead to a probed function. To wait for that would have
/// the whole file planned twice.
const MANY_POINTERS: usize = 128;

/// Where tail calls through pointers have been seen to lead in a module.
#[derive(Clone, Default)]
pub(super) struct Arrivals {
    jumps: BTreeSet<FileAddress>,
    /// The start and the end of each call instruction whose call has gone on to code that cannot be followed.
    calls: BTreeSet<(FileAddress, FileAddress)>,
}

impl Arrivals {
    pub fn clear(&mut self) {
        *self = Arrivals::default();
    }
}

/// A step, in the addresses of a file.
#[derive(Clone)]
struct Planned {
    function: Range<FileAddress>,
    flags: u8,
    /// `None` until its instruction has been looked at.
    target: Option<Target>,
    sites: Vec<u32>,
}

impl Planned {
    /// Whether it is the tail call of a probed function, through a pointer that is not at a fixed address.
    fn is_probed_through_pointer(&self) -> bool {
        !self.sites.is_empty() && self.target.is_some_and(|target| target.base.is_some())
    }

    /// Whether it must know where its instruction passes control to.
    fn leads_on(&self) -> bool {
        self.flags & JUMPS != 0 || self.flags & BESIDE_CALL != 0 && !self.sites.is_empty()
    }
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
            Passage::Loop => (JUMPS | LOOPS | HANDS_OVER, false),
            Passage::SharedEntry => (ENTERS, true),
            Passage::Call => (BESIDE_CALL, true),
        };
        self.returning.extend((*passage == Passage::TailCall).then_some(function.start));
        let step = self.plan(point, function, flags);
        if fires {
            link(hook)?;
            step.sites.extend(hook.sites.pop());
        }
        Ok(())
    }

    /// Plans a step at the entry and at each exit of the code at `arrivals`, and of all the code that direct jumps lead on to.
    fn close(&mut self, (module, code): (&Module, &Code<'_>), mut arrivals: Vec<FileAddress>) {
        loop {
            for (&point, step) in self.planned.iter_mut().filter(|(_, it)| it.leads_on() && it.target.is_none()) {
                let target = step.target.insert(code.jump_target(point, module.bias).unwrap_or_default());
                let leaves = target.is_fixed() && step.flags & LOOPS == 0;
                arrivals.extend(leaves.then(|| module.file_address(Address(target.displacement))));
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
                let Some(Callee { function, entry, loops, exits }) = callee else { continue };
                entry.inspect(|&point| _ = self.plan(point, &function, ENTERS));
                loops.iter().for_each(|&point| _ = self.plan(point, &function, JUMPS | LOOPS));
                exits
                    .iter()
                    .for_each(|exit| _ = self.plan(exit.point, &function, if exit.is_tail_call { JUMPS } else { 0 }));
            }
        }
    }

    pub fn has_followed(&self, arrivals: &Arrivals) -> bool {
        arrivals.jumps.iter().all(|address| self.followed.contains_key(address))
            && arrivals.calls.iter().all(|&(call, _)| self.planned.contains_key(&Point::reached(call)))
    }
}

impl Wanted {
    /// Adds the hooks for its steps, given the `arrivals` that threads have been seen to jump to. `facts` are those of
    /// every clause that a step may come to fire.
    pub(super) fn follow(&mut self, (module, pid): (&Module, i32), arrivals: &Arrivals, facts: Facts) {
        let steps = &mut self.steps;
        let Arrivals { jumps, calls } = arrivals;
        if steps.planned.is_empty() && jumps.is_empty() && calls.is_empty() {
            return;
        }
        let code = Code::new(&module.elf);
        for &(call, next) in calls {
            steps.plan(Point::reached(call), &(call..next), BESIDE_CALL);
            steps.plan(code.return_point(next), &(call..next), BESIDE_CALL | ENTERS);
        }
        steps.close((module, &code), jumps.iter().copied().collect());
        // A table of commands leads to many probed functions, and each would stop the process in its turn.
        let through_pointers = steps.planned.values().filter(|step| step.is_probed_through_pointer()).count();
        if !jumps.is_disjoint(&steps.returning) || through_pointers >= MANY_POINTERS {
            steps.close((module, &code), steps.returning.iter().copied().collect());
        }
        for (&point, step) in &steps.planned {
            let hook = Rc::make_mut(self.hooks.entry(point).or_default());
            hook.step = Some(Step::key(module.address(point.address).0, step.flags & ENTERS != 0));
            let fires_chains = [0, BESIDE_CALL | ENTERS].contains(&(step.flags & !ROAMS));
            if fires_chains {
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

    /// Has the next [`Self::prepare`] follow the code at `address`, if that is in a file.
    pub fn follow(&mut self, address: u64) {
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
        let is_found = found.map(|(loaded, within)| loaded.arrivals.jumps.insert(within)).is_some();
        self.add_destination(address, if is_found { lead } else { 0 });
    }

    /// Has the next [`Self::prepare`] put steps beside the call that returns to `address`. Returns false if no file has one.
    pub fn await_return(&mut self, address: u64) -> bool {
        log::debug!("awaiting a return to {address:#x}");
        let call = |(loaded, next): (&mut Loaded, FileAddress)| {
            Some(loaded.arrivals.calls.insert((Code::new(&loaded.module.elf).call_before(next)?, next)))
        };
        let is_found = self.loaded_at(address).and_then(call).is_some();
        self.add_destination(address | RETURN_MARK, if is_found { address } else { 0 });
        is_found
    }

    fn add_destination(&mut self, address: u64, lead: u64) {
        self.destinations.insert(address, lead);
        self.tabulate_steps();
        // The agent's tables are written only with a change.
        let hooked = self.modules.iter_mut().filter(|it| !it.wanted.hooks.is_empty());
        hooked.min_by_key(|it| it.wanted.hooks.len()).into_iter().for_each(|it| it.current = false);
    }
}

/// The words of [`Tables`]. `indexes` has those of the hooks with jumps, by their keys.
pub(super) fn tables(modules: &[Loaded], destinations: &BTreeMap<u64, u64>, indexes: &HashMap<u64, u32>) -> Vec<u64> {
    let (mut steps, mut destinations, mut sites) = (Vec::new(), destinations.clone(), Vec::new());
    for Loaded { module, wanted, .. } in modules {
        let at = |address| module.address(address).0;
        let Steps { planned, followed, .. } = &wanted.steps;
        destinations.extend(followed.iter().map(|(&address, &is)| (at(address), if is { at(address) } else { 0 })));
        for (&point, step) in planned {
            let is_dead_end = |to: &Target| to.is_fixed() && destinations.get(&to.displacement) == Some(&0);
            steps.push(NewStep {
                pc: at(point.address),
                function: [step.function.start, step.function.end].map(at),
                target: step.target.filter(|target| !is_dead_end(target)).unwrap_or_default(),
                flags: step.flags,
                hook: indexes.get(&Step::key(at(point.address), step.flags & ENTERS != 0)).copied(),
                sites: [sites.len(), step.sites.len()].map(|number| number as u32),
            });
            sites.extend(&step.sites);
        }
    }
    Tables::words(&steps, &destinations, &sites)
}
