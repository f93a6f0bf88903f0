//! The probes of the `python` provider that an interpreter was built without. They pass what the built-in ones do.

use crate::arch::sites;
use crate::control::{Global, api};
use crate::object::{Frame, Object, Owned, at, new_function, quietly};
use crate::protocol::Supplied;
use crate::session::{self, wishes};
use crate::values::{self, ascii, text};

/// The function that is in `gc.callbacks`, and that list while it is.
static COLLECTOR: Global<Object> = Global::new(Object::NULL);
static CALLBACKS: Global<Object> = Global::new(Object::NULL);

#[inline(always)]
fn site(probe: Supplied) -> Option<u16> {
    Some(wishes().supplied[probe as usize]).filter(|&site| site != 0)
}

#[inline(always)]
pub fn has(probe: Supplied) -> bool {
    site(probe).is_some()
}

pub fn needs_resumptions() -> bool {
    has(Supplied::FunctionEntry) || has(Supplied::FunctionReturn)
}

pub fn needs_every_call() -> bool {
    // Only rewritten code reports its exceptions on 3.11.
    needs_resumptions() || has(Supplied::Exception) && crate::control::layout().minor == 11
}

pub fn needs_imports() -> bool {
    has(Supplied::ImportStart) || has(Supplied::ImportDone)
}

/// Fires a probe with some objects as text, and then a number.
fn fire<const COUNT: usize>(site: u16, objects: [Object; COUNT], number: i64) {
    let mut words = [number as u64; 12];
    if objects.iter().zip(&mut words).all(|(&object, word)| ascii(object).map(|text| *word = text).is_some()) {
        return sites::call(site, words);
    }
    quietly(|| {
        let mut held = [const { None }; COUNT];
        objects.iter().zip(&mut words).zip(&mut held).for_each(|((&object, word), held)| *word = text(object, held));
        sites::call(site, words);
    });
}

/// Fires `function-entry` or `function-return`, if it is wanted.
#[inline(always)]
pub fn function(probe: Supplied, frame: impl FnOnce() -> Frame) {
    #[inline(never)]
    fn at_frame(site: u16, frame: Frame) {
        let code = frame.code();
        // Rewritten code has instructions without a line. Where they report an entry, it is the first.
        let line = Some((api().line)(code, frame.offset())).filter(|&line| line >= 0);
        let line = line.unwrap_or_else(|| (api().line)(code, -1));
        fire(site, [code.get(at::CODE_FILE), code.get(at::CODE_NAME)], line.into());
    }
    if let Some(site) = site(probe) {
        at_frame(site, frame());
    }
}

/// Fires `exception`, if this is the frame in which `exception` has been raised.
pub fn exception(frame: Frame, exception: Object) {
    const EXCEPTION_TRACEBACK: u64 = 40;
    const TRACEBACK_NEXT: u64 = 16;
    const TRACEBACK_FRAME: u64 = 24;
    const TRACEBACK_OFFSET: u64 = 32;
    const FRAME_DATA: u64 = 24;
    // The collector's mark for an object that has been finalized, which means nothing for a traceback.
    const FLAGS: u64 = 8u64.wrapping_neg();
    const IS_SEEN: u64 = 1;
    let (Some(site), Some(traceback)) = (site(Supplied::Exception), exception.get(EXCEPTION_TRACEBACK).some()) else {
        return;
    };
    let is_first = traceback != api().none
        && traceback.get(TRACEBACK_NEXT) == Object::NULL
        && traceback.get(TRACEBACK_FRAME).get(FRAME_DATA) == frame.0;
    // On 3.11, each handler in the frame reports it.
    if !is_first || traceback.read::<u64>(FLAGS) & IS_SEEN != 0 {
        return;
    }
    traceback.write(FLAGS, traceback.read::<u64>(FLAGS) | IS_SEEN);
    quietly(|| {
        let (code, message) = (frame.code(), values::message(exception));
        let message = message.as_deref().copied().unwrap_or(api().none);
        let line = (api().line)(code, traceback.read(TRACEBACK_OFFSET));
        fire(site, [exception, message, code.get(at::CODE_FILE), code.get(at::CODE_NAME)], line.into());
    });
}

pub fn may_import(code: Object) -> bool {
    needs_imports() && code.get(at::CODE_FILE).equals(c"<frozen importlib._bootstrap>")
}

/// Whether `code` is the function whose calls the built-in probes on imports enclose.
pub fn is_importer(code: Object) -> bool {
    may_import(code) && code.get(at::CODE_NAME).equals(c"_find_and_load")
}

#[cold]
pub fn import(probe: Supplied, frame: Frame, is_found: bool) {
    // `importlib.import_module` comes this way too, even for a module that is loaded. The built-in probes leave it out.
    let caller = frame.previous().and_then(|caller| caller.code().some()).filter(|it| it.class() == api().code_type);
    let is_direct = !caller.is_some_and(|code| code.get(at::CODE_NAME).equals(c"_gcd_import"));
    if let (Some(site), Some(name), true) = (site(probe), frame.local(0).some(), is_direct) {
        fire(site, [name], is_found.into());
    }
}

extern "C" fn on_collection(_: Object, arguments: Object, _: usize, _: Object) -> Object {
    let number = |key: &core::ffi::CStr| {
        (api().item_named)(arguments.get(8), key.as_ptr()).some().map_or(0, |it| (api().signed)(it, &mut 0))
    };
    let (probe, number) = match arguments.get(0).equals(c"start") {
        true => (Supplied::GcStart, number(c"generation")),
        false => (Supplied::GcDone, number(c"collected") + number(c"uncollectable")),
    };
    site(probe).inspect(|&site| fire(site, [], number));
    session::keep_up();
    api().none.keep().leak()
}

/// `gc.callbacks`, from a `gc` module of the library's own. An import would change `sys.modules`.
fn callbacks() -> Option<Owned> {
    let entries = (0..).map(|index| api().built_in_modules.get(0).plus(16 * index));
    let mut entries = entries.take_while(|entry| entry.get(0) != Object::NULL);
    let entry = entries.find(|entry| entry.get(0).spells(c"gc"))?;
    let module = Owned::new((api().new_module)(c"gc".as_ptr()))?;
    let definition = entry.read::<extern "C" fn() -> Object>(8)().some()?;
    ((api().fill_module)(*module, definition) == 0).then(|| module.attribute(c"callbacks"))?
}

/// Puts the library's function into `gc.callbacks` or takes it out, as the wishes are.
pub fn watch_collections() -> Option<()> {
    const LIST_ITEMS: u64 = 24;
    let is_wanted = has(Supplied::GcStart) || has(Supplied::GcDone);
    match CALLBACKS.get().some() {
        None if is_wanted => {
            COLLECTOR.set(COLLECTOR.get().some().or_else(|| new_function(on_collection))?);
            let list = callbacks().filter(|list| (api().append)(**list, COLLECTOR.get()) == 0)?;
            CALLBACKS.set(list.leak());
        }
        Some(list) if !is_wanted => {
            let place = (0..list.size()).find(|index| list.get(LIST_ITEMS).get(8 * index) == COLLECTOR.get());
            place.inspect(|&at| _ = (api().set_slice)(list, at as isize, at as isize + 1, Object::NULL));
            (api().release)(CALLBACKS.take());
        }
        _ => {}
    }
    Some(())
}

/// Forgets an interpreter that has gone.
pub fn forget() {
    COLLECTOR.take();
    CALLBACKS.take();
}
