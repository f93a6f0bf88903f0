//! The named processes, and the survey of their probes.

use std::ffi::{OsStr, OsString};
use std::sync::Arc;

use super::Error;
use crate::lang::tree;
use crate::probe::{Description, Survey};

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

    /// Notes that the commands are running, so that their probes are read from the processes from now on.
    pub fn commands_have_started(&mut self) {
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

    /// Marks the last survey as stale. Processes change, so a survey serves only one request.
    pub fn drop_survey(&mut self) {
        self.is_stale = true;
    }

    /// The names of the modules.
    pub fn modules(&mut self) -> Result<Vec<String>, Error> {
        self.drop_survey();
        let survey = self.survey(&[Description::default()]).map_err(|error| Error::Tracing(error.to_string()))?;
        Ok(survey.module_names().map(String::from).collect())
    }

    pub fn survey(&mut self, descriptions: &[Description]) -> Result<Arc<Survey>, crate::elf::Error> {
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
                    let found = crate::elf::find_program(program);
                    survey.add_program(
                        *pid,
                        &found.map_err(|source| crate::elf::Error::Read { path: program.into(), source })?,
                    )?;
                }
                None => match survey.add_process(*pid) {
                    Ok(()) | Err(crate::elf::Error::NoProcess { .. }) => {}
                    Err(error) => return Err(error),
                },
            }
            survey.add_descendants(*pid);
        }
        Ok(self.cached.insert((key, Arc::new(survey))).1.clone())
    }
}
