//! The memory that one process shares with the helper, and its budget.
//!
//! Slots, variables, tables and rings are all blocks of one *pool*. The pool is a long, sparse memfd, of which only the
//! *chunks* that have been needed are mapped. The first chunk is the end of the span. The descriptor is closed by then,
//! so a further chunk is mapped by `mremap` from the last page of the one before. The helper injects that call when it
//! has a parked thread, and otherwise has it made by a thread that waits in the agent.
//!
//! A block is zeroed when it is taken, never when it is dropped. So dropping is harmless even if the target still uses it.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::mapping::Room;
use super::ranges::FreeRanges;
use crate::arch::abi::PAGE;
use crate::os::{MILLISECOND, now};
use crate::procfs;
use crate::tracer::pages::Pages;
use crate::vm::{BLOCK_ALIGNMENT, Block, Purpose, Shortage, Supply};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// The budget where memory is plentiful. With the agent, its tables and the slack of the pool, it comes to 64 MB.
const MOST_BUDGET: usize = 56 * MIB;
const LEAST_BUDGET: usize = 2 * MIB;
/// The pool takes at most this fraction of the memory that the machine, or the process's cgroup, has free.
const SHARE_OF_FREE: usize = 4;
/// A new chunk is half as large as all before it, within these bounds, unless one block needs more.
const CHUNK_BYTES: Range<usize> = 256 * KIB..4 * MIB;
/// Once this much has been freed, the pages of the free ranges are given back to the kernel.
const TRIM_BYTES: usize = 2 * MIB;
/// Larger blocks are zeroed by giving their pages back.
const MOST_WRITTEN_ZEROES: usize = 64 * KIB;
/// After a chunk has been refused, no other is tried for this long.
const REFUSAL_TIME: u64 = 100 * MILLISECOND;

struct Chunk {
    pages: Arc<Pages>,
    /// Where the pages start in the file, and in the target.
    offset: usize,
    address: u64,
    /// The offset in the file from which the chunk has never been used.
    fresh: usize,
}

impl Chunk {
    fn end(&self) -> usize {
        self.offset + self.pages.len()
    }

    fn within(&self, range: &Range<usize>) -> Range<usize> {
        range.start - self.offset..range.end - self.offset
    }
}

/// How a target is to map the next chunk: `mremap(anchor, 0, length, MREMAP_MAYMOVE)`.
#[derive(Clone, Copy)]
pub struct Errand {
    pub anchor: u64,
    pub length: u64,
    /// Whether the process locks its memory. The anchor must then be unlocked first, or the chunk would be locked too.
    pub unlocks: bool,
    /// The anchor's offset in the file.
    offset: usize,
}

/// How badly the pool wants memory back from the threads.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pressure {
    #[default]
    None,
    /// A busy thread has had to make do with a small table. Threads that have not fired lately should give theirs up.
    Mild,
    /// The budget is spent. Every thread that is not in a firing should give up what it can.
    Severe,
}

#[derive(Default)]
struct State {
    pid: i32,
    file_size: usize,
    chunks: Vec<Chunk>,
    free: FreeRanges,
    taken: usize,
    /// How many bytes have been freed since the last trim.
    freed: usize,
    budget: usize,
    most_budget: usize,
    /// What the user has allowed on top of the budget.
    allowance: usize,
    pressure: Pressure,
    /// What was taken after the threads last gave memory back, and when that was.
    relieved: (usize, u64),
    /// What was taken the last time that the threads had given back all they could.
    floor: usize,
    /// The chunk that is to be mapped next.
    wanted: Option<Errand>,
    /// The thread that is mapping a chunk.
    mapper: Option<(i32, Errand)>,
    refused_until: u64,
    mappings: Vec<Range<u64>>,
}

#[derive(Clone)]
pub struct Pool(Arc<Mutex<State>>);

/// Gives a block's range back when it is dropped.
struct Lease(Pool, Range<usize>);

impl Drop for Lease {
    fn drop(&mut self) {
        let state = &mut *self.0.state();
        (state.taken, state.freed) = (state.taken - self.1.len(), state.freed + self.1.len());
        state.free.add(self.1.clone());
    }
}

/// The length of a chunk with room for `bytes`. Its first page is the anchor, and the line after that keeps its ranges from
/// joining those before.
fn chunk_length(bytes: usize) -> usize {
    (bytes + PAGE as usize + BLOCK_ALIGNMENT).next_multiple_of(PAGE as usize)
}

impl State {
    fn chunk(&mut self, range: &Range<usize>) -> &mut Chunk {
        let index = self.chunks.partition_point(|chunk| chunk.end() < range.end);
        &mut self.chunks[index]
    }

    fn trim(&mut self) {
        self.freed = 0;
        for range in Vec::from_iter(self.free.iter().filter(|range| range.len() >= PAGE as usize)) {
            let chunk = self.chunk(&range);
            chunk.pages.clear(chunk.within(&(range.start..range.end.min(chunk.fresh).max(range.start))));
        }
    }

    fn allows(&mut self, bytes: usize, purpose: Purpose) -> bool {
        let budget = self.budget + self.allowance;
        let (fits, pressure) = match purpose {
            Purpose::Firing => (self.taken + bytes <= budget, Pressure::Severe),
            Purpose::Data { replacing } => (self.taken + bytes <= budget + replacing, Pressure::Severe),
            // Each takes a small part of what is left, so that many threads can share it.
            Purpose::Speed => (bytes <= (budget / 4 * 3).saturating_sub(self.taken) / 8, Pressure::Mild),
        };
        if !fits {
            self.pressure = self.pressure.max(pressure);
        }
        fits || purpose == Purpose::Firing
    }

    /// Sets the budget by the memory that is free now.
    fn review_budget(&mut self) {
        let share = procfs::memory::available(self.pid).map_or(MOST_BUDGET, |free| free as usize / SHARE_OF_FREE);
        self.budget = self.taken.saturating_add(share).clamp(LEAST_BUDGET, self.most_budget);
    }

    /// Plans a chunk with room for `bytes`.
    fn plan(&self, bytes: usize) -> io::Result<Errand> {
        let (last, page) = (&self.chunks[self.chunks.len() - 1], PAGE as usize);
        let ample = (last.end() / 2).clamp(CHUNK_BYTES.start, CHUNK_BYTES.end).max(bytes);
        let (room, offset) = (Room::of(self.pid)?, last.end() - page);
        let length = room.check(chunk_length(ample) as u64).or_else(|_| room.check(chunk_length(bytes) as u64))?;
        if offset + length as usize > self.file_size {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let anchor = last.address.wrapping_add((last.pages.len() - page) as u64);
        // A filter that came later has been checked only for the calls that the agent always needs.
        let unlocks = room.locks_memory && !room.has_seccomp;
        Ok(Errand { anchor, length, unlocks, offset })
    }

    fn want(&mut self, bytes: usize, purpose: Purpose) -> Shortage {
        if now() < self.refused_until {
            return Shortage::Refused;
        }
        if self.wanted.is_none_or(|wanted| self.mapper.is_none() && wanted.length < chunk_length(bytes) as u64) {
            // No budget could refuse this little.
            if self.taken + bytes > LEAST_BUDGET / 2 {
                self.review_budget();
            }
            if !self.allows(bytes, purpose) {
                return Shortage::Refused;
            }
            match self.plan(bytes) {
                Ok(errand) => self.wanted = Some(errand),
                Err(error) => {
                    log::debug!("the pool of {} cannot grow by {bytes} bytes: {error}", self.pid);
                    self.pressure = Pressure::Severe;
                    return Shortage::Refused;
                }
            }
        }
        Shortage::Unmapped
    }

    fn add_chunk(&mut self, pages: Arc<Pages>, offset: usize, address: u64, fresh: usize) {
        self.free.add(fresh..offset + pages.len());
        self.chunks.push(Chunk { pages, offset, address, fresh });
    }

    /// Takes in a chunk that the target has mapped at `address`.
    fn extend(&mut self, errand: Errand, address: u64) -> io::Result<()> {
        self.mappings.push(address..address.wrapping_add(errand.length));
        self.wanted = None;
        let last = &self.chunks[self.chunks.len() - 1];
        // If the helper has injected the call meanwhile, this mapping repeats that one.
        if last.end() == errand.offset + PAGE as usize {
            let (pages, fresh) = (last.pages.following(errand.length as usize)?, last.end() + BLOCK_ALIGNMENT);
            self.add_chunk(Arc::new(pages), errand.offset, address, fresh);
        }
        Ok(())
    }
}

impl Pool {
    /// The pool of process `pid`, whose first chunk is what `pages` hold from the offset `start` on. The target has the
    /// pages at `address`, and their file has `file_size` bytes.
    pub fn new(pid: i32, pages: Arc<Pages>, address: u64, start: usize, file_size: u64) -> Pool {
        let mut state = State {
            pid,
            file_size: file_size as usize,
            budget: MOST_BUDGET,
            most_budget: MOST_BUDGET,
            ..State::default()
        };
        state.add_chunk(pages, 0, address, start);
        Pool(Arc::new(Mutex::new(state)))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Raises the budget by `bytes`.
    pub fn allow(&self, bytes: usize) {
        self.state().allowance = bytes;
    }

    /// Counts `bytes` that the process holds outside the pool against the budget.
    pub fn set_aside(&self, bytes: usize) {
        let state = &mut *self.state();
        state.most_budget = MOST_BUDGET.saturating_sub(bytes).max(LEAST_BUDGET);
        state.budget = state.budget.min(state.most_budget);
    }

    /// Whether so little is taken that there is no need to be sparing.
    pub fn is_plentiful(&self) -> bool {
        self.state().taken < MIB
    }

    /// Whether blocks of `bytes` in all can be taken without mapping more.
    pub fn has_room(&self, bytes: usize) -> bool {
        self.state().free.longest() >= bytes
    }

    /// Makes that so, through `map`, which runs an [`Errand`] in the target.
    pub fn make_room(&self, bytes: usize, map: impl FnOnce(Errand) -> io::Result<u64>) -> io::Result<()> {
        if self.has_room(bytes) {
            return Ok(());
        }
        let errand = self.state().plan(bytes)?;
        let address = map(errand)?;
        self.state().extend(errand, address)
    }

    /// The thread that has been sent to map a chunk, and has yet to report.
    pub fn mapper(&self) -> Option<i32> {
        self.state().mapper.map(|(tid, _)| tid)
    }

    /// The chunk that the thread `tid` is to map, if memory has been lacking and no other thread is mapping one.
    pub fn errand(&self, tid: i32) -> Option<Errand> {
        let state = &mut *self.state();
        let errand = state.wanted.filter(|_| state.mapper.is_none_or(|(mapper, _)| mapper == tid))?;
        state.mapper = Some((tid, errand));
        Some(errand)
    }

    /// Ends the errand of the thread `tid`, which has mapped the chunk at `address`, or has not.
    pub fn finish_errand(&self, tid: i32, address: Option<u64>) {
        let state = &mut *self.state();
        let Some((_, errand)) = state.mapper.take_if(|(mapper, _)| *mapper == tid) else { return };
        if address.is_none_or(|address| state.extend(errand, address).is_err()) {
            (state.wanted, state.refused_until) = (None, now() + REFUSAL_TIME);
        }
    }

    /// How badly memory is wanted back. Asking the threads takes time, so this says `None` until it may be worth it.
    pub fn pressure(&self) -> Pressure {
        let state = &mut *self.state();
        let (taken, time) = state.relieved;
        let is_due = state.taken > taken + state.budget / 32 || now() > time + 10 * MILLISECOND;
        if is_due { std::mem::take(&mut state.pressure) } else { Pressure::None }
    }

    /// Whether a thread that holds nothing yet should wait for others to give memory back. Even where the slots alone
    /// exceed the budget, some threads at a time can fire.
    pub fn is_spent(&self) -> bool {
        let state = &mut *self.state();
        let is_spent = state.taken > (state.budget + state.allowance).max(state.floor + state.budget / 32);
        if is_spent {
            state.pressure = Pressure::Severe;
        }
        is_spent
    }

    /// Notes that the threads have given back what they could. It `is_all` unless more will come when a firing ends.
    pub fn note_relief(&self, is_all: bool) {
        let state = &mut *self.state();
        state.floor = if is_all { state.taken } else { state.floor.min(state.taken) };
        state.relieved = (state.taken, now());
    }

    pub fn has_mapped(&self, address: u64) -> bool {
        self.state().mappings.iter().any(|range| range.contains(&address))
    }

    /// What the target has mapped of the pool outside the span.
    pub fn mappings(&self) -> Vec<Range<u64>> {
        self.state().mappings.clone()
    }

    /// Gives back all the memory of the chunks, which nothing may be using.
    pub fn clear(&self) {
        self.state().chunks.iter().for_each(|chunk| _ = chunk.pages.clear(0..chunk.pages.len()));
    }
}

impl Supply for Pool {
    fn take(&self, bytes: usize, purpose: Purpose) -> Result<Block, Shortage> {
        let (state, bytes) = (&mut *self.state(), bytes.next_multiple_of(BLOCK_ALIGNMENT));
        if !state.allows(bytes, purpose) {
            return Err(Shortage::Refused);
        }
        let Some(range) = state.free.take(bytes) else { return Err(state.want(bytes, purpose)) };
        state.taken += bytes;
        if state.freed > TRIM_BYTES {
            state.trim();
        }
        let chunk = state.chunk(&range);
        let used = chunk.within(&(range.start..range.end.min(chunk.fresh).max(range.start)));
        let cleared = (used.len() > MOST_WRITTEN_ZEROES).then(|| chunk.pages.clear(used.clone())).flatten();
        let cleared = cleared.unwrap_or(used.end..used.end);
        [used.start..cleared.start, cleared.end..used.end].into_iter().for_each(|edge| chunk.pages.zero(edge));
        chunk.fresh = chunk.fresh.max(range.end);
        let within = chunk.within(&range);
        Ok(chunk.pages.block(
            within.clone(),
            chunk.address.wrapping_add(within.start as u64),
            Lease(self.clone(), range),
        ))
    }

    fn is_shared(&self) -> bool {
        true
    }

    fn first_bytes(&self) -> usize {
        if self.is_plentiful() { 64 * KIB } else { 16 * KIB }
    }
}
