//! Every subroutine, action and aggregating function, with its prototype.

use self::Parameter::{Address, Any, Buffer, In6Address, Integer, Pointer, Text};
use crate::lang::tree::{Sink, Subroutine as S};
use crate::lang::types::Type;

pub struct Function {
    pub name: &'static str,
    pub does: Does,
    pub parameters: &'static [Parameter],
    /// How many of the parameters must be given.
    pub required: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Parameter {
    Integer(Type),
    Text,
    /// An address in the target: an integer or a pointer.
    Address,
    Pointer,
    /// A pointer that is written through.
    Buffer,
    In6Address,
    /// Any value is accepted here, and the function's own check decides.
    Any,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Does {
    /// A subroutine, with the type of its result.
    Subroutine(S, Type),
    Stack {
        mixed: bool,
    },
    Symbol(Type),
    Action(Act),
    Aggregate(Aggregating),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Act {
    Clear,
    Commit,
    Denormalize,
    Discard,
    Exit,
    Ftruncate,
    Normalize,
    Print,
    Printa,
    Printf(Sink),
    Raise,
    Setopt,
    Speculate,
    Stop,
    Trace,
    Tracemem,
    Trunc,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Aggregating {
    Avg,
    Count,
    Llquantize,
    Lquantize,
    Max,
    Min,
    Quantize,
    Stddev,
    Sum,
}

const INT: Parameter = Integer(Type::INT);
const LONG: Parameter = Integer(Type::LONG);
const SIZE: Parameter = Integer(Type::ULONG);

const fn entry(name: &'static str, does: Does, required: usize, parameters: &'static [Parameter]) -> Function {
    Function { name, does, parameters, required }
}

const fn gives(result: Type, subroutine: S) -> Does {
    Does::Subroutine(subroutine, result)
}

/// Sorted by name.
pub const FUNCTIONS: &[Function] = &[
    entry("alloca", gives(Type::VOID_POINTER, S::Alloca), 1, &[SIZE]),
    entry("avg", Does::Aggregate(Aggregating::Avg), 1, &[Any]),
    entry("basename", gives(Type::STRING, S::Basename), 1, &[Text]),
    entry("bcopy", gives(Type::VOID, S::Bcopy), 3, &[Pointer, Buffer, SIZE]),
    entry("cleanpath", gives(Type::STRING, S::Cleanpath), 1, &[Text]),
    entry("clear", Does::Action(Act::Clear), 1, &[Any]),
    entry("commit", Does::Action(Act::Commit), 1, &[INT]),
    entry("copyin", gives(Type::VOID_POINTER, S::Copyin), 2, &[Address, SIZE]),
    entry("copyinstr", gives(Type::STRING, S::Copyinstr), 1, &[Address, SIZE]),
    entry("copyinto", gives(Type::VOID, S::Copyinto), 3, &[Address, SIZE, Buffer]),
    entry("copyout", gives(Type::VOID, S::Copyout), 3, &[Pointer, Address, SIZE]),
    entry("copyoutstr", gives(Type::VOID, S::Copyoutstr), 3, &[Text, Address, SIZE]),
    entry("count", Does::Aggregate(Aggregating::Count), 0, &[]),
    entry("denormalize", Does::Action(Act::Denormalize), 1, &[Any]),
    entry("dirname", gives(Type::STRING, S::Dirname), 1, &[Text]),
    entry("discard", Does::Action(Act::Discard), 1, &[INT]),
    entry("exit", Does::Action(Act::Exit), 1, &[INT]),
    entry("freopen", Does::Action(Act::Printf(Sink::Freopen)), 1, &[Any]),
    entry("ftruncate", Does::Action(Act::Ftruncate), 0, &[]),
    entry("htonl", gives(Type::UINT, S::SwapBytes), 1, &[Integer(Type::UINT)]),
    entry("htonll", gives(Type::ULONG, S::SwapBytes), 1, &[SIZE]),
    entry("htons", gives(Type::USHORT, S::SwapBytes), 1, &[Integer(Type::USHORT)]),
    entry("index", gives(Type::INT, S::Index), 2, &[Text, Text, INT]),
    entry("inet_ntoa", gives(Type::STRING, S::InetNtoa), 1, &[Pointer]),
    entry("inet_ntoa6", gives(Type::STRING, S::InetNtoa6), 1, &[In6Address, INT]),
    entry("inet_ntop", gives(Type::STRING, S::InetNtop), 2, &[INT, Pointer]),
    entry("json", gives(Type::STRING, S::Json), 2, &[Text, Text]),
    entry("jstack", Does::Stack { mixed: true }, 0, &[INT, INT]),
    entry("link_ntop", gives(Type::STRING, S::LinkNtop), 2, &[INT, Pointer]),
    entry("llquantize", Does::Aggregate(Aggregating::Llquantize), 5, &[Any, INT, INT, INT, INT, Any]),
    entry("lltostr", gives(Type::STRING, S::Lltostr), 1, &[LONG, INT]),
    entry("lquantize", Does::Aggregate(Aggregating::Lquantize), 3, &[Any, INT, INT, Any, Any]),
    entry("max", Does::Aggregate(Aggregating::Max), 1, &[Any]),
    entry("min", Does::Aggregate(Aggregating::Min), 1, &[Any]),
    entry("normalize", Does::Action(Act::Normalize), 2, &[Any, LONG]),
    entry("ntohl", gives(Type::UINT, S::SwapBytes), 1, &[Integer(Type::UINT)]),
    entry("ntohll", gives(Type::ULONG, S::SwapBytes), 1, &[SIZE]),
    entry("ntohs", gives(Type::USHORT, S::SwapBytes), 1, &[Integer(Type::USHORT)]),
    entry("print", Does::Action(Act::Print), 1, &[Any]),
    entry("printa", Does::Action(Act::Printa), 1, &[Any]),
    entry("printf", Does::Action(Act::Printf(Sink::Output)), 1, &[Text]),
    entry("progenyof", gives(Type::INT, S::Progenyof), 1, &[INT]),
    entry("quantize", Does::Aggregate(Aggregating::Quantize), 1, &[Any, Any]),
    entry("raise", Does::Action(Act::Raise), 1, &[INT]),
    entry("rand", gives(Type::INT, S::Rand), 0, &[]),
    entry("rindex", gives(Type::INT, S::Rindex), 2, &[Text, Text, INT]),
    entry("setopt", Does::Action(Act::Setopt), 1, &[Text, Text]),
    entry("speculate", Does::Action(Act::Speculate), 1, &[INT]),
    entry("speculation", gives(Type::INT, S::Speculation), 0, &[]),
    entry("stddev", Does::Aggregate(Aggregating::Stddev), 1, &[Any]),
    entry("stop", Does::Action(Act::Stop), 0, &[]),
    entry("strchr", gives(Type::STRING, S::Strchr), 2, &[Text, Integer(Type::CHAR)]),
    entry("strerror", gives(Type::STRING, S::Strerror), 1, &[INT]),
    entry("strjoin", gives(Type::STRING, S::Strjoin), 2, &[Text, Text]),
    entry("strlen", gives(Type::ULONG, S::Strlen), 1, &[Text]),
    entry("strrchr", gives(Type::STRING, S::Strrchr), 2, &[Text, Integer(Type::CHAR)]),
    entry("strstr", gives(Type::STRING, S::Strstr), 2, &[Text, Text]),
    entry("strtok", gives(Type::STRING, S::Strtok), 2, &[Text, Text]),
    entry("strtoll", gives(Type::LONG, S::Strtoll), 1, &[Text, INT]),
    entry("substr", gives(Type::STRING, S::Substr), 2, &[Text, INT, INT]),
    entry("sum", Does::Aggregate(Aggregating::Sum), 1, &[Any]),
    entry("system", Does::Action(Act::Printf(Sink::System)), 1, &[Any]),
    entry("tolower", gives(Type::STRING, S::Tolower), 1, &[Text]),
    entry("toupper", gives(Type::STRING, S::Toupper), 1, &[Text]),
    entry("trace", Does::Action(Act::Trace), 1, &[Any]),
    entry("tracemem", Does::Action(Act::Tracemem), 2, &[Any, SIZE, SIZE]),
    entry("trunc", Does::Action(Act::Trunc), 1, &[Any, LONG]),
    entry("uaddr", Does::Symbol(Type::ADDRESS_SYMBOL), 1, &[Address]),
    entry("ufunc", Does::Symbol(Type::FUNCTION_SYMBOL), 1, &[Address]),
    entry("umod", Does::Symbol(Type::MODULE_SYMBOL), 1, &[Address]),
    entry("ustack", Does::Stack { mixed: false }, 0, &[INT, INT]),
    entry("usym", Does::Symbol(Type::FUNCTION_SYMBOL), 1, &[Address]),
];

pub fn find(name: &str) -> Option<&'static Function> {
    let table = if name.starts_with("__") { super::facts::FUNCTIONS } else { FUNCTIONS };
    table.binary_search_by_key(&name, |function| function.name).ok().map(|index| &table[index])
}

impl Function {
    /// Takes any number of arguments after its parameters.
    pub fn is_variadic(&self) -> bool {
        matches!(self.does, Does::Action(Act::Printf(_) | Act::Printa))
    }

    /// Needs `-w`.
    pub fn is_destructive(&self) -> bool {
        matches!(
            self.does,
            Does::Subroutine(S::Copyout | S::Copyoutstr, _)
                | Does::Action(Act::Raise | Act::Stop | Act::Printf(Sink::System | Sink::Freopen))
        )
    }
}
