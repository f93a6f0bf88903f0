//! The `prometheus` format: the text exposition, version 0.0.4.
//!
//! Names, labels and bucket bounds follow from the script alone, so the series of different hosts can be summed. Keys
//! that differ get labels that differ.

use std::collections::BTreeMap;
use std::io::{self, Write};

use super::spelling::{self, is_in_name};
use crate::lang::tree::{self, Aggregator};
use crate::output::{Aggregation, Distribution, Measure, Message, Row, Snapshot};

const ERRORS: &str = "rdtrace_tracer_errors_total";
const DROPS: &str = "rdtrace_tracer_drops_total";
pub(super) const OWN_NAMES: [&str; 2] = [ERRORS, DROPS];

/// Labels that mean something to Prometheus.
const RESERVED: [&str; 4] = ["le", "quantile", "job", "instance"];

fn family(aggregation: &tree::Aggregation) -> (String, &'static str) {
    let name = if aggregation.name.is_empty() { "value" } else { &aggregation.name };
    let name = format!("rdtrace_{}", name.replace(|character| !is_in_name(character), "_"));
    match aggregation.function {
        Aggregator::Count => (format!("{}_total", name.strip_suffix("_total").unwrap_or(&name)), "counter"),
        // A sum falls if a value is negative, so it is not a counter.
        Aggregator::Sum => (name, "untyped"),
        Aggregator::Min | Aggregator::Max | Aggregator::Avg | Aggregator::Stddev => (name, "gauge"),
        Aggregator::Quantize | Aggregator::Lquantize { .. } | Aggregator::Llquantize { .. } => (name, "histogram"),
    }
}

/// Every name that an aggregation's metrics take up.
pub(super) fn names(aggregation: &tree::Aggregation) -> Vec<String> {
    let (name, kind) = family(aggregation);
    let suffixes: &[&str] = match aggregation.function {
        Aggregator::Avg => &["", "_values", "_values_sum", "_values_count"],
        _ if kind == "histogram" => &["", "_bucket", "_sum", "_count"],
        _ => &[""],
    };
    suffixes.iter().map(|suffix| format!("{name}{suffix}")).collect()
}

/// A row's labels with a comma after each.
fn labels(out: &mut String, names: &[String], row: Row) {
    out.clear();
    for (name, key) in names.iter().zip(row.keys()) {
        out.extend([name, "=\""]);
        let start = out.len();
        spelling::value(out, key, |_| false);
        if out[start..].contains(['\\', '"']) {
            let value = out.split_off(start);
            out.push_str(&value.replace('\\', "\\\\").replace('"', "\\\""));
        }
        out.push_str("\",");
    }
}

fn header(out: &mut dyn Write, name: &str, kind: &str, help: &str) -> io::Result<()> {
    writeln!(out, "# HELP {name} {}\n# TYPE {name} {kind}", help.replace('\\', "\\\\"))
}

fn sample(out: &mut dyn Write, name: &str, suffix: &str, labels: &str, value: i128) -> io::Result<()> {
    match labels.strip_suffix(',') {
        Some(labels) => writeln!(out, "{name}{suffix}{{{labels}}} {value}"),
        None => writeln!(out, "{name}{suffix} {value}"),
    }
}

fn histogram(out: &mut dyn Write, name: &str, labels: &str, distribution: &Distribution) -> io::Result<()> {
    let (mut count, mut lines, start) = (0, String::new(), format!("{name}_bucket{{{labels}le=\""));
    let (mut bound, mut total) = (itoa::Buffer::new(), itoa::Buffer::new());
    // Empty negative buckets are left out, as they add nothing to a sum across hosts. Higher ones are cumulative, so
    // each must be there.
    for bucket in distribution.all_buckets().skip_while(|bucket| bucket.count == 0 && bucket.high < 0) {
        count += i128::from(bucket.count);
        if bucket.high < i64::MAX {
            lines.extend([&start, bound.format(bucket.high), "\"} ", total.format(count), "\n"]);
        }
    }
    writeln!(out, "{lines}{start}+Inf\"}} {count}")?;
    distribution.sum().map_or(Ok(()), |sum| sample(out, name, "_sum", labels, sum.into()))?;
    sample(out, name, "_count", labels, count)
}

fn aggregation(out: &mut dyn Write, snapshot: Snapshot, aggregation: &Aggregation) -> io::Result<()> {
    let description = &aggregation.description;
    let ((name, kind), help) = (family(description), spelling::statement(description));
    let (table, names, mut text) =
        (snapshot.unsorted(aggregation), spelling::key_names(&description.keys, &RESERVED), String::new());
    header(out, &name, kind, &help)?;
    if aggregation.len() == 0 && names.is_empty() && spelling::adds_up(description.function) {
        // Starting from zero lets `rate` see the first firings.
        return match aggregation.measure(None, 1) {
            Measure::Number(_) => sample(out, &name, "", "", 0),
            Measure::Distribution(distribution) => histogram(out, &name, "", &distribution),
        };
    }
    for row in table.rows() {
        labels(&mut text, &names, row);
        match row.measure(0) {
            Measure::Number(number) => sample(out, &name, "", &text, number.into())?,
            Measure::Distribution(distribution) => histogram(out, &name, &text, &distribution)?,
        }
    }
    // Means cannot be summed, but what they are made of can.
    if description.function == Aggregator::Avg {
        header(out, &format!("{name}_values"), "summary", &help)?;
        for (entry, row) in (0..).zip(table.rows()) {
            let Some((count, sum)) = aggregation.count_and_sum(entry) else { continue };
            labels(&mut text, &names, row);
            sample(out, &name, "_values_sum", &text, sum)?;
            sample(out, &name, "_values_count", &text, count.into())?;
        }
    }
    Ok(())
}

/// Writes the exposition. It counts errors and drops, so that a dashboard can tell when the other series are short.
#[derive(Default)]
pub struct Metrics {
    errors: u64,
    drops: BTreeMap<&'static str, u64>,
}

impl Metrics {
    /// Counts a message, if it reports errors or drops.
    pub fn note(&mut self, message: &Message) {
        let (total, count) = match *message {
            Message::Error(_) => (&mut self.errors, 1),
            Message::Repeated { count, .. } => (&mut self.errors, count),
            Message::Lost { what, count } => (self.drops.entry(spelling::loss(what)).or_default(), count),
            _ => return,
        };
        *total = total.saturating_add(count);
    }

    /// Writes every aggregation, and the counts of errors and drops.
    pub fn write(&self, out: &mut dyn Write, snapshot: Snapshot) -> io::Result<()> {
        snapshot.aggregations.iter().try_for_each(|each| aggregation(out, snapshot, each))?;
        header(out, ERRORS, "counter", "Clauses abandoned after a run-time error.")?;
        sample(out, ERRORS, "", "", self.errors.into())?;
        header(out, DROPS, "counter", "What could not be recorded.")?;
        self.drops
            .iter()
            .try_for_each(|(kind, &count)| sample(out, DROPS, "", &format!("kind=\"{kind}\","), count.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_are_named_after_keys_and_never_clash() {
        let keys = ["copyinstr(arg0)", "args[0]", "args->query", "\"a b\"", "this->__x / 1024", "self->le", "7"];
        let keys = keys.map(|text| tree::Key { repr: tree::Repr::String, text: text.into() });
        assert_eq!(spelling::key_names(&keys, &RESERVED), ["arg0", "arg0_1", "query", "key3", "x", "le_5", "key6"]);
    }
}
