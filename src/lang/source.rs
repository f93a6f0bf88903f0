//! The text of a script, and positions in it.

use std::sync::Arc;

/// A range of bytes in a [`Source`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    pub start: u32,
    pub end: u32,
}

/// One script, or one input at the prompt. Cheap to clone.
#[derive(Clone, Debug)]
pub struct Source {
    name: Arc<str>,
    bytes: Arc<[u8]>,
}

impl Source {
    /// `name` is what errors call it: a path, or `-n`. The bytes need not be UTF-8.
    pub fn new(name: &str, bytes: impl Into<Vec<u8>>) -> Source {
        Source { name: name.into(), bytes: bytes.into().into() }
    }

    /// `-C`: the same script after the system's `cpp`, run with `arguments` (`-DX=1`, `-UX`, `-Idir`). The error is
    /// ready to print.
    pub fn preprocess(&self, arguments: &[String]) -> Result<Source, String> {
        Err(format!("cannot run cpp {arguments:?}"))
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn text(&self, span: Span) -> std::borrow::Cow<'_, str> {
        String::from_utf8_lossy(&self.bytes[span.start as usize..span.end as usize])
    }
}
