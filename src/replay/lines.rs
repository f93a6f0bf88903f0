//! The lines of a recording, as they are parsed. A member that version 1 lacks is optional or has a default.
//!
//! Values stay unparsed here, since only their types say how to read them.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::value::RawValue as Json;

use crate::events::{Loss, ProbeInfo};
use crate::output::format::json::parts::{Bounds, Cause, Column, Definition, Exact};
use crate::output::format::spelling;
use crate::output::{Fault, Message, Style};

/// Why a line cannot be used.
pub(super) type Damage = String;

pub(super) fn parse<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T, Damage> {
    serde_json::from_str(text).map_err(|error| error.to_string().replace(" line 1 column ", " column "))
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Record,
    Row,
    Table,
    Version,
    Options,
    Thread,
    Message,
    End,
    /// A type that a later release has added.
    Other,
}

const KINDS: [(&str, Kind); 12] = [
    ("record", Kind::Record),
    ("aggregation", Kind::Row),
    ("total", Kind::Row),
    ("table", Kind::Table),
    ("version", Kind::Version),
    ("options", Kind::Options),
    ("thread", Kind::Thread),
    ("error", Kind::Message),
    ("drop", Kind::Message),
    ("exited", Kind::Message),
    ("notice", Kind::Message),
    ("end", Kind::End),
];

const OPENING: &str = "{\"type\":\"";

impl Kind {
    /// rdtrace writes the type first, so a line is parsed twice only if another program has rewritten it.
    pub fn of(line: &str) -> Result<Kind, Damage> {
        #[derive(Deserialize)]
        struct Typed<'a> {
            r#type: &'a str,
        }
        let name = match line.strip_prefix(OPENING).and_then(|rest| rest.split_once('"')) {
            Some((name, _)) => name,
            None => parse::<Typed>(line)?.r#type,
        };
        Ok(KINDS.iter().find(|known| known.0 == name).map_or(Kind::Other, |known| known.1))
    }

    /// Whether a file that starts with this line, or with this part of one, can be a recording.
    pub fn may_start(line: &[u8]) -> bool {
        let line = String::from_utf8_lossy(line);
        let is_cut = KINDS.iter().any(|known| format!("{OPENING}{}", known.0).starts_with(&*line));
        is_cut || Kind::of(&line).is_ok_and(|kind| kind != Kind::Other)
    }
}

#[derive(Deserialize)]
pub(super) struct VersionNumber {
    pub version: u32,
}

#[derive(Deserialize)]
pub(super) struct Version {
    pub timestamp: u64,
    pub walltimestamp: u64,
    pub aggregations: Vec<Definition>,
    #[serde(default)]
    pub continues: bool,
}

#[derive(Deserialize)]
pub(super) struct Options {
    pub options: Style,
}

#[derive(Deserialize)]
pub(super) struct Thread {
    pub pid: i32,
    pub tid: i32,
    pub name: String,
}

/// A `record` line, or the `table` line of a `printa`, which has no actions.
#[derive(Deserialize)]
pub(super) struct Record<'a> {
    pub timestamp: u64,
    pub cpu: u32,
    pub pid: i32,
    pub tid: i32,
    #[serde(borrow)]
    pub probe: &'a Json,
    pub task: Option<u64>,
    pub clause: Option<u32>,
    #[serde(default)]
    pub continues: bool,
    #[serde(default)]
    pub more_clauses: bool,
    #[serde(default)]
    pub strsize: u32,
    #[serde(default, borrow)]
    pub actions: Vec<Action<'a>>,
}

/// The exact bytes of the strings that are not UTF-8.
pub(super) type Hex = Vec<Option<String>>;

#[derive(Deserialize)]
pub(super) struct Action<'a> {
    pub r#type: &'a str,
    #[serde(borrow)]
    pub value: Option<&'a Json>,
    #[serde(default, borrow)]
    pub values: Vec<&'a Json>,
    #[serde(default, borrow)]
    pub text: Cow<'a, str>,
    #[serde(default)]
    pub status: i32,
    #[serde(borrow)]
    pub fields: Option<&'a Json>,
    #[serde(default)]
    pub hex: Hex,
}

#[derive(Deserialize)]
pub(super) struct Table {
    pub cause: Cause,
    pub aggregations: Vec<Column>,
    pub format: Option<String>,
    #[serde(default)]
    pub hex: Hex,
    #[serde(default)]
    pub addresses: Vec<(u64, String)>,
}

/// The members of a row that are the same for every key of its aggregation.
#[derive(Deserialize)]
pub(super) struct RowHead<'a> {
    pub timestamp: Option<u64>,
    #[serde(borrow)]
    pub name: Cow<'a, str>,
    pub function: &'a str,
    #[serde(borrow)]
    pub key_names: &'a Json,
}

/// The other members.
#[derive(Deserialize)]
pub(super) struct Row<'a> {
    #[serde(borrow)]
    pub keys: Vec<&'a Json>,
    #[serde(default)]
    pub hex: Hex,
    pub value: Option<i64>,
    #[serde(default)]
    pub sum: i64,
    #[serde(default)]
    pub buckets: Vec<Bounds>,
    pub exact: Option<Exact>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub(super) enum Report {
    Error { count: u64, cause: String, location: String, probe: ProbeInfo, message: String },
    Drop { kind: String, count: u64, message: String },
    Exited { pid: i32, status: Option<i32>, signal: Option<i32> },
    Notice { message: String },
}

impl From<Report> for Message {
    fn from(report: Report) -> Message {
        match report {
            Report::Error { count, cause, location, probe, message } => {
                let number_after = |words: &str| message.split_once(words)?.1.split(' ').next()?.parse::<u32>().ok();
                let clause = number_after("enabled probe ID ").unwrap_or(1).saturating_sub(1);
                let fault =
                    Fault { probe, clause, location, statement: number_after(" in action #").unwrap_or(0), cause };
                if message.starts_with("error") { Message::Error(fault) } else { Message::Repeated { fault, count } }
            }
            Report::Drop { kind, count, message } => match Loss::ALL.into_iter().find(|&it| spelling::loss(it) == kind)
            {
                Some(what) => Message::Lost { what, count },
                None => Message::Notice(message),
            },
            Report::Exited { pid, status, signal } => {
                Message::ProcessExited { pid, status: libc::W_EXITCODE(status.unwrap_or(0), signal.unwrap_or(0)) }
            }
            Report::Notice { message } => Message::Notice(message),
        }
    }
}
