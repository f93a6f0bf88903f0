//! Starting a `-c` command, held before its exec.
//!
//! The helper forks it, since Yama lets a process trace only its descendants. It stays in the front's process group,
//! so it keeps the terminal, unless the front needs that for a prompt.

use std::ffi::{CString, OsString};
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{Pid, dup2_stderr, dup2_stdin, dup2_stdout, execvpe, getpgrp, setpgid, setsid};

use crate::os::fork;
use crate::tracer::{Config, Error};

/// What the helper changes for itself and a command must find as the user had it.
#[derive(Clone, Copy)]
pub struct Inheritance {
    mask: SigSet,
    descriptors: (u64, u64),
    group: Pid,
}

impl Inheritance {
    /// Notes the present state, then blocks every signal and lifts the limit on descriptors.
    pub fn set_aside() -> nix::Result<Inheritance> {
        let mask = SigSet::all().thread_swap_mask(nix::sys::signal::SigmaskHow::SIG_SETMASK)?;
        let descriptors = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, descriptors.1, descriptors.1)?;
        Ok(Inheritance { mask, descriptors, group: getpgrp() })
    }

    fn restore(&self, config: &Config) -> nix::Result<()> {
        let errno = |error: std::io::Error| Errno::from_raw(error.raw_os_error().unwrap_or_default());
        // Before `setsid`, after which a terminal that is opened becomes the controlling one.
        if let Some(path) = &config.command_output {
            let output = File::options().create(true).append(true).open(path).map_err(errno)?;
            dup2_stdout(&output).and_then(|()| dup2_stderr(&output))?;
        }
        if config.background {
            dup2_stdin(File::open("/dev/null").map_err(errno)?)?;
            // Ctrl-C may have been pressed while it was held in the front's group.
            setsid().map(|_| fork::discard_pending(Signal::SIGINT))?;
        } else if getpgrp() != self.group {
            // The helper may have left the front's session by now, and a command must not share the helper's group.
            let own = Pid::from_raw(0);
            setpgid(own, self.group).or_else(|_| setpgid(own, own))?;
        }
        setrlimit(Resource::RLIMIT_NOFILE, self.descriptors.0, self.descriptors.1)?;
        // The front's handlers last until the exec, and Rust's runtime ignores SIGPIPE.
        for signal in [Signal::SIGPIPE, Signal::SIGINT, Signal::SIGTERM, Signal::SIGWINCH] {
            if signal == Signal::SIGPIPE || fork::is_handled(signal) {
                fork::restore_default_action(signal);
            }
        }
        self.mask.thread_set_mask()
    }
}

/// A command that has been forked and has not yet done its exec.
pub struct Launch {
    pub pid: i32,
    pub program: PathBuf,
    socket: UnixStream,
    started: bool,
}

type Settings = Vec<(OsString, OsString)>;

fn exec(
    program: &CString,
    arguments: &[CString],
    mut socket: UnixStream,
    inheritance: Inheritance,
    config: &Config,
) -> Option<Errno> {
    fork::close_private_descriptors(socket.as_raw_fd());
    let mut bytes = Vec::new();
    socket.read_to_end(&mut bytes).ok()?;
    let settings: Settings = postcard::from_bytes(&bytes).ok()?;
    let inherited = std::env::vars_os().filter(|(name, _)| settings.iter().all(|(set, _)| set != name));
    let entry =
        |(name, value): (OsString, OsString)| CString::new([name.into_vec(), value.into_vec()].join(&b'=')).ok();
    let environment: Vec<CString> = inherited.chain(settings.iter().cloned()).filter_map(entry).collect();
    let Err(error) = inheritance.restore(config).and_then(|()| execvpe(program, arguments, &environment));
    socket.write_all(&(error as i32).to_ne_bytes()).ok()?;
    Some(error)
}

impl Launch {
    pub fn fork(arguments: &[OsString], inheritance: Inheritance, config: &Config) -> Result<Launch, Error> {
        let name = arguments.first().ok_or_else(|| Error("the command is empty; name a program to run".into()))?;
        let failure = |cause: &dyn std::fmt::Display| Error(format!("failed to execute {name:?}: {cause}"));
        let program = crate::elf::find_program(name).map_err(|error| failure(&error))?;
        let behind_linker = crate::elf::program_behind_linker(arguments).map(PathBuf::from);
        let arguments: Result<Vec<_>, _> = arguments.iter().map(|argument| CString::new(argument.as_bytes())).collect();
        let arguments = arguments.map_err(|error| failure(&error))?;
        let path = CString::new(program.as_os_str().as_bytes()).map_err(|error| failure(&error))?;
        let (socket, other) = UnixStream::pair().map_err(|error| failure(&error))?;
        let pid = fork::child(move || exec(&path, &arguments, other, inheritance, config).map_or(0, |_| 127));
        Ok(Launch {
            pid: pid.map_err(|error| failure(&error))?,
            program: behind_linker.unwrap_or(program),
            socket,
            started: false,
        })
    }

    /// Lets the command exec, with `settings` added to its environment.
    pub fn start(&mut self, settings: &Settings) {
        if !std::mem::replace(&mut self.started, true) {
            let _ = postcard::to_io(settings, &self.socket);
            let _ = self.socket.shutdown(std::net::Shutdown::Write);
        }
    }

    pub fn is_started(&self) -> bool {
        self.started
    }

    /// Why the exec failed, once the process has ended.
    pub fn failure(mut self) -> Option<String> {
        let mut error = [0; 4];
        self.socket.read_exact(&mut error).ok()?;
        let cause = Errno::from_raw(i32::from_ne_bytes(error)).desc();
        Some(format!("failed to execute {:?}: {cause}; check that it and its interpreter can be run", self.program))
    }
}
