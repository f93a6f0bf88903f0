//! All that the tracer knows of x86-64.

pub mod agent;
mod bpf;
#[allow(unsafe_code)]
pub mod inject;
pub mod patch;
#[allow(unsafe_code)]
pub mod registers;
pub mod seccomp;
pub mod shadow_stack;
pub mod signal_frames;
pub mod waits;
