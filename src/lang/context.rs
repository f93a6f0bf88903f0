//! What the checker needs to know from outside the script.

use super::fetch::{Held, Step};
use super::probe_type::ProbeType;
use super::program::{Scoped, Sought, Typed, Untyped};
use super::tree::Description;
use crate::vm::Selector;

/// The session, as the checker sees it.
pub trait Context {
    /// Applies `#pragma D option name[=value]`. All of a source's options are set, in order, before
    /// [`Context::settings`] is read. The error, with its remedy, is reported at the pragma.
    fn set_option(&mut self, name: &str, value: Option<&str>) -> Result<(), String>;

    fn settings(&self) -> Settings;

    /// The typed arguments of each probe that `description` matches, or why there are none. Asked only for a clause that
    /// uses `args`.
    fn arguments(&mut self, description: &Description) -> Result<Vec<ProbeArguments>, String>;

    /// What lies at the end of a path from `args`, or why nothing does. `None` unless `description` is meant for a
    /// runtime that fetches values on request.
    fn held(&mut self, _: &Description, _: &[Step]) -> Option<Result<Held, String>> {
        None
    }

    /// The type of one of the program's variables at the probes of `description`, if DWARF may describe those.
    fn variable(&mut self, _: &Description, _: &Selector) -> Option<Result<Typed, Untyped>> {
        None
    }

    /// What ``module`name`` means, if there is a process to look in.
    fn scoped(&mut self, _module: &str, _name: &str, _: Sought) -> Option<Result<Scoped, String>> {
        None
    }

    /// For `#pragma D depends_on provider`.
    fn has_provider(&mut self, name: &str) -> bool {
        name == "dtrace"
    }
}

/// The options that bear on checking.
#[derive(Clone, Debug)]
pub struct Settings {
    /// `$0`, `$1` and so on.
    pub macro_arguments: Vec<String>,
    /// `$target`
    pub target: Option<i32>,
    /// The field that a description with no colon names.
    pub last_field: LastField,
    /// Bytes in a string, with its NUL: one more than the option, and at least 1.
    pub strsize: u32,
    /// A missing macro argument is 0 or "".
    pub defaultargs: bool,
    /// `-w`
    pub destructive: bool,
    /// `-e`, `-h`, `-G` or `-x empty`: a source with nothing in it is no error.
    pub allow_empty: bool,
    /// Takes an unknown name in a probe's parameters for a type. Provider files need this, as only the C compiler knows
    /// their types.
    pub foreign_types: bool,
    /// The source is a file given with `-s`, where a description needs a predicate or actions. On the command line it
    /// may stand alone.
    pub script_file: bool,
    /// The source is from a `-L` folder, and may depend on another.
    pub library: bool,
    /// `-x pspec`: `int*x` is a probe description and not a declaration.
    pub pspec: bool,
    /// Room for `alloca` and `copyin` in one clause.
    pub scratchsize: u32,
    /// The number of frames in a `ustack()` that gives no count, if the option is set.
    pub ustackframes: Option<u32>,
    /// The same for `jstack()`.
    pub jstackframes: Option<u32>,
}

impl Default for Settings {
    fn default() -> Settings {
        Settings {
            macro_arguments: Vec::new(),
            target: None,
            last_field: LastField::Name,
            strsize: 4097,
            defaultargs: false,
            destructive: false,
            allow_empty: false,
            foreign_types: false,
            script_file: false,
            library: false,
            pspec: false,
            scratchsize: crate::vm::ALLOCA_BYTES as u32,
            ustackframes: None,
            jstackframes: None,
        }
    }
}

/// Settings alone make a context that knows no probes and ignores options.
impl Context for Settings {
    fn set_option(&mut self, _: &str, _: Option<&str>) -> Result<(), String> {
        Ok(())
    }

    fn settings(&self) -> Settings {
        self.clone()
    }

    fn arguments(&mut self, description: &Description) -> Result<Vec<ProbeArguments>, String> {
        Err(format!("the arguments of `{}` are not known", description.text))
    }
}

/// The field at which a script's probe descriptions end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LastField {
    /// As for `-P`.
    Provider,
    /// As for `-m`.
    Module,
    /// As for `-f`.
    Function,
    /// As for `-n`, `-i` and `-s`.
    Name,
}

/// The `args[]` of one probe.
#[derive(Clone, Debug)]
pub struct ProbeArguments {
    /// The probe's name, for messages.
    pub probe: String,
    /// Its `probefunc`, if that is what decides its arguments, as for a system call.
    pub function: Option<String>,
    pub arguments: Vec<Argument>,
}

/// One element of `args[]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Argument {
    pub name: Option<String>,
    /// The `argN` that it is made from.
    pub index: u8,
    /// The type of that `argN`.
    pub ty: ProbeType,
    /// The type that a translator turns it into.
    pub translated: Option<ProbeType>,
}
