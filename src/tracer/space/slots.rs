//! Bringing the agent into an address space, giving each thread its slot, and taking both away.

use std::cell::LazyCell;
use std::io;
use std::path::Path;
use std::sync::Arc;

use hashbrown::HashSet;
use nix::sys::eventfd::EventFd;

use super::Space;
use super::positions::Positions;
use crate::address::Address;
use crate::arch::agent::jump_target;
use crate::arch::inject::{Injector, MEMFD_PATH, inject};
use crate::arch::registers::{self, SYSCALL};
use crate::arch::seccomp;
use crate::elf::{Module, is_own_library};
use crate::os::memory::CodeMemory;
use crate::os::ptrace::Confinement;
use crate::procfs::{self, Mapping};
use crate::tracer::jump::{Leftovers, Span, map_code};
use crate::tracer::slot::{Identity, SlotRef};
use crate::tracer::thread::Thread;

/// Runs `body` in one of the parked threads, if its seccomp filters allow.
pub fn borrow<T>(
    threads: &mut [&mut Thread],
    text: &CodeMemory,
    body: impl FnOnce(&mut Injector) -> io::Result<T>,
) -> io::Result<T> {
    let can_run = |thread: &Thread| thread.registers().is_some_and(|registers| !registers.is_kernel_worker());
    let mut parked = threads.iter_mut().filter(|thread| can_run(thread)).peekable();
    parked.peek().ok_or_else(|| io::Error::other("none of its threads could be stopped"))?;
    let allowed =
        parked.find(|thread| thread.hold.parked().is_some_and(|parked| seccomp::allows_agent(&parked.thread)));
    let thread = allowed.ok_or_else(|| io::Error::other(seccomp::OBJECTION))?;
    thread.hold.lend(|parked| inject(parked, text, body))
}

/// Maps room for a table that has outgrown its shelf.
pub fn shelf_mapper(threads: &mut [&mut Thread], text: &CodeMemory) -> impl FnMut(u64) -> io::Result<u64> {
    |size| borrow(threads, text, |injector| map_code(injector, 0, size, 0))
}

fn set_slot_base(thread: &Thread, base: u64) {
    let _ = thread.change_registers(|registers| registers.set_slot_base(base));
}

/// What a thread's new slot starts with.
pub struct SlotSetup<'a> {
    pub identity: &'a dyn Fn(i32) -> Identity,
    pub doorbell: &'a Arc<EventFd>,
}

impl Space {
    pub(super) fn leftovers(&self) -> io::Result<Leftovers> {
        let mappings = procfs::mappings(self.any_thread())?;
        Ok(Leftovers::find(&mappings, &self.text))
    }

    /// Undoes what a killed run has left enabled.
    pub(super) fn recover(
        &self,
        leftovers: &Leftovers,
        threads: &[&mut Thread],
        positions: &mut Positions,
    ) -> io::Result<()> {
        let undo = leftovers.spans.iter().flat_map(|(_, journal)| journal).flat_map(|(_, journal)| &journal.undo);
        // The vDSO is among the modules only if this run has hooks for it too.
        let vdso = LazyCell::new(|| Module::vdso_of(self.any_thread()));
        let modules = || self.modules().chain(vdso.iter());
        let is_loaded = |bias, path: &Path| modules().any(|module| module.bias == bias && module.path == path);
        for undo in undo.filter(|undo| is_loaded(undo.bias, &undo.path) || is_own_library(&undo.path)) {
            for change in undo.changes.iter().rev().filter(|change| self.text.holds(change.address, &change.patched)) {
                // A thread on a jump in padding must take it first. One in a system call would step back from it.
                let follows_syscall = self.text.holds(change.address.wrapping_sub(SYSCALL.len() as u64), &SYSCALL);
                let onward = jump_target(change.address, &change.patched).filter(|_| !follows_syscall).map(Address);
                positions.shift(threads, |pc| onward.filter(|_| pc.0 == change.address))?;
                self.text.write(change.address, &change.original)?;
            }
        }
        Ok(())
    }

    /// Whether a thread's slot base points into the program's memory, and not at a slot of this run or an earlier one.
    pub fn is_own_slot_base(&self, base: u64) -> bool {
        let holds_it =
            |mapping: &Mapping| mapping.range.contains(&Address(base)) && mapping.path.as_os_str() != MEMFD_PATH;
        base != 0
            && !self.span.as_ref().is_some_and(|span| span.has_slot_at(base))
            && !self.inherited.as_ref().is_some_and(|inherited| inherited.has_slot_at(base))
            && procfs::mappings(self.any_thread()).is_ok_and(|mappings| mappings.iter().any(holds_it))
    }

    pub(super) fn check_slot_bases(&self, threads: &[&mut Thread]) -> io::Result<()> {
        let bases =
            HashSet::<u64>::from_iter(threads.iter().filter_map(|thread| Some(thread.registers()?.slot_base())));
        if bases.into_iter().any(|base| self.is_own_slot_base(base)) {
            return Err(io::Error::other(registers::SLOT_REGISTER_OBJECTION));
        }
        Ok(())
    }

    /// Maps a span, with no hook in it yet. `leftovers` are those that this change has found, if it has looked.
    pub(super) fn map_span(&mut self, threads: &mut [&mut Thread], leftovers: Option<Leftovers>) -> io::Result<()> {
        self.check_slot_bases(threads)?;
        let stopped = Vec::from_iter(threads.iter().filter_map(|thread| Some(&thread.hold.parked()?.thread)));
        Confinement::read_ahead(&stopped);
        if !stopped.into_iter().all(seccomp::allows_agent) {
            return Err(io::Error::other(seccomp::OBJECTION));
        }
        let leftovers =
            self.inherited.clone().map(Leftovers::from).or(leftovers).map_or_else(|| self.leftovers(), Ok)?;
        let (pid, count, text) = (self.pid, threads.len(), &self.text);
        // A thread started there would stay, stopped with the others.
        let is_stopped = threads.iter().any(|thread| thread.hold.parked().is_some_and(|parked| parked.group_stop));
        self.span = Some(borrow(threads, text, |injector| {
            let mut span = Span::map(pid, injector, text, leftovers)?;
            span.make_room(injector, count * SlotRef::bytes(false))?;
            if !is_stopped {
                span.unfence(pid, injector);
            }
            Ok(span)
        })?);
        Ok(())
    }

    /// Gives each parked thread a slot in the span, if there is one, and then lets hooks through to the agent.
    pub fn equip(&mut self, threads: &mut [&mut Thread], setup: &SlotSetup) -> io::Result<()> {
        let (Some(span), None) = (&mut self.span, &self.barred) else { return Ok(()) };
        let lacks = |thread: &Thread| thread.is_parked() && thread.shared_slot().is_none();
        // A goroutine, or the child of a `vfork`, may have a stack with no room to spare.
        let needs_stack = |thread: &Thread| self.has_go || thread.id.pid != self.pid;
        let needy = threads.iter().filter(|thread| {
            lacks(thread) || needs_stack(thread) && !thread.shared_slot().is_some_and(SlotRef::has_own_stack)
        });
        let bytes = needy.map(|thread| SlotRef::bytes(needs_stack(thread))).sum();
        if !span.pool.has_room(bytes) {
            borrow(threads, &self.text, |injector| span.make_room(injector, bytes))?;
        }
        let (no_memory, mut new) = (|_| io::Error::from(io::ErrorKind::OutOfMemory), Vec::new());
        for thread in threads.iter_mut() {
            if lacks(thread) {
                let slot = SlotRef::shared(&span.pool).map_err(no_memory)?;
                slot.assign(&(setup.identity)(thread.id.pid), thread.id.tid);
                thread.slot.replace(slot.clone()).inspect(|private| {
                    private.state.copy_variables_to(&slot.state);
                    slot.inherit_notes(private);
                });
                set_slot_base(thread, slot.address.unwrap_or(0));
                new.push(slot);
            }
            if let Some(slot) = thread.shared_slot().filter(|_| needs_stack(thread)) {
                slot.use_own_stack().map_err(no_memory)?;
            }
        }
        if threads.len() == 1 && span.pool.is_plentiful() {
            // A lone thread or a new one is likely to fire, and this spares it a call.
            new.iter().for_each(|slot| _ = slot.prepare(&span.sizes));
        }
        let is_halted = threads.len() == self.threads.len();
        if is_halted && !span.has_stack_cache() && self.hooks.values().any(|(_, hook)| hook.names_code) {
            // Without a cache, the agent asks the helper for every stack.
            let cache = borrow(threads, &self.text, |injector| span.add_stack_cache(injector, &self.text));
            self.walker.use_cache(
                cache.inspect_err(|error| log::debug!("no cache of stacks: {error}")).ok().map(|pages| pages as _),
            );
        }
        if is_halted {
            self.inspector.note_change(self.syscalls.sees_descriptors_change());
        }
        if is_halted && !self.inspector.has_table() && self.hooks.values().any(|(_, hook)| hook.inspects) {
            // Without a table, the agent asks the helper for every fact.
            let table = borrow(threads, &self.text, |injector| span.add_facts(injector, &self.text));
            self.inspector.use_table(table.inspect_err(|error| log::debug!("no table of facts: {error}")).ok());
            let allows = |it: &&mut Thread| it.hold.parked().is_some_and(|it| seccomp::allows_own_name(&it.thread));
            self.inspector.allow_asking_kernel(threads.iter().all(allows));
        }
        span.own(setup.doorbell)
    }

    /// Whether each thread must have a slot in the span before it runs.
    pub fn gives_slots(&self) -> bool {
        self.span.is_some() && self.barred.is_none()
    }

    /// Forgets a thread. Its slot goes back to the pool when the thread is dropped.
    pub fn remove_thread(&mut self, thread: &Thread) {
        self.inspector.forget_thread(thread.id);
        self.threads.retain(|&other| other != thread.id.tid);
        self.homes.vacate(thread);
        self.span.iter().for_each(|span| span.pool.finish_errand(thread.id.tid, None));
    }

    /// Takes the span's memory back. Every patch must be out, and every slot drained.
    pub fn dismiss_agent(&mut self, threads: &mut [&mut Thread]) {
        let Some(mut span) = self.span.take() else { return };
        span.disown();
        self.walker.use_cache(None);
        self.inspector.use_table(None);
        for thread in threads.iter_mut() {
            if thread.registers().is_some_and(|registers| span.has_slot_at(registers.slot_base())) {
                set_slot_base(thread, 0);
            }
            thread.slot = None;
        }
        // A thread that has not stopped may be in a firing still. Its slot then stays, for the next run to unmap.
        if threads.iter().all(|thread| thread.is_parked() || registers::awaits_child(thread.id.tid)) {
            span.clear();
            let _ = borrow(threads, &self.text, |injector| span.unmap(injector));
        }
    }
}
