//! Adds up the aggregations of all runs.
//!
//! A run may write an aggregation many times, each time as it then stands. Its last state is what counts, together with
//! each interval that the script printed and then emptied.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::discriminant;

use super::buckets;
use crate::lang::tree::{self, Repr};
use crate::output::Aggregation;
use crate::output::format::spelling;

/// What one run has said about one aggregation.
struct Shown {
    last: Aggregation,
    was_printa: bool,
    /// The sum of the intervals before `last`.
    earlier: Option<Aggregation>,
}

#[derive(Clone, Copy, Default)]
struct Facts {
    /// Whether a recording of version 1 has added to it, so that the arguments of its function may be a guess.
    is_guessed: bool,
    is_left_out: bool,
}

#[derive(Default)]
pub(super) struct Totals {
    /// An aggregation's id is its index. It is not the id that any recording gives it.
    pub all: Vec<Aggregation>,
    facts: Vec<Facts>,
    /// The run that is being read, by the id of the total and the id in the recording.
    run: BTreeMap<(u32, u32), Shown>,
    /// What the user should be told.
    pub notices: BTreeSet<String>,
}

/// Version 1 does not give the size of an integer, and a key's bytes do not depend on it.
fn is_alike(ours: &tree::Aggregation, theirs: &tree::Aggregation, is_guessed: bool) -> bool {
    let key_is_alike = |(a, b): (&tree::Key, &tree::Key)| {
        a.repr == b.repr || is_guessed && matches!((a.repr, b.repr), (Repr::Int(_), Repr::Int(_)))
    };
    let same_function = ours.function == theirs.function
        || is_guessed && discriminant(&ours.function) == discriminant(&theirs.function);
    ours.name == theirs.name
        && same_function
        && ours.keys.len() == theirs.keys.len()
        && ours.keys.iter().zip(&theirs.keys).all(key_is_alike)
}

/// Adds `other` to `sum`, after giving both the same buckets. Gives `None` if they cannot be added.
pub(super) fn add(sum: &mut Aggregation, mut other: Aggregation) -> Option<()> {
    let function = sum.description.function;
    if sum.len() > 0
        && function != other.description.function
        && other.rebucket(function).is_none()
        && sum.rebucket(other.description.function).is_none()
    {
        let bounds = sum.used_bounds().chain(other.used_bounds()).collect();
        let common = buckets::fitting(spelling::function(function), &bounds)?;
        sum.rebucket(common).and(other.rebucket(common))?;
    }
    sum.absorb(other)
}

impl Totals {
    /// The id of the total that an aggregation adds to.
    pub fn id(&mut self, description: &tree::Aggregation, is_guessed: bool) -> u32 {
        let mut known = self.all.iter().zip(&self.facts);
        let found =
            known.position(|(it, facts)| is_alike(&it.description, description, is_guessed || facts.is_guessed));
        let id = found.unwrap_or_else(|| {
            if self.all.iter().any(|it| it.description.name == description.name) {
                let name = &description.name;
                self.notices
                    .insert(format!("@{name} has other keys or another function in some runs, which are kept apart"));
            }
            self.all.push(Aggregation::new(tree::Aggregation { id: self.all.len() as u32, ..description.clone() }));
            self.facts.push(Facts::default());
            self.all.len() - 1
        });
        self.facts[id].is_guessed |= is_guessed;
        id as u32
    }

    pub fn descriptions(&self) -> Vec<tree::Aggregation> {
        self.all.iter().map(|it| it.description.clone()).collect()
    }

    /// Takes the newest state of an aggregation. If that was cut short, the keys that it lacks keep their last values.
    pub fn update(&mut self, own_id: u32, mut new: Aggregation, is_printa: bool, is_whole: bool) {
        let key = (new.description.id, own_id);
        let mut earlier = None;
        if let Some(old) = self.run.remove(&key) {
            new.printed |= old.last.printed;
            earlier = old.earlier.filter(|_| !new.is_total);
            let was_emptied = new.emptied > old.last.emptied && !new.is_total;
            if was_emptied && old.was_printa && spelling::adds_up(new.description.function) {
                match &mut earlier {
                    Some(sum) => _ = add(sum, old.last),
                    None => earlier = Some(old.last),
                }
            } else if !was_emptied && !is_whole {
                new.fill_from(&old.last);
            }
        }
        self.run.insert(key, Shown { last: new, was_printa: is_printa, earlier });
    }

    /// Whether this run has written the aggregation before.
    pub fn has(&self, id: u32, own_id: u32) -> bool {
        self.run.contains_key(&(id, own_id))
    }

    /// Adds the run to the totals.
    pub fn end_run(&mut self) {
        for ((id, _), Shown { last, earlier, .. }) in std::mem::take(&mut self.run) {
            let (sum, facts) = (&mut self.all[id as usize], &mut self.facts[id as usize]);
            let (name, is_shared) = (sum.description.name.clone(), sum.len() > 0 && last.len() > 0);
            if !facts.is_left_out && earlier.into_iter().chain([last]).try_for_each(|part| add(sum, part)).is_none() {
                facts.is_left_out = true;
                sum.retain(&[]);
                self.notices.insert(format!("@{name} is left out, because release 0.1.0 did not record what it takes to add up its runs; replay them one at a time"));
            }
            if is_shared && sum.is_truncated {
                self.notices.insert(format!(
                    "some runs kept only part of @{name}, with trunc(), so a key's sum may lack those runs"
                ));
            }
            sum.is_total = true;
        }
    }
}
