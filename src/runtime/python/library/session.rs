//! Bringing the interpreter into line with what the helper wishes, and the ways in which a thread comes to do that.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::SeqCst;

use crate::arch::detour_entry::yield_until;
use crate::control::{self, Global, api, layout};
use crate::object::{is_in_main_interpreter, quietly};
use crate::protocol::*;
use crate::{closing, contexts, monitoring, records, rewriting, supplied};

/// After this many events, the library makes sure that there is still a helper.
const HEARTBEAT: u32 = 1 << 17;
/// How long the thread that starts the library's own waits for that to have a thread state, in nanoseconds.
const START_PATIENCE: u64 = 50_000_000;

const NO_WISHES: Wishes = Wishes { supplied: [0; 8], strsize: 0, has_functions: 0, follows_tasks: 0 };
static WISHES: Global<Wishes> = Global::new(NO_WISHES);
/// The generation that `WISHES` are from.
static GENERATION: Global<u64> = Global::new(0);
static COUNTDOWN: Global<u32> = Global::new(HEARTBEAT);
static IS_CHANGING: Global<bool> = Global::new(false);
static AWAITS_EXIT: Global<bool> = Global::new(false);
static HAS_THREAD_STATE: AtomicBool = AtomicBool::new(false);

#[inline(always)]
pub fn wishes() -> Wishes {
    WISHES.get()
}

/// Whether the interpreter must report calls at all.
pub fn needs_calls() -> bool {
    wishes().has_functions != 0 || supplied::needs_every_call() || supplied::needs_imports()
}

/// Begins each event. The script may have changed, and the thread that is to say so may still be waiting for the GIL.
#[inline(always)]
pub fn keep_up() {
    COUNTDOWN.set(COUNTDOWN.get().wrapping_sub(1));
    if COUNTDOWN.get() == 0 || GENERATION.get() != control::generation() {
        look_up();
    }
}

/// Has the next event make sure that there is still a helper.
pub fn doubt() {
    COUNTDOWN.set(1);
}

#[cold]
#[inline(never)]
fn look_up() {
    COUNTDOWN.set(HEARTBEAT);
    if GENERATION.get() != control::generation() || control::ask_wishes().is_none() {
        change();
    }
}

/// Does what the helper wishes now, or with no helper undoes everything.
fn change() {
    // An audit hook of the program's may run meanwhile, and let another thread in.
    if (api().is_finalizing)() != 0 || IS_CHANGING.replace(true) {
        return;
    }
    if !AWAITS_EXIT.replace(true) {
        (api().at_exit)(forget);
    }
    loop {
        GENERATION.set(control::generation());
        WISHES.set(control::ask_wishes().unwrap_or(NO_WISHES));
        let problem = quietly(|| {
            apply().inspect_err(|_| {
                WISHES.set(NO_WISHES);
                let _ = apply();
            })
        });
        control::report(GENERATION.get(), problem.err().unwrap_or(0));
        if GENERATION.get() == control::generation() {
            return IS_CHANGING.set(false);
        }
    }
}

fn apply() -> Result<(), u64> {
    records::renew().ok_or(CANNOT_SET_UP)?;
    contexts::watch(wishes().follows_tasks != 0);
    supplied::watch_collections().ok_or(CANNOT_SET_UP)?;
    if layout().minor == 11 { rewriting::apply().ok_or(CANNOT_SET_UP) } else { monitoring::apply() }
}

/// Runs once the interpreter has gone. A program that embeds it may start another.
extern "C" fn forget() {
    WISHES.set(NO_WISHES);
    AWAITS_EXIT.set(false);
    contexts::watch(false);
    closing::watch(false);
    records::forget();
    monitoring::forget();
    rewriting::forget();
    supplied::forget();
    control::report(control::generation(), CANNOT_RUN_YET);
}

/// A detour for a thread that is about to run Python code, and so holds a GIL.
#[unsafe(no_mangle)]
extern "C" fn rdtrace_change_here() {
    let errno = (api().errno)().read::<i32>(0);
    if is_in_main_interpreter() {
        change();
    } else {
        control::report(control::generation(), CANNOT_RUN_YET);
    }
    (api().errno)().write(0, errno);
}

fn is_running() -> bool {
    (api().is_initialized)() != 0 && (api().is_finalizing)() == 0
}

/// A detour for any thread that holds none of the C library's locks. It leaves the wait for the GIL to a new thread.
#[unsafe(no_mangle)]
extern "C" fn rdtrace_start_thread() {
    let (errno, mut thread) = ((api().errno)().read::<i32>(0), 0);
    HAS_THREAD_STATE.store(false, SeqCst);
    if !is_running() {
        control::report(control::generation(), CANNOT_RUN_YET);
    } else if (api().pthread_create)(&mut thread, 0, run_thread, 0) != 0 {
        control::report(control::generation(), CANNOT_START_THREAD);
    } else {
        (api().pthread_detach)(thread);
        // The interpreter must not end before it knows of the thread, and this is likely the one that would end it.
        yield_until(|| HAS_THREAD_STATE.load(SeqCst), START_PATIENCE);
    }
    (api().errno)().write(0, errno);
}

extern "C" fn run_thread(_: usize) -> usize {
    let state = is_running().then(|| (api().new_thread)((api().main_interpreter)())).and_then(Object::some);
    HAS_THREAD_STATE.store(true, SeqCst);
    let Some(state) = state else {
        control::report(control::generation(), CANNOT_RUN_YET);
        return 0;
    };
    (api().take_gil)(state);
    if GENERATION.get() != control::generation() {
        change();
    }
    (api().clear_thread)(state);
    (api().delete_thread)();
    0
}
