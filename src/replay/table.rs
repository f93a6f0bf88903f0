//! Builds aggregations from the rows that follow a `table` line.

use std::collections::BTreeSet;

use super::buckets;
use super::lines::{self, Damage, parse};
use super::totals::Totals;
use super::values::{self, Values};
use crate::lang::format::Format;
use crate::lang::tree::{self, Int, Repr};
use crate::output::format::json::parts::{Cause, Definition, Exact, type_name};
use crate::output::{Aggregation, Moments, State};

#[derive(Clone)]
pub(super) struct Column {
    /// Its id in the recording. The description has the id of its total.
    pub own_id: u32,
    pub aggregation: Aggregation,
    /// How many of its rows have not come yet.
    pub missing: u32,
}

#[derive(Clone)]
pub(super) struct Table {
    pub cause: Cause,
    pub columns: Vec<Column>,
    pub format: Option<Format>,
    /// The column that takes the next row.
    chosen: usize,
    key: Vec<u8>,
}

fn column(definition: Definition, totals: &mut Totals, is_guessed: bool, missing: u32) -> Result<Column, Damage> {
    let description = tree::Aggregation::try_from(definition)?;
    let (own_id, id) = (description.id, totals.id(&description, is_guessed));
    Ok(Column { own_id, aggregation: Aggregation::new(tree::Aggregation { id, ..description }), missing })
}

fn state(row: &lines::Row, aggregation: &Aggregation) -> Result<State, Damage> {
    let is_histogram = crate::events::histogram(aggregation.description.function).is_some();
    let is_mean = matches!(aggregation.description.function, tree::Aggregator::Avg | tree::Aggregator::Stddev);
    let (counts, sum) = match (&row.exact, row.value) {
        (Some(Exact::Cleared), _) => return Ok(State::Empty),
        (&Some(Exact::Moments { count, sum, squares }), _) if is_mean => {
            return Ok(State::Moments(Box::new(Moments::new(count, sum, squares))));
        }
        (&Some(Exact::Value(value)), _) | (None, Some(value)) if !is_histogram => {
            return Ok(State::Number(value as u64));
        }
        (Some(Exact::Buckets { counts, sum }), _) if is_histogram => (&counts[..], *sum),
        (None, None) if is_histogram => (&[][..], row.sum),
        _ => return Err("the value does not fit the aggregation's function".into()),
    };
    let mut state = State::Buckets(Vec::with_capacity(row.buckets.len() + 1));
    for (index, bucket) in row.buckets.iter().enumerate() {
        let (low, high) = bucket.get();
        let position = aggregation.position(low, high).ok_or("the function has no such bucket")?;
        state.add_to_bucket(position, counts.get(index).copied().unwrap_or(bucket.count));
    }
    state.add_to_bucket(State::SUM, sum);
    Ok(state)
}

impl Table {
    pub fn new(line: lines::Table, totals: &mut Totals, values: &mut Values) -> Result<Table, Damage> {
        let mut columns = Vec::new();
        for written in line.aggregations {
            let Some(rows) = written.rows else { continue };
            let it = &mut columns.push_mut(column(written.definition, totals, false, rows)?).aggregation;
            it.normal =
                Some(written.normal).filter(|&normal| normal != 0).ok_or("an aggregation is divided by zero")?;
            (it.emptied, it.printed, it.is_truncated) = (written.emptied, written.printed, written.truncated);
            (it.has_sums, it.is_total) = (written.has_sums, written.total);
        }
        if line.cause == Cause::Printa && columns.is_empty() {
            return Err("the printa has no aggregation".into());
        }
        let format = |text: String| Format::parse(&values::exact(&text, &line.hex, 0)?).map_err(|(_, why)| why);
        let format = line.format.map(format).transpose()?;
        values.symbols.addresses.extend(line.addresses.iter().map(|(address, text)| (*address, values::frame(text))));
        Ok(Table { cause: line.cause, columns, format, chosen: 0, key: Vec::new() })
    }

    /// Chooses the column for the rows with this head, and says whether there is one that still waits for rows.
    pub fn choose(&mut self, head: &lines::RowHead) -> bool {
        let found = self.columns.iter().position(|it| it.missing > 0 && it.aggregation.description.name == head.name);
        found.inspect(|&index| self.chosen = index).is_some()
    }

    /// Whether the chosen column has all its rows.
    pub fn is_filled(&self) -> bool {
        self.columns.get(self.chosen).is_none_or(|column| column.missing == 0)
    }

    /// Adds a row to the chosen column, which must not be filled.
    pub fn add(&mut self, row: &lines::Row, values: &mut Values) -> Result<(), Damage> {
        let Column { aggregation, missing, .. } = &mut self.columns[self.chosen];
        *missing -= 1;
        values.encode(&mut self.key, aggregation.description.keys.iter().map(|key| key.repr), &row.keys, &row.hex)?;
        let state = state(row, aggregation)?;
        aggregation
            .add(&self.key, state)
            .ok_or_else(|| "the key has a mean already, and the two cannot be added".into())
    }
}

/// Rows that no `table` line describes, as in version 1. What they are is worked out from the rows themselves.
pub(super) struct Undescribed {
    pub timestamp: Option<u64>,
    name: String,
    function: String,
    key_names: String,
    rows: Rows,
}

enum Rows {
    Added(Table),
    /// The buckets of `lquantize` and `llquantize` are known only when all rows have been seen.
    Waiting {
        lines: Vec<String>,
        bounds: BTreeSet<(i64, i64)>,
    },
}

fn guess_table(line: &str, parameters: Vec<i32>, totals: &mut Totals) -> Result<Table, Damage> {
    let (row, lines::Row { keys, .. }) = (parse::<lines::RowHead>(line)?, parse(line)?);
    let definition = Definition {
        id: 0,
        name: row.name.to_string(),
        function: row.function.into(),
        parameters,
        key_names: parse(row.key_names.get())?,
        key_types: keys.iter().map(|key| type_name(values::guess_type(key))).collect(),
        value_name: if row.function == "count" { "" } else { "..." }.into(),
    };
    let cause = if row.timestamp.is_some() { Cause::Printa } else { Cause::End };
    Ok(Table {
        cause,
        columns: vec![column(definition, totals, true, u32::MAX)?],
        format: None,
        chosen: 0,
        key: Vec::new(),
    })
}

fn add_guessing(table: &mut Table, row: &lines::Row, values: &mut Values) -> Result<(), Damage> {
    for (key, value) in table.columns[0].aggregation.description.keys.iter_mut().zip(&row.keys) {
        if key.repr == Repr::Int(Int::I64) && value.get().len() > 18 && values::guess_type(value) == Repr::Int(Int::U64)
        {
            key.repr = Repr::Int(Int::U64);
        }
    }
    table.add(row, values)
}

impl Undescribed {
    pub fn new(line: &str, row: &lines::RowHead, totals: &mut Totals) -> Result<Undescribed, Damage> {
        let rows = match row.function {
            "lquantize" | "llquantize" => Rows::Waiting { lines: Vec::new(), bounds: BTreeSet::new() },
            _ => Rows::Added(guess_table(line, Vec::new(), totals)?),
        };
        let (name, function, key_names) = (row.name.to_string(), row.function.into(), row.key_names.get().into());
        Ok(Undescribed { timestamp: row.timestamp, name, function, key_names, rows })
    }

    pub fn wants(&self, row: &lines::RowHead) -> bool {
        (self.timestamp, &*self.name, &*self.function, &*self.key_names)
            == (row.timestamp, &*row.name, row.function, row.key_names.get())
    }

    pub fn add(&mut self, line: &str, row: &lines::Row, values: &mut Values) -> Result<(), Damage> {
        match &mut self.rows {
            Rows::Added(table) => add_guessing(table, row, values)?,
            Rows::Waiting { lines, bounds } => {
                lines.push(line.into());
                bounds.extend(row.buckets.iter().map(|bucket| bucket.get()));
            }
        }
        Ok(())
    }

    pub fn into_table(self, totals: &mut Totals, values: &mut Values) -> Result<Table, Damage> {
        let mut table = match self.rows {
            Rows::Added(table) => table,
            Rows::Waiting { lines, mut bounds } => {
                bounds.extend(bounds.is_empty().then_some((1, 1)));
                let function = buckets::fitting(&self.function, &bounds);
                let function =
                    function.ok_or_else(|| format!("the buckets of @{} fit no `{}`", self.name, self.function))?;
                let mut table = guess_table(&lines[0], Definition::parameters(function), totals)?;
                lines.iter().try_for_each(|line| add_guessing(&mut table, &parse(line)?, values))?;
                table
            }
        };
        table.columns[0].missing = 0;
        Ok(table)
    }
}
