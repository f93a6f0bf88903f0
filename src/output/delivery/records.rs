//! Turns records into calls of a [`Consumer`], and keeps back those that have to wait.
//!
//! A record comes from a target's memory, so one that does not fit its clause is counted as lost and never trusted.

use std::io;

use super::actions::Actions;
use super::gathered::Gathered;
use super::held::{Raw, charge};
use super::run::{Policy, Run};
use crate::events::{ClauseSchema, Decoded, Loss, RawValue, Recorded, Schema};
use crate::lang::tree::{Action as Code, Sink};
use crate::output::{Action, Consumer, Fault, Fields, Firing, Mark, Printf, Style, Wording};
use crate::vm::Record;

/// Thread ids are used again, so the names are forgotten when there are this many.
const MOST_THREADS: usize = 1 << 14;

/// Where a record comes from.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    Thread {
        goes_on: bool,
    },
    Speculation,
    /// It has been delivered before, or is still waiting in the buffer. It is only shown, and changes nothing.
    /// A speculative record is settled if it has been committed.
    Copy {
        is_settled: bool,
    },
}

/// Whether `next` is a later clause's output for the same firing.
fn goes_on((_, tid, bytes): Raw, (_, next_tid, next): Raw) -> bool {
    let mark = |bytes| {
        let record = Record::parse(bytes).filter(|record| record.fault.is_none())?;
        Some(Mark { probe: record.probe, timestamp: record.time, clause: record.clause })
    };
    tid == next_tid && mark(bytes).zip(mark(next)).is_some_and(|(mark, next)| mark.goes_on_with(next))
}

/// Whether an action shows what its record holds, and does nothing else.
fn only_shows(code: &Code) -> bool {
    matches!(
        code,
        Code::Default
            | Code::Trace(..)
            | Code::Printf { sink: Sink::Output, .. }
            | Code::Print { .. }
            | Code::Tracemem { .. }
    )
}

/// All that it takes to deliver one event.
pub(super) struct Delivery<'a, R> {
    pub schema: &'a Schema,
    pub gathered: &'a mut Gathered,
    pub run: &'a mut R,
    pub consumer: &'a mut dyn Consumer,
}

impl<R: Run> Delivery<'_, R> {
    pub fn lose(&mut self, what: Loss, count: u64) -> io::Result<()> {
        self.gathered.reports.loss(what, count).map_or(Ok(()), |message| self.consumer.message(message))
    }

    pub fn records<'r>(&mut self, records: impl Iterator<Item = Raw<'r>>, policy: Policy) -> io::Result<()> {
        let (mut values, mut records) = (Vec::new(), records.peekable());
        while let Some(raw) = records.next() {
            let goes_on = self.run.style().flowindent && records.peek().is_some_and(|&next| goes_on(raw, next));
            match policy {
                Policy::Switch => self.record(raw, &mut values, Source::Thread { goes_on })?,
                Policy::Ring | Policy::Fill => self.keep(raw)?,
            }
        }
        Ok(())
    }

    /// Keeps a record for the end. An error is not kept waiting, and there is always room for `END`.
    fn keep(&mut self, raw: Raw) -> io::Result<()> {
        let Some(Decoded { record, clause, probe }) = self.schema.decode(raw.2).filter(|it| it.record.fault.is_none())
        else {
            return self.record(raw, &mut Vec::new(), Source::Thread { goes_on: false });
        };
        let (results, charge, buffers) = (&mut *self.gathered, charge(&clause.layout, record.data), self.run.buffers());
        let limit = buffers.bufsize;
        if probe.provider == "dtrace" && probe.name == "END" {
            results.buffer.push(raw, 0, Some(u64::MAX));
        } else if buffers.policy == Policy::Ring {
            if !results.buffer.overwrite(raw, charge, limit) {
                self.lose(Loss::Records, 1)?;
            }
        } else if !results.is_full && !results.buffer.push(raw, charge, limit) {
            results.is_full = true;
            self.run.stop();
        }
        Ok(())
    }

    /// Delivers the records that were kept for the end, and the counts of errors and drops.
    pub fn empty_buffer(&mut self) -> io::Result<()> {
        let buffer = std::mem::take(&mut self.gathered.buffer);
        self.records(buffer.records(), Policy::Switch)?;
        self.gathered.reports.flush(self.consumer)
    }

    /// Shows the records of the history and of the buffer, and leaves both as they are.
    pub fn show_kept(&mut self) -> io::Result<()> {
        for (&(pid, tid), name) in &self.gathered.threads {
            name.iter().try_for_each(|name| self.consumer.thread(pid, tid, name))?;
        }
        let kept = [self.gathered.history.clone(), self.gathered.buffer.clone()];
        let sources = kept.iter().zip([Source::Copy { is_settled: true }, Source::Copy { is_settled: false }]);
        for (held, source) in sources {
            held.records().try_for_each(|raw| self.record(raw, &mut Vec::new(), source))?;
        }
        Ok(())
    }

    /// Names a record's thread if it is new, and adds the record to the history if one is kept.
    #[inline(always)]
    fn note(&mut self, raw @ (pid, tid, _): Raw, clause: &ClauseSchema, data: &[u8]) -> io::Result<()> {
        let buffers = self.run.buffers();
        if buffers.keeps_history && !clause.is_expression {
            self.gathered.history.overwrite(raw, charge(&clause.layout, data), buffers.bufsize);
        }
        let threads = &mut self.gathered.threads;
        if threads.contains_key(&(pid, tid)) {
            return Ok(());
        } else if threads.len() == MOST_THREADS {
            threads.clear();
        }
        let name = threads.entry((pid, tid)).or_insert(self.run.thread_name(tid));
        name.iter().try_for_each(|name| self.consumer.thread(pid, tid, name))
    }

    fn record<'r>(&mut self, raw: Raw<'r>, values: &mut Vec<RawValue<'r>>, source: Source) -> io::Result<()> {
        let (committed, goes_on) = (source == Source::Speculation, source == Source::Thread { goes_on: true });
        let ((pid, tid, bytes), is_copy) = (raw, matches!(source, Source::Copy { .. }));
        let Some(Decoded { record, clause, probe }) = self.schema.decode(bytes) else {
            return self.lose(Loss::Corrupt, 1);
        };
        if let Some(fault) = record.fault {
            let describe = || Fault {
                probe: probe.clone(),
                clause: record.clause,
                location: clause.location(),
                statement: fault.statement,
                cause: Fault::describe(fault.fault),
            };
            let message = self.gathered.reports.fault(record.clause, fault, describe);
            return message.map_or(Ok(()), |message| self.consumer.message(message));
        }

        let (cpu, timestamp, strsize) = (record.cpu, record.time, clause.strsize);
        let mut style = self.style(clause);
        let firing = Firing {
            probe,
            clause: record.clause,
            pid,
            tid,
            task: record.task,
            cpu,
            timestamp,
            style: &Style::default(),
            strsize,
            goes_on,
            fields: Fields::default(),
        };
        let (mut data, mut begun) = (record.data, false);
        while !data.is_empty() {
            let Some((id, Recorded { action: code, values: all })) = clause.layout.read(&mut data, values) else {
                self.lose(Loss::Corrupt, 1)?;
                break;
            };
            match code {
                Code::Speculate(_) if source == (Source::Copy { is_settled: false }) => return Ok(()),
                _ if is_copy && !only_shows(code) => {}
                Code::Speculate(_) if !committed => {
                    let id = self.gathered.symbols.number(values.first());
                    let held = self.gathered.speculations.entry(id).or_default();
                    let fits = held.push(raw, charge(&clause.layout, data), self.run.buffers().specsize);
                    return if fits { Ok(()) } else { self.lose(Loss::SpeculativeRecords, 1) };
                }
                Code::Commit(_) | Code::Discard(_) => {
                    let held = self
                        .gathered
                        .speculations
                        .remove(&self.gathered.symbols.number(values.first()))
                        .unwrap_or_default();
                    if matches!(code, Code::Commit(_)) && !committed {
                        held.records().try_for_each(|raw| self.record(raw, &mut Vec::new(), Source::Speculation))?;
                    }
                }
                _ => {
                    let firing = Firing { style: &style, fields: Fields { id, all }, ..firing };
                    if !std::mem::replace(&mut begun, true) {
                        if !is_copy {
                            self.note(raw, clause, record.data)?;
                        }
                        self.consumer.begin(&firing)?;
                    }
                    if let Code::Printf { sink: Sink::Output, format, .. } = code {
                        let symbols = &self.gathered.symbols;
                        self.consumer.action(
                            &firing,
                            Action::Printf(Printf { wording: Wording::Format(format), values, symbols }),
                        )?;
                    } else {
                        let Delivery { gathered, run, consumer, .. } = self;
                        Actions { gathered, run: *run, consumer: *consumer }.carry_out(&firing, code, values)?;
                        style = self.style(clause);
                    }
                }
            }
        }
        if begun { self.consumer.end(&Firing { style: &style, ..firing }) } else { Ok(()) }
    }

    #[inline(always)]
    fn style(&self, clause: &ClauseSchema) -> Style {
        let style = *self.run.style();
        if clause.is_expression { Style { quiet: true, flowindent: false, ..style } } else { style }
    }
}
