//! Keeps the records of `END` until all runs have been read, so that a `printa` there shows the sum of all of them.

use super::player::Fired;
use super::table::Table;
use super::totals;
use crate::output::RunStart;

pub(super) enum Content {
    /// A `record` line, and its text if it holds nothing but constants, as a heading does.
    Record {
        line: String,
        heading: Option<String>,
    },
    Printa(Table),
}

/// One line of `END`'s records.
pub(super) struct Piece {
    pub start: RunStart<'static>,
    pub fired: Fired,
    pub content: Content,
    /// The clause, and how many of its lines came before this one.
    place: (u32, usize),
}

#[derive(Default)]
pub(super) struct Endings {
    /// The pieces of the earlier runs.
    pieces: Vec<Piece>,
    run: Vec<Piece>,
}

fn are_alike(ours: &Table, theirs: &Table) -> bool {
    let ids = |table: &Table| table.columns.iter().map(|it| it.aggregation.description.id).collect::<Vec<_>>();
    ours.format == theirs.format && ids(ours) == ids(theirs)
}

impl Endings {
    pub fn push(&mut self, start: RunStart<'static>, fired: Fired, content: Content) {
        let place = (fired.clause, self.run.iter().filter(|piece| piece.place.0 == fired.clause).count());
        self.run.push(Piece { start, fired, content, place });
    }

    /// Adds the run's tables to the same tables of earlier runs. What else it printed goes beside what they printed at
    /// that place, except that a heading is not repeated. A run that shares no table with them simply follows them.
    pub fn end_run(&mut self) {
        let repeats = |old: &Piece, new: &Piece| {
            old.place == new.place
                && match (&old.content, &new.content) {
                    (Content::Printa(ours), Content::Printa(theirs)) => are_alike(ours, theirs),
                    (Content::Record { heading: Some(ours), .. }, Content::Record { heading: Some(theirs), .. }) => {
                        ours == theirs
                    }
                    _ => false,
                }
        };
        let mut tables = self.run.iter().filter(|new| matches!(new.content, Content::Printa(_)));
        if !tables.any(|new| self.pieces.iter().any(|old| repeats(old, new))) {
            return self.pieces.append(&mut self.run);
        }
        for new in self.run.drain(..) {
            match (self.pieces.iter_mut().find(|old| repeats(old, &new)).map(|old| &mut old.content), new) {
                (Some(Content::Printa(sum)), Piece { content: Content::Printa(table), .. }) => {
                    for (sum, column) in sum.columns.iter_mut().zip(table.columns) {
                        // This can fail only for version 1, whose records are not kept here.
                        let _ = totals::add(&mut sum.aggregation, column.aggregation);
                    }
                }
                (Some(_), _) => {}
                (None, new) => {
                    let after = self.pieces.iter().rposition(|old| old.place <= new.place).map_or(0, |at| at + 1);
                    self.pieces.insert(after, new);
                }
            }
        }
    }

    pub fn take(&mut self) -> Vec<Piece> {
        std::mem::take(&mut self.pieces)
    }
}
