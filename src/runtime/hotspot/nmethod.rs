//! A compiled method, and the compiler's record of which methods are inlined at each of its instructions.
//!
//! The record is a sorted list of `PcDesc`s, each pointing to a chain of scopes from the innermost method outward.

use std::cell::{OnceCell, RefCell};
use std::iter::successors;
use std::rc::Rc;

use hashbrown::{HashMap, HashSet};

use super::lines::Position;
use super::methods::Methods;
use super::tables::{Field, Tables};
use crate::arch::hotspot::{edges, likely_successor};
use crate::events::Frame;
use crate::unwind::Reader;
use crate::unwind::cache::{Base, Source};

const MAX_INLINING: usize = 1024;
/// How many instructions are searched for the safepoints on either side of one.
const MAX_SEARCH: usize = 2000;

/// An address that a header holds as the sum of some of its fields, and perhaps its own address.
struct Place {
    relative: bool,
    terms: Vec<Field>,
}

impl Place {
    /// The first of `forms` whose fields this JVM has. A form that starts with `this` is relative to the header.
    fn new(tables: &Tables, forms: &[&[&str]]) -> Option<Place> {
        let field = |name: &&str| {
            ["nmethod", "CompiledMethod", "CodeBlob"].iter().find_map(|class| tables.field(&format!("{class}::{name}")))
        };
        forms.iter().find_map(|form| {
            let names = form.strip_prefix(&["this"]);
            Some(Place {
                relative: names.is_some(),
                terms: names.unwrap_or(form).iter().map(field).collect::<Option<_>>()?,
            })
        })
    }

    fn of(&self, header: u64, reader: &Reader) -> Option<u64> {
        let start = if self.relative { header } else { 0 };
        self.terms.iter().try_fold(start, |sum, term| Some(sum.wrapping_add(term.of(header, reader)?)))
    }
}

/// Where this JVM keeps the parts of an nmethod.
pub struct NmethodOffsets {
    method: Field,
    code: Place,
    frame_complete: Field,
    stubs: Place,
    exception_handler: Place,
    deopt_handlers: [Place; 2],
    original_pc: Field,
    descriptors: Place,
    descriptors_end: Place,
    scopes: Place,
    metadata: Place,
    descriptor_size: usize,
    descriptor_pc: Field,
    descriptor_scope: Field,
    excluded_bytes: u64,
    /// Its maps of object pointers, and their count. Each safepoint has one.
    maps: [Field; 2],
}

/// A method, the offset in its bytecode at which it stands, and where the record of that lies.
struct Scope {
    offset: u64,
    method: u64,
    position: u64,
}

/// How many of the outermost calls two chains of scopes are both in.
fn shared_depth(one: &[Scope], other: &[Scope]) -> usize {
    let pairs = || one.iter().rev().zip(other.iter().rev());
    let at_one_call = pairs().take_while(|(one, other)| (one.method, one.position) == (other.method, other.position));
    pairs().take(at_one_call.count() + 1).take_while(|(one, other)| one.method == other.method).count()
}

/// A scope, and whether its methods have their lines.
type Naming = (Option<u64>, bool);

pub struct Nmethod {
    /// The wrapper of a native method, which has no scopes.
    pub is_wrapper: bool,
    /// Where the prologue has built the frame.
    pub body: u64,
    /// Where the body ends, and stubs that run without the frame begin.
    pub stubs: u64,
    pub exception_handler: u64,
    /// What the return address into a frame is changed to when it is to be deoptimised.
    pub deopt_handlers: [u64; 2],
    /// Where in such a frame the true return address is kept.
    original_pc: u64,
    method: u64,
    /// The addresses that have a scope, each with the scope's offset.
    descriptors: Vec<(u64, u64)>,
    scopes: u64,
    metadata: u64,
    excluded_bytes: u64,
    records_every_instruction: bool,
    edges: OnceCell<Vec<(u32, u32)>>,
    /// The methods at each scope. They cannot be unloaded before this code is.
    named: RefCell<HashMap<Naming, Rc<[Frame]>>>,
}

impl NmethodOffsets {
    pub fn new(tables: &Tables, reader: &Reader) -> Option<NmethodOffsets> {
        let place = |forms: &[&[&str]]| Place::new(tables, forms);
        Some(NmethodOffsets {
            method: tables.any_field(&["nmethod::_method", "CompiledMethod::_method"])?,
            code: place(&[&["_code_begin"], &["this", "_code_offset"]])?,
            frame_complete: tables.field("CodeBlob::_frame_complete_offset")?,
            stubs: place(&[&["this", "_stub_offset"]])?,
            exception_handler: place(&[&["this", "_exception_offset"]])?,
            deopt_handlers: [
                place(&[&["_deopt_handler_begin"], &["this", "_deopt_handler_offset"]])?,
                place(&[&["_deopt_mh_handler_begin"], &["this", "_deopt_mh_handler_offset"]])?,
            ],
            original_pc: tables.field("nmethod::_orig_pc_offset")?,
            descriptors: place(&[&["_immutable_data", "_scopes_pcs_offset"], &["this", "_scopes_pcs_offset"]])?,
            descriptors_end: place(&[&["_immutable_data", "_scopes_data_offset"], &["this", "_dependencies_offset"]])?,
            scopes: place(&[&["_immutable_data", "_scopes_data_offset"], &["_scopes_data_begin"]])?,
            metadata: match tables.field("nmethod::_immutable_data") {
                Some(_) => {
                    place(&[&["_mutable_data", "_relocation_size"], &["this", "_data_offset", "_metadata_offset"]])
                }
                None => place(&[&["this", "_metadata_offset"]]),
            }?,
            descriptor_size: tables.size("PcDesc").filter(|&size| size > 0)? as usize,
            descriptor_pc: tables.field("PcDesc::_pc_offset")?,
            descriptor_scope: tables.field("PcDesc::_scope_decode_offset")?,
            excluded_bytes: excluded_bytes(tables, reader)?,
            maps: [Field::pointer(tables.offset("CodeBlob::_oop_maps")?), tables.field("ImmutableOopMapSet::_count")?],
        })
    }

    pub fn read(&self, header: u64, is_wrapper: bool, reader: &Reader) -> Option<Nmethod> {
        const MAX_DESCRIPTORS: usize = 1 << 18;
        let code = self.code.of(header, reader)?;
        let listed = self.descriptors.of(header, reader)?..self.descriptors_end.of(header, reader)?;
        let descriptor = |at| Some((self.descriptor_pc.of(at, reader)?, self.descriptor_scope.of(at, reader)?));
        let descriptors = listed.step_by(self.descriptor_size).take(MAX_DESCRIPTORS).map_while(descriptor);
        let descriptors = descriptors.filter(|&(_, scope)| scope != 0);
        let descriptors = Vec::from_iter(descriptors.map(|(offset, scope)| (code.wrapping_add(offset), scope)));
        let maps = self.maps[0].of(header, reader)?;
        let safepoints = if maps == 0 { 0 } else { self.maps[1].of(maps, reader)? };
        Some(Nmethod {
            // `DebugNonSafepoints` does not tell, since it may have been raised or lowered after this was compiled.
            records_every_instruction: descriptors.len() as u64 > safepoints,
            is_wrapper,
            body: code.wrapping_add(self.frame_complete.of(header, reader)?),
            stubs: self.stubs.of(header, reader)?,
            exception_handler: self.exception_handler.of(header, reader)?,
            deopt_handlers: [self.deopt_handlers[0].of(header, reader)?, self.deopt_handlers[1].of(header, reader)?],
            original_pc: self.original_pc.of(header, reader)?,
            method: self.method.of(header, reader)?,
            descriptors,
            scopes: self.scopes.of(header, reader)?,
            metadata: self.metadata.of(header, reader)?,
            excluded_bytes: self.excluded_bytes,
            edges: OnceCell::new(),
            named: RefCell::default(),
        })
    }
}

impl Nmethod {
    /// Where a frame at `sp` that returns to `pc` was really left.
    pub fn true_pc(&self, pc: u64, sp: u64, reader: &Reader) -> Option<u64> {
        if self.is_deoptimised(pc) { reader.word(sp.wrapping_add(self.original_pc)) } else { Some(pc) }
    }

    /// Where a frame that returns to `pc` keeps its true return address, if that is another.
    pub fn true_pc_source(&self, pc: u64) -> Option<Source> {
        self.is_deoptimised(pc).then(|| Source::word_at(Base::StackPointer, self.original_pc as i32))
    }

    fn is_deoptimised(&self, pc: u64) -> bool {
        !self.is_wrapper && self.deopt_handlers.contains(&pc)
    }

    /// The scope recorded for exactly this address, as there is for a safepoint.
    pub fn scope_at(&self, pc: u64) -> Option<u64> {
        self.descriptors.binary_search_by_key(&pc, |&(at, _)| at).ok().map(|index| self.descriptors[index].1)
    }

    /// The scope of the instruction that holds `inside`, for a frame that stands at `pc`.
    pub fn scope_near(&self, pc: u64, inside: u64, reader: &Reader) -> Option<u64> {
        // When every instruction is recorded, a descriptor marks the end of each run of instructions from one scope.
        let following = self.descriptors.get(self.descriptors.partition_point(|&(at, _)| at <= inside));
        if self.records_every_instruction {
            return following.map(|&(_, scope)| scope);
        }
        // Otherwise it is in an inlined call only if it lies between two safepoints of that call. Before the first, it may
        // as well belong to a neighbour that has none.
        let likely_path = successors(Some(pc), |&pc| likely_successor(pc, reader)).take(MAX_SEARCH);
        let next =
            likely_path.take_while(|pc| (self.body..self.stubs).contains(pc)).find_map(|pc| self.scope_at(pc))?;
        let chain = self.chain(next, reader)?;
        let in_common = |scope| Some(shared_depth(&chain, &self.chain(scope, reader)?));
        let depth = self.scopes_before(pc, reader).into_iter().filter_map(in_common).max().unwrap_or(1);
        Some(chain.get(chain.len().checked_sub(depth)?)?.offset)
    }

    /// The scopes of the safepoints that a thread at `pc` may have passed last.
    fn scopes_before(&self, pc: u64, reader: &Reader) -> Vec<u64> {
        let edges = self.edges.get_or_init(|| edges(self.body..self.stubs, reader));
        let (mut scopes, mut seen, mut open) = (Vec::new(), HashSet::new(), vec![pc.wrapping_sub(self.body) as u32]);
        while let Some(to) = open.pop().filter(|_| seen.len() < MAX_SEARCH) {
            if let Some(scope) = self.scope_at(self.body + u64::from(to)) {
                scopes.push(scope);
            } else {
                let leading = edges[edges.partition_point(|edge| edge.0 < to)..].iter().take_while(|edge| edge.0 == to);
                open.extend(leading.map(|&(_, from)| from).filter(|&from| seen.insert(from)));
            }
        }
        scopes
    }

    /// The methods of a scope, innermost first. Without a scope, the compiled method alone.
    pub fn frames(&self, scope: Option<u64>, methods: &mut Methods, reader: &Reader) -> Option<Rc<[Frame]>> {
        if let Some(frames) = self.named.borrow().get(&(scope, methods.shows_lines)) {
            return Some(frames.clone());
        }
        let frames: Rc<[Frame]> = match scope {
            Some(scope) => {
                let name = |it: Scope| methods.frame_at(it.method, Some(Position::Offset(it.position)), reader);
                self.chain(scope, reader)?.into_iter().map(name).collect::<Option<_>>()?
            }
            None => [methods.frame_at(self.method, None, reader)?].into(),
        };
        self.named.borrow_mut().insert((scope, methods.shows_lines), frames.clone());
        Some(frames)
    }

    fn chain(&self, mut scope: u64, reader: &Reader) -> Option<Vec<Scope>> {
        let mut chain = Vec::new();
        while scope != 0 && chain.len() < MAX_INLINING {
            let bytes: [u8; 15] = reader.array(self.scopes.wrapping_add(scope))?;
            let (offset, mut bytes) = (scope, bytes.into_iter());
            scope = unpack(&mut bytes, self.excluded_bytes)?;
            let index = unpack(&mut bytes, self.excluded_bytes)?;
            // The offset is stored plus one, and is -1 before the first instruction.
            let position = unpack(&mut bytes, self.excluded_bytes)?.saturating_sub(1);
            chain.push(Scope { offset, method: reader.pointer(self.metadata, index.checked_sub(1)? * 8)?, position });
        }
        (chain.last()?.method == self.method).then_some(chain)
    }
}

/// Since JDK 20, compressed numbers avoid the byte zero.
pub fn excluded_bytes(tables: &Tables, reader: &Reader) -> Option<u64> {
    Some((tables.value("Abstract_VM_Version::_vm_major_version", reader)? >= 20).into())
}

/// A number in the UNSIGNED5 coding of Pack200: up to five bytes, of which all but the last are 192 or more.
pub fn unpack(bytes: &mut impl Iterator<Item = u8>, excluded: u64) -> Option<u64> {
    let mut sum = 0;
    for shift in [0, 6, 12, 18, 24] {
        let byte = u64::from(bytes.next()?);
        sum += byte.checked_sub(excluded)? << shift;
        if byte < 192 {
            break;
        }
    }
    Some(sum)
}
