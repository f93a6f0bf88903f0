//! `provider` definitions.

use super::Repr;
use crate::lang::ProbeType;
use crate::lang::source::Span;

/// `provider name { probe ...; };`
#[derive(Clone, Debug, PartialEq)]
pub struct Provider {
    pub name: String,
    pub probes: Vec<ProbeDefinition>,
    pub span: Span,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ProbeDefinition {
    /// As written, with any `__`.
    pub name: String,
    /// The comment just before it, without its delimiters and leading stars; lines are kept.
    pub comment: String,
    /// What the program passes.
    pub parameters: Vec<Parameter>,
    /// The list after `:`, each with the index of the parameter that it is made from.
    pub translated: Option<Vec<(Parameter, usize)>>,
    pub span: Span,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Parameter {
    pub name: Option<String>,
    /// The type as written, in C's spelling, with its qualifiers and typedef names: `const char *`.
    pub c_type: String,
    /// The same with the script's own typedefs resolved.
    pub resolved: String,
    /// Arrays count as pointers.
    pub repr: Repr,
    pub is_pointer: bool,
    /// The type is a name that only the C compiler knows, so `repr` is a stand-in.
    pub is_foreign: bool,
    /// The type as the checker is to be given it.
    pub ty: ProbeType,
    /// The type in D, spelt so that it needs no declaration, for the section of signatures in a binary.
    pub standalone: String,
}
