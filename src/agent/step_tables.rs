//! The steps of [`super::tails`], as the helper lays them out in words for the agent and for itself.

use core::ops::Range;

use super::tails::Stepping;
use crate::arch::abi::{LANDING_BYTES, SP, general};

/// The step stands before a jump. With neither this nor [`ENTERS`], it stands before a `ret`.
pub const JUMPS: u8 = 1;
/// It stands at an entry, which fires unless the call has been handed over.
pub const ENTERS: u8 = 2;
/// It jumps into the middle of another function, whose own `return` is therefore not due.
pub const LODGES: u8 = 4;
/// It jumps to its own entry or to another implementation of the same function, whose `entry` is therefore not due.
pub const HANDS_OVER: u8 = 8;
/// It is in Go code, whose notes are kept as [`super::roaming`] describes.
pub const ROAMS: u8 = 16;
/// It stands before a call instruction or, with [`ENTERS`], where that returns to. Its frame is that of the function called.
pub const BESIDE_CALL: u8 = 32;
/// It jumps within its function, and may lead back to the entry, which must not take that for a new call.
pub const LOOPS: u8 = 64;

/// A return address has this bit among the destinations of the [`Tables`].
pub const RETURN_MARK: u64 = 1 << 63;
pub const RETURN_ADDRESS_BYTES: u64 = 8;

/// Where a jump leads: to `base + index * scale + displacement`, or to the address that is stored there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Target {
    pub displacement: u64,
    pub base: Option<u8>,
    pub index: Option<u8>,
    pub scale: u8,
    pub is_stored: bool,
}

impl Target {
    pub fn is_fixed(&self) -> bool {
        !self.is_stored && self.base.is_none()
    }

    #[inline(always)]
    pub fn find(&self, thread: &mut impl Stepping) -> Option<u64> {
        let mut value = |register: Option<u8>| register.map_or(0, |number| thread.register(general(number)));
        let scaled = value(self.index).wrapping_mul(self.scale.into());
        let address = value(self.base).wrapping_add(scaled).wrapping_add(self.displacement);
        if self.is_stored { thread.word(address) } else { Some(address) }
    }
}

/// What a step is made from.
#[cfg(not(rdtrace_agent))]
pub struct NewStep {
    pub pc: u64,
    /// The start and the end of the function that it belongs to, or of the call instruction that it stands beside.
    pub function: [u64; 2],
    pub target: Target,
    pub flags: u8,
    /// The index of its hook in the span, if it has a jump.
    pub hook: Option<u32>,
    /// The position and the count of the sites that only the step may fire, among those of the [`Tables`].
    pub sites: [u32; 2],
}

const STEP_WORDS: usize = 6;

#[cfg(not(rdtrace_agent))]
impl NewStep {
    /// The sites of the tables begin at the word `sites_start`.
    fn to_words(&self, sites_start: usize) -> [u64; STEP_WORDS] {
        let Target { displacement, base, index, scale, is_stored } = self.target;
        let [base, index] = [base, index].map(|register| register.unwrap_or(u8::MAX));
        let [a, b, c, d] = self.hook.unwrap_or(u32::MAX).to_le_bytes();
        let small = u64::from_le_bytes([self.flags | u8::from(is_stored) << 7, base, index, scale, a, b, c, d]);
        let (key, [first, count]) = (Step::key(self.pc, self.flags & ENTERS != 0), self.sites.map(u64::from));
        [key, self.function[0], self.function[1], displacement, small, (sites_start as u64 + first) | count << 32]
    }
}

/// The words of a [`NewStep`]. They are read where they lie, since most firings need few of them.
#[derive(Clone, Copy)]
pub struct Step<'a>(&'a [u64; STEP_WORDS]);

impl Step<'_> {
    /// An entry and a jump can share an address.
    pub fn key(pc: u64, enters: bool) -> u64 {
        pc << 1 | u64::from(!enters)
    }

    pub fn pc(self) -> u64 {
        self.0[0] >> 1
    }

    pub fn function(self) -> Range<u64> {
        self.0[1]..self.0[2]
    }

    pub(super) fn flags(self) -> u8 {
        self.0[4] as u8
    }

    /// Whether it has any of these flags.
    pub fn has(self, flags: u8) -> bool {
        self.flags() & flags != 0
    }

    #[inline(always)]
    pub fn target(self) -> Target {
        let [flags, base, index, scale, ..] = self.0[4].to_le_bytes();
        let register = |number| Some(number).filter(|&number| number != u8::MAX);
        Target { displacement: self.0[3], base: register(base), index: register(index), scale, is_stored: flags >= 128 }
    }

    #[cfg(any(rdtrace_agent, test))]
    pub fn hook(self) -> Option<u32> {
        Some((self.0[4] >> 32) as u32).filter(|&hook| hook != u32::MAX)
    }

    fn sites(self) -> [usize; 2] {
        [self.0[5] as u32 as usize, (self.0[5] >> 32) as usize]
    }

    pub(super) fn has_sites(self) -> bool {
        self.sites()[1] != 0
    }

    /// The place of its frame's return address, under which the frame's notes are kept.
    #[inline(always)]
    pub fn frame(self, thread: &mut impl Stepping) -> u64 {
        thread.register(SP as u8).wrapping_sub(if self.has(BESIDE_CALL) { RETURN_ADDRESS_BYTES } else { 0 })
    }

    /// Whether it has work to do for a frame that has no notes.
    #[inline(always)]
    pub fn starts_chain(self) -> bool {
        self.has_sites() || self.has(LODGES | HANDS_OVER)
    }

    /// Whether it has no work to do for a frame that has no notes, and is not a goroutine's.
    #[cfg(not(rdtrace_agent))]
    pub fn is_passive(self) -> bool {
        !self.starts_chain() && !self.has(ROAMS)
    }

    /// Whether it is a tail call through a pointer, which may lead to code that has yet to be followed.
    #[inline(always)]
    pub fn is_computed(self) -> bool {
        self.flags() & (JUMPS | LOOPS) == JUMPS && !self.target().is_fixed()
    }

    /// Whether its jump to `address` passes the chain on. A tail call does not if it is a `switch` after all, and a
    /// `switch` does only on its way to the entry.
    #[inline(always)]
    pub fn leaves_for(self, address: u64) -> bool {
        let offset = address.wrapping_sub(self.function().start);
        if self.has(LOOPS) { offset <= LANDING_BYTES } else { offset == 0 || !self.holds(address) }
    }

    pub(super) fn holds(self, address: u64) -> bool {
        self.function().contains(&address)
    }
}

/// The steps of one process. The words are the counts of hints, of steps and of destinations, then the hints, the steps in
/// the order of their keys, the destinations in order, and the sites.
///
/// A *hint* is the position of one of the steps whose keys hash to it, and spares most firings a search. A *destination* is an
/// address that has been jumped to, with the address of the followed code that it leads to, or 0 if that cannot be
/// followed. A return address with the [`RETURN_MARK`] is one too, and has 0 if its call can have no steps beside it.
#[derive(Clone, Copy)]
pub struct Tables<'a>(pub &'a [u64]);

const COUNTS: usize = 3;

type Rows<'a, const WORDS: usize> = &'a [[u64; WORDS]];

impl<'a> Tables<'a> {
    #[cfg(not(rdtrace_agent))]
    pub fn words(steps: &[NewStep], destinations: &std::collections::BTreeMap<u64, u64>, sites: &[u32]) -> Vec<u64> {
        let hints = 4 * steps.len();
        let sites_start = COUNTS + hints + STEP_WORDS * steps.len() + 2 * destinations.len();
        let mut rows = Vec::from_iter(steps.iter().map(|step| step.to_words(sites_start)));
        rows.sort_unstable();
        let mut words = Vec::from([hints, steps.len(), destinations.len()].map(|count| count as u64));
        words.resize(COUNTS + hints, 0);
        for row in rows {
            let position = words.len() as u64;
            words[Tables::hint_for(row[0], hints as u64)] = position;
            words.extend(row);
        }
        words.extend(destinations.iter().flat_map(|(&from, &to)| [from, to]));
        words.extend(sites.iter().copied().map(u64::from));
        words
    }

    /// The position of the hint for `key`, if there are so many `hints`.
    #[inline(always)]
    fn hint_for(key: u64, hints: u64) -> usize {
        COUNTS + ((key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32).wrapping_mul(hints) >> 32) as usize
    }

    #[inline(always)]
    fn parts(self) -> Option<(Rows<'a, STEP_WORDS>, Rows<'a, 2>)> {
        let (&[hints, steps, destinations], rest) = self.0.split_first_chunk::<COUNTS>()?;
        let (steps, rest) = rest.get(hints as usize..)?.split_at_checked((steps as usize).wrapping_mul(STEP_WORDS))?;
        Some((steps.as_chunks().0, rest.as_chunks().0.get(..destinations as usize)?))
    }

    #[inline(always)]
    fn row<const N: usize>(rows: Rows<'a, N>, key: u64) -> Option<&'a [u64; N]> {
        rows.get(rows.binary_search_by_key(&key, |row| row[0]).ok()?)
    }

    #[inline(always)]
    pub fn step(self, key: u64) -> Option<Step<'a>> {
        let hint = *self.0.get(Tables::hint_for(key, *self.0.first()?))?;
        let hinted = self.0.get(hint as usize..).and_then(|words| words.first_chunk()).filter(|row| row[0] == key);
        hinted.map(Step).or_else(|| self.search(key))
    }

    #[cold]
    #[inline(never)]
    fn search(self, key: u64) -> Option<Step<'a>> {
        Tables::row(self.parts()?.0, key).map(Step)
    }

    /// The first step at or after `address`.
    pub(super) fn step_from(self, address: u64) -> Option<Step<'a>> {
        let steps = self.parts()?.0;
        steps.get(steps.partition_point(|row| row[0] < Step::key(address, true))).map(Step)
    }

    pub(super) fn destination(self, address: u64) -> Option<u64> {
        Tables::row(self.parts()?.1, address).map(|row| row[1])
    }

    #[inline(always)]
    pub(super) fn sites(self, step: Step) -> &'a [u64] {
        let [first, count] = step.sites();
        self.0.get(first..first + count).unwrap_or_default()
    }
}
