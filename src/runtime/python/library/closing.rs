//! The `return` of a generator that is dropped or closed halfway.
//!
//! From 3.12 on, one that waits outside any `try` is cleared without being resumed, so the interpreter reports nothing.
//! While such a generator has a `return` probe, the type's finalizer and its `close` method come here first.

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
const CO_GENERATOR: u32 = 0x20;

type Slot = extern "C" fn(Object, Object) -> Object;

static IS_WATCHING: Global<bool> = Global::new(false);
/// They stay, since another interpreter's thread may be about to call one when the slots are restored.
static FINALIZE: Global<Option<Slot>> = Global::new(None);
static CLOSE: Global<Option<Slot>> = Global::new(None);
/// The frame whose `return` has just been fired here. Some releases go on to unwind it.
static RETURNED: Global<Object> = Global::new(Object::NULL);

pub fn is_generator(code: Object) -> bool {
    code.read::<u32>(at::CODE_FLAGS) & CO_GENERATOR != 0
}

pub fn has_returned(frame: Frame) -> bool {
    RETURNED.get() == frame.0
}

pub fn watch(wanted: bool) {
    if IS_WATCHING.replace(wanted) == wanted {
        return;
    }
    let class = api().generator_type;
    let methods = (0..).map(|index| class.get(TYPE_METHODS).plus(32 * index));
    let is_close = |method: &Object| method.get(0).spells(c"close");
    let close = methods.take_while(|method| method.get(0) != Object::NULL).find(is_close).map(|it| it.plus(8));
    let slots: [(_, _, Slot); 2] =
        [(Some(class.plus(TYPE_FINALIZE)), &FINALIZE, on_finalize), (close, &CLOSE, on_close)];
    for (place, original, ours) in slots {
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

/// The frame of `generator`, if it has begun and now waits.
fn waiting(generator: Object) -> Option<Frame> {
    let frame = Frame(generator.plus(GENERATOR_FRAME));
    let is_idle = generator.class() == api().generator_type && generator.read::<i8>(GENERATOR_STATE) < 0;
    (is_idle && frame.offset() > first_offset(frame.code())).then_some(frame)
}

/// Fires the `return` of the generator that closing `generator` comes to first, if no code of that one can run.
fn fire(generator: Object) -> Option<Frame> {
    // The object may have no references left, so only those that it delegates to are counted.
    let (mut generator, mut frame) = (generator, waiting(generator)?);
    while let Some(inner) = generator.attribute(c"gi_yieldfrom").filter(|inner| **inner != api().none) {
        (generator, frame) = (*inner, waiting(*inner)?);
    }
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

fn close(generator: Object, argument: Object, original: &Global<Option<Slot>>) -> Object {
    let is_ours = waiting(generator).is_some() && is_in_main_interpreter();
    let before = is_ours.then(|| quietly(|| fire(generator))).flatten().map(|frame| RETURNED.replace(frame.0));
    let result = original.get().map_or(Object::NULL, |original| original(generator, argument));
    before.inspect(|_| RETURNED.set(Object::NULL));
    result
}

extern "C" fn on_finalize(generator: Object, argument: Object) -> Object {
    close(generator, argument, &FINALIZE)
}

extern "C" fn on_close(generator: Object, argument: Object) -> Object {
    close(generator, argument, &CLOSE)
}
