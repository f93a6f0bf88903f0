//! What the library remembers of each code object that it has asked about.
//!
//! A record hangs in its code's `co_extra`, which CPython frees with the code. So the library keeps no code alive.

use core::cell::{Cell, UnsafeCell};

use crate::control::{self, Global, api, layout};
use crate::list::List;
use crate::object::{Object, Owned, at, kind};
use crate::protocol::{CO_OPTIMIZED, Order};
use crate::values::Read;
use crate::{session, supplied};

const REMEMBERED_MODULES: usize = 2048;

/// The site at one end of a function, and what it is passed.
pub struct Passage {
    pub site: u16,
    pub reads: List<Read>,
}

pub struct Record {
    previous: Cell<Option<&'static Record>>,
    next: Cell<Option<&'static Record>>,
    pub code: Object,
    /// The name of its module.
    module: Option<Owned>,
    /// The entry and the return. They are replaced only between firings.
    passages: UnsafeCell<[Passage; 2]>,
    /// Whether it is the function that imports a module, and a probe on imports is wanted.
    pub is_importer: Cell<bool>,
    /// On 3.11, the rewritten copy of the code, for as long as that lives.
    pub copy: Cell<Object>,
}

static FIRST: Global<Option<&'static Record>> = Global::new(None);
/// The library's place in `co_extra`.
static EXTRA: Global<Option<usize>> = Global::new(None);
static NAME_KEY: Global<Object> = Global::new(Object::NULL);
/// The names of modules, each with whether a function there could have a probe.
static MODULES: [Global<(Object, bool)>; REMEMBERED_MODULES] =
    [const { Global::new((Object::NULL, false)) }; REMEMBERED_MODULES];

impl Passage {
    const NONE: Passage = Passage { site: 0, reads: List::new() };

    fn new(order: &Order, code: Object) -> Passage {
        Passage { site: order.site, reads: Read::all(order, code) }
    }
}

/// The record at this place in the `co_extra` of `code`.
#[inline(always)]
pub fn in_extra(code: Object, index: usize) -> Option<&'static Record> {
    let extra = code.get(layout().code_instructions - 8).some().filter(|extra| index < extra.read(0))?;
    extra.read(8 + 8 * index as u64)
}

impl Record {
    #[inline(always)]
    pub fn of(code: Object) -> Option<&'static Record> {
        in_extra(code, EXTRA.get()?)
    }

    /// Makes the record of `code`, and asks which probes it has.
    pub fn new(code: Object, module: Object) -> Option<&'static Record> {
        let (index, memory) = (EXTRA.get()?, (api().calloc)(1, size_of::<Record>()).some()?);
        if (api().set_extra)(code, index, memory) != 0 {
            (api().clear_error)();
            (api().free)(memory);
            return None;
        }
        let (previous, is_importer, copy) = Default::default();
        let (next, passages) = (Cell::new(FIRST.get()), UnsafeCell::new([Passage::NONE; 2]));
        let module = module.some().map(Object::keep);
        memory.write(0, Record { previous, next, code, module, passages, is_importer, copy });
        let record = Record::of(code)?;
        FIRST.replace(Some(record)).inspect(|next| next.previous.set(Some(record)));
        record.ask();
        Some(record)
    }

    pub fn module(&self) -> Object {
        self.module.as_deref().copied().unwrap_or_default()
    }

    #[inline(always)]
    pub fn passages(&self) -> &[Passage; 2] {
        // SAFETY: only `ask` writes them, and a firing never leads to that.
        unsafe { &*self.passages.get() }
    }

    fn ask(&self) {
        let mut passages = [Passage::NONE; 2];
        if module_matters(self.module()) {
            let take = |[entry, exit]: &[Order; 2]| [Passage::new(entry, self.code), Passage::new(exit, self.code)];
            control::ask_code(self.module(), self.code, |choice| passages = take(&choice.0));
        }
        // SAFETY: no firing is under way, so nothing refers to them.
        unsafe { *self.passages.get() = passages };
        self.is_importer.set(supplied::is_importer(self.code));
    }

    /// Whether the interpreter must report the calls of its code.
    pub fn is_wanted(&self) -> bool {
        self.passages().iter().any(|passage| passage.site != 0)
            || self.is_importer.get()
            || supplied::needs_every_call()
    }

    /// Frees it.
    pub fn discard(&self) {
        EXTRA.get().inspect(|&index| _ = (api().set_extra)(self.code, index, Object::NULL));
    }
}

extern "C" fn free(memory: Object) {
    let Some(memory) = memory.some() else { return };
    // SAFETY: it is the record that `Record::new` has put there, and CPython passes it here once.
    let record = unsafe { (memory.0 as *const Record).read() };
    record.next.get().inspect(|next| next.previous.set(record.previous.get()));
    record.previous.get().map_or(&*FIRST, |previous| &previous.next).set(record.next.get());
    (api().free)(memory);
}

/// The code of every record. Holding it keeps the records from being freed.
pub fn all() -> Option<List<Owned>> {
    let mut all = List::new();
    core::iter::successors(FIRST.get(), |record| record.next.get()).try_for_each(|it| all.push(it.code.keep()))?;
    Some(all)
}

/// Asks again about all that has been asked.
pub fn renew() -> Option<()> {
    if EXTRA.get().is_none() {
        NAME_KEY.set(Owned::new((api().intern)(c"__name__".as_ptr().cast()))?.leak());
        EXTRA.set(Some((api().new_extra)(free).try_into().ok()?));
    }
    MODULES.iter().for_each(|cell| (api().release)(cell.take().0));
    all()?.iter().filter_map(|code| Record::of(**code)).for_each(Record::ask);
    Some(())
}

/// Forgets an interpreter that has gone.
pub fn forget() {
    MODULES.iter().for_each(|cell| _ = cell.take());
    FIRST.set(None);
    EXTRA.set(None);
}

/// The name of the module that has these globals, or null.
pub fn module_name(globals: Object) -> Object {
    let name = globals.some().and_then(|globals| (api().item)(globals, NAME_KEY.get()).some());
    name.filter(|name| name.is(kind::STR)).unwrap_or_default()
}

/// Whether a function of the module with this name could have a probe of its own.
fn module_matters(module: Object) -> bool {
    let cell = &MODULES[module.0 / 16 % REMEMBERED_MODULES];
    if session::wishes().has_functions == 0 {
        return false;
    } else if module == Object::NULL {
        return control::ask_module(module);
    } else if cell.get().0 != module {
        (api().release)(cell.replace((module.keep().leak(), control::ask_module(module))).0);
    }
    cell.get().1
}

/// Whether `code`, or code that it holds, is worth a record.
pub fn may_matter(code: Object, module: Object) -> bool {
    supplied::needs_every_call() || supplied::may_import(code) || module_matters(module)
}

pub fn is_function(code: Object) -> bool {
    code.read::<u32>(at::CODE_FLAGS) & CO_OPTIMIZED != 0
}
