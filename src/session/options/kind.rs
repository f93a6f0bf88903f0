//! The forms that an option's value can take, and how each is read.

use self::Kind::{Choice, Flag, Ignored, Number, Rate, Refused, Text, Version};
use super::Options;

/// The newest version of D that scripts may ask for.
const VERSION: [u32; 2] = [2, 0];

pub(super) const ANY: u64 = i64::MAX as u64;

/// The form of an option's value, and what is done with it.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    Flag(fn(&mut Options, bool)),
    /// A size or a count, from the first number to the second.
    Number(u64, u64, fn(&mut Options, u64)),
    /// A rate or a period. Nothing here is polled, so none has an effect.
    Rate,
    Choice(&'static [&'static str], fn(&mut Options, usize)),
    Text(fn(&mut Options, &str)),
    Version,
    /// Takes any value or none, and means nothing here.
    Ignored,
    /// The option is refused, since ignoring it would give other results than DTrace does. The text is the remedy.
    Refused(&'static str),
}

impl Kind {
    /// Reads a value and sets the option. The error says what the option takes.
    pub(super) fn apply(self, options: &mut Options, value: Option<&str>) -> Result<(), String> {
        let text = value.unwrap_or_default();
        match self {
            Flag(set) => set(options, flag(text).ok_or("no value, `on` or `off`")?),
            Number(low, high, set) => {
                let number = number(text).filter(|number| (low..=high).contains(number));
                let limit = if high == ANY { String::new() } else { format!(" to {high}") };
                set(options, number.ok_or(format!("a number from {low}{limit}, which may end in k, m or g"))?);
            }
            Rate => is_rate(text).then_some(()).ok_or("a rate such as `10hz`, or a period such as `100ms`")?,
            Choice(choices, set) => {
                let chosen = choices.iter().position(|choice| choice.eq_ignore_ascii_case(text));
                set(options, chosen.ok_or(format!("one of `{}`", choices.join("`, `")))?);
            }
            Text(_) if text.is_empty() => return Err("a value".into()),
            Text(set) => set(options, text),
            Version => {
                let parts: Option<Vec<u32>> = text.split('.').map(|part| part.parse().ok()).collect();
                let known = parts.is_some_and(
                    |parts| matches!(parts[..], [a, b] | [a, b, _] if ([1, 0]..=VERSION).contains(&[a, b])),
                );
                known.then_some(()).ok_or(format!("a version of D from 1.0 to {}.{}", VERSION[0], VERSION[1]))?;
            }
            Ignored | Refused(_) => {}
        }
        Ok(())
    }
}

fn flag(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "" | "yes" | "enable" | "enabled" | "true" | "on" | "set" => Some(true),
        "no" | "disable" | "disabled" | "false" | "off" | "unset" => Some(false),
        _ => number(text).map(|number| number != 0),
    }
}

fn number(text: &str) -> Option<u64> {
    let text = text.to_ascii_lowercase();
    let power = text.chars().last().and_then(|unit| "kmgt".find(unit)).map_or(0, |at| at + 1);
    let digits = &text[..text.len() - power.min(1)];
    let number = match digits.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => u64::from_str_radix(digits, if digits.starts_with('0') { 8 } else { 10 }),
    };
    number.ok()?.checked_mul(1 << (10 * power))
}

fn is_rate(text: &str) -> bool {
    const UNITS: [&str; 16] =
        ["", "hz", "ns", "nsec", "us", "usec", "ms", "msec", "s", "sec", "m", "min", "h", "hour", "d", "day"];
    let unit = text.trim_start_matches(|character: char| character.is_ascii_digit());
    unit.len() < text.len() && UNITS.iter().any(|known| known.eq_ignore_ascii_case(unit))
}
