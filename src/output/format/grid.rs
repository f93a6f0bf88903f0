//! Lays cells out in columns. comfy-table is given one batch of rows at a time, so memory does not grow with a table.

use std::io::{self, Write};
use std::iter::repeat_n;

use comfy_table::{Attribute, Cell, CellAlignment, Color, ColumnConstraint, LineStyle, Row, Table, TableStyle, Width};
use unicode_width::UnicodeWidthStr;

const BATCH: usize = 256;
/// Text is not squeezed below this to fit a terminal.
const NARROWEST: usize = 12;
/// Longer text wraps, so that one long key does not pad every row to its length.
const WIDEST: usize = 200;

/// What the place that a table is drawn on can show.
#[derive(Clone, Copy, Debug, Default)]
pub struct Look {
    /// The columns of the terminal, if there is one.
    pub width: Option<usize>,
    /// Whether to use bold and colour.
    pub color: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// The column shrinks when the terminal is narrow.
    Text,
    Number,
    /// The column is left out when the terminal is narrow.
    Picture,
}

pub(super) struct Grid {
    pub columns: Vec<(String, Kind)>,
    pub look: Look,
    pub utf8: bool,
    /// Whether text that does not fit is cut, and not wrapped.
    pub cuts: bool,
}

impl Grid {
    /// `rows` is called twice: to measure, and to draw. Cells hold no control character but newline.
    pub fn draw<I: Iterator<Item = Vec<String>>>(&self, out: &mut dyn Write, rows: impl Fn() -> I) -> io::Result<()> {
        let (widths, mut rows) = (self.widths(rows()), rows());
        self.batch(out, &widths, rows.by_ref().take(BATCH).collect(), true)?;
        let mut lines = String::new();
        loop {
            let batch: Vec<_> = rows.by_ref().take(BATCH).collect();
            lines.clear();
            if batch.is_empty() {
                return Ok(());
            } else if !self.look.color && batch.iter().all(|cells| self.pad(&mut lines, &widths, cells).is_some()) {
                out.write_all(lines.as_bytes())?;
            } else {
                self.batch(out, &widths, batch, false)?;
            }
        }
    }

    /// Appends a row that needs no wrapping. This is much faster than going through comfy-table.
    fn pad(&self, out: &mut String, widths: &[Option<usize>], cells: &[String]) -> Option<()> {
        for (index, (cell, kind, width)) in self.shown(widths, cells).enumerate() {
            let spare = width.checked_sub(cell.width()).filter(|_| !cell.contains('\n'))?;
            let before = if kind == Kind::Number { spare } else { 0 };
            out.extend(repeat_n(' ', gap(index) + before));
            out.push_str(cell);
            out.extend(repeat_n(' ', spare - before));
        }
        out.truncate(out.trim_end_matches(' ').len());
        out.push('\n');
        Some(())
    }

    fn batch(
        &self,
        out: &mut dyn Write,
        widths: &[Option<usize>],
        rows: Vec<Vec<String>>,
        has_header: bool,
    ) -> io::Result<()> {
        let rule = LineStyle::none().fill(if self.utf8 { '─' } else { '-' });
        let mut table = Table::new();
        table.load_style(TableStyle::new().header_separator(rule)).force_no_tty();
        table.set_truncation_indicator(if self.utf8 { "…" } else { "..." });
        if self.look.color {
            table.enforce_styling().style_text_only();
        }
        let headers = || self.shown(widths, &self.columns);
        if has_header {
            table.set_header(
                self.row(headers().map(|((title, _), ..)| Cell::new(title).add_attribute(Attribute::Bold))),
            );
        }
        for cells in rows {
            table.add_row(self.row(self.shown(widths, cells).map(|(text, kind, _)| match kind {
                Kind::Picture => Cell::new_owned(text).fg(Color::DarkCyan),
                _ => Cell::new_owned(text),
            })));
        }
        for (index, (column, (_, kind, width))) in table.column_iter_mut().zip(headers()).enumerate() {
            column.set_padding((gap(index) as u16, 0));
            column.set_constraint(ColumnConstraint::Absolute(Width::Fixed((gap(index) + width) as u16)));
            if kind == Kind::Number {
                column.set_cell_alignment(CellAlignment::Right);
            }
        }
        table.lines().try_for_each(|line| writeln!(out, "{}", line.trim_end()))
    }

    /// The items whose columns are not left out, with their kinds and widths.
    fn shown<T>(
        &self,
        widths: &[Option<usize>],
        items: impl IntoIterator<Item = T>,
    ) -> impl Iterator<Item = (T, Kind, usize)> {
        items
            .into_iter()
            .zip(&self.columns)
            .zip(widths)
            .filter_map(|((item, column), width)| Some((item, column.1, (*width)?)))
    }

    fn row(&self, cells: impl Iterator<Item = Cell>) -> Row {
        let mut row = Row::from(cells.collect::<Vec<_>>());
        if self.cuts {
            row.max_height(1);
        }
        row
    }

    /// The width of each column, or `None` if it is left out.
    fn widths(&self, rows: impl Iterator<Item = Vec<String>>) -> Vec<Option<usize>> {
        let mut widths = vec![1; self.columns.len()];
        for cells in std::iter::once(self.columns.iter().map(|column| column.0.clone()).collect()).chain(rows) {
            for (width, cell) in widths.iter_mut().zip(cells) {
                *width = cell.split('\n').map(str::width).fold(*width, usize::max).min(WIDEST);
            }
        }
        let room = self.look.width.unwrap_or(usize::MAX);
        let squeezed = |text: usize, pictures: bool| -> Vec<Option<usize>> {
            let width = |(&width, (_, kind)): (&usize, &(String, Kind))| match kind {
                Kind::Text => Some(width.min(text)),
                Kind::Number => Some(width),
                Kind::Picture => pictures.then_some(width),
            };
            widths.iter().zip(&self.columns).map(width).collect()
        };
        let fits = |widths: &Vec<Option<usize>>| {
            widths.iter().flatten().enumerate().map(|(index, width)| gap(index) + width).sum::<usize>() <= room
        };
        // A number that is cut short would read as another number, so whole columns are left out instead.
        let fewest = if self.cuts { 1 } else { widths.len() };
        let narrower = (fewest..=widths.len())
            .rev()
            .flat_map(|count| (NARROWEST..=WIDEST).rev().map(move |text| squeezed(text, false)[..count].to_vec()));
        [squeezed(WIDEST, true)].into_iter().chain(narrower).find(fits).unwrap_or_else(|| squeezed(NARROWEST, false))
    }
}

/// The space before a column.
fn gap(index: usize) -> usize {
    if index == 0 { 0 } else { 2 }
}
