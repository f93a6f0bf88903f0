//! What tracing gives: a stream of events, the schema that describes them, and the decoder of their bytes.
//!
//! Nothing here knows of processes. The helper produces events and `output` consumes them, and neither imports the other.
//!
//! Events arrive in an order that needs no sorting: a probe, a stack or a symbol is announced before the first record
//! or key that names it, and the deltas gathered before a `printa`, `clear` or `trunc` precede its record.

mod frame;
mod record;
mod schema;

use serde::{Deserialize, Serialize};

pub use frame::Frame;
pub use record::{RawValue, RecordLayout, Recorded};
pub use schema::{ClauseSchema, Decoded, SUM_BUCKET, Schema, histogram};

/// A probe that records refer to by id.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProbeInfo {
    /// D's `id`.
    pub id: u32,
    /// With its pid, if it has one: `hotspot4121`.
    pub provider: String,
    /// The name of the file that holds it; may be empty.
    pub module: String,
    /// The function that holds it; may be empty.
    pub function: String,
    /// With dashes: `class-loaded`.
    pub name: String,
}

/// Something that was not recorded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Loss {
    /// Records, because the consumer was too slow.
    Records,
    /// Stores to associative arrays, because `dynvarsize` was reached.
    DynamicVariables,
    /// Whole firings, in a thread that had no usable slot.
    Firings,
    /// Changes to aggregations, because no table could take the key.
    Aggregations,
    /// The ends of strings longer than `strsize`.
    CutStrings,
    /// Calls of `speculation` that found none free.
    Speculations,
    /// Speculative records, because `specsize` was reached.
    SpeculativeRecords,
    /// Records that a target has written over.
    Corrupt,
}

impl Loss {
    pub(crate) const ALL: [Loss; 8] = [
        Loss::Records,
        Loss::DynamicVariables,
        Loss::Firings,
        Loss::Aggregations,
        Loss::CutStrings,
        Loss::Speculations,
        Loss::SpeculativeRecords,
        Loss::Corrupt,
    ];
}

/// What the helper reports while tracing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Event {
    Probe(ProbeInfo),
    /// The frames behind a stack id, leaf first. A symbol is a stack of one frame.
    Stack {
        id: u64,
        frames: Vec<Frame>,
    },
    /// Records in firing order; read them with [`records`].
    Records(#[serde(with = "serde_bytes")] Vec<u8>),
    /// Changes to aggregations, in the format of `vm::Deltas`.
    Deltas(#[serde(with = "serde_bytes")] Vec<u8>),
    Lost {
        what: Loss,
        count: u64,
    },
    /// Something the user must know, with its cause and remedy.
    Notice(String),
    /// Tracing cannot give a right answer. `Ended` follows.
    Failed(String),
    /// A process named by `-c` or `-p` has ended; `status` is as `waitpid` gives it.
    ProcessExited {
        pid: i32,
        status: i32,
    },
    /// Everything gathered before the matching `Tracer::sync` has been sent.
    Synced,
    /// The answer to `Stopper::wake`.
    Woken,
    /// `END` has run, every target is released and everything has been sent. Holds the argument of `exit()`.
    Ended {
        exit: Option<i32>,
    },
}

/// Splits [`Event::Records`] into the pid, the thread id and the bytes that the VM wrote, for each record.
pub fn records(mut batch: &[u8]) -> impl Iterator<Item = (i32, i32, &[u8])> {
    std::iter::from_fn(move || {
        let mut word = || batch.split_off(..4).map(|bytes| i32::from_ne_bytes(bytes.try_into().expect("four bytes")));
        let (pid, tid, length) = (word()?, word()?, word()?);
        Some((pid, tid, batch.split_off(..length as usize)?))
    })
}
