//! `json()`: one value out of a JSON text, found in a single pass with no recursion.
//!
//! A path is keys joined by `.`, with `[n]` for an array's element. As in illumos, a string comes without its quotes
//! and with its escapes as they were written, and anything else as it was written. What precedes the value must be
//! well formed as far as the search reads it; what follows is never read, so a text cut at `strsize` still serves.

use core::ops::Range;

use super::bytes::Bytes;

struct Scanner<'a> {
    text: Bytes<'a>,
    at: usize,
}

impl Scanner<'_> {
    /// The next byte that is not white space; NUL at the end.
    fn peek(&mut self) -> u8 {
        while matches!(self.text.at(self.at), b' ' | b'\t' | b'\n' | b'\r') {
            self.at += 1;
        }
        self.text.at(self.at)
    }

    fn expect(&mut self, byte: u8) -> Option<()> {
        (self.peek() == byte).then(|| self.at += 1)
    }

    /// Passes a string, and gives what lies between its quotes.
    fn string(&mut self) -> Option<Range<usize>> {
        self.expect(b'"')?;
        let start = self.at;
        loop {
            match self.text.at(self.at) {
                0 => return None,
                b'"' => break,
                b'\\' => self.at += 2,
                _ => self.at += 1,
            }
        }
        self.at += 1;
        Some(start..self.at - 1)
    }

    fn digits(&mut self) -> Option<()> {
        let count = self.text.skip(self.at).iter().take_while(u8::is_ascii_digit).count();
        self.at += count;
        (count != 0).then_some(())
    }

    fn accept(&mut self, one: u8, other: u8) -> bool {
        let accepted = self.text.at(self.at) == one || self.text.at(self.at) == other;
        self.at += usize::from(accepted);
        accepted
    }

    fn number(&mut self) -> Option<()> {
        self.accept(b'-', b'-');
        self.digits()?;
        if self.accept(b'.', b'.') {
            self.digits()?;
        }
        if self.accept(b'e', b'E') {
            self.accept(b'+', b'-');
            self.digits()?;
        }
        Some(())
    }

    fn word(&mut self, word: &[u8]) -> Option<()> {
        word.iter().all(|&byte| self.accept(byte, byte)).then_some(())
    }

    /// Passes an object or an array, whatever is in it.
    fn container(&mut self) -> Option<()> {
        let mut depth = 0usize;
        loop {
            match self.peek() {
                0 => return None,
                b'"' => {
                    self.string()?;
                    continue;
                }
                b'{' | b'[' => depth += 1,
                b'}' | b']' => depth = depth.saturating_sub(1),
                _ => {}
            }
            self.at += 1;
            if depth == 0 {
                return Some(());
            }
        }
    }

    #[inline(never)]
    fn value(&mut self) -> Option<Range<usize>> {
        let (first, start) = (self.peek(), self.at);
        match first {
            b'"' => return self.string(),
            b'{' | b'[' => self.container()?,
            b't' => self.word(b"true")?,
            b'f' => self.word(b"false")?,
            b'n' => self.word(b"null")?,
            _ => self.number()?,
        }
        // A number that ends the text may have been cut.
        (matches!(first, b'{' | b'[')
            || matches!(self.text.at(self.at), b',' | b'}' | b']' | b' ' | b'\t' | b'\n' | b'\r'))
        .then_some(start..self.at)
    }

    /// Moves into the object or array here, to the value that `step` names.
    fn enter(&mut self, step: Bytes) -> Option<()> {
        if self.expect(b'[').is_some() {
            let number = step.iter().all(|byte| byte.is_ascii_digit()).then(|| super::strings::strtoll(step, 10))?;
            return (0..number).try_for_each(|_| self.value().and_then(|_| self.expect(b',')));
        }
        self.expect(b'{')?;
        loop {
            let key = self.string()?;
            self.expect(b':')?;
            if self.text.take(key.end).skip(key.start).compare(step).is_eq() {
                return Some(());
            }
            self.value()?;
            self.expect(b',')?;
        }
    }
}

/// Where the value that `path` names lies in `text`.
#[inline(always)]
pub fn find(text: Bytes, mut path: Bytes) -> Option<Range<usize>> {
    let mut scanner = Scanner { text, at: 0 };
    while path.len() != 0 {
        let step = path.take(path.iter().take_while(|byte| !matches!(byte, b'.' | b'[' | b']')).count());
        if step.len() != 0 {
            scanner.enter(step)?;
        }
        path = path.skip(step.len() + 1);
    }
    (scanner.at != 0).then(|| scanner.value())?
}
