//! Functions that the compiler or the linker has folded into one, because their code is the same.
//!
//! Nothing in a call tells which of them was meant, so the code goes by a name that lists them. Names that a library
//! gives to one function on purpose, such as `malloc` and `__libc_malloc`, are aliases and are not listed.

use std::collections::BTreeSet;

use super::sdt::without_clone_suffix;
use super::{Elf, Symbol, SymbolKind, demangle};

/// What stands between the names of functions that share their code.
pub const JOIN: &str = "-or-";
const MOST_NAMES: usize = 4;

impl Elf {
    /// The joint name of the functions that have been folded with `symbol`, if there are any.
    pub fn folded_name(&self, symbol: &Symbol<'_>) -> Option<String> {
        let twins = self.aliases(symbol.address).filter(|it| it.kind == SymbolKind::Function && it.size == symbol.size);
        let twins: Vec<_> = twins.collect();
        if twins.iter().all(|twin| twin.name == symbol.name) {
            return None;
        }
        let is_mangled = |twin: &Symbol<'_>| twin.name.starts_with("_Z") || twin.name.starts_with("_R");
        // A C library with versions exports several names for one function on purpose, and has more of them inside.
        let has_versions = self.section_header(".gnu.version_d").is_some();
        if has_versions && (twins.iter().any(|it| it.global && !is_mangled(it)) || self.is_dynamic_linker()) {
            return None;
        }
        // A compiler keeps the addresses of exported C functions apart, so only a linker can have folded those.
        if twins.iter().all(|it| it.global && !is_mangled(it)) && !self.linker_may_fold() {
            return None;
        }
        let is_alias = |twin: &Symbol<'_>| !is_mangled(twin) && (twin.weak || twin.name.starts_with('_'));
        let functions = twins.iter().filter(|twin| !is_alias(twin));
        let names: BTreeSet<_> = functions.map(|twin| demangle(without_clone_suffix(twin.name))).collect();
        let more =
            names.len().checked_sub(MOST_NAMES).filter(|&more| more > 0).map(|more| format!("{more}-more").into());
        (names.len() > 1).then(|| Vec::from_iter(names.iter().take(MOST_NAMES).cloned().chain(more)).join(JOIN))
    }

    /// GNU ld folds nothing and leaves no mark. The other linkers leave one, unless it has been stripped.
    fn linker_may_fold(&self) -> bool {
        let is_marked =
            |comment| [&b"LLD"[..], b"mold"].iter().any(|name| memchr::memmem::find(comment, name).is_some());
        self.section_header(".note.gnu.gold-version").is_some()
            || self.section(".comment").is_none_or(|comment| is_marked(comment.data))
    }
}
