//! Why a description matches none of a program's own probes.

use crate::elf::Module;
use crate::probe::providers::{Searched, standing_names};
use crate::probe::wording::{nearest, quoted, suggestion, title};
use crate::probe::{Description, catalogue, find};

const BUILDS: [(&str, &[&str], &str); 6] = [
    ("hotspot", &["libjvm.so"], "use a JDK built where `sys/sdt.h` is installed (`--enable-jvm-feature-dtrace`)"),
    ("hs_private", &["libjvm.so"], "use a JDK built where `sys/sdt.h` is installed (`--enable-jvm-feature-dtrace`)"),
    (
        "python",
        &["libpython", "python"],
        "use a CPython configured `--with-dtrace`; on any build of 3.11 to 3.14, rdtrace supplies all but `line` and `audit`",
    ),
    ("postgresql", &["postgres"], "use a PostgreSQL configured with `--enable-dtrace`"),
    ("php", &["libphp", "php"], "use a PHP configured with `--enable-dtrace`"),
    ("ruby", &["libruby", "ruby"], "use a Ruby configured with `--enable-dtrace`"),
];

/// Whether `module` is the part of a known runtime that has its probes, if it was built with them.
pub fn should_have_probes(module: &Module) -> bool {
    BUILDS.iter().flat_map(|(_, files, _)| *files).any(|file| module.name.starts_with(file))
}

pub fn explain(description: &Description, searched: &Searched<'_>) -> String {
    let mut providers = Vec::new();
    for &(process, modules) in searched {
        let all =
            modules.loaded.iter().flat_map(|module| module.elf.sdt_notes().iter().map(move |note| (module, note)));
        let (ours, others): (Vec<_>, Vec<_>) =
            all.partition(|(_, note)| description.matches_provider(&note.provider, process));
        providers.extend(others.iter().map(|(_, note)| note.provider.as_str()));
        let name = description.name_glob();
        let title = title(process, modules);
        if let Some((module, note)) = ours.iter().find(|(_, note)| name.matches(&note.name)) {
            let anywhere = Description::new(&description.provider, "", "", &description.name);
            let found = find(&anywhere, process, module).unwrap_or_default();
            let function = crate::lang::quoted_if_needed(found.first().map_or("", |probe| &probe.name.function));
            return format!("{title} has that probe as `{}:{}:{function}:{}`", note.provider, module.name, note.name);
        }
        let mut declared = ours.first().into_iter().flat_map(|(_, note)| catalogue::signatures(&note.provider));
        if let Some(probe) = declared.find(|probe| name.matches(&probe.name)) {
            return format!("{title} was built without `{}`, which is described so: {}", probe.name, probe.about);
        }
        let names = || ours.iter().map(|(_, note)| note.name.as_str());
        let near = nearest(&description.name, names());
        if !near.is_empty() {
            return format!("{title} has {}", quoted(&near));
        }
        if !ours.is_empty() && !description.provider.is_empty() {
            return format!("{title} has {}; `-l` lists its probes", quoted(names()));
        }
    }
    providers.sort_unstable();
    providers.dedup();
    let stem = description.provider.trim_end_matches(|c: char| c.is_ascii_digit() || c == '*');
    if providers.contains(&stem) {
        return format!("no process with that pid has the provider `{stem}`; `{stem}*` matches it in any process");
    }
    let modules = || searched.iter().flat_map(|(_, modules)| &modules.loaded);
    let is_bare = |module: &&Module| module.elf.sdt_notes().is_empty();
    if let Some((_, files, remedy)) = BUILDS.iter().find(|(provider, ..)| stem.starts_with(provider)) {
        let file = files.iter().find_map(|file| modules().find(|module| module.name.starts_with(file)));
        if let Some(module) = file.filter(is_bare) {
            return format!("{} was built without probes (it has no SDT notes); {remedy}", module.path.display());
        }
        let known = catalogue::signatures(stem).iter().map(|signature| signature.name.as_str());
        if !known.clone().any(|name| description.name_glob().matches(name)) && known.len() > 0 {
            let near = nearest(&description.name, known);
            return format!("`{stem}` has no probe `{}`{}", description.name, suggestion(&near));
        }
    }
    let known: Vec<_> = catalogue::providers().chain(standing_names()).collect();
    let near = nearest(stem, providers.iter().chain(&known).copied());
    let near: Vec<_> = near.into_iter().filter(|&name| !name.starts_with(stem) || providers.contains(&name)).collect();
    let named = searched.iter().find(|(process, _)| process.named.is_some());
    let Some(&(process, modules)) = named else {
        return format!(
            "no process that you may trace has such a probe; start one with `-c`, or wait for one with `-Z`{}",
            suggestion(&near)
        );
    };
    // A runtime's launcher is bare, and its probes are in a library. Those of the C libraries say nothing.
    let has_runtime = modules.loaded.iter().any(|module| should_have_probes(module) && !is_bare(&module));
    match modules.loaded.iter().find(|module| module.is_main).filter(is_bare) {
        _ if has_runtime && description.provider.is_empty() => {
            format!("{} has no such probe; `-l` lists its probes", title(process, modules))
        }
        Some(main) if near.is_empty() && !has_runtime => format!(
            "{} has no SDT notes, and none of its libraries has that probe; build it with the probes of `sys/sdt.h` \
             or `rdtrace -h`, or trace its functions with `pid$target`",
            main.path.display()
        ),
        _ if providers.is_empty() => format!("{} has no such probe{}", title(process, modules), suggestion(&near)),
        _ => format!("{} has the providers {}{}", title(process, modules), quoted(&providers), suggestion(&near)),
    }
}
