//! One screenful of the aggregations: the largest keys of each, and how fast they grow.
//!
//! A frame takes time in proportion to the keys, as only those that are shown get sorted.

use std::cmp::Reverse;
use std::time::Instant;

use super::grid::{Grid, Kind, Look};
use super::spelling::{self, adds_up};
use super::summary::{Summary, grouped};
use crate::output::{Aggregation, Snapshot};

/// The lines that a table takes besides its rows: a gap, the title, the header and the rule.
const OVERHEAD: usize = 4;

/// An aggregation's totals at the last frame, by entry.
#[derive(Default)]
struct Past {
    totals: Vec<i64>,
    revision: (u64, i64),
}

/// Draws frames of a live view. Rates are measured from one frame to the next.
#[derive(Default)]
pub struct Top {
    past: Vec<Past>,
    drawn: Option<Instant>,
}

impl Top {
    /// Draws the next frame, in at most `height` lines.
    pub fn frame(&mut self, snapshot: Snapshot, look: Look, height: usize) -> Vec<String> {
        let seconds = self.drawn.replace(Instant::now()).map(|then| then.elapsed().as_secs_f64());
        self.past.resize_with(snapshot.aggregations.len(), Past::default);
        let quotas = quotas(snapshot.aggregations, height);
        let mut text = Vec::new();
        for ((aggregation, past), quota) in snapshot.aggregations.iter().zip(&mut self.past).zip(quotas.iter().copied())
        {
            let totals =
                (0..aggregation.len()).map(|entry| aggregation.measure(Some(entry), aggregation.normal).total());
            let now = Past { totals: totals.collect(), revision: (aggregation.resets, aggregation.normal) };
            // What a `clear` or `trunc` took away is not known, so neither is the rate across it.
            let seconds = seconds.filter(|_| now.revision == past.revision);
            let rate = |entry: u32| {
                let before = past.totals.get(entry as usize).copied().unwrap_or(0);
                seconds.map(|seconds| now.totals[entry as usize].wrapping_sub(before) as f64 / seconds)
            };
            if quota > 0 {
                table(&mut text, snapshot, aggregation, largest(&now.totals, quota), rate, look);
            }
            *past = now;
        }
        let mut lines: Vec<String> = String::from_utf8_lossy(&text).lines().map(String::from).collect();
        let hidden =
            quotas.iter().zip(snapshot.aggregations).filter(|(quota, it)| **quota == 0 && it.len() > 0).count();
        lines.extend((hidden > 0).then(|| format!("and {hidden} more, with no room on this screen")));
        lines.truncate(height);
        lines
    }
}

fn largest(totals: &[i64], count: usize) -> Vec<u32> {
    let mut entries: Vec<u32> = (0..totals.len() as u32).collect();
    let rank = |&entry: &u32| (Reverse(totals[entry as usize]), entry);
    entries.select_nth_unstable_by_key(count - 1, rank);
    entries.truncate(count);
    entries.sort_unstable_by_key(rank);
    entries
}

/// How many rows each aggregation gets. They take one each in turn until no line is left.
fn quotas(aggregations: &[Aggregation], height: usize) -> Vec<usize> {
    let (mut quotas, mut left) = (vec![0; aggregations.len()], height.saturating_sub(1));
    for _ in 0..height {
        for (quota, aggregation) in quotas.iter_mut().zip(aggregations) {
            let cost = if *quota == 0 { OVERHEAD + 1 } else { 1 };
            if *quota < aggregation.len() as usize && cost <= left {
                (*quota, left) = (*quota + 1, left - cost);
            }
        }
    }
    quotas
}

fn table(
    out: &mut Vec<u8>,
    snapshot: Snapshot,
    aggregation: &Aggregation,
    entries: Vec<u32>,
    rate: impl Fn(u32) -> Option<f64>,
    look: Look,
) {
    let (description, utf8) = (&aggregation.description, snapshot.style.has_blocks());
    let mut title = spelling::statement(description);
    if entries.len() < aggregation.len() as usize {
        title += &format!("  ({} of {} keys)", entries.len(), grouped(aggregation.len().into()));
    }
    out.extend(format!("\n{title}\n").bytes());

    let summary = Summary::new(&snapshot.unsorted(aggregation), true, utf8);
    let rate_column = adds_up(description.function).then_some(description.keys.len() + 1);
    let mut columns = summary.columns.clone();
    rate_column.inspect(|&at| columns.insert(at, ("per second".into(), Kind::Number)));
    let shown = snapshot.select(aggregation, entries.clone());
    let rows = || {
        shown.rows().zip(&entries).map(|(row, &entry)| {
            let rate = match rate(entry) {
                None => "-".into(),
                Some(rate) if rate != 0.0 && rate.abs() < 10.0 => format!("{rate:.1}"),
                Some(rate) => grouped(rate.round() as i64),
            };
            let mut cells = summary.cells(row);
            rate_column.inspect(|&at| cells.insert(at, rate));
            cells
        })
    };
    Grid { columns, look, utf8, cuts: true }.draw(out, rows).expect("writing to memory cannot fail");
}
