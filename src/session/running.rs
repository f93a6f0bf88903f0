//! A session's life: start, receive, stop.

use std::cell::OnceCell;
use std::path::Path;
use std::time::{Duration, Instant};

use super::{Error, Options, Result, Session};
use crate::events::{Event, Frame};
use crate::output::delivery::{Buffers, Results, Run};
use crate::output::format::Format;
use crate::output::{Consumer, Output, Style};
use crate::procfs;
use crate::tracer::{Stopper, Tracer};

/// By default, the aggregations may take one part in this many of the memory that is free. The rest is left for the
/// target, which may be in the same cgroup, and for the helper.
const AGGREGATIONS_SHARE: u64 = 4;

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
    /// The default of `aggsize`, which is measured when the commands start, or before that if there are results.
    aggsize: OnceCell<Option<u64>>,
}

fn default_aggsize() -> Option<u64> {
    procfs::memory::available(std::process::id() as i32).map(|free| free / AGGREGATIONS_SHARE)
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

    /// The same as [`start_commands`](Self::start_commands).
    pub fn release(&mut self) -> Result<()> {
        self.start_commands()
    }

    /// Lets the spawned commands run. It calls [`start`](Self::start) first, if that has not been done.
    pub fn start_commands(&mut self) -> Result<()> {
        self.start()?;
        self.tracer.start_commands()?;
        self.targets.commands_have_started();
        // Nothing waits for the front at this moment.
        self.progress.aggsize.get_or_init(default_aggsize);
        Ok(())
    }

    /// Starts the spawned commands, and delivers everything until a clause exits, the processes end or the session is stopped.
    pub fn run(&mut self, consumer: &mut dyn Consumer) -> Result<Ended> {
        // What `BEGIN` prints or runs comes before anything that a command does.
        self.start()?;
        self.sync(consumer)?;
        if self.progress.ended.is_none() {
            self.start_commands()?;
        }
        self.wait(consumer)
    }

    /// Delivers everything for `time`, or until [`Stopper::wake`] is called. If tracing ends first, it says how.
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
        self.results.report(consumer)?;
        Ok(consumer.idle()?)
    }

    /// Writes out all that has been gathered, and goes on tracing. It delivers the records that `bufpolicy=ring` or `fill`
    /// has kept, which empties that buffer, and then calls [`Consumer::checkpoint`]. After the end it does nothing.
    pub fn checkpoint(&mut self, consumer: &mut dyn Consumer) -> Result<()> {
        self.sync(consumer)?;
        if self.progress.ended.is_some() {
            return Ok(());
        }
        let (results, mut run) = self.parts();
        Ok(results.checkpoint(&mut run, consumer)?)
    }

    /// Writes the results that have been delivered so far to a file, which is replaced: every aggregation, and the records
    /// that are still in memory (see [`Options::keep_records`]). Gives what the user should be told about the file.
    pub fn write(&mut self, format: Format, path: &Path) -> Result<Vec<String>> {
        let outline = self.outline(&self.clauses);
        let misfit = |why| Error::Input(format!("the format of {} does not fit these results: {why}", path.display()));
        let mut notes = outline.check(format).map_err(misfit)?;
        let (results, mut run) = self.parts();
        let written = Output::create(path).and_then(|out| {
            let consumer = &mut *format.consumer(out, &outline);
            let older = if format.shows_records() { results.copy_records(&mut run, consumer)? } else { 0 };
            results.copy_totals(run.style(), consumer).map(|()| older)
        });
        let older = written.map_err(|error| Error::Input(format!("cannot write {}: {error}", path.display())))?;
        notes.extend(
            (older > 0).then(|| format!("the oldest {older} records are no longer kept; raise bufsize to keep more")),
        );
        Ok(notes)
    }

    fn parts(&mut self) -> (&mut Results, LiveRun<'_>) {
        (
            &mut self.results,
            LiveRun { options: &mut self.options, tracer: &mut self.tracer, aggsize: &self.progress.aggsize },
        )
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
        if self.results.reports_due().is_some_and(|due| due <= Instant::now()) {
            self.results.report(consumer)?;
        }
        let mut event = self.tracer.next(Some(Duration::ZERO));
        if let Ok(None) = event {
            consumer.idle()?;
            let deadline = deadline.into_iter().chain(self.results.reports_due()).min();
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
        let progress = &mut self.progress;
        match &event {
            Event::Failed(why) => _ = progress.failure.get_or_insert(why.clone()),
            Event::Woken => progress.woken = true,
            Event::Synced => progress.syncing = false,
            &Event::Ended { exit } => progress.ended = Some(Ended { exit }),
            _ => {}
        }
        let (results, mut run) = self.parts();
        results.deliver(event, &mut run, consumer)?;
        let progress = &mut self.progress;
        progress.failure.take_if(|_| progress.ended.is_some()).map_or(Ok(()), |why| Err(Error::Tracing(why)))
    }
}

/// The parts of a session that a record's actions can reach.
struct LiveRun<'a> {
    options: &'a mut Options,
    tracer: &'a mut Tracer,
    aggsize: &'a OnceCell<Option<u64>>,
}

impl Run for LiveRun<'_> {
    fn style(&self) -> &Style {
        &self.options.style
    }

    fn buffers(&self) -> Buffers {
        let Options { buffers, keep_records, .. } = *self.options;
        let aggsize = buffers.aggsize.or_else(|| *self.aggsize.get_or_init(default_aggsize));
        Buffers { aggsize, keeps_history: keep_records, ..buffers }
    }

    fn set_option(&mut self, name: &str, value: Option<&str>) -> std::result::Result<(), String> {
        self.options.set_live(name, value).map_err(|error| error.to_string())
    }

    fn stop(&mut self) {
        self.tracer.stopper().stop();
    }

    fn thread_name(&mut self, tid: i32) -> Option<String> {
        Some(procfs::name(tid)).filter(|name| !name.is_empty())
    }

    fn symbolize(&mut self, address: u64) -> Option<Frame> {
        self.tracer.symbolize(address).ok()
    }
}
