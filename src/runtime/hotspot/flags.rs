//! The `-XX` flags that a script needs: given to a JVM that is about to start, and checked or raised in one that runs.

use std::collections::BTreeMap;
use std::ffi::OsString;

use super::Jvm;
use super::tables::Tables;
use crate::address::Address;
use crate::elf::Module;
use crate::probe::catalogue;
use crate::runtime::{Advice, Script, Setting, Unloadable};
use crate::unwind::Reader;

/// Read by the JVM itself, so it works through any wrapper and for an embedded JVM.
const VARIABLE: &str = "JAVA_TOOL_OPTIONS";
/// Without it, the compilers record which method an instruction was inlined from only at safepoints.
const EXACT_INLINING: &str = "DebugNonSafepoints";
const EXACT_INLINING_OPTIONS: &str = "-XX:+UnlockDiagnosticVMOptions -XX:+DebugNonSafepoints";
/// Before JDK 18, code that allocates inline passes `object-alloc` whatever a register holds as the size (JDK-8276209).
/// This sends every allocation to the runtime, which passes the real one.
const TRUE_SIZES_OPTION: &str = "-XX:-UseTLAB";
/// With any of these, objects are allocated inline.
const INLINE_ALLOCATION: [&str; 4] = ["UseTLAB", "UseSerialGC", "UseParallelGC", "UseEpsilonGC"];
/// C1 fires no `method-return` for an inlined method that an exception leaves.
const EVERY_RETURN_OPTION: &str = "-XX:-Inline";

/// What does the work of a flag's probes in a JVM that runs without it.
const INSTEAD: [(&str, &str); 2] = [
    ("DTraceMethodProbes", "`java$target:CLASS:METHOD:entry` and `return`"),
    ("DTraceAllocProbes", "`java$target:::object-sample`"),
];

/// The flags that the script's probes need, each with those probes.
fn needed(script: &Script) -> BTreeMap<&'static str, Vec<&'static str>> {
    let mut needed = BTreeMap::<_, Vec<_>>::new();
    for (name, flag) in catalogue::flagged("hotspot").filter(|&(name, _)| (script.enables)(("hotspot", name))) {
        needed.entry(flag).or_default().push(name);
    }
    needed
}

/// Whether stacks are taken in compiled code away from its safepoints.
fn needs_exact_inlining(script: &Script) -> bool {
    let enables = |name| (script.enables)(("hotspot", name));
    script.jstack && (script.samples || enables("method-entry") || enables("method-return"))
}

fn reads_sizes(script: &Script) -> bool {
    (script.reads)(("hotspot", "object-alloc"), 3)
}

fn needs_returns(script: &Script) -> bool {
    (script.enables)(("hotspot", "method-return"))
}

pub fn environment(script: &Script, inherited: &dyn Fn(&str) -> Option<OsString>) -> Option<Setting> {
    let mut options: Vec<String> = needed(script).keys().map(|flag| format!("-XX:+{flag}")).collect();
    options.extend(reads_sizes(script).then(|| TRUE_SIZES_OPTION.into()));
    options.extend(needs_returns(script).then(|| EVERY_RETURN_OPTION.into()));
    // A profile may be of any program, and a JVM announces the variable by itself.
    let is_for_java = !options.is_empty();
    options.extend(needs_exact_inlining(script).then(|| EXACT_INLINING_OPTIONS.into()));
    let options = Some(options.join(" ")).filter(|options| !options.is_empty())?;
    let notice = is_for_java.then(|| format!("adding {options} to {VARIABLE}, which this script needs of a JVM"));
    // The last mention of a flag wins, so the user's own options go after these.
    let mut value = OsString::from(options);
    if let Some(own) = inherited(VARIABLE).filter(|own| !own.is_empty()) {
        value.extend([" ".into(), own]);
    }
    Some(Setting { variable: VARIABLE, value, notice })
}

/// The compilers read that flag as each compilation begins, so it can be raised in a JVM that runs.
pub fn switch(module: &Module, reader: &Reader, script: &Script) -> Option<Address> {
    needs_exact_inlining(script).then_some(())?;
    let tables = Tables::load(std::slice::from_ref(module), reader).ok()?;
    (!tables.is_flag_given(EXACT_INLINING, reader)?).then_some(())?;
    tables.flag_address(EXACT_INLINING, reader).map(Address)
}

pub fn advice(modules: &[Module], reader: &Reader, script: &Script) -> Option<Vec<Advice>> {
    let needed = needed(script);
    if needed.is_empty() && !script.jstack {
        return Some(Vec::new());
    }
    let tables = match Tables::load(modules, reader) {
        Ok(tables) => tables,
        Err(Unloadable::Starting) => return None,
        Err(_) => return Some(Vec::new()),
    };
    if reads_sizes(script) && has_false_sizes(&tables, reader) {
        return Some(vec![Advice::Refusal(format!(
            "the script reads the size of object-alloc, which JDK 17 and earlier get wrong for objects allocated inline; \
             start this JVM with {TRUE_SIZES_OPTION} -XX:+UseG1GC, or sample them, as `--tool java/allocations` does"
        ))]);
    }
    let is_off = |flag| tables.flag(flag, reader) == Some(false);
    let (mut silent, mut advice) = (Vec::new(), Vec::new());
    let is_raised = |flag| {
        catalogue::signatures("hotspot").iter().any(|it| it.raised_flag() == Some(flag))
            && tables.library.elf.symbol(flag).is_some()
    };
    for (flag, probes) in needed.into_iter().filter(|(flag, _)| is_off(flag) && !is_raised(flag)) {
        silent.push(format!(
            "{} will not fire: this JVM runs without -XX:+{flag}; restart it with that flag{}",
            probes.join(", "),
            INSTEAD
                .iter()
                .find(|(its, _)| *its == flag)
                .map_or(String::new(), |(_, probes)| format!(", or use {probes}")),
        ));
    }
    let is_late = || tables.is_flag_given(EXACT_INLINING, reader) == Some(false);
    let inexact = match needs_exact_inlining(script) {
        true if is_off(EXACT_INLINING) => Some("this JVM's compiled code"),
        true if is_late() => Some("code that was compiled before tracing began"),
        _ => None,
    };
    if needs_returns(script) && !["DTraceMethodProbes", "Inline", "TieredCompilation"].into_iter().any(is_off) {
        advice.push(format!(
            "method-return will not fire when an exception leaves an inlined method; for every return, restart this \
             JVM with {EVERY_RETURN_OPTION}"
        ));
    }
    if script.jstack && Jvm::describe(tables, reader).is_none() {
        advice.push("jstack() cannot show Java frames: this JVM's structures are not those of JDK 17 to 25".into());
    } else if let Some(code) = inexact {
        advice.push(format!(
            "{code} records its inlined methods only at safepoints, so jstack() leaves one out unless the thread is \
             between two of its own; for exact leaves, start this JVM with {EXACT_INLINING_OPTIONS}"
        ));
    }
    Some(silent.into_iter().map(Advice::Silent).chain(advice.into_iter().map(Advice::Notice)).collect())
}

fn has_false_sizes(tables: &Tables, reader: &Reader) -> bool {
    tables.value("Abstract_VM_Version::_vm_major_version", reader).is_some_and(|major| major < 18)
        && INLINE_ALLOCATION.iter().any(|flag| tables.flag(flag, reader) == Some(true))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn options(probes: &[&str], jstack: bool, samples: bool, own: Option<&str>) -> Option<String> {
        let script = Script { enables: &|(_, name)| probes.contains(&name), reads: &|_, _| false, jstack, samples };
        environment(&script, &|_| own.map(OsString::from)).map(|setting| setting.value.into_string().unwrap())
    }

    #[test]
    fn a_jvm_gets_only_the_flags_that_the_script_needs() {
        assert_eq!(options(&["gc-begin", "class-loaded"], true, false, Some("-Xmx1g")), None);
        assert_eq!(options(&[], false, true, None), None);
        assert_eq!(options(&[], true, true, None).unwrap(), EXACT_INLINING_OPTIONS);
        assert_eq!(
            options(&["method-entry", "method-return", "object-alloc"], false, false, Some("-Dx='a b'")).unwrap(),
            "-XX:+DTraceAllocProbes -XX:+DTraceMethodProbes -XX:-Inline -Dx='a b'"
        );
    }
}
