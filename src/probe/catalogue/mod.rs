//! What is known of a probe beyond its SDT note: the names and types of its arguments, and what makes it fire.
//!
//! The knowledge is data, in the text format of [`parse`]. Each built-in provider is a `.probes` file here, read on
//! first use; `-h` and `-G` put the same text into a binary's [`SECTION`].

use std::fmt;
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

/// The ELF section in which a binary carries the signatures of its own probes.
pub const SECTION: &str = ".rdtrace.probes";

/// One argument of a probe. `args[N]` and `argN` are the same argument.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Argument {
    /// What follows `args->`; empty if the provider gave no name.
    pub name: String,
    /// A type name in D's syntax, such as `int64_t` or `void *`.
    pub c_type: String,
}

impl Argument {
    /// Whether `args[]` gives the text that the argument points to, as a `string`.
    pub fn is_string(&self) -> bool {
        matches!(self.c_type.as_str(), "char *" | "const char *" | "string")
    }
}

/// What a provider declares about one probe.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signature {
    pub provider: String,
    /// With dashes: `class-loaded`.
    pub name: String,
    pub args: Vec<Argument>,
    /// When the probe fires, in a sentence; may be empty.
    pub about: String,
    /// The boolean JVM flag without which it never fires, such as `DTraceMethodProbes`.
    pub flag: Option<String>,
    /// Another probe of the provider whose semaphore must be raised for this one to fire.
    pub companion: Option<String>,
}

impl Signature {
    /// The index of the argument that holds the length of string `index`: `NAME_length` or `NAME_len` for `NAME`.
    pub fn length_of(&self, index: usize) -> Option<usize> {
        let text = self.args.get(index).filter(|arg| arg.is_string() && !arg.name.is_empty())?;
        self.args.iter().position(|arg| matches!(arg.name.strip_prefix(&text.name), Some("_length" | "_len")))
    }

    /// The index of each string that has a length, with the index of that length.
    pub fn string_bounds(&self) -> impl Iterator<Item = (usize, usize)> {
        (0..self.args.len()).filter_map(|index| Some((index, self.length_of(index)?)))
    }

    /// Whether this is the probe `name`, spelt with dashes or with double underscores.
    pub fn is_named(&self, name: &str) -> bool {
        self.name == name || name.contains("__") && self.name.split('-').eq(name.split("__"))
    }

    fn parse(provider: &str, line: &str) -> Option<Self> {
        let (line, about) = line.split_once(" # ").unwrap_or((line, ""));
        let (name, rest) = line.split_once('(')?;
        let (args, attributes) = rest.rsplit_once(')')?;
        let attribute = |key| attributes.split(' ').skip_while(|word| *word != key).nth(1).map(String::from);
        let argument = |text: &str| {
            let c_type = text.trim_end_matches(|c: char| c.is_ascii_alphanumeric() || c == '_');
            Argument { name: text[c_type.len()..].into(), c_type: c_type.trim().into() }
        };
        Some(Self {
            provider: provider.into(),
            name: name.into(),
            args: args.split_terminator(',').map(argument).collect(),
            about: about.into(),
            flag: attribute("needs"),
            companion: attribute("with"),
        })
    }
}

/// The name and the arguments, as [`parse`] reads them.
impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let args: Vec<_> = self.args.iter().map(|arg| format!("{} {}", arg.c_type, arg.name)).collect();
        write!(f, "{}({})", self.name, args.join(", "))
    }
}

/// Reads signatures, skipping any line that is not one. A line `provider NAME` is followed by one for each probe:
///
/// ```text
/// NAME(TYPE NAME, ...) [needs JVM_FLAG] [with OTHER_PROBE] [# WHEN IT FIRES]
/// ```
///
/// An argument without a name is its type and a space.
pub fn parse(text: &str) -> Vec<Signature> {
    let mut provider = "";
    let mut signatures = Vec::new();
    for line in text.split(['\n', '\0']) {
        match line.strip_prefix("provider ") {
            Some(name) => provider = name,
            None => signatures.extend(Signature::parse(provider, line)),
        }
    }
    signatures
}

const BUILT_IN: [(&str, &str); 5] = [
    ("hotspot", include_str!("hotspot.probes")),
    ("hotspot_jni", include_str!("hotspot_jni.probes")),
    ("hs_private", include_str!("hs_private.probes")),
    ("postgresql", include_str!("postgresql.probes")),
    ("python", include_str!("python.probes")),
];

/// The names of the built-in providers.
pub fn providers() -> impl Iterator<Item = &'static str> {
    BUILT_IN.iter().map(|(name, _)| *name)
}

/// Every probe of a built-in provider, named without a pid. Empty for any other.
pub fn signatures(provider: &str) -> &'static [Signature] {
    static PARSED: [OnceLock<Vec<Signature>>; BUILT_IN.len()] = [const { OnceLock::new() }; BUILT_IN.len()];
    match providers().position(|name| name == provider) {
        Some(index) => PARSED[index].get_or_init(|| parse(BUILT_IN[index].1)),
        None => &[],
    }
}

/// One probe of a built-in provider, in either spelling.
pub fn lookup(provider: &str, name: &str) -> Option<&'static Signature> {
    signatures(provider).iter().find(|signature| signature.is_named(name))
}
