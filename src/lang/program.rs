//! What the checker is told of the traced program's own variables and types.
//!
//! A structure of a large program leads to thousands of others, so each is *deferred*: it is read only when a script has
//! a value of that type, or a pointer to one.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::ast::Name;
use super::probe_type::{RecordType, TypeForm};
use super::types::Type;
use crate::vm::Global;

pub trait RecordSource: std::fmt::Debug + Send + Sync {
    fn name(&self) -> &Name;

    /// Tells it from other sources, though those may give the same record.
    fn id(&self) -> u64;

    /// `None` if the program only declares the record. The error has a cause and a remedy.
    fn read(&self) -> Result<Option<Layout>, String>;
}

#[derive(Clone, Debug)]
pub struct Deferred(pub Arc<dyn RecordSource>);

impl PartialEq for Deferred {
    fn eq(&self, other: &Deferred) -> bool {
        self.0.id() == other.0.id()
    }
}

impl Eq for Deferred {}

pub struct Layout {
    /// Equal for the records that are one type.
    pub key: u64,
    pub record: RecordType,
    pub contents: Option<Contents>,
}

/// The elements of a record that is a string, a slice or a vector.
#[derive(Clone, Debug)]
pub struct Contents {
    /// The offset of the pointer to the first.
    pub data: u32,
    pub length: Length,
    pub element: TypeForm,
    pub is_text: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Length {
    /// The offset of their number.
    Count(u32),
    /// The offset of a pointer past the last.
    End(u32),
    /// If the first byte is even, it is twice the length and the text follows it. Otherwise the second word is the length
    /// and the third is the pointer.
    InFirstByte,
}

/// What kind of thing a name after a backquote is to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sought {
    Value,
    Typedef,
    Record,
    Enumeration,
}

/// What such a name means.
pub enum Scoped {
    /// With its type, or the reason why that is not known.
    Global(Global, Result<TypeForm, String>),
    Constant(u64, TypeForm),
    Type(TypeForm),
}

/// The type of a variable at every site of a description.
pub struct Typed {
    pub form: TypeForm,
    pub digest: u64,
}

/// Why a description's sites give no such variable.
pub struct Untyped {
    /// The cause, a semicolon and the remedy.
    pub why: String,
    /// There is no DWARF for a site, so `args[N]` is what `argN` is.
    pub is_undescribed: bool,
}

/// The program's types among those of a script.
#[derive(Clone, Debug, Default)]
pub(super) struct ProgramTypes {
    /// Whether any script has used one.
    pub are_used: bool,
    /// Whether a script has a runtime's floating-point numbers, which are shown as the program's are.
    pub has_floats: bool,
    /// The incomplete type that stands for each source, by its id, and the reverse.
    pub stand_ins: HashMap<u64, Type>,
    pub sources: HashMap<Type, Deferred>,
    /// The records that have been read, by the ids of their sources and by their keys.
    pub read: HashMap<u64, Type>,
    pub by_key: HashMap<u64, Type>,
    /// Every one of those, with its contents.
    pub records: HashMap<Type, Option<Contents>>,
    /// The pointer types that are references, by what they refer to.
    pub references: HashMap<Type, Type>,
    /// The enumerations, which are shown by name.
    pub enumerations: HashSet<Type>,
}
