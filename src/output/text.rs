//! DTrace's own format, byte for byte.

use std::io::{self, Write};

use hashbrown::HashMap;

use super::flow::Flow;
use super::histogram::{self, Packing, Scale};
use super::hottest::{Hot, hottest};
use super::number::{decimal, pad, repeat};
use super::printf::{self, before_nul};
use super::{
    Action, Consumer, Firing, Measure, Message, Output, Printa, RunStart, Snapshot, Style, Table, Track, Value, dump,
    escape,
};
use crate::lang::tree::{Aggregator, Repr};

const STACK_INDENT: usize = 14;
/// The width of a string key under `aggpack` and `agghist`.
const PACKED_WIDTH: usize = 16;

/// The default format. Messages go to standard error.
pub struct Text {
    out: Output,
    has_begun: bool,
    flows: HashMap<Track, Flow>,
}

impl Text {
    /// Writes to `out`.
    pub fn new(out: Output) -> Text {
        Text { out, has_begun: false, flows: HashMap::new() }
    }

    /// The destination, to write something else between records.
    pub fn output(&mut self) -> &mut Output {
        &mut self.out
    }

    /// Writes a table as `printa` does without a format, less the blank line before it.
    pub fn table(&mut self, table: &Table) -> io::Result<()> {
        let style = table.style();
        let aggregation = table.aggregations().next().filter(|_| table.aggregations().len() == 1);
        let keys = aggregation.iter().flat_map(|aggregation| &aggregation.keys);
        let keys_width =
            keys.map(|key| 1 + if let Repr::Int(int) = key.repr { key_width(int.bytes) } else { PACKED_WIDTH });
        let keys_width: usize = keys_width.sum();

        let raw = || table.rows().filter(|_| aggregation.is_some()).map(|row| row.divided(0, 1));
        let distribution = |measure| if let Measure::Distribution(it) = measure { Some(it) } else { None };
        let packing = style.aggpack.then(|| Packing::new(raw().filter_map(distribution))).flatten();
        let is_drawn =
            |function| matches!(function, Aggregator::Count | Aggregator::Sum | Aggregator::Avg | Aggregator::Stddev);
        let has_bars = style.agghist && aggregation.is_some_and(|it| is_drawn(it.function)) && table.rows().len() > 0;
        let bars = has_bars.then(|| Scale::new(raw().map(|measure| measure.total()), style.aggzoom));
        if let Some(packing) = &packing {
            packing.heading(&mut self.out.buffer, keys_width);
        } else if has_bars {
            histogram::heading(&mut self.out.buffer, keys_width);
        }

        for row in table.rows() {
            row.keys().for_each(|key| self.key(key, style, has_bars || packing.is_some()));
            let out = &mut self.out.buffer;
            for measure in row.measures() {
                match (measure, &bars, &packing) {
                    (Measure::Number(number), Some(bars), _) => {
                        out.push(b' ');
                        bars.bar(out, row.divided(0, 1).total(), number, style);
                    }
                    (Measure::Number(number), ..) => column(out, number, 16),
                    (Measure::Distribution(it), _, Some(packing)) => packing.write(out, &it, style),
                    (Measure::Distribution(it), ..) => histogram::write(out, &it, style),
                }
            }
            out.push(b'\n');
            self.out.spill()?;
        }
        for (index, Hot { function, own, total }) in hottest(table, style.hottest.unwrap_or(0)).into_iter().enumerate()
        {
            if index == 0 {
                writeln!(self.out, "\n{:>7} {:>7}  HOTTEST", "SELF", "TOTAL")?;
            }
            write!(self.out, "{own:6.1}% {total:6.1}%  ")?;
            self.text(function.to_string().as_bytes());
            self.out.buffer.push(b'\n');
        }
        Ok(())
    }

    fn text(&mut self, text: &[u8]) {
        if self.out.is_terminal() {
            escape::for_terminal(&mut self.out.buffer, text);
        } else {
            self.out.buffer.extend_from_slice(text);
        }
    }

    fn field(&mut self, gap: &str, text: &[u8], width: usize, left: bool) {
        self.out.buffer.extend_from_slice(gap.as_bytes());
        let start = self.out.buffer.len();
        self.text(text);
        pad(&mut self.out.buffer, start, width, left);
    }

    fn key(&mut self, key: Value, style: &Style, packed: bool) {
        let out = &mut self.out.buffer;
        match key {
            // DTrace shows the two small sizes without their sign.
            Value::Integer(it) if it.size < 4 || !it.signed => column(out, it.as_unsigned(), key_width(it.size)),
            Value::Integer(it) => column(out, it.as_signed(), key_width(it.size)),
            Value::Float(float) => _ = write!(out, " {float:16.6}"),
            Value::Bytes(bytes) => match before_nul(bytes) {
                text if text.is_empty() || bytes[text.len()..].iter().any(|&byte| byte != 0) => {
                    dump::hexadecimal(out, bytes)
                }
                text if escape::is_text(text) => self.key(Value::String(text), style, packed),
                _ => dump::hexadecimal(out, bytes),
            },
            Value::String(text) if style.rawbytes || !escape::is_text(text) => dump::hexadecimal(out, text),
            Value::String(text) if packed => self.field(" ", text, PACKED_WIDTH, false),
            Value::String(text) => self.field("  ", text, 50, true),
            Value::Symbol(frame) => self.key(Value::String(frame.to_string().as_bytes()), &Style::default(), packed),
            Value::Stack(frames) => {
                out.push(b'\n');
                for frame in frames {
                    repeat(&mut self.out.buffer, b' ', style.stackindent.unwrap_or(STACK_INDENT));
                    self.text(frame.to_string().as_bytes());
                    self.out.buffer.push(b'\n');
                }
            }
        }
    }

    fn trace(&mut self, value: Value, firing: &Firing) {
        let (out, Style { quiet, rawbytes, .. }) = (&mut self.out.buffer, *firing.style);
        match value {
            Value::Integer(it) if rawbytes => dump::hexadecimal(out, &it.bits.to_le_bytes()[..it.size.into()]),
            Value::Integer(it) if quiet => decimal(out, it.get(), 0),
            Value::Integer(it) => {
                let width = [3, 5, 10, if it.signed { 19 } else { 20 }][it.size.ilog2() as usize];
                column(out, it.get(), width);
            }
            Value::Float(float) if quiet => _ = write!(out, "{float:.6}"),
            Value::String(text) if rawbytes => {
                let mut whole = text.to_vec();
                whole.resize(text.len().max(firing.strsize as usize), 0);
                dump::hexadecimal(out, &whole);
            }
            Value::String(text) if !escape::is_text(text) => dump::hexadecimal(out, text),
            Value::String(text) if quiet => self.text(text),
            Value::String(text) => self.field("  ", text, 33, true),
            Value::Bytes(bytes) => dump::hexadecimal(out, bytes),
            Value::Float(_) | Value::Stack(_) | Value::Symbol(_) => self.key(value, firing.style, false),
        }
    }
}

fn key_width(size: u8) -> usize {
    [3, 5, 8, 16][size.ilog2() as usize]
}

fn column(out: &mut Vec<u8>, value: impl itoa::Integer, width: usize) {
    out.push(b' ');
    decimal(out, value, width);
}

impl Consumer for Text {
    fn run_starts(&mut self, _: &RunStart) -> io::Result<()> {
        self.flows.clear();
        Ok(())
    }

    fn begin(&mut self, firing: &Firing) -> io::Result<()> {
        let Style { quiet, flowindent, .. } = *firing.style;
        let is_first = !std::mem::replace(&mut self.has_begun, true);
        if quiet && !flowindent {
            return Ok(());
        }
        if is_first {
            match flowindent {
                true => writeln!(self.out, "CPU {:41}", "FUNCTION")?,
                false => writeln!(self.out, "CPU     ID {:>32}", "FUNCTION:NAME")?,
            }
        }
        let (depth, arrow) =
            if flowindent { self.flows.entry(firing.track()).or_default().next(firing) } else { (0, None) };
        let out = &mut self.out.buffer;
        decimal(out, firing.cpu, 3);
        if !flowindent {
            column(out, firing.probe.id, 6);
        }
        out.push(b' ');
        let start = out.len();
        repeat(out, b' ', depth);
        out.extend(arrow.unwrap_or(if flowindent { "| " } else { "" }).bytes());
        self.text(firing.probe.function.as_bytes());
        if arrow.is_none() {
            self.out.buffer.push(b':');
            self.text(firing.probe.name.as_bytes());
        }
        pad(&mut self.out.buffer, start, if flowindent { 41 } else { 32 }, flowindent);
        self.out.buffer.push(b' ');
        Ok(())
    }

    fn action(&mut self, firing: &Firing, action: Action) -> io::Result<()> {
        let is_terminal = self.out.is_terminal();
        match action {
            Action::Trace(value) => self.trace(value, firing),
            Action::Printf(printf) => printf.write(&mut self.out.buffer, is_terminal),
            Action::Printa(Printa { table, format: Some(format), is_replayed }) => {
                for row in table.rows() {
                    if is_replayed && is_terminal {
                        let mut text = Vec::new();
                        printf::write_row(&mut text, format, table, row, false);
                        self.text(&text);
                    } else {
                        printf::write_row(&mut self.out.buffer, format, table, row, is_terminal);
                    }
                    self.out.spill()?;
                }
            }
            Action::Printa(Printa { table, format: None, .. }) => {
                self.out.buffer.push(b'\n');
                self.table(table)?;
            }
            Action::Print(object) => writeln!(self.out, "{}", object.to_text())?,
            Action::Tracemem(bytes) => dump::hexadecimal(&mut self.out.buffer, bytes),
            Action::Exit(_) | Action::System(_) | Action::Freopen(_) | Action::Ftruncate => {
                self.out.perform(&action)?
            }
        }
        Ok(())
    }

    fn end(&mut self, firing: &Firing) -> io::Result<()> {
        if !firing.style.quiet {
            self.out.buffer.push(b'\n');
        }
        self.out.spill()
    }

    fn message(&mut self, message: Message) -> io::Result<()> {
        self.out.say(message)
    }

    fn idle(&mut self) -> io::Result<()> {
        self.out.flush()
    }

    fn checkpoint(&mut self, results: Snapshot) -> io::Result<()> {
        self.finish(results)
    }

    fn finish(&mut self, results: Snapshot) -> io::Result<()> {
        self.out.buffer.push(b'\n');
        results.unprinted().try_for_each(|table| self.table(&table))?;
        self.out.flush()
    }
}
