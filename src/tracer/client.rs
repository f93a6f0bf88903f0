//! The front's handle on the helper process.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::socket::{MsgFlags, send};
use nix::unistd::Pid;

use super::channel::{self, Command, Inbox, Message, Reply};
use super::{Config, Error, Match, TracedClause, helper};
use crate::events::{Event, Frame};
use crate::os::fork;

type Result<T> = std::result::Result<T, Error>;

fn helper_gone() -> Error {
    Error("rdtrace's helper process ended unexpectedly, so the results stop here; run rdtrace again".into())
}

/// Ends tracing from any thread.
#[derive(Clone)]
pub struct Stopper(Arc<Mutex<UnixStream>>);

impl Stopper {
    fn send(&self, command: &Command) -> Result<()> {
        let mut bytes = Vec::new();
        channel::encode(command, &mut bytes);
        let socket = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            match send(socket.as_raw_fd(), rest, MsgFlags::MSG_NOSIGNAL) {
                Ok(sent) => rest = &rest[sent..],
                Err(Errno::EINTR) => {}
                Err(_) => return Err(helper_gone()),
            }
        }
        Ok(())
    }

    /// Ends tracing in order, as `exit()` does: the session's `run` or `poll` then returns.
    pub fn stop(&self) {
        let _ = self.send(&Command::Stop);
    }

    /// Makes the session's current or next `poll` return early.
    pub fn wake(&self) {
        let _ = self.send(&Command::Wake);
    }
}

/// A helper process that holds ptrace on the front's behalf. Dropping it releases every target.
pub struct Tracer {
    helper: Pid,
    socket: UnixStream,
    sender: Stopper,
    inbox: Inbox,
    /// Events that arrived while a reply was awaited.
    events: VecDeque<Event>,
    /// The settings that the helper has.
    config: Config,
}

impl Tracer {
    pub fn start(config: Config) -> Result<Tracer> {
        super::logging::start().map_err(Error)?;
        let start = || -> std::io::Result<Tracer> {
            let (socket, other) = UnixStream::pair()?;
            let sender = Stopper(Arc::new(Mutex::new(socket.try_clone()?)));
            let helper = Pid::from_raw(fork::child(|| helper::main(config.clone(), other))?);
            log::debug!("the helper is process {helper}");
            Ok(Tracer { helper, socket, sender, inbox: Inbox::default(), events: VecDeque::new(), config })
        };
        start().map_err(|error| Error::cannot_start(&error))
    }

    fn receive(&mut self, timeout: Option<Duration>) -> Result<Option<Message>> {
        loop {
            if let Some(message) = self.inbox.take() {
                return Ok(Some(message));
            }
            let mut readable = [PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)];
            if ppoll(&mut readable, timeout.map(Into::into), None).unwrap_or(0) == 0 {
                return Ok(None);
            }
            match self.inbox.fill(&self.socket) {
                Ok(true) => {}
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                _ => return Err(helper_gone()),
            }
        }
    }

    fn call(&mut self, command: Command) -> Result<Reply> {
        self.sender.send(&command)?;
        loop {
            match self.receive(None)? {
                Some(Message::Reply(reply)) => {
                    return reply.inspect_err(|error| log::debug!("the helper refuses: {error}"));
                }
                Some(Message::Event(event)) => self.events.push_back(event),
                None => {}
            }
        }
    }

    fn pids(&mut self, command: Command) -> Result<Vec<i32>> {
        let Reply::Pids(pids) = self.call(command)? else { unreachable!("this command is answered with pids") };
        Ok(pids)
    }

    /// Replaces the settings, for the clauses enabled from now on.
    pub fn configure(&mut self, config: Config) -> Result<()> {
        if config != self.config {
            self.call(Command::Configure(config.clone()))?;
            self.config = config;
        }
        Ok(())
    }

    /// Gives all that the user's provider files say, for the clauses enabled from now on.
    pub fn declare(&mut self, signatures: Vec<crate::probe::catalogue::Signature>) -> Result<()> {
        self.call(Command::Declare(signatures)).map(drop)
    }

    /// Forks a command and holds it before its exec. Gives its pid.
    pub fn spawn(&mut self, arguments: &[OsString]) -> Result<i32> {
        Ok(self.pids(Command::Spawn(arguments.to_vec()))?[0])
    }

    /// Traces a running process and its descendants.
    pub fn attach(&mut self, pid: i32) -> Result<()> {
        self.call(Command::Attach(pid)).map(drop)
    }

    /// Releases a process and its descendants.
    pub fn detach(&mut self, pid: i32) -> Result<()> {
        self.call(Command::Detach(pid)).map(drop)
    }

    /// Enables all of `clauses`, or none if a description matches nothing and may not.
    pub fn enable(&mut self, clauses: Vec<TracedClause>) -> Result<Vec<Match>> {
        let reply = self.call(Command::Enable(clauses))?;
        let Reply::Matches(matches) = reply else { unreachable!("this command is answered with matches") };
        Ok(matches)
    }

    pub fn disable(&mut self, clauses: &[u32]) -> Result<()> {
        self.call(Command::Disable(clauses.to_vec())).map(drop)
    }

    /// Fires `BEGIN`, lets the other probes fire and starts the timers.
    pub fn go(&mut self) -> Result<()> {
        self.call(Command::Go).map(drop)
    }

    /// Lets the spawned commands run.
    pub fn start_commands(&mut self) -> Result<()> {
        self.call(Command::StartCommands).map(drop)
    }

    /// Asks for everything gathered so far, and [`Event::Synced`] after it.
    pub fn sync(&mut self) -> Result<()> {
        self.sender.send(&Command::Sync)
    }

    pub fn stopper(&self) -> Stopper {
        self.sender.clone()
    }

    /// The processes being traced.
    pub fn targets(&mut self) -> Result<Vec<i32>> {
        self.pids(Command::Targets)
    }

    /// The name of an address in the first process named.
    pub fn symbolize(&mut self, address: u64) -> Result<Frame> {
        let reply = self.call(Command::Symbolize(address))?;
        let Reply::Symbol(frame) = reply else { unreachable!("this command is answered with a symbol") };
        Ok(frame)
    }

    /// The next event; `None` if the time runs out or a signal comes first.
    pub fn next(&mut self, timeout: Option<Duration>) -> Result<Option<Event>> {
        if let Some(event) = self.events.pop_front() {
            return Ok(Some(event));
        }
        Ok(match self.receive(timeout)? {
            Some(Message::Event(event)) => Some(event),
            _ => None,
        })
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        self.sender.stop();
        let _ = self.socket.shutdown(Shutdown::Both);
        while nix::sys::wait::waitpid(self.helper, None) == Err(Errno::EINTR) {}
    }
}
