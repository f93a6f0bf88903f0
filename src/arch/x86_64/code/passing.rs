//! Where each calling convention puts arguments and results of any type.

use super::Convention;
use crate::arch::abi::{FIRST_VECTOR, SP};
use crate::vm::{Formula, Piece, Storage};

const WORD: u32 = 8;
const RESULT_REGISTERS: [u8; 2] = [0, 1];
const C_VECTORS: u8 = 8;
const GO_VECTORS: u8 = 15;

/// What a convention needs to know of a type.
#[derive(Clone, Debug, Default)]
pub struct Passed {
    pub size: u32,
    pub align: u32,
    /// The numbers and pointers in it. A type that is far too large for registers lists none.
    pub leaves: Vec<Leaf>,
    pub is_large: bool,
    /// It has an array of more than one element.
    pub has_array: bool,
    /// C++ may not copy its bytes, and so passes its address.
    pub is_pinned: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Leaf {
    pub offset: u32,
    pub size: u32,
    pub class: Class,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Integer,
    /// The bytes of a bit-field, which need not be aligned.
    Bits,
    /// A floating-point number or a vector.
    Float,
    /// `long double`
    Extended,
}

/// The registers and the stack that are not taken yet.
struct Room<'a> {
    integers: &'a [u8],
    vectors: std::ops::Range<u8>,
    /// From the first byte above the return address.
    stack: u32,
}

impl Room<'_> {
    fn new(integers: &[u8], vectors: u8) -> Room<'_> {
        Room { integers, vectors: FIRST_VECTOR..FIRST_VECTOR + vectors, stack: 0 }
    }

    /// Gives each of `parts` a register, or takes none.
    fn registers(&mut self, parts: &[Leaf]) -> Option<Storage> {
        let (mut integers, mut vectors) = (self.integers, self.vectors.clone());
        let mut piece = |part: &Leaf| {
            let number = if part.class == Class::Float { vectors.next()? } else { *integers.split_off_first()? };
            // Only the low half of a vector register can be read.
            Some(Piece { offset: part.offset, size: part.size.min(WORD) as u8, value: Formula::Register(number) })
        };
        let pieces = parts.iter().map(&mut piece).collect::<Option<_>>()?;
        (self.integers, self.vectors) = (integers, vectors);
        Some(Storage::Pieces(pieces))
    }

    fn stack(&mut self, size: u32, align: u32) -> Storage {
        let start = self.stack.checked_next_multiple_of(align.max(1)).unwrap_or(u32::MAX);
        self.stack = start.saturating_add(size);
        Storage::Memory(Formula::Register(SP as u8).plus(u64::from(start) + u64::from(WORD)))
    }

    fn c_argument(&mut self, ty: &Passed) -> Option<Storage> {
        if ty.is_pinned {
            let address = Leaf { offset: 0, size: WORD, class: Class::Integer };
            return self
                .registers(&[address])
                .unwrap_or_else(|| self.stack(WORD, WORD))
                .read(0, 8)
                .map(Storage::Memory);
        }
        let in_registers = ty.eightbytes().and_then(|parts| self.registers(&parts));
        (!ty.has_wide_vector()).then(|| in_registers.unwrap_or_else(|| self.stack(ty.size, ty.align.max(WORD))))
    }

    fn go_value(&mut self, ty: &Passed) -> Storage {
        let may_fit = !ty.is_large && !ty.has_array && ty.size > 0;
        may_fit.then(|| self.registers(&ty.leaves)).flatten().unwrap_or_else(|| self.stack(ty.size, ty.align))
    }
}

impl Passed {
    /// The parts that C puts in one register each, or `None` if it passes the type in memory.
    fn eightbytes(&self) -> Option<Vec<Leaf>> {
        let suits = |leaf: &Leaf| leaf.class == Class::Bits || leaf.offset.is_multiple_of(leaf.size.max(1));
        if self.size > 2 * WORD || self.is_pinned || self.has(Class::Extended) || !self.leaves.iter().all(suits) {
            return None;
        }
        let part = |offset: u32| {
            let overlaps = |leaf: &&Leaf| leaf.offset < offset + WORD && offset < leaf.offset + leaf.size;
            let integer = self.leaves.iter().filter(overlaps).find(|leaf| leaf.class != Class::Float);
            // The upper half of a vector lies in the register of the lower.
            let float = || self.leaves.iter().filter(overlaps).find(|leaf| leaf.offset >= offset);
            let class = integer.map(|_| Class::Integer).or_else(|| float().map(|_| Class::Float))?;
            Some(Leaf { offset, size: WORD.min(self.size - offset), class })
        };
        Some((0..self.size).step_by(WORD as usize).filter_map(part).collect())
    }

    fn has(&self, class: Class) -> bool {
        self.leaves.iter().any(|leaf| leaf.class == class)
    }

    /// Where such a vector goes depends on the flags of the compiler.
    fn has_wide_vector(&self) -> bool {
        matches!(self.leaves[..], [Leaf { class: Class::Float, size: 17.., .. }])
    }

    /// Whether C returns it on the floating-point stack, which cannot be read.
    fn is_extended(&self) -> bool {
        !self.is_pinned && self.size <= 32 && self.has(Class::Extended) && !self.has(Class::Integer)
    }

    /// Whether the caller of a C function passes the address at which it wants such a result.
    fn is_returned_in_memory(&self) -> bool {
        self.eightbytes().is_none() && !(self.is_extended() && self.size == 16)
    }
}

impl Convention {
    /// Where each of a function's `parameters` is at its entry, and each of its `results` at its return.
    pub fn places(self, parameters: &[Passed], results: &[Passed]) -> [Vec<Option<Storage>>; 2] {
        if self == Self::SystemV {
            let mut room = Room::new(self.integer_registers(), C_VECTORS);
            room.integers = &room.integers[usize::from(results.iter().any(Passed::is_returned_in_memory))..];
            let known = parameters.iter().map_while(|ty| room.c_argument(ty)).map(Some);
            let result = |ty: &Passed| match ty.eightbytes() {
                Some(parts) => Room::new(&RESULT_REGISTERS, 2).registers(&parts),
                None if ty.is_extended() || ty.has_wide_vector() => None,
                None => Some(Storage::Memory(Formula::Register(RESULT_REGISTERS[0]))),
            };
            let arguments = known.chain(std::iter::repeat(None)).take(parameters.len());
            return [arguments.collect(), results.iter().map(result).collect()];
        }
        let mut stack = 0;
        [parameters, results].map(|values| {
            let vectors = if self == Self::Go { GO_VECTORS } else { 0 };
            let mut room = Room { stack, ..Room::new(self.integer_registers(), vectors) };
            let places = values.iter().map(|ty| Some(room.go_value(ty))).collect();
            stack = room.stack.checked_next_multiple_of(WORD).unwrap_or(u32::MAX);
            places
        })
    }

    /// Whether a function can be given an argument in this register.
    pub fn passes_in(self, register: u8) -> bool {
        self.integer_registers().contains(&register) || register >= FIRST_VECTOR
    }
}
