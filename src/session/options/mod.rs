//! A session's options, and setting them by name.

mod kind;
mod table;

use std::path::PathBuf;

use self::kind::Kind;
use self::table::{EARLY, FIXED, LIVE};
use super::Error;
use crate::lang::{Diagnostics, suggest};
use crate::output::Style;
use crate::output::delivery::Buffers;
use crate::tracer::Engine;

/// A session's options. What is not set has its default.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The macro arguments `$1`, `$2` and so on.
    pub arguments: Vec<String>,
    /// Go on tracing when every spawned or attached process has ended.
    pub outlive_targets: bool,
    /// Spawn commands in sessions of their own and with no input, so that they leave the terminal to the caller.
    pub background_commands: bool,
    /// A file for the standard output and error of spawned commands, which otherwise share the caller's.
    pub command_output: Option<PathBuf>,
    /// Drop and count records when the consumer falls behind. Otherwise a firing waits while the consumer makes progress.
    pub never_wait: bool,
    /// Gather the sum of each histogram's values, which costs a second update in each firing. The formats `json` and
    /// `prometheus` always do.
    pub histogram_sums: bool,
    /// Keep the last `bufsize` bytes of records after they have been delivered, for [`Session::write`](crate::Session::write).
    pub keep_records: bool,
    settings: Vec<(String, Option<String>)>,
    pub(crate) style: Style,
    pub(super) argref: bool,
    pub(super) buffers: Buffers,
    pub(super) cpp: bool,
    pub(super) cpp_arguments: Vec<String>,
    pub(super) defaultarg: Option<String>,
    pub(super) defaultargs: bool,
    pub(super) destructive: bool,
    pub(super) dynvarsize: Option<u64>,
    pub(super) empty: bool,
    pub(super) engine: Engine,
    errtags: bool,
    pub(super) hideruntime: bool,
    pub(super) stacklines: bool,
    pub(super) jstackframes: Option<u32>,
    pub(super) libdirs: Vec<PathBuf>,
    pub(super) nspec: Option<u32>,
    pub(super) oformat: Option<String>,
    pub(super) pspec: bool,
    pub(super) scratchsize: Option<u32>,
    /// `NAME=value` to set, and `NAME` to unset.
    pub(super) setenv: Vec<String>,
    pub(super) strsize: Option<u32>,
    pub(super) ustackframes: Option<u32>,
    pub(super) verbose: bool,
    pub(super) zdefs: bool,
}

impl Options {
    /// Sets an option as `-x name[=value]` does.
    pub fn set(&mut self, name: &str, value: Option<&str>) -> Result<(), Error> {
        let Some(&(_, kind)) = LIVE.iter().chain(FIXED).find(|option| option.0 == name) else {
            let remedy = suggest(name, Self::names()).unwrap_or("docs/command-line.md lists them".into());
            return Err(Error::Option(format!("there is no option `{name}`; {remedy}")));
        };
        if let Kind::Refused(remedy) = kind {
            return Err(Error::Option(format!("option `{name}` is not supported; {remedy}")));
        }
        kind.apply(self, value).map_err(|expected| {
            let given = value.map(|value| format!(", not `{value}`")).unwrap_or_default();
            Error::Option(format!("option `{name}` takes {expected}{given}"))
        })?;
        let adds_up = matches!(kind, Kind::Text(_)) && name != "oformat";
        self.settings.retain(|(old, old_value)| old != name || adds_up && old_value.as_deref() != value);
        self.settings.push((name.into(), value.map(String::from)));
        Ok(())
    }

    /// What has been set, in order, as `name` or `name=value`.
    pub fn settings(&self) -> impl Iterator<Item = String> {
        self.settings.iter().map(|(name, value)| value.as_ref().map_or(name.clone(), |value| format!("{name}={value}")))
    }

    /// The name of every option.
    pub fn names() -> impl Iterator<Item = &'static str> {
        LIVE.iter().chain(FIXED).map(|option| option.0)
    }

    /// Whether `quiet` is set.
    pub fn is_quiet(&self) -> bool {
        self.style.quiet
    }

    /// Whether `verbose` is set, which asks for the bytecode to be shown.
    pub fn is_verbose(&self) -> bool {
        self.verbose
    }

    /// The value of `oformat`, which the session leaves to its caller.
    pub fn format(&self) -> Option<&str> {
        self.oformat.as_deref()
    }

    pub(super) fn sums_histograms(&self) -> bool {
        self.histogram_sums || self.format().is_some_and(|name| ["json", "prometheus"].contains(&&*name.to_lowercase()))
    }

    /// The style of a recorded run, with the options that have been set here on top of it.
    pub(crate) fn restyle(&self, recorded: Style) -> Style {
        let stackindent = recorded.stackindent.map(|width| width.min(table::MAX_STACK_INDENT as usize));
        let mut options = Options { style: Style { stackindent, ..recorded }, ..Options::default() };
        // Each of them has been accepted before.
        self.settings.iter().for_each(|(name, value)| _ = options.set(name, value.as_deref()));
        options.style
    }

    pub(crate) fn script_error(&self, diagnostics: Diagnostics) -> Error {
        Error::Script { diagnostics, tags: self.errtags }
    }

    /// An error of the whole program, which has no place in any one script.
    pub(super) fn tagged(&self, tag: &str, message: String) -> Error {
        Error::Input(if self.errtags { format!("[{tag}] {message}") } else { message })
    }

    /// Sets an option as `#pragma D option` does.
    pub(super) fn set_in_script(&mut self, name: &str, value: Option<&str>) -> Result<(), Error> {
        if EARLY.contains(&name) {
            return Err(Error::Option(format!("option `{name}` would come too late in a script; set it with -x")));
        }
        self.set(name, value)
    }

    /// What has been set, as the head of a script.
    pub(super) fn as_pragmas(&self) -> String {
        let line = |(setting, (name, _)): (String, &(String, _))| {
            // A pragma's value is one word.
            match EARLY.contains(&&**name) || setting.contains(char::is_whitespace) {
                true => format!("// Run with -x {setting:?}\n"),
                false => format!("#pragma D option {setting}\n"),
            }
        };
        self.settings().zip(&self.settings).map(line).collect()
    }

    /// Sets an option as `setopt` does.
    pub(super) fn set_live(&mut self, name: &str, value: Option<&str>) -> Result<(), Error> {
        if FIXED.iter().any(|option| option.0 == name) {
            return Err(Error::Option(format!("option `{name}` cannot change while tracing; set it with -x")));
        }
        self.set(name, value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(setting: &str) -> Result<Options, String> {
        let (name, value) = setting.split_once('=').map_or((setting, None), |(name, value)| (name, Some(value)));
        let mut options = Options::default();
        options.set(name, value).map(|()| options).map_err(|error| error.to_string())
    }

    #[test]
    fn values_take_dtraces_forms() {
        assert_eq!(set("dynvarsize=0x10M").unwrap().dynvarsize, Some(16 << 20));
        assert!(set("quiet=SeT").unwrap().is_quiet() && !set("quiet=off").unwrap().is_quiet());
        for good in ["switchrate=10hz", "aggrate=1ms", "version=1.6.3", "nolibs", "stdc=a", "aggsortpos=0"] {
            assert!(set(good).is_ok(), "{good}");
        }
        for bad in ["bufsize=-1", "specsize=1b", "strsize=1g", "quiet=please", "aggrate=0.5hz", "version=9.1", "define"]
        {
            assert!(set(bad).unwrap_err().contains("takes"), "{bad}");
        }
    }

    #[test]
    fn an_option_that_cannot_have_its_effect_is_refused() {
        assert!(set("cpu=1").unwrap_err().contains("predicate"));
        assert!(Options::default().set_in_script("setenv", Some("A=1")).is_err());
        assert_eq!(set("setenv=A=1").unwrap().as_pragmas(), "// Run with -x \"setenv=A=1\"\n");
    }

    #[test]
    fn a_misspelt_option_gets_a_suggestion() {
        assert_eq!(set("aggsortkye").unwrap_err(), "there is no option `aggsortkye`; did you mean `aggsortkey`?");
        assert!(!set("nixon").unwrap_err().contains("did you mean"));
    }

    #[test]
    fn the_manual_lists_every_option() {
        let manual = include_str!("../../../docs/command-line.md");
        let missing: Vec<_> = Options::names().filter(|name| !manual.contains(&format!("`{name}"))).collect();
        assert_eq!(missing, [""; 0]);
    }
}
