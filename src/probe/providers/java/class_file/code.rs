//! Rewrites a method's `Code` attribute.
//!
//! Calls go before the first instruction and before each return. An exception is seen by a last handler, which covers
//! the whole method and throws it again. Everything that names an offset is moved along, so line numbers stay the same.

use std::ops::Range;

use super::calls::{Calls, Emitter, Spot};
use super::frames::{self, Frame, Type};
use super::instructions::{self, INVOKESPECIAL, Instruction, NEW};
use super::pool::Pool;
use super::{Attribute, Cursor, put, put_sized};
use crate::runtime::hotspot::Method;

pub const MALFORMED: &str = "its code is not understood";
const TOO_LARGE: &str = "it would be larger than the JVM allows";
const ODD_CONSTRUCTOR: &str = "it does not call its superclass's constructor in one place";

pub struct Code<'a> {
    max_stack: u16,
    max_locals: u16,
    pub bytes: &'a [u8],
    handlers: Vec<[u16; 4]>,
    pub attributes: Vec<Attribute<'a>>,
}

/// The method that is being rewritten.
pub struct Subject<'a> {
    pub method: &'a Method,
    /// The index of its class in the pool.
    pub class: u16,
    pub has_frames: bool,
}

/// The new offset of each old instruction, and of the end. That is the start of whatever is added before a return.
struct Moves(Vec<Option<usize>>);

impl Moves {
    fn get(&self, offset: usize) -> Option<usize> {
        *self.0.get(offset)?
    }

    fn short(&self, offset: u16) -> Option<u16> {
        self.get(offset.into())?.try_into().ok()
    }

    /// The first line and the parameters take in the code that is added on entry.
    fn start(&self, offset: u16) -> Option<u16> {
        if offset == 0 { Some(0) } else { self.short(offset) }
    }
}

impl<'a> Code<'a> {
    pub fn parse(body: &'a [u8]) -> Option<Code<'a>> {
        let mut input = Cursor(body);
        let (max_stack, max_locals, length) = (input.u16()?, input.u16()?, input.u32()?);
        let bytes = input.take(length as usize)?;
        Some(Code { max_stack, max_locals, bytes, handlers: input.table()?, attributes: input.attributes()? })
    }

    /// The attribute's new body.
    pub fn rewrite(&self, subject: &Subject, calls: &Calls, pool: &mut Pool<'a>) -> Result<Vec<u8>, &'static str> {
        let instructions = instructions::decode(self.bytes).ok_or(MALFORMED)?;
        let table = pool.attribute(&self.attributes, "StackMapTable").filter(|_| subject.has_frames);
        let frames = table.map_or(Some(Vec::new()), |table| frames::parse(table, subject.method, subject.class, pool));
        let mut frames = frames.ok_or(MALFORMED)?;
        let guarded = match calls.exit.iter().any(|call| call.on_throw) {
            true => self.guarded(subject.method, &instructions, &frames, pool).ok_or(ODD_CONSTRUCTOR)?,
            false => Vec::new(),
        };

        let emitter = Emitter::new(subject.method, calls, self.max_locals.into());
        let (mut code, moves) = self.splice(&instructions, &frames, &emitter, pool).ok_or(TOO_LARGE)?;
        let moved = |&[start, end, handler, class]: &[u16; 4]| {
            Some([moves.short(start)?, moves.short(end)?, moves.short(handler)?, class])
        };
        let mut handlers: Vec<_> = self.handlers.iter().map(moved).collect::<Option<_>>().ok_or(MALFORMED)?;
        frames.iter_mut().try_for_each(|frame| move_frame(frame, &moves)).ok_or(MALFORMED)?;
        for (range, locals) in guarded {
            let [start, end] = [range.start, range.end].map(|offset| moves.get(offset).unwrap_or(0) as u16);
            handlers.push([start, end, code.len() as u16, 0]);
            let stack = vec![Type::Object(pool.add_class(b"java/lang/Throwable"))];
            frames.push(Frame { offset: code.len(), locals, stack });
            code.extend(emitter.code(Spot::Throw, pool));
        }
        let copies = emitter.copy_types(pool);
        frames.iter_mut().for_each(|frame| frame.extend(self.max_locals.into(), &copies));

        let mut attributes = self.debug_tables(&moves, pool);
        if subject.has_frames && !frames.is_empty() {
            attributes.push((pool.add_text(b"StackMapTable"), frames::write(&frames)));
        }
        let sizes = [usize::from(self.max_stack) + emitter.stack(), emitter.max_locals(), code.len(), handlers.len()];
        if pool.is_full() || sizes.iter().any(|&size| size > u16::MAX.into()) {
            return Err(TOO_LARGE);
        }
        let mut out = Vec::new();
        put(&mut out, &[sizes[0] as u16, sizes[1] as u16]);
        put_sized(&mut out, &code);
        put_table(&mut out, &handlers);
        put(&mut out, &[attributes.len() as u16]);
        for (name, body) in attributes {
            put(&mut out, &[name]);
            put_sized(&mut out, &body);
        }
        Ok(out)
    }

    /// The instructions with the calls among them.
    fn splice(
        &self,
        all: &[Instruction],
        frames: &[Frame],
        emitter: &Emitter,
        pool: &mut Pool,
    ) -> Option<(Vec<u8>, Moves)> {
        let keeps_receiver = !all.iter().any(Instruction::overwrites_receiver);
        let mut code = emitter.code(Spot::Entry, pool);
        let (mut moves, mut added, mut offset) = (Moves(vec![None; self.bytes.len() + 1]), Vec::new(), code.len());
        for instruction in all {
            let frame = frames[..frames.partition_point(|frame| frame.offset <= instruction.offset)].last();
            let has_receiver =
                keeps_receiver && frame.is_none_or(|it| it.locals.first().is_some_and(|&ty| ty != Type::TOP));
            let before =
                if instruction.is_return() { emitter.code(Spot::Return { has_receiver }, pool) } else { Vec::new() };
            moves.0[instruction.offset] = Some(offset);
            offset += before.len() + instruction.bytes.len();
            added.push(before);
        }
        moves.0[self.bytes.len()] = Some(u16::try_from(offset).ok()?.into());
        for (instruction, before) in all.iter().zip(added) {
            code.extend(before);
            instruction.copy(&mut code, |offset| moves.get(offset))?;
        }
        Some((code, moves))
    }

    /// The stretches that get a handler, each with the local variables that the handler's frame must have.
    ///
    /// The verifier tells a constructor's code before its call of `super` or `this` from the code after it, and lets no
    /// handler cover the call itself.
    fn guarded(
        &self,
        method: &Method,
        all: &[Instruction],
        frames: &[Frame],
        pool: &Pool,
    ) -> Option<Vec<(Range<usize>, Vec<Type>)>> {
        if !method.is_constructor() {
            return Some(vec![(0..self.bytes.len(), Vec::new())]);
        }
        // Any other call of a constructor belongs to a `new` that is still pending.
        let (mut pending, mut calls) = (0, Vec::new());
        for instruction in all {
            if let Ok(index) = frames.binary_search_by_key(&instruction.offset, |frame| frame.offset) {
                let types = frames[index].locals.iter().chain(&frames[index].stack);
                let made = types.filter_map(|ty| if let Type::Uninitialized(at) = ty { Some(at) } else { None });
                pending = made.collect::<hashbrown::HashSet<_>>().len();
            }
            match *instruction.bytes {
                [NEW, ..] => pending += 1,
                [INVOKESPECIAL, high, low] if pool.is_constructor(u16::from_be_bytes([high, low])) => match pending {
                    0 => calls.push(instruction.offset),
                    _ => pending -= 1,
                },
                _ => {}
            }
        }
        // A constructor that only throws makes no such call.
        let (call, after) = match calls[..] {
            [] if !all.iter().any(Instruction::is_return) => (self.bytes.len(), self.bytes.len()),
            [call] => (call, call + 3),
            _ => return None,
        };
        let is_in_order = |frame: &Frame| match frame.offset <= call {
            true => frame.locals.first() == Some(&Type::UNINITIALIZED_THIS),
            false => !frame.locals.iter().chain(&frame.stack).any(|&ty| ty == Type::UNINITIALIZED_THIS),
        };
        let is_plain =
            frames.iter().all(is_in_order) && !all.iter().any(|it| it.offset < call && it.overwrites_receiver());
        let stretches = [(0..call, vec![Type::UNINITIALIZED_THIS]), (after..self.bytes.len(), Vec::new())];
        is_plain.then(|| stretches.into_iter().filter(|(range, _)| !range.is_empty()).collect())
    }

    /// The tables of lines and of local variables, moved along. The JVM reads no other attribute of code.
    fn debug_tables(&self, moves: &Moves, pool: &Pool) -> Vec<(u16, Vec<u8>)> {
        let line = |[start, line]: [u16; 2]| Some([moves.start(start)?, line]);
        let local = |[start, length, name, ty, slot]: [u16; 5]| {
            let (start, end) = (moves.start(start)?, moves.short(start.checked_add(length)?)?);
            Some([start, end - start, name, ty, slot])
        };
        let moved = |attribute: &Attribute| {
            let (mut input, mut out) = (Cursor(attribute.body), Vec::new());
            match pool.bytes(attribute.name)? {
                b"LineNumberTable" => put_table(&mut out, &Vec::from_iter(input.table()?.into_iter().filter_map(line))),
                b"LocalVariableTable" | b"LocalVariableTypeTable" => {
                    put_table(&mut out, &Vec::from_iter(input.table()?.into_iter().filter_map(local)));
                }
                _ => return None,
            }
            Some((attribute.name, out))
        };
        self.attributes.iter().filter_map(moved).collect()
    }
}

fn put_table<const WIDTH: usize>(out: &mut Vec<u8>, rows: &[[u16; WIDTH]]) {
    put(out, &[rows.len() as u16]);
    put(out, rows.as_flattened());
}

fn move_frame(frame: &mut Frame, moves: &Moves) -> Option<()> {
    frame.offset = moves.get(frame.offset).filter(|_| frame.offset + 1 < moves.0.len())?;
    for ty in frame.locals.iter_mut().chain(&mut frame.stack) {
        if let Type::Uninitialized(offset) = ty {
            *offset = moves.short(*offset)?;
        }
    }
    Some(())
}
