//! The JVM's list of its `JavaThread`s, the oldest first. It is replaced and freed whenever a thread starts or ends.

use super::tables::{Field, Tables};
use crate::unwind::Reader;

const MAX_THREADS: u64 = 1 << 17;
const MOST_READINGS: usize = 64;

#[derive(Clone, Copy)]
pub struct List {
    current: Field,
    length: Field,
    items: Field,
}

impl List {
    pub fn new(tables: &Tables) -> Option<List> {
        Some(List {
            current: tables.field("ThreadsSMRSupport::_java_thread_list")?,
            length: tables.field("ThreadsList::_length")?,
            items: tables.field("ThreadsList::_threads")?,
        })
    }

    /// The address and the number of its items.
    fn extent(self, reader: &Reader) -> Option<(u64, u64)> {
        let list = self.current.get(reader)?;
        self.items.of(list, reader).zip(self.length.of(list, reader).filter(|&length| length <= MAX_THREADS))
    }

    pub fn item(self, index: u64, reader: &Reader) -> Option<u64> {
        let (items, _) = self.extent(reader).filter(|&(_, length)| index < length)?;
        reader.pointer(items, index * 8)
    }

    fn read(self, reader: &Reader) -> Vec<u64> {
        let bytes = self.extent(reader).and_then(|(items, length)| reader.bytes(items, 8 * length)).unwrap_or_default();
        bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect()
    }

    /// Reads it until two readings agree. Any but the last may be of a list that was being freed, so a thread is absent
    /// only if none has it.
    pub fn readings<'a>(self, reader: &'a Reader) -> impl Iterator<Item = Vec<u64>> + use<'a> {
        let mut before = Vec::new();
        (0..MOST_READINGS)
            .map(move |index| if index == 0 { self.read(reader) } else { self.read(&reader.afresh()) })
            .filter(|listed| !listed.is_empty())
            .take_while(move |listed| *listed != std::mem::replace(&mut before, listed.clone()))
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;
    use crate::unwind::Memory;

    /// One page, which holds the next of these lists at each read.
    struct Changing(Cell<&'static [&'static [u64]]>);

    impl Memory for Changing {
        fn read(&self, _: u64, buffer: &mut [u8]) -> usize {
            let (items, rest) = self.0.get().split_first().unwrap();
            self.0.set(rest);
            let words = [&[8, items.len() as u64, 24], *items].concat();
            buffer[..8 * words.len()].copy_from_slice(object::pod::bytes_of_slice(&words));
            buffer.len()
        }
    }

    #[test]
    fn a_list_that_is_freed_as_it_is_read_is_read_again() {
        let list = List { current: Field::pointer(0), length: Field::pointer(0), items: Field::pointer(8) };
        let memory = Changing(Cell::new(&[&[], &[], &[0xdead, 2], &[1, 2, 3], &[1, 2, 3]]));
        assert_eq!(Vec::from_iter(list.readings(&Reader::new(&memory))), [vec![0xdead, 2], vec![1, 2, 3]]);
    }
}
