//! The `json` format: one object to a line, each complete in itself. `docs/formats.md` describes them.

use std::io::{self, Write};

use hashbrown::HashMap;
use serde::Serialize;

use super::encoding::{self, Array, Typed, append, member};
use super::spelling;
use crate::events::ProbeInfo;
use crate::output::{Action, Bucket, Consumer, Fault, Firing, Measure, Message, Output, Snapshot, Table};

pub(super) struct Json {
    out: Output,
    /// Each probe as JSON, by id.
    probes: HashMap<u32, Vec<u8>>,
    /// The record's actions that are still to be written, with commas between them.
    actions: Vec<u8>,
    /// Whether the record has put out a line.
    is_written: bool,
    scratch: Vec<u8>,
}

/// An open end is `null`.
#[derive(Serialize)]
struct Bounds {
    low: Option<i64>,
    high: Option<i64>,
    count: i64,
}

impl From<Bucket> for Bounds {
    fn from(Bucket { low, high, count, .. }: Bucket) -> Bounds {
        Bounds { low: (low != i64::MIN).then_some(low), high: (high != i64::MAX).then_some(high), count }
    }
}

#[inline(always)]
fn open(out: &mut Vec<u8>, kind: &'static str) {
    out.extend_from_slice(b"{\"type\":\"");
    out.extend_from_slice(kind.as_bytes());
    out.push(b'"');
}

fn probe(probe: &ProbeInfo) -> Vec<u8> {
    let mut out = Vec::new();
    member(&mut out, "probe", probe);
    out
}

impl Json {
    pub fn new(out: Output) -> Json {
        Json { out, probes: HashMap::new(), actions: Vec::new(), is_written: false, scratch: Vec::new() }
    }

    fn close(&mut self) -> io::Result<()> {
        self.out.write_all(b"}\n")
    }

    fn record(&mut self, firing: &Firing) -> io::Result<()> {
        let out = &mut self.out.buffer;
        open(out, "record");
        member(out, "timestamp", &firing.timestamp);
        member(out, "cpu", &firing.cpu);
        member(out, "pid", &firing.pid);
        member(out, "tid", &firing.tid);
        out.extend_from_slice(self.probes.entry(firing.probe.id).or_insert_with(|| probe(firing.probe)));
        out.extend_from_slice(b",\"actions\":[");
        out.append(&mut self.actions);
        out.push(b']');
        self.is_written = true;
        self.close()
    }

    /// A line for each key of each aggregation. `timestamp` is that of the `printa`.
    fn table(&mut self, table: &Table, timestamp: Option<u64>) -> io::Result<()> {
        for (index, aggregation) in table.aggregations().enumerate() {
            let mut head = Vec::new();
            open(&mut head, "aggregation");
            timestamp.inspect(|timestamp| member(&mut head, "timestamp", timestamp));
            member(&mut head, "name", &aggregation.name);
            member(&mut head, "function", spelling::function(aggregation.function));
            member(&mut head, "key_names", &Array(|| aggregation.keys.iter().map(|key| &key.text)));
            for row in table.rows().filter(|row| row.entry(index).is_some()) {
                let out = &mut self.out.buffer;
                out.extend_from_slice(&head);
                member(out, "keys", &Array(|| row.keys().map(Typed)));
                match row.measure(index) {
                    Measure::Number(number) => member(out, "value", &number),
                    Measure::Distribution(distribution) => {
                        member(out, "count", &distribution.count());
                        member(out, "buckets", &Array(|| distribution.buckets().map(Bounds::from)));
                    }
                }
                self.close()?;
            }
        }
        Ok(())
    }

    fn error(&mut self, fault: &Fault, count: u64) {
        let out = &mut self.out.buffer;
        open(out, "error");
        member(out, "count", &count);
        member(out, "cause", &fault.cause());
        member(out, "location", &fault.location);
        out.extend(probe(&fault.probe));
    }
}

impl Consumer for Json {
    fn begin(&mut self, _: &Firing) -> io::Result<()> {
        self.is_written = false;
        Ok(())
    }

    fn action(&mut self, firing: &Firing, action: Action) -> io::Result<()> {
        let (kind, name) = match action {
            Action::Trace(_) => ("trace", "value"),
            Action::Tracemem(_) => ("tracemem", "value"),
            Action::Printf(_) => ("printf", "text"),
            Action::Print(_) => ("print", "text"),
            Action::Exit(_) => ("exit", "status"),
            Action::Printa(_) | Action::System(_) | Action::Freopen(_) | Action::Ftruncate => {
                if !self.actions.is_empty() {
                    self.record(firing)?;
                }
                self.is_written = true;
                return match action {
                    Action::Printa(printa) => self.table(printa.table, Some(firing.timestamp)),
                    _ => self.out.perform(&action),
                };
            }
        };
        let out = &mut self.actions;
        out.extend((!out.is_empty()).then_some(b','));
        open(out, kind);
        encoding::label(out, name);
        encoding::shown(out, &action, &mut self.scratch);
        match action {
            Action::Printf(printf) => member(out, "values", &Array(|| printf.values().map(Typed))),
            Action::Exit(status) => append(out, &status),
            _ => {}
        }
        out.push(b'}');
        Ok(())
    }

    fn end(&mut self, firing: &Firing) -> io::Result<()> {
        if self.is_written && self.actions.is_empty() { Ok(()) } else { self.record(firing) }
    }

    fn message(&mut self, message: Message) -> io::Result<()> {
        let out = &mut self.out.buffer;
        match &message {
            Message::Error(fault) => self.error(fault, 1),
            Message::Repeated { fault, count } => self.error(fault, *count),
            Message::Lost { what, count } => {
                open(out, "drop");
                member(out, "kind", spelling::loss(*what));
                member(out, "count", count);
            }
            &Message::ProcessExited { pid, status } => {
                open(out, "exited");
                member(out, "pid", &pid);
                match libc::WIFSIGNALED(status) {
                    true => member(out, "signal", &libc::WTERMSIG(status)),
                    false => member(out, "status", &libc::WEXITSTATUS(status)),
                }
            }
            Message::Notice(_) => open(out, "notice"),
        }
        member(&mut self.out.buffer, "message", &message.to_string());
        self.close()?;
        self.out.say(message)
    }

    fn idle(&mut self) -> io::Result<()> {
        self.out.flush()
    }

    fn finish(&mut self, results: Snapshot) -> io::Result<()> {
        results.unprinted().try_for_each(|table| self.table(&table, None))?;
        self.out.flush()
    }
}
