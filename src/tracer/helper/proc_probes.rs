//! Firing the probes of the `proc` provider.

use super::owners::Owners;
use crate::probe::{Proc, Trigger};
use crate::tracer::firing::Context;
use crate::tracer::gathering::Source;
use crate::tracer::slot::SlotRef;
use crate::tracer::tracees::{Stop, Tracee};

pub fn fire(owners: &mut Owners, stop: &Stop, event: Proc, context: Context) {
    owners.services().fire_event(stop.tid, Trigger::Proc(event), &stop.registers.general(), context);
}

/// Fires the probes of a thread's start, if the thread is parked and about to run for the first time.
pub fn fire_start(owners: &mut Owners, tid: i32) {
    let Some(Tracee { thread, .. }) = owners.tracees.get(tid) else { return };
    if !thread.is_parked() || !std::mem::take(&mut thread.newborn) {
        return;
    }
    let events = (tid == thread.id.pid).then_some(Proc::Start).into_iter().chain([Proc::LwpStart]);
    let triggers = Vec::from_iter(events.map(Trigger::Proc).filter(|&trigger| owners.script.has(trigger)));
    let Some(registers) = triggers.first().and_then(|_| thread.registers()) else { return };
    for trigger in triggers {
        owners.services().fire_event(tid, trigger, &registers.general(), Context::given(&[]));
    }
}

/// ptrace sees a signal as it arrives, but the probe belongs to its sender: `pid` and `execname` are theirs.
pub fn fire_signal_send(owners: &mut Owners, stop: &Stop, signal: i32) {
    let (trigger, tracees) = (Trigger::Proc(Proc::SignalSend), &owners.tracees);
    let Some(id) = tracees.thread(stop.tid).map(|thread| thread.id).filter(|_| owners.script.has(trigger)) else {
        return;
    };
    let sender = stop.thread.signal().ok().and_then(|info| owners.departures.identify(tracees, info.sender?, id.pid));
    let structure = &tracees.process(id.pid).map(|process| process.identity.psinfo(stop.tid)).unwrap_or_default();
    let context = Context::Event { values: &[signal as u64], structure };
    let Some((sender, slot)) = sender.map(|sender| (sender, SlotRef::private())) else {
        return fire(owners, stop, Proc::SignalSend, context);
    };
    slot.assign(&sender, sender.pid);
    let source = Source { slot, thread: Some(id) };
    owners.services().fire_event_in(&source, trigger, &stop.registers.general(), context);
    owners.gatherer().empty(&source);
}
