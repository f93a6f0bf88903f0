//! Which virtual thread a thread of the JVM is carrying.

use std::cell::OnceCell;

use super::fields::field_offset;
use super::frozen::boot_class;
use super::methods::Methods;
use super::tables::Tables;
use super::threads::Threads;
use crate::agent::task::Path;
use crate::arch::code::Code;
use crate::elf::{Elf, Module};
use crate::runtime::{TaskThread, Tasks, Unloadable};
use crate::unwind::Reader;

pub struct VirtualThreads {
    tables: Tables,
    methods: Methods,
    threads: Threads,
    class: Option<u64>,
    /// See [`recorder_fields`].
    recorded: OnceCell<Option<[u64; 2]>>,
}

/// Where a `JavaThread` has the flight recorder's byte that says whether it carries a virtual thread, and that thread's id.
/// They are kept up whether or not anything is being recorded.
fn recorder_fields(elf: &Elf) -> Option<[u64; 2]> {
    let field = |accessor| Code::new(elf).first_field(elf.symbol(accessor)?.address);
    Some([
        field("_ZN14JfrThreadLocal10is_vthreadEPK10JavaThread")?,
        field("_ZN14JfrThreadLocal10vthread_idEPK6Thread")?,
    ])
}

impl VirtualThreads {
    pub fn load(modules: &[Module], reader: &Reader) -> Result<(Module, Box<dyn Tasks>), Unloadable> {
        let tables = Tables::load(modules, reader)?;
        tables.offset("JavaThread::_vthread").ok_or(Unloadable::Absent)?;
        let (methods, threads) =
            Methods::new(&tables, reader).zip(Threads::new(&tables)).ok_or(Unloadable::Starting)?;
        Ok((
            tables.library.clone(),
            Box::new(VirtualThreads { tables, methods, threads, class: None, recorded: OnceCell::new() }),
        ))
    }

    fn recorded(&self) -> Option<[u64; 2]> {
        *self.recorded.get_or_init(|| recorder_fields(&self.tables.library.elf))
    }

    /// Before JDK 24, only the flight recorder has the id outside the heap.
    fn path_through_recorder(&self, thread: u64) -> Option<Path> {
        let [guard, start] = self.recorded()?.map(|offset| thread.wrapping_add(offset));
        Some(Path { guard, beside_guard: !0xff, start, ..Path::default() })
    }

    /// The id is also in the `Thread` object, which is reached through its handle as it may move.
    fn path_through_object(&self, thread: u64, reader: &Reader) -> Option<Path> {
        let Self { tables, methods, .. } = self;
        let id =
            field_offset(boot_class("java/lang/Thread", tables, methods, reader)?, "tid", tables, methods, reader)?;
        let handle = |name| reader.pointer(thread, tables.offset(name)? + tables.offset("OopHandle::_obj")?);
        let own = reader.pointer(reader.pointer(handle("JavaThread::_threadObj")?, 0)?, id)?;
        handle("JavaThread::_vthread").map(|start| Path {
            guard: start,
            start,
            offsets: [id, 0, 0],
            own,
            ..Path::default()
        })
    }
}

impl Tasks for VirtualThreads {
    /// The class is initialised before the first carrier is started.
    fn are_in_use(&mut self, reader: &Reader) -> Result<bool, &'static str> {
        let Self { tables, methods, class, .. } = self;
        *class = class.or_else(|| boot_class("java/lang/VirtualThread", tables, methods, reader));
        let state = || reader.unsigned(class.as_ref()?.wrapping_add(tables.offset("InstanceKlass::_init_state")?), 1);
        let has_begun = (state().zip(tables.constant("InstanceKlass::being_initialized")))
            .is_some_and(|(state, begun)| state as i64 >= begun);
        // Its handles hold no plain addresses. The flag is gone from JDK 24.
        if has_begun && tables.flag("ZGenerational", reader) == Some(true) && self.recorded().is_none() {
            return Err(
                "under -XX:+ZGenerational, virtual threads can be told apart only if libjvm.so has its symbols",
            );
        }
        Ok(has_begun)
    }

    fn path(&mut self, thread: TaskThread, reader: &Reader) -> Option<(Path, bool)> {
        let thread = self.threads.owner(thread.sp, reader)?;
        let [guard, start] = ["JavaThread::_cont_entry", "JavaThread::_monitor_owner_id"]
            .map(|name| self.tables.offset(name).map(|offset| thread.wrapping_add(offset)));
        let direct = guard.zip(start).map(|(guard, start)| Path { guard, start, ..Path::default() });
        let outside_heap = direct.or_else(|| self.path_through_recorder(thread));
        Some((outside_heap.or_else(|| self.path_through_object(thread, reader))?, true))
    }
}
