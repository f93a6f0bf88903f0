//! Numbering tasks. Each task of asyncio, uvloop or trio runs in a `contextvars.Context` of its own, which the thread
//! enters for each step. A greenlet has one too, which is made when it is first needed and is never entered.
//!
//! A context's address soon goes to another, so the number is stamped into the context when a probe first fires in it,
//! and wiped when it is freed. The agent reads it from there, in a firing of any provider.

use crate::control::{self, Global, api, layout};
use crate::object::{Object, Owned, kind, quietly};
use crate::protocol::{CONTEXT_WORD, STAMP_MASK, STAMPED};

const TYPE_DEALLOC: u64 = 48;

type Destructor = extern "C" fn(Object);

static IS_WATCHING: Global<bool> = Global::new(false);
/// It stays, since another interpreter's thread may be in `free` when the slot is restored.
static DESTRUCTOR: Global<Option<Destructor>> = Global::new(None);
static IS_ANNOUNCED: Global<bool> = Global::new(false);
static LAST_NUMBER: Global<u64> = Global::new(0);
/// `sys.modules`, which is kept for good, and its size when it was last searched for `greenlet`.
static MODULES: Global<(Object, u64)> = Global::new((Object::NULL, 0));
static HAS_GREENLETS: Global<bool> = Global::new(false);

pub fn watch(wanted: bool) {
    IS_ANNOUNCED.set(false);
    let class = api().context_type;
    match (IS_WATCHING.replace(wanted), wanted) {
        (false, true) => {
            DESTRUCTOR.set(class.read(TYPE_DEALLOC));
            class.write::<Destructor>(TYPE_DEALLOC, free);
            let modules = (api().system_object)(c"modules".as_ptr()).some().filter(|it| it.is(kind::DICT));
            MODULES.set((modules.map_or(Object::NULL, |it| it.keep().leak()), 0));
            HAS_GREENLETS.set(false);
        }
        (true, false) => class.write(TYPE_DEALLOC, DESTRUCTOR.get()),
        _ => {}
    }
}

extern "C" fn free(context: Object) {
    context.write(CONTEXT_WORD + 4, 0u32);
    DESTRUCTOR.get().inspect(|destructor| destructor(context));
}

#[inline(always)]
fn has_greenlets() -> bool {
    let (modules, size) = MODULES.get();
    if !HAS_GREENLETS.get() && modules.some().is_some_and(|modules| modules.size() != size) {
        MODULES.set((modules, modules.size()));
        HAS_GREENLETS.set(quietly(|| (api().item_named)(modules, c"greenlet".as_ptr())).some().is_some());
    }
    HAS_GREENLETS.get()
}

/// The context of the task or the greenlet that is running.
#[inline(always)]
fn current() -> Option<Object> {
    let context = || (api().thread)().get(layout().thread_context).some();
    match context() {
        Some(context) if context.read::<u32>(CONTEXT_WORD) != 0 => Some(context),
        _ if !has_greenlets() => None,
        None => {
            // Copying the context makes one if there is none.
            quietly(|| drop(Owned::new((api().copy_context)())));
            context()
        }
        unentered => unentered,
    }
}

/// Gives the task that is running a number, if it has none.
#[inline(always)]
pub fn stamp() {
    if IS_WATCHING.get()
        && let Some(context) = current()
        && let word = context.read::<u64>(CONTEXT_WORD)
        && let is_stamped = (word & STAMP_MASK) >> 32 == STAMPED >> 32
        && (!is_stamped || !IS_ANNOUNCED.get())
    {
        if !IS_ANNOUNCED.replace(true) {
            control::announce_tasks();
        }
        if !is_stamped {
            LAST_NUMBER.set(LAST_NUMBER.get() % (!STAMP_MASK >> 32) + 1);
            context.write(CONTEXT_WORD, word as u32 as u64 | STAMPED | LAST_NUMBER.get() << 32);
        }
    }
}
