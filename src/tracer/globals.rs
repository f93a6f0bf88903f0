//! Where the global variables are.
//!
//! They are the helper's, and a firing that uses them is handed over to it. So that this is not the common case, they
//! are lent to a process while no other has a part in them: moved there if its clauses write them, and otherwise
//! copied. After that, each is lent only its share (see [`super::shares`]). No process ever holds what
//! another has written.

use std::rc::Rc;

use super::ids::{SpaceId, ThreadId};
use super::jump::Pool;
use super::script::Script;
use super::shares::{Shares, Visitor};
use super::space::Access;
use super::tracees::Tracees;
use crate::vm::{GlobalStore, Private, Reach, Shortage};

/// Whose data the globals may hold, besides the script's.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Authors {
    None,
    One(i32),
    Several,
}

/// The helper's own globals, or the copy in one process.
pub type Storage = Rc<GlobalStore>;

pub struct Globals {
    own: Storage,
    /// The space that they have moved to.
    home: Option<(SpaceId, Storage)>,
    /// The spaces that have an up-to-date copy.
    replicas: Vec<SpaceId>,
    authors: Authors,
    /// There are none while the globals have a home or replicas.
    pub shares: Shares,
    /// The space on whose share the helper's latest firing runs.
    visited: Option<SpaceId>,
}

impl Default for Globals {
    fn default() -> Globals {
        Globals {
            own: Storage::default(),
            home: None,
            replicas: Vec::new(),
            authors: Authors::None,
            shares: Shares::default(),
            visited: None,
        }
    }
}

fn pool(tracees: &Tracees, id: SpaceId) -> Option<Pool> {
    Some(tracees.span(id)?.pool.clone())
}

impl Globals {
    pub fn home(&self) -> Option<SpaceId> {
        self.home.as_ref().map(|(id, _)| *id)
    }

    /// Where they are now, but for the shares that have been lent.
    pub fn storage(&self) -> Storage {
        self.home.as_ref().map_or(&self.own, |(_, storage)| storage).clone()
    }

    /// Notes that the helper is about to run a firing, and gives the share that serves it, if one does.
    pub fn visit(&mut self, visitor: Visitor) -> Option<Storage> {
        self.visited = self.shares.serving(visitor);
        self.shares.storage(self.visited?).cloned()
    }

    /// The space whose storage the helper's latest firing uses, if that is not the helper's own.
    pub fn visited(&self) -> Option<(SpaceId, Storage)> {
        self.lent_to(self.visited.or(self.home())?)
    }

    fn lent_to(&self, id: SpaceId) -> Option<(SpaceId, Storage)> {
        let home = self.home.as_ref().filter(|(home, _)| *home == id).map(|(_, storage)| storage);
        Some((id, home.or(self.shares.storage(id))?.clone()))
    }

    /// Whether a process other than `pid` may have written them.
    pub fn are_shared_beyond(&self, pid: i32) -> bool {
        ![Authors::None, Authors::One(pid)].contains(&self.authors)
    }

    /// Notes that a second process has used them, so that they stay with the helper from now on.
    pub fn note_sharing(&mut self) {
        self.authors = Authors::Several;
    }

    /// Notes that the helper is about to run a firing of `thread`, or of its own, that writes them.
    pub fn note_write(&mut self, tracees: &mut Tracees, thread: Option<ThreadId>, reach: Reach) {
        self.recall_replicas(tracees);
        if reach.writes_common {
            // A `tick` could copy a process's element to a variable.
            if thread.is_some() || reach.any_elements && self.authors != Authors::None {
                self.shares.make_common_private();
            }
            self.shares.outdate_copies(tracees, reach);
        }
        self.authors = match (self.authors, thread) {
            (authors, None) => authors,
            (Authors::None, Some(thread)) => Authors::One(thread.pid),
            (Authors::One(author), Some(thread)) if author == thread.pid => Authors::One(author),
            _ => Authors::Several,
        };
    }

    /// The storage in the process of `thread`, if they may be lent to it and are not yet.
    pub fn storage_to_lend(&self, tracees: &Tracees, thread: ThreadId) -> Option<Storage> {
        let space = tracees.space(thread.space).filter(|space| space.pid == thread.pid)?;
        let are_theirs = !self.are_shared_beyond(thread.pid);
        let are_free = self.home.is_none() && !self.replicas.contains(&thread.space);
        space.span.as_ref().filter(|_| are_theirs && are_free).map(|span| span.globals.clone())
    }

    /// Lends them to the process of `thread`. No firing there may still be reading an earlier copy.
    pub fn lend(&mut self, tracees: &mut Tracees, script: &Script, thread: ThreadId, storage: Storage) {
        let Some(pool) = pool(tracees, thread.space) else { return };
        if self.own.fit(script.sizes(), &Private).and_then(|()| self.own.copy_to(&storage, &pool)).is_err() {
            // If the pool only has to grow, that happens before the next firing that is handed over.
            return;
        }
        if tracees.space(thread.space).is_some_and(|space| script.for_target(&space.probes).writes_globals) {
            (self.home, self.authors) = (Some((thread.space, storage)), Authors::One(thread.pid));
        } else {
            self.replicas.push(thread.space);
        }
        tracees.allow_globals(thread.space, Access::All);
    }

    /// Notes that the script has changed. No share may be out, since a new array may be split by `tid`.
    pub fn note_script(&mut self, tracees: &mut Tracees, script: &Script) {
        self.recall_replicas(tracees);
        // While they have a home, the helper does not see who writes what.
        if script.for_targets().reach.writes_common {
            self.shares.make_common_private();
        }
    }

    pub fn recall_replicas(&mut self, tracees: &mut Tracees) {
        self.replicas.drain(..).for_each(|id| _ = tracees.allow_globals(id, Access::None));
    }

    /// Keeps new firings in a space from using them. Returns whether it is their home or has a share, in which case
    /// [`Self::take_back`] must follow once its firings under way have ended.
    pub fn withdraw(&mut self, tracees: &mut Tracees, id: SpaceId) -> bool {
        self.replicas.retain(|&other| other != id);
        tracees.allow_globals(id, Access::None);
        self.lent_to(id).is_some()
    }

    /// Gives the number of elements that there was no room for.
    pub fn take_back(&mut self, script: &Script, id: SpaceId, limit: u64) -> u64 {
        if let Some((_, home)) = self.home.take_if(|(home, _)| *home == id) {
            let _ = home.copy_to(&self.own, &Private);
        }
        self.shares.take_back(script, id, &self.own, limit)
    }

    /// Makes room for `bytes` in their arrays, for the agent of the space `asker` or for the helper itself.
    pub fn compact(
        &self,
        tracees: &mut Tracees,
        asker: Option<SpaceId>,
        bytes: usize,
        limit: u64,
    ) -> Result<(), Shortage> {
        match asker.map_or_else(|| self.visited(), |id| self.lent_to(id)) {
            // Only an agent that is their home or has a share writes globals, so another's request is forged.
            None if asker.is_some() => Err(Shortage::Refused),
            Some((id, storage)) if storage.is_shared() => {
                let before = tracees.allow_globals(id, Access::None);
                let pool = tracees.await_firings(id).then(|| pool(tracees, id)).flatten();
                let result = pool.map_or(Err(Shortage::Refused), |pool| storage.compact(bytes, limit, &pool));
                tracees.allow_globals(id, before);
                result
            }
            lent => lent.as_ref().map_or(&self.own, |(_, storage)| storage).compact(bytes, limit, &Private),
        }
    }
}
