//! The harness of the integration tests.
//!
//! A test traces only what it started: `rdtrace` with no `-c` or `-p` runs in a pid namespace of its own, and every
//! process is killed by pid when its handle is dropped.
//!
//! ```ignore
//! for engine in ENGINES {
//!     let out = rdtrace(["-qn", script, "-c", &command_line([&c("fire.c", &["-O2"]), "1000"])]).engine(engine).run();
//!     assert_eq!(counts(out.success())["tick"], 1000);
//! }
//! ```

// Each test crate uses its own part of the harness.
#![allow(dead_code, unused_imports)]

mod command;
mod fixtures;
mod postgres;
mod process;
mod stacks;
mod terminal;
mod work;

use std::collections::BTreeMap;

pub use command::{Cmd, Namespace, command, command_line, rdtrace};
pub use fixtures::{GO_CACHE, Jdk, build, c, cxx, every_jdk, fixture, go, jdks, pythons, scratch};
pub use nix::sys::signal::Signal;
pub use postgres::{Postgres, postgres_program};
pub use process::{DEADLINE, Output, Process, wait_until};
pub use stacks::{Stack, UNWALKABLE, stacks, weight};
pub use terminal::Terminal;
pub use work::{Work, attach, ready, when_ready, without};

/// The values of `-x engine=` that every tracing test runs with.
pub const ENGINES: [&str; 2] = ["jump", "breakpoint"];

/// The rows of scalar aggregations in the default format, in order: keys joined by one space, and the value.
/// Lines that do not end in a number are left out.
pub fn rows(text: &str) -> Vec<(String, i64)> {
    let row = |line: &str| {
        let mut words: Vec<&str> = line.split_whitespace().collect();
        let value = words.pop()?.parse().ok()?;
        Some((words.join(" "), value))
    };
    text.lines().filter_map(row).collect()
}

/// [`rows`] by key. An aggregation with no key is under `""`.
pub fn counts(text: &str) -> BTreeMap<String, i64> {
    let rows = rows(text);
    let counts: BTreeMap<_, _> = rows.iter().cloned().collect();
    assert_eq!(counts.len(), rows.len(), "a key appears twice in:\n{text}");
    counts
}

/// The label and count of each histogram bucket that is not empty.
pub fn buckets(text: &str) -> Vec<(String, i64)> {
    let bucket = |line: &str| {
        let (label, bar) = line.split_once('|')?;
        Some((label.trim().to_owned(), bar.split_whitespace().last()?.parse().ok().filter(|&count| count != 0)?))
    };
    text.lines().filter_map(bucket).collect()
}
