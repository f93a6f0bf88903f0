//! What a Java thread records of its own stack: the places from which a walk can go on after frames that it could
//! not pass.

use hashbrown::HashMap;

use super::tables::{Field, Tables};
use super::thread_list::List;
use crate::arch::hotspot::entry_offset;
use crate::arch::unwind::return_address_below;
use crate::unwind::{Cursor, Reader};

pub struct Threads {
    pub list: List,
    stack_base: Field,
    stack_size: Field,
    anchor: u64,
    wrapper_slot: i64,
    wrapper_anchor: u64,
    anchor_sp: Field,
    anchor_pc: Field,
    anchor_fp: Field,
    /// Since JDK 21: the address that continuations return to, and a thread's innermost entry into one.
    return_pc: Option<Field>,
    entry: Option<Field>,
    /// The last owner of a stack pointer in each megabyte, after its place in the list.
    hints: HashMap<u64, (u64, u64)>,
}

impl Threads {
    pub fn new(tables: &Tables) -> Option<Threads> {
        // JDK 21 has virtual threads, but its tables say nothing of their continuations.
        let unlisted_return_pc = || {
            tables.offset("JavaThread::_vthread").and_then(|_| tables.unlisted("_ZN17ContinuationEntry10_return_pcE"))
        };
        Some(Threads {
            list: List::new(tables)?,
            stack_base: tables.any_field(&["JavaThread::_stack_base", "Thread::_stack_base"])?,
            stack_size: tables.any_field(&["JavaThread::_stack_size", "Thread::_stack_size"])?,
            anchor: tables.offset("JavaThread::_anchor")?,
            wrapper_slot: tables.constant("frame::entry_frame_call_wrapper_offset")? * 8,
            wrapper_anchor: tables.offset("JavaCallWrapper::_anchor")?,
            anchor_sp: tables.field("JavaFrameAnchor::_last_Java_sp")?,
            anchor_pc: tables.field("JavaFrameAnchor::_last_Java_pc")?,
            anchor_fp: tables.field("JavaFrameAnchor::_last_Java_fp")?,
            return_pc: tables.field("ContinuationEntry::_return_pc").or_else(unlisted_return_pc),
            entry: tables.field("JavaThread::_cont_entry"),
            hints: HashMap::new(),
        })
    }

    /// The thread whose stack holds `sp`.
    pub fn owner(&mut self, sp: u64, reader: &Reader) -> Option<u64> {
        let owns = |thread: u64, reader: &Reader| {
            let depth = self.stack_base.of(thread, reader).and_then(|base| base.checked_sub(sp));
            depth.zip(self.stack_size.of(thread, reader)).is_some_and(|(depth, size)| depth <= size)
        };
        let is_still_so =
            |&(index, thread): &(u64, u64)| self.list.item(index, reader) == Some(thread) && owns(thread, reader);
        // Memory that has been freed can look like a thread with any stack.
        let is_confirmed = |thread: u64, fresh: Reader| {
            self.list.readings(&fresh).any(|listed| listed.contains(&thread)) && owns(thread, &fresh)
        };
        let (index, thread) = self.hints.get(&(sp >> 20)).copied().filter(is_still_so).or_else(|| {
            let mut listed = self.list.readings(reader).flat_map(|listed| (0..).zip(listed));
            listed.find(|&(_, thread)| owns(thread, reader) && is_confirmed(thread, reader.afresh()))
        })?;
        self.hints.insert(sp >> 20, (index, thread));
        Some(thread)
    }

    /// The last Java frame before native code, above `sp`. `entry` is the frame pointer of the latest call from native
    /// code into Java that the walk has passed, which set the thread's own record aside.
    pub fn last_java_frame(&mut self, sp: u64, entry: Option<u64>, reader: &Reader) -> Option<Cursor> {
        let anchor = match entry {
            Some(fp) => reader.word(fp.wrapping_add_signed(self.wrapper_slot))?.wrapping_add(self.wrapper_anchor),
            None => self.owner(sp, reader)?.wrapping_add(self.anchor),
        };
        let sp = self.anchor_sp.of(anchor, reader).filter(|&last| last > sp)?;
        let pc =
            self.anchor_pc.of(anchor, reader).filter(|&pc| pc != 0).or_else(|| return_address_below(sp, reader))?;
        Some(Cursor::new(pc, sp, self.anchor_fp.of(anchor, reader).filter(|&fp| fp != 0)))
    }

    pub fn enters_continuation(&self, pc: u64, reader: &Reader) -> bool {
        self.return_pc.is_some_and(|return_pc| return_pc.get(reader) == Some(pc))
    }

    /// The frame in which a carrier thread mounted the virtual thread that runs at `sp`.
    pub fn continuation_entry(&mut self, sp: u64, reader: &Reader) -> Option<Cursor> {
        let return_pc = self.return_pc?.get(reader).filter(|&pc| pc != 0)?;
        self.entry = self.entry.or_else(|| entry_offset(return_pc, reader).map(Field::pointer));
        let entry = self.entry?.of(self.owner(sp, reader)?, reader).filter(|&entry| entry >= sp)?;
        Some(Cursor::new(return_pc, entry, None))
    }
}
