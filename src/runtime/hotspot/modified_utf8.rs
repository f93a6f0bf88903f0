//! Java's modified UTF-8, which encodes each half of a surrogate pair by itself, and has no byte 0.

pub fn decode(mut bytes: &[u8]) -> Option<String> {
    if bytes.iter().all(|byte| matches!(byte, 0x01..0x80)) {
        return String::from_utf8(bytes.to_vec()).ok();
    }
    let mut units = Vec::with_capacity(bytes.len());
    while let Some(&first) = bytes.split_off_first() {
        let (bits, more) = match first {
            0x01..0x80 => (first, 0),
            0xc0..0xe0 => (first & 0x1f, 1),
            0xe0..0xf0 => (first & 0x0f, 2),
            _ => return None,
        };
        units.push(
            bytes.split_off(..more)?.iter().fold(bits.into(), |unit: u16, byte| unit << 6 | u16::from(byte & 0x3f)),
        );
    }
    Some(String::from_utf16_lossy(&units))
}

pub fn encode(text: &str) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(text.len());
    for unit in text.encode_utf16() {
        let tail = |shift: u16| 0x80 | (unit >> shift & 0x3f) as u8;
        match unit {
            0x01..0x80 => bytes.push(unit as u8),
            ..0x800 => bytes.extend([0xc0 | (unit >> 6) as u8, tail(0)]),
            _ => bytes.extend([0xe0 | (unit >> 12) as u8, tail(6), tail(0)]),
        }
    }
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn surrogate_pairs_are_joined_and_garbage_is_refused() {
        assert_eq!(decode(b"caf\xc3\xa9\xed\xa0\xb5\xed\xb1\xa5").unwrap(), "café𝑥");
        assert_eq!(encode("café𝑥"), b"caf\xc3\xa9\xed\xa0\xb5\xed\xb1\xa5");
        assert_eq!(decode(b"a\0b"), None);
        assert_eq!(decode(b"a\xe2\x82"), None);
    }
}
