//! The `return` of a generator that is dropped or closed halfway.
//!
//! From 3.12 on, one that waits outside any `try` is cleared without being resumed, so the interpreter reports nothing.
//! While such a generator has a `return` probe, the finalizers and `close` methods of generators and of what may
//! await them come here first.

use core::ffi::CStr;

use crate::control::{Global, api};
use crate::events;
use crate::object::{Frame, Object, Owned, at, first_offset, is_in_main_interpreter, quietly};
use crate::records::Record;
use crate::tables::handlers;
use crate::values::Outcome;

const TYPE_METHODS: u64 = 232;
const TYPE_FINALIZE: u64 = 392;
const GENERATOR_STATE: u64 = 67;
const GENERATOR_FRAME: u64 = 72;
const GENERATOR_FINALIZER: u64 = 56;
const CO_GENERATOR: u32 = 0x20;
const CO_ASYNC_GENERATOR: u32 = 0x200;

type Slot = extern "C" fn(Object, Object) -> Object;

static IS_WATCHING: Global<bool> = Global::new(false);
/// They stay, since another interpreter's thread may be about to call one when the slots are restored.
static ORIGINALS: [Global<Option<Slot>>; 5] = [const { Global::new(None) }; 5];
/// The frame whose `return` has just been fired here. Some releases go on to unwind it.
static RETURNED: Global<Object> = Global::new(Object::NULL);

pub fn is_generator(code: Object) -> bool {
    code.read::<u32>(at::CODE_FLAGS) & (CO_GENERATOR | CO_ASYNC_GENERATOR) != 0
}

pub fn has_returned(frame: Frame) -> bool {
    RETURNED.get() == frame.0
}

pub fn watch(wanted: bool) {
    if IS_WATCHING.replace(wanted) == wanted {
        return;
    }
    let close_method = |class: Object| {
        let methods = (0..).map(|index| class.get(TYPE_METHODS).plus(32 * index));
        let mut methods = methods.take_while(|method| method.get(0) != Object::NULL);
        methods.find(|method| method.get(0).spells(c"close")).map(|method| method.plus(8))
    };
    let slots: [(_, Slot); 5] = [
        (Some(api().generator_type.plus(TYPE_FINALIZE)), close::<0>),
        (Some(api().coroutine_type.plus(TYPE_FINALIZE)), close::<1>),
        (Some(api().async_generator_type.plus(TYPE_FINALIZE)), close::<2>),
        (close_method(api().generator_type), close::<3>),
        (close_method(api().coroutine_type), close::<4>),
    ];
    for ((place, ours), original) in slots.into_iter().zip(&ORIGINALS) {
        match place {
            Some(place) if wanted => {
                original.set(place.read(0));
                place.write(0, ours);
            }
            Some(place) => place.write(0, original.get()),
            None => {}
        }
    }
}

/// The frame of `generator` if it has begun and now waits, and the attribute that tells what for.
fn waiting(generator: Object) -> Option<(Frame, &'static CStr)> {
    let attribute = match generator.class() {
        class if class == api().generator_type => c"gi_yieldfrom",
        class if class == api().coroutine_type => c"cr_await",
        // One that has a finalizer is left to its event loop, which throws an exception into it.
        class if class == api().async_generator_type && generator.get(GENERATOR_FINALIZER) == Object::NULL => {
            c"ag_await"
        }
        _ => return None,
    };
    let frame = Frame(generator.plus(GENERATOR_FRAME));
    (generator.read::<i8>(GENERATOR_STATE) < 0 && frame.offset() > first_offset(frame.code()))
        .then_some((frame, attribute))
}

/// Fires the `return` of the generator that closing `generator` comes to first, if no code of that one can run.
fn fire(mut generator: Object) -> Option<Frame> {
    let frame = loop {
        let (frame, attribute) = waiting(generator)?;
        // Each is kept alive by the frame of the one before.
        match *generator.attribute(attribute)? {
            inner if inner == api().none => break frame,
            inner => generator = inner,
        }
    };
    let (code, record) = (frame.code(), Record::of(frame.code())?);
    let handler = |offset: i32| {
        handlers(code.get(at::CODE_HANDLERS).bytes()).find(|it| it.covers(offset as u32 / 2)).map(|it| it.target)
    };
    // The compiler puts one handler of its own round all of a generator.
    (handler(frame.offset()) == handler(first_offset(code))).then_some(())?;
    let exception = Owned::new((api().call)(api().generator_exit.get(0)))?;
    events::pass(record, 1, || frame, Outcome { result: Object::NULL, exception: *exception });
    Some(frame)
}

extern "C" fn close<const SLOT: usize>(generator: Object, argument: Object) -> Object {
    let is_ours = waiting(generator).is_some() && is_in_main_interpreter();
    let before = is_ours.then(|| quietly(|| fire(generator))).flatten().map(|frame| RETURNED.replace(frame.0));
    let result = ORIGINALS[SLOT].get().map_or(Object::NULL, |original| original(generator, argument));
    before.inspect(|&before| RETURNED.set(before));
    result
}
