//! Class files, as far as adding calls to their methods needs.
//!
//! A class is spliced, never written anew: constants are only appended, and every byte outside the `Code` attributes of
//! the chosen methods is copied. So attributes and versions that are unknown here survive. The bytes come from a target,
//! and whatever does not parse is left alone.

mod calls;
mod code;
mod frames;
mod instructions;
mod natives;
mod pool;

use std::ops::Range;

pub use self::calls::{Call, Calls, Input};
pub use self::natives::class_of_natives;
use self::pool::Pool;
use crate::runtime::hotspot::{Method, Obstacle};

const MAGIC: u32 = 0xcafe_babe;
/// The first version whose methods have stack maps.
const STACK_MAP_VERSION: u16 = 50;

/// Reads big-endian numbers from the front of some bytes.
#[derive(Clone, Copy)]
struct Cursor<'a>(&'a [u8]);

impl<'a> Cursor<'a> {
    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    fn u8(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    fn u16(&mut self) -> Option<u16> {
        Some(u16::from_be_bytes(self.take(2)?.try_into().ok()?))
    }

    fn u32(&mut self) -> Option<u32> {
        Some(u32::from_be_bytes(self.take(4)?.try_into().ok()?))
    }

    /// A count, and then that many items.
    fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        (0..self.u16()?).map(|_| item(self)).collect()
    }

    /// A count, and then that many rows of 16-bit numbers.
    fn table<const WIDTH: usize>(&mut self) -> Option<Vec<[u16; WIDTH]>> {
        self.list(|row| (0..WIDTH).map(|_| row.u16()).collect::<Option<Vec<_>>>()?.try_into().ok())
    }

    fn attributes(&mut self) -> Option<Vec<Attribute<'a>>> {
        self.list(|it| {
            let (name, length) = (it.u16()?, it.u32()?);
            Some(Attribute { name, body: it.take(length as usize)? })
        })
    }
}

#[derive(Clone, Copy)]
struct Attribute<'a> {
    name: u16,
    body: &'a [u8],
}

fn put(out: &mut Vec<u8>, numbers: &[u16]) {
    out.extend(numbers.iter().flat_map(|number| number.to_be_bytes()));
}

/// Appends bytes after their 32-bit length.
fn put_sized(out: &mut Vec<u8>, bytes: &[u8]) {
    out.extend((bytes.len() as u32).to_be_bytes());
    out.extend(bytes);
}

/// A field or a method.
struct Member<'a> {
    access: u16,
    name: u16,
    descriptor: u16,
    attributes: Vec<Attribute<'a>>,
}

pub struct ClassFile<'a> {
    bytes: &'a [u8],
    version: u16,
    pool: Pool<'a>,
    this_class: u16,
    methods: Vec<Member<'a>>,
    /// The new `Code` attributes, each with the place of the old one's body.
    changes: Vec<(Range<usize>, Vec<u8>)>,
}

impl<'a> ClassFile<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<ClassFile<'a>> {
        let mut input = Cursor(bytes);
        let (_, _minor, version) = (input.u32().filter(|&magic| magic == MAGIC)?, input.u16()?, input.u16()?);
        let pool = Pool::parse(&mut input)?;
        let (_access, this_class, _super, _interfaces) =
            (input.u16()?, input.u16()?, input.u16()?, input.table::<1>()?);
        let member = |it: &mut Cursor<'a>| {
            Some(Member { access: it.u16()?, name: it.u16()?, descriptor: it.u16()?, attributes: it.attributes()? })
        };
        let (_fields, methods) = (input.list(member)?, input.list(member)?);
        Some(ClassFile { bytes, version, pool, this_class, methods, changes: Vec::new() })
    }

    /// With slashes, in modified UTF-8.
    pub fn name(&self) -> Option<&'a [u8]> {
        self.pool.class_name(self.this_class)
    }

    /// The methods, in the order that [`ClassFile::insert`] counts in.
    pub fn methods(&self) -> Option<Vec<Method>> {
        self.methods.iter().map(|member| self.method(member)).collect()
    }

    fn method(&self, member: &Member<'a>) -> Option<Method> {
        let code = self.pool.attribute(&member.attributes, "Code").and_then(code::Code::parse);
        let mut method = Method::new(self.pool.text(member.name)?, self.pool.text(member.descriptor)?, member.access)?;
        if let Some(body) = self.pool.attribute(&member.attributes, "MethodParameters") {
            let names = body.get(1..)?.as_chunks().0.iter();
            method.name_parameters(names.map(|&[high, low, _, _]| self.pool.text(u16::from_be_bytes([high, low]))));
        }
        let locals = code.as_ref().and_then(|code| self.pool.attribute(&code.attributes, "LocalVariableTable"));
        for [start, _, name, _, slot] in locals.and_then(|body| Cursor(body).table()).unwrap_or_default() {
            method.name_local(start, slot, || self.pool.text(name));
        }
        let annotations = self.pool.attribute(&member.attributes, "RuntimeVisibleAnnotations");
        if annotations.is_some_and(|body| self.has_intrinsic_mark(body)) {
            method.obstacle.get_or_insert(Obstacle::Intrinsic);
        }
        method.note_code_size(code.map_or(0, |code| code.bytes.len()));
        Some(method)
    }

    /// The mark has no elements, so it is the index of its name and a count of zero.
    fn has_intrinsic_mark(&self, annotations: &[u8]) -> bool {
        let is_mark = |&[high, low, first, second]: &[u8; 4]| {
            let name = self.pool.bytes(u16::from_be_bytes([high, low]));
            first | second == 0 && name == Some(b"Ljdk/internal/vm/annotation/IntrinsicCandidate;")
        };
        annotations.get(2..).unwrap_or_default().array_windows().any(is_mark)
    }

    /// Adds `calls` to the method at `index`, or says why they cannot be.
    pub fn insert(&mut self, index: usize, method: &Method, calls: &Calls) -> Result<(), &'static str> {
        let body = self.methods.get(index).and_then(|member| self.pool.attribute(&member.attributes, "Code"));
        let body = body.ok_or(code::MALFORMED)?;
        let subject = code::Subject { method, class: self.this_class, has_frames: self.version >= STACK_MAP_VERSION };
        let rewritten = code::Code::parse(body).ok_or(code::MALFORMED)?.rewrite(&subject, calls, &mut self.pool)?;
        let start = body.as_ptr().addr() - self.bytes.as_ptr().addr();
        self.changes.push((start..start + body.len(), rewritten));
        Ok(())
    }

    /// The new class, if any method has changed. Methods must have been changed in their order.
    pub fn finish(self) -> Option<Vec<u8>> {
        let mut out = self.bytes[..8].to_vec();
        let mut copied = 8 + self.pool.write(&mut out);
        for (old, body) in &self.changes {
            out.extend(&self.bytes[copied..old.start - 4]);
            put_sized(&mut out, body);
            copied = old.end;
        }
        out.extend(&self.bytes[copied..]);
        (!self.changes.is_empty()).then_some(out)
    }
}
