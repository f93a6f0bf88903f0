//! What the helper knows of one traced thread.

mod call;
mod handlers;
mod hold;
mod waits;

pub use call::Call;
pub use handlers::{Flight, Restart, Withheld};
pub use hold::Hold;
pub use waits::{Overlong, Waiting};

use super::ids::ThreadId;
use super::slot::SlotRef;
use crate::arch::inject::Parked;
use crate::arch::registers::Registers;
use handlers::Handlers;

pub struct Thread {
    pub id: ThreadId,
    pub hold: Hold<Parked>,
    pub call: Call,
    /// It has not run yet, so the probes of its start are still to fire.
    pub newborn: bool,
    /// Its code has been changed without its having stopped, so it must catch up before it runs any.
    pub is_behind: bool,
    pub slot: Option<SlotRef>,
    pub waiting: Waiting,
    pub retry: Option<Retry>,
    pub handlers: Handlers,
    /// The stack pointer at a system call whose return the helper is to fire, though the call began at a site.
    pub followed_call: Option<u64>,
    pub postponed: Option<Postponed>,
    /// A firing that it never finished, which is not waited for again.
    pub stuck_in: Option<u32>,
    /// Its program is packed and has yet to unpack itself, which only its system calls show.
    pub is_unpacking: bool,
}

/// A moved instruction that has faulted, and that the program's handler may return to.
pub struct Retry {
    pub original: u64,
    pub copy: u64,
    pub sp: u64,
    pub stops_left: u32,
}

/// A signal that is blocked until the thread has left the helper's code.
#[derive(Clone, Copy)]
pub struct Postponed {
    pub signal: i32,
    /// When the thread is to be stopped for it, if it has made no system call by then.
    pub until: u64,
}

impl Thread {
    /// When the thread must next be brought to a trap.
    pub fn deadline(&self) -> Option<u64> {
        self.waiting.deadline.into_iter().chain(self.postponed.map(|postponed| postponed.until)).min()
    }

    pub fn new(id: ThreadId) -> Thread {
        let (hold, call, waiting, handlers) = Default::default();
        Thread {
            id,
            hold,
            call,
            newborn: false,
            is_behind: false,
            slot: None,
            waiting,
            retry: None,
            handlers,
            followed_call: None,
            postponed: None,
            stuck_in: None,
            is_unpacking: false,
        }
    }

    /// Whether the helper must see this thread's system calls, whatever the script asks for.
    pub fn needs_syscall_stops(&self) -> bool {
        let is_followed = self.retry.is_some()
            || !self.handlers.is_empty()
            || self.postponed.is_some()
            || self.is_unpacking
            || self.followed_call.is_some();
        self.hold.is_leaving() || self.waiting.deadline.is_some() || is_followed
    }

    /// Its slot, if the agent can use it.
    pub fn shared_slot(&self) -> Option<&SlotRef> {
        self.slot.as_ref().filter(|slot| slot.address.is_some())
    }

    pub fn is_parked(&self) -> bool {
        self.hold.parked().is_some()
    }

    /// `None` for a thread that is not parked, or has been killed.
    pub fn registers(&self) -> Option<Registers> {
        self.hold.parked()?.thread.registers().ok()
    }

    /// Changes the registers of a parked thread. It does nothing to any other.
    pub fn change_registers(&self, change: impl FnOnce(&mut Registers)) -> nix::Result<()> {
        let Some(parked) = self.hold.parked() else { return Ok(()) };
        let mut registers = parked.thread.registers()?;
        change(&mut registers);
        parked.thread.set_registers(&registers)
    }
}
