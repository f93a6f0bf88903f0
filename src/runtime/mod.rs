//! What HotSpot and CPython need: their stacks, and the conditions under which their probes fire.

use std::ffi::OsString;

use crate::stack::Memory;

/// A probe by its provider, without a pid, and its name, with dashes: `("hotspot", "method-entry")`.
pub type ProbeName<'a> = (&'a str, &'a str);

/// A change to the environment of a command that is about to start.
#[derive(Debug, PartialEq, Eq)]
pub struct Setting {
    pub variable: &'static str,
    pub value: OsString,
    /// The line that tells the user.
    pub notice: String,
}

/// What a command must find in its environment for the probes that `wanted` accepts to fire. `inherited` gives the
/// value that a variable would otherwise have.
pub fn environment(_wanted: &dyn Fn(ProbeName) -> bool, _inherited: &dyn Fn(&str) -> Option<OsString>) -> Vec<Setting> {
    Vec::new()
}

/// Why some of the probes enabled in a running process will never fire: one message for each cause, with its remedy.
pub fn advice(_pid: i32, _memory: &dyn Memory, _enabled: &[ProbeName]) -> Vec<String> {
    Vec::new()
}
