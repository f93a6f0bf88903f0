//! Runs a hook that has a step, as [`tails`](super::tails) describes it.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use super::host;
use super::layout::{ENTRY_STEP, HookHead, Slot};
use super::span::{self, header};
use super::tails::{ELSEWHERE, Notes, Outlook, Step, Stepping};
use crate::arch::resident::{Frame, slot};
use crate::vm::Host;

impl Stepping for Frame {
    #[inline(always)]
    fn register(&mut self, number: u8) -> u64 {
        Host::register(self, number)
    }

    #[inline(never)]
    fn word(&mut self, address: u64) -> Option<u64> {
        self.load(address, 8).ok()
    }

    #[inline(never)]
    fn fire(&mut self, step: &Step, site: u32) {
        // The hook's index decides the program counter, and so which function a stack begins with.
        let own = self.hook;
        self.hook = step.hook.unwrap_or(own);
        // SAFETY: the offset comes from the tracer's tables.
        host::fire_site(self, slot(), unsafe { span::site(site) });
        self.hook = own;
    }

    fn lose(&mut self, count: u64) {
        header().strays.fetch_add(count, Relaxed);
    }
}

/// # Safety
/// As for [`host::run`].
#[inline(never)]
pub unsafe fn run(frame: &mut Frame, slot: &Slot, head: &HookHead) {
    let tables = span::steps();
    let step = tables.step(Step::key(head.pc, head.traits & ENTRY_STEP != 0));
    let address = slot.notes.load(Relaxed);
    let notes = Notes::new(match address {
        0 | ELSEWHERE => &[],
        // SAFETY: the tracer has put this many words there, and moves them only while the thread waits for it.
        _ => unsafe {
            core::slice::from_raw_parts(address as *const AtomicU64, slot.note_words.load(Relaxed) as usize)
        },
    });
    let outlook = match &step {
        Some(_) if address == ELSEWHERE => Outlook::Full,
        Some(step) => notes.outlook(tables, step, frame),
        None => Outlook::Idle,
    };
    if outlook == Outlook::Idle || outlook == Outlook::Ready && host::may_fire(frame, slot, head, || true) {
        // SAFETY: the caller has promised what `run` needs.
        unsafe { host::run(frame, slot, frame.hook, head) };
        if let Some(step) = step.as_ref().filter(|_| outlook == Outlook::Ready) {
            notes.take(tables, step, frame);
        }
    } else if header().closed.load(Relaxed) == 0 {
        frame.hand_over(frame.hook);
    }
}
