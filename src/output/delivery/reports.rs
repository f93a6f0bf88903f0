//! Keeps errors and drops from flooding the user. Repeats are counted and reported together, and no count is lost.

use std::io;
use std::time::{Duration, Instant};

use hashbrown::{HashMap, HashSet};

use crate::events::Loss;
use crate::output::{Consumer, Fault, Message};
use crate::vm::{FaultKind, FaultRecord};

/// How long repeats are gathered.
const PERIOD: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Reports {
    /// The index in `faults` of each kind of error at each statement of each clause.
    places: HashMap<(u32, u32, FaultKind), usize>,
    /// Each error as it first happened, and its repeats that are still to be reported.
    faults: Vec<(Fault, u64)>,
    losses: Vec<(Loss, u64)>,
    notices: HashSet<String>,
    due: Option<Instant>,
}

impl Reports {
    /// Notes an error, and gives its message if it is the first at its place.
    pub fn fault(&mut self, clause: u32, record: FaultRecord, describe: impl FnOnce() -> Fault) -> Option<Message> {
        let index = *self.places.entry((clause, record.statement, record.fault.kind)).or_insert(self.faults.len());
        if let Some((_, repeats)) = self.faults.get_mut(index) {
            *repeats += 1;
            self.schedule();
            return None;
        }
        let fault = describe();
        self.faults.push((fault.clone(), 0));
        Some(Message::Error(fault))
    }

    /// Notes a loss, and gives its message if it is the first of its kind.
    pub fn loss(&mut self, what: Loss, count: u64) -> Option<Message> {
        match self.losses.iter_mut().find(|loss| loss.0 == what) {
            None => {
                self.losses.push((what, 0));
                return Some(Message::Lost { what, count });
            }
            Some((Loss::CutStrings, _)) => {}
            Some((_, unreported)) => {
                *unreported = unreported.saturating_add(count);
                self.schedule();
            }
        }
        None
    }

    /// Gives the message of a complaint about an action, unless it has been made before.
    pub fn notice(&mut self, text: String) -> Option<Message> {
        self.notices.insert(text.clone()).then_some(Message::Notice(text))
    }

    fn schedule(&mut self) {
        self.due.get_or_insert_with(|| Instant::now() + PERIOD);
    }

    /// When [`Reports::flush`] should next be called.
    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    pub fn flush(&mut self, consumer: &mut dyn Consumer) -> io::Result<()> {
        self.due = None;
        for (fault, count) in self.faults.iter_mut().filter(|fault| fault.1 > 0) {
            consumer.message(Message::Repeated { fault: fault.clone(), count: std::mem::take(count) })?;
        }
        for (what, count) in self.losses.iter_mut().filter(|loss| loss.1 > 0) {
            consumer.message(Message::Lost { what: *what, count: std::mem::take(count) })?;
        }
        Ok(())
    }
}
