//! Turns instants and slices into events, and writes each chunk when it is due.

use std::io::{self, Write};
use std::rc::Rc;

use hashbrown::HashMap;

use super::chunk::{Cell, Chunk, Head};
use super::metadata::{Field, Type};
use super::names;
use crate::events::{Frame, ProbeInfo};
use crate::output::escape::printable;
use crate::output::format::slices::{Event, Moment};
use crate::output::{Output, RunStart, Track};

/// What all the clauses recorded in one firing.
#[derive(Default)]
pub(super) struct Recorded {
    /// The first stack, which becomes the event's own.
    pub stack: Option<Vec<Frame>>,
    pub cells: Vec<(Rc<Field>, Cell)>,
}

struct Probe {
    info: ProbeInfo,
    description: String,
    /// The indices of the types of its instants and of its slices, once there has been one.
    types: [Option<usize>; 2],
}

pub(super) struct Recorder {
    out: Output,
    pub chunk: Chunk,
    pub start: RunStart<'static>,
    pub threads: HashMap<Track, String>,
    probes: HashMap<u32, Probe>,
    /// The time of the first chunk and the number of types that were known when it was last written.
    index: Option<(u64, usize)>,
    probe_field: Field,
}

impl Recorder {
    pub fn new(out: Output) -> Recorder {
        let (chunk, threads, probes) = Default::default();
        Recorder {
            out,
            chunk,
            start: RunStart::now(),
            threads,
            probes,
            index: None,
            probe_field: names::text_field("probe"),
        }
    }

    pub fn start_run(&mut self, &RunStart { timestamp, walltimestamp, .. }: &RunStart) {
        self.start = RunStart { timestamp, walltimestamp, aggregations: &[] };
        self.threads.clear();
        self.probes.clear();
    }

    pub fn note_probe(&mut self, probe @ ProbeInfo { provider, module, function, name, .. }: &ProbeInfo) {
        self.probes.entry(probe.id).or_insert_with(|| Probe {
            info: probe.clone(),
            description: printable(format!("{provider}:{module}:{function}:{name}")),
            types: [None; 2],
        });
    }

    fn time(&self, timestamp: u64) -> u64 {
        self.start.walltimestamp.wrapping_add(timestamp.wrapping_sub(self.start.timestamp))
    }

    pub fn event(&mut self, track: Track, event: Event<Recorded>) {
        let (start, end) = match event {
            Event::Instant(moment) => (moment, None),
            Event::Nested(start, end) | Event::Overlapping(start, end) => (start, Some(end)),
        };
        let time = self.time(start.timestamp);
        let duration = end.as_ref().map_or(0, |end| end.timestamp.saturating_sub(start.timestamp));
        let (Moment { probe, recorded: first, .. }, is_slice) = (start, end.is_some());
        let (chunk, last) = (&mut self.chunk, end.map(|end| end.recorded).unwrap_or_default());
        let thread = match self.threads.get(&track) {
            Some(name) => chunk.constants.thread(track.id, name),
            None => chunk.constants.thread(track.id, &track.to_string()),
        };
        let stack = first.stack.as_ref().or(last.stack.as_ref()).map_or(0, |frames| chunk.constants.stack(frames));
        let head = Head { time, duration, thread, stack };

        let Probe { info, description, types } = self.probes.get_mut(&probe).expect("a record has named the probe");
        let is_wall = info.name.starts_with("wall-");
        if stack != 0 && info.provider == "profile" && (is_wall || info.name.starts_with("profile-")) {
            // A sample of wall time does not say whether its thread was running.
            chunk.sample(head, if is_wall { "STATE_UNKNOWN" } else { "STATE_RUNNABLE" });
            if first.cells.is_empty() {
                return;
            }
        }
        let of = *types[usize::from(is_slice)].get_or_insert_with(|| {
            let (name, label) = names::event(info, is_slice);
            chunk.event_type(&name, &printable(label), &printable(names::provider(info)))
        });
        let description = Cell::Pooled(chunk.constants.text(Type::String, description));
        let mut cells = vec![(chunk.field(of, &self.probe_field, |_| false), description)];
        let stack_field = || Rc::new(Field { name: "stack".into(), of: Type::StackTrace, is_unsigned: false });
        let last_stack = first.stack.and(last.stack).map(|frames| (stack_field(), Cell::Stack(frames)));
        let at_end =
            |(field, cell): (Rc<Field>, _)| (Rc::new(Field { name: format!("end_{}", field.name), ..*field }), cell);
        for (field, cell) in first.cells.into_iter().chain(last.cells.into_iter().chain(last_stack).map(at_end)) {
            let position = chunk.field(of, &field, |position| cells.iter().any(|cell| cell.0 == position));
            cells.push((position, cell));
        }
        chunk.event(of, head, &cells);
    }

    /// Adds an event that says what is missing from the recording.
    pub fn message(&mut self, timestamp: u64, text: &str) {
        let of = self.chunk.event_type("rdtrace.Message", "Error or drop", "tracer");
        let position = self.chunk.field(of, &names::text_field("message"), |_| false);
        let head = Head { time: self.time(timestamp), duration: 0, thread: 0, stack: 0 };
        self.chunk.event(of, head, &[(position, Cell::Text(printable(text)))]);
    }

    /// Writes the chunk in one piece, if it has any event.
    ///
    /// A file starts with a chunk that has no event. It makes the file valid from the start, and it declares the types of
    /// all the others, because `jfr view` looks for types in the first chunk alone.
    pub fn write_chunk(&mut self) -> io::Result<()> {
        let time = self.index.map(|(time, _)| time).or(self.chunk.start()).unwrap_or(self.start.walltimestamp);
        let bytes = if self.chunk.is_empty() { Vec::new() } else { self.chunk.take() };
        match self.index.replace((time, self.chunk.type_count())) {
            None => self.out.write_all(&self.chunk.index(time))?,
            Some((_, known)) if known < self.chunk.type_count() => self.out.overwrite_start(&self.chunk.index(time))?,
            Some(_) => {}
        }
        self.out.write_all(&bytes)?;
        self.out.flush()
    }
}
