//! The instruction set.
//!
//! There are 256 registers of 64 bits, and `r0` is never written, so it reads as zero. In the table below `a`, `b`,
//! `c` and `x` stand for the registers that those fields name, and `v` for `c + imm`: one instruction takes a register
//! or a constant alike. Jumps go forward only, so every clause ends.

/// The longest string that `strsize` may ask for.
#[cfg(not(rdtrace_agent))]
pub const MAX_STRSIZE: u32 = 64 << 10;
/// The most keys that an array or an aggregation may have.
#[cfg(not(rdtrace_agent))]
pub const MAX_KEYS: usize = 32;

/// See [`Op::ArgumentRegister`].
pub const NARROW: u32 = crate::arch::abi::GENERAL_REGISTERS as u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(rdtrace_agent), derive(serde::Serialize, serde::Deserialize))]
#[repr(C)]
pub struct Instruction {
    pub op: Op,
    pub a: u8,
    pub b: u8,
    pub c: u8,
    pub x: u32,
    pub imm: u64,
}

/// Declares each operation with its operands, which the verifier checks and the disassembler prints.
macro_rules! operations {
    ($($(#[$doc:meta])* $name:ident($($operand:ident),*),)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[cfg_attr(not(rdtrace_agent), derive(serde::Serialize, serde::Deserialize))]
        #[repr(u8)]
        pub enum Op { $($(#[$doc])* $name,)* }

        /// An array with an item for each operation: the instance of a function for its number.
        #[cfg(any(rdtrace_agent, test, fuzzing))]
        macro_rules! for_each_op {
            ($function:ident::<$host:ty>) => { [$($function::<$host, { Op::$name as u8 }>),*] };
        }
        #[cfg(any(rdtrace_agent, test, fuzzing))]
        pub(super) use for_each_op;

        impl Op {
            pub const ALL: &[Op] = &[$(Op::$name),*];

            #[cfg(not(rdtrace_agent))]
            pub(super) fn operands(self) -> &'static [Field] {
                match self { $(Op::$name => &[$(Field::$operand),*],)* }
            }
        }
    };
}

/// What an operation makes of an instruction's fields.
#[cfg(not(rdtrace_agent))]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Field {
    /// Register `a`, written.
    Out,
    /// Register `a`, read.
    A,
    B,
    C,
    /// Register `x`, read.
    X,
    /// `c + imm`.
    V,
    /// `x`, a plain number.
    Number,
    /// `x` is a number of registers, from `b` on.
    Count,
    /// `imm`, a plain number.
    Immediate,
    /// The result is shifted left and back by `c`, keeping its sign, and masked with `imm`.
    Width,
    /// `x` is how many instructions further on to go.
    Target,
    /// `x` is the number of one of the probe's arguments.
    Argument,
    /// `x` is a size in bytes: 1, 2, 4 or 8.
    Size,
    /// `x` is the byte offset of a `self->` or `this->` variable.
    Variable,
    /// `x` is the byte offset of a global.
    Global,
    /// `imm` is the most bytes that the string variable at `x` holds.
    Capacity,
    /// `imm` is a [`TextHandle`] among the clause's constants.
    Constant,
    /// `imm` is a `Header` that counts the keys. They start at register `b`, and `x` has a bit set for each `TextHandle`.
    Keys,
    /// `imm` is the `Header` of an aggregation whose key is one string.
    Aggregation,
    /// `c` is 1 for a global array, and 0 for the thread's.
    Scope,
}

operations! {
    /// Goes on to the site's next clause.
    End(),
    Jump(Target),
    JumpEqual(B, V, Target),
    JumpNotEqual(B, V, Target),
    JumpLess(B, V, Target),
    JumpLessOrEqual(B, V, Target),
    JumpGreater(B, V, Target),
    JumpGreaterOrEqual(B, V, Target),
    JumpBelow(B, V, Target),
    JumpBelowOrEqual(B, V, Target),
    JumpAbove(B, V, Target),
    JumpAboveOrEqual(B, V, Target),

    Move(Out, V),
    Extend(Out, B, Width),
    Add(Out, B, V),
    Subtract(Out, B, V),
    Multiply(Out, B, V),
    And(Out, B, V),
    Or(Out, B, V),
    Xor(Out, B, V),
    ShiftLeft(Out, B, V),
    ShiftRight(Out, B, V),
    ShiftRightSigned(Out, B, V),

    Argument(Out, Argument),
    /// What the linker makes of an `Argument` that lies in a general register. `x` is the register's DWARF number, plus
    /// [`NARROW`] if the width applies.
    ArgumentRegister(Out, Number, Width),
    /// The probe's provider, module, function or name, 0 to 3, cut to `imm` bytes.
    ProbeName(Out, Number, Immediate),
    String(Out, Constant),
    LoadVariable(Out, Variable, Width),
    StoreVariable(Variable, V),
    LoadGlobal(Out, Global, Width),
    StoreGlobal(Global, V),
    /// Adds atomically, and gives the old value.
    AddGlobal(Out, Global, V),
    /// The form of `Aggregate` for no key.
    AggregateUnkeyed(A, Keys, C),
    /// The form of `Aggregate` for one integer key.
    AggregateByInteger(A, Keys, C),
    /// The form of `Aggregate` for one `TextHandle` as the key.
    AggregateByText(A, Keys, C),
    /// The form of `Aggregate` whose key is the string that an argument points to.
    AggregateByArgument(A, Aggregation, Argument, C),
    Timestamp(Out),
    /// Gives the bucket of `b`.
    Quantize(Out, B),
    /// Gives an integer, a string, or the address of a copy of a structure, as the header's kind says.
    LoadElement(Out, Keys, Scope),
    /// Stores an integer or a string. Zero frees an element of any kind.
    StoreElement(A, Keys, Scope),
    /// Adds `a` atomically, and leaves the old value in `a`.
    AddElement(Out, Keys, Scope),

    // The module `quick` runs the operations above. Those below always need the machine.
    Divide(Out, B, V),
    DivideSigned(Out, B, V),
    Remainder(Out, B, V),
    RemainderSigned(Out, B, V),
    SwapBytes(Out, B),

    /// A register of the firing thread, by DWARF number.
    Register(Out, Number),
    /// Stands for one of the clause's holes, by number. It is a fault unless the linker has put other code in its place.
    Hole(Out, Number, Width),
    /// A `Builtin`, by number.
    Builtin(Out, Number),
    /// A `Name`, by number.
    Name(Out, Number),
    /// A `Fact`, by number. `v` is the descriptor, if it is about one.
    Fact(Out, Number, V),
    ProbeId(Out),

    /// A variable that was never set gives the empty string if `c` is 1, and otherwise null.
    LoadVariableString(Out, Variable, Capacity),
    StoreVariableString(Variable, B, Capacity),
    LoadGlobalString(Out, Global, Capacity),
    StoreGlobalString(Global, B, Capacity),
    /// Gives the address of the characters of the string variable at address `v`, which stops being null.
    OpenString(Out, V),

    /// Creates a string or structure element if it is missing, and gives its address.
    OpenElement(Out, Keys, Scope),

    /// Reads `x` bytes at address `v`, without a sign.
    Load(Out, V, Size),
    Store(B, V, Size),
    /// Copies `v` bytes from address `b` to address `a`.
    Copy(A, B, V),
    /// Faults unless `b` is below `v`.
    CheckIndex(B, V),
    /// Zeroes `v` bytes at address `b`.
    Clear(B, V),
    /// Gives a `TextHandle` that holds a copy of the `v` bytes at address `b`.
    Snapshot(Out, B, V),
    /// Gives the string of at most `v` bytes at address `b`.
    ReadString(Out, B, V),
    /// `Argument`, then `ReadString`.
    ArgumentString(Out, Argument, V),
    /// Gives an address at which the string can be read with its NUL.
    StringAddress(Out, B),
    /// Gives -1, 0 or 1. Null comes before every string.
    CompareStrings(Out, B, V),
    Alloca(Out, V),
    /// Turns an address given by `Alloca` into its offset, and leaves any other value as it is.
    AllocaOffset(Out, B),
    /// Copies the `v` bytes at address `b` to scratch that lasts for the firing, and gives their address.
    Copyin(Out, B, V),

    /// Adds the value `a` to bucket `c` of an aggregation.
    Aggregate(A, Keys, C),
    /// As `Quantize`; `imm` holds the parameters.
    Lquantize(Out, B, Immediate),
    Llquantize(Out, B, Immediate),

    RecordInteger(V),
    RecordText(B),
    /// Puts the record in the ring, unless it is empty. `x` is 1 if one of its actions reads or changes aggregations.
    /// `b` is the id of the task that has made it, or 0.
    Emit(Number, B),
    /// Makes the `Request` whose words are `x`, `b` and `v`.
    Ask(Out, Number, B, V),
    /// Ends the clause, and tracing, with status `b`.
    Exit(B),
    /// Gives a free speculation of the first `imm`, or 0.
    Speculation(Out, Immediate),
    /// Gives a number that is unique to this use of speculation `b`, or 0 if it is not in use.
    Speculate(Out, B, Immediate),
    /// As `Speculate`, and frees it. An id above `imm` is a fault.
    EndSpeculation(Out, B, Immediate),

    Basename(Out, B),
    Cleanpath(Out, B),
    Dirname(Out, B),
    Index(Out, B, V, X),
    InetNtoa6(Out, B, V),
    InetNtop(Out, B, V),
    Json(Out, B, V),
    LinkNtop(Out, B, V),
    Lltostr(Out, B, V),
    Rand(Out),
    Rindex(Out, B, V, X),
    /// Gives the text of the `sockaddr` at address `b`, whose length is `v` unless that is 0.
    SocketAddress(Out, B, V),
    Strchr(Out, B, V),
    Strerror(Out, B),
    /// Joins the `x` strings in the registers from `b` on.
    Strjoin(Out, B, Count),
    Strlen(Out, B),
    Strrchr(Out, B, V),
    Strstr(Out, B, V),
    Strtok(Out, B, V),
    Strtoll(Out, B, V),
    Substr(Out, B, V, X),
    Tolower(Out, B),
    Toupper(Out, B),
}

/// A string, or a copy of some bytes, as a register holds it: where it lies and how long it is. Zero is null.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TextHandle(pub u64);

impl TextHandle {
    const CONSTANT: u64 = 1 << 63;
    /// The bits that hold the length.
    pub const SIZE: u64 = 0x7fff_ffff << 32;

    /// Bytes in the thread's memory.
    #[inline(always)]
    pub(super) fn new(offset: usize, len: usize) -> TextHandle {
        TextHandle((len as u64) << 32 | offset as u64)
    }

    /// Bytes among a clause's constants or, once linked, in the image.
    #[cfg(not(rdtrace_agent))]
    pub fn constant(offset: usize, len: usize) -> TextHandle {
        TextHandle(TextHandle::new(offset, len).0 | TextHandle::CONSTANT)
    }

    #[inline(always)]
    pub(super) fn is_constant(self) -> bool {
        self.0 & TextHandle::CONSTANT != 0
    }

    #[inline(always)]
    pub(super) fn offset(self) -> usize {
        self.0 as u32 as usize
    }

    #[inline(always)]
    pub(super) fn size(self) -> usize {
        ((self.0 & TextHandle::SIZE) >> 32) as usize
    }

    /// A part of this text, with nothing copied.
    #[inline(always)]
    pub(super) fn part(self, range: core::ops::Range<usize>) -> TextHandle {
        TextHandle(TextHandle::new(self.offset() + range.start, range.len()).0 | self.0 & TextHandle::CONSTANT)
    }
}
