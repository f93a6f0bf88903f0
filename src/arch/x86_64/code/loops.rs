//! The jumps by which a function comes back to its entry in a way that looks like a call: by a table, from another of its
//! parts, or by way of its `endbr64`. A direct jump from the main part needs no hook, since it is led past the entry's.

use std::ops::Range;
use std::rc::Rc;

use iced_x86::Instruction;

use super::indirect::MOST_PARTS;
use super::{Code, Function, cold_owner, direct_target, passing};
use crate::address::{FileAddress, Point};

/// The address of a byte that looks like the opcode of a jump, with the target if it is direct.
type Guess = (FileAddress, Option<FileAddress>);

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

    /// Decodes only where the bytes look like such a jump, or like a `switch`, which may be the only way to a part.
    fn may_loop(&self, range: &Range<FileAddress>, entry: Point) -> bool {
        let leads_back = |&(from, to): &Guess| {
            let is_suspect =
                to.map_or_else(|| self.may_be_frameless(from), |to| passes_entry(range, entry, Some(from), to));
            is_suspect && self.is_real(from, to)
        };
        let (own, mut parts) = (self.guess_jumps(range), Vec::new());
        for to in own.iter().filter_map(|&(_, to)| to).filter(|to| !range.contains(to)) {
            self.add_part(&mut parts, to);
        }
        if own.iter().any(|&(from, to)| to.is_none() && self.is_real(from, None)) {
            // Unlike `table_targets`, this decodes nothing that a table leads to.
            self.visit_tables(&self.decode(range.clone()), |entries| {
                let most = parts.len() + MOST_PARTS;
                let mut foreign = entries.filter(|to| !(range.start..=range.end).contains(to));
                _ = foreign.all(|to| self.add_part(&mut parts, to) && parts.len() <= most);
            });
            // A case that cannot occur has the address after the end, but so may a part.
            self.add_part(&mut parts, range.end);
        }
        own.iter().any(leads_back) || parts.iter().any(|part| self.guess_jumps(part).iter().any(leads_back))
    }

    /// Whether `address` may be in a cold part, which is then among `parts`.
    fn add_part(&self, parts: &mut Vec<Range<FileAddress>>, address: FileAddress) -> bool {
        let is_cold = || self.elf.symbol_at(address).is_none_or(|symbol| cold_owner(symbol.name).is_some());
        parts.iter().any(|part| part.contains(&address))
            || self.elf.is_code(address) && is_cold() && self.bounds(address).map(|part| parts.push(part)).is_some()
    }

    /// Whether the byte at `from` is in a direct jump `to` an address, or else in a `switch`.
    fn is_real(&self, from: FileAddress, to: Option<FileAddress>) -> bool {
        let check = |part: Rc<Function>| {
            let index = part.index_of(FileAddress(part.holding(from)?.ip()))?;
            let jump = &part.instructions[index];
            let is_switch = || jump.is_jmp_near_indirect() && self.is_dispatch(&part, index);
            Some(direct_target(jump) == to && (to.is_some() || is_switch()))
        };
        self.function_at(from).and_then(check) == Some(true)
    }

    /// What looks like a jump in `range`. An indirect one counts if it goes through a register or has an index.
    fn guess_jumps(&self, range: &Range<FileAddress>) -> Vec<Guess> {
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
