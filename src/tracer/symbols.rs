//! Naming stacks and addresses for firings, and telling the front of each name once.

use super::ids::ThreadId;
use super::outbox::Outbox;
use super::space::Space;
use super::tracees::Tracees;
use crate::agent::layout::question;
use crate::arch::abi::General;
use crate::events::{Event, Frame};
use crate::os::memory::Memory;
use crate::procfs;
use crate::stack::{self, Detail, Interned, Interner, Question, Remains, Walker};
use crate::vm::Request;

/// How many processes, besides the first one named, have their modules kept after they have gone.
const MAX_REMEMBERED: usize = 256;

const NO_THREAD: &str = "a stack is empty in `BEGIN`, `END` and `tick`, which fire in no thread of a target; for the stack \
                         of every thread, use `wall-once` or `wall-N`";

/// Tells the front of a stack that is new, and gives its id.
fn announce(outbox: &mut Outbox, Interned { id, new }: Interned) -> u64 {
    new.into_iter().for_each(|frames| outbox.event(Event::Stack { id, frames }));
    id
}

#[derive(Default)]
pub struct Symbols {
    interner: Interner,
    /// The walker of the first process named, once that has gone or been let go, and what is left of the others.
    first: Option<Walker>,
    others: Vec<Remains>,
}

impl Symbols {
    /// Keeps what is still needed of a space whose last thread is exiting, or is about to be let go.
    pub fn inherit(&mut self, tracees: &Tracees, mut space: Space) {
        let is_first = Some(space.pid) == tracees.first_named();
        let has_room = self.others.len() < MAX_REMEMBERED;
        if !is_first && !has_room || !tracees.is_started(space.pid) {
            return;
        }
        // A script that has no sites never has the modules looked at, and a first thread that has exited shows none.
        let threads = if space.modules().next().is_none() { procfs::threads(space.pid) } else { Vec::new() };
        if let Some(tid) = threads.into_iter().find(|&tid| !procfs::has_ended(tid)) {
            space.walker.take_last_look(tid, &Memory(tid));
        }
        space.walker.use_cache(None);
        let other = if is_first { self.first.replace(space.walker) } else { Some(space.walker) };
        self.others.extend(other.filter(|_| has_room).map(Walker::retire));
    }

    /// The name of an address that comes with no process. It is looked for in the first process named, and then in the
    /// others, provided that they agree.
    pub fn symbolize(&mut self, tracees: &mut Tracees, address: u64, detail: Detail) -> Frame {
        let (pid, unnamed) = (tracees.first_named(), Frame::Address(address));
        let name_in = |space: &mut Space| space.walker.symbol(&Memory(space.pid), address, detail);
        let live = tracees.spaces_mut().find(|(_, space)| Some(space.pid) == pid).map(|(_, space)| name_in(space));
        let first = live.or_else(|| Some(self.first.as_mut()?.symbol(&Memory(pid?), address, detail)));
        first.filter(|name| *name != unnamed).unwrap_or_else(|| {
            let live = tracees.spaces_mut().map(|(_, space)| name_in(space));
            let gone = self.others.iter_mut().map(|remains| remains.symbol(address, detail));
            let mut names = live.chain(gone).filter(|name| *name != unnamed);
            names.next().filter(|name| names.all(|other| other == *name)).unwrap_or(Frame::Address(address))
        })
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
        let walked = stack::Thread { tid, registers: *registers, known: u32::MAX, memory: &Memory(tid) };
        let walker = thread.and_then(|thread| tracees.space_mut(thread.space)).map(|space| &mut space.walker);
        let interned = match (walker, question(request)?) {
            (Some(walker), question) => walker.answer(question, &walked, from_agent, &mut self.interner),
            (None, Question::Caller | Question::Depth) => return Some(0),
            (None, Question::Stack { .. }) => {
                outbox.notice(NO_THREAD.into());
                self.interner.intern(&[])
            }
            (None, Question::Symbol { address, detail }) => {
                let frame = self.symbolize(tracees, address, detail);
                self.interner.intern(&[frame])
            }
        };
        Some(announce(outbox, interned))
    }

    /// Answers a request about the stack of a thread that is not waiting for the helper.
    pub fn walk(
        &mut self,
        outbox: &mut Outbox,
        walker: &mut Walker,
        thread: &stack::Thread,
        request: Request,
    ) -> Option<u64> {
        Some(announce(outbox, walker.answer(question(request)?, thread, false, &mut self.interner)))
    }
}
