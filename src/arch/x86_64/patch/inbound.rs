//! Finds the ways into a function from the rest of its file, without decoding the file.
//!
//! Every byte that could start a direct jump or call is taken for one. The few of these guesses that land in a function
//! of interest are then checked by decoding the function that they come from. Where those functions lie
//! close together, one byte of a displacement rules out most guesses, which is tested for many at once.

use std::cell::OnceCell;
use std::cmp::Reverse;
use std::ops::Range;
use std::rc::Rc;

use super::body::MOST_PADDING;
use crate::address::FileAddress;
use crate::arch::code::{Code, Function, direct_target};
use crate::elf::Elf;

/// The opcode of a jump with a 32-bit displacement. A call's differs in the lowest bit.
const JUMP: u8 = 0xe9;
/// The first byte of a conditional jump with a 32-bit displacement, whose second is `0x80` to `0x8f`.
const ESCAPE: u8 = 0x0f;
const SHORT_REACH: u64 = 130;
/// The longest of those branches.
const LONGEST: usize = 6;
/// How much code is searched with one [`Band`]: a page, of which each block of code is a multiple.
const RUN: usize = 4096;
/// Each cluster costs a pass over the code.
const MOST_CLUSTERS: usize = 3;
const GRANULES: usize = 1 << 17;
const AT_ONCE: usize = 4;

/// Room for offsets in a run.
type Starts = [u16; RUN + AT_ONCE];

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
        let (interest, clusters) = (Interest::new(functions), clusters(functions));
        let mut guesses = elf.scan_code(LONGEST, |start, block, guesses| {
            let mut starts = [0; _];
            for (code, offset) in block.array_windows().step_by(RUN).zip((0..).step_by(RUN)) {
                for cluster in &clusters {
                    search(start + offset, code, (cluster, &mut starts), |target, source| {
                        if interest.has(target) && cluster.contains(&target.0) {
                            guesses.push((target, source));
                        }
                    });
                }
            }
        });
        guesses.sort_unstable();
        guesses.dedup();
        let mut labels = Vec::new();
        elf.labels(|label| labels.extend(interest.has(label).then_some(label)));
        labels.sort_unstable();
        Self { elf, guesses, labels, interest, pointers: OnceCell::new() }
    }

    /// The addresses in `range` that have a symbol.
    pub fn labels(&self, range: &Range<FileAddress>) -> &[FileAddress] {
        within(&self.labels, range, |&address| address)
    }

    /// The addresses in `range` that relocated data points at.
    pub fn pointers(&self, range: &Range<FileAddress>) -> &[FileAddress] {
        let all = || {
            let targets = self.elf.code_pointers().iter().map(|&(_, target)| target);
            let mut kept: Vec<_> = targets.filter(|&target| self.interest.has(target)).collect();
            kept.sort_unstable();
            kept
        };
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
            // Hand-written code has text and tables between its functions, and every letter from `p` on is a short jump.
            .filter(|&(target, source)| !function.splits_instruction(target) || code.is_in_known_function(source))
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

/// A few ranges that cover `functions` and their padding, and leave out the widest gaps between them.
fn clusters(functions: &[Range<FileAddress>]) -> Vec<Range<u64>> {
    /// To search across a smaller gap costs less than another pass.
    const WIDE: u64 = 2 << 20;
    let gap = |next: usize| functions[next].start - functions[next - 1].end;
    let mut cuts: Vec<_> = (1..functions.len()).filter(|&next| gap(next) > WIDE).collect();
    cuts.sort_unstable_by_key(|&next| Reverse(gap(next)));
    cuts.truncate(MOST_CLUSTERS - 1);
    cuts.extend([0, functions.len()]);
    cuts.sort_unstable();
    let groups = cuts.windows(2).map(|cut| &functions[cut[0]..cut[1]]);
    groups.filter_map(|group| Some(padded(group.first()?).start..padded(group.last()?).end)).collect()
}

fn padded(function: &Range<FileAddress>) -> Range<u64> {
    function.start.0.saturating_sub(MOST_PADDING)..function.end.0.saturating_add(MOST_PADDING)
}

/// The values that the third byte of a displacement has, in any branch from one run of code to one cluster.
struct Band {
    first: u8,
    /// How many values follow the first, wrapping round.
    more: u8,
}

impl Band {
    fn new(run: FileAddress, cluster: &Range<u64>) -> Band {
        let least = cluster.start.wrapping_sub((run + (RUN + LONGEST) as u64).0);
        let spread = (cluster.end - cluster.start).saturating_add((RUN + LONGEST) as u64 + (least & 0xffff));
        Band { first: (least >> 16) as u8, more: u8::try_from(spread >> 16).unwrap_or(u8::MAX) }
    }
}

/// Lists the offset of each byte that looks like the start of a branch whose displacement is in `band`, in no order.
/// Returns how many there are.
#[multiversion::multiversion(targets("x86_64+avx512bw+bmi1+popcnt", "x86_64+avx2+bmi1+popcnt"))]
fn list(code: &[u8; RUN + LONGEST], band: &Band, starts: &mut Starts) -> usize {
    const PART: usize = RUN / 8;
    let in_band = |third: u8| third.wrapping_sub(band.first) <= band.more;
    // Bit `part` of `marks[at]` stands for byte `at` of that part of the code.
    let mut marks = [0u8; PART];
    for (part, code) in code.array_windows::<{ PART + LONGEST }>().step_by(PART).enumerate() {
        // With no branch of its own, this loop is vectorised.
        for at in 0..PART {
            let is_conditional = (code[at] == ESCAPE) & (code[at + 1] & 0xf0 == 0x80);
            let is_branch = (code[at] | 1 == JUMP) & in_band(code[at + 3]) | is_conditional & in_band(code[at + 4]);
            marks[at] |= if is_branch { 1 << part } else { 0 };
        }
    }
    let mut count = 0;
    for (word, first) in marks.as_chunks().0.iter().zip((0..).step_by(8)) {
        let (mut bits, mut next) = (u64::from_le_bytes(*word), count);
        count += bits.count_ones() as usize;
        while bits != 0 {
            // A JVM has half a million branches. To write a few too many costs less than to mispredict how many follow.
            for start in &mut starts[next..next + AT_ONCE] {
                let bit = bits.trailing_zeros() as u16;
                *start = bit % 8 * PART as u16 + first + bit / 8;
                bits &= bits.wrapping_sub(1);
            }
            next += AT_ONCE;
        }
    }
    count
}

/// Gives `found` the target and the source of everything in a run that looks like a branch into `cluster`, and of some
/// that lead elsewhere.
fn search(
    start: FileAddress,
    code: &[u8; RUN + LONGEST],
    (cluster, starts): (&Range<u64>, &mut Starts),
    mut found: impl FnMut(FileAddress, FileAddress),
) {
    let count = list(code, &Band::new(start, cluster), starts);
    for at in starts[..count].iter().map(|&at| usize::from(at) % RUN) {
        let end = at + 5 + usize::from(code[at] == ESCAPE);
        let displacement = i32::from_le_bytes([code[end - 4], code[end - 3], code[end - 2], code[end - 1]]);
        found(start + end as u64 + displacement as u64, start + at as u64);
    }
}

/// The functions being planned, with their padding.
struct Interest<'a> {
    functions: &'a [Range<FileAddress>],
    /// Whether any of them touches a granule with this number, modulo the length. It spares most searches.
    granules: Box<[u64; GRANULES / 64]>,
}

impl<'a> Interest<'a> {
    const GRANULE: u64 = 128;

    fn new(functions: &'a [Range<FileAddress>]) -> Self {
        let mut granules = Box::new([0; _]);
        for Range { start, end } in functions.iter().map(padded) {
            for granule in (start / Self::GRANULE..=end / Self::GRANULE).take(GRANULES) {
                granules[granule as usize % GRANULES / 64] |= 1 << (granule % 64);
            }
        }
        Self { functions, granules }
    }

    #[inline(always)]
    fn has(&self, address: FileAddress) -> bool {
        let granule = address.0 / Self::GRANULE;
        self.granules[granule as usize % GRANULES / 64] >> (granule % 64) & 1 != 0 && {
            let next = self.functions.partition_point(|range| padded(range).end <= address.0);
            self.functions.get(next).is_some_and(|range| padded(range).start <= address.0)
        }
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
    fn the_bands_lose_no_branch() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..1000 {
            let mut end = FileAddress(0);
            let mut function = |_| {
                let [gap, size] = [26, 18].map(|bits| random.u32(1..bits)).map(|bits| random.u64(1..1 << bits));
                let start = end + gap;
                end = start + size;
                start..end
            };
            let functions: Vec<_> = (0..7).map(&mut function).collect();
            let functions = &functions[..random.usize(1..=7)];
            let (run, aim) = (FileAddress(random.u64(..1 << 26)), padded(random.choice(functions).unwrap()));
            let target = FileAddress(random.choice([aim.start, aim.end - 1]).unwrap());
            let anywhere = random.usize(..RUN);
            let at = random.choice([0, anywhere, RUN - 1]).unwrap();
            let opcode = random.choice([&[JUMP][..], &[JUMP - 1], &[ESCAPE, 0x80], &[ESCAPE, 0x8f]]).unwrap();
            let source = run + at as u64;
            let branch = [opcode, &((target - (source + opcode.len() as u64 + 4)) as u32).to_le_bytes()].concat();
            let (mut code, mut found) = ([0; RUN + LONGEST], Vec::new());
            code[at..][..branch.len()].copy_from_slice(&branch);
            for cluster in clusters(functions).iter().filter(|cluster| cluster.contains(&target.0)) {
                search(run, &code, (cluster, &mut [0; _]), |target, source| found.push((target, source)));
            }
            assert!(found.contains(&(target, source)), "{functions:?} {source} {target}");
        }
    }
}
