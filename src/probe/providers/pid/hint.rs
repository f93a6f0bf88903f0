//! Why a description matches none of the `pid` provider's probes.

use super::{NO_FUNCTION, is_function, is_wanted};
use crate::elf::{Module, demangle};
use crate::lang::quoted_if_needed;
use crate::probe::providers::Searched;
use crate::probe::wording::{nearest, quoted, suggestion, title};
use crate::probe::{Description, find};

pub fn explain(description: &Description, searched: &Searched<'_>) -> String {
    let wanted: Vec<_> = searched.iter().filter(|(process, _)| is_wanted(description, *process)).collect();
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
    if function == NO_FUNCTION {
        return format!("no instruction of {} begins at the address `{}`", title(process, first), description.name);
    }
    match description.name.as_str() {
        "return" if exists("entry") => return format!("`{function}` never returns"),
        _ if exists("entry") => {
            return "a function's probes are `entry`, `return` and the hexadecimal offset of each instruction".into();
        }
        _ => {}
    }
    let symbols = modules.iter().flat_map(|module| module.elf.symbols()).filter(|at| is_function(at, false));
    let names: Vec<_> = symbols.map(|symbol| demangle(symbol.name)).collect();
    let function = &function.replace('\\', "");
    let near: Vec<_> = nearest(function, names.iter().map(AsRef::as_ref)).into_iter().map(quoted_if_needed).collect();
    let near: Vec<_> = near.iter().map(String::as_str).collect();
    let stripped = modules.iter().find(|module| !module.elf.has_all_symbols());
    let cause = match stripped.filter(|module| module.is_main || modules.len() == 1) {
        Some(module) => format!("{} is stripped, so install its debug symbols", module.path.display()),
        None => "a function that is always inlined has no probes".into(),
    };
    format!("{} has no function `{function}` there; {cause}{}", title(process, first), suggestion(&near))
}
