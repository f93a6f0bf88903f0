//! The limits on a script. `docs/language.md` states them.

pub const MAX_SCRIPT_BYTES: usize = 16 << 20;

/// Brackets, operators and `else` branches that one expression or statement may have inside one another. Every pass
/// recurses over the tree, so this bounds their stacks.
pub const MAX_NESTING: u32 = 1000;

/// How deep pointers, arrays and members may be nested in one type.
pub const MAX_TYPE_NESTING: u32 = 100;

pub const MAX_TYPE_BYTES: u64 = 1 << 30;

/// The number of nodes that inlines and translators may add to one input. Each inline can use the one before it twice,
/// so without a limit the tree could grow exponentially.
pub const MAX_EXPANSION: u32 = 1_000_000;

/// Errors reported in one run.
pub const MAX_ERRORS: usize = 20;

/// `arg0` to `arg11`: as many as a USDT probe can have.
pub const MAX_ARGUMENTS: u8 = 12;

/// The number of `#pragma D tool` lines in one script.
pub const MAX_NAMESPACES: usize = 1000;
