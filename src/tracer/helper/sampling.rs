//! The `profile` probes: interrupting the threads that use a CPU, and firing in them.

use super::Helper;
use super::firing::Extra;
use super::stops::Stop;
use crate::arch::agent::IMAGE as AGENT;
use crate::arch::registers::{self, General, PC};
use crate::os::memory::Memory;
use crate::probe::Kind;
use crate::procfs::{self, Stat};
use std::time::Duration;

/// A thread that has used no CPU for this many periods is looked at only once in as many.
const IDLE_TURNS: u32 = 16;

impl Helper {
    /// Interrupts the threads that are on a CPU. One that only waits for a CPU looks the same, so each gets as many
    /// samples as there are periods in the CPU time that it uses.
    pub(super) fn request_samples(&mut self, period: u64, turn: u32) {
        let mut running = Vec::new();
        for thread in self.threads.values_mut() {
            let (tid, sampling) = (thread.tid, &mut thread.sampling);
            let skips_turn = sampling.idle >= IDLE_TURNS && !turn.wrapping_add(tid as u32).is_multiple_of(IDLE_TURNS);
            if skips_turn || self.processes.get(&thread.pid).is_none_or(|process| !process.started) {
                continue;
            }
            let used = procfs::cpu_time(tid);
            sampling.idle =
                if std::mem::replace(&mut sampling.used, used) == used { sampling.idle.saturating_add(1) } else { 0 };
            let accounted = sampling.accounted.entry(period).or_insert(used);
            *accounted = used.saturating_sub(period.saturating_mul(2 * u64::from(IDLE_TURNS))).max(*accounted);
            if used >= *accounted
                && !sampling.due.contains(&period)
                && Stat::of(tid).is_some_and(|stat| stat.state == 'R')
            {
                sampling.due.push(period);
                running.push(tid);
            }
        }
        running.into_iter().for_each(|tid| self.request_trap(tid));
    }

    /// The registers as the program's own code has them; `None` in the middle of a hook, and in a new thread that
    /// has only waited for a CPU.
    fn program_registers(&self, stop: &Stop) -> Option<General> {
        let space = &self.spaces[&self.threads[&stop.tid].space];
        if stop.registers.rax == 0 && registers::clone_flags(&stop.registers, Memory(stop.tid)).is_some() {
            return None;
        }
        let mut general = registers::general(&stop.registers);
        if space.is_ours(general[PC]) {
            match AGENT.interrupted_hook(space.span.as_ref()?.base, &stop.registers, Memory(stop.tid)) {
                Some((saved, hook)) => (general, general[PC]) = (saved, space.hooks.get(&hook)?.0),
                None => general[PC] = space.original(general[PC])?,
            }
        }
        Some(general)
    }

    /// Fires the `profile` probes for which a thread has been interrupted.
    pub(super) fn take_samples(&mut self, stop: &Stop) {
        let due =
            self.threads.get_mut(&stop.tid).map(|thread| std::mem::take(&mut thread.sampling.due)).unwrap_or_default();
        let Some(general) = due.first().and_then(|_| self.program_registers(stop)) else { return };
        for period in due {
            self.threads
                .entry(stop.tid)
                .and_modify(|thread| *thread.sampling.accounted.entry(period).or_default() += period);
            self.fire_builtin(
                stop.tid,
                Kind::Profile(Duration::from_nanos(period)),
                &general,
                Extra::Given(&[0, general[PC]]),
            );
        }
    }
}
