//! Adding reports to the bytecode of CPython 3.11.
//!
//! A report is `not ...` with its result dropped, and with the kind of report in the operand that `UNARY_NOT` ignores.
//! It refers to nothing of rdtrace's, so rewritten code can be pickled or copied, and does the same as the original in
//! any process. Every instruction keeps its location and its handler.

use crate::list::List;
use crate::tables::{self, Handler, Location};

const CACHE: u8 = 0;
const POP_TOP: u8 = 1;
pub const UNARY_NOT: u8 = 12;
const PUSH_EXC_INFO: u8 = 35;
const RETURN_VALUE: u8 = 83;
const YIELD_VALUE: u8 = 86;
const LOAD_CONST: u8 = 100;
const JUMP_FORWARD: u8 = 110;
const RERAISE: u8 = 119;
const SEND: u8 = 123;
const JUMP_BACKWARD_NO_INTERRUPT: u8 = 134;
const EXTENDED_ARG: u8 = 144;
const RESUME: u8 = 151;
const FORWARD_JUMPS: [u8; 9] = [93, JUMP_FORWARD, 111, 112, 114, 115, SEND, 128, 129];
const BACKWARD_JUMPS: [u8; 6] = [JUMP_BACKWARD_NO_INTERRUPT, 140, 173, 174, 175, 176];

// The kinds of report.
pub const STARTS: u8 = 1;
/// The result is all that is on the stack.
pub const RETURNS: u8 = 2;
/// The stack holds the offset of the failed instruction, and the exception.
pub const UNWINDS: u8 = 3;
pub const YIELDS: u8 = 4;
pub const RESUMES: u8 = 5;
/// The thread has just begun to handle an exception.
pub const CATCHES: u8 = 6;

/// How much deeper the stack can get.
pub const MORE_STACK: u32 = 3;
const PUSHES_OFFSET: u32 = 1;

/// A place in the new code. The first ones stand for the code units of the old, and those after them are added.
type Label = u32;
/// The label of a handler, and its `stack`.
type Catch = Option<(Label, u32)>;

#[derive(Clone, Copy)]
struct Instruction {
    operation: u8,
    operand: u32,
    /// How many units of cache follow it.
    caches: u32,
    target: Option<Label>,
    location: Option<Location>,
    catch: Catch,
    /// Where it is in the new code.
    position: u32,
}

impl Instruction {
    const PLAIN: Instruction =
        Instruction { operation: 0, operand: 0, caches: 0, target: None, location: None, catch: None, position: 0 };

    fn prefixes(&self) -> u32 {
        self.operand.checked_ilog2().unwrap_or(0) / 8
    }

    fn size(&self) -> u32 {
        self.prefixes() + 1 + self.caches
    }

    /// Another instruction, with the same location and handler.
    fn beside(self, operation: u8, operand: u32, target: Option<Label>) -> Instruction {
        Instruction { operation, operand, target, caches: 0, ..self }
    }
}

/// The parts of a code object that are rewritten.
pub struct Parts<T> {
    pub instructions: T,
    pub handlers: T,
    pub locations: T,
}

struct Builder {
    code: List<Instruction>,
    /// The index in `code` of each label.
    labels: List<u32>,
    /// The number of the constant `...`.
    ellipsis: u32,
}

impl Builder {
    fn new_label(&mut self) -> Option<Label> {
        self.labels.push(u32::MAX).map(|()| self.labels.len() as Label - 1)
    }

    fn place(&mut self, label: Label) -> Option<()> {
        self.labels.get_mut(label as usize).map(|index| *index = self.code.len() as u32)
    }

    fn report(&mut self, kind: u8, like: Instruction) -> Option<()> {
        self.code.push(like.beside(LOAD_CONST, self.ellipsis, None))?;
        self.code.push(like.beside(UNARY_NOT, kind.into(), None))?;
        self.code.push(like.beside(POP_TOP, 0, None))
    }

    /// A handler at `label` that makes a report and passes the exception on to `catch`, as it was.
    fn reporting_handler(&mut self, label: Label, kind: u8, catch: Catch) -> Option<()> {
        let like = Instruction { catch, ..Instruction::PLAIN };
        self.place(label)?;
        self.report(kind, like)?;
        self.code.push(like.beside(RERAISE, 1, None))
    }

    fn position(&self, label: Label) -> Option<u32> {
        Some(self.code.get(*self.labels.get(label as usize)? as usize)?.position)
    }

    /// Gives each instruction its position and each jump its operand. A longer operand moves all that follows it.
    fn lay_out(&mut self) -> Option<()> {
        loop {
            self.code.iter_mut().fold(0, |position, instruction| {
                instruction.position = position;
                position + instruction.size()
            });
            let mut is_settled = true;
            for index in 0..self.code.len() {
                let Some(target) = self.code.get(index)?.target else { continue };
                let (target, jump) = (self.position(target)?, self.code.get_mut(index)?);
                let size = jump.size();
                jump.operand = target.abs_diff(jump.position + size);
                is_settled &= jump.size() == size;
            }
            if is_settled {
                return Some(());
            }
        }
    }

    fn finish(mut self) -> Option<Parts<List<u8>>> {
        self.lay_out()?;
        let (mut parts, mut line) =
            (Parts { instructions: List::new(), handlers: List::new(), locations: List::new() }, 0);
        for it in self.code.iter() {
            let prefixes =
                (1..=it.prefixes()).rev().map(|byte| [EXTENDED_ARG, it.operand.wrapping_shr(8 * byte) as u8]);
            let units = prefixes.chain([[it.operation, it.operand as u8]]).chain((0..it.caches).map(|_| [CACHE, 0]));
            units.flatten().try_for_each(|byte| parts.instructions.push(byte))?;
            tables::write_location(it.location, it.size(), &mut line, &mut parts.locations)?;
        }
        let mut code = self.code.iter().peekable();
        while let Some(first) = code.next() {
            let last = core::iter::from_fn(|| code.next_if(|it| it.catch == first.catch)).last().unwrap_or(first);
            let Some((label, stack)) = first.catch else { continue };
            let (start, length) = (first.position, last.position + last.size() - first.position);
            Handler { start, length, target: self.position(label)?, stack }.write(&mut parts.handlers)?;
        }
        Some(parts)
    }
}

/// The instructions of `old`, each with its first unit as its `position`.
fn decode(old: &Parts<&[u8]>) -> Option<List<Instruction>> {
    let (locations, mut handlers) = (tables::locations(old.locations)?, tables::handlers(old.handlers).peekable());
    let (mut all, mut operand, mut position) = (List::<Instruction>::new(), 0u32, 0);
    for (at, &[operation, byte]) in (0u32..).zip(old.instructions.as_chunks().0) {
        operand = operand << 8 | u32::from(byte);
        match operation {
            EXTENDED_ARG => continue,
            CACHE => all.last_mut()?.caches += 1,
            _ => {
                while handlers.next_if(|handler| handler.start + handler.length <= at).is_some() {}
                let catch = handlers.peek().filter(|it| it.covers(at)).map(|it| (it.target, it.stack));
                let target = match operation {
                    _ if FORWARD_JUMPS.contains(&operation) => Some(at + 1 + operand),
                    _ if BACKWARD_JUMPS.contains(&operation) => Some((at + 1).checked_sub(operand)?),
                    _ => None,
                };
                let location = locations.get(at as usize).copied().flatten();
                all.push(Instruction { operation, operand, caches: 0, target, location, catch, position })?;
            }
        }
        (operand, position) = (0, at + 1);
    }
    Some(all)
}

/// Gives `None` if memory is short, or if the code is not as the compiler makes it.
pub fn rewrite(old: &Parts<&[u8]>, ellipsis: u32) -> Option<Parts<List<u8>>> {
    let mut new = Builder { code: List::new(), labels: List::new(), ellipsis };
    (0..old.instructions.len() / 2).try_for_each(|_| new.new_label().map(drop))?;
    let (unwinding, code) = (new.new_label()?, decode(old)?);
    let start = code.iter().position(|it| it.operation == RESUME)?;
    // For each handler that encloses a `yield`, one that first reports that an exception has been thrown in.
    let mut thrown = List::<(Catch, Label)>::new();
    // Within an `await`, the place from which it goes on when what it awaits has ended on a thrown exception.
    let mut after_throw = None;

    for (index, &instruction) in code.iter().enumerate() {
        let catch = instruction.catch.or((index > start).then_some((unwinding, PUSHES_OFFSET)));
        let it = Instruction { catch, ..instruction };
        let mut waiting = it;
        let is_awaiting = it.operation == JUMP_BACKWARD_NO_INTERRUPT && after_throw.is_some();
        if index > start && (matches!(it.operation, YIELD_VALUE | RESUME) || is_awaiting) {
            let label = match thrown.iter().find(|(enclosing, _)| *enclosing == catch) {
                Some(&(_, label)) => label,
                None => new.new_label().and_then(|label| thrown.push((catch, label)).map(|()| label))?,
            };
            waiting.catch = Some((label, catch?.1 | PUSHES_OFFSET));
        }
        new.place(it.position)?;
        match it.operation {
            RETURN_VALUE => new.report(RETURNS, it)?,
            YIELD_VALUE => new.report(YIELDS, it)?,
            _ => {}
        }
        if it.operation == YIELD_VALUE && code.get(index.wrapping_sub(1)).is_some_and(|it| it.operation == SEND) {
            // `throw` takes the operand of the instruction before the `YIELD_VALUE`, so a `SEND` that never runs is there.
            after_throw = Some(new.new_label()?);
            new.code.push(it.beside(JUMP_FORWARD, 1, None))?;
            new.code.push(it.beside(SEND, 0, after_throw))?;
        }
        new.code.push(waiting)?;
        match it.operation {
            // With the `def`'s location, a debugger would be told of that line.
            RESUME if index == start => new.report(STARTS, Instruction::PLAIN)?,
            RESUME => new.report(RESUMES, it)?,
            PUSH_EXC_INFO => new.report(CATCHES, it)?,
            _ if is_awaiting => {
                new.place(after_throw.take()?)?;
                new.report(RESUMES, it)?;
            }
            _ => {}
        }
    }
    thrown.iter().try_for_each(|&(enclosing, label)| new.reporting_handler(label, RESUMES, enclosing))?;
    new.reporting_handler(unwinding, UNWINDS, None)?;
    new.finish()
}
