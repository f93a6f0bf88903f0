//! The interface of the providers whose probes are places in a module's code, and the probes that they give.

use std::borrow::Cow;
use std::sync::Arc;

use super::catalogue::Signature;
use super::{Description, Name, pid, usdt};
use crate::address::{Address, Point};
use crate::elf::{Error, Module};
use crate::vm::Operand;

/// A provider: the probes of a module that a description matches, once the module field has matched.
type Provider = fn(&Description, Process, &Module) -> Result<Vec<Probe>, Error>;

const PROVIDERS: [Provider; 2] = [usdt::find, pid::find];

/// A process, as far as matching goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process {
    pub pid: i32,
    /// The process named by `-c` or `-p` that this one is or descends from. Its pid in a provider's name, as in
    /// `postgresql$target`, stands for the whole family.
    pub named: Option<i32>,
}

/// A probe in one module of one process.
#[derive(Clone, Debug)]
pub struct Probe {
    pub name: Name,
    /// Never empty.
    pub sites: Vec<Site>,
    pub signature: Option<Cow<'static, Signature>>,
}

/// One of the places at which a probe fires.
#[derive(Clone, Debug)]
pub struct Site {
    pub point: Point,
    /// Addresses in them are those of the process.
    pub operands: Arc<[Operand]>,
    /// 16-bit counters that must be raised for the site to be reached. Other sites may share them.
    pub semaphores: Vec<Address>,
    pub caveats: Vec<Caveat>,
}

/// A way in which a site falls short, with its cause.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Caveat {
    /// The argument that a script must read for this to matter, if any.
    pub argument: Option<usize>,
    /// Whether such a script cannot run. Otherwise its user must be told, once for each text.
    pub fatal: bool,
    pub text: Cow<'static, str>,
}

impl Probe {
    /// The number of each argument that is a string without a NUL, with that of its length. What the user has
    /// `declared` comes before the probe's own signature.
    pub fn lengths(&self, declared: &[Signature]) -> Vec<(u8, u8)> {
        let signature = declared.iter().find(|it| it.describes(&self.name)).or(self.signature.as_deref());
        let bounds = signature.into_iter().flat_map(|signature| signature.string_bounds());
        bounds.map(|(text, length)| (text as u8, length as u8)).collect()
    }
}

impl Site {
    /// The caveats that matter to a script that `reads` some of the arguments.
    pub fn caveats(&self, reads: impl Fn(usize) -> bool) -> impl Iterator<Item = &Caveat> {
        self.caveats.iter().filter(move |caveat| caveat.argument.is_none_or(&reads))
    }
}

/// The probes of `module` that `description` matches. Those that share a point fire in this order.
pub fn find(description: &Description, process: Process, module: &Module) -> Result<Vec<Probe>, Error> {
    let mut probes = Vec::new();
    if description.matches_module(module) {
        for provider in PROVIDERS {
            probes.append(&mut provider(description, process, module)?);
        }
    }
    for probe in &mut probes {
        probe.sites.retain(|site| module.maps_code(site.point.address));
    }
    probes.retain(|probe| !probe.sites.is_empty());
    Ok(probes)
}
