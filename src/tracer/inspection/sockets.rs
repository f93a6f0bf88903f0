//! A socket's protocol and addresses, in the form that `strace -yy` gives them.

use super::descriptors::Facts;
use crate::os::{borrow_descriptor, socket};
use crate::procfs;
use crate::vm::{Fact, socket_address_text};

/// The kernel gives a client a port from here on, unless it has been told otherwise.
const FIRST_EPHEMERAL_PORT: u16 = 32768;

/// The port of a `sockaddr`, if it is of a kind that has one.
fn port(address: &[u8]) -> Option<u16> {
    let &[low, high, first, second] = address.first_chunk()?;
    let has_port = [libc::AF_INET, libc::AF_INET6].contains(&u16::from_ne_bytes([low, high]).into());
    has_port.then_some(u16::from_be_bytes([first, second]))
}

/// The facts of a socket, and whether they can change only by `bind` or `connect`.
pub fn read((pid, tid): (i32, i32), descriptor: u32, inode: &str) -> (Facts, bool) {
    let protocol = socket::protocol(&format!("/proc/{tid}/fd/{descriptor}")).unwrap_or_else(|| "socket".into());
    let is_unix = protocol.starts_with("UNIX");
    let ends = match borrow_descriptor(pid, descriptor.into()) {
        Some(copy) => socket::addresses(&copy),
        None => procfs::sockets::addresses(tid, &protocol, inode),
    };
    let ports = ends.each_ref().map(|end| port(end.as_ref()?).filter(|&port| port != 0));
    let [local, remote] = [0, 1].map(|end| match &ends[end] {
        Some(address) if is_unix || ports[end].is_some() => socket_address_text(address),
        _ => Vec::new(),
    });
    let (name, near) = (protocol.as_bytes(), if local.is_empty() { inode.as_bytes() } else { &local });
    let arrow: &[u8] = if remote.is_empty() { b"" } else { b"->" };
    let path = [name, b":[", near, arrow, &remote, b"]"].concat();
    let peer = match ports {
        // A client's port says nothing, and would give each of its connections a name of its own.
        [Some(own @ ..FIRST_EPHEMERAL_PORT), Some(theirs @ FIRST_EPHEMERAL_PORT..)] => {
            let host = &remote[..remote.len().saturating_sub(format!(":{theirs}").len())];
            [name, b" ", host, format!(" to port {own}").as_bytes()].concat()
        }
        _ if !remote.is_empty() => [name, b" ", &remote].concat(),
        _ if !local.is_empty() => [name, b" at ", &local].concat(),
        _ => path.clone(),
    };
    // One that has no port yet is given one when it first listens or sends.
    let is_steady = ports[0].is_some() || is_unix;
    let names =
        [(Fact::Path, path.clone()), (Fact::FileName, path), (Fact::Peer, peer), (Fact::Folder, b"<none>".into())];
    let parts = [(Fact::Protocol, protocol.into()), (Fact::LocalAddress, local), (Fact::RemoteAddress, remote)];
    (names.into_iter().chain(parts).collect(), is_steady)
}
