//! The named processes, and what their files tell with none of them stopped: listings, and the types of arguments.

use std::borrow::Cow;
use std::ffi::{OsStr, OsString};
use std::sync::Arc;

use hashbrown::HashMap;

use super::Error;
use crate::lang::{self, tree};
use crate::probe::catalogue::{Argument, Signature};
use crate::probe::{self, Description, Name, Survey, catalogue};
use crate::tracer::ProbeInfo;
use crate::vm::Operand;

/// A probe, as `-l` shows it.
#[derive(Clone, Debug)]
pub struct Listed {
    /// Its id is its place in the list of all probes, so it holds while the processes stay the same.
    pub probe: ProbeInfo,
    /// Its arguments, and when it fires. For a probe that nothing declares, only the sizes of its arguments.
    pub signature: Cow<'static, Signature>,
}

struct Target {
    pid: i32,
    /// The program of a command that is still held, and so has mapped nothing.
    program: Option<OsString>,
}

/// The processes that were named, in order.
#[derive(Default)]
pub(super) struct Targets {
    named: Vec<Target>,
    has_named: bool,
    /// The last survey, and the `pid` providers that it was made for.
    cached: Option<(Vec<String>, Arc<Survey>)>,
    is_stale: bool,
}

pub(super) fn to_probe(description: &tree::Description) -> Description {
    Description::new(&description.provider, &description.module, &description.function, &description.name)
}

impl Targets {
    pub fn name(&mut self, pid: i32, program: Option<&OsStr>) {
        self.named.push(Target { pid, program: program.map(OsString::from) });
        self.has_named = true;
    }

    pub fn forget(&mut self, pid: i32) {
        self.named.retain(|target| target.pid != pid);
    }

    pub fn release(&mut self) {
        self.named.iter_mut().for_each(|target| target.program = None);
    }

    /// `$target`
    pub fn first(&self) -> Option<i32> {
        self.named.first().map(|target| target.pid)
    }

    /// Letting go of the last named process does not widen the session to all the others.
    pub fn is_system_wide(&self) -> bool {
        !self.has_named
    }

    /// Processes change, so a survey serves only one request.
    pub fn drop_survey(&mut self) {
        self.is_stale = true;
    }

    /// The names of the modules.
    pub fn modules(&mut self) -> Result<Vec<String>, Error> {
        self.drop_survey();
        let survey = self.survey(&[Description::default()]).map_err(|error| Error::Tracing(error.to_string()))?;
        Ok(survey.module_names().map(String::from).collect())
    }

    fn survey(&mut self, descriptions: &[Description]) -> Result<Arc<Survey>, probe::Error> {
        if !descriptions.iter().any(Description::could_match_a_module) {
            return Ok(Arc::default());
        }
        let providers = descriptions.iter().map(|description| &description.provider);
        let key: Vec<String> = providers.filter(|provider| provider.starts_with("pid")).cloned().collect();
        if let Some((_, survey)) = self.cached.as_ref().filter(|cached| cached.0 == key && !self.is_stale) {
            return Ok(survey.clone());
        }
        self.is_stale = false;
        let last = self.cached.take().and_then(|(_, survey)| Arc::into_inner(survey));
        let mut survey = last.unwrap_or_default().anew();
        if self.is_system_wide() {
            survey.add_all(descriptions);
        }
        for Target { pid, program } in &self.named {
            match program {
                Some(program) => {
                    let found = probe::find_program(program);
                    survey.add_program(
                        *pid,
                        &found.map_err(|source| probe::Error::Read { path: program.into(), source })?,
                    )?;
                }
                None => match survey.add_process(*pid) {
                    Ok(()) | Err(probe::Error::NoProcess { .. }) => {}
                    Err(error) => return Err(error),
                },
            }
            crate::probe::procfs::descendants(*pid, |_| true).into_iter().for_each(|pid| _ = survey.add_process(pid));
        }
        Ok(self.cached.insert((key, Arc::new(survey))).1.clone())
    }

    /// For each description, its probes, or why it has none.
    pub fn list(
        &mut self,
        descriptions: &[Description],
        declared: &[Signature],
    ) -> Result<Vec<Result<Vec<Listed>, String>>, Error> {
        let survey = self.survey(descriptions).map_err(|error| Error::Tracing(error.to_string()))?;
        let everything = survey.list(&Description::default()).unwrap_or_default();
        let mut next_id = everything.len() as u32 + 1..;
        let mut ids: HashMap<Name, u32> = everything.into_iter().map(|probe| probe.name).zip(1..).collect();
        let mut listed = |probe: probe::Listed| {
            let id = *ids.entry(probe.name.clone()).or_insert_with(|| next_id.next().unwrap_or_default());
            let (signature, Name { provider, module, function, name }) = (signature(&probe, declared), probe.name);
            Listed { probe: ProbeInfo { id, provider, module, function, name }, signature }
        };
        let list = |description| match survey.list(description).map_err(|error| error.to_string())? {
            found if found.is_empty() => Err(survey.explain(description)),
            found => Ok(found.into_iter().map(&mut listed).collect()),
        };
        Ok(descriptions.iter().map(list).collect())
    }

    /// The arguments that all probes of a description share. A probe that is not loaded yet is known by its provider.
    pub fn arguments(
        &mut self,
        description: &Description,
        declared: &[Signature],
    ) -> Result<Vec<lang::Argument>, String> {
        let survey = self.survey(std::slice::from_ref(description)).unwrap_or_default();
        let found = survey.list(description).map_err(|error| error.to_string())?;
        let mut signatures: Vec<_> = found.iter().map(|probe| signature(probe, declared)).collect();
        if signatures.is_empty() {
            let known = declared
                .iter()
                .chain(catalogue::providers().flat_map(|provider| -> &[_] { catalogue::signatures(provider) }));
            signatures.extend(known.filter(|it| description.matches_signature(it)).cloned().map(Cow::Owned));
        }
        let typed: Vec<_> = signatures.iter().map(|signature| typed(signature)).collect();
        let Some((first, others)) = typed.split_first() else {
            return Err(format!("`{description}` matches no known probe: {}", survey.explain(description)));
        };
        let shared = |(index, argument): (usize, &lang::Argument)| {
            let twins = || others.iter().map(|other| other.get(index));
            let name = argument.name.clone().filter(|_| twins().flatten().all(|twin| twin.name == argument.name));
            let is_alike =
                |twin: &lang::Argument| lang::Argument { name: argument.name.clone(), ..twin.clone() } == *argument;
            twins().all(|twin| twin.is_some_and(is_alike)).then(|| lang::Argument { name, ..argument.clone() })
        };
        let arguments: Vec<_> = first.iter().enumerate().map_while(shared).collect();
        if arguments.is_empty() && signatures.iter().any(|signature| !signature.args.is_empty()) {
            return Err(format!("the probes of `{description}` differ in their arguments; give each its own clause"));
        }
        Ok(arguments)
    }
}

/// The `args[]` of one probe.
fn typed(signature: &Signature) -> Vec<lang::Argument> {
    let plain = |index: usize, shown: &Argument| lang::Argument {
        name: Some(shown.name.clone()).filter(|name| !name.is_empty()),
        index: index as u8,
        c_type: if shown.is_string() { "string".into() } else { shown.c_type.clone() },
        translated: None,
    };
    let translated = |(index, to): &(usize, Argument)| match &signature.args[*index] {
        from if from.c_type == to.c_type || from.is_string() && to.is_string() => plain(*index, to),
        // A translator is found by the names of its types.
        from => {
            lang::Argument { c_type: from.declared.clone(), translated: Some(to.declared.clone()), ..plain(*index, to) }
        }
    };
    match &signature.translated[..] {
        [] => signature.args.iter().enumerate().map(|(index, argument)| plain(index, argument)).collect(),
        list => list.iter().map(translated).collect(),
    }
}

/// What a provider file says comes first, then what the binary or the catalogue does.
fn signature(probe: &probe::Listed, declared: &[Signature]) -> Cow<'static, Signature> {
    let is_it = |it: &&Signature| it.describes(&probe.name);
    let sizes = || Cow::Owned(Signature { args: probe.operands.iter().map(sized).collect(), ..Signature::default() });
    declared.iter().find(is_it).cloned().map(Cow::Owned).or_else(|| probe.signature.clone()).unwrap_or_else(sizes)
}

/// All that a note says of an argument.
fn sized(operand: &Operand) -> Argument {
    let c_type = match operand {
        Operand { float: true, .. } => "double".into(),
        Operand { signed, size, .. } => format!("{}int{}_t", if *signed { "" } else { "u" }, 8 * u32::from(*size)),
    };
    Argument { name: String::new(), declared: c_type.clone(), c_type }
}
