//! How the formats spell keys and the names of aggregations.

use crate::events::Loss;
use crate::lang::tree::{Aggregation, Aggregator, Key};
use crate::output::Value;
use crate::output::escape::{in_hex, is_control};

/// Appends text that is safe on a terminal, on one line and in XML.
///
/// Invalid UTF-8, control characters and whatever `is_special` picks become `\xNN`. So does a backslash before an `x`,
/// which keeps different bytes spelt differently.
pub(super) fn escape(out: &mut String, bytes: &[u8], is_special: impl Fn(char) -> bool) {
    for chunk in bytes.utf8_chunks() {
        let (text, mut copied) = (chunk.valid(), 0);
        for (at, character) in text.char_indices() {
            let is_unsafe = match character {
                '\\' => text[at + 1..].starts_with('x'),
                ' '..='~' => false,
                '\n' | '\t' | '\u{2028}' | '\u{2029}' | '\u{fffe}' | '\u{ffff}' => true,
                _ => is_control(character),
            };
            if is_unsafe || is_special(character) {
                out.push_str(&text[copied..at]);
                copied = at + character.len_utf8();
                out.push_str(&in_hex(&text.as_bytes()[at..copied]));
            }
        }
        out.push_str(&text[copied..]);
        out.push_str(&in_hex(chunk.invalid()));
    }
}

/// Appends a value through [`escape`]. A stack is its frames from the root, with `;` between them.
pub(super) fn value(out: &mut String, value: Value, is_special: impl Fn(char) -> bool) {
    match value {
        Value::String(text) => escape(out, text, is_special),
        Value::Stack(frames) => {
            for (index, frame) in frames.iter().rev().enumerate() {
                out.extend((index > 0).then_some(';'));
                escape(out, frame.to_string().as_bytes(), |character| character == ';' || is_special(character));
            }
        }
        _ => escape(out, value.to_string().as_bytes(), is_special),
    }
}

/// [`value`] as a string.
pub(super) fn line(of: Value) -> String {
    let mut text = String::new();
    value(&mut text, of, |_| false);
    text
}

/// A piece of the script, on one line.
pub(super) fn source(text: &str) -> String {
    line(Value::String(text.split_whitespace().collect::<Vec<_>>().join(" ").as_bytes()))
}

pub(crate) fn function(function: Aggregator) -> &'static str {
    match function {
        Aggregator::Count => "count",
        Aggregator::Sum => "sum",
        Aggregator::Min => "min",
        Aggregator::Max => "max",
        Aggregator::Avg => "avg",
        Aggregator::Stddev => "stddev",
        Aggregator::Quantize => "quantize",
        Aggregator::Lquantize { .. } => "lquantize",
        Aggregator::Llquantize { .. } => "llquantize",
    }
}

/// Whether the totals of two keys, or of two stretches of time, can be added.
pub(crate) fn adds_up(function: Aggregator) -> bool {
    !matches!(function, Aggregator::Min | Aggregator::Max | Aggregator::Avg | Aggregator::Stddev)
}

/// `sum(arg0)`
pub(super) fn call(aggregation: &Aggregation) -> String {
    format!("{}({})", function(aggregation.function), source(&aggregation.value_text))
}

/// `@bytes[execname] = sum(arg0)`
pub(super) fn statement(aggregation: &Aggregation) -> String {
    let keys: Vec<_> = aggregation.keys.iter().map(|key| source(&key.text)).collect();
    let keys = if keys.is_empty() { String::new() } else { format!("[{}]", keys.join(", ")) };
    format!("@{}{keys} = {}", aggregation.name, call(aggregation))
}

pub(crate) fn loss(loss: Loss) -> &'static str {
    match loss {
        Loss::Records => "records",
        Loss::DynamicVariables => "dynamic_variables",
        Loss::Firings => "firings",
        Loss::Aggregations => "aggregations",
        Loss::CutStrings => "cut_strings",
        Loss::Speculations => "speculations",
        Loss::SpeculativeRecords => "speculative_records",
        Loss::Corrupt => "corrupt",
    }
}

pub(crate) fn is_in_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

/// The last name in a piece of D: `arg0` for `copyinstr(arg0)`, and `table` for `this->table`.
pub(super) fn last_name(text: &str) -> Option<String> {
    let code = text.replace("\\\"", "").replace("args[", "arg");
    let words = code.split('"').step_by(2).flat_map(|code| code.split(|character| !is_in_name(character)));
    let names = words.map(|word| word.trim_start_matches('_')).filter(|word| word.starts_with(char::is_alphabetic));
    names.last().map(String::from)
}

/// Names each key after the last name in its expression, or else after its position. No two names are the same.
pub(super) fn key_names(keys: &[Key], reserved: &[&str]) -> Vec<String> {
    let mut names: Vec<String> = Vec::new();
    for (index, key) in keys.iter().enumerate() {
        let mut name = last_name(&key.text).unwrap_or_else(|| format!("key{index}"));
        while names.contains(&name) || reserved.contains(&&*name) {
            name += &format!("_{index}");
        }
        names.push(name);
    }
    names
}
