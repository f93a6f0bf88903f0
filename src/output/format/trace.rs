//! The `trace` format: Trace Event JSON, for Perfetto. Each event is written as soon as it is complete.

use std::io::{self, Write};

use hashbrown::HashMap;

use super::aside::Aside;
use super::encoding::{self, Lossy, member};
use super::slices::{self, Event};
use super::timeline::{Pairing, Timeline};
use crate::events::ProbeInfo;
use crate::output::{Action, Consumer, Firing, Message, Output, RunStart, Snapshot, Track, Value};

/// How much of a recorded text goes into a name.
const LABEL_BYTES: usize = 200;

/// What closes the list of events, and the document.
const ENDING: &[u8] = b"\n]}\n";

/// The names of a probe's events.
struct Probe {
    provider: String,
    /// What its instants are called, and its slices.
    instant: String,
    slice: String,
    /// Whether a recorded text helps to tell its events apart. A function has a name of its own.
    takes_label: bool,
}

#[derive(Default)]
struct Recorded {
    /// The first text that was recorded.
    label: Vec<u8>,
    /// The recorded values as JSON, with commas between them.
    values: Vec<u8>,
}

type Moment = slices::Moment<Recorded>;

/// Writes events.
struct Writer {
    out: Output,
    probes: HashMap<u32, Probe>,
    events: u64,
    /// The task whose track was given its name last. Naming one again does no harm, and there may be millions.
    last_named: Option<Track>,
    name: Vec<u8>,
}

pub(super) struct Trace {
    writer: Writer,
    aside: Aside,
    timeline: Timeline<Recorded>,
    /// The time of the last record, if there has been one.
    latest: Option<u64>,
    scratch: Vec<u8>,
}

fn microseconds(out: &mut Vec<u8>, name: &str, nanoseconds: u64) {
    member(out, name, &(nanoseconds / 1000));
    out.push(b'.');
    out.extend([100, 10, 1].map(|unit| b'0' + (nanoseconds / unit % 10) as u8));
}

impl Writer {
    fn open(&mut self, phase: &str, timestamp: u64) {
        let out = &mut self.out.buffer;
        out.extend_from_slice(if self.events == 0 { b"\n{\"ph\":" } else { b",\n{\"ph\":" });
        encoding::append(out, phase);
        microseconds(out, "ts", timestamp);
        self.events += 1;
    }

    /// The members that every event of a thread has. It is named after `named`.
    fn head(&mut self, phase: &str, timestamp: u64, Track { pid, id: tid }: Track, named: &Moment) {
        self.open(phase, timestamp);
        let (out, probe) = (&mut self.out.buffer, &self.probes[&named.probe]);
        member(out, "pid", &pid);
        member(out, "tid", &tid);
        member(out, "cat", &probe.provider);
        self.name.clear();
        self.name.extend_from_slice(if phase == "i" { &probe.instant } else { &probe.slice }.as_bytes());
        if probe.takes_label && !named.recorded.label.is_empty() {
            self.name.extend_from_slice(b": ");
            self.name.extend_from_slice(&named.recorded.label);
        }
        member(out, "name", &Lossy(&self.name));
    }

    fn close(&mut self, arguments: &[(&str, &Moment)]) {
        let out = &mut self.out.buffer;
        // speedscope would show empty arguments as a part of the name.
        if arguments.iter().all(|(_, moment)| moment.recorded.values.is_empty()) {
            return out.push(b'}');
        }
        out.extend_from_slice(b",\"args\":{");
        for (index, (name, moment)) in
            arguments.iter().filter(|(_, moment)| !moment.recorded.values.is_empty()).enumerate()
        {
            let parts =
                [if index == 0 { &b"\""[..] } else { b",\"" }, name.as_bytes(), b"\":[", &moment.recorded.values, b"]"];
            parts.iter().for_each(|part| out.extend_from_slice(part));
        }
        out.extend_from_slice(b"}}");
    }

    fn event(&mut self, thread: Track, event: Event<Recorded>) {
        if thread.task().is_some() && self.last_named.replace(thread) != Some(thread) {
            self.open("M", 0);
            let (pid, tid) = (thread.pid, thread.id);
            let _ = write!(
                self.out.buffer,
                r#","pid":{pid},"tid":{tid},"name":"thread_name","args":{{"name":"{thread}"}}}}"#
            );
        }
        match event {
            Event::Instant(moment) => {
                self.head("i", moment.timestamp, thread, &moment);
                self.out.buffer.extend_from_slice(br#","s":"t""#);
                self.close(&[("values", &moment)]);
            }
            Event::Nested(start, end) => {
                self.head("X", start.timestamp, thread, &start);
                microseconds(&mut self.out.buffer, "dur", end.timestamp.saturating_sub(start.timestamp));
                self.close(&[("begin", &start), ("end", &end)]);
            }
            Event::Overlapping(start, end) => {
                let id = self.events;
                for (phase, name, moment) in [("b", "begin", &start), ("e", "end", &end)] {
                    self.head(phase, moment.timestamp, thread, &start);
                    member(&mut self.out.buffer, "id", &id);
                    self.close(&[(name, moment)]);
                }
            }
        }
    }
}

impl Trace {
    pub fn new(mut out: Output) -> Trace {
        out.buffer.extend_from_slice(b"{\"displayTimeUnit\":\"ns\",\"traceEvents\":[");
        out.keep_ending(ENDING);
        let writer = Writer { out, probes: HashMap::new(), events: 0, last_named: None, name: Vec::new() };
        Trace { writer, aside: Aside::new(), timeline: Timeline::default(), latest: None, scratch: Vec::new() }
    }
}

fn describe(probe @ ProbeInfo { provider, function, name, .. }: &ProbeInfo) -> Probe {
    let Pairing { stem, is_function, is_end } = Pairing::of(probe);
    let takes_label = !is_function || !is_end;
    let instant = if takes_label { name.clone() } else { format!("{function}:{name}") };
    let slice = [stem, function, provider].into_iter().find(|name| !name.is_empty()).unwrap_or_default().into();
    Probe { provider: provider.clone(), instant, slice, takes_label }
}

impl Consumer for Trace {
    fn run_starts(&mut self, start: &RunStart) -> io::Result<()> {
        self.timeline.finish(&mut |thread, event| self.writer.event(thread, event));
        self.writer.probes.clear();
        self.latest = Some(start.timestamp);
        Ok(())
    }

    fn begin(&mut self, firing: &Firing) -> io::Result<()> {
        self.writer.probes.entry(firing.probe.id).or_insert_with(|| describe(firing.probe));
        self.latest = Some(firing.timestamp);
        self.timeline.begin(firing, &mut |thread, event| self.writer.event(thread, event));
        self.writer.out.spill()
    }

    fn action(&mut self, firing: &Firing, action: Action) -> io::Result<()> {
        let Recorded { label, values } = self.timeline.recorded(firing);
        // This is room for most records, so that it does not grow a few bytes at a time.
        values.reserve(120);
        let length = values.len();
        values.extend((length > 0).then_some(b','));
        if !encoding::shown(values, &action, &mut self.scratch) {
            values.truncate(length);
            return self.aside.action(firing, action);
        }
        let text = match action {
            Action::Trace(Value::String(text)) => text,
            Action::Printf(_) => self.scratch.trim_ascii(),
            _ => &[],
        };
        if label.is_empty() {
            let is_boundary = |&at: &usize| text.get(at).is_none_or(|byte| byte & 0xc0 != 0x80);
            label.extend_from_slice(&text[..(0..=text.len().min(LABEL_BYTES)).rfind(is_boundary).unwrap_or(0)]);
        }
        Ok(())
    }

    /// An error or a drop is marked across all threads, as slices near it may have lost an end.
    fn message(&mut self, message: Message) -> io::Result<()> {
        if matches!(message, Message::Error(_) | Message::Repeated { .. } | Message::Lost { .. }) {
            self.writer.open("i", self.latest.unwrap_or_else(|| RunStart::now().timestamp));
            let out = &mut self.writer.out.buffer;
            out.extend_from_slice(br#","pid":0,"tid":0,"s":"g","cat":"rdtrace""#);
            member(out, "name", &message.to_string());
            out.push(b'}');
        }
        self.aside.message(message)
    }

    fn idle(&mut self) -> io::Result<()> {
        self.timeline.settle(self.latest.unwrap_or(0), &mut |thread, event| self.writer.event(thread, event));
        self.writer.out.flush()?;
        self.aside.idle()
    }

    fn checkpoint(&mut self, results: Snapshot) -> io::Result<()> {
        self.timeline.settle(u64::MAX, &mut |thread, event| self.writer.event(thread, event));
        self.writer.out.flush()?;
        self.aside.finish(results, |_| false)
    }

    fn finish(&mut self, results: Snapshot) -> io::Result<()> {
        self.timeline.finish(&mut |thread, event| self.writer.event(thread, event));
        self.writer.out.keep_ending(b"");
        self.writer.out.write_all(ENDING)?;
        self.checkpoint(results)
    }
}
