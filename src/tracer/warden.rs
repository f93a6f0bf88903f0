//! Ending on time the waits that a release has had to start again.
//!
//! Most waits take their timeout as an argument, which a release shortens to what is left of it. A socket's timeout belongs
//! to the socket, and other threads and processes may depend on it. So the helper leaves a *warden* behind for such waits:
//! a process that sleeps until a wait's time is up, and only then stops its thread for a moment to make the call time out.
//! It traces nothing meanwhile, and exits once none of its waits is under way.

use std::time::Duration;

use super::ids::ThreadId;
use super::thread::{Overlong, Waiting};
use crate::os::ptrace::{self, Cause, Report};
use crate::os::{MILLISECOND, fork, now};

/// How often the warden looks whether its waits have ended by themselves.
const LOOKS: u64 = 500 * MILLISECOND;

pub fn leave(waits: Vec<Overlong>) {
    if !waits.is_empty() {
        let _ = fork::child(|| watch(waits)).inspect_err(|error| log::warn!("no warden: {error}"));
    }
}

fn watch(mut waits: Vec<Overlong>) -> i32 {
    fork::hold_nothing_open();
    loop {
        waits.retain(Overlong::may_be_under_way);
        let due = Vec::from_iter(waits.extract_if(.., |wait| wait.deadline <= now()));
        waits.extend(due.into_iter().filter_map(end));
        let Some(next) = waits.iter().map(|wait| wait.deadline).min() else { return 0 };
        std::thread::sleep(Duration::from_nanos(next.saturating_sub(now()).min(LOOKS)));
    }
}

/// Makes a wait time out. If its thread turns out to be in a later one, this stop starts that again, and gives it.
fn end(wait: Overlong) -> Option<Overlong> {
    let (id @ ThreadId { tid, pid, .. }, mut waiting) = (wait.id, Waiting::default());
    waiting.observe(tid);
    ptrace::seize_alone(tid).ok()?;
    ptrace::interrupt(tid);
    let Report::Stopped(thread, cause) = ptrace::await_thread(tid)? else {
        ptrace::reap(tid);
        return None;
    };
    let later =
        thread.registers().ok().filter(|_| cause != Cause::Trap { group_stop: true }).and_then(|mut registers| {
            waiting.deadline = Some(wait.deadline).filter(|_| registers.is_marked());
            waiting.resume_wait(&mut registers, pid, tid);
            let later = waiting.hand_back(&mut registers, id);
            thread.set_registers(&registers).ok().and(later)
        });
    thread.detach(if let Cause::Signal(signal) = cause { signal } else { 0 });
    later
}
