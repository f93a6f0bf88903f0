//! Calls to the tracer, which a thread makes in the middle of a firing and waits for.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

use super::layout::{ANSWERED, ASKED, Mailbox, OWNER_MASK, SLEEPING};
use super::span::{constants, header};
use crate::arch::resident::{SYS_FUTEX, syscall};

const FUTEX_WAIT: u64 = 0;
const FUTEX_WAKE: u64 = 1;
/// How often a sleeping thread checks that the tracer still lives.
static PATIENCE: [i64; 2] = [0, 20_000_000];

fn futex(word: &AtomicU32, operation: u64, value: u32) {
    // SAFETY: both pointers are valid, and neither is written.
    unsafe { syscall(SYS_FUTEX, [word.as_ptr() as u64, operation, value.into(), PATIENCE.as_ptr() as u64]) };
}

/// Makes a call, and returns its result with the kind of fault or 0. Returns `None` if the tracer has gone.
#[inline(never)]
pub fn call(mailbox: &Mailbox, call: u32, arguments: [u64; 3]) -> Option<(u64, u64)> {
    mailbox.call.store(call, Relaxed);
    mailbox.words.iter().zip(arguments).for_each(|(word, argument)| word.store(argument, Relaxed));
    mailbox.state.store(ASKED, SeqCst);
    header().bell.fetch_add(1, SeqCst);
    if header().polling.load(SeqCst) == 0 {
        futex(&header().bell, FUTEX_WAKE, 1);
    } else {
        for _ in 0..constants().spins {
            if mailbox.state.load(Relaxed) != ASKED {
                break;
            }
            core::hint::spin_loop();
        }
    }
    while mailbox.state.compare_exchange(ASKED, SLEEPING, Acquire, Acquire) != Err(ANSWERED) {
        if header().owner.load(Relaxed) & OWNER_MASK == 0 {
            return None;
        }
        futex(&mailbox.state, FUTEX_WAIT, SLEEPING);
    }
    Some((mailbox.words[0].load(Relaxed), mailbox.words[1].load(Relaxed)))
}
