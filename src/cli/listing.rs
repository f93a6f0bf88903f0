//! `-l` in DTrace's columns, and `-lv`.

use std::io::{self, Write};

use rdtrace::format::{Output, printable};
use rdtrace::{Listed, ProbeInfo, Signature};

pub(super) fn write(out: &mut Output, probes: &[Listed], verbose: bool) -> io::Result<()> {
    writeln!(out, "{:>5} {:>10} {:>17} {:>33} NAME", "ID", "PROVIDER", "MODULE", "FUNCTION")?;
    for Listed { probe: ProbeInfo { id, provider, module, function, name }, signature } in probes {
        let mut text = format!("{id:>5} {provider:>10} {module:>17} {function:>33} {name}\n");
        if verbose {
            text += &details(signature);
        }
        out.write_all(printable(text).as_bytes())?;
    }
    out.flush()
}

fn details(signature: &Signature) -> String {
    let mut text = String::from("\n");
    if !signature.about.is_empty() {
        text += &format!("\t{}\n", signature.about);
    }
    if let Some(flag) = &signature.flag {
        text += &format!("\tFires only in a JVM run with -XX:+{flag}.\n");
    }
    text += "\tArgument Types\n";
    let shown: Vec<_> = match &signature.translated[..] {
        [] => signature.args.iter().enumerate().collect(),
        translated => translated.iter().map(|(from, to)| (*from, to)).collect(),
    };
    for (index, (from, argument)) in shown.into_iter().enumerate() {
        let name = if argument.name.is_empty() { String::new() } else { format!("  (args->{})", argument.name) };
        let length = signature.length_of(from).map(|at| format!(", as long as arg{at} says")).unwrap_or_default();
        let c_type = if argument.is_string() { "string" } else { &argument.declared };
        text += &format!("\t\targs[{index}]: {c_type}{name}{length}\n");
    }
    text + if signature.args.is_empty() { "\t\tNone\n\n" } else { "\n" }
}
