//! The description of its own structures that HotSpot exports for debuggers: `gHotSpotVMStructs` and its siblings.

use hashbrown::HashMap;

use crate::elf::Module;
use crate::runtime::{Unloadable, exported};
use crate::unwind::Reader;

const MAX_ENTRIES: u64 = 20_000;

/// Fields are named `Type::field`.
pub struct Tables {
    /// Each field's offset, or its address if it is static, and the name of its type.
    fields: HashMap<String, (u64, String)>,
    /// The size, and whether the type is a signed integer.
    types: HashMap<String, (u64, bool)>,
    constants: HashMap<String, i64>,
    pub library: Module,
}

/// An integer or a pointer in a structure. A static one is at its offset from address zero.
#[derive(Clone, Copy)]
pub struct Field {
    offset: u64,
    size: usize,
    signed: bool,
}

impl Field {
    /// A pointer that the tables do not list.
    pub fn pointer(offset: u64) -> Field {
        Field { offset, size: 8, signed: false }
    }

    /// The value, extended to 64 bits.
    pub fn of(self, base: u64, reader: &Reader) -> Option<u64> {
        let value = reader.unsigned(base.wrapping_add(self.offset), self.size)?;
        let unused = 64 - 8 * self.size as u32;
        Some(if self.signed { ((value << unused) as i64 >> unused) as u64 } else { value })
    }

    /// The value of a static field.
    pub fn get(self, reader: &Reader) -> Option<u64> {
        self.of(0, reader)
    }

    /// This field of a structure that is embedded at `offset`.
    pub fn within(self, offset: u64) -> Field {
        Field { offset: self.offset.wrapping_add(offset), ..self }
    }
}

impl Tables {
    /// The tables of a JVM that has read its flags and made its heap and its code cache.
    pub fn load(modules: &[Module], reader: &Reader) -> Result<Tables, Unloadable> {
        let (library, _) = exported(modules, "libjvm", "gHotSpotVMStructs").ok_or(Unloadable::Absent)?;
        let tables = Tables::read(library, reader).ok_or(Unloadable::Starting)?;
        match tables.value("Universe::_collectedHeap", reader) {
            None | Some(0) => Err(Unloadable::Starting),
            Some(_) => Ok(tables),
        }
    }

    fn read(library: &Module, reader: &Reader) -> Option<Tables> {
        let variable = |name: String| reader.word(library.address(library.elf.exported(&name)?.address).0);
        let flag = |address| Some(reader.unsigned(address, 4)? != 0);
        let text = |address| reader.name(reader.pointer(address, 0)?);
        // The addresses of some columns in each row. The first is a name, which the last row lacks.
        let rows = |table: &str, columns: &[&str]| {
            let first = variable(format!("gHotSpotVM{table}s"))?;
            let stride = variable(format!("gHotSpotVM{table}EntryArrayStride")).filter(|&stride| stride != 0)?;
            let offset = |column| variable(format!("gHotSpotVM{table}Entry{column}Offset"));
            let offsets: Vec<u64> = columns.iter().map(offset).collect::<Option<_>>()?;
            let starts = (0..MAX_ENTRIES).map(move |index| first.wrapping_add(index.wrapping_mul(stride)));
            let rows = starts.map(move |row| offsets.iter().map(|offset| row.wrapping_add(*offset)).collect());
            Some(rows.take_while(|row: &Vec<u64>| reader.pointer(row[0], 0).is_some()))
        };
        let field = |row: Vec<u64>| {
            let place = reader.word(if flag(row[3])? { row[5] } else { row[4] })?;
            Some((format!("{}::{}", text(row[0])?, text(row[1])?), (place, text(row[2]).unwrap_or_default())))
        };
        let kind = |row: Vec<u64>| Some((text(row[0])?, (reader.word(row[1])?, flag(row[2])? && !flag(row[3])?)));
        let constant = |row: Vec<u64>| Some((text(row[0])?, i64::from(reader.unsigned(row[1], 4)? as i32)));
        let columns = ["TypeName", "FieldName", "TypeString", "IsStatic", "Offset", "Address"];
        Some(Tables {
            fields: rows("Struct", &columns)?.filter_map(field).collect(),
            types: rows("Type", &["TypeName", "Size", "IsIntegerType", "IsUnsigned"])?.filter_map(kind).collect(),
            constants: rows("IntConstant", &["Name", "Value"])?.filter_map(constant).collect(),
            library: library.clone(),
        })
    }

    pub fn offset(&self, name: &str) -> Option<u64> {
        Some(self.fields.get(name)?.0)
    }

    pub fn field(&self, name: &str) -> Option<Field> {
        let (offset, kind) = self.fields.get(name)?;
        let kind = kind.trim_start_matches("const ");
        let (size, signed) = if kind.contains('*') { (8, false) } else { *self.types.get(kind)? };
        (1..=8).contains(&size).then_some(Field { offset: *offset, size: size as usize, signed })
    }

    /// The first of `names` that this JVM has: fields move between classes from one release to the next.
    pub fn any_field(&self, names: &[&str]) -> Option<Field> {
        names.iter().find_map(|name| self.field(name))
    }

    /// A static pointer by its linker's name, if the library has kept its symbols.
    pub fn unlisted(&self, symbol: &str) -> Option<Field> {
        Some(Field::pointer(self.library.address(self.library.elf.symbol(symbol)?.address).0))
    }

    /// The value of a static field.
    pub fn value(&self, name: &str, reader: &Reader) -> Option<u64> {
        self.field(name)?.get(reader)
    }

    pub fn size(&self, kind: &str) -> Option<u64> {
        Some(self.types.get(kind)?.0)
    }

    pub fn constant(&self, name: &str) -> Option<i64> {
        self.constants.get(name).copied()
    }

    /// The value of the boolean `-XX` flag `name`.
    pub fn flag(&self, name: &str, reader: &Reader) -> Option<bool> {
        Some(reader.unsigned(self.flag_address(name, reader)?, 1)? != 0)
    }

    pub fn flag_address(&self, name: &str, reader: &Reader) -> Option<u64> {
        reader.pointer(self.described_flag(name, reader)?, self.offset("JVMFlag::_addr")?)
    }

    /// Whether an option, or the JVM itself, has given the flag a value.
    pub fn is_flag_given(&self, name: &str, reader: &Reader) -> Option<bool> {
        const ORIGIN: u64 = 15;
        let bits = self.described_flag(name, reader)?.wrapping_add(self.offset("JVMFlag::_flags")?);
        Some(reader.unsigned(bits, 4)? & ORIGIN != 0)
    }

    /// The address of the flag's `JVMFlag`.
    fn described_flag(&self, name: &str, reader: &Reader) -> Option<u64> {
        let (first, size) = (self.value("JVMFlag::flags", reader)?, self.size("JVMFlag")?);
        let name_at = self.offset("JVMFlag::_name")?;
        let count = self.value("JVMFlag::numFlags", reader)?.min(MAX_ENTRIES);
        let is_it = |flag: &u64| reader.pointer(*flag, name_at).and_then(|at| reader.name(at)).as_deref() == Some(name);
        (0..count).map(|index| first.wrapping_add(index.wrapping_mul(size))).find(is_it)
    }
}
