//! Firing the `profile` probes in a thread that has been interrupted for them.

use std::time::Duration;

use super::owners::Owners;
use crate::arch::abi::{General, PC};
use crate::arch::agent::AGENT;
use crate::os::memory::Memory;
use crate::probe::Trigger;
use crate::tracer::firing::Context;
use crate::tracer::space::Space;
use crate::tracer::tracees::Stop;

/// The registers as the program's own code has them. There are none in the middle of a hook, or in a new thread that
/// has only waited for a CPU.
fn program_registers(space: &Space, stop: &Stop) -> Option<General> {
    if stop.registers.syscall_result() == 0 && stop.registers.clone_flags(Memory(stop.tid)).is_some() {
        return None;
    }
    let mut general = stop.registers.general();
    if space.is_ours(general[PC]) {
        match AGENT.interrupted_hook(space.span.as_ref()?.base, &stop.registers, Memory(stop.tid)) {
            Some((saved, hook)) => (general, general[PC]) = (saved, space.hooks.get(&hook)?.0),
            None => general[PC] = space.original(general[PC])?,
        }
    }
    Some(general)
}

pub fn take_samples(owners: &mut Owners, stop: &Stop) {
    let due = owners.sampler.take_due(stop.tid);
    let tracee = due.first().and_then(|_| owners.tracees.get(stop.tid));
    let Some(general) = tracee.and_then(|tracee| program_registers(tracee.space, stop)) else { return };
    for period in due {
        owners.sampler.account(stop.tid, period);
        let trigger = Trigger::Profile(Duration::from_nanos(period));
        owners.services().fire_event(stop.tid, trigger, &general, Context::given(&[general[PC]]));
    }
}
