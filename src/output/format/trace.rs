//! The `trace` format: Trace Event JSON, for Perfetto. Each event is written as soon as it is complete.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::Duration;

use hashbrown::HashMap;
use nix::time::ClockId;

use super::aside::Aside;
use super::encoding::{self, Lossy, member};
use super::slices::{Event, Moment, Role, Thread};
use crate::events::ProbeInfo;
use crate::output::{Action, Consumer, Firing, Mark, Message, Output, Snapshot, Value};

/// The last words of the names of probes that open a slice, and of those that close it.
const OPENING: [&str; 3] = ["entry", "begin", "start"];
const CLOSING: [&str; 3] = ["return", "end", "done"];
/// How much of a recorded text goes into a name.
const LABEL_BYTES: usize = 200;

struct Probe {
    role: Role,
    provider: String,
    /// What its instants are called, and its slices.
    instant: String,
    slice: String,
    /// Whether a recorded text helps to tell its events apart. A function has a name of its own.
    takes_label: bool,
}

#[derive(Default)]
struct Track {
    thread: Thread,
    /// The last firing, to which later clauses may still add, and its last record.
    last: Option<(Moment, Mark)>,
}

/// Writes events.
struct Writer {
    out: Output,
    probes: HashMap<u32, Probe>,
    events: u64,
    name: Vec<u8>,
}

pub(super) struct Trace {
    writer: Writer,
    aside: Aside,
    pairs: HashMap<[String; 3], u32>,
    tracks: BTreeMap<(i32, i32), Track>,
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
    fn head(&mut self, phase: &str, timestamp: u64, (pid, tid): (i32, i32), named: &Moment) {
        self.open(phase, timestamp);
        let (out, probe) = (&mut self.out.buffer, &self.probes[&named.probe]);
        member(out, "pid", &pid);
        member(out, "tid", &tid);
        member(out, "cat", &probe.provider);
        self.name.clear();
        self.name.extend_from_slice(if phase == "i" { &probe.instant } else { &probe.slice }.as_bytes());
        if probe.takes_label && !named.label.is_empty() {
            self.name.extend_from_slice(b": ");
            self.name.extend_from_slice(&named.label);
        }
        member(out, "name", &Lossy(&self.name));
    }

    fn close(&mut self, arguments: &[(&str, &Moment)]) {
        let out = &mut self.out.buffer;
        out.extend_from_slice(b",\"args\":{");
        for (index, (name, moment)) in arguments.iter().filter(|(_, moment)| !moment.values.is_empty()).enumerate() {
            let parts = [if index == 0 { &b"\""[..] } else { b",\"" }, name.as_bytes(), b"\":[", &moment.values, b"]"];
            parts.iter().for_each(|part| out.extend_from_slice(part));
        }
        out.extend_from_slice(b"}}");
    }

    fn event(&mut self, thread: (i32, i32), event: Event) {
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
        let writer = Writer { out, probes: HashMap::new(), events: 0, name: Vec::new() };
        Trace {
            writer,
            aside: Aside::new(),
            pairs: HashMap::new(),
            tracks: BTreeMap::new(),
            latest: None,
            scratch: Vec::new(),
        }
    }
}

fn describe(
    ProbeInfo { provider, module, function, name, .. }: &ProbeInfo,
    pairs: &mut HashMap<[String; 3], u32>,
) -> Probe {
    let (stem, word) = name.rsplit_once(['-', '_']).unwrap_or(("", name));
    // `entry` and `return` belong to a function. The two ends of `gc-begin` and `gc-end` may be in different ones.
    let is_function = stem.is_empty() && !function.is_empty();
    let key = match is_function {
        true => [provider.clone(), module.clone(), function.clone()],
        false => [provider.clone(), String::new(), stem.into()],
    };
    let next = pairs.len() as u32;
    let pair = *pairs.entry(key).or_insert(next);
    let role = match word {
        _ if OPENING.contains(&word) => Role::Opens { pair, is_call: word == "entry" },
        _ if CLOSING.contains(&word) => Role::Closes { pair },
        _ => Role::Marks,
    };
    let takes_label = !is_function || role == Role::Marks;
    let instant = if takes_label { name.clone() } else { format!("{function}:{name}") };
    let slice = [stem, function, provider].into_iter().find(|name| !name.is_empty()).unwrap_or_default().into();
    Probe { role, provider: provider.clone(), instant, slice, takes_label }
}

impl Consumer for Trace {
    fn begin(&mut self, firing: &Firing) -> io::Result<()> {
        let &Firing { probe, timestamp, pid, tid, .. } = firing;
        let role = self.writer.probes.entry(probe.id).or_insert_with(|| describe(probe, &mut self.pairs)).role;
        let track = self.tracks.entry((pid, tid)).or_default();
        self.latest = Some(timestamp);
        match &mut track.last {
            Some((_, last)) if last.goes_on_with(firing.mark()) => *last = firing.mark(),
            last => {
                // Room for most records, so that it does not grow a few bytes at a time.
                let values = Vec::with_capacity(120);
                let moment = Moment { probe: probe.id, role, timestamp, label: Vec::new(), values };
                if let Some((previous, _)) = last.replace((moment, firing.mark())) {
                    track.thread.take(previous, &mut |event| self.writer.event((pid, tid), event));
                }
            }
        }
        self.writer.out.spill()
    }

    fn action(&mut self, firing: &Firing, action: Action) -> io::Result<()> {
        let last = self.tracks.get_mut(&(firing.pid, firing.tid)).and_then(|track| track.last.as_mut());
        let (Moment { label, values, .. }, _) = last.expect("`begin` has started a moment");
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
            let now = || ClockId::CLOCK_MONOTONIC.now().map_or(0, |now| Duration::from(now).as_nanos() as u64);
            self.writer.open("i", self.latest.unwrap_or_else(now));
            let out = &mut self.writer.out.buffer;
            out.extend_from_slice(br#","pid":0,"tid":0,"s":"g","cat":"rdtrace""#);
            member(out, "name", &message.to_string());
            out.push(b'}');
        }
        self.aside.message(message)
    }

    fn idle(&mut self) -> io::Result<()> {
        self.writer.out.flush()?;
        self.aside.idle()
    }

    fn finish(&mut self, results: Snapshot) -> io::Result<()> {
        for (id, Track { mut thread, last }) in std::mem::take(&mut self.tracks) {
            let mut emit = |event| self.writer.event(id, event);
            last.into_iter().for_each(|(moment, _)| thread.take(moment, &mut emit));
            thread.finish(&mut emit);
            self.writer.out.spill()?;
        }
        self.writer.out.write_all(b"\n]}\n")?;
        self.writer.out.flush()?;
        self.aside.finish(results, None)
    }
}
