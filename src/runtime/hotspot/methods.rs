//! The names of Java methods, from their `Method` structures.
//!
//! An unloaded class leaves its memory to another. A class with a method on a stack can be unloaded only by a
//! collection that starts later, so names are kept until the count of collections changes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashMap;

use super::lines::{LineTables, Position};
use super::modified_utf8::decode;
use super::tables::{Field, Tables};
use crate::events::Frame;
use crate::unwind::{Evidence, Reader};

/// Redefining a class frees its old methods without a collection.
const KEPT_FOR: Duration = Duration::from_secs(1);

pub struct Methods {
    constant_part: Field,
    pool: Field,
    name_index: Field,
    pool_length: Field,
    pool_header: u64,
    holder: Field,
    class_pool: Field,
    class_name: Field,
    symbol_length: Field,
    symbol_body: u64,
    collections: Field,
    names: HashMap<u64, Frame>,
    /// When `names` was emptied, and the count of collections then.
    since: (Instant, Option<u64>),
    checked: bool,
    lines: Option<LineTables>,
    pub shows_lines: bool,
}

impl Methods {
    pub fn new(tables: &Tables, reader: &Reader) -> Option<Methods> {
        let heap = tables.value("Universe::_collectedHeap", reader)?;
        Some(Methods {
            constant_part: tables.field("Method::_constMethod")?,
            pool: tables.field("ConstMethod::_constants")?,
            name_index: tables.field("ConstMethod::_name_index")?,
            pool_length: tables.field("ConstantPool::_length")?,
            pool_header: tables.size("ConstantPool")?,
            holder: tables.field("ConstantPool::_pool_holder")?,
            class_pool: tables.field("InstanceKlass::_constants")?,
            class_name: tables.field("Klass::_name")?,
            symbol_length: tables.field("Symbol::_length")?,
            symbol_body: tables.offset("Symbol::_body")?,
            collections: tables.field("CollectedHeap::_total_collections")?.within(heap),
            names: HashMap::new(),
            since: (Instant::now(), None),
            checked: false,
            lines: LineTables::new(tables, reader),
            shows_lines: false,
        })
    }

    pub fn begin_walk(&mut self) {
        self.checked = false;
    }

    /// The frame for `method`, unless that is not the address of one.
    pub fn frame(&mut self, method: u64, reader: &Reader) -> Option<Frame> {
        if !std::mem::replace(&mut self.checked, true) {
            let collections = self.collections.get(reader);
            if self.since.1 != collections || self.since.0.elapsed() > KEPT_FOR {
                self.names.clear();
                self.since = (Instant::now(), collections);
            }
        }
        if !self.names.contains_key(&method) {
            self.names.insert(method, self.read(method, reader)?);
        }
        self.names.get(&method).cloned()
    }

    /// The file and the line of a position in `method`, if lines are shown.
    fn place(&self, method: u64, position: Option<Position>, reader: &Reader) -> Option<(Arc<str>, u32)> {
        self.lines.as_ref().filter(|_| self.shows_lines)?.place(method, position?, self, reader)
    }

    pub fn holds(&self, method: u64, position: Option<Position>, reader: &Reader) -> bool {
        self.lines
            .as_ref()
            .zip(position)
            .is_some_and(|(lines, position)| lines.offset(method, position, reader).is_some())
    }

    /// The frame for `method`, with that place.
    pub fn frame_at(&mut self, method: u64, position: Option<Position>, reader: &Reader) -> Option<Frame> {
        let mut frame = self.frame(method, reader)?;
        if let Frame::Java { place, .. } = &mut frame {
            *place = self.place(method, position, reader);
        }
        Some(frame)
    }

    /// Reads the name of `method` afresh, and gives the memory that it came from.
    pub fn evidence(&mut self, method: u64, reader: &Reader) -> Option<Evidence> {
        let (frame, evidence) = reader.witness(|| self.read(method, reader))?;
        self.names.insert(method, frame);
        Some(evidence)
    }

    fn read(&self, method: u64, reader: &Reader) -> Option<Frame> {
        let constant_part = self.constant_part.of(method, reader)?;
        let pool = self.pool.of(constant_part, reader)?;
        let holder = self.holder.of(pool, reader)?;
        // A class and its pool point to each other, though a redefined method keeps an older pool.
        self.holder.of(self.class_pool.of(holder, reader)?, reader).filter(|&class| class == holder)?;
        let method = self.constant(pool, self.name_index.of(constant_part, reader)?, reader)?;
        Some(Frame::Java { class: self.class_name(holder, reader)?, method, place: None })
    }

    pub fn class_name(&self, class: u64, reader: &Reader) -> Option<Arc<str>> {
        self.symbol(self.class_name.of(class, reader)?, reader)
    }

    /// The text at `index` in the constant pool of `class`.
    pub fn class_constant(&self, class: u64, index: u64, reader: &Reader) -> Option<Arc<str>> {
        self.constant(self.class_pool.of(class, reader)?, index, reader)
    }

    pub fn constant(&self, pool: u64, index: u64, reader: &Reader) -> Option<Arc<str>> {
        self.pool_length.of(pool, reader).filter(|&length| index < length)?;
        self.symbol(reader.pointer(pool.wrapping_add(self.pool_header), index.wrapping_mul(8))?, reader)
    }

    fn symbol(&self, symbol: u64, reader: &Reader) -> Option<Arc<str>> {
        let bytes = reader.bytes(symbol.wrapping_add(self.symbol_body), self.symbol_length.of(symbol, reader)?)?;
        decode(&bytes).filter(|name| !name.is_empty()).map(Arc::from)
    }
}
