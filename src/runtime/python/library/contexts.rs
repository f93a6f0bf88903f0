//! Numbering tasks. Each task of asyncio, uvloop or trio runs in a `contextvars.Context` of its own, which the thread
//! enters for each step.
//!
//! A context's address soon goes to another, so the number is stamped into the context when a probe first fires in it,
//! and wiped when it is freed. The agent reads it from there, in a firing of any provider.

use crate::control::{self, Global, api, layout};
use crate::object::Object;
use crate::protocol::{CONTEXT_WORD, STAMP_MASK, STAMPED};

const TYPE_DEALLOC: u64 = 48;

type Destructor = extern "C" fn(Object);

static IS_WATCHING: Global<bool> = Global::new(false);
/// It stays, since another interpreter's thread may be in `free` when the slot is restored.
static DESTRUCTOR: Global<Option<Destructor>> = Global::new(None);
static IS_ANNOUNCED: Global<bool> = Global::new(false);
static LAST_NUMBER: Global<u64> = Global::new(0);

pub fn watch(wanted: bool) {
    IS_ANNOUNCED.set(false);
    let class = api().context_type;
    match (IS_WATCHING.replace(wanted), wanted) {
        (false, true) => {
            DESTRUCTOR.set(class.read(TYPE_DEALLOC));
            class.write::<Destructor>(TYPE_DEALLOC, free);
        }
        (true, false) => class.write(TYPE_DEALLOC, DESTRUCTOR.get()),
        _ => {}
    }
}

extern "C" fn free(context: Object) {
    context.write(CONTEXT_WORD + 4, 0u32);
    DESTRUCTOR.get().inspect(|destructor| destructor(context));
}

/// Gives the task that is running a number, if it has none.
#[inline(always)]
pub fn stamp() {
    if IS_WATCHING.get()
        && let Some(context) = (api().thread)().get(layout().thread_context).some()
        && let word = context.read::<u64>(CONTEXT_WORD)
        && word as u32 != 0
        && (word & STAMP_MASK != STAMPED || !IS_ANNOUNCED.get())
    {
        if !IS_ANNOUNCED.replace(true) {
            control::announce_tasks();
        }
        if word & STAMP_MASK != STAMPED {
            LAST_NUMBER.set(LAST_NUMBER.get() % (!STAMP_MASK >> 32) + 1);
            context.write(CONTEXT_WORD, STAMPED | LAST_NUMBER.get() << 32);
        }
    }
}
