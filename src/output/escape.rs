//! Makes a target's bytes safe to show.

use std::io::Write;

/// Whether a terminal would take the character as an order, or reorder the text around it.
pub(super) fn is_control(character: char) -> bool {
    character.is_control() && !matches!(character, '\n' | '\t')
        || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Whether all bytes are printable ASCII. The loop has no early exit, so that it can be vectorised.
fn is_plain(bytes: &[u8]) -> bool {
    bytes.iter().fold(true, |plain, byte| plain & matches!(byte, b' '..=b'~'))
}

/// Whether the default format shows `bytes` as a string, and not as a dump.
pub(super) fn is_text(bytes: &[u8]) -> bool {
    let is_printable = |character: char| !character.is_control() || matches!(character, '\x07'..='\r');
    is_plain(bytes) || str::from_utf8(bytes).is_ok_and(|text| text.chars().all(is_printable))
}

/// `\xNN` for each byte.
pub(super) fn in_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("\\x{byte:02x}")).collect()
}

/// Appends `bytes`, with `\xNN` for invalid UTF-8 and for every control character but newline and tab.
pub(crate) fn for_terminal(out: &mut Vec<u8>, bytes: &[u8]) {
    if is_plain(bytes) {
        return out.extend_from_slice(bytes);
    }
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            let mut buffer = [0; 4];
            let encoded = character.encode_utf8(&mut buffer).as_bytes();
            if is_control(character) { out.extend(in_hex(encoded).bytes()) } else { out.extend_from_slice(encoded) }
        }
        out.extend(in_hex(chunk.invalid()).bytes());
    }
}

/// `bytes` as text that is safe on a terminal: `\xNN` stands for invalid UTF-8 and for control characters.
pub fn printable(bytes: impl AsRef<[u8]>) -> String {
    let mut out = Vec::new();
    for_terminal(&mut out, bytes.as_ref());
    String::from_utf8_lossy(&out).into_owned()
}

/// Appends `bytes` as the inside of a C string literal, as `%S` and `%C` do.
pub(super) fn for_c(out: &mut Vec<u8>, bytes: &[u8]) {
    for &byte in bytes {
        match byte {
            0 => out.extend(b"\\0"),
            b'\x07'..=b'\r' => out.extend([b'\\', b"abtnvfr"[usize::from(byte - 7)]]),
            b'"' | b'\\' => out.extend([b'\\', byte]),
            b' '..=b'~' => out.push(byte),
            _ => _ = write!(out, "\\{byte:03o}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_terminal_gets_no_control_character() {
        assert_eq!(printable(b"a\x1b[2J\r\xff\xc2\x9b\n\tz\xc3\xa9"), "a\\x1b[2J\\x0d\\xff\\xc2\\x9b\n\tz\u{e9}");
    }
}
