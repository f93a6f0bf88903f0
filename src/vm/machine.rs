//! The interpreter for every operation: one firing, clause by clause, with its faults and its `ERROR` clauses.

use super::aggregate::{llquantize, lquantize};
use super::code::{Instruction, Op};
use super::host::{Fault, FaultKind, Host, Request};
use super::image::{Counter, Cursor, Source, SourceKind};
#[cfg(not(rdtrace_agent))]
use super::quick::{Known, Step, step};
use super::record::put_text;
use super::state::{GlobalState, ThreadState};
use super::table::{Header, Key};

/// The clause has faulted, and the fault is in `ThreadState::error`.
pub struct Abandoned;

/// The bytes in use of what each clause has afresh.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub struct ClauseRoom {
    pub temporaries: u32,
    pub alloca: u32,
}

/// What lasts through the clauses of one firing.
#[derive(Clone, Copy, Default)]
pub struct Firing {
    pub copyin: u32,
    /// The bytes of temporaries that outlast their clause, for `strtok`.
    pub pinned: u32,
    /// The words of data in the record being made.
    pub recorded: u32,
    /// Where the copy of `Host::structure` ends in the `copyin` scratch, or 0 if it has not been made.
    pub structure_end: u32,
}

pub struct Machine<'a, H> {
    pub host: &'a mut H,
    pub thread: &'a ThreadState,
    pub globals: &'a GlobalState,
    pub cursor: Cursor<'a>,
    pub clause: ClauseRoom,
    pub firing: Firing,
    /// That of the instruction being run.
    pub strsize: usize,
    /// While `ERROR` runs: the clause that faulted, and whether the clauses after it are still to run.
    interrupted: Option<(Cursor<'a>, bool)>,
}

/// Runs the clauses enabled at `site`.
#[cfg(not(rdtrace_agent))]
pub fn fire<H: Host>(host: &mut H, thread: &ThreadState, globals: &GlobalState, site: super::image::Site) {
    thread.begin();
    let (cursor, mut counter) = site.start();
    let mut machine = Machine::new(host, thread, globals, cursor);
    while let Some(next) = machine.run(counter.instruction().op, thread, counter) {
        counter = next;
    }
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
    /// For the rest of a firing in which only quick operations have run.
    #[inline(always)]
    pub fn new(host: &'a mut H, thread: &'a ThreadState, globals: &'a GlobalState, cursor: Cursor<'a>) -> Self {
        let (clause, firing) = (ClauseRoom { temporaries: 0, alloca: 0 }, Firing::default());
        Machine { host, thread, globals, cursor, clause, firing, strsize: 0, interrupted: None }
    }

    /// Runs the instruction at `counter`, which is an `op`, and gives the next; `None` at the end of the firing.
    #[cfg(not(rdtrace_agent))]
    #[inline(always)]
    fn run(&mut self, op: Op, thread: &'a ThreadState, counter: Counter<'a>) -> Option<Counter<'a>> {
        let (site, temporaries) = (self.cursor.site(), self.clause.temporaries);
        match step::<true, H>(Known::only(op), self.host, thread, self.globals, site, counter, temporaries) {
            Step::Next => {}
            Step::Result(value) => thread.register(counter.instruction().a).set(value),
            Step::Jump(next) => return Some(next),
            Step::End => return self.next_clause(),
            Step::Rare | Step::Declined => return self.execute(op, thread, counter),
        }
        // SAFETY: `End` does not come this far.
        Some(unsafe { counter.skip(1) })
    }

    /// As `run`, for an instruction that `step` has declined.
    #[inline(always)]
    pub fn execute(&mut self, op: Op, thread: &'a ThreadState, counter: Counter<'a>) -> Option<Counter<'a>> {
        let instruction = counter.instruction();
        self.strsize = counter.linked().strsize as usize;
        let b = || thread.register(instruction.b).get();
        let v = || thread.register(instruction.c).get().wrapping_add(instruction.imm);
        let out = |value: u64| thread.register(instruction.a).set(value);
        let give = |value: u64| {
            out(value);
            Ok(())
        };
        let result = match op {
            Op::End => return self.next_clause(),
            Op::Exit => return self.exit(b()),
            Op::Divide | Op::DivideSigned | Op::Remainder | Op::RemainderSigned => self.divide(op, b(), v()).map(out),
            // SAFETY: this is an `Argument`, in the clause that the cursor is at.
            Op::Argument => self.argument(unsafe { counter.source(self.cursor.site()) }).map(out),
            Op::LoadVariableString => give(self.load_variable_string(instruction)),
            Op::StoreVariableString => self.store_string(thread.memory(), instruction),
            Op::LoadElement => self.load_element(instruction).map(out),
            Op::StoreElement | Op::AddElement | Op::OpenElement => self.change_element(instruction),
            Op::ReadString => self.read_string(b(), v()).map(out),
            Op::ArgumentString => {
                // SAFETY: as for `Argument`.
                let source = unsafe { counter.source(self.cursor.site()) };
                self.try_argument_string(source, v()).map_or_else(|| self.argument_string(source, v()), Ok).map(out)
            }
            Op::CompareStrings => self.compare_strings(b(), v()).map(out),
            Op::Strjoin => self.strjoin(instruction.b, instruction.x).map(out),
            Op::Aggregate | Op::AggregateUnkeyed | Op::AggregateByInteger | Op::AggregateByText => {
                self.aggregate_by_keys(instruction)
            }
            Op::AggregateByArgument => {
                // SAFETY: as for `Argument`.
                self.aggregate_by_argument(instruction, unsafe { counter.source(self.cursor.site()) })
            }
            Op::Lquantize => give(lquantize(b() as i64, instruction.imm) as u64),
            Op::Llquantize => give(llquantize(b() as i64, instruction.imm) as u64),
            Op::RecordInteger => self.record_integer(v()),
            Op::RecordText => self.record_text(b()),
            Op::Emit => {
                self.emit();
                Ok(())
            }
            _ => self.perform(instruction),
        };
        match result {
            // SAFETY: `End` does not come this far.
            Ok(()) => Some(unsafe { counter.skip(1) }),
            Err(Abandoned) => self.abandon(counter),
        }
    }

    #[inline(never)]
    fn aggregate_by_keys(&mut self, instruction: &Instruction) -> Result<(), Abandoned> {
        let key = self.key(self.bucket_header(instruction), instruction.b, instruction.x)?;
        self.aggregate(key, self.thread.register(instruction.a).get());
        Ok(())
    }

    #[inline(never)]
    fn aggregate_by_argument(&mut self, instruction: &Instruction, source: &Source) -> Result<(), Abandoned> {
        let (text, space) = (self.argument_string(source, u64::MAX)?, &self.thread.key);
        let rest = put_text(space, self.text(text)?, drop);
        let Some(words) = rest.and_then(|rest| space.get(..space.len() - rest.len())) else {
            return self.fail(FaultKind::NoScratch, 0);
        };
        let key = Key::new(self.bucket_header(instruction).with_key_words(words.len()), words);
        self.aggregate(key, self.thread.register(instruction.a).get());
        Ok(())
    }

    /// The header of the entry that an aggregating instruction adds to.
    #[inline(always)]
    fn bucket_header(&self, instruction: &Instruction) -> Header {
        Header(instruction.imm).with_detail(self.thread.register(instruction.c).get())
    }

    #[inline(always)]
    pub fn next_clause(&mut self) -> Option<Counter<'a>> {
        self.clause = ClauseRoom { temporaries: self.firing.pinned, alloca: 0 };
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
        self.clause = ClauseRoom { temporaries: self.firing.pinned, alloca: 0 };
        let first;
        (self.cursor, first) = handler.start();
        Some(first)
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

    #[inline(never)]
    pub fn argument(&mut self, source: &Source) -> Result<u64, Abandoned> {
        let value = match source.kind {
            SourceKind::Register | SourceKind::Shifted => {
                self.host.register(source.base).wrapping_shr(source.scale.into())
            }
            SourceKind::Constant => source.value,
            SourceKind::Memory | SourceKind::OddMemory => {
                let address = source.address(|number| self.host.register(number));
                self.host.load(address, source.size).or_else(|address| self.fail(FaultKind::BadAddress, address))?
            }
            SourceKind::Given => self.host.given(source.value as u8),
            SourceKind::Structure => self.structure()?.wrapping_add(source.value),
            SourceKind::Error => self.thread.error.get(source.value as usize).map_or(0, |word| word.get()),
            SourceKind::Unreadable => return self.fail(FaultKind::UnreadableArgument, source.value),
        };
        Ok(if source.single != 0 { widen(value as u32) } else { source.sized(value) })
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
