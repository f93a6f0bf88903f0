//! Turns JSON values back into the bytes that the VM gave them, so that they are read and shown as live ones are.

use std::borrow::Cow;

use hashbrown::HashMap;
use serde::Deserialize;
use serde_json::value::RawValue as Json;

use super::lines::{Damage, Hex, parse};
use crate::events::Frame;
use crate::lang::tree::{Int, Repr, SymbolStyle};
use crate::output::Symbols;

#[derive(Deserialize)]
struct Memory<'a> {
    bytes: &'a str,
}

#[derive(Default)]
pub(super) struct Values {
    pub symbols: Symbols,
    /// The id of each stack and symbol, by its JSON.
    ids: HashMap<Box<str>, u64>,
    /// Each frame by its text, so that stacks share their names.
    frames: HashMap<Box<str>, Frame>,
}

fn unhex(digits: &str) -> Result<Vec<u8>, Damage> {
    let byte = |at| digits.get(at..at + 2).and_then(|pair| u8::from_str_radix(pair, 16).ok());
    (0..digits.len()).step_by(2).map(byte).collect::<Option<_>>().ok_or_else(|| "bytes are not in hexadecimal".into())
}

/// The bytes of a string: those that `hex` has at this index, or else the text's.
pub(super) fn exact<'a>(text: &'a str, hex: &Hex, index: usize) -> Result<Cow<'a, [u8]>, Damage> {
    match hex.get(index) {
        Some(Some(digits)) => unhex(digits).map(Cow::Owned),
        _ => Ok(text.as_bytes().into()),
    }
}

pub(super) fn memory(value: &Json) -> Result<Vec<u8>, Damage> {
    unhex(parse::<Memory>(value.get())?.bytes)
}

fn string(json: &str) -> Result<Cow<'_, str>, Damage> {
    match json.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(text) if !text.contains('\\') => Ok(text.into()),
        _ => parse::<String>(json).map(Cow::Owned),
    }
}

/// The type of a value in version 1, which gives none.
pub(super) fn guess_type(value: &Json) -> Repr {
    match value.get().as_bytes() {
        [b'"', ..] => Repr::String,
        [b'[', ..] => Repr::Stack,
        [b'{', ..] => Repr::Bytes(memory(value).map_or(0, |bytes| bytes.len() as u32)),
        _ if value.get().parse::<i64>().is_ok() => Repr::Int(Int::I64),
        _ if value.get().parse::<u64>().is_ok() => Repr::Int(Int::U64),
        _ => Repr::Float,
    }
}

fn put_text(out: &mut Vec<u8>, text: &[u8]) {
    out.extend_from_slice(&(text.len() as u64).to_le_bytes());
    out.extend_from_slice(text);
    out.extend_from_slice(&[0; 8][text.len() % 8..]);
}

impl Values {
    /// Replaces `out` with the bytes of `values`, which must be of these types.
    pub fn encode(
        &mut self,
        out: &mut Vec<u8>,
        types: impl ExactSizeIterator<Item = Repr>,
        values: &[&Json],
        hex: &Hex,
    ) -> Result<(), Damage> {
        if types.len() != values.len() {
            return Err(format!("there are {} values where {} belong", values.len(), types.len()));
        }
        out.clear();
        for (index, (repr, value)) in types.zip(values).enumerate() {
            let json = value.get();
            let wrong = || format!("value {} is not of its type", index + 1);
            let word = match repr {
                Repr::Void | Repr::Int(_) => {
                    json.parse().or_else(|_| json.parse().map(i64::cast_unsigned)).map_err(|_| wrong())?
                }
                Repr::Float => json.trim_matches('"').parse().map(f64::to_bits).map_err(|_| wrong())?,
                Repr::Stack | Repr::Symbol(_) => self.id(json, repr)?,
                Repr::String => {
                    put_text(out, &exact(&string(json)?, hex, index)?);
                    continue;
                }
                Repr::Bytes(size) => {
                    put_text(out, &Some(memory(value)?).filter(|it| it.len() == size as usize).ok_or_else(wrong)?);
                    continue;
                }
            };
            out.extend_from_slice(&word.to_le_bytes());
        }
        Ok(())
    }

    fn id(&mut self, json: &str, repr: Repr) -> Result<u64, Damage> {
        if let Some(&id) = self.ids.get(json) {
            return Ok(id);
        }
        let texts: Vec<String> = if repr == Repr::Stack { parse(json)? } else { vec![parse(json)?] };
        // Another program may have spelt the same stack with other spaces or escapes.
        let plain = serde_json::to_string(&texts).expect("strings can be written");
        let id = *self.ids.entry(plain.into()).or_insert_with(|| {
            let frame = |text: &String| match repr {
                Repr::Symbol(SymbolStyle::Module) => Frame::Module(text.as_str().into()),
                _ => self.frames.entry(text.as_str().into()).or_insert_with(|| frame(text)).clone(),
            };
            let id = self.symbols.stacks.len() as u64;
            self.symbols.stacks.insert(id, texts.iter().map(frame).collect());
            id
        });
        self.ids.insert(json.into(), id);
        Ok(id)
    }
}

/// A frame that is shown as exactly this text.
pub(super) fn frame(text: &str) -> Frame {
    let hex = |digits: &str| u64::from_str_radix(digits.strip_prefix("0x")?, 16).ok();
    let python = || {
        let (place, line) = text.strip_suffix(')')?.rsplit_once(':')?;
        let (function, file) = place.split_once(" (")?;
        Some(Frame::Python { function: function.into(), file: file.into(), line: line.parse().ok()? })
    };
    let native = |text: &str| {
        let (module, rest) = text.split_once('`')?;
        let with_offset = rest.rsplit_once('+').and_then(|(function, offset)| Some((function, hex(offset)?)));
        let (module, (function, offset)) = (module.into(), with_offset.unwrap_or((rest, 0)));
        Some(match hex(rest) {
            Some(address) => Frame::Unnamed { module, address },
            None => Frame::Native { module, function: function.into(), offset },
        })
    };
    let source = || {
        let (place, line) = text.rsplit_once(':')?;
        let (name, file) = place.split_once(" at ")?;
        let inlined = name.strip_suffix(" [inlined]");
        let Frame::Native { module, function, offset } = native(inlined.unwrap_or(name))? else { return None };
        let offset = Some(offset).filter(|_| inlined.is_none());
        Some(Frame::Source { module, function, offset, file: file.into(), line: line.parse().ok()? })
    };
    let java = || {
        let located = || {
            let (name, place) = text.strip_suffix(')')?.rsplit_once('(')?;
            let (file, line) = place.rsplit_once(':')?;
            Some((name, Some((file.into(), line.parse().ok()?))))
        };
        let (name, place) = located().unwrap_or((text, None));
        name.rsplit_once('.').map(|(class, method)| Frame::Java { class: class.into(), method: method.into(), place })
    };
    let candidates = [Some(Frame::Unwalkable), hex(text).map(Frame::Address), python(), source(), native(text), java()];
    candidates
        .into_iter()
        .flatten()
        .find(|frame| frame.to_string() == text)
        .unwrap_or_else(|| Frame::Module(text.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_reads_back_as_itself() {
        for original in [
            Frame::Native { module: "libc.so.6".into(), function: "operator+".into(), offset: 0 },
            Frame::Native { module: "a.out".into(), function: "main.(*T).run".into(), offset: 0x1f },
            Frame::Unnamed { module: "ls".into(), address: 0x4000 },
            Frame::Address(0x7f00),
            Frame::Java { class: "Shop$$Lambda.0x1".into(), method: "<init>".into(), place: None },
            Frame::Java { class: "a/Shop".into(), method: "run".into(), place: Some(("Shop.java".into(), 7)) },
            Frame::Source { module: "a".into(), function: "f".into(), offset: None, file: "/b c".into(), line: 1 },
            Frame::Source { module: "a".into(), function: "f".into(), offset: Some(9), file: "b".into(), line: 0 },
            Frame::Python { function: "<module>".into(), file: "/a (b)/c`d.py".into(), line: 7 },
            Frame::Unwalkable,
        ] {
            assert_eq!(frame(&original.to_string()), original);
        }
    }
}
