//! Taking a hook's step in the helper, as [`crate::agent::tails`] describes it.

use super::owners::Owners;
use crate::agent::roaming::Roamer;
use crate::agent::step_tables::{RETURN_ADDRESS_BYTES, ROAMS, Step, Tables};
use crate::agent::tails::{Notes, Outlook, Stepping};
use crate::arch::abi::{General, PC, SP};
use crate::arch::agent::AGENT;
use crate::events::Loss;
use crate::os::memory::Memory;
use crate::procfs;
use crate::tracer::firing::Context;
use crate::tracer::ids::ThreadId;
use crate::tracer::script::Hook;
use crate::tracer::slot::{SlotRef, notes};
use crate::tracer::tracees::{Phase, Stop, tasks};

/// A thread that stands at a hook, stopped or waiting for the helper.
pub struct AtHook<'a> {
    pub owners: &'a mut Owners,
    pub id: ThreadId,
    pub hook: &'a Hook,
    pub general: &'a General,
    pub context: Context<'a>,
}

impl Stepping for AtHook<'_> {
    fn register(&mut self, number: u8) -> u64 {
        self.general[usize::from(number)]
    }

    fn word(&mut self, address: u64) -> Option<u64> {
        Memory(self.id.tid).word(address)
    }

    fn put_return_address(&mut self, address: u64) {
        Memory(self.id.tid).write(self.general[SP].wrapping_sub(RETURN_ADDRESS_BYTES), &address.to_ne_bytes());
    }

    fn fire(&mut self, step: Step, sp: u64, site: u32) {
        let (hook, mut general) = (Hook { sites: vec![site], ..self.hook.clone() }, *self.general);
        (general[PC], general[SP]) = (step.pc(), sp);
        self.owners.services().fire_site(self.id.tid, &hook, &general, self.context);
    }

    fn lose(&mut self, count: u64) {
        self.owners.gathering.lose(Loss::Firings, count);
    }
}

impl AtHook<'_> {
    fn with_step<T>(&mut self, body: impl FnOnce(&mut Self, Notes, Tables, Step, u64) -> T) -> Option<T> {
        let (key, tracees) = (self.hook.step?, &mut self.owners.tracees);
        let words = tracees.space(self.id.space).filter(|_| tracees.phase() == Phase::Running)?.steps.clone();
        let (step, slot) = (Tables(&words).step(key)?, tracees.slot(self.id.tid)?);
        let sp = step.frame(self);
        let roamer = self.goroutine(step, &slot).or_else(|| self.homeless(sp, &slot));
        let space = self.owners.tracees.space_mut(self.id.space)?;
        let (booking, dropped) = (
            roamer.map(|roamer| space.roaming_notes.book(roamer, step.starts_chain(), &slot)),
            std::mem::take(&mut space.homes.dropped),
        );
        if dropped > 0 {
            self.lose(dropped);
        }
        let Some(booking) = booking else {
            let block = (step.starts_chain() || slot.notes_block().is_some()).then(|| slot.place_notes());
            return Some(body(self, notes::within(block.as_ref()), Tables(&words), step, sp));
        };
        let entry = booking.as_ref().and_then(|booking| booking.entry());
        // With no room, the step counts its firing as lost.
        Some(body(self, entry.as_ref().map_or(Notes::new(&[]), |entry| entry.notes), Tables(&words), step, sp))
    }

    /// The frame at `sp`, unless it can be part of the thread's home.
    fn homeless(&mut self, sp: u64, slot: &SlotRef) -> Option<Roamer> {
        let (id, owners) = (self.id.space, &mut *self.owners);
        let space = owners.tracees.space_mut(id)?;
        (!space.house(self.id, slot, sp)).then_some(())?;
        let evicted = Vec::from_iter(space.homes.lose().into_iter().filter_map(|tid| owners.tracees.slot(tid)));
        if !evicted.is_empty() {
            log::debug!("the threads of {} lose their homes, since {} has come to {sp:#x}", self.id.pid, self.id.tid);
            evicted.iter().for_each(|slot| slot.show_home(0..0));
            owners.services().see_all_through(id);
        }
        let space = owners.tracees.space_mut(id)?;
        evicted.iter().for_each(|slot| space.evict(slot));
        space.let_roam(slot);
        Some(Roamer::at(sp))
    }

    /// The frame that takes the step, if it is a goroutine's.
    fn goroutine(&mut self, step: Step, slot: &SlotRef) -> Option<Roamer> {
        let (ThreadId { tid, space, .. }, tracees) = (self.id, &mut self.owners.tracees);
        (step.has(ROAMS)).then_some(())?;
        if !slot.task.is_settled() {
            tracees.space_mut(space)?.look_for_tasks();
            tasks::find_path(tracees, tid, slot);
        }
        slot.task.roamer(step.frame(self), |address| Memory(tid).word(address))
    }

    /// Starts to follow the code that the thread is about to jump to, if it must be. The thread must then not run on
    /// before the change is made.
    pub fn look_ahead(&mut self) {
        let ThreadId { pid, space: id, .. } = self.id;
        let outlook = |this: &mut Self| {
            this.with_step(|this, notes, tables, step, sp| notes.outlook(tables, step, (sp, notes.chain(sp)), this))
        };
        let mut next = outlook(self);
        let is_news = matches!(next, Some(Outlook::Unfollowed(_) | Outlook::Unawaited(_)));
        if let Some(Outlook::Unfollowed(address)) = next {
            self.owners.tracees.space_mut(id).into_iter().for_each(|space| space.follow(address));
            next = outlook(self);
        }
        if let Some(Outlook::Unawaited(address)) = next
            && self.owners.tracees.space_mut(id).is_some_and(|space| !space.await_return(address))
        {
            self.owners.outbox.notice_once(format!("tail call {pid}"), || {
                format!(
                    "a function in {} is called from generated code, at {address:#x}, and ends by jumping to generated \
                     code; no probe can be put in either, so its `return` is missing for such calls",
                    procfs::describe(pid)
                )
            });
        }
        if is_news {
            self.owners.enabler().reconcile(id);
        }
    }

    /// Fires the hook's sites, and takes its step if it has one.
    pub fn run(&mut self) {
        self.owners.services().fire_site(self.id.tid, self.hook, self.general, self.context);
        self.with_step(|this, notes, tables, step, sp| notes.take(tables, step, (sp, notes.chain(sp)), this));
    }
}

/// Takes a thread that has stopped for a change, just after the step of a computed jump, to where that jump leads.
/// In its trampoline it might stand in the way of the change, and would be let run past the hooks that are to come.
pub fn finish_jump(owners: &mut Owners, stop: &mut Stop) -> Option<()> {
    let id = owners.tracees.thread(stop.tid)?.id;
    let space = owners.tracees.space(id.space).filter(|_| owners.tracees.is_halting(id.space))?;
    let (mut general, index) = AGENT.interrupted_hook(space.span.as_ref()?.base, &stop.registers, Memory(stop.tid))?;
    let hook = space.hooks.get(&index)?.1.clone();
    let words = space.steps.clone();
    let step = Tables(&words).step(hook.step?).filter(|it| it.is_computed())?;
    let at_hook = &mut AtHook { owners, id, hook: &hook, general: &general, context: Context::given(&[]) };
    // A `switch` may need the flags, which are not put back.
    general[PC] = step.target().find(at_hook).filter(|&to| step.leaves_for(to))?;
    stop.registers.set_general(general);
    stop.registers.leave_syscall();
    Some(())
}

/// Gives a new process the notes of the thread that has forked it, since the calls that are under way return in both.
pub fn hand_down(owners: &mut Owners, parent: i32, child: i32) -> Option<()> {
    let tracees = &mut owners.tracees;
    let (parent, child) = (tracees.thread(parent)?, tracees.thread(child)?.id);
    let notes = Some(tracees.space(parent.id.space)?.copy_notes(parent.slot.as_ref()?)).filter(|it| !it.is_empty())?;
    let handlers = parent.handlers.withholding();
    tracees.get(child.tid)?.thread.handlers = handlers;
    let slot = tracees.slot(child.tid)?;
    tracees.space_mut(child.space).map(|space| space.settle_in(child, &slot, notes))
}
