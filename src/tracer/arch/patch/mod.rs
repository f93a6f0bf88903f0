//! Makes sites jump: decides which instructions to move out of the way, and writes the trampolines that run them.
//!
//! A jump takes five bytes, and a site may have one. So instructions near the site move to a trampoline, which calls
//! the site's hook where the site was. Wherever control can still arrive among the moved instructions, a jump to the
//! trampoline is written, and nothing that control can reach is overwritten. A place with only two bytes to spare
//! jumps to an island: five unused bytes nearby, which jump on.
//!
//! Everything here is a pure function of a file's bytes. [`plan`] does not depend on where the file is loaded.

mod assembler;
mod body;
mod emit;
mod inbound;
mod instruction;
mod layout;
#[cfg(test)]
mod tests;

use std::ops::Range;

use crate::probe::x86::{Code, direct_target};
use crate::probe::{Elf, FileAddress, Point, When};
pub use assembler::OutOfReach;
use body::Body;
pub use emit::{Boundary, Trampoline, Write};
use inbound::Inbound;
pub use instruction::{DISPLACED_SIZE, Instruction, Stack};
use layout::Layout;

const NEAR_JUMP: u64 = 5;
const SHORT_JUMP: u64 = 2;

/// How to make the points of one file jump.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// No two write to the same byte.
    pub patches: Vec<Patch>,
    /// No patch moves or overwrites the instructions of these points, or their [`back_edges`], so they can take
    /// breakpoints.
    pub refused: Vec<(Point, Refusal)>,
}

/// Why a point cannot be made to jump.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the code around it cannot be decoded")]
    Undecodable,
    #[error("its function's exception table cannot be read")]
    LandingPads,
    #[error("its instruction cannot run at another address")]
    Immovable,
    #[error("branches land too close to it to leave room for a jump")]
    NoRoom,
}

/// The changes to one function, which share a trampoline.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Patch {
    points: Vec<Point>,
    /// In the order of their addresses.
    moved: Vec<Moved>,
    /// In an order in which the program is right after each one.
    jumps: Vec<Jump>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Moved {
    address: FileAddress,
    bytes: Vec<u8>,
    /// Whether control can still arrive at the original address, where a jump then stands.
    is_entry: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Jump {
    at: FileAddress,
    original: Vec<u8>,
    to: Destination,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Destination {
    /// The trampoline's copy of the instruction at this address.
    Copy(FileAddress),
    Island(FileAddress),
}

impl Patch {
    /// The points that this patch hooks, in order.
    pub fn points(&self) -> &[Point] {
        &self.points
    }

    /// The bytes of the file that the patch overwrites.
    pub fn overwrites(&self) -> impl Iterator<Item = Range<FileAddress>> {
        self.jumps.iter().map(|jump| jump.at..jump.at + jump.original.len() as u64)
    }
}

/// Plans jumps for all the points wanted in `elf`. Plans made apart for one file must not be applied together.
pub fn plan(elf: &Elf, points: &[Point]) -> Plan {
    let mut plan = Plan::default();
    if points.is_empty() {
        return plan;
    }
    let mut points = points.to_vec();
    points.sort_unstable();
    points.dedup();
    let code = Code::new(elf);
    let mut functions: Vec<(Range<FileAddress>, Vec<Point>)> = Vec::new();
    for point in points {
        match functions.last_mut() {
            Some((range, points)) if range.contains(&point.address) => points.push(point),
            last => match code.bounds(point.address) {
                Some(range) if last.is_none_or(|(last, _)| last.end <= range.start) => {
                    functions.push((range, vec![point]))
                }
                _ => plan.refused.push((point, Refusal::Undecodable)),
            },
        }
    }
    let ranges: Vec<_> = functions.iter().map(|(range, _)| range.clone()).collect();
    let inbound = Inbound::scan(elf, &ranges);
    // Neighbours share the padding between them.
    let mut unclaimed = FileAddress(0);
    for (index, (range, points)) in functions.iter().enumerate() {
        let limit = ranges.get(index + 1).map_or(FileAddress(u64::MAX), |next| next.start);
        match Body::read(&code, &inbound, range.clone(), unclaimed..limit, points) {
            Ok(body) => plan.patches.extend(plan_function(elf, body, points, &mut plan.refused)),
            Err(refusal) => plan.refused.extend(points.iter().map(|&point| (point, refusal))),
        }
        let written = plan.patches.last().and_then(|patch| patch.overwrites().map(|range| range.end).max());
        unclaimed = range.end.max(written.unwrap_or_default());
    }
    plan
}

fn plan_function(elf: &Elf, mut body: Body, points: &[Point], refused: &mut Vec<(Point, Refusal)>) -> Option<Patch> {
    let mut wanted = points.to_vec();
    loop {
        let mut layout = Layout::new(&body);
        let mut failed = Vec::new();
        wanted.retain(|&point| {
            let placed = body.must_move(point).and_then(|slots| layout.place(&slots));
            failed.extend(placed.err().map(|refusal| (point, refusal)));
            placed.is_ok()
        });
        if failed.is_empty() {
            return (!wanted.is_empty()).then(|| layout.finish(elf, wanted));
        }
        // The others are placed afresh, around the breakpoints that these will get.
        for &(point, _) in &failed {
            body.fix(point);
        }
        refused.append(&mut failed);
    }
}

/// The branches by which a function loops back to a [`When::Entered`] point. Arriving by one does not fire it.
pub fn back_edges(code: &Code<'_>, point: Point) -> Vec<FileAddress> {
    let Some(function) = code.function_at(point.address).filter(|_| point.when == When::Entered) else {
        return Vec::new();
    };
    let loops =
        function.instructions.iter().filter(|at| direct_target(at) == Some(point.address) && !at.is_call_near());
    loops.map(|instruction| FileAddress(instruction.ip())).collect()
}
