//! What marks an ELF file as this processor's, and the relocations that rdtrace reads and writes.

use object::{Architecture, elf};

/// The processor's name in messages.
pub const NAME: &str = "x86-64";
/// The name of its family, which includes the 32-bit processors.
pub const FAMILY: &str = "x86";
pub const ARCHITECTURE: Architecture = Architecture::X86_64;
/// The file name of glibc's dynamic linker.
pub const DYNAMIC_LINKER: &str = "ld-linux-x86-64.so.2";
/// The vDSO's name for `clock_gettime`.
pub const VDSO_CLOCK: &str = "__vdso_clock_gettime";

pub use elf::EM_X86_64 as MACHINE;
/// Stores the address of a symbol plus the addend.
pub use elf::R_X86_64_64 as ABSOLUTE;
/// Stores the address of a symbol in the global offset table.
pub use elf::R_X86_64_GLOB_DAT as GLOBAL_DATA;
/// Stores nothing, but keeps the linker from discarding the symbol's section.
pub use elf::R_X86_64_NONE as KEEP;
/// Stores the 32-bit distance from the place to the symbol.
pub use elf::R_X86_64_PC32 as DISTANCE;
/// Stores the load bias plus the addend.
pub use elf::R_X86_64_RELATIVE as RELATIVE;
