//! Probes as providers give them: a name, the sites at which it fires, and where each site has its arguments.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use super::catalogue::Signature;
use super::description::Glob;
use super::source::Scope;
use super::{Description, Name, Trigger};
use crate::address::{Address, FileAddress, Point};
use crate::arch::abi::{FIRST_VECTOR, THREAD_POINTER};
use crate::elf::Module;
use crate::lang::Fetch;
use crate::vm::{Location, Operand};

/// A process, as far as matching goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process {
    pub pid: i32,
    /// The process named by `-c` or `-p` that this one is or descends from. Its pid in a provider's name, as in
    /// `postgresql$target`, stands for the whole family.
    pub named: Option<i32>,
}

/// A probe, in one module of one process or in none.
#[derive(Clone, Debug)]
pub struct Probe {
    pub name: Name,
    /// Never empty, except in a probe that a driver has yet to switch on.
    pub sites: Vec<Site>,
    /// The names and types of its arguments, if they are known.
    pub signature: Option<Cow<'static, Signature>>,
}

/// Where a site is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// In the file of the module that the probe was found in.
    Code(Point),
    /// At an address in the process.
    Address(Address),
    /// In no code. The tracer fires the probe when it sees this event.
    Event(Trigger),
}

impl Place {
    /// The point in the file of `module` that the tracer must hook, if this place is there.
    pub fn point_in(self, module: &Module) -> Option<Point> {
        match self {
            Place::Code(point) => Some(point),
            Place::Address(address) => {
                module.extent().contains(&address).then(|| Point::reached(module.file_address(address)))
            }
            Place::Event(_) => None,
        }
    }
}

/// One of the places at which a probe fires.
#[derive(Clone, Debug)]
pub struct Site {
    pub place: Place,
    /// Where each argument is. Addresses in them are those of the process.
    pub operands: Arc<[Operand]>,
    /// If a runtime fetches values for the site: the one that each of `operands` holds.
    pub fetches: Option<Arc<[Fetch]>>,
    /// The program's variables here, if DWARF may describe them.
    pub scope: Option<Arc<Scope>>,
    /// If it has one, each firing is handed to the helper.
    pub derivation: Option<Derivation>,
    /// 16-bit counters that must be raised for the site to be reached. Other sites may share them.
    pub semaphores: Vec<Address>,
    pub caveats: Vec<Caveat>,
    /// How control passes from one function to another here, with the code of the function that the site is in.
    pub passage: Option<(Passage, Range<FileAddress>)>,
}

/// Works out arguments that lie nowhere, from the id of a thread that waits at a function's site and the function's first
/// two arguments. It gives `None` if it cannot, and the firing is then counted as lost.
#[derive(Clone)]
pub struct Derivation(pub Arc<Derive>);

type Derive = dyn Fn(i32, [u64; 2]) -> Option<Derived> + Send + Sync;

impl std::fmt::Debug for Derivation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Derivation")
    }
}

/// The arguments at [`Location::Given`], and the bytes at [`Location::Structure`].
#[derive(Default)]
pub struct Derived {
    pub values: Vec<u64>,
    pub structure: Vec<u8>,
}

/// The part that a site plays in pairing a function's `entry` with its `return`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Passage {
    /// It fires whenever it is reached.
    Return,
    /// A jump to another function. It fires when the call has returned from there.
    TailCall,
    /// Another function's jump into the middle of this one. It fires nothing.
    Lodger,
    /// A return that fires unless the call has come by a `Lodger`.
    SharedReturn,
    /// A jump to another implementation of the same function. It fires nothing.
    Handover,
    /// A jump that may lead back to the function's own entry. It fires nothing.
    Loop,
    /// An entry that fires unless the call has come by a `Handover` or a `Loop`.
    SharedEntry,
    /// A call into the middle of a function, which is that function's entry. The code that it is in is the call instruction.
    Call,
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
    /// The events at which it fires.
    pub fn triggers(&self) -> impl Iterator<Item = Trigger> {
        self.sites.iter().filter_map(|site| if let Place::Event(trigger) = site.place { Some(trigger) } else { None })
    }

    /// Fails unless each argument that has a bit in `floats` is a floating-point number at every site.
    pub fn check_floats(&self, floats: u16) -> Result<(), String> {
        // Older notes do not mark such arguments, so a vector register counts as a mark.
        let is_float = |operand: &Operand| {
            operand.float
                || matches!(
                    operand.location,
                    Location::Register { number: FIRST_VECTOR..THREAD_POINTER, .. } | Location::Unreadable
                )
        };
        let is_integer = |&index: &usize| self.sites.iter().any(|site| !site.operands.get(index).is_some_and(is_float));
        match (0..u16::BITS as usize).filter(|index| floats >> index & 1 != 0).find(is_integer) {
            None => Ok(()),
            Some(index) => Err(format!(
                "arg{index} of `{}` is an integer, and the script prints it as a floating-point number; use `%d`. A \
                 function's floating-point arguments are not among its `argN`. If a USDT probe does pass one here, \
                 declare it as `double` in a provider file, give its folder with -L, and print `args[{index}]`",
                self.name
            )),
        }
    }

    /// The number of each argument that is a string without a NUL, with that of its length. What the user has
    /// `declared` comes before the probe's own signature.
    pub fn lengths(&self, declared: &[Signature]) -> Vec<(u8, u8)> {
        let signature = declared.iter().find(|it| it.describes(&self.name)).or(self.signature.as_deref());
        let bounds = signature.into_iter().flat_map(|signature| signature.string_bounds());
        bounds.map(|(text, length)| (text as u8, length as u8)).collect()
    }
}

impl Site {
    pub fn new(place: Place, operands: Arc<[Operand]>) -> Site {
        Site {
            place,
            operands,
            fetches: None,
            scope: None,
            derivation: None,
            semaphores: Vec::new(),
            caveats: Vec::new(),
            passage: None,
        }
    }

    /// The caveats that matter to a script that `reads` some of the arguments.
    pub fn caveats(&self, reads: impl Fn(usize) -> bool) -> impl Iterator<Item = &Caveat> {
        self.caveats.iter().filter(move |caveat| caveat.argument.is_none_or(&reads))
    }
}

/// Makes those of one provider's standing probes that a description matches.
pub(super) struct Matcher {
    provider: &'static str,
    function: Glob,
    name: Glob,
}

impl Matcher {
    /// `None` if the description can match none of them.
    pub fn new(description: &Description, provider: &'static str) -> Option<Matcher> {
        let matches = Glob::new(&description.provider).matches(provider) && Glob::new(&description.module).matches("");
        matches.then(|| Matcher { provider, function: Glob::new(&description.function), name: description.name_glob() })
    }

    /// The probe that fires at `trigger`, with its arguments at these locations, if it matches.
    pub fn probe(&self, function: &str, name: &str, trigger: Trigger, arguments: &[Location]) -> Option<Probe> {
        (self.function.matches(function) && self.name.matches(name)).then(|| Probe {
            name: Name {
                provider: self.provider.into(),
                module: String::new(),
                function: function.into(),
                name: name.into(),
            },
            sites: vec![Site::new(Place::Event(trigger), arguments.iter().copied().map(Operand::word).collect())],
            signature: None,
        })
    }
}
