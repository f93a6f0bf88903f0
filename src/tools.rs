//! The ready-made tools: the D scripts under `scripts/`, built into the binary.
//!
//! A script opens with a comment whose first line is its summary.

/// One ready-made script.
#[derive(Clone, Copy, Debug)]
pub struct Tool {
    /// Its path under `scripts/`, without `.d`.
    pub name: &'static str,
    /// Its D text.
    pub source: &'static str,
}

impl Tool {
    /// What it shows, in a line.
    pub fn summary(&self) -> &'static str {
        self.source.lines().find_map(|line| line.strip_prefix(" * ")).unwrap_or_default()
    }
}

macro_rules! tools {
    ($($name:literal,)*) => {
        &[$(Tool { name: $name, source: include_str!(concat!("../scripts/", $name, ".d")) }),*]
    };
}

/// Every tool, in order of name.
pub fn all() -> &'static [Tool] {
    tools![
        "java/allocated-bytes",
        "java/allocations",
        "java/blocked",
        "java/class-loads",
        "java/cpu-profile",
        "java/exceptions",
        "java/gc-pauses",
        "java/io",
        "java/jit",
        "java/jni-calls",
        "java/locks",
        "java/method-counts",
        "java/method-flow",
        "java/method-times",
        "java/monitor-contention",
        "java/safepoints",
        "java/slow-calls",
        "java/thread-dump",
        "java/threads",
        "java/wall-profile",
        "native/connects",
        "native/cpu-profile",
        "native/execs",
        "native/function-times",
        "native/io",
        "native/leaks",
        "native/malloc-sizes",
        "native/malloc-stacks",
        "native/mutex-waits",
        "native/opens",
        "native/syscall-counts",
        "native/syscall-times",
        "native/thread-dump",
        "native/wall-profile",
        "postgresql/buffer-reads",
        "postgresql/lock-waits",
        "postgresql/query-latency",
        "postgresql/slow-queries",
        "python/call-times",
        "python/calls",
        "python/cpu-profile",
        "python/exceptions",
        "python/gc",
        "python/gil",
        "python/imports",
        "python/slow-calls",
        "python/thread-dump",
        "python/wall-profile",
    ]
}

/// The tool of this name. The error names the nearest ones.
pub fn find(name: &str) -> Result<Tool, String> {
    let wanted = name.strip_suffix(".d").unwrap_or(name);
    if let Some(tool) = all().iter().find(|tool| tool.name == wanted) {
        return Ok(*tool);
    }
    let names = || all().iter().map(|tool| tool.name);
    let is_near = |known: &&str| known.contains(wanted) || strsim::damerau_levenshtein(known, wanted) <= 3;
    let mut near: Vec<_> = names().filter(is_near).collect();
    if near.is_empty() {
        let (folder, topic) = wanted.split_once('/').unwrap_or(("", wanted));
        let words = || topic.split('-').filter(|word| word.len() > 1);
        near.extend(names().filter(|known| known.starts_with(folder) && words().any(|word| known.contains(word))));
    }
    let guess = if near.is_empty() { String::new() } else { format!("did you mean {}? ", near.join(" or ")) };
    Err(format!("there is no tool named {name:?}: {guess}`rdtrace --tools` lists them"))
}
