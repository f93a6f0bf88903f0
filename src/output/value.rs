//! The values in records and keys. They borrow from the bytes that they were read from.

use std::fmt;

use bstr::BStr;
use hashbrown::HashMap;

use crate::events::{Frame, RawValue};

/// An integer or pointer, with the size and sign of its D type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Integer {
    pub(super) bits: u64,
    /// 1, 2, 4 or 8 bytes.
    pub size: u8,
    /// Whether its type is signed.
    pub signed: bool,
}

impl Integer {
    /// The number.
    pub fn get(self) -> i128 {
        if self.signed { self.as_signed().into() } else { self.as_unsigned().into() }
    }

    fn unused_bits(self) -> u32 {
        64 - 8 * u32::from(self.size)
    }

    pub(super) fn as_signed(self) -> i64 {
        (self.bits << self.unused_bits()) as i64 >> self.unused_bits()
    }

    pub(super) fn as_unsigned(self) -> u64 {
        self.bits << self.unused_bits() >> self.unused_bits()
    }
}

impl From<i64> for Integer {
    fn from(value: i64) -> Integer {
        Integer { bits: value as u64, size: 8, signed: true }
    }
}

/// A traced value, or one key of an aggregation.
///
/// `Display` replaces invalid UTF-8 but escapes nothing, and gives a stack one frame to a line.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value<'a> {
    /// An integer or pointer.
    Integer(Integer),
    /// A probe's floating-point argument.
    Float(f64),
    /// A string without its NUL. It need not be UTF-8.
    String(&'a [u8]),
    /// A structure, union or array.
    Bytes(&'a [u8]),
    /// `ustack` or `jstack`, leaf first.
    Stack(&'a [Frame]),
    /// `usym`, `ufunc`, `umod` or `uaddr`.
    Symbol(&'a Frame),
}

impl<'a> Value<'a> {
    /// An integer, cast as C would.
    pub fn as_i64(&self) -> Option<i64> {
        if let Value::Integer(integer) = self { Some(integer.get() as i64) } else { None }
    }

    /// A string, if it is UTF-8.
    pub fn as_str(&self) -> Option<&'a str> {
        if let Value::String(text) = self { str::from_utf8(text).ok() } else { None }
    }
}

impl fmt::Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Value::Integer(integer) => integer.get().fmt(f),
            Value::Float(float) => float.fmt(f),
            Value::String(text) => BStr::new(text).fmt(f),
            Value::Bytes(bytes) => bytes.iter().try_for_each(|byte| write!(f, "{byte:02x}")),
            Value::Stack(frames) => f.write_str(&frames.iter().map(Frame::to_string).collect::<Vec<_>>().join("\n")),
            Value::Symbol(frame) => frame.fmt(f),
        }
    }
}

/// The frames behind the ids in records and keys.
#[derive(Default)]
pub(crate) struct Symbols {
    pub stacks: HashMap<u64, Vec<Frame>>,
    /// The names of the plain integers that `%A` has met.
    pub addresses: HashMap<u64, Frame>,
}

impl Symbols {
    #[inline(always)]
    pub fn resolve<'a>(&'a self, value: RawValue<'a>) -> Value<'a> {
        static UNKNOWN: Frame = Frame::Unwalkable;
        // No stack has the id 0, which is that of a variable that has not been set.
        let missing = |id| if id == 0 { &[] } else { std::slice::from_ref(&UNKNOWN) };
        let frames = |id| self.stacks.get(&id).map_or(missing(id), Vec::as_slice);
        match value {
            RawValue::Int(bits, int) => Value::Integer(Integer { bits, size: int.bytes, signed: int.signed }),
            RawValue::Float(bits) => Value::Float(f64::from_bits(bits)),
            RawValue::String(text) => Value::String(text),
            RawValue::Bytes(bytes) => Value::Bytes(bytes),
            RawValue::Stack(id) => Value::Stack(frames(id)),
            RawValue::Symbol(id, _) => Value::Symbol(frames(id).first().unwrap_or(&UNKNOWN)),
        }
    }

    /// The value as a number, or 0 if it is missing or is no integer.
    pub fn number(&self, value: Option<&RawValue>) -> i64 {
        value.and_then(|&value| self.resolve(value).as_i64()).unwrap_or(0)
    }

    pub(super) fn name_of(&self, address: u64) -> Option<&Frame> {
        self.addresses.get(&address)
    }
}
