//! Where a prompt's answers, records and messages go.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};

use hashbrown::HashMap;
use rdtrace::format::{Output, Tables, Text, printable};
use rdtrace::{Action, Consumer, Error, Firing, Measure, Message, Result, Snapshot, Table, Value};

use super::screen::Screen;
use super::words;

/// Refuses a format that would make no sense between prompts.
pub fn check_format(name: Option<&str>) -> Result<()> {
    match name {
        None | Some("table" | "text") => Ok(()),
        Some(name) => {
            let remedy = if name == "json" { "start rdtrace with -o FILE" } else { "run a script with -n or -s" };
            Err(Error::Option(format!("the prompt shows `table` or `text`; for `{name}`, {remedy}")))
        }
    }
}

enum View {
    Tables(Tables),
    Text(Text),
}

impl View {
    fn consumer(&mut self) -> &mut dyn Consumer {
        match self {
            View::Tables(tables) => tables,
            View::Text(text) => text,
        }
    }

    fn output(&mut self) -> &mut Output {
        match self {
            View::Tables(tables) => tables.output(),
            View::Text(text) => text.output(),
        }
    }
}

pub struct Printer {
    view: View,
    screen: Screen,
    /// From `-o`.
    file: Option<Box<dyn Consumer>>,
    /// The ids of the numbered clauses, in order. Any other is an expression.
    numbered: Vec<u32>,
    /// What each aggregation held when it was last shown.
    shown: HashMap<String, u64>,
    pub has_failed_expression: bool,
}

/// A table's name, and a hash of its rows.
fn fingerprint(table: &Table) -> (String, u64) {
    let mut hasher = DefaultHasher::new();
    for row in table.rows() {
        row.keys().for_each(|key| key.to_string().hash(&mut hasher));
        match row.measure(0) {
            Measure::Number(number) => number.hash(&mut hasher),
            Measure::Distribution(it) => it.buckets().for_each(|bucket| (bucket.value, bucket.count).hash(&mut hasher)),
        }
    }
    (table.aggregations().map(|aggregation| &*aggregation.name).collect(), hasher.finish())
}

impl Printer {
    pub fn new(screen: Screen, file: Option<Box<dyn Consumer>>) -> io::Result<Printer> {
        let out = if screen.is_shared() { Output::writer(screen.clone(), true) } else { Output::stdout()? };
        Ok(Printer {
            view: View::Tables(Tables::new(out)),
            screen,
            file,
            numbered: Vec::new(),
            shown: HashMap::new(),
            has_failed_expression: false,
        })
    }

    pub fn use_format(&mut self, name: Option<&str>) {
        let is_text = name == Some("text");
        if is_text != matches!(self.view, View::Text(_)) {
            let out = std::mem::replace(self.view.output(), Output::writer(io::sink(), false));
            self.view = if is_text { View::Text(Text::new(out)) } else { View::Tables(Tables::new(out)) };
        }
    }

    /// Takes note of the clauses that have been numbered since the last call.
    pub fn number(&mut self, numbered: &[u32]) {
        self.numbered.extend(&numbered[self.numbered.len()..]);
    }

    /// Writes lines to standard output.
    pub fn answer(&mut self, text: &str) -> io::Result<()> {
        let out = self.view.output();
        out.write_all(printable(text).as_bytes()).and_then(|()| out.flush())
    }

    /// Writes a line to standard error.
    pub fn note(&mut self, text: &str) -> io::Result<()> {
        self.report(&(printable(text) + "\n"))
    }

    /// Writes text that is known to be safe to standard error, after the output so far.
    pub fn report(&mut self, text: &str) -> io::Result<()> {
        let flushed = self.view.output().flush();
        self.screen.report(text);
        flushed
    }

    pub fn show(&mut self, table: &Table) -> io::Result<()> {
        self.shown.extend([fingerprint(table)]);
        match &mut self.view {
            View::Tables(tables) => tables.table(table)?,
            View::Text(text) => text.table(table)?,
        }
        self.view.output().flush()
    }

    /// Shows the aggregations that hold something that the user has not seen.
    pub fn conclude(&mut self, results: Snapshot) -> io::Result<()> {
        if self.file.is_some() {
            return Ok(());
        }
        for table in results.unprinted() {
            let (name, hash) = fingerprint(&table);
            if self.shown.get(&name) != Some(&hash) {
                self.answer("\n").and_then(|()| self.show(&table))?;
            }
        }
        Ok(())
    }

    fn is_answer(&self, firing: &Firing) -> bool {
        self.numbered.binary_search(&firing.clause).is_err()
    }

    fn consumer(&mut self, firing: &Firing) -> &mut dyn Consumer {
        let is_answer = self.is_answer(firing);
        match &mut self.file {
            Some(file) if !is_answer => &mut **file,
            _ => self.view.consumer(),
        }
    }
}

impl Consumer for Printer {
    fn thread(&mut self, pid: i32, tid: i32, name: &str) -> io::Result<()> {
        self.file.iter_mut().try_for_each(|file| file.thread(pid, tid, name))
    }

    fn begin(&mut self, firing: &Firing) -> io::Result<()> {
        if firing.probe.name == "END" {
            self.screen.shed(false);
        }
        self.consumer(firing).begin(firing)
    }

    fn action(&mut self, firing: &Firing, action: Action) -> io::Result<()> {
        self.consumer(firing).action(firing, action)?;
        match action {
            Action::Trace(Value::Stack(_) | Value::Bytes(_)) => Ok(()),
            Action::Trace(_) if self.is_answer(firing) => writeln!(self.view.output()),
            _ => Ok(()),
        }
    }

    fn end(&mut self, firing: &Firing) -> io::Result<()> {
        self.consumer(firing).end(firing)
    }

    fn message(&mut self, message: Message) -> io::Result<()> {
        let (Message::Error(fault) | Message::Repeated { fault, .. }) = &message else {
            return self.note(&format!("rdtrace: {message}"));
        };
        let Ok(index) = self.numbered.binary_search(&fault.clause) else {
            self.has_failed_expression = true;
            return self.note(&format!("rdtrace: {}", fault.cause()));
        };
        let times = match message {
            Message::Repeated { count, .. } => format!(" {}", words::count(count as usize, "more time")),
            _ => format!(" at {}:{}", fault.probe.function, fault.probe.name),
        };
        let place = fault.action().map_or("its predicate".into(), |number| format!("action #{number}"));
        self.note(&format!("rdtrace: clause {} failed{times}: {} in {place}", index + 1, fault.cause()))
    }

    fn idle(&mut self) -> io::Result<()> {
        self.file.iter_mut().try_for_each(|file| file.idle())?;
        self.view.consumer().idle()
    }

    fn checkpoint(&mut self, results: Snapshot) -> io::Result<()> {
        match &mut self.file {
            Some(file) => file.checkpoint(results)?,
            None => self.view.consumer().checkpoint(results)?,
        }
        self.note("rdtrace: checkpoint done; tracing goes on")
    }

    /// The screen's results wait for [`Printer::conclude`], when the prompt has gone.
    fn finish(&mut self, results: Snapshot) -> io::Result<()> {
        self.file.iter_mut().try_for_each(|file| file.finish(results))?;
        self.idle()
    }
}
