//! Answering what a firing asks about its thread, its process and its descriptors.
//!
//! An answer that can be kept goes into the process's table (`agent::facts`), where the agent finds it the next time.

mod descriptors;
mod names;
mod sockets;
mod threads;

use std::os::unix::ffi::OsStringExt;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use self::descriptors::Descriptors;
pub use self::names::{Excerpt, Origin, ThreadName};
use self::threads::Roll;
use super::ids::ThreadId;
use super::pages::Pages;
use super::space::Space;
use crate::agent::facts::{self, Table};
use crate::procfs;
use crate::stack::guard_words;
use crate::unwind::Reader;
use crate::vm::Fact;

/// What has been found out about one address space.
#[derive(Default)]
pub struct Inspector {
    table: Option<Rc<Pages>>,
    descriptors: Descriptors,
    /// Whether the calls that change descriptors were hooked at the end of the last halt.
    is_hooked: bool,
    /// Whether a ring may have been made before the table and those hooks were there to show it.
    may_have_ring: bool,
    threads: Roll,
}

fn table(pages: &Option<Rc<Pages>>) -> Option<&Table> {
    pages.as_ref().map(|pages| pages.get(0))
}

fn number(value: impl ToString) -> Vec<u8> {
    value.to_string().into()
}

impl Inspector {
    /// Gives the process a new, empty table, or takes its table away.
    pub fn use_table(&mut self, pages: Option<Rc<Pages>>) {
        (self.table, self.may_have_ring) = (pages, true);
        self.forget_descriptors();
    }

    pub fn has_table(&self) -> bool {
        self.table.is_some()
    }

    /// Says whether a thread may ask the kernel for its own name.
    pub fn allow_asking_kernel(&self, is_allowed: bool) {
        table(&self.table).inspect(|table| table.may_ask_kernel.store(is_allowed.into(), SeqCst));
    }

    /// Notes that the code has been changed, and whether every call that changes a descriptor `is_hooked` now.
    pub fn note_change(&mut self, is_hooked: bool) {
        self.may_have_ring |= !std::mem::replace(&mut self.is_hooked, is_hooked);
        self.forget_descriptors();
    }

    /// Must be called whenever the hooks that see descriptors change may have come or gone.
    pub fn forget_descriptors(&mut self) {
        table(&self.table).inspect(|table| table.forget_descriptors());
        self.descriptors = Descriptors::default();
    }

    pub fn forget_thread(&mut self, ThreadId { pid, tid, .. }: ThreadId) {
        if self.threads.forget(tid) {
            table(&self.table).inspect(|table| table.thread(tid as u32).forget(facts::key(pid as u32, tid as u32)));
        }
    }
}

/// A fact as `/proc` alone gives it.
pub fn of_untraced(pid: i32, fact: Fact, descriptor: u32, state: char) -> Vec<u8> {
    let link = |name| std::fs::read_link(format!("/proc/{pid}/{name}")).unwrap_or_default().into_os_string().into_vec();
    match fact {
        Fact::ThreadName => procfs::name(pid).into(),
        Fact::State => number(state as u8),
        Fact::Status => threads::status(state).into(),
        Fact::Holder | Fact::Deadlocked => number(0),
        Fact::Lock | Fact::HolderName => Vec::new(),
        Fact::WorkingFolder => link("cwd"),
        Fact::RootFolder => link("root"),
        Fact::CommandLine => procfs::command_line(pid),
        _ => Descriptors::default().fact((pid, pid), fact, descriptor, None),
    }
}

/// A fact about the thread `id` of `space`, whose state has this letter.
pub fn of_thread(space: &mut Space, id: ThreadId, fact: Fact, descriptor: u32, state: char) -> Vec<u8> {
    if fact.concerns_descriptor() {
        let is_kept = space.syscalls.sees_descriptors_change() && id.pid == space.pid;
        let Inspector { table: pages, descriptors, may_have_ring, .. } = &mut space.inspector;
        let table = table(pages).filter(|_| is_kept);
        if let Some(table) = table.filter(|_| std::mem::take(may_have_ring) && descriptors::has_ring(id.tid)) {
            table.give_up_descriptors();
        }
        return descriptors.fact((id.pid, id.tid), fact, descriptor, table);
    } else if fact == Fact::ThreadName {
        return name_of(space, id).text;
    }
    let (modules, memory) = (space.shared_modules(), crate::os::memory::Memory(id.tid));
    let reader = Reader::new(&memory);
    let mut threads = space.inspector.threads.call(&modules, (space.pid, &space.threads), &reader);
    let found = match fact {
        Fact::Status => threads.status(id.tid).filter(|_| state != 'T').map(Vec::from),
        Fact::Lock => threads.lock(id.tid).map(|lock| lock.name.into()),
        Fact::Holder => threads.holder(id.tid).map(number),
        Fact::HolderName => threads.holder_name(id.tid).map(Vec::from),
        Fact::Deadlocked => Some(number(u8::from(threads.is_deadlocked(id.tid)))),
        _ => None,
    };
    found.unwrap_or_else(|| of_untraced(id.tid, fact, descriptor, state))
}

/// The name of the thread `id` of `space`. If it may be kept, it is left in the table too.
pub fn name_of(space: &mut Space, id: ThreadId) -> ThreadName {
    let (modules, memory) = (space.shared_modules(), crate::os::memory::Memory(id.tid));
    let (reader, Inspector { table: pages, threads, .. }) = (Reader::new(&memory), &mut space.inspector);
    let mut threads = threads.call(&modules, (space.pid, &space.threads), &reader);
    let (name, is_settled) = threads.name(id.tid);
    let epoch = space.span.as_ref().map(|span| span.header().epoch.load(Relaxed));
    if let Some((table, epoch)) = table(pages).zip(epoch).filter(|_| is_settled) {
        let (cell, key) = (table.thread(id.tid as u32), facts::key(id.pid as u32, id.tid as u32));
        match name.as_ref().map(|(name, evidence)| (name, guard_words(evidence, &reader))) {
            Some((name, Some(guard))) => {
                cell.fill(key, facts::GUARDED, &guard, &[(Fact::ThreadName, name.clone().into())])
            }
            Some(_) => cell.forget(key),
            None => cell.fill(key, facts::period(epoch), &[], &[]),
        }
    }
    match name {
        Some((name, evidence)) => ThreadName::of_runtime(name, evidence, &reader),
        None if threads.has_just_lost_name(id.tid) => ThreadName::of_kernel(id.tid, Origin::Unreadable),
        None => ThreadName::of_kernel(id.tid, Origin::Kernel { may_be_named: threads.may_give_names() }),
    }
}

/// Looks again at a few of the descriptors that a process remembers, for the changes that it has not made itself.
pub fn review(space: &mut Space) {
    let Inspector { table: pages, descriptors, .. } = &mut space.inspector;
    if let Some((table, &tid)) = table(pages).zip(space.threads.first()) {
        descriptors.review((space.pid, tid), table);
    }
}
