//! Fills the holes of a clause at a site, and says which stay open.

use std::borrow::Cow;

use hashbrown::HashMap;

use super::Scope;
use crate::probe::{Probe, Site};
use crate::vm::{Bytecode, Formula, Global, Hole, Request};

/// The copy of a clause for a site with this `scope`, in a process that is known to have these `globals`.
pub fn fill<'a>(clause: &'a Bytecode, scope: Option<&Scope>, globals: &HashMap<Global, Formula>) -> Cow<'a, Bytecode> {
    let moved = scope.filter(|scope| scope.moves_arguments() && clause.facts().arguments != 0);
    if clause.holes.is_empty() && moved.is_none() {
        return Cow::Borrowed(clause);
    }
    let formula = |hole: &Hole| match hole {
        Hole::Variable { selector, digest, part } => scope?.formula(selector, *digest, *part).ok(),
        Hole::Global(global) => globals.get(global).cloned().or_else(|| {
            // No file has the identity 0. The helper's own firings have no thread pointer.
            let file = if global.is_thread_local { 0 } else { global.file };
            Some(Formula::Asked(Request::Global { file, place: global.place }.to_words()))
        }),
    };
    let argument = moved.map(|scope| |number| scope.argument(number));
    Cow::Owned(clause.filled(formula, argument.as_ref().map(|it| it as _)))
}

impl Site {
    /// Each value that `clause` reads and this site cannot give, with the cause and the remedy.
    fn lacks(&self, clause: &Bytecode) -> Vec<(String, String)> {
        let Some(scope) = &self.scope else { return Vec::new() };
        let variables = clause.holes.iter().filter_map(|hole| match hole {
            Hole::Variable { selector, digest, part } => {
                Some((selector.to_string(), scope.formula(selector, *digest, *part).err()?))
            }
            Hole::Global(_) => None,
        });
        let read = if scope.moves_arguments() { clause.facts().arguments } else { 0 };
        let lost = (0..u16::BITS as u8).filter(|&number| read >> number & 1 != 0 && scope.argument(number).is_none());
        variables.chain(lost.map(|number| (format!("arg{number}"), scope.lost_argument()))).collect()
    }
}

/// For each value that `clause` reads and some sites of `probes` cannot give: whether that is all of them, and the words.
pub fn shortfalls<'a>(probes: impl Iterator<Item = &'a Probe>, clause: &Bytecode) -> Vec<(bool, String)> {
    let (mut lacking, mut count) = (std::collections::BTreeMap::new(), 0);
    let sites =
        probes.flat_map(|probe| probe.sites.iter().filter(|site| site.scope.is_some()).map(move |site| (probe, site)));
    for (probe, site) in sites {
        count += 1;
        for (value, why) in std::collections::BTreeMap::from_iter(site.lacks(clause)) {
            lacking.entry(value).or_insert((0, &probe.name, why)).0 += 1;
        }
    }
    let words = |(value, (sites, name, why)): (String, (usize, _, String))| match sites == count {
        true => (true, format!("`{value}` cannot be read at `{name}`: {why}")),
        false => (false, format!("reading `{value}` is an error at {sites} of the {count} sites of `{name}`: {why}")),
    };
    lacking.into_iter().map(words).collect()
}
