//! The `-c` commands: forking them, letting them start, and ending them.

use super::commands::Result;
use super::{Helper, Phase};
use crate::procfs::Stat;
use crate::runtime;
use crate::tracer::launch::Launch;
use crate::tracer::{Engine, Error};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, setpgid, setsid};
use std::ffi::OsString;

impl Helper {
    pub(super) fn spawn(&mut self, arguments: &[OsString]) -> Result<i32> {
        let launch = Launch::fork(arguments, self.inheritance, &self.config)?;
        let pid = launch.pid;
        if let Err(error @ crate::elf::Error::Is32Bit { .. }) = crate::elf::Elf::open(&launch.program) {
            return Err(Error(error.to_string()));
        }
        self.seize(pid, Some(pid), pid)?;
        self.launches.push(launch);
        self.processes.entry(pid).and_modify(|process| process.started = false);
        self.name(pid);
        self.reconcile_all().map(|()| pid)
    }

    /// Leaves the front's process group, once the commands have been forked in it.
    ///
    /// With commands there, it leaves the session too. A parent in another group of the same session would tie a
    /// service's group to job control, and the kernel would hang that group up as the tie ended, if a member was stopped.
    pub(super) fn leave_job_control(&self) {
        let own = Pid::from_raw(0);
        let _ = if self.launches.is_empty() { setpgid(own, own) } else { setsid().map(drop) };
    }

    pub(super) fn release_commands(&mut self) {
        if self.config.engine != Engine::Breakpoint {
            self.plans.work_ahead();
        }
        let descriptions = &self.script.descriptions;
        for launch in self.launches.iter_mut().filter(|launch| !launch.is_released() && self.phase == Phase::Running) {
            let enables = |(provider, name): (&str, &str)| {
                descriptions.iter().any(|(description, _)| description.could_match(provider, launch.pid, name))
            };
            let environment = |script: &runtime::Script| runtime::environment(script, &|name| std::env::var_os(name));
            let mut settings = Vec::new();
            for setting in self.script.for_runtime(launch.pid, &enables, environment) {
                settings.push((setting.variable.into(), setting.value));
                setting.notice.into_iter().for_each(|notice| self.outbox.notice(notice));
            }
            launch.release(&settings);
        }
    }

    /// Ends tracing, and with it the commands: each, and those of its descendants that Ctrl-C would reach.
    pub(super) fn stop(&mut self) {
        self.set_phase(Phase::Ending);
        let group = |pid| Stat::of(pid).map(|stat| stat.group);
        for launch in &self.launches {
            let its_group = group(launch.pid);
            let family =
                self.processes.iter().filter(|(pid, process)| process.root == launch.pid && group(**pid) == its_group);
            family.for_each(|(&pid, _)| _ = kill(Pid::from_raw(pid), Signal::SIGKILL));
        }
    }
}
