//! The code that is added to a method. It has no branches, and leaves the operand stack as it found it.
//!
//! A method may assign to its parameters, so those that are read on its way out are copied on its way in. The copies
//! follow the method's own local variables, and one more variable holds the result or the exception during the calls.

use std::sync::Arc;

use super::frames::Type;
use super::instructions::{ASTORE, NOP, WIDE};
use super::pool::Pool;
use super::put;
use crate::probe::providers::java::protocol::{METHOD, STRING_SHAPE, Shape};
use crate::runtime::hotspot::Method;

const ACONST_NULL: u8 = 0x01;
const LCONST_0: u8 = 0x09;
const BIPUSH: u8 = 0x10;
const SIPUSH: u8 = 0x11;
const ILOAD: u8 = 0x15;
const ISTORE: u8 = 0x36;
const ISHL: u8 = 0x78;
const IOR: u8 = 0x80;
const I2L: u8 = 0x85;
const F2D: u8 = 0x8d;
const INVOKESTATIC: u8 = 0xb8;
const ATHROW: u8 = 0xbf;
const CHECKCAST: u8 = 0xc0;

/// Something that a method can pass to the library.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Input {
    /// It is null where a constructor has yet to make it, or has failed to.
    Receiver,
    Parameter(usize),
    /// It is 0 or null if an exception is leaving.
    Result,
    Exception,
}

impl Input {
    /// The descriptor of its type.
    pub fn descriptor(self, method: &Method) -> &str {
        match self {
            Input::Parameter(index) => &method.parameters[index].descriptor,
            Input::Result => &method.result,
            Input::Receiver | Input::Exception => "Ljava/lang/Object;",
        }
    }
}

/// One call of a native method. What its shape takes beyond these inputs is given 0 or null.
pub struct Call {
    /// It has at most 30 bits.
    pub token: u32,
    pub shape: Shape,
    pub numbers: Vec<Input>,
    pub objects: Vec<Input>,
    /// Whether a call on the way out is made for an exception too.
    pub on_throw: bool,
}

pub struct Calls {
    /// The class of the native methods.
    pub class: Arc<str>,
    pub entry: Vec<Call>,
    pub exit: Vec<Call>,
}

/// Where in a method code is added.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Spot {
    Entry,
    /// In a constructor, the receiver can be passed only if it is still in the first variable.
    Return {
        has_receiver: bool,
    },
    Throw,
}

/// What to add to the opcode that loads or stores an `int`, for a value with this descriptor.
fn kind(descriptor: &str) -> u8 {
    match descriptor {
        "J" => 1,
        "F" => 2,
        "D" => 3,
        _ if descriptor.len() == 1 => 0,
        _ => ASTORE - ISTORE,
    }
}

pub struct Emitter<'a> {
    method: &'a Method,
    calls: &'a Calls,
    /// Each with its slot, and the descriptor of its copy.
    copies: Vec<(Input, usize, &'static str)>,
    temporary: usize,
}

impl<'a> Emitter<'a> {
    /// The method has `locals` slots of its own.
    pub fn new(method: &'a Method, calls: &'a Calls, locals: usize) -> Emitter<'a> {
        let mut emitter = Emitter { method, calls, copies: Vec::new(), temporary: locals };
        for &input in calls.exit.iter().flat_map(|call| call.numbers.iter().chain(&call.objects)) {
            let is_copied =
                matches!(input, Input::Parameter(_)) || input == Input::Receiver && !method.is_constructor();
            if is_copied && emitter.copies.iter().all(|copy| copy.0 != input) {
                let is_number = input.descriptor(method).len() == 1;
                emitter.copies.push((input, emitter.temporary, if is_number { "J" } else { "Ljava/lang/Object;" }));
                emitter.temporary += 1 + usize::from(is_number);
            }
        }
        emitter
    }

    pub fn max_locals(&self) -> usize {
        self.temporary + if self.calls.exit.is_empty() { 0 } else { 2 }
    }

    /// The most words that it puts on the operand stack.
    pub fn stack(&self) -> usize {
        let calls = self.calls.entry.iter().chain(&self.calls.exit);
        calls.map(|call| 2 + 2 * call.shape.1 + call.shape.2).max().unwrap_or(0)
    }

    pub fn copy_types(&self, pool: &mut Pool) -> Vec<Type> {
        let ty = |copy: &(_, _, &str)| match copy.2 {
            "J" => Type::LONG,
            _ => Type::Object(pool.add_class(b"java/lang/Object")),
        };
        self.copies.iter().map(ty).collect()
    }

    /// The code for a spot. Its length is a multiple of four, so the switches after it stay aligned.
    pub fn code(&self, spot: Spot, pool: &mut Pool) -> Vec<u8> {
        let mut out = Output { bytes: Vec::new(), pool };
        if spot == Spot::Entry {
            for &(input, slot, descriptor) in &self.copies {
                self.push(input, spot, &mut out);
                out.variable(ISTORE, descriptor, slot);
            }
            self.calls.entry.iter().for_each(|call| self.call(call, spot, &mut out));
        } else if !self.calls.exit.is_empty() {
            let leaving = if spot == Spot::Throw { Input::Exception } else { Input::Result };
            let leaving = Some(leaving.descriptor(self.method)).filter(|&descriptor| descriptor != "V");
            leaving.inspect(|descriptor| out.variable(ISTORE, descriptor, self.temporary));
            let calls = self.calls.exit.iter().filter(|call| call.on_throw || spot != Spot::Throw);
            calls.for_each(|call| self.call(call, spot, &mut out));
            leaving.inspect(|descriptor| out.variable(ILOAD, descriptor, self.temporary));
        }
        match spot {
            Spot::Throw => out.bytes.push(ATHROW),
            _ => out.bytes.resize(out.bytes.len().next_multiple_of(4), NOP),
        }
        out.bytes
    }

    fn call(&self, call: &Call, spot: Spot, out: &mut Output) {
        let (descriptor, numbers, objects) = call.shape;
        // The JVM never drops a constant from a class's pool, so a token there would make the pool grow with each run.
        let [high, low] = [call.token >> 15, call.token & 0x7fff].map(|half| (half as u16).to_be_bytes());
        out.bytes.extend([SIPUSH, high[0], high[1], BIPUSH, 15, ISHL, SIPUSH, low[0], low[1], IOR]);
        for (inputs, count, nothing) in [(&call.numbers, numbers, LCONST_0), (&call.objects, objects, ACONST_NULL)] {
            inputs.iter().for_each(|&input| self.push(input, spot, out));
            out.bytes.extend(std::iter::repeat_n(nothing, count - inputs.len()));
        }
        if call.shape == STRING_SHAPE {
            out.constant(CHECKCAST, |pool| pool.add_class(b"java/lang/String"));
        }
        out.constant(INVOKESTATIC, |pool| {
            pool.add_method(self.calls.class.as_bytes(), METHOD.to_bytes(), descriptor.to_bytes())
        });
    }

    /// Pushes an object, or a `long` for any number.
    fn push(&self, input: Input, spot: Spot, out: &mut Output) {
        if let Some(&(_, slot, descriptor)) = self.copies.iter().find(|copy| copy.0 == input && spot != Spot::Entry) {
            return out.variable(ILOAD, descriptor, slot);
        }
        let descriptor = input.descriptor(self.method);
        let slot = match (input, spot) {
            (Input::Parameter(index), _) => self.method.parameters[index].slot.into(),
            (Input::Receiver, Spot::Return { has_receiver: true }) => 0,
            (Input::Receiver, _) if !self.method.is_constructor() => 0,
            (Input::Result, Spot::Return { .. }) | (Input::Exception, Spot::Throw) => self.temporary,
            _ => return out.bytes.push(if descriptor.len() == 1 { LCONST_0 } else { ACONST_NULL }),
        };
        out.variable(ILOAD, descriptor, slot);
        match descriptor {
            "F" | "D" => {
                out.bytes.extend((descriptor == "F").then_some(F2D));
                out.constant(INVOKESTATIC, |pool| {
                    pool.add_method(b"java/lang/Double", b"doubleToRawLongBits", b"(D)J")
                });
            }
            _ if kind(descriptor) == 0 => out.bytes.push(I2L),
            _ => {}
        }
    }
}

struct Output<'a, 'b> {
    bytes: Vec<u8>,
    pool: &'a mut Pool<'b>,
}

impl Output<'_, '_> {
    /// `opcode` is the one that loads or stores an `int`.
    fn variable(&mut self, opcode: u8, descriptor: &str, slot: usize) {
        let (opcode, [high, low]) = (opcode + kind(descriptor), (slot as u16).to_be_bytes());
        self.bytes.extend(if high == 0 { vec![opcode, low] } else { vec![WIDE, opcode, high, low] });
    }

    fn constant(&mut self, opcode: u8, add: impl FnOnce(&mut Pool) -> u16) {
        self.bytes.push(opcode);
        put(&mut self.bytes, &[add(self.pool)]);
    }
}
