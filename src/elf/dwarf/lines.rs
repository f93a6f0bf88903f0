//! The table of lines.

use std::path::Path;
use std::sync::Arc;

use gimli::{ColumnType, Reader, UnitRef};

use super::{Bytes, Dwarf, Error, Position, Result, Unit};
use crate::address::FileAddress;

/// A point in the source's order of events. Statements that need no instruction share an address, and are told apart by
/// their *views*, which count the rows there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Moment {
    pub address: FileAddress,
    pub view: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Row {
    pub at: Moment,
    /// For [`Unit::path`].
    pub file: u64,
    pub line: u64,
    pub column: u64,
    pub is_statement: bool,
}

fn path(unit: UnitRef<'_, Bytes>, index: u64) -> Option<String> {
    let header = unit.line_program.as_ref()?.header();
    let (file, text) =
        (header.file(index)?, |value| Some(unit.attr_string(value).ok()?.to_string_lossy().ok()?.into()));
    let base: Option<String> = unit.comp_dir.as_ref().and_then(|it| Some(it.to_string_lossy().ok()?.into()));
    let folder: Option<String> = file.directory(header).filter(|_| file.directory_index() != 0).and_then(text);
    let name = text(file.path_name())?;
    Some(Path::new(&base.unwrap_or_default()).join(folder.unwrap_or_default()).join(name).to_str()?.into())
}

/// The numbers of the unit's files whose paths end with `wanted`.
fn files(unit: UnitRef<'_, Bytes>, wanted: &Path) -> Vec<u64> {
    let count = unit.line_program.as_ref().map_or(0, |program| program.header().file_names().len() as u64);
    (0..=count).filter(|&index| path(unit, index).is_some_and(|path| Path::new(&path).ends_with(wanted))).collect()
}

impl Unit {
    /// The path of the source file with this number.
    pub fn path(&self, index: u64) -> Option<String> {
        path(self.with_lines(), index)
    }

    /// The rows, in the order of their addresses.
    pub fn rows(&self) -> Result<&[Row]> {
        let read = || {
            let Some(program) = self.with_lines().line_program.clone() else { return Ok(Vec::new()) };
            let (mut table, mut rows, mut last) = (Vec::new(), program.rows(), None::<Moment>);
            // The linker leaves the rows of code that it has discarded, counting from 0.
            let mut is_discarded = false;
            while let Some((_, row)) = rows.next_row()? {
                let address = FileAddress(row.address());
                is_discarded = if last.is_none() { address.0 == 0 } else { is_discarded };
                let at = Moment { address, view: last.filter(|it| it.address == address).map_or(0, |it| it.view + 1) };
                last = Some(at).filter(|_| !row.end_sequence());
                if !row.end_sequence() && !is_discarded {
                    let column = if let ColumnType::Column(column) = row.column() { column.get() } else { 0 };
                    let (file, line) = (row.file_index(), row.line().map_or(0, u64::from));
                    table.push(Row { at, file, line, column, is_statement: row.is_stmt() });
                }
            }
            table.sort_by_key(|row| row.at);
            Ok(table)
        };
        self.rows.get_or_init(read).as_deref().map_err(Error::clone)
    }

    /// The rows from `range.start` up to `range.end`.
    pub fn rows_in(&self, range: &std::ops::Range<FileAddress>) -> Result<&[Row]> {
        let rows = self.rows()?;
        let rows = &rows[rows.partition_point(|row| row.at.address < range.start)..];
        Ok(&rows[..rows.partition_point(|row| row.at.address < range.end)])
    }
}

impl Dwarf {
    /// The units that have a source file whose path ends with `wanted`, each with its numbers for such files.
    pub fn units_of_file(&self, wanted: &Path) -> Result<Vec<(Arc<Unit>, Vec<u64>)>> {
        let mut found = Vec::new();
        for header in self.headers(false)? {
            let numbers = files(self.sections.unit(header.clone())?.unit_ref(&self.sections), wanted);
            if !numbers.is_empty() {
                found.push((self.unit(Position { is_shared: false, offset: header.offset().0 })?, numbers));
            }
        }
        Ok(found)
    }
}
