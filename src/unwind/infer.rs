//! Finding the simple [`Rule`] that does the same as some way of leaving a frame.
//!
//! Tables, emulation and a runtime's own knowledge each turn one [`Cursor`] into another. To learn what they do, they are
//! run on made-up registers and a made-up stack, in which every value shows where it came from. So each of them is
//! written only once, and the rules that the target follows cannot drift away from them.

use super::cache::{Base, Position, Rule, Source};
use super::{Cursor, Memory, Reader, Step};

/// No process has an address as high as this, and all the made-up ones are.
const MADE_UP: u64 = 1 << 57;
/// How far from its base an address may lie.
const REACH: u64 = 1 << 21;
/// Two pairs of a stack pointer and a frame pointer. They differ in distance and alignment, so a step that does more than
/// add and load gives different rules for them.
const TRIALS: [(u64, u64); 2] =
    [(0x5858_5858_5800_5a00, 0x5858_5858_5840_6b00), (0x6868_6868_6800_7c38, 0x6868_6868_6848_8d18)];

/// A process in which each made-up word holds its own address, with the bytes reversed.
struct Mirror<'a>(&'a Reader<'a>);

impl Memory for Mirror<'_> {
    fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        if address < MADE_UP {
            return self.0.fill(address, buffer);
        }
        for (word, index) in buffer.as_chunks_mut().0.iter_mut().zip(0..) {
            *word = address.wrapping_add(8 * index).to_be_bytes();
        }
        buffer.len()
    }
}

/// The rule by which the frame at `at` is left with the outcome `actual`. `steps` gives the outcomes that a frame might
/// have, in order of preference, without looking at the code that they return to.
pub fn infer(
    at: Position,
    actual: &Step,
    reader: &Reader,
    mut steps: impl FnMut(&Cursor, &Reader) -> Vec<Step>,
) -> Option<Rule> {
    let mirror = Mirror(reader);
    let [first, second] = TRIALS.map(|(sp, fp)| {
        let start = Position { sp, fp, ..at };
        let steps = steps(&start.into(), &Reader::on_stack(&mirror, sp));
        steps.iter().filter_map(|step| read_off(start, step)).collect::<Vec<_>>()
    });
    // Code without tables marks the outermost frame with a frame pointer of zero.
    let last_resort = (*actual == Step::End).then_some(ending(Source::sum(Base::FramePointer, 0)));
    first.into_iter().filter(|rule| second.contains(rule)).chain(last_resort).find(|rule| {
        match (rule.caller(at, &mut |address| reader.word(address)), actual) {
            (Some(caller), Step::End) => caller.pc == 0,
            (Some(caller), Step::Caller(actual) | Step::Gap(actual)) => {
                let actual = Position::from(actual);
                caller == actual || caller == Position { fp: Position::UNKNOWN, ..actual }
            }
            _ => false,
        }
    })
}

/// The rule of a frame that is the outermost when `mark` is zero.
fn ending(mark: Source) -> Rule {
    Rule { sp: Source::ZERO, pc: mark, fp: Source::UNKNOWN, interrupts: false }
}

fn read_off(start: Position, step: &Step) -> Option<Rule> {
    let caller = match step {
        Step::Caller(caller) | Step::Gap(caller) => caller,
        Step::End => return Some(ending(Source::ZERO)),
        Step::Lost => return None,
    };
    let bases = [(Base::StackPointer, start.sp), (Base::FramePointer, start.fp), (Base::Caller, caller.sp())];
    let source = |value: u64, bases: &[(Base, u64)]| {
        bases.iter().find_map(|&(base, origin)| {
            let offset = |to: u64| (to.abs_diff(origin) < REACH).then_some(to.wrapping_sub(origin) as i32);
            let sum = offset(value).map(|offset| Source::sum(base, offset));
            sum.or_else(|| Some(Source::word_at(base, offset(value.swap_bytes())?)))
        })
    };
    Some(Rule {
        sp: source(caller.sp(), &bases[..2])?,
        pc: source(caller.pc(), &bases)?,
        fp: caller.fp().and_then(|fp| source(fp, &bases)).unwrap_or(Source::UNKNOWN),
        interrupts: caller.interrupted,
    })
}

impl From<Position> for Cursor {
    fn from(Position { pc, sp, fp, interrupted }: Position) -> Cursor {
        Cursor { interrupted, ..Cursor::new(pc, sp, Some(fp).filter(|&fp| fp != Position::UNKNOWN)) }
    }
}

impl From<&Cursor> for Position {
    fn from(cursor: &Cursor) -> Position {
        let fp = cursor.fp().unwrap_or(Position::UNKNOWN);
        Position { pc: cursor.pc(), sp: cursor.sp(), fp, interrupted: cursor.interrupted }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::unwind::Regions;

    const STACK: u64 = 0x10_0000;

    fn rule_of(step: fn(&Cursor, &Reader) -> Option<Cursor>) -> Option<Rule> {
        let memory =
            Regions(vec![(STACK, (0..64).flat_map(|index| (STACK + 256 + 8 * (index % 8)).to_le_bytes()).collect())]);
        let (reader, at) =
            (Reader::new(&memory), Position { pc: 0x1000, sp: STACK, fp: STACK + 64, interrupted: false });
        infer(at, &step(&at.into(), &reader).into(), &reader, |cursor, reader| vec![step(cursor, reader).into()])
    }

    #[test]
    fn sums_and_loads_are_recognised() {
        let realigned = |at: &Cursor, reader: &Reader| {
            let sp = reader.word(at.fp()? - 8)?;
            Some(Cursor::new(reader.word(sp - 8)?, sp, Some(at.sp() + 24)))
        };
        let expected = Rule {
            sp: Source::word_at(Base::FramePointer, -8),
            pc: Source::word_at(Base::Caller, -8),
            fp: Source::sum(Base::StackPointer, 24),
            interrupts: false,
        };
        assert_eq!(rule_of(realigned), Some(expected));
    }

    #[test]
    fn a_step_that_does_anything_else_has_no_rule() {
        assert_eq!(rule_of(|at, reader| Some(Cursor::new(reader.word(at.sp())?, (at.sp() + 64) & !63, None))), None);
        assert_eq!(rule_of(|at, reader| Some(Cursor::new(reader.word(at.sp())? + 8, at.sp() + 8, None))), None);
    }
}
