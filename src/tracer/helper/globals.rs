//! Where the global variables are.
//!
//! They are the helper's, and a firing that uses them is handed over to it. So that this is not the common case, they
//! are lent to a process while no other has a part in them: moved there if its clauses write them, and otherwise
//! copied. No process ever holds what another has written.

use std::rc::Rc;
use std::sync::Arc;

use super::Helper;
use super::grace::Until;
use crate::agent::layout::GLOBALS;
use crate::tracer::pages::Pages;
use crate::tracer::script::Hook;
use crate::tracer::space::SpaceId;
use crate::vm::{GlobalState, Private};

/// Whose data the globals may hold, besides the script's.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Authors {
    None,
    One(i32),
    Several,
}

#[derive(Clone)]
pub enum Place {
    Own(Rc<Private<GlobalState>>),
    Lent(Arc<Pages>),
}

impl Place {
    pub fn get(&self) -> &GlobalState {
        match self {
            Place::Own(state) => state,
            Place::Lent(region) => region.get(GLOBALS),
        }
    }
}

pub struct Globals {
    own: Place,
    /// The space that they have moved to.
    home: Option<(SpaceId, Place)>,
    /// The spaces that have an up-to-date copy.
    replicas: Vec<SpaceId>,
    authors: Authors,
    /// Set while the agent at home must hand its firings over after all.
    frozen: bool,
}

impl Default for Globals {
    fn default() -> Globals {
        let own = Place::Own(Rc::new(GlobalState::private()));
        Globals { own, home: None, replicas: Vec::new(), authors: Authors::None, frozen: false }
    }
}

impl Globals {
    fn home(&self) -> Option<SpaceId> {
        self.home.as_ref().map(|(id, _)| *id)
    }

    fn place(&self) -> Place {
        self.home.as_ref().map_or(&self.own, |(_, place)| place).clone()
    }

    pub fn is_lent_to(&self, id: SpaceId) -> bool {
        !self.frozen && (self.home() == Some(id) || self.replicas.contains(&id))
    }
}

impl Helper {
    /// The globals for a firing of `hook` that is about to run in the helper.
    pub(super) fn globals_for(&mut self, tid: Option<i32>, hook: &Hook) -> Place {
        let thread = tid.and_then(|tid| self.threads.get(&tid)).map(|thread| (thread.pid, thread.space));
        if let (Some((_, id)), Some(home), true) =
            (thread, self.globals.home(), hook.reads_globals || hook.writes_globals)
            && id != home
        {
            self.recall_globals(home);
            self.globals.authors = Authors::Several;
        }
        if hook.writes_globals {
            self.recall_replicas();
            self.globals.authors = match (self.globals.authors, thread) {
                (authors, None) => authors,
                (Authors::None, Some((pid, _))) => Authors::One(pid),
                (Authors::One(author), Some((pid, _))) if author == pid => Authors::One(pid),
                _ => Authors::Several,
            };
        }
        self.globals.place()
    }

    /// Lends the globals, if it may, to the process of a thread that has just had to hand a firing over for them.
    pub(super) fn lend_globals(&mut self, tid: i32) {
        let Some((pid, id)) = self.threads.get(&tid).map(|thread| (thread.pid, thread.space)) else { return };
        let Globals { authors, home, replicas, .. } = &self.globals;
        let is_theirs = [Authors::None, Authors::One(pid)].contains(authors) && self.spaces[&id].pid == pid;
        let Some(span) =
            self.spaces[&id].span.as_ref().filter(|_| is_theirs && home.is_none() && !replicas.contains(&id))
        else {
            return;
        };
        let place = Place::Lent(span.region());
        // Firings may still be reading an earlier copy.
        if !self.await_firings(id, Until::Ended) {
            return;
        }
        self.globals.own.get().copy_to(place.get(), self.script.global_bytes);
        if self.script.for_targets.writes_globals {
            (self.globals.home, self.globals.authors) = (Some((id, place)), Authors::One(pid));
        } else {
            self.globals.replicas.push(id);
        }
        self.set_gates(id);
    }

    pub(super) fn recall_replicas(&mut self) {
        std::mem::take(&mut self.globals.replicas).into_iter().for_each(|id| self.set_gates(id));
    }

    /// Runs `action` while the agent at home starts no firing that uses the globals.
    fn frozen<T>(&mut self, home: SpaceId, action: impl FnOnce(&mut Helper) -> T) -> T {
        let before = std::mem::replace(&mut self.globals.frozen, true);
        self.set_gates(home);
        let result = action(self);
        self.globals.frozen = before;
        self.set_gates(home);
        result
    }

    /// Takes the globals back from a space, if it has them.
    pub(super) fn recall_globals(&mut self, id: SpaceId) {
        self.globals.replicas.retain(|&other| other != id);
        if self.globals.home() == Some(id) {
            self.frozen(id, |helper| {
                helper.await_firings(id, Until::Ended);
                helper.globals.place().get().copy_to(helper.globals.own.get(), helper.script.global_bytes);
                helper.globals.home = None;
            });
        }
    }

    pub(super) fn compact_globals(&mut self, tid: Option<i32>, limit: u64) -> bool {
        let asker =
            tid.filter(|_| self.firing_for != tid).and_then(|tid| self.threads.get(&tid)).map(|thread| thread.space);
        match self.globals.home() {
            // Only the agent at home writes globals, so another's request is forged.
            home if asker.is_some() && asker != home => false,
            Some(home) => self.frozen(home, |helper| {
                helper.await_firings(home, Until::Waiting) && helper.globals.place().get().compact(limit)
            }),
            None => self.globals.own.get().compact(limit),
        }
    }
}
