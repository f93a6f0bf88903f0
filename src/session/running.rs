//! A session's life: start, receive, stop.

use std::time::{Duration, Instant};

use super::delivery::Delivery;
use super::{Error, Result, Session};
use crate::events::Event;
use crate::output::{Consumer, Message};
use crate::tracer::Stopper;

/// How tracing ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ended {
    /// The argument of `exit()`, if a clause called it.
    pub exit: Option<i32>,
}

#[derive(Default)]
pub(super) struct Progress {
    started: bool,
    syncing: bool,
    woken: bool,
    failure: Option<String>,
    ended: Option<Ended>,
}

impl Session {
    /// Fires `BEGIN` and lets the other probes fire. From now on, an added script runs at once.
    pub fn start(&mut self) -> Result<()> {
        if !self.progress.started {
            self.tracer.go()?;
            self.progress.started = true;
        }
        Ok(())
    }

    /// Starts, and lets the spawned commands run.
    pub fn release(&mut self) -> Result<()> {
        self.start()?;
        self.tracer.release()?;
        self.targets.release();
        Ok(())
    }

    /// Releases, and delivers everything until a clause exits, the processes end or the session is stopped.
    pub fn run(&mut self, consumer: &mut dyn Consumer) -> Result<Ended> {
        // What `BEGIN` prints or runs comes before anything that a command does.
        self.start()?;
        self.sync(consumer)?;
        if self.progress.ended.is_none() {
            self.release()?;
        }
        self.wait(consumer)
    }

    /// Delivers everything for `time`, until [`Stopper::wake`], or until tracing ends, which it then says.
    pub fn poll(&mut self, consumer: &mut dyn Consumer, time: Duration) -> Result<Option<Ended>> {
        let deadline = Instant::now().checked_add(time);
        while self.progress.ended.is_none() && !std::mem::take(&mut self.progress.woken) {
            self.step(consumer, deadline)?;
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                break;
            }
        }
        consumer.idle()?;
        Ok(self.progress.ended)
    }

    /// Delivers everything that has fired up to now.
    pub fn sync(&mut self, consumer: &mut dyn Consumer) -> Result<()> {
        self.progress.syncing = self.progress.ended.is_none();
        // If the helper has gone, its last events say why.
        let _ = self.tracer.sync();
        while self.progress.syncing && self.progress.ended.is_none() {
            self.step(consumer, None)?;
        }
        self.results.reports.flush(consumer)?;
        Ok(consumer.idle()?)
    }

    /// Fires `END`, releases the processes and delivers the rest. The aggregations can still be read.
    pub fn stop(&mut self, consumer: &mut dyn Consumer) -> Result<Ended> {
        self.stopper().stop();
        self.wait(consumer)
    }

    /// A handle that ends tracing from another thread.
    pub fn stopper(&self) -> Stopper {
        self.tracer.stopper()
    }

    fn wait(&mut self, consumer: &mut dyn Consumer) -> Result<Ended> {
        loop {
            match self.progress.ended {
                Some(ended) => return Ok(ended),
                None => self.step(consumer, None)?,
            }
        }
    }

    /// Delivers one event, if one comes before the deadline.
    fn step(&mut self, consumer: &mut dyn Consumer, deadline: Option<Instant>) -> Result<()> {
        let reports = &mut self.results.reports;
        if reports.due().is_some_and(|due| due <= Instant::now()) {
            reports.flush(consumer)?;
        }
        let mut event = self.tracer.next(Some(Duration::ZERO));
        if let Ok(None) = event {
            consumer.idle()?;
            let deadline = deadline.into_iter().chain(reports.due()).min();
            event = self.tracer.next(deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())));
        }
        // What was gathered before the helper died is still delivered.
        let event = event.unwrap_or_else(|error| {
            self.progress.failure.get_or_insert(error.to_string());
            Some(Event::Ended { exit: None })
        });
        event.map_or(Ok(()), |event| self.deliver(event, consumer))
    }

    fn deliver(&mut self, event: Event, consumer: &mut dyn Consumer) -> Result<()> {
        let Session { clauses, probes, results, options, tracer, progress, .. } = self;
        let is_quiet = options.is_quiet();
        let mut delivery = Delivery { clauses, probes, results, options, tracer, consumer };
        match event {
            Event::Probe(probe) => _ = probes.insert(probe.id, probe),
            Event::Stack { id, frames } => _ = results.symbols.stacks.insert(id, frames),
            Event::Records(batch) => delivery.records(crate::events::records(&batch))?,
            Event::Deltas(deltas) => delivery.deltas(&deltas)?,
            Event::Lost { what, count } => delivery.lose(what, count)?,
            Event::Notice(text) => consumer.message(Message::Notice(text))?,
            Event::Failed(why) => _ = progress.failure.get_or_insert(why),
            Event::ProcessExited { .. } if is_quiet => {}
            Event::ProcessExited { pid, status } => consumer.message(Message::ProcessExited { pid, status })?,
            Event::Woken => progress.woken = true,
            Event::Synced => progress.syncing = false,
            Event::Ended { exit } => {
                progress.ended = Some(Ended { exit });
                delivery.finish()?;
                return progress.failure.take().map_or(Ok(()), |why| Err(Error::Tracing(why)));
            }
        }
        Ok(())
    }
}
