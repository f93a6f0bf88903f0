//! The interpreter: one firing, clause by clause.
//!
//! The loop holds the operations that cost a few instructions. The rest are calls, so that it needs few registers and
//! a firing starts and ends quickly.

use super::aggregate::{llquantize, lquantize, quantize};
use super::code::{Instruction, Op};
use super::host::{Builtin, Fault, FaultKind, Host, Request};
use super::image::{Counter, Cursor, NO_REGISTER, Site, Source, SourceKind};
use super::state::{GlobalState, ThreadState};
use super::table::{Header, Key};

/// Runs the clauses enabled at `site`.
#[inline(always)]
pub fn fire<H: Host>(host: &mut H, thread: &ThreadState, globals: &GlobalState, site: Site) {
    let (cursor, counter) = site.start();
    let (clause, firing) = (ClauseRoom::default(), Firing::default());
    Machine { host, thread, globals, cursor, clause, firing, interrupted: None }.run(thread, counter);
}

/// The clause has faulted, and the fault is in `ThreadState::error`.
pub struct Abandoned;

/// The bytes in use of what each clause has afresh.
#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
pub struct ClauseRoom {
    pub temporaries: u32,
    pub alloca: u32,
}

/// What lasts through the clauses of one firing.
#[derive(Clone, Copy, Default)]
pub struct Firing {
    /// `timestamp`, or 0 until it is first read.
    time: u64,
    pub copyin: u32,
    /// The bytes of data in the record being made.
    pub recorded: u32,
}

pub struct Machine<'a, H> {
    pub host: &'a mut H,
    pub thread: &'a ThreadState,
    pub globals: &'a GlobalState,
    pub cursor: Cursor<'a>,
    pub clause: ClauseRoom,
    pub firing: Firing,
    /// While `ERROR` runs: the clause that faulted, and whether the clauses after it are still to run.
    interrupted: Option<(Cursor<'a>, bool)>,
}

/// Cuts a value to a width and extends it, as `Field::Width` describes.
#[inline(always)]
fn extend(value: u64, shift: u8, mask: u64) -> u64 {
    (value as i64).wrapping_shl(shift.into()).wrapping_shr(shift.into()) as u64 & mask
}

/// The bits of the `double` that equals a `float`, worked out without the floating-point registers.
fn widen(single: u32) -> u64 {
    let (sign, exponent, fraction) = (u64::from(single >> 31) << 63, single >> 23 & 0xff, single & 0x7f_ffff);
    let (exponent, fraction) = match (exponent, fraction) {
        (0, 0) => (0, 0),
        (0, _) => {
            let shift = fraction.leading_zeros() - 8;
            (897 - shift, fraction << shift & 0x7f_ffff)
        }
        (0xff, _) => (0x7ff, fraction),
        _ => (exponent + 896, fraction),
    };
    sign | u64::from(exponent) << 52 | u64::from(fraction) << 29
}

impl<'a, H: Host> Machine<'a, H> {
    #[inline(always)]
    fn run(&mut self, thread: &'a ThreadState, mut counter: Counter<'a>) {
        loop {
            let instruction = counter.instruction();
            let b = || thread.register(instruction.b).get();
            let v = || thread.register(instruction.c).get().wrapping_add(instruction.imm);
            let out = |value: u64| thread.register(instruction.a).set(value);
            let sized = |value: u64| extend(value, instruction.c, instruction.imm);
            macro_rules! go_to {
                ($next:expr) => {{
                    let Some(next) = $next else { return };
                    counter = next;
                    continue;
                }};
            }
            macro_rules! attempt {
                ($result:expr) => {
                    match $result {
                        Ok(value) => value,
                        Err(Abandoned) => go_to!(self.abandon(counter)),
                    }
                };
            }
            macro_rules! jump_if {
                ($condition:expr) => {
                    if $condition {
                        // SAFETY: this is a jump, and `x` is its target.
                        go_to!(Some(unsafe { counter.skip(instruction.x) }))
                    }
                };
            }
            macro_rules! aggregate {
                ($words:expr) => {{
                    let (header, words): (Header, _) = $words;
                    let header = header.with_detail(thread.register(instruction.c).get());
                    self.aggregate(thread, Key { header, words }, thread.register(instruction.a).get());
                }};
            }
            match instruction.op {
                Op::End => go_to!(self.next_clause()),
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
                Op::Divide | Op::DivideSigned | Op::Remainder | Op::RemainderSigned => {
                    out(attempt!(self.divide(instruction.op, b(), v())));
                }

                Op::Argument => {
                    // SAFETY: this is an `Argument`, in the clause that the cursor is at.
                    let source = unsafe { counter.source(self.cursor.site()) };
                    out(attempt!(self.argument(source)));
                }
                Op::Timestamp => out(self.timestamp()),
                Op::String => out(instruction.imm),
                Op::ProbeName => out(self.cursor.site().name(instruction.x).0),

                Op::LoadVariable => out(sized(thread.variable(instruction.x).get())),
                Op::StoreVariable => thread.variable(instruction.x).set(v()),
                Op::LoadGlobal => out(sized(self.globals.variable(instruction.x).get())),
                Op::StoreGlobal => self.globals.variable(instruction.x).set(v()),
                Op::AddGlobal => out(self.globals.variable(instruction.x).fetch_add(v())),
                Op::LoadVariableString => out(self.load_variable_string(instruction)),
                Op::StoreVariableString => attempt!(self.store_string(thread.memory(), instruction)),
                Op::LoadElement => out(attempt!(self.load_element(instruction))),
                Op::StoreElement | Op::AddElement | Op::OpenElement => attempt!(self.change_element(instruction)),
                Op::ReadString => out(attempt!(self.read_string(b(), v()))),
                Op::CompareStrings => out(attempt!(self.compare_strings(b(), v()))),
                Op::Strjoin => out(attempt!(self.strjoin(b(), v()))),

                Op::Aggregate => attempt!(self.aggregate_by_keys(instruction)),
                Op::AggregateUnkeyed => aggregate!((Header(instruction.imm), &[])),
                Op::AggregateByInteger => {
                    aggregate!((Header(instruction.imm), core::slice::from_ref(thread.register(instruction.b))));
                }
                Op::Quantize => out(quantize(b() as i64) as u64),
                Op::Lquantize => out(lquantize(b() as i64, instruction.imm) as u64),
                Op::Llquantize => out(llquantize(b() as i64, instruction.imm) as u64),

                Op::RecordInteger => attempt!(self.record_integer(v())),
                Op::RecordText => attempt!(self.record_text(b())),
                Op::Emit => self.emit(),
                Op::Exit => go_to!(self.exit(b())),
                _ => attempt!(self.perform(instruction)),
            }
            // SAFETY: `End` does not come this far.
            counter = unsafe { counter.skip(1) };
        }
    }

    #[inline(never)]
    fn aggregate_by_keys(&mut self, instruction: &Instruction) -> Result<(), Abandoned> {
        let (thread, key) = (self.thread, self.key(instruction)?);
        let header = key.header.with_detail(thread.register(instruction.c).get());
        self.aggregate(thread, Key { header, ..key }, thread.register(instruction.a).get());
        Ok(())
    }

    #[inline(always)]
    fn next_clause(&mut self) -> Option<Counter<'a>> {
        self.clause = ClauseRoom::default();
        match self.cursor.advance() {
            None if self.interrupted.is_some() => self.resume(),
            next => next,
        }
    }

    /// Goes back from `ERROR` to the clause after the one that faulted.
    #[cold]
    #[inline(never)]
    fn resume(&mut self) -> Option<Counter<'a>> {
        (self.cursor, _) = self.interrupted.take().filter(|&(_, proceed)| proceed)?;
        self.cursor.advance()
    }

    #[cold]
    #[inline(never)]
    fn exit(&mut self, status: u64) -> Option<Counter<'a>> {
        let proceed = self.host.ask(Request::Exit(status as i32)).is_ok_and(|reply| reply != 0);
        match &mut self.interrupted {
            Some((_, afterwards)) => *afterwards &= proceed,
            None if proceed => {}
            None => return None,
        }
        self.next_clause()
    }

    /// Notes why the clause cannot go on.
    #[inline(always)]
    pub fn fail<T>(&self, kind: FaultKind, value: u64) -> Result<T, Abandoned> {
        core::hint::cold_path();
        self.thread.error[4].set(kind as u64);
        self.thread.error[5].set(value);
        Err(Abandoned)
    }

    /// Reports the fault, and gives what runs next: `ERROR`, unless that is where the fault was.
    #[cold]
    #[inline(never)]
    fn abandon(&mut self, counter: Counter<'a>) -> Option<Counter<'a>> {
        let error = &self.thread.error;
        let (statement, offset) = self.cursor.locate(counter);
        let kind = FaultKind::from_number(error[4].get()).unwrap_or(FaultKind::IllegalOperation);
        self.emit_fault(Fault { kind, value: error[5].get() }, statement.into(), offset.into());
        let Some(handler) = self.cursor.site().error() else { return self.next_clause() };
        error[1].set(u64::from(self.cursor.clause().id) + 1);
        error[2].set(statement.into());
        error[3].set(offset.into());
        self.interrupted = Some((self.cursor, true));
        self.clause = ClauseRoom::default();
        let first;
        (self.cursor, first) = handler.start();
        Some(first)
    }

    #[inline(always)]
    pub fn timestamp(&mut self) -> u64 {
        if self.firing.time == 0 {
            self.firing.time = self.host.builtin(Builtin::Timestamp);
        }
        self.firing.time
    }

    #[inline(always)]
    fn divide(&self, op: Op, dividend: u64, divisor: u64) -> Result<u64, Abandoned> {
        if divisor == 0 {
            return self.fail(FaultKind::DivideByZero, 0);
        }
        let signed = matches!(op, Op::DivideSigned | Op::RemainderSigned);
        let quotient = if signed { (dividend as i64).wrapping_div(divisor as i64) as u64 } else { dividend / divisor };
        let remainder = dividend.wrapping_sub(quotient.wrapping_mul(divisor));
        Ok(if matches!(op, Op::Divide | Op::DivideSigned) { quotient } else { remainder })
    }

    #[inline(always)]
    pub fn argument(&mut self, source: &Source) -> Result<u64, Abandoned> {
        if source.kind == SourceKind::Register {
            return Ok(extend(self.host.register(source.base), source.shift, source.mask));
        }
        self.argument_elsewhere(source)
    }

    #[inline(never)]
    fn argument_elsewhere(&mut self, source: &Source) -> Result<u64, Abandoned> {
        let mut register = |number| if number == NO_REGISTER { 0 } else { self.host.register(number) };
        let value = match source.kind {
            SourceKind::Register | SourceKind::Shifted => register(source.base).wrapping_shr(source.scale.into()),
            SourceKind::Constant => source.value,
            SourceKind::Memory => {
                let scaled = register(source.index).wrapping_mul(source.scale.into());
                let address = register(source.base).wrapping_add(scaled).wrapping_add(source.value);
                self.host.load(address, source.size).or_else(|address| self.fail(FaultKind::BadAddress, address))?
            }
            SourceKind::Error => self.thread.error.get(source.value as usize).map_or(0, |word| word.get()),
            SourceKind::Unreadable => return self.fail(FaultKind::UnreadableArgument, source.value),
        };
        Ok(if source.single != 0 { widen(value as u32) } else { extend(value, source.shift, source.mask) })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn widens_floats_as_the_processor_does() {
        let mut random = fastrand::Rng::with_seed(1);
        let edges = [0.0, -0.0, 1.5, f32::INFINITY, f32::MIN_POSITIVE, f32::from_bits(1), f32::from_bits(0x7f_ffff)];
        let others = (0..10_000).map(|_| f32::from_bits(random.u32(..)));
        for single in edges.into_iter().chain(others).filter(|single| !single.is_nan()) {
            assert_eq!(super::widen(single.to_bits()), f64::from(single).to_bits(), "{single:e}");
        }
    }
}
