//! rdtrace beside bpftrace and strace, in one run. Every result is checked, and every time is a median.
//!
//! `cargo bench -- WORD...` runs the rows whose names hold one of the words. bpftrace needs root. `scripts/test
//! --bench` fetches it, perf, nginx, wrk and Redis first; a row says so if it lacks one of them.

#[path = "../../tests/common/mod.rs"]
mod common;
mod dwarf;
mod firings;
mod java;
mod measure;
mod pauses;
mod profiles;
mod python;
mod server;
mod servers;
mod stacks;
mod threads;
mod whole_runs;

fn main() {
    let words: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let wanted = |name: &str| words.is_empty() || words.iter().any(|word| name.contains(word));
    firings::print(&wanted);
    println!();
    dwarf::print(&wanted);
    println!();
    java::print(&wanted);
    println!();
    python::print(&wanted);
    println!();
    stacks::print(&wanted);
    println!();
    threads::print(&wanted);
    println!();
    servers::print(&wanted);
    println!();
    whole_runs::print(&wanted);
    println!();
    profiles::print(&wanted);
}
