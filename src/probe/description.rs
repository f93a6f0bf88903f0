//! Probe descriptions, and the names that they match.

use std::fmt;

use glob::Pattern;
use serde::{Deserialize, Serialize};

use super::Process;
use super::catalogue::Signature;
use crate::elf::Module;

/// `provider:module:function:name`, each a glob. An empty field matches everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Description {
    pub provider: String,
    pub module: String,
    pub function: String,
    pub name: String,
}

/// The name of one probe.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name {
    /// A provider that belongs to a process has the process id at its end, as in `hotspot4121`.
    pub provider: String,
    pub module: String,
    pub function: String,
    pub name: String,
}

impl Description {
    /// A description from its four fields.
    pub fn new(provider: &str, module: &str, function: &str, name: &str) -> Self {
        Self { provider: provider.into(), module: module.into(), function: function.into(), name: name.into() }
    }

    /// Whether the provider field matches `provider` in `process`, with the pid or without.
    pub(super) fn matches_provider(&self, provider: &str, process: Process) -> bool {
        let glob = Glob::new(&self.provider.replace("__", "-"));
        let provider = provider.replace("__", "-");
        let mut pids = [process.pid].into_iter().chain(process.named);
        glob.matches(&provider) || pids.any(|pid| glob.matches(&format!("{provider}{pid}")))
    }

    /// Whether the provider field spells `provider` out, with at most a pid or a `*` after it.
    pub(super) fn names_provider(&self, provider: &str) -> bool {
        let rest = self.provider.strip_prefix(provider);
        rest.is_some_and(|rest| rest.bytes().all(|byte| byte.is_ascii_digit() || byte == b'*'))
    }

    /// Whether this could match the declared probe once some process has loaded it.
    pub fn matches_signature(&self, signature: &Signature) -> bool {
        let digits = self.provider.trim_start_matches(|character: char| !character.is_ascii_digit());
        let pid = self.provider.strip_prefix(&signature.provider).unwrap_or(digits).parse().unwrap_or(0);
        self.matches_provider(&signature.provider, Process { pid, named: None })
            && self.name_glob().matches(&signature.name)
            && (signature.function.is_empty() || Glob::new(&self.function).matches(&signature.function))
    }

    /// Whether the module field matches. A glob sees only the full name, or `*c` would match `libc.so.6`.
    pub(super) fn matches_module(&self, module: &Module) -> bool {
        Glob::new(&self.module).matches(&module.name) || module.names().any(|name| name == self.module)
    }

    /// Whether a probe of this name in the command `pid` would match, wherever it is.
    pub fn could_match(&self, provider: &str, pid: i32, name: &str) -> bool {
        self.matches_provider(provider, Process { pid, named: Some(pid) }) && self.name_glob().matches(name)
    }

    /// Whether the module field is the very name of `module`, so that no library loaded later is meant. This
    /// holds for `a.out` too: a wrapper may yet exec another program, but a misspelt function is far more likely.
    pub fn names_module(&self, module: &Module) -> bool {
        module.names().any(|name| name == self.module)
    }

    /// The name field, in which `__` and `-` are the same.
    pub(super) fn name_glob(&self) -> Glob {
        Glob::new(&self.name.replace("__", "-"))
    }
}

impl fmt::Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}:{}", self.provider, self.module, self.function, self.name)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}:{}", self.provider, self.module, self.function, self.name)
    }
}

/// One field of a description, ready to match: `*`, `?`, `[a-z]`, `[!a-z]`, and `\` before a character meant as it is.
pub(super) enum Glob {
    Any,
    Literal(String),
    /// A pattern that also matches its own text, since Go's `main.(*T).f` and C++'s `operator[]` look like patterns.
    Pattern(Pattern, String),
}

impl Glob {
    pub fn new(text: &str) -> Self {
        if text.bytes().all(|byte| byte == b'*') {
            return Self::Any;
        }
        if !text.contains(['*', '?', '[', '\\']) {
            return Self::Literal(text.into());
        }
        let mut pattern = String::new();
        let mut characters = text.chars();
        while let Some(character) = characters.next() {
            match character {
                '\\' => pattern += &Pattern::escape(&characters.next().unwrap_or('\\').to_string()),
                // To the glob crate, `**` is a path wildcard.
                '*' if pattern.ends_with('*') => {}
                _ => pattern.push(character),
            }
        }
        Pattern::new(&pattern)
            .map_or_else(|_| Self::Literal(text.into()), |pattern| Self::Pattern(pattern, text.into()))
    }

    /// Whether this matches `name`, with or without its C++ ABI tags, such as the end of `Cart::name[abi:cxx11]`.
    pub fn matches(&self, name: &str) -> bool {
        let untagged = || {
            let mut parts = name.split("[abi:");
            let first = parts.next().unwrap_or_default();
            parts.fold(first.to_owned(), |all, part| all + part.split_once(']').map_or(part, |(_, rest)| rest))
        };
        self.matches_exactly(name) || name.contains("[abi:") && self.matches_exactly(&untagged())
    }

    fn matches_exactly(&self, name: &str) -> bool {
        match self {
            Self::Any => true,
            Self::Literal(text) => text == name,
            Self::Pattern(pattern, text) => pattern.matches(name) || text == name,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn globs() {
        let matching = [
            ("", "x"),
            ("a**c", "abc"),
            ("[!b]?c", "abc"),
            (r"a\*", "a*"),
            ("operator[]", "operator[]"),
            ("A::f", "A[abi:x]::f[abi:cxx11]"),
        ];
        for (glob, name) in matching {
            assert!(Glob::new(glob).matches(name), "{glob} {name}");
        }
        for (glob, name) in [("a", "ab"), (r"a\*", "ab"), ("[a-c]", "d"), ("?", "")] {
            assert!(!Glob::new(glob).matches(name), "{glob} {name}");
        }
    }

    #[test]
    fn a_provider_matches_with_its_pid_or_without() {
        let process = Process { pid: 12, named: Some(7) };
        let matches = |field: &str, provider| Description::new(field, "", "", "").matches_provider(provider, process);
        assert!(
            ["hotspot", "hotspot12", "hotspot7", "hotspot*", "hot*12", ""]
                .iter()
                .all(|field| matches(field, "hotspot"))
        );
        assert!(!matches("hotspot1", "hotspot") && !matches("hotspot123", "hotspot"));
        assert!(!matches("hotspot", "hotspot_jni") && matches("hotspot*", "hotspot_jni"));
    }
}
