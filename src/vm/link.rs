//! Builds the image that firings run.
//!
//! The image only grows, so a tracer copies just its new end to a target, and a firing under way is never disturbed.
//! Clauses, lists of clauses and names are each stored once, however many sites use them.

use hashbrown::HashMap;

use super::clause::{ARGUMENTS, Clause, LAST_REGISTER, VerifyError};
use super::code::{Instruction, Op, Text};
use super::image::{ClauseHeader, NO_REGISTER, Site, SiteHeader, Source, SourceKind};
use super::memory::Region;

/// The id that DTrace gives `dtrace:::ERROR`.
const ERROR_PROBE: u32 = 3;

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
    /// `shift` is 8 for `%ah` and its like, and otherwise 0.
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
    /// Reading it is a fault.
    Unreadable,
}

impl Operand {
    /// All 64 bits at a location.
    pub fn word(location: Location) -> Operand {
        Operand { location, size: 8, signed: true, float: false }
    }

    fn source(self, argument: usize) -> Source {
        let exists = |register: Option<u8>| register.is_none_or(|number| number <= LAST_REGISTER);
        let unreadable = (SourceKind::Unreadable, None, None, 0, argument as u64);
        let single = self.float && self.size == 4;
        let (kind, base, index, scale, value) = match self.location {
            _ if !matches!(self.size, 1 | 2 | 4 | 8) => unreadable,
            Location::Constant(value) => (SourceKind::Constant, None, None, 0, value),
            Location::Register { number, shift } if exists(Some(number)) => {
                let kind =
                    if number < 16 && shift == 0 && !single { SourceKind::Register } else { SourceKind::Shifted };
                (kind, Some(number), None, shift, 0)
            }
            Location::Memory { base, index, scale, displacement } if exists(base) && exists(index) => {
                let is_plain = !single && base.max(index).is_none_or(|number| number < 16);
                (if is_plain { SourceKind::Memory } else { SourceKind::OddMemory }, base, index, scale, displacement)
            }
            _ => unreadable,
        };
        let shift = 64 - 8 * self.size.clamp(1, 8);
        let (base, index) = (base.unwrap_or(NO_REGISTER), index.unwrap_or(NO_REGISTER));
        let (size, mask, sign) = (self.size, u64::MAX >> shift, u64::from(self.signed) << 63 >> shift);
        Source { kind, base, index, scale, size, single: single.into(), length: u8::MAX, padding: 0, mask, sign, value }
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
    pub clauses: &'a [&'a Clause],
    /// What a fault runs. Their records have probe id 3.
    pub error_clauses: &'a [&'a Clause],
}

/// A list of clauses in the image.
#[derive(Clone, Copy)]
struct List {
    offset: u32,
    first: u32,
    later: u32,
    /// One more than the highest argument that they read.
    arguments: usize,
    reads_strings: bool,
}

/// The image of one target, or of the tracer itself.
#[derive(Clone)]
pub struct Linker {
    image: Vec<u64>,
    sites: Vec<u32>,
    clauses: HashMap<u32, u32>,
    /// By the ids of the clauses, and of the `ERROR` clauses whose variables the list also prepares.
    lists: HashMap<(Vec<u32>, Vec<u32>), List>,
    error_sites: HashMap<u32, u32>,
    names: HashMap<String, Text>,
}

impl Default for Linker {
    fn default() -> Linker {
        Linker {
            // Nothing lies at offset 0, which stands for no site.
            image: vec![0],
            sites: Vec::new(),
            clauses: HashMap::new(),
            lists: HashMap::new(),
            error_sites: HashMap::new(),
            names: HashMap::new(),
        }
    }
}

/// A type whose bytes are all initialised.
trait Plain: Copy {}
impl Plain for u8 {}
impl Plain for u32 {}
impl Plain for u64 {}
impl Plain for Instruction {}
impl Plain for ClauseHeader {}
impl Plain for SiteHeader {}
impl Plain for Source {}
const _: () = assert!(size_of::<Instruction>() == 16 && size_of::<SiteHeader>() == 64 && size_of::<Source>() == 32);

fn bytes_of<T: Plain>(values: &[T]) -> &[u8] {
    // SAFETY: no `Plain` type has padding.
    unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) }
}

impl Linker {
    /// The whole image so far. A copy must be aligned to 8.
    pub fn image(&self) -> &[u8] {
        bytes_of(&self.image)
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
        let list = self.list(spec.clauses, Some(spec.error_clauses))?;
        let known = |argument: u8| usize::from(argument) < spec.operands.len().min(ARGUMENTS as usize);
        let lengths = spec.lengths.iter().filter(|pair| list.reads_strings && known(pair.0) && known(pair.1));
        let count = lengths.clone().map(|pair| usize::from(pair.0.max(pair.1)) + 1).fold(list.arguments, usize::max);
        let operand = |number| spec.operands.get(number).copied().unwrap_or(Operand::word(Location::Constant(0)));
        let mut sources: Vec<_> = (0..count).map(|number| operand(number).source(number)).collect();
        lengths.for_each(|&(pointer, length)| sources[usize::from(pointer)].length = length);
        let offset = self.append_site(spec.probe, spec.names, list, error, &sources);
        self.sites.push(offset);
        Ok(offset)
    }

    fn error_site(&mut self, clauses: &[&Clause]) -> Result<u32, VerifyError> {
        if clauses.is_empty() {
            return Ok(0);
        }
        let list = self.list(clauses, None)?;
        if let Some(&offset) = self.error_sites.get(&list.offset) {
            return Ok(offset);
        }
        let source = |number| Source { kind: SourceKind::Error, ..Operand::word(Location::Constant(number)).source(0) };
        let sources: Vec<_> = (0..list.arguments as u64).map(source).collect();
        let offset = self.append_site(ERROR_PROBE, ["dtrace", "", "", "ERROR"], list, 0, &sources);
        self.error_sites.insert(list.offset, offset);
        Ok(offset)
    }

    fn append_site(&mut self, probe: u32, names: [&str; 4], list: List, error: u32, sources: &[Source]) -> u32 {
        let names = names.map(|name| self.name(name).0);
        let (offset, clauses, later) = (self.end(), list.offset, list.later);
        let first = offset - list.first;
        self.append(&[SiteHeader {
            offset,
            first,
            clauses,
            later,
            error,
            probe,
            sources: sources.len() as u64,
            names,
        }]);
        self.append(sources);
        offset
    }

    /// `handlers` are the `ERROR` clauses of a list that starts a firing.
    fn list(&mut self, clauses: &[&Clause], handlers: Option<&[&Clause]>) -> Result<List, VerifyError> {
        let ids = |clauses: &[&Clause]| clauses.iter().map(|clause| clause.id).collect::<Vec<_>>();
        let key = (ids(clauses), handlers.map_or(vec![u32::MAX], ids));
        if let Some(&list) = self.lists.get(&key) {
            return Ok(list);
        }
        let mut entries = clauses.iter().map(|clause| self.clause(clause)).collect::<Result<Vec<_>, _>>()?;
        let zeroed = handlers.into_iter().flat_map(|handlers| clauses.iter().chain(handlers));
        let prologue = prologue(zeroed.copied());
        if entries.is_empty() || prologue.code.len() > 1 {
            entries.insert(0, self.append_clause(&prologue));
        }
        // The image, and not a second clause that reuses an id, says what will run.
        let code = || entries.iter().flat_map(|&entry| self.linked_code(entry));
        let either = |op: u8, plain: Op| op == plain as u8 || op == Op::ArgumentString as u8;
        let arguments = code().filter(|&(op, _)| either(op, Op::Argument)).map(|(_, x)| x as usize + 1).max();
        let reads_strings = code().any(|(op, _)| either(op, Op::ReadString));
        let (first, later) = (entries[0], entries.len() as u32 - 1);
        entries.reverse();
        let offset = self.append(&entries);
        let list = List { offset, first, later, arguments: arguments.unwrap_or(0), reads_strings };
        self.lists.insert(key, list);
        Ok(list)
    }

    /// The operation and the `x` of each instruction of a linked clause.
    fn linked_code(&self, entry: u32) -> impl Iterator<Item = (u8, u32)> {
        let (before, code) = self.image.split_at(entry as usize / 8);
        let instructions = (before[before.len() - 2] >> 32) as usize;
        code.iter().step_by(2).take(instructions).map(|&word| (word as u8, (word >> 32) as u32))
    }

    fn clause(&mut self, clause: &Clause) -> Result<u32, VerifyError> {
        if let Some(&offset) = self.clauses.get(&clause.id) {
            return Ok(offset);
        }
        clause.verify()?;
        let offset = self.append_clause(clause);
        self.clauses.insert(clause.id, offset);
        Ok(offset)
    }

    fn append_clause(&mut self, clause: &Clause) -> u32 {
        let constants = self.append(&clause.constants);
        let relocate = |instruction: &Instruction| match instruction.op {
            Op::String => Instruction { imm: instruction.imm + u64::from(constants), ..*instruction },
            _ => *instruction,
        };
        let code: Vec<_> = clause.code.iter().map(relocate).collect();
        let Clause { id, strsize, scratchsize, .. } = *clause;
        self.append(&[ClauseHeader { id, instructions: code.len() as u32, strsize, scratchsize }]);
        let offset = self.append(&code);
        self.append(&clause.statements);
        offset
    }

    fn name(&mut self, name: &str) -> Text {
        if let Some(&text) = self.names.get(name) {
            return text;
        }
        let text = Text::constant(self.append(name.as_bytes()) as usize, name.len());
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
fn prologue<'a>(clauses: impl Iterator<Item = &'a Clause>) -> Clause {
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
    code.push(instruction(Op::End, 0, 0, 0, 0));
    Clause { statements: vec![0; code.len()], code, ..Clause::default() }
}
