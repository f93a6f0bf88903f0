//! Gathers events, and makes a chunk of them. A chunk is complete in itself, and a file is any number of chunks.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hasher};

use hashbrown::HashMap;

use super::constants::Constants;
use super::metadata::{self, EXECUTION_SAMPLE, EventType, Field, Type};
use super::wire::Wire;
use crate::events::Frame;

const HEADER_BYTES: usize = 68;
/// The size of the first chunk, which is always the same so that it can be written again.
const INDEX_BYTES: usize = 32 << 10;
const METADATA_EVENT: u64 = 0;
const CONSTANTS_EVENT: u64 = 1;
/// The clock's ticks are nanoseconds since 1970, so that the runs of different hosts share one clock.
const TICKS_PER_SECOND: u64 = 1_000_000_000;
/// The flag which says that integers have a variable length.
const COMPRESSED_INTEGERS: u32 = 1;

/// The value of one field.
pub(super) enum Cell {
    Integer(u64),
    Double(f64),
    Text(String),
    /// The key of a string that many events have.
    Pooled(u64),
    Stack(Vec<Frame>),
}

/// What every event has.
#[derive(Clone, Copy)]
pub(super) struct Head {
    pub time: u64,
    pub duration: u64,
    pub thread: u64,
    pub stack: u64,
}

#[derive(Default)]
pub(super) struct Chunk {
    pub constants: Constants,
    /// The types of the whole file.
    types: Vec<EventType>,
    indices: HashMap<String, usize>,
    /// The events' bytes, end to end.
    bodies: Wire,
    /// For each event, where it ends in `bodies`, and the index of its type with the number of fields that this had then.
    events: Vec<(usize, Option<(usize, usize)>)>,
    /// The start of the earliest event and the end of the latest.
    times: Option<(u64, u64)>,
    last_end: Option<u64>,
}

/// Writes what readers show as "N/A", for a field that this firing did not record.
fn missing(wire: &mut Wire, field: &Field) {
    match field.of {
        Type::Int => wire.number(i32::MIN as u32 as u64),
        Type::Long => wire.number(i64::MIN as u64),
        Type::Double => wire.bytes(&f64::NAN.to_be_bytes()),
        Type::String => wire.null_string(),
        _ => wire.number(0),
    };
}

impl Chunk {
    pub fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    pub fn type_count(&self) -> usize {
        self.types.len()
    }

    pub fn size(&self) -> usize {
        self.bodies.0.len() + self.constants.size()
    }

    /// The index of the event type of this name, which is declared if it is new.
    pub fn event_type(&mut self, name: &str, label: &str, category: &str) -> usize {
        *self.indices.entry_ref(name).or_insert_with(|| {
            let id = EXECUTION_SAMPLE + 1 + self.types.len() as u64;
            let (name, label, category) = (name.into(), label.into(), category.into());
            self.types.push(EventType { id, name, label, category, fields: Vec::new(), first_fields: None });
            self.types.len() - 1
        })
    }

    /// The position of a field in a type, which gains it if need be. The field gets a number after its name if the name
    /// belongs to a field of another type, or to a position that `is_taken`.
    pub fn field(&mut self, of: usize, wanted: &Field, is_taken: impl Fn(usize) -> bool) -> usize {
        let (fields, mut candidate) = (&mut self.types[of].fields, std::borrow::Cow::Borrowed(wanted));
        for number in 2.. {
            match fields.iter().position(|field| field.name == candidate.name) {
                Some(at) if fields[at] == *candidate && !is_taken(at) => return at,
                Some(_) => candidate.to_mut().name = format!("{}_{number}", wanted.name),
                None => break,
            }
        }
        fields.push(candidate.into_owned());
        fields.len() - 1
    }

    fn close_event(&mut self, head: Head, shape: Option<(usize, usize)>) {
        let (start, end) = self.times.unwrap_or((u64::MAX, 0));
        self.times = Some((start.min(head.time), end.max(head.time.saturating_add(head.duration))));
        self.events.push((self.bodies.0.len(), shape));
    }

    pub fn sample(&mut self, head: Head, state: &str) {
        let state = self.constants.text(Type::ThreadState, state);
        self.bodies.numbers([EXECUTION_SAMPLE, head.time, head.thread, head.stack, state]);
        self.close_event(head, None);
    }

    /// Adds an event. Each cell comes with the position of its field.
    pub fn event(&mut self, of: usize, head: Head, cells: &[(usize, Cell)]) {
        let (EventType { id, fields, .. }, wire) = (&self.types[of], &mut self.bodies);
        wire.numbers([*id, head.time, head.duration, head.thread, head.stack]);
        for (position, field) in fields.iter().enumerate() {
            match cells.iter().find(|cell| cell.0 == position).map(|cell| &cell.1) {
                Some(&Cell::Integer(bits)) if field.of == Type::Int => _ = wire.number(u64::from(bits as u32)),
                Some(&Cell::Integer(bits)) => _ = wire.number(bits),
                Some(Cell::Double(double)) => _ = wire.bytes(&double.to_be_bytes()),
                Some(Cell::Text(text)) => _ = wire.string(text),
                Some(&Cell::Pooled(key)) => _ = wire.pooled_string(key),
                Some(Cell::Stack(frames)) => _ = wire.number(self.constants.stack(frames)),
                None => missing(wire, field),
            }
        }
        self.close_event(head, Some((of, fields.len())));
    }

    /// The time of the earliest event, if there is any.
    pub fn start(&self) -> Option<u64> {
        self.times.map(|(start, _)| start)
    }

    /// Gives the bytes of the chunk, which must not be empty, and starts the next. It begins where the last one ended,
    /// unless it has a slice that began earlier.
    pub fn take(&mut self) -> Vec<u8> {
        let (first, end) = self.times.take().expect("the chunk has an event");
        let start = self.last_end.replace(end).map_or(first, |last| last.min(first));
        let (mut body, mut used, mut from) = (Wire::default(), BTreeSet::new(), 0);
        for (to, shape) in self.events.drain(..) {
            // Its type may have gained fields since the event was added.
            let mut later = Wire::default();
            if let Some((of, count)) = shape {
                self.types[of].fields[count..].iter().for_each(|field| missing(&mut later, field));
                used.insert(of);
            }
            body.event(&[&self.bodies.0[std::mem::replace(&mut from, to)..to], &later.0]);
        }
        self.bodies.0.clear();
        for &of in &used {
            let EventType { first_fields, fields, .. } = &mut self.types[of];
            first_fields.get_or_insert(fields.len());
        }
        let types = metadata::describe(used.into_iter().map(|of| (&self.types[of], self.types[of].fields.len())));
        assemble(body, &self.constants.take(), &types, (start, end), 0)
    }

    /// A chunk of [`INDEX_BYTES`] with no event, which declares as many of the types written so far as it has room for.
    pub fn index(&self, time: u64) -> Vec<u8> {
        let mut known: Vec<_> = self.types.iter().filter_map(|it| Some((it, it.first_fields?))).collect();
        loop {
            let types = metadata::describe(known.iter().copied());
            let chunk = assemble(Wire::default(), &Constants::default().take(), &types, (time, time), INDEX_BYTES);
            if chunk.len() == INDEX_BYTES {
                return chunk;
            }
            known.truncate(known.len() / 2);
        }
    }
}

/// Puts a chunk together from its events, its constants and its types. It is padded to at least `least` bytes.
fn assemble(mut body: Wire, constants: &Wire, types: &Wire, (start, end): (u64, u64), least: usize) -> Vec<u8> {
    let constants_at = HEADER_BYTES + body.0.len();
    // After the time come the duration, the distance to an earlier event of constants, and the flags.
    body.event(&[&Wire::default().numbers([CONSTANTS_EVENT, start, 0, 0, 0]).0, &constants.0]);
    let metadata_at = HEADER_BYTES + body.0.len();
    // A reader keeps the last chunk's types if their id is the same.
    let (mut id, mut head) = (DefaultHasher::new(), Wire::default());
    id.write(&types.0);
    head.numbers([METADATA_EVENT, start, 0, id.finish() >> 1]);
    // Readers skip what follows the types in their event. The size of a padded event takes three bytes.
    let padding = vec![0; least.saturating_sub(metadata_at + 3 + head.0.len() + types.0.len())];
    body.event(&[&head.0, &types.0, &padding]);

    let places = [HEADER_BYTES + body.0.len(), constants_at, metadata_at].map(|place| (place as u64).to_be_bytes());
    let times = [start, end - start, start, TICKS_PER_SECOND].map(u64::to_be_bytes);
    // The magic number is followed by the version, 2.0.
    [b"FLR\0\0\x02\0\0", places.as_flattened(), times.as_flattened(), &COMPRESSED_INTEGERS.to_be_bytes(), &body.0]
        .concat()
}
