//! Chooses the points for a probe on a piece of source: an inlined call or a line.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::address::{FileAddress, Point, When};
use crate::arch::code::{Code, after_endbr};
use crate::elf::dwarf::{Moment, Result, Row, Unit};
use crate::probe::source::LAST_VIEW;

pub(super) struct Spot {
    pub at: Moment,
    /// The branches that lead here come from within the piece, or go past it.
    skips_branches: bool,
    /// The compiler may have merged or copied the code without saying so.
    pub is_doubtful: bool,
}

fn row_at(unit: &Unit, address: FileAddress) -> Result<Option<&Row>> {
    Ok(unit.rows_in(&(FileAddress(0)..address + 1))?.last())
}

impl Spot {
    /// The spot of one of gcc's marks. `own` is the code of the inlined call that it begins, and is empty for a line.
    ///
    /// Where branches lead to the address, a mark may lie before their label or after it, and DWARF does not say which. So
    /// that is judged from the statements that follow it there.
    pub fn marked(code: &Code<'_>, unit: &Unit, at: Moment, own: &[Range<FileAddress>]) -> Result<Spot> {
        let (rows, branches) = (unit.rows_in(&(at.address..at.address + 1))?, code.branches_to(at.address));
        let is_own = |address: &FileAddress| own.iter().any(|range| range.contains(address));
        let Some(mark) =
            rows.iter().find(|row| row.at == at).filter(|_| !branches.is_empty() && code.falls_into(at.address))
        else {
            let skips_branches = !branches.is_empty() && branches.iter().all(|it| *it >= at.address && is_own(it));
            return Ok(Spot {
                at,
                skips_branches: skips_branches && code.starts_function(at.address),
                is_doubtful: false,
            });
        };
        let later = || {
            rows.iter().filter(|row| row.at > at && row.is_statement && row.file == mark.file && row.line != mark.line)
        };
        // A statement that is indented less comes after the end of the block, and a loop's head comes before its body.
        let ends_block = own.is_empty() && later().any(|row| row.line > mark.line && row.column < mark.column);
        let mut is_before_loop = true;
        for branch in &branches {
            let is_head = |head: &Row| own.is_empty() && later().any(|row| row.line == head.line);
            is_before_loop &= *branch >= at.address && (is_own(branch) || row_at(unit, *branch)?.is_some_and(is_head));
        }
        Ok(Spot { at, skips_branches: ends_block || is_before_loop, is_doubtful: !is_own(&at.address) })
    }

    /// For a line, which runs again each time that a loop comes back to it.
    pub fn fire_in_loops(&mut self) {
        self.skips_branches = false;
    }

    /// Whether no statement comes before it at its address.
    pub fn is_first(&self) -> bool {
        [0, LAST_VIEW].contains(&self.at.view)
    }

    /// `None` unless an instruction begins there, whatever DWARF says.
    pub fn point(&self, code: &Code<'_>) -> Option<Point> {
        let when = if self.skips_branches { When::Entered } else { When::Reached };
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
        let skips_branches = copies.is_none() && !branches.is_empty() && branches.iter().all(is_own_loop);
        Spot { at: Moment { address, view: LAST_VIEW }, skips_branches, is_doubtful: is_optimised }
    };
    Ok(copies.clone().unwrap_or_else(|| code.ways_in(starts)).into_iter().map(spot).collect())
}
