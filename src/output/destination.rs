//! Where a format's bytes go. Output is buffered, and is flushed before anything else writes beside it.

use std::ffi::OsStr;
use std::fmt::Display;
use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind, IsTerminal, Seek, SeekFrom, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::{Action, escape, shell};

/// How much is gathered before it is written.
const BUFFER: usize = 1 << 16;

enum Sink {
    File(File),
    Writer(Box<dyn Write + Send>),
}

/// A buffered destination for results: standard output, a file, or any writer.
pub struct Output {
    pub(super) buffer: Vec<u8>,
    sink: Sink,
    is_terminal: bool,
    /// Where output went before `freopen`.
    original: Option<(Sink, bool)>,
    /// Whether it is a regular file that holds nothing but this output, so that what was written can be taken back.
    is_own_file: bool,
    /// What ends the document, and the length of the copy of it that now ends the file.
    ending: (&'static [u8], u64),
}

impl Output {
    /// Standard output.
    pub fn stdout() -> io::Result<Output> {
        Ok(Output::file(io::stdout().as_fd().try_clone_to_owned()?.into()))
    }

    /// The end of a file, which is created if need be.
    pub fn append(path: &Path) -> io::Result<Output> {
        append(path).map(Output::file)
    }

    /// A file that is created or emptied. A format that makes one document can then write it anew at a checkpoint.
    pub fn create(path: &Path) -> io::Result<Output> {
        let file = open(path, File::options().write(true).truncate(true))?;
        let is_own_file = file.metadata()?.is_file();
        let mut out = Output::file(file);
        out.is_own_file = is_own_file;
        Ok(out)
    }

    fn new(sink: Sink, is_terminal: bool) -> Output {
        Output { buffer: Vec::new(), sink, is_terminal, original: None, is_own_file: false, ending: (b"", 0) }
    }

    /// Any writer. If it leads to a terminal, control characters in a target's strings are escaped.
    pub fn writer(writer: impl Write + Send + 'static, is_terminal: bool) -> Output {
        Output::new(Sink::Writer(Box::new(writer)), is_terminal)
    }

    /// An open file.
    pub fn file(file: File) -> Output {
        let is_terminal = file.is_terminal();
        Output::new(Sink::File(file), is_terminal)
    }

    /// Whether the bytes reach a terminal.
    pub fn is_terminal(&self) -> bool {
        self.is_terminal
    }

    /// Empties a file that came from [`Output::create`], and says whether it is one.
    pub(super) fn start_again(&mut self) -> io::Result<bool> {
        self.own_file().map_or(Ok(false), |file| cut(file, 0).map(|()| true))
    }

    /// Writes over the first bytes of a file that came from [`Output::create`]. Any other destination keeps them.
    pub(super) fn overwrite_start(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.own_file().map_or(Ok(()), |file| file.write_all_at(bytes, 0))
    }

    fn own_file(&mut self) -> Option<&mut File> {
        match &mut self.sink {
            Sink::File(file) if self.is_own_file => Some(file),
            _ => None,
        }
    }

    /// Makes a file from [`Output::create`] end in these bytes after every write, so that it is a whole document at any
    /// moment. Each write first takes them away again.
    pub(super) fn keep_ending(&mut self, ending: &'static [u8]) {
        self.ending.0 = if self.is_own_file { ending } else { b"" };
    }

    /// Writes the buffer out if it is full.
    #[inline]
    pub(super) fn spill(&mut self) -> io::Result<()> {
        if self.buffer.len() >= BUFFER { self.flush() } else { Ok(()) }
    }

    /// Prints a line on standard error, after the output so far.
    pub fn say(&mut self, message: impl Display) -> io::Result<()> {
        let flushed = self.flush();
        say(message);
        flushed
    }

    /// Carries out `system`, `freopen` or `ftruncate`, which are the same in every format. Other actions are ignored.
    pub fn perform(&mut self, action: &Action) -> io::Result<()> {
        match action {
            Action::System(command) => {
                self.flush()?;
                shell::run(command).or_else(|why| self.say(why))
            }
            Action::Freopen(path) => {
                self.flush()?;
                self.reopen(&path.to_bytes()).or_else(|why| self.say(format_args!("freopen(): {why}")))
            }
            Action::Ftruncate => {
                self.flush()?;
                match &mut self.sink {
                    Sink::File(file) if file.metadata()?.is_file() => cut(file, 0),
                    _ => Ok(()),
                }
            }
            _ => Ok(()),
        }
    }

    fn reopen(&mut self, path: &[u8]) -> io::Result<()> {
        if path.is_empty() {
            if let Some(original) = self.original.take() {
                (self.sink, self.is_terminal) = original;
            }
            return Ok(());
        }
        let file = append(OsStr::from_bytes(path).as_ref())?;
        let was_terminal = std::mem::replace(&mut self.is_terminal, file.is_terminal());
        let previous = std::mem::replace(&mut self.sink, Sink::File(file));
        self.original.get_or_insert((previous, was_terminal));
        Ok(())
    }
}

/// Prints a line on standard error. A failure is ignored, since it is no reason to stop tracing.
pub fn say(message: impl Display) {
    let _ = io::stderr().write_all(format!("rdtrace: {}\n", escape::printable(message.to_string())).as_bytes());
}

fn append(path: &Path) -> io::Result<File> {
    open(path, File::options().append(true))
}

/// Shortens a file, and goes on writing at its new end.
fn cut(file: &mut File, length: u64) -> io::Result<()> {
    file.set_len(length)?;
    file.seek(SeekFrom::Start(length)).map(drop)
}

fn open(path: &Path, options: &mut OpenOptions) -> io::Result<File> {
    let opened = options.create(true).open(path);
    opened.map_err(|error| io::Error::new(error.kind(), format!("cannot open {}: {error}", path.display())))
}

/// Waits when the file is full, since a traced program that shares the descriptor may have made it non-blocking.
fn write_waiting(file: &mut File, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match file.write(bytes) {
            Ok(0) => return Err(ErrorKind::WriteZero.into()),
            Ok(written) => bytes = &bytes[written..],
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                let _ = poll(&mut [PollFd::new(file.as_fd(), PollFlags::POLLOUT)], PollTimeout::NONE);
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.buffer.extend_from_slice(bytes);
        self.spill().map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.buffer.is_empty() {
            return Ok(());
        }
        let written = match &mut self.sink {
            Sink::File(file) => {
                let (ending, written) = &mut self.ending;
                if *written > 0 {
                    let length = file.stream_position()?.saturating_sub(*written);
                    cut(file, length)?;
                }
                *written = ending.len() as u64;
                self.buffer.extend_from_slice(ending);
                write_waiting(file, &self.buffer)
            }
            Sink::Writer(writer) => writer.write_all(&self.buffer).and_then(|()| writer.flush()),
        };
        self.buffer.clear();
        written
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        let _ = self.flush();
    }
}
