//! The helper's handle on one thread's slot, whether the target shares it or only the helper has it.

pub mod notes;
mod room;

use std::cell::{Cell, OnceCell, RefCell};
use std::mem::offset_of;
use std::ops::Deref;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::jump::{Errand, Pool, bell};
use super::pages;
use crate::agent::layout::{ANSWERED, ERRAND_MAP, ERRAND_UNLOCK_AND_MAP, SLEEPING, SLOT_MAGIC, Slot};
use crate::arch::abi::General;
use crate::procfs;
use crate::vm::{Block, Fault, Name, Purpose, Shortage, Supply, ThreadState, ThreadStore};

/// What D's `execname` and `curpsinfo->pr_psargs` give for a process.
#[derive(Clone, Default)]
pub struct Identity {
    pub pid: i32,
    name: String,
    arguments: Vec<u8>,
}

impl Identity {
    pub fn of(pid: i32) -> Identity {
        Identity { pid, name: procfs::name(pid), arguments: procfs::command_line(pid) }
    }

    /// The structure that the arguments of `proc` probes point to, as the catalogue declares it.
    pub fn psinfo(&self, tid: i32) -> Vec<u8> {
        let mut bytes = [self.pid, tid].map(i32::to_ne_bytes).concat();
        for (text, size) in [(self.name.as_bytes(), 16), (&self.arguments, 80)] {
            bytes.extend(text.iter().take(size - 1).chain(std::iter::repeat(&0)).take(size));
        }
        bytes
    }

    pub fn forked(&self, pid: i32) -> Identity {
        Identity { pid, ..self.clone() }
    }
}

/// Tells one slot from all others for as long as it is mapped.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct SlotKey(usize);

/// The size of a slot's own stack.
const STACK_BYTES: usize = 8 << 10;

#[derive(Clone)]
pub struct SlotRef {
    block: Block,
    /// The thread's variables, tables and ring. The field of this name in the [`Slot`] is the target's view of them.
    pub state: Rc<ThreadStore>,
    /// Where the target has it, if it does.
    pub address: Option<u64>,
    shared: Option<Rc<Shared>>,
    notes_block: Rc<RefCell<Option<Block>>>,
}

/// What goes with a slot that the target has.
struct Shared {
    pool: Pool,
    stack: OnceCell<Block>,
    proved: RefCell<Option<Block>>,
    trail: RefCell<Option<Block>>,
    /// The slot's `sequence` when it was last looked at for idleness, or `None` while it has nothing to give back.
    seen: Cell<Option<u32>>,
}

impl Deref for SlotRef {
    type Target = Slot;

    fn deref(&self) -> &Slot {
        pages::view(&self.block)
    }
}

impl SlotRef {
    /// The most that a new thread takes of the pool before it fires.
    pub const fn bytes(has_own_stack: bool) -> usize {
        size_of::<Slot>() + if has_own_stack { STACK_BYTES } else { 0 }
    }

    pub fn private() -> SlotRef {
        SlotRef {
            block: Block::private(size_of::<Slot>()),
            state: Rc::default(),
            address: None,
            shared: None,
            notes_block: Rc::default(),
        }
    }

    /// A slot in the target. It is not ready until it has been [prepared](Self::prepare).
    pub fn shared(pool: &Pool) -> Result<SlotRef, Shortage> {
        let block = pool.take(size_of::<Slot>(), Purpose::Firing)?;
        let state = ThreadStore::new(Some(block.part(offset_of!(Slot, state), size_of::<ThreadState>())));
        let (stack, proved, trail, seen) = Default::default();
        let shared = Some(Rc::new(Shared { pool: pool.clone(), stack, proved, trail, seen }));
        let slot = SlotRef { address: block.address, block, state: Rc::new(state), shared, notes_block: Rc::default() };
        slot.set_ready(false);
        slot.set_proved(None);
        Ok(slot)
    }

    pub fn pool(&self) -> Option<&Pool> {
        self.shared.as_ref().map(|shared| &shared.pool)
    }

    /// Makes a new slot that of a thread.
    pub fn assign(&self, identity: &Identity, tid: i32) {
        self.magic.store(SLOT_MAGIC, Relaxed);
        Deref::deref(self).address.store(self.address.unwrap_or(0), Relaxed);
        self.pid.store(identity.pid as u32, Relaxed);
        self.tid.store(tid as u32, Relaxed);
        for (which, text) in [(Name::Execname, identity.name.as_bytes()), (Name::Psargs, &identity.arguments)] {
            let cells = self.name_cells(which);
            let padded = text.iter().take(cells.len() - 1).chain(std::iter::repeat(&0));
            cells.iter().zip(padded).for_each(|(cell, &byte)| cell.store(byte, Relaxed));
        }
    }

    pub fn key(&self) -> SlotKey {
        SlotKey(std::ptr::from_ref::<Slot>(self).addr())
    }

    /// A register of the thread that waits on a call, as it has left them in its mailbox.
    pub fn register(&self, number: u8) -> u64 {
        self.mailbox.registers.get(usize::from(number)).map_or(0, |cell| cell.load(Relaxed))
    }

    pub fn general_registers(&self) -> General {
        std::array::from_fn(|number| self.register(number as u8))
    }

    pub fn has_own_stack(&self) -> bool {
        self.shared.as_ref().is_some_and(|shared| shared.stack.get().is_some())
    }

    /// Has firings run on a stack of the slot's own.
    pub fn use_own_stack(&self) -> Result<(), Shortage> {
        let Some(shared) = self.shared.as_ref().filter(|shared| shared.stack.get().is_none()) else { return Ok(()) };
        let block = shared.pool.take(STACK_BYTES, Purpose::Firing)?;
        self.stack_top.store(block.address.unwrap_or(0).wrapping_add(STACK_BYTES as u64), Relaxed);
        shared.stack.get_or_init(|| block);
        Ok(())
    }

    /// The number of the firing that the thread is in, if it is in one.
    pub fn firing(&self) -> Option<u32> {
        Some(self.sequence.load(SeqCst)).filter(|sequence| sequence % 2 == 1)
    }

    /// The call that the thread waits on, if any.
    pub fn call(&self) -> Option<(u32, [u64; 3])> {
        let mailbox = &self.mailbox;
        let asked = mailbox.state.load(SeqCst) != ANSWERED;
        asked.then(|| (mailbox.call.load(Relaxed), mailbox.words.each_ref().map(|word| word.load(Relaxed))))
    }

    /// Whether the thread has gone to sleep while it waits for its answer.
    pub fn sleeps_on_call(&self) -> bool {
        self.mailbox.state.load(SeqCst) == SLEEPING
    }

    pub fn answer(&self, result: Result<u64, Fault>) {
        let (value, fault) = result.map_or_else(|fault| (fault.value, fault.kind as u64), |value| (value, 0));
        self.reply([value, fault, 0]);
    }

    /// Has the thread run an errand, and then make its call again.
    pub fn send_on(&self, errand: Errand) {
        self.reply([errand.anchor, if errand.unlocks { ERRAND_UNLOCK_AND_MAP } else { ERRAND_MAP }, errand.length]);
    }

    fn reply(&self, words: [u64; 3]) {
        self.mailbox.words.iter().zip(words).for_each(|(cell, word)| cell.store(word, Relaxed));
        if self.mailbox.state.swap(ANSWERED, SeqCst) == SLEEPING {
            bell::wake(&self.mailbox.state);
        }
    }
}
