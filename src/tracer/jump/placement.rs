//! Where trampolines may be mapped: within a jump's reach of their code, and out of the way of the heap and stack.

use std::ops::Range;

use crate::arch::abi::PAGE;
use crate::procfs::Mapping;

/// A `rel32` reaches 2 GB; the rest is left for the data that moved instructions refer to.
pub const REACH: u64 = 0x7000_0000;
/// Above the usual `vm.mmap_min_addr`, so that null pointers with small offsets still fault.
const LOWEST: u64 = 0x2_0000;
/// Room left for a stack beyond its limit, which the program may raise.
const STACK_SLACK: u64 = 256 << 20;

/// What must stay free to grow.
pub struct Growth {
    pub heap_start: u64,
    pub stack_limit: Option<u64>,
}

/// The free address nearest to `code` where `size` bytes fit.
pub fn near(mappings: &[Mapping], growth: &Growth, code: &Range<u64>, size: u64) -> Option<u64> {
    let is = |mapping: &Mapping, name: &str| mapping.path.as_os_str() == name;
    let heap_end =
        mappings.iter().rfind(|mapping| is(mapping, "[heap]")).map_or(growth.heap_start, |heap| heap.range.end.0);
    let mut start = LOWEST;
    let mut candidates = Vec::new();
    for mapping in mappings.iter().filter(|mapping| !is(mapping, "[vsyscall]")) {
        let mut gap = start..mapping.range.start.0;
        start = start.max(mapping.range.end.0);
        if (gap.start..=gap.end).contains(&heap_end) {
            // A heap that has yet to begin leaves room before it.
            candidates.extend(((heap_end / PAGE * PAGE).saturating_sub(gap.start) >= size).then_some(gap.start));
            // The heap may have all of its gap, unless that is the terabytes that end at the libraries.
            gap.start = heap_end.saturating_add(1 << 40);
        }
        if is(mapping, "[stack]") {
            gap.end = growth.stack_limit.map_or(0, |limit| gap.end.saturating_sub(limit.saturating_add(STACK_SLACK)));
        }
        if gap.end.saturating_sub(gap.start) >= size {
            candidates.push(if gap.end <= code.start { gap.end - size } else { gap.start });
        }
    }
    let best = candidates.into_iter().min_by_key(|&address| distance(&(address..address + size), code))?;
    reaches(&(best..best + size), code).then_some(best)
}

fn distance(area: &Range<u64>, code: &Range<u64>) -> u64 {
    area.end.max(code.end) - area.start.min(code.start)
}

pub fn reaches(area: &Range<u64>, code: &Range<u64>) -> bool {
    distance(area, code) < REACH
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::address::Address;
    use crate::procfs::maps::Inode;

    fn place(mappings: &[(u64, u64, &str)], code: Range<u64>) -> Option<u64> {
        let mapping = |&(start, end, name): &(_, _, &str)| Mapping {
            range: Address(start)..Address(end),
            path: name.into(),
            writable: false,
            executable: false,
            shared: false,
            offset: 0,
            inode: Inode { device: 0, number: 0 },
            deleted: false,
        };
        let growth = Growth { heap_start: 0x90_0000, stack_limit: Some(8 << 20) };
        near(&mappings.iter().map(mapping).collect::<Vec<_>>(), &growth, &code, 0x1_0000)
    }

    #[test]
    fn goes_below_a_program_and_never_above_its_heap() {
        let libraries = (0x7f00_0000_0000, 0x7f00_0010_0000, "libc");
        let mappings = [(0x40_0000, 0x90_0000, "a.out"), libraries];
        assert_eq!(place(&mappings, 0x80_0000..0x90_0000), Some(0x3f_0000));
        let mappings = [(0x1_0000, 0x90_0000, "a.out"), libraries];
        assert_eq!(place(&mappings, 0x80_0000..0x90_0000), None);
    }

    #[test]
    fn leaves_the_stack_room_to_grow() {
        let (filled, code) = ((0x7e00_0000_0000, 0x7f00_0000_0000, ""), 0x7eff_fff0_0000..0x7f00_0000_0000);
        let stack = |start| (start, start + 0x2_0000, "[stack]");
        assert_eq!(place(&[filled, stack(0x7f10_0000_0000)], code.clone()), Some(0x7f00_0000_0000));
        assert_eq!(place(&[filled, stack(0x7f00_0800_0000)], code), None);
    }
}
