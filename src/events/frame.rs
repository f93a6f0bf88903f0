//! One line of a stack. A frame holds names, not references to a process, so it outlives its target.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// A symbolised frame or address. Names come from the target and may hold any character.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Frame {
    /// An address in a function of an ELF file, or in code that a JIT or a JVM has named.
    Native {
        /// The file's name, without its folder.
        module: Arc<str>,
        /// Demangled.
        function: Arc<str>,
        /// Bytes from the function's start.
        offset: u64,
    },
    /// A native frame with its place in the source, as `-x stacklines` gives it.
    Source {
        /// The file's name, without its folder.
        module: Arc<str>,
        /// Demangled.
        function: Arc<str>,
        /// Bytes from the function's start. A call that the compiler has inlined has none.
        offset: Option<u64>,
        /// The path of its source.
        file: Arc<str>,
        /// The line that it is running, or 0 if the compiler gives the instruction none.
        line: u32,
    },
    /// An address in a module that no symbol covers, as the module's file numbers it.
    Unnamed {
        /// The file's name, without its folder.
        module: Arc<str>,
        /// As `addr2line` takes it.
        address: u64,
    },
    /// A whole module, as `umod` gives it.
    Module(Arc<str>),
    /// An address in no module.
    Address(u64),
    /// A Java method, whether interpreted, compiled or inlined.
    Java {
        /// With slashes: `java/lang/String`.
        class: Arc<str>,
        /// Without its signature.
        method: Arc<str>,
        /// The name of its source file and the line that it is running, as `-x stacklines` gives them.
        place: Option<(Arc<str>, u32)>,
    },
    /// A Python function.
    Python {
        /// The code object's name.
        function: Arc<str>,
        /// The path of its source.
        file: Arc<str>,
        /// The line that it is running.
        line: u32,
    },
    /// There are more frames, but they could not be found with certainty.
    Unwalkable,
}

impl Frame {
    /// The frame without its position inside the function: what `ufunc` gives, and what a flame graph merges on.
    pub fn function(&self) -> Frame {
        match self {
            Frame::Native { module, function, .. } | Frame::Source { module, function, .. } => {
                Frame::Native { module: module.clone(), function: function.clone(), offset: 0 }
            }
            other => other.clone().without_java_line(),
        }
    }

    pub(crate) fn without_java_line(mut self) -> Frame {
        if let Frame::Java { place, .. } = &mut self {
            *place = None;
        }
        self
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Frame::Native { module, function, offset: 0 } => write!(f, "{module}`{function}"),
            Frame::Native { module, function, offset } => write!(f, "{module}`{function}+{offset:#x}"),
            Frame::Source { module, function, offset: None, file, line } => {
                write!(f, "{module}`{function} [inlined] at {file}:{line}")
            }
            Frame::Source { module, function, offset: Some(offset), file, line } => {
                let native = Frame::Native { module: module.clone(), function: function.clone(), offset: *offset };
                write!(f, "{native} at {file}:{line}")
            }
            Frame::Unnamed { module, address } => write!(f, "{module}`{address:#x}"),
            Frame::Module(module) => f.write_str(module),
            Frame::Address(address) => write!(f, "{address:#x}"),
            Frame::Java { class, method, place: None } => write!(f, "{class}.{method}"),
            Frame::Java { class, method, place: Some((file, line)) } => write!(f, "{class}.{method}({file}:{line})"),
            Frame::Python { function, file, line } => write!(f, "{function} ({file}:{line})"),
            Frame::Unwalkable => f.write_str("[unwalkable]"),
        }
    }
}
