//! What a copy of a socket's descriptor tells of it.

use std::os::fd::{AsRawFd, OwnedFd};

/// The first `length` bytes of an option at the level of sockets.
fn option(socket: &OwnedFd, name: i32, length: usize) -> Option<Vec<u8>> {
    let (mut bytes, mut length) = (vec![0u8; length], length as libc::socklen_t);
    // SAFETY: the kernel writes no more than `length` bytes.
    let result =
        unsafe { libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, name, bytes.as_mut_ptr().cast(), &mut length) };
    (result == 0).then_some(bytes)
}

type Query = unsafe extern "C" fn(i32, *mut libc::sockaddr, *mut libc::socklen_t) -> i32;

fn address(socket: &OwnedFd, query: Query) -> Option<Vec<u8>> {
    let mut bytes = vec![0u8; size_of::<libc::sockaddr_storage>()];
    let mut length = bytes.len() as libc::socklen_t;
    // SAFETY: both queries write no more than `length` bytes.
    let result = unsafe { query(socket.as_raw_fd(), bytes.as_mut_ptr().cast(), &mut length) };
    bytes.truncate(length as usize);
    (result == 0).then_some(bytes)
}

/// The `sockaddr`s of its own end and of the other, where it has them.
pub fn addresses(socket: &OwnedFd) -> [Option<Vec<u8>>; 2] {
    let local = address(socket, libc::getsockname);
    // Unlike `getpeername`, this answers while a connection is being made, and after it has been reset.
    let attempted = || option(socket, libc::SO_PEERNAME, local.as_ref()?.len());
    let remote = address(socket, libc::getpeername).or_else(attempted);
    [local, remote]
}

/// The name of the protocol of the socket that `path` leads to, such as `TCPv6`.
pub fn protocol(path: &str) -> Option<String> {
    let (path, mut name) = (std::ffi::CString::new(path).ok()?, [0u8; 64]);
    // SAFETY: both strings are terminated, and the kernel writes no more than the length of `name`.
    let length = unsafe {
        libc::getxattr(path.as_ptr(), c"system.sockprotoname".as_ptr(), name.as_mut_ptr().cast(), name.len())
    };
    Some(String::from_utf8_lossy(name.get(..usize::try_from(length).ok()?)?).trim_end_matches('\0').into())
}
