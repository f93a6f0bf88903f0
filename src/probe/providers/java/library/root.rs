//! The JVMTI library, which rdtrace has a JVM load. `build.rs` compiles it, and the binary embeds it.
//!
//! It is thin. The helper rewrites classes so that they call this library's native methods. Those fetch the values that
//! the clauses read and call a *site*, an empty function that the tracer probes like any other. When its socket closes,
//! for whatever reason, the library restores the classes.
//!
//! It runs none of the application's code in a firing, and survives a lack of memory. The link fails if it could panic.
//! It names no library, so its few C functions come from whichever C library the JVM has.

#![no_std]

mod binding;
#[path = "../../../../vm/fetched.rs"]
#[allow(dead_code)]
mod fetched;
mod firing;
mod jvm;
mod libc;
mod members;
mod names;
#[allow(dead_code)]
mod protocol;
mod session;
#[path = "../../../../arch/x86_64/sites.rs"]
mod sites;
mod socket;
mod text;

core::arch::global_asm!(".hidden the_jvmti_library_could_panic");

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    unsafe extern "C" {
        safe fn the_jvmti_library_could_panic() -> !;
    }
    the_jvmti_library_could_panic()
}
