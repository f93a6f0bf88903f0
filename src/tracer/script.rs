//! The clauses that are enabled, and the linking of a probe's clauses into something that can be fired.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;

use hashbrown::{HashMap, HashSet};

use super::TracedClause;
use crate::events::ProbeInfo;
use crate::lang::Fetch;
use crate::probe::catalogue::Signature;
use crate::probe::source::fill;
use crate::probe::{self, Description, Name, Place, Probe, Site, Trigger};
use crate::runtime;
use crate::vm::{self, Facts, Linker, Reach, SiteSpec, Splits};

const FIRST_FREE_PROBE_ID: u32 = 4;

/// What runs at one place: the linked form of each probe that has a site there.
#[derive(Clone, Default)]
pub struct Hook {
    /// Offsets in a linker's image.
    pub sites: Vec<u32>,
    pub reads_globals: bool,
    pub writes_globals: bool,
    pub reach: Reach,
    /// Its clauses take stacks or name addresses.
    pub names_code: bool,
    /// They ask about the thread or its descriptors.
    pub inspects: bool,
    /// The dynamic linker passes here when its list of libraries changes.
    pub loader: bool,
    /// A thread waits here for a driver's answer.
    pub asks: bool,
    /// What the helper must work out before it fires the sites.
    pub derivation: Option<probe::Derivation>,
    /// Set beside a `syscall` instruction. Such a hook has no sites of its own, but finds them by the call's number.
    pub syscall: Option<SyscallHook>,
    /// The key of its step, if it helps to carry a `return` through tail calls.
    pub step: Option<u64>,
}

#[derive(Clone, Copy)]
pub enum SyscallHook {
    Before {
        /// No hook stands after the instruction, so the helper follows a call there whose return is to fire.
        lacks_return: bool,
    },
    After {
        /// The call's number, if the instruction only ever has one.
        number: Option<u32>,
        watches_eintr: bool,
    },
}

impl Hook {
    pub fn watches_eintr(&self) -> bool {
        matches!(self.syscall, Some(SyscallHook::After { watches_eintr: true, .. }))
    }

    /// Has it run the sites of `other` too, after its own.
    pub fn append(&mut self, other: &Hook) {
        self.sites.extend(&other.sites);
        self.reads_globals |= other.reads_globals;
        self.writes_globals |= other.writes_globals;
        self.reach = self.reach.merge(other.reach);
        self.names_code |= other.names_code;
        self.inspects |= other.inspects;
    }

    /// Whether a thread that passes here waits for the helper, which may change the process before it goes on.
    pub fn holds_thread(&self) -> bool {
        self.loader || self.asks
    }

    pub fn uses_globals(&self) -> bool {
        self.reads_globals || self.writes_globals
    }
}

/// A linker, with the ids of the probes linked into it.
#[derive(Default)]
pub struct LinkedProbes {
    pub linker: Rc<Linker>,
    /// Whether clauses are linked in their form for a process that has tasks.
    pub for_tasks: bool,
    /// Where the process has the program's globals that clauses read. The helper is asked for any other.
    pub globals: HashMap<vm::Global, vm::Formula>,
    ids: HashMap<Name, u32>,
    /// The probes that no record has named yet. A server's workers have many that never fire.
    unannounced: HashMap<u32, Name>,
}

impl LinkedProbes {
    /// The probe's name, the first time that it is asked for.
    pub fn announce(&mut self, id: u32) -> Option<ProbeInfo> {
        let Name { provider, module, function, name } = self.unannounced.remove(&id)?;
        Some(ProbeInfo { id, provider, module, function, name })
    }
}

/// How the records of one clause are to be treated.
#[derive(Clone, Copy)]
pub struct RecordRule {
    /// The aggregations must be gathered before such a record is sent.
    pub acts_on_aggregations: bool,
}

/// The copy of a clause with these `fetches` for a site that has `passed` those. There is none if the site lacks one: it
/// is then reached only by calls that began before the clause was enabled.
fn renumber(code: &vm::Bytecode, fetches: &[Fetch], passed: &[Fetch]) -> Option<vm::Bytecode> {
    let mut has_all = true;
    let copy = code.renumbered(|own| {
        let position = passed.iter().position(|it| *it == Fetch::of_argument(fetches, own));
        has_all &= position.is_some();
        position.unwrap_or(0) as u8
    });
    has_all.then_some(copy)
}

/// It starts at 1, so that 0 can stand for no script at all.
struct Generation(u64);

impl Default for Generation {
    fn default() -> Self {
        Generation(1)
    }
}

#[derive(Default)]
pub struct Script {
    clauses: BTreeMap<u32, (TracedClause, Facts)>,
    generation: Generation,
    descriptions: Vec<(Description, Vec<u32>)>,
    /// The enabled probes that belong to no module, each with its clauses.
    standing: BTreeMap<Name, (Probe, Vec<u32>)>,
    /// The probes that the user's provider files describe.
    declared: Vec<Signature>,
    error_clauses: Vec<u32>,
    /// The clauses that have ever been able to run in a target, and so the only ones that its records may name.
    in_targets: HashSet<u32>,
    anywhere: Facts,
    for_targets: Facts,
    /// The same for the forms for tasks, if any of those clauses has one.
    for_tasks: Option<Facts>,
    sizes: vm::Sizes,
    splits: Splits,
    /// The facts of the clauses that have a form for tasks, in that form.
    task_forms: HashMap<u32, Facts>,
    acting_on_aggregations: HashSet<u32>,
    probe_count: Cell<u32>,
    /// The standing probes as the helper runs them, and the hook for each event.
    own_probes: LinkedProbes,
    hooks: HashMap<Trigger, Rc<Hook>>,
    task_hooks: HashMap<Trigger, Rc<Hook>>,
}

impl Script {
    pub fn add(&mut self, clauses: Vec<TracedClause>) {
        self.splits.learn(clauses.iter().map(|clause| clause.code.for_tasks.as_deref().unwrap_or(&clause.code)));
        for clause in clauses {
            if let Some(code) = &clause.code.for_tasks {
                self.task_forms.insert(clause.id, Facts { reach: self.splits.reach(code), ..code.facts() });
            }
            let facts = Facts { reach: self.splits.reach(&clause.code), ..clause.code.facts() };
            self.anywhere = self.anywhere.merge(facts);
            self.sizes.add(&clause.code);
            self.acting_on_aggregations.extend(facts.acts_on_aggregations.then_some(clause.id));
            self.clauses.insert(clause.id, (clause, facts));
        }
        self.index();
    }

    pub fn remove(&mut self, ids: &[u32]) {
        ids.iter().for_each(|id| _ = self.clauses.remove(id));
        self.index();
    }

    pub fn declare(&mut self, signatures: Vec<Signature>) {
        self.declared = signatures;
    }

    fn index(&mut self) {
        let mut by_description = HashMap::<&Description, Vec<u32>>::new();
        for (&id, (clause, _)) in &self.clauses {
            clause.descriptions.iter().for_each(|description| by_description.entry(description).or_default().push(id));
        }
        self.generation.0 += 1;
        self.descriptions.clear();
        self.standing.clear();
        let mut for_targets = Vec::new();
        for (description, ids) in by_description {
            for probe in probe::standing(description) {
                self.standing.entry(probe.name.clone()).or_insert((probe, Vec::new())).1.extend(&ids);
            }
            if description.could_match_a_module() {
                for_targets.extend(&ids);
                self.descriptions.push((description.clone(), ids));
            }
        }
        self.descriptions.sort_by_key(|(_, ids)| ids[0]);
        self.error_clauses.clear();
        for (probe, ids) in self.standing.values_mut() {
            ids.sort_unstable();
            ids.dedup();
            if probe.triggers().any(|trigger| trigger == Trigger::Error) {
                self.error_clauses.clone_from(ids);
            }
            if probe.triggers().any(|trigger| trigger == Trigger::Error || trigger.needs_target()) {
                for_targets.extend(&*ids);
            }
        }
        self.for_targets = self.facts(&for_targets);
        self.for_tasks = self.task_facts(&for_targets).map(|facts| facts.merge(self.for_targets));
        self.in_targets.extend(for_targets);
    }

    /// Whether it has a probe for which running threads are sampled.
    pub fn samples(&self) -> bool {
        self.triggers().any(|trigger| matches!(trigger, Trigger::Profile(_) | Trigger::Wall(_)))
    }

    pub fn is_empty(&self) -> bool {
        self.clauses.is_empty()
    }

    /// A number that changes whenever the clauses do, and is never 0.
    pub fn generation(&self) -> u64 {
        self.generation.0
    }

    /// The distinct descriptions that a module could match, each with its clauses.
    pub fn descriptions(&self) -> &[(Description, Vec<u32>)] {
        &self.descriptions
    }

    /// What any clause does, or did before it was disabled.
    pub fn anywhere(&self) -> Facts {
        self.anywhere
    }

    /// What the clauses that run at an event do.
    pub fn facts_at(&self, trigger: Trigger) -> Facts {
        let at_it = self.standing.values().filter(|(probe, _)| probe.triggers().any(|its| its == trigger));
        at_it.fold(Facts::default(), |all, (_, clauses)| all.merge(self.facts(clauses)))
    }

    /// The distinct requests by which the clauses at an event, and those of `ERROR`, walk the stack.
    pub fn walks_at(&self, trigger: Trigger) -> Vec<vm::Request> {
        let at_it = self.standing.values().filter(|(probe, _)| probe.triggers().any(|its| its == trigger));
        let clauses = at_it.map(|(_, clauses)| clauses).chain([&self.error_clauses]).flat_map(|ids| self.known(ids));
        let mut requests = Vec::from_iter(clauses.flat_map(|(clause, _)| clause.code.walks()));
        requests.sort_by_key(|request| request.to_words());
        requests.dedup();
        requests
    }

    /// The arguments that any of these clauses prints as floating-point numbers, with one bit for each.
    pub fn floats(&self, clauses: &[u32]) -> u16 {
        self.known(clauses).fold(0, |all, (clause, _)| all | clause.floats)
    }

    /// What a runtime must fetch for these clauses, in order and without repeats.
    pub fn fetches(&self, clauses: &[u32]) -> Vec<Fetch> {
        let of_clause = |(clause, facts): &(TracedClause, Facts)| {
            let read = (0..vm::ARGUMENTS as u8).filter(|number| facts.arguments >> number & 1 != 0);
            Vec::from_iter(read.map(|number| Fetch::of_argument(&clause.fetches, number)))
        };
        Vec::from_iter(std::collections::BTreeSet::from_iter(self.known(clauses).flat_map(of_clause)))
    }

    /// The most characters that a string of any clause can have.
    pub fn strsize(&self) -> u32 {
        self.clauses.values().map(|(clause, _)| clause.code.strsize).max().unwrap_or(0)
    }

    pub fn code<'a>(&'a self, clauses: &'a [u32]) -> impl Iterator<Item = &'a vm::Bytecode> {
        self.known(clauses).map(|(clause, _)| &clause.code)
    }

    /// The program's globals that any clause reads.
    pub fn program_globals(&self) -> impl Iterator<Item = &vm::Global> {
        let holes = self.clauses.values().flat_map(|(clause, _)| &clause.code.holes);
        holes.filter_map(|hole| if let vm::Hole::Global(global) = hole { Some(global) } else { None })
    }

    /// What any clause that runs for a target does.
    pub fn for_targets(&self) -> Facts {
        self.for_targets
    }

    /// The same, for the process whose probes are `linked`.
    pub fn for_target(&self, linked: &LinkedProbes) -> Facts {
        self.for_tasks.filter(|_| linked.for_tasks).unwrap_or(self.for_targets)
    }

    /// Whether it matters to any clause which goroutine or virtual thread fires it.
    pub fn follows_tasks(&self) -> bool {
        self.for_tasks.is_some()
    }

    fn task_facts(&self, clauses: &[u32]) -> Option<Facts> {
        clauses.iter().filter_map(|id| self.task_forms.get(id).copied()).reduce(Facts::merge)
    }

    /// What every clause that it has ever had needs.
    pub fn sizes(&self) -> &vm::Sizes {
        &self.sizes
    }

    pub fn splits(&self) -> &Splits {
        &self.splits
    }

    fn known<'a>(&'a self, ids: &'a [u32]) -> impl Iterator<Item = &'a (TracedClause, Facts)> {
        ids.iter().filter_map(|id| self.clauses.get(id))
    }

    pub fn facts(&self, clauses: &[u32]) -> Facts {
        self.known(clauses).fold(Facts::default(), |all, &(_, facts)| all.merge(facts))
    }

    /// `None` if the clause cannot have made a record where this one was found, which is `in_target` or in the helper.
    pub fn record_rule(&self, clause: u32, in_target: bool) -> Option<RecordRule> {
        let acts_on_aggregations = self.acting_on_aggregations.contains(&clause);
        (!in_target || self.in_targets.contains(&clause)).then_some(RecordRule { acts_on_aggregations })
    }

    /// Whether a clause that could be on this probe of process `pid` reads the argument of this number.
    fn reads(&self, (provider, name): (&str, &str), pid: i32, argument: u8) -> bool {
        let mut on_it =
            self.descriptions.iter().filter(|(description, _)| description.could_match(provider, pid, name));
        on_it.any(|(_, clauses)| self.facts(clauses).arguments & 1 << argument != 0)
    }

    /// Lends `ask` the script as the runtime of process `pid` sees it, given the probes that it `enables` there.
    pub fn for_runtime<T>(
        &self,
        pid: i32,
        enables: &dyn Fn((&str, &str)) -> bool,
        ask: impl FnOnce(&runtime::Script) -> T,
    ) -> T {
        ask(&runtime::Script {
            enables,
            reads: &|probe, argument| self.reads(probe, pid, argument),
            jstack: self.anywhere.mixed_stacks,
            samples: self.samples(),
        })
    }

    /// Links one `site` of a probe into `linked`, with these `clauses`, and adds it to `hook`.
    pub fn link(
        &self,
        linked: &mut LinkedProbes,
        (probe, site): (&Probe, &Site),
        clauses: &[u32],
        hook: &mut Hook,
    ) -> Result<(), vm::VerifyError> {
        let name = &probe.name;
        // A probe at an event has one id, whether the helper fires it or an agent.
        let id = self.own_probes.ids.get(name).or(linked.ids.get(name)).copied().unwrap_or_else(|| {
            let next =
                || FIRST_FREE_PROBE_ID.wrapping_add(self.probe_count.replace(self.probe_count.get().wrapping_add(1)));
            let id = probe.triggers().find_map(Trigger::fixed_id).unwrap_or_else(next);
            linked.ids.insert(name.clone(), id);
            linked.unannounced.insert(id, name.clone());
            id
        });
        let for_tasks = linked.for_tasks;
        let facts = |ids| for_tasks.then(|| self.task_facts(ids)).flatten().unwrap_or_default().merge(self.facts(ids));
        let facts = facts(clauses).merge(facts(&self.error_clauses));
        hook.reads_globals |= facts.reads_globals;
        hook.writes_globals |= facts.writes_globals;
        hook.reach = hook.reach.merge(facts.reach);
        hook.inspects |= facts.inspects;
        hook.derivation = hook.derivation.take().or(site.derivation.clone());
        hook.names_code |= facts.stacks || facts.symbols;
        let code = |ids| {
            Vec::from_iter(
                self.known(ids).map(|(it, _)| it.code.for_tasks.as_deref().filter(|_| for_tasks).unwrap_or(&it.code)),
            )
        };
        let mut own = code(clauses);
        let renumbered: Vec<_>;
        if let Some(passed) = &site.fetches {
            let each = self.known(clauses).zip(&own);
            renumbered = each.filter_map(|((it, _), code)| renumber(code, &it.fetches, passed)).collect();
            own = renumbered.iter().collect();
        }
        let errors = code(&self.error_clauses);
        let filled = Vec::from_iter(own.iter().map(|code| fill(code, site.scope.as_deref(), &linked.globals)));
        let filled_errors = Vec::from_iter(errors.iter().map(|code| fill(code, None, &linked.globals)));
        let [own, errors] = [&filled, &filled_errors].map(|all| Vec::from_iter(all.iter().map(AsRef::as_ref)));
        let spec = SiteSpec {
            probe: id,
            names: [&name.provider, &name.module, &name.function, &name.name].map(String::as_str),
            operands: &site.operands,
            lengths: &probe.lengths(&self.declared),
            clauses: &own,
            error_clauses: &errors,
            exact_time: self.for_targets.reads_numbers,
        };
        hook.sites.push(Rc::make_mut(&mut linked.linker).add_site(&spec)?);
        Ok(())
    }

    /// Links into `linked` the standing probes whose events `wanted` accepts, with the clauses from `first` on.
    pub fn link_events(
        &self,
        linked: &mut LinkedProbes,
        first: u32,
        wanted: impl Fn(Trigger) -> bool,
    ) -> Result<HashMap<Trigger, Rc<Hook>>, vm::VerifyError> {
        let mut hooks = HashMap::<Trigger, Hook>::new();
        for (probe, clauses) in self.standing.values() {
            let clauses = &clauses[clauses.partition_point(|&id| id < first)..];
            for site in probe.sites.iter().filter(|_| !clauses.is_empty()) {
                if let Place::Event(trigger) = site.place
                    && wanted(trigger)
                {
                    self.link(linked, (probe, site), clauses, hooks.entry(trigger).or_default())?;
                }
            }
        }
        Ok(hooks.into_iter().map(|(trigger, hook)| (trigger, Rc::new(hook))).collect())
    }

    /// Links for the helper itself the events that `wanted` accepts, with the clauses from `first` on, in place of the
    /// hooks that those events had.
    pub fn relink(&mut self, first: u32, wanted: fn(Trigger) -> bool) -> Result<(), vm::VerifyError> {
        let mut linked = std::mem::take(&mut self.own_probes);
        let hooks = self.link_events(&mut linked, first, wanted);
        linked.for_tasks = true;
        let task_hooks =
            self.link_events(&mut linked, first, |it| self.follows_tasks() && it.needs_target() && wanted(it));
        self.own_probes = LinkedProbes { for_tasks: false, ..linked };
        self.task_hooks.retain(|&trigger, _| !wanted(trigger));
        self.task_hooks.extend(task_hooks?);
        self.hooks.retain(|&trigger, _| !wanted(trigger));
        hooks.map(|hooks| self.hooks.extend(hooks))
    }

    /// The events that have clauses.
    pub fn triggers(&self) -> impl Iterator<Item = Trigger> {
        self.hooks.keys().copied()
    }

    pub fn has(&self, trigger: Trigger) -> bool {
        self.hooks.contains_key(&trigger)
    }

    /// What the helper runs at an event, and the linker that holds it.
    pub fn hook(&self, trigger: Trigger, for_tasks: bool) -> Option<(Rc<Linker>, Rc<Hook>)> {
        let hook = self.task_hooks.get(&trigger).filter(|_| for_tasks).or_else(|| self.hooks.get(&trigger));
        hook.map(|hook| (self.own_probes.linker.clone(), hook.clone()))
    }

    /// As [`LinkedProbes::announce`], for the probes that the helper runs at events.
    pub fn announce(&mut self, id: u32) -> Option<ProbeInfo> {
        self.own_probes.announce(id)
    }
}
