//! Taking on the probes that a driver has added, at a cost that does not depend on how many there are already.
//!
//! A wide pattern gains probes with each module or class that a runtime loads. Their sites are new, and each takes a jump
//! without touching its neighbours. So what was wanted before stays as it is, and its patches are *settled*: the next
//! change does not look at them.

use std::rc::Rc;
use std::sync::Arc;

use super::{Drivers, Loaded, Plans, Wanted};
use crate::probe::{Caveat, Process, Site};
use crate::tracer::script::{LinkedProbes, Script};

impl Loaded {
    /// Returns false if more may have changed than that, or nothing has. All must then be worked out anew.
    pub(super) fn take_additions(
        &mut self,
        drivers: &Drivers,
        (script, process): (&Script, Process),
        plans: Option<&mut Plans>,
        linked: &mut LinkedProbes,
        caveats: &mut Vec<Caveat>,
    ) -> bool {
        let revisions = drivers.revisions();
        if self.generation != script.generation()
            || !revisions.continue_from(&self.revisions)
            || drivers.questions(&self.module) != self.questions
        {
            return false;
        }
        let added = self.driven_since(&self.revisions, drivers, (script, process));
        let new_point = |site: &Site| {
            let point = site.place.point_in(&self.module)?;
            (site.passage.is_none() && !self.wanted.hooks.contains_key(&point)).then_some(point)
        };
        let sites = added.values().flat_map(|probes| probes.iter()).flat_map(|probe| &probe.sites);
        let Some(points) = sites.map(new_point).collect::<Option<Vec<_>>>().filter(|it| !it.is_empty()) else {
            return false;
        };
        let found = script.descriptions().iter().filter_map(|it| Some((it, added.get(&it.0)?.clone())));
        let more = Wanted::linked(&Vec::from_iter(found), &self.module, (script, process), linked, caveats);
        let is_linked = points.iter().all(|point| more.hooks.contains_key(point));
        let plan = plans.map(|plans| plans.study(&self.module.elf).plan(points, true));
        match (&self.wanted.plan, &plan) {
            (Some(old), Some(new)) if is_linked && old.can_take(new) => {}
            (None, None) => {}
            _ => return false,
        }

        // A site that has had to fall back on a breakpoint leaves a planned patch out.
        if std::mem::replace(&mut self.current, false) && self.patches.len() == self.planned().len() {
            self.settled = self.patches.len();
        }
        let wanted = Rc::make_mut(&mut self.wanted);
        wanted.hooks.extend(more.hooks);
        wanted.names.extend(more.names);
        wanted.named.extend(more.named);
        wanted.semaphores.extend(more.semaphores);
        if let Some((old, new)) = wanted.plan.as_mut().zip(plan) {
            Arc::make_mut(old).patches.extend_from_slice(&new.patches);
        }
        self.driven.extend(added);
        self.revisions = revisions;
        true
    }
}
