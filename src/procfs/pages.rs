//! Which pages of a process hold anything.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::maps::{Mapping, mappings};
use crate::arch::abi::PAGE;

const PAGES_AT_ONCE: u64 = 1 << 15;
/// The top two bits of an entry of `pagemap`: the page is present, or it is swapped out.
const IS_IN_USE: u8 = 0xc0;

/// The runs of pages that the process has used in its private, anonymous data. Reading any other would make it map one.
pub fn heap_in_use(tid: i32) -> Vec<Range<u64>> {
    let Ok(pagemap) = File::open(format!("/proc/{tid}/pagemap")) else { return Vec::new() };
    let is_heap = |it: &&Mapping| it.writable && !it.shared && it.inode.number == 0;
    let (mut runs, mut entries) = (Vec::<Range<u64>>::new(), vec![0; 8 * PAGES_AT_ONCE as usize]);
    for mapping in mappings(tid).unwrap_or_default().iter().filter(is_heap) {
        let pages = mapping.range.start.0 / PAGE..mapping.range.end.0 / PAGE;
        for first in pages.clone().step_by(PAGES_AT_ONCE as usize) {
            let wanted = &mut entries[..8 * (pages.end - first).min(PAGES_AT_ONCE) as usize];
            let length = pagemap.read_at(wanted, 8 * first).unwrap_or(0);
            let each = (first..).zip(wanted[..length].as_chunks::<8>().0);
            for address in each.filter(|(_, entry)| entry[7] & IS_IN_USE != 0).map(|(page, _)| page * PAGE) {
                match runs.last_mut() {
                    Some(run) if run.end == address => run.end += PAGE,
                    _ => runs.push(address..address + PAGE),
                }
            }
        }
    }
    runs
}
