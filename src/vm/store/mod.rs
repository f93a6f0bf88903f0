//! The tracer's side of the states: it owns their blocks, and drains, grows, copies and frees them.
//!
//! A [`Store`] has a state of its own for the firings that the tracer runs. If a target runs firings on the same data,
//! the store also keeps the target's state, its *mirror*, pointing at the same blocks. A block can lie in the tracer's
//! memory for a while; the target must not fire until [`Store::share`] has moved it back.
//!
//! A target may have written anything in a block, so each word is read once, and checked before it is used as an offset
//! or a length. Garbage can lose that target's own data, but no more.

mod block;
mod globals;
mod sweeping;
mod thread;

use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;

pub use block::{BLOCK_ALIGNMENT, Block, Private, Purpose, Shortage, Supply};
pub use globals::GlobalStore;
pub use sweeping::DEFAULT_DYNVARSIZE;
#[cfg(any(test, fuzzing))]
pub use thread::Drops;
pub use thread::ThreadStore;

use super::bytes::Word;
use super::state::{Area, COUNTER_WORDS, Nothing, Ring};
use super::table::Table;

/// The part of a state that points to one block.
#[derive(Clone, Copy)]
pub enum Pointer<'a> {
    Area(&'a Area),
    Ring(&'a Ring),
    Aggregations(&'a Table),
    Arrays(&'a Table),
}

impl Pointer<'_> {
    /// How many slots the index of a table has, and how many hints follow them, if its heap has `words` words.
    fn slots(self, words: usize) -> (usize, usize) {
        match self {
            // The linker works out 16 bits of the hash of an aggregation that has no key.
            Pointer::Aggregations(_) => (words.min(1 << 16), words.min(1 << 16)),
            Pointer::Arrays(_) => (words / 2, 0),
            Pointer::Area(_) | Pointer::Ring(_) => (0, 0),
        }
    }

    /// How many bytes of its block come before the `words` that the VM fills.
    fn offset(self, words: usize) -> usize {
        let (slots, hints) = self.slots(words);
        if let Pointer::Area(_) = self { 0 } else { 4 * (slots + hints) + 8 * COUNTER_WORDS }
    }

    /// The size of a block with room for `words`. One more word follows them.
    fn bytes(self, words: usize) -> usize {
        (self.offset(words) + 8 * words + 8).next_multiple_of(BLOCK_ALIGNMENT)
    }

    /// Points at the block at `block`, which has room for `words`. With no words, that may be a state's [`Nothing`].
    fn set(self, block: u64, words: usize) {
        let at = |offset: usize| block.wrapping_add(offset as u64);
        let start = at(if words == 0 { 8 * COUNTER_WORDS } else { self.offset(words) });
        match self {
            Pointer::Area(area) => {
                area.start.set(start);
                area.bytes.set(8 * words as u64);
            }
            Pointer::Ring(ring) => {
                ring.start.set(start);
                ring.words.set(words as u64);
            }
            Pointer::Aggregations(table) | Pointer::Arrays(table) => {
                let slots = self.slots(words).0;
                table.start.set(start);
                table.words.set(words as u64);
                table.index.set(block);
                table.hints.set(at(4 * slots));
                table.mask.set(slots.saturating_sub(1) as u64);
            }
        }
    }

    fn words(self) -> usize {
        (match self {
            Pointer::Area(area) => area.bytes.get() / 8,
            Pointer::Ring(ring) => ring.words.get(),
            Pointer::Aggregations(table) | Pointer::Arrays(table) => table.words.get(),
        }) as usize
    }
}

/// One of the VM's two states.
///
/// # Safety
/// The type is made of nothing but atomic integers, and needs no more alignment than a block has.
pub unsafe trait State {
    /// How many blocks it points to.
    const PARTS: usize;

    fn pointer(&self, part: usize) -> Pointer<'_>;

    fn nothing(&self) -> &Nothing;
}

/// A state in a block.
struct Placed<S>(Block, std::marker::PhantomData<S>);

impl<S: State> Placed<S> {
    fn new(block: Block) -> Self {
        assert!(block.bytes() >= size_of::<S>());
        let placed = Placed(block, std::marker::PhantomData);
        (0..S::PARTS).for_each(|part| placed.point(part, None));
        placed
    }

    fn state(&self) -> &S {
        // SAFETY: the block is large enough and aligned, and any bits make a state.
        unsafe { &*(self.0.start() as *const S) }
    }

    /// The address that a field of the state has in the process that fires on it.
    fn address_of<T>(&self, field: &T) -> u64 {
        let own = std::ptr::from_ref(field).expose_provenance();
        self.0.address.map_or(own as u64, |address| address.wrapping_add((own - self.0.start()) as u64))
    }

    /// Points `part` at a block with room for some words, given its address in the process that fires on this state.
    fn point(&self, part: usize, block: Option<(u64, usize)>) {
        let (address, words) = block.unwrap_or_else(|| (self.address_of(self.state().nothing()), 0));
        self.state().pointer(part).set(address, words);
    }
}

/// A state with its blocks.
pub struct Store<S> {
    own: Placed<S>,
    mirror: Option<Placed<S>>,
    blocks: Mutex<Vec<Option<Block>>>,
}

/// Copies as many words as both have.
fn copy_words(from: &[Word], to: &[Word]) {
    // Skipping equal words leaves the pages of a new block untouched.
    from.iter().map(Word::get).zip(to).filter(|(word, to)| *word != to.get()).for_each(|(word, to)| to.set(word));
}

impl<S: State> Store<S> {
    /// A store with no blocks yet. `mirror` is where the target keeps its state.
    fn empty(mirror: Option<Block>) -> Self {
        let own = Placed::new(Block::private(size_of::<S>()));
        Store { own, mirror: mirror.map(Placed::new), blocks: Mutex::new(vec![None; S::PARTS]) }
    }

    /// The state for firings in this process.
    pub(super) fn state(&self) -> &S {
        self.own.state()
    }

    fn placed_states(&self) -> impl Iterator<Item = &Placed<S>> {
        std::iter::once(&self.own).chain(&self.mirror)
    }

    fn blocks(&self) -> std::sync::MutexGuard<'_, Vec<Option<Block>>> {
        self.blocks.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    fn words(&self, part: usize) -> usize {
        self.state().pointer(part).words()
    }

    /// Makes `block`, which has room for `words`, the block of `part`. Returns the old one.
    fn put(&self, part: usize, block: Option<Block>, words: usize) -> Option<Block> {
        self.own.point(part, block.as_ref().map(|block| (block.start() as u64, words)));
        if let Some(mirror) = &self.mirror {
            mirror.point(part, block.as_ref().and_then(|block| Some((block.address?, words))));
        }
        std::sync::atomic::fence(SeqCst);
        std::mem::replace(&mut self.blocks()[part], block)
    }

    /// Gives `part` a block of zeroes with room for `words`. Returns the old one.
    fn renew(
        &self,
        part: usize,
        words: usize,
        supply: &dyn Supply,
        purpose: Purpose,
    ) -> Result<Option<Block>, Shortage> {
        let block = supply.take(self.state().pointer(part).bytes(words), purpose)?;
        Ok(self.put(part, Some(block), words))
    }

    /// Gives `part` a new block with room for `words`, and copies `source` to it.
    fn fill(&self, part: usize, words: usize, source: Option<&Block>, supply: &dyn Supply) -> Result<(), Shortage> {
        let pointer = self.state().pointer(part);
        let purpose = match pointer {
            Pointer::Arrays(_) => {
                let old = self.blocks()[part].clone().filter(|old| old.address.is_some());
                Purpose::Data { replacing: old.map_or(0, |old| old.bytes()) }
            }
            _ => Purpose::Firing,
        };
        let block = supply.take(pointer.bytes(words), purpose)?;
        copy_words(source.map_or(&[], Block::words), block.words());
        self.put(part, Some(block), words);
        Ok(())
    }

    /// Moves `part` to a new block with room for `words`. Only an area can change its size in this way.
    fn resize(&self, part: usize, words: usize, supply: &dyn Supply) -> Result<(), Shortage> {
        let old = self.blocks()[part].clone();
        self.fill(part, words, old.as_ref(), supply)
    }

    /// Makes an area at least `bytes` long.
    fn reserve(&self, part: usize, bytes: usize, supply: &dyn Supply) -> Result<(), Shortage> {
        if self.words(part) * 8 < bytes { self.resize(part, bytes.div_ceil(8), supply) } else { Ok(()) }
    }

    /// Makes `part` of `other` a copy of this one's.
    fn copy_part(&self, part: usize, other: &Self, supply: &dyn Supply) -> Result<(), Shortage> {
        let source = self.blocks()[part].clone();
        let present = other.blocks()[part].clone().filter(|block| block.address.is_some() == supply.is_shared());
        match (source, present) {
            (None, _) => _ = other.put(part, None, 0),
            (Some(source), Some(present)) if self.words(part) == other.words(part) => {
                copy_words(source.words(), present.words());
            }
            (source, _) => other.fill(part, self.words(part), source.as_ref(), supply)?,
        }
        Ok(())
    }

    /// Whether the target can reach every block.
    pub fn is_shared(&self) -> bool {
        self.mirror.is_some() && self.blocks().iter().flatten().all(|block| block.address.is_some())
    }

    /// Moves the blocks that the target cannot reach to `supply`. No firing may be using the store.
    pub fn share(&self, supply: &dyn Supply) -> Result<(), Shortage> {
        let is_private = |&part: &usize| self.blocks()[part].as_ref().is_some_and(|block| block.address.is_none());
        let mut private = (0..S::PARTS).filter(|part| supply.is_shared() && is_private(part));
        private.try_for_each(|part| self.resize(part, self.words(part), supply))
    }
}
