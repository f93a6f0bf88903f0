//! Every option, in one table that serves `-x`, `#pragma D option` and `setopt`.

use std::path::PathBuf;

use super::Error;
use crate::lang::Diagnostics;
use crate::output::Style;
use crate::tracer::Engine;
use crate::vm;

/// The newest version of D that scripts may ask for.
const VERSION: [u32; 2] = [2, 0];

/// When records are delivered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Policy {
    /// As they come.
    #[default]
    Switch,
    /// At the end, which comes when `bufsize` is full.
    Fill,
    /// At the end, and only the last `bufsize` of them.
    Ring,
}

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
    settings: Vec<(String, Option<String>)>,
    pub(crate) style: Style,
    pub(super) argref: bool,
    pub(super) bufpolicy: Policy,
    pub(super) bufsize: Option<u64>,
    pub(super) cpp: bool,
    pub(super) cpp_arguments: Vec<String>,
    pub(super) defaultargs: bool,
    pub(super) destructive: bool,
    pub(super) dynvarsize: Option<u64>,
    pub(super) empty: bool,
    pub(super) engine: Engine,
    errtags: bool,
    pub(super) jstackframes: Option<u32>,
    pub(super) libdirs: Vec<PathBuf>,
    pub(super) nspec: Option<u32>,
    pub(super) oformat: Option<String>,
    pub(super) pspec: bool,
    pub(super) scratchsize: Option<u32>,
    /// `NAME=value` to set, and `NAME` to unset.
    pub(super) setenv: Vec<String>,
    pub(super) specsize: Option<u64>,
    pub(super) strsize: Option<u32>,
    pub(super) ustackframes: Option<u32>,
    pub(super) verbose: bool,
    pub(super) zdefs: bool,
}

/// The form of an option's value, and what is done with it.
#[derive(Clone, Copy)]
enum Kind {
    Flag(fn(&mut Options, bool)),
    /// A size or a count, from the first number to the second.
    Number(u64, u64, fn(&mut Options, u64)),
    /// A rate or a period. Nothing here is polled, so none has an effect.
    Rate,
    Choice(&'static [&'static str], fn(&mut Options, usize)),
    Text(fn(&mut Options, &str)),
    Version,
    /// Takes any value or none, and means nothing here.
    Ignored,
}

use Kind::{Choice, Flag, Ignored, Number, Rate, Text, Version};

const ANY: u64 = i64::MAX as u64;
const IGNORED_NUMBER: Kind = Number(0, ANY, |_, _| ());
const MAX_FRAMES: u64 = 1 << 16;

/// The options that `setopt` can change.
const LIVE: &[(&str, Kind)] = &[
    ("agghist", Flag(|it, on| it.style.agghist = on)),
    ("aggpack", Flag(|it, on| it.style.aggpack = on)),
    ("aggrate", Rate),
    ("aggsortkey", Flag(|it, on| it.style.aggsortkey = on)),
    ("aggsortkeypos", Number(0, ANY, |it, at| it.style.aggsortkeypos = at as usize)),
    ("aggsortpos", Number(0, ANY, |it, at| it.style.aggsortpos = at as usize)),
    ("aggsortrev", Flag(|it, on| it.style.aggsortrev = on)),
    ("aggzoom", Flag(|it, on| it.style.aggzoom = on)),
    ("encoding", Choice(&["ascii", "utf8"], |it, at| it.style.utf8 = Some(at == 1))),
    ("flowindent", Flag(|it, on| it.style.flowindent = on)),
    ("printsize", IGNORED_NUMBER),
    ("quiet", Flag(|it, on| it.style.quiet = on)),
    ("quietresize", Flag(|_, _| ())),
    ("rawbytes", Flag(|it, on| it.style.rawbytes = on)),
    ("stackindent", Number(0, 1024, |it, width| it.style.stackindent = Some(width as usize))),
    ("switchrate", Rate),
];

/// The options that bear on compiling and enabling.
const FIXED: &[(&str, Kind)] = &[
    ("aggpercpu", Ignored),
    ("aggsize", IGNORED_NUMBER),
    ("amin", Ignored),
    ("argref", Flag(|it, on| it.argref = on)),
    ("bpflog", Ignored),
    ("bpflogsize", IGNORED_NUMBER),
    ("btfpath", Ignored),
    (
        "bufpolicy",
        Choice(&["switch", "fill", "ring"], |it, at| it.bufpolicy = [Policy::Switch, Policy::Fill, Policy::Ring][at]),
    ),
    ("bufresize", Choice(&["auto", "manual"], |_, _| ())),
    ("bufsize", Number(1, ANY, |it, size| it.bufsize = Some(size))),
    ("cleanrate", Rate),
    ("core", Ignored),
    ("cpp", Flag(|it, on| it.cpp = on)),
    ("cppargs", Text(|it, words| it.cpp_arguments.extend(words.split_whitespace().map(String::from)))),
    ("cpphdrs", Flag(|it, on| it.cpp_arguments.extend(on.then(|| "-H".into())))),
    ("cpppath", Ignored),
    ("cpu", IGNORED_NUMBER),
    ("ctfpath", Ignored),
    ("ctypes", Ignored),
    ("debug", Ignored),
    ("debugassert", Ignored),
    ("defaultargs", Flag(|it, on| it.defaultargs = on)),
    ("define", Text(|it, name| it.cpp_arguments.push(format!("-D{name}")))),
    ("destructive", Flag(|it, on| it.destructive = on)),
    ("disasm", Ignored),
    ("droptags", Ignored),
    ("dtypes", Ignored),
    ("dynvarsize", Number(0, ANY, |it, size| it.dynvarsize = Some(size))),
    ("empty", Flag(|it, on| it.empty = on)),
    (
        "engine",
        Choice(&["auto", "jump", "breakpoint"], |it, at| {
            it.engine = [Engine::Auto, Engine::Jump, Engine::Breakpoint][at]
        }),
    ),
    ("errtags", Flag(|it, on| it.errtags = on)),
    ("evaltime", Choice(&["exec", "preinit", "postinit", "main"], |_, _| ())),
    ("grabanon", Ignored),
    ("incdir", Text(|it, folder| it.cpp_arguments.push(format!("-I{folder}")))),
    ("iregs", IGNORED_NUMBER),
    ("jstackframes", Number(1, MAX_FRAMES, |it, frames| it.jstackframes = Some(frames as u32))),
    ("jstackstrsize", IGNORED_NUMBER),
    ("kdefs", Ignored),
    ("knodefs", Ignored),
    ("late", Choice(&["dynamic", "static"], |_, _| ())),
    ("lazyload", Ignored),
    ("ldpath", Ignored),
    ("libdir", Text(|it, folder| it.libdirs.push(folder.into()))),
    ("linkmode", Choice(&["dynamic", "kernel", "primary", "static"], |_, _| ())),
    ("linknommap", Ignored),
    ("linktype", Choice(&["dof", "elf"], |_, _| ())),
    ("lockmem", Ignored),
    ("maxframes", IGNORED_NUMBER),
    ("modpath", Ignored),
    ("nolibs", Ignored),
    ("noresolve", Ignored),
    ("nspec", Number(0, vm::SPECULATIONS as u64, |it, count| it.nspec = Some(count as u32))),
    ("oformat", Text(|it, name| it.oformat = Some(name.into()))),
    ("pcapsize", IGNORED_NUMBER),
    ("pgmax", IGNORED_NUMBER),
    ("preallocate", IGNORED_NUMBER),
    ("procfspath", Ignored),
    ("pspec", Flag(|it, on| it.pspec = on)),
    ("scratchsize", Number(0, vm::ALLOCA_BYTES as u64, |it, size| it.scratchsize = Some(size as u32))),
    ("setenv", Text(|it, setting| it.setenv.push(setting.into()))),
    ("specsize", Number(0, ANY, |it, size| it.specsize = Some(size))),
    ("stackframes", IGNORED_NUMBER),
    ("statusrate", Rate),
    (
        "stdc",
        Choice(&["s", "a", "c", "t"], |it, at| it.cpp_arguments.extend((at == 0).then(|| "-traditional-cpp".into()))),
    ),
    ("strip", Ignored),
    ("strsize", Number(1, vm::MAX_STRSIZE as u64, |it, size| it.strsize = Some(size as u32))),
    ("syslibdir", Ignored),
    ("sysslice", Ignored),
    ("temporal", Ignored),
    ("tree", IGNORED_NUMBER),
    ("tregs", IGNORED_NUMBER),
    ("udefs", Ignored),
    ("undef", Text(|it, name| it.cpp_arguments.push(format!("-U{name}")))),
    ("unodefs", Ignored),
    ("unsetenv", Text(|it, name| it.setenv.push(name.into()))),
    ("useruid", Ignored),
    ("ustackframes", Number(1, MAX_FRAMES, |it, frames| it.ustackframes = Some(frames as u32))),
    ("verbose", Flag(|it, on| it.verbose = on)),
    ("version", Version),
    ("zdefs", Flag(|it, on| it.zdefs = on)),
];

impl Options {
    /// Sets an option as `-x name[=value]` does.
    pub fn set(&mut self, name: &str, value: Option<&str>) -> Result<(), Error> {
        let Some(&(_, kind)) = LIVE.iter().chain(FIXED).find(|option| option.0 == name) else {
            let nearest = Self::names().map(|known| (strsim::damerau_levenshtein(known, name), known)).min();
            let remedy = match nearest {
                Some((distance, known)) if distance <= 1 + name.len() / 4 => format!("did you mean `{known}`?"),
                _ => "the command-line manual lists them".into(),
            };
            return Err(Error::Option(format!("there is no option `{name}`; {remedy}")));
        };
        self.apply(kind, value).map_err(|expected| {
            let given = value.map(|value| format!(", not `{value}`")).unwrap_or_default();
            Error::Option(format!("option `{name}` takes {expected}{given}"))
        })?;
        let adds_up = matches!(kind, Text(_)) && name != "oformat";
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

    pub(crate) fn script_error(&self, diagnostics: Diagnostics) -> Error {
        Error::Script { diagnostics, tags: self.errtags }
    }

    /// An error of the whole program, which has no place in any one script.
    pub(super) fn tagged(&self, tag: &str, message: String) -> Error {
        Error::Input(if self.errtags { format!("[{tag}] {message}") } else { message })
    }

    /// Sets an option as `setopt` does.
    pub(super) fn set_live(&mut self, name: &str, value: Option<&str>) -> Result<(), Error> {
        if FIXED.iter().any(|option| option.0 == name) {
            return Err(Error::Option(format!("option `{name}` cannot change while tracing; set it with -x")));
        }
        self.set(name, value)
    }

    /// The error says what the option takes.
    fn apply(&mut self, kind: Kind, value: Option<&str>) -> Result<(), String> {
        let text = value.unwrap_or_default();
        match kind {
            Flag(set) => set(self, flag(text).ok_or("no value, `on` or `off`")?),
            Number(low, high, set) => {
                let number = number(text).filter(|number| (low..=high).contains(number));
                let limit = if high == ANY { String::new() } else { format!(" to {high}") };
                set(self, number.ok_or(format!("a number from {low}{limit}, which may end in k, m or g"))?);
            }
            Rate => is_rate(text).then_some(()).ok_or("a rate such as `10hz`, or a period such as `100ms`")?,
            Choice(choices, set) => {
                let chosen = choices.iter().position(|choice| choice.eq_ignore_ascii_case(text));
                set(self, chosen.ok_or(format!("one of `{}`", choices.join("`, `")))?);
            }
            Text(_) if text.is_empty() => return Err("a value".into()),
            Text(set) => set(self, text),
            Version => {
                let parts: Option<Vec<u32>> = text.split('.').map(|part| part.parse().ok()).collect();
                let known = parts.is_some_and(
                    |parts| matches!(parts[..], [a, b] | [a, b, _] if ([1, 0]..=VERSION).contains(&[a, b])),
                );
                known.then_some(()).ok_or(format!("a version of D from 1.0 to {}.{}", VERSION[0], VERSION[1]))?;
            }
            Ignored => {}
        }
        Ok(())
    }
}

fn flag(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "" | "yes" | "enable" | "enabled" | "true" | "on" | "set" => Some(true),
        "no" | "disable" | "disabled" | "false" | "off" | "unset" => Some(false),
        _ => number(text).map(|number| number != 0),
    }
}

fn number(text: &str) -> Option<u64> {
    let text = text.to_ascii_lowercase();
    let power = text.chars().last().and_then(|unit| "kmgt".find(unit)).map_or(0, |at| at + 1);
    let digits = &text[..text.len() - power.min(1)];
    let number = match digits.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => u64::from_str_radix(digits, if digits.starts_with('0') { 8 } else { 10 }),
    };
    number.ok()?.checked_mul(1 << (10 * power))
}

fn is_rate(text: &str) -> bool {
    const UNITS: [&str; 16] =
        ["", "hz", "ns", "nsec", "us", "usec", "ms", "msec", "s", "sec", "m", "min", "h", "hour", "d", "day"];
    let unit = text.trim_start_matches(|character: char| character.is_ascii_digit());
    unit.len() < text.len() && UNITS.iter().any(|known| known.eq_ignore_ascii_case(unit))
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
    fn a_misspelt_option_gets_a_suggestion() {
        assert_eq!(set("aggsortkye").unwrap_err(), "there is no option `aggsortkye`; did you mean `aggsortkey`?");
        assert!(!set("nixon").unwrap_err().contains("did you mean"));
    }

    #[test]
    fn the_manual_lists_every_option() {
        let manual = include_str!("../../docs/command-line.md");
        let missing: Vec<_> = Options::names().filter(|name| !manual.contains(&format!("`{name}"))).collect();
        assert_eq!(missing, [""; 0]);
    }
}
