//! Where DWARF puts a variable at one moment of a function's run.

use gimli::{AttributeValue, Expression, RawLocListEntry, Reader, constants::*};

use super::Program;
use super::expression::{self, Frame, evaluate};
use crate::address::FileAddress;
use crate::arch::code::Code;
use crate::elf::Module;
use crate::elf::dwarf::{Bytes, Entry, Moment, Result};
use crate::unwind::cfi::{DebugFrames, Rule};
use crate::vm::{Formula, Storage};

/// A view after all the others at an address, at which its instruction is about to run.
pub const LAST_VIEW: u64 = u64::MAX;
/// The most bytes with which a loop is aligned.
const PADDING: u64 = 64;

/// What an attribute says of one moment.
pub enum Location {
    /// The expression is the same throughout the variable's scope, which begins after the prologue.
    Fixed(Expression<Bytes>),
    Listed(Expression<Bytes>),
    Nowhere,
}

/// gcc's list of the views at which each entry of a list of locations begins and ends.
fn views(holder: &Entry) -> Result<Option<Bytes>> {
    let Some(AttributeValue::SecOffset(offset)) = holder.own(DW_AT_GNU_locviews) else { return Ok(None) };
    holder.unit.views(offset).map(Some)
}

pub fn location(holder: &Entry, name: DwAt, code: &Code<'_>, at: Moment) -> Result<Location> {
    let (unit, value) = (holder.unit.parsed(), holder.own(name));
    if let Some(expression) = value.as_ref().and_then(AttributeValue::exprloc_value) {
        return Ok(Location::Fixed(expression));
    }
    let Some(mut list) = value.map(|value| unit.attr_locations(value)).transpose()?.flatten() else {
        return Ok(Location::Nowhere);
    };
    let (mut views, mut less_sure) = (views(holder)?.filter(|_| name == DW_AT_location), Location::Nowhere);
    while let Some(mut raw) = list.next_raw()? {
        let is_bounded = lengthen(&mut raw);
        let mut view = || views.as_mut().filter(|_| is_bounded).map_or(Ok(0), Bytes::read_uleb128);
        let (first_view, last_view) = (view()?, view()?);
        let Some(entry) = list.convert_raw(raw)? else { continue };
        let (start, end) = (FileAddress(entry.range.begin), FileAddress(entry.range.end - u64::from(is_bounded)));
        // gcc puts an end that lies at the head of a loop before the padding, but counts its view after it.
        let moved = |address: FileAddress| {
            let is_near = (1..PADDING).contains(&(at.address - address));
            if is_near && code.past_padding(address) == at.address { at.address } else { address }
        };
        let last = Moment { address: if last_view > 0 { moved(end) } else { end }, view: last_view };
        if (Moment { address: moved(start), view: first_view }..last).contains(&at) {
            return Ok(Location::Listed(entry.data));
        } else if start < at.address && at < last {
            less_sure = Location::Listed(entry.data);
        }
    }
    Ok(less_sure)
}

/// Adds a byte to an entry that has a range, since gimli drops an empty one, which may yet span some views.
fn lengthen(entry: &mut RawLocListEntry<Bytes>) -> bool {
    use RawLocListEntry::*;
    match entry {
        AddressOrOffsetPair { end, .. } | OffsetPair { end, .. } | StartEnd { end, .. } => *end = end.saturating_add(1),
        StartxLength { length, .. } | StartLength { length, .. } => *length = length.saturating_add(1),
        _ => return false,
    }
    true
}

/// The value of a variable that the compiler has worked out itself.
pub fn constant(variable: &Entry, size: u32) -> Result<Option<Storage>> {
    let Some(holder) = variable.holder(DW_AT_const_value)? else { return Ok(None) };
    Ok(match holder.own(DW_AT_const_value) {
        Some(AttributeValue::Block(bytes)) => Some(Storage::Pieces(expression::constant(&bytes.to_slice()?))),
        _ => super::types::constant(&holder).map(|value| Storage::whole(Formula::Constant(value), size)),
    })
}

/// What a function's `DW_AT_frame_base` gives in `frame`.
pub fn frame_base(function: &Entry, code: &Code<'_>, at: Moment, frame: &dyn Frame) -> Option<Formula> {
    let (Location::Fixed(expression) | Location::Listed(expression)) =
        location(function, DW_AT_frame_base, code, at).ok()?
    else {
        return None;
    };
    match evaluate(expression, function, &Base(frame), 8).ok()? {
        Storage::Memory(address) => Some(address),
        pieces => pieces.read(0, 8),
    }
}

/// A frame while its base is worked out, for which a register stands for its value.
struct Base<'a>(&'a dyn Frame);

impl Frame for Base<'_> {
    fn module(&self) -> &Module {
        self.0.module()
    }

    fn register(&self, number: u8) -> Option<Formula> {
        self.0.base_register(number)
    }

    fn in_register(&self, number: u8, _: u32) -> Vec<crate::vm::Piece> {
        Vec::from_iter(self.register(number).map(|value| crate::vm::Piece { offset: 0, size: 8, value }))
    }

    fn frame_base(&self) -> Option<Formula> {
        None
    }

    fn frame_address(&self) -> Option<Formula> {
        self.0.frame_address()
    }
}

/// A moment in the body of a function.
pub struct Body<'a> {
    pub program: &'a Program,
    pub code: &'a Code<'a>,
    /// The function that has the frame, which is never an inlined one.
    pub function: &'a Entry,
    pub at: Moment,
}

impl Frame for Body<'_> {
    fn module(&self) -> &Module {
        &self.program.module
    }

    fn frame_base(&self) -> Option<Formula> {
        frame_base(self.function, self.code, self.at, self)
    }

    fn frame_address(&self) -> Option<Formula> {
        let (elf, address) = (&self.program.module.elf, self.at.address);
        let for_debuggers = || self.program.frames.get_or_init(|| DebugFrames::read(elf)).rule(address);
        let (register, offset) = Rule::find(elf, address).or_else(for_debuggers)?.frame_address()?;
        Some(Formula::Register(register).plus(offset as u64))
    }
}

impl Body<'_> {
    /// Where a variable of `size` bytes is, if anywhere.
    pub fn storage(&self, variable: &Entry, size: u32) -> Result<Option<Storage>> {
        let Some(holder) = variable.holder(DW_AT_location)? else { return constant(variable, size) };
        match location(&holder, DW_AT_location, self.code, self.at)? {
            Location::Fixed(expression) | Location::Listed(expression) => {
                evaluate(expression, &holder, self, size).map(Some)
            }
            Location::Nowhere => Ok(None),
        }
    }
}
