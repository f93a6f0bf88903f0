//! How a firing runs in the agent: each operation is a function of its own, which jumps to the next one's.
//!
//! An operation saves only the registers that it needs itself, the processor predicts each jump separately, and nothing
//! is set up until a quick operation declines. Every call of a handler must compile to a jump, or a long clause would
//! use up the stack. The agent is always optimised, and a test of its machine code checks this.

use super::code::{Op, for_each_op};
use super::host::Host;
use super::image::{Counter, Cursor, Site};
use super::machine::Machine;
use super::quick::{Step, step};
use super::state::{GlobalState, ThreadState};

/// A host that finds the globals by itself, which leaves the handlers one more register.
pub trait Resident: Host + Sized {
    fn globals() -> &'static GlobalState;
}

/// The last argument is the bytes of temporaries in use.
type Handler<H> = for<'a> fn(&'a mut H, &'a ThreadState, Counter<'a>, Cursor<'a>, u32);
type MachineHandler<H> = for<'a> fn(&mut Machine<'a, H>, &'a ThreadState, Counter<'a>);

impl Op {
    /// Whether a thorough `step` may take what a plain one has declined.
    #[inline(always)]
    fn has_rarer_cases(self) -> bool {
        matches!(self, Op::Argument | Op::AggregateUnkeyed | Op::AggregateByInteger | Op::AggregateByText)
    }
}

/// Runs the clauses enabled at `site`.
#[inline(always)]
pub fn fire<H: Resident>(host: &mut H, thread: &ThreadState, site: Site) {
    let (cursor, counter) = thread.begin(site);
    dispatch(host, thread, counter, cursor, 0)
}

#[inline(always)]
fn dispatch<'a, H: Resident>(
    host: &'a mut H,
    thread: &'a ThreadState,
    counter: Counter<'a>,
    cursor: Cursor<'a>,
    temporaries: u32,
) {
    let handlers: &[Handler<H>; Op::ALL.len()] = const { &for_each_op!(run::<H>) };
    handlers[counter.instruction().op as usize](host, thread, counter, cursor, temporaries)
}

#[inline(never)]
fn run<'a, H: Resident, const OP: u8>(
    host: &'a mut H,
    thread: &'a ThreadState,
    counter: Counter<'a>,
    cursor: Cursor<'a>,
    temporaries: u32,
) {
    attempt::<H, OP, false>(host, thread, counter, cursor, temporaries)
}

#[inline(never)]
fn run_thoroughly<'a, H: Resident, const OP: u8>(
    host: &'a mut H,
    thread: &'a ThreadState,
    counter: Counter<'a>,
    cursor: Cursor<'a>,
    temporaries: u32,
) {
    attempt::<H, OP, true>(host, thread, counter, cursor, temporaries)
}

#[inline(always)]
fn attempt<'a, H: Resident, const OP: u8, const THOROUGH: bool>(
    host: &'a mut H,
    thread: &'a ThreadState,
    counter: Counter<'a>,
    mut cursor: Cursor<'a>,
    mut temporaries: u32,
) {
    let op = const { Op::ALL[OP as usize] };
    match step::<THOROUGH>(op, host, thread, H::globals(), cursor, counter, &mut temporaries) {
        Step::Next(next) => dispatch(host, thread, next, cursor, temporaries),
        Step::End => {
            if let Some(next) = cursor.advance() {
                dispatch(host, thread, next, cursor, 0)
            }
        }
        Step::Declined if !THOROUGH && op.has_rarer_cases() => {
            run_thoroughly::<H, OP>(host, thread, counter, cursor, temporaries)
        }
        Step::Declined => decline(host, thread, counter, cursor, temporaries),
    }
}

#[inline(never)]
fn decline<'a, H: Resident>(
    host: &'a mut H,
    thread: &'a ThreadState,
    counter: Counter<'a>,
    cursor: Cursor<'a>,
    temporaries: u32,
) {
    start_machine(&mut Machine::new(host, thread, H::globals(), cursor, temporaries), thread, counter)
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
