//! Follows the lines of recordings: where runs start and end, and which rows make a table.

use std::io;
use std::rc::Rc;

use super::endings::{Content, Endings, Piece};
use super::lines::{self, Kind, parse};
use super::player::{Failure, Fired, Player};
use super::table::{Table, Undescribed};
use super::totals::Totals;
use super::values::Values;
use crate::events::ProbeInfo;
use crate::lang::tree;
use crate::output::format::json::parts::{Cause, VERSION};
use crate::output::{Consumer, Message, RunStart, Snapshot, Style};
use crate::session::Options;

/// What follows the head of a row.
const KEYS: &str = ",\"keys\":";

/// The rows that are being read.
enum Pending {
    /// A table, and the firing if it is a `printa`'s.
    Described(Table, Option<Fired>),
    Undescribed(Undescribed),
}

/// The run that is being read.
#[derive(Clone, Copy)]
struct Run {
    start: RunStart<'static>,
    /// Whether it has a version line, and so should have an `end` line.
    has_version: bool,
}

#[derive(Default)]
pub(super) struct Reader {
    /// The user's options, which count for more than the recorded ones.
    options: Options,
    style: Style,
    run: Option<Run>,
    /// The start of the run that the consumer last heard of.
    last_start: RunStart<'static>,
    pending: Option<Pending>,
    /// The text of the pending table's last row, up to its keys.
    row_head: Option<String>,
    scratch: String,
    player: Player,
    values: Values,
    totals: Totals,
    endings: Endings,
    /// Whether a run has stopped without its `end` line since this was last cleared.
    pub has_cut_run: bool,
    /// Whether version 1 has printed an aggregation more than once in a run.
    has_old_intervals: bool,
}

impl Reader {
    pub fn new(options: Options) -> Reader {
        Reader { style: options.style, options, ..Reader::default() }
    }

    pub fn snapshot(&self) -> Snapshot<'_> {
        Snapshot::new(&self.totals.all, &self.values.symbols, &self.style)
    }

    pub fn line(&mut self, line: &str, consumer: &mut dyn Consumer) -> Result<(), Failure> {
        let kind = Kind::of(line)?;
        if self.run.is_none() && !matches!(kind, Kind::Version | Kind::Other) {
            self.start_run(Run { start: RunStart::default(), has_version: false }, consumer)?;
        }
        if kind == Kind::Row {
            return self.row(line, consumer);
        }
        self.close_table(consumer)?;
        match kind {
            Kind::Record => self.record(line, consumer)?,
            Kind::Table => {
                let table = Table::new(parse(line)?, &mut self.totals, &mut self.values)?;
                let fired = (table.cause == Cause::Printa).then(|| self.player.fired(&parse(line)?, self.style));
                self.pending = Some(Pending::Described(table, fired.transpose()?));
            }
            Kind::Version => self.version(line, consumer)?,
            Kind::Options => self.style = self.options.restyle(parse::<lines::Options>(line)?.options),
            Kind::Thread => {
                let lines::Thread { pid, tid, name } = parse(line)?;
                self.player.end(consumer)?;
                consumer.thread(pid, tid, &name)?;
            }
            Kind::Message => {
                let message = Message::from(parse::<lines::Report>(line)?);
                if !(self.style.quiet && matches!(message, Message::ProcessExited { .. })) {
                    self.say(message, consumer)?;
                }
            }
            Kind::End => {
                parse::<serde::de::IgnoredAny>(line)?;
                self.end_run(true, consumer)?;
            }
            Kind::Row | Kind::Other => {
                parse::<serde::de::IgnoredAny>(line)?;
                self.totals.notices.insert("lines of a type that this release does not know are left out".into());
            }
        }
        Ok(())
    }

    pub fn say(&mut self, message: Message, consumer: &mut dyn Consumer) -> io::Result<()> {
        self.player.end(consumer)?;
        consumer.message(message)
    }

    fn version(&mut self, line: &str, consumer: &mut dyn Consumer) -> Result<(), Failure> {
        let lines::VersionNumber { version } = parse(line)?;
        if version > VERSION {
            return Err(Failure::Refused(format!(
                "it is of version {version}, and this rdtrace reads up to {VERSION}; install a newer release"
            )));
        }
        let lines::Version { timestamp, walltimestamp, aggregations, continues } = parse(line)?;
        if !continues {
            self.end_run(false, consumer)?;
        }
        for definition in aggregations {
            self.totals.id(&tree::Aggregation::try_from(definition)?, false);
        }
        let start = RunStart { timestamp, walltimestamp, aggregations: &[] };
        Ok(self.start_run(Run { start, has_version: true }, consumer)?)
    }

    fn start_run(&mut self, run: Run, consumer: &mut dyn Consumer) -> io::Result<()> {
        self.player.end(consumer)?;
        (self.run, self.last_start, self.style) = (Some(run), run.start, self.options.style);
        consumer.run_starts(&RunStart { aggregations: &self.totals.descriptions(), ..run.start })
    }

    /// Ends the run that is being read, if there is one.
    pub fn end_run(&mut self, has_end: bool, consumer: &mut dyn Consumer) -> Result<(), Failure> {
        let closed = self.close_table(consumer);
        self.has_cut_run |= self.run.take().is_some_and(|run| run.has_version && !has_end);
        self.player.end(consumer)?;
        self.totals.end_run();
        self.endings.end_run();
        closed
    }

    fn record(&mut self, line: &str, consumer: &mut dyn Consumer) -> Result<(), Failure> {
        let record: lines::Record = parse(line)?;
        let fired = self.player.fired(&record, self.style)?;
        if !fired.is_end() || record.clause.is_none() {
            return self.player.record(&fired, &record.actions, &mut self.values, consumer);
        }
        let mut heading = Some(String::new());
        for action in &record.actions {
            let fields = self.player.fields(action.fields, &action.values)?.1;
            let is_constant = action.r#type == "printf" && fields.iter().all(|field| field.text.starts_with('"'));
            heading = heading.filter(|_| is_constant).map(|text| text + &action.text);
        }
        self.endings.push(self.last_start, fired, Content::Record { line: line.into(), heading });
        Ok(())
    }

    /// Makes `pending` the table that a row belongs to.
    fn find_table(&mut self, line: &str, consumer: &mut dyn Consumer) -> Result<(), Failure> {
        let head: lines::RowHead = parse(line)?;
        let is_found = match &mut self.pending {
            Some(Pending::Described(table, _)) => table.choose(&head),
            Some(Pending::Undescribed(rows)) => rows.wants(&head),
            None => false,
        };
        if !is_found {
            if self.run.is_some_and(|run| run.has_version) {
                return Err(String::from("the row belongs to no table").into());
            }
            self.close_table(consumer)?;
            self.pending = Some(Pending::Undescribed(Undescribed::new(line, &head, &mut self.totals)?));
        }
        // Another program may have put the members in another order, so that some of the head follows the keys.
        let end = line.find(KEYS).filter(|&at| {
            parse::<lines::RowHead>(&format!("{}}}", &line[..at])).is_ok_and(|it| it.timestamp == head.timestamp)
        });
        self.row_head = end.map(|at| line[..at + KEYS.len()].into());
        Ok(())
    }

    /// Most of a row is the same as in the last one. If so, only the rest is parsed.
    fn row(&mut self, line: &str, consumer: &mut dyn Consumer) -> Result<(), Failure> {
        let is_filled = matches!(&self.pending, Some(Pending::Described(table, _)) if table.is_filled());
        let row: lines::Row = match self.row_head.as_deref().and_then(|head| line.strip_prefix(head)) {
            Some(rest) if !is_filled => {
                self.scratch.clear();
                self.scratch.extend(["{", &KEYS[1..], rest]);
                parse(&self.scratch).or_else(|_| parse(line))?
            }
            _ => {
                let row = parse(line)?;
                self.find_table(line, consumer)?;
                row
            }
        };
        match self.pending.as_mut().expect("a table has been found") {
            Pending::Described(table, _) => Ok(table.add(&row, &mut self.values)?),
            Pending::Undescribed(rows) => Ok(rows.add(line, &row, &mut self.values)?),
        }
    }

    /// Version 1 does not say which firing a `printa` belongs to, unless a record with the same time comes before it.
    fn guess_firing(&self, timestamp: u64) -> Fired {
        if let Some(open) = self.player.open.as_ref().filter(|open| open.timestamp == timestamp) {
            return Fired { continues: true, ..open.clone() };
        }
        let [provider, module, function, name] = ["", "", "", "printa"].map(String::from);
        let probe = Rc::new(ProbeInfo { id: 0, provider, module, function, name });
        let style = Style { quiet: true, flowindent: false, ..self.style };
        Fired {
            probe,
            clause: 0,
            pid: 0,
            tid: 0,
            task: None,
            cpu: 0,
            timestamp,
            style,
            strsize: 0,
            goes_on: false,
            continues: false,
        }
    }

    /// Delivers the table whose rows have been read, and notes its aggregations as the run's newest state.
    fn close_table(&mut self, consumer: &mut dyn Consumer) -> Result<(), Failure> {
        self.row_head = None;
        let (table, fired, is_old) = match self.pending.take() {
            None => return Ok(()),
            Some(Pending::Described(table, fired)) => (table, fired, false),
            Some(Pending::Undescribed(rows)) => {
                let fired = rows.timestamp.map(|timestamp| self.guess_firing(timestamp));
                (rows.into_table(&mut self.totals, &mut self.values)?, fired, true)
            }
        };
        let (cause, has_rows) = (table.cause, table.columns.iter().any(|column| column.aggregation.len() > 0));
        match fired {
            Some(fired) if fired.is_end() && !is_old => {
                self.endings.push(self.last_start, fired, Content::Printa(table.clone()))
            }
            Some(fired) => self.player.printa(&fired, &table, &self.values, consumer)?,
            None if cause == Cause::Checkpoint => {
                let all: Vec<_> = table.columns.iter().map(|column| column.aggregation.clone()).collect();
                self.player.end(consumer)?;
                consumer.checkpoint(Snapshot::new(&all, &self.values.symbols, &self.style).showing_all())?;
            }
            None => {}
        }
        for mut column in table.columns {
            // Several runs of version 1 may follow each other in one file, with nothing to part them.
            if is_old && self.totals.has(column.aggregation.description.id, column.own_id) {
                match cause {
                    Cause::Printa => self.has_old_intervals = true,
                    _ => self.totals.end_run(),
                }
            }
            column.aggregation.printed |= cause == Cause::Printa && has_rows;
            self.totals.update(column.own_id, column.aggregation, cause == Cause::Printa, column.missing == 0);
        }
        Ok(())
    }

    /// Delivers the records of `END`, what there is to say about the totals, and the totals.
    pub fn finish(&mut self, consumer: &mut dyn Consumer) -> Result<(), Failure> {
        let mut last_start = self.last_start;
        for Piece { start, fired, content, .. } in self.endings.take() {
            if std::mem::replace(&mut last_start, start) != start {
                self.player.end(consumer)?;
                consumer.run_starts(&RunStart { aggregations: &self.totals.descriptions(), ..start })?;
            }
            match content {
                Content::Printa(table) => self.player.printa(&fired, &table, &self.values, consumer)?,
                Content::Record { line, .. } => {
                    match self.player.record(
                        &fired,
                        &parse::<lines::Record>(&line)?.actions,
                        &mut self.values,
                        consumer,
                    ) {
                        Err(Failure::Damaged(why)) => {
                            _ = self.totals.notices.insert(format!("a record of END is damaged: {why}"))
                        }
                        delivered => delivered?,
                    }
                }
            }
        }
        self.player.end(consumer)?;
        if self.has_old_intervals {
            let notice =
                "release 0.1.0 did not record clear() or trunc(), so a format of totals shows only the last printa";
            self.totals.notices.insert(notice.into());
        }
        std::mem::take(&mut self.totals.notices)
            .into_iter()
            .try_for_each(|text| consumer.message(Message::Notice(text)))?;
        Ok(consumer.finish(self.snapshot())?)
    }
}
