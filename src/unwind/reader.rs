//! A target's memory for the length of one walk. A read costs a system call, so each page is fetched once, and the
//! stack several pages at a time.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;

use hashbrown::HashMap;

use super::cache::Words;
use crate::address::Address;
use crate::arch::abi::PAGE;
use crate::elf::Module;

const STACK_PAGES: u64 = 3;
/// How far above the stack pointer an address is taken to be on the stack.
const STACK_REACH: u64 = 8 << 20;
const MAX_KEPT: usize = 16 << 20;

/// The memory of one process.
pub trait Memory {
    /// Fills as much of `buffer` as is readable from `address` on, and returns how much that was.
    fn read(&self, address: u64, buffer: &mut [u8]) -> usize;
}

/// The memory that something was worked out from, in the order in which it was read.
pub type Evidence = Vec<Range<u64>>;

/// Cached reads of memory that is taken not to change.
pub struct Reader<'a> {
    memory: &'a dyn Memory,
    stack: u64,
    /// Where each page lies in `bytes`, or `None` if it is unreadable.
    pages: RefCell<HashMap<u64, Option<usize>>>,
    bytes: RefCell<Vec<u8>>,
    latest: Cell<Option<(u64, usize)>>,
    files: RefCell<Option<Rc<[Module]>>>,
    evidence: RefCell<Option<Evidence>>,
}

impl<'a> Reader<'a> {
    pub fn new(memory: &'a dyn Memory) -> Self {
        Self::on_stack(memory, 0u64.wrapping_sub(STACK_REACH))
    }

    /// A reader that expects to be asked for much of what lies above `stack_pointer`.
    pub fn on_stack(memory: &'a dyn Memory, stack_pointer: u64) -> Self {
        let bytes = RefCell::new(Vec::with_capacity(8 * PAGE as usize));
        let (pages, latest, files, evidence) = Default::default();
        Self { memory, stack: stack_pointer & !(PAGE - 1), pages, bytes, latest, files, evidence }
    }

    /// A reader of the same memory, for something that may have changed since this one read it.
    pub fn afresh(&self) -> Self {
        Self::new(self.memory)
    }

    /// From now on, the code of these modules is read from their files, where no probe has patched it.
    pub fn use_files(&self, modules: &Rc<[Module]>) {
        self.files.replace(Some(modules.clone()));
    }

    /// Gives what `work` does, and the memory that it read through this reader.
    pub fn witness<T>(&self, work: impl FnOnce() -> Option<T>) -> Option<(T, Evidence)> {
        self.evidence.replace(Some(Vec::new()));
        work().zip(self.evidence.take())
    }

    /// Like [`Reader::fill`], for instructions.
    pub fn fill_code(&self, address: u64, buffer: &mut [u8]) -> usize {
        let files = self.files.borrow();
        let maps = |module: &&Module| module.executable.iter().any(|range| range.contains(&Address(address)));
        let Some(module) = files.as_deref().unwrap_or_default().iter().find(maps) else {
            return self.fill(address, buffer);
        };
        let bytes = module.elf.bytes(module.file_address(Address(address)), buffer.len() as u64);
        buffer[..bytes.len()].copy_from_slice(bytes);
        bytes.len()
    }

    /// Whether `address` could be on the stack, its red zone included.
    pub fn near_stack(&self, address: u64) -> bool {
        address.wrapping_add(PAGE).wrapping_sub(self.stack) < STACK_REACH
    }

    fn page(&self, page: u64) -> Option<usize> {
        if let Some((_, start)) = self.latest.get().filter(|&(latest, _)| latest == page) {
            return Some(start);
        }
        let known = self.pages.borrow().get(&page).copied();
        let start = known.unwrap_or_else(|| self.fetch(page))?;
        self.latest.set(Some((page, start)));
        Some(start)
    }

    fn fetch(&self, page: u64) -> Option<usize> {
        let (mut pages, mut bytes) = (self.pages.borrow_mut(), self.bytes.borrow_mut());
        if bytes.len() > MAX_KEPT {
            pages.clear();
            bytes.clear();
            self.latest.set(None);
        }
        let wanted = if page.wrapping_sub(self.stack) < STACK_REACH { STACK_PAGES } else { 1 };
        let start = bytes.len();
        bytes.resize(start + (wanted * PAGE) as usize, 0);
        let whole = self.memory.read(page, &mut bytes[start..]) as u64 / PAGE;
        bytes.truncate(start + (whole * PAGE) as usize);
        pages.insert(page, None);
        pages.extend((0..whole).map(|n| (page.wrapping_add(n * PAGE), Some(start + (n * PAGE) as usize))));
        (whole > 0).then_some(start)
    }

    /// Fills as much of `buffer` as is readable, and returns how much that was.
    pub fn fill(&self, address: u64, buffer: &mut [u8]) -> usize {
        let mut done = 0;
        while done < buffer.len() {
            let at = address.wrapping_add(done as u64);
            let Some(page) = self.page(at & !(PAGE - 1)) else { break };
            let skip = (at % PAGE) as usize;
            let length = (PAGE as usize - skip).min(buffer.len() - done);
            buffer[done..done + length].copy_from_slice(&self.bytes.borrow()[page + skip..][..length]);
            done += length;
        }
        if let Some(evidence) = &mut *self.evidence.borrow_mut() {
            evidence.push(address..address.wrapping_add(done as u64));
        }
        done
    }

    pub fn array<const N: usize>(&self, address: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        (self.fill(address, &mut bytes) == N).then_some(bytes)
    }

    /// Exactly `length` bytes. The length comes from the target, so a huge one fails.
    pub fn bytes(&self, address: u64, length: u64) -> Option<Vec<u8>> {
        let mut bytes = vec![0; usize::try_from(length).ok().filter(|&length| length <= MAX_KEPT / 4)?];
        (self.fill(address, &mut bytes) == bytes.len()).then_some(bytes)
    }

    /// An unsigned integer of `size` bytes, at most eight.
    pub fn unsigned(&self, address: u64, size: usize) -> Option<u64> {
        let mut bytes = [0; 8];
        (self.fill(address, bytes.get_mut(..size)?) == size).then_some(u64::from_le_bytes(bytes))
    }

    pub fn word(&self, address: u64) -> Option<u64> {
        self.array(address).map(u64::from_le_bytes)
    }

    /// The pointer `offset` bytes from `base`, unless it is null.
    pub fn pointer(&self, base: u64, offset: u64) -> Option<u64> {
        self.word(base.wrapping_add(offset)).filter(|&pointer| pointer != 0)
    }

    /// A short C string, such as an identifier.
    pub fn name(&self, address: u64) -> Option<String> {
        let mut bytes = [0; 128];
        let length = self.fill(address, &mut bytes);
        let end = memchr::memchr(0, &bytes[..length]).or((length == bytes.len()).then_some(length))?;
        Some(String::from_utf8_lossy(&bytes[..end]).into_owned())
    }
}

impl Words for &Reader<'_> {
    fn prove(&self, address: u64) -> bool {
        self.page(address & !(PAGE - 1)).is_some()
    }

    fn word(&self, array: u64, index: usize) -> u64 {
        Reader::word(self, array.wrapping_add(8 * index as u64)).unwrap_or(0)
    }
}

/// Regions of bytes by their page-aligned addresses, standing in for a process.
#[cfg(test)]
pub struct Regions(pub Vec<(u64, Vec<u8>)>);

#[cfg(test)]
impl Memory for Regions {
    fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        let size = |bytes: &[u8]| bytes.len().next_multiple_of(PAGE as usize);
        let found = self.0.iter().find(|(start, bytes)| address.wrapping_sub(*start) < size(bytes) as u64);
        let Some((start, bytes)) = found else { return 0 };
        let skip = (address - start) as usize;
        let length = buffer.len().min(size(bytes) - skip);
        for (index, byte) in buffer[..length].iter_mut().enumerate() {
            *byte = bytes.get(skip + index).copied().unwrap_or(0);
        }
        length
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_cross_pages_and_stop_at_a_hole() {
        let memory = Regions(vec![(0x1000, (0..0x2000).map(|n| n as u8).collect())]);
        let reader = Reader::on_stack(&memory, 0x1010);
        assert_eq!(reader.unsigned(0x1fff, 2), Some(0x00ff));
        assert_eq!(reader.fill(0x2ffc, &mut [0; 8]), 4);
        assert_eq!(reader.word(0x2ffc), None);
        assert_eq!(reader.word(u64::MAX - 3), None);
        assert_eq!(reader.bytes(0x1000, u64::MAX), None);
    }
}
