//! What language runtimes and servers need: their stacks, and the conditions under which their probes fire.
//!
//! Each runtime fills in one [`Runtime`], and nothing outside this folder knows any of them by name. The tracer asks
//! for the [`environment`] of a command that it is about to start, and for [`advice`] on a process in which it has
//! enabled probes. To add a runtime, give it a module here and a line in `RUNTIMES`.

#![forbid(unsafe_code)]

mod go;
pub mod hotspot;
mod own_frames;
mod php;
mod postgresql;
mod pthread;
pub mod python;
mod ruby;
mod stacks;
mod tasks;
mod threads;

use std::ffi::OsString;

pub use own_frames::without_own_frames;
pub use stacks::{Call, Detected, GeneratedCode, Interpreter};
use stacks::{Load, Parked, Stepped, Unloadable};
pub use tasks::{TaskThread, Tasks};
pub use threads::{Futex, Holder, Lock, Roster, Subject, Threads};

use crate::address::Address;
use crate::elf::Module;
use crate::events::Frame;
use crate::unwind::{Memory, Reader};

const RUNTIMES: &[Runtime] = &[
    hotspot::RUNTIME,
    python::RUNTIME,
    postgresql::RUNTIME,
    php::RUNTIME,
    ruby::RUNTIME,
    go::RUNTIME,
    pthread::RUNTIME,
];

/// Gives the value that an environment variable would have if rdtrace did not change it.
type Inherited<'a> = &'a dyn Fn(&str) -> Option<OsString>;

/// The operations of one runtime.
pub struct Runtime {
    /// Its part of [`environment`].
    environment: fn(&Script, Inherited) -> Option<Setting>,
    /// Its part of [`advice`].
    advice: fn(&[Module], &Reader, &Script) -> Option<Vec<Advice>>,
    /// Its part of [`switches`].
    switch: fn(&Module, &Reader, &Script) -> Option<Address>,
    /// Whether a frame is its own work, and not the program's.
    is_own: fn(&Frame) -> bool,
    /// Finds the machine code that it has generated in a process.
    pub generated_code: Option<Load<dyn GeneratedCode>>,
    /// Finds its interpreter in a process.
    pub interpreter: Option<Load<dyn Interpreter>>,
    /// Finds its scheduler of tasks in a process.
    pub tasks: Option<Load<dyn Tasks>>,
    /// Finds what it knows of the threads of a process.
    pub threads: Option<Load<dyn Threads>>,
}

impl Runtime {
    /// A runtime that needs nothing. The others take from it the operations that they leave out.
    const PLAIN: Runtime = Runtime {
        environment: |_, _| None,
        advice: |_, _, _| Some(Vec::new()),
        switch: |_, _, _| None,
        is_own: |_| false,
        generated_code: None,
        interpreter: None,
        tasks: None,
        threads: None,
    };
}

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
    /// Some of its probes cannot fire at all in this process.
    Silent(String),
    /// Its results would be false, so it must not run.
    Refusal(String),
}

/// What a command must find in its environment for the script to work.
pub fn environment(script: &Script, inherited: Inherited) -> Vec<Setting> {
    RUNTIMES.iter().filter_map(|runtime| (runtime.environment)(script, inherited)).collect()
}

/// One piece of advice for each way in which a running process will fall short of the script.
/// `None` means that the runtime is still starting: ask again when the process next creates a thread.
pub fn advice(modules: &[Module], memory: &dyn Memory, script: &Script) -> Option<Vec<Advice>> {
    let reader = Reader::new(memory);
    let each: Option<Vec<_>> = RUNTIMES.iter().map(|runtime| (runtime.advice)(modules, &reader, script)).collect();
    Some(each?.into_iter().flatten().collect())
}

/// The boolean flags in `module` that are to be true for as long as the script runs.
pub fn switches(module: &Module, memory: &dyn Memory, script: &Script) -> Vec<Address> {
    let reader = Reader::new(memory);
    RUNTIMES.iter().filter_map(|runtime| (runtime.switch)(module, &reader, script)).collect()
}

/// The address of a symbol that a runtime exports, from its library or from an executable that it is linked into.
fn exported<'a>(modules: &'a [Module], library: &str, symbol: &str) -> Option<(&'a Module, u64)> {
    let candidates = modules.iter().filter(|module| module.is_main || module.name.starts_with(library));
    let found = candidates.filter_map(|module| Some((module, module.address(module.elf.exported(symbol)?.address).0)));
    // An executable's copy of a library's variable is the one in use.
    found.max_by_key(|(module, _)| module.is_main)
}
