//! The state of one firing. Each module that holds a group of operations adds them to [`Machine`] as methods.

use super::host::{FaultKind, Host, Need};
use super::image::Cursor;
use super::state::{GlobalState, ThreadState};

/// The clause has faulted, and the fault is in `ThreadState::error`.
pub struct Abandoned;

/// How many bytes are in use of the two kinds of scratch memory that each clause starts afresh.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub struct ClauseRoom {
    pub temporaries: u32,
    pub alloca: u32,
}

/// What lasts through the clauses of one firing.
#[derive(Clone, Copy, Default)]
pub struct Firing {
    pub copyin: u32,
    /// The bytes of temporaries that outlast their clause, for `strtok`.
    pub pinned: u32,
    /// The words of data in the record being made.
    pub recorded: u32,
    /// Where the copy of `Host::structure` ends in the `copyin` scratch, or 0 if it has not been made.
    pub structure_end: u32,
}

pub struct Machine<'a, H> {
    pub host: &'a mut H,
    pub thread: &'a ThreadState,
    pub globals: &'a GlobalState,
    pub cursor: Cursor<'a>,
    pub clause: ClauseRoom,
    pub firing: Firing,
    /// The `strsize` of the instruction being run.
    pub strsize: usize,
    /// While `ERROR` runs, this holds the clause that faulted, and whether the clauses after it are still to run.
    pub interrupted: Option<(Cursor<'a>, bool)>,
}

impl<'a, H: Host> Machine<'a, H> {
    /// Sets up a machine at the start of a firing, or in the middle of one that has run only quick operations.
    #[inline(always)]
    pub fn new(host: &'a mut H, thread: &'a ThreadState, globals: &'a GlobalState, cursor: Cursor<'a>) -> Self {
        let (clause, firing) = (ClauseRoom { temporaries: 0, alloca: 0 }, Firing::default());
        Machine { host, thread, globals, cursor, clause, firing, strsize: 0, interrupted: None }
    }

    /// Notes that the instruction lacks scratch memory, of which it needs `bytes` in all. It must not have changed
    /// anything that a script can see, because it is run again once there is room. Otherwise the fault names `size`.
    #[inline(always)]
    pub fn lack<T>(&self, need: Need, bytes: usize, size: u64) -> Result<T, Abandoned> {
        self.thread.shortage[0].set(need as u64 + 1);
        self.thread.shortage[1].set(bytes as u64);
        self.fail(FaultKind::NoScratch, size)
    }

    /// Asks for the scratch memory that an instruction has lacked, if that is why it failed. Returns whether it came.
    #[cold]
    #[inline(never)]
    pub fn relieve(&mut self) -> bool {
        let (thread, [need, bytes]) = (self.thread, self.thread.shortage.each_ref().map(|word| word.get()));
        thread.shortage[0].set(0);
        let (need, area) = match Need::from_number(need.wrapping_sub(1)) {
            Some(need @ Need::Temporaries) => (need, &thread.memory),
            Some(need @ Need::Key) => (need, &thread.key),
            Some(need @ Need::Record) => (need, &thread.record),
            Some(need @ Need::Copyin) => (need, &thread.copyin),
            Some(need @ Need::Alloca) => (need, &thread.alloca),
            _ => return false,
        };
        let before = area.bytes.get();
        self.host.make_room(need, bytes as usize) && area.bytes.get() > before
    }

    /// Notes why the clause cannot go on.
    #[inline(always)]
    pub fn fail<T>(&self, kind: FaultKind, value: u64) -> Result<T, Abandoned> {
        core::hint::cold_path();
        self.thread.error[4].set(kind as u64);
        self.thread.error[5].set(value);
        Err(Abandoned)
    }
}
