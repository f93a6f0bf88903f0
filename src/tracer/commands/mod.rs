//! The `-c` commands: forking them, letting them start, and ending them.

mod launch;

use std::ffi::OsString;
use std::path::Path;

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, setpgid, setsid};

use self::launch::{Inheritance, Launch};
use super::outbox::Outbox;
use super::script::Script;
use super::tracees::Tracees;
use super::{Config, Error};
use crate::elf::{self, Elf};
use crate::procfs::Stat;
use crate::runtime;

pub struct Commands {
    inheritance: Inheritance,
    launches: Vec<Launch>,
    /// The processes that are to be killed as tracing ends.
    condemned: Vec<i32>,
}

/// How a command has ended.
pub struct Ending {
    pub had_started: bool,
    /// Why its exec failed, if it did.
    pub failure: Option<String>,
}

impl Commands {
    /// Notes what commands are to inherit, and then blocks the helper's signals and lifts its limit on descriptors.
    pub fn new() -> nix::Result<Commands> {
        Ok(Commands { inheritance: Inheritance::set_aside()?, launches: Vec::new(), condemned: Vec::new() })
    }

    /// Forks a command, calls `meanwhile` and seizes it. It is held before its exec until [`Self::start`].
    pub fn spawn(
        &mut self,
        arguments: &[OsString],
        config: &Config,
        tracees: &mut Tracees,
        meanwhile: impl FnOnce(),
    ) -> Result<i32, Error> {
        let launch = Launch::fork(arguments, self.inheritance, config)?;
        let pid = launch.pid;
        meanwhile();
        if let Err(error @ elf::Error::Is32Bit { .. }) = Elf::open(&launch.program) {
            return Err(Error(error.to_string()));
        }
        tracees.attach_command(pid)?;
        self.launches.push(launch);
        Ok(pid)
    }

    /// The pid and the program of each command that has not been started.
    pub fn held(&self) -> impl Iterator<Item = (i32, &Path)> {
        self.launches.iter().filter(|launch| !launch.is_started()).map(|launch| (launch.pid, &*launch.program))
    }

    pub fn has(&self, pid: i32) -> bool {
        self.launches.iter().any(|launch| launch.pid == pid)
    }

    /// Leaves the front's process group, once the commands have been forked in it.
    ///
    /// With commands there, it leaves the session too. A parent in another group of the same session would tie a
    /// service's group to job control, and the kernel would hang that group up as the tie ended, if a member was stopped.
    pub fn leave_job_control(&self) {
        let own = Pid::from_raw(0);
        let _ = if self.launches.is_empty() { setpgid(own, own) } else { setsid().map(drop) };
    }

    /// Lets the held commands exec, each with the environment that its runtime needs for `script`.
    pub fn start(&mut self, script: &Script, outbox: &mut Outbox) {
        for launch in self.launches.iter_mut().filter(|launch| !launch.is_started()) {
            let enables = |(provider, name): (&str, &str)| {
                script.descriptions().iter().any(|(description, _)| description.could_match(provider, launch.pid, name))
            };
            let environment = |script: &runtime::Script| runtime::environment(script, &|name| std::env::var_os(name));
            let mut settings = Vec::<(OsString, OsString)>::new();
            for setting in script.for_runtime(launch.pid, &enables, environment) {
                settings.push((setting.variable.into(), setting.value));
                setting.notice.into_iter().for_each(|notice| outbox.notice(notice));
            }
            let earlier = |name: &str| settings.iter().find(|it| it.0 == name).map(|it| it.1.clone());
            let descriptions = Vec::from_iter(script.descriptions().iter().map(|(description, _)| description));
            let more =
                crate::probe::environment(&descriptions, &|name| earlier(name).or_else(|| std::env::var_os(name)));
            settings.extend(more.into_iter().map(|(name, value)| (name.into(), value)));
            launch.start(&settings);
        }
    }

    /// Forgets a process that has ended, if it was a command.
    pub fn remove(&mut self, pid: i32) -> Option<Ending> {
        let launch = self.launches.swap_remove(self.launches.iter().position(|launch| launch.pid == pid)?);
        Some(Ending { had_started: launch.is_started(), failure: launch.failure() })
    }

    /// Marks for [`Self::kill`] each command, and those of its descendants that Ctrl-C would reach.
    pub fn condemn(&mut self, tracees: &Tracees) {
        let group = |pid| Stat::of(pid).ok().map(|stat| stat.group);
        for launch in &self.launches {
            let its_group = group(launch.pid);
            let family =
                tracees.processes().filter(|&(pid, process)| process.root == launch.pid && group(pid) == its_group);
            self.condemned.extend(family.map(|(pid, _)| pid));
        }
    }

    pub fn kill(&mut self) {
        self.condemned.drain(..).for_each(|pid| _ = kill(Pid::from_raw(pid), Signal::SIGKILL));
    }
}
