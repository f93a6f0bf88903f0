//! Turns events into calls of a [`Consumer`], and keeps the aggregations that they add up to.
//!
//! [`Results`] takes events from anywhere. What it needs from their source is the small trait [`Run`], so it works with
//! no helper and no process.

mod actions;
mod deltas;
mod gathered;
mod held;
mod records;
mod reports;
mod run;
#[cfg(test)]
mod tests;

use std::io;
use std::time::Instant;

use self::gathered::Gathered;
use self::records::Delivery;
pub(crate) use self::run::{Buffers, Policy, Run};
use super::{Aggregation, Consumer, Message, Snapshot, Style};
use crate::events::{self, ClauseSchema, Event, Schema};
use crate::lang::tree;

/// All that a run has gathered, and the schema by which its events are read.
#[derive(Default)]
pub(crate) struct Results {
    schema: Schema,
    gathered: Gathered,
}

impl Results {
    /// Makes the next clauses known. `aggregations` lists all that are declared so far, the earlier ones included.
    /// `has_sums` says whether these clauses gather the sums of histograms.
    pub fn extend(
        &mut self,
        clauses: impl IntoIterator<Item = ClauseSchema>,
        aggregations: &[tree::Aggregation],
        has_sums: bool,
    ) {
        let known = &mut self.gathered.aggregations;
        known.iter_mut().for_each(|aggregation| aggregation.has_sums &= has_sums);
        for description in &aggregations[known.len()..] {
            known.push_mut(Aggregation::new(description.clone())).has_sums = has_sums;
        }
        self.schema.clauses.extend(clauses);
    }

    pub fn snapshot<'a>(&'a self, style: &'a Style) -> Snapshot<'a> {
        self.gathered.snapshot(style)
    }

    /// Forgets every key of the aggregations of this name, or of all of them.
    pub fn truncate(&mut self, name: Option<&str>) {
        let all = self.gathered.aggregations.iter_mut();
        all.filter(|it| name.is_none_or(|name| it.description.name == name)).for_each(|it| it.retain(&[]));
    }

    /// When [`Results::report`] should next be called.
    pub fn reports_due(&self) -> Option<Instant> {
        self.gathered.reports.due()
    }

    /// Delivers the counts of the errors and drops that have been repeated since the last call.
    pub fn report(&mut self, consumer: &mut dyn Consumer) -> io::Result<()> {
        self.gathered.reports.flush(consumer)
    }

    /// Delivers the records that were kept for the end, and then shows every aggregation as it stands.
    pub fn checkpoint(&mut self, run: &mut impl Run, consumer: &mut dyn Consumer) -> io::Result<()> {
        Delivery { schema: &self.schema, gathered: &mut self.gathered, run, consumer }.empty_buffer()?;
        consumer.checkpoint(self.snapshot(run.style()).showing_all())
    }

    /// Gives another consumer the records that are in memory, and changes nothing. Gives the number of earlier records
    /// that are no longer in the history.
    pub fn copy_records(&mut self, run: &mut impl Run, consumer: &mut dyn Consumer) -> io::Result<u64> {
        Delivery { schema: &self.schema, gathered: &mut self.gathered, run, consumer }.show_kept()?;
        Ok(self.gathered.history.overwritten)
    }

    /// Gives another consumer every error, drop and aggregation, as the end of a run.
    pub fn copy_totals(&self, style: &Style, consumer: &mut dyn Consumer) -> io::Result<()> {
        self.gathered.reports.all().try_for_each(|message| consumer.message(message))?;
        consumer.finish(self.snapshot(style).showing_all())
    }

    /// Takes in one event. Those that only steer a session, such as `Synced`, are ignored.
    pub fn deliver(&mut self, event: Event, run: &mut impl Run, consumer: &mut dyn Consumer) -> io::Result<()> {
        let is_quiet = run.style().quiet;
        let mut delivery = Delivery { schema: &self.schema, gathered: &mut self.gathered, run, consumer };
        match event {
            Event::Probe(probe) => _ = self.schema.probes.insert(probe.id, probe),
            Event::Stack { id, frames } => _ = self.gathered.symbols.stacks.insert(id, frames),
            Event::Records(batch) => {
                let policy = delivery.run.buffers().policy;
                delivery.records(events::records(&batch), policy)?
            }
            Event::Deltas(deltas) => deltas::merge(&deltas, &mut self.gathered, run.buffers().aggsize, consumer)?,
            Event::Lost { what, count } => delivery.lose(what, count)?,
            Event::Notice(text) => consumer.message(Message::Notice(text))?,
            Event::ProcessExited { .. } if is_quiet => {}
            Event::ProcessExited { pid, status } => consumer.message(Message::ProcessExited { pid, status })?,
            Event::Ended { .. } => {
                delivery.empty_buffer()?;
                consumer.finish(self.snapshot(run.style()))?;
            }
            Event::Failed(_) | Event::Woken | Event::Synced => {}
        }
        Ok(())
    }
}
