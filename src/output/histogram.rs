//! DTrace's bar charts: the plain one, `agghist`'s bars and `aggpack`'s one-line form.

use std::io::Write;
use std::ops::RangeInclusive;

use super::number::repeat;
use super::{Distribution, Style};
use crate::lang::tree::Aggregator;

const WIDTH: usize = 40;

/// A bar that is so many eighths of a column long.
pub(super) fn blocks(eighths: usize) -> String {
    "█".repeat(eighths / 8) + ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"][eighths % 8]
}

/// The heights of one column, rising.
pub(super) fn levels(utf8: bool) -> [char; 8] {
    if utf8 {
        ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█']
    } else {
        ['_', '_', 'x', 'x', 'x', 'x', 'X', 'X']
    }
}

/// What the bars of one chart are measured against.
#[derive(Default)]
pub(super) struct Scale {
    total: u128,
    positives: bool,
    negatives: bool,
}

impl Scale {
    /// With `zoom`, the largest count fills 95% of the width. Without it, all the counts together fill the width.
    pub fn new(counts: impl Iterator<Item = i64>, zoom: bool) -> Scale {
        counts.fold(Scale::default(), |scale, count| {
            let size = u128::from(count.unsigned_abs());
            Scale {
                total: if zoom { scale.total.max(size * 100) } else { scale.total + size * 95 },
                positives: scale.positives || count > 0,
                negatives: scale.negatives || count < 0,
            }
        })
    }

    /// The share of `steps` that `count` has, rounded to the nearest step.
    fn share(&self, count: i64, steps: usize) -> usize {
        let scaled = u128::from(count.unsigned_abs()) * 95 * steps as u128;
        (2 * scaled + self.total).checked_div(2 * self.total).unwrap_or(0) as usize
    }

    /// The bar of `count` on its side of the axis, and then the `shown` number.
    pub fn bar(&self, out: &mut Vec<u8>, count: i64, shown: i64, style: &Style) {
        if style.utf8 == Some(true) && !self.negatives {
            let eighths = (u128::from(count.unsigned_abs()) * 95 * 8 * WIDTH as u128).checked_div(self.total);
            let _ = write!(out, "|{:WIDTH$} {shown:<9}", blocks(eighths.unwrap_or(0) as usize));
            return;
        }
        let left = match (self.negatives, self.positives) {
            (false, _) => 0,
            (true, true) => WIDTH / 2,
            (true, false) => WIDTH,
        };
        let right = WIDTH - left;
        let (down, up) = if count < 0 { (self.share(count, left), 0) } else { (0, self.share(count, right)) };
        for (byte, length) in [(b' ', left - down), (b'@', down), (b'|', 1), (b'@', up), (b' ', right - up)] {
            repeat(out, byte, length);
        }
        let _ = write!(out, " {shown:<9}");
    }
}

/// `keys_width` is 0 unless the bars stand beside keys.
pub(super) fn heading(out: &mut Vec<u8>, keys_width: usize) {
    let (title, width) = if keys_width > 0 { ("key", keys_width) } else { ("value", 16) };
    let _ = writeln!(out, "\n{title:>width$}  ------------- Distribution ------------- count    ");
}

fn scale(distribution: &Distribution, style: &Style) -> Scale {
    Scale::new(distribution.used().map(|(_, count)| count), style.aggzoom)
}

/// The buckets that are shown: those used and one more on each side, or three if none is used.
fn shown(distribution: &Distribution) -> RangeInclusive<usize> {
    let last = distribution.buckets.len() - 1;
    let span = distribution.span().unwrap_or(match distribution.function {
        Aggregator::Quantize => last / 2..=last / 2,
        Aggregator::Lquantize { .. } => 1..=1,
        _ => last / 2 + 1..=last / 2 + 1,
    });
    span.start().saturating_sub(1)..=(span.end() + 1).min(last)
}

fn label(distribution: &Distribution, position: usize, first_shown: usize) -> String {
    let (value, last) = (distribution.value(position), distribution.buckets.len() - 1);
    match distribution.function {
        Aggregator::Quantize => value.to_string(),
        _ if position == last => format!(">= {value}"),
        Aggregator::Lquantize { base, .. } if position == 0 => format!("< {base}"),
        _ if position == 0 => format!("<= {value}"),
        Aggregator::Llquantize { low: 1.., .. } if value == 0 => {
            let both_signs = if first_shown < position { "abs() " } else { "" };
            format!("{both_signs}< {}", distribution.value(position + 1))
        }
        _ => value.to_string(),
    }
}

pub(super) fn write(out: &mut Vec<u8>, distribution: &Distribution, style: &Style) {
    heading(out, 0);
    let (scale, shown) = (scale(distribution, style), shown(distribution));
    for position in shown.clone() {
        let count = distribution.raw_count(position);
        let _ = write!(out, "{:>16} ", label(distribution, position, *shown.start()));
        scale.bar(out, count, count.wrapping_div(distribution.normal), style);
        out.push(b'\n');
    }
}

/// `aggpack`: the columns that all rows of an aggregation share, and the labels at their ends.
pub(super) struct Packing {
    positions: RangeInclusive<usize>,
    labels: [String; 2],
    widths: [usize; 2],
}

impl Packing {
    /// `None` if there are no rows, or they are of `llquantize`, which is not packed.
    pub fn new<'a>(rows: impl Iterator<Item = Distribution<'a>>) -> Option<Packing> {
        let mut rows = rows.peekable();
        let first = *rows.peek().filter(|row| !matches!(row.function, Aggregator::Llquantize { .. }))?;
        let last = first.buckets.len() - 1;
        let is_linear = matches!(first.function, Aggregator::Lquantize { .. });
        let spans = rows.map(|row| row.span().map_or((last / 2, last / 2), RangeInclusive::into_inner));
        let (low, high) = spans.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))?;
        let low = if low == last / 2 { low } else { low.saturating_sub(1) };
        let (low, high) = if is_linear { (0, last) } else { (low, (high + 1).min(last)) };
        let labels = [low, high].map(|position| label(&first, position, low));
        let widths = if is_linear { [7, 8] } else { labels.each_ref().map(|label| label.len().max(4)) };
        Some(Packing { positions: low..=high, labels, widths })
    }

    pub fn heading(&self, out: &mut Vec<u8>, keys_width: usize) {
        let ([low, high], title) = (self.widths, if keys_width > 0 { "key" } else { "" });
        let rule = "-".repeat(self.positions.clone().count());
        let _ = writeln!(out, "\n{title:>keys_width$} {:>low$} .{rule}. {:<high$} | count", "min", "max");
    }

    pub fn write(&self, out: &mut Vec<u8>, distribution: &Distribution, style: &Style) {
        let ([low, high], scale) = (self.widths, scale(distribution, style));
        let _ = write!(out, "{:>1$} :", self.labels[0], low + 1);
        let (rising, falling) = (levels(style.has_blocks()), ['v', 'v', 'v', 'v', 'V', 'V']);
        for position in self.positions.clone() {
            let level = match distribution.raw_count(position) {
                0 => ' ',
                count @ ..0 => falling[scale.share(count, falling.len() - 1)],
                count => rising[scale.share(count, rising.len() - 1)],
            };
            let _ = write!(out, "{level}");
        }
        let _ = write!(out, ": {:<high$} | {}", self.labels[1], distribution.count());
    }
}
