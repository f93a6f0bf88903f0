//! Fields of a probe description in double quotes, which are names and not patterns.
//!
//! Within the quotes, a backslash makes the next character plain, so that `\"` and `\\` can be written.

use bstr::ByteSlice;

use super::lexeme::is_word_byte;
use super::{Item, Token};
use crate::lang::diagnostic::Diagnostic;
use crate::lang::source::{Source, Span};

/// How far after a description the rest of a function's name is looked for.
const LONGEST_NAME: usize = 2048;

/// The length, with both quotes, of the quoted text that `text` starts with. It must end on the same line.
pub fn quoted_length(text: &[u8]) -> Option<usize> {
    let (inside, mut at) = (text.strip_prefix(b"\"")?, 0);
    loop {
        at += match inside.get(at)? {
            b'"' => return Some(at + 2),
            b'\n' => return None,
            b'\\' => 2,
            _ => 1,
        };
    }
}

/// Cuts a description into stretches, each with whether it is in quotes.
pub fn parts(mut text: &str) -> impl Iterator<Item = (&str, bool)> {
    std::iter::from_fn(move || {
        let quoted = quoted_length(text.as_bytes());
        let plain = || text.bytes().skip(1).position(|byte| byte == b'"').map_or(text.len(), |at| at + 1);
        let part;
        (part, text) = text.split_at(quoted.unwrap_or_else(plain));
        (!part.is_empty()).then_some((part, quoted.is_some()))
    })
}

/// The description with each quoted stretch turned into as many underscores as it has bytes.
pub fn blank_quotes(text: &str) -> String {
    parts(text).map(|(part, is_quoted)| if is_quoted { "_".repeat(part.len()) } else { part.into() }).collect()
}

/// A field as a pattern, in which the wildcards that were in quotes have a backslash before them.
pub fn field_pattern(field: &str) -> String {
    let mut pattern = String::new();
    for (part, is_quoted) in parts(field) {
        if !is_quoted {
            pattern += part;
            continue;
        }
        let mut characters = part[1..part.len() - 1].chars();
        while let Some(next) = characters.next() {
            let character = if next == '\\' { characters.next().unwrap_or(next) } else { next };
            pattern.extend("*?[\\".contains(character).then_some('\\'));
            pattern.push(character);
        }
    }
    pattern
}

/// A name as it can be typed in a field of a description.
pub fn quoted_if_needed(name: &str) -> String {
    let is_plain = |part: &str| !part.is_empty() && part.bytes().all(|it| is_word_byte(it) || b"-.+".contains(&it));
    match name.is_empty() || name.split("::").all(is_plain) {
        true => name.into(),
        false => format!("\"{}\"", name.replace('\\', "\\\\").replace('"', "\\\"")),
    }
}

/// The error for a clause that does not parse, if the cause is a function's name that needs quotes.
pub fn missing_quotes(item: &Item, source: &Source) -> Option<Diagnostic> {
    let heading =
        item.tokens.iter().take_while(|(token, _)| matches!(token, Token::Description(_) | Token::Symbol(",")));
    let (_, span) = heading.filter(|(token, _)| matches!(token, Token::Description(_))).last()?;
    let (written, rest) = (&source.bytes()[span.range()], &source.bytes()[span.end as usize..]);
    const NAMES: [&str; 2] = [":entry", ":return"];
    if NAMES.iter().any(|name| written.ends_with_str(name)) || rest.starts_with(b" {") || rest.starts_with(b" /") {
        return None;
    }
    let line = rest[..rest.len().min(LONGEST_NAME)].lines().next()?;
    let end = span.end + NAMES.iter().filter_map(|name| line.find(name)).min()? as u32;
    let function = Span { start: span.start + written.find_iter(":").nth(1)? as u32 + 1, end };
    let name = source.text(function);
    (!name.contains(['"', ';'])).then(|| {
        Diagnostic::new("D_SYNTAX", function, format!("syntax error in the function's name, `{name}`"))
            .remedy(format!("put it in double quotes: {}", quoted_if_needed(&name)))
    })
}
