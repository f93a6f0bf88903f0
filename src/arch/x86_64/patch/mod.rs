//! Makes sites jump: decides which instructions to move out of the way, and writes the trampolines that run them.
//!
//! A jump takes five bytes, and a site may have one. So instructions near the site move to a trampoline, which calls
//! the site's hook where the site was. Wherever control can still arrive among the moved instructions, a jump to the
//! trampoline is written, and nothing that control can reach is overwritten. A place with only two bytes to spare
//! jumps to an island: five unused bytes nearby, which jump on. A place with one byte does so too, if the byte after
//! it happens to be a displacement that leads to where an island can be made.
//!
//! Everything here is a pure function of a file's bytes. [`plan`] does not depend on where the file is loaded.

mod arrangement;
mod assembler;
mod body;
mod emit;
mod inbound;
mod instruction;
#[cfg(test)]
mod tests;

use std::cell::LazyCell;
use std::ops::Range;

use hashbrown::HashMap;

use super::code::{Code, Fixed, direct_target};
use crate::address::{FileAddress, Point, When};
use crate::elf::Elf;
use arrangement::Arrangement;
pub use assembler::{FILTER_OFFSET, FILTER_SIZE};
use body::{Body, MOST_PADDING};
pub use emit::{Trampoline, Write};
use inbound::Inbound;
pub use instruction::{DISPLACED_SIZE, Instruction, LONGEST_INSTRUCTION, Stack};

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
    /// Whether every point has a patch that [stands alone](Patch::stands_alone).
    is_piecemeal: bool,
}

impl Plan {
    /// Whether a plan that was made apart, for other points of the same file, can be applied together with this one.
    pub fn can_take(&self, other: &Plan) -> bool {
        self.is_piecemeal && other.is_piecemeal
    }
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
    #[error("it lies in or beside a restartable sequence (rseq), whose instructions must not move or change")]
    Restartable,
    #[error("it is the code with which a signal handler returns, which unwinders know by its bytes")]
    SignalReturn,
    #[error("the program's signal handler knows its instruction by its address")]
    KnownFault,
}

impl Refusal {
    /// Whether the point can safely have a breakpoint instead.
    pub fn allows_breakpoint(self) -> bool {
        !matches!(self, Refusal::Restartable | Refusal::SignalReturn)
    }

    /// The refusal for a point whose instruction must stay as it is, if it must.
    pub fn if_fixed(code: &Code<'_>, point: Point) -> Option<Refusal> {
        let function = code.function_at(point.address)?;
        let instruction = function.holding(point.address)?;
        Some(match code.fixed(instruction, function.range.start)? {
            Fixed::Restartable => Refusal::Restartable,
            Fixed::SignalReturn => Refusal::SignalReturn,
            Fixed::KnownFault => Refusal::KnownFault,
        })
    }
}

/// The changes to one function, or to a few neighbours, which share a trampoline.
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
    /// Whether it is a system call that stays at its address, so that its copy only leads back there.
    anchored: bool,
    /// Whether it is a direct jump within its own function.
    stays_in_function: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Jump {
    at: FileAddress,
    original: Vec<u8>,
    to: Destination,
    /// A prefix that means nothing to this jump, and is the displacement of a one-byte jump just before it.
    prefix: Option<u8>,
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

    /// Whether it only replaces the instruction at its point with a jump, and so uses nothing that another point needs.
    fn stands_alone(&self) -> bool {
        let ([point], [moved], [jump]) = (&self.points[..], &self.moved[..], &self.jumps[..]) else { return false };
        point.when == When::Reached
            && [moved.address, jump.at] == [point.address; 2]
            && jump.to == Destination::Copy(point.address)
            && jump.original.len() <= moved.bytes.len()
    }

    /// The bytes of the file that the patch overwrites.
    pub fn overwrites(&self) -> impl Iterator<Item = Range<FileAddress>> {
        self.jumps.iter().map(|jump| jump.at..jump.at + jump.original.len() as u64)
    }
}

/// Functions that are planned together, in order.
type Group = Vec<Range<FileAddress>>;

/// Plans jumps for all the points wanted in `elf`. Plans made apart for one file must not be applied together,
/// unless [`Plan::can_take`] allows it.
///
/// Go code that `has_run` may have preempted goroutines in it, which leaves less room for jumps.
/// `memo` holds the parts of the file's earlier plans.
pub fn plan(elf: &Elf, points: &[Point], has_run: bool, memo: &mut Memo) -> Plan {
    if points.is_empty() {
        return Plan::default();
    }
    let mut points = points.to_vec();
    points.sort_unstable();
    points.dedup();
    let code = Code::new(elf);
    let groups = merge(points.iter().filter_map(|point| Some(vec![code.bounds(point.address)?])).collect());
    let mut planner = Planner { code: &code, preempted: has_run && elf.is_go(), memo };
    let plan = planner.plan(&groups, &points);
    // A function too small to hold an island may find room for it in a neighbour.
    let cramped = plan.refused.iter().filter(|(_, refusal)| matches!(refusal, Refusal::NoRoom | Refusal::Restartable));
    let wider: Vec<_> = cramped.map(|(point, _)| neighbourhood(&code, point.address)).collect();
    let is_wider = !wider.is_empty();
    let groups = merge([groups, wider].concat());
    let plan = if is_wider { planner.plan(&groups, &points) } else { plan };
    // A system call can do without its hooks at no risk, so they give way to a point that would need a breakpoint.
    let crowded = plan.refused.iter().filter(|(point, _)| !point.when.is_at_syscall());
    let crowded = Vec::from_iter(crowded.filter_map(|(point, _)| code.bounds(point.address)));
    let gives_way =
        |point: &mut Point| point.when.is_at_syscall() && crowded.iter().any(|it| it.contains(&point.address));
    let yielding = Vec::from_iter(points.extract_if(.., gives_way).map(|point| (point, Refusal::NoRoom)));
    if yielding.is_empty() {
        return plan;
    }
    let mut roomier = planner.plan(&groups, &points);
    let breakpoints = |plan: &Plan| plan.refused.iter().filter(|(point, _)| !point.when.is_at_syscall()).count();
    roomier.refused.extend(yielding);
    if breakpoints(&roomier) < breakpoints(&plan) { roomier } else { plan }
}

/// The functions that a short jump from `address` can reach.
fn neighbourhood(code: &Code<'_>, address: FileAddress) -> Group {
    let mut group = Group::new();
    let mut at = FileAddress(address.0.saturating_sub(128));
    while at < address + 128 {
        let range = code.bounds(at);
        at = range.as_ref().map_or(at + 1, |range| range.end);
        group.extend(range.filter(|range| range.contains(&address) || code.starts_function(range.start)));
    }
    group
}

/// Puts groups in order, and joins those that overlap. Of two functions that overlap, the first is kept.
fn merge(mut groups: Vec<Group>) -> Vec<Group> {
    groups.retain(|group| !group.is_empty());
    groups.sort_by_key(|group| group[0].start);
    let mut merged: Vec<Group> = Vec::new();
    for group in groups {
        match merged.last_mut().filter(|last| group[0].start < last[last.len() - 1].end) {
            Some(last) => {
                let end = last[last.len() - 1].end;
                last.extend(group.into_iter().filter(|range| range.start >= end));
            }
            None => merged.push(group),
        }
    }
    merged
}

/// A group to be planned.
#[derive(PartialEq, Eq, Hash)]
struct Task {
    group: Group,
    points: Vec<Point>,
    /// Where the next group begins, if that is near.
    ceiling: FileAddress,
    preempted: bool,
}

/// The plans of the groups of one file, each with the lowest address that it was allowed to use.
#[derive(Default)]
pub struct Memo(HashMap<Task, Vec<(FileAddress, Plan)>>);

/// Plans the points of one file, perhaps several times over with a few groups changed.
struct Planner<'a> {
    code: &'a Code<'a>,
    preempted: bool,
    memo: &'a mut Memo,
}

impl Planner<'_> {
    fn plan(&mut self, groups: &[Group], mut points: &[Point]) -> Plan {
        let (elf, mut tasks) = (self.code.elf, Vec::new());
        for (index, group) in groups.iter().enumerate() {
            let (end, own) = (group[group.len() - 1].end, points);
            // What lies further above than any padding makes no difference.
            let ceiling = groups.get(index + 1).into_iter().fold(end + MOST_PADDING, |it, next| it.min(next[0].start));
            let own = &own[..own.partition_point(|point| point.address < end)];
            points = &points[own.len()..];
            tasks.push(Task { group: group.clone(), points: own.to_vec(), ceiling, preempted: self.preempted });
        }
        // Neighbours share the padding between them, so a new group can change the plan of the next.
        let is_new = Vec::from_iter(tasks.iter().map(|task| !self.memo.0.contains_key(task)));
        let is_searched = |index: usize| is_new[index] || is_new[index.saturating_sub(1)];
        let functions = Vec::from_iter(
            (0..groups.len()).filter(|&index| is_searched(index)).flat_map(|index| groups[index].clone()),
        );
        elf.expect_lookups(functions.iter().map(|function| function.start));
        let inbound = LazyCell::new(|| Inbound::scan(elf, &functions));
        let (mut plan, mut floor) = (Plan::default(), FileAddress(0));
        for (index, task) in tasks.into_iter().enumerate() {
            // What lies further below than any padding makes no difference.
            floor = floor.max(FileAddress(task.group[0].start.0.saturating_sub(MOST_PADDING)));
            let is_known = self.memo.0.get(&task).is_some_and(|parts| parts.iter().any(|part| part.0 == floor));
            let made = (!is_known).then(|| match is_searched(index) {
                true => plan_group(self.code, &inbound, &task, floor),
                false => plan_group(self.code, &Inbound::scan(elf, &task.group), &task, floor),
            });
            self.code.forget_functions();
            let end = task.group[task.group.len() - 1].end;
            let parts = self.memo.0.entry(task).or_default();
            parts.extend(made.map(|made| (floor, made)));
            let (_, part) = parts.iter().find(|part| part.0 == floor).expect("it has been made");
            floor = part.patches.iter().flat_map(Patch::overwrites).map(|range| range.end).fold(end, Ord::max);
            plan.patches.extend_from_slice(&part.patches);
            plan.refused.extend_from_slice(&part.refused);
        }
        plan.refused.extend(points.iter().map(|&point| (point, Refusal::Undecodable)));
        for (point, refusal) in &mut plan.refused {
            // A function with a sequence in it is among the hottest of its program, and no place for a breakpoint.
            let is_beside = self.code.bounds(point.address).is_some_and(|function| self.code.is_restartable(&function));
            let fixed = Refusal::if_fixed(self.code, *point);
            *refusal = fixed.or(is_beside.then_some(Refusal::Restartable)).unwrap_or(*refusal);
        }
        plan.is_piecemeal = plan.refused.is_empty() && plan.patches.iter().all(Patch::stands_alone);
        plan
    }
}

fn plan_group(code: &Code<'_>, inbound: &Inbound<'_>, task: &Task, mut floor: FileAddress) -> Plan {
    let (mut plan, mut body, mut wanted) = (Plan::default(), Body::default(), Vec::new());
    let (group, mut points) = (&task.group, &task.points[..]);
    let mut refuse = |points: &[Point], why| plan.refused.extend(points.iter().map(|&point| (point, why)));
    for (index, range) in group.iter().enumerate() {
        let (before, rest) = points.split_at(points.partition_point(|point| point.address < range.start));
        refuse(before, Refusal::Undecodable);
        let own;
        (own, points) = rest.split_at(rest.partition_point(|point| point.address < range.end));
        let available = floor.max(body.end())..group.get(index + 1).map_or(task.ceiling, |next| next.start);
        match Body::read(code, inbound, range.clone(), available, own) {
            Ok(mut function) => {
                if task.preempted {
                    function.allow_for_preemption(code, range);
                }
                body.append(function);
                wanted.extend(own);
            }
            Err(refusal) => refuse(own, refusal),
        }
        floor = range.end;
    }
    let patch = plan_body(code.elf, body, wanted, &mut plan.refused);
    plan.patches.extend(patch);
    plan
}

fn plan_body(elf: &Elf, mut body: Body, mut wanted: Vec<Point>, refused: &mut Vec<(Point, Refusal)>) -> Option<Patch> {
    // The points that have the worst to fall back on get the first choice.
    wanted.sort_by_key(|point| (point.when.is_at_syscall(), point.when.is_at_syscall() && point.when != When::Calling));
    loop {
        let mut arrangement = Arrangement::new(elf, &body);
        let mut failed = Vec::new();
        wanted.retain(|&point| {
            let placed = body.must_move(point).and_then(|pieces| arrangement.place(&pieces));
            failed.extend(placed.err().map(|refusal| (point, refusal)));
            placed.is_ok()
        });
        if failed.is_empty() {
            wanted.sort_unstable();
            return (!wanted.is_empty()).then(|| arrangement.finish(wanted));
        }
        // The others are placed afresh, around the breakpoints that these will get.
        for &(point, _) in &failed {
            body.fix(point);
        }
        refused.append(&mut failed);
    }
}

/// The branches by which a function loops back to a [`Entered`](crate::address::When::Entered) point. Arriving by one does not fire it.
pub fn back_edges(code: &Code<'_>, point: Point) -> Vec<FileAddress> {
    let Some(function) = code.function_at(point.address) else { return Vec::new() };
    let loops =
        function.instructions.iter().filter(|at| direct_target(at) == Some(point.address) && !at.is_call_near());
    // A function that only jumps to itself is left to fire each time round.
    loops.map(|instruction| FileAddress(instruction.ip())).filter(|&edge| edge != point.address).collect()
}
