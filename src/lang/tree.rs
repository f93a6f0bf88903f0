//! The checked program, which is all that code generation and output need.
//!
//! C types are gone from it. Every conversion is explicit, members and subscripts are address arithmetic, and inlines,
//! translators, `sizeof` and enumerators are expanded. Operands are evaluated left to right, except that a store
//! evaluates its value before its place.

use std::sync::Arc;

use super::format::Format;
use super::source::Span;

/// The width and sign of an integer. Pointers and enumerations are integers too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Int {
    /// 1, 2, 4 or 8.
    pub bytes: u8,
    /// Whether it can be negative.
    pub signed: bool,
}

impl Int {
    pub(crate) const I32: Int = Int { bytes: 4, signed: true };
    pub(crate) const I64: Int = Int { bytes: 8, signed: true };
    pub(crate) const U64: Int = Int { bytes: 8, signed: false };

    /// Cuts `value` to this width and extends it by this sign: the form in which every integer is held.
    pub(crate) fn wrap(self, value: u64) -> u64 {
        let unused = 64 - 8 * u32::from(self.bytes);
        if self.signed { ((value << unused) as i64 >> unused) as u64 } else { value << unused >> unused }
    }
}

/// How a value is held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Repr {
    /// No value.
    Void,
    /// 64 bits, cut to this width and extended by this sign.
    Int(Int),
    /// The bits of a `double`. Only a probe's argument has it, and it can only be recorded. A `float` or `double` in
    /// memory is the unsigned integer with the same bits.
    Float,
    /// The address of at most `strsize` bytes that end with a NUL, or null.
    String,
    /// The address of a structure, union or array of this size. Assigning, recording or keying by it copies the bytes.
    Bytes(u32),
    /// The id of a stack.
    Stack,
    /// The id of an address's symbol.
    Symbol(SymbolStyle),
}

/// How much of a symbol is shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SymbolStyle {
    /// `usym` and `ufunc`: ``module`function``.
    Function,
    /// `umod`: `module`.
    Module,
    /// `uaddr`: ``module`function+0x10``.
    Address,
}

/// What one input added.
#[derive(Clone, Debug, Default)]
pub struct Program {
    pub clauses: Vec<Clause>,
    pub providers: Vec<Provider>,
}

/// A probe description, with its macros expanded. An empty field matches everything.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Description {
    pub provider: String,
    pub module: String,
    pub function: String,
    pub name: String,
    /// Set, with the fields empty, when the description is a number.
    pub id: Option<u32>,
    /// As it was written.
    pub text: String,
    pub span: Span,
}

#[derive(Clone, Debug)]
pub struct Clause {
    pub descriptions: Vec<Description>,
    /// An integer.
    pub predicate: Option<Expr>,
    /// An empty or missing block is [`Action::Default`].
    pub body: Vec<Statement>,
    /// How many [`ExprKind::Let`] slots the clause uses.
    pub temporaries: u32,
    /// The `strsize` that it was checked with.
    pub strsize: u32,
    pub span: Span,
}

#[derive(Clone, Debug)]
pub enum Statement {
    /// Evaluated for its effects and faults.
    Evaluate(Expr),
    If {
        condition: Expr,
        then: Vec<Statement>,
        otherwise: Vec<Statement>,
    },
    /// Each key has the repr of the aggregation's. `value` (none for `count`) and `increment` (the optional last
    /// argument of the quantizing functions) are [`Int::I64`].
    Aggregate {
        aggregation: AggregationId,
        keys: Vec<Expr>,
        value: Option<Expr>,
        increment: Option<Expr>,
    },
    Action(Action),
}

#[derive(Clone, Debug)]
pub enum Action {
    /// A record with no data.
    Default,
    /// `trace(x)`, and a stack or symbol function used as a statement.
    Trace(Expr),
    /// `printf`, `system` and `freopen`: one value for each `*` and each conversion that takes one, in order.
    Printf {
        sink: Sink,
        format: Arc<Format>,
        values: Vec<Expr>,
    },
    Printa {
        format: Option<Arc<Format>>,
        aggregations: Vec<AggregationId>,
    },
    /// `value` is laid out as `shape` says: `Bytes` for what a pointer points to or a structure, otherwise a scalar.
    Print {
        value: Expr,
        shape: Arc<Shape>,
    },
    /// Records `size` bytes, of which the first `shown` are printed.
    Tracemem {
        address: Expr,
        size: u32,
        shown: Option<Expr>,
    },
    Clear(AggregationId),
    /// `keep` is [`Int::I64`], 0 if it was left out.
    Trunc {
        aggregation: AggregationId,
        keep: Expr,
    },
    Normalize {
        aggregation: AggregationId,
        factor: Expr,
    },
    Denormalize(AggregationId),
    /// Both are strings.
    Setopt {
        name: Expr,
        value: Option<Expr>,
    },
    Ftruncate,
    Exit(Expr),
    Raise(Expr),
    Stop,
    /// The rest of the clause's record goes to this speculation. It precedes every action that records.
    Speculate(Expr),
    Commit(Expr),
    Discard(Expr),
}

/// Where formatted text goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sink {
    Output,
    System,
    Freopen,
}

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
    Int {
        signed: bool,
    },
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

#[derive(Clone, Debug)]
pub struct Expr {
    pub kind: ExprKind,
    pub repr: Repr,
}

#[derive(Clone, Debug)]
pub enum ExprKind {
    /// Already wrapped. With [`Repr::String`] it is 0, the null string.
    Constant(u64),
    /// Without its NUL, and shorter than `strsize`.
    String(Arc<[u8]>),
    /// `argN`, below 12. `args[N]` is this under a `Convert` or a `copyinstr`.
    Argument(u8),
    /// `uregs[]`, by DWARF number: 0 to 16.
    Register(u8),
    Builtin(Builtin),
    /// An unset variable or element reads as zeroes. A `String` or `Bytes` in [`Place::Memory`] is its own address.
    Load(Place),
    /// Where a `String` or `Bytes` variable or element is kept, for writing into it: an element is created.
    /// Never [`Place::Memory`].
    Address(Place),
    /// `value` has the place's repr, and is the result. Storing zero frees an element. One exception: a `Bytes` place
    /// may be given the integer `Constant(0)`, which zeroes or frees it.
    Store {
        place: Place,
        value: Box<Expr>,
    },
    /// `place op= value`, `++` and `--`, on integers: the old value is converted to `within`, the operation is done
    /// there, and the result is converted to the place's repr, which is this expression's. `value` is `within`
    /// already, unless it is a shift count.
    Update {
        place: Place,
        op: BinaryOp,
        value: Box<Expr>,
        within: Int,
        yields_old: bool,
    },
    /// The operand has the result's repr, but for `Not`, where it is any integer.
    Unary(UnaryOp, Box<Expr>),
    /// Both operands have the result's repr, but for a shift count, which is any integer and is taken modulo 64. The
    /// result is wrapped. Division by zero is a fault.
    Binary(BinaryOp, Box<Expr>, Box<Expr>),
    /// Both operands have one repr, an integer or `String`. Gives 0 or 1.
    Compare(CompareOp, Box<Expr>, Box<Expr>),
    /// The operands are any integers. Gives 0 or 1.
    Logical(LogicalOp, Box<Expr>, Box<Expr>),
    /// Condition (any integer), then, otherwise.
    Conditional(Box<Expr>, Box<Expr>, Box<Expr>),
    /// To this expression's repr. Integer to integer wraps. `String` or `Bytes` to [`Int::U64`] gives the address.
    /// [`Int::U64`] or `Bytes` to `String` is `stringof`: the text at that address, in scratch or in the target, ending
    /// within the `Bytes`. [`Int::U64`] to `Bytes` is what lies at that address. Anything to `Void` discards.
    Convert(Box<Expr>),
    /// Arguments have the reprs that [`Subroutine`] lists; optional ones may be missing from the end.
    Call(Subroutine, Vec<Expr>),
    /// `ustack` or, if `mixed`, `jstack`. With no `frames`, the option's default applies.
    Stack {
        mixed: bool,
        frames: Option<u32>,
    },
    /// The symbol of an address; the repr has the style.
    Symbol(Box<Expr>),
    /// An index, as [`Int::U64`], that faults unless it is less than the length.
    Bounded(Box<Expr>, u32),
    /// Keeps the 64 bits of `value` in a temporary, then gives `body`. Also serves to put two effects in order.
    Let {
        temporary: u32,
        value: Box<Expr>,
        body: Box<Expr>,
    },
    Temporary(u32),
}

#[derive(Clone, Debug)]
pub enum Place {
    Variable(Arc<Variable>),
    /// An element of an associative array; each key has the repr that the variable lists.
    Element(Arc<Variable>, Vec<Expr>),
    /// What lies at an address, with the repr of the expression that holds the place.
    Memory(Box<Expr>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    Global,
    /// `self->`
    Thread,
    /// `this->`, which lasts through all the clauses of one firing.
    Clause,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Variable {
    /// Counts from 0 over all scopes, and never changes.
    pub id: u32,
    pub name: String,
    pub scope: Scope,
    pub repr: Repr,
    /// Empty unless it is an associative array, which [`Scope::Clause`] never is.
    pub keys: Vec<Repr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnaryOp {
    Negate,
    Complement,
    Not,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BinaryOp {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    And,
    Or,
    Xor,
    ShiftLeft,
    ShiftRight,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CompareOp {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
}

/// `And` and `Or` evaluate their right operand only if they must.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogicalOp {
    And,
    Or,
    Xor,
}

/// A built-in variable. `Execname`, `Psargs` and the four `Probe` names are strings, and the rest integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Builtin {
    Timestamp,
    Walltimestamp,
    Vtimestamp,
    Pid,
    Tid,
    Ppid,
    Uid,
    Gid,
    Cpu,
    Errno,
    Execname,
    Psargs,
    ProbeProvider,
    ProbeModule,
    ProbeFunction,
    ProbeName,
    /// The probe's id.
    Id,
    /// The id of the clause on this probe.
    Epid,
    Ucaller,
    Ustackdepth,
    // The members of `curpsinfo` with these names.
    Euid,
    Egid,
    Pgid,
    Sid,
    Nlwp,
    Size,
    Rssize,
    Argc,
    Argv,
}

/// A function that runs in the VM. Below, `s` is a `String`, `p` (an address) and `n` are [`Int::U64`], `i` is
/// [`Int::I64`], and brackets mark what may be left out. An integer result is wrapped to the call's repr.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subroutine {
    /// `(n) -> p`, zeroed.
    Alloca,
    /// `(s) -> s`
    Basename,
    /// `(p from, p to, n)`
    Bcopy,
    /// `(s) -> s`
    Cleanpath,
    /// `(p, n) -> p`
    Copyin,
    /// `(p, [n]) -> s`
    Copyinstr,
    /// `(p from, n, p to)`
    Copyinto,
    /// `(p from, p to, n)`
    Copyout,
    /// `(s, p to, n)`
    Copyoutstr,
    /// `(s) -> s`
    Dirname,
    /// `(s, s, [i]) -> i`
    Index,
    /// `(p) -> s`
    InetNtoa,
    /// `(p) -> s`
    InetNtoa6,
    /// `(i family, p) -> s`
    InetNtop,
    /// `(s, s) -> s` or null
    Json,
    /// `(i hardware type, p) -> s`
    LinkNtop,
    /// `(i, [i base]) -> s`
    Lltostr,
    /// `(i pid) -> i`
    Progenyof,
    /// `() -> i`
    Rand,
    /// `(s, s, [i]) -> i`
    Rindex,
    /// `() -> i`
    Speculation,
    /// `(s, i) -> s` or null
    Strchr,
    /// `(s, s) -> s`
    Strjoin,
    /// `(s) -> n`
    Strlen,
    /// `(s, i) -> s` or null
    Strrchr,
    /// `(s, s) -> s` or null
    Strstr,
    /// `(s or null, s) -> s` or null
    Strtok,
    /// `(s, [i base]) -> i`
    Strtoll,
    /// `(s, i, [i]) -> s`
    Substr,
    /// `(n) -> n`: `htons`, `ntohl` and the rest. Reverses as many bytes as the call's repr has.
    SwapBytes,
    /// `(s) -> s`
    Tolower,
    /// `(s) -> s`
    Toupper,
}

/// An index into `Environment::aggregations`, in order of first appearance. It never changes.
pub type AggregationId = u32;

/// What a script says of an aggregation.
#[derive(Clone, Debug, PartialEq)]
pub struct Aggregation {
    /// Its place in the order of first appearance.
    pub id: AggregationId,
    /// Without the `@`; empty for the anonymous one.
    pub name: String,
    /// What is kept for each tuple of keys.
    pub function: Aggregator,
    /// In the order in which they are written.
    pub keys: Vec<Key>,
    /// The source text of the first value aggregated; empty for `count`.
    pub value_text: String,
}

/// One of an aggregation's keys.
#[derive(Clone, Debug, PartialEq)]
pub struct Key {
    /// How the key's values are held.
    pub repr: Repr,
    /// The source text of the key where the aggregation first appears.
    pub text: String,
}

/// An aggregating function, with its constant arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Aggregator {
    /// `count()`.
    Count,
    /// `sum(x)`.
    Sum,
    /// `min(x)`.
    Min,
    /// `max(x)`.
    Max,
    /// `avg(x)`.
    Avg,
    /// `stddev(x)`.
    Stddev,
    /// A bucket for each power of two.
    Quantize,
    /// `levels` buckets of width `step` from `base`, with one more below and one above.
    Lquantize {
        /// Where the first bounded bucket starts.
        base: i32,
        /// The width of a bucket.
        step: u16,
        /// The number of bounded buckets.
        levels: u16,
    },
    /// Buckets of equal width within each power of a factor.
    Llquantize {
        /// The ratio of one magnitude to the last.
        factor: u16,
        /// The lowest exponent.
        low: u16,
        /// The highest exponent.
        high: u16,
        /// The buckets in a magnitude.
        steps: u16,
    },
}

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
    /// The type in D, spelt so that it needs no declaration.
    pub standalone: String,
}
