//! The assembly text of a probe site, which the C header and the Rust module share.

use crate::arch::sdt::{KEEP_RELOCATION, NOPS};
use crate::probe::catalogue;

/// The symbol by which a reader of notes can tell that a file was moved after it was linked.
pub(super) const BASE: &str = "_.stapsdt.base";

pub(super) const NOTE_TYPE: u32 = 3;

/// Defines `symbol`, once in each linked file, as `size` zero bytes.
fn define(symbol: &str, section: &str, flags: &str, group: &str, size: u8) -> Vec<String> {
    vec![
        format!(".ifndef {symbol}"),
        format!(".pushsection {section},\"{flags}G\",@progbits,{group},comdat"),
        format!(".weak {symbol}"),
        format!(".hidden {symbol}"),
        format!(".type {symbol},@object"),
        format!(".balign {size}"),
        format!("{symbol}: .zero {size}"),
        format!(".size {symbol},{size}"),
        ".popsection".into(),
        ".endif".into(),
    ]
}

/// The lines that define a semaphore.
pub(super) fn semaphore(symbol: &str) -> Vec<String> {
    define(symbol, ".probes", "aw", symbol, 2)
}

/// The lines of a site whose semaphore is defined. `record` has been through [`escape`].
pub(super) fn site(provider: &str, name: &str, semaphore: &str, operands: &str, record: &str) -> Vec<String> {
    let mut lines = define(BASE, ".stapsdt.base", "a", ".stapsdt.base", 1);
    lines.extend([
        // A reference from a note does not keep a section from `--gc-sections`; one from code does.
        format!(".reloc .,{KEEP_RELOCATION},{BASE}"),
        format!(".reloc .,{KEEP_RELOCATION},{semaphore}"),
        format!("990: .byte {}", NOPS.map(|byte| format!("{byte:#x}")).join(",")),
        // With "?" the note is discarded along with a duplicate inline function.
        ".pushsection .note.stapsdt,\"?\",@note".into(),
        ".balign 4".into(),
        format!(".4byte 8,992f-991f,{NOTE_TYPE}"),
        ".asciz \"stapsdt\"".into(),
        format!("991: .8byte 990b,{BASE},{semaphore}"),
        format!(".asciz \"{provider}\",\"{name}\",\"{operands}\""),
        "992: .balign 4".into(),
        ".popsection".into(),
        format!(".pushsection {},\"MS\",@progbits,1", catalogue::SECTION),
        format!(".asciz \"{record}\""),
        ".popsection".into(),
    ]);
    lines
}

/// `text` as the inside of an assembler string, with nothing that an `asm` template or a C compiler would interpret.
pub(super) fn escape(text: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b" _-*(),.;:#=[]'".contains(&byte);
    text.bytes().map(|byte| if is_plain(byte) { char::from(byte).into() } else { format!("\\{byte:03o}") }).collect()
}
