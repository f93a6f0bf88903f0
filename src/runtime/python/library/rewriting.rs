//! Having CPython 3.11 report calls, by giving the chosen functions rewritten copies of their code.
//!
//! Its own ways slow every function: a profiler's callback slows each instruction, and with a hook on the evaluation of
//! frames no call is inlined, so deep recursion overflows the C stack. A copy takes the original's place in each
//! function object, and among the constants from which enclosing code makes new ones. A call that is under way keeps
//! the code that it has.

use core::ffi::c_int;

use crate::bytecode::{self, Parts};
use crate::control::{Global, api, layout};
use crate::list::List;
use crate::object::{Frame, Object, Owned, at, is_in_main_interpreter, quietly};
use crate::protocol::Supplied;
use crate::records::{self, Record};
use crate::values::Outcome;
use crate::{events, session, supplied};

// Offsets in 3.11.
const FUNCTION_GLOBALS: u64 = 16;
const FUNCTION_CODE: u64 = 48;
const FUNCTION_VERSION: u64 = 128;
const CODE_NAMES: u64 = 32;
const CODE_LOCAL_COUNT: u64 = 76;
const TYPE_AS_NUMBER: u64 = 96;
const THREAD_HANDLED: u64 = 120;
const INTERPRETER_EVALUATOR: u64 = 1424;
/// The collector's three generations, and the objects that `gc.freeze` has set aside.
const GENERATIONS: [u64; 4] = [672, 696, 720, 752];
const RUNTIME_THREADS_LOCK: u64 = 32;
const RUNTIME_AUDIT_HOOKS: u64 = 656;

/// How many frames may come between an `exec` and its own, as those of audit hooks do. With more, it must have failed.
const MOST_FRAMES_BEFORE: u32 = 256;

type Evaluator = extern "C" fn(Object, Object, c_int) -> Object;

/// The place in `co_extra` at which a copy has its original's record.
static EXTRA: Global<Option<usize>> = Global::new(None);
/// The `PyNumberMethods` that `...` is given. Only `nb_bool` is filled in.
static METHODS: Global<[Option<extern "C" fn(Object) -> c_int>; 36]> = Global::new([None; 36]);
/// The library's entry in the list of audit hooks, whether or not it is linked in.
static AUDIT_ENTRY: Global<Object> = Global::new(Object::NULL);
/// How many calls of `exec` have yet to start their code, and how many more frames they are waited for.
static AWAITED: Global<(u32, u32)> = Global::new((0, 0));
static OTHER_EVALUATOR: Global<Option<Evaluator>> = Global::new(None);

#[inline(always)]
fn record_of_copy(code: Object) -> Option<&'static Record> {
    records::in_extra(code, EXTRA.get()?)
}

/// The truth of `...`, which is how a copy reports.
extern "C" fn on_report(_: Object) -> c_int {
    if !is_in_main_interpreter() {
        return 1;
    }
    let thread = (api().thread)();
    let frame = Frame::of(thread);
    let Some([bytecode::UNARY_NOT, kind]) = frame.0.some().map(|_| frame.instruction().read::<[u8; 2]>(0)) else {
        return 1;
    };
    let Some(record) = record_of_copy(frame.code()) else { return 1 };
    session::keep_up();
    let stack = |index: u64| frame.local(u64::from(frame.code().read::<u32>(CODE_LOCAL_COUNT)) + index);
    match kind {
        bytecode::STARTS => events::start(record, || frame),
        bytecode::RETURNS => events::end(record, || frame, Outcome { result: stack(0), exception: Object::NULL }),
        bytecode::UNWINDS => {
            supplied::exception(frame, stack(1));
            // The probes tell the line at which the exception leaves, and not this instruction's.
            let (own, failed) = (frame.instruction(), 2 * (api().signed)(stack(0), &mut 0) as u64);
            frame.0.write(layout().frame_instruction, frame.code().plus(layout().code_instructions + failed));
            events::end(record, || frame, Outcome { result: Object::NULL, exception: stack(1) });
            frame.0.write(layout().frame_instruction, own);
        }
        bytecode::YIELDS => supplied::function(Supplied::FunctionReturn, || frame),
        bytecode::RESUMES => supplied::function(Supplied::FunctionEntry, || frame),
        bytecode::CATCHES => supplied::exception(frame, thread.get(THREAD_HANDLED).get(0)),
        _ => {}
    }
    1
}

/// A copy keeps its original alive, and with it the record.
extern "C" fn on_copy_freed(record: Object) {
    // SAFETY: `copy_of` has put a record there, and CPython passes null for a place that is empty.
    if let Some(record) = unsafe { (record.0 as *const Record).as_ref() } {
        record.copy.take();
        (api().release)(record.code);
    }
}

fn copy_of(record: &'static Record) -> Option<Owned> {
    if let Some(copy) = record.copy.get().some() {
        return Some(copy.keep());
    }
    let (code, old_constants) = (record.code, record.code.get(at::CODE_CONSTANTS));
    let instructions = Owned::new((api().instructions)(code))?;
    let [handlers, locations] = [code.get(at::CODE_HANDLERS).bytes(), code.get(at::CODE_LOCATIONS).bytes()];
    let old = Parts { instructions: instructions.bytes(), handlers, locations };
    let new = bytecode::rewrite(&old, old_constants.size() as u32)?;

    let constants = Owned::new((api().new_tuple)(old_constants.size() as usize + 1))?;
    let each = (0..old_constants.size()).map(|index| old_constants.item(index)).chain([api().ellipsis]);
    (0..).zip(each).for_each(|(index, item)| constants.item_place(index).write(0, item.keep()));
    let bytes = |list: &[u8]| Owned::new((api().new_bytes)(list.as_ptr(), list.len()));
    let [positional, only_positional, keyword, stack, first_line]: [u32; 5] = code.read(layout().code_argument_count);
    let variables = Owned::new((api().variables)(code))?;
    let copy = Owned::new((api().new_code)(
        positional,
        only_positional,
        keyword,
        variables.size() as u32,
        stack + bytecode::MORE_STACK,
        code.read(at::CODE_FLAGS),
        *bytes(&new.instructions)?,
        *constants,
        code.get(CODE_NAMES),
        *variables,
        *Owned::new((api().free_variables)(code))?,
        *Owned::new((api().cell_variables)(code))?,
        code.get(at::CODE_FILE),
        code.get(at::CODE_NAME),
        code.get(at::CODE_QUALIFIED_NAME),
        first_line,
        *bytes(&new.locations)?,
        *bytes(&new.handlers)?,
    ))?;
    let is_alike = copy.get(at::CODE_LOCAL_KINDS).bytes() == code.get(at::CODE_LOCAL_KINDS).bytes();
    (is_alike && (api().set_extra)(*copy, EXTRA.get()?, Object(record as *const Record as usize)) == 0).then_some(())?;
    code.keep().leak();
    record.copy.set(*copy);
    Some(copy)
}

/// Puts the original or the copy of the code at `place`, as is wanted. Returns whether that has changed it.
fn adjust(place: Object, module: Object) -> bool {
    let present = place.get(0);
    let known = record_of_copy(present).or_else(|| Record::of(present));
    let Some(record) = known.or_else(|| meet(present, module)) else { return false };
    let wanted = record.is_wanted().then(|| copy_of(record)).flatten().unwrap_or_else(|| record.code.keep());
    (*wanted != present) && {
        place.write(0, wanted);
        (api().release)(present);
        true
    }
}

fn adjust_constants(code: Object, module: Object) {
    let constants = code.get(at::CODE_CONSTANTS);
    let places = (0..constants.size()).map(|index| constants.item_place(index));
    places.filter(|place| place.get(0).class() == api().code_type).for_each(|place| _ = adjust(place, module));
}

/// Makes the record of code that has none, if it matters, and sees to the code within it.
fn meet(code: Object, module: Object) -> Option<&'static Record> {
    let record = records::may_matter(code, module).then(|| Record::new(code, module))??;
    adjust_constants(code, module);
    Some(record)
}

/// Sees to the functions that `frame` has yet to define.
fn meet_frame(frame: Frame) {
    if record_of_copy(frame.code()).or_else(|| Record::of(frame.code())).is_none() {
        meet(frame.code(), records::module_name(frame.globals()));
    }
}

fn all_functions() -> Option<List<Owned>> {
    const LINKS: u64 = 16;
    let mut functions = List::new();
    for head in GENERATIONS.map(|offset| (api().main_interpreter)().plus(offset)) {
        let links = core::iter::successors(Some(head.get(0)), |link| Some(link.get(0)));
        let objects = links.take_while(|&link| link != head).map(|link| link.plus(LINKS));
        objects.filter(|object| object.class() == api().function_type).try_for_each(|it| functions.push(it.keep()))?;
    }
    Some(functions)
}

/// The GIL does not guard the list of threads, and a new thread's state joins it before it has been filled in.
fn innermost_frames() -> Option<List<Frame>> {
    let (lock, mut frames) = (api().runtime.get(RUNTIME_THREADS_LOCK), List::new());
    (api().lock)(lock, 1);
    let first = (api().first_thread)((api().main_interpreter)()).some();
    let threads = core::iter::successors(first, |&thread| (api().next_thread)(thread).some());
    let listed = threads.map(Frame::of).filter(|frame| frame.0 != Object::NULL).try_for_each(|it| frames.push(it));
    (api().unlock)(lock);
    listed.map(|()| frames)
}

pub fn apply() -> Option<()> {
    let is_wanted = session::needs_calls();
    if !is_wanted && EXTRA.get().is_none() {
        return Some(());
    } else if EXTRA.get().is_none() {
        EXTRA.set(Some((api().new_extra)(on_copy_freed).try_into().ok()?));
    }
    watch(is_wanted)?;
    let known = records::all()?;
    for record in known.iter().filter_map(|code| Record::of(**code)) {
        let copy = record.copy.get().some().map(Object::keep);
        [&record.code].into_iter().chain(copy.as_deref()).for_each(|&code| adjust_constants(code, record.module()));
    }
    for function in all_functions()?.iter() {
        if adjust(function.plus(FUNCTION_CODE), records::module_name(function.get(FUNCTION_GLOBALS))) {
            // Calls that have been specialised for the function must look again.
            function.write(FUNCTION_VERSION, 0u32);
        }
    }
    for &innermost in innermost_frames()?.iter() {
        core::iter::successors(Some(innermost), |frame| frame.previous()).for_each(meet_frame);
    }
    let unused = known.iter().filter_map(|code| Record::of(**code)).filter(|it| it.copy.get() == Object::NULL);
    unused.filter(|_| !is_wanted).for_each(Record::discard);
    Some(())
}

/// Hears of reports and of new code, or stops.
fn watch(wanted: bool) -> Option<()> {
    const BOOL: usize = 9;
    METHODS.set(core::array::from_fn(|index| (index == BOOL).then_some(on_report as _)));
    api().ellipsis.class().write(TYPE_AS_NUMBER, if wanted { METHODS.as_ptr() } else { core::ptr::null_mut() });

    // CPython has no call that removes an audit hook, so the entry is linked by hand. It is never freed here, since the
    // list may be in use.
    let entry = AUDIT_ENTRY.get().some().or_else(|| (api().calloc)(3, 8).some())?;
    AUDIT_ENTRY.set(entry);
    entry.write::<extern "C" fn(_, _, _) -> _>(8, on_audit);
    let mut links = core::iter::successors(Some(api().runtime.plus(RUNTIME_AUDIT_HOOKS)), |link| link.get(0).some());
    match links.find(|link| link.get(0) == entry || link.get(0) == Object::NULL)? {
        link if wanted && link.get(0) != entry => {
            entry.write(0, Object::NULL);
            link.write(0, entry);
        }
        link if !wanted && link.get(0) == entry => link.write(0, entry.get(0)),
        _ => {}
    }
    Some(())
}

/// Forgets an interpreter that has gone, and has freed the audit hooks.
pub fn forget() {
    if EXTRA.take().is_some() {
        api().ellipsis.class().write(TYPE_AS_NUMBER, Object::NULL);
    }
    AUDIT_ENTRY.take();
    AWAITED.take();
}

/// Every module's code is run by `exec`. The event does not say which module it is, so the next frame is looked at.
extern "C" fn on_audit(event: Object, _: Object, _: Object) -> c_int {
    if event.spells(c"exec") && is_in_main_interpreter() {
        let (interpreter, (count, _)) = ((api().main_interpreter)(), AWAITED.get());
        if count == 0 {
            OTHER_EVALUATOR.set(interpreter.read(INTERPRETER_EVALUATOR));
            interpreter.write::<Evaluator>(INTERPRETER_EVALUATOR, on_evaluation);
        }
        AWAITED.set((count + 1, MOST_FRAMES_BEFORE));
    }
    0
}

extern "C" fn on_evaluation(thread: Object, frame: Object, throws: c_int) -> Object {
    let (frame, (count, patience), evaluator) = (Frame(frame), AWAITED.get(), OTHER_EVALUATOR.get());
    let is_awaited = !records::is_function(frame.code()) && record_of_copy(frame.code()).is_none();
    AWAITED.set((if patience == 0 { 0 } else { count.saturating_sub(is_awaited.into()) }, patience.saturating_sub(1)));
    if AWAITED.get().0 == 0 {
        (api().main_interpreter)().write(INTERPRETER_EVALUATOR, evaluator);
    }
    if is_awaited {
        session::keep_up();
        quietly(|| meet_frame(frame));
        // The frame has been made for the original, so it makes no reports itself.
        supplied::function(Supplied::FunctionEntry, || frame);
    }
    let result = evaluator.unwrap_or(api().evaluate)(thread, frame.0, throws);
    if is_awaited {
        supplied::function(Supplied::FunctionReturn, || frame);
    }
    result
}
