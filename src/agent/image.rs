//! The root of the agent: a `no_std` crate of `vm` and this folder.
//!
//! It runs on a thread of someone's service, at any instruction. So it has no C library, thread-local storage,
//! allocator, writable data or vector registers, and no path that panics: the link fails if one is left.

#![no_std]
// Both halves have parts that only the tracer uses.
#![allow(dead_code, unused_imports)]

#[path = "../vm/mod.rs"]
mod vm;

mod clock;
mod host;
mod layout;
mod mailbox;
mod reader;
mod x86;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // SAFETY: never called, since an image that refers to it does not link.
    unsafe extern "C" {
        /// Not defined anywhere.
        safe fn the_agent_must_not_be_able_to_panic() -> !;
    }
    the_agent_must_not_be_able_to_panic()
}
