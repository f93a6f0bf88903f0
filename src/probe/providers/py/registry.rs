//! Which of the library's sites each probe has, and what the library is to pass there.
//!
//! A firing may be under way when the script changes. So a site never comes to mean another probe, and the values that
//! it passes are only ever added to.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::offset_of;
use std::sync::Arc;

use super::{Pattern, name};
use crate::arch::code::Convention;
use crate::lang::{Fetch, Reading, Step};
use crate::probe::{Description, Place, Probe, Process, Request, Site};
use crate::runtime::python::protocol::*;
use crate::runtime::python::{Function, resident};

type Key = (Arc<str>, Arc<str>, usize);

#[derive(Clone)]
struct Slot {
    site: u16,
    fetches: Arc<[Fetch]>,
}

#[derive(Clone, Default)]
pub struct Registry {
    requests: Arc<[(Pattern, Vec<Fetch>)]>,
    /// By module, function and end. One stays when its probe is no longer wanted.
    slots: BTreeMap<Key, Slot>,
    /// The key of each slot that has been made or changed, in the order of those changes.
    changed: Vec<Key>,
    /// Functions that have been defined, and get their sites when any function that lacks one is first called.
    deferred: Vec<Function>,
    /// The site of each supplied probe that has ever been wanted.
    supplied: [u16; 8],
    /// How many sites were taken by earlier runs in this process, and how many by this one.
    pub taken_before: u64,
    pub taken: u64,
}

fn site(number: u16, values: usize) -> Site {
    Site::new(Place::Code(resident::site(number)), Convention::NATIVE.all_arguments().take(values).collect())
}

impl Registry {
    fn take_site(&mut self) -> Result<u16, String> {
        const USABLE: u64 = SITE_COUNT as u64 - 1;
        if self.taken == USABLE {
            return Err(format!("more than {USABLE} `py` probes match; name fewer modules or functions"));
        }
        self.taken += 1;
        Ok((self.taken_before.wrapping_add(self.taken) % USABLE + 1) as u16)
    }

    /// Takes new requests, and brings the slots that there are into line with them.
    pub fn want(&mut self, requests: &[Request]) -> Result<(), String> {
        self.requests =
            requests.iter().filter_map(|it| Some((Pattern::new(&it.description)?, it.fetches.clone()))).collect();
        Vec::from_iter(self.slots.keys().cloned()).into_iter().try_for_each(|key| self.provide(key).map(drop))
    }

    pub fn has_requests(&self) -> bool {
        !self.requests.is_empty()
    }

    pub fn concerns(&self, module: &str) -> bool {
        self.requests.iter().any(|(pattern, _)| pattern.module.matches(module))
    }

    fn requests_for(&self, (module, function, end): &Key) -> impl Iterator<Item = &[Fetch]> {
        self.requests.iter().filter(|(it, _)| it.matches(module, function, *end)).map(|(_, fetches)| &fetches[..])
    }

    /// Gives a probe the slot that its clauses need, if it has any. Returns whether that has changed anything.
    fn provide(&mut self, key: Key) -> Result<bool, String> {
        let joined = |first: &[Fetch]| {
            self.requests_for(&key).flatten().fold(first.to_vec(), |mut all, fetch| {
                all.extend((!all.contains(fetch)).then(|| fetch.clone()));
                all
            })
        };
        let fits =
            |fetches: &[Fetch]| fetches.len() <= MOST_VALUES && encode(fetches, key.2).1.len() <= MOST_NAME_BYTES;
        let (old, needed) = (self.slots.get(&key), joined(&[]));
        let slot = match old.map(|old| (old, joined(&old.fetches))) {
            _ if self.requests_for(&key).next().is_none() => return Ok(false),
            Some((old, longer)) if longer.len() == old.fetches.len() => return Ok(false),
            Some((old, longer)) if fits(&longer) => Slot { site: old.site, fetches: longer.into() },
            _ if fits(&needed) => Slot { site: self.take_site()?, fetches: needed.into() },
            _ => {
                let (module, function, _) = key;
                return Err(format!(
                    "the clauses on `{module}:{function}` read more than {MOST_VALUES} values, or have more than \
                     {MOST_NAME_BYTES} bytes of their names; read fewer"
                ));
            }
        };
        self.changed.push(key.clone());
        self.slots.insert(key, slot);
        Ok(true)
    }

    /// Gives sites to those of `functions` that are wanted. Returns whether any is new.
    pub fn add(&mut self, functions: &[Function]) -> Result<bool, String> {
        let mut keys = functions.iter().flat_map(|it| [0, 1].map(|end| (it.module.clone(), it.name.clone(), end)));
        keys.try_fold(false, |any, key| Ok(self.provide(key)? || any))
    }

    /// Gives sites to the functions within some code that is about to run, which is that of `function` if it is one's.
    /// Returns whether any is new.
    pub fn meet(&mut self, function: Option<&Function>, within: Vec<Function>) -> Result<bool, String> {
        /// A change stops the process. Beyond so many sites, one is not made for each new module.
        const FEW: usize = 256;
        let keys = |it: &Function| [0, 1].map(|end| (it.module.clone(), it.name.clone(), end));
        let is_lacking = |key: &Key| !self.slots.contains_key(key) && self.requests_for(key).next().is_some();
        let is_needed = function.is_some_and(|it| keys(it).iter().any(is_lacking));
        // A description that never gets a probe is reported as a mistake.
        let has_matched =
            |(it, _): &(Pattern, _)| self.slots.keys().any(|(module, name, end)| it.matches(module, name, *end));
        let can_wait = !is_needed && self.slots.len() > FEW && self.requests.iter().all(has_matched);
        self.deferred.extend(within.into_iter().filter(|_| function.is_none() || !can_wait));
        if can_wait {
            return Ok(false);
        }
        let deferred = std::mem::take(&mut self.deferred);
        self.add(&deferred)
    }

    pub fn changes(&self) -> usize {
        self.changed.len()
    }

    /// The probes that `description` matches, of those that have changed after the first `since` changes.
    pub fn find(&self, description: &Description, process: Process, since: usize) -> Vec<Probe> {
        let Some(pattern) = Pattern::new(description) else { return Vec::new() };
        let probe = |((module, function, end), slot): (&Key, &Slot)| Probe {
            name: name(process, module, function, *end),
            sites: vec![Site { fetches: Some(slot.fetches.clone()), ..site(slot.site, slot.fetches.len()) }],
            signature: None,
        };
        BTreeSet::from_iter(self.changed.iter().skip(since))
            .into_iter()
            .filter_map(|key| self.slots.get_key_value(key))
            .filter(|((module, function, end), _)| pattern.matches(module, function, *end))
            .map(probe)
            .collect()
    }

    /// The number of a supplied probe's site, which is taken now if it has none.
    pub fn supply(&mut self, probe: Supplied) -> Result<u16, String> {
        if self.supplied[probe as usize] == QUESTION_SITE {
            self.supplied[probe as usize] = self.take_site()?;
        }
        Ok(self.supplied[probe as usize])
    }

    pub fn supplied_site(&self, supplied: Supplied, probe: &Probe) -> Option<Site> {
        let number = Some(self.supplied[supplied as usize]).filter(|&number| number != QUESTION_SITE)?;
        Some(site(number, probe.signature.as_ref()?.args.len()))
    }

    /// The bytes of the [`Order`] for one end of a function, as far as they matter.
    pub fn order(&self, function: Option<&Function>, end: usize) -> Vec<u8> {
        let key = function.map(|it| (it.module.clone(), it.name.clone(), end));
        let slot = key.filter(|key| self.requests_for(key).next().is_some()).and_then(|key| self.slots.get(&key));
        let (site, fetches) = slot.map_or((QUESTION_SITE, &[][..]), |slot| (slot.site, &slot.fetches));
        let (values, names) = encode(fetches, end);
        let mut bytes = [site, fetches.len() as u16].map(u16::to_ne_bytes).concat();
        bytes.extend(values.iter().flat_map(|it| [it.source, it.attributes, it.reading]));
        bytes.resize(offset_of!(Order, names), 0);
        [bytes, names].concat()
    }
}

/// The `values` and the `names` of an [`Order`].
fn encode(fetches: &[Fetch], end: usize) -> (Vec<Wanted>, Vec<u8>) {
    let mut names = Vec::new();
    let wanted = |fetch: &Fetch| {
        let source = match &fetch.path[0] {
            Step::Position(position) => (*position).min(FROM_NOWHERE.into()) as u8,
            Step::Name(name) if end == 1 && name == "result" => FROM_RESULT,
            Step::Name(name) if end == 1 && name == "exception" => FROM_EXCEPTION,
            Step::Name(_) => FROM_NAME,
        };
        for step in &fetch.path[usize::from(source != FROM_NAME)..] {
            if let Step::Name(name) = step {
                names.extend(name.bytes().chain([0]));
            }
        }
        let reading = match fetch.reading {
            Reading::Text => AS_TEXT,
            Reading::Integer(fraction) => fraction,
            Reading::Float => AS_FLOAT,
        };
        Wanted { source, attributes: fetch.path.len() as u8 - 1, reading }
    };
    (fetches.iter().map(wanted).collect(), names)
}
