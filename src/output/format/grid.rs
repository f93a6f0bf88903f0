//! Lays cells out in columns. comfy-table is given one batch of rows at a time, so memory does not grow with a table.

use std::io::{self, Write};

use comfy_table::{Attribute, Cell, CellAlignment, Color, ColumnConstraint, LineStyle, Row, Table, TableStyle, Width};
use unicode_width::UnicodeWidthStr;

const BATCH: usize = 256;
const GAP: u16 = 2;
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
    /// Gives way when the terminal is narrow.
    Text,
    Number,
    /// Left out when the terminal is narrow.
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
        let widths = self.widths(rows());
        let shown = || self.columns.iter().zip(&widths).filter_map(|(column, width)| Some((column, (*width)?)));
        let rule = LineStyle::none().fill(if self.utf8 { '─' } else { '-' });
        let (mut rows, mut is_first) = (rows().peekable(), true);
        while is_first || rows.peek().is_some() {
            let mut table = Table::new();
            table.load_style(TableStyle::new().header_separator(rule)).force_no_tty();
            table.set_truncation_indicator(if self.utf8 { "…" } else { "..." });
            if self.look.color {
                table.enforce_styling().style_text_only();
            }
            if std::mem::take(&mut is_first) {
                table.set_header(
                    self.row(shown().map(|((title, _), _)| Cell::new(title).add_attribute(Attribute::Bold))),
                );
            }
            for cells in rows.by_ref().take(BATCH) {
                let cells = cells.into_iter().zip(&self.columns).zip(&widths).filter(|(_, width)| width.is_some());
                table.add_row(self.row(cells.map(|((text, (_, kind)), _)| match kind {
                    Kind::Picture => Cell::new_owned(text).fg(Color::DarkCyan),
                    _ => Cell::new_owned(text),
                })));
            }
            for (index, (column, ((_, kind), width))) in table.column_iter_mut().zip(shown()).enumerate() {
                let gap = if index == 0 { 0 } else { GAP };
                column
                    .set_padding((gap, 0))
                    .set_constraint(ColumnConstraint::Absolute(Width::Fixed(width as u16 + gap)));
                if *kind == Kind::Number {
                    column.set_cell_alignment(CellAlignment::Right);
                }
            }
            table.lines().try_for_each(|line| writeln!(out, "{}", line.trim_end()))?;
        }
        Ok(())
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
            widths.iter().flatten().map(|width| width + usize::from(GAP)).sum::<usize>()
                <= room.saturating_add(GAP.into())
        };
        let narrower = (NARROWEST..=WIDEST).rev().map(|text| squeezed(text, false));
        [squeezed(WIDEST, true)].into_iter().chain(narrower).find(fits).unwrap_or_else(|| squeezed(NARROWEST, false))
    }
}
