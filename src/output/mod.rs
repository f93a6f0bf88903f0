//! Typed records and merged aggregations, and the formats that show them.
//!
//! A format is a [`Consumer`]: it is handed values, never bytes to decode, and knows nothing of processes. Whatever
//! came from a target is untrusted, and stays text wherever it is written.

#![forbid(unsafe_code)]

mod aggregation;
mod consumer;
pub(crate) mod delivery;
mod destination;
mod distribution;
mod dump;
pub(crate) mod escape;
mod flow;
pub(crate) mod format;
mod histogram;
mod hottest;
mod message;
mod number;
mod printf;
mod shell;
mod snapshot;
mod sorting;
mod text;
mod value;

pub(crate) use aggregation::{Admission, Aggregation, Moments, State};
pub use consumer::{Action, Consumer, Firing, Printa, RunStart};
pub(crate) use consumer::{Fields, Mark, Style, Track};
pub use destination::{Output, say};
pub use distribution::{Bucket, Distribution};
pub(crate) use dump::Described;
pub use dump::Object;
pub use message::{Fault, Message};
pub use printf::Printf;
pub(crate) use printf::Wording;
pub use snapshot::{Measure, Row, Snapshot, Table};
pub use text::Text;
pub(crate) use value::Symbols;
pub use value::{Integer, Value};
