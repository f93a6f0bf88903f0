//! CET shadow stacks. A moved or emulated call pushes nothing there, so its return would kill the process.

use crate::procfs::{self, Fields};

pub const OBJECTION: &str = "it has a shadow stack, or asks for one, and a moved call or return would kill it; start it \
    without `glibc.cpu.hwcaps=SHSTK` in GLIBC_TUNABLES";

pub fn is_on(pid: i32) -> bool {
    Fields::status(pid).is_ok_and(|status| status.get::<String>("x86_Thread_features").as_deref() == Some("shstk"))
}

/// Whether the C library may turn one on for a program that is just starting, which it does after probes are enabled.
pub fn is_asked_for(pid: i32) -> bool {
    let tunables = procfs::variable(pid, "GLIBC_TUNABLES").unwrap_or_default();
    let features = tunables.split(':').filter_map(|tunable| tunable.strip_prefix("glibc.cpu.hwcaps="));
    features.flat_map(|list| list.split(',')).any(|feature| feature == "SHSTK")
}
