//! The linked image, as a firing reads it.
//!
//! An image holds clauses, lists of them, constant strings and sites, which name each other by their offsets. A site
//! comes after all that it names. The linker has verified all of it and nothing can change it, so this module follows
//! offsets without checking them; its types are the proof that they came from an image.

use core::marker::PhantomData;

use super::bytes::Bytes;
use super::code::{Instruction, TextHandle};
use crate::arch::abi::RegisterSet;

/// Precedes a clause's instructions. The statement number of each, a `u32`, follows them.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ClauseHeader {
    pub id: u32,
    pub instructions: u32,
    pub scratchsize: u64,
}

/// An instruction in an image. A jump to its clause's `End` has 0 for its target.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Linked {
    pub instruction: Instruction,
    /// The clause's `strsize`. It is repeated here because reaching the clause's header takes four loads.
    pub strsize: u32,
    /// The number of the function that runs it in the agent, which `sequences::handler` chooses.
    pub handler: u16,
    /// The hash of an aggregation that has no key, for bucket 0.
    pub home: u16,
}

/// Precedes a site's sources: one for every argument up to the last that its clauses read.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct SiteHeader {
    /// Its own offset.
    pub offset: u32,
    /// The offset of the instruction at which the agent starts. If the site has one clause, this is that clause's first
    /// instruction. Otherwise it is a special instruction whose handler runs each clause in turn.
    pub first: u32,
    /// The offset of a list of the offsets of each clause's instructions, last clause first.
    pub clauses: u32,
    /// How many clauses follow the first.
    pub later: u32,
    /// The offset of the site that a fault fires, or 0.
    pub error: u32,
    pub probe: u32,
    /// A bit for each general register that its clauses may read, or show to the tracer.
    pub registers: RegisterSet,
    /// How many sources there are.
    pub sources: u16,
    /// 1 if its clauses neither record nor use globals, so that no other thread's time is compared with theirs.
    pub keeps_time_private: u16,
    /// The provider, module, function and name, each a `TextHandle`.
    pub names: [u64; 4],
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum SourceKind {
    /// The low bytes of general register `base`.
    Register,
    /// Any register `base`, shifted right by `scale`.
    Shifted,
    Constant,
    /// An integer at an address made of general registers.
    Memory,
    /// Any other value in memory.
    OddMemory,
    /// What `Host::given` returns for the index `value`.
    Given,
    /// The address `value` bytes into the firing's copy of `Host::structure`.
    Structure,
    /// The argument of `ERROR` that `value` numbers.
    Error,
    Unreadable,
}

/// Where a site keeps one argument.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Source {
    pub kind: SourceKind,
    pub base: u8,
    pub index: u8,
    /// 0 for an address without an index.
    pub scale: u8,
    pub size: u8,
    /// 1 for a `float`, which is widened to a `double`.
    pub single: u8,
    /// If it points to a string without a NUL, this is the number of the argument that holds the length. Otherwise it is
    /// too high to be an argument's number, and may be [`Source::FETCHED`].
    pub length: u8,
    /// 1, or 0 for an address without a base.
    pub has_base: u8,
    /// Has a 1 for each bit that a value of this size has.
    pub mask: u64,
    /// The sign bit if the value is signed, and otherwise 0.
    pub sign: u64,
    /// A constant or a displacement.
    pub value: u64,
}

impl Source {
    /// The `length` of a value that a runtime has fetched, which may be a failure or null text.
    pub const FETCHED: u8 = u8::MAX - 1;

    #[inline(always)]
    pub fn is_fetched(&self) -> bool {
        self.length == Source::FETCHED
    }
}

/// One place where a probe fires, with the clauses enabled there.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Site<'a> {
    header: *const SiteHeader,
    image: PhantomData<&'a [u64]>,
}

impl<'a> Site<'a> {
    /// # Safety
    /// `address` is that of a copy of `Linker::image`, aligned to 8 and unchanged for `'a`, plus an offset that
    /// `Linker::add_site` gave before the copy was made.
    #[inline(always)]
    pub unsafe fn from_address(address: *const u8) -> Site<'a> {
        Site { header: address.cast(), image: PhantomData }
    }

    #[inline(always)]
    fn header(self) -> &'a SiteHeader {
        // SAFETY: promised by `from_address`.
        unsafe { &*self.header }
    }

    #[inline(always)]
    fn at<T>(self, offset: u32) -> *const T {
        self.header.wrapping_byte_sub(self.header().offset as usize).wrapping_byte_add(offset as usize).cast()
    }

    /// The id of its probe.
    #[inline(always)]
    pub fn probe(self) -> u32 {
        self.header().probe
    }

    #[inline(always)]
    pub(super) fn keeps_time_private(self) -> bool {
        self.header().keeps_time_private != 0
    }

    #[inline(always)]
    pub(super) fn name(self, field: u32) -> TextHandle {
        TextHandle(self.header().names[field as usize % 4])
    }

    /// Everything in the image that its clauses can name.
    #[inline(always)]
    pub(super) fn constants(self) -> Bytes<'a> {
        // SAFETY: the image starts `offset` bytes before the header, which is longer than eight bytes.
        unsafe { Bytes::from_raw(self.at(0), self.header().offset as usize) }
    }

    #[inline(always)]
    pub(super) fn sources(self) -> &'a [Source] {
        // SAFETY: this many follow the header.
        unsafe { core::slice::from_raw_parts(self.header.add(1).cast(), self.header().sources as usize) }
    }

    /// The argument that is the length of the string which `source` points to, if there is one.
    #[inline(always)]
    pub(super) fn length_of(self, source: &Source) -> Option<&'a Source> {
        self.sources().get(usize::from(source.length))
    }

    #[inline(always)]
    pub(super) fn error(self) -> Option<Site<'a>> {
        let offset = self.header().error;
        (offset != 0).then(|| Site { header: self.at(offset), ..self })
    }

    /// Its first clause.
    #[inline(always)]
    pub(super) fn start(self) -> (Cursor<'a>, Counter<'a>) {
        let cursor = Cursor { site: self, later: self.header().later };
        (cursor, Counter::new(cursor.code()))
    }

    /// The offset of the instruction at which the agent starts.
    #[inline(always)]
    pub fn first_offset(self) -> u32 {
        self.header().first
    }

    /// The number of the function that runs that instruction.
    #[cfg(not(rdtrace_agent))]
    pub fn first_handler(self) -> u16 {
        Counter::new(self.at(self.first_offset())).linked().handler
    }

    /// The general registers that its clauses may read, or show to the tracer.
    pub fn registers(self) -> RegisterSet {
        self.header().registers
    }

    /// The clause in which `counter` stands.
    #[cfg(any(rdtrace_agent, test, fuzzing))]
    #[inline(always)]
    pub(super) fn clause_of(self, counter: Counter) -> Cursor<'a> {
        let mut cursor = self.start().0;
        while cursor.later != 0 && cursor.place(counter) >= cursor.clause().instructions as usize {
            cursor.later -= 1;
        }
        cursor
    }
}

/// A site, and the instruction at which the agent starts there.
#[cfg(any(rdtrace_agent, test, fuzzing))]
pub struct Start<'a>(pub(super) Site<'a>, pub(super) Counter<'a>);

#[cfg(any(rdtrace_agent, test, fuzzing))]
impl Start<'_> {
    /// # Safety
    /// `site` is as for `Site::from_address`, and `first` is that site's `first_offset` in the same copy.
    #[inline(always)]
    pub unsafe fn from_addresses(site: u64, first: u64) -> Self {
        // SAFETY: the caller has promised what `from_address` needs.
        Start(unsafe { Site::from_address(site as _) }, Counter::new(first as _))
    }
}

#[cfg(any(rdtrace_agent, test, fuzzing))]
impl<'a> From<Site<'a>> for Start<'a> {
    fn from(site: Site<'a>) -> Self {
        Start(site, Counter::new(site.at(site.first_offset())))
    }
}

/// One of a site's clauses.
#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    site: Site<'a>,
    /// How many clauses follow it.
    later: u32,
}

impl<'a> Cursor<'a> {
    #[inline(always)]
    pub fn site(self) -> Site<'a> {
        self.site
    }

    #[inline(always)]
    fn code(self) -> *const Linked {
        // SAFETY: `later` starts at the list's last index, and only falls.
        self.site.at(unsafe { *self.site.at::<u32>(self.site.header().clauses).add(self.later as usize) })
    }

    #[inline(always)]
    pub fn clause(self) -> &'a ClauseHeader {
        // SAFETY: a header precedes every clause's instructions.
        unsafe { &*self.code().cast::<ClauseHeader>().sub(1) }
    }

    /// Moves to the next clause, if there is one.
    #[inline(always)]
    pub fn advance(&mut self) -> Option<Counter<'a>> {
        self.later = self.later.checked_sub(1)?;
        Some(Counter::new(self.code()))
    }

    #[inline(always)]
    fn place(self, counter: Counter) -> usize {
        counter.0.addr().wrapping_sub(self.code().addr()) / size_of::<Linked>()
    }

    /// The numbers of the statement and the instruction at which `counter` stands in this clause.
    pub fn locate(self, counter: Counter) -> (u32, u32) {
        let count = self.clause().instructions as usize;
        let offset = self.place(counter);
        // SAFETY: one statement number for each instruction follows the instructions.
        let statements = unsafe { core::slice::from_raw_parts(self.code().add(count).cast::<u32>(), count) };
        (statements.get(offset).copied().unwrap_or(0), offset as u32)
    }
}

/// The instruction being run.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Counter<'a>(*const Linked, PhantomData<&'a Linked>);

impl<'a> Counter<'a> {
    #[inline(always)]
    fn new(instruction: *const Linked) -> Self {
        Counter(instruction, PhantomData)
    }

    #[inline(always)]
    pub fn instruction(self) -> &'a Instruction {
        &self.linked().instruction
    }

    #[inline(always)]
    pub fn linked(self) -> &'a Linked {
        // SAFETY: a counter starts at a clause's first instruction, and `skip` keeps it within the clause.
        unsafe { &*self.0 }
    }

    /// # Safety
    /// `count` is the target of a jump that the counter stands at, or 1 if it stands at anything but `End`.
    #[inline(always)]
    pub unsafe fn skip(self, count: u32) -> Self {
        Counter::new(self.0.wrapping_add(count as usize))
    }

    /// # Safety
    /// The counter stands at an instruction that names an argument, in one of the clauses of `site`.
    #[inline(always)]
    pub unsafe fn source(self, site: Site<'a>) -> &'a Source {
        // SAFETY: the linker has given the site a source for every argument that its clauses read.
        unsafe { site.sources().get_unchecked(self.instruction().x as usize) }
    }
}
