//! How a flight recording spells numbers, strings and events.

/// The byte that starts a string says how it is held.
const NULL_STRING: u8 = 0;
const EMPTY_STRING: u8 = 1;
const POOLED_STRING: u8 = 2;
const UTF8_STRING: u8 = 3;

/// The bytes of a recording, or of a part of one.
#[derive(Default)]
pub(super) struct Wire(pub Vec<u8>);

impl Wire {
    /// Any integer. It is LEB128, except that a ninth byte holds all of the last eight bits.
    pub fn number(&mut self, mut number: u64) -> &mut Wire {
        for _ in 0..8 {
            if number < 0x80 {
                break;
            }
            self.0.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.0.push(number as u8);
        self
    }

    pub fn numbers(&mut self, numbers: impl IntoIterator<Item = u64>) -> &mut Wire {
        numbers.into_iter().fold(self, Wire::number)
    }

    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Wire {
        self.0.extend_from_slice(bytes);
        self
    }

    pub fn string(&mut self, text: &str) -> &mut Wire {
        // The JDK can read UTF-8 of no length as null.
        if text.is_empty() {
            return self.bytes(&[EMPTY_STRING]);
        }
        self.bytes(&[UTF8_STRING]).number(text.len() as u64).bytes(text.as_bytes())
    }

    pub fn null_string(&mut self) -> &mut Wire {
        self.bytes(&[NULL_STRING])
    }

    pub fn pooled_string(&mut self, key: u64) -> &mut Wire {
        self.bytes(&[POOLED_STRING]).number(key)
    }

    /// An event, which starts with a size that counts its own bytes too.
    pub fn event(&mut self, parts: &[&[u8]]) {
        let length: u64 = parts.iter().map(|part| part.len() as u64).sum();
        let size = (1..).map(|own| (own, length + own)).find(|(own, size)| size >> (7 * own) == 0);
        parts.iter().fold(self.number(size.expect("some width is enough").1), |wire, part| wire.bytes(part));
    }
}
