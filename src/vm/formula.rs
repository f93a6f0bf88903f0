//! How a value is worked out from a thread's registers and memory, and where the bytes of a variable are.

use super::code::Op;

/// A computation of 64 bits.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Formula {
    Constant(u64),
    /// By DWARF number, as for `Host::register`.
    Register(u8),
    /// The integer of 1, 2, 4 or 8 bytes at an address, without a sign.
    Load(Box<Formula>, u8),
    /// One of the arithmetic operations.
    Binary(Op, Box<Formula>, Box<Formula>),
    /// The address of this many bytes of scratch memory, into which the pieces have been put.
    Gathered(u32, Vec<Piece>),
    /// The tracer's answer to the request with these words.
    Asked([u64; 3]),
}

/// Up to eight bytes of a variable, which are the low bytes of `value`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Piece {
    pub offset: u32,
    pub size: u8,
    pub value: Formula,
}

/// Where a variable is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Storage {
    /// At this address.
    Memory(Formula),
    /// In order. The bytes that none of them has are lost.
    Pieces(Vec<Piece>),
}

impl Formula {
    pub fn binary(self, op: Op, right: Formula) -> Formula {
        use Formula::{Binary, Constant};
        match (op, self, right) {
            (Op::Add, Constant(a), Constant(b)) => Constant(a.wrapping_add(b)),
            (Op::Add, Binary(Op::Add, left, a), Constant(b)) if let Constant(a) = *a => left.plus(a.wrapping_add(b)),
            (Op::Add | Op::ShiftLeft | Op::ShiftRight | Op::ShiftRightSigned, left, Constant(0)) => left,
            (op, left, right) => Binary(op, left.into(), right.into()),
        }
    }

    pub fn with(self, op: Op, constant: u64) -> Formula {
        self.binary(op, Formula::Constant(constant))
    }

    pub fn plus(self, addend: u64) -> Formula {
        self.with(Op::Add, addend)
    }

    pub fn load(self, size: u8) -> Formula {
        Formula::Load(self.into(), size)
    }

    /// Its low `size` bytes, extended to all eight.
    pub fn extended(self, size: u8, signed: bool) -> Formula {
        let unused = 64 - 8 * u64::from(size.clamp(1, 8));
        match self {
            Formula::Load(_, loaded) if !signed && loaded <= size => self,
            _ if signed || unused == 0 => self.with(Op::ShiftLeft, unused).with(Op::ShiftRightSigned, unused),
            _ => self.with(Op::And, u64::MAX >> unused),
        }
    }

    /// The register and the constant of which it is the sum.
    pub fn as_offset(&self) -> Option<(u8, i64)> {
        match self {
            Formula::Register(number) => Some((*number, 0)),
            Formula::Binary(Op::Add, left, right) => match (&**left, &**right) {
                (Formula::Register(number), Formula::Constant(offset)) => Some((*number, *offset as i64)),
                _ => None,
            },
            _ => None,
        }
    }

    /// How many operations it has.
    pub fn weight(&self) -> usize {
        match self {
            Formula::Load(address, _) => 1 + address.weight(),
            Formula::Binary(_, left, right) => 1 + left.weight() + right.weight(),
            _ => 1,
        }
    }
}

/// Cuts `size` bytes into runs of 8, 4, 2 and 1, each with its offset.
pub(super) fn words(size: u32) -> impl Iterator<Item = (u32, u8)> {
    let at = move |offset: u32| (offset < size).then(|| (offset, 1u8 << (size - offset).min(8).ilog2()));
    std::iter::successors(at(0), move |&(offset, width)| at(offset + u32::from(width)))
}

impl Piece {
    /// The pieces from `offset` on that are the `size` bytes at `address`.
    pub fn in_memory(offset: u32, size: u32, address: &Formula) -> impl Iterator<Item = Piece> {
        words(size).map(move |(at, size)| Piece {
            offset: offset + at,
            size,
            value: address.clone().plus(at.into()).load(size),
        })
    }

    pub fn end(&self) -> u32 {
        self.offset + u32::from(self.size)
    }
}

impl Storage {
    /// A variable of up to eight bytes that is all in one place.
    pub fn whole(value: Formula, size: u32) -> Storage {
        Storage::Pieces(vec![Piece { offset: 0, size: size.min(8) as u8, value }])
    }

    /// What has the `size` bytes at `offset` as its low bytes, unless any of them is lost.
    pub fn read(&self, offset: u32, size: u8) -> Option<Formula> {
        let pieces = match self {
            Storage::Memory(address) => return Some(address.clone().plus(offset.into()).load(size)),
            Storage::Pieces(pieces) => pieces,
        };
        let (mut at, end, mut value) = (offset, offset.checked_add(size.into())?, None::<Formula>);
        while at < end {
            let piece = pieces.iter().find(|piece| (piece.offset..piece.end()).contains(&at))?;
            let mut part = piece.value.clone().with(Op::ShiftRight, 8 * u64::from(at - piece.offset));
            if piece.end() < end {
                part = part.extended((piece.end() - at) as u8, false);
            }
            part = part.with(Op::ShiftLeft, 8 * u64::from(at - offset));
            (at, value) = (piece.end(), Some(value.map_or(part.clone(), |low| low.binary(Op::Or, part))));
        }
        value
    }

    /// An address at which all its `size` bytes can be read, unless any of them is lost.
    pub fn bytes(&self, size: u32) -> Option<Formula> {
        let word = |(offset, size)| Some(Piece { offset, size, value: self.read(offset, size)? });
        match self {
            Storage::Memory(address) => Some(address.clone()),
            Storage::Pieces(_) => Some(Formula::Gathered(size, words(size).map(word).collect::<Option<_>>()?)),
        }
    }
}
