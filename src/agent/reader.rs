//! Reading the target's memory from inside it, at addresses that a script supplies.
//!
//! A page is proved readable by a system call, and then read directly until the tracer starts a new epoch. If it has
//! gone meanwhile, the load faults and the tracer steps over it. The kernel resets the handler of a fault that is
//! blocked, so a thread that blocks faults proves every read, and the others note the handlers for the tracer to put
//! back.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use crate::host::header;
use crate::layout::{PROVED_PAGES, Slot};
use crate::x86::{SYS_RT_SIGACTION, SYS_RT_SIGPROCMASK, guarded_load, syscall};

const PAGE: u64 = 4096;
const EINVAL: i64 = 22;
/// SIGSEGV and SIGBUS.
const FAULTS: [u64; 2] = [11, 7];
/// Past this many proofs in one epoch, the handlers and the mask are taken to be as they were.
const CAREFUL_PROOFS: u64 = 64;

#[derive(Clone, Copy)]
pub struct Reader<'a>(pub &'a Slot);

impl Reader<'_> {
    #[inline(always)]
    fn cell(&self, address: u64) -> &AtomicU64 {
        &self.0.proved[(address / PAGE) as usize % PROVED_PAGES]
    }

    #[inline(always)]
    fn prove(self, address: u64) -> Result<(), u64> {
        let proof = address & !(PAGE - 1) | header().epoch.load(Relaxed);
        if self.cell(address).load(Relaxed) == proof || self.ask_kernel(proof) { Ok(()) } else { Err(address) }
    }

    #[cold]
    #[inline(never)]
    fn ask_kernel(self, proof: u64) -> bool {
        // The kernel reads the new mask before it rejects the meaningless operation. That is ten times cheaper than
        // `process_vm_readv`, and seccomp filters allow it.
        // SAFETY: the call fails, with EFAULT or EINVAL, and changes nothing.
        if unsafe { syscall(SYS_RT_SIGPROCMASK, [u32::MAX.into(), proof & !(PAGE - 1) | 8, 0, 8]) } != -EINVAL {
            return false;
        }
        let proofs = self.0.proofs.load(Relaxed);
        let proofs = if proofs % PAGE == proof % PAGE { proofs } else { proof % PAGE };
        if proofs / PAGE >= CAREFUL_PROOFS || self.can_take_faults() {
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
    fn confirm(self, address: u64) -> Result<(), u64> {
        if self.0.faulted.load(Relaxed) == 0 {
            return Ok(());
        }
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

    #[inline(always)]
    pub fn read_string(self, address: u64, limit: usize, into: &mut [u8]) -> Result<usize, u64> {
        let limit = limit.min(into.len().saturating_sub(8));
        // Stores a word, and gives the place of its first NUL, if it has one.
        let mut put = |offset: usize, word: u64| {
            // SAFETY: `offset` is below `limit`, and `into` has eight bytes more.
            unsafe { into.as_mut_ptr().add(offset).cast::<u64>().write_unaligned(word) };
            let nuls = word.wrapping_sub(0x0101_0101_0101_0101) & !word & 0x8080_8080_8080_8080;
            (nuls != 0).then(|| offset + nuls.trailing_zeros() as usize / 8)
        };
        let mut length = 0;
        while length < limit {
            let start = address.wrapping_add(length as u64);
            self.prove(start)?;
            let page_end = length + (PAGE - start % PAGE) as usize;
            let whole_words_end = limit.min(page_end.saturating_sub(7));
            let mut nul = None;
            while length < whole_words_end && nul.is_none() {
                nul = put(length, guarded_load(address.wrapping_add(length as u64)));
                length += 8;
            }
            if nul.is_none() && length < limit.min(page_end) {
                nul = put(length, Self::rest_of_word(address.wrapping_add(length as u64))).filter(|&at| at < page_end);
                length = page_end;
            }
            self.confirm(start)?;
            if let Some(at) = nul {
                return Ok(at.min(limit));
            }
        }
        Ok(limit)
    }
}
