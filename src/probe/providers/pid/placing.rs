//! Chooses the points for a probe on a piece of source: an inlined call or a line.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::address::{FileAddress, Point, When};
use crate::arch::code::{Code, after_endbr};
use crate::elf::dwarf::{Moment, Result, Row, Unit};
use crate::probe::source::LAST_VIEW;

pub(super) struct Spot {
    pub at: Moment,
    /// A loop that begins here lies within the piece, or after it.
    skips_loop: bool,
    /// The compiler may have merged or copied the code without saying so.
    pub is_doubtful: bool,
}

fn row_at(unit: &Unit, address: FileAddress) -> Result<Option<&Row>> {
    Ok(unit.rows_in(&(FileAddress(0)..address + 1))?.last())
}

impl Spot {
    /// The spot of one of gcc's marks. `own` is the code of the piece that it begins.
    pub fn marked(code: &Code<'_>, unit: &Unit, at: Moment, own: &[Range<FileAddress>]) -> Result<Spot> {
        let later = unit.rows_in(&(at.address..at.address + 1))?.iter().filter(|row| row.at > at && row.is_statement);
        let line = unit.rows_in(&(at.address..at.address + 1))?.iter().find(|row| row.at == at).map(|row| row.line);
        let mut verdicts = Vec::new();
        for branch in code.branches_to(at.address) {
            // A loop's head is marked before its body, so a mark that comes before the head is outside the loop.
            let is_head = |head: &Row| {
                Some(head.line) != line && later.clone().any(|it| (it.file, it.line) == (head.file, head.line))
            };
            let is_later = own.is_empty() && row_at(unit, branch)?.is_some_and(is_head);
            verdicts.push(branch >= at.address && (is_later || own.iter().any(|range| range.contains(&branch))));
        }
        Ok(Spot { at, skips_loop: !verdicts.is_empty() && verdicts.iter().all(|&it| it), is_doubtful: false })
    }

    /// For a line, which runs again each time that a loop comes back to it.
    pub fn fire_in_loops(&mut self) {
        self.skips_loop = false;
    }

    /// Whether no statement comes before it at its address.
    pub fn is_first(&self) -> bool {
        [0, LAST_VIEW].contains(&self.at.view)
    }

    /// `None` unless an instruction begins there, whatever DWARF says.
    pub fn point(&self, code: &Code<'_>) -> Option<Point> {
        let when = if self.skips_loop { When::Entered } else { When::Reached };
        code.is_instruction(self.at.address).then(|| Point { address: after_endbr(code.elf, self.at.address), when })
    }
}

/// Where a piece begins if the compiler has left no marks. `starts` are the instructions at which it may, and `own` are all
/// of its instructions.
pub(super) fn spots_among(
    code: &Code<'_>,
    unit: &Unit,
    starts: &BTreeSet<FileAddress>,
    own: &BTreeSet<FileAddress>,
    is_optimised: bool,
) -> Result<Vec<Spot>> {
    let placed =
        |&address: &FileAddress| Ok((address, row_at(unit, address)?.map(|row| (row.file, row.line, row.column))));
    let placed = own.iter().filter(|_| is_optimised).map(placed).collect::<Result<Vec<_>>>()?;
    let copies = code.copies(placed.into_iter());
    let spot = |address| {
        let branches = code.branches_to(address);
        let is_own_loop = |branch: &FileAddress| *branch >= address && own.contains(branch);
        // A branch that ends an unrolled loop is the caller's, though it may test what the piece has computed.
        let skips_loop = copies.is_none() && !branches.is_empty() && branches.iter().all(is_own_loop);
        let is_doubtful = is_optimised && (copies.is_some() || code.leads(address, address));
        Spot { at: Moment { address, view: LAST_VIEW }, skips_loop, is_doubtful }
    };
    Ok(copies.clone().unwrap_or_else(|| code.ways_in(starts)).into_iter().map(spot).collect())
}
