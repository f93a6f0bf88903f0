//! The helper's end of the library's two connections, and the socket at which they arrive.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};

use super::folder::Folder;

/// No class is larger, so a message that claims to be is not the library's.
const MAX_MESSAGE: u64 = 64 << 20;

pub struct Connection(pub UnixStream);

impl Connection {
    pub fn send(&self, kind: u32, bytes: &[u8]) -> io::Result<()> {
        (&self.0).write_all(&[&kind.to_le_bytes(), &(bytes.len() as u32).to_le_bytes(), bytes].concat())
    }

    pub fn receive(&self) -> io::Result<(u32, Vec<u8>)> {
        let mut head = [0; 8];
        (&self.0).read_exact(&mut head)?;
        let head = u64::from_le_bytes(head);
        let mut bytes =
            vec![0; Some(head >> 32).filter(|&it| it <= MAX_MESSAGE).ok_or(io::ErrorKind::InvalidData)? as usize];
        (&self.0).read_exact(&mut bytes)?;
        Ok((head as u32, bytes))
    }

    /// Sends a command, and gives the text of its answer.
    pub fn ask(&self, kind: u32, bytes: &[u8]) -> io::Result<String> {
        self.send(kind, bytes)?;
        Ok(String::from_utf8_lossy(&self.receive()?.1).into_owned())
    }
}

/// Whether the other end of a connection is the process `pid`.
pub fn is_with(stream: &UnixStream, pid: i32) -> bool {
    getsockopt(stream, PeerCredentials).is_ok_and(|peer| peer.pid() == pid)
}

/// The socket for one JVM. Anyone may connect to it, and only that process is heard.
pub struct Listener {
    socket: UnixListener,
    path: PathBuf,
    pid: i32,
    pub folder: Folder,
}

impl Listener {
    pub fn new(folder: Folder, pid: i32) -> io::Result<Listener> {
        let own_pid = crate::procfs::own_id(pid).ok_or(io::ErrorKind::NotFound)?;
        let (socket, path) = folder.listen(own_pid)?;
        Ok(Listener { socket, path, pid, folder })
    }

    /// The next connection, unless `is_over` comes first.
    pub fn accept(&self, is_over: impl Fn() -> bool) -> io::Result<Connection> {
        while !is_over() {
            if poll(&mut [PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)], 50u8).is_ok_and(|ready| ready > 0)
                && let (stream, _) = self.socket.accept()?
                && is_with(&stream, self.pid)
            {
                return Ok(Connection(stream));
            }
        }
        Err(io::ErrorKind::TimedOut.into())
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        _ = std::fs::remove_file(&self.path);
    }
}
