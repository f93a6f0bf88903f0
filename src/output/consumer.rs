//! The interface between a session and a format.

use std::time::Duration;
use std::{fmt, io};

use nix::time::ClockId;
use serde::{Deserialize, Serialize};

use super::{Message, Object, Printf, Snapshot, Table, Value, printf};
use crate::events::ProbeInfo;
use crate::lang::format::Format;
use crate::lang::tree::{Aggregation, Key};

/// Receives what tracing produces, in firing order. An error from any method ends the call that was delivering.
///
/// A record is one clause's output for one firing: [`begin`](Self::begin), then its actions, then [`end`](Self::end).
/// `clear`, `trunc`, `normalize`, `setopt` and speculations have been carried out, and are not delivered.
#[allow(unused_variables)]
pub trait Consumer {
    /// What follows is of another run, whose clock and ids have nothing to do with the last one's. Only a
    /// [`Replay`](crate::Replay) calls this, and it does so before the first run too.
    fn run_starts(&mut self, start: &RunStart) -> io::Result<()> {
        Ok(())
    }

    /// The name of a thread, before its first record. A thread that has ended by then is not named.
    fn thread(&mut self, pid: i32, tid: i32, name: &str) -> io::Result<()> {
        Ok(())
    }

    /// A record starts.
    fn begin(&mut self, firing: &Firing) -> io::Result<()> {
        Ok(())
    }

    /// One action of the record.
    fn action(&mut self, firing: &Firing, action: Action) -> io::Result<()> {
        Ok(())
    }

    /// The record is complete.
    fn end(&mut self, firing: &Firing) -> io::Result<()> {
        Ok(())
    }

    /// An error, a drop or a notice. It has no default, as results may be incomplete without it.
    fn message(&mut self, message: Message) -> io::Result<()>;

    /// Nothing more is ready for now, so this is the moment to flush.
    fn idle(&mut self) -> io::Result<()> {
        Ok(())
    }

    /// The user wants everything written out now, and tracing goes on. [`Snapshot::unprinted`] gives every aggregation
    /// that has data.
    fn checkpoint(&mut self, results: Snapshot) -> io::Result<()> {
        Ok(())
    }

    /// Tracing has ended, and these are the final aggregations.
    fn finish(&mut self, results: Snapshot) -> io::Result<()> {
        Ok(())
    }
}

/// Gathers the messages and ignores the records, for a program that reads only aggregations.
impl Consumer for Vec<Message> {
    fn message(&mut self, message: Message) -> io::Result<()> {
        self.push(message);
        Ok(())
    }
}

/// One moment near the start of a run on both of its clocks, by which a record's `timestamp` becomes a time of day.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RunStart<'a> {
    /// D's `timestamp`.
    pub timestamp: u64,
    /// D's `walltimestamp`: nanoseconds since 1970. Both are 0 if the recording does not say.
    pub walltimestamp: u64,
    /// The aggregations of all the runs, as far as they are known yet.
    pub(crate) aggregations: &'a [Aggregation],
}

impl RunStart<'_> {
    pub(crate) fn now() -> RunStart<'static> {
        let read = |clock: ClockId| clock.now().map_or(0, |now| Duration::from(now).as_nanos() as u64);
        RunStart {
            timestamp: read(ClockId::CLOCK_MONOTONIC),
            walltimestamp: read(ClockId::CLOCK_REALTIME),
            aggregations: &[],
        }
    }
}

/// The types and source texts of the values that one action records.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Fields<'a> {
    /// Within one clause of one run, the same id means the same fields.
    pub id: u32,
    pub all: &'a [Key],
}

/// Where and when a record was made.
#[derive(Clone, Copy, Debug)]
pub struct Firing<'a> {
    /// The probe that fired.
    pub probe: &'a ProbeInfo,
    /// The id of the clause.
    pub clause: u32,
    /// The process.
    pub pid: i32,
    /// The thread.
    pub tid: i32,
    /// The goroutine or virtual thread that the thread was running, if any.
    pub task: Option<u64>,
    /// The CPU that it ran on.
    pub cpu: u32,
    /// D's `timestamp`: nanoseconds of `CLOCK_MONOTONIC`.
    pub timestamp: u64,
    pub(crate) style: &'a Style,
    /// The bytes that a string has in this clause, with its NUL.
    pub(crate) strsize: u32,
    /// Whether a later clause has a record of the same firing. It is looked for only under `flowindent`.
    pub(crate) goes_on: bool,
    /// The fields of the action that is being delivered.
    pub(crate) fields: Fields<'a>,
}

/// Where calls nest: a thread, or a task that moves between threads.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Track {
    pub pid: i32,
    /// A thread's id, or a task's id plus [`Track::FIRST_TASK`].
    pub id: u64,
}

impl Track {
    /// Linux gives no thread an id as high as this.
    const FIRST_TASK: u64 = 1 << 22;

    pub fn of_thread(pid: i32, tid: i32) -> Track {
        Track { pid, id: tid.cast_unsigned().into() }
    }

    pub fn task(self) -> Option<u64> {
        self.id.checked_sub(Track::FIRST_TASK)
    }
}

impl fmt::Display for Track {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.task() {
            Some(task) => write!(f, "task {task}"),
            None => write!(f, "thread {}", self.id),
        }
    }
}

impl Firing<'_> {
    pub(crate) fn track(&self) -> Track {
        let of_task = |task: u64| Track { pid: self.pid, id: task.saturating_add(Track::FIRST_TASK) };
        self.task.map_or(Track::of_thread(self.pid, self.tid), of_task)
    }

    pub(crate) fn mark(&self) -> Mark {
        Mark { probe: self.probe.id, timestamp: self.timestamp, clause: self.clause }
    }
}

/// Tells the records of one thread apart.
#[derive(Clone, Copy, Default)]
pub(crate) struct Mark {
    pub probe: u32,
    pub timestamp: u64,
    pub clause: u32,
}

impl Mark {
    /// Whether `next` is a later clause's record of the same firing.
    pub fn goes_on_with(self, next: Mark) -> bool {
        (self.probe, self.timestamp) == (next.probe, next.timestamp) && self.clause < next.clause
    }
}

/// What a clause asked to be shown or done.
#[derive(Clone, Copy)]
pub enum Action<'a> {
    /// `trace`, or a stack or symbol function used as a statement.
    Trace(Value<'a>),
    /// `printf`
    Printf(Printf<'a>),
    /// `printa`
    Printa(Printa<'a>),
    /// `print`
    Print(Object<'a>),
    /// `tracemem`
    Tracemem(&'a [u8]),
    /// `exit`, with its status. The session ends by itself.
    Exit(i32),
    /// `system`, for [`Output::perform`](super::Output::perform).
    System(Printf<'a>),
    /// `freopen`, for [`Output::perform`](super::Output::perform).
    Freopen(Printf<'a>),
    /// `ftruncate`, for [`Output::perform`](super::Output::perform).
    Ftruncate,
}

/// The aggregations of a `printa`, as they stood at that action.
#[derive(Clone, Copy)]
pub struct Printa<'a> {
    /// The aggregations, joined on their keys.
    pub table: &'a Table<'a>,
    pub(crate) format: Option<&'a Format>,
    /// Whether the format comes from a saved file. Its text is then no more trusted than a target's.
    pub(crate) is_replayed: bool,
}

impl Printa<'_> {
    /// The rows as the action's format shows them, with a target's bytes as they are; `None` if it has no format.
    pub fn to_bytes(&self) -> Option<Vec<u8>> {
        let (format, mut out) = (self.format?, Vec::new());
        self.table.rows().for_each(|row| printf::write_row(&mut out, format, self.table, row, false));
        Some(out)
    }
}

/// The options that bear on output, under their own names. `setopt` can change them while tracing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Style {
    pub agghist: bool,
    pub aggpack: bool,
    pub aggsortkey: bool,
    pub aggsortkeypos: usize,
    pub aggsortpos: usize,
    pub aggsortrev: bool,
    /// Leave out the rows whose values are all zero.
    pub aggskipzero: bool,
    pub aggzoom: bool,
    pub flowindent: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hottest: Option<usize>,
    pub quiet: bool,
    pub rawbytes: bool,
    pub stackindent: Option<usize>,
    /// `encoding`, if it is set.
    pub utf8: Option<bool>,
}

impl Style {
    /// Whether tables and packed distributions are drawn with block characters.
    pub fn has_blocks(&self) -> bool {
        self.utf8 != Some(false)
    }
}
