//! Inflates a zlib section only as far as it is read.

use std::fs::File;
use std::os::unix::fs::FileExt;

use zlib_rs::{Inflate, InflateFlush};

const INPUT: usize = 64 << 10;
const WINDOW_BITS: u8 = 15;

pub(super) struct Inflater {
    state: Inflate,
    /// The part of the file that is still to be read.
    rest: std::ops::Range<u64>,
    input: Vec<u8>,
    used: usize,
}

impl Inflater {
    pub fn new(stored: std::ops::Range<u64>) -> Inflater {
        Inflater { state: Inflate::new(true, WINDOW_BITS), rest: stored, input: Vec::new(), used: 0 }
    }

    /// How many bytes it has given.
    pub fn position(&self) -> usize {
        self.state.total_out() as usize
    }

    /// Fills `output` with the next bytes, unless the section is damaged.
    pub fn fill(&mut self, file: &File, mut output: &mut [u8]) -> Option<()> {
        while !output.is_empty() {
            if self.used == self.input.len() {
                self.input.resize(INPUT.min((self.rest.end - self.rest.start) as usize), 0);
                file.read_exact_at(&mut self.input, self.rest.start).ok()?;
                (self.rest.start, self.used) = (self.rest.start + self.input.len() as u64, 0);
            }
            let before = (self.state.total_in(), self.state.total_out());
            self.state.decompress(&self.input[self.used..], output, InflateFlush::NoFlush).ok()?;
            let (taken, given) = (self.state.total_in() - before.0, self.state.total_out() - before.1);
            (self.used, output) = (self.used + taken as usize, &mut output[given as usize..]);
            (taken + given > 0).then_some(())?;
        }
        Some(())
    }
}
