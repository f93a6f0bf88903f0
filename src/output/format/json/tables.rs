//! Aggregations as JSON: a `table` line that describes them, and then a line for each key.

use std::io::{self, Write};

use hashbrown::HashMap;

use super::parts::{Bounds, Column, Exact};
use crate::output::format::encoding::{self, Array, Typed, member, open};
use crate::output::format::spelling;
use crate::output::{Aggregation, Measure, Output, State, Table};

/// The revision in which each aggregation was last written, by id.
#[derive(Default)]
pub(super) struct Revisions(HashMap<u32, u64>);

impl Revisions {
    /// Describes an aggregation. With `may_skip`, it gets no rows if they would repeat the last ones written.
    pub fn column(&mut self, it: &Aggregation, may_skip: bool) -> Column {
        let is_same = self.0.insert(it.description.id, it.revision) == Some(it.revision) && !it.is_total;
        Column {
            definition: (&it.description).into(),
            rows: (!(may_skip && is_same)).then_some(it.len()),
            normal: it.normal,
            emptied: it.emptied,
            printed: it.printed,
            truncated: it.is_truncated,
            has_sums: it.has_sums,
            total: it.is_total,
        }
    }
}

fn exact(state: &State, normal: i64) -> Option<Exact> {
    match state {
        State::Empty => Some(Exact::Cleared),
        State::Moments(it) => Some(Exact::Moments { count: it.count(), sum: it.sum(), squares: it.squares() }),
        _ if normal == 1 => None,
        State::Number(number) => Some(Exact::Value(*number as i64)),
        State::Buckets(_) => {
            let (counts, sum) = state.counts_and_sum();
            Some(Exact::Buckets { counts: counts.iter().map(|used| used.1).filter(|&it| it != 0).collect(), sum })
        }
    }
}

/// Writes a line of type `kind` for each key of each aggregation.
pub(super) fn rows(out: &mut Output, table: &Table, kind: &str, timestamp: Option<u64>) -> io::Result<()> {
    for (index, &column) in table.columns().iter().enumerate() {
        let (mut head, aggregation) = (Vec::new(), &column.description);
        open(&mut head, kind);
        timestamp.inspect(|timestamp| member(&mut head, "timestamp", timestamp));
        member(&mut head, "name", &aggregation.name);
        member(&mut head, "function", spelling::function(aggregation.function));
        member(&mut head, "key_names", &Array(|| aggregation.keys.iter().map(|key| &key.text)));
        for (row, entry) in table.rows().filter_map(|row| Some((row, row.entry(index)?))) {
            let line = &mut out.buffer;
            line.extend_from_slice(&head);
            member(line, "keys", &Array(|| row.keys().map(Typed)));
            encoding::hex_member(line, || row.keys());
            match row.measure(index) {
                Measure::Number(number) => member(line, "value", &number),
                Measure::Distribution(distribution) => {
                    member(line, "count", &distribution.count());
                    distribution.sum().inspect(|sum| member(line, "sum", sum));
                    member(line, "buckets", &Array(|| distribution.buckets().map(Bounds::from)));
                }
            }
            exact(column.state(entry), column.normal).inspect(|exact| member(line, "exact", exact));
            out.write_all(b"}\n")?;
        }
    }
    Ok(())
}
