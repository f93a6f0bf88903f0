//! What a table says about each key: its value, its share of the whole, and a distribution's percentiles and shape.
//!
//! A distribution knows only buckets, so a percentile is given as a bound and never as a guess.

use std::ops::RangeInclusive;

use super::grid::Kind;
use super::spelling::{self, adds_up, call};
use crate::lang::tree::Repr;
use crate::output::histogram::{blocks, levels};
use crate::output::hottest::from_program;
use crate::output::{Bucket, Distribution, Measure, Row, Table, Value};

const PERCENTILES: [(&str, i128); 4] = [("p50", 50), ("p90", 90), ("p99", 99), ("max", 100)];
const PICTURE_WIDTH: usize = 20;

/// What one aggregation's rows are measured against.
#[derive(Default)]
struct Whole {
    /// The sum, if there are keys and their values are parts of it.
    total: Option<i128>,
    /// The buckets that any row uses.
    span: Option<RangeInclusive<usize>>,
}

pub(super) struct Summary {
    pub columns: Vec<(String, Kind)>,
    wholes: Vec<Whole>,
    /// Whether a stack is shown on one line. There is then little room, so it starts at the program's own function.
    is_brief: bool,
    utf8: bool,
}

impl Summary {
    pub fn new(table: &Table, is_brief: bool, utf8: bool) -> Summary {
        let keys = table.aggregations().take(1).flat_map(|aggregation| &aggregation.keys);
        let kind = |repr| if matches!(repr, Repr::Int(_) | Repr::Float) { Kind::Number } else { Kind::Text };
        let mut columns: Vec<_> = keys.map(|key| (spelling::source(&key.text), kind(key.repr))).collect();
        let is_alone = table.aggregations().len() == 1;
        let mut wholes = Vec::new();
        for (index, aggregation) in table.aggregations().enumerate() {
            let has_shares = adds_up(aggregation.function) && !aggregation.keys.is_empty();
            let mut whole = Whole { total: has_shares.then_some(0), span: None };
            for measure in table.rows().map(|row| row.measure(index)) {
                let part = measure.total();
                whole.total = whole.total.filter(|_| part >= 0).map(|total| total + i128::from(part));
                if let Measure::Distribution(distribution) = measure {
                    let both = whole.span.into_iter().chain(distribution.span());
                    whole.span = both.reduce(|a, b| *a.start().min(b.start())..=*a.end().max(b.end()));
                }
            }
            let title = match whole.span {
                _ if !is_alone => format!("@{}", aggregation.name),
                Some(_) => "count".into(),
                None => call(aggregation),
            };
            columns.push((title, Kind::Number));
            columns.extend(whole.total.map(|_| ("share".into(), Kind::Number)));
            if whole.span.is_some() {
                columns.extend(PERCENTILES.map(|(title, _)| (title.into(), Kind::Number)));
            }
            if is_alone && (whole.total.is_some() || whole.span.is_some()) {
                columns.push((String::new(), Kind::Picture));
            }
            wholes.push(whole);
        }
        Summary { columns, wholes, is_brief, utf8 }
    }

    pub fn cells(&self, row: Row) -> Vec<String> {
        let mut cells = Vec::with_capacity(self.columns.len() + 1);
        cells.extend(row.keys().map(|key| match key {
            Value::Stack(frames) => {
                let (frames, separator) = if self.is_brief { (from_program(frames), " < ") } else { (frames, "\n  ") };
                let frames: Vec<_> = frames.iter().map(|frame| spelling::line(Value::Symbol(frame))).collect();
                frames.join(separator)
            }
            _ => spelling::line(key),
        }));
        for (measure, whole) in row.measures().zip(&self.wholes) {
            cells.push(grouped(measure.total()));
            cells.extend(whole.total.map(|total| share(measure.total().into(), total)));
            let mut picture = whole.total.map(|total| bar(measure.total().into(), total, self.utf8));
            if let (Measure::Distribution(distribution), Some(span)) = (measure, &whole.span) {
                cells.extend(PERCENTILES.map(|(_, percent)| percentile(&distribution, percent)));
                picture = Some(shape(&distribution, span, self.utf8));
            }
            cells.extend(picture.filter(|_| self.wholes.len() == 1));
        }
        cells
    }
}

/// The columns and rows that show one distribution bucket by bucket.
pub(super) fn buckets(title: &str, of: &Distribution, utf8: bool) -> (Vec<(String, Kind)>, Vec<Vec<String>>) {
    let titles = [title, "count", "share", "so far"].map(|title| (title.to_owned(), Kind::Number));
    let counts = || of.buckets().map(|bucket| i128::from(bucket.count));
    let total = if counts().all(|count| count >= 0) { counts().sum() } else { 0 };
    let (largest, mut so_far) = (counts().max().unwrap_or(0), 0);
    let row = |Bucket { low, high, count, .. }| {
        so_far += i128::from(count);
        let range = match (low, high) {
            (i64::MIN, _) => format!("<= {}", grouped(high)),
            (_, i64::MAX) => format!(">= {}", grouped(low)),
            _ if low == high => grouped(low),
            _ => format!("{} .. {}", grouped(low), grouped(high)),
        };
        vec![range, grouped(count), share(count.into(), total), share(so_far, total), bar(count.into(), largest, utf8)]
    };
    let used = of.span().into_iter().flat_map(|span| of.all_buckets().take(span.end() + 1).skip(*span.start()));
    (titles.into_iter().chain([(String::new(), Kind::Picture)]).collect(), used.map(row).collect())
}

/// Spells a number with commas between the thousands.
pub(super) fn grouped(number: i64) -> String {
    let mut text = itoa::Buffer::new().format(number).to_owned();
    let first = usize::from(number < 0) + 1;
    (first..text.len().saturating_sub(2)).rev().step_by(3).for_each(|at| text.insert(at, ','));
    text
}

fn share(part: i128, whole: i128) -> String {
    match (part * 2000 + whole).checked_div(whole * 2) {
        Some(thousandths) => format!("{}.{}%", thousandths / 10, thousandths % 10),
        None => "-".into(),
    }
}

fn bar(part: i128, whole: i128, utf8: bool) -> String {
    let eighths = (part.max(0) * 8 * PICTURE_WIDTH as i128).checked_div(whole.max(0)).unwrap_or(0) as usize;
    if utf8 { blocks(eighths) } else { "@".repeat(eighths / 8) }
}

/// A bound on the least value that `percent` of the values do not exceed.
fn percentile(distribution: &Distribution, percent: i128) -> String {
    let counts = || distribution.used().map(|(_, count)| i128::from(count));
    let (total, mut so_far) = (counts().sum::<i128>(), 0);
    let reached = distribution.buckets().zip(counts()).find(|(_, count)| {
        so_far += count;
        so_far * 100 >= total * percent
    });
    match reached.filter(|_| counts().all(|count| count > 0)) {
        None => "-".into(),
        Some((Bucket { low, high: i64::MAX, .. }, _)) => format!(">={}", grouped(low)),
        Some((Bucket { low, high, .. }, _)) if low == high => grouped(low),
        Some((Bucket { high, .. }, _)) => format!("<={}", grouped(high)),
    }
}

/// The distribution on one line, on an axis that all rows share.
fn shape(distribution: &Distribution, span: &RangeInclusive<usize>, utf8: bool) -> String {
    let length = span.end() - span.start() + 1;
    let step = length.div_ceil(PICTURE_WIDTH);
    let mut heights = vec![0; length.div_ceil(step)];
    distribution.used().for_each(|(at, count)| heights[(at - span.start()) / step] += i128::from(count.max(0)));
    let tallest = heights.iter().copied().fold(1, i128::max);
    let level = |height: &i128| if *height == 0 { ' ' } else { levels(utf8)[((height * 8 - 1) / tallest) as usize] };
    heights.iter().map(level).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thousands_are_grouped() {
        let numbers = [0, 999, -999, 1000, -100_000, i64::MIN].map(grouped);
        assert_eq!(numbers, ["0", "999", "-999", "1,000", "-100,000", "-9,223,372,036,854,775,808"]);
    }
}
