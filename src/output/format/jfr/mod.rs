//! The `jfr` format: a file of the JDK's Flight Recorder.
//!
//! A chunk is written whenever it is full or a second old, so memory stays flat and a killed run leaves a file that opens.

mod chunk;
mod constants;
mod metadata;
mod names;
mod recorder;
mod wire;

use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use hashbrown::HashMap;

use self::chunk::Cell;
use self::metadata::Field;
use self::recorder::{Recorded, Recorder};
use super::aside::Aside;
use super::timeline::Timeline;
use crate::output::escape::printable;
use crate::output::{Action, Consumer, Firing, Message, Output, RunStart, Snapshot, Track, Value};

const CHUNK_BYTES: usize = 2 << 20;
const CHUNK_TIME: Duration = Duration::from_secs(1);

pub(super) struct Jfr {
    recorder: Recorder,
    aside: Aside,
    timeline: Timeline<Recorded>,
    /// The fields of each action, by the ids of the clause and the fields.
    fields: HashMap<(u32, u32), Vec<Rc<Field>>>,
    /// The field for the text of a `printf`, `print` or `tracemem`.
    text_field: Rc<Field>,
    /// The time of the last record, and what that was when the last chunk was due.
    latest: Option<u64>,
    latest_when_due: Option<u64>,
    /// When a chunk was last written, or was due and had nothing in it.
    written: Option<Instant>,
}

impl Jfr {
    pub fn new(out: Output) -> Jfr {
        Jfr {
            recorder: Recorder::new(out),
            aside: Aside::new(),
            timeline: Timeline::default(),
            fields: HashMap::new(),
            text_field: Rc::new(names::text_field("text")),
            latest: None,
            latest_when_due: None,
            written: None,
        }
    }

    /// Writes a chunk with the firings before `timestamp`.
    fn write(&mut self, timestamp: u64) -> io::Result<()> {
        self.timeline.settle(timestamp, &mut |thread, event| self.recorder.event(thread, event));
        self.written = Some(Instant::now());
        self.recorder.write_chunk()
    }
}

/// `jfr print` shows strings as they are, so control characters are escaped here.
fn cell(value: Value) -> Cell {
    match value {
        Value::Integer(integer) => Cell::Integer(integer.get() as u64),
        Value::Float(float) => Cell::Double(float),
        Value::String(text) => Cell::Text(printable(text)),
        Value::Stack(frames) => Cell::Stack(frames.into()),
        Value::Bytes(_) | Value::Symbol(_) => Cell::Text(printable(value.to_string())),
    }
}

impl Consumer for Jfr {
    fn run_starts(&mut self, start: &RunStart) -> io::Result<()> {
        self.timeline.finish(&mut |thread, event| self.recorder.event(thread, event));
        self.recorder.start_run(start);
        self.fields.clear();
        self.latest = Some(start.timestamp);
        Ok(())
    }

    fn thread(&mut self, pid: i32, tid: i32, name: &str) -> io::Result<()> {
        self.recorder.threads.insert(Track::of_thread(pid, tid), printable(name));
        Ok(())
    }

    fn begin(&mut self, firing: &Firing) -> io::Result<()> {
        if self.recorder.chunk.size() >= CHUNK_BYTES {
            self.write(self.latest.unwrap_or(0))?;
        }
        self.latest = Some(firing.timestamp);
        self.recorder.note_probe(firing.probe);
        self.timeline.begin(firing, &mut |thread, event| self.recorder.event(thread, event));
        Ok(())
    }

    fn action(&mut self, firing: &Firing, action: Action) -> io::Result<()> {
        let (values, text) = match action {
            Action::Trace(value) => (vec![value], None),
            Action::Printf(printf) => (printf.values().collect(), Some(printable(printf.to_bytes().trim_ascii_end()))),
            Action::Print(object) => (Vec::new(), Some(object.to_text())),
            Action::Tracemem(bytes) => (Vec::new(), Some(Value::Bytes(bytes).to_string())),
            _ => return self.aside.action(firing, action),
        };
        let describe = || firing.fields.all.iter().map(names::field).map(Rc::new).collect();
        let fields = self.fields.entry((firing.clause, firing.fields.id)).or_insert_with(describe);
        let Recorded { stack, cells } = self.timeline.recorded(firing);
        for (field, value) in fields.iter().zip(values) {
            match cell(value) {
                Cell::Stack(frames) if stack.is_none() => *stack = Some(frames),
                cell => cells.push((field.clone(), cell)),
            }
        }
        cells.extend(text.map(|text| (self.text_field.clone(), Cell::Text(text))));
        Ok(())
    }

    fn message(&mut self, message: Message) -> io::Result<()> {
        if matches!(message, Message::Error(_) | Message::Repeated { .. } | Message::Lost { .. }) {
            self.recorder.message(self.latest.unwrap_or_else(|| RunStart::now().timestamp), &message.to_string());
        }
        self.aside.message(message)
    }

    fn idle(&mut self) -> io::Result<()> {
        if self.written.is_none_or(|written| written.elapsed() >= CHUNK_TIME) {
            // More clauses may still add to the very last firing, unless a whole period has passed since.
            let is_quiet = std::mem::replace(&mut self.latest_when_due, self.latest) == self.latest;
            self.write(self.latest.filter(|_| !is_quiet).unwrap_or(u64::MAX))?;
        }
        self.aside.idle()
    }

    fn checkpoint(&mut self, results: Snapshot) -> io::Result<()> {
        self.write(u64::MAX)?;
        self.aside.finish(results, |_| false)
    }

    fn finish(&mut self, results: Snapshot) -> io::Result<()> {
        self.timeline.finish(&mut |thread, event| self.recorder.event(thread, event));
        self.checkpoint(results)
    }
}
