//! The interpreter for every operation: one firing, clause by clause, with its faults and its `ERROR` clauses.

use super::aggregate::{llquantize, lquantize};
use super::code::{Instruction, Op};
use super::host::{Fault, FaultKind, Host, Need, Request};
use super::image::{Counter, Source};
use super::machine::{Abandoned, ClauseRoom, Machine};
#[cfg(not(rdtrace_agent))]
use super::quick::{Known, Step, step};
use super::record::{put_text, text_words};
use super::state::ThreadState;
#[cfg(not(rdtrace_agent))]
use super::store::{GlobalStore, ThreadStore};
use super::table::{Header, Key};

/// Runs the clauses enabled at `site`. Both stores must have been made to fit them.
#[cfg(not(rdtrace_agent))]
pub fn fire<H: Host>(host: &mut H, thread: &ThreadStore, globals: &GlobalStore, site: super::image::Site) {
    let (thread, globals) = (thread.state(), globals.state());
    thread.begin();
    let (cursor, mut counter) = site.start();
    let mut machine = Machine::new(host, thread, globals, cursor);
    while let Some(next) = machine.run(counter.instruction().op, thread, counter) {
        counter = next;
    }
}

impl<'a, H: Host> Machine<'a, H> {
    /// Runs the instruction at `counter`, which is an `op`, and returns the next, or `None` at the end of the firing.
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

    /// Runs an instruction that `step` has declined, and returns the next one as `run` does.
    #[cfg_attr(not(any(test, fuzzing)), inline(always))]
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
            Op::Emit => self.emit(b()),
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
        let text = self.argument_string(source, u64::MAX).and_then(|text| self.text(text))?;
        // Running the instruction again would count a string that is cut twice.
        if self.thread.key.words().len() < text_words(text) {
            self.host.make_room(Need::Key, 8 * text_words(text));
        }
        let space = self.thread.key.words();
        let rest = put_text(space, text, drop);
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

    /// Returns what runs after an instruction that has failed. If it only lacked room, it runs again. Otherwise the fault
    /// is reported and `ERROR` runs, unless that is where the fault was.
    #[cold]
    #[inline(never)]
    fn abandon(&mut self, counter: Counter<'a>) -> Option<Counter<'a>> {
        if self.relieve() {
            return Some(counter);
        }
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
}
