//! The library's variables, and its questions to the helper.

use core::cell::{Cell, UnsafeCell};
use core::mem::MaybeUninit;

use crate::arch::sites;
use crate::protocol::*;

/// A variable that is used only under the GIL.
#[repr(transparent)]
pub struct Global<T>(Cell<T>);

// SAFETY: the GIL lets one thread at a time use it.
unsafe impl<T> Sync for Global<T> {}

impl<T> Global<T> {
    pub const fn new(value: T) -> Self {
        Global(Cell::new(value))
    }
}

impl<T> core::ops::Deref for Global<T> {
    type Target = Cell<T>;

    fn deref(&self) -> &Cell<T> {
        &self.0
    }
}

#[repr(transparent)]
struct Shared(UnsafeCell<MaybeUninit<Control>>);

// SAFETY: `Control` says who writes each part, and when.
unsafe impl Sync for Shared {}

#[unsafe(export_name = "rdtrace_control")]
static CONTROL: Shared = Shared(UnsafeCell::new(MaybeUninit::zeroed()));

#[inline(always)]
fn control() -> *mut Control {
    CONTROL.0.get().cast()
}

#[inline(always)]
pub fn api() -> &'static Api {
    // SAFETY: the helper has filled it in before any of the library runs, and only ever writes the same again.
    unsafe { &(*control()).api }
}

#[inline(always)]
pub fn layout() -> &'static Layout {
    // SAFETY: as for `api`.
    unsafe { &(*control()).layout }
}

#[inline(always)]
pub fn generation() -> u64 {
    // SAFETY: a word of the library's own.
    unsafe { (&raw const (*control()).generation).read_volatile() }
}

/// Tells the helper that `generation` has been dealt with, and which `problem` that met.
pub fn report(generation: u64, problem: u64) {
    // SAFETY: two words of the library's own. The helper reads the first only once the second has changed.
    unsafe {
        (&raw mut (*control()).problem).write_volatile(problem);
        (&raw mut (*control()).met).write_volatile(generation);
    }
}

/// Gives 0 if there is no helper to answer.
fn ask(kind: u64, module: Object, code: Object) -> u64 {
    // SAFETY: only the thread that holds the GIL asks, and the helper writes only while it waits at the site.
    let answer = unsafe {
        (&raw mut (*control()).question).write_volatile(Question {
            kind,
            module: module.0 as u64,
            code: code.0 as u64,
        });
        (&raw mut (*control()).is_answered).write_volatile(0);
        sites::call(QUESTION_SITE, [0]);
        (&raw const (*control()).is_answered).read_volatile()
    };
    if answer == 0 && kind != ASKS_WISHES {
        crate::session::doubt();
    }
    answer
}

pub fn ask_wishes() -> Option<Wishes> {
    // SAFETY: the helper has just written it.
    (ask(ASKS_WISHES, Object::NULL, Object::NULL) != 0)
        .then(|| unsafe { (&raw const (*control()).wishes).read_volatile() })
}

pub fn ask_module(module: Object) -> bool {
    ask(ASKS_MODULE, module, Object::NULL) == MODULE_MATTERS
}

pub fn announce_tasks() {
    ask(ASKS_TASKS, Object::NULL, Object::NULL);
}

/// Lends `take` the helper's answer about `code`, if there is one. It must ask nothing itself.
pub fn ask_code(module: Object, code: Object, take: impl FnOnce(&Choice)) {
    if ask(ASKS_CODE, module, code) != 0 {
        // SAFETY: the helper has just written it, and does not again until the next question.
        take(unsafe { &(*control()).choice });
    }
}
