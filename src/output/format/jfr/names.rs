//! Names for event types and fields. The JDK's reader accepts only Java's identifiers.

use super::metadata::{COMMON, Field, Type};
use crate::events::ProbeInfo;
use crate::lang::tree::{Key, Repr};
use crate::output::format::spelling;
use crate::output::format::timeline::Pairing;

const KEYWORDS: &str = "_ abstract assert boolean break byte case catch char class const continue default do double \
    else enum extends false final finally float for goto if implements import instanceof int interface long native new \
    null package private protected public return short static strictfp super switch synchronized this throw throws \
    transient true try void volatile while";

/// Puts an underscore after a keyword, and after the name of a field that every event has.
fn identifier(name: &str) -> String {
    let mut taken = KEYWORDS.split(' ').chain(COMMON.map(|field| field.0)).chain(["startTime"]);
    if taken.any(|word| word == name) { format!("{name}_") } else { name.into() }
}

fn with_letter_first(name: String) -> String {
    if name.starts_with(|first: char| first.is_ascii_alphabetic()) { name } else { format!("_{name}") }
}

/// `class-loaded` becomes `ClassLoaded`.
fn camel_case(text: &str) -> String {
    let words = text.split(|character: char| !character.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    with_letter_first(words.map(|word| word[..1].to_ascii_uppercase() + &word[1..]).collect())
}

/// The provider without its pid, so that all processes share their event types.
pub(super) fn provider(probe: &ProbeInfo) -> &str {
    probe.provider.trim_end_matches(|last: char| last.is_ascii_digit())
}

/// The name and the label of the type of a probe's instants, or of the slices that it opens.
pub(super) fn event(probe: &ProbeInfo, is_slice: bool) -> (String, String) {
    let Pairing { stem, is_function, is_end } = Pairing::of(probe);
    let label = match (is_slice, is_function && is_end) {
        (true, true) => probe.function.clone(),
        (false, true) => format!("{}:{}", probe.function, probe.name),
        (true, false) if !stem.is_empty() => stem.into(),
        _ => probe.name.clone(),
    };
    let package = with_letter_first(provider(probe).replace(|character| !spelling::is_in_name(character), "_"));
    (format!("rdtrace.{}.{}", identifier(&package), identifier(&camel_case(&label))), label)
}

pub(super) fn text_field(name: &str) -> Field {
    Field { name: name.into(), of: Type::String, is_unsigned: false }
}

/// The field of a recorded value, which is named after the last name in its expression.
pub(super) fn field(key: &Key) -> Field {
    let (of, is_unsigned) = match key.repr {
        Repr::Int(int) if int.bytes < 4 || int.bytes == 4 && int.signed => (Type::Int, false),
        Repr::Int(int) => (Type::Long, int.bytes == 8 && !int.signed),
        Repr::Void => (Type::Int, false),
        Repr::Float => (Type::Double, false),
        Repr::Stack => (Type::StackTrace, false),
        Repr::String | Repr::Bytes(_) | Repr::Symbol(_) => (Type::String, false),
    };
    Field { name: identifier(&spelling::last_name(&key.text).unwrap_or("value".into())), of, is_unsigned }
}
