//! The parts of the span, as the agent finds them at fixed distances from its own code.

use super::layout::{CONSTANTS, Constants, GLOBALS, HEADER, Header, HookHead};
use super::step_tables::Tables;
#[cfg(not(test))]
use crate::arch::resident::span;
use crate::unwind::cache::Cache;
use crate::vm::{GlobalState, Site};

#[cfg(test)]
fn span(offset: usize) -> *const u8 {
    super::tests::SPAN.get().wrapping_add(offset)
}

#[inline(always)]
pub fn header() -> &'static Header {
    // SAFETY: the tracer maps the header before any trampoline, and never unmaps it.
    unsafe { &*span(HEADER).cast() }
}

#[inline(always)]
pub fn constants() -> &'static Constants {
    // SAFETY: part of the span, and written only while no thread is in a firing.
    unsafe { &*span(CONSTANTS).cast() }
}

#[inline(always)]
pub fn stack_cache() -> Option<&'static Cache> {
    // SAFETY: the tracer maps the cache before it stores the address, and unmaps it only when nothing can fire.
    unsafe { (constants().stack_cache as *const Cache).as_ref() }
}

#[inline(always)]
pub fn facts() -> Option<&'static super::facts::Table> {
    // SAFETY: as for the cache of stacks.
    unsafe { (constants().facts as *const super::facts::Table).as_ref() }
}

#[inline(always)]
pub fn globals() -> &'static GlobalState {
    // SAFETY: part of the span, in which the tracer sets the globals up before it lets any hook use them.
    unsafe { &*span(GLOBALS).cast() }
}

/// # Safety
/// `hook` is the index that a trampoline has pushed, or that a table of calls holds.
#[inline(always)]
pub unsafe fn head(hook: u32) -> &'static HookHead {
    // SAFETY: the tracer alone writes these read-only tables, while no thread is in a firing.
    unsafe { &*(constants().hooks as *const HookHead).add(hook as usize) }
}

/// The list of a hook that does not have the trait `ONE_SITE`.
#[inline(always)]
pub fn list(head: &HookHead) -> &'static [u32] {
    // SAFETY: only the tracer makes heads, and it has written this list beforehand.
    unsafe {
        let count = (constants().lists as *const u8).add(head.list as usize).cast::<u32>();
        core::slice::from_raw_parts(count.add(1), *count as usize)
    }
}

/// The sites of a hook that has neither the trait `ONE_SITE` nor a table of calls.
#[inline(always)]
pub fn sites(head: &HookHead) -> impl Iterator<Item = Site<'static>> {
    // SAFETY: the tracer has written each site in the list beforehand.
    list(head).iter().map(|&offset| unsafe { site(offset) })
}

/// # Safety
/// The tracer has written a site at this `offset` of the image.
#[inline(always)]
pub unsafe fn site(offset: u32) -> Site<'static> {
    // SAFETY: as the caller has promised.
    unsafe { Site::from_address((constants().image as *const u8).add(offset as usize)) }
}

#[inline(always)]
pub fn steps() -> Tables<'static> {
    let [address, words] = constants().steps;
    // SAFETY: the tracer writes these words with the heads of the hooks that have steps.
    Tables(unsafe { core::slice::from_raw_parts(address as *const u64, words as usize) })
}
