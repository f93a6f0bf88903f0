//! The helper's end of the socket. It never blocks on a front that has stopped reading.

use std::io::{ErrorKind, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use hashbrown::HashSet;

use super::Error;
use super::channel::{self, Command, Inbox, Message};
use crate::events::Event;
use crate::os::{MILLISECOND, now};

/// Past this many unsent bytes, records stay in the targets' buffers.
const FULL: usize = 8 << 20;
/// A front that has taken nothing for this long is not waited for.
const STALLED: u64 = 1000 * MILLISECOND;
const LONGEST_WAIT: u64 = 5000 * MILLISECOND;

pub struct Outbox {
    socket: UnixStream,
    inbox: Inbox,
    unsent: Vec<u8>,
    sent: usize,
    /// When the front last took something, or had nothing to take.
    progress: u64,
    said: HashSet<String>,
    /// The front has closed the socket, or died.
    closed: bool,
    /// Why tracing cannot give a right answer.
    failure: Option<String>,
    /// How many sites the user has been told will not fire.
    left_out: usize,
    /// The argument of `exit()`.
    exit: Option<i32>,
}

impl Outbox {
    pub fn new(socket: UnixStream) -> std::io::Result<Outbox> {
        socket.set_nonblocking(true)?;
        // Fewer wake-ups for a stream of records. The kernel may grant less.
        let _ = nix::sys::socket::setsockopt(&socket, nix::sys::socket::sockopt::SndBuf, &(4 << 20));
        Ok(Outbox {
            socket,
            inbox: Inbox::default(),
            unsent: Vec::new(),
            sent: 0,
            progress: 0,
            said: HashSet::new(),
            closed: false,
            failure: None,
            left_out: 0,
            exit: None,
        })
    }

    pub fn send(&mut self, message: &Message) {
        if self.is_empty() {
            self.progress = now();
        }
        if !self.closed {
            channel::encode(message, &mut self.unsent);
        }
    }

    pub fn event(&mut self, event: Event) {
        self.send(&Message::Event(event));
    }

    /// Tells the user, once.
    pub fn notice(&mut self, text: String) {
        if self.said.insert(text.clone()) {
            self.event(Event::Notice(text));
        }
    }

    /// Tells the user unless something was said under `key` before, as for another worker of the same server.
    pub fn notice_once(&mut self, key: String, text: impl FnOnce() -> String) {
        if self.said.insert(key) {
            self.event(Event::Notice(text()));
        }
    }

    /// As [`Self::notice_once`], for a number of `sites` that will not fire. They are counted again at the end.
    pub fn leave_out(&mut self, key: String, sites: usize, text: impl FnOnce() -> String) {
        self.left_out += if self.said.contains(&key) { 0 } else { sites };
        self.notice_once(key, text);
    }

    /// Notes why tracing must end. Of several reasons, the first is reported.
    pub fn fail(&mut self, why: String) {
        log::error!("{why}");
        self.failure.get_or_insert(why);
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// Turns a failure into the error of the command that caused it, so that tracing can go on.
    pub fn take_failure(&mut self) -> Result<(), Error> {
        self.failure.take().map_or(Ok(()), |why| Err(Error(why)))
    }

    /// Notes the status to end with. An earlier one stands, unless this one `overrides` it.
    pub fn set_exit(&mut self, status: i32, overrides: bool) {
        self.exit = self.exit.filter(|_| !overrides).or(Some(status));
    }

    /// Sends the last events.
    pub fn end(&mut self) {
        match self.left_out {
            0 => {}
            1 => self.notice("1 site was left out, as said above, so its firings are missing".into()),
            count => self.notice(format!("{count} sites were left out, as said above, so their firings are missing")),
        }
        self.failure.take().into_iter().for_each(|why| self.event(Event::Failed(why)));
        self.event(Event::Ended { exit: self.exit });
    }

    pub fn is_closed(&self) -> bool {
        self.closed
    }

    pub fn is_empty(&self) -> bool {
        self.unsent.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.unsent.len() - self.sent > FULL
    }

    /// Whether a firing that has waited for room `since` then should go on waiting.
    pub fn is_worth_waiting(&self, since: u64) -> bool {
        self.is_full() && now() < (self.progress + STALLED).min(since + LONGEST_WAIT)
    }

    /// Sends what the socket takes.
    pub fn flush(&mut self) {
        while self.sent < self.unsent.len() && !self.closed {
            match self.socket.write(&self.unsent[self.sent..]) {
                Ok(sent) => (self.sent, self.progress) = (self.sent + sent, now()),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(_) => self.closed = true,
            }
        }
        if self.closed {
            self.sent = self.unsent.len();
        }
        if self.sent >= self.unsent.len() / 2 {
            self.unsent.drain(..std::mem::take(&mut self.sent));
        }
    }

    /// The next command, if one has arrived.
    pub fn command(&mut self) -> Option<Command> {
        loop {
            if let Some(command) = self.inbox.take() {
                return Some(command);
            }
            match self.inbox.fill(&self.socket) {
                Ok(true) => continue,
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                _ => self.closed = true,
            }
            return None;
        }
    }
}

impl AsFd for Outbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
