//! Decides, from the script alone, whether a format can show it truthfully.

use hashbrown::HashMap;

use super::spelling::{adds_up, function};
use super::{Format, prometheus};
use crate::lang::tree::{Action, Aggregation, Aggregator, ExprKind, Repr, Sink};

/// What a script does to one aggregation besides gathering.
#[derive(Clone, Copy, Default)]
struct Uses {
    prints: bool,
    empties: bool,
    truncates: bool,
}

/// What a script can produce.
#[derive(Default)]
pub struct Outline {
    pub(super) aggregations: Vec<Aggregation>,
    uses: Vec<Uses>,
    has_events: bool,
    redirects: bool,
}

impl Outline {
    /// `actions` is all that the clauses can record.
    pub(crate) fn new<'a>(aggregations: &[Aggregation], actions: impl Iterator<Item = &'a Action>) -> Outline {
        let (mut uses, mut has_events, mut redirects) = (vec![Uses::default(); aggregations.len()], false, false);
        for action in actions {
            match action {
                Action::Printa { aggregations, .. } => {
                    aggregations.iter().for_each(|&id| uses[id as usize].prints = true)
                }
                &Action::Clear(id) => uses[id as usize].empties = true,
                Action::Trunc { aggregation, keep } => match keep.kind {
                    ExprKind::Constant(0) => uses[*aggregation as usize].empties = true,
                    _ => uses[*aggregation as usize].truncates = true,
                },
                Action::Ftruncate | Action::Printf { sink: Sink::Freopen, .. } => redirects = true,
                Action::Default
                | Action::Trace(..)
                | Action::Printf { sink: Sink::Output, .. }
                | Action::Print { .. }
                | Action::Tracemem { .. } => has_events = true,
                _ => {}
            }
        }
        Outline { aggregations: aggregations.to_vec(), uses, has_events, redirects }
    }

    /// The outline of aggregations that have been gathered already.
    pub(super) fn of_results(aggregations: Vec<Aggregation>) -> Outline {
        Outline { uses: vec![Uses::default(); aggregations.len()], aggregations, ..Outline::default() }
    }

    /// What the user should know before tracing starts, or else why the format does not fit and what would.
    pub fn check(&self, format: Format) -> Result<Vec<String>, String> {
        if self.redirects && format.is_document() {
            return Err("it is one document, which `freopen` or `ftruncate` would break; use -o".into());
        }
        match format {
            Format::Text | Format::Table | Format::Json => Ok(Vec::new()),
            Format::Folded | Format::Flamegraph => self.check_stacks(),
            Format::Prometheus => self.check_metrics().map(|()| Vec::new()),
            Format::Pprof => self.check_profile(),
            Format::Trace | Format::Jfr if self.has_events => Ok(Vec::new()),
            Format::Jfr => Err("it shows single firings, and no clause records one; record samples with \
                                `profile-99 { jstack(); }`, or use the format `pprof` for an aggregation of stacks"
                .into()),
            Format::Trace => Err("it shows single firings, and no clause records one; \
                                  add a clause with `trace`, `printf` or no actions"
                .into()),
        }
    }

    /// Refuses a script that has no aggregation to show.
    pub fn check_aggregates(&self) -> Result<(), String> {
        match self.aggregations.is_empty() {
            true => Err("it shows aggregations, and there is none; add one such as `@[probename] = count()`".into()),
            false => Ok(()),
        }
    }

    /// Refuses a script whose aggregations cannot be metrics.
    pub fn check_metrics(&self) -> Result<(), String> {
        self.check_aggregates()?;
        let mut owners: HashMap<_, _> = prometheus::OWN_NAMES.map(|name| (name.to_owned(), None)).into_iter().collect();
        for aggregation in &self.aggregations {
            if adds_up(aggregation.function) {
                self.check_whole_run(aggregation)?;
            }
            for name in prometheus::names(aggregation) {
                if let Some(other) = owners.insert(name.clone(), Some(&aggregation.name)) {
                    let other = other.map_or("one of rdtrace's own".into(), |other| format!("@{other}"));
                    return Err(format!(
                        "@{} and {other} would both be the metric {name}; rename it",
                        aggregation.name
                    ));
                }
            }
        }
        Ok(())
    }

    fn check_profile(&self) -> Result<Vec<String>, String> {
        let (shown, others): (Vec<_>, Vec<_>) = self.aggregations.iter().partition(|it| is_profile(it));
        if shown.is_empty() {
            return Err("it needs a `count` or `sum` that is keyed by a stack, such as `@[ustack()] = count()`".into());
        }
        shown.into_iter().try_for_each(|aggregation| self.check_whole_run(aggregation))?;
        let note =
            |it: &Aggregation| format!("@{} is no `count` or `sum` by stack, so it goes to standard error", it.name);
        Ok(others.into_iter().map(note).collect())
    }

    fn check_stacks(&self) -> Result<Vec<String>, String> {
        let Some(chosen @ Aggregation { id, name, .. }) = drawn(self.aggregations.iter()) else {
            return Err(match self.aggregations.iter().find(|it| has_names(it)) {
                Some(it) => {
                    format!(
                        "widths must add up, and @{} is a `{}`; use `count` or `sum`",
                        it.name,
                        function(it.function)
                    )
                }
                None => "it needs an aggregation keyed by a stack or a string, such as `@[ustack()] = count()`".into(),
            });
        };
        self.check_whole_run(chosen)?;
        let others = (self.aggregations.len() > 1)
            .then(|| format!("the output shows @{name}; the other aggregations go to standard error"));
        let truncated = (self.uses[*id as usize].truncates)
            .then(|| format!("the script truncates @{name}, so the output has only the keys that it keeps"));
        Ok(others.into_iter().chain(truncated).collect())
    }

    /// A script that prints and then empties an aggregation leaves only the last interval in it.
    fn check_whole_run(&self, Aggregation { id, name, .. }: &Aggregation) -> Result<(), String> {
        match self.uses[*id as usize] {
            Uses { prints: true, empties: true, .. } => Err(format!(
                "it shows totals, and the script prints and empties @{name} as it goes; remove the `clear` or `trunc`"
            )),
            _ => Ok(()),
        }
    }
}

fn has_names(aggregation: &Aggregation) -> bool {
    aggregation.keys.iter().any(|key| matches!(key.repr, Repr::Stack | Repr::String | Repr::Symbol(_)))
}

fn is_weight(aggregation: &Aggregation) -> bool {
    matches!(aggregation.function, Aggregator::Count | Aggregator::Sum)
}

/// Whether an aggregation gives a weight to each stack.
pub(super) fn is_profile(aggregation: &Aggregation) -> bool {
    is_weight(aggregation) && aggregation.keys.iter().any(|key| key.repr == Repr::Stack)
}

/// The aggregation that a flame graph shows: the first with a stack in its key, or else the first with a name.
pub(super) fn drawn<'a>(mut all: impl Iterator<Item = &'a Aggregation> + Clone) -> Option<&'a Aggregation> {
    all.clone().find(|it| is_profile(it)).or_else(|| all.find(|it| is_weight(it) && has_names(it)))
}
