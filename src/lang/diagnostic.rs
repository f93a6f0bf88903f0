//! Errors in a script, and how they are shown.

use super::source::{Source, Span};

/// DTrace's name for a kind of error, such as `D_SYNTAX`, shown under `-x errtags`.
pub type Tag = &'static str;

#[derive(Clone, Debug)]
pub struct Diagnostic {
    pub tag: Tag,
    pub span: Span,
    /// The cause.
    pub message: String,
    /// The remedy, shown at the span.
    pub help: Option<String>,
}

impl Diagnostic {
    pub fn new(tag: Tag, span: Span, message: impl Into<String>) -> Diagnostic {
        Diagnostic { tag, span, message: message.into(), help: None }
    }

    pub fn help(self, help: impl Into<Option<String>>) -> Diagnostic {
        Diagnostic { help: help.into(), ..self }
    }
}

/// The errors of one source.
#[derive(Clone, Debug)]
pub struct Diagnostics {
    pub source: Source,
    pub errors: Vec<Diagnostic>,
}

impl Diagnostics {
    /// The whole report, ending in a newline.
    pub fn render(&self, color: bool, tags: bool) -> String {
        format!("{color}{tags}{:?}\n", self.errors)
    }
}

impl std::fmt::Display for Diagnostics {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(self.render(false, false).trim_end())
    }
}

impl std::error::Error for Diagnostics {}
