//! Finds the ways into a function from the rest of its file, without decoding the file.
//!
//! Every byte that could start a direct jump or call is taken for one. The few of these guesses that land in a function
//! of interest are then checked by decoding the function that they come from.

use std::cell::OnceCell;
use std::ops::Range;
use std::rc::Rc;

use super::body::MOST_PADDING;
use crate::probe::x86::{Code, Function, direct_target};
use crate::probe::{Elf, FileAddress};

/// The opcode of a jump with a 32-bit displacement. A call's differs in the lowest bit.
const JUMP: u8 = 0xe9;
/// The first byte of a conditional jump with a 32-bit displacement, whose second is `0x80` to `0x8f`.
const ESCAPE: u8 = 0x0f;
const SHORT_REACH: u64 = 130;
const STRIDE: usize = 64;
/// A stride, and the rest of a branch that starts at its last byte.
const WINDOW: usize = STRIDE + 8;

/// What may lead into the functions of interest. Each list is in the order of its targets.
pub(super) struct Inbound<'a> {
    elf: &'a Elf,
    interest: Interest<'a>,
    /// The target and the opcode's address, for what looks like a branch with a 32-bit displacement.
    guesses: Vec<(FileAddress, FileAddress)>,
    labels: Vec<FileAddress>,
    pointers: OnceCell<Vec<FileAddress>>,
}

/// A direct branch from another function.
pub(super) struct Branch {
    pub target: FileAddress,
    /// The function that jumps, if it may be another part of the same one.
    pub relative: Option<Rc<Function>>,
}

impl<'a> Inbound<'a> {
    /// `functions` are in order and do not overlap.
    pub fn scan(elf: &'a Elf, functions: &'a [Range<FileAddress>]) -> Self {
        let interest = Interest::new(functions);
        let mut guesses = Vec::new();
        elf.scan_code(WINDOW - STRIDE, |start, block| {
            for offset in (0..block.len() - (WINDOW - STRIDE)).step_by(STRIDE) {
                let window = block[offset..].first_chunk().expect("blocks are whole strides and an overlap");
                let mut opcodes = opcodes(window);
                while opcodes != 0 {
                    let bit = opcodes.trailing_zeros() as usize;
                    opcodes &= opcodes - 1;
                    let at = bit % 8 * 8 + bit / 8;
                    let end = at + 5 + usize::from(window[at] == ESCAPE);
                    let displacement = [window[end - 4], window[end - 3], window[end - 2], window[end - 1]];
                    let target = start + ((offset + end) as u64).wrapping_add(i32::from_le_bytes(displacement) as u64);
                    if interest.has(target) {
                        guesses.push((target, start + (offset + at) as u64));
                    }
                }
            }
        });
        guesses.sort_unstable();
        Self { elf, guesses, labels: interest.among(elf.labels()), interest, pointers: OnceCell::new() }
    }

    /// The addresses in `range` that have a symbol.
    pub fn labels(&self, range: &Range<FileAddress>) -> &[FileAddress] {
        within(&self.labels, range, |&address| address)
    }

    /// The addresses in `range` that relocated data points at.
    pub fn pointers(&self, range: &Range<FileAddress>) -> &[FileAddress] {
        let all = || self.interest.among(self.elf.code_pointers().iter().map(|&(_, target)| target));
        within(self.pointers.get_or_init(all), range, |&address| address)
    }

    /// The branches from outside `function` into `range`, which is the function with its padding.
    pub fn branches(&self, code: &Code<'_>, function: &Function, range: &Range<FileAddress>) -> Vec<Branch> {
        let before = FileAddress(range.start.0.saturating_sub(SHORT_REACH));
        let before = self.elf.segment_at(range.start).map_or(before, |segment| before.max(segment.address));
        let short = [before..function.range.start, function.range.end..range.end + SHORT_REACH].into_iter();
        let short = short.flat_map(|around| self.short_guesses(around)).filter(|(target, _)| range.contains(target));
        (within(&self.guesses, range, |&(target, _)| target).iter().copied().chain(short))
            .filter(|(_, source)| !function.range.contains(source))
            // The start is an entry anyway, so its many callers are of no interest; a cold part is entered by `jcc`.
            .filter(|&(target, source)| target != function.range.start || self.elf.bytes(source, 1) == [ESCAPE])
            .filter_map(|(target, source)| check(code, target, source))
            .collect()
    }

    fn short_guesses(&self, range: Range<FileAddress>) -> impl Iterator<Item = (FileAddress, FileAddress)> {
        let pairs = self.elf.bytes(range.start, range.end - range.start).windows(2).zip(0..);
        let branches = pairs.filter(|(pair, _)| matches!(pair[0], 0x70..=0x7f | 0xe0..=0xe3 | 0xeb));
        branches.map(move |(pair, at)| (range.start + at + 2 + pair[1] as i8 as u64, range.start + at))
    }
}

/// The branch whose opcode is at `source`, unless decoding proves that there is none.
fn check(code: &Code<'_>, target: FileAddress, source: FileAddress) -> Option<Branch> {
    let function = code.function_at(source)?;
    let Some(instruction) = function.holding(source) else { return Some(Branch { target, relative: None }) };
    let is_jump = !instruction.is_call_near();
    (direct_target(instruction) == Some(target)).then(|| Branch { target, relative: is_jump.then_some(function) })
}

/// The bytes of a stride that could be the opcode of a branch with a 32-bit displacement: bit `8 * j + i` stands for
/// byte `j` of word `i`. A JVM has half a million of them, too close together for `memchr` to pay.
fn opcodes(window: &[u8; WINDOW]) -> u64 {
    // With no branch, this loop is vectorised.
    let mut marks = [0; STRIDE];
    for at in 0..STRIDE {
        let is_conditional = (window[at] == ESCAPE) & (window[at + 1] & 0xf0 == 0x80);
        marks[at] = u8::from((window[at] | 1 == JUMP) | is_conditional);
    }
    let words = marks.as_chunks().0.iter().enumerate();
    words.fold(0, |found, (index, word)| found | u64::from_le_bytes(*word) << index)
}

/// The functions being planned, with their padding.
struct Interest<'a> {
    functions: &'a [Range<FileAddress>],
    /// Whether any of them touches a granule with this number, modulo the length. It spares most searches.
    granules: Box<[bool; 1 << 16]>,
}

impl<'a> Interest<'a> {
    const GRANULE: u64 = 256;

    fn new(functions: &'a [Range<FileAddress>]) -> Self {
        let mut granules = Box::new([false; 1 << 16]);
        for range in functions {
            let (start, end) = (range.start.0.saturating_sub(MOST_PADDING), range.end.0.saturating_add(MOST_PADDING));
            for granule in (start / Self::GRANULE..=end / Self::GRANULE).take(granules.len()) {
                granules[usize::from(granule as u16)] = true;
            }
        }
        Self { functions, granules }
    }

    #[inline(always)]
    fn has(&self, address: FileAddress) -> bool {
        self.granules[(address.0 / Self::GRANULE) as u16 as usize] && {
            let next = self.functions.partition_point(|range| range.end.0.saturating_add(MOST_PADDING) <= address.0);
            self.functions.get(next).is_some_and(|range| range.start.0.saturating_sub(MOST_PADDING) <= address.0)
        }
    }

    fn among(&self, addresses: impl Iterator<Item = FileAddress>) -> Vec<FileAddress> {
        let mut kept: Vec<_> = addresses.filter(|&address| self.has(address)).collect();
        kept.sort_unstable();
        kept
    }
}

fn within<'a, T>(sorted: &'a [T], range: &Range<FileAddress>, key: impl Fn(&T) -> FileAddress) -> &'a [T] {
    let rest = &sorted[sorted.partition_point(|item| key(item) < range.start)..];
    &rest[..rest.partition_point(|item| key(item) < range.end)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn opcodes_are_found_at_every_byte() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let window =
                [(); WINDOW].map(|()| random.choice([0xe8, 0xe9, 0xea, 0x0f, 0x8f, 0x80, 0x90, 0, 0xff]).unwrap());
            let is_branch = |at: &usize| matches!(window[*at..], [0xe8 | 0xe9, ..] | [0x0f, 0x80..=0x8f, ..]);
            let expected: u64 = (0..STRIDE).filter(is_branch).map(|at| 1 << (at % 8 * 8 + at / 8)).sum();
            assert_eq!(opcodes(&window), expected);
        }
    }
}
