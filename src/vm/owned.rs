//! Elements of global arrays that belong to one process, because a key of theirs is its `pid` or one of its `tid`s.
//!
//! An array is *split* by such a key. All other globals are *common*: the variables, the speculations and the arrays
//! that are not split.

use std::collections::BTreeMap;

use hashbrown::HashMap;
use serde::{Deserialize, Serialize};

use super::bytecode::Bytecode;
use super::code::{Field, Instruction};
use super::table::Header;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum OwnId {
    Pid,
    Tid,
}

/// A key that is the firing's own `pid` or `tid`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct OwnKey {
    pub id: OwnId,
    pub position: u8,
    /// A bit for each of the array's keys that is a string or a structure.
    pub texts: u32,
}

/// One place where a clause indexes a global array.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Indexing {
    pub array: u32,
    pub own_keys: Vec<OwnKey>,
}

/// Which parts of the globals a clause uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reach {
    /// Elements of split arrays that belong to the process in which it fires.
    pub own_elements: bool,
    /// Elements of split arrays that could be any process's.
    pub any_elements: bool,
    pub reads_common: bool,
    pub writes_common: bool,
    pub writes_common_arrays: bool,
}

impl Reach {
    #[must_use]
    pub fn merge(self, other: Reach) -> Reach {
        Reach {
            own_elements: self.own_elements | other.own_elements,
            any_elements: self.any_elements | other.any_elements,
            reads_common: self.reads_common | other.reads_common,
            writes_common: self.writes_common | other.writes_common,
            writes_common_arrays: self.writes_common_arrays | other.writes_common_arrays,
        }
    }

    /// Whether its process's elements and a copy of the common globals are enough for it.
    pub fn is_local(self) -> bool {
        !self.any_elements && !self.writes_common
    }
}

/// The key by which each global array is split, if it is. The first clauses to use an array settle that, so the reach
/// of a clause never changes.
#[derive(Default)]
pub struct Splits(HashMap<u32, Option<OwnKey>>);

impl Splits {
    /// Splits each array that is new in `clauses` by the own key that they use most, and by `pid` where there is a tie.
    pub fn learn<'a>(&mut self, clauses: impl Iterator<Item = &'a Bytecode>) {
        let mut votes = HashMap::<u32, BTreeMap<OwnKey, u32>>::new();
        for Indexing { array, own_keys } in clauses.flat_map(|clause| &clause.indexings) {
            let votes = votes.entry(*array).or_default();
            own_keys.iter().for_each(|&key| *votes.entry(key).or_default() += 1);
        }
        for (array, votes) in votes {
            self.0.entry(array).or_insert(votes.into_iter().rev().max_by_key(|&(_, count)| count).map(|(key, _)| key));
        }
    }

    fn key(&self, array: u32) -> Option<OwnKey> {
        *self.0.get(&array)?
    }

    pub fn has_tid_keys(&self) -> bool {
        self.0.values().flatten().any(|key| key.id == OwnId::Tid)
    }

    pub fn reach(&self, clause: &Bytecode) -> Reach {
        let array =
            |it: &Instruction| (it.op.operands().contains(&Field::Scope) && it.c == 1).then(|| Header(it.imm).id());
        let common = || clause.code.iter().copied().filter(|it| array(it).and_then(|id| self.key(id)).is_none());
        let facts = |code, addresses_globals| Bytecode { code, addresses_globals, ..Bytecode::default() }.facts();
        let all = facts(common().collect(), clause.addresses_globals);
        let are_own = || clause.indexings.iter().filter_map(|it| Some(it.own_keys.contains(&self.key(it.array)?)));
        Reach {
            own_elements: are_own().any(|is_own| is_own),
            any_elements: are_own().any(|is_own| !is_own),
            reads_common: all.reads_globals,
            writes_common: all.writes_globals,
            writes_common_arrays: facts(common().filter(|it| array(it).is_some()).collect(), false).writes_globals,
        }
    }

    /// The `pid` or `tid` to which an element belongs, or `None` if it is common. `entry` is its header and its key.
    pub fn owner(&self, entry: &[u64]) -> Option<(OwnId, u64)> {
        let (&header, key) = entry.split_first()?;
        let OwnKey { id, position, texts } = self.key(Header(header).id())?;
        let word = |at: usize| key.get(at).copied().unwrap_or(0);
        // A text takes a word for its length, and then its bytes with at least one of padding.
        let words = |at, key: u8| if texts >> key & 1 == 0 { 1 } else { 2 + word(at) as u32 as usize / 8 };
        Some((id, word((0..position).fold(0, |at, key| at + words(at, key)))))
    }
}
