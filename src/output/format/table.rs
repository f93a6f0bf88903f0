//! The `table` format: aggregations as tables for people, and records as in the default format.

use std::io::{self, Write};

use super::grid::{Grid, Look};
use super::summary::{self, Summary};
use super::{spelling, terminal};
use crate::output::{Action, Consumer, Firing, Measure, Message, Output, Printa, RunStart, Snapshot, Table, Text};

/// The `table` format. Messages go to standard error.
pub struct Tables {
    text: Text,
}

impl Tables {
    /// Writes to `out`.
    pub fn new(out: Output) -> Tables {
        Tables { text: Text::new(out) }
    }

    /// The destination, to write something else between records.
    pub fn output(&mut self) -> &mut Output {
        self.text.output()
    }

    /// Writes a table under its title, fitted to the terminal if the output is one.
    pub fn table(&mut self, table: &Table) -> io::Result<()> {
        let look = terminal::look(self.output().is_terminal());
        Tables::draw(self.output(), table, look)
    }

    /// Writes a table under its title.
    pub fn draw(out: &mut dyn Write, table: &Table, look: Look) -> io::Result<()> {
        let utf8 = table.style().has_blocks();
        table.aggregations().try_for_each(|aggregation| writeln!(out, "{}", spelling::statement(aggregation)))?;
        let summary = Summary::new(table, false, utf8);
        let grid = Grid { columns: summary.columns.clone(), look, utf8, cuts: false };
        grid.draw(out, || table.rows().map(|row| summary.cells(row)))?;

        // With no keys to compare, there is room for every bucket.
        for (index, aggregation) in table.aggregations().enumerate().filter(|(_, it)| it.keys.is_empty()) {
            if let Some(Measure::Distribution(distribution)) = table.rows().next().map(|row| row.measure(index)) {
                let (columns, rows) = summary::buckets(&spelling::source(&aggregation.value_text), &distribution, utf8);
                writeln!(out)?;
                Grid { columns, ..grid }.draw(out, || rows.iter().cloned())?;
            }
        }
        Ok(())
    }

    fn paragraph(&mut self, table: &Table) -> io::Result<()> {
        writeln!(self.output())?;
        self.table(table)
    }
}

impl Consumer for Tables {
    fn run_starts(&mut self, start: &RunStart) -> io::Result<()> {
        self.text.run_starts(start)
    }

    fn begin(&mut self, firing: &Firing) -> io::Result<()> {
        self.text.begin(firing)
    }

    fn action(&mut self, firing: &Firing, action: Action) -> io::Result<()> {
        match action {
            Action::Printa(Printa { table, format: None, .. }) if table.rows().len() > 0 => self.paragraph(table),
            _ => self.text.action(firing, action),
        }
    }

    fn end(&mut self, firing: &Firing) -> io::Result<()> {
        self.text.end(firing)
    }

    fn message(&mut self, message: Message) -> io::Result<()> {
        self.text.message(message)
    }

    fn idle(&mut self) -> io::Result<()> {
        self.text.idle()
    }

    fn checkpoint(&mut self, results: Snapshot) -> io::Result<()> {
        self.finish(results)
    }

    fn finish(&mut self, results: Snapshot) -> io::Result<()> {
        results.unprinted().try_for_each(|table| self.paragraph(&table))?;
        self.idle()
    }
}
