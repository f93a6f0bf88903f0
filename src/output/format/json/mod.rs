//! The `json` format: one object to a line. `docs/formats.md` describes them.
//!
//! The lines hold all that it takes to give the run again in any format, which is what `replay` does with them.

pub mod parts;
mod tables;

use std::io::{self, Write};

use hashbrown::HashMap;

use self::parts::{Cause, Definition, VERSION};
use self::tables::Revisions;
use super::encoding::{self, Array, Lossy, Typed, append, member, open};
use super::{Outline, spelling};
use crate::events::{Frame, ProbeInfo};
use crate::output::{
    Action, Consumer, Fault, Fields, Firing, Message, Output, Printa, RunStart, Snapshot, Style, Value,
};

pub(super) struct Json {
    out: Output,
    /// The version line, without its closing brace.
    version: Vec<u8>,
    /// Whether the version line is still to be written, and whether any has been.
    needs_version: bool,
    has_started: bool,
    /// The options as a reader knows them.
    style: Style,
    /// Each probe as JSON, by id.
    probes: HashMap<u32, Vec<u8>>,
    /// Each action's fields as JSON, by the ids of the clause and the fields.
    fields: HashMap<(u32, u32), Vec<u8>>,
    revisions: Revisions,
    /// The record's actions that are still to be written, with commas between them.
    actions: Vec<u8>,
    /// Whether the record has put out a line.
    is_written: bool,
    scratch: Vec<u8>,
}

fn probe(probe: &ProbeInfo) -> Vec<u8> {
    let mut out = Vec::new();
    member(&mut out, "probe", probe);
    out
}

fn fields(fields: Fields) -> Vec<u8> {
    let mut out = Vec::new();
    member(&mut out, "fields", &Array(|| fields.all.iter().map(|key| (&key.text, parts::type_name(key.repr)))));
    out
}

fn version(start: &RunStart) -> Vec<u8> {
    let mut out = Vec::new();
    open(&mut out, "version");
    member(&mut out, "version", &VERSION);
    member(&mut out, "rdtrace", env!("CARGO_PKG_VERSION"));
    member(&mut out, "timestamp", &start.timestamp);
    member(&mut out, "walltimestamp", &start.walltimestamp);
    member(&mut out, "aggregations", &Array(|| start.aggregations.iter().map(Definition::from)));
    out
}

impl Json {
    pub fn new(out: Output, outline: &Outline) -> Json {
        Json {
            out,
            version: version(&RunStart { aggregations: &outline.aggregations, ..RunStart::now() }),
            needs_version: true,
            has_started: false,
            style: Style::default(),
            probes: HashMap::new(),
            fields: HashMap::new(),
            revisions: Revisions::default(),
            actions: Vec::new(),
            is_written: false,
            scratch: Vec::new(),
        }
    }

    /// Writes the version line if it is due. Any but the first says that its aggregations continue the earlier ones.
    #[inline(always)]
    fn introduce(&mut self) {
        if std::mem::take(&mut self.needs_version) {
            let is_later = std::mem::replace(&mut self.has_started, true);
            self.out.buffer.extend_from_slice(&self.version);
            self.out.buffer.extend_from_slice(if is_later { b",\"continues\":true}\n" } else { b"}\n" });
            (self.style, self.revisions) = Default::default();
        }
    }

    /// Starts a line that is shown according to `style`, after a line with those options if they have changed.
    #[inline(always)]
    fn open(&mut self, kind: &str, style: &Style) {
        self.introduce();
        let out = &mut self.out.buffer;
        if self.style != *style {
            self.style = *style;
            open(out, "options");
            member(out, "options", style);
            out.extend_from_slice(b"}\n");
        }
        open(out, kind);
    }

    fn close(&mut self) -> io::Result<()> {
        self.out.write_all(b"}\n")
    }

    /// Starts a line that holds a record or a part of one.
    #[inline(always)]
    fn open_firing(&mut self, kind: &str, firing: &Firing) {
        self.open(kind, firing.style);
        let out = &mut self.out.buffer;
        member(out, "timestamp", &firing.timestamp);
        member(out, "cpu", &firing.cpu);
        member(out, "pid", &firing.pid);
        member(out, "tid", &firing.tid);
        out.extend_from_slice(self.probes.entry(firing.probe.id).or_insert_with(|| probe(firing.probe)));
        firing.task.inspect(|task| member(out, "task", task));
        member(out, "clause", &firing.clause);
        if std::mem::replace(&mut self.is_written, true) {
            member(out, "continues", &true);
        }
        if firing.goes_on {
            member(out, "more_clauses", &true);
        }
        if firing.style.rawbytes {
            member(out, "strsize", &firing.strsize);
        }
    }

    fn record(&mut self, firing: &Firing) -> io::Result<()> {
        self.open_firing("record", firing);
        let out = &mut self.out.buffer;
        out.extend_from_slice(b",\"actions\":[");
        out.append(&mut self.actions);
        out.push(b']');
        self.close()
    }

    fn printa(&mut self, firing: &Firing, Printa { table, format, .. }: Printa) -> io::Result<()> {
        self.open_firing("table", firing);
        let out = &mut self.out.buffer;
        member(out, "cause", &Cause::Printa);
        member(out, "aggregations", &Vec::from_iter(table.columns().iter().map(|it| self.revisions.column(it, false))));
        if let Some(format) = format {
            let text = parts::format_text(format);
            member(out, "format", &Lossy(&text));
            encoding::hex_member(out, || [Value::String(&text)].into_iter());
            if format.conversions().any(|conversion| conversion.letter == b'A') {
                let named = |(&address, frame): (&u64, &Frame)| (address, frame.to_string());
                member(out, "addresses", &Array(|| table.symbols().addresses.iter().map(named)));
            }
        }
        self.close()?;
        tables::rows(&mut self.out, table, "aggregation", Some(firing.timestamp))
    }

    /// Writes every aggregation. Those that the default format would not print now come last, as lines of type `total`.
    fn all(&mut self, results: Snapshot, cause: Cause, timestamp: Option<u64>) -> io::Result<()> {
        let columns: Vec<_> =
            results.aggregations.iter().map(|it| self.revisions.column(it, !results.is_due(it))).collect();
        self.open("table", results.style);
        member(&mut self.out.buffer, "cause", &cause);
        member(&mut self.out.buffer, "aggregations", &columns);
        self.close()?;
        results.unprinted().try_for_each(|table| tables::rows(&mut self.out, &table, "aggregation", timestamp))?;
        for (aggregation, column) in results.aggregations.iter().zip(columns) {
            if !results.is_due(aggregation) && column.rows.is_some() {
                tables::rows(&mut self.out, &results.unsorted(aggregation), "total", None)?;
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
    fn run_starts(&mut self, start: &RunStart) -> io::Result<()> {
        (self.version, self.needs_version) = (version(start), true);
        (self.probes, self.fields) = Default::default();
        Ok(())
    }

    fn thread(&mut self, pid: i32, tid: i32, name: &str) -> io::Result<()> {
        self.introduce();
        let out = &mut self.out.buffer;
        open(out, "thread");
        member(out, "pid", &pid);
        member(out, "tid", &tid);
        member(out, "name", name);
        self.close()
    }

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
                // Another file, or an emptied one, must say again what it holds.
                self.needs_version |= matches!(action, Action::Freopen(_) | Action::Ftruncate);
                return match action {
                    Action::Printa(printa) => self.printa(firing, printa),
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
            Action::Printf(printf) => {
                member(out, "values", &Array(|| printf.values().map(Typed)));
                encoding::hex_member(out, || printf.values().chain([Value::String(&self.scratch)]));
            }
            Action::Trace(value) => encoding::hex_member(out, || [value].into_iter()),
            Action::Exit(status) => append(out, &status),
            _ => {}
        }
        if matches!(action, Action::Trace(_) | Action::Printf(_)) && !firing.fields.all.is_empty() {
            let key = (firing.clause, firing.fields.id);
            out.extend_from_slice(self.fields.entry(key).or_insert_with(|| fields(firing.fields)));
        }
        out.push(b'}');
        Ok(())
    }

    fn end(&mut self, firing: &Firing) -> io::Result<()> {
        if self.is_written && self.actions.is_empty() { Ok(()) } else { self.record(firing) }
    }

    fn message(&mut self, message: Message) -> io::Result<()> {
        self.introduce();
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
        self.introduce();
        self.out.flush()
    }

    fn checkpoint(&mut self, results: Snapshot) -> io::Result<()> {
        self.all(results, Cause::Checkpoint, Some(RunStart::now().timestamp))?;
        self.out.flush()
    }

    fn finish(&mut self, results: Snapshot) -> io::Result<()> {
        self.all(results, Cause::End, None)?;
        self.out.write_all(b"{\"type\":\"end\"}\n")?;
        self.out.flush()
    }
}
