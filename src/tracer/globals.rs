//! Where the global variables are.
//!
//! They are the helper's, and a firing that uses them is handed over to it. So that this is not the common case, they
//! are lent to a process while no other has a part in them: moved there if its clauses write them, and otherwise
//! copied. No process ever holds what another has written.

use std::rc::Rc;

use super::ids::{SpaceId, ThreadId};
use super::jump::Pool;
use super::script::Script;
use super::tracees::Tracees;
use crate::vm::{GlobalStore, Private, Shortage};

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
}

impl Default for Globals {
    fn default() -> Globals {
        Globals { own: Storage::default(), home: None, replicas: Vec::new(), authors: Authors::None }
    }
}

/// Says whether the agent of a space may use the globals, or must hand such firings over. Gives what held before.
fn allow(tracees: &mut Tracees, id: SpaceId, allowed: bool) -> bool {
    tracees.space_mut(id).is_some_and(|space| space.allow_globals(allowed))
}

fn pool(tracees: &Tracees, id: SpaceId) -> Option<Pool> {
    Some(tracees.space(id)?.span.as_ref()?.pool.clone())
}

impl Globals {
    pub fn home(&self) -> Option<SpaceId> {
        self.home.as_ref().map(|(id, _)| *id)
    }

    /// Where they are now.
    pub fn storage(&self) -> Storage {
        self.home.as_ref().map_or(&self.own, |(_, storage)| storage).clone()
    }

    /// Notes that a second process has used them, so that they stay with the helper from now on.
    pub fn note_sharing(&mut self) {
        self.authors = Authors::Several;
    }

    /// Notes that the helper is about to run a firing of `thread`, or of its own, that writes them.
    pub fn note_write(&mut self, tracees: &mut Tracees, thread: Option<ThreadId>) {
        self.recall_replicas(tracees);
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
        let are_theirs = [Authors::None, Authors::One(thread.pid)].contains(&self.authors);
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
        if script.for_targets().writes_globals {
            (self.home, self.authors) = (Some((thread.space, storage)), Authors::One(thread.pid));
        } else {
            self.replicas.push(thread.space);
        }
        allow(tracees, thread.space, true);
    }

    pub fn recall_replicas(&mut self, tracees: &mut Tracees) {
        self.replicas.drain(..).for_each(|id| _ = allow(tracees, id, false));
    }

    /// Keeps new firings in a space from using them. Returns whether that space is their home, in which case
    /// [`Self::take_back`] must follow once its firings under way have ended.
    pub fn withdraw(&mut self, tracees: &mut Tracees, id: SpaceId) -> bool {
        self.replicas.retain(|&other| other != id);
        allow(tracees, id, false);
        self.home() == Some(id)
    }

    pub fn take_back(&mut self) {
        self.home.take().into_iter().for_each(|(_, home)| _ = home.copy_to(&self.own, &Private));
    }

    /// Makes room for `bytes` in their arrays, for the agent of the space `asker` or for the helper itself.
    pub fn compact(
        &self,
        tracees: &mut Tracees,
        asker: Option<SpaceId>,
        bytes: usize,
        limit: u64,
    ) -> Result<(), Shortage> {
        match &self.home {
            // Only the agent at home writes globals, so another's request is forged.
            _ if asker.is_some() && asker != self.home() => Err(Shortage::Refused),
            Some((home, storage)) if storage.is_shared() => {
                let before = allow(tracees, *home, false);
                let pool = tracees.await_firings(*home).then(|| pool(tracees, *home)).flatten();
                let result = pool.map_or(Err(Shortage::Refused), |pool| storage.compact(bytes, limit, &pool));
                allow(tracees, *home, before);
                result
            }
            _ => self.storage().compact(bytes, limit, &Private),
        }
    }
}
