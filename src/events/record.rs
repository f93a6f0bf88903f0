//! How the bytes of records and keys turn back into values.
//!
//! The bytes come from a target's memory, so nothing is taken on trust: what does not fit its layout is `None`.

use crate::lang::tree::{Action, Int, Key, Repr, SymbolStyle};

/// A value in a record or a key, in which a stack or a symbol is still an id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RawValue<'a> {
    /// In the form that [`Int::wrap`] gives.
    Int(u64, Int),
    /// The bits of a `double`.
    Float(u64),
    /// Without its NUL.
    String(&'a [u8]),
    /// A structure, an array, or what `tracemem` read.
    Bytes(&'a [u8]),
    Stack(u64),
    Symbol(u64, SymbolStyle),
}

impl<'a> RawValue<'a> {
    /// Takes one value off the front of a key or of a record's data.
    #[inline(always)]
    pub fn read(repr: Repr, bytes: &mut &'a [u8]) -> Option<RawValue<'a>> {
        let word = read_word(bytes)?;
        let mut text = || bytes.split_off(..(word as usize & !7).checked_add(8)?).map(|text| &text[..word as usize]);
        Some(match repr {
            Repr::Void => RawValue::Int(0, Int::I32),
            Repr::Int(int) => RawValue::Int(int.wrap(word), int),
            Repr::Float => RawValue::Float(word),
            Repr::String => RawValue::String(text()?),
            Repr::Bytes(size) => RawValue::Bytes(text().filter(|text| text.len() == size as usize)?),
            Repr::Stack => RawValue::Stack(word),
            Repr::Symbol(style) => RawValue::Symbol(word, style),
        })
    }
}

#[inline(always)]
fn read_word(bytes: &mut &[u8]) -> Option<u64> {
    Some(u64::from_le_bytes(*bytes.split_off(..8)?.first_chunk()?))
}

/// The actions that can be in one clause's records. Under an `if`, some may be missing from a record.
#[derive(Clone, Debug, Default)]
pub struct RecordLayout {
    pub actions: Vec<Recorded>,
}

/// An action, and the values that it records: those of its expressions, in the order in which [`Action`] lists them.
///
/// `Tracemem` records its bytes, then `shown` if it has one. `Speculate`, `Commit` and `Discard` record a number that is
/// unique to that use of the speculation, and are left out if it is not in use. `Raise` and `Stop` record nothing.
#[derive(Clone, Debug)]
pub struct Recorded {
    pub action: Action,
    /// The type and the source text of each value. The text is empty where it is not known.
    pub values: Vec<Key>,
}

impl RecordLayout {
    /// Takes the next action off the front of a record's data, which must not be empty. Gives the action with its index,
    /// and leaves its values in `values`.
    #[inline(always)]
    pub fn read<'a>(&self, data: &mut &'a [u8], values: &mut Vec<RawValue<'a>>) -> Option<(u32, &Recorded)> {
        let index = read_word(data)?;
        let recorded = self.actions.get(index as usize)?;
        values.clear();
        for value in &recorded.values {
            values.push(RawValue::read(value.repr, data)?);
        }
        Some((index as u32, recorded))
    }
}
