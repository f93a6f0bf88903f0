//! PHP: most of its probes fire only if it has found `USE_ZEND_DTRACE=1` in its environment when it started.

use super::{Advice, Inherited, Runtime, Script, Setting, exported};
use crate::elf::Module;
use crate::unwind::Reader;

pub const RUNTIME: Runtime = Runtime { environment, advice, ..Runtime::PLAIN };

const VARIABLE: &str = "USE_ZEND_DTRACE";
/// The probes that are in the wrappers which the variable puts around the compiler and the interpreter.
const SWITCHED: [&str; 6] = [
    "compile-file-entry",
    "compile-file-return",
    "execute-entry",
    "execute-return",
    "function-entry",
    "function-return",
];

fn switched(script: &Script) -> Vec<&'static str> {
    SWITCHED.into_iter().filter(|name| (script.enables)(("php", name))).collect()
}

fn environment(script: &Script, inherited: Inherited) -> Option<Setting> {
    let is_needed = !switched(script).is_empty() && inherited(VARIABLE).is_none_or(|value| value != "1");
    // Another runtime has probes of the same names, so a description with no provider need not mean PHP.
    let is_for_php = !SWITCHED.into_iter().any(|name| (script.enables)(("python", name)));
    let notice = is_for_php.then(|| format!("setting {VARIABLE}=1, without which PHP does not fire these probes"));
    is_needed.then(|| Setting { variable: VARIABLE, value: "1".into(), notice })
}

fn advice(modules: &[Module], reader: &Reader, script: &Script) -> Option<Vec<Advice>> {
    let probes = switched(script);
    let read = |symbol, size| reader.unsigned(exported(modules, "libphp", symbol)?.1, size);
    if probes.is_empty() || read("zend_dtrace_enabled", 1) != Some(0) {
        return Some(Vec::new());
    }
    // PHP sets this pointer when it has looked at the variable.
    read("zend_execute_ex", 8).filter(|&interpreter| interpreter != 0)?;
    Some(vec![Advice::Silent(format!(
        "{} will not fire: this PHP started without {VARIABLE}=1 in its environment; restart it with that",
        probes.join(", ")
    ))])
}
