//! Aggregations as sorted tables of typed rows.

use std::io::Write;

use super::sorting::sorted;
use super::{Aggregation, Distribution, Style, Symbols, Value};
use crate::lang::tree;

/// Stands for the entry of an aggregation that lacks a row's key.
const MISSING: u32 = u32::MAX;
/// How many rows are fetched from memory together.
const AHEAD: usize = 64;

/// The value of an aggregation under one key, after `normalize`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Measure<'a> {
    /// `count`, `sum`, `min`, `max`, `avg` or `stddev`.
    Number(i64),
    /// `quantize`, `lquantize` or `llquantize`.
    Distribution(Distribution<'a>),
}

impl Measure<'_> {
    /// The number, or a distribution's count of values.
    pub fn total(&self) -> i64 {
        match self {
            Measure::Number(number) => *number,
            Measure::Distribution(distribution) => distribution.count(),
        }
    }
}

/// Every aggregation as it stands. Tables are sorted when they are asked for.
#[derive(Clone, Copy)]
pub struct Snapshot<'a> {
    pub(crate) aggregations: &'a [Aggregation],
    pub(crate) symbols: &'a Symbols,
    pub(crate) style: &'a Style,
    /// Whether the user has asked for everything, so that what a `printa` has shown counts as unprinted too.
    shows_all: bool,
}

impl<'a> Snapshot<'a> {
    pub(crate) fn new(aggregations: &'a [Aggregation], symbols: &'a Symbols, style: &'a Style) -> Snapshot<'a> {
        Snapshot { aggregations, symbols, style, shows_all: false }
    }

    /// The same aggregations, as if no `printa` had shown any.
    pub(crate) fn showing_all(self) -> Snapshot<'a> {
        Snapshot { shows_all: true, ..self }
    }

    /// Whether an aggregation has data that is still to be shown.
    pub(super) fn is_due(self, aggregation: &Aggregation) -> bool {
        (self.shows_all || !aggregation.printed) && aggregation.len() > 0
    }

    /// The aggregation of this name, with or without its `@`.
    pub fn get(self, name: &str) -> Option<Table<'a>> {
        self.only(name)?.tables().next()
    }

    /// The same, with only the aggregation of this name.
    pub fn only(self, name: &str) -> Option<Snapshot<'a>> {
        let name = name.strip_prefix('@').unwrap_or(name);
        let found = self.aggregations.iter().rfind(|each| each.description.name == name)?;
        Some(Snapshot { aggregations: std::slice::from_ref(found), ..self })
    }

    /// A table for each aggregation, in order of first appearance. Some may be empty.
    pub fn tables(self) -> impl Iterator<Item = Table<'a>> {
        self.aggregations.iter().map(move |each| self.join(vec![each]))
    }

    /// What DTrace prints when tracing ends: each aggregation with data that no `printa` has shown.
    pub fn unprinted(self) -> impl Iterator<Item = Table<'a>> {
        let mut unprinted: Vec<_> = self.aggregations.iter().filter(|each| self.is_due(each)).collect();
        if self.style.aggsortrev {
            unprinted.reverse();
        }
        unprinted.into_iter().map(move |each| self.join(vec![each]))
    }

    /// A row for each key that any of `columns` has.
    pub(crate) fn join(self, columns: Vec<&'a Aggregation>) -> Table<'a> {
        let mut entries = Vec::new();
        for (index, column) in columns.iter().enumerate() {
            for entry in 0..column.len() {
                let key = column.key(entry);
                if columns[..index].iter().all(|earlier| earlier.find(key).is_none()) {
                    entries.extend(std::iter::repeat_n(MISSING, index).chain([entry]));
                    entries.extend(columns[index + 1..].iter().map(|later| later.find(key).unwrap_or(MISSING)));
                }
            }
        }
        let mut table = Table { snapshot: self, columns, entries };
        if self.style.aggskipzero {
            let rows = table.rows().filter(|row| row.measures().any(|measure| measure.total() != 0));
            table.entries = rows.flat_map(|row| row.entries).copied().collect();
        }
        table.sort();
        table
    }

    /// These entries of an aggregation, in this order.
    pub(super) fn select(self, aggregation: &'a Aggregation, entries: Vec<u32>) -> Table<'a> {
        Table { snapshot: self, columns: vec![aggregation], entries }
    }

    /// Every entry of an aggregation, by number.
    pub(super) fn unsorted(self, aggregation: &'a Aggregation) -> Table<'a> {
        self.select(aggregation, (0..aggregation.len()).collect())
    }

    /// The entries that `trunc` keeps: the `count` largest, or the smallest if it is negative.
    pub(crate) fn extremes(self, aggregation: &Aggregation, count: i64) -> Vec<u32> {
        if count == 0 {
            return Vec::new();
        }
        let style = &Style { aggsortrev: count > 0, aggsortkeypos: self.style.aggsortkeypos, ..Style::default() };
        let mut entries = Snapshot { style, ..self }.join(vec![aggregation]).entries;
        entries.truncate(count.unsigned_abs() as usize);
        entries
    }
}

/// One aggregation, or several joined on their keys, in the order that the `aggsort` options give.
pub struct Table<'a> {
    snapshot: Snapshot<'a>,
    columns: Vec<&'a Aggregation>,
    /// For each row, its entry in each column.
    entries: Vec<u32>,
}

impl<'a> Table<'a> {
    /// The name, function and keys of each aggregation; there is at least one.
    pub fn aggregations(&self) -> impl ExactSizeIterator<Item = &'a tree::Aggregation> {
        self.columns.iter().map(|column| &column.description)
    }

    /// The rows, by default in rising order of value.
    pub fn rows(&self) -> impl DoubleEndedIterator<Item = Row<'_>> + ExactSizeIterator {
        self.entries.chunks(self.columns.len()).enumerate().map(|(index, entries)| {
            if index % AHEAD == 0 {
                self.fetch(index);
            }
            Row { table: self, entries }
        })
    }

    /// Sorted rows lie all over memory. Touching several in one loop lets their cache misses overlap.
    fn fetch(&self, first: usize) {
        let width = self.columns.len();
        for (index, column) in self.columns.iter().enumerate() {
            let entries = self.entries[first * width + index..].iter().step_by(width).take(AHEAD);
            let keys = entries.filter(|&&entry| entry != MISSING).map(|&entry| column.key(entry));
            let ends = keys.map(|key| key.first().unwrap_or(&0) ^ key.last().unwrap_or(&0));
            std::hint::black_box(ends.fold(0, u8::wrapping_add));
        }
    }

    pub(super) fn columns(&self) -> &[&'a Aggregation] {
        &self.columns
    }

    pub(super) fn style(&self) -> &'a Style {
        self.snapshot.style
    }

    pub(super) fn symbols(&self) -> &'a Symbols {
        self.snapshot.symbols
    }

    /// Each row is spelt once as bytes whose order is the rows' order, so that a comparison decodes nothing.
    fn sort(&mut self) {
        let (mut spellings, mut bounds) = (Vec::new(), vec![0]);
        for row in self.rows() {
            if self.style().aggsortkey {
                row.spell_keys(&mut spellings);
                row.spell_measures(&mut spellings);
            } else {
                row.spell_measures(&mut spellings);
                row.spell_keys(&mut spellings);
            }
            bounds.push(spellings.len());
        }
        let mut order = sorted(&spellings, &bounds);
        if self.style().aggsortrev {
            order.reverse();
        }
        let width = self.columns.len();
        self.entries = order.iter().flat_map(|&row| &self.entries[row as usize * width..][..width]).copied().collect();
    }
}

/// `0..count`, starting at `first` if there is such an index, and wrapping round.
fn starting_at(first: usize, count: usize) -> impl Iterator<Item = usize> {
    let first = if first < count { first } else { 0 };
    (first..count).chain(0..first)
}

/// One key of a table, and its values.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    table: &'a Table<'a>,
    entries: &'a [u32],
}

impl<'a> Row<'a> {
    /// The values between the aggregation's brackets.
    pub fn keys(&self) -> impl Iterator<Item = Value<'a>> + use<'a> {
        let mut columns = self.table.columns.iter().zip(self.entries);
        let (column, &entry) = columns.find(|(_, entry)| **entry != MISSING).expect("some column gave the row its key");
        let symbols = self.table.symbols();
        column.decode(column.key(entry)).map(|value| symbols.resolve(value))
    }

    /// The value of the table's aggregation at this index, which is zero if it lacks the key.
    pub fn measure(&self, aggregation: usize) -> Measure<'a> {
        self.divided(aggregation, self.table.columns[aggregation].normal)
    }

    /// The value of each of the table's aggregations.
    pub fn measures(&self) -> impl Iterator<Item = Measure<'a>> + use<'a> {
        let row = *self;
        (0..self.entries.len()).map(move |aggregation| row.measure(aggregation))
    }

    /// `None` if the aggregation at this index lacks the key.
    pub(super) fn entry(&self, aggregation: usize) -> Option<u32> {
        Some(self.entries[aggregation]).filter(|&at| at != MISSING)
    }

    pub(super) fn divided(&self, aggregation: usize, normal: i64) -> Measure<'a> {
        self.table.columns[aggregation].measure(self.entry(aggregation), normal)
    }

    fn spell_measures(&self, out: &mut Vec<u8>) {
        for aggregation in starting_at(self.table.style().aggsortpos, self.entries.len()) {
            let number = match self.divided(aggregation, 1) {
                Measure::Number(number) => number,
                Measure::Distribution(distribution) => {
                    let (sum, zeroes) = distribution.rank();
                    out.extend((sum ^ i128::MIN).to_be_bytes());
                    zeroes
                }
            };
            out.extend((number ^ i64::MIN).to_be_bytes());
        }
    }

    /// As in DTrace, integer keys sort as if they were unsigned.
    fn spell_keys(&self, out: &mut Vec<u8>) {
        let count = self.table.columns[0].description.keys.len();
        let first = starting_at(self.table.style().aggsortkeypos, count).next().unwrap_or(0);
        for key in self.keys().skip(first).chain(self.keys().take(first)) {
            match key {
                Value::Integer(integer) => out.extend(integer.as_unsigned().to_be_bytes()),
                Value::Float(float) => out.extend(float.to_bits().to_be_bytes()),
                Value::String(bytes) | Value::Bytes(bytes) => out.extend_from_slice(bytes),
                Value::Stack(frames) => frames.iter().for_each(|frame| _ = write!(out, "{frame}\x01")),
                Value::Symbol(frame) => _ = write!(out, "{frame}"),
            }
            out.push(0);
        }
    }
}
