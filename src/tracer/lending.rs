//! Moving the globals between the helper and the targets, each time after the firings that use them have ended.

use super::gathering::Source;
use super::globals::Storage;
use super::ids::{SpaceId, ThreadId};
use super::requests::Services;
use super::script::Hook;
use super::shares::{Ids, Visitor};
use super::space::Access;
use crate::events::Loss;
use crate::vm::Private;

impl Services<'_> {
    /// The globals for a firing of `hook` that is about to run in the helper.
    pub fn globals_for(&mut self, source: &Source, hook: &Hook) -> Storage {
        let (thread, [pid, tid]) = (source.thread, source.ids());
        let space = thread.map(|thread| thread.space).filter(|_| hook.uses_globals());
        let visitor = Visitor { space, pid, tid, reach: hook.reach };
        if let Some(id) = self.globals.shares.outdated(visitor) {
            self.gatherer.tracees.allow_globals(id, Access::None);
            // If this fails, the share is taken back below.
            if self.see_all_through(id) {
                let own = self.own_globals();
                self.globals.shares.refresh(self.gatherer.tracees, id, &own);
            }
        }
        if let Some(share) = self.globals.visit(visitor) {
            return share;
        }
        self.globals.shares.make_way(visitor).into_iter().for_each(|id| self.recall_globals(id));
        if let (Some(space), Some(home)) = (space, self.globals.home())
            && space != home
        {
            self.recall_globals(home);
            self.globals.note_sharing();
        }
        self.globals.home().into_iter().for_each(|home| self.recall_outgrown_globals(home));
        if hook.writes_globals {
            self.globals.note_write(self.gatherer.tracees, thread, hook.reach);
        }
        self.own_globals()
    }

    /// All but the shares, with room for every variable of the script.
    fn own_globals(&self) -> Storage {
        let storage = self.globals.storage();
        let _ = storage.fit(self.gatherer.script.sizes(), &Private);
        storage
    }

    /// Lends what it may of the globals to the process of a thread that has just had to hand `hook` over for them.
    pub fn lend_globals(&mut self, thread: ThreadId, hook: &Hook) {
        if let Some(storage) = self.globals.storage_to_lend(self.gatherer.tracees, thread) {
            if self.see_all_through(thread.space) {
                self.globals.lend(self.gatherer.tracees, self.gatherer.script, thread, storage);
            }
        } else if self.globals.home().is_none() && self.globals.are_shared_beyond(thread.pid) {
            self.lend_share(thread.space, hook);
        }
    }

    fn lend_share(&mut self, id: SpaceId, hook: &Hook) {
        let own = self.own_globals();
        if self.globals.shares.is_due(id, hook.reach, &own)
            && let Some(ids) = Ids::of(self.gatherer.tracees, self.gatherer.script, id)
        {
            self.globals.note_sharing();
            self.globals.recall_replicas(self.gatherer.tracees);
            self.globals.shares.overlapping(&ids).into_iter().for_each(|other| self.recall_globals(other));
            if self.see_all_through(id) {
                self.globals.shares.lend(self.gatherer.tracees, self.gatherer.script, (id, ids), &own);
            }
        }
    }

    /// Takes the globals back from a space if the script now has more of them than its copy.
    pub fn recall_outgrown_globals(&mut self, id: SpaceId) {
        if self.gatherer.tracees.span(id).is_some_and(|span| !span.globals.fits(self.gatherer.script.sizes())) {
            self.recall_globals(id);
        }
    }

    /// Takes back whatever a space has of the globals.
    pub fn recall_globals(&mut self, id: SpaceId) {
        if self.globals.withdraw(self.gatherer.tracees, id) {
            self.see_all_through(id);
        }
        let dropped = self.globals.take_back(self.gatherer.script, id, self.dynvarsize());
        self.gatherer.gathering.lose(Loss::DynamicVariables, dropped);
    }

    pub fn recall_shares(&mut self) {
        self.globals.shares.spaces().into_iter().for_each(|id| self.recall_globals(id));
    }

    /// Takes back the share of a space that is about to gain a thread whose elements the share does not hold.
    pub fn note_birth(&mut self, id: SpaceId, clone_flags: i32) {
        let brings_an_id = clone_flags & libc::CLONE_THREAD == 0 || self.gatherer.script.splits().has_tid_keys();
        if clone_flags & libc::CLONE_VM != 0 && brings_an_id && self.globals.shares.storage(id).is_some() {
            self.recall_globals(id);
        }
    }
}
