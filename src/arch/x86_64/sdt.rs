//! The machine code and the assembly text of statically defined probes, as `-h` and `-G` write them.

use object::elf;
use object::write::Object;

/// A one-byte `nop`, where every tracer can put a breakpoint, and a five-byte one that leaves room for a jump.
pub const NOPS: [u8; 6] = [0x90, 0x0f, 0x1f, 0x44, 0x00, 0x00];
/// How many bytes [`begins_with_nop`] needs to see.
pub const LONGEST_NOP_PREFIX: u64 = 3;

/// The macro that C compilers define for this processor.
pub const C_MACRO: &str = "__x86_64__";
/// The assembler's name for [`super::elf::KEEP`].
pub const KEEP_RELOCATION: &str = "R_X86_64_NONE";
/// What goes before and after a semaphore's name in a C `asm` statement that loads it into operand 0.
pub const C_SEMAPHORE_LOAD: [&str; 2] = ["movzwl ", "(%%rip),%0"];
/// The options of a Rust `asm!` block that holds a site or loads a semaphore.
pub const RUST_OPTIONS: &str = "att_syntax, nostack, preserves_flags, readonly";

const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
/// `movzwl 0(%rip),%eax`
const LOAD_SEMAPHORE: [u8; 7] = [0x0f, 0xb7, 0x05, 0, 0, 0, 0];
const RET: u8 = 0xc3;

/// The CIE for functions that leave the stack alone: the return address is at `%rsp` throughout.
pub const LEAF_CIE: [u8; 24] =
    [20, 0, 0, 0, 0, 0, 0, 0, 1, b'z', b'R', 0, 1, 0x78, 16, 1, 0x1b, 0x0c, 7, 8, 0x90, 1, 0, 0];

/// A relocation in a generated function.
pub struct Fixup {
    pub offset: u64,
    pub kind: elf::RelocationType,
    pub addend: i64,
}

pub fn begins_with_nop(code: &[u8]) -> bool {
    matches!(code, [0x90, ..] | [0x0f, 0x1f, ..] | [0x66, 0x90, ..] | [0x66, 0x0f, 0x1f, ..])
}

/// The template of a Rust `asm!` block that loads `semaphore` into its only operand.
pub fn rust_semaphore_load(semaphore: &str) -> String {
    format!("movzwl {semaphore}(%rip),{{:e}}")
}

/// A function that returns the value of a semaphore, and the relocations that must name the semaphore.
pub fn semaphore_function() -> (Vec<u8>, Vec<Fixup>) {
    let offset = (ENDBR64.len() + LOAD_SEMAPHORE.len() - 4) as u64;
    ([&ENDBR64[..], &LOAD_SEMAPHORE, &[RET]].concat(), vec![Fixup { offset, kind: super::elf::DISTANCE, addend: -4 }])
}

/// A function that holds nothing but a site, and the offset of that site.
pub fn site_function() -> (Vec<u8>, u64) {
    ([&ENDBR64[..], &NOPS, &[RET]].concat(), ENDBR64.len() as u64)
}

/// Where [`site_function`] finds each argument, in a note's syntax, given which of them are floating-point numbers.
pub fn argument_places(are_floats: impl Iterator<Item = bool>) -> impl Iterator<Item = String> {
    let mut integers = ["%rdi", "%rsi", "%rdx", "%rcx", "%r8", "%r9"].into_iter().map(String::from);
    let mut floats = (0..8).map(|number| format!("%xmm{number}"));
    let mut stack = (1..).map(|slot| format!("{}(%rsp)", 8 * slot));
    are_floats
        .filter_map(move |is_float| (if is_float { floats.next() } else { integers.next() }).or_else(|| stack.next()))
}

/// Marks the object's code as safe for branch tracking and shadow stacks. A program keeps those protections only if
/// every object in it has this mark.
pub fn keep_protections(object: &mut Object) {
    let protections = elf::GNU_PROPERTY_X86_FEATURE_1_IBT | elf::GNU_PROPERTY_X86_FEATURE_1_SHSTK;
    object.add_elf_gnu_property_u32(elf::GNU_PROPERTY_X86_FEATURE_1_AND, protections);
}
