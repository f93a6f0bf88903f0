//! The `pprof` format: a `Profile` message of pprof's `profile.proto`, compressed with gzip.
//!
//! Each `count` or `sum` that is keyed by a stack is one sample type, and its other keys are labels.

use std::io::{self, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use hashbrown::HashMap;
use prost::Message;

use super::{fit, spelling};
use crate::events::Frame;
use crate::output::{Snapshot, Value};

// The messages have only the fields that are written. A name or a unit is an index into `string_table`.

#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = 1)]
    sample_type: Vec<ValueType>,
    #[prost(message, repeated, tag = 3)]
    mapping: Vec<Mapping>,
    #[prost(message, repeated, tag = 4)]
    location: Vec<Location>,
    #[prost(message, repeated, tag = 5)]
    function: Vec<Function>,
    #[prost(string, repeated, tag = 6)]
    string_table: Vec<String>,
    #[prost(int64, tag = 14)]
    default_sample_type: i64,
}

/// The field `sample` of a `Profile`. Messages that follow each other are read as one, so samples need not be gathered.
#[derive(Message)]
struct OneSample {
    #[prost(message, required, tag = 2)]
    sample: Sample,
}

#[derive(Message)]
struct ValueType {
    #[prost(int64, tag = 1)]
    name: i64,
    #[prost(int64, tag = 2)]
    unit: i64,
}

#[derive(Message)]
struct Sample {
    #[prost(uint64, repeated, tag = 1)]
    location_id: Vec<u64>,
    #[prost(int64, repeated, tag = 2)]
    value: Vec<i64>,
    #[prost(message, repeated, tag = 3)]
    label: Vec<Label>,
}

#[derive(Message)]
struct Label {
    #[prost(int64, tag = 1)]
    key: i64,
    #[prost(int64, tag = 2)]
    text: i64,
}

#[derive(Message)]
struct Mapping {
    #[prost(uint64, tag = 1)]
    id: u64,
    #[prost(bool, tag = 7)]
    has_functions: bool,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = 1)]
    id: u64,
    #[prost(uint64, tag = 2)]
    mapping_id: u64,
    #[prost(message, repeated, tag = 4)]
    line: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = 1)]
    function_id: u64,
    #[prost(int64, tag = 2)]
    line: i64,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = 1)]
    id: u64,
    #[prost(int64, tag = 2)]
    name: i64,
    #[prost(int64, tag = 4)]
    filename: i64,
}

/// A profile's tables, and the id that each string, function and frame has in them.
#[derive(Default)]
struct Tables<'a> {
    profile: Profile,
    strings: HashMap<String, i64>,
    functions: HashMap<(i64, i64), u64>,
    locations: HashMap<&'a Frame, u64>,
}

impl<'a> Tables<'a> {
    fn string(&mut self, text: &str) -> i64 {
        let table = &mut self.profile.string_table;
        *self.strings.entry_ref(text).or_insert_with(|| {
            table.push(text.into());
            table.len() as i64 - 1
        })
    }

    fn name(&mut self, text: &str) -> i64 {
        self.string(&spelling::line(Value::String(text.as_bytes())))
    }

    fn location(&mut self, frame: &'a Frame) -> u64 {
        if let Some(&id) = self.locations.get(frame) {
            return id;
        }
        let (name, filename, line) = match frame {
            Frame::Native { module, function, .. } => (self.name(function), self.name(module), 0),
            Frame::Python { function, file, line } | Frame::Source { function, file, line, .. } => {
                (self.name(function), self.name(file), *line)
            }
            Frame::Java { place: Some((file, line)), .. } => {
                (self.name(&frame.function().to_string()), self.name(file), *line)
            }
            _ => (self.name(&frame.to_string()), 0, 0),
        };
        let Profile { function, location, .. } = &mut self.profile;
        let function_id = *self.functions.entry((name, filename)).or_insert_with(|| {
            function.push(Function { id: function.len() as u64 + 1, name, filename });
            function.len() as u64
        });
        let id = location.len() as u64 + 1;
        location.push(Location { id, mapping_id: 1, line: vec![Line { function_id, line: line.into() }] });
        self.locations.insert(frame, id);
        id
    }
}

pub(super) fn write(out: &mut dyn Write, results: Snapshot) -> io::Result<()> {
    let shown = results.aggregations.iter().filter(|it| fit::is_profile(&it.description));
    let shown: Vec<_> = shown.map(|aggregation| (&aggregation.description, results.unsorted(aggregation))).collect();
    let (mut out, mut tables) = (io::BufWriter::new(GzEncoder::new(out, Compression::fast())), Tables::default());
    // The format wants the empty string first.
    tables.string("");
    for (index, (description, table)) in shown.iter().enumerate() {
        let name = tables.string(if description.name.is_empty() { "value" } else { &description.name });
        let unit = tables.string("count");
        tables.profile.sample_type.push(ValueType { name, unit });
        let labels: Vec<i64> = spelling::key_names(&description.keys, &[]).iter().map(|it| tables.string(it)).collect();
        for row in table.rows() {
            let mut sample = Sample { value: vec![0; shown.len()], ..Sample::default() };
            sample.value[index] = row.measure(0).total();
            for (value, &key) in row.keys().zip(&labels) {
                match value {
                    Value::Stack(frames) => sample.location_id.extend(frames.iter().map(|it| tables.location(it))),
                    // pprof drops a label whose value is empty or the number 0, so numbers are written as text too.
                    Value::String([]) => sample.label.push(Label { key, text: tables.string("[empty]") }),
                    _ => sample.label.push(Label { key, text: tables.string(&spelling::line(value)) }),
                }
            }
            out.write_all(&OneSample { sample }.encode_to_vec())?;
        }
    }
    let mut profile = tables.profile;
    profile.default_sample_type = profile.sample_type.first().map_or(0, |first| first.name);
    // This tells pprof that every frame has its name already, so that it looks for no binary.
    profile.mapping.push(Mapping { id: 1, has_functions: true });
    out.write_all(&profile.encode_to_vec())?;
    out.into_inner().map_err(io::IntoInnerError::into_error)?.finish().map(drop)
}
