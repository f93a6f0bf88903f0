//! The variables that a script can read at one site.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use gimli::constants::*;

use super::Program;
use super::entry::{Entering, places};
use super::location::Body;
use super::types::{self, Forms};
use super::variables::{Parameter, Variable, locals, numbered, parameters, returned};
use crate::address::FileAddress;
use crate::arch::code::{Code, Convention};
use crate::elf::dwarf::{self, Entry, Language, Moment};
use crate::lang::tree::Int;
use crate::lang::{TypeForm, suggest};
use crate::probe::catalogue::{Argument, Signature};
use crate::probe::wording::quoted;
use crate::vm::{Formula, Location, Part, Selector, Storage};

/// Why a site has no variables. Each message has the cause, a semicolon and the remedy.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Lack {
    /// There is no DWARF for it.
    #[error("{0}")]
    Undescribed(String),
    #[error("{0}")]
    Unreadable(String),
}

/// A function that has code of its own.
#[derive(Clone, Debug)]
pub struct Call {
    pub code: Range<FileAddress>,
    pub convention: Convention,
    /// Code in other files can call it.
    pub is_global: bool,
    /// The compiler has made it from the function of the source, with other parameters.
    pub is_clone: bool,
    /// It is no clone, or one that has the result of that function.
    pub keeps_result: bool,
    /// It is a clone, and goes by the name of that function.
    pub stands_in: bool,
    /// Other functions have the same code.
    pub is_folded: bool,
}

#[derive(Clone, Debug)]
pub enum Occasion {
    Entry(Call),
    /// `offset` is `arg0`.
    Return {
        call: Call,
        offset: u64,
    },
    /// The start of an inlined call. Its variables have no places unless it is `sure` which call that is.
    Inlined {
        function: Entry,
        call: Entry,
        at: Moment,
        is_sure: bool,
    },
    /// A line of `owner`, which is `function` or a call that is inlined there.
    Line {
        function: Entry,
        owner: Entry,
        at: Moment,
        line: u64,
    },
}

pub struct Scope {
    program: Arc<Program>,
    occasion: Occasion,
    variables: OnceLock<Result<Variables, Lack>>,
}

impl std::fmt::Debug for Scope {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.occasion.fmt(f)
    }
}

#[derive(Default)]
struct Variables {
    all: Vec<Variable>,
    /// Where the calling convention would have the first of them.
    by_convention: Vec<Option<Storage>>,
    /// The function's entry.
    owner: Option<Entry>,
}

impl Scope {
    pub fn new(program: &Arc<Program>, occasion: Occasion) -> Arc<Scope> {
        Arc::new(Scope { program: program.clone(), occasion, variables: OnceLock::new() })
    }

    fn read(&self) -> Result<&Variables, Lack> {
        let read = || {
            let function = match &self.occasion {
                Occasion::Entry(call) | Occasion::Return { call, .. } => self.described(call)?,
                Occasion::Inlined { function, .. } | Occasion::Line { function, .. } => function.clone(),
            };
            self.gather(&function).map_err(|error| self.program.trouble(&error))
        };
        self.variables.get_or_init(read).as_ref().map_err(Lack::clone)
    }

    /// The entry of a function that has code of its own.
    fn described(&self, call: &Call) -> Result<Entry, Lack> {
        let found = self.program.dwarf()?.function_at(call.code.start).map_err(|error| self.program.trouble(&error))?;
        let module = &self.program.module.name;
        let why = match found {
            _ if call.is_folded => {
                "it shares its code with other functions, whose types may differ; read `arg0` and its kind".into()
            }
            Some(function) if function.unit.language == Language::Assembly => {
                "it is written in assembly, so DWARF has no types for it; read `arg0` and its kind".into()
            }
            Some(function) if function.unit.has_types() => return Ok(function),
            Some(_) => format!("the DWARF of {module} has only lines for it; build it with -g, and not with -g1"),
            None => format!("the DWARF of {module} leaves it out; build its source file with -g"),
        };
        Err(Lack::Undescribed(why))
    }

    fn gather(&self, function: &Entry) -> dwarf::Result<Variables> {
        let (program, code) = (&*self.program, &Code::new(&self.program.module.elf));
        let (owner, convention) = match &self.occasion {
            Occasion::Entry(call) | Occasion::Return { call, .. } => (function, call.convention),
            Occasion::Inlined { call: owner, .. } | Occasion::Line { owner, .. } => {
                (owner, if function.unit.language == Language::Go { Convention::Go } else { Convention::NATIVE })
            }
        };
        let [parameters, results] = parameters(owner)?;
        let in_body = |at| {
            let body = Body { program, code, function, at };
            let place =
                |it: &Parameter| it.concrete.as_ref().map_or(Ok(None), |entry| body.storage(entry, it.passed.size));
            parameters.iter().map(place).collect::<dwarf::Result<_>>()
        };
        let all = match &self.occasion {
            Occasion::Entry(call) => {
                numbered(&parameters, Entering { program, code, function, call }.arguments(&parameters, &results)?, 0)?
            }
            Occasion::Return { call, offset } => {
                let places = Entering { program, code, function, call }.results(&parameters, &results)?;
                returned(numbered(&results, places, 1)?, *offset)
            }
            Occasion::Inlined { is_sure: false, .. } => numbered(&parameters, vec![None; parameters.len()], 0)?,
            Occasion::Inlined { at, .. } => numbered(&parameters, in_body(*at)?, 0)?,
            Occasion::Line { at, line, .. } => {
                let mut all = locals(&Body { program, code, function, at: *at }, owner, *line, 0)?;
                all.extend(numbered(&parameters, in_body(*at)?, 0)?);
                all
            }
        };
        let [by_convention, _] = places(convention, &parameters, &results);
        Ok(Variables { all, by_convention, owner: Some(owner.clone()) })
    }

    /// Those of inner blocks come first.
    pub fn variables(&self) -> Result<&[Variable], Lack> {
        Ok(&self.read()?.all)
    }

    /// The function's prototype.
    fn prototype(&self) -> Option<String> {
        let owner = self.read().ok()?.owner.as_ref()?;
        let declared = |it: &Parameter| {
            let variable = Variable::new(&it.declared, &it.passed, None, None).ok()?;
            let (ty, name) = (variable.spelling(), variable.names.first().cloned().unwrap_or_default());
            Some(if ty.ends_with(['*', '&']) || name.is_empty() { ty + &name } else { format!("{ty} {name}") })
        };
        let list = |all: Vec<Parameter>| Some(all.iter().map(declared).collect::<Option<Vec<_>>>()?.join(", "));
        let [parameters, results] = parameters(owner).ok()?.map(list);
        let (name, results) = (owner.function_name().ok()?, results?);
        let is_variadic = !owner.origin().ok()?.children_of(DW_TAG_unspecified_parameters).ok()?.is_empty();
        let parameters = parameters? + if is_variadic { ", ..." } else { "" };
        Some(match owner.unit.language {
            Language::Go if !results.is_empty() => format!("{name}({parameters}) ({results})"),
            _ if results.ends_with('*') => format!("{results}{name}({parameters})"),
            _ => format!("{} {name}({parameters})", if results.is_empty() { "void" } else { &results }),
        })
    }

    /// The variable that `selector` means. The inner error says what there is instead.
    pub fn variable(&self, selector: &Selector) -> Result<Result<&Variable, String>, Lack> {
        let all = self.variables()?;
        let names = Vec::from_iter(all.iter().filter_map(|variable| variable.names.first()));
        let instead = || match (selector, &self.occasion) {
            (Selector::Name(name), _) if let Some(near) = suggest(name, &names) => near,
            (_, Occasion::Return { .. }) if all.len() == 1 => "the function returns nothing".into(),
            (_, Occasion::Return { .. }) => {
                "it has `args->result`, so keep an argument in a `self->` variable at `entry`".into()
            }
            _ if names.is_empty() => "it has none".into(),
            _ => format!("it has {}", quoted(&names)),
        };
        Ok(all.iter().find(|variable| variable.is(selector)).ok_or_else(instead))
    }

    /// A variable's type, and the digest of that.
    pub fn form<'a>(&self, variable: &'a Variable) -> Result<&'a (TypeForm, u64), String> {
        let read = || {
            let forms = Forms { file: self.program.module.elf.identity() };
            let form = variable.declared.as_ref().map_or(Ok(TypeForm::Int(Int::I64)), |it| forms.of(it.ty()?, 0));
            let form = form.map_err(|error| self.program.trouble(&error).to_string())?;
            types::digest(&form).map(|digest| (form, digest))
        };
        variable.form.get_or_init(read).as_ref().map_err(String::clone)
    }

    /// How a part of a variable is had here, or why it cannot be.
    pub fn formula(&self, selector: &Selector, digest: u64, part: Part) -> Result<Formula, String> {
        let variable = self.variable(selector).map_err(|lack| lack.to_string())?;
        let variable = variable.map_err(|instead| format!("there is no such variable there; {instead}"))?;
        if self.form(variable)?.1 != digest {
            return Err(
                "it has another type there than the script was checked with; trace that program by itself".into()
            );
        }
        let lost = || match self.occasion {
            Occasion::Return { .. } => {
                "the compiler may have dropped it, or returns it where rdtrace cannot read it; read it at a `line` probe"
            }
            _ => "the compiler did not keep it there; read it where it is in use, or build without optimisation",
        };
        Ok(match (variable.storage.as_ref().ok_or_else(lost)?, part) {
            (storage, Part::Word { offset, size }) => storage.read(offset, size).ok_or_else(lost)?,
            (storage, Part::Bytes) => storage.bytes(variable.size).ok_or_else(lost)?,
            (Storage::Memory(address), Part::Address) => address.clone(),
            (_, Part::Address) => {
                return Err("it is not in memory there, and so has no address; read it without `&`".into());
            }
        })
    }

    /// Whether no `return` follows it, though it is an `entry`.
    pub fn is_inlined(&self) -> bool {
        matches!(self.occasion, Occasion::Inlined { .. })
    }

    /// The prototype and the variables, as `-lv` shows them.
    pub fn signature(&self) -> Option<Signature> {
        let argument = |variable: &Variable| {
            let (name, declared) = (variable.names.first().cloned().unwrap_or_default(), variable.spelling());
            Argument { name, c_type: String::new(), declared }
        };
        let (numbered, others): (Vec<_>, Vec<_>) = self.variables().ok()?.iter().partition(|it| it.position.is_some());
        let local = |variable: &Variable| {
            let Argument { name, declared, .. } = argument(variable);
            format!("args->{name}: {declared}{}", if variable.is_kept() { "" } else { ", which is not kept here" })
        };
        let (args, about) = (numbered.into_iter().map(argument).collect(), self.prototype()?);
        Some(Signature { args, about, locals: others.into_iter().map(local).collect(), ..Signature::default() })
    }

    /// Whether the registers do not hold `arg0` and its kind here, so that [`Scope::argument`] must give them.
    pub fn moves_arguments(&self) -> bool {
        matches!(self.occasion, Occasion::Inlined { .. } | Occasion::Entry(Call { stands_in: true, .. }))
    }

    /// Why [`Scope::argument`] may give nothing.
    pub fn lost_argument(&self) -> String {
        let kind = if self.is_inlined() { "the call is inlined" } else { "the call goes to a clone of the function" };
        let why = self.read().err().map_or("the compiler did not keep the argument".into(), |lack| lack.to_string());
        let why = why.split_once("; ").map_or(&*why, |(cause, _)| cause);
        format!("{kind}, and {why}; the offset `0` in place of `entry` fires only in the function itself")
    }

    /// What `argN` would be if the function were called as it is declared.
    pub fn argument(&self, number: u8) -> Option<Formula> {
        let Variables { all, by_convention, owner } = self.read().ok()?;
        let convention =
            if owner.as_ref()?.unit.language == Language::Go { Convention::Go } else { Convention::NATIVE };
        let wanted = convention.arguments().nth(number.into())?.location;
        all.iter().zip(by_convention).find_map(|(variable, place)| {
            let (offset, size) = match (place.as_ref()?, wanted) {
                (Storage::Memory(address), Location::Register { number, .. })
                    if *address == Formula::Register(number) =>
                {
                    return if let Some(Storage::Memory(address)) = &variable.storage {
                        Some(address.clone())
                    } else {
                        None
                    };
                }
                (Storage::Pieces(pieces), Location::Register { number, .. }) => pieces
                    .iter()
                    .find(|piece| piece.value == Formula::Register(number))
                    .map(|it| (it.offset, it.size))?,
                (Storage::Memory(address), Location::Memory { base, displacement, .. }) => {
                    let (_, start) = address.as_offset().filter(|&(register, _)| Some(register) == base)?;
                    let offset = u32::try_from(displacement as i64 - start).ok().filter(|&it| it < variable.size)?;
                    (offset, 1 << (variable.size - offset).min(8).ilog2())
                }
                _ => return None,
            };
            let is_signed = matches!(self.form(variable), Ok((TypeForm::Int(Int { signed: true, .. }), _)));
            Some(variable.storage.as_ref()?.read(offset, size)?.extended(size, is_signed))
        })
    }
}
