//! The socket between the front and the helper: its messages and their framing.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Config, Error, Match, TracedClause};
use crate::events::{Event, Frame};

#[derive(Debug, Serialize, Deserialize)]
pub enum Command {
    Configure(Config),
    Declare(Vec<crate::probe::catalogue::Signature>),
    Spawn(Vec<OsString>),
    Attach(i32),
    Detach(i32),
    Enable(Vec<TracedClause>),
    Disable(Vec<u32>),
    Go,
    StartCommands,
    Targets,
    Symbolize(u64),
    /// Answered by an event, not a reply.
    Sync,
    /// Answered by an event, not a reply.
    Wake,
    /// Answered by an event, not a reply.
    Stop,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Done,
    Pids(Vec<i32>),
    Matches(Vec<Match>),
    Symbol(Frame),
}

#[derive(Serialize, Deserialize)]
pub enum Message {
    Event(Event),
    Reply(Result<Reply, Error>),
}

/// Appends `message` to `out`, behind its length.
pub fn encode(message: &impl Serialize, out: &mut Vec<u8>) {
    let start = out.len();
    out.extend([0; 8]);
    postcard::to_io(message, &mut *out).expect("a message is plain data");
    let length = (out.len() - start - 8) as u64;
    out[start..start + 8].copy_from_slice(&length.to_ne_bytes());
}

/// Answers each command with `error` until the front goes, for a helper that could not start.
pub fn refuse_commands(mut socket: &UnixStream, error: &Error) {
    let (mut inbox, mut reply) = (Inbox::default(), Vec::new());
    encode(&Message::Reply(Err(error.clone())), &mut reply);
    let _ = socket.set_nonblocking(false);
    while inbox.fill(socket).is_ok_and(|more| more) {
        while inbox.take::<Command>().is_some() {
            let _ = socket.write_all(&reply);
        }
    }
}

/// Bytes received and not yet decoded.
#[derive(Default)]
pub struct Inbox {
    /// Zeroed once, and reused; the bytes held are `start..end`.
    buffer: Vec<u8>,
    start: usize,
    end: usize,
}

impl Inbox {
    /// Reads once. Returns false at the end of the stream.
    pub fn fill(&mut self, mut source: impl Read) -> io::Result<bool> {
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        if self.end == self.buffer.len() {
            self.buffer.resize((2 * self.end).max(16 << 10), 0);
        }
        let read = source.read(&mut self.buffer[self.end..])?;
        self.end += read;
        Ok(read > 0)
    }

    /// The next message, if all of it has arrived.
    pub fn take<T: DeserializeOwned>(&mut self) -> Option<T> {
        let (length, rest) = self.buffer[self.start..self.end].split_first_chunk()?;
        let body = rest.get(..u64::from_ne_bytes(*length) as usize)?;
        self.start += 8 + body.len();
        Some(postcard::from_bytes(body).expect("both ends are one program"))
    }
}
