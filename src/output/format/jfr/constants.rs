//! The constant pools of one chunk: its threads, stacks, methods and names, each held once.

use std::collections::BTreeMap;

use hashbrown::HashMap;

use super::metadata::Type;
use super::wire::Wire;
use crate::events::Frame;
use crate::output::escape::printable;

/// A frame has no signature, and readers fail without one.
const NO_SIGNATURE: &str = "()V";

#[derive(Default)]
pub(super) struct Constants {
    /// Keys are never used twice in a file, as the JDK's reader keeps the last chunk's constant for a key that it knows.
    last_key: u64,
    /// The key of each constant, by its type and its bytes.
    keys: HashMap<(Type, Vec<u8>), u64>,
    /// Each frame as a stack trace holds it.
    frames: HashMap<Frame, Vec<u8>>,
    /// For each type, the number of its constants and their keys and bytes.
    pools: BTreeMap<Type, (u64, Wire)>,
}

impl Constants {
    fn key(&mut self, of: Type, write: impl FnOnce(&mut Wire) -> &mut Wire) -> u64 {
        let mut value = Wire::default();
        write(&mut value);
        *self.keys.entry((of, value.0)).or_insert_with_key(|(_, bytes)| {
            let (count, pool) = self.pools.entry(of).or_default();
            (*count, self.last_key) = (*count + 1, self.last_key + 1);
            pool.number(self.last_key).bytes(bytes);
            self.last_key
        })
    }

    /// A constant of a type that is just a string.
    pub fn text(&mut self, of: Type, text: &str) -> u64 {
        self.key(of, |wire| wire.string(text))
    }

    /// The JVM's own id of a thread is not known, so the system's stands in for it.
    pub fn thread(&mut self, tid: u64, name: &str) -> u64 {
        self.key(Type::Thread, |wire| wire.string(name).number(tid).string(name).number(tid))
    }

    /// Outside Java, the module or the source file takes the place of the class.
    fn frame(&mut self, frame: &Frame) -> Vec<u8> {
        let other;
        let (class, method, line, kind) = match frame {
            Frame::Java { class, method, place } => (&**class, &**method, place.as_ref().map(|it| it.1), "Java"),
            Frame::Python { function, file, line } => (&**file, &**function, Some(*line), "Python"),
            Frame::Native { module, function, .. } => (&**module, &**function, None, "Native"),
            Frame::Source { module, function, line, .. } => (&**module, &**function, Some(*line), "Native"),
            Frame::Unnamed { module, address } => {
                other = format!("{address:#x}");
                (&**module, &*other, None, "Native")
            }
            _ => {
                other = frame.to_string();
                ("", &*other, None, "Native")
            }
        };
        let [class, method, signature] =
            [class, method, NO_SIGNATURE].map(|it| self.text(Type::Symbol, &printable(it)));
        let class = self.key(Type::Class, |wire| wire.numbers([0, class, 0, 0, 0]));
        let method = self.key(Type::Method, |wire| wire.numbers([class, method, signature, 0, 0]));
        let (unknown, mut wire) = (u32::MAX, Wire::default());
        wire.numbers([method, line.unwrap_or(unknown).into(), unknown.into(), self.text(Type::FrameType, kind)]);
        wire.0
    }

    /// An empty stack gets the key 0, which stands for null.
    pub fn stack(&mut self, frames: &[Frame]) -> u64 {
        if frames.is_empty() {
            return 0;
        }
        let mut bytes = Vec::new();
        for frame in frames {
            if let Some(known) = self.frames.get(frame) {
                bytes.extend_from_slice(known);
            } else {
                let new = self.frame(frame);
                bytes.extend_from_slice(&new);
                self.frames.insert(frame.clone(), new);
            }
        }
        let is_truncated = frames.last() == Some(&Frame::Unwalkable);
        self.key(Type::StackTrace, |wire| wire.numbers([is_truncated.into(), frames.len() as u64]).bytes(&bytes))
    }

    pub fn size(&self) -> usize {
        self.pools.values().map(|(_, pool)| pool.0.len()).sum()
    }

    /// Gives the pools as the event of constants holds them, and starts again for the next chunk.
    pub fn take(&mut self) -> Wire {
        let pools = std::mem::replace(self, Constants { last_key: self.last_key, ..Constants::default() }).pools;
        let mut wire = Wire::default();
        wire.number(pools.len() as u64);
        pools.into_iter().for_each(|(of, (count, pool))| _ = wire.numbers([of as u64, count]).bytes(&pool.0));
        wire
    }
}
