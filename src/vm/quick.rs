//! The operations that need no [`Machine`](super::machine::Machine), at least while nothing goes wrong.
//!
//! They are all that most predicates and most aggregations need. One that would fault, or has to make room or call the
//! tracer, declines before it has changed anything that a script can see, and the machine runs it instead.

use super::aggregate::{quantize, update};
use super::bytes::Bytes;
use super::code::{Instruction, Op, Text};
use super::host::{Builtin, Host};
use super::image::{Counter, Cursor, NO_REGISTER, Site, Source, SourceKind};
use super::memory::{keep, string_limit};
use super::state::{GlobalState, ThreadState};
use super::table::{Header, Key, Sought, TextKey};

pub enum Step<'a> {
    Next(Counter<'a>),
    /// The clause is over.
    End,
    /// The instruction needs the machine, and nothing has been done.
    Declined,
}

/// Cuts a value to a width and extends it, as `Field::Width` describes.
#[inline(always)]
fn extend(value: u64, shift: u8, mask: u64) -> u64 {
    (value as i64).wrapping_shl(shift.into()).wrapping_shr(shift.into()) as u64 & mask
}

/// The header of the entry that an aggregating instruction adds to.
#[inline(always)]
pub fn bucket_header(thread: &ThreadState, instruction: &Instruction) -> Header {
    Header(instruction.imm).with_detail(thread.register(instruction.c).get())
}

impl ThreadState {
    /// Starts a firing, at the first clause of `site`.
    #[inline(always)]
    pub(super) fn begin<'a>(&self, site: Site<'a>) -> (Cursor<'a>, Counter<'a>) {
        self.time.set(0);
        site.start()
    }

    #[inline(always)]
    pub(super) fn timestamp(&self, host: &mut impl Host) -> u64 {
        if self.time.get() == 0 {
            self.time.set(host.builtin(Builtin::Timestamp));
        }
        self.time.get()
    }
}

impl Source {
    #[inline(always)]
    pub(super) fn sized(&self, value: u64) -> u64 {
        (value & self.mask ^ self.sign).wrapping_sub(self.sign)
    }

    /// Where an argument in memory lies.
    #[inline(always)]
    pub(super) fn address(&self, mut register: impl FnMut(u8) -> u64) -> u64 {
        let mut register = |number| if number == NO_REGISTER { 0 } else { register(number) };
        register(self.index).wrapping_mul(self.scale.into()).wrapping_add(register(self.base)).wrapping_add(self.value)
    }

    #[inline(always)]
    fn in_register(&self, host: &mut impl Host) -> Option<u64> {
        (self.kind == SourceKind::Register).then(|| self.sized(host.register(self.base % 16)))
    }

    #[inline(always)]
    fn try_read(&self, host: &mut impl Host) -> Option<u64> {
        if let Some(value) = self.in_register(host) {
            return Some(value);
        }
        if self.kind == SourceKind::Memory {
            let address = self.address(|number| host.register(number % 16));
            return Some(self.sized(host.try_load(address, self.size)?));
        }
        (self.kind == SourceKind::Constant && self.single == 0).then(|| self.sized(self.value))
    }
}

/// `Machine::argument_string`, for a string that is not cut.
#[inline(always)]
fn argument_string<'a>(
    host: &mut impl Host,
    thread: &'a ThreadState,
    cursor: Cursor,
    source: &Source,
    mut limit: u64,
    temporaries: &mut u32,
) -> Option<(Text, Bytes<'a>)> {
    if let Some(length) = cursor.site().length_of(source) {
        limit = limit.min(length.try_read(host)?);
    }
    let strsize = cursor.clause().strsize as usize;
    let (address, limit) = (source.try_read(host)?, string_limit(strsize, limit));
    let spare = thread.spare(*temporaries, limit + 8)?;
    let len = spare.lend(|into| host.try_read_string(address, limit, into))?;
    (len <= strsize).then(|| (keep(temporaries, len), spare.bytes().take(len)))
}

/// Runs an aggregating instruction, if its key is where it is first looked for.
#[inline(always)]
fn aggregate<const THOROUGH: bool>(thread: &ThreadState, instruction: &Instruction, key: impl Sought) -> Option<()> {
    let cells = thread.find_at_home(key)?;
    let (header, value) = (Header(instruction.imm), thread.register(instruction.a).get());
    if header.kind().add(cells, value) { Some(()) } else { THOROUGH.then(|| update(header, cells, value)) }
}

/// Runs the instruction at `counter`, which is an `op` in the clause at `cursor`. Unless it is `THOROUGH`, it takes
/// only the commonest case of each operation, which needs fewer registers.
#[inline(always)]
pub fn step<'a, const THOROUGH: bool>(
    op: Op,
    host: &mut impl Host,
    thread: &ThreadState,
    globals: &GlobalState,
    cursor: Cursor<'a>,
    counter: Counter<'a>,
    temporaries: &mut u32,
) -> Step<'a> {
    let (instruction, site) = (counter.instruction(), cursor.site());
    let b = || thread.register(instruction.b).get();
    let v = || thread.register(instruction.c).get().wrapping_add(instruction.imm);
    let out = |value: u64| thread.register(instruction.a).set(value);
    let sized = |value: u64| extend(value, instruction.c, instruction.imm);
    let header = || bucket_header(thread, instruction);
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
    macro_rules! or_decline {
        ($attempt:expr) => {{
            let Some(value) = ($attempt) else {
                core::hint::cold_path();
                return Step::Declined;
            };
            value
        }};
    }
    macro_rules! aggregate {
        ($key:expr) => {{
            or_decline!(aggregate::<THOROUGH>(thread, instruction, $key));
            // SAFETY: this is not `End`.
            return perhaps_last(unsafe { counter.skip(1) });
        }};
    }
    // A result often goes straight into an aggregation, which need then not wait to read it back from its register.
    macro_rules! then_aggregate {
        ($op:ident, $field:ident, |$user:ident| $key:expr) => {
            // SAFETY: this is not `End`.
            let next = unsafe { counter.skip(1) };
            let $user = next.instruction();
            if $user.op == Op::$op && $user.$field == instruction.a && aggregate::<false>(thread, $user, $key).is_some()
            {
                // SAFETY: nor is that.
                return perhaps_last(unsafe { next.skip(1) });
            }
        };
    }
    match op {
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
            out(or_decline!(if THOROUGH { source.try_read(host) } else { source.in_register(host) }));
        }
        Op::String => out(instruction.imm),
        Op::ProbeName if site.name(instruction.x).size() as u64 <= instruction.imm => out(site.name(instruction.x).0),

        Op::LoadVariable => out(sized(thread.variable(instruction.x).get())),
        Op::StoreVariable => thread.variable(instruction.x).set(v()),
        Op::LoadGlobal => out(sized(globals.variable(instruction.x).get())),
        Op::StoreGlobal => globals.variable(instruction.x).set(v()),
        Op::AddGlobal => out(globals.variable(instruction.x).fetch_add(v())),

        Op::AggregateUnkeyed => aggregate!(Key::new(header(), &[])),
        Op::AggregateByInteger => aggregate!(Key::new(header(), core::slice::from_ref(thread.register(instruction.b)))),
        Op::AggregateByText => aggregate!(TextKey::new(header(), or_decline!(thread.text(site, Text(b()))))),
        Op::ArgumentString => {
            // SAFETY: as for `Argument`.
            let source = unsafe { counter.source(site) };
            let (text, bytes) = or_decline!(argument_string(host, thread, cursor, source, v(), temporaries));
            out(text.0);
            then_aggregate!(AggregateByText, b, |user| TextKey::new(bucket_header(thread, user), bytes));
        }
        Op::Timestamp => out(thread.timestamp(host)),
        Op::Quantize => {
            let bucket = quantize(b() as i64) as u64;
            out(bucket);
            then_aggregate!(AggregateUnkeyed, c, |user| Key::new(Header(user.imm).with_detail(bucket), &[]));
        }
        _ => return Step::Declined,
    }
    // SAFETY: `End` does not come this far.
    Step::Next(unsafe { counter.skip(1) })
}
