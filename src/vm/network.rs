//! Network addresses as text.

use super::bytes::{Bytes, Writer};

/// Linux's `AF_INET`, `AF_INET6`, `ARPHRD_ETHER` and `ARPHRD_INFINIBAND`.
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
