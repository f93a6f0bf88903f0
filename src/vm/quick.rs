//! The operations that need only registers and variables, and can neither fault nor call out.
//!
//! A firing starts in a loop of these alone, which has nothing to set up or save. That is all that most predicates and
//! most aggregations by integers need. At the first other operation it carries on in the [`Machine`], whose loop takes
//! these operations from here too.

use super::aggregate::quantize;
use super::code::{Instruction, Op};
use super::host::Host;
use super::image::{Counter, Site, SourceKind};
use super::machine::Machine;
use super::state::{GlobalState, ThreadState};
use super::table::{Header, Key};

/// Runs the clauses enabled at `site`.
#[inline(always)]
pub fn fire<H: Host>(host: &mut H, thread: &ThreadState, globals: &GlobalState, site: Site) {
    let (mut cursor, mut counter) = site.start();
    loop {
        counter = match step(host, thread, globals, site, counter) {
            Step::Next(next) => next,
            Step::End => match cursor.advance() {
                Some(next) => next,
                None => return,
            },
            Step::Declined => return Machine::resume_at(host, thread, globals, cursor, counter),
        };
    }
}

pub enum Step<'a> {
    Next(Counter<'a>),
    /// The clause is over.
    End,
    /// The instruction needs the [`Machine`], and nothing has been done.
    Declined,
}

/// Cuts a value to a width and extends it, as `Field::Width` describes.
#[inline(always)]
pub fn extend(value: u64, shift: u8, mask: u64) -> u64 {
    (value as i64).wrapping_shl(shift.into()).wrapping_shr(shift.into()) as u64 & mask
}

/// The header of the entry that an aggregating instruction adds to.
#[inline(always)]
pub fn bucket_header(thread: &ThreadState, instruction: &Instruction) -> Header {
    Header(instruction.imm).with_detail(thread.register(instruction.c).get())
}

/// Runs the instruction at `counter`, which is in one of the clauses of `site`.
#[inline(always)]
pub fn step<'a>(
    host: &mut impl Host,
    thread: &ThreadState,
    globals: &GlobalState,
    site: Site<'a>,
    counter: Counter<'a>,
) -> Step<'a> {
    let instruction = counter.instruction();
    let b = || thread.register(instruction.b).get();
    let v = || thread.register(instruction.c).get().wrapping_add(instruction.imm);
    let out = |value: u64| thread.register(instruction.a).set(value);
    let sized = |value: u64| extend(value, instruction.c, instruction.imm);
    // Where a clause often ends, looking for that is cheaper than dispatching on it.
    let perhaps_last = |next: Counter<'a>| if next.instruction().op == Op::End { Step::End } else { Step::Next(next) };
    macro_rules! jump_if {
        ($condition:expr) => {
            if $condition {
                // SAFETY: this is a jump, and `x` is its target.
                return perhaps_last(unsafe { counter.skip(instruction.x) });
            }
        };
    }
    macro_rules! aggregate {
        ($words:expr) => {{
            let key = Key::new(bucket_header(thread, instruction), $words);
            if !thread.add_at_home(key, Header(instruction.imm).kind(), thread.register(instruction.a).get()) {
                core::hint::cold_path();
                return Step::Declined;
            }
            // SAFETY: this is not `End`.
            return perhaps_last(unsafe { counter.skip(1) });
        }};
    }
    match instruction.op {
        Op::End => return Step::End,
        Op::Jump => jump_if!(true),
        Op::JumpEqual => jump_if!(b() == v()),
        Op::JumpNotEqual => jump_if!(b() != v()),
        Op::JumpLess => jump_if!((b() as i64) < v() as i64),
        Op::JumpLessOrEqual => jump_if!(b() as i64 <= v() as i64),
        Op::JumpGreater => jump_if!(b() as i64 > v() as i64),
        Op::JumpGreaterOrEqual => jump_if!(b() as i64 >= v() as i64),
        Op::JumpBelow => jump_if!(b() < v()),
        Op::JumpBelowOrEqual => jump_if!(b() <= v()),
        Op::JumpAbove => jump_if!(b() > v()),
        Op::JumpAboveOrEqual => jump_if!(b() >= v()),

        Op::Move => out(v()),
        Op::Extend => out(sized(b())),
        Op::Add => out(b().wrapping_add(v())),
        Op::Subtract => out(b().wrapping_sub(v())),
        Op::Multiply => out(b().wrapping_mul(v())),
        Op::And => out(b() & v()),
        Op::Or => out(b() | v()),
        Op::Xor => out(b() ^ v()),
        Op::ShiftLeft => out(b().wrapping_shl(v() as u32)),
        Op::ShiftRight => out(b().wrapping_shr(v() as u32)),
        Op::ShiftRightSigned => out((b() as i64).wrapping_shr(v() as u32) as u64),

        Op::Argument => {
            // SAFETY: this is an `Argument`, in one of the site's clauses.
            let source = unsafe { counter.source(site) };
            if source.kind != SourceKind::Register {
                return Step::Declined;
            }
            out(source.in_register(host));
        }
        Op::String => out(instruction.imm),
        Op::ProbeName if site.name(instruction.x).size() as u64 <= instruction.imm => out(site.name(instruction.x).0),

        Op::LoadVariable => out(sized(thread.variable(instruction.x).get())),
        Op::StoreVariable => thread.variable(instruction.x).set(v()),
        Op::LoadGlobal => out(sized(globals.variable(instruction.x).get())),
        Op::StoreGlobal => globals.variable(instruction.x).set(v()),
        Op::AddGlobal => out(globals.variable(instruction.x).fetch_add(v())),

        Op::AggregateUnkeyed => aggregate!(&[]),
        Op::AggregateByInteger => aggregate!(core::slice::from_ref(thread.register(instruction.b))),
        Op::Quantize => out(quantize(b() as i64) as u64),
        _ => return Step::Declined,
    }
    // SAFETY: `End` does not come this far.
    Step::Next(unsafe { counter.skip(1) })
}
