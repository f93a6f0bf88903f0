//! Stacks and symbols that the agent finds in the process's cache, without calling the tracer.

use core::sync::atomic::Ordering::Relaxed;

use super::layout::question;
use super::reader::Reader;
use super::span;
use crate::arch::abi::{FP, PC, SP};
use crate::arch::resident::{Frame, guarded_word, slot};
use crate::unwind::cache::{Position, Trail, Words};
use crate::vm::{Host, Request};

impl Words for Reader<'_> {
    #[inline(always)]
    fn prove(&self, address: u64) -> bool {
        Reader::prove(*self, address).is_ok()
    }

    #[inline(always)]
    fn word(&self, array: u64, index: usize) -> u64 {
        guarded_word(array, index)
    }
}

/// The answer to `request`, if it is about a stack or a symbol and the cache has all that it takes.
#[inline(never)]
pub fn answer(frame: &mut Frame, request: Request) -> Option<u64> {
    let (question, cache, reader) = (question(request)?, span::stack_cache()?, Reader(slot()));
    // SAFETY: the tracer keeps the pointer valid, unless it is null.
    let trail = unsafe { (slot().trail.load(Relaxed) as *const Trail).as_ref() }?;
    let (pc, sp, fp) = (frame.register(PC as u8), frame.register(SP as u8), frame.register(FP as u8));
    let answer = cache.answer(question, Position { pc, sp, fp, interrupted: true }, reader, trail);
    // A load that has faulted has given zero, which may have led the walk astray.
    reader.confirm(sp).ok().and(answer.ok())
}
