//! Network addresses as text.

use super::bytes::{Bytes, Writer};

/// Linux's `AF_UNIX`, `AF_INET`, `AF_INET6`, `ARPHRD_ETHER` and `ARPHRD_INFINIBAND`.
pub const UNIX: u64 = 1;
pub const INET: u64 = 2;
pub const INET6: u64 = 10;
pub const ETHERNET: u64 = 1;
pub const INFINIBAND: u64 = 32;

fn join(address: Bytes, separator: u8, base: u64, width: usize, out: &mut Writer) {
    for (index, byte) in address.iter().enumerate() {
        if index != 0 {
            out.push(separator);
        }
        out.number(byte.into(), base, width);
    }
}

pub fn inet(address: Bytes, out: &mut Writer) {
    join(address, b'.', 10, 1, out);
}

pub fn link(address: Bytes, out: &mut Writer) {
    join(address, b':', 16, 2, out);
}

/// Whether an IPv6 address is IPv4-mapped or IPv4-compatible, which `::` and `::1` are not.
pub fn embeds_inet(address: Bytes) -> bool {
    let low = address.word(8).swap_bytes();
    address.word(0) == 0 && (low >> 32 == 0xffff || (2..1 << 32).contains(&low))
}

/// As `inet_ntop` writes it: the first longest run of two or more zero groups is `::`, and an embedded IPv4 address is
/// dotted.
#[inline(never)]
pub fn inet6(address: Bytes, out: &mut Writer) {
    let group = |index: usize| u16::from_be_bytes([address.at(2 * index), address.at(2 * index + 1)]);
    let mut gap = 0..0;
    for start in 0..8 {
        let run = (start..8).take_while(|&index| group(index) == 0).count();
        if run > gap.len().max(1) {
            gap = start..start + run;
        }
    }
    let embeds = embeds_inet(address);
    if embeds {
        gap.end = gap.end.min(6);
    }
    for index in 0..8 {
        if gap.contains(&index) {
            (0..usize::from(index == gap.start) + usize::from(index == 7)).for_each(|_| out.push(b':'));
            continue;
        }
        if index != 0 {
            out.push(b':');
        }
        if embeds && index == 6 {
            return inet(address.skip(12), out);
        }
        out.number(group(index).into(), 16, 1);
    }
}

/// How much of a `sockaddr` is shown, given the `length` that it was passed with or 0.
pub fn address_size(family: u64, length: u64) -> u64 {
    const LONGEST_UNIX: u64 = 110;
    match family {
        UNIX if length != 0 => length.clamp(2, LONGEST_UNIX),
        UNIX => LONGEST_UNIX,
        INET => 8,
        INET6 => 24,
        _ => 2,
    }
}

/// A `sockaddr` as `192.0.2.1:80`, `[::1]:80`, `/run/path` or `@abstract`. With no bytes, it is empty.
#[inline(never)]
pub fn socket_address(address: Bytes, out: &mut Writer) {
    let family = u64::from(u16::from_le_bytes([address.at(0), address.at(1)]));
    let port = |out: &mut Writer| {
        out.push(b':');
        out.number(u16::from_be_bytes([address.at(2), address.at(3)]).into(), 10, 1);
    };
    match family {
        _ if address.len() == 0 => {}
        INET => {
            inet(address.skip(4).take(4), out);
            port(out);
        }
        INET6 => {
            out.push(b'[');
            inet6(address.skip(8).take(16), out);
            out.push(b']');
            port(out);
        }
        UNIX if address.at(2) == 0 && address.at(3) != 0 => {
            out.push(b'@');
            out.append(address.skip(3).until_nul());
        }
        UNIX => out.append(address.skip(2).until_nul()),
        _ => {
            b"family ".iter().for_each(|&byte| out.push(byte));
            out.number(family, 10, 1);
        }
    }
}

/// [`socket_address`], for the tracer.
#[cfg(not(rdtrace_agent))]
pub fn socket_address_text(address: &[u8]) -> Vec<u8> {
    use super::bytes::{Buffer, Word};
    let (padded, words) = ([address, &[0; 8]].concat(), [const { Word(core::sync::atomic::AtomicU64::new(0)) }; 17]);
    // SAFETY: eight more bytes follow each view.
    let (bytes, buffer) =
        unsafe { (Bytes::from_raw(padded.as_ptr(), address.len()), Buffer::from_raw(words.as_ptr(), 128)) };
    let mut writer = Writer::new(buffer);
    socket_address(bytes, &mut writer);
    writer.written().iter().collect()
}
