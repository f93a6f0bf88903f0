//! Reads a recording line by line, and tells it from any other file.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::PathBuf;

use super::lines::Kind;
use crate::session::{Error, Result};

const BUFFER: usize = 1 << 18;
/// No line that rdtrace writes is longer.
const LONGEST_LINE: u64 = 256 << 20;
/// How much of a file is enough to tell what it is.
const HEAD: u64 = 4096;
const BOM: &[u8] = "\u{feff}".as_bytes();

pub(super) enum Source {
    /// A regular file, which is opened again when its turn comes. So any number of them can wait.
    Path(PathBuf),
    Stream(Box<dyn Read>),
}

pub(super) struct Input {
    pub name: String,
    source: Source,
}

pub(super) fn unreadable(name: &str, error: io::Error) -> Error {
    Error::Input(format!("cannot read {name}: {error}"))
}

fn trim(line: &[u8]) -> &[u8] {
    line.strip_prefix(BOM).unwrap_or(line).trim_ascii()
}

impl Input {
    /// Looks at the start of `stream`, and refuses what is no recording. If `path` is given, the stream is closed.
    pub fn new(name: &str, mut stream: impl Read + 'static, path: Option<PathBuf>) -> Result<Input> {
        let mut head = Vec::new();
        stream.by_ref().take(HEAD).read_to_end(&mut head).map_err(|error| unreadable(name, error))?;
        let first = trim(&head).split(|&byte| byte == b'\n').next().unwrap_or_default();
        if !Kind::may_start(first) {
            return Err(Error::Input(format!(
                "{name} is not a recording: it does not start like the output of `rdtrace --format json`"
            )));
        }
        let source = path.map_or_else(|| Source::Stream(Box::new(io::Cursor::new(head).chain(stream))), Source::Path);
        Ok(Input { name: name.into(), source })
    }

    /// Gives each line that is not blank, with its number and whether it is known to have its end.
    pub fn each_line(self, mut each: impl FnMut(&[u8], u64, bool) -> Result<()>) -> Result<()> {
        let failed = |error| unreadable(&self.name, error);
        let stream = match self.source {
            Source::Path(path) => Box::new(File::open(path).map_err(failed)?),
            Source::Stream(stream) => stream,
        };
        let (mut reader, mut line) = (BufReader::with_capacity(BUFFER, stream), Vec::new());
        for number in 1.. {
            line.clear();
            match reader.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line).map_err(failed)? as u64 {
                0 => break,
                LONGEST_LINE => {
                    return Err(failed(io::Error::other(format!(
                        "line {number} is longer than {} MB",
                        LONGEST_LINE >> 20
                    ))));
                }
                _ if trim(&line).is_empty() => {}
                _ => each(trim(&line), number, line.ends_with(b"\n"))?,
            }
        }
        Ok(())
    }
}
