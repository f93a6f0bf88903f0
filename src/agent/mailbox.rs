//! Calls to the tracer, which a thread makes in the middle of a firing and waits for.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

use super::layout::*;
use super::span::{constants, header};
use crate::arch::resident::{SYS_FUTEX, SYS_MREMAP, SYS_MUNLOCK, syscall};

const FUTEX_WAIT: u64 = 0;
const FUTEX_WAKE: u64 = 1;
const MREMAP_MAYMOVE: u64 = 1;
/// How long a thread sleeps before it checks that the tracer still lives, in nanoseconds. Each sleep is twice as long as
/// the one before, up to the second figure, so that thousands of waiting threads leave the tracer some processor time.
const PATIENCE: [i64; 2] = [20_000_000, 640_000_000];

fn futex(word: &AtomicU32, operation: u64, value: u32, nanoseconds: i64) {
    let timeout = [0, nanoseconds];
    // SAFETY: both pointers are valid, and neither is written.
    unsafe { syscall(SYS_FUTEX, [word.as_ptr() as u64, operation, value.into(), timeout.as_ptr() as u64]) };
}

/// Makes a call, and returns its result with the kind of fault or 0. Returns `None` if the tracer has gone.
#[inline(always)]
pub fn call(mailbox: &Mailbox, call: u32, arguments: [u64; 3]) -> Option<(u64, u64)> {
    loop {
        match exchange(mailbox, call, arguments)? {
            (anchor, errand @ (ERRAND_MAP | ERRAND_UNLOCK_AND_MAP)) => {
                let address = map(anchor, mailbox.words[2].load(Relaxed), errand == ERRAND_UNLOCK_AND_MAP);
                exchange(mailbox, CALL_MAPPED, [address, 0, 0])?;
            }
            answer => return Some(answer),
        }
    }
}

/// Maps `length` bytes of the pool's file a second time, from the page at `anchor` on. Returns the address, or 0.
#[inline(always)]
fn map(anchor: u64, length: u64, unlocks: bool) -> u64 {
    // SAFETY: with an old size of zero, `mremap` only adds a mapping, at an address that the kernel chooses.
    unsafe {
        if unlocks {
            syscall(SYS_MUNLOCK, [anchor, 1, 0, 0]);
        }
        syscall(SYS_MREMAP, [anchor, 0, length, MREMAP_MAYMOVE]).max(0) as u64
    }
}

#[inline(never)]
fn exchange(mailbox: &Mailbox, call: u32, arguments: [u64; 3]) -> Option<(u64, u64)> {
    mailbox.call.store(call, Relaxed);
    mailbox.words.iter().zip(arguments).for_each(|(word, argument)| word.store(argument, Relaxed));
    mailbox.state.store(ASKED, SeqCst);
    header().bell.fetch_add(1, SeqCst);
    if header().polling.load(SeqCst) == 0 {
        futex(&header().bell, FUTEX_WAKE, 1, 0);
    } else {
        for _ in 0..constants().spins {
            if mailbox.state.load(Relaxed) != ASKED {
                break;
            }
            core::hint::spin_loop();
        }
    }
    let mut patience = PATIENCE[0];
    while mailbox.state.compare_exchange(ASKED, SLEEPING, Acquire, Acquire) != Err(ANSWERED) {
        if header().owner.load(Relaxed) & OWNER_MASK == 0 {
            return None;
        }
        futex(&mailbox.state, FUTEX_WAIT, SLEEPING, patience);
        patience = PATIENCE[1].min(2 * patience);
    }
    Some((mailbox.words[0].load(Relaxed), mailbox.words[1].load(Relaxed)))
}
