//! Taking memory back from threads, when their process is near its budget.

use std::sync::atomic::Ordering::SeqCst;

use super::{Gatherer, Source};
use crate::tracer::ids::SpaceId;
use crate::tracer::jump::{Pool, Pressure};
use crate::tracer::slot::SlotRef;
use crate::tracer::thread::Thread;

impl Gatherer<'_> {
    /// Drains the threads of a space that are in no firing, and frees their tables, if `pool` is short of memory. Returns
    /// whether any was freed.
    pub fn reclaim(&mut self, id: SpaceId, pool: &Pool) -> bool {
        let pressure = pool.pressure();
        if pressure == Pressure::None {
            return false;
        }
        // Records that the front is not taking are better left where they are, since the helper's queue is full.
        let is_stuck = |source: &Source| self.outbox.is_full() && source.slot.state.has_records();
        let sources = self.tracees.threads_of(id).filter_map(Source::of);
        let sources = sources.filter(|source| source.slot.can_spare(pressure == Pressure::Severe) && !is_stuck(source));
        let sources = Vec::from_iter(sources.map(|source| (source.slot.readiness.load(SeqCst), source)));
        sources.iter().for_each(|(_, source)| source.slot.set_ready(false));
        if !sources.is_empty() {
            self.tracees.fence();
        }
        for (readiness, source) in &sources {
            if source.slot.firing().is_some() {
                source.slot.readiness.store(*readiness, SeqCst);
            } else {
                self.empty(source);
                source.slot.shrink();
                self.send_surplus();
            }
        }
        let is_busy = self.tracees.threads_of(id).filter_map(Thread::shared_slot).any(SlotRef::is_busy);
        pool.note_relief(pressure == Pressure::Severe && !is_busy);
        !sources.is_empty()
    }
}
