//! Bringing the code of a parked address space into line with what is wanted of it.
//!
//! The order of the steps makes each a safe one to be killed at: trampolines and tables first, then the journal, then
//! the threads that stand in the way, and only then the program's own code.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::rc::Rc;

use hashbrown::{HashMap, HashSet};

use super::goals::{Goal, Installation, Shortfall};
use super::positions::{Position, Positions};
use super::slots::{SlotSetup, shelf_mapper};
use super::{Access, Loaded, Space, tails};
use crate::address::{Address, Point, When};
use crate::agent::layout::{
    AFTER_SYSCALL, ANY, BEFORE_SYSCALL, CALL_STEP, ENTRY_STEP, LACKS_RETURN, LOADER, PASSIVE_STEP, STEP, WATCHES_EINTR,
    WHOLE_FRAME,
};
use crate::agent::step_tables::{BESIDE_CALL, Step, Tables};
use crate::arch::agent::AGENT;
use crate::arch::patch::{Patch, Trampoline};
use crate::arch::registers::{BREAKPOINT, SYSCALL};
use crate::os::memory::Memory;
use crate::tracer::jump::Batch;
use crate::tracer::script::SyscallHook;
use crate::tracer::thread::{Call, Thread};

pub enum Outcome {
    Done(Vec<Shortfall>),
    /// These threads stand in code that is about to lose its way back. They must run on a little first.
    Blocked(Vec<i32>),
}

impl Loaded {
    pub(super) fn planned(&self) -> &[Patch] {
        self.wanted.plan.as_ref().map_or(&[], |plan| &plan.patches)
    }

    /// The patches in place that the plan no longer has.
    fn obsolete(&self) -> impl Iterator<Item = &Trampoline> {
        let planned: HashMap<_, _> =
            self.planned()[self.settled..].iter().map(|patch| (patch.points()[0], patch)).collect();
        let kept = move |patch: &Patch| planned.get(&patch.points()[0]) == Some(&patch);
        self.patches[self.settled..].iter().filter(move |installed| !kept(&installed.0)).map(|installed| &installed.1)
    }
}

impl Space {
    /// Gives up jumps in this space, for `reason`.
    pub fn bar(&mut self, reason: &io::Error) {
        self.barred.get_or_insert_with(|| match reason.raw_os_error() {
            Some(_) => format!("the jump engine's memory cannot be mapped into it: {reason}"),
            None => reason.to_string(),
        });
        for loaded in &mut self.modules {
            loaded.current &= loaded.patches.is_empty();
            loaded.settled = 0;
        }
    }

    /// Tells the agent what every hook runs, as it will be once `goals` are met. If they `only_add` to settled patches,
    /// the other hooks are left as they are.
    fn write_tables(
        &mut self,
        threads: &mut [&mut Thread],
        goals: &BTreeMap<usize, Goal>,
        only_add: bool,
    ) -> io::Result<()> {
        let Some(span) = &mut self.span else { return Ok(()) };
        if !only_add {
            self.hooks.clear();
        }
        let mut written = Vec::new();
        for (index, loaded) in self.modules.iter().enumerate() {
            let (staying, coming) = match goals.get(&index) {
                Some(goal) => (&loaded.patches[..loaded.settled], &goal.patches[..]),
                None => (&loaded.patches[..], &[][..]),
            };
            let patches = staying.iter().take_while(|_| !only_add).chain(coming);
            let points = BTreeSet::from_iter(patches.flat_map(|installed| installed.0.points()).copied());
            for &point in &points {
                let mut hook = (
                    loaded.module.address(point.address).0,
                    loaded.wanted.hooks.get(&point).cloned().unwrap_or_default(),
                );
                if point.when == When::Calling {
                    // A stop at a system call shows the address after the instruction, and so does its hook.
                    let after = Point { address: point.address + SYSCALL.len() as u64, when: When::Returned };
                    hook.0 = loaded.module.address(after.address).0;
                    Rc::make_mut(&mut hook.1).syscall =
                        Some(SyscallHook::Before { lacks_return: !points.contains(&after) });
                }
                let index = span.index(&loaded.module, point)?;
                self.hooks.insert(index, hook);
                written.push(index);
            }
        }
        let tables = self.syscalls.tables(|(address, when), hook| {
            let index = span.index_at(address, when)?;
            written.extend(self.hooks.insert(index, (0, hook.clone())).is_none().then_some(index));
            io::Result::Ok(index)
        })?;
        let indexes =
            HashMap::<_, _>::from_iter(self.hooks.iter().filter_map(|(&index, (_, it))| Some((it.step?, index))));
        let steps = tails::tables(&self.modules, &self.destinations, &indexes);
        let heads = written.into_iter().map(|index| {
            let (pc, hook) = &self.hooks[&index];
            let (kind, list) = match hook.syscall {
                Some(SyscallHook::Before { lacks_return: true }) => {
                    (BEFORE_SYSCALL | LACKS_RETURN | WHOLE_FRAME, &tables.before)
                }
                Some(SyscallHook::Before { .. }) => (BEFORE_SYSCALL | WHOLE_FRAME, &tables.before),
                Some(SyscallHook::After { .. }) => (AFTER_SYSCALL | WHOLE_FRAME, &tables.after),
                None => (ANY, &hook.sites),
            };
            let step = hook.step.and_then(|key| Tables(&steps).step(key));
            let traits = [
                (self.has_go, WHOLE_FRAME),
                (hook.holds_thread() || hook.derivation.is_some(), LOADER),
                (hook.step.is_some(), STEP),
                (hook.step == Some(Step::key(*pc, true)), ENTRY_STEP),
                (step.is_some_and(|step| step.has(BESIDE_CALL)), CALL_STEP),
                (step.is_some_and(Step::is_passive), PASSIVE_STEP),
                (hook.watches_eintr(), WATCHES_EINTR),
            ];
            (
                index,
                *pc,
                traits.iter().filter(|(has, _)| *has).fold(kind | Access::traits(hook), |all, (_, one)| all | one),
                &list[..],
            )
        });
        if std::mem::replace(&mut span.sizes, *self.probes.linker.sizes()) != span.sizes {
            threads.iter().filter_map(|thread| thread.shared_slot()).for_each(|slot| slot.set_ready(false));
        }
        span.write_tables(
            (&self.text, &mut shelf_mapper(threads, &self.text)),
            (&self.probes.linker, &steps),
            (heads, only_add),
        )?;
        span.write_filter(&self.text, &tables.filter)?;
        span.write_clock(&self.text, self.syscalls.are_sites())
    }

    /// A thread may be on its way out of a wait that a handler has interrupted unseen, before tracing began. Such an
    /// EINTR is a true one, and the hook after the wait must not take it back.
    fn explain_earlier_eintrs(&self, threads: &mut [&mut Thread], positions: &Positions) {
        let watching = self.hooks.values().filter(|(_, hook)| hook.watches_eintr());
        let watched = HashSet::<u64>::from_iter(watching.map(|&(pc, _)| pc));
        for position in positions.0.iter().filter(|position| watched.contains(&position.pc)) {
            let thread = &mut threads[position.thread];
            // An explanation for a wait that has ended in any other way would be spent on a later, false EINTR.
            let has_failed = || thread.registers().is_some_and(|it| it.syscall_result() == -i64::from(libc::EINTR));
            if position.is_in_signal_frame() || thread.call == Call::Outside && has_failed() {
                thread.waiting.explain_eintr(position.pc);
            }
        }
    }

    /// Changes the code of one module.
    fn rewrite(
        &mut self,
        index: usize,
        goal: Goal,
        threads: &[&mut Thread],
        positions: &mut Positions,
    ) -> io::Result<()> {
        let (loaded, text) = (&mut self.modules[index], &self.text);
        let extent = loaded.module.extent();
        let goes =
            |address: &u64, _: &mut _| extent.contains(&Address(*address)) && !goal.breakpoints.contains_key(address);
        for (address, breakpoint) in
            self.breakpoints.extract_if(goes).filter(|(address, _)| text.holds(*address, &BREAKPOINT))
        {
            text.write(address, &breakpoint.instruction.bytes()[..1])?;
        }

        let staying: HashSet<_> = goal.patches.iter().map(Rc::as_ptr).collect();
        let settled = std::mem::take(&mut loaded.settled);
        let leaving = || loaded.patches[settled..].iter().filter(|installed| !staying.contains(&Rc::as_ptr(installed)));
        leaving().try_for_each(|installed| positions.shift(threads, |pc| installed.1.evacuate(pc)))?;
        let undone = leaving().flat_map(|installed| &installed.1.writes).rev();
        text.write_many(undone.map(|write| (write.address.0, &write.original[..])))?;
        leaving().try_for_each(|installed| positions.shift(threads, |pc| installed.1.original(pc)))?;
        loaded.patches.extract_if(settled.., |installed| !staying.contains(&Rc::as_ptr(installed))).for_each(drop);

        let present: HashSet<_> = loaded.patches[settled..].iter().map(Rc::as_ptr).collect();
        loaded.patches.extend(goal.patches.into_iter().filter(|installed| !present.contains(&Rc::as_ptr(installed))));
        let coming = &loaded.patches[settled + present.len()..];
        coming.iter().try_for_each(|installed| positions.shift(threads, |pc| installed.1.enter(pc)))?;
        let writes = coming.iter().flat_map(|installed| &installed.1.writes);
        text.write_many(writes.map(|write| (write.address.0, &write.patched[..])))?;

        for (address, breakpoint) in goal.breakpoints {
            if self.breakpoints.insert(address, breakpoint).is_none() {
                text.write(address, &BREAKPOINT)?;
            }
        }
        Ok(())
    }

    /// The threads that stand where a change would strand them: in a trampoline that is being replaced by one which
    /// may move the code it goes back to, or in what an earlier run left.
    fn blockers(
        &self,
        threads: &[&mut Thread],
        positions: &Positions,
        is_left_over: impl Fn(u64) -> bool,
    ) -> Vec<usize> {
        let changing = self.modules.iter().filter(|loaded| !loaded.current && !loaded.wanted.hooks.is_empty());
        let replaced = Vec::from_iter(changing.filter(|_| self.barred.is_none()).flat_map(Loaded::obsolete));
        // A thread that waits for this change, in a hook or before a handler, must not run on. It need not if its own
        // trampoline stays.
        let is_in_kept_trampoline = |position: &Position| {
            let (memory, span) = (Memory(threads[position.thread].id.tid), self.span.as_ref());
            let places = span.zip(position.sp).map(|(span, sp)| AGENT.return_places(span.base, position.pc, sp));
            let returns = places.into_iter().flatten().filter_map(|place| memory.word(place));
            let is_in_trampoline = |&pc: &u64| span.is_some_and(|span| span.journal.has_trampoline_at(pc));
            let pcs = Vec::from_iter(returns.chain([position.pc]).filter(is_in_trampoline).map(Address));
            let stays =
                |&pc: &Address| self.trampolines().any(|it| it.holds(pc)) && !replaced.iter().any(|it| it.holds(pc));
            !pcs.is_empty() && pcs.iter().all(stays)
        };
        // From just after a hook, the way back through the new trampoline would fire it twice.
        let can_go_back = |pc| {
            let boundaries = self.trampolines().flat_map(|trampoline| &trampoline.boundaries);
            boundaries
                .filter(|boundary| boundary.trampoline.0 == pc)
                .last()
                .is_some_and(|boundary| !boundary.after_hook)
        };
        let is_stranded = |at: &Position| {
            !replaced.is_empty() && self.is_ours(at.pc) && !can_go_back(at.pc) && !is_in_kept_trampoline(at)
        };
        let blocked = positions.0.iter().filter(|position| is_left_over(position.pc) || is_stranded(position));
        blocked.map(|position| position.thread).collect()
    }

    /// Makes the code what [`Self::prepare`] found it should be. Unless it `allows_breakpoints`, a site that cannot jump
    /// is left out. Unless `patient`, threads in the way are not waited for.
    pub fn install(
        &mut self,
        threads: &mut [&mut Thread],
        allows_breakpoints: bool,
        setup: &SlotSetup,
        patient: bool,
    ) -> io::Result<Outcome> {
        let is_new = !std::mem::replace(&mut self.has_run, true);
        if self.gives_slots() {
            self.check_slot_bases(threads).unwrap_or_else(|error| self.bar(&error));
        }
        if !self.is_behind() {
            return self.equip(threads, setup).map(|()| Outcome::Done(Vec::new()));
        }
        let mut positions = Positions::of(threads);
        let leftovers = if self.recovered { Default::default() } else { self.leftovers()? };
        self.recover(&leftovers, threads, &mut positions)?;
        let blockers = self.blockers(threads, &positions, |pc| leftovers.runs_at(pc));
        if patient && !blockers.is_empty() {
            return Ok(Outcome::Blocked(blockers.into_iter().map(|index| threads[index].id.tid).collect()));
        }
        let has_looked = !std::mem::replace(&mut self.recovered, true);
        let has_go = self.modules().any(|module| module.elf.is_go());
        // Go changes what every hook must save.
        let has_gained_go = has_go && !std::mem::replace(&mut self.has_go, true);
        let has_stale_slots = self.inherited.is_some() || !leftovers.slots.is_empty();

        let mut installation = Installation {
            threads,
            allows_breakpoints,
            is_new,
            cramped: HashSet::new(),
            leftovers: has_looked.then_some(leftovers),
            batch: Batch::default(),
            shortfalls: Vec::new(),
        };
        // Taking a span over is also how its slots, a parent's or a killed run's, are got rid of.
        if has_stale_slots {
            let _ = self.require_span(&mut installation);
            self.inherited = None;
        }
        let behind: Vec<_> = (0..self.modules.len()).filter(|&index| !self.modules[index].current).collect();
        let goals: BTreeMap<_, _> = behind.iter().map(|&index| (index, self.goal(index, &mut installation))).collect();
        let Installation { threads, batch, shortfalls, .. } = installation;
        batch.write(&self.text)?;

        let only_adds =
            |(&index, goal): (&usize, &Goal)| self.modules[index].settled > 0 && goal.breakpoints.is_empty();
        let only_add = !goals.is_empty() && goals.iter().all(only_adds) && !has_gained_go;
        self.write_tables(threads, &goals, only_add)?;
        if only_add { self.extend_journal(threads, &goals) } else { self.write_journal(threads, &goals) }?;
        self.equip(threads, setup)?;
        self.explain_earlier_eintrs(threads, &positions);
        for (index, mut goal) in goals {
            let raisable = std::mem::take(&mut goal.raisable);
            self.rewrite(index, goal, threads, &mut positions)?;
            let loaded = &mut self.modules[index];
            // The linker may be halfway through mapping the module. Its hook follows when it has finished.
            loaded.current = loaded.set_semaphores(raisable, &self.text);
        }
        if !only_add {
            self.prune_journal(threads)?;
        }
        Ok(Outcome::Done(shortfalls))
    }
}
