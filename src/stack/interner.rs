//! Numbers stacks. Equal frames get equal ids, whichever process they came from, and no id is zero.

use hashbrown::HashMap;

use super::Frame;

/// Gives each distinct stack an id. A symbol is a stack of one frame.
#[derive(Default)]
pub struct Interner {
    ids: HashMap<Vec<Frame>, u64>,
}

/// The id of a stack.
#[derive(Debug, PartialEq, Eq)]
pub struct Interned {
    pub id: u64,
    /// The frames, leaf first, the first time that this id is given out.
    pub new: Option<Vec<Frame>>,
}

impl Interner {
    pub fn intern(&mut self, frames: Vec<Frame>) -> Interned {
        if let Some(&id) = self.ids.get(&frames) {
            return Interned { id, new: None };
        }
        let id = self.ids.len() as u64 + 1;
        self.ids.insert(frames.clone(), id);
        Interned { id, new: Some(frames) }
    }
}
