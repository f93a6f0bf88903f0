//! An aggregation's keys as a tree of frames, and that tree as folded stacks.
//!
//! Stacks share their common beginnings and each name is held once. No name can be mistaken for the syntax of a folded
//! line: a separator, a count, a comment or a flame graph's annotation.

use std::io;

use hashbrown::HashMap;

use super::spelling;
use crate::events::Frame;
use crate::output::escape::in_hex;
use crate::output::{Table, Value};

const ROOT: u32 = 0;

/// What a frame is, which gives it its colour.
#[derive(Clone, Copy)]
pub(super) enum Origin {
    Key,
    Java,
    Python,
    Cxx,
    Native,
}

struct Node {
    parent: u32,
    name: u32,
    /// The weight of the stacks that end here or pass through.
    total: u128,
}

pub(super) struct Calls {
    /// A parent comes before its children.
    nodes: Vec<Node>,
    names: Vec<(Box<str>, Origin)>,
    /// How many keys had a value below zero, which has no width.
    pub negatives: usize,
}

#[derive(Default)]
struct Names<'a> {
    ids: HashMap<Box<str>, (u32, Origin)>,
    /// Spares spelling a frame again for each stack that it is in.
    frames: HashMap<&'a Frame, u32>,
    merges_addresses: bool,
}

impl<'a> Names<'a> {
    fn value(&mut self, value: Value, origin: Origin) -> u32 {
        let next = self.ids.len() as u32;
        self.ids.entry(name(value).into()).or_insert((next, origin)).0
    }

    fn frame(&mut self, frame: &'a Frame) -> u32 {
        if let Some(&id) = self.frames.get(frame) {
            return id;
        }
        let origin = match frame {
            Frame::Java { .. } => Origin::Java,
            Frame::Python { .. } => Origin::Python,
            Frame::Native { function, .. } | Frame::Source { function, .. } if function.contains("::") => Origin::Cxx,
            Frame::Unwalkable => Origin::Key,
            _ => Origin::Native,
        };
        let merged = match frame {
            Frame::Unnamed { module, .. } if self.merges_addresses => Frame::Module(module.clone()),
            _ => frame.function(),
        };
        let id = self.value(Value::Symbol(&merged), origin);
        self.frames.insert(frame, id);
        id
    }
}

fn name(value: Value) -> String {
    let mut name = String::new();
    spelling::value(&mut name, value, |character| character == ';');
    let Some((last, _)) = name.char_indices().next_back() else { return "[empty]".into() };
    let is_count = |word: &str| word.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    let is_annotated = name.rfind("_[").is_some_and(|at| at + 3 == last) && name.ends_with(']');
    let mut risky: Vec<usize> = [
        name.starts_with(|first: char| first.is_whitespace() || first == '#').then_some(0),
        name.rfind(' ').filter(|&at| is_count(&name[at + 1..])),
        (name.ends_with(char::is_whitespace) || is_annotated).then_some(last),
    ]
    .into_iter()
    .flatten()
    .collect();
    risky.dedup();
    for at in risky.into_iter().rev() {
        let spelt = in_hex(name.remove(at).to_string().as_bytes());
        name.insert_str(at, &spelt);
    }
    name
}

impl Calls {
    /// The keys that are not stacks come first, nearest the root, and then each stack. With `merges_addresses`, a
    /// frame with no symbol is named after its module alone.
    pub fn new(table: &Table, merges_addresses: bool) -> Calls {
        let mut nodes = vec![Node { parent: ROOT, name: 0, total: 0 }];
        let (mut names, mut children, mut negatives) =
            (Names { merges_addresses, ..Names::default() }, HashMap::new(), 0);
        let mut path = Vec::new();
        for row in table.rows() {
            let weight = row.measure(0).total();
            negatives += usize::from(weight < 0);
            if weight <= 0 {
                continue;
            }
            for key in row.keys().filter(|key| !matches!(key, Value::Stack(_))) {
                path.push(names.value(key, Origin::Key));
            }
            for key in row.keys() {
                match key {
                    Value::Stack([]) => path.push(names.value(key, Origin::Key)),
                    Value::Stack(frames) => path.extend(frames.iter().rev().map(|frame| names.frame(frame))),
                    _ => {}
                }
            }
            let leaf = path.drain(..).fold(ROOT, |parent, name| {
                *children.entry((parent, name)).or_insert_with(|| {
                    nodes.push(Node { parent, name, total: 0 });
                    nodes.len() as u32 - 1
                })
            });
            nodes[leaf as usize].total += weight as u128;
        }
        for at in (1..nodes.len()).rev() {
            let Node { parent, total, .. } = nodes[at];
            nodes[parent as usize].total += total;
        }
        drop(children);
        let mut by_id = vec![(Box::default(), Origin::Key); names.ids.len()];
        names.ids.into_iter().for_each(|(name, (id, origin))| by_id[id as usize] = (name, origin));
        Calls { nodes, names: by_id, negatives }
    }

    pub fn total(&self) -> u128 {
        self.nodes[ROOT as usize].total
    }

    /// The name of each frame that weighs at least `least`.
    pub fn names(&self, least: u128) -> impl Iterator<Item = &(Box<str>, Origin)> {
        self.nodes[1..].iter().filter(move |node| node.total >= least).map(|node| &self.names[node.name as usize])
    }

    /// Gives each distinct stack, in order of name, and its weight. A frame lighter than `least` is left out, and its
    /// weight goes to its caller, or to the empty stack.
    pub fn fold(&self, least: u128, mut each: impl FnMut(&str, u128) -> io::Result<()>) -> io::Result<()> {
        let node = |id: u32| &self.nodes[id as usize];
        let name = |id: u32| &*self.names[node(id).name as usize].0;
        let kept = (1..self.nodes.len() as u32).filter(|&id| node(id).total >= least);
        let mut order: Vec<(u32, &str, u32)> = kept.map(|id| (node(id).parent, name(id), id)).collect();
        order.sort_unstable();
        let mut firsts = vec![order.len() as u32; self.nodes.len()];
        order.iter().enumerate().rev().for_each(|(at, child)| firsts[child.0 as usize] = at as u32);

        // Each node that is still to be visited, with the length of its caller's stack.
        let (mut pending, mut stack) = (vec![(ROOT, 0)], String::new());
        while let Some((id, length)) = pending.pop() {
            stack.truncate(length);
            if id != ROOT {
                stack.extend((length > 0).then_some(';'));
                stack.push_str(name(id));
            }
            let children = &order[firsts[id as usize] as usize..];
            let children = &children[..children.iter().take_while(|child| child.0 == id).count()];
            match node(id).total - children.iter().map(|child| node(child.2).total).sum::<u128>() {
                0 => {}
                own => each(&stack, own)?,
            }
            pending.extend(children.iter().rev().map(|child| (child.2, stack.len())));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_never_taken_for_syntax() {
        let names = ["", " ", "# a;b", "SELECT 1", "a 1 b", "f_[k]", "a\u{a0}", "\\x41"];
        assert_eq!(
            names.map(|text| name(Value::String(text.as_bytes()))),
            ["[empty]", r"\x20", r"\x23 a\x3bb", r"SELECT\x201", "a 1 b", r"f_[k\x5d", r"a\xc2\xa0", r"\x5cx41"]
        );
    }
}
