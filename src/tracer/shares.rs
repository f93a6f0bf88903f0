//! The globals of a script that several processes write, as far as each process can have its part to itself.
//!
//! A process's *share* holds the elements of split arrays (see [`crate::vm::Splits`]) that have its `pid`, or the `tid`
//! of one of its threads. They are moved there, so each element is always in exactly one place. The share also holds a
//! copy of the common globals, unless some process may have written those.
//!
//! A firing that needs more than that runs in the helper, which first takes back the shares that it could touch. So a
//! script gives the same results however it indexes its arrays, and only its speed depends on that.

use hashbrown::{HashMap, HashSet};

use super::globals::Storage;
use super::ids::SpaceId;
use super::script::Script;
use super::space::Access;
use super::tracees::Tracees;
use crate::vm::{GlobalStore, OwnId, Private, Reach};

/// Lending a share and taking it back cost about as much as this many firings handed over, and one more for each
/// [`WORDS_FOR_A_FIRING`] in the arrays. A process gets its share after that many in a row that the share would have
/// served, so a script that keeps taking shares back runs at worst about half as fast as it would with none.
const FIRINGS_FOR_A_LOAN: u64 = 32;
const WORDS_FOR_A_FIRING: u64 = 128;

/// The state of a share's copy of the common globals, from best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Common {
    Current,
    OldVariables,
    Unusable,
}

/// The ids under which a share holds elements.
#[derive(PartialEq, Eq)]
pub struct Ids {
    pid: i32,
    /// Empty if no array is split by `tid`.
    tids: HashSet<i32>,
}

impl Ids {
    /// Those of a space. There are none while it holds two processes, as it does during a `vfork`.
    pub fn of(tracees: &Tracees, script: &Script, id: SpaceId) -> Option<Ids> {
        let (pid, by_tid) = (tracees.space(id)?.pid, script.splits().has_tid_keys());
        let tids = tracees.threads_of(id).filter(|_| by_tid).map(|thread| thread.id.tid).collect();
        tracees.threads_of(id).all(|thread| thread.id.pid == pid).then_some(Ids { pid, tids })
    }

    fn own(&self, script: &Script, element: &[u64]) -> bool {
        match script.splits().owner(element) {
            Some((OwnId::Pid, pid)) => pid == self.pid as u64,
            Some((OwnId::Tid, tid)) => i32::try_from(tid).is_ok_and(|tid| self.tids.contains(&tid)),
            None => false,
        }
    }
}

struct Share {
    storage: Storage,
    ids: Ids,
    common: Common,
}

/// The firing that is about to run in the helper.
#[derive(Clone, Copy)]
pub struct Visitor {
    pub space: Option<SpaceId>,
    pub pid: i32,
    pub tid: i32,
    pub reach: Reach,
}

#[derive(Default)]
pub struct Shares {
    lent: HashMap<SpaceId, Share>,
    /// For each space, how many firings it has handed over since one that would have taken its share back.
    streaks: HashMap<SpaceId, u64>,
    /// Whether the common globals may hold a process's data, and so may be copied to none.
    is_common_private: bool,
}

impl Shares {
    pub fn storage(&self, id: SpaceId) -> Option<&Storage> {
        self.lent.get(&id).map(|share| &share.storage)
    }

    pub fn spaces(&self) -> Vec<SpaceId> {
        self.lent.keys().copied().collect()
    }

    pub fn make_common_private(&mut self) {
        self.is_common_private = true;
    }

    fn could_serve(&self, reach: Reach) -> bool {
        reach.is_local() && !(reach.reads_common && self.is_common_private)
    }

    /// The visitor's own share, if the firing needs no other part of the globals.
    fn suiting(&self, visitor: Visitor) -> Option<&Share> {
        let is_own = |Share { ids, .. }: &&Share| {
            ids.pid == visitor.pid && (ids.tids.is_empty() || ids.tids.contains(&visitor.tid))
        };
        self.lent.get(&visitor.space?).filter(is_own).filter(|_| self.could_serve(visitor.reach))
    }

    /// The space whose share the firing is to run on.
    pub fn serving(&self, visitor: Visitor) -> Option<SpaceId> {
        let is_current = |share: &Share| !visitor.reach.reads_common || share.common == Common::Current;
        visitor.space.filter(|_| self.suiting(visitor).is_some_and(is_current))
    }

    /// The space whose share would serve the firing after [`Self::refresh`].
    pub fn outdated(&self, visitor: Visitor) -> Option<SpaceId> {
        let is_old = |share: &Share| visitor.reach.reads_common && share.common == Common::OldVariables;
        visitor.space.filter(|_| self.suiting(visitor).is_some_and(is_old))
    }

    /// Copies the variables to a share again, if there is memory for that. No firing may be using the share.
    pub fn refresh(&mut self, tracees: &mut Tracees, id: SpaceId, own: &GlobalStore) {
        if let (Some(share), Some(span)) = (self.lent.get_mut(&id), tracees.span(id))
            && own.copy_variables_to(&share.storage, &span.pool).is_ok()
        {
            share.common = Common::Current;
            tracees.allow_globals(id, Access::ShareAndCopy);
        }
    }

    /// Notes a firing that no share serves, and gives the spaces whose shares must be taken back for it.
    pub fn make_way(&mut self, visitor: Visitor) -> Vec<SpaceId> {
        let Visitor { space, pid, tid, reach } = visitor;
        if reach.any_elements || reach.writes_common_arrays && !self.is_common_private {
            self.streaks.clear();
        } else if let Some(id) = space.filter(|_| reach.own_elements && !self.could_serve(reach)) {
            self.streaks.remove(&id);
        }
        let is_in_the_way = |(id, Share { ids, .. }): &(&SpaceId, &Share)| {
            reach.any_elements
                || reach.own_elements && (ids.pid == pid || ids.tids.contains(&tid))
                // Its copy is unusable, and the next loan brings a new one.
                || Some(**id) == space && reach.reads_common && self.could_serve(reach)
        };
        self.lent.iter().filter(is_in_the_way).map(|(&id, _)| id).collect()
    }

    /// Notes that the helper is about to run a firing that writes the common globals.
    pub fn outdate_copies(&mut self, tracees: &mut Tracees, reach: Reach) {
        let now = if reach.writes_common_arrays { Common::Unusable } else { Common::OldVariables };
        for (&id, share) in self.lent.iter_mut().filter(|(_, share)| share.common < now) {
            share.common = now;
            tracees.allow_globals(id, Access::Share);
        }
    }

    /// Notes a firing that a space has handed over, and says whether it is time to lend that space its share.
    pub fn is_due(&mut self, id: SpaceId, reach: Reach, own: &GlobalStore) -> bool {
        if !self.could_serve(reach) || self.lent.contains_key(&id) {
            return false;
        }
        let streak = self.streaks.entry(id).or_default();
        *streak += 1;
        let is_due = *streak >= FIRINGS_FOR_A_LOAN + own.array_words() / WORDS_FOR_A_FIRING;
        if is_due {
            *streak = 0;
        }
        is_due
    }

    /// The spaces whose shares hold one of these `tid`s, which has passed from a thread that has ended to a new one.
    pub fn overlapping(&self, ids: &Ids) -> Vec<SpaceId> {
        self.lent.iter().filter(|(_, share)| !share.ids.tids.is_disjoint(&ids.tids)).map(|(&id, _)| id).collect()
    }

    /// Moves a space's elements from `own` to its share, if there is memory for that. No firing there may be using the
    /// globals.
    pub fn lend(&mut self, tracees: &mut Tracees, script: &Script, (id, ids): (SpaceId, Ids), own: &GlobalStore) {
        let Some(span) = tracees.span(id) else { return };
        let (draft, has_copy) = (GlobalStore::default(), !self.is_common_private);
        let is_common = |element: &[u64]| script.splits().owner(element).is_none();
        draft.add_elements(own, u64::MAX, |element| ids.own(script, element) || has_copy && is_common(element));
        let copied =
            if has_copy { own.copy_variables_to(&draft, &Private) } else { draft.fit(script.sizes(), &Private) };
        if copied.and_then(|()| draft.copy_to(&span.globals, &span.pool)).is_err() {
            return;
        }
        own.retain_elements(|element| !ids.own(script, element));
        log::debug!("process {} has been lent its share of the globals", ids.pid);
        let (common, access) =
            if has_copy { (Common::Current, Access::ShareAndCopy) } else { (Common::Unusable, Access::Share) };
        self.lent.insert(id, Share { storage: span.globals.clone(), ids, common });
        tracees.allow_globals(id, access);
    }

    /// Moves a space's elements back to `own`, and ignores whatever else the target has put there. Gives the number
    /// that there was no room for.
    pub fn take_back(&mut self, script: &Script, id: SpaceId, own: &GlobalStore, dynvarsize: u64) -> u64 {
        self.streaks.remove(&id);
        let Some(Share { storage, ids, .. }) = self.lent.remove(&id) else { return 0 };
        own.add_elements(&storage, dynvarsize, |element| ids.own(script, element))
    }
}
