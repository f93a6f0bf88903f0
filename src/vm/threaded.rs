//! How a firing runs in the agent: each operation is a function of its own, which jumps to the next one's.
//!
//! An operation saves only the registers that it needs itself, the processor predicts each jump separately, and nothing
//! is set up until a quick operation declines. Every call of a handler must compile to a jump, or a long clause would
//! use up the stack. The agent is always optimised, and a test of its machine code checks this.

use super::code::{Op, for_each_op};
use super::host::Host;
use super::image::{Counter, Site, Start};
use super::machine::Machine;
use super::quick::{Known, Step, step};
use super::sequences::{EACH_CLAUSE, Input, Part, SEQUENCES, any};
use super::state::{GlobalState, ThreadState};

/// A host that finds the globals by itself, which leaves the handlers one more register.
pub trait Resident: Host + Sized {
    fn globals() -> &'static GlobalState;
}

/// Runs the rest of a clause, and says whether the machine has run the rest of the firing too.
type Handler<H> = for<'a> fn(&'a mut H, &'a ThreadState, Counter<'a>, Site<'a>) -> bool;
type MachineHandler<H> = for<'a> fn(&mut Machine<'a, H>, &'a ThreadState, Counter<'a>);

impl Op {
    /// Whether a thorough `step` may take what a plain one has declined.
    #[inline(always)]
    fn has_rarer_cases(self) -> bool {
        matches!(
            self,
            Op::Timestamp
                | Op::LoadElement
                | Op::StoreElement
                | Op::AddElement
                | Op::AggregateUnkeyed
                | Op::AggregateByInteger
                | Op::AggregateByText
                | Op::AggregateByArgument
        )
    }
}

/// Runs the clauses enabled at a site.
#[inline(always)]
pub fn fire<H: Resident>(host: &mut H, thread: &ThreadState, Start(site, first): Start) {
    thread.begin();
    dispatch(host, thread, first, site);
}

#[inline(never)]
fn each_clause<'a, H: Resident>(host: &'a mut H, thread: &'a ThreadState, _: Counter<'a>, site: Site<'a>) -> bool {
    let (mut cursor, mut counter) = site.start();
    while !dispatch(host, thread, counter, site) {
        let Some(next) = cursor.advance() else { break };
        counter = next;
    }
    true
}

#[inline(always)]
fn dispatch<'a, H: Resident>(host: &'a mut H, thread: &'a ThreadState, counter: Counter<'a>, site: Site<'a>) -> bool {
    let handlers = const { &handlers::<H>() };
    // SAFETY: the linker has given the instruction the number of an operation or a sequence.
    let handler = unsafe { handlers.get_unchecked(counter.linked().handler as usize) };
    handler(host, thread, counter, site)
}

/// One for each operation, then one for each sequence, then `each_clause`.
const fn handlers<H: Resident>() -> [Handler<H>; EACH_CLAUSE + 1] {
    macro_rules! numbered {
        ($($number:literal)*) => { [$(run::<H, { Op::ALL.len() as u8 + $number }>),*] };
    }
    let operations: [Handler<H>; Op::ALL.len()] = for_each_op!(run::<H>);
    let sequences: [Handler<H>; SEQUENCES.len()] = numbered!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18);
    let mut all = [each_clause::<H> as Handler<H>; _];
    let (first, second) = all.split_at_mut(operations.len());
    first.copy_from_slice(&operations);
    second.split_at_mut(sequences.len()).0.copy_from_slice(&sequences);
    all
}

/// What a handler runs at place `at`.
const fn part(handler: u8, at: usize) -> Option<Part> {
    match (handler as usize).checked_sub(Op::ALL.len()) {
        None if at == 0 => Some(any(Op::ALL[handler as usize])),
        Some(sequence) if at < SEQUENCES[sequence].len() => Some(SEQUENCES[sequence][at]),
        _ => None,
    }
}

#[inline(never)]
fn run<'a, H: Resident, const HANDLER: u8>(
    host: &'a mut H,
    thread: &'a ThreadState,
    counter: Counter<'a>,
    site: Site<'a>,
) -> bool {
    attempt::<H, HANDLER, false>(host, thread, counter, site)
}

#[inline(never)]
fn run_thoroughly<'a, H: Resident, const OP: u8>(
    host: &'a mut H,
    thread: &'a ThreadState,
    counter: Counter<'a>,
    site: Site<'a>,
) -> bool {
    attempt::<H, OP, true>(host, thread, counter, site)
}

#[inline(always)]
fn attempt<'a, H: Resident, const HANDLER: u8, const THOROUGH: bool>(
    host: &'a mut H,
    thread: &'a ThreadState,
    mut counter: Counter<'a>,
    site: Site<'a>,
) -> bool {
    // Results reach their registers only when the handler is left, and not at all if the clause ends in it.
    let (first, mut results) = (counter, [None; 4]);
    // A loop might not be unrolled, and each step must be compiled for its own part.
    macro_rules! each_part {
        ($at:ident => $body:expr) => {
            each_part!($at => $body; 0 1 2 3)
        };
        ($at:ident => $body:expr; $($number:literal)*) => {
            $({
                const $at: usize = $number;
                $body
            })*
        };
    }
    const { assert!(part(HANDLER, 4).is_none()) };
    let store = |results: [Option<u64>; 4]| {
        each_part!(AT => if let Some(result) = results[AT] {
            // SAFETY: that instruction has been run.
            thread.register(unsafe { first.skip(AT as u32) }.instruction().a).set(result)
        });
    };
    each_part!(AT => if let Some(Part { op, inputs: [a, b, c], kind }) = const { part(HANDLER, AT) } {
        let value = |input| match input {
            Input::Any => None,
            Input::Unread | Input::Zero => Some(0),
            Input::From(earlier) => results[earlier],
        };
        let known = Known { op, inputs: [value(a), value(b), value(c)], kind };
        match step::<THOROUGH, H>(known, host, thread, H::globals(), site, counter, 0) {
            Step::Next => {}
            Step::Result(result) => results[AT] = Some(result),
            Step::End => return false,
            Step::Jump(next) => {
                store(results);
                return dispatch(host, thread, next, site);
            }
            Step::Declined => {
                store(results);
                let thorough: &[Handler<H>; Op::ALL.len()] = const { &for_each_op!(run_thoroughly::<H>) };
                let handler = if !THOROUGH && op.has_rarer_cases() { thorough[op as usize] } else { decline };
                return handler(host, thread, counter, site);
            }
        }
        // SAFETY: `End` does not come this far.
        counter = unsafe { counter.skip(1) };
    });
    store(results);
    dispatch(host, thread, counter, site)
}

#[inline(never)]
fn decline<'a, H: Resident>(host: &'a mut H, thread: &'a ThreadState, counter: Counter<'a>, site: Site<'a>) -> bool {
    start_machine(&mut Machine::new(host, thread, H::globals(), site.clause_of(counter)), thread, counter);
    // If the result were known, handlers would call this function and not jump to it.
    core::hint::black_box(true)
}

/// Out of line, so that handlers are only ever jumped to.
#[inline(never)]
fn start_machine<'a, H: Resident>(machine: &mut Machine<'a, H>, thread: &'a ThreadState, counter: Counter<'a>) {
    dispatch_in_machine(machine, thread, counter)
}

#[inline(always)]
fn dispatch_in_machine<'a, H: Resident>(machine: &mut Machine<'a, H>, thread: &'a ThreadState, counter: Counter<'a>) {
    let handlers: &[MachineHandler<H>; Op::ALL.len()] = const { &for_each_op!(run_in_machine::<H>) };
    handlers[counter.instruction().op as usize](machine, thread, counter)
}

#[inline(never)]
fn run_in_machine<'a, H: Resident, const OP: u8>(
    machine: &mut Machine<'a, H>,
    thread: &'a ThreadState,
    counter: Counter<'a>,
) {
    if let Some(next) = machine.run(const { Op::ALL[OP as usize] }, thread, counter) {
        dispatch_in_machine(machine, thread, next)
    }
}
