//! Why a description matches none of the `pid` provider's probes.

use std::path::Path;

use super::described::Inlined;
use super::{NO_FUNCTION, is_function, is_wanted, lines};
use crate::arch::code::Code;
use crate::elf::{Module, demangle};
use crate::lang::quoted_if_needed;
use crate::probe::description::Glob;
use crate::probe::providers::Searched;
use crate::probe::source::Program;
use crate::probe::wording::{nearest, quoted, suggestion, title};
use crate::probe::{Description, find};

/// Why no module has a probe on a line.
fn no_line(name: &str, modules: &[&Module], file: &Path, line: u64) -> String {
    if !Glob::new(name).matches(lines::NAME) {
        return "the probe on a line is called `line`".into();
    }
    let (shown, mut lack) = (file.display(), None);
    for module in modules {
        let program = Program::new(module);
        let starts = |dwarf| {
            lines::starts(&dwarf, &Code::new(&module.elf), file, line)
                .and_then(|_| lines::neighbours(&dwarf, file, line))
        };
        match program.dwarf().and_then(|dwarf| starts(dwarf).map_err(|error| program.trouble(&error))) {
            Ok(Some(near)) => {
                let near = Vec::from_iter(near.iter().map(|line| format!("\"{shown}:{line}\"")));
                let near = suggestion(&Vec::from_iter(near.iter().map(String::as_str)));
                return format!("no statement of {} begins on line {line} of {shown}{near}", module.name);
            }
            Err(why) if module.is_main || modules.len() == 1 => lack = Some(why.to_string()),
            _ => {}
        }
    }
    lack.unwrap_or_else(|| format!("no source file there has a path that ends with {shown}"))
}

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
    if let Some((file, line)) = lines::parse(function) {
        return no_line(&description.name, &modules, file, line);
    }
    let has_code = || exists("0") || exists("return");
    match description.name.as_str() {
        lines::NAME => {
            return "the function field of a `line` probe is a file and a line, as in \"server.c:1412\"".into();
        }
        _ if exists("entry") && !has_code() => {
            return format!("`{function}` is always inlined, so it has only `entry`");
        }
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
        None => match modules
            .iter()
            .find_map(|module| Program::new(module).dwarf().err().filter(|_| module.is_main || modules.len() == 1))
        {
            Some(lack) => format!("a function that is always inlined has no probes while {lack}"),
            None => match modules.iter().find_map(|it| Inlined::find(description, &Program::new(it), &[]).trouble) {
                Some(error) => error.to_string(),
                None => "the compiler may have removed it".into(),
            },
        },
    };
    let lacking = if function.is_empty() { "functions".into() } else { format!("function `{function}`") };
    format!("{} has no {lacking} there; {cause}{}", title(process, first), suggestion(&near))
}
