//! The phrases from which providers build their explanations.

use super::Process;
use crate::elf::Modules;

/// A process with the name of its executable.
pub fn title(process: Process, modules: &Modules) -> String {
    match modules.loaded.iter().find(|module| module.is_main) {
        Some(main) => format!("process {} ({})", process.pid, main.name),
        None => format!("process {}", process.pid),
    }
}

/// The few of `names` that are most like `wanted`, the likest first.
pub fn nearest<'a>(wanted: &str, names: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    const MOST: usize = 3;
    let wanted = wanted.trim_matches('*').replace("__", "-");
    let distance = |name: &str| {
        let is_part = wanted.len() > 2 && name.contains(&wanted);
        let is_close = name.len().abs_diff(wanted.len()) <= wanted.len() / 2;
        let edits =
            is_close.then(|| strsim::osa_distance(&wanted, name)).filter(|&edits| edits <= wanted.len().div_ceil(3));
        edits.or(is_part.then_some(name.len()))
    };
    let mut near: Vec<_> = names.filter_map(|name| Some((distance(name)?, name))).collect();
    near.sort_unstable();
    near.dedup();
    near.into_iter().take(MOST).map(|(_, name)| name).collect()
}

pub fn suggestion(near: &[&str]) -> String {
    if near.is_empty() { String::new() } else { format!("; did you mean {}?", quoted(near).replace(" and `", " or `")) }
}

/// "`a`, `b` and `c`", cut short if there are many.
pub fn quoted(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    const MOST: usize = 8;
    let mut seen = hashbrown::HashSet::new();
    let names =
        names.into_iter().map(|name| format!("`{}`", name.as_ref().escape_debug().to_string().replace("\\\"", "\"")));
    let mut names: Vec<_> = names.filter(|name| seen.insert(name.clone())).collect();
    let last = match names.len() {
        count if count > MOST => format!("{} more", names.drain(MOST - 1..).count()),
        _ => names.pop().unwrap_or_default(),
    };
    if names.is_empty() { last } else { format!("{} and {last}", names.join(", ")) }
}
