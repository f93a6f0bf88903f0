//! What fires when a function starts and when it ends, however the interpreter has been made to report those.

use crate::object::Frame;
use crate::protocol::Supplied;
use crate::records::Record;
use crate::values::{self, Outcome};
use crate::{contexts, supplied};

#[inline(always)]
pub fn start(record: &Record, frame: impl Fn() -> Frame + Copy) {
    if record.is_importer.get() {
        supplied::import(Supplied::ImportStart, frame(), true);
    }
    pass(record, 0, frame, Outcome::default());
    supplied::function(Supplied::FunctionEntry, frame);
}

#[inline(always)]
pub fn end(record: &Record, frame: impl Fn() -> Frame + Copy, outcome: Outcome) {
    supplied::function(Supplied::FunctionReturn, frame);
    pass(record, 1, frame, outcome);
    if record.is_importer.get() {
        supplied::import(Supplied::ImportDone, frame(), outcome.result.some().is_some());
    }
}

/// Fires the function's own probe at one `end`, if it has one there.
#[inline(always)]
pub fn pass(record: &Record, end: usize, frame: impl Fn() -> Frame, outcome: Outcome) {
    if let Some(passage) = record.passages().get(end).filter(|passage| passage.site != 0) {
        contexts::stamp();
        values::fire(passage, frame, outcome);
    }
}
