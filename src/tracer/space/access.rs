//! How much of the globals the agent of a space has, and so which hooks it must hand over.

use crate::agent::layout::{NEEDS_ALL_GLOBALS, READS_COMMON, USES_GLOBALS};
use crate::tracer::script::Hook;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Access {
    #[default]
    None,
    /// The elements that belong to its process.
    Share,
    /// Those, and a current copy of the common globals.
    ShareAndCopy,
    All,
}

impl Access {
    /// The traits that tell what a hook needs of the globals.
    pub(super) fn traits(hook: &Hook) -> u32 {
        let needs = [
            (hook.uses_globals(), USES_GLOBALS),
            (hook.reach.reads_common, READS_COMMON),
            (!hook.reach.is_local(), NEEDS_ALL_GLOBALS),
        ];
        needs.into_iter().filter(|&(is_needed, _)| is_needed).fold(0, |all, (_, bit)| all | bit)
    }

    /// The traits of the hooks that need more than this.
    pub(super) fn diverted(self) -> u32 {
        match self {
            Access::None => USES_GLOBALS,
            Access::Share => READS_COMMON | NEEDS_ALL_GLOBALS,
            Access::ShareAndCopy => NEEDS_ALL_GLOBALS,
            Access::All => 0,
        }
    }
}
