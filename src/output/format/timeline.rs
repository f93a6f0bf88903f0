//! Joins the records of each firing into one moment, and hands each thread's moments on to be paired into slices.

use std::collections::BTreeMap;

use hashbrown::HashMap;

use super::slices::{Event, Moment, Role, Thread};
use crate::events::ProbeInfo;
use crate::output::{Firing, Mark, Track};

/// The last words of the names of probes that open a slice, and of those that close it.
const OPENING: [&str; 3] = ["entry", "begin", "start"];
const CLOSING: [&str; 3] = ["return", "end", "done"];

/// What a probe's name says about the slices that it belongs to.
pub(super) struct Pairing<'a> {
    /// The name without its last word: `gc` for `gc-begin`.
    pub stem: &'a str,
    /// `entry` and `return` belong to a function. The two ends of `gc-begin` and `gc-end` may be in different ones.
    pub is_function: bool,
    /// Whether it opens or closes a slice.
    pub is_end: bool,
}

fn split(name: &str) -> (&str, &str) {
    name.rsplit_once(['-', '_']).unwrap_or(("", name))
}

impl Pairing<'_> {
    pub fn of(probe: &ProbeInfo) -> Pairing<'_> {
        let (stem, word) = split(&probe.name);
        let is_end = OPENING.contains(&word) || CLOSING.contains(&word);
        Pairing { stem, is_function: stem.is_empty() && !probe.function.is_empty(), is_end }
    }
}

#[derive(Default)]
struct Lane<T> {
    thread: Thread<T>,
    /// The last firing, to which later clauses may still add, and its last record.
    last: Option<(Moment<T>, Mark)>,
}

/// `T` is what a format keeps of one firing. Each complete event is given to `emit`, with its track.
#[derive(Default)]
pub(super) struct Timeline<T> {
    roles: HashMap<u32, Role>,
    pairs: HashMap<[String; 3], u32>,
    tracks: BTreeMap<Track, Lane<T>>,
}

fn role(probe: &ProbeInfo, pairs: &mut HashMap<[String; 3], u32>) -> Role {
    let key = match Pairing::of(probe) {
        Pairing { is_end: false, .. } => return Role::Marks,
        Pairing { is_function: true, .. } => [probe.provider.clone(), probe.module.clone(), probe.function.clone()],
        Pairing { stem, .. } => [probe.provider.clone(), String::new(), stem.into()],
    };
    let next = pairs.len() as u32;
    let (pair, word) = (*pairs.entry(key).or_insert(next), split(&probe.name).1);
    if OPENING.contains(&word) { Role::Opens { pair, is_call: word == "entry" } } else { Role::Closes { pair } }
}

impl<T: Default> Timeline<T> {
    /// Takes the start of a record. Unless it is a later clause's record of the same firing, the last firing is complete.
    pub fn begin(&mut self, firing: &Firing, emit: &mut impl FnMut(Track, Event<T>)) {
        let &Firing { probe, timestamp, .. } = firing;
        let role = *self.roles.entry(probe.id).or_insert_with(|| role(probe, &mut self.pairs));
        let track = self.tracks.entry(firing.track()).or_default();
        match &mut track.last {
            Some((_, last)) if last.goes_on_with(firing.mark()) => *last = firing.mark(),
            last => {
                let moment = Moment { probe: probe.id, role, timestamp, recorded: T::default() };
                if let Some((previous, _)) = last.replace((moment, firing.mark())) {
                    track.thread.take(previous, &mut |event| emit(firing.track(), event));
                }
            }
        }
    }

    /// What is kept of the firing whose record has begun.
    pub fn recorded(&mut self, firing: &Firing) -> &mut T {
        let last = self.tracks.get_mut(&firing.track()).and_then(|track| track.last.as_mut());
        &mut last.expect("`begin` has started a moment").0.recorded
    }

    /// Takes the firings before `timestamp` as complete, and forgets the threads that have nothing open.
    pub fn settle(&mut self, timestamp: u64, emit: &mut impl FnMut(Track, Event<T>)) {
        self.tracks.retain(|&id, Lane { thread, last }| {
            if let Some((moment, _)) = last.take_if(|(moment, _)| moment.timestamp < timestamp) {
                thread.take(moment, &mut |event| emit(id, event));
            }
            last.is_some() || thread.has_open_slices()
        });
    }

    /// Ends the run. A firing that still waits for the end of its slice becomes an instant.
    pub fn finish(&mut self, emit: &mut impl FnMut(Track, Event<T>)) {
        self.settle(u64::MAX, emit);
        for (id, track) in std::mem::take(self).tracks {
            track.thread.finish(&mut |event| emit(id, event));
        }
    }
}
