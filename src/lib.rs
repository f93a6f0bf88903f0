//! DTrace's D language for Linux programs, with no root, kernel module or eBPF.

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("rdtrace runs on x86-64 Linux only: it patches x86-64 code through Linux's ptrace");

pub mod vm;

mod agent;

pub mod lang;

pub mod compile;

pub mod probe;

pub mod stack;

pub mod runtime;

pub mod tracer;

pub mod output;

pub mod session;

pub mod provider;

pub mod repl;

pub mod cli;
