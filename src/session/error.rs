//! Why a session's call failed.

use std::{fmt, io};

use crate::lang::Diagnostics;
use crate::output::escape::printable;
use crate::tracer;

/// Why a call failed. `Display` and `Debug` give the cause and the remedy.
#[derive(thiserror::Error)]
pub enum Error {
    /// An option's name or value is wrong.
    #[error("{0}")]
    Option(String),
    /// A script could not be read or preprocessed, or a request makes no sense.
    #[error("{0}")]
    Input(String),
    /// A script has errors, or a description in it matches no probe.
    #[error("{}", self.render(false).trim_end())]
    Script {
        /// The errors, with their places in the script.
        diagnostics: Diagnostics,
        /// Whether `errtags` was set.
        tags: bool,
    },
    /// A process could not be started, attached or traced.
    #[error("{0}")]
    Tracing(String),
    /// The [`Consumer`](crate::Consumer) failed.
    #[error("cannot write the output: {0}")]
    Output(#[from] io::Error),
}

impl Error {
    /// The whole report, ending in a newline and safe to show on a terminal.
    pub fn render(&self, color: bool) -> String {
        match self {
            Error::Script { diagnostics, tags } => diagnostics.render(color, *tags),
            other => format!("rdtrace: {}\n", printable(other.to_string())),
        }
    }
}

/// This is what `unwrap` shows, and a `main` that returns the error.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl From<tracer::Error> for Error {
    fn from(error: tracer::Error) -> Error {
        Error::Tracing(error.to_string())
    }
}

/// What a session's calls give.
pub type Result<T> = std::result::Result<T, Error>;
