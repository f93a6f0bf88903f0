//! How values are held.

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
    pub(crate) const U32: Int = Int { bytes: 4, signed: false };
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
