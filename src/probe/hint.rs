//! Says why a description matches no probe, and what would.

use super::builtin::{self, SHORTEST_PERIOD};
use super::description::Glob;
use super::{Description, Process, builtins, catalogue, find, pid};
use crate::arch::code;
use crate::elf::{Module, Modules, demangle};

const BUILT_IN: [&str; 4] = ["dtrace", "profile", "syscall", "proc"];

/// DTrace's providers that live in the kernel, and the nearest thing to each outside it.
const KERNEL: [(&[&str], &str); 6] = [
    (&["fbt", "rawfbt", "sdt", "rawtp", "perf"], "use `pid$target` for a program's functions, or `syscall`"),
    (
        &["io", "fsinfo", "vfs", "nfsv3", "nfsv4", "iscsi"],
        "use `syscall::read:entry`, `syscall::write:entry` and the like",
    ),
    (&["ip", "tcp", "udp", "mib", "sctp"], "use `syscall::connect:entry`, `syscall::sendto:entry` and the like"),
    (&["sched", "cpc", "fpuinfo"], "use `profile-99` for time on a CPU, or compare `vtimestamp` with `timestamp`"),
    (&["lockstat"], "use `pid$target:libc:pthread_mutex_lock:entry`, or `syscall::futex:entry`"),
    (&["vminfo", "sysinfo"], "use `syscall::mmap:entry`, `syscall::brk:entry` and the like"),
];

/// For a runtime's provider: how the files that would hold its probes are named, and what puts them there.
const BUILDS: [(&str, &[&str], &str); 5] = [
    ("hotspot", &["libjvm.so"], "use a JDK built where `sys/sdt.h` is installed (`--enable-jvm-feature-dtrace`)"),
    ("hs_private", &["libjvm.so"], "use a JDK built where `sys/sdt.h` is installed (`--enable-jvm-feature-dtrace`)"),
    ("python", &["libpython", "python"], "use a CPython configured `--with-dtrace`"),
    ("postgresql", &["postgres"], "use a PostgreSQL configured with `--enable-dtrace`"),
    ("ruby", &["libruby", "ruby"], "use a Ruby configured with `--enable-dtrace`"),
];

type Searched<'a> = [(Process, &'a Modules)];

impl Description {
    /// Whether a file that is loaded later could hold a probe that this matches.
    pub fn could_match_a_module(&self) -> bool {
        let is_timer = self.provider.is_empty() && builtin::is_timer_name(&self.name);
        let is_fixed = self.provider.is_empty() && ["BEGIN", "END", "ERROR"].contains(&self.name.as_str());
        !is_timer && !is_fixed && !BUILT_IN.contains(&self.provider.as_str()) && kernel_advice(self).is_none()
    }
}

/// Why `description` matches nothing among the built-in probes and in the processes that were `searched`.
pub fn explain(description: &Description, searched: &Searched<'_>) -> String {
    if let Some(advice) = kernel_advice(description) {
        let provider = &description.provider;
        return format!("`{provider}` is a kernel provider, and rdtrace traces only user programs; {advice}");
    }
    if !description.could_match_a_module() {
        return explain_builtin(description);
    }
    let rest = description.provider.strip_prefix("pid");
    let mut hint = match rest.filter(|rest| rest.bytes().all(|byte| byte.is_ascii_digit() || byte == b'*')) {
        Some(_) => explain_pid(description, searched),
        None => explain_usdt(description, searched),
    };
    if let Some(error) = searched.iter().flat_map(|(_, modules)| &modules.unreadable).next() {
        hint += &format!("; one file was not searched: {error}");
    }
    hint
}

/// Whether `module` is the part of a known runtime that has its probes, if it was built with them.
pub(super) fn should_have_probes(module: &Module) -> bool {
    BUILDS.iter().flat_map(|(_, files, _)| *files).any(|file| module.name.starts_with(file))
}

fn kernel_advice(description: &Description) -> Option<&'static str> {
    KERNEL.iter().find(|(names, _)| names.contains(&description.provider.as_str())).map(|&(_, advice)| advice)
}

fn explain_builtin(description: &Description) -> String {
    let Description { provider, function, name, .. } = description;
    if let Some(probe) = builtins(&Description::new("", "", "", name)).first().filter(|_| provider != "syscall") {
        return format!("that probe has no module or function: it is `{}`", probe.name);
    }
    if builtin::timer(name).is_some() {
        return format!("a timer's period must be at least {SHORTEST_PERIOD:?}, which is a rate of 5000 a second");
    }
    if provider == "profile" || builtin::is_timer_name(name) {
        return "a timer is `tick-N` or `profile-N`, where N is a rate a second or a period such as `10ms`".into();
    }
    if provider != "syscall" {
        let all = builtins(&Description::new(provider, "", "", ""));
        return format!("the `{provider}` provider has {}", quoted(all.iter().map(|probe| &probe.name.name)));
    }
    if code::syscalls().any(|(_, call)| Glob::new(function).matches(call)) {
        return "a system call's probes are `syscall::NAME:entry` and `syscall::NAME:return`".into();
    }
    let near = nearest(function, code::syscalls().map(|(_, call)| call));
    format!("x86-64 Linux has no system call `{function}`{}", suggestion(&near))
}

fn explain_pid(description: &Description, searched: &Searched<'_>) -> String {
    let wanted: Vec<_> = searched.iter().filter(|(process, _)| pid::is_wanted(description, *process)).collect();
    let Some(&&(process, first)) = wanted.first() else {
        return "the `pid` provider needs a process: give `-c COMMAND` or `-p PID`, and write `pid$target`".into();
    };
    let all = wanted.iter().flat_map(|(_, modules)| &modules.loaded);
    let modules: Vec<&Module> = all.filter(|module| description.matches_module(module)).collect();
    if modules.is_empty() {
        let names = quoted(first.loaded.iter().map(|module| &module.name));
        return format!("{} has no module `{}`, only {names}", title(process, first), description.module);
    }
    let exists = |name: &str| {
        let relaxed = Description { name: name.into(), ..description.clone() };
        modules.iter().any(|module| find(&relaxed, process, module).is_ok_and(|probes| !probes.is_empty()))
    };
    let function = &description.function;
    match description.name.as_str() {
        "return" if exists("entry") => return format!("`{function}` never returns"),
        _ if exists("entry") => {
            return "a function's probes are `entry`, `return` and the hexadecimal offset of each instruction".into();
        }
        _ => {}
    }
    let symbols = modules.iter().flat_map(|module| module.elf.symbols()).filter(|at| pid::is_function(at, false));
    let names: Vec<_> = symbols.map(|symbol| demangle(symbol.name)).collect();
    let near = nearest(function, names.iter().map(AsRef::as_ref));
    let stripped = modules.iter().find(|module| !module.elf.has_all_symbols());
    let cause = match stripped.filter(|module| module.is_main || modules.len() == 1) {
        Some(module) => format!("{} is stripped, so install its debug symbols", module.path.display()),
        None => "a function that is always inlined has no probes".into(),
    };
    format!("{} has no function `{function}` there; {cause}{}", title(process, first), suggestion(&near))
}

fn explain_usdt(description: &Description, searched: &Searched<'_>) -> String {
    let mut providers = Vec::new();
    for &(process, modules) in searched {
        let all =
            modules.loaded.iter().flat_map(|module| module.elf.sdt_notes().iter().map(move |note| (module, note)));
        let (ours, others): (Vec<_>, Vec<_>) =
            all.partition(|(_, note)| description.matches_provider(&note.provider, process));
        providers.extend(others.iter().map(|(_, note)| note.provider.as_str()));
        let name = description.name_glob();
        let title = title(process, modules);
        if let Some((module, note)) = ours.iter().find(|(_, note)| name.matches(&note.name)) {
            let anywhere = Description::new(&description.provider, "", "", &description.name);
            let found = find(&anywhere, process, module).unwrap_or_default();
            let function = found.first().map_or("", |probe| &probe.name.function);
            return format!("{title} has that probe as `{}:{}:{function}:{}`", note.provider, module.name, note.name);
        }
        let mut declared = ours.first().into_iter().flat_map(|(_, note)| catalogue::signatures(&note.provider));
        if let Some(probe) = declared.find(|probe| name.matches(&probe.name)) {
            return format!("{title} was built without `{}`, which is described so: {}", probe.name, probe.about);
        }
        let names = || ours.iter().map(|(_, note)| note.name.as_str());
        let near = nearest(&description.name, names());
        if !near.is_empty() {
            return format!("{title} has {}", quoted(&near));
        }
        if !ours.is_empty() && !description.provider.is_empty() {
            return format!("{title} has {}; `-l` lists its probes", quoted(names()));
        }
    }
    providers.sort_unstable();
    providers.dedup();
    let stem = description.provider.trim_end_matches(|c: char| c.is_ascii_digit() || c == '*');
    if providers.contains(&stem) {
        return format!("no process with that pid has the provider `{stem}`; `{stem}*` matches it in any process");
    }
    let modules = || searched.iter().flat_map(|(_, modules)| &modules.loaded);
    let is_bare = |module: &&Module| module.elf.sdt_notes().is_empty();
    if let Some((_, files, remedy)) = BUILDS.iter().find(|(provider, ..)| stem.starts_with(provider)) {
        let file = files.iter().find_map(|file| modules().find(|module| module.name.starts_with(file)));
        if let Some(module) = file.filter(is_bare) {
            return format!("{} was built without probes (it has no SDT notes); {remedy}", module.path.display());
        }
        let known = catalogue::signatures(stem).iter().map(|signature| signature.name.as_str());
        if !known.clone().any(|name| description.name_glob().matches(name)) && known.len() > 0 {
            let near = nearest(&description.name, known);
            return format!("`{stem}` has no probe `{}`{}", description.name, suggestion(&near));
        }
    }
    let known: Vec<_> = catalogue::providers().chain(BUILT_IN).collect();
    let near = nearest(stem, providers.iter().chain(&known).copied());
    let near: Vec<_> = near.into_iter().filter(|&name| !name.starts_with(stem) || providers.contains(&name)).collect();
    let named = searched.iter().find(|(process, _)| process.named.is_some());
    let Some(&(process, modules)) = named else {
        return format!(
            "no process that you may trace has such a probe; start one with `-c`, or wait for one with `-Z`{}",
            suggestion(&near)
        );
    };
    // A runtime's launcher is bare, and its probes are in a library. Those of the C libraries say nothing.
    let has_runtime = modules.loaded.iter().any(|module| should_have_probes(module) && !is_bare(&module));
    match modules.loaded.iter().find(|module| module.is_main).filter(is_bare) {
        _ if has_runtime && description.provider.is_empty() => {
            format!("{} has no such probe; `-l` lists its probes", title(process, modules))
        }
        Some(main) if near.is_empty() && !has_runtime => format!(
            "{} has no SDT notes, and none of its libraries has that probe; build it with the probes of `sys/sdt.h` \
             or `rdtrace -h`, or trace its functions with `pid$target`",
            main.path.display()
        ),
        _ if providers.is_empty() => format!("{} has no such probe{}", title(process, modules), suggestion(&near)),
        _ => format!("{} has the providers {}{}", title(process, modules), quoted(&providers), suggestion(&near)),
    }
}

fn title(process: Process, modules: &Modules) -> String {
    match modules.loaded.iter().find(|module| module.is_main) {
        Some(main) => format!("process {} ({})", process.pid, main.name),
        None => format!("process {}", process.pid),
    }
}

/// The few of `names` that are most like `wanted`, the likest first.
fn nearest<'a>(wanted: &str, names: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    const MOST: usize = 3;
    let wanted = wanted.trim_matches('*').replace("__", "-");
    let distance = |name: &str| {
        let is_part = wanted.len() > 2 && name.contains(&wanted);
        let is_close = name.len().abs_diff(wanted.len()) <= wanted.len() / 2;
        let edits =
            is_close.then(|| strsim::osa_distance(&wanted, name)).filter(|&edits| edits <= wanted.len().div_ceil(3));
        edits.or(is_part.then_some(name.len()))
    };
    let mut near: Vec<_> = names.filter_map(|name| Some((distance(name)?, name))).collect();
    near.sort_unstable();
    near.dedup();
    near.into_iter().take(MOST).map(|(_, name)| name).collect()
}

fn suggestion(near: &[&str]) -> String {
    if near.is_empty() { String::new() } else { format!("; did you mean {}?", quoted(near).replace(" and `", " or `")) }
}

/// "`a`, `b` and `c`", cut short if there are many.
fn quoted(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    const MOST: usize = 8;
    let mut seen = hashbrown::HashSet::new();
    let names = names.into_iter().map(|name| format!("`{}`", name.as_ref().escape_debug()));
    let mut names: Vec<_> = names.filter(|name| seen.insert(name.clone())).collect();
    let last = match names.len() {
        count if count > MOST => format!("{} more", names.drain(MOST - 1..).count()),
        _ => names.pop().unwrap_or_default(),
    };
    if names.is_empty() { last } else { format!("{} and {last}", names.join(", ")) }
}
