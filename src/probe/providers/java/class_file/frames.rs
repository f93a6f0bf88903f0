//! A method's stack map: the types that the verifier is to assume where branches meet.

use super::pool::Pool;
use super::{Cursor, put};
use crate::runtime::hotspot::{Method, modified_utf8};

const FULL_FRAME: u8 = 255;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Type {
    /// One that is only a tag.
    Plain(u8),
    /// With the index of its class.
    Object(u16),
    /// With the offset of the `new` that made it.
    Uninitialized(u16),
}

impl Type {
    pub const TOP: Type = Type::Plain(0);
    const INTEGER: Type = Type::Plain(1);
    const FLOAT: Type = Type::Plain(2);
    const DOUBLE: Type = Type::Plain(3);
    pub const LONG: Type = Type::Plain(4);
    pub const UNINITIALIZED_THIS: Type = Type::Plain(6);

    fn parse(input: &mut Cursor) -> Option<Type> {
        match input.u8()? {
            tag @ 0..=6 => Some(Type::Plain(tag)),
            7 => input.u16().map(Type::Object),
            8 => input.u16().map(Type::Uninitialized),
            _ => None,
        }
    }

    fn of(descriptor: &str, pool: &mut Pool) -> Type {
        let class = descriptor.strip_prefix('L').and_then(|rest| rest.strip_suffix(';')).unwrap_or(descriptor);
        match descriptor {
            "F" => Type::FLOAT,
            "D" => Type::DOUBLE,
            "J" => Type::LONG,
            _ if descriptor.len() == 1 => Type::INTEGER,
            _ => Type::Object(pool.add_class(&modified_utf8::encode(class))),
        }
    }

    fn slots(self) -> usize {
        if self == Type::LONG || self == Type::DOUBLE { 2 } else { 1 }
    }

    fn write(self, out: &mut Vec<u8>) {
        let (tag, operand) = match self {
            Type::Plain(tag) => (tag, None),
            Type::Object(class) => (7, Some(class)),
            Type::Uninitialized(offset) => (8, Some(offset)),
        };
        out.push(tag);
        put(out, operand.as_slice());
    }
}

pub struct Frame {
    pub offset: usize,
    pub locals: Vec<Type>,
    pub stack: Vec<Type>,
}

impl Frame {
    /// Adds local variables, from slot `first` on.
    pub fn extend(&mut self, first: usize, types: &[Type]) {
        let used: usize = self.locals.iter().map(|ty| ty.slots()).sum();
        let padding = if types.is_empty() { 0 } else { first.saturating_sub(used) };
        self.locals.extend(std::iter::repeat_n(&Type::TOP, padding).chain(types));
    }
}

/// The frames of a `StackMapTable`, each in full. `class` is the index of the method's own.
pub fn parse(table: &[u8], method: &Method, class: u16, pool: &mut Pool) -> Option<Vec<Frame>> {
    let receiver = if method.is_constructor() { Type::UNINITIALIZED_THIS } else { Type::Object(class) };
    let parameters = method.parameters.iter().map(|parameter| Type::of(&parameter.descriptor, pool));
    let mut locals = Vec::from_iter((!method.is_static).then_some(receiver).into_iter().chain(parameters));
    let mut next = 0;
    Cursor(table).list(|input| {
        let kind = input.u8()?;
        let offset = next + usize::from(if kind < 128 { u16::from(kind % 64) } else { input.u16()? });
        let mut stack = Vec::new();
        match kind {
            0..64 | 251 => {}
            64..128 | 247 => stack.push(Type::parse(input)?),
            128..247 => return None,
            248..251 => locals.truncate(locals.len().checked_sub(usize::from(251 - kind))?),
            252..FULL_FRAME => locals.extend((251..kind).map(|_| Type::parse(input)).collect::<Option<Vec<_>>>()?),
            FULL_FRAME => (locals, stack) = (input.list(Type::parse)?, input.list(Type::parse)?),
        }
        next = offset + 1;
        Some(Frame { offset, locals: locals.clone(), stack })
    })
}

/// The body of a `StackMapTable`. The frames are in the order of their offsets.
pub fn write(frames: &[Frame]) -> Vec<u8> {
    let (mut out, mut next) = (Vec::new(), 0);
    put(&mut out, &[frames.len() as u16]);
    for frame in frames {
        out.push(FULL_FRAME);
        put(&mut out, &[(frame.offset - next) as u16]);
        for types in [&frame.locals, &frame.stack] {
            put(&mut out, &[types.len() as u16]);
            types.iter().for_each(|ty| ty.write(&mut out));
        }
        next = frame.offset + 1;
    }
    out
}
