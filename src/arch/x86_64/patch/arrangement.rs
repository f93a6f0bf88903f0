//! Chooses the instructions of a function that move to its trampoline.
//!
//! A moved instruction is an *entry* if control can still arrive at its old address. The invariant is that every entry
//! has room for a jump: five bytes that no other entry, island or unmoved instruction needs, or two and an island. An
//! entry that is short of room can take in its neighbour, or be taken in; either way the branches to the instruction
//! that is taken in move too, and become entries that need room of their own. A bounded search finds the cheapest way.

use std::collections::BTreeMap;
use std::ops::Range;

use super::body::{Body, Piece};
use super::{Destination, Jump, Moved, NEAR_JUMP, Patch, Refusal, SHORT_JUMP};
use crate::address::{FileAddress, Point};
use crate::elf::Elf;

const ISLAND_COST: u32 = 5;
const HIGHEST_COST: u32 = 200;
const MOST_STEPS: u32 = 4_000;
/// The prefixes that a near jump ignores: `bnd`, four segments and REX.
const IDLE_PREFIXES: [u8; 13] = [0xf2, 0x26, 0x2e, 0x36, 0x3e, 0x40, 0x42, 0x44, 0x46, 0x48, 0x4a, 0x4c, 0x4f];

pub(super) struct Arrangement<'a> {
    body: &'a Body,
    pieces: &'a [Piece],
    moved: Vec<bool>,
    /// The address of each island, and the entry that it serves.
    islands: BTreeMap<FileAddress, usize>,
    /// The entries with one byte of room. Each jumps to its island by taking the next instruction's first byte for its
    /// displacement, so that instruction must stay as it is or be `prefixed`.
    squeezed: Vec<usize>,
    /// The entries whose jumps begin with a prefix, which is chosen as the displacement for a squeezed entry.
    prefixed: Vec<(usize, u8)>,
    elf: &'a Elf,
}

#[derive(Clone, Copy)]
enum Change {
    Move(usize),
    Island(FileAddress, usize),
    Squeeze(usize),
    Prefix(usize, u8),
}

/// The state of the search for one point.
struct Search {
    trail: Vec<Change>,
    best: Option<Vec<Change>>,
    bound: u32,
    steps: u32,
}

impl<'a> Arrangement<'a> {
    pub fn new(elf: &'a Elf, body: &'a Body) -> Self {
        let (pieces, islands, squeezed) = (&body.pieces, BTreeMap::new(), Vec::new());
        Self { body, pieces, moved: vec![false; pieces.len()], islands, squeezed, prefixed: Vec::new(), elf }
    }

    /// Moves `pieces`, and whatever else that takes. On failure nothing has changed.
    pub fn place(&mut self, pieces: &[usize]) -> Result<(), Refusal> {
        if self.cost_of(pieces).is_none() {
            return Err(Refusal::Immovable);
        }
        let mut search = Search { trail: Vec::new(), best: None, bound: HIGHEST_COST, steps: 0 };
        self.with_moved(&mut search, pieces, |arrangement, search| arrangement.settle(search, 0));
        for change in search.best.ok_or(Refusal::NoRoom)? {
            match change {
                Change::Move(index) => self.moved[index] = true,
                Change::Island(at, entry) => drop(self.islands.insert(at, entry)),
                Change::Squeeze(entry) => self.squeezed.push(entry),
                Change::Prefix(entry, prefix) => self.prefixed.push((entry, prefix)),
            }
        }
        Ok(())
    }

    pub fn finish(self, points: Vec<Point>) -> Patch {
        let elf = self.elf;
        let moved = (0..self.pieces.len()).filter(|&index| self.moved[index]);
        let mut order = Order::default();
        for entry in moved.clone().filter(|&index| self.is_entry(index)) {
            self.sort(entry, &mut order);
        }
        let jump = |at, size, to, prefix| Jump { at, original: elf.bytes(at, size).to_vec(), to, prefix };
        let jumps = order.done.iter().flat_map(|&entry| {
            let start = self.pieces[entry].start();
            let island = self.island(entry);
            let near =
                jump(island.unwrap_or(start), self.jump_size(entry), Destination::Copy(start), self.prefix(entry));
            [near].into_iter().chain(
                island.map(|island| jump(start, self.footprint(entry).end - start, Destination::Island(island), None)),
            )
        });
        let copy = |index: usize| {
            let piece = &self.pieces[index];
            let bytes = elf.bytes(piece.start(), piece.end() - piece.start()).to_vec();
            Moved {
                address: piece.start(),
                bytes,
                is_entry: self.is_entry(index),
                anchored: piece.anchored,
                stays_in_function: piece.stays_in_function,
            }
        };
        Patch { points, jumps: jumps.collect(), moved: moved.map(copy).collect() }
    }

    /// Tries each way to give room to the first new entry that lacks it.
    fn settle(&mut self, search: &mut Search, cost: u32) {
        search.steps += 1;
        if cost >= search.bound || search.steps > MOST_STEPS {
            return;
        }
        let Some(entry) = moves(&search.trail).find(|&index| self.is_entry(index) && !self.has_room(index)) else {
            if self.can_be_ordered(&search.trail) {
                (search.best, search.bound) = (Some(search.trail.clone()), cost);
            }
            return;
        };
        let (room, blocker) = self.room(entry);
        for index in blocker.into_iter().chain([entry]).filter(|&index| !self.pieces[index].pinned) {
            let piece = &self.pieces[index];
            let mut pieces = vec![index];
            pieces.extend(piece.sources.iter().copied().chain(piece.falls_in.then(|| index - 1)));
            if let Some(extra) = self.cost_of(&pieces) {
                self.with_moved(search, &pieces, |arrangement, search| arrangement.settle(search, cost + extra));
            }
        }
        let cost = cost + ISLAND_COST;
        if self.prefix(entry).is_some() {
            return;
        }
        if room == 1 {
            self.try_one_byte(search, entry, cost + ISLAND_COST);
        }
        if room < SHORT_JUMP || cost >= search.bound || self.try_island(search, entry, cost) {
            return;
        }
        for (extra, host) in self.hosts(entry) {
            if cost + extra < search.bound {
                self.with_moved(search, &host, |arrangement, search| {
                    _ = arrangement.try_island(search, entry, cost + extra)
                });
            }
        }
    }

    fn with_moved(&mut self, search: &mut Search, pieces: &[usize], then: impl FnOnce(&mut Self, &mut Search)) {
        let mark = search.trail.len();
        for &index in pieces {
            if !std::mem::replace(&mut self.moved[index], true) {
                search.trail.push(Change::Move(index));
            }
        }
        then(self, search);
        for index in moves(&search.trail[mark..]) {
            self.moved[index] = false;
        }
        search.trail.truncate(mark);
    }

    /// Whether there was a place for an island.
    fn try_island(&mut self, search: &mut Search, entry: usize, cost: u32) -> bool {
        let Some(at) = self.free_place(entry) else { return false };
        self.islands.insert(at, entry);
        search.trail.push(Change::Island(at, entry));
        self.settle(search, cost);
        search.trail.pop();
        self.islands.remove(&at);
        true
    }

    /// Tries a one-byte jump: with the next byte as it is, and then with each that a jump of its own can begin with.
    fn try_one_byte(&mut self, search: &mut Search, entry: usize, cost: u32) {
        let index = entry + 1;
        let is_steady = |next: &&Piece| self.body.adjoins(index) && !self.moved[index] && !next.dead;
        let Some(next) = self.pieces.get(index).filter(is_steady) else { return };
        if let (false, &[displacement]) = (next.is_site, self.elf.bytes(next.start(), 1)) {
            self.try_squeeze(search, entry, displacement, cost);
        }
        // Only a pinned instruction is sure to stay an entry, and so to keep its jump.
        let Some(extra) = self.cost_of(&[index]).filter(|_| next.pinned && !next.anchored) else { return };
        for prefix in IDLE_PREFIXES {
            self.prefixed.push((index, prefix));
            search.trail.push(Change::Prefix(index, prefix));
            self.with_moved(search, &[index], |it, search| {
                it.try_squeeze(search, entry, prefix, cost + ISLAND_COST + extra)
            });
            search.trail.pop();
            self.prefixed.pop();
        }
    }

    /// The island of a one-byte jump must lie wherever its `displacement` says, so the instructions there move away.
    fn try_squeeze(&mut self, search: &mut Search, entry: usize, displacement: u8, cost: u32) {
        let at = self.pieces[entry].start() + SHORT_JUMP + displacement as i8 as u64;
        let (island, under) = (at..at + NEAR_JUMP, self.overlapping(&(at..at + NEAR_JUMP)));
        let is_whole = self.body.containing(at).is_some()
            && self.body.containing(at + (NEAR_JUMP - 1)).is_some()
            && under.clone().skip(1).all(|index| self.body.adjoins(index));
        let around = FileAddress(at.0.saturating_sub(NEAR_JUMP - 1))..island.end;
        // A jump with a prefix is a byte longer.
        let near = FileAddress(at.0.saturating_sub(NEAR_JUMP))..island.end;
        let is_taken = |index: usize| self.is_entry(index) && self.footprint(index).end > at;
        if !is_whole || self.islands.range(around).next().is_some() || self.overlapping(&near).any(is_taken) {
            return;
        }
        let mut host = Vec::new();
        for index in under.clone().filter(|&index| !self.pieces[index].dead) {
            let piece = &self.pieces[index];
            host.extend(piece.sources.iter().copied().chain([index]).chain(piece.falls_in.then(|| index - 1)));
        }
        host.sort_unstable();
        host.dedup();
        let Some(extra) = self.cost_of(&host).filter(|_| !host.contains(&(entry + 1))) else { return };
        self.with_moved(search, &host, |arrangement, search| {
            if under.clone().all(|index| arrangement.is_spare(index)) && !arrangement.is_behind(at, entry) {
                arrangement.islands.insert(at, entry);
                arrangement.squeezed.push(entry);
                search.trail.extend([Change::Island(at, entry), Change::Squeeze(entry)]);
                arrangement.settle(search, cost + extra);
                search.trail.truncate(search.trail.len() - 2);
                arrangement.squeezed.pop();
                arrangement.islands.remove(&at);
            }
        });
    }

    /// `None` if one of `pieces` has to stay. A system call moves only for its own hook, which brings all that leads to it.
    fn cost_of(&self, pieces: &[usize]) -> Option<u32> {
        let cost = |&index: &usize| {
            let piece = &self.pieces[index];
            let is_displacement = self.squeezed.iter().any(|&entry| entry + 1 == index);
            let mut ways_in = piece.sources.iter().copied().chain(piece.falls_in.then(|| index - 1));
            let is_stranded = piece.anchored && !ways_in.all(|before| self.moved[before] || pieces.contains(&before));
            piece.cost.filter(|_| !is_displacement && !is_stranded)
        };
        pieces.iter().filter(|&&index| !self.moved[index]).map(cost).sum()
    }

    fn is_entry(&self, index: usize) -> bool {
        let piece = &self.pieces[index];
        let from_unmoved =
            || piece.falls_in && !self.moved[index - 1] || piece.sources.iter().any(|&at| !self.moved[at]);
        self.moved[index] && (piece.pinned || from_unmoved())
    }

    /// Whether the piece's bytes can be overwritten.
    fn is_spare(&self, index: usize) -> bool {
        self.pieces[index].dead || self.moved[index] && !self.is_entry(index) && !self.pieces[index].resumable
    }

    fn prefix(&self, entry: usize) -> Option<u8> {
        self.prefixed.iter().find_map(|&(index, prefix)| (index == entry).then_some(prefix))
    }

    /// The size of the near jump that leads to the copy of `entry`.
    fn jump_size(&self, entry: usize) -> u64 {
        NEAR_JUMP + u64::from(self.prefix(entry).is_some())
    }

    fn has_room(&self, entry: usize) -> bool {
        self.room(entry).0 >= self.jump_size(entry) || self.island(entry).is_some()
    }

    /// The bytes that an entry can overwrite, as far as it matters, and the instruction that ends them.
    fn room(&self, entry: usize) -> (u64, Option<usize>) {
        let start = self.pieces[entry].start();
        let (mut next, needed) = (entry + 1, self.jump_size(entry));
        while self.body.adjoins(next) && self.pieces[next].start() - start < needed && self.is_spare(next) {
            next += 1;
        }
        let end = self.pieces[next - 1].end();
        match self.islands.range(start..end).next() {
            Some((&island, _)) => (island - start, None),
            None => (end - start, (self.body.adjoins(next) && !self.pieces[next].resumable).then_some(next)),
        }
    }

    /// The addresses at which a short jump from `entry` can land.
    fn reach(&self, entry: usize) -> Range<FileAddress> {
        let from = self.pieces[entry].start() + SHORT_JUMP;
        FileAddress(from.0.saturating_sub(128))..from + 128
    }

    fn island(&self, entry: usize) -> Option<FileAddress> {
        self.islands.range(self.reach(entry)).find_map(|(&at, &owner)| (owner == entry).then_some(at))
    }

    /// The bytes that the jump at `entry` takes, or will take once it has room.
    fn footprint(&self, entry: usize) -> Range<FileAddress> {
        let start = self.pieces[entry].start();
        match self.island(entry) {
            Some(_) => start..start + if self.squeezed.contains(&entry) { 1 } else { SHORT_JUMP },
            None => start..start + self.jump_size(entry),
        }
    }

    /// The pieces with a byte in `range`.
    fn overlapping(&self, range: &Range<FileAddress>) -> Range<usize> {
        self.pieces.partition_point(|piece| piece.end() <= range.start)
            ..self.pieces.partition_point(|piece| piece.start() < range.end)
    }

    /// Five unused bytes in reach of `entry`, at the end of their stretch: a `ret` may yet need its start.
    fn free_place(&self, entry: usize) -> Option<FileAddress> {
        let reach = self.reach(entry);
        let around = FileAddress(reach.start.0.saturating_sub(NEAR_JUMP))..reach.end + NEAR_JUMP;
        let mut taken: Vec<_> = self.islands.range(around.clone()).map(|(&at, _)| at..at + NEAR_JUMP).collect();
        let nearby = self.overlapping(&around);
        for index in nearby.clone() {
            let piece = &self.pieces[index];
            if index > nearby.start && !self.body.adjoins(index) {
                taken.push(self.pieces[index - 1].end()..piece.start());
            }
            if self.is_entry(index) {
                taken.push(if index == entry {
                    piece.start()..piece.start() + SHORT_JUMP
                } else {
                    self.footprint(index)
                });
            } else if !self.is_spare(index) {
                taken.push(piece.start()..piece.end());
            }
        }
        let end = self.pieces[nearby.end - 1].end();
        taken.push(end..end);
        taken.sort_by_key(|range| range.start);
        let mut free = self.pieces[nearby.start].start();
        let mut places = Vec::new();
        for range in taken {
            let at = FileAddress(range.start.0.saturating_sub(NEAR_JUMP).min(reach.end.0 - 1));
            if at >= free && reach.contains(&at) && !self.is_behind(at, entry) {
                places.push(at);
            }
            free = free.max(range.end);
        }
        // Padding is free at once; an instruction's bytes only when its own entry jumps.
        places.into_iter().min_by_key(|&at| self.body.containing(at).is_some_and(|index| !self.pieces[index].dead))
    }

    /// Whether an island at `at` would overwrite code that runs until `entry` jumps, which needs the island first.
    fn is_behind(&self, at: FileAddress, entry: usize) -> bool {
        self.gates(self.overlapping(&(at..at + NEAR_JUMP))).contains(&entry)
    }

    /// The cheapest few runs of instructions near `entry` that would leave room for an island if they moved.
    fn hosts(&self, entry: usize) -> Vec<(u32, Vec<usize>)> {
        let nearby = self.overlapping(&self.reach(entry));
        let host = |first: usize| {
            let piece = &self.pieces[first];
            let continues = piece.falls_in && self.moved[first - 1] && !piece.is_target();
            let needed = if continues { NEAR_JUMP } else { 2 * NEAR_JUMP };
            let usable = |&index: &usize| {
                !self.moved[index] && !self.pieces[index].dead && (index == first || !self.pieces[index].is_target())
            };
            let last =
                (first..nearby.end).take_while(usable).find(|&at| self.pieces[at].end() - piece.start() >= needed)?;
            let run: Vec<_> = (first..=last).collect();
            Some((self.cost_of(&run)?, run))
        };
        let mut hosts: Vec<_> = nearby.clone().filter_map(host).collect();
        hosts.sort();
        hosts.truncate(6);
        hosts
    }

    /// The entries through which control reaches the old addresses of `pieces` until those entries jump.
    fn gates(&self, pieces: impl Iterator<Item = usize>) -> Vec<usize> {
        let mut seen: hashbrown::HashSet<usize> = pieces.filter(|&index| self.moved[index]).collect();
        let mut pending: Vec<_> = seen.iter().copied().collect();
        let mut gates = Vec::new();
        while let Some(index) = pending.pop() {
            let piece = &self.pieces[index];
            if self.is_entry(index) {
                gates.push(index);
            } else {
                let before = piece.sources.iter().copied().chain(piece.falls_in.then(|| index - 1));
                pending.extend(before.filter(|&index| seen.insert(index)));
            }
        }
        gates.sort_unstable();
        gates
    }

    /// Whether the jumps can be written one by one, so that a tracer killed between two leaves a working program.
    fn can_be_ordered(&self, trail: &[Change]) -> bool {
        // A circle needs an island, or a branch into overwritten code.
        let is_plain =
            |change: &Change| matches!(*change, Change::Move(index) if self.pieces[index].sources.is_empty());
        let mut order = Order::default();
        trail.iter().all(is_plain) || self.gates(moves(trail)).into_iter().all(|entry| self.sort(entry, &mut order))
    }

    /// Appends `entry` to `order`, after every entry that leads to what it overwrites. False if they form a circle.
    fn sort(&self, entry: usize, order: &mut Order) -> bool {
        if let Some(&finished) = order.seen.get(&entry) {
            return finished;
        }
        order.seen.insert(entry, false);
        let mut earlier = self.gates(self.overlapping(&self.footprint(entry)));
        earlier.retain(|&gate| gate != entry);
        earlier.extend(self.prefix(entry + 1).map(|_| entry + 1));
        if let Some(at) = self.island(entry) {
            earlier.extend(self.gates(self.overlapping(&(at..at + NEAR_JUMP))));
        }
        let sorted = earlier.into_iter().filter(|&gate| !self.sort(gate, order)).count() == 0;
        order.seen.insert(entry, true);
        order.done.push(entry);
        sorted
    }
}

/// A topological sort of entries in progress.
#[derive(Default)]
struct Order {
    /// Whether each entry that has been met is in `done`.
    seen: hashbrown::HashMap<usize, bool>,
    done: Vec<usize>,
}

fn moves(trail: &[Change]) -> impl Iterator<Item = usize> {
    trail.iter().filter_map(|change| if let Change::Move(index) = *change { Some(index) } else { None })
}
