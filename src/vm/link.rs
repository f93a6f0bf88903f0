//! Builds the image that firings run.
//!
//! The image only grows, so a tracer copies just its new end to a target, and a firing under way is never disturbed.
//! Names, clauses and lists of clauses are stored once, however many sites use them. In addition, a clause is copied for
//! each distinct way in which sites keep its arguments in registers, so that the copy can read those registers directly.

use std::hash::BuildHasher;

use hashbrown::HashMap;

use super::bytecode::{ARGUMENTS, Bytecode, Facts, Key, VerifyError};
use super::code::{Field, Instruction, NARROW, Op, TextHandle};
use super::image::{ClauseHeader, Linked, Site, SiteHeader, Source, SourceKind};
use super::region::Region;
use super::sequences;
use super::sizes::Sizes;
use super::table::{Header, hash};
use crate::arch::abi::{self, ALL_GENERAL, GENERAL_REGISTERS, REGISTERS, RegisterSet};

/// The id that DTrace gives `dtrace:::ERROR`.
const ERROR_PROBE: u32 = 3;
const END: Instruction = Instruction { op: Op::End, a: 0, b: 0, c: 0, x: 0, imm: 0 };
/// Past this size of image, clauses are no longer copied for the sake of a site's registers.
const COPYING_LIMIT: u32 = 8 << 20;

/// Where a site keeps an argument, and its type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Operand {
    pub location: Location,
    /// 1, 2, 4 or 8.
    pub size: u8,
    pub signed: bool,
    /// A `float` or `double`, which is read as the bits of a `double`.
    pub float: bool,
}

/// Registers go by DWARF number, as for `Host::register`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Location {
    Constant(u64),
    /// The value is the register shifted right by `shift` bits.
    Register {
        number: u8,
        shift: u8,
    },
    /// At `base + index * scale + displacement`.
    Memory {
        base: Option<u8>,
        index: Option<u8>,
        scale: u8,
        displacement: u64,
    },
    /// The host supplies the value, through `Host::given` with this index.
    Given(u8),
    /// A pointer to this offset in the bytes that the host supplies through `Host::structure`. They are copied to the
    /// same scratch memory as `copyin` uses, and the copy lasts for the firing.
    Structure(u16),
    /// Reading it is a fault.
    Unreadable,
}

impl Operand {
    /// All 64 bits at a location.
    pub fn word(location: Location) -> Operand {
        Operand { location, size: 8, signed: true, float: false }
    }

    fn source(self, argument: usize) -> Source {
        let exists = |register: Option<u8>| register.is_none_or(|number| number < REGISTERS);
        let unreadable = (SourceKind::Unreadable, None, None, 0, argument as u64);
        let single = self.float && self.size == 4;
        let (kind, base, index, scale, value) = match self.location {
            _ if !matches!(self.size, 1 | 2 | 4 | 8) => unreadable,
            Location::Constant(value) => (SourceKind::Constant, None, None, 0, value),
            Location::Given(index) => (SourceKind::Given, None, None, 0, index.into()),
            Location::Structure(offset) => (SourceKind::Structure, None, None, 0, offset.into()),
            Location::Register { number, shift } if exists(Some(number)) => {
                let kind = if number < GENERAL_REGISTERS && shift == 0 && !single {
                    SourceKind::Register
                } else {
                    SourceKind::Shifted
                };
                (kind, Some(number), None, shift, 0)
            }
            Location::Memory { base, index, scale, displacement } if exists(base) && exists(index) => {
                let is_plain = !single && base.max(index).is_none_or(|number| number < GENERAL_REGISTERS);
                (if is_plain { SourceKind::Memory } else { SourceKind::OddMemory }, base, index, scale, displacement)
            }
            _ => unreadable,
        };
        let shift = 64 - 8 * self.size.clamp(1, 8);
        let scale = if matches!(self.location, Location::Memory { index: None, .. }) { 0 } else { scale };
        let (has_base, base, index) = (base.is_some().into(), base.unwrap_or(0), index.unwrap_or(0));
        let (size, mask, sign) = (self.size, u64::MAX >> shift, u64::from(self.signed) << 63 >> shift);
        Source { kind, base, index, scale, size, single: single.into(), length: u8::MAX, has_base, mask, sign, value }
    }
}

/// A site, and what is to run there.
#[derive(Clone, Copy, Debug)]
pub struct SiteSpec<'a> {
    pub probe: u32,
    /// The provider, module, function and name.
    pub names: [&'a str; 4],
    /// Arguments beyond these read as zero.
    pub operands: &'a [Operand],
    /// The number of each argument that is a string without a NUL, with that of its length.
    pub lengths: &'a [(u8, u8)],
    /// In the order in which they run.
    pub clauses: &'a [&'a Bytecode],
    /// What a fault runs. Their records have probe id 3.
    pub error_clauses: &'a [&'a Bytecode],
    /// Whether `timestamp` must never be estimated: the script may compare it with a time that the program has read.
    pub exact_time: bool,
}

/// For each argument that lies in a general register: its number, and the two parts of a `Field::Width`.
type Registers = [Option<(u8, u8, u64)>; ARGUMENTS as usize];

/// The clauses of a list, the `ERROR` clauses whose variables it also prepares, and the registers that it reads.
type ListKey = (Vec<Key>, Option<Vec<Key>>, Registers);

/// A list of clauses in the image.
#[derive(Clone, Copy)]
struct List {
    offset: u32,
    first: u32,
    later: u32,
    /// A bit for each argument that they read.
    arguments: u16,
    reads_strings: bool,
    /// All general registers if these clauses or the `ERROR` clauses may read any register, and otherwise those
    /// that their holes were filled from.
    registers: RegisterSet,
    keeps_time_private: bool,
}

impl List {
    /// One more than the highest argument that its clauses read.
    fn argument_count(self) -> usize {
        (u16::BITS - self.arguments.leading_zeros()) as usize
    }
}

fn registers(sources: &[Source]) -> Registers {
    std::array::from_fn(|number| {
        let source =
            sources.get(number).filter(|source| source.kind == SourceKind::Register && !source.is_fetched())?;
        Some((source.base, 64 - 8 * source.size, if source.sign == 0 { source.mask } else { u64::MAX }))
    })
}

/// Keeps the registers of those arguments that have a bit in `arguments`.
fn only(arguments: u16, registers: Registers) -> Registers {
    std::array::from_fn(|number| registers[number].filter(|_| arguments >> number & 1 != 0))
}

/// A clause in the image.
#[derive(Clone, Copy)]
struct Entry {
    offset: u32,
    facts: Facts,
}

/// The image of one target, or of the tracer itself.
#[derive(Clone)]
pub struct Linker {
    image: Vec<u64>,
    sites: Vec<u32>,
    /// The offset of each site by a digest of its words, so that a library that is loaded again adds nothing.
    digests: HashMap<u64, u32>,
    clauses: HashMap<(Key, Registers), Entry>,
    lists: HashMap<ListKey, List>,
    error_sites: HashMap<u32, u32>,
    names: HashMap<String, TextHandle>,
    sizes: Sizes,
    /// The numbers of the handlers that it has chosen.
    #[cfg(test)]
    pub handlers: std::collections::BTreeSet<u16>,
}

impl Default for Linker {
    fn default() -> Linker {
        Linker {
            // Nothing lies at offset 0, which stands for no site.
            image: vec![0],
            sites: Vec::new(),
            digests: HashMap::new(),
            clauses: HashMap::new(),
            lists: HashMap::new(),
            error_sites: HashMap::new(),
            names: HashMap::new(),
            sizes: Sizes::default(),
            #[cfg(test)]
            handlers: Default::default(),
        }
    }
}

/// A type whose bytes are all initialised.
trait Plain: Copy {}
impl Plain for u8 {}
impl Plain for u32 {}
impl Plain for u64 {}
impl Plain for Linked {}
impl Plain for ClauseHeader {}
impl Plain for SiteHeader {}
impl Plain for Source {}
const _: () = assert!(size_of::<Linked>() == 24 && size_of::<SiteHeader>() == 64 && size_of::<Source>() == 32);

fn bytes_of<T: Plain>(values: &[T]) -> &[u8] {
    // SAFETY: no `Plain` type has padding.
    unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) }
}

impl Linker {
    /// The whole image so far. A copy must be aligned to 8.
    pub fn image(&self) -> &[u8] {
        bytes_of(&self.image)
    }

    /// What a state must fit before it fires any of the sites.
    pub fn sizes(&self) -> &Sizes {
        &self.sizes
    }

    /// The site that `add_site` put at `offset`, to fire in this process.
    pub fn site(&self, offset: u32) -> Option<Site<'_>> {
        self.sites.binary_search(&offset).ok()?;
        // SAFETY: a site lies there, and the borrow keeps the image unchanged.
        Some(unsafe { Site::from_address(self.image().as_ptr().add(offset as usize)) })
    }

    /// Appends a site, with whatever it needs that is not there yet, and gives its offset.
    pub fn add_site(&mut self, spec: &SiteSpec) -> Result<u32, VerifyError> {
        let error = self.error_site(spec.error_clauses)?;
        let list = self.list(spec.clauses, Some(spec.error_clauses), Registers::default())?;
        let known = |argument: u8| usize::from(argument) < spec.operands.len().min(ARGUMENTS as usize);
        let lengths = spec.lengths.iter().filter(|pair| list.reads_strings && known(pair.0) && known(pair.1));
        let count =
            lengths.clone().map(|pair| usize::from(pair.0.max(pair.1)) + 1).fold(list.argument_count(), usize::max);
        let operand = |number| spec.operands.get(number).copied().unwrap_or(Operand::word(Location::Constant(0)));
        let mut sources: Vec<_> = (0..count).map(|number| operand(number).source(number)).collect();
        lengths.for_each(|&(pointer, length)| sources[usize::from(pointer)].length = length);
        if spec.clauses.iter().any(|clause| clause.numbering.is_some()) {
            sources.iter_mut().for_each(|source| source.length = Source::FETCHED);
        }
        let list = match self.end() < COPYING_LIMIT {
            true => self.list(spec.clauses, Some(spec.error_clauses), only(list.arguments, registers(&sources)))?,
            false => list,
        };
        let list = List { keeps_time_private: list.keeps_time_private && !spec.exact_time, ..list };
        let offset = self.append_site(spec.probe, spec.names, list, error, &sources);
        if self.sites.last().is_none_or(|&last| last < offset) {
            self.sites.push(offset);
        }
        Ok(offset)
    }

    fn error_site(&mut self, clauses: &[&Bytecode]) -> Result<u32, VerifyError> {
        if clauses.is_empty() {
            return Ok(0);
        }
        let list = self.list(clauses, None, Registers::default())?;
        if let Some(&offset) = self.error_sites.get(&list.offset) {
            return Ok(offset);
        }
        let source = |number| Source { kind: SourceKind::Error, ..Operand::word(Location::Constant(number)).source(0) };
        let sources: Vec<_> = (0..list.argument_count() as u64).map(source).collect();
        let list = List { keeps_time_private: false, ..list };
        let offset = self.append_site(ERROR_PROBE, ["dtrace", "", "", "ERROR"], list, 0, &sources);
        self.error_sites.insert(list.offset, offset);
        Ok(offset)
    }

    fn append_site(&mut self, probe: u32, names: [&str; 4], list: List, error: u32, sources: &[Source]) -> u32 {
        let names = names.map(|name| self.name(name).0);
        let (offset, clauses, later) = (self.end(), list.offset, list.later);
        let read = |source: &Source| 1 << abi::general(source.base) | 1 << abi::general(source.index);
        let registers = sources.iter().map(read).fold(list.registers, |all, some| all | some);
        self.append(&[SiteHeader {
            offset,
            first: list.first,
            registers,
            clauses,
            later,
            error,
            probe,
            sources: sources.len() as u16,
            keeps_time_private: list.keeps_time_private.into(),
            names,
        }]);
        self.append(sources);
        // Only a site's first four bytes, its own offset, tell it from an equal one.
        let bytes = |start: u32| self.image().get(start as usize + 4..(start + self.end() - offset) as usize);
        let digest = self.digests.hasher().hash_one(bytes(offset));
        match self.digests.get(&digest) {
            Some(&known) if bytes(known) == bytes(offset) => {
                self.image.truncate(offset as usize / 8);
                known
            }
            _ => {
                self.digests.insert(digest, offset);
                offset
            }
        }
    }

    /// `handlers` are the `ERROR` clauses of a list that starts a firing.
    fn list(
        &mut self,
        clauses: &[&Bytecode],
        handlers: Option<&[&Bytecode]>,
        registers: Registers,
    ) -> Result<List, VerifyError> {
        let ids = |clauses: &[&Bytecode]| clauses.iter().map(|clause| clause.key()).collect::<Vec<_>>();
        let key = (ids(clauses), handlers.map(ids), registers);
        if let Some(&list) = self.lists.get(&key) {
            return Ok(list);
        }
        let mut entries = clauses.iter().map(|clause| self.clause(clause, registers)).collect::<Result<Vec<_>, _>>()?;
        let zeroed = handlers.into_iter().flat_map(|handlers| clauses.iter().chain(handlers));
        let prologue = prologue(zeroed.copied());
        if entries.is_empty() || prologue.code.len() > 1 {
            entries.insert(0, self.append_clause(&prologue, registers));
        }
        // The facts come from the entries in the image, since a second clause with the same id would not be linked.
        let facts = entries.iter().map(|entry| entry.facts).fold(Facts::default(), Facts::merge);
        let handled = handlers
            .into_iter()
            .flatten()
            .map(|clause| self.clause(clause, Registers::default()))
            .collect::<Result<Vec<_>, _>>()?;
        let with_errors = handled.iter().map(|entry| entry.facts).fold(facts, Facts::merge);
        let list = List {
            offset: self.append(&Vec::from_iter(entries.iter().rev().map(|entry| entry.offset))),
            first: match entries[..] {
                [only] => only.offset,
                _ => self.append(&[Linked {
                    instruction: END,
                    strsize: 0,
                    handler: sequences::EACH_CLAUSE as u16,
                    home: 0,
                }]),
            },
            later: entries.len() as u32 - 1,
            arguments: facts.arguments,
            reads_strings: facts.reads_strings,
            keeps_time_private: !(with_errors.records || with_errors.reads_globals || with_errors.writes_globals),
            registers: if with_errors.registers || with_errors.stacks { ALL_GENERAL } else { with_errors.general },
        };
        self.lists.insert(key, list);
        Ok(list)
    }

    fn clause(&mut self, clause: &Bytecode, registers: Registers) -> Result<Entry, VerifyError> {
        let key = (clause.key(), only(clause.facts().arguments, registers));
        if let Some(&entry) = self.clauses.get(&key) {
            return Ok(entry);
        }
        clause.verify()?;
        self.sizes.add(clause);
        let entry = self.append_clause(clause, registers);
        self.clauses.insert(key, entry);
        Ok(entry)
    }

    fn append_clause(&mut self, clause: &Bytecode, registers: Registers) -> Entry {
        let constants = self.append(&clause.constants);
        let resolve = |(at, &instruction): (usize, &Instruction)| match instruction {
            Instruction { op: Op::String, imm, .. } => Instruction { imm: imm + u64::from(constants), ..instruction },
            Instruction { op: Op::Argument, x, .. } => {
                registers[x as usize].map_or(instruction, |(number, c, imm)| Instruction {
                    op: Op::ArgumentRegister,
                    c,
                    x: u32::from(number) + if c == 0 { 0 } else { NARROW },
                    imm,
                    ..instruction
                })
            }
            Instruction { op, x, .. }
                if op.operands().contains(&Field::Target) && clause.code[at + x as usize].op == Op::End =>
            {
                Instruction { x: 0, ..instruction }
            }
            _ => instruction,
        };
        let code: Vec<_> = clause.code.iter().enumerate().map(resolve).collect();
        let Bytecode { id, strsize, scratchsize, .. } = *clause;
        let link = |at: usize| Linked {
            instruction: code[at],
            strsize,
            handler: sequences::handler(&code[at..]).into(),
            home: hash(Header(code[at].imm), std::iter::empty()) as u16,
        };
        let code: Vec<_> = (0..code.len()).map(link).collect();
        #[cfg(test)]
        self.handlers.extend(code.iter().map(|linked| linked.handler));
        self.append(&[ClauseHeader { id, instructions: code.len() as u32, scratchsize: scratchsize.into() }]);
        let offset = self.append(&code);
        self.append(&clause.statements);
        Entry { offset, facts: clause.facts() }
    }

    fn name(&mut self, name: &str) -> TextHandle {
        if let Some(&text) = self.names.get(name) {
            return text;
        }
        let text = TextHandle::constant(self.append(name.as_bytes()) as usize, name.len());
        self.names.insert(name.to_owned(), text);
        text
    }

    fn end(&self) -> u32 {
        u32::try_from(self.image.len() * 8).expect("an image is far smaller than 4 GiB")
    }

    fn append<T: Plain>(&mut self, values: &[T]) -> u32 {
        let offset = self.end();
        self.image.extend(bytes_of(values).chunks(8).map(|chunk| {
            let mut word = [0; 8];
            word[..chunk.len()].copy_from_slice(chunk);
            u64::from_le_bytes(word)
        }));
        offset
    }
}

/// The clause that zeroes the `this->` variables which `clauses` may read before they write them.
fn prologue<'a>(clauses: impl Iterator<Item = &'a Bytecode>) -> Bytecode {
    let mut locals: Vec<_> = clauses.flat_map(|clause| &clause.locals).map(|local| (local.start, local.end)).collect();
    locals.sort_unstable();
    locals.dedup();
    let instruction = |op, a, b, x, imm| Instruction { op, a, b, c: 0, x, imm };
    let mut code = Vec::new();
    for (start, end) in locals {
        if end - start <= 32 {
            code.extend((start..end).step_by(8).map(|offset| instruction(Op::StoreVariable, 0, 0, offset, 0)));
        } else {
            code.push(instruction(Op::Move, 1, 0, 0, Region::Thread.address(start as usize)));
            code.push(instruction(Op::Clear, 0, 1, 0, (end - start).into()));
        }
    }
    code.push(END);
    Bytecode { statements: vec![0; code.len()], code, ..Bytecode::default() }
}
