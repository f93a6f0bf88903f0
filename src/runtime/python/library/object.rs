//! Reading and writing CPython's objects.
//!
//! These functions are not marked unsafe, though each trusts its caller to give the address of a live object of the right
//! type, as the interpreter's own macros do.

use core::ffi::CStr;

use crate::control::{api, layout};
pub use crate::protocol::Object;

/// Offsets that are the same in every release.
pub mod at {
    pub const TYPE: u64 = 8;
    pub const SIZE: u64 = 16;
    pub const BYTES: u64 = 32;
    pub const TYPE_NAME: u64 = 24;
    pub const TYPE_FLAGS: u64 = 168;
    pub const CODE_CONSTANTS: u64 = 24;
    pub const CODE_HANDLERS: u64 = 40;
    pub const CODE_FLAGS: u64 = 48;
    pub const CODE_LOCAL_NAMES: u64 = 96;
    pub const CODE_LOCAL_KINDS: u64 = 104;
    pub const CODE_FILE: u64 = 112;
    pub const CODE_NAME: u64 = 120;
    pub const CODE_QUALIFIED_NAME: u64 = 128;
    pub const CODE_LOCATIONS: u64 = 136;
    pub const THREAD_INTERPRETER: u64 = 16;
}

/// The bits of `tp_flags` that tell what a type derives from.
pub mod kind {
    pub const INT: u64 = 1 << 24;
    pub const TUPLE: u64 = 1 << 26;
    pub const BYTES: u64 = 1 << 27;
    pub const STR: u64 = 1 << 28;
    pub const DICT: u64 = 1 << 29;
    pub const EXCEPTION: u64 = 1 << 30;
}

impl Object {
    pub const NULL: Object = Object(0);

    #[inline(always)]
    pub fn some(self) -> Option<Object> {
        (self.0 != 0).then_some(self)
    }

    #[inline(always)]
    pub fn plus(self, offset: u64) -> Object {
        Object(self.0.wrapping_add(offset as usize))
    }

    #[inline(always)]
    pub fn read<T: Copy>(self, offset: u64) -> T {
        // SAFETY: see the head of this file.
        unsafe { (self.plus(offset).0 as *const T).read() }
    }

    #[inline(always)]
    pub fn write<T>(self, offset: u64, value: T) {
        // SAFETY: see the head of this file.
        unsafe { (self.plus(offset).0 as *mut T).write(value) }
    }

    #[inline(always)]
    pub fn get(self, offset: u64) -> Object {
        self.read(offset)
    }

    /// The object behind a word of a frame, whose low bits are tags from 3.14 on.
    #[inline(always)]
    pub fn get_tagged(self, offset: u64) -> Object {
        Object(self.get(offset).0 & !3)
    }

    #[inline(always)]
    pub fn class(self) -> Object {
        self.get(at::TYPE)
    }

    #[inline(always)]
    pub fn is(self, kind: u64) -> bool {
        self.class().read::<u64>(at::TYPE_FLAGS) & kind != 0
    }

    /// The length of a tuple, a list, a `bytes` or a `str`.
    #[inline(always)]
    pub fn size(self) -> u64 {
        self.read(at::SIZE)
    }

    /// An item of a tuple.
    pub fn item(self, index: u64) -> Object {
        self.item_place(index).get(0)
    }

    pub fn item_place(self, index: u64) -> Object {
        self.plus(layout().tuple_items + 8 * index)
    }

    /// The contents of a `bytes`, for as long as it lives.
    pub fn bytes<'a>(self) -> &'a [u8] {
        // SAFETY: see the head of this file.
        unsafe { core::slice::from_raw_parts(self.plus(at::BYTES).0 as *const u8, self.size() as usize) }
    }

    /// Whether a `str` is `text`.
    pub fn equals(self, text: &CStr) -> bool {
        self.size() == text.count_bytes() as u64 && (api().equals)(self, text.as_ptr()) == 0
    }

    /// Whether the C string at this address is `text`.
    pub fn spells(self, text: &CStr) -> bool {
        (0..).zip(text.to_bytes_with_nul()).all(|(at, &byte)| self.read::<u8>(at) == byte)
    }

    /// A new reference to it.
    pub fn keep(self) -> Owned {
        (api().keep)(self);
        Owned(self)
    }

    pub fn attribute(self, name: &CStr) -> Option<Owned> {
        Owned::new((api().attribute)(self, name.as_ptr()))
    }
}

/// A reference, which is given up when this is dropped.
#[repr(transparent)]
pub struct Owned(Object);

impl Owned {
    /// Takes the result of a call of CPython's. If that has failed, the error is cleared.
    pub fn new(result: Object) -> Option<Owned> {
        if result == Object::NULL {
            (api().clear_error)();
        }
        result.some().map(Owned)
    }

    pub fn leak(self) -> Object {
        core::mem::ManuallyDrop::new(self).0
    }
}

impl core::ops::Deref for Owned {
    type Target = Object;

    fn deref(&self) -> &Object {
        &self.0
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        (api().release)(self.0);
    }
}

/// An `_PyInterpreterFrame`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Frame(pub Object);

impl Frame {
    /// The innermost frame of a thread, or a null one.
    #[inline(always)]
    pub fn of(thread: Object) -> Frame {
        let head = thread.get(layout().thread_frame);
        Frame(match layout().minor {
            11 => head.get(8),
            12 => head.get(0),
            _ => head,
        })
    }

    #[inline(always)]
    pub fn current() -> Frame {
        Frame::of((api().thread)())
    }

    /// A frame that only marks a call from C may have something other than code here.
    #[inline(always)]
    pub fn code(self) -> Object {
        self.0.get_tagged(layout().frame_code)
    }

    pub fn globals(self) -> Object {
        self.0.get(layout().frame_globals)
    }

    pub fn previous(self) -> Option<Frame> {
        self.0.get(layout().frame_previous).some().map(Frame)
    }

    #[inline(always)]
    pub fn instruction(self) -> Object {
        self.0.get(layout().frame_instruction)
    }

    /// The offset of its instruction, in bytes.
    pub fn offset(self) -> i32 {
        self.instruction().0.wrapping_sub(self.code().plus(layout().code_instructions).0) as i32
    }

    /// A local variable, or beyond those a word of its stack.
    #[inline(always)]
    pub fn local(self, index: u64) -> Object {
        self.0.get_tagged(layout().frame_locals + 8 * index)
    }
}

/// The offset in bytes of the instruction with which a function's own code begins.
pub fn first_offset(code: Object) -> i32 {
    2 * code.read::<i32>(layout().code_instructions - 16)
}

pub fn is_in_main_interpreter() -> bool {
    (api().thread)().get(at::THREAD_INTERPRETER) == (api().main_interpreter)()
}

/// Runs `work` with the thread's pending error put aside, and with no collection, which could run the program's code.
pub fn quietly<T>(work: impl FnOnce() -> T) -> T {
    let [mut class, mut value, mut traceback] = [Object::NULL; 3];
    (api().take_error)(&mut class, &mut value, &mut traceback);
    let was_collecting = (api().disable_gc)() != 0;
    let result = work();
    if was_collecting {
        (api().enable_gc)();
    }
    (api().restore_error)(class, value, traceback);
    result
}

/// A function that takes its arguments as `vectorcall` passes them.
pub type Callback = extern "C" fn(Object, Object, usize, Object) -> Object;

/// A Python function that calls `callback`. It is never freed, since a call of it may be what takes it out of use.
pub fn new_function(callback: Callback) -> Option<Object> {
    const FASTCALL: u64 = 0x80;
    const VECTORCALL: u64 = 48;
    let definition = (api().calloc)(4, 8).some()?;
    definition.write(0, c"rdtrace".as_ptr());
    definition.write(8, callback);
    definition.write(16, FASTCALL);
    let function = Owned::new((api().new_function)(definition, Object::NULL, Object::NULL, Object::NULL))?.leak();
    // CPython's own wrapper would cost time, and could raise `RecursionError` where the program would have none.
    function.write(VECTORCALL, callback);
    Some(function)
}
