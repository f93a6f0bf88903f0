//! The stacks and symbols of one process.

use super::{Frame, Interned, Interner, Memory, Thread};

/// How much of an address's symbol is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Detail {
    /// `umod`
    Module,
    /// `ufunc` and `usym`
    Function,
    /// `uaddr` and `%A`
    Address,
}

/// Walks the threads of one process image: make a new one after `exec`. It reads nothing until it is first asked, and
/// must always be used with the same [`Interner`].
pub struct Walker {}

impl Walker {
    pub fn new(_pid: i32) -> Walker {
        Walker {}
    }

    /// A library has been loaded or unloaded.
    pub fn modules_changed(&mut self) {}

    /// `ustack(limit)`.
    pub fn native(&mut self, thread: &Thread, _limit: usize, interner: &mut Interner) -> Interned {
        interner.intern(vec![Frame::Address(thread.registers[16]), Frame::Unwalkable])
    }

    /// `jstack(limit)`: native frames, and those of Java or Python.
    pub fn mixed(&mut self, thread: &Thread, limit: usize, interner: &mut Interner) -> Interned {
        self.native(thread, limit, interner)
    }

    /// The name of an address.
    pub fn symbol(&mut self, _memory: &dyn Memory, address: u64, _detail: Detail) -> Frame {
        Frame::Address(address)
    }

    /// `ucaller`: where the running function returns to, or 0 if that cannot be found.
    pub fn caller(&mut self, _thread: &Thread) -> u64 {
        0
    }

    /// `ustackdepth`.
    pub fn depth(&mut self, _thread: &Thread) -> u64 {
        1
    }
}
