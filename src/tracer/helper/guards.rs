//! The calls that the hooks around a `syscall` instruction make for the helper's own sake.
//!
//! Each function gives its answer, or `None` while the thread must wait on for it.

use std::io;

use super::owners::Owners;
use crate::arch::abi::{General, SP};
use crate::arch::calls::{ARGUMENTS, CLONE_UNTRACED, RuleChange, rule_change};
use crate::arch::registers::{Registers, SLOT_REGISTER_OBJECTION};
use crate::arch::{seccomp, shadow_stack};
use crate::os::memory::Memory;
use crate::procfs::{self, Fields};
use crate::tracer::ids::{SpaceId, ThreadId};
use crate::tracer::tracees::{Purpose, Tracees};

/// Whether a thread that has called may go on. During a halt of its space it must not run before the change is made,
/// so its answer waits until it is certain to stop as soon as it has it.
pub fn may_go_on(tracees: &Tracees, id: ThreadId) -> bool {
    !tracees.is_halting(id.space) || tracees.thread(id.tid).is_some_and(|thread| thread.hold.is_leaving())
}

/// The space of the traced thread that `caller` knows as `tid`, or with 0 its own.
fn space_of(tracees: &Tracees, caller: ThreadId, tid: i32) -> Option<SpaceId> {
    let namespace = procfs::namespace(caller.tid, "pid");
    let is_it = |id: &ThreadId| procfs::own_id(id.tid) == Some(tid) && procfs::namespace(id.tid, "pid") == namespace;
    let mut likeliest_first = tracees.thread(tid).into_iter().chain(tracees.threads()).map(|thread| thread.id);
    if tid == 0 { Some(caller.space) } else { likeliest_first.find(is_it).map(|id| id.space) }
}

/// Lets a process go before it does what tracing would break.
pub fn let_go(Owners { tracees, commands, enabling, outbox, .. }: &mut Owners, id: SpaceId, why: &str) {
    let Some(pid) = tracees.space(id).map(|space| space.pid) else { return };
    let notice = || format!("{} is no longer traced: {why}", procfs::describe(pid));
    outbox.notice_once(format!("{why} {}", procfs::name(pid)), notice);
    enabling.shun(pid);
    // Only a command's end is reported without ptrace.
    if !commands.has(pid) {
        tracees.unname(pid);
    }
    tracees.halt(id, Purpose::Release);
}

/// The address space that the thread's process would have if it were let go, and how much more it has now.
fn address_space(tracees: &Tracees, id: ThreadId, status: &Fields) -> Option<(u64, u64)> {
    let added = tracees.space(id.space)?.span.as_ref()?.further_bytes();
    Some(((status.get::<u64>("VmSize")? * 1024).saturating_sub(added), added))
}

/// Whether `mlockall` would fail, and only because of what tracing has mapped. The kernel counts every mapping.
fn would_spoil_lock(tracees: &Tracees, id: ThreadId) -> Option<bool> {
    const CAP_IPC_LOCK: u64 = 1 << 14;
    let status = Fields::status(id.tid).ok().filter(|status| status.mask("CapEff") & CAP_IPC_LOCK == 0)?;
    let (own, added) = address_space(tracees, id, &status)?;
    Some((own..own + added).contains(&procfs::limit(id.tid, "Max locked memory").ok()??))
}

/// Whether tracing has mapped more than a quarter of the room that `limit` would leave the program.
fn would_crowd(tracees: &Tracees, id: ThreadId, limit: u64) -> Option<bool> {
    let (own, added) = address_space(tracees, id, &Fields::status(id.tid).ok()?)?;
    Some(added > limit.saturating_sub(own) / 4)
}

fn give_up_jumps(owners: &mut Owners, id: SpaceId, why: &'static str) {
    owners.tracees.space_mut(id).into_iter().for_each(|space| space.bar(&io::Error::other(why)));
    owners.enabler().reconcile(id);
}

/// Whether a thread that has called is certain to stop as soon as it has its answer. If not, that is asked for.
pub fn will_stop(tracees: &mut Tracees, tid: i32) -> bool {
    let Some(hold) = tracees.thread(tid).map(|thread| &thread.hold) else { return true };
    let is_leaving = hold.is_leaving();
    if !hold.is_wanted() {
        tracees.request_trap(tid);
    }
    is_leaving
}

/// Prepares for a call that changes the rules, or that `is_followed` to its return. The answer is the first argument
/// that the call is to be made with.
pub fn before_call(owners: &mut Owners, id: ThreadId, general: &General, is_followed: bool) -> Option<u64> {
    if let Some(tracee) = owners.tracees.get(id.tid).filter(|_| is_followed) {
        tracee.thread.followed_call = Some(general[SP]);
        will_stop(&mut owners.tracees, id.tid).then_some(())?;
    }
    let (memory, first) = (Memory(id.tid), general[usize::from(ARGUMENTS[0])]);
    let change = rule_change(general.first_chunk()?, |address| memory.word(address));
    if let Some(space) = owners.tracees.space(id.space).filter(|_| change == Some(RuleChange::Filter)) {
        space.inspector.allow_asking_kernel(false);
        owners.tracees.await_firings(id.space);
        owners.sampler.suspend_pulses(&mut owners.tracees, id);
    }
    match change {
        Some(RuleChange::Filter) if seccomp::is_installing_obstacle(general, memory) => {
            give_up_jumps(owners, id.space, seccomp::OBJECTION);
        }
        Some(RuleChange::SlotRegister) => give_up_jumps(owners, id.space, SLOT_REGISTER_OBJECTION),
        Some(RuleChange::ShadowStack) => let_go(owners, id.space, shadow_stack::OBJECTION),
        // The child would run its parent's patches with its parent's slot. A program asks for this so that the child
        // can trace it, and that is seen to when it comes.
        Some(RuleChange::UntracedChild(None)) => return Some(first & !CLONE_UNTRACED),
        Some(RuleChange::UntracedChild(Some(address))) => {
            memory.word(address).inspect(|flags| _ = memory.write(address, &(flags & !CLONE_UNTRACED).to_ne_bytes()));
        }
        Some(RuleChange::Trace(tid)) => {
            if let Some(space) = space_of(&owners.tracees, id, tid) {
                let_go(
                    owners,
                    space,
                    "a debugger or a sanitizer's leak check is taking it over, and it can have one tracer",
                );
                (space == id.space).then_some(())?;
            }
        }
        Some(RuleChange::LockMemory) if would_spoil_lock(&owners.tracees, id) == Some(true) => {
            let_go(
                owners,
                id.space,
                "it is locking its memory, and with rdtrace's that is more than `ulimit -l` allows",
            );
        }
        Some(RuleChange::LimitAddresses(limit)) if would_crowd(&owners.tracees, id, limit) == Some(true) => {
            let_go(
                owners,
                id.space,
                "it is limiting its address space, and rdtrace's memory would take too much of that",
            );
        }
        Some(RuleChange::Filter | RuleChange::LockMemory | RuleChange::LimitAddresses(_)) | None => {}
    }
    may_go_on(&owners.tracees, id).then_some(first)
}

/// Decides about call `number`, which has just failed with EINTR. The answer is whether it is going to run again.
pub fn after_eintr(owners: &mut Owners, id: ThreadId, general: &General, number: Option<u32>) -> Option<bool> {
    let Some(tracee) = owners.tracees.get(id.tid) else { return Some(false) };
    let thread = tracee.thread;
    if !thread.waiting.is_to_run_again() {
        let has_slept = thread.shared_slot().is_some_and(|slot| slot.sleeps_on_call());
        let registers = Registers::after_syscall(general, number.map_or(-1, i64::from));
        if !thread.waiting.take_back_eintr(registers, id, has_slept) {
            return Some(false);
        }
        log::debug!("a wait of thread {} was cut short with no handler, and is run again", id.tid);
    }
    will_stop(&mut owners.tracees, id.tid).then_some(true)
}
