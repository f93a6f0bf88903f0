//! Objects in the Java heap, read from outside: references, classes, fields and strings.
//!
//! The collector may move an object at any time, so each is checked to be of the class that is expected.

use std::iter::successors;

use hashbrown::HashMap;

use super::fields::field_offset;
use super::methods::Methods;
use super::tables::Tables;
use super::zgc::Zgc;
use crate::unwind::Reader;

const MAX_SUPERCLASSES: usize = 64;
const MAX_STRING: u64 = 1 << 16;

/// The base and the shift by which 32 bits stand for an address.
#[derive(Clone, Copy)]
struct Compression(u64, u32);

impl Compression {
    /// `None` unless `flag` is on. The two values moved out of the structure `holder` in JDK 24.
    fn read((flag, class, holder): (&str, &str, &str), tables: &Tables, reader: &Reader) -> Option<Compression> {
        let part = |name| {
            let names = [format!("{class}::{name}"), format!("{class}::{holder}.{name}")];
            names.iter().find_map(|name| tables.value(name, reader))
        };
        tables.flag(flag, reader).filter(|&is_on| is_on)?;
        Some(Compression(part("_base")?, (part("_shift")? % 64) as u32))
    }

    fn expand(self, narrow: u64) -> Option<u64> {
        (narrow != 0).then(|| self.0.wrapping_add(narrow << self.1))
    }
}

/// How one object refers to another.
pub struct References {
    compression: Option<Compression>,
    /// Present under ZGC, with what has been understood of its structures.
    zgc: Option<Option<Zgc>>,
}

impl References {
    pub fn new(tables: &Tables, reader: &Reader) -> References {
        let compression = Compression::read(("UseCompressedOops", "CompressedOops", "_narrow_oop"), tables, reader);
        References { compression, zgc: (tables.flag("UseZGC", reader) == Some(true)).then(|| Zgc::new(tables, reader)) }
    }

    /// The object that a handle refers to. A handle is never compressed.
    pub fn of_handle(&self, handle: u64, reader: &Reader) -> Option<u64> {
        let word = reader.pointer(handle, 0)?;
        self.zgc.as_ref().map_or(Some(word), |zgc| zgc.as_ref()?.follow(word, reader))
    }

    /// The object that a field refers to.
    pub fn of_field(&self, object: u64, field: u64, reader: &Reader) -> Option<u64> {
        match self.compression {
            Some(compression) => compression.expand(reader.unsigned(object.wrapping_add(field), 4)?),
            None => self.of_handle(object.wrapping_add(field), reader),
        }
    }
}

/// An object, and its class.
#[derive(Clone, Copy)]
pub struct Object {
    pub address: u64,
    class: u64,
}

pub struct Heap {
    pub tables: Tables,
    methods: Methods,
    references: References,
    classes: Option<Compression>,
    /// With compact headers, the class is in the mark word, above so many bits.
    class_shift: Option<u32>,
    /// Shenandoah leaves an object's new address in the mark word of its old copy.
    forwards: bool,
    /// The offsets of the fields that have been found, each by the class that declares it and its name.
    fields: HashMap<(&'static str, &'static str), (u64, u64)>,
}

impl Heap {
    pub fn new(tables: Tables, reader: &Reader) -> Option<Heap> {
        let is_on = |flag| tables.flag(flag, reader) == Some(true);
        let names = ("UseCompressedClassPointers", "CompressedKlassPointers", "_narrow_klass");
        Some(Heap {
            methods: Methods::new(&tables, reader)?,
            references: References::new(&tables, reader),
            classes: Compression::read(names, &tables, reader),
            class_shift: is_on("UseCompactObjectHeaders").then_some(42),
            forwards: is_on("UseShenandoahGC"),
            fields: HashMap::new(),
            tables,
        })
    }

    fn object(&self, mut address: u64, reader: &Reader) -> Option<Object> {
        if self.forwards && reader.unsigned(address, 1)? & 3 == 3 {
            address = reader.word(address)? & !7;
        }
        let class = match (self.classes, self.class_shift) {
            // The low half of the mark changes whenever the object is locked.
            (Some(classes), Some(shift)) => classes.expand(reader.unsigned(address.wrapping_add(4), 4)? << 32 >> shift),
            (Some(classes), None) => classes.expand(reader.unsigned(address.wrapping_add(8), 4)?),
            (None, _) => reader.pointer(address, 8),
        };
        Some(Object { address, class: class? })
    }

    /// The object behind the `OopHandle` or the `WeakHandle` at `address`.
    pub fn held_at(&self, address: u64, reader: &Reader) -> Option<Object> {
        self.object(self.references.of_handle(reader.pointer(address, 0)?, reader)?, reader)
    }

    /// Whether the word at `address`, among a thread's own, refers to `object`. Under ZGC such a word has no colour, and
    /// is mended only when the thread runs.
    pub fn is_root(&self, address: u64, object: Object, reader: &Reader) -> bool {
        reader.word(address).is_some_and(|word| match &self.references.zgc {
            Some(Some(zgc)) => word == object.address || zgc.has_moved(word, object.address, reader),
            _ => self.object(word, reader).is_some_and(|it| it.address == object.address),
        })
    }

    pub fn class_name(&self, class: u64, reader: &Reader) -> Option<std::sync::Arc<str>> {
        self.methods.class_name(class, reader)
    }

    /// Where `object` has a field that a class of the JDK declares, if it is an instance of that class.
    pub fn offset(&mut self, object: Object, field: (&'static str, &'static str), reader: &Reader) -> Option<u64> {
        let parent = self.tables.offset("Klass::_super")?;
        let mut classes = successors(Some(object.class), |&class| reader.pointer(class, parent)).take(MAX_SUPERCLASSES);
        if let Some(&(declaring, offset)) = self.fields.get(&field) {
            return classes.any(|class| class == declaring).then_some(offset);
        }
        let class = classes.find(|&class| self.methods.class_name(class, reader).as_deref() == Some(field.0))?;
        let offset = field_offset(class, field.1, &self.tables, &self.methods, reader)?;
        self.fields.insert(field, (class, offset));
        Some(offset)
    }

    pub fn reference(&mut self, of: Object, field: (&'static str, &'static str), reader: &Reader) -> Option<Object> {
        let offset = self.offset(of, field, reader)?;
        self.object(self.references.of_field(of.address, offset, reader)?, reader)
    }

    pub fn number(
        &mut self,
        of: Object,
        field: (&'static str, &'static str),
        size: usize,
        reader: &Reader,
    ) -> Option<u64> {
        reader.unsigned(of.address.wrapping_add(self.offset(of, field, reader)?), size)
    }

    /// The characters of a `java.lang.String`.
    pub fn string(&mut self, string: Object, reader: &Reader) -> Option<String> {
        let array = self.reference(string, ("java/lang/String", "value"), reader)?;
        let is_latin = self.number(string, ("java/lang/String", "coder"), 1, reader)? == 0;
        // The layout of an array is negative. It has the size of the header, and the logarithm of that of an element.
        let [0, _, header, 0x80..=0xff] =
            reader.array(array.class.wrapping_add(self.tables.offset("Klass::_layout_helper")?))?
        else {
            return None;
        };
        let length_at = if self.class_shift.is_some() {
            8
        } else if self.classes.is_some() {
            12
        } else {
            16
        };
        let length = reader.unsigned(array.address.wrapping_add(length_at), 4)?.min(MAX_STRING);
        let bytes = reader.bytes(array.address.wrapping_add(header.into()), length)?;
        Some(match is_latin {
            true => bytes.into_iter().map(char::from).collect(),
            false => {
                String::from_utf16_lossy(&Vec::from_iter(bytes.as_chunks().0.iter().copied().map(u16::from_le_bytes)))
            }
        })
    }

    /// An object as `jstack` shows it, but with the name of the class that a `Class` stands for.
    pub fn describe(&self, object: Object, reader: &Reader) -> Option<String> {
        let name = |class| Some(self.methods.class_name(class, reader)?.replace('/', "."));
        let mut class = name(object.class)?;
        let mirrored =
            || name(reader.pointer(object.address, self.tables.value("java_lang_Class::_klass_offset", reader)?)?);
        if let Some(mirrored) = (class == "java.lang.Class").then(mirrored).flatten() {
            class = format!("{class} for {mirrored}");
        }
        Some(format!("<{:#018x}> (a {class})", object.address))
    }
}
