//! `line` probes, whose function field is a source file and a line in it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use super::placing::{Spot, spots_among};
use crate::arch::code::Code;
use crate::elf::dwarf::{Compiler, Dwarf, Entry, Result, Row, Unit};

pub(super) const NAME: &str = "line";

/// The file and the line that a function field such as `server.c:1412` gives.
pub(super) fn parse(field: &str) -> Option<(&Path, u64)> {
    let (file, line) = field.rsplit_once(':')?;
    Some((Path::new(file.trim_start_matches("./")), line.parse().ok().filter(|&line| line > 0)?))
}

/// One place at which a line begins.
pub(super) struct Start {
    pub spot: Spot,
    pub function: Entry,
    /// `function`, or the inlined call that the line is a part of.
    pub owner: Entry,
    /// The path of the source file.
    pub path: String,
}

fn statements<'a>(unit: &'a Unit, files: &'a [u64]) -> Result<impl Iterator<Item = &'a Row>> {
    Ok(unit.rows()?.iter().filter(|row| row.is_statement && files.contains(&row.file)))
}

/// The nearest lines before and after `line` that have code, or `None` if there is no such file.
pub(super) fn neighbours(dwarf: &Dwarf, file: &Path, line: u64) -> Result<Option<Vec<u64>>> {
    let (units, mut lines) = (dwarf.units_of_file(file)?, BTreeSet::new());
    for (unit, files) in &units {
        lines.extend(statements(unit, files)?.map(|row| row.line).filter(|&line| line > 0));
    }
    let near = lines.range(..line).next_back().into_iter().chain(lines.range(line..).next());
    Ok((!units.is_empty()).then(|| near.copied().collect()))
}

/// The function or the inlined call whose text has the row's line. A statement that needs no instruction has its address
/// in the code of another, so the address alone does not tell.
fn owner(function: &Entry, calls: &[Entry], row: &Row) -> Result<Entry> {
    let name = function.unit.path(row.file);
    let name = name.as_deref().map(Path::new).and_then(Path::file_name);
    let mut best = (None, function);
    for candidate in [function].into_iter().chain(calls) {
        let (address, ranges) = (row.at.address, candidate.ranges()?);
        let has_code = ranges.iter().any(|range| range.contains(&address));
        if has_code || ranges.iter().any(|range| range.start == address || range.end == address) {
            let declared = candidate
                .declared_at()?
                .filter(|(path, line)| Path::new(path).file_name() == name && *line <= row.line);
            let rank = declared.map(|(_, line)| (line, has_code));
            best = if rank.is_some() && rank >= best.0 { (rank, candidate) } else { best };
        }
    }
    Ok(best.1.clone())
}

pub(super) fn starts(dwarf: &Arc<Dwarf>, code: &Code<'_>, file: &Path, line: u64) -> Result<Vec<Start>> {
    let mut starts = Vec::new();
    for (unit, files) in dwarf.units_of_file(file)? {
        let mut by_owner = BTreeMap::<_, (Entry, Entry, Vec<&Row>)>::new();
        let mut calls = BTreeMap::new();
        for row in statements(&unit, &files)?.filter(|row| row.line == line) {
            let Some(function) = dwarf.function_in(&unit, row.at.address)? else { continue };
            let calls = calls.entry(function.id()).or_insert_with(|| function.inlined_calls()).as_deref();
            let owner = owner(&function, calls.map_err(Clone::clone)?, row)?;
            by_owner.entry(owner.id()).or_insert((function, owner, Vec::new())).2.push(row);
        }
        // Of several statements on the line, the first stands for it.
        let column = by_owner.values().flat_map(|(.., rows)| rows).map(|row| row.column).min();
        for (function, owner, rows) in by_owner.into_values() {
            let spots = if unit.has_marks() {
                let first = rows.iter().filter(|row| Some(row.column) == column);
                marks(code, &unit, first.copied().collect())?
            } else {
                unmarked(code, &function, &owner, &rows)?
            };
            let path = unit.path(rows[0].file).unwrap_or_default();
            starts.extend(spots.into_iter().map(|spot| Start {
                spot,
                function: function.clone(),
                owner: owner.clone(),
                path: path.clone(),
            }));
        }
    }
    // Each unit that has an inline function may describe the one copy that the linker has kept.
    starts.sort_by_key(|start| start.spot.at);
    starts.dedup_by_key(|start| start.spot.at);
    Ok(starts)
}

/// Each of gcc's marks is one copy of the statement. All that a macro expands to has one place, though, so a mark that
/// follows the last with no other statement between them is a part of the same copy.
fn marks(code: &Code<'_>, unit: &Unit, rows: Vec<&Row>) -> Result<Vec<Spot>> {
    let mut spots = Vec::new();
    for (index, row) in rows.iter().enumerate() {
        let is_more = match index.checked_sub(1).map(|last| rows[last].at) {
            Some(last) => {
                let between = unit.rows_in(&(last.address..row.at.address + 1))?.iter();
                let mut between = between.filter(|it| it.is_statement && last < it.at && it.at < row.at);
                let is_reached = last.address == row.at.address || code.leads(last.address, row.at.address);
                between.next().is_none() && is_reached
            }
            None => false,
        };
        spots.extend((!is_more).then(|| Spot::marked(code, unit, row.at, &[])).transpose()?);
    }
    // gcc drops the marks of a branch that it has merged with another, and leaves no sign of that.
    spots.iter_mut().for_each(|spot| spot.is_doubtful = true);
    Ok(spots)
}

fn unmarked(code: &Code<'_>, function: &Entry, owner: &Entry, rows: &[&Row]) -> Result<Vec<Spot>> {
    let unit = &function.unit;
    let is_optimised = unit.compiler != Compiler::Gcc && function.is_optimised();
    let mut own = BTreeSet::new();
    for range in owner.ranges()?.iter().filter(|_| is_optimised) {
        let all = unit.rows_in(range)?;
        for (index, row) in
            all.iter().enumerate().filter(|(_, row)| (row.file, row.line) == (rows[0].file, rows[0].line))
        {
            let end = all.get(index + 1).map_or(range.end, |next| next.at.address);
            own.extend(code.instructions_in(&(row.at.address..end)));
        }
    }
    let mut spots = spots_among(code, unit, &rows.iter().map(|row| row.at.address).collect(), &own, is_optimised)?;
    spots.iter_mut().for_each(Spot::fire_in_loops);
    Ok(spots)
}

/// A path without its `..`s, since units may reach one header from different folders.
pub(super) fn normalised(path: &str) -> std::path::PathBuf {
    let mut plain = std::path::PathBuf::new();
    for part in Path::new(path).components() {
        if part != std::path::Component::ParentDir || !plain.pop() {
            plain.push(part);
        }
    }
    plain
}
