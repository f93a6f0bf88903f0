//! Serving a firing that needs memory.
//!
//! A firing in a target gets it from its process's pool. If the pool has to grow first, the thread is sent on an errand
//! to map more, and then asks again. A firing that runs in the helper gets the helper's own memory.

use super::gathering::Source;
use super::ids::SpaceId;
use super::jump::Pool;
use super::requests::Services;
use super::tracees::FIRING_PATIENCE;
use crate::agent::layout::{CALL_MAPPED, CALL_PREPARE, CALL_PROOFS};
use crate::os::now;
use crate::vm::{DEFAULT_DYNVARSIZE, Need, Private, Shortage, Supply};

/// Takes a thread's report of what it has mapped. Returns false if it has made none.
fn finish_errand(source: &Source) -> bool {
    let (Some(tid), Some(pool), Some((CALL_MAPPED, [address, ..]))) =
        (source.tid(), source.slot.pool(), source.slot.call())
    else {
        return false;
    };
    pool.finish_errand(tid, Some(address).filter(|&address| address != 0));
    source.slot.answer(Ok(0));
    true
}

impl Services<'_> {
    pub(super) fn dynvarsize(&self) -> u64 {
        self.gatherer.config.dynvarsize.unwrap_or(DEFAULT_DYNVARSIZE)
    }

    /// Drains what is full, and grows it from `supply`.
    fn make_thread_room(
        &mut self,
        source: &Source,
        need: Need,
        bytes: usize,
        supply: &dyn Supply,
    ) -> Result<(), Shortage> {
        if need == Need::Records && self.gatherer.outbox.is_full() {
            // Records are dropped only once the ring is as large as it can be.
            match source.slot.state.widen_ring(bytes, supply) {
                Err(Shortage::Refused) => {}
                result => return result,
            }
        }
        match need {
            Need::Records if !self.gatherer.make_room_for_records(source) => return Err(Shortage::Refused),
            Need::Aggregations => self.gatherer.gathering.drain_both_tables(&source.slot),
            _ => {}
        }
        source.slot.state.make_room(need, bytes, self.dynvarsize(), supply)?;
        source.slot.state.share(supply)
    }

    /// Makes room for a firing that runs in the helper, and returns whether there is enough.
    pub fn make_room(&mut self, source: &Source, need: Need, bytes: usize) -> bool {
        self.gatherer.await_consumer(need);
        if need != Need::GlobalArrays {
            let is_made = self.make_thread_room(source, need, bytes, &Private).is_ok();
            self.gatherer.send_deltas_if_large();
            return is_made;
        }
        let limit = self.dynvarsize();
        let is_made = self.globals.compact(self.gatherer.tracees, None, bytes, limit).is_ok();
        let Some((id, storage)) = self.globals.visited().filter(|_| !is_made) else { return is_made };
        // No thread of that space is at hand to map more. They grow here, and are taken back when this firing ends.
        self.globals.withdraw(self.gatherer.tracees, id);
        self.see_all_through(id) && storage.compact(bytes, limit, &Private).is_ok()
    }

    /// Makes one attempt at what an agent has called for.
    fn supply(
        &mut self,
        source: &Source,
        (id, pool): (SpaceId, &Pool),
        call: u32,
        words: [u64; 3],
    ) -> Result<(), Shortage> {
        let bytes = words[1].min(u32::MAX.into()) as usize;
        match (call, Need::from_number(words[0])) {
            (CALL_PREPARE, _) => {
                self.gatherer.empty(source);
                let span = self.gatherer.tracees.space(id).and_then(|space| space.span.as_ref());
                source.slot.prepare(&span.ok_or(Shortage::Refused)?.sizes)
            }
            (CALL_PROOFS, _) => source.slot.enlarge_proofs(),
            (_, Some(Need::GlobalArrays)) => {
                self.globals.compact(self.gatherer.tracees, Some(id), bytes, self.dynvarsize())
            }
            (_, Some(need)) => self.make_thread_room(source, need, bytes, pool),
            (_, None) => Err(Shortage::Refused),
        }
    }

    /// Waits for a thread to come back from its errand, since other threads are likely to need what it maps.
    fn await_errand(&mut self, tid: i32) {
        let Some(mapper) = self.gatherer.tracees.thread(tid).and_then(Source::of) else { return };
        self.gatherer.tracees.await_firing(tid, mapper.slot.firing(), now() + FIRING_PATIENCE);
        finish_errand(&mapper);
    }

    /// Answers an agent's call about memory. Returns false if the thread is to wait on, for the consumer or for other
    /// threads to map memory or give it back.
    pub(super) fn answer_for_memory(&mut self, source: &Source, call: u32, words: [u64; 3]) -> bool {
        let (Some(thread), Some(pool)) = (source.thread, source.slot.pool()) else { return true };
        if call == CALL_MAPPED {
            return finish_errand(source);
        }
        if let Some(mapper) = pool.mapper().filter(|&mapper| mapper != thread.tid) {
            self.await_errand(mapper);
        }
        // A thread that is being prepared has no table yet, and must wait just like one whose table is full.
        let need = if call == CALL_PREPARE { Some(Need::Aggregations) } else { Need::from_number(words[0]) };
        if need.is_some_and(|need| call != CALL_PROOFS && self.gatherer.throttles(source, need)) {
            return false;
        }
        // Arrays of the size that the user has asked for take a quarter more, for their index.
        pool.allow(self.gatherer.config.dynvarsize.map_or(0, |size| size.min(1 << 32) as usize / 4 * 5));
        if call == CALL_PREPARE && pool.is_spent() {
            self.gatherer.reclaim(thread.space, pool);
            if pool.is_spent() {
                return false;
            }
        }
        let mut result = self.supply(source, (thread.space, pool), call, words);
        if self.gatherer.reclaim(thread.space, pool) && result.is_err() {
            result = self.supply(source, (thread.space, pool), call, words);
        }
        match result {
            Err(Shortage::Unmapped) => match pool.errand(thread.tid) {
                Some(errand) => source.slot.send_on(errand),
                None => return false,
            },
            result => source.slot.answer(Ok(result.is_ok().into())),
        }
        self.gatherer.send_surplus();
        true
    }
}
