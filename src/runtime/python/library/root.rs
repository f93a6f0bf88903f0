//! The root of the library that runs inside CPython: a `no_std` crate, which `build.rs` compiles and the binary embeds.
//!
//! It makes the interpreter report the calls of chosen functions, fetches the values that their clauses read, and calls
//! an ordinary probe site with them. It matches no names itself. It asks the helper about each function once, at a site
//! where the thread waits for the answer, and takes silence to mean that everything is to be undone.
//!
//! But for the start of its own thread, all of it runs under the main interpreter's GIL, and none of it runs the
//! program's code. The helper maps it and fills in its [`protocol::Control`], so it needs no dynamic linker. It cannot
//! panic: the link fails if a path that could is left.

#![no_std]
// The protocol has parts that only the helper uses.
#![allow(dead_code)]

#[path = "../../../arch/x86_64"]
mod arch {
    #[path = "resident/builtins.rs"]
    mod builtins;
    pub mod detour_entry;
    mod detour_frame;
    pub mod sites;
}
mod bytecode;
mod closing;
mod contexts;
mod control;
mod events;
#[path = "../../../vm/fetched.rs"]
mod fetched;
mod list;
mod monitoring;
mod object;
mod protocol;
mod records;
mod rewriting;
mod session;
mod supplied;
mod tables;
mod values;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // SAFETY: never called, since an image that refers to it does not link.
    unsafe extern "C" {
        /// Not defined anywhere.
        safe fn the_library_must_not_be_able_to_panic() -> !;
    }
    the_library_must_not_be_able_to_panic()
}
