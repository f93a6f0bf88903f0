//! Fetching the values that clauses read. Only CPython's own C code runs for that, never the program's.

use crate::arch::sites;
use crate::control::{api, layout};
use crate::fetched::{FAILED_KIND, FAILED_MISSING, FAILED_NULL};
use crate::list::List;
use crate::object::{Frame, Object, Owned, at, kind, quietly};
use crate::protocol::*;
use crate::records::Passage;
use crate::session;

const TYPE_REPR: u64 = 88;
const TYPE_DESCRIPTOR_GET: u64 = 272;
/// Where a `float` or a cell has its contents.
const CONTENTS: u64 = 16;
const EXCEPTION_ARGUMENTS: u64 = 24;

#[derive(Clone, Copy)]
enum Source {
    Local(u32),
    /// A parameter that an inner function shares.
    Cell(u32),
    /// All the parameters, as one text.
    Arguments,
    Result,
    Exception,
    Nowhere,
}

/// The way to one value, in one function.
pub struct Read {
    source: Source,
    reading: u8,
    attributes: List<Owned>,
}

/// How a function is being left.
#[derive(Clone, Copy, Default)]
pub struct Outcome {
    pub result: Object,
    pub exception: Object,
}

/// The parameter of `code` at `position`, or else the one with `name`.
fn parameter(code: Object, position: u32, name: Option<&Owned>) -> Source {
    const IS_CELL: u8 = 0x40;
    let [positional, _, keyword]: [u32; 3] = code.read(layout().code_argument_count);
    let flags = code.read::<u32>(at::CODE_FLAGS);
    let (rest, others) = (flags >> 2 & 1, flags >> 3 & 1);
    let count = positional + keyword + rest + others;
    let names = code.get(at::CODE_LOCAL_NAMES);
    // `*rest` is declared before the parameters that take only keywords, but kept after them.
    let index = match name {
        Some(name) => (0..count).find(|&index| (api().compare)(names.item(index.into()), **name) == 0),
        None if rest == 0 || position < positional || position > positional + keyword => Some(position),
        None if position == positional => Some(positional + keyword),
        None => Some(position - 1),
    };
    let kind = |index: u32| code.get(at::CODE_LOCAL_KINDS).bytes().get(index as usize).copied().unwrap_or(0);
    match index.filter(|&index| index < count) {
        Some(index) if kind(index) & IS_CELL != 0 => Source::Cell(index),
        Some(index) => Source::Local(index),
        None if name.is_some_and(|name| name.equals(c"arguments")) => Source::Arguments,
        None => Source::Nowhere,
    }
}

impl Source {
    #[inline(always)]
    fn parameter(self, frame: Frame) -> Option<Object> {
        match self {
            Source::Local(index) => frame.local(index.into()).some(),
            Source::Cell(index) => {
                frame.local(index.into()).some().filter(|cell| cell.class() == api().cell_type)?.get(CONTENTS).some()
            }
            _ => None,
        }
    }
}

/// A `str` of all the parameters in `frame`, with commas between them. A long one is cut, so that the others show.
fn arguments(frame: Frame) -> Option<Owned> {
    const MOST_BYTES: u64 = 100;
    let sources = (0..).map(|position| parameter(frame.code(), position, None));
    let mut all = List::new();
    for (position, source) in sources.take_while(|source| !matches!(source, Source::Nowhere)).enumerate() {
        let (object, mut held) = (source.parameter(frame), None);
        let start = Object(object.map_or(c"<deleted>".as_ptr() as usize, |object| text(object, &mut held) as usize));
        let length = (0..=MOST_BYTES).find(|&at| start.read::<u8>(at) == 0);
        let shown =
            (0..length.unwrap_or(MOST_BYTES)).map(|at| start.read(at)).chain(length.map_or(*b"...", |_| [0; 3]));
        let quote = if object.is_some_and(|object| object.is(kind::STR)) { b'"' } else { 0 };
        let comma = if position == 0 { [0; 2] } else { *b", " };
        let bytes = comma.into_iter().chain([quote]).chain(shown).chain([quote]);
        bytes.filter(|&byte| byte != 0).try_for_each(|byte| all.push(byte))?;
    }
    Owned::new((api().decode)(all.as_ptr(), all.len(), c"ignore".as_ptr()))
}

impl Read {
    /// The reads that `order` asks of `code`. With no memory, the last are left out.
    pub fn all(order: &Order, code: Object) -> List<Read> {
        let mut names = order.names.split(|&byte| byte == 0).map(|name| Owned::new((api().intern)(name.as_ptr())));
        let mut reads = List::new();
        let _ = order.values.iter().take(order.count.into()).try_for_each(|wanted| {
            let source = match wanted.source {
                FROM_NAME => parameter(code, 0, Some(&names.next()??)),
                FROM_RESULT => Source::Result,
                FROM_EXCEPTION => Source::Exception,
                FROM_NOWHERE => Source::Nowhere,
                position => parameter(code, position.into(), None),
            };
            let mut attributes = List::new();
            (0..wanted.attributes).try_for_each(|_| attributes.push(names.next()??))?;
            reads.push(Read { source, reading: wanted.reading, attributes })
        });
        reads
    }

    /// The object at which it starts, or else the word that is passed.
    #[inline(always)]
    fn start(&self, frame: Frame, outcome: Outcome) -> Result<Object, u64> {
        let absent = if self.attributes.is_empty() && self.reading == AS_TEXT { 0 } else { FAILED_NULL };
        match self.source {
            Source::Result => outcome.result.some().ok_or(absent),
            Source::Exception => outcome.exception.some().ok_or(absent),
            source => source.parameter(frame).ok_or(FAILED_MISSING),
        }
    }

    /// The word, if it can be had with no call that could fail.
    #[inline(always)]
    fn try_word(&self, frame: Frame, outcome: Outcome) -> Option<u64> {
        let object = match self.start(frame, outcome) {
            Ok(object) => Some(object).filter(|_| self.attributes.is_empty())?,
            Err(word) => return Some(word).filter(|_| !matches!(self.source, Source::Arguments)),
        };
        match self.reading {
            AS_TEXT => ascii(object),
            AS_FLOAT => None,
            _ => small_integer(object),
        }
    }

    fn word(&self, frame: Frame, outcome: Outcome, held: &mut Held) -> Result<u64, u64> {
        let mut object = match self.source {
            Source::Arguments => arguments(frame).ok_or(FAILED_MISSING)?,
            _ => self.start(frame, outcome)?.keep(),
        };
        for name in self.attributes.iter() {
            let failure = if *object == api().none { FAILED_NULL } else { FAILED_MISSING };
            object = attribute(*object, **name).ok_or(failure)?;
        }
        match self.reading {
            AS_TEXT => Ok(text(*object, held)),
            AS_FLOAT => float(*object).map(f64::to_bits),
            way => integer(*object, way),
        }
    }
}

/// The object that a text lies in, which must outlive the firing.
pub type Held = Option<Owned>;

/// Fires one end of the function that `frame` runs.
#[inline(always)]
pub fn fire(passage: &Passage, frame: impl FnOnce() -> Frame, outcome: Outcome) {
    if passage.reads.is_empty() {
        sites::call(passage.site, [FAILED_MISSING; MOST_VALUES]);
    } else {
        fire_with_values(passage, frame(), outcome);
    }
}

#[inline(never)]
fn fire_with_values(passage: &Passage, frame: Frame, outcome: Outcome) {
    let mut words = [FAILED_MISSING; MOST_VALUES];
    let mut each = passage.reads.iter().zip(&mut words);
    if each.all(|(read, word)| read.try_word(frame, outcome).map(|value| *word = value).is_some()) {
        return sites::call(passage.site, words);
    }
    quietly(|| {
        let mut held = [const { None }; MOST_VALUES];
        for ((read, word), held) in passage.reads.iter().zip(&mut words).zip(&mut held) {
            *word = read.word(frame, outcome, held).unwrap_or_else(|word| word);
        }
        sites::call(passage.site, words);
    });
}

/// An attribute in the object's own storage, an item of a `dict`, or the message of an exception.
pub fn attribute(object: Object, name: Object) -> Option<Owned> {
    let item = |dict: Object| (api().item)(dict, name).some().map(Object::keep);
    if object.class() == api().dict_type {
        return item(object);
    }
    let descriptor = (api().class_attribute)(object.class(), name).some();
    let own = match descriptor.filter(|it| it.class().get(TYPE_DESCRIPTOR_GET) != Object::NULL) {
        // The instance may have what the descriptor would compute, as with `cached_property` and an ORM's columns.
        Some(descriptor) if !is_field(descriptor) => (api().dict_place)(object).some()?.get(0).some().and_then(item),
        _ => Owned::new((api().plain_attribute)(object, name, Object::NULL, 1)),
    };
    own.or_else(|| match object {
        _ if object.is(kind::DICT) => item(object),
        _ if object.is(kind::EXCEPTION) && name.equals(c"message") => message(object),
        _ => None,
    })
}

/// Whether a descriptor only reads a word of the instance: one of `__slots__`, or a field of a named tuple.
fn is_field(descriptor: Object) -> bool {
    const MEMBER: u64 = 40;
    const MEMBER_FLAGS: u64 = 24;
    const IS_AUDITED: u32 = 2;
    if descriptor.class() == api().member_type {
        return descriptor.get(MEMBER).read::<u32>(MEMBER_FLAGS) & IS_AUDITED == 0;
    }
    let name = descriptor.class().get(at::TYPE_NAME);
    name.spells(c"collections._tuplegetter") || name.spells(c"_collections._tuplegetter")
}

/// The first string among an exception's arguments, or else the first of them, or else an empty string.
pub fn message(exception: Object) -> Option<Owned> {
    let arguments = exception.get(EXCEPTION_ARGUMENTS).some().filter(|it| it.is(kind::TUPLE));
    let each = || arguments.into_iter().flat_map(|it| (0..it.size()).map(move |index| it.item(index)));
    let first = each().find(|it| it.is(kind::STR)).or_else(|| each().next());
    first.map(Object::keep).or_else(|| Owned::new((api().intern)(c"".as_ptr().cast())))
}

#[inline(always)]
fn small_integer(object: Object) -> Option<u64> {
    let mut overflow = 0;
    object.is(kind::INT).then(|| (api().signed)(object, &mut overflow) as u64).filter(|_| overflow == 0)
}

fn not_a_number(object: Object) -> u64 {
    if object == api().none { FAILED_NULL } else { FAILED_KIND }
}

/// `value`, unless the call that gave it has failed.
fn checked<T>(value: T) -> Option<T> {
    let has_failed = (api().has_error)() != Object::NULL;
    (api().clear_error)();
    (!has_failed).then_some(value)
}

fn integer(object: Object, way: u8) -> Result<u64, u64> {
    let large = || object.is(kind::INT).then(|| checked((api().unsigned)(object))).flatten();
    let from_float = || is_float(object).then(|| crate::fetched::fraction::remove(object.read(CONTENTS), way));
    small_integer(object).or_else(large).or_else(from_float).ok_or(not_a_number(object))
}

fn is_float(object: Object) -> bool {
    (api().is_subtype)(object.class(), api().float_type) != 0
}

fn float(object: Object) -> Result<f64, u64> {
    let whole = || object.is(kind::INT).then(|| checked((api().double)(object))).flatten();
    is_float(object).then(|| object.read(CONTENTS)).or_else(whole).ok_or(not_a_number(object))
}

/// The characters of a `str` that keeps them as ASCII, with a NUL after them.
#[inline(always)]
pub fn ascii(object: Object) -> Option<u64> {
    const STATE: u64 = 32;
    const COMPACT_ASCII: u8 = 0x60;
    let is_ascii = object.is(kind::STR) && object.read::<u8>(STATE) & COMPACT_ASCII == COMPACT_ASCII;
    is_ascii.then(|| object.plus(layout().ascii_header).0 as u64)
}

/// The address of the text that stands for `object`. It must be called within `quietly`.
pub fn text(object: Object, held: &mut Held) -> u64 {
    // One more than fits, so that the cut is noticed.
    let most = session::wishes().strsize as usize + 1;
    let shown = |class: Object, object| Owned::new(class.read::<extern "C" fn(Object) -> Object>(TYPE_REPR)(object));
    let made = match object {
        _ if ascii(object).is_some() => Some(object.keep()),
        _ if object.is(kind::STR) => Owned::new((api().substring)(object, 0, most))
            .and_then(|start| Owned::new((api().encode)(*start, c"utf-8".as_ptr(), c"replace".as_ptr()))),
        _ if object == api().none || object.class() == api().bool_type => shown(object.class(), object),
        _ if object.is(kind::INT) => shown(api().int_type, object),
        _ if object.is(kind::BYTES) => {
            Owned::new((api().new_bytes)(object.bytes().as_ptr(), object.bytes().len().min(most)))
                .and_then(|start| shown(api().bytes_type, *start))
        }
        _ if is_float(object) => shown(api().float_type, object),
        _ => None,
    };
    let address = made.as_deref().map(|&made| ascii(made).unwrap_or(made.plus(at::BYTES).0 as u64));
    *held = made.or_else(|| Some(object.keep()));
    address.unwrap_or(object.class().read(at::TYPE_NAME))
}
