//! The `py` provider, for any function of a running CPython, and the `python` probes that an interpreter lacks.
//!
//! Both fire at the sites of a library that the driver puts into the interpreter (see `runtime/python/library`).

mod driver;
mod hint;
mod registry;
mod supplied;

use std::borrow::Cow;
use std::sync::{Arc, Mutex};

use super::{Provider, Searched};
use crate::elf::Module;
use crate::lang::{Held, Step, TypeForm};
use crate::os::memory::Memory;
use crate::os::{MILLISECOND, now};
use crate::probe::catalogue::{Argument, Signature};
use crate::probe::description::Glob;
use crate::probe::{Description, Driver, Name, Probe, Process};
use crate::runtime::python::protocol::MOST_ATTRIBUTES;
use crate::runtime::python::{Build, Function, Functions};

const NAME: &str = "py";
const ENDS: [&str; 2] = ["entry", "return"];
/// For how long a search of a process's heap serves again. One script has many descriptions.
const FRESHNESS: u64 = 1000 * MILLISECOND;

pub struct Py;

/// A description of this provider, ready to match.
struct Pattern {
    module: Glob,
    function: Glob,
    /// Whether it matches each of [`ENDS`].
    ends: [bool; 2],
}

impl Pattern {
    /// `None` unless the description asks for functions in so many words. `py*:::` means the `python` provider.
    fn new(description: &Description) -> Option<Pattern> {
        let Description { provider, module, function, name } = description;
        let ends = ENDS.map(|end| description.name_glob().matches(end));
        let is_sweeping = [module, function, name].iter().all(|field| matches!(Glob::new(field), Glob::Any));
        let is_meant = !provider.contains('*') || ends.contains(&true) && !is_sweeping;
        (description.names_provider(NAME) && is_meant).then(|| Pattern {
            module: Glob::new(module),
            function: Glob::new(function),
            ends,
        })
    }

    fn matches(&self, module: &str, function: &str, end: usize) -> bool {
        self.ends[end] && self.module.matches(module) && self.function.matches(function)
    }
}

fn name(process: Process, module: &str, function: &str, end: usize) -> Name {
    let provider = format!("{NAME}{}", process.pid);
    Name { provider, module: module.into(), function: function.into(), name: ENDS[end].into() }
}

/// The functions that a process has now, or had a moment ago.
fn functions(process: Process, modules: &[Module]) -> Arc<[Function]> {
    /// A pid, the time at which the search ended, and what it found.
    type Search = (i32, u64, Arc<[Function]>);
    static RECENT: Mutex<Vec<Search>> = Mutex::new(Vec::new());
    let Ok(mut recent) = RECENT.try_lock() else { return search(process, modules) };
    // While searches follow one another, the earlier ones stay.
    if recent.last().is_some_and(|&(_, time, _)| now() > time + FRESHNESS) {
        recent.clear();
    }
    if let Some((.., functions)) = recent.iter().find(|(pid, ..)| *pid == process.pid) {
        return functions.clone();
    }
    let functions = search(process, modules);
    recent.extend((!functions.is_empty()).then(|| (process.pid, now(), functions.clone())));
    functions
}

fn search(process: Process, modules: &[Module]) -> Arc<[Function]> {
    Functions::new(modules, &Memory(process.pid)).map(|reader| reader.all().into()).unwrap_or_default()
}

fn signature(function: &Function, end: usize) -> Signature {
    let argument = |name: &str| {
        (Argument { name: name.into(), declared: "string".into(), c_type: "string".into() }, TypeForm::String.into())
    };
    let signature = Signature::of_types(function.parameters.iter().map(|name| argument(name)));
    let about = ["", "It has `args->result` and `args->exception` too."][end].into();
    Signature { provider: NAME.into(), name: ENDS[end].into(), about, ..signature }
}

impl Provider for Py {
    fn names(&self) -> &'static [&'static str] {
        &[NAME]
    }

    fn is_meant(&self, description: &Description) -> bool {
        Pattern::new(description).is_some()
    }

    fn searches_modules(&self) -> bool {
        true
    }

    fn drives(&self, description: &Description, process: Process, modules: &[Module]) -> bool {
        match Pattern::new(description) {
            Some(_) => description.matches_provider(NAME, process) && Build::of(modules).is_some(),
            None => supplied::matching(description, process, modules).next().is_some(),
        }
    }

    fn driver(&self) -> Option<Box<dyn Driver>> {
        Some(Box::new(driver::PythonDriver::default()))
    }

    fn in_process(&self, description: &Description, process: Process, modules: &[Module]) -> Vec<Probe> {
        let Some(pattern) = Pattern::new(description) else {
            return supplied::matching(description, process, modules).map(|(_, probe)| probe).collect();
        };
        let functions =
            Build::of(modules).and_then(Result::ok).map(|_| functions(process, modules)).unwrap_or_default();
        let each = functions.iter().flat_map(|function| [(function, 0), (function, 1)]);
        let probe = |(function, end): (&Function, usize)| Probe {
            name: name(process, &function.module, &function.name, end),
            sites: Vec::new(),
            signature: Some(Cow::Owned(signature(function, end))),
        };
        each.filter(|&(it, end)| pattern.matches(&it.module, &it.name, end)).map(probe).collect()
    }

    /// A module that has not been imported may yet be. A function that a loaded module lacks is more likely misspelt.
    fn foresees(&self, description: &Description, process: Process, modules: &[Module]) -> bool {
        Pattern::new(description).is_some_and(|pattern| {
            pattern.ends.contains(&true)
                && matches!(Build::of(modules), Some(Ok(_)))
                && !functions(process, modules).iter().any(|function| pattern.module.matches(&function.module))
        })
    }

    fn hides_runtime(&self) -> bool {
        true
    }

    fn held(&self, _: &Description, _: &Searched, path: &[Step]) -> Option<Result<Held, String>> {
        let too_long =
            format!("this follows more than {MOST_ATTRIBUTES} attributes; probe a function that is given the object");
        Some(if path.len() > MOST_ATTRIBUTES + 1 { Err(too_long) } else { Ok(Held::Unknown) })
    }

    fn explain(&self, description: &Description, searched: &Searched) -> String {
        hint::explain(description, searched)
    }
}
