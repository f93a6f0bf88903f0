//! The classes that a JVM has loaded, with their methods and fields, read from its memory while it runs.
//!
//! Nothing is stopped or loaded, so a class that comes or goes meanwhile may be missed. Every loop is bounded.

use std::iter::successors;
use std::sync::Arc;

use super::declaration::{Method, Obstacle};
use super::fields::{Field, declared_fields, field_offset};
use super::frozen::boot_class;
use super::methods::Methods;
use super::tables::Tables;
use crate::elf::Module;
use crate::unwind::Reader;

const MAX_CLASSES: usize = 1 << 20;
const MAX_ANCESTORS: usize = 256;
const INTERFACE_OR_ABSTRACT: u64 = 0x0600;

// The parts that a `ConstMethod` has, by their bits in its flags.
const THROWS: u64 = 2;
const LOCALS: u64 = 4;
const HANDLERS: u64 = 8;
const GENERIC_SIGNATURE: u64 = 16;
const PARAMETERS: u64 = 32;
const MADE_BY_THE_JVM: u64 = 64;
const ANNOTATIONS: u64 = 128 | 256 | 512 | 1024;

#[derive(Clone)]
pub struct Class {
    address: u64,
    /// With slashes.
    pub name: Arc<str>,
}

/// The offsets of a string's array and of its encoding, and that of the first element in an array of bytes.
#[derive(Clone, Copy)]
pub struct StringLayout {
    pub value: u16,
    pub coder: u16,
    pub elements: u16,
}

pub struct Classes {
    tables: Tables,
    symbols: Methods,
}

impl Classes {
    /// `None` if these modules hold no JVM that has started.
    pub fn load(modules: &[Module], reader: &Reader) -> Option<Classes> {
        let tables = Tables::load(modules, reader).ok()?;
        Some(Classes { symbols: Methods::new(&tables, reader)?, tables })
    }

    /// The JDK's major version.
    pub fn version(&self, reader: &Reader) -> Option<u64> {
        self.tables.value("Abstract_VM_Version::_vm_major_version", reader)
    }

    /// The value of a boolean `-XX` flag.
    pub fn flag(&self, name: &str, reader: &Reader) -> Option<bool> {
        self.tables.flag(name, reader)
    }

    /// Those of every loader, but for arrays and hidden classes, which cannot be changed.
    pub fn all(&self, reader: &Reader) -> Option<Vec<Class>> {
        let offset = |name| self.tables.offset(name);
        let (next_loader, first) = (offset("ClassLoaderData::_next")?, offset("ClassLoaderData::_klasses")?);
        let (head, next) = (reader.pointer(offset("ClassLoaderDataGraph::_head")?, 0), offset("Klass::_next_link")?);
        let loaders = successors(head, |&loader| reader.pointer(loader, next_loader)).take(MAX_CLASSES);
        let of_loader = |loader| successors(reader.pointer(loader, first), |&class| reader.pointer(class, next));
        let named = |address| Some(Class { address, name: self.symbols.class_name(address, reader)? });
        let classes = loaders.flat_map(of_loader).take(MAX_CLASSES).filter_map(named);
        Some(classes.filter(|class| !class.name.starts_with('[') && !class.name.contains("+0x")).collect())
    }

    pub fn string_layout(&self, reader: &Reader) -> Option<StringLayout> {
        let Classes { tables, symbols } = self;
        let class = |name| boot_class(name, tables, symbols, reader);
        let string = class("java/lang/String")?;
        let field = |name| Some(u8::try_from(field_offset(string, name, tables, symbols, reader)?).ok()?.into());
        // The layout of an array has the size of its header in its third byte.
        let elements = (self.read("Klass::_layout_helper", class("[B")?, reader)? >> 16 & 0xff) as u16;
        Some(StringLayout { value: field("value")?, coder: field("coder")?, elements })
    }

    fn read(&self, field: &str, base: u64, reader: &Reader) -> Option<u64> {
        self.tables.field(field)?.of(base, reader)
    }

    /// The access flags are a structure, whose first two bytes are those of the class file.
    fn access(&self, field: &str, base: u64, reader: &Reader) -> Option<u64> {
        reader.unsigned(base.wrapping_add(self.tables.offset(field)?), 2)
    }

    /// The methods of `class` whose names are `wanted`.
    pub fn methods(&self, class: &Class, wanted: impl Fn(&str) -> bool, reader: &Reader) -> Vec<Method> {
        let all = || {
            let array = self.read("InstanceKlass::_methods", class.address, reader)?;
            let count = self.read("Array<int>::_length", array, reader)?.min(u16::MAX.into());
            let first = array.wrapping_add(self.tables.offset("Array<Method*>::_data")?);
            Some((0..count).filter_map(move |index| reader.pointer(first, 8 * index)))
        };
        all().into_iter().flatten().filter_map(|method| self.method(method, &wanted, reader)).collect()
    }

    fn method(&self, address: u64, wanted: impl Fn(&str) -> bool, reader: &Reader) -> Option<Method> {
        let part = self.read("Method::_constMethod", address, reader)?;
        let pool = self.read("ConstMethod::_constants", part, reader)?;
        let text = |index| self.symbols.constant(pool, index, reader).map(|text| text.to_string());
        let name = text(self.read("ConstMethod::_name_index", part, reader)?).filter(|name| wanted(name))?;
        let descriptor = text(self.read("ConstMethod::_signature_index", part, reader)?)?;
        let access = self.access("Method::_access_flags", address, reader)?;
        let flags = self.tables.any_field(&["ConstMethod::_flags._flags", "ConstMethod::_flags"])?.of(part, reader)?;
        (flags & MADE_BY_THE_JVM == 0).then_some(())?;
        let mut method = Method::new(name, descriptor, access as u16)?;
        if self.read("Method::_intrinsic_id", address, reader)? != 0 {
            method.obstacle.get_or_insert(Obstacle::Intrinsic);
        }
        method.note_code_size(self.read("ConstMethod::_code_size", part, reader)? as usize);

        // The tables lie backwards from the end, each before its length.
        let size = self.read("ConstMethod::_constMethod_size", part, reader)?;
        let after =
            8 * u64::from((flags & ANNOTATIONS).count_ones()) + if flags & GENERIC_SIGNATURE != 0 { 2 } else { 0 };
        let mut end = part.wrapping_add(size.wrapping_mul(8)).wrapping_sub(after);
        let mut table = |flag: u64, width: u64| {
            let length =
                if flags & flag == 0 { return Some(Vec::new()) } else { reader.unsigned(end.wrapping_sub(2), 2)? };
            end = end.wrapping_sub(2 + length * width);
            Some(Vec::from_iter((0..length).map(|row| end.wrapping_add(row * width))))
        };
        let (parameters, _, _, locals) =
            (table(PARAMETERS, 4)?, table(THROWS, 2)?, table(HANDLERS, 8)?, table(LOCALS, 12)?);
        let column = |row: u64, index: u64| reader.unsigned(row.wrapping_add(2 * index), 2);
        method.name_parameters(parameters.into_iter().map(|row| text(column(row, 0)?)));
        for row in locals {
            method.name_local(column(row, 0)? as u16, column(row, 5)? as u16, || text(column(row, 2)?));
        }
        Some(method)
    }

    /// Whether an instance of `class` may have fields that it does not declare or inherit.
    pub fn is_extended(&self, class: &Class, reader: &Reader) -> bool {
        self.read("Klass::_subklass", class.address, reader) != Some(0)
            || self
                .access("Klass::_access_flags", class.address, reader)
                .is_none_or(|it| it & INTERFACE_OR_ABSTRACT != 0)
    }

    /// The fields of the instances of `class`, its own first.
    pub fn fields(&self, class: &Class, reader: &Reader) -> Option<Vec<Field>> {
        let parent = |&class: &u64| self.read("Klass::_super", class, reader).filter(|&parent| parent != 0);
        let lineage = successors(Some(class.address), parent).take(MAX_ANCESTORS);
        let each = lineage.map(|class| declared_fields(class, &self.tables, &self.symbols, reader));
        Some(each.collect::<Option<Vec<_>>>()?.into_iter().flatten().collect())
    }
}
