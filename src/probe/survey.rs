//! The probes of a set of processes and programs, for listing and for checking a script. No process is stopped.

use std::borrow::Cow;
use std::path::Path;
use std::sync::Arc;

use hashbrown::HashMap;

use super::catalogue::Signature;
use super::providers::held;
use super::source::Scope;
use super::wording::quoted;
use super::{Description, Name, Probe, Process, explain, find, in_process, standing};
use crate::elf::{Error, Files, Module, Modules};
use crate::lang::{Held, Step};
use crate::vm::Operand;

/// Processes and programs, as they were when they were added. The built-in probes are always in it.
#[derive(Default)]
pub struct Survey {
    files: Files,
    processes: Vec<(Process, Modules)>,
    /// Each descendant of a named process, with that process.
    ancestors: HashMap<i32, i32>,
}

/// A probe, as `-l` shows it.
#[derive(Clone, Debug)]
pub struct Listed {
    pub name: Name,
    pub signature: Option<Cow<'static, Signature>>,
    /// Those of its first site.
    pub operands: Arc<[Operand]>,
    /// Those of all its sites.
    pub scopes: Vec<Arc<Scope>>,
}

impl Survey {
    /// An empty survey that will not parse this one's files again.
    pub fn anew(self) -> Survey {
        Survey { files: self.files, ..Survey::default() }
    }

    /// The names of the modules of each process.
    pub fn module_names(&self) -> impl Iterator<Item = &str> {
        let modules = self.processes.iter().flat_map(|(_, modules)| &modules.loaded);
        modules.flat_map(|module| [&*module.name].into_iter().chain(module.is_main.then_some("a.out")))
    }

    /// The first module that has this name. A script writes `_` for what cannot be a part of a name.
    pub fn module(&self, name: &str) -> Result<&Module, String> {
        let all = || self.processes.iter().flat_map(|(_, modules)| &modules.loaded);
        let written = |name: &str| name.replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "_");
        all().find(|module| module.names().any(|it| written(it) == name)).ok_or_else(|| {
            format!(
                "there is no module `{name}`; the process has {}",
                quoted(all().map(|module| written(&module.name)))
            )
        })
    }

    /// Adds a process named by `-p`.
    pub fn add_process(&mut self, pid: i32) -> Result<(), Error> {
        self.processes.push((Process { pid, named: Some(pid) }, self.files.modules(pid)?));
        Ok(())
    }

    /// Adds the descendants of a named process, as far as they can be read.
    pub fn add_descendants(&mut self, ancestor: i32) {
        for pid in crate::procfs::descendants(ancestor, |_| true) {
            let is_added = self.add_process(pid).is_ok();
            self.ancestors.extend(is_added.then_some((pid, ancestor)));
        }
    }

    /// Adds the program at `path`, which is to run as process `pid`, and the libraries that it needs.
    pub fn add_program(&mut self, pid: i32, path: &Path) -> Result<(), Error> {
        self.processes.push((Process { pid, named: Some(pid) }, Modules::of_program(path)?));
        Ok(())
    }

    /// Adds every process that the user may inspect, as far as `descriptions` could concern it.
    pub fn add_all(&mut self, descriptions: &[Description]) {
        for (pid, modules) in self.files.modules_of_each(&crate::procfs::processes()) {
            let (process, Ok(mut modules)) = (Process { pid, named: None }, modules) else { continue };
            // A machine can have more libraries loaded than we may hold open.
            if !descriptions.iter().any(|description| description.could_match_any_module(process)) {
                modules.keep_likely();
            }
            self.processes.push((process, modules));
        }
    }

    /// The probes that `description` matches: the built-in ones, then those of each process.
    pub fn list(&self, description: &Description) -> Result<Vec<Listed>, Error> {
        let event = |probe: Probe| Listed {
            name: probe.name,
            signature: probe.signature,
            operands: Arc::default(),
            scopes: Vec::new(),
        };
        let mut listed: Vec<_> = standing(description).into_iter().map(event).collect();
        for (process, modules) in &self.processes {
            // A server's workers have the same files as their parent, but they alone may have loaded the application.
            let kin = Process { named: self.ancestors.get(&process.pid).copied().or(process.named), ..*process };
            listed.extend(in_process(description, kin, &modules.loaded).into_iter().map(event));
            for module in &modules.loaded {
                listed.extend(find(description, *process, module)?.into_iter().map(|probe| Listed {
                    operands: probe.sites[0].operands.clone(),
                    scopes: probe.sites.iter().filter_map(|site| site.scope.clone()).collect(),
                    name: probe.name,
                    signature: probe.signature,
                }));
            }
        }
        Ok(listed)
    }

    /// What lies at the end of a path from `args`, if `description` is meant for a runtime that fetches values.
    pub fn held(&self, description: &Description, path: &[Step]) -> Option<Result<Held, String>> {
        held(description, &Vec::from_iter(self.processes.iter().map(|(process, modules)| (*process, modules))), path)
    }

    /// Why `description` matches nothing, and what would.
    pub fn explain(&self, description: &Description) -> String {
        explain(description, &Vec::from_iter(self.processes.iter().map(|(process, modules)| (*process, modules))))
    }
}
