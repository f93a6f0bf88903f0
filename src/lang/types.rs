//! C's types and D's `string`, laid out as on x86-64 Linux.
//!
//! Typedefs and qualifiers are resolved away and derived types are interned, so two types are the same exactly when
//! their ids are.

use std::collections::HashMap;
use std::sync::Arc;

use super::ast::Name;
use super::tree::{Field, Int, Repr, Shape, ShapeKind, SymbolStyle};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Type(u32);

#[derive(Clone, Debug)]
pub enum Def {
    /// A type with no parts, by its name.
    Simple(&'static str, Repr),
    Pointer(Type),
    /// The length is 0 if it was left out.
    Array(Type, u32),
    /// A structure or union, with its members once it is complete.
    Record(Name, Option<Arc<[Member]>>),
    /// An enumeration, with its values and the integer that holds them.
    Enum(Name, Arc<[(String, i64)]>, Int),
    /// A name in a provider file that only the C compiler knows.
    Foreign(Name),
}

#[derive(Clone, Debug)]
pub struct Member {
    pub name: Name,
    pub ty: Type,
    pub offset: u32,
    /// A bit-field's first bit and width.
    pub bits: Option<(u8, u8)>,
}

#[derive(Clone, Debug)]
struct Entry {
    def: Def,
    /// The size in bytes, which is 0 if it is not known.
    size: u32,
    align: u32,
    depth: u32,
}

const fn int(bytes: u8, signed: bool) -> Repr {
    Repr::Int(Int { bytes, signed })
}

macro_rules! simple_types {
    ($($id:literal $constant:ident $name:literal $repr:expr,)*) => {
        impl Type {
            $(pub const $constant: Type = Type($id);)*
        }
        const SIMPLE: &[(&str, Repr)] = &[$(($name, $repr)),*];
    };
}

// D cannot compute with floating-point values, so they are held as their bits.
simple_types! {
    0 VOID "void" Repr::Void,
    1 CHAR "char" int(1, true),
    2 UCHAR "unsigned char" int(1, false),
    3 SHORT "short" int(2, true),
    4 USHORT "unsigned short" int(2, false),
    5 INT "int" int(4, true),
    6 UINT "unsigned int" int(4, false),
    7 LONG "long" int(8, true),
    8 ULONG "unsigned long" int(8, false),
    9 FLOAT "float" int(4, false),
    10 DOUBLE "double" int(8, false),
    11 LONG_DOUBLE "long double" Repr::Bytes(16),
    12 STRING "string" Repr::String,
    13 FUNCTION "function" Repr::Void,
    14 AGGREGATION "aggregation" Repr::Void,
    15 STACK "stack" Repr::Stack,
    16 FUNCTION_SYMBOL "symbol" Repr::Symbol(SymbolStyle::Function),
    17 MODULE_SYMBOL "module symbol" Repr::Symbol(SymbolStyle::Module),
    18 ADDRESS_SYMBOL "address symbol" Repr::Symbol(SymbolStyle::Address),
}

impl Type {
    pub const VOID_POINTER: Type = Type(SIMPLE.len() as u32);

    pub fn of(int: Int) -> Type {
        Type(Type::CHAR.0 + 2 * int.bytes.ilog2() + u32::from(!int.signed))
    }

    pub fn is_float(self) -> bool {
        matches!(self, Type::FLOAT | Type::DOUBLE | Type::LONG_DOUBLE)
    }
}

#[derive(Clone, Debug)]
pub struct Types {
    entries: Vec<Entry>,
    /// The pointer and array types made so far, by their element type and length. A pointer has no length.
    derived: HashMap<(Type, Option<u32>), Type>,
    shapes: HashMap<Type, Arc<Shape>>,
}

impl Default for Types {
    fn default() -> Types {
        let mut types = Types { entries: Vec::new(), derived: HashMap::new(), shapes: HashMap::new() };
        for &(name, repr) in SIMPLE {
            let size = match repr {
                Repr::Int(int) => int.bytes.into(),
                Repr::Bytes(size) => size,
                _ => 0,
            };
            types.add(Entry { def: Def::Simple(name, repr), size, align: size.max(1), depth: 0 });
        }
        types.pointer_to(Type::VOID);
        types
    }
}

impl Types {
    fn add(&mut self, entry: Entry) -> Type {
        self.entries.push(entry);
        Type(self.entries.len() as u32 - 1)
    }

    fn entry(&self, ty: Type) -> &Entry {
        &self.entries[ty.0 as usize]
    }

    /// Sets the room that a `string` takes in the structures and arrays that are declared from now on.
    pub fn set_strsize(&mut self, strsize: u32) {
        self.entries[Type::STRING.0 as usize].size = strsize;
    }

    fn derive(&mut self, from: Type, length: Option<u32>, def: Def, size: u32, align: u32) -> Type {
        if let Some(known) = self.derived.get(&(from, length)) {
            return *known;
        }
        let ty = self.add(Entry { def, size, align, depth: self.depth(from) + 1 });
        self.derived.insert((from, length), ty);
        ty
    }

    pub fn pointer_to(&mut self, target: Type) -> Type {
        self.derive(target, None, Def::Pointer(target), 8, 8)
    }

    /// A pointer type that is not the one which `pointer_to` gives.
    pub fn distinct_pointer_to(&mut self, target: Type) -> Type {
        self.add(Entry { def: Def::Pointer(target), size: 8, align: 8, depth: self.depth(target) + 1 })
    }

    /// The caller has checked that the size is within the limit.
    pub fn array_of(&mut self, element: Type, length: u32) -> Type {
        self.derive(
            element,
            Some(length),
            Def::Array(element, length),
            self.size(element) * length,
            self.align(element),
        )
    }

    /// A new type: an enumeration, a foreign name, or a record that is not complete yet.
    pub fn declare(&mut self, def: Def) -> Type {
        let size = match def {
            Def::Enum(.., int) => int.bytes.into(),
            Def::Foreign(_) => 8,
            _ => 0,
        };
        self.add(Entry { def, size, align: size.max(1), depth: 0 })
    }

    /// The enumeration with this name and these values, which is declared if it is new.
    pub fn enumeration(&mut self, name: &Name, values: &Arc<[(String, i64)]>, int: Int) -> Type {
        let is_it = |entry: &Entry| matches!(&entry.def, Def::Enum(a, b, c) if (a, b, *c) == (name, values, int));
        match self.entries.iter().position(is_it) {
            Some(position) => Type(position as u32),
            None => self.declare(Def::Enum(name.clone(), values.clone(), int)),
        }
    }

    /// A type like `ty` but for its alignment.
    pub fn aligned(&mut self, ty: Type, align: u32) -> Type {
        // A floating type is recognised by its id, and an incomplete record will still change, so neither may be
        // copied.
        let is_same = align == self.align(ty) || self.size(ty) == 0 || ty.is_float() || ty == Type::STRING;
        if is_same { ty } else { self.add(Entry { align, ..self.entry(ty).clone() }) }
    }

    pub fn complete(&mut self, record: Type, members: Vec<Member>, size: u32, align: u32) {
        let depth = members.iter().map(|member| self.depth(member.ty)).max().unwrap_or(0) + 1;
        let def = Def::Record(self.name(record).into(), Some(members.into()));
        self.entries[record.0 as usize] = Entry { def, size, align, depth };
    }

    pub fn def(&self, ty: Type) -> &Def {
        &self.entry(ty).def
    }

    /// The size in bytes. It is 0 for `void`, functions and incomplete types.
    pub fn size(&self, ty: Type) -> u32 {
        self.entry(ty).size
    }

    pub fn align(&self, ty: Type) -> u32 {
        self.entry(ty).align
    }

    pub fn depth(&self, ty: Type) -> u32 {
        self.entry(ty).depth
    }

    pub fn repr(&self, ty: Type) -> Repr {
        match self.def(ty) {
            Def::Simple(_, repr) => *repr,
            Def::Pointer(_) => Repr::Int(Int::U64),
            Def::Enum(.., int) => Repr::Int(*int),
            Def::Foreign(_) => Repr::Int(Int::I64),
            Def::Array(..) | Def::Record(..) => Repr::Bytes(self.size(ty)),
        }
    }

    /// The width and sign of an integer or an enumeration. Gives `None` for other types.
    pub fn integer(&self, ty: Type) -> Option<Int> {
        match self.repr(ty) {
            Repr::Int(int) if !ty.is_float() && !self.is_pointer(ty) => Some(int),
            _ => None,
        }
    }

    /// How a bit-field of this type is read. As in GCC, an enumeration with no negative value has no sign there.
    pub fn bit_field(&self, ty: Type) -> Option<Int> {
        match self.def(ty) {
            Def::Enum(_, values, int) => Some(Int { signed: values.iter().any(|(_, value)| *value < 0), ..*int }),
            _ => self.integer(ty),
        }
    }

    pub fn is_pointer(&self, ty: Type) -> bool {
        matches!(self.def(ty), Def::Pointer(_))
    }

    pub fn is_array(&self, ty: Type) -> bool {
        matches!(self.def(ty), Def::Array(..))
    }

    pub fn is_record(&self, ty: Type) -> bool {
        matches!(self.def(ty), Def::Record(..))
    }

    pub fn is_incomplete(&self, ty: Type) -> bool {
        matches!(self.def(ty), Def::Record(_, None))
    }

    /// An integer or a pointer.
    pub fn is_scalar(&self, ty: Type) -> bool {
        self.integer(ty).is_some() || self.is_pointer(ty)
    }

    /// What a pointer points to, or what an array or string is made of.
    pub fn element(&self, ty: Type) -> Option<Type> {
        match self.def(ty) {
            Def::Pointer(element) | Def::Array(element, _) => Some(*element),
            _ => (ty == Type::STRING).then_some(Type::CHAR),
        }
    }

    /// Whether D accepts the type where it wants a string: a string itself, a pointer to characters or an array of
    /// them.
    pub fn is_text(&self, ty: Type) -> bool {
        matches!(self.element(ty), Some(Type::CHAR | Type::UCHAR))
    }

    pub fn members(&self, ty: Type) -> &[Member] {
        match self.def(ty) {
            Def::Record(_, Some(members)) => members,
            _ => &[],
        }
    }

    /// The type's name, as C spells it.
    pub fn name(&self, ty: Type) -> String {
        let (mut ty, mut declarator) = (ty, String::new());
        let base: &str = loop {
            (ty, declarator) = match self.def(ty) {
                Def::Simple(name, _) => break name,
                Def::Record(name, _) | Def::Enum(name, ..) | Def::Foreign(name) => break name,
                Def::Pointer(target) if self.is_array(*target) => (*target, format!("(*{declarator})")),
                Def::Pointer(target) => (*target, format!("*{declarator}")),
                Def::Array(element, 0) => (*element, format!("{declarator}[]")),
                Def::Array(element, length) => (*element, format!("{declarator}[{length}]")),
            };
        };
        if declarator.is_empty() { base.into() } else { format!("{base} {declarator}") }
    }

    pub fn shape(&mut self, ty: Type) -> Arc<Shape> {
        if let Some(shape) = self.shapes.get(&ty) {
            return shape.clone();
        }
        let kind = match self.def(ty).clone() {
            Def::Pointer(_) => ShapeKind::Pointer,
            Def::Array(Type::CHAR, _) | Def::Simple(_, Repr::String) => ShapeKind::Text,
            Def::Array(element, length) => ShapeKind::Array { element: self.shape(element), length },
            Def::Enum(_, values, _) => ShapeKind::Enum(values.to_vec()),
            Def::Record(_, members) => {
                let field = |Member { name, ty, offset, bits }: &Member| Field {
                    name: name.to_string(),
                    offset: *offset,
                    bits: *bits,
                    shape: self.shape(*ty),
                };
                ShapeKind::Record(members.unwrap_or_default().iter().map(field).collect())
            }
            _ if ty == Type::CHAR => ShapeKind::Char,
            _ if ty.is_float() => ShapeKind::Float,
            _ => ShapeKind::Int,
        };
        let shape = Arc::new(Shape { name: self.name(ty), size: self.size(ty), kind });
        self.shapes.insert(ty, shape.clone());
        shape
    }
}
