//! The names that a JIT compiler gives its code in `/tmp/perf-PID.map`: lines of `START SIZE NAME`, in hexadecimal.
//!
//! The file grows while the process runs, and a later line replaces whatever it overlaps.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bstr::ByteSlice;

const BLOCK: usize = 64 << 10;
const MAX_FILE: u64 = 1 << 30;

#[derive(Default)]
pub struct PerfMap {
    /// How much of the file has been taken in.
    offset: u64,
    /// The end and the name of each function, by its start.
    functions: BTreeMap<u64, (u64, Arc<str>)>,
}

impl PerfMap {
    /// Takes in the lines that have been added.
    pub fn refresh(&mut self, file: &File) {
        let length = file.metadata().map_or(0, |metadata| metadata.len().min(MAX_FILE));
        if length < self.offset {
            *self = PerfMap::default();
        }
        while self.offset < length {
            let mut block = vec![0; BLOCK.min((length - self.offset) as usize)];
            let Ok(read) = file.read_at(&mut block, self.offset) else { return };
            // The last line may be half written. One that fills the block is skipped.
            let whole = block[..read].rfind_byte(b'\n').map(|end| end + 1);
            let Some(whole) = whole.or((read == BLOCK).then_some(read)) else { return };
            for line in block[..whole].lines() {
                self.add(&line.to_str_lossy());
            }
            self.offset += whole as u64;
        }
    }

    fn add(&mut self, line: &str) -> Option<()> {
        let hex = |text: &str| u64::from_str_radix(text.trim_start_matches("0x"), 16).ok();
        let (start, rest) = line.split_once(' ')?;
        let (size, name) = rest.split_once(' ')?;
        let start = hex(start)?;
        let end = start.checked_add(hex(size).filter(|&size| size > 0)?)?;
        while let Some((&old, _)) = self.functions.range(..end).next_back().filter(|(_, old)| old.0 > start) {
            self.functions.remove(&old);
        }
        self.functions.insert(start, (end, name.into()));
        Some(())
    }

    /// The start and the name of the function that holds `address`.
    pub fn function_at(&self, address: u64) -> Option<(u64, &Arc<str>)> {
        let (start, (end, name)) = self.functions.range(..=address).next_back()?;
        (address < *end).then_some((*start, name))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn later_lines_replace_earlier_ones_once_they_are_whole() {
        let (mut file, mut map) = (tempfile::tempfile().unwrap(), PerfMap::default());
        let mut name_after = |text: &str, address| {
            file.write_all(text.as_bytes()).unwrap();
            map.refresh(&file);
            map.function_at(address).map(|(_, name)| name.to_string())
        };
        assert_eq!(name_after("junk\n0x100 0x20 JS:*old a.js:1\r\n", 0x11f).unwrap(), "JS:*old a.js:1");
        assert_eq!(name_after("110 20 ne", 0x120), None);
        assert_eq!(name_after("w\n", 0x120).unwrap(), "new");
        assert_eq!(name_after("", 0x100), None);
    }
}
