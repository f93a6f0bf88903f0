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

const CALL: u8 = 0xe8;
const JUMP: u8 = 0xe9;
/// The first byte of a conditional jump with a 32-bit displacement, whose second is `0x80` to `0x8f`.
const ESCAPE: u8 = 0x0f;
const SHORT_REACH: u64 = 130;

/// What may lead into the functions of interest. Each list is in the order of its targets.
pub(super) struct Inbound<'a> {
    elf: &'a Elf,
    functions: &'a [Range<FileAddress>],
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
        let mut guesses = Vec::new();
        elf.scan_code(5, |start, block| {
            for at in memchr::memchr3_iter(CALL, JUMP, ESCAPE, block) {
                let (displacement, end) = match block[at..] {
                    [CALL | JUMP, a, b, c, d, ..] => ([a, b, c, d], at + 5),
                    [ESCAPE, 0x80..=0x8f, a, b, c, d, ..] => ([a, b, c, d], at + 6),
                    _ => continue,
                };
                let (source, target) =
                    (start + at as u64, start + end as u64 + i32::from_le_bytes(displacement) as u64);
                if is_near(functions, target) {
                    guesses.push((target, source));
                }
            }
        });
        guesses.sort_unstable();
        Self { elf, functions, guesses, labels: near(functions, elf.labels()), pointers: OnceCell::new() }
    }

    /// The addresses in `range` that have a symbol.
    pub fn labels(&self, range: &Range<FileAddress>) -> &[FileAddress] {
        within(&self.labels, range, |&address| address)
    }

    /// The addresses in `range` that relocated data points at.
    pub fn pointers(&self, range: &Range<FileAddress>) -> &[FileAddress] {
        let all = || near(self.functions, self.elf.code_pointers().iter().map(|&(_, target)| target));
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
    let index = function.instructions.partition_point(|instruction| instruction.next_ip() <= source.0);
    let Some(instruction) = function.instructions.get(index) else { return Some(Branch { target, relative: None }) };
    let is_jump = !instruction.is_call_near();
    (direct_target(instruction) == Some(target)).then(|| Branch { target, relative: is_jump.then_some(function) })
}

fn is_near(functions: &[Range<FileAddress>], address: FileAddress) -> bool {
    let index = functions.partition_point(|range| range.end.0.saturating_add(MOST_PADDING) <= address.0);
    index < functions.len() && functions[index].start.0.saturating_sub(MOST_PADDING) <= address.0
}

fn near(functions: &[Range<FileAddress>], addresses: impl Iterator<Item = FileAddress>) -> Vec<FileAddress> {
    let mut near: Vec<_> = addresses.filter(|&address| is_near(functions, address)).collect();
    near.sort_unstable();
    near
}

fn within<'a, T>(sorted: &'a [T], range: &Range<FileAddress>, key: impl Fn(&T) -> FileAddress) -> &'a [T] {
    let rest = &sorted[sorted.partition_point(|item| key(item) < range.start)..];
    &rest[..rest.partition_point(|item| key(item) < range.end)]
}
