//! A code object's table of exception handlers and its table of source locations. Positions count code units.

use crate::list::List;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Handler {
    pub start: u32,
    pub length: u32,
    pub target: u32,
    /// The depth of the stack, times two, plus one if the offset of the failed instruction is pushed.
    pub stack: u32,
}

impl Handler {
    pub fn covers(&self, position: u32) -> bool {
        position.wrapping_sub(self.start) < self.length
    }

    /// Each number has six bits to a byte, highest first. Bit 6 says that more follow, and bit 7 begins an entry.
    pub fn write(self, table: &mut List<u8>) -> Option<()> {
        let mut mark = 0x80;
        for number in [self.start, self.length, self.target, self.stack] {
            for shift in [24, 18, 12, 6].into_iter().filter(|shift| number >> shift != 0) {
                table.push((number >> shift & 63) as u8 | 0x40 | core::mem::take(&mut mark))?;
            }
            table.push((number & 63) as u8 | core::mem::take(&mut mark))?;
        }
        Some(())
    }
}

pub fn handlers(table: &[u8]) -> impl Iterator<Item = Handler> {
    let mut bytes = table.iter();
    let mut number = move || {
        let mut value = 0u32;
        loop {
            let byte = bytes.next()?;
            value = value << 6 | u32::from(byte & 63);
            if byte & 0x40 == 0 {
                return Some(value);
            }
        }
    };
    core::iter::from_fn(move || {
        Some(Handler { start: number()?, length: number()?, target: number()?, stack: number()? })
    })
}

/// Where an instruction came from. The line counts from the code's first, and a column of 0 is unknown.
#[derive(Clone, Copy)]
pub struct Location {
    line: i32,
    more_lines: u32,
    columns: [u32; 2],
}

/// Six bits to a byte, lowest first, with bit 6 set on all but the last.
fn read_number(bytes: &mut core::slice::Iter<u8>) -> Option<u32> {
    let mut value = 0;
    for shift in [0, 6, 12, 18, 24, 30] {
        let byte = bytes.next()?;
        value |= u32::from(byte & 63) << shift;
        if byte & 0x40 == 0 {
            break;
        }
    }
    Some(value)
}

fn write_number(mut value: u32, table: &mut List<u8>) -> Option<()> {
    while value >= 64 {
        table.push((value & 63) as u8 | 0x40)?;
        value >>= 6;
    }
    table.push(value as u8)
}

/// The location of each code unit.
pub fn locations(table: &[u8]) -> Option<List<Option<Location>>> {
    let (mut all, mut bytes, mut line) = (List::new(), table.iter(), 0i32);
    while let Some(&head) = bytes.next() {
        let signed = |value: u32| if value & 1 == 0 { (value >> 1) as i32 } else { -((value >> 1) as i32) };
        let column = |byte: &u8| u32::from(*byte) + 1;
        let entry = match head >> 3 & 15 {
            15 => None,
            14 => {
                let mut number = || read_number(&mut bytes);
                Some((signed(number()?), number()?, [number()?, number()?]))
            }
            13 => Some((signed(read_number(&mut bytes)?), 0, [0; 2])),
            form @ 10.. => Some((i32::from(form - 10), 0, [column(bytes.next()?), column(bytes.next()?)])),
            form => {
                let byte = bytes.next()?;
                let start = column(&(form << 3 | byte >> 4 & 7));
                Some((0, 0, [start, start + u32::from(byte & 15)]))
            }
        };
        line = line.wrapping_add(entry.map_or(0, |entry| entry.0));
        let location = entry.map(|(_, more_lines, columns)| Location { line, more_lines, columns });
        (0..=head & 7).try_for_each(|_| all.push(location))?;
    }
    Some(all)
}

/// Adds `units` code units to a table whose last entry is on `line`.
pub fn write_location(location: Option<Location>, mut units: u32, line: &mut i32, table: &mut List<u8>) -> Option<()> {
    while units > 0 {
        let covered = units.min(8);
        table.push(0x80 | if location.is_some() { 14 << 3 } else { 15 << 3 } | (covered - 1) as u8)?;
        if let Some(Location { line: next, more_lines, columns: [start, end] }) = location {
            let change = next.wrapping_sub(core::mem::replace(line, next));
            let change = change.unsigned_abs() << 1 | u32::from(change < 0);
            [change, more_lines, start, end].into_iter().try_for_each(|number| write_number(number, table))?;
        }
        units -= covered;
    }
    Some(())
}
