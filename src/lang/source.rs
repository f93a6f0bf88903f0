//! The text of a script, and positions in it.

use std::borrow::Cow;
use std::sync::Arc;

use bstr::ByteSlice;

/// A range of bytes in a [`Source`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    pub start: u32,
    pub end: u32,
}

impl Span {
    pub(super) fn new(start: usize, end: usize) -> Span {
        Span { start: start as u32, end: end as u32 }
    }

    /// From the start of this span to the end of `last`.
    pub(super) fn to(self, last: Span) -> Span {
        Span { start: self.start, end: last.end }
    }

    pub(super) fn range(self) -> std::ops::Range<usize> {
        self.start as usize..self.end as usize
    }
}

/// One script, or one input at the prompt. Cheap to clone.
#[derive(Clone)]
pub struct Source {
    name: Arc<str>,
    bytes: Arc<[u8]>,
    /// What the user wrote, if `bytes` came out of `cpp`.
    original: Option<Arc<[u8]>>,
}

impl std::fmt::Debug for Source {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_tuple("Source").field(&self.name).field(&self.bytes.as_bstr()).finish()
    }
}

/// The line that a span starts on, as the user knows it.
pub(super) struct Line<'a> {
    pub file: Cow<'a, str>,
    pub number: usize,
    pub text: &'a [u8],
    /// The span's part of `text`.
    pub marked: std::ops::Range<usize>,
}

impl Source {
    /// `name` is what errors call it: a path, or `-n`. The bytes need not be UTF-8.
    pub fn new(name: &str, bytes: impl Into<Vec<u8>>) -> Source {
        let mut bytes = bytes.into();
        if !bytes.contains(&b'\n') {
            bytes = bytes.replace("\r", "\n");
        }
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        Source { name: name.into(), bytes: bytes.into(), original: None }
    }

    /// The same script as `cpp` has made it. Errors are still shown on the lines that the user wrote.
    pub fn preprocessed(&self, bytes: Vec<u8>) -> Source {
        Source { name: self.name.clone(), bytes: bytes.into(), original: Some(self.bytes.clone()) }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn text(&self, span: Span) -> Cow<'_, str> {
        String::from_utf8_lossy(self.bytes.get(span.range()).unwrap_or_default())
    }

    /// `file:line`
    pub fn location(&self, span: Span) -> String {
        let Line { file, number, .. } = self.line(span);
        format!("{file}:{number}")
    }

    /// Follows `#line` and the markers that `cpp` leaves.
    pub(super) fn line(&self, span: Span) -> Line<'_> {
        let start = (span.start as usize).min(self.bytes.len());
        let line_start = self.bytes[..start].rfind_byte(b'\n').map_or(0, |newline| newline + 1);
        let (mut file, mut number) = (Cow::Borrowed(self.name()), 1usize);
        for line in self.bytes[..line_start].lines() {
            match line_marker(line) {
                Some((marked, named)) => (number, file) = (marked, named.unwrap_or(file)),
                None => number = number.saturating_add(1),
            }
        }
        let text = self.bytes[line_start..].lines().next().unwrap_or_default();
        let clamp = |offset: usize| offset.saturating_sub(line_start).min(text.len());
        let marked = clamp(start)..clamp(span.end.max(span.start) as usize);
        let original = self.original.as_ref().filter(|_| file == self.name());
        match original.and_then(|original| original.lines().nth(number.wrapping_sub(1))) {
            Some(written) => Line { file, number, text: written, marked: find_again(text, marked, written) },
            None => Line { file, number, text, marked },
        }
    }
}

/// Reads `# 12 "file"` or `#line 12 "file"`.
fn line_marker(line: &[u8]) -> Option<(usize, Option<Cow<'_, str>>)> {
    let rest = line.trim_ascii_start().strip_prefix(b"#")?.trim_ascii_start();
    let number = rest.strip_prefix(b"line").unwrap_or(rest).fields().next()?.to_str().ok()?.parse().ok()?;
    Some((number, rest.split_str("\"").nth(1).map(String::from_utf8_lossy)))
}

/// Finds where the part `marked` of a line that `cpp` made lies in the line as it was written. If a macro hides the
/// place, the whole line is given.
fn find_again(made: &[u8], marked: std::ops::Range<usize>, written: &[u8]) -> std::ops::Range<usize> {
    let piece = &made[marked.clone()];
    let earlier = made[..marked.start].find_iter(piece).count();
    match written.find_iter(piece).nth(earlier) {
        Some(start) if !piece.is_empty() => start..start + piece.len(),
        _ => written.len() - written.trim_ascii_start().len()..written.len(),
    }
}
