//! What HotSpot, CPython and PostgreSQL need: their stacks, and the conditions under which their probes fire.
//!
//! The tracer knows no runtime by name. It asks for the [`environment`] of a command that it is about to start, and
//! for [`advice`] on a process in which it has enabled probes.

#![forbid(unsafe_code)]

pub(crate) mod hotspot;
mod postgresql;
pub(crate) mod python;

use std::ffi::OsString;

use crate::elf::Module;
use crate::unwind::{Memory, Reader};

/// A probe by its provider, without a pid, and its name, with dashes: `("hotspot", "method-entry")`.
pub type ProbeName<'a> = (&'a str, &'a str);

/// What is being asked of a process.
pub struct Script<'a> {
    pub enables: &'a dyn Fn(ProbeName) -> bool,
    /// Whether a clause on the probe reads the argument of this number.
    pub reads: &'a dyn Fn(ProbeName, u8) -> bool,
    /// A clause calls `jstack()`.
    pub jstack: bool,
    /// A `profile` probe is enabled.
    pub samples: bool,
}

/// A change to the environment of a command that is about to start.
#[derive(Debug, PartialEq, Eq)]
pub struct Setting {
    pub variable: &'static str,
    pub value: OsString,
    /// The line that tells the user.
    pub notice: Option<String>,
}

/// Why a script will not get what it asks of a process, with the remedy.
#[derive(Debug, PartialEq, Eq)]
pub enum Advice {
    /// Something will be missing from its results.
    Notice(String),
    /// Its results would be false, so it must not run.
    Refusal(String),
}

/// What a command must find in its environment for the script to work. `inherited` gives the value that a variable
/// would otherwise have.
pub fn environment(script: &Script, inherited: &dyn Fn(&str) -> Option<OsString>) -> Vec<Setting> {
    hotspot::environment(script, inherited).into_iter().collect()
}

/// One piece of advice for each way in which a running process will fall short of the script.
/// `None` means that the runtime is still starting: ask again when the process next creates a thread.
pub fn advice(modules: &[Module], memory: &dyn Memory, script: &Script) -> Option<Vec<Advice>> {
    let reader = Reader::new(memory);
    let mut advice = hotspot::advice(modules, &reader, script)?;
    advice.extend(python::advice(modules, &reader, script).map(Advice::Notice));
    advice.extend(postgresql::advice(script).map(Advice::Notice));
    Some(advice)
}

/// The address of a symbol that a runtime exports, from its library or from an executable that it is linked into.
fn exported<'a>(modules: &'a [Module], library: &str, symbol: &str) -> Option<(&'a Module, u64)> {
    let candidates = modules.iter().filter(|module| module.is_main || module.name.starts_with(library));
    let found = candidates.filter_map(|module| Some((module, module.address(module.elf.exported(symbol)?.address).0)));
    // An executable's copy of a library's variable is the one in use.
    found.max_by_key(|(module, _)| module.is_main)
}
