//! What `-c` commands print, carried to the screen as plain text.
//!
//! They write to a pseudo-terminal, so that they flush each line as they would on the real one.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::thread;

use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, poll};
use nix::pty::{PtyMaster, grantpt, posix_openpt, ptsname_r, unlockpt};
use rdtrace::format::printable;

use super::screen::Screen;

/// An unfinished line is shown after this many milliseconds, or when it has this many bytes.
const LINE_TIME: u8 = 100;
const LINE_SIZE: usize = 1 << 16;

pub struct Relay {
    master: PtyMaster,
    path: PathBuf,
    /// This is kept open, because reading the master fails while no one has the slave open.
    _slave: File,
}

impl Relay {
    pub fn open() -> io::Result<Relay> {
        let master = posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC)?;
        grantpt(&master).and_then(|()| unlockpt(&master))?;
        let path = PathBuf::from(ptsname_r(&master)?);
        let _slave = File::options().write(true).custom_flags(libc::O_NOCTTY).open(&path)?;
        Ok(Relay { master, path, _slave })
    }

    pub fn path(&self) -> PathBuf {
        self.path.clone()
    }

    pub fn start(mut self, mut screen: Screen) {
        thread::spawn(move || {
            let (mut text, mut buffer) = (Vec::new(), [0; 4096]);
            while let Ok(length @ 1..) = self.read(&mut buffer) {
                text.extend(&buffer[..length]);
                let lines = text.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
                let _ = screen.write_all(plain(text.drain(..lines).as_slice()).as_bytes());
                if !text.is_empty() && (text.len() > LINE_SIZE || !self.has_more()) {
                    let _ = screen.write_all((plain(&std::mem::take(&mut text)) + "\n").as_bytes());
                }
            }
        });
    }

    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.master.read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                read => return read,
            }
        }
    }

    fn has_more(&self) -> bool {
        poll(&mut [PollFd::new(std::os::fd::AsFd::as_fd(&self.master), PollFlags::POLLIN)], LINE_TIME) != Ok(0)
    }
}

/// Drops carriage returns and the sequences that colour text or move the cursor, and escapes any other control.
fn plain(mut text: &[u8]) -> String {
    let mut kept = Vec::new();
    loop {
        text = match text {
            [] => return printable(kept),
            [b'\r', rest @ ..] => rest,
            [0x1b, b'[', rest @ ..] => {
                let parameters = rest.iter().take_while(|byte| matches!(byte, b' '..=b'?')).count();
                &rest[parameters + usize::from(matches!(rest.get(parameters), Some(b'@'..=b'~')))..]
            }
            [byte, rest @ ..] => {
                kept.push(*byte);
                rest
            }
        };
    }
}
