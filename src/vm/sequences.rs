//! Common runs of instructions, each of which the agent runs in one function.
//!
//! A sequence has no meaning of its own. Its function is the steps of its operations, one after another, compiled with
//! what the linker has seen in the code: that an operand is zero, or the result of an earlier step. The instructions
//! stay as they are, so a jump may land among them and any of them may decline.

use self::Input::{Any, From, Unread, Zero};
use super::code::Op::{self, *};
use super::table::Kind::{self, Count, Sum};

/// What is known of a register that an instruction reads.
#[derive(Clone, Copy)]
pub enum Input {
    /// No earlier part has written it.
    Any,
    /// The operation does not read it.
    Unread,
    Zero,
    /// It holds the result of the part at this place in the sequence.
    From(usize),
}

/// An instruction of a sequence.
#[derive(Clone, Copy)]
pub struct Part {
    pub op: Op,
    /// Registers `a`, `b` and `c`.
    pub inputs: [Input; 3],
    /// The kind of an aggregation.
    pub kind: Option<Kind>,
    pub has_plain_array: bool,
}

pub const fn any(op: Op) -> Part {
    Part { op, inputs: [Any; 3], kind: None, has_plain_array: false }
}

/// A part that reads no register.
const fn load(op: Op) -> Part {
    on(op, Unread, Unread)
}

const fn on(op: Op, b: Input, c: Input) -> Part {
    Part { inputs: [Unread, b, c], ..any(op) }
}

const fn count(op: Op, key: Input, bucket: Input) -> Part {
    Part { kind: Some(Count), ..on(op, key, bucket) }
}

const fn element(op: Op, key: Input, value: Input) -> Part {
    Part { inputs: [value, key, Unread], has_plain_array: true, ..any(op) }
}

const fn sum(key: Input, value: Input) -> Part {
    Part { inputs: [value, key, Zero], kind: Some(Sum), ..any(AggregateByInteger) }
}

const ARGUMENT: Part = load(ArgumentRegister);
const VARIABLE: Part = load(LoadVariable);
/// The parts of `quantize(timestamp - self->start); self->start = 0;` that depend on neither the key nor the loads.
const ELAPSED: Part = on(Subtract, From(0), From(1));
const BUCKET: Part = on(Quantize, From(2), Unread);
const CLEAR: Part = on(StoreVariable, Unread, Zero);

#[cfg(any(rdtrace_agent, test, fuzzing))]
pub const MOST_PARTS: usize = 6;

/// The sequences that the ready-made tools and the manual's one-liners use. The linker takes the first that fits, and
/// `threaded::handlers` numbers them. A jump can only be the last part. One that ends in `End` need not test for it.
pub const SEQUENCES: &[&[Part]] = &[
    // `/arg0 == 1/`, and the other signed comparisons.
    &[ARGUMENT, on(JumpEqual, From(0), Zero)],
    &[ARGUMENT, on(JumpNotEqual, From(0), Zero)],
    &[ARGUMENT, on(JumpLess, From(0), Zero)],
    &[ARGUMENT, on(JumpLessOrEqual, From(0), Zero)],
    &[ARGUMENT, on(JumpGreater, From(0), Zero)],
    &[ARGUMENT, on(JumpGreaterOrEqual, From(0), Zero)],
    // `/self->start/`
    &[VARIABLE, on(JumpEqual, From(0), Zero)],
    // `count()` with no key, by `copyinstr(arg0)`, by `arg0` and by `probefunc`.
    &[count(AggregateUnkeyed, Unread, Zero), load(End)],
    &[count(AggregateUnkeyed, Unread, Zero)],
    &[count(AggregateByArgument, Unread, Zero)],
    &[ARGUMENT, count(AggregateByInteger, From(0), Zero)],
    &[load(ProbeName), count(AggregateByText, From(0), Zero)],
    // `@[key] = sum(arg0)`, for a key that is a number or a stack, and for one that is another argument.
    &[ARGUMENT, sum(Any, From(0))],
    &[ARGUMENT, ARGUMENT, sum(From(0), From(1)), load(End)],
    &[ARGUMENT, ARGUMENT, sum(From(0), From(1))],
    // `@ = quantize(arg0)`, and `quantize` of any other value.
    &[ARGUMENT, on(Quantize, From(0), Unread), count(AggregateUnkeyed, Unread, From(1)), load(End)],
    &[ARGUMENT, on(Quantize, From(0), Unread), count(AggregateUnkeyed, Unread, From(1))],
    &[on(Quantize, Any, Unread), count(AggregateUnkeyed, Unread, From(0))],
    // `self->start = timestamp`, the statements that end such a timing with no key or by a string, and the difference alone.
    &[load(Timestamp), on(StoreVariable, Unread, From(0))],
    &[load(Timestamp), VARIABLE, ELAPSED, BUCKET, count(AggregateUnkeyed, Unread, From(3)), CLEAR],
    &[load(Timestamp), VARIABLE, ELAPSED, BUCKET, count(AggregateByText, Any, From(3)), CLEAR],
    &[load(Timestamp), VARIABLE, ELAPSED],
    // `self->depth++`, and loads and stores of `self->start[self->depth]`.
    &[VARIABLE, on(StoreVariable, Unread, From(0))],
    &[VARIABLE, element(LoadElement, From(0), Unread)],
    &[VARIABLE, element(StoreElement, From(0), Any)],
];

/// The number of the function that runs each of a site's clauses.
pub const EACH_CLAUSE: usize = Op::ALL.len() + SEQUENCES.len();

/// Chooses the handler for the first instruction of `code`. If a sequence starts there, the result is the number of
/// operations plus the sequence's index. Otherwise it is the number of the instruction's operation.
#[cfg(not(rdtrace_agent))]
pub fn handler(code: &[super::code::Instruction]) -> u8 {
    let fits = |at: usize, part: &Part| {
        let writer = |register| code[..at].iter().rposition(|instruction| instruction.a == register);
        let holds = |(input, register): (Input, u8)| match input {
            Any => writer(register).is_none(),
            Unread => true,
            Zero => register == 0,
            From(earlier) => writer(register) == Some(earlier),
        };
        code.get(at).is_some_and(|instruction| {
            instruction.op == part.op
                && part.kind.is_none_or(|kind| kind == super::table::Header(instruction.imm).kind())
                && (!part.has_plain_array || instruction.has_plain_array())
                && part.inputs.into_iter().zip([instruction.a, instruction.b, instruction.c]).all(holds)
        })
    };
    let sequence = SEQUENCES.iter().position(|parts| parts.iter().enumerate().all(|(at, part)| fits(at, part)));
    sequence.map_or(code[0].op as u8, |number| (Op::ALL.len() + number) as u8)
}
