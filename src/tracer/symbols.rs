//! Naming stacks and addresses for firings, and telling the front of each name once.

use super::ids::ThreadId;
use super::outbox::Outbox;
use super::space::Space;
use super::tracees::Tracees;
use crate::agent::layout::question;
use crate::arch::abi::General;
use crate::events::{Event, Frame};
use crate::os::memory::Memory;
use crate::stack::{self, Detail, Interned, Interner, Question, Walker};
use crate::vm::Request;

#[derive(Default)]
pub struct Symbols {
    interner: Interner,
    /// The walker of the first process named, which is kept after that has gone.
    last_walker: Option<Walker>,
}

impl Symbols {
    /// Keeps what is still needed of a space that has gone.
    pub fn inherit(&mut self, tracees: &Tracees, space: Space) {
        if Some(space.pid) == tracees.first_named() {
            self.last_walker = Some(space.walker);
        }
    }

    /// The name of an address in the first process named.
    pub fn symbolize(&mut self, tracees: &mut Tracees, address: u64, detail: Detail) -> Frame {
        let pid = tracees.first_named().unwrap_or(0);
        let live = tracees.spaces_mut().find(|(_, space)| space.pid == pid).map(|(_, space)| &mut space.walker);
        let walker = live.or(self.last_walker.as_mut());
        walker.map_or(Frame::Address(address), |walker| walker.symbol(&Memory(pid), address, detail))
    }

    /// Answers a request about a stack or an address, for a waiting thread with these registers or for no thread.
    /// Gives `None` for a request of any other kind.
    pub fn answer(
        &mut self,
        (tracees, outbox): (&mut Tracees, &mut Outbox),
        thread: Option<ThreadId>,
        registers: &General,
        (request, from_agent): (Request, bool),
    ) -> Option<u64> {
        let tid = thread.map_or(0, |thread| thread.tid);
        let walked = stack::Thread { tid, registers: *registers, memory: &Memory(tid) };
        let walker = thread.and_then(|thread| tracees.space_mut(thread.space)).map(|space| &mut space.walker);
        let Interned { id, new } = match (walker, question(request)?) {
            (Some(walker), question) => walker.answer(question, &walked, from_agent, &mut self.interner),
            (None, Question::Caller | Question::Depth) => return Some(0),
            (None, Question::Stack { .. }) => self.interner.intern(&[]),
            (None, Question::Symbol { address, detail }) => {
                let frame = self.symbolize(tracees, address, detail);
                self.interner.intern(&[frame])
            }
        };
        new.into_iter().for_each(|frames| outbox.event(Event::Stack { id, frames }));
        Some(id)
    }
}
