//! The probes of the `python` provider that the library supplies, where an interpreter has no note for them.

use std::borrow::Cow;

use crate::elf::Module;
use crate::probe::description::Glob;
use crate::probe::{Description, Name, Probe, Process, catalogue};
use crate::runtime::python::Build;
use crate::runtime::python::protocol::Supplied;

const PROVIDER: &str = "python";
const PROBES: [(Supplied, &str); 7] = [
    (Supplied::FunctionEntry, "function-entry"),
    (Supplied::FunctionReturn, "function-return"),
    (Supplied::GcStart, "gc-start"),
    (Supplied::GcDone, "gc-done"),
    (Supplied::ImportStart, "import-find-load-start"),
    (Supplied::ImportDone, "import-find-load-done"),
    (Supplied::Exception, "exception"),
];

/// Those that `description` matches, without their sites.
pub fn matching(
    description: &Description,
    process: Process,
    modules: &[Module],
) -> impl Iterator<Item = (Supplied, Probe)> {
    let is_meant = description.names_provider(PROVIDER)
        && description.matches_provider(PROVIDER, process)
        && Glob::new(&description.function).matches("");
    let home = is_meant.then(|| Build::of(modules)?.ok()).flatten().map(|build| build.home);
    let name_glob = description.name_glob();
    PROBES.into_iter().filter_map(move |(supplied, name)| {
        let home = home.filter(|home| description.matches_module(home) && name_glob.matches(name))?;
        // Where the interpreter has probes of its own, `python:::` means those, and loads nothing.
        let mut notes = home.elf.sdt_notes().iter().filter(|note| note.provider == PROVIDER);
        notes.all(|note| note.name != name && !matches!(name_glob, Glob::Any)).then_some(())?;
        let signature = catalogue::signatures(PROVIDER).iter().find(|it| it.name == name).map(Cow::Borrowed);
        let (provider, module) = (format!("{PROVIDER}{}", process.pid), home.name.clone());
        let name = Name { provider, module, function: String::new(), name: name.into() };
        Some((supplied, Probe { name, sites: Vec::new(), signature }))
    })
}
