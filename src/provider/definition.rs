//! A checked probe definition, and the names that generated code knows it by.

use hashbrown::HashMap;

use crate::lang::Diagnostic;
use crate::lang::tree::{Parameter, Provider, Repr};
use crate::probe::catalogue::Signature;

/// The most arguments that an SDT note may have.
const MAX_ARGUMENTS: usize = 12;

pub(super) struct Probe {
    /// With double underscores, as the note has it.
    pub name: String,
    pub parameters: Vec<(Parameter, Class)>,
    pub signature: Signature,
}

/// How an argument is passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    Pointer,
    Int { bytes: u8, signed: bool },
    Float { bytes: u8 },
}

impl Class {
    fn of(parameter: &Parameter) -> Option<Class> {
        match parameter.repr {
            Repr::String => Some(Class::Pointer),
            _ if parameter.is_pointer => Some(Class::Pointer),
            Repr::Int(int) => Some(Class::Int { bytes: int.bytes, signed: int.signed }),
            Repr::Float if parameter.standalone == "long double" => None,
            Repr::Float => Some(Class::Float { bytes: if parameter.standalone == "float" { 4 } else { 8 } }),
            _ => None,
        }
    }

    /// What precedes the `@` of an operand in a note.
    pub fn size(self) -> String {
        match self {
            Class::Pointer => "8".into(),
            Class::Int { bytes, signed } => format!("{}{bytes}", if signed { "-" } else { "" }),
            Class::Float { bytes } => format!("{bytes}f"),
        }
    }
}

impl Probe {
    pub fn provider(&self) -> &str {
        &self.signature.provider
    }

    /// `shop_order_placed`, which in capitals is the C macro.
    pub fn short_name(&self) -> String {
        format!("{}_{}", self.provider(), self.name.replace("__", "_"))
    }

    /// The name that SystemTap's headers give it too.
    pub fn semaphore(&self) -> String {
        format!("{}_{}_semaphore", self.provider(), self.name)
    }

    /// What the probe adds to the section of signatures. It stands alone, so the linker may merge and reorder these.
    pub fn record(&self) -> String {
        self.signature.to_record()
    }
}

/// Adds the probes of `providers` to `probes`, unless code cannot be generated for them.
pub(super) fn collect(providers: &[Provider], probes: &mut Vec<Probe>) -> Result<(), Vec<Diagnostic>> {
    let macros_of = |probe: &Probe| ["", "_ENABLED"].map(|suffix| probe.short_name().to_uppercase() + suffix);
    let mut macros: HashMap<String, usize> =
        probes.iter().enumerate().flat_map(|(index, probe)| macros_of(probe).map(|name| (name, index))).collect();
    let mut errors = Vec::new();
    for provider in providers {
        for definition in &provider.probes {
            let mut refuse = |tag, message: String, help: &str| {
                errors.push(Diagnostic::new(tag, definition.span, message).help(help.to_owned()));
            };
            let name = definition.name.replace('-', "__");
            if definition.parameters.len() > MAX_ARGUMENTS {
                let message = format!("`{name}` has more than {MAX_ARGUMENTS} arguments");
                refuse("D_PROV_PRARGLEN", message, "pass a pointer to a structure that holds them");
                continue;
            }
            let classified = definition.parameters.iter().map(|each| Some((each.clone(), Class::of(each)?)));
            let Some(parameters) = classified.collect() else {
                let message = format!("an argument of `{name}` does not fit in a register");
                refuse("D_DECL_PROTO_TYPE", message, "pass its address");
                continue;
            };
            let probe = Probe { name, parameters, signature: Signature::declared(&provider.name, definition) };
            let names = macros_of(&probe);
            match names.iter().find_map(|name| Some((name, &probes[*macros.get(name)?]))) {
                Some((_, earlier)) if earlier.signature == probe.signature => {}
                Some((name, earlier)) => {
                    let message = format!("`{}` and `{}` would both define {name}", earlier.name, probe.name);
                    refuse("D_PROV_INCOMPAT", message, "rename one of them");
                }
                None => {
                    macros.extend(names.map(|name| (name, probes.len())));
                    probes.push(probe);
                }
            }
        }
    }
    if errors.is_empty() { Ok(()) } else { Err(errors) }
}
