//! Runs a hook that has a step, as [`tails`](super::tails) describes it.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed};

use super::host;
use super::layout::{CALL_STEP, ENTRY_STEP, HookHead, PASSIVE_STEP, Slot};
use super::roaming::{Entry, MOST_SEGMENTS, Roamer, Seat, segment_words};
use super::span::{self, header};
use super::step_tables::{RETURN_ADDRESS_BYTES, ROAMS, Step};
use super::tails::{ELSEWHERE, Notes, Outlook, Stepping};
use crate::arch::abi::SP;
use crate::arch::resident::{Frame, slot};
use crate::vm::Host;

#[cold]
#[inline(never)]
fn proved_word(frame: &mut Frame, address: u64) -> Option<u64> {
    frame.load(address, 8).ok()
}

impl Stepping for Frame {
    #[inline(always)]
    fn register(&mut self, number: u8) -> u64 {
        Host::register(self, number)
    }

    #[inline(always)]
    fn word(&mut self, address: u64) -> Option<u64> {
        self.try_load(address, 8).or_else(|| proved_word(self, address))
    }

    fn put_return_address(&mut self, address: u64) {
        // SAFETY: the word is in the red zone, which the trampoline has stepped over, and the call is about to overwrite it.
        unsafe { (self.registers[SP].wrapping_sub(RETURN_ADDRESS_BYTES) as *mut u64).write_unaligned(address) };
    }

    #[inline(never)]
    fn fire(&mut self, step: Step, sp: u64, site: u32) {
        // The hook's index decides the program counter, and so which function a stack begins with.
        let own = (self.hook, self.registers[SP]);
        (self.hook, self.registers[SP]) = (step.hook().unwrap_or(self.hook), sp);
        // SAFETY: the offset comes from the tracer's tables.
        host::fire_site(self, slot(), unsafe { span::site(site) });
        (self.hook, self.registers[SP]) = own;
    }

    fn lose(&mut self, count: u64) {
        header().strays.fetch_add(count, Relaxed);
    }
}

/// Gives what `visit` finds in the first segment in which it finds anything. It is an error if it comes to one that only
/// the helper has.
#[inline(always)]
fn search(
    slot: &Slot,
    visit: impl Fn(&'static [AtomicU64]) -> Option<Seat<'static>>,
) -> Result<Option<Seat<'static>>, ()> {
    let mut next = Some(slot.roaming_notes.load(Relaxed)).filter(|&first| first != 0).ok_or(())?;
    for position in 0..MOST_SEGMENTS {
        let segment = match next {
            0 => break,
            ELSEWHERE => return Err(()),
            // SAFETY: the tracer has put a segment of this size there, and never moves it.
            _ => unsafe { core::slice::from_raw_parts(next as *const AtomicU64, segment_words(position)) },
        };
        if let Some(seat) = visit(segment) {
            return Ok(Some(seat));
        }
        next = segment.first().map_or(0, |link| link.load(Acquire));
    }
    Ok(None)
}

/// The notes for a step, unless the helper must find them. Those of a frame that roams last as long as the `entry`.
#[inline(always)]
fn notes(
    frame: &mut Frame,
    slot: &Slot,
    (step, sp): (Step, u64),
    entry: &mut Option<Entry<'static>>,
) -> Option<Notes<'static>> {
    let mut goroutine = None;
    if step.has(ROAMS) {
        (!slot.task.wants_path()).then_some(())?;
        goroutine = slot.task.roamer(sp, |address| frame.word(address));
    }
    match goroutine {
        Some(roamer) => roaming_notes(slot, step, roamer, entry),
        None if slot.home.holds(sp) => own_notes(slot),
        None if slot.home.is_lost() => roaming_notes(slot, step, Roamer::at(sp), entry),
        None => None,
    }
}

#[inline(never)]
fn roaming_notes(
    slot: &Slot,
    step: Step,
    roamer: Roamer,
    entry: &mut Option<Entry<'static>>,
) -> Option<Notes<'static>> {
    let seat = match search(slot, |segment| roamer.find(segment)).ok()? {
        Some(seat) => seat,
        None if step.starts_chain() => search(slot, |segment| roamer.claim(segment)).ok()??,
        None => return Some(Notes::new(&[])),
    };
    let [address, count, _] = seat.annex();
    Some(entry.insert(seat.enter(words_at(address, count, seat.own_words())?, roamer.sp)).notes)
}

/// The words that the helper has placed for notes, or `otherwise` if it has not. Gives `None` if only it can reach them.
#[inline(always)]
fn words_at(address: &AtomicU64, count: &AtomicU64, otherwise: &'static [AtomicU64]) -> Option<&'static [AtomicU64]> {
    match address.load(Relaxed) {
        0 => Some(otherwise),
        ELSEWHERE => None,
        // SAFETY: the tracer has put this many words there, and moves them only while their thread waits for it.
        at => Some(unsafe { core::slice::from_raw_parts(at as *const AtomicU64, count.load(Relaxed) as usize) }),
    }
}

#[inline(always)]
fn own_notes(slot: &Slot) -> Option<Notes<'static>> {
    words_at(&slot.notes, &slot.note_words, &[]).map(Notes::new)
}

/// Whether the step of this hook is sure to do nothing, as it is for most calls of a followed function.
#[inline(always)]
pub fn is_idle(frame: &Frame, slot: &Slot, head: &HookHead) -> bool {
    if head.traits & PASSIVE_STEP == 0 || own_notes(slot).is_none_or(|notes| !notes.are_none()) {
        return false;
    }
    let sp = frame.registers[SP].wrapping_sub(if head.traits & CALL_STEP != 0 { RETURN_ADDRESS_BYTES } else { 0 });
    slot.home.holds(sp) || slot.home.is_lost() && has_no_seat(slot, sp)
}

#[inline(never)]
fn has_no_seat(slot: &Slot, sp: u64) -> bool {
    matches!(search(slot, |segment| Roamer::at(sp).find(segment)), Ok(None))
}

/// # Safety
/// As for [`host::run`].
#[inline(never)]
pub unsafe fn run(frame: &mut Frame, slot: &Slot, head: &HookHead) {
    let (tables, mut entry) = (span::steps(), None);
    if let Some(step) = tables.step(Step::key(head.pc, head.traits & ENTRY_STEP != 0)) {
        let sp = step.frame(frame);
        let notes = notes(frame, slot, (step, sp), &mut entry).map(|notes| (notes, notes.chain(sp)));
        match notes.map(|(notes, chain)| (notes.outlook(tables, step, (sp, chain.clone()), frame), notes, chain)) {
            Some((Outlook::Idle, ..)) => {}
            // The hook must not be handed over once this is decided, or the helper would take the step too.
            Some((Outlook::Ready, notes, chain)) if host::may_fire(frame, slot, head, || true) => {
                span::sites(head).for_each(|site| host::fire_site(frame, slot, site));
                return notes.take(tables, step, (sp, chain), frame);
            }
            _ if header().closed.load(Relaxed) != 0 => return,
            _ => {
                drop(entry);
                return frame.hand_over(frame.hook);
            }
        }
    }
    drop(entry);
    // SAFETY: the caller has promised what `run` needs.
    unsafe { host::run(frame, slot, frame.hook, head) };
}
