//! A connection to the helper.

use core::ffi::{CStr, c_int};

use crate::libc::{self, Buffer};

const AF_UNIX: u8 = 1;
const STREAM_CLOSED_ON_EXEC: c_int = 1 | 0o2000000;
const SOL_SOCKET: c_int = 1;
/// `SO_RCVTIMEO` and `SO_SNDTIMEO`.
const TIMEOUTS: [c_int; 2] = [20, 21];
const MSG_NOSIGNAL: c_int = 0x4000;
const SHUT_RDWR: c_int = 2;

#[derive(Clone, Copy)]
pub struct Socket(pub c_int);

impl Socket {
    /// Connects to the socket whose path is `stem`, a dash and the pid. With `patience`, no call on it waits for more
    /// than that many seconds.
    pub fn connect(stem: &CStr, patience: Option<i64>) -> Option<Socket> {
        let mut address = [0; 110];
        address[0] = AF_UNIX;
        let socket = libc::socket(AF_UNIX.into(), STREAM_CLOSED_ON_EXEC, 0);
        // SAFETY: each call is given memory of the size that it is told.
        unsafe {
            libc::snprintf(address.as_mut_ptr().add(2), 108, c"%s-%d".as_ptr(), stem.as_ptr(), libc::getpid());
            for option in TIMEOUTS {
                libc::setsockopt(socket, SOL_SOCKET, option, [patience.unwrap_or(0), 0].as_ptr(), 16);
            }
            if libc::connect(socket, address.as_ptr(), 110) != 0 {
                libc::close(socket);
                return None;
            }
        }
        Some(Socket(socket))
    }

    /// Makes every call on it fail, at both ends.
    pub fn shut(self) {
        libc::shutdown(self.0, SHUT_RDWR);
    }

    /// No copy of it may be used afterwards.
    pub fn close(self) {
        // SAFETY: the descriptor is the library's own.
        unsafe { libc::close(self.0) };
    }

    /// Repeats `call`, which is given how much is done, until all of `length` is.
    fn transfer(length: usize, mut call: impl FnMut(usize) -> isize) -> Option<()> {
        let mut done = 0;
        while done < length {
            match call(done) {
                count @ 1.. => done += count as usize,
                -1 if *libc::__errno_location() == libc::EINTR => {}
                _ => return None,
            }
        }
        Some(())
    }

    fn write(self, bytes: &[u8]) -> Option<()> {
        // SAFETY: what is done is less than the length.
        let send = |done| unsafe { libc::send(self.0, bytes.as_ptr().add(done), bytes.len() - done, MSG_NOSIGNAL) };
        Socket::transfer(bytes.len(), send)
    }

    fn read(self, bytes: &mut [u8]) -> Option<()> {
        let (start, length) = (bytes.as_mut_ptr(), bytes.len());
        // SAFETY: as above.
        Socket::transfer(length, |done| unsafe { libc::recv(self.0, start.add(done), length - done, 0) })
    }

    pub fn send(self, kind: u32, bytes: &[u8]) -> Option<()> {
        self.write(&(u64::from(kind) | (bytes.len() as u64) << 32).to_le_bytes())?;
        self.write(bytes)
    }

    pub fn receive(self) -> Option<(u32, Buffer)> {
        let mut head = [0; 8];
        self.read(&mut head)?;
        let head = u64::from_le_bytes(head);
        let mut buffer = Buffer::new((head >> 32) as usize)?;
        self.read(buffer.bytes_mut())?;
        Some((head as u32, buffer))
    }
}
