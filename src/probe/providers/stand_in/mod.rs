//! The commonest `hotspot` and `hs_private` probes, for a JVM that was built without any.
//!
//! Each is the `pid` probe of a function that runs at the same moment. One that has arguments is handed to the helper,
//! which works them out from the JVM's structures. These events are rare, so that costs little, and nothing is loaded.

use std::borrow::Cow;
use std::sync::{Arc, Mutex};

use super::Provider;
use super::pid::Pid;
use crate::elf::{Error, Module};
use crate::os::memory::Memory;
use crate::probe::description::Glob;
use crate::probe::{Caveat, Derivation, Derived, Description, Name, Probe, Process, catalogue};
use crate::runtime::hotspot::stand_ins::{Arguments, Passed, STAND_INS, StandIn, Subject};
use crate::unwind::Reader;
use crate::vm::{Location, Operand, STRUCTURE_BYTES};

pub struct StandIns;

impl Provider for StandIns {
    fn names(&self) -> &'static [&'static str] {
        &[]
    }

    fn searches_modules(&self) -> bool {
        true
    }

    fn in_module(&self, description: &Description, process: Process, module: &Module) -> Result<Vec<Probe>, Error> {
        if module.name != "libjvm.so" || !module.elf.sdt_notes().is_empty() {
            return Ok(Vec::new());
        }
        let (function, name) = (Glob::new(&description.function), description.name_glob());
        let is_wanted = |it: &&StandIn| {
            description.matches_provider(it.provider, process) && function.matches(it.function) && name.matches(it.name)
        };
        let mut probes = Vec::new();
        for stand_in in STAND_INS.iter().filter(is_wanted) {
            let own = Description::new(&format!("pid{}", process.pid), &module.name, stand_in.function, stand_in.at);
            probes.extend(
                Pid.in_module(&own, process, module)?.into_iter().map(|probe| rename(probe, stand_in, process, module)),
            );
        }
        Ok(probes)
    }
}

fn rename(mut probe: Probe, stand_in: &'static StandIn, process: Process, module: &Module) -> Probe {
    let signature = catalogue::signatures(stand_in.provider).iter().find(|signature| signature.name == stand_in.name);
    let name =
        Name { provider: format!("{}{}", stand_in.provider, process.pid), name: stand_in.name.into(), ..probe.name };
    let arguments = signature.iter().flat_map(|signature| &signature.args).enumerate();
    let location = |(index, argument): (usize, &catalogue::Argument)| match stand_in.subject {
        Subject::Nothing => Location::Unreadable,
        _ if argument.is_string() => Location::Structure(0),
        _ => Location::Given(index as u8),
    };
    let operands: Arc<[_]> = arguments.map(location).map(Operand::word).collect();
    let derivation = (stand_in.subject != Subject::Nothing).then(|| derivation(stand_in.subject, module));
    for site in &mut probe.sites {
        (site.operands, site.derivation) = (operands.clone(), derivation.clone());
        let unknown = |index| {
            let text = format!("arg{index} of {name} is not known, since this JVM was built without probes").into();
            Caveat { argument: Some(index), fatal: true, text }
        };
        site.caveats.extend((0..operands.len()).filter(|_| derivation.is_none()).map(unknown));
    }
    Probe { name, sites: probe.sites, signature: signature.map(Cow::Borrowed) }
}

fn derivation(subject: Subject, module: &Module) -> Derivation {
    let arguments = Mutex::new(Arguments::new(module.clone()));
    Derivation(Arc::new(move |tid, own| {
        let passed = arguments.lock().ok()?.of(subject, own, &Reader::new(&Memory(tid)))?;
        let mut derived = Derived::default();
        for value in passed {
            match value {
                Passed::Number(number) => derived.values.push(number),
                Passed::Text(text) => {
                    derived.values.extend([0, text.len().min(STRUCTURE_BYTES - 1) as u64]);
                    derived.structure = text.into();
                }
            }
        }
        Some(derived)
    }))
}
