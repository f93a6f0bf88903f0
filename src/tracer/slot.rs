//! The helper's handle on one thread's slot, whether the target shares it or only the helper has it.

use std::io;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::jump::bell;
use super::pages::Pages;
use crate::agent::layout::{ANSWERED, SLEEPING, SLOT_MAGIC, Slot};
use crate::arch::abi::General;
use crate::procfs;
use crate::vm::{Fault, Name};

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

#[derive(Clone)]
pub struct SlotRef {
    pages: Arc<Pages>,
    offset: usize,
    /// Where the target has it, if it does.
    pub address: Option<u64>,
}

impl Deref for SlotRef {
    type Target = Slot;

    fn deref(&self) -> &Slot {
        self.pages.get(self.offset)
    }
}

impl SlotRef {
    pub fn private() -> io::Result<SlotRef> {
        Ok(SlotRef { pages: Arc::new(Pages::private(size_of::<Slot>())?), offset: 0, address: None })
    }

    /// The slots in `pages`, which the target has mapped at `address`.
    pub fn shared(pages: Pages, address: u64) -> impl DoubleEndedIterator<Item = SlotRef> {
        let pages = Arc::new(pages);
        let offsets = (0..pages.len()).step_by(size_of::<Slot>());
        offsets.map(move |offset| SlotRef { pages: pages.clone(), offset, address: Some(address + offset as u64) })
    }

    /// Makes the slot that of a thread which is not in a firing.
    pub fn assign(&self, identity: &Identity, tid: i32) {
        self.magic.store(SLOT_MAGIC, Relaxed);
        self.sequence.store(0, Relaxed);
        self.deferred.store(0, Relaxed);
        self.errno.store(0, Relaxed);
        self.calls.clear();
        self.mailbox.state.store(ANSWERED, Relaxed);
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

    /// Gives its memory back.
    pub fn clear(&self) {
        self.pages.clear(self.offset, size_of::<Slot>());
    }

    /// Has firings run on the slot's own stack.
    pub fn use_own_stack(&self) {
        let top = std::mem::offset_of!(Slot, stack) + size_of_val(&self.stack);
        self.stack_top.store(self.address.map_or(0, |address| address + top as u64), Relaxed);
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
        self.mailbox.words[0].store(value, Relaxed);
        self.mailbox.words[1].store(fault, Relaxed);
        if self.mailbox.state.swap(ANSWERED, SeqCst) == SLEEPING {
            bell::wake(&self.mailbox.state);
        }
    }
}
