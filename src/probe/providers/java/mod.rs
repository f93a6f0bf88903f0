//! The `java` provider: the entry and the return of any method in a running JVM, and a few of its events.
//!
//! The JVM is made to load a small JVMTI [library](library/root.rs). The helper rewrites the chosen methods so that they
//! call the library, which calls an empty function that is an ordinary site. A method that no clause names is untouched.
//!
//! | Files | Their job |
//! |---|---|
//! | `pattern`, `events` | Which methods and events a description means |
//! | `loaded`, `types`, `hint` | What a JVM has now, for listing, checking and explaining, read from its memory |
//! | `registry`, `plan`, `class_file/` | Sites, what the library is to fetch for each, and the classes that call them |
//! | `folder`, `attach`, `connection` | Getting the library into the JVM, and talking to it |
//! | `driver`, `shared`, `run` | The helper's loop, and the two threads that wait for the JVM in its place |

mod attach;
mod class_file;
mod connection;
mod driver;
mod events;
mod folder;
mod hint;
mod loaded;
mod pattern;
mod plan;
#[allow(dead_code)]
#[path = "library/protocol.rs"]
mod protocol;
mod registry;
mod run;
mod shared;
mod types;

use std::ffi::OsString;

use self::loaded::Loaded;
use self::pattern::Pattern;
use super::{Provider, Searched};
use crate::elf::Module;
use crate::lang::{Held, Step};
use crate::probe::{Description, Driver, Probe, Process};

const PROVIDER: &str = "java";

fn is_jvm(modules: &[Module]) -> bool {
    modules.iter().any(|module| module.name.starts_with("libjvm") && module.elf.exported("gHotSpotVMStructs").is_some())
}

pub struct Java;

impl Provider for Java {
    fn names(&self) -> &'static [&'static str] {
        &[PROVIDER]
    }

    fn is_meant(&self, description: &Description) -> bool {
        description.names_provider(PROVIDER)
    }

    fn searches_modules(&self) -> bool {
        true
    }

    fn drives(&self, description: &Description, process: Process, modules: &[Module]) -> bool {
        self.is_meant(description) && description.matches_provider(PROVIDER, process) && is_jvm(modules)
    }

    fn driver(&self) -> Option<Box<dyn Driver>> {
        Some(Box::new(driver::JvmDriver::default()))
    }

    fn in_process(&self, description: &Description, process: Process, modules: &[Module]) -> Vec<Probe> {
        let pattern = Pattern::new(description);
        let loaded = pattern.has_methods().then(|| Loaded::of(process.pid, modules)).flatten();
        let events = pattern.events.iter().map(|event| loaded::event_probe(event, process.pid));
        events.chain(loaded.iter().flat_map(|loaded| loaded.probes(&pattern))).collect()
    }

    /// A class that is named in full and has been loaded is taken to be the one that is meant.
    fn foresees(&self, description: &Description, process: Process, modules: &[Module]) -> bool {
        let pattern = Pattern::new(description);
        let is_loaded = |class: &str| {
            Loaded::of(process.pid, modules).is_some_and(|all| all.classes.iter().any(|it| *it.name == *class))
        };
        pattern.has_methods() && !pattern.exact_class().is_some_and(is_loaded)
    }

    fn held(&self, description: &Description, searched: &Searched, path: &[Step]) -> Option<Result<Held, String>> {
        // A program's own provider may have this name.
        let mut notes = searched.iter().flat_map(|(_, modules)| &modules.loaded).flat_map(|it| it.elf.sdt_notes());
        if notes.any(|note| note.provider.starts_with(PROVIDER) && description.provider.starts_with(&*note.provider)) {
            return None;
        }
        let driven = searched.iter().filter(|(process, modules)| self.drives(description, *process, &modules.loaded));
        let jvms = Vec::from_iter(driven.filter_map(|(process, modules)| Loaded::of(process.pid, &modules.loaded)));
        Some(types::held(&Pattern::new(description), &jvms, path))
    }

    fn explain(&self, description: &Description, searched: &Searched) -> String {
        hint::explain(description, searched)
    }

    fn instead(&self, description: &Description, searched: &Searched) -> Option<String> {
        hint::instead(description, searched)
    }

    fn hides_runtime(&self) -> bool {
        true
    }

    /// A JVM that loads the library as it starts fires from its first call, and prints no warning.
    fn environment(&self, inherited: &dyn Fn(&str) -> Option<OsString>) -> Option<(&'static str, OsString)> {
        // Without the option the JVM is attached to, and any error is reported then.
        let (library, option) = driver::own_folder().ok()?.agent();
        let mut options = inherited(driver::OPTIONS).unwrap_or_default();
        options.push(format!("{}-agentpath:{library}={option}", if options.is_empty() { "" } else { " " }));
        Some((driver::OPTIONS, options))
    }
}
