//! What a runtime knows of its threads: their names, their states and the locks that they wait for.
//!
//! Threads go by the ids that the process itself knows them by. All is read while other threads may run, so an answer
//! that does not hold together is no answer.

use crate::unwind::{Evidence, Reader};

/// The threads of one process.
pub struct Roster<'a> {
    /// The id of the first, which is that of the process.
    pub first: i32,
    pub has: &'a dyn Fn(i32) -> bool,
}

/// A thread's wait in the kernel on a word of memory.
#[derive(Clone, Copy)]
pub struct Futex {
    pub address: u64,
    /// What it expects there. With priority inheritance it expects nothing.
    pub value: Option<u32>,
}

/// A thread that is asked about.
pub struct Subject<'a> {
    pub id: i32,
    pub roster: Roster<'a>,
    pub futex: &'a dyn Fn() -> Option<Futex>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Holder {
    /// The lock is free, or has no record of its holder.
    Unknown,
    Thread(i32),
    /// No thread of the kernel's, in words.
    Other(String),
}

/// What a thread waits for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lock {
    pub name: String,
    pub holder: Holder,
}

pub trait Threads {
    /// Whether it may come to know a name for a thread that has none yet.
    fn gives_names(&self) -> bool {
        true
    }

    /// The thread's name, with memory that will change if the name does.
    fn name(&mut self, _: &Subject, _: &Reader) -> Option<(String, Evidence)> {
        None
    }

    /// The runtime's own words for the thread's state.
    fn status(&mut self, _: &Subject, _: &Reader) -> Option<&'static str> {
        None
    }

    fn lock(&mut self, thread: &Subject, reader: &Reader) -> Option<Lock>;
}
