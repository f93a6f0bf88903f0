//! Numbers stacks. Equal frames get equal ids, whichever process they came from, and no id is zero.

use hashbrown::HashMap;

use crate::events::Frame;

/// Gives each distinct stack an id. A symbol is a stack of one frame.
#[derive(Default)]
pub struct Interner {
    /// A long profile has many stacks made of few frames, so a stack is kept as the numbers of its frames.
    frames: HashMap<Frame, u32>,
    stacks: HashMap<Box<[u32]>, u64>,
}

/// The id of a stack.
#[derive(Debug, PartialEq, Eq)]
pub struct Interned {
    pub id: u64,
    /// The frames, leaf first, the first time that this id is given out.
    pub new: Option<Vec<Frame>>,
}

impl Interner {
    pub fn intern(&mut self, frames: &[Frame]) -> Interned {
        let number = |frame: &Frame| match self.frames.get(frame) {
            Some(&number) => number,
            None => {
                let next = self.frames.len() as u32;
                *self.frames.entry(frame.clone()).or_insert(next)
            }
        };
        let numbers: Box<[u32]> = frames.iter().map(number).collect();
        let next = self.stacks.len() as u64 + 1;
        let id = *self.stacks.entry(numbers).or_insert(next);
        Interned { id, new: (id == next).then(|| frames.to_vec()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stack_is_new_once() {
        let mut interner = Interner::default();
        let mut intern = |addresses: &[u64]| {
            let interned = interner.intern(&Vec::from_iter(addresses.iter().copied().map(Frame::Address)));
            (interned.id, interned.new.is_some())
        };
        let ids = [intern(&[1, 2]), intern(&[2, 1]), intern(&[]), intern(&[1, 2])];
        assert_eq!(ids, [(1, true), (2, true), (3, true), (1, false)]);
    }
}
