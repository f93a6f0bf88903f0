//! The jumps by which a function comes back to its entry in a way that looks like a call: by a table, from another of its
//! parts, or by way of its `endbr64`. A direct jump from the main part needs no hook, since it is led past the entry's.

use std::ops::Range;
use std::rc::Rc;

use iced_x86::Instruction;

use super::{Code, Function, cold_owner, direct_target, passing};
use crate::address::{FileAddress, Point};

impl Code<'_> {
    /// Those jumps, for the function in `range` with this `entry`. To decode every function and read its tables would treble
    /// the cost of a wildcard, so one that `is_among_many` is first searched by its bytes.
    pub fn loops(&self, range: &Range<FileAddress>, entry: Point, is_among_many: bool) -> Vec<Point> {
        if self.is_go_at(range.start) || is_among_many && !self.may_loop(range, entry) {
            return Vec::new();
        }
        self.ways_back(&self.parts(range, &[]).0, entry)
    }

    /// The same, for a function whose `parts` are known.
    pub(super) fn ways_back(&self, parts: &[Rc<Function>], entry: Point) -> Vec<Point> {
        let Some(main) = parts.first().filter(|main| !self.is_go_at(main.range.start)) else { return Vec::new() };
        let range = &main.range;
        let leads_back = |part: &Rc<Function>, index: usize, jump: &Instruction| match direct_target(jump) {
            Some(to) => !jump.is_call_near() && passes_entry(range, entry, Some(FileAddress(jump.ip())), to),
            None => {
                jump.is_jmp_near_indirect()
                    && self.may_be_frameless(FileAddress(jump.ip()))
                    && self.is_dispatch(part, index)
                    && self.table_targets(part).iter().any(|&to| passes_entry(range, entry, None, to))
            }
        };
        let all = parts.iter().flat_map(|part| part.instructions.iter().enumerate().map(move |at| (part, at)));
        all.filter(|&(part, (index, jump))| leads_back(part, index, jump)).map(|(_, (_, jump))| passing(jump)).collect()
    }

    /// The stack is as the caller left it at the entry, and so at any jump that leads there. This rules out most tables that
    /// only seem to hold the entry because they were read past their end.
    fn may_be_frameless(&self, address: FileAddress) -> bool {
        self.frames.is_frameless_at(address) != Some(false)
    }

    /// Decodes only where the bytes look like such a jump. It misses one in a part that the main part has no direct jump to,
    /// unless the main part jumps by a table while it has no frame.
    fn may_loop(&self, range: &Range<FileAddress>, entry: Point) -> bool {
        let own = self.guess_jumps(range);
        let mut parts = Vec::<Range<FileAddress>>::new();
        for to in own.iter().filter_map(|&(_, to)| to).filter(|to| !range.contains(to) && self.elf.is_code(*to)) {
            let is_cold = || self.elf.symbol_at(to).is_none_or(|symbol| cold_owner(symbol.name).is_some());
            if !parts.iter().any(|part| part.contains(&to)) && is_cold() {
                parts.extend(self.bounds(to));
            }
        }
        let is_suspect = |&(from, to): &(FileAddress, Option<FileAddress>)| match to {
            Some(to) => passes_entry(range, entry, Some(from), to),
            None => self.may_be_frameless(from),
        };
        let is_real = |(from, to)| {
            let part = self.function_at(from)?;
            let index = part.index_of(FileAddress(part.holding(from)?.ip()))?;
            let jump = &part.instructions[index];
            let is_switch = || jump.is_jmp_near_indirect() && self.is_dispatch(&part, index);
            Some(direct_target(jump) == to && (to.is_some() || is_switch()))
        };
        let all = own.into_iter().chain(parts.iter().flat_map(|part| self.guess_jumps(part)));
        all.filter(is_suspect).any(|guess| is_real(guess) == Some(true))
    }

    /// The address of each byte in `range` that looks like the opcode of a jump, with the target if it is direct. An indirect
    /// one counts if it goes through a register or has an index.
    fn guess_jumps(&self, range: &Range<FileAddress>) -> Vec<(FileAddress, Option<FileAddress>)> {
        let (mut bytes, mut guesses) = (self.elf.bytes(range.start, range.end - range.start), Vec::new());
        let end = range.start + bytes.len() as u64;
        while let [_, rest @ ..] = bytes {
            let found = match *bytes {
                [0x70..=0x7f | 0xeb, distance, ..] => Some(Some(2 + distance as i8 as i64)),
                [0xe9, a, b, c, d, ..] => Some(Some(5 + i32::from_le_bytes([a, b, c, d]) as i64)),
                [0x0f, 0x80..=0x8f, a, b, c, d, ..] => Some(Some(6 + i32::from_le_bytes([a, b, c, d]) as i64)),
                [0xff, 0x24 | 0x64 | 0xa4 | 0xe0..=0xe7, ..] => Some(None),
                _ => None,
            };
            if let Some(distance) = found {
                let from = FileAddress(end.0 - bytes.len() as u64);
                guesses.push((from, distance.map(|distance| from + distance as u64)));
            }
            bytes = rest;
        }
        guesses
    }
}

/// Whether a jump `to` an address passes the hook at the `entry` of the function in `range`. A direct one comes `from` somewhere.
fn passes_entry(range: &Range<FileAddress>, entry: Point, from: Option<FileAddress>, to: FileAddress) -> bool {
    range.start <= to && to <= entry.address && (to != entry.address || from.is_none_or(|from| !range.contains(&from)))
}
