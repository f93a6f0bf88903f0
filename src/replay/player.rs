//! Hands records to a [`Consumer`] as a live run does. The lines of one record become one `begin` and one `end`.

use std::io;
use std::rc::Rc;

use hashbrown::HashMap;
use serde_json::value::RawValue as Json;

use super::lines::{self, Damage, parse};
use super::table::Table;
use super::values::{self, Values};
use crate::events::{ProbeInfo, RawValue};
use crate::lang::tree::Key;
use crate::output::format::json::parts::{key_of, type_name};
use crate::output::{
    Action, Consumer, Described, Fields, Firing, Object, Printa, Printf, Snapshot, Style, Value, Wording,
};
use crate::vm::MAX_STRSIZE;

/// Why a line was not delivered.
pub(super) enum Failure {
    Damaged(Damage),
    Output(io::Error),
    /// The file cannot be read any further.
    Refused(String),
}

impl From<Damage> for Failure {
    fn from(damage: Damage) -> Failure {
        Failure::Damaged(damage)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Failure {
        Failure::Output(error)
    }
}

/// A [`Firing`] that owns its parts.
#[derive(Clone)]
pub(super) struct Fired {
    pub probe: Rc<ProbeInfo>,
    pub clause: u32,
    pub pid: i32,
    pub tid: i32,
    pub task: Option<u64>,
    pub cpu: u32,
    pub timestamp: u64,
    pub style: Style,
    pub strsize: u32,
    pub goes_on: bool,
    /// Whether its line goes on with the record of the line before.
    pub continues: bool,
}

impl Fired {
    fn firing<'a>(&'a self, fields: Fields<'a>) -> Firing<'a> {
        let &Fired { clause, pid, tid, task, cpu, timestamp, strsize, goes_on, .. } = self;
        Firing {
            probe: &self.probe,
            clause,
            pid,
            tid,
            task,
            cpu,
            timestamp,
            style: &self.style,
            strsize,
            goes_on,
            fields,
        }
    }

    pub fn is_end(&self) -> bool {
        self.probe.name == "END" && self.probe.provider == "dtrace"
    }
}

#[derive(Default)]
pub(super) struct Player {
    /// The record that has begun and not ended.
    pub open: Option<Fired>,
    /// The probes, and the fields with their ids, by their JSON.
    probes: HashMap<Box<str>, Rc<ProbeInfo>>,
    fields: HashMap<Box<str>, (u32, Rc<[Key]>)>,
    bytes: Vec<u8>,
}

impl Player {
    pub fn fired(&mut self, line: &lines::Record, style: Style) -> Result<Fired, Damage> {
        let probe = match self.probes.get(line.probe.get()) {
            Some(probe) => probe.clone(),
            None => self.probes.entry(line.probe.get().into()).or_insert(Rc::new(parse(line.probe.get())?)).clone(),
        };
        let &lines::Record { pid, tid, task, cpu, timestamp, more_clauses: goes_on, continues, .. } = line;
        // Version 1 has no clause ids. They only have to rise within a firing.
        let same_firing =
            self.open.as_ref().filter(|it| (it.probe.id, it.tid, it.timestamp) == (probe.id, tid, timestamp));
        let clause = line.clause.unwrap_or_else(|| same_firing.map_or(0, |it| it.clause.saturating_add(1)));
        Ok(Fired {
            probe,
            clause,
            pid,
            tid,
            task,
            cpu,
            timestamp,
            style,
            strsize: line.strsize.min(MAX_STRSIZE + 1),
            goes_on,
            continues,
        })
    }

    fn begin(&mut self, fired: &Fired, consumer: &mut dyn Consumer) -> io::Result<()> {
        if !fired.continues
            || self
                .open
                .as_ref()
                .is_none_or(|it| (it.pid, it.tid, it.probe.id) != (fired.pid, fired.tid, fired.probe.id))
        {
            self.end(consumer)?;
            consumer.begin(&fired.firing(Fields::default()))?;
        }
        self.open = Some(fired.clone());
        Ok(())
    }

    /// Ends the record that is open, if there is one.
    pub fn end(&mut self, consumer: &mut dyn Consumer) -> io::Result<()> {
        self.open.take().map_or(Ok(()), |fired| consumer.end(&fired.firing(Fields::default())))
    }

    /// The fields of an action. Version 1 has none, so they are made up from the values.
    pub fn fields(&mut self, written: Option<&Json>, values: &[&Json]) -> Result<(u32, Rc<[Key]>), Damage> {
        let guessed = || values.iter().map(|value| Key { repr: values::guess_type(value), text: String::new() });
        let mut summary = String::new();
        if written.is_none() {
            summary.extend(guessed().map(|key| type_name(key.repr)));
        }
        let json = written.map_or(&*summary, Json::get);
        if let Some(known) = self.fields.get(json) {
            return Ok(known.clone());
        }
        let keys = match written {
            Some(_) => parse::<Vec<(String, String)>>(json)?
                .into_iter()
                .map(|(text, name)| key_of(text, &name))
                .collect::<Result<_, _>>()?,
            None => guessed().collect(),
        };
        let id = self.fields.len() as u32;
        Ok(self.fields.entry(json.into()).or_insert((id, keys)).clone())
    }

    /// Delivers the actions of a `record` line. They only show things: there is none that runs a command or opens a file.
    pub fn record(
        &mut self,
        fired: &Fired,
        actions: &[lines::Action],
        values: &mut Values,
        consumer: &mut dyn Consumer,
    ) -> Result<(), Failure> {
        self.begin(fired, consumer)?;
        for action in actions {
            let written = match action.r#type {
                "trace" => action.value.as_slice(),
                _ => &action.values,
            };
            let (id, all) = self.fields(action.fields, written)?;
            values.encode(&mut self.bytes, all.iter().map(|key| key.repr), written, &action.hex)?;
            let mut bytes = &self.bytes[..];
            let raw: Vec<RawValue> = all.iter().map_while(|key| RawValue::read(key.repr, &mut bytes)).collect();
            let (firing, symbols) = (fired.firing(Fields { id, all: &all }), &values.symbols);
            let mut deliver = |action| consumer.action(&firing, action);
            match (action.r#type, action.value) {
                ("printf", _) => {
                    let text = values::exact(&action.text, &action.hex, raw.len())?;
                    deliver(Action::Printf(Printf { wording: Wording::Saved(&text), values: &raw, symbols }))?;
                }
                ("trace", _) => {
                    deliver(Action::Trace(raw.first().map_or(Value::String(b""), |&it| symbols.resolve(it))))?
                }
                ("tracemem", Some(value)) => deliver(Action::Tracemem(&values::memory(value)?))?,
                ("print", _) => {
                    deliver(Action::Print(Object { described: Described::Saved(&action.text), bytes: &[] }))?
                }
                ("exit", _) => deliver(Action::Exit(action.status))?,
                _ => {}
            }
        }
        Ok(())
    }

    pub fn printa(
        &mut self,
        fired: &Fired,
        table: &Table,
        values: &Values,
        consumer: &mut dyn Consumer,
    ) -> io::Result<()> {
        self.begin(fired, consumer)?;
        let columns = table.columns.iter().map(|column| &column.aggregation).collect();
        let joined = Snapshot::new(&[], &values.symbols, &fired.style).join(columns);
        let printa = Printa { table: &joined, format: table.format.as_ref(), is_replayed: true };
        consumer.action(&fired.firing(Fields::default()), Action::Printa(printa))
    }
}
