//! A class's constant pool, to which constants can be appended.

use hashbrown::HashMap;

use super::{Attribute, Cursor, put};
use crate::runtime::hotspot::modified_utf8;

const TEXT: u8 = 1;
const INTEGER: u8 = 3;
const LONG: u8 = 5;
const DOUBLE: u8 = 6;
const CLASS: u8 = 7;
const FIELD: u8 = 9;
const METHOD: u8 = 10;
const NAME_AND_TYPE: u8 = 12;

#[derive(Default)]
pub struct Pool<'a> {
    /// The constants that the class came with, as they lie in it.
    original: &'a [u8],
    /// The tag and the body of each of those, from index 1 on.
    entries: Vec<(u8, &'a [u8])>,
    added: Vec<u8>,
    added_count: usize,
    /// The index of each constant by its tag and its body. It is filled when the first is asked for.
    indices: HashMap<(u8, Vec<u8>), u16>,
}

impl<'a> Pool<'a> {
    pub fn parse(input: &mut Cursor<'a>) -> Option<Pool<'a>> {
        let (count, start, mut entries) = (input.u16()?, input.0, Vec::new());
        while entries.len() + 1 < count.into() {
            let tag = input.u8()?;
            let size = match tag {
                TEXT => input.u16()?.into(),
                CLASS | 8 | 16 | 19 | 20 => 2,
                15 => 3,
                INTEGER | 4 | FIELD..=NAME_AND_TYPE | 17 | 18 => 4,
                LONG | DOUBLE => 8,
                _ => return None,
            };
            entries.push((tag, input.take(size)?));
            entries.extend(matches!(tag, LONG | DOUBLE).then_some((0, &[][..])));
        }
        Some(Pool { original: &start[..start.len() - input.0.len()], entries, ..Pool::default() })
    }

    fn body(&self, index: u16, tag: u8) -> Option<Cursor<'a>> {
        self.entries.get(usize::from(index).checked_sub(1)?).filter(|entry| entry.0 == tag).map(|entry| Cursor(entry.1))
    }

    pub fn bytes(&self, index: u16) -> Option<&'a [u8]> {
        Some(self.body(index, TEXT)?.0)
    }

    pub fn text(&self, index: u16) -> Option<String> {
        modified_utf8::decode(self.bytes(index)?)
    }

    pub fn class_name(&self, index: u16) -> Option<&'a [u8]> {
        self.bytes(self.body(index, CLASS)?.u16()?)
    }

    /// Whether the constant refers to a constructor.
    pub fn is_constructor(&self, index: u16) -> bool {
        let name = || {
            let mut method = self.body(index, METHOD)?;
            self.bytes(self.body(method.u16().and(method.u16())?, NAME_AND_TYPE)?.u16()?)
        };
        name() == Some(b"<init>")
    }

    pub fn attribute(&self, attributes: &[Attribute<'a>], name: &str) -> Option<&'a [u8]> {
        attributes.iter().find(|it| self.bytes(it.name) == Some(name.as_bytes())).map(|it| it.body)
    }

    /// The index that the next constant would get.
    fn next_index(&self) -> usize {
        1 + self.entries.len() + self.added_count
    }

    /// Once this is so, the indices that are given out mean nothing.
    pub fn is_full(&self) -> bool {
        self.next_index() >= u16::MAX.into()
    }

    /// The JVM keeps what an earlier run has added, so adding it again would make the pool grow with each run.
    fn add(&mut self, tag: u8, numbers: &[u16], text: &[u8]) -> u16 {
        if self.indices.is_empty() {
            // Of two equal constants, the first is the one that others refer to.
            let known = self.entries.iter().enumerate().rev();
            self.indices.extend(known.map(|(index, &(tag, body))| ((tag, body.to_vec()), index as u16 + 1)));
        }
        let mut key = (tag, text.to_vec());
        put(&mut key.1, numbers);
        if !self.indices.contains_key(&key) && !self.is_full() {
            self.added.push(tag);
            put(&mut self.added, (tag == TEXT).then_some(text.len() as u16).as_slice());
            self.added.extend(&key.1);
            self.indices.insert(key.clone(), self.next_index() as u16);
            self.added_count += 1;
        }
        self.indices.get(&key).copied().unwrap_or(0)
    }

    pub fn add_text(&mut self, text: &[u8]) -> u16 {
        self.add(TEXT, &[], text)
    }

    pub fn add_class(&mut self, name: &[u8]) -> u16 {
        let name = self.add_text(name);
        self.add(CLASS, &[name], &[])
    }

    pub fn add_method(&mut self, class: &[u8], name: &[u8], descriptor: &[u8]) -> u16 {
        self.add_member(METHOD, class, name, descriptor)
    }

    pub fn add_field(&mut self, class: &[u8], name: &[u8], descriptor: &[u8]) -> u16 {
        self.add_member(FIELD, class, name, descriptor)
    }

    fn add_member(&mut self, tag: u8, class: &[u8], name: &[u8], descriptor: &[u8]) -> u16 {
        let (class, name, descriptor) = (self.add_class(class), self.add_text(name), self.add_text(descriptor));
        let member = self.add(NAME_AND_TYPE, &[name, descriptor], &[]);
        self.add(tag, &[class, member], &[])
    }

    /// Appends the count and the constants. Gives the size that they had in the class.
    pub fn write(&self, out: &mut Vec<u8>) -> usize {
        put(out, &[self.next_index() as u16]);
        out.extend(self.original.iter().chain(&self.added));
        2 + self.original.len()
    }
}
