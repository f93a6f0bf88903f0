//! `-l` in DTrace's columns, and `-lv`.

use std::io::{self, Write};

use rdtrace::format::{Output, printable};
use rdtrace::{Listed, ProbeInfo, Signature};

use crate::signature::{Shown, arguments, notes};

pub(super) fn write(out: &mut Output, probes: &[Listed], verbose: bool) -> io::Result<()> {
    writeln!(out, "{:>5} {:>10} {:>17} {:>33} NAME", "ID", "PROVIDER", "MODULE", "FUNCTION")?;
    for Listed { probe: ProbeInfo { id, provider, module, function, name }, signature } in probes {
        let mut text = format!("{id:>5} {provider:>10} {module:>17} {function:>33} {name}\n");
        if verbose {
            text += &details(&signature.detailed());
        }
        out.write_all(printable(text).as_bytes())?;
    }
    out.flush()
}

fn details(signature: &Signature) -> String {
    let mut text = String::from("\n");
    text.extend(notes(signature).map(|note| format!("\t{note}\n")));
    text += "\tArgument Types\n";
    for Shown { index, from, name, c_type } in arguments(signature) {
        let name = name.map(|name| format!("  (args->{name})")).unwrap_or_default();
        let length = signature.length_of(from).map(|at| format!(", as long as arg{at} says")).unwrap_or_default();
        text += &format!("\t\targs[{index}]: {c_type}{name}{length}\n");
    }
    text.extend(signature.locals().iter().map(|local| format!("\t\t{local}\n")));
    text + if signature.args.is_empty() && signature.locals().is_empty() { "\t\tNone\n\n" } else { "\n" }
}
