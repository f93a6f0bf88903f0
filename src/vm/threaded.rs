//! How a firing runs in the agent: each operation, and each common sequence of them, is a function of its own which
//! jumps to the next one's.
//!
//! A function saves only the registers that it needs itself, and the processor predicts each jump separately. An
//! instruction is tried in its commonest case, then thoroughly, and then by the machine, which is not set up until one
//! needs it. Every call of a handler must compile to a jump, or a long clause would use up the stack. The agent is
//! always optimised, and a test of its machine code checks this.

use core::mem::offset_of;

use super::code::{Op, for_each_op};
use super::host::Host;
use super::image::{Counter, Site, Start};
use super::machine::Machine;
use super::quick::{Known, Step, step};
use super::sequences::{EACH_CLAUSE, Input, MOST_PARTS, Part, SEQUENCES, any};
use super::state::{GlobalState, ThreadState};

/// A host that finds the globals by itself, which leaves the handlers one more register.
pub trait Resident: Host + Sized {
    fn globals<'a>(&self) -> &'a GlobalState
    where
        Self: 'a;
}

/// A handler runs the rest of a clause. It returns `true` if the machine has run the rest of the firing as well.
pub type Handler<'a, S> = extern "C" fn(&mut S, &'a ThreadState, Counter<'a>, Site<'a>) -> bool;

/// What the handlers work on: the host alone, or the machine once it has been set up.
trait Stage<'a>: Sized {
    type Host: Resident + 'a;

    fn host(&mut self) -> &mut Self::Host;

    /// The bytes of temporaries in use.
    fn temporaries(&self) -> u32;

    /// Goes on from the end of a clause.
    fn end(&mut self, thread: &'a ThreadState) -> bool;

    /// Goes on from an `op` that `step` has declined.
    fn decline(&mut self, op: Op, thread: &'a ThreadState, counter: Counter<'a>, site: Site<'a>) -> bool;
}

impl<'a, H: Resident + 'a> Stage<'a> for H {
    type Host = H;

    #[inline(always)]
    fn host(&mut self) -> &mut H {
        self
    }

    #[inline(always)]
    fn temporaries(&self) -> u32 {
        0
    }

    #[inline(always)]
    fn end(&mut self, _: &ThreadState) -> bool {
        false
    }

    #[inline(always)]
    fn decline(&mut self, _: Op, thread: &'a ThreadState, counter: Counter<'a>, site: Site<'a>) -> bool {
        start_machine(self, thread, counter, site)
    }
}

impl<'a, H: Resident + 'a> Stage<'a> for Machine<'a, H> {
    type Host = H;

    #[inline(always)]
    fn host(&mut self) -> &mut H {
        self.host
    }

    #[inline(always)]
    fn temporaries(&self) -> u32 {
        self.clause.temporaries
    }

    #[inline(always)]
    fn end(&mut self, thread: &'a ThreadState) -> bool {
        let Some(next) = self.next_clause() else { return true };
        dispatch(self, thread, next, self.cursor.site())
    }

    #[inline(always)]
    fn decline(&mut self, op: Op, thread: &'a ThreadState, counter: Counter<'a>, site: Site<'a>) -> bool {
        let handlers: &[Handler<Self>; Op::ALL.len()] = const { &for_each_op!(run_in_machine::<H>) };
        handlers[op as usize](self, thread, counter, site)
    }
}

pub const HANDLER_COUNT: usize = EACH_CLAUSE + 1;

/// The handlers that a firing can start with, for a caller that does in assembly what [`fire`] does.
pub const fn first_handlers<'a, H: Resident + 'a>() -> [Handler<'a, H>; HANDLER_COUNT] {
    handlers::<H>()
}

/// The word of the thread's state that such a caller must clear first.
pub const TIME_OFFSET: usize = offset_of!(ThreadState, time);

/// Runs the clauses enabled at a site.
#[inline(always)]
pub fn fire<'a, H: Resident + 'a>(host: &mut H, thread: &'a ThreadState, Start(site, first): Start<'a>) {
    thread.begin();
    dispatch(host, thread, first, site);
}

#[inline(always)]
fn dispatch<'a, S: Stage<'a>>(stage: &mut S, thread: &'a ThreadState, counter: Counter<'a>, site: Site<'a>) -> bool {
    let handlers = const { &handlers::<S>() };
    // SAFETY: the linker has given the instruction the number of one of these.
    let handler = unsafe { handlers.get_unchecked(usize::from(counter.linked().handler)) };
    handler(stage, thread, counter, site)
}

/// The table of handlers. It has one for each operation, then one for each sequence, and `each_clause` last.
const fn handlers<'a, S: Stage<'a>>() -> [Handler<'a, S>; HANDLER_COUNT] {
    macro_rules! numbered {
        ($($number:literal)*) => { [$(run::<S, { Op::ALL.len() as u8 + $number }>),*] };
    }
    let operations: [Handler<S>; Op::ALL.len()] = for_each_op!(run::<S>);
    let sequences: [Handler<S>; SEQUENCES.len()] =
        numbered!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24);
    let mut all = [each_clause::<S> as Handler<S>; _];
    let (first, second) = all.split_at_mut(operations.len());
    first.copy_from_slice(&operations);
    second.split_at_mut(sequences.len()).0.copy_from_slice(&sequences);
    all
}

#[inline(never)]
extern "C" fn each_clause<'a, S: Stage<'a>>(
    stage: &mut S,
    thread: &'a ThreadState,
    _: Counter<'a>,
    site: Site<'a>,
) -> bool {
    let (mut cursor, mut counter) = site.start();
    while !dispatch(stage, thread, counter, site) {
        let Some(next) = cursor.advance() else { break };
        counter = next;
    }
    true
}

#[inline(never)]
extern "C" fn run<'a, S: Stage<'a>, const HANDLER: u8>(
    stage: &mut S,
    thread: &'a ThreadState,
    counter: Counter<'a>,
    site: Site<'a>,
) -> bool {
    attempt::<S, HANDLER, false>(stage, thread, counter, site)
}

#[inline(never)]
extern "C" fn run_thoroughly<'a, S: Stage<'a>, const OP: u8>(
    stage: &mut S,
    thread: &'a ThreadState,
    counter: Counter<'a>,
    site: Site<'a>,
) -> bool {
    attempt::<S, OP, true>(stage, thread, counter, site)
}

#[inline(never)]
extern "C" fn run_in_machine<'a, H: Resident + 'a, const OP: u8>(
    machine: &mut Machine<'a, H>,
    thread: &'a ThreadState,
    counter: Counter<'a>,
    _: Site<'a>,
) -> bool {
    let Some(next) = machine.execute(const { Op::ALL[OP as usize] }, thread, counter) else { return true };
    dispatch(machine, thread, next, machine.cursor.site())
}

#[inline(never)]
extern "C" fn start_machine<'a, H: Resident + 'a>(
    host: &mut H,
    thread: &'a ThreadState,
    counter: Counter<'a>,
    site: Site<'a>,
) -> bool {
    let globals = host.globals();
    let machine = &mut Machine::new(host, thread, globals, site.clause_of(counter));
    machine.decline(counter.instruction().op, thread, counter, site)
}

/// The part that a handler runs as its step number `at`, if it has that many.
const fn part(handler: u8, at: usize) -> Option<Part> {
    match (handler as usize).checked_sub(Op::ALL.len()) {
        None if at == 0 => Some(any(Op::ALL[handler as usize])),
        Some(sequence) if at < SEQUENCES[sequence].len() => Some(SEQUENCES[sequence][at]),
        _ => None,
    }
}

/// Repeats code for each place in a sequence. A loop might not be unrolled, and each part must be compiled for itself.
macro_rules! each_place {
    ($at:ident => $body:expr) => {
        const { assert!(MOST_PARTS == 6) };
        each_place!($at => $body; 0 1 2 3 4 5)
    };
    ($at:ident => $body:expr; $($number:literal)*) => {
        $({
            const $at: usize = $number;
            $body
        })*
    };
}

#[inline(always)]
fn attempt<'a, S: Stage<'a>, const HANDLER: u8, const THOROUGH: bool>(
    stage: &mut S,
    thread: &'a ThreadState,
    mut counter: Counter<'a>,
    site: Site<'a>,
) -> bool {
    const { assert!(part(HANDLER, MOST_PARTS).is_none()) };
    // Results reach their registers only when the handler is left, and not at all if the clause ends in it.
    let (first, mut results) = (counter, [None; MOST_PARTS]);
    let store = |results: [Option<u64>; MOST_PARTS]| {
        each_place!(AT => if let Some(result) = results[AT] {
            // SAFETY: that instruction has been run.
            thread.register(unsafe { first.skip(AT as u32) }.instruction().a).set(result)
        });
    };
    each_place!(AT => if let Some(Part { op, inputs: [a, b, c], kind, has_plain_array }) = const { part(HANDLER, AT) } {
        let value = |input| match input {
            Input::Any => None,
            Input::Unread | Input::Zero => Some(0),
            Input::From(earlier) => results[earlier],
        };
        let next = const { part(HANDLER, AT + 1) }.map(|next| next.op);
        let known = Known { op, inputs: [value(a), value(b), value(c)], kind, has_plain_array, next, is_retry: THOROUGH };
        let (temporaries, globals) = (stage.temporaries(), stage.host().globals());
        match step::<THOROUGH, _>(known, stage.host(), thread, globals, site, counter, temporaries) {
            Step::Next => {}
            Step::Result(result) => results[AT] = Some(result),
            Step::End => return stage.end(thread),
            Step::Jump(next) => {
                store(results);
                return dispatch(stage, thread, next, site);
            }
            Step::Rare => {
                store(results);
                let handlers: &[Handler<S>; Op::ALL.len()] = const { &for_each_op!(run_thoroughly::<S>) };
                return handlers[op as usize](stage, thread, counter, site);
            }
            Step::Declined => {
                store(results);
                return stage.decline(op, thread, counter, site);
            }
        }
        // SAFETY: `End` does not come this far.
        counter = unsafe { counter.skip(1) };
    });
    store(results);
    dispatch(stage, thread, counter, site)
}
