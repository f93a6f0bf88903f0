//! The agent's reads, clock and mailbox, run in this process against a span and a slot that the test supplies.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use fastrand::Rng;
use memmap2::{MmapMut, MmapOptions};

use super::layout::*;
use super::reader::Reader;
use super::span::header;
use super::{clock, mailbox};
use crate::arch::abi::PAGE;

thread_local! {
    /// Where the test on this thread has put its span.
    pub static SPAN: Cell<*const u8> = const { Cell::new(std::ptr::null()) };
}

fn zeroed(size: usize) -> MmapMut {
    MmapOptions::new().len(size).no_reserve_swap().map_anon().unwrap()
}

fn with_slot(test: impl FnOnce(&Slot)) {
    let (mut span, slot) = (zeroed(GLOBALS), zeroed(size_of::<Slot>()));
    span[CONSTANTS + std::mem::offset_of!(Constants, counter_is_clock)] = crate::arch::agent::counter_is_clock().into();
    SPAN.set(span.as_mut_ptr());
    header().epoch.store(1, Relaxed);
    // SAFETY: a slot is valid as zeroes, and the mapping is aligned to a page.
    let slot: &Slot = unsafe { &*slot.as_ptr().cast() };
    slot.proved.store(slot.first_proved.as_ptr() as u64, Relaxed);
    slot.proved_mask.store(slot.first_proved.len() as u64 - 1, Relaxed);
    test(slot);
}

#[test]
fn reads_agree_with_the_memory_and_stop_at_an_unreadable_page() {
    const READABLE: usize = 2 * PAGE as usize;
    let (mut memory, mut random) = (zeroed(READABLE + PAGE as usize), Rng::with_seed(1));
    let start = memory.as_ptr() as u64;
    // SAFETY: the last page is never read through `memory`.
    assert_eq!(unsafe { libc::mprotect((start as usize + READABLE) as _, PAGE as usize, libc::PROT_NONE) }, 0);
    let end = start + READABLE as u64;
    with_slot(|slot| {
        for round in 0..4000 {
            let offset = [PAGE as usize, READABLE][random.usize(..2)] - random.usize(1..48);
            memory[offset..READABLE.min(offset + 64)]
                .fill_with(|| if random.u8(..32) == 0 { 0 } else { random.u8(1..) });
            header().epoch.store(1 + round / 4, Relaxed);
            let (reader, address, limit) = (Reader(slot), start + offset as u64, random.usize(..64));
            let (bytes, mut into) = (&memory[offset..READABLE], vec![0xff; limit + 8]);

            let string =
                bytes.iter().take(limit).position(|&byte| byte == 0).or((limit <= bytes.len()).then_some(limit));
            let expected = string.map(|length| &bytes[..length]).ok_or(end);
            assert_eq!(reader.read_string(address, limit, &mut into).map(|length| &into[..length]), expected);
            into.fill(0xff);
            if let Some(length) = reader.try_read_string(address, limit, &mut into) {
                assert_eq!(Ok(&into[..length]), expected);
            }

            assert_eq!(
                reader.read(address, &mut into[..limit]).map(|()| &into[..limit]),
                bytes.get(..limit).ok_or(end)
            );
            let word =
                |at: usize| bytes.get(at..).and_then(|rest| rest.first_chunk()).map(|word| u64::from_le_bytes(*word));
            assert_eq!(reader.load(address, 8).ok(), word(0));
            let last = reader.try_scan(address, limit / 8, |index, found| Some(found) == word(8 * index));
            let is_in_one_page = offset % PAGE as usize + limit / 8 * 8 + 8 <= PAGE as usize;
            assert_eq!(last, word(limit / 8 * 8).filter(|_| is_in_one_page));
        }
    });
}

#[test]
fn the_time_never_goes_back_and_is_never_far_ahead_of_the_clock() {
    with_slot(|slot| {
        let mut latest = 0;
        for _ in 0..20_000 {
            let time = slot.clock.try_estimate().unwrap_or_else(|| slot.clock.renew());
            assert!(latest <= time && time < crate::os::now() + 100_000);
            latest = time;
        }
        let (before, exact, after) = (crate::os::now(), slot.clock.exact(), crate::os::now());
        assert!(before <= exact && exact <= after.max(latest));
        assert!(clock::used() < clock::read(clock::REALTIME));
    });
}

#[test]
fn a_call_waits_for_its_answer_unless_the_tracer_has_gone() {
    with_slot(|Slot { mailbox, .. }| {
        let header = header();
        header.owner.store(1, SeqCst);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while header.bell.load(SeqCst) == 0 {
                    std::thread::yield_now();
                }
                mailbox.words[0].store(mailbox.words[2].swap(0, SeqCst) * 2, SeqCst);
                mailbox.state.store(ANSWERED, SeqCst);
            });
            assert_eq!(mailbox::call(mailbox, CALL_ASK, [1, 0, 21]), Some((42, 0)));
        });
        header.owner.store(0, SeqCst);
        assert_eq!(mailbox::call(mailbox, CALL_ASK, [0; 3]), None);
    });
}
