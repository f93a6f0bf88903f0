//! Finding the tail calls that a signal interrupts between their jump and the entry, and their notes.

use hashbrown::HashSet;

use super::Space;
use crate::agent::step_tables::{BESIDE_CALL, ENTERS, RETURN_MARK, Tables};
use crate::agent::tails::Notes;
use crate::tracer::slot::{SlotRef, notes};
use crate::tracer::thread::Flight;

/// A thread that is on its way into a firing or out of one has less than this on its stack, below the program's frame.
const HOOK_DEPTH: u64 = 512;

#[derive(Default)]
pub struct Flights {
    /// The threads that have handlers to run once a change is over, and have not begun them.
    pub waiting: Vec<i32>,
    /// The return addresses of the call instructions that had a step before them after the last change.
    hooked: HashSet<u64>,
}

impl Flights {
    /// Whether the next call from the same instruction is sure to throw away the notes of `flight`.
    pub fn is_guarded(&self, flight: Flight) -> bool {
        self.hooked.contains(&flight.return_address)
    }
}

impl Space {
    /// Whether the thread with this `slot` may have notes. It costs far less than looking for flights.
    pub fn may_have_notes(&self, slot: &SlotRef) -> bool {
        self.roaming_notes.is_in_use() || !notes::within(slot.notes_block().as_ref()).are_none()
    }

    /// What `visit` makes of the notes that hold the chain under `frame`, for a stopped thread with this `slot`.
    pub fn with_chain<T>(&self, slot: &SlotRef, frame: u64, visit: impl FnOnce(Notes) -> T) -> Option<T> {
        let block = slot.notes_block();
        let own = Some(notes::within(block.as_ref())).filter(|own| !own.chain(frame).is_empty());
        own.or_else(|| self.roaming_notes.notes_at(frame)).map(visit)
    }

    /// The tail calls that a thread with this `slot` and `sp` is in the middle of, as far as their call instructions have
    /// no steps.
    pub fn unguarded_flights(&self, slot: &SlotRef, sp: u64) -> Vec<Flight> {
        let flight = |frame| {
            let return_address =
                self.with_chain(slot, frame, |notes| notes.in_flight(Tables(&self.steps), frame))??;
            Some(Flight { frame, return_address })
        };
        let flights = (sp..sp.saturating_add(HOOK_DEPTH)).step_by(size_of::<u64>()).filter_map(flight);
        flights.filter(|&flight| !self.flights.is_guarded(flight)).collect()
    }

    /// Has the next [`Self::prepare`] try to put steps beside the call instruction of `flight`. Returns false if that has
    /// been tried before.
    pub fn guard(&mut self, Flight { return_address, .. }: Flight) -> bool {
        let is_new = !self.destinations.contains_key(&(return_address | RETURN_MARK));
        is_new.then(|| self.await_return(return_address)).is_some()
    }

    /// Finds which call instructions have their steps in place. One that can have neither a jump nor a breakpoint has none.
    pub fn find_hooked_calls(&mut self) {
        if self.destinations.range(RETURN_MARK..).next().is_none() {
            return self.flights.hooked.clear();
        }
        let at_breakpoints = self.breakpoints.values().flat_map(|breakpoint| &breakpoint.hooks);
        let hooks = self.hooks.values().map(|(_, hook)| hook).chain(at_breakpoints.map(|(_, hook)| hook));
        let steps = hooks.filter_map(|hook| Tables(&self.steps).step(hook.step?));
        let before_calls = steps.filter(|step| step.has(BESIDE_CALL) && !step.has(ENTERS));
        self.flights.hooked = before_calls.map(|step| step.function().end).collect();
    }
}
