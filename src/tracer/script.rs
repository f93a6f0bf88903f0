//! The clauses that are enabled, and the linking of a probe's clauses into something that can be fired.

use std::collections::BTreeMap;
use std::rc::Rc;

use hashbrown::{HashMap, HashSet};

use super::Clause;
use crate::arch::registers::SYSCALL_ARGUMENTS;
use crate::events::ProbeInfo;
use crate::probe::{self, Description, Kind, Name};
use crate::runtime;
use crate::vm::{self, Facts, Linker, Location, Operand, SiteSpec};

/// The first register that the host fills with the arguments of a built-in probe.
pub const ARGUMENT_REGISTERS: usize = 17;
const FIRST_FREE_PROBE_ID: u32 = 4;

/// What runs at one place: a site of the linker's for each probe there.
#[derive(Clone, Default)]
pub struct Hook {
    pub sites: Vec<u32>,
    pub reads_globals: bool,
    pub writes_globals: bool,
    /// The dynamic linker passes here when its list of libraries changes.
    pub loader: bool,
    /// The program may be about to install a seccomp filter here.
    pub sandbox: bool,
}

/// A linker, with the ids of the probes linked into it.
#[derive(Default)]
pub struct Image {
    pub linker: Rc<Linker>,
    ids: HashMap<Name, u32>,
    /// The probes that no record has named yet. A server's workers have many that never fire.
    unannounced: HashMap<u32, Name>,
}

impl Image {
    /// The probe's name, the first time that it is asked for.
    pub fn announce(&mut self, id: u32) -> Option<ProbeInfo> {
        let Name { provider, module, function, name } = self.unannounced.remove(&id)?;
        Some(ProbeInfo { id, provider, module, function, name })
    }
}

/// One site of a probe, and the clauses enabled on it.
pub struct Enabling<'a> {
    pub name: &'a Name,
    pub fixed_id: Option<u32>,
    pub operands: &'a [Operand],
    pub lengths: &'a [(u8, u8)],
    pub clauses: &'a [u32],
}

#[derive(Default)]
pub struct Script {
    clauses: BTreeMap<u32, (Clause, Facts)>,
    /// Changes whenever the clauses do.
    pub generation: u64,
    /// The distinct descriptions that a module could match, each with its clauses.
    pub descriptions: Vec<(Description, Vec<u32>)>,
    /// The clauses on each built-in probe.
    pub builtins: BTreeMap<Name, (Kind, Vec<u32>)>,
    /// The probes that the user's provider files describe.
    pub declared: Vec<crate::probe::catalogue::Signature>,
    error_clauses: Vec<u32>,
    /// The clauses that have ever been able to run in a target, and so the only ones that its records may name.
    in_targets: HashSet<u32>,
    /// What any clause does, or did before it was disabled.
    pub anywhere: Facts,
    /// What any clause that runs for a target does.
    pub for_targets: Facts,
    pub variable_bytes: usize,
    pub global_bytes: usize,
    acting_on_aggregations: HashSet<u32>,
    probes: std::cell::Cell<u32>,
}

fn merge(all: &mut Facts, facts: &Facts) {
    all.reads_globals |= facts.reads_globals;
    all.writes_globals |= facts.writes_globals;
    all.arguments |= facts.arguments;
    all.mixed_stacks |= facts.mixed_stacks;
    all.reads_numbers |= facts.reads_numbers;
    all.records |= facts.records;
    all.exits |= facts.exits;
    all.destructive |= facts.destructive;
}

/// Whether a built-in probe fires in a traced thread, rather than in the helper alone.
pub fn needs_target(kind: Kind) -> bool {
    matches!(kind, Kind::Profile(_) | Kind::Syscall { .. } | Kind::Proc(_))
}

impl Script {
    pub fn add(&mut self, clauses: Vec<Clause>) {
        for clause in clauses {
            let facts = clause.code.facts();
            merge(&mut self.anywhere, &facts);
            self.variable_bytes = self.variable_bytes.max(clause.code.variable_bytes as usize);
            self.global_bytes = self.global_bytes.max(clause.code.global_bytes as usize);
            self.acting_on_aggregations.extend(facts.acts_on_aggregations.then_some(clause.id));
            self.clauses.insert(clause.id, (clause, facts));
        }
        self.index();
    }

    pub fn remove(&mut self, ids: &[u32]) {
        ids.iter().for_each(|id| _ = self.clauses.remove(id));
        self.index();
    }

    fn index(&mut self) {
        let mut by_description = HashMap::<&Description, Vec<u32>>::new();
        for (&id, (clause, _)) in &self.clauses {
            clause.descriptions.iter().for_each(|description| by_description.entry(description).or_default().push(id));
        }
        self.generation += 1;
        self.descriptions.clear();
        self.builtins.clear();
        let mut for_targets = Vec::new();
        for (description, ids) in by_description {
            for builtin in probe::builtins(description) {
                self.builtins.entry(builtin.name).or_insert((builtin.kind, Vec::new())).1.extend(&ids);
            }
            if description.could_match_a_module() {
                for_targets.extend(&ids);
                self.descriptions.push((description.clone(), ids));
            }
        }
        self.descriptions.sort_by_key(|(_, ids)| ids[0]);
        self.error_clauses.clear();
        for (kind, ids) in self.builtins.values_mut() {
            ids.sort_unstable();
            ids.dedup();
            if *kind == Kind::Error {
                self.error_clauses.clone_from(ids);
            }
            if *kind == Kind::Error || needs_target(*kind) {
                for_targets.extend(&*ids);
            }
        }
        self.for_targets = self.facts(&for_targets);
        self.in_targets.extend(for_targets);
    }

    pub fn facts(&self, clauses: &[u32]) -> Facts {
        let mut all = Facts::default();
        clauses.iter().for_each(|id| merge(&mut all, &self.clauses[id].1));
        all
    }

    pub fn runs_in_targets(&self, clause: u32) -> bool {
        self.in_targets.contains(&clause)
    }

    pub fn acts_on_aggregations(&self, clause: u32) -> bool {
        !self.acting_on_aggregations.is_empty() && self.acting_on_aggregations.contains(&clause)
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
            samples: self.has_builtin(|kind| matches!(kind, Kind::Profile(_))),
        })
    }

    pub fn has_builtin(&self, wanted: impl Fn(Kind) -> bool) -> bool {
        self.builtins.values().any(|&(kind, _)| wanted(kind))
    }

    /// Links one site into `image`, and adds it to `hook`.
    pub fn link(&self, image: &mut Image, enabling: Enabling, hook: &mut Hook) -> Result<(), vm::VerifyError> {
        let Enabling { name, fixed_id, operands, lengths, clauses } = enabling;
        let probe = image.ids.get(name).copied().unwrap_or_else(|| {
            let id = fixed_id.unwrap_or_else(|| {
                FIRST_FREE_PROBE_ID.wrapping_add(self.probes.replace(self.probes.get().wrapping_add(1)))
            });
            image.ids.insert(name.clone(), id);
            image.unannounced.insert(id, name.clone());
            id
        });
        for facts in [self.facts(clauses), self.facts(&self.error_clauses)] {
            hook.reads_globals |= facts.reads_globals;
            hook.writes_globals |= facts.writes_globals;
        }
        let code = |ids: &[u32]| ids.iter().map(|id| &self.clauses[id].0.code).collect::<Vec<_>>();
        let (clauses, error_clauses) = (&code(clauses), &code(&self.error_clauses));
        let names = [&name.provider, &name.module, &name.function, &name.name].map(String::as_str);
        let exact_time = self.for_targets.reads_numbers;
        let spec = SiteSpec { probe, names, operands, lengths, clauses, error_clauses, exact_time };
        hook.sites.push(Rc::make_mut(&mut image.linker).add_site(&spec)?);
        Ok(())
    }

    /// Links the built-in probes that `wanted` accepts, with the clauses from `first` on.
    pub fn link_builtins(
        &self,
        image: &mut Image,
        first: u32,
        wanted: impl Fn(Kind) -> bool,
    ) -> Result<HashMap<Kind, Rc<Hook>>, vm::VerifyError> {
        let register = |number| Operand::word(Location::Register { number, shift: 0 });
        let given = [0, 1, 2].map(|index| register(ARGUMENT_REGISTERS as u8 + index));
        let mut hooks = HashMap::<Kind, Hook>::new();
        for (name, (kind, clauses)) in self.builtins.iter().filter(|(_, (kind, _))| wanted(*kind)) {
            let operands = match kind {
                Kind::Syscall { entry: true, .. } => &SYSCALL_ARGUMENTS.map(register)[..],
                _ => &given,
            };
            let clauses = &clauses[clauses.partition_point(|&id| id < first)..];
            if !clauses.is_empty() {
                let enabling = Enabling { name, fixed_id: kind.fixed_id(), operands, lengths: &[], clauses };
                self.link(image, enabling, hooks.entry(*kind).or_default())?;
            }
        }
        Ok(hooks.into_iter().map(|(kind, hook)| (kind, Rc::new(hook))).collect())
    }
}
