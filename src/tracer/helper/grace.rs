//! Waiting for the firings under way in a target, before the helper touches what they use.

use super::Helper;
use crate::agent::layout::CALL_FIRE;
use crate::arch::agent::Zone;
use crate::os::ptrace::{self, Cause, Report};
use crate::os::{MILLISECOND, now, pause};
use crate::tracer::space::SpaceId;

/// How long a firing under way is waited for. Only a thread that gets no CPU takes this long.
pub const FIRING_PATIENCE: u64 = 2000 * MILLISECOND;

/// What a firing must have done to count as out of the way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Until {
    /// Ended, or be waiting for the helper.
    Waiting,
    Ended,
}

impl Helper {
    /// Waits for a thread to be done with `firing`. Returns false if it takes too long.
    pub(super) fn await_firing(&mut self, tid: i32, firing: Option<u32>, until: Until, deadline: u64) -> bool {
        for round in 0.. {
            let Some(thread) = self.threads.get_mut(&tid) else { break };
            let Some(slot) = thread.slot.clone() else { break };
            if firing.is_none() || slot.firing() != firing || thread.parked.is_some() || self.firing_for == Some(tid) {
                break;
            }
            match slot.call() {
                Some((call, _)) if until == Until::Waiting || call == CALL_FIRE => break,
                _ if thread.stuck_in == firing || now() > deadline => {
                    thread.stuck_in = firing;
                    return false;
                }
                Some(_) => self.serve_thread(tid),
                None => match ptrace::peek_thread(tid) {
                    None => pause(round),
                    // In a firing, none of these stops fires a probe, so they can be served from inside another.
                    Some(Report::Stopped(
                        stopped,
                        cause @ (Cause::Signal(_) | Cause::Trap { .. } | Cause::Syscall),
                    )) if stopped.registers().is_ok_and(|registers| {
                        self.spaces[&thread.space].zone(thread, registers.rip) == Zone::Firing
                    }) =>
                    {
                        self.on_report(Report::Stopped(stopped, cause));
                    }
                    Some(_) => break,
                },
            }
        }
        true
    }

    /// After this, a firing either shows in its slot or sees all that the helper has done so far.
    pub(super) fn fence(&self) {
        if self.spaces.values().any(|space| space.span.as_ref().is_some_and(|span| span.is_unfenced())) {
            crate::os::fence::all_threads();
        }
    }

    /// Waits for the firings that are under way in a space.
    pub(super) fn await_firings(&mut self, id: SpaceId, until: Until) -> bool {
        self.fence();
        let tids = self.spaces.get(&id).map_or(&[][..], |space| &space.threads);
        let firings: Vec<_> =
            tids.iter().map(|tid| (*tid, self.threads[tid].shared_slot().and_then(|slot| slot.firing()))).collect();
        let deadline = now() + FIRING_PATIENCE;
        firings.into_iter().filter(|&(tid, firing)| !self.await_firing(tid, firing, until, deadline)).count() == 0
    }
}
