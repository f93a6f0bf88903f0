//! Waiting for the firings under way in a target, before the helper touches what they use.
//!
//! A wait serves nothing but the stops of the thread that it waits for, and only those that come in its firing. So it
//! fires no probe, and can be made from anywhere.

use super::{Stop, Tracees};
use crate::os::ptrace::{self, Report};
use crate::os::{MILLISECOND, fence, now, pause};
use crate::tracer::ids::SpaceId;

/// How long a firing under way is waited for. Only a thread that gets no CPU takes this long.
pub const FIRING_PATIENCE: u64 = 2000 * MILLISECOND;

/// How a wait for a firing has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Awaited {
    Over,
    /// The firing touches nothing until the helper has answered its call.
    Calling,
    TooLong,
}

impl Tracees {
    /// Waits until a thread is done with `firing`, or calls the helper from it.
    pub fn await_firing(&mut self, tid: i32, firing: Option<u32>, deadline: u64) -> Awaited {
        for round in 0.. {
            let Some(thread) = self.threads.get_mut(&tid).filter(|thread| !thread.is_parked()) else { break };
            let Some(slot) = thread.slot.as_ref().filter(|slot| firing.is_some() && slot.firing() == firing) else {
                break;
            };
            if slot.call().is_some() {
                return Awaited::Calling;
            } else if thread.stuck_in == firing || now() > deadline {
                thread.stuck_in = firing;
                return Awaited::TooLong;
            }
            match ptrace::peek_thread(tid) {
                None => pause(round),
                Some(Report::Stopped(stopped, cause)) => {
                    // A stop that is not in the firing stays for the main loop.
                    if Stop::new(stopped).is_none_or(|stop| self.serve_if_firing(stop, cause).is_some()) {
                        break;
                    }
                }
                Some(Report::Ended { .. }) => break,
            }
        }
        Awaited::Over
    }

    /// After this, a firing either shows in its slot or sees all that the helper has done so far.
    pub fn fence(&self) {
        if self.spaces.values().any(|space| space.span.as_ref().is_some_and(|span| span.is_unfenced())) {
            fence::all_threads();
        }
    }

    /// Each thread of a space that is in a firing, with the number of that firing.
    pub fn firings(&self, id: SpaceId) -> Vec<(i32, u32)> {
        self.fence();
        self.threads_of(id).filter_map(|thread| Some((thread.id.tid, thread.shared_slot()?.firing()?))).collect()
    }

    /// Waits until each firing under way in a space is over or calling. Returns false if one takes too long.
    pub fn await_firings(&mut self, id: SpaceId) -> bool {
        let (firings, deadline) = (self.firings(id), now() + FIRING_PATIENCE);
        let mut is_slow = |&(tid, firing): &_| self.await_firing(tid, Some(firing), deadline) == Awaited::TooLong;
        firings.iter().filter(|firing| is_slow(firing)).count() == 0
    }

    /// Notes that a thread which is ending will never finish the firing that it may be in.
    pub fn give_up_firing(&mut self, tid: i32) {
        let Some(thread) = self.threads.get_mut(&tid) else { return };
        thread.stuck_in = thread.slot.as_ref().and_then(|slot| slot.firing());
    }
}
