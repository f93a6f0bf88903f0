//! Having CPython 3.12 and later report calls, through `sys.monitoring`.
//!
//! Every function reports its first start. The library then either has it report its returns too, or disables the
//! event there, after which the function runs as if nothing were traced.

use core::ffi::{CStr, c_int};

use crate::control::{Global, api};
use crate::object::{Callback, Frame, Object, Owned, first_offset, new_function, quietly};
use crate::protocol::{CANNOT_GET_TOOL_ID, CANNOT_SET_UP, Supplied};
use crate::records::{self, Record};
use crate::values::Outcome;
use crate::{closing, events, session, supplied};

const PY_START: c_int = 1;
const PY_RESUME: c_int = 1 << 1;
const PY_RETURN: c_int = 1 << 2;
const PY_YIELD: c_int = 1 << 3;
/// Those that no convention assigns come first, and the debugger's and the coverage tool's are never taken.
const TOOL_IDS: [c_int; 4] = [4, 3, 5, 2];

/// Each event by its name, since the numbers of the later ones differ between releases.
const CALLBACKS: [(&CStr, Callback); 7] = [
    (c"PY_START", on_start),
    (c"PY_RESUME", on_resume),
    (c"PY_RETURN", on_return),
    (c"PY_YIELD", on_yield),
    (c"PY_UNWIND", on_unwind),
    (c"PY_THROW", on_resume),
    (c"RAISE", on_raise),
];

static MONITORING: Global<Object> = Global::new(Object::NULL);
static DISABLE: Global<Object> = Global::new(Object::NULL);
static FUNCTIONS: [Global<Object>; CALLBACKS.len()] = [const { Global::new(Object::NULL) }; CALLBACKS.len()];
static TOOL: Global<Option<c_int>> = Global::new(None);

/// Calls a function of `sys.monitoring`, with arguments as `Py_BuildValue` takes them.
macro_rules! call {
    ($name:literal, $format:literal $(, $argument:expr)*) => {
        Owned::new((api().call_method)(MONITORING.get(), $name.as_ptr(), $format.as_ptr() $(, $argument)*))
    };
}

fn event(name: &CStr) -> Option<c_int> {
    Some((api().signed)(*MONITORING.get().attribute(c"events")?.attribute(name)?, &mut 0) as c_int)
}

fn register(tool: c_int, is_wanted: bool) -> Option<()> {
    for ((name, callback), function) in CALLBACKS.iter().zip(&FUNCTIONS) {
        function.set(function.get().some().or_else(|| new_function(*callback))?);
        call!(c"register_callback", c"iiO", tool, event(name)?, if is_wanted { function.get() } else { api().none })?;
    }
    Some(())
}

fn take_tool_id() -> Result<c_int, u64> {
    if MONITORING.get() == Object::NULL {
        let monitoring = (api().system_object)(c"monitoring".as_ptr()).some().ok_or(CANNOT_SET_UP)?;
        DISABLE.set(monitoring.attribute(c"DISABLE").ok_or(CANNOT_SET_UP)?.leak());
        MONITORING.set(monitoring.keep().leak());
    }
    let is_taken = |&tool: &c_int| call!(c"use_tool_id", c"is", tool, c"rdtrace".as_ptr()).is_some();
    let tool = TOOL_IDS.into_iter().find(is_taken).ok_or(CANNOT_GET_TOOL_ID)?;
    TOOL.set(Some(tool));
    register(tool, true).map(|()| tool).ok_or(CANNOT_SET_UP)
}

/// Has the code of `record` report its returns if they are wanted, and otherwise forgets it.
fn adjust(record: &Record, tool: c_int, was_reporting: bool) -> Option<()> {
    let is_returning = record.passages()[1].site != 0 || record.is_importer.get();
    if is_returning || was_reporting {
        call!(c"set_local_events", c"iOi", tool, record.code, if is_returning { PY_RETURN } else { 0 })?;
    }
    if record.passages()[1].site != 0 && closing::is_generator(record.code) {
        closing::watch(true);
    }
    if !record.is_wanted() {
        record.discard();
    }
    Some(())
}

fn global_events() -> Option<c_int> {
    let calls = if session::needs_calls() { PY_START | event(c"PY_UNWIND")? } else { 0 };
    let resumptions = PY_RESUME | PY_RETURN | PY_YIELD | event(c"PY_THROW")?;
    let exceptions = if supplied::has(Supplied::Exception) { event(c"RAISE")? } else { 0 };
    Some(calls | exceptions | if supplied::needs_resumptions() { resumptions } else { 0 })
}

pub fn apply() -> Result<(), u64> {
    let is_wanted = session::needs_calls() || supplied::has(Supplied::Exception);
    let tool = match TOOL.get() {
        Some(tool) => tool,
        None if is_wanted => take_tool_id()?,
        None => return Ok(()),
    };
    closing::watch(false);
    let change = || {
        records::all()?.iter().filter_map(|code| Record::of(**code)).try_for_each(|it| adjust(it, tool, true))?;
        call!(c"set_events", c"ii", tool, global_events()?)?;
        if is_wanted {
            // Functions that were disabled for an earlier script may be wanted now.
            return call!(c"restart_events", c"").map(drop);
        }
        TOOL.set(None);
        let _ = register(tool, false);
        call!(c"free_tool_id", c"i", tool).map(drop)
    };
    change().ok_or(CANNOT_SET_UP)
}

/// Forgets an interpreter that has gone.
pub fn forget() {
    FUNCTIONS.iter().chain([&MONITORING, &DISABLE]).for_each(|cell| _ = cell.take());
    TOOL.take();
}

/// The record of the code that the thread is starting, if that is wanted.
#[cold]
#[inline(never)]
fn meet(code: Object) -> Option<&'static Record> {
    quietly(|| {
        let (tool, module) = (TOOL.get()?, records::module_name(Frame::current().globals()));
        adjust(records::may_matter(code, module).then(|| Record::new(code, module))??, tool, false)?;
        Record::of(code)
    })
}

// The callbacks return `None` without counting the reference, since that object is immortal.

extern "C" fn on_start(_: Object, arguments: Object, _: usize, _: Object) -> Object {
    session::keep_up();
    let code = arguments.get(0);
    match Record::of(code).or_else(|| meet(code)) {
        Some(record) => events::start(record, Frame::current),
        None => return DISABLE.get().keep().leak(),
    }
    api().none
}

extern "C" fn on_return(_: Object, arguments: Object, _: usize, _: Object) -> Object {
    session::keep_up();
    let outcome = Outcome { result: arguments.get(16), exception: Object::NULL };
    match Record::of(arguments.get(0)) {
        Some(record) => events::end(record, Frame::current, outcome),
        None => supplied::function(Supplied::FunctionReturn, Frame::current),
    }
    api().none
}

extern "C" fn on_unwind(_: Object, arguments: Object, _: usize, _: Object) -> Object {
    session::keep_up();
    let (code, outcome) = (arguments.get(0), Outcome { result: Object::NULL, exception: arguments.get(16) });
    // A generator that is closed before its first step has had no `entry`.
    let has_begun = |frame: Frame| frame.offset() >= first_offset(code) && !closing::has_returned(frame);
    match Record::of(code).filter(|_| has_begun(Frame::current())) {
        Some(record) => events::end(record, Frame::current, outcome),
        None => supplied::function(Supplied::FunctionReturn, Frame::current),
    }
    api().none
}

extern "C" fn on_resume(_: Object, _: Object, _: usize, _: Object) -> Object {
    session::keep_up();
    supplied::function(Supplied::FunctionEntry, Frame::current);
    api().none
}

extern "C" fn on_yield(_: Object, _: Object, _: usize, _: Object) -> Object {
    supplied::function(Supplied::FunctionReturn, Frame::current);
    api().none
}

extern "C" fn on_raise(_: Object, arguments: Object, _: usize, _: Object) -> Object {
    session::keep_up();
    supplied::exception(Frame::current(), arguments.get(16));
    api().none
}
