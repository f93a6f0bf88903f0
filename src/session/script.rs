//! A script's text, and how to read its descriptions.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::preprocess::preprocess;
use super::{Error, Options, Result};
use crate::lang::{LastField, MAX_SCRIPT_BYTES, Source};

/// How much of a file is read. It is just past the checker's limit, so that an endless file gets the checker's error.
const MOST_READ: u64 = MAX_SCRIPT_BYTES as u64 + 4;

/// D text to add to a session.
#[derive(Clone, Debug)]
pub struct Script {
    pub(super) source: Source,
    pub(super) last_field: LastField,
    pub(super) is_file: bool,
}

impl Script {
    /// `name` is what errors call it.
    pub fn new(name: &str, text: impl Into<Vec<u8>>) -> Script {
        Script { source: Source::new(name, text), last_field: LastField::Name, is_file: false }
    }

    /// The contents of a file.
    pub fn read(path: impl AsRef<Path>) -> Result<Script> {
        let (mut text, name) = (Vec::new(), path.as_ref().display().to_string());
        match File::open(path).and_then(|file| file.take(MOST_READ).read_to_end(&mut text)) {
            Ok(_) => Ok(Script { is_file: true, ..Script::new(&name, text) }),
            Err(error) => Err(Error::Input(format!("cannot read {name}: {error}"))),
        }
    }

    /// Makes a description end at this field, as `-P`, `-m` and `-f` do, and not at the probe's name.
    pub fn ending_at(self, last_field: LastField) -> Script {
        Script { last_field, ..self }
    }

    /// The text as the parser is to see it: after `cpp`, if the options ask for that.
    pub(crate) fn source(&self, options: &Options) -> Result<Source> {
        if options.cpp {
            preprocess(&self.source, &options.cpp_arguments).map_err(Error::Input)
        } else {
            Ok(self.source.clone())
        }
    }
}
