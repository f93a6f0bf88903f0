//! What is left of a C type for `print`.

use std::sync::Arc;

/// A C type as `print` shows it.
#[derive(Clone, Debug, PartialEq)]
pub struct Shape {
    /// As C spells it: `struct point`, `int [4]`.
    pub name: String,
    pub size: u32,
    pub kind: ShapeKind,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ShapeKind {
    Int,
    Char,
    Float,
    Pointer,
    Enum(Vec<(String, i64)>),
    /// A `string`, or an array of `char`.
    Text,
    Array {
        element: Arc<Shape>,
        length: u32,
    },
    /// A structure or union.
    Record(Vec<Field>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Field {
    pub name: String,
    pub offset: u32,
    /// A bit-field's first bit and width, within the integer at `offset`.
    pub bits: Option<(u8, u8)>,
    pub shape: Arc<Shape>,
}
