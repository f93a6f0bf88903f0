//! The root of the agent: a `no_std` crate made of this folder, `vm`, `unwind::cache` and a part of `arch`.
//!
//! It runs on a thread of someone's service, at any instruction. So it has no C library, thread-local storage,
//! allocator, writable data or vector registers, and no path that panics: the link fails if one is left.

#![no_std]
// These modules have parts that only the tracer uses.
#![allow(dead_code, unused_imports)]

#[path = "mod.rs"]
mod agent;
#[path = "../arch/x86_64"]
mod arch {
    pub mod abi;
    pub mod calls;
    pub mod resident;
}
#[path = "../unwind"]
mod unwind {
    pub mod cache;
}
#[path = "../vm/mod.rs"]
mod vm;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // SAFETY: never called, since an image that refers to it does not link.
    unsafe extern "C" {
        /// Not defined anywhere.
        safe fn the_agent_must_not_be_able_to_panic() -> !;
    }
    the_agent_must_not_be_able_to_panic()
}
