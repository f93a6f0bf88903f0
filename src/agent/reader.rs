//! Reading the target's memory from inside it, at addresses that a script supplies.
//!
//! A page is proved readable by a system call, and then read directly until the tracer starts a new epoch. If it has
//! been unmapped in the meantime, the load faults and the tracer steps over it.
//!
//! When a thread faults with the signal blocked, the kernel resets that signal's handler. So a thread that blocks SIGSEGV
//! or SIGBUS proves the page again for every read. Other threads note the handlers, so that the tracer can put them back.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use super::layout::{CALL_PROOFS, MOST_PROVED_PAGES, Slot};
use super::mailbox;
use super::span::header;
use crate::arch::abi::PAGE;
use crate::arch::resident::{SYS_RT_SIGACTION, SYS_RT_SIGPROCMASK, guarded_load, guarded_word, syscall};

const EINVAL: i64 = 22;
/// SIGSEGV and SIGBUS.
const FAULTS: [u64; 2] = [11, 7];
/// After this many proofs in one epoch, a thread assumes that its handlers and its signal mask have not changed.
const CAREFUL_PROOFS: u64 = 64;

#[derive(Clone, Copy)]
pub struct Reader<'a>(pub &'a Slot);

impl Reader<'_> {
    #[inline(always)]
    fn cell(&self, address: u64) -> &AtomicU64 {
        let index = (address / PAGE) & self.0.proved_mask.load(Relaxed);
        // SAFETY: the tracer keeps the pointer valid, and the mask keeps the cell within the table.
        unsafe { &*(self.0.proved.load(Relaxed) as *const AtomicU64).add(index as usize) }
    }

    #[inline(always)]
    fn proof(address: u64) -> u64 {
        address & !(PAGE - 1) | header().epoch.load(Relaxed)
    }

    #[inline(always)]
    fn is_proved(self, address: u64) -> bool {
        self.cell(address).load(Relaxed) == Self::proof(address)
    }

    #[inline(always)]
    pub fn prove(self, address: u64) -> Result<(), u64> {
        if self.is_proved(address) || self.ask_kernel(address) { Ok(()) } else { Err(address) }
    }

    #[cold]
    #[inline(never)]
    fn ask_kernel(self, address: u64) -> bool {
        let proof = Self::proof(address);
        // The kernel reads the new mask before it rejects the meaningless operation. That is ten times cheaper than
        // `process_vm_readv`, and seccomp filters allow it.
        // SAFETY: the call fails, with EFAULT or EINVAL, and changes nothing.
        if unsafe { syscall(SYS_RT_SIGPROCMASK, [u32::MAX.into(), proof & !(PAGE - 1) | 8, 0, 8]) } != -EINVAL {
            return false;
        }
        let proofs = self.0.proofs.load(Relaxed);
        let proofs = if proofs % PAGE == proof % PAGE { proofs } else { proof % PAGE };
        if proofs / PAGE >= CAREFUL_PROOFS || self.can_take_faults() {
            let cells = self.0.proved_mask.load(Relaxed).wrapping_add(1);
            // So many proofs in one epoch show that pages are pushing each other out of the table.
            if proofs / PAGE == cells.wrapping_mul(2) && cells < MOST_PROVED_PAGES {
                mailbox::call(&self.0.mailbox, CALL_PROOFS, [0; 3]);
            }
            self.0.proofs.store(proofs.wrapping_add(PAGE), Relaxed);
            self.cell(proof).store(proof, Relaxed);
        }
        true
    }

    fn can_take_faults(self) -> bool {
        let mut words = [0u64; 4];
        for (signal, handler) in FAULTS.into_iter().zip(&self.0.handlers) {
            // SAFETY: the kernel's `sigaction` is four words.
            unsafe { syscall(SYS_RT_SIGACTION, [signal, 0, words.as_mut_ptr() as u64, 8]) };
            handler.store(words[0], Relaxed);
        }
        // SAFETY: writes one word, and sets no mask.
        unsafe { syscall(SYS_RT_SIGPROCMASK, [0, 0, words.as_mut_ptr() as u64, 8]) };
        FAULTS.iter().all(|signal| words[0] & 1 << (signal - 1) == 0)
    }

    /// Fails if a load has faulted since the last call.
    #[inline(always)]
    pub fn confirm(self, address: u64) -> Result<(), u64> {
        if self.0.faulted.load(Relaxed) == 0 {
            return Ok(());
        }
        core::hint::cold_path();
        self.0.faulted.store(0, Relaxed);
        self.cell(address).store(0, Relaxed);
        Err(address)
    }

    /// The bytes from `address` to the end of its aligned word, followed by zeroes. No other page is touched.
    #[inline(always)]
    fn rest_of_word(address: u64) -> u64 {
        guarded_load(address & !7) >> (address % 8 * 8)
    }

    #[inline(never)]
    pub fn read(self, mut address: u64, mut into: &mut [u8]) -> Result<(), u64> {
        while !into.is_empty() {
            self.prove(address)?;
            let in_page = into.len().min((PAGE - address % PAGE) as usize);
            let Some(part) = into.split_off_mut(..in_page) else { break };
            let (words, bytes) = part.as_chunks_mut();
            let mut at = address;
            for word in words {
                *word = guarded_load(at).to_le_bytes();
                at = at.wrapping_add(8);
            }
            for byte in bytes {
                *byte = Self::rest_of_word(at) as u8;
                at = at.wrapping_add(1);
            }
            self.confirm(address)?;
            address = at;
        }
        Ok(())
    }

    #[inline(always)]
    pub fn load(self, address: u64, size: u8) -> Result<u64, u64> {
        if address % PAGE > PAGE - 8 {
            let mut bytes = [0; 8];
            self.read(address, &mut bytes[..usize::from(size).min(8)])?;
            return Ok(u64::from_le_bytes(bytes));
        }
        self.prove(address)?;
        let word = guarded_load(address);
        self.confirm(address).map(|()| word)
    }

    /// Implements `Host::try_scan`. It gives up unless all the words lie in one page that has been proved.
    #[inline(always)]
    pub fn try_scan(self, address: u64, count: usize, accept: impl Fn(usize, u64) -> bool) -> Option<u64> {
        // The cell of the first page is compared with the proof of the last, so a scan that crosses pages fails here.
        let end = address.wrapping_add(8 * count as u64 + 7);
        if count >= PAGE as usize / 8 || self.cell(address).load(Relaxed) != Self::proof(end) {
            return None;
        }
        for index in 0..count {
            if !accept(index, guarded_word(address, index)) {
                core::hint::cold_path();
                return self.confirm(address).ok().and(None);
            }
        }
        let last = guarded_word(address, count);
        self.confirm(address).ok().map(|()| last)
    }

    /// Does what `read_string` does, but gives up unless the whole string lies in one page that has been proved.
    #[inline(always)]
    pub fn try_read_string(self, address: u64, limit: usize, into: &mut [u8]) -> Option<usize> {
        if !self.is_proved(address) {
            return None;
        }
        let mut copy = StringCopy::new(address, limit, into);
        let length = match copy.whole_words((PAGE - address % PAGE) as usize) {
            Some(at) if at < copy.limit => at,
            None if copy.length < copy.limit => {
                core::hint::cold_path();
                let _ = self.confirm(address);
                return None;
            }
            _ => {
                // Keeping this a branch, and not a conditional move, lets the common case go on without the limit.
                core::hint::cold_path();
                copy.limit
            }
        };
        self.confirm(address).ok().map(|()| length)
    }

    #[inline(always)]
    pub fn read_string(self, address: u64, limit: usize, into: &mut [u8]) -> Result<usize, u64> {
        let mut copy = StringCopy::new(address, limit, into);
        while copy.length < copy.limit {
            let start = copy.next();
            self.prove(start)?;
            let page_end = copy.length + (PAGE - start % PAGE) as usize;
            let mut nul = copy.whole_words(page_end);
            if nul.is_none() && copy.length < copy.limit.min(page_end) {
                // SAFETY: the length is below the limit.
                nul = unsafe { copy.put(Self::rest_of_word(copy.next())) }.filter(|&at| at < page_end);
                copy.length = page_end;
            }
            self.confirm(start)?;
            if let Some(at) = nul {
                return Ok(at.min(copy.limit));
            }
        }
        Ok(copy.limit)
    }
}

/// A string on its way from `address` to `into`, which has eight bytes more than `limit` unless that is zero.
struct StringCopy<'a> {
    address: u64,
    into: &'a mut [u8],
    limit: usize,
    /// How much has been copied.
    length: usize,
}

impl<'a> StringCopy<'a> {
    #[inline(always)]
    fn new(address: u64, limit: usize, into: &'a mut [u8]) -> Self {
        StringCopy { address, limit: limit.min(into.len().saturating_sub(8)), into, length: 0 }
    }

    #[inline(always)]
    fn next(&self) -> u64 {
        self.address.wrapping_add(self.length as u64)
    }

    /// Stores the next word, and gives the place of its first NUL, if it has one.
    ///
    /// # Safety
    /// The length is below the limit.
    #[inline(always)]
    unsafe fn put(&mut self, word: u64) -> Option<usize> {
        // SAFETY: `into` has eight bytes more than the limit.
        unsafe { self.into.as_mut_ptr().add(self.length).cast::<u64>().write_unaligned(word) };
        let nuls = word.wrapping_sub(0x0101_0101_0101_0101) & !word & 0x8080_8080_8080_8080;
        (nuls != 0).then(|| self.length + nuls.trailing_zeros() as usize / 8)
    }

    /// Copies whole words up to the offset `end` or the limit. If it meets a NUL, it stops and returns its position.
    #[inline(always)]
    fn whole_words(&mut self, end: usize) -> Option<usize> {
        let end = self.limit.min(end.saturating_sub(7));
        while self.length < end {
            // SAFETY: the length is below the limit.
            if let Some(at) = unsafe { self.put(guarded_load(self.next())) } {
                return Some(at);
            }
            self.length += 8;
        }
        None
    }
}
