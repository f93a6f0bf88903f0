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
struct Count {
    total: u64,
    reported: u64,
}

impl Count {
    /// Gives the part that has not been reported, if there is any, and takes it as reported.
    fn take(&mut self) -> Option<u64> {
        Some(self.total - std::mem::replace(&mut self.reported, self.total)).filter(|&count| count > 0)
    }
}

#[derive(Default)]
pub(super) struct Reports {
    /// The index in `faults` of each kind of error at each statement of each clause.
    places: HashMap<(u32, u32, FaultKind), usize>,
    /// Each error as it first happened, and its repeats.
    faults: Vec<(Fault, Count)>,
    losses: Vec<(Loss, Count)>,
    notices: HashSet<String>,
    due: Option<Instant>,
}

impl Reports {
    /// Notes an error, and gives its message if it is the first at its place.
    pub fn fault(&mut self, clause: u32, record: FaultRecord, describe: impl FnOnce() -> Fault) -> Option<Message> {
        let index = *self.places.entry((clause, record.statement, record.fault.kind)).or_insert(self.faults.len());
        if let Some((_, repeats)) = self.faults.get_mut(index) {
            repeats.total += 1;
            self.schedule();
            return None;
        }
        let fault = describe();
        self.faults.push((fault.clone(), Count::default()));
        Some(Message::Error(fault))
    }

    /// Notes a loss, and gives its message if it is the first of its kind.
    pub fn loss(&mut self, what: Loss, count: u64) -> Option<Message> {
        match self.losses.iter_mut().find(|loss| loss.0 == what) {
            None => {
                self.losses.push((what, Count { total: count, reported: count }));
                return Some(Message::Lost { what, count });
            }
            Some((Loss::CutStrings, _)) => {}
            Some((_, lost)) => {
                lost.total = lost.total.saturating_add(count);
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
        let faults = self.faults.iter_mut();
        let repeats =
            faults.filter_map(|(fault, count)| Some(Message::Repeated { count: count.take()?, fault: fault.clone() }));
        let losses = self
            .losses
            .iter_mut()
            .filter_map(|(what, count)| Some(Message::Lost { what: *what, count: count.take()? }));
        repeats.chain(losses).try_for_each(|message| consumer.message(message))
    }

    /// Every error and drop so far, for a consumer that has heard of none.
    pub fn all(&self) -> impl Iterator<Item = Message> {
        let faults = self.faults.iter().flat_map(|(fault, Count { total, .. })| {
            let repeats = (*total > 0).then(|| Message::Repeated { fault: fault.clone(), count: *total });
            [Message::Error(fault.clone())].into_iter().chain(repeats)
        });
        faults.chain(self.losses.iter().map(|(what, count)| Message::Lost { what: *what, count: count.total }))
    }
}
