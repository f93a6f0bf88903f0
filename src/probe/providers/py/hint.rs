//! Why a description matches no Python function.

use super::{NAME, Pattern, functions};
use crate::probe::Description;
use crate::probe::providers::Searched;
use crate::probe::wording::{nearest, suggestion, title};
use crate::runtime::python::{Build, Function};

/// Those of `names` that end in `wanted` as a dotted name, or else the ones most like it.
fn alike<'a>(wanted: &str, names: impl Iterator<Item = &'a str> + Clone) -> String {
    let mut longer = Vec::from_iter(names.clone().filter(|name| name.ends_with(&format!(".{wanted}"))));
    longer.dedup();
    suggestion(&if longer.is_empty() { nearest(wanted, names) } else { longer })
}

pub fn explain(description: &Description, searched: &Searched) -> String {
    let Some(pattern) = Pattern::new(description).filter(|pattern| pattern.ends.contains(&true)) else {
        return "a Python function has the probes `entry` and `return`".into();
    };
    let meant = || searched.iter().filter(|(process, _)| description.matches_provider(NAME, *process));
    let (mut hint, Description { module, function, .. }) = (None, description);
    for &(process, modules) in meant() {
        let title = title(process, modules);
        let all = match Build::of(&modules.loaded) {
            Some(Ok(_)) => functions(process, &modules.loaded),
            Some(Err(why)) => {
                hint.get_or_insert(why);
                continue;
            }
            None => continue,
        };
        let is_here = |it: &&Function| pattern.module.matches(&it.module);
        let elsewhere = all.iter().find(|it| pattern.function.matches(&it.name) && !function.is_empty());
        if all.iter().any(|it| is_here(&it)) {
            let near = match (alike(function, all.iter().filter(is_here).map(|it| &*it.name)), elsewhere) {
                (near, Some(other)) if near.is_empty() => format!("; one is defined in `{}`", other.module),
                (near, None) if near.is_empty() => "; `-l` lists them, and `-Z` waits for one to be defined".into(),
                (near, _) => near,
            };
            let place = if module.is_empty() { String::new() } else { format!(" in `{module}`") };
            return format!("{title} has no function `{function}`{place}{near}");
        }
        hint = Some(match elsewhere {
            _ if all.is_empty() => format!("{title} has defined no function yet; list them while it runs, with `-p`"),
            Some(other) => {
                format!("{title} has not imported `{module}`; it has `{}` in `{}`", other.name, other.module)
            }
            None => format!(
                "{title} has not imported `{module}`, or that is written in C and needs `pid`{}",
                alike(module, all.iter().map(|it| &*it.module))
            ),
        });
    }
    hint.unwrap_or_else(|| match meant().find(|(process, _)| process.named.is_some()) {
        Some(&(process, modules)) => format!("{} is not running Python", title(process, modules)),
        None => "no Python that you may trace is running; name one with `-p`, or start one with `-c`".into(),
    })
}
