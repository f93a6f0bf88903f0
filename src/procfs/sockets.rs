//! The tables of sockets in `/proc/PID/net`. They are slow to read, but need neither Linux 5.6 nor a copy of the
//! descriptor, which a container may forbid.

/// The `sockaddr`s of the two ends of the socket with this `inode`, as far as the table of its `protocol` has them.
pub fn addresses(tid: i32, protocol: &str, inode: &str) -> [Option<Vec<u8>>; 2] {
    let is_unix = protocol.starts_with("UNIX");
    let file = if is_unix { "unix".into() } else { protocol.to_lowercase().replace("v6", "6") };
    let table = super::read(tid, &format!("net/{file}")).unwrap_or_default();
    let column = if is_unix { 6 } else { 9 };
    let Some(row) = table.lines().find(|row| row.split_whitespace().nth(column) == Some(inode)) else {
        return [None, None];
    };
    if is_unix {
        let name = row.split_once(&format!(" {inode} ")).map(|(_, name)| name.as_bytes());
        let name = name.map(|name| name.strip_prefix(b"@").map_or(name.to_vec(), |rest| [b"\0", rest].concat()));
        return [name.map(|name| [&(libc::AF_UNIX as u16).to_ne_bytes()[..], &name].concat()), None];
    }
    [1, 2].map(|column| internet_address(row.split_whitespace().nth(column)?))
}

/// A table has the words of an address, and then the port, in hexadecimal.
fn internet_address(text: &str) -> Option<Vec<u8>> {
    let (host, port) = text.split_once(':')?;
    let word = |digits| Some(u32::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()?.to_ne_bytes());
    let host = host.as_bytes().chunks(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let (family, flow): (_, &[u8]) = if host.len() == 4 { (libc::AF_INET, &[]) } else { (libc::AF_INET6, &[0; 4]) };
    let port = u16::from_str_radix(port, 16).ok()?;
    Some([&(family as u16).to_ne_bytes()[..], &port.to_be_bytes(), flow, &host].concat())
}
