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
const HEAD: u64 = 1 << 20;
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

pub(super) struct Line<'a> {
    pub text: &'a [u8],
    pub number: u64,
    /// Whether it ends in a newline, and so was not cut short.
    pub has_end: bool,
    /// Whether nothing more has been read yet, so that the next line may be long in coming.
    pub may_wait: bool,
}

pub(super) fn unreadable(name: &str, error: io::Error) -> Error {
    Error::Input(format!("cannot read {name}: {error}"))
}

fn trim(line: &[u8]) -> &[u8] {
    line.strip_prefix(BOM).unwrap_or(line).trim_ascii()
}

impl Input {
    /// Looks at the start of `stream`, and refuses what is no recording. If `path` is given, the stream is closed.
    pub fn new(name: &str, stream: impl Read + 'static, path: Option<PathBuf>) -> Result<Input> {
        let (mut stream, mut head, mut start) = (BufReader::new(stream).take(HEAD), Vec::new(), 0);
        while trim(&head[start..]).is_empty() {
            start = head.len();
            if stream.read_until(b'\n', &mut head).map_err(|error| unreadable(name, error))? == 0 {
                break;
            }
        }
        let stream = stream.into_inner();
        if !Kind::may_start(trim(&head[start..])) {
            return Err(Error::Input(format!(
                "{name} is not a recording: it does not start like the output of `rdtrace --format json`"
            )));
        }
        let source = path.map_or_else(|| Source::Stream(Box::new(io::Cursor::new(head).chain(stream))), Source::Path);
        Ok(Input { name: name.into(), source })
    }

    /// Gives each line that is not blank.
    pub fn each_line(self, mut each: impl FnMut(Line) -> Result<()>) -> Result<()> {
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
                _ => each(Line {
                    text: trim(&line),
                    number,
                    has_end: line.ends_with(b"\n"),
                    may_wait: reader.buffer().is_empty(),
                })?,
            }
        }
        Ok(())
    }
}
