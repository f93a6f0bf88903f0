//! What the string subroutines compute, apart from where their strings are kept.

use core::ops::Range;

use super::bytes::{Bytes, Writer};

fn occurs_at(string: Bytes, wanted: Bytes, at: usize) -> bool {
    (wanted.len() == 0 || string.at(at) == wanted.at(0)) && string.skip(at).starts_with(wanted)
}

/// Where `wanted` first occurs, from `start` on.
pub fn index(string: Bytes, wanted: Bytes, start: i64) -> Option<usize> {
    let start = (start.max(0) as usize).min(string.len());
    (start..=string.len().checked_sub(wanted.len())?).find(|&at| occurs_at(string, wanted, at))
}

/// Where `wanted` last occurs, up to `start`.
pub fn rindex(string: Bytes, wanted: Bytes, start: i64) -> Option<usize> {
    if start < 0 {
        return (wanted.len() == 0).then_some(0);
    }
    (0..=string.len().checked_sub(wanted.len())?.min(start as usize)).rev().find(|&at| occurs_at(string, wanted, at))
}

/// A negative `start` counts from the end, and a negative `count` says how much of the end to leave off.
pub fn substr(len: usize, start: i64, count: i64) -> Range<usize> {
    let len = len as i64;
    let start = if start < 0 { start + len } else { start };
    let end = if count < 0 { len + count } else { start.saturating_add(count) };
    let start = start.max(0).min(len);
    start as usize..end.max(start).min(len) as usize
}

/// The first run of bytes that are not delimiters.
pub fn token(string: Bytes, delimiters: Bytes) -> Range<usize> {
    let mut set = [0u64; 4];
    delimiters.iter().for_each(|byte| set[usize::from(byte / 64)] |= 1 << (byte % 64));
    let delimits = |byte: u8| set[usize::from(byte / 64)] >> (byte % 64) & 1 != 0;
    let start = string.iter().take_while(|&byte| delimits(byte)).count();
    start..start + string.skip(start).iter().take_while(|&byte| !delimits(byte)).count()
}

/// Reads as far as there are digits, after blanks, a sign and, in base 16, `0x`. Overflow wraps.
pub fn strtoll(string: Bytes, base: u64) -> u64 {
    let mut rest = string.skip(string.iter().take_while(|byte| matches!(byte, b' ' | b'\t')).count());
    let negative = rest.at(0) == b'-';
    if negative || rest.at(0) == b'+' {
        rest = rest.skip(1);
    }
    if base == 16 && rest.at(0) == b'0' && matches!(rest.at(1), b'x' | b'X') && rest.at(2).is_ascii_hexdigit() {
        rest = rest.skip(2);
    }
    let digits =
        rest.iter().map_while(|byte| char::from(byte).to_digit(36).map(u64::from).filter(|&digit| digit < base));
    let value = digits.fold(0, |value: u64, digit| value.wrapping_mul(base).wrapping_add(digit));
    if negative { value.wrapping_neg() } else { value }
}

/// Only base 10 has a sign. Bases 8 and 16 have C's prefixes.
pub fn lltostr(value: u64, base: u64, out: &mut Writer) {
    let negative = base == 10 && (value as i64) < 0;
    match base {
        10 if negative => out.push(b'-'),
        8 if value != 0 => out.push(b'0'),
        16 => b"0x".iter().for_each(|&byte| out.push(byte)),
        _ => {}
    }
    out.number(if negative { value.wrapping_neg() } else { value }, base, 1);
}

fn without_final_slashes(path: Bytes) -> Bytes {
    path.take(path.iter().rposition(|byte| byte != b'/').map_or(0, |last| last + 1))
}

/// Where the last component of a path without final slashes starts.
fn last_component(path: Bytes) -> usize {
    path.iter().rposition(|byte| byte == b'/').map_or(0, |slash| slash + 1)
}

/// Writes `part` of `path`, or if that is empty, `/` for an absolute path and `.` for another.
fn part_or_root(part: Bytes, path: Bytes, out: &mut Writer) {
    match part.len() {
        0 => out.push(if path.at(0) == b'/' { b'/' } else { b'.' }),
        _ => out.append(part),
    }
}

pub fn basename(path: Bytes, out: &mut Writer) {
    let trimmed = without_final_slashes(path);
    part_or_root(trimmed.skip(last_component(trimmed)), path, out);
}

pub fn dirname(path: Bytes, out: &mut Writer) {
    let trimmed = without_final_slashes(path);
    part_or_root(without_final_slashes(trimmed.take(last_component(trimmed))), path, out);
}

/// Drops empty components and `.`, and resolves `..` against the component before it.
pub fn cleanpath(path: Bytes, out: &mut Writer) {
    let absolute = path.at(0) == b'/';
    // What has been written and `..` cannot remove: leading `..`s.
    let (mut rest, mut fixed) = (path, 0);
    while rest.len() != 0 {
        let component = rest.take(rest.iter().take_while(|&byte| byte != b'/').count());
        rest = rest.skip(component.len() + 1);
        let dots = if component.iter().all(|byte| byte == b'.') { component.len() } else { usize::MAX };
        if dots == 2 && out.wanted > fixed {
            out.wanted = last_component(out.written()).saturating_sub(1);
        } else if dots > 2 || dots == 2 && !absolute {
            if absolute || out.wanted != 0 {
                out.push(b'/');
            }
            out.append(component);
            fixed = if dots == 2 { out.wanted } else { fixed };
        }
    }
    if out.wanted == 0 && path.len() != 0 {
        part_or_root(path.take(0), path, out);
    }
}
