//! Turns records into calls of a [`Consumer`], and carries out the actions that belong to the front.
//!
//! A record comes from a target's memory: one that does not fit its clause is counted as lost, never trusted.

use std::io;

use bstr::ByteSlice;
use hashbrown::HashMap;

use super::held::{Held, Raw, charge};
use super::options::Policy;
use super::reports::Reports;
use super::{Clause, Options};
use crate::compile;
use crate::events::{Loss, ProbeInfo};
use crate::lang::format::Format;
use crate::lang::tree::{Action as Code, Sink};
use crate::output::{
    Action, Aggregation, Consumer, Fault, Firing, Mark, Object, Printa, Printf, Snapshot, Style, Symbols, Value,
};
use crate::tracer::Tracer;
use crate::vm::{Deltas, Record};

/// All that has been gathered.
#[derive(Default)]
pub(super) struct Results {
    pub aggregations: Vec<Aggregation>,
    pub symbols: Symbols,
    pub reports: Reports,
    speculations: HashMap<i64, Held>,
    /// The principal buffer of `bufpolicy=ring` and `fill`.
    buffer: Held,
    is_full: bool,
}

impl Results {
    pub fn snapshot<'a>(&'a self, style: &'a Style) -> Snapshot<'a> {
        Snapshot { aggregations: &self.aggregations, symbols: &self.symbols, style }
    }
}

/// Where a record comes from.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    Thread { goes_on: bool },
    Speculation,
}

/// Whether `next` is a later clause's output for the same firing.
fn goes_on((_, tid, bytes): Raw, (_, next_tid, next): Raw) -> bool {
    let mark = |bytes| {
        let record = Record::parse(bytes).filter(|record| record.fault.is_none())?;
        Some(Mark { probe: record.probe, timestamp: record.time, clause: record.clause })
    };
    tid == next_tid && mark(bytes).zip(mark(next)).is_some_and(|(mark, next)| mark.goes_on_with(next))
}

/// A session's parts, borrowed to deliver one event.
pub(super) struct Delivery<'a> {
    pub clauses: &'a [Clause],
    pub probes: &'a HashMap<u32, ProbeInfo>,
    pub results: &'a mut Results,
    pub options: &'a mut Options,
    pub tracer: &'a mut Tracer,
    pub consumer: &'a mut dyn Consumer,
}

impl<'a> Delivery<'a> {
    pub fn lose(&mut self, what: Loss, count: u64) -> io::Result<()> {
        self.results.reports.loss(what, count).map_or(Ok(()), |message| self.consumer.message(message))
    }

    fn notice(&mut self, text: String) -> io::Result<()> {
        self.results.reports.notice(text).map_or(Ok(()), |message| self.consumer.message(message))
    }

    pub fn deltas(&mut self, bytes: &[u8]) -> io::Result<()> {
        for delta in Deltas::parse(bytes) {
            let aggregation = self.results.aggregations.get_mut(delta.aggregation as usize);
            if aggregation.and_then(|aggregation| aggregation.merge(delta)).is_none() {
                self.lose(Loss::Corrupt, 1)?;
            }
        }
        Ok(())
    }

    pub fn records<'r>(&mut self, records: impl Iterator<Item = Raw<'r>>) -> io::Result<()> {
        let (mut values, mut records) = (Vec::new(), records.peekable());
        while let Some(raw) = records.next() {
            let goes_on = self.options.style.flowindent && records.peek().is_some_and(|&next| goes_on(raw, next));
            match self.options.bufpolicy {
                Policy::Switch => self.record(raw, &mut values, Source::Thread { goes_on })?,
                Policy::Ring | Policy::Fill => self.keep(raw)?,
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn parse<'r>(&self, bytes: &'r [u8]) -> Option<(Record<'r>, &'a Clause, &'a ProbeInfo)> {
        let record = Record::parse(bytes)?;
        Some((record, self.clauses.get(record.clause as usize)?, self.probes.get(&record.probe)?))
    }

    /// Keeps a record for the end. An error is not kept waiting, and there is always room for `END`.
    fn keep(&mut self, raw: Raw) -> io::Result<()> {
        let Some((record, clause, probe)) = self.parse(raw.2).filter(|parsed| parsed.0.fault.is_none()) else {
            return self.record(raw, &mut Vec::new(), Source::Thread { goes_on: false });
        };
        let (results, charge, limit) = (&mut *self.results, charge(&clause.layout, record.data), self.options.bufsize);
        if probe.provider == "dtrace" && probe.name == "END" {
            results.buffer.push(raw, 0, Some(u64::MAX));
        } else if self.options.bufpolicy == Policy::Ring {
            if !results.buffer.overwrite(raw, charge, limit) {
                self.lose(Loss::Records, 1)?;
            }
        } else if !results.is_full && !results.buffer.push(raw, charge, limit) {
            results.is_full = true;
            self.tracer.stopper().stop();
        }
        Ok(())
    }

    /// Delivers what was kept for the end, and then the aggregations.
    pub fn finish(&mut self) -> io::Result<()> {
        self.options.bufpolicy = Policy::Switch;
        let buffer = std::mem::take(&mut self.results.buffer);
        self.records(buffer.records())?;
        self.results.reports.flush(self.consumer)?;
        self.consumer.finish(self.results.snapshot(&self.options.style))
    }

    fn record<'r>(&mut self, raw: Raw<'r>, values: &mut Vec<compile::Value<'r>>, source: Source) -> io::Result<()> {
        let (committed, goes_on) = (source == Source::Speculation, source == Source::Thread { goes_on: true });
        let (pid, tid, bytes) = raw;
        let Some((record, clause, probe)) = self.parse(bytes) else { return self.lose(Loss::Corrupt, 1) };
        if let Some(fault) = record.fault {
            let describe =
                || Fault { probe: probe.clone(), clause: clause.id, location: clause.location(), record: fault };
            let message = self.results.reports.fault(clause.id, fault, describe);
            return message.map_or(Ok(()), |message| self.consumer.message(message));
        }

        let (cpu, timestamp, strsize) = (record.cpu, record.time, clause.strsize);
        let mut style = self.style(clause);
        let firing =
            Firing { probe, clause: clause.id, pid, tid, cpu, timestamp, style: &Style::default(), strsize, goes_on };
        let (mut data, mut begun) = (record.data, false);
        while !data.is_empty() {
            let Some(code) = clause.layout.read(&mut data, values) else {
                self.lose(Loss::Corrupt, 1)?;
                break;
            };
            match code {
                Code::Speculate(_) if !committed => {
                    let held = self.results.speculations.entry(self.number(values.first())).or_default();
                    let fits = held.push(raw, charge(&clause.layout, data), self.options.specsize);
                    return if fits { Ok(()) } else { self.lose(Loss::SpeculativeRecords, 1) };
                }
                Code::Commit(_) | Code::Discard(_) => {
                    let held = self.results.speculations.remove(&self.number(values.first())).unwrap_or_default();
                    if matches!(code, Code::Commit(_)) && !committed {
                        held.records().try_for_each(|raw| self.record(raw, &mut Vec::new(), Source::Speculation))?;
                    }
                }
                _ => {
                    let firing = Firing { style: &style, ..firing };
                    if !std::mem::replace(&mut begun, true) {
                        self.consumer.begin(&firing)?;
                    }
                    if let Code::Printf { sink: Sink::Output, format, .. } = code {
                        let symbols = &self.results.symbols;
                        self.consumer.action(&firing, Action::Printf(Printf { format, values, symbols }))?;
                    } else {
                        self.act(&firing, code, values)?;
                        style = self.style(clause);
                    }
                }
            }
        }
        if begun { self.consumer.end(&Firing { style: &style, ..firing }) } else { Ok(()) }
    }

    #[inline(always)]
    fn style(&self, clause: &Clause) -> Style {
        let style = self.options.style;
        if clause.is_expression { Style { quiet: true, flowindent: false, ..style } } else { style }
    }

    fn number(&self, value: Option<&compile::Value>) -> i64 {
        value.and_then(|&value| self.results.symbols.resolve(value).as_i64()).unwrap_or(0)
    }

    /// Every action but `printf`, which is too common to pay for this frame.
    #[inline(never)]
    fn act(&mut self, firing: &Firing, code: &Code, values: &[compile::Value]) -> io::Result<()> {
        let number = self.number(values.last());
        if let Code::Printa { format: Some(format), aggregations } = code {
            self.name_addresses(format, aggregations);
        }
        let Results { aggregations, symbols, .. } = &mut *self.results;
        let value = |index: usize| values.get(index).map(|&value| symbols.resolve(value));
        let snapshot = Snapshot { aggregations, symbols, style: firing.style };
        let mut deliver = |action| self.consumer.action(firing, action);
        match (code, value(0)) {
            (Code::Trace(_), Some(value)) => deliver(Action::Trace(value))?,
            (Code::Printf { sink: Sink::System, format, .. }, _) => {
                deliver(Action::System(Printf { format, values, symbols }))?;
            }
            (Code::Printf { sink: Sink::Freopen, format, .. }, _) => {
                deliver(Action::Freopen(Printf { format, values, symbols }))?;
            }
            (Code::Printa { format, aggregations: ids }, _) => {
                let table = &snapshot.join(ids.iter().map(|&id| &aggregations[id as usize]).collect());
                self.consumer.action(firing, Action::Printa(Printa { table, format: format.as_deref() }))?;
                if table.rows().len() > 0 {
                    ids.iter().for_each(|&id| aggregations[id as usize].printed = true);
                }
            }
            (Code::Print { shape, .. }, Some(Value::Bytes(bytes))) => deliver(Action::Print(Object { shape, bytes }))?,
            (Code::Tracemem { shown, .. }, Some(Value::Bytes(bytes))) => {
                let shown = shown.as_ref().and_then(|_| bytes.get(..usize::try_from(number).ok()?));
                deliver(Action::Tracemem(shown.unwrap_or(bytes)))?;
            }
            (Code::Ftruncate, _) => deliver(Action::Ftruncate)?,
            (Code::Exit(_), _) => deliver(Action::Exit(number as i32))?,
            (&Code::Clear(id), _) => aggregations[id as usize].clear(),
            (&Code::Trunc { aggregation: id, .. }, _) => {
                let kept = snapshot.extremes(&aggregations[id as usize], number);
                aggregations[id as usize].retain(&kept);
            }
            (&Code::Normalize { aggregation: id, .. }, _) if number == 0 => {
                let name = &aggregations[id as usize].description.name;
                let notice = format!("normalize(@{name}, 0) would divide by zero, so the factor is left as it was");
                self.notice(notice)?;
            }
            (&Code::Normalize { aggregation: id, .. }, _) => aggregations[id as usize].normal = number,
            (&Code::Denormalize(id), _) => aggregations[id as usize].normal = 1,
            (Code::Setopt { .. }, Some(Value::String(name))) => {
                let setting = value(1).map(|setting| setting.to_string());
                if let Err(error) = self.options.set_live(&name.to_str_lossy(), setting.as_deref()) {
                    self.notice(format!("setopt(): {error}"))?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Looks up the integer keys that a `printa` shows with `%A`. One that cannot be named is shown as a number.
    fn name_addresses(&mut self, format: &Format, ids: &[u32]) {
        if format.conversions().all(|conversion| conversion.letter != b'A') {
            return;
        }
        let Results { aggregations, symbols, .. } = &mut *self.results;
        for address in
            ids.iter().flat_map(|&id| aggregations[id as usize].keys()).flat_map(|key| addresses(format, key))
        {
            if !symbols.addresses.contains_key(&address) {
                symbols.addresses.extend(self.tracer.symbolize(address).map(|frame| (address, frame)));
            }
        }
    }
}

/// The plain integers among `values` that the format shows with `%A`.
fn addresses<'a>(format: &Format, mut values: impl Iterator<Item = compile::Value<'a>>) -> impl Iterator<Item = u64> {
    format.conversions().filter_map(move |conversion| {
        values.by_ref().take(conversion.stars()).for_each(drop);
        match (conversion.letter, (!conversion.aggregation).then(|| values.next())??) {
            (b'A', compile::Value::Int(address, _)) => Some(address),
            _ => None,
        }
    })
}
