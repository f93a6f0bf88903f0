//! The syntax tree. Operators are kept as they are spelt.

use std::sync::Arc;

use super::source::Span;
use super::tree::{Int, Scope};

pub type Name = Arc<str>;

#[derive(Clone, Debug)]
pub struct Ident {
    pub name: Name,
    pub span: Span,
}

#[derive(Debug)]
pub enum Item {
    Clause(ParsedClause),
    Declaration(Declaration),
    Inline { declared: Parameter, value: Expr },
    Translator { output: Parameter, input: Parameter, members: Vec<(Ident, Expr)> },
    Provider { name: Ident, probes: Vec<Probe> },
}

#[derive(Debug)]
pub struct ParsedClause {
    pub descriptions: Vec<Ident>,
    pub predicate: Option<Expr>,
    pub body: Option<Vec<Statement>>,
    pub span: Span,
}

#[derive(Clone, Debug)]
pub enum Statement {
    Expr(Expr),
    If { condition: Expr, then: Vec<Statement>, otherwise: Vec<Statement> },
}

#[derive(Clone, Debug)]
pub struct Expr {
    pub kind: Box<ExprKind>,
    pub span: Span,
}

#[derive(Clone, Debug)]
pub enum ExprKind {
    Integer(u64, Int),
    String(Arc<[u8]>),
    Name(Scope, Name),
    Aggregation(Name),
    /// An operator before its operand. `sizeof` and `stringof` count as such.
    Prefix(&'static str, Expr),
    Postfix(&'static str, Expr),
    /// An operator between two operands. The comma counts as one.
    Binary(&'static str, Expr, Expr),
    Assign(&'static str, Expr, Expr),
    Conditional(Expr, Expr, Expr),
    Call(Expr, Vec<Expr>),
    Index(Expr, Vec<Expr>),
    /// `.` or `->`
    Member(&'static str, Expr, Ident),
    Cast(Box<Parameter>, Expr),
    SizeofType(Box<Parameter>),
    Offsetof(Box<Parameter>, Ident),
    Xlate(Box<Parameter>, Expr),
}

/// A declaration, or one line of a structure.
#[derive(Clone, Debug)]
pub struct Declaration {
    pub specifiers: Specifiers,
    /// The things declared, each with its width if it is a bit-field.
    pub declarators: Vec<(Declarator, Option<Expr>)>,
}

#[derive(Clone, Debug)]
pub struct Specifiers {
    pub list: Vec<Specifier>,
    pub span: Span,
}

#[derive(Clone, Debug)]
pub enum Specifier {
    /// A storage class, a qualifier or one word of an arithmetic type.
    Word(&'static str),
    Named(Ident),
    /// `struct` or `union`
    Record(&'static str, Option<Ident>, Option<Vec<Declaration>>),
    Enum(Option<Ident>, Option<Vec<(Ident, Option<Expr>)>>),
    /// An attribute just after a definition belongs to the type. Any other belongs to what is declared.
    Attribute(Attribute),
}

#[derive(Clone, Debug)]
pub enum Attribute {
    Packed,
    Aligned(Expr),
}

#[derive(Clone, Debug, Default)]
pub struct Declarator {
    pub name: Option<Ident>,
    /// The pointers, arrays and functions, in the order in which they apply to the specifiers' type.
    pub derivations: Vec<Derivation>,
    pub attributes: Vec<Attribute>,
}

#[derive(Clone, Debug)]
pub enum Derivation {
    Pointer,
    Array(Option<Expr>),
    /// The keys of an associative array.
    Tuple(Parameters),
    Function(Parameters),
}

#[derive(Clone, Debug, Default)]
pub struct Parameters {
    pub list: Vec<Parameter>,
    /// The place of the `...`, if the list has one.
    pub variadic: Option<Span>,
}

/// A type and, where the grammar has one, a name.
#[derive(Clone, Debug)]
pub struct Parameter {
    pub specifiers: Specifiers,
    pub declarator: Declarator,
    pub span: Span,
}

#[derive(Debug)]
pub struct Probe {
    pub name: Ident,
    pub parameters: Parameters,
    pub translated: Option<Parameters>,
    pub span: Span,
}
