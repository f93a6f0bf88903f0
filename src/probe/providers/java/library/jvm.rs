//! The functions of JNI and JVMTI that the library calls, by their places in the tables that the specifications give.
//!
//! The wrappers are safe on the terms of JNI: an [`Object`] is null or a live reference of the kind that the call needs.

use core::ffi::{CStr, c_char, c_void};
use core::ptr::null_mut;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::{Acquire, Release};

type Table = *const *const usize;

/// Calls the function at `$index` in the table of `$env`.
macro_rules! call {
    ($env:expr, $index:expr, ($($argument:expr => $ty:ty),*) -> $result:ty) => {
        // SAFETY: the index and the types are those of the specification.
        unsafe {
            let function: extern "C" fn(Table, $($ty),*) -> $result = core::mem::transmute(*(*$env.0).add($index));
            function($env.0, $($argument),*)
        }
    };
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Object(pub *mut c_void);

impl Object {
    pub const NULL: Object = Object(null_mut());

    pub fn some(self) -> Option<Object> {
        (self != Object::NULL).then_some(self)
    }
}

/// The id of a field or of a method.
pub type Id = *mut c_void;

/// A global reference or an id that is set once.
pub struct Kept(AtomicPtr<c_void>);

impl Kept {
    pub const fn new() -> Kept {
        Kept(AtomicPtr::new(null_mut()))
    }

    pub fn set(&self, pointer: *mut c_void) {
        self.0.store(pointer, Release);
    }

    pub fn get(&self) -> Object {
        Object(self.0.load(Acquire))
    }
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Vm(Table);

impl Vm {
    fn environment(self, version: i32) -> Option<Table> {
        let mut table: Table = core::ptr::null();
        (call!(self, 6, (&mut table => &mut Table, version => i32) -> i32) == 0).then_some(table)
    }

    pub fn jni(self) -> Option<Jni> {
        self.environment(0x0001_0008).map(Jni)
    }

    /// The library has one environment for the life of the JVM.
    pub fn jvmti(self) -> Option<Jvmti> {
        if JVMTI.get() == Object::NULL {
            JVMTI.set(self.environment(0x300b_0000)? as *mut c_void);
        }
        Some(jvmti())
    }
}

#[repr(C)]
pub struct Native {
    pub name: *const c_char,
    pub descriptor: *const c_char,
    pub function: *const (),
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Jni(Table);

impl Jni {
    /// Clears any exception, and gives the result if there was none.
    fn checked(self, result: *mut c_void) -> Option<*mut c_void> {
        let has_thrown = call!(self, 228, () -> u8) != 0;
        call!(self, 17, () -> ());
        (!has_thrown && !result.is_null()).then_some(result)
    }

    pub fn define_boot_class(self, name: &CStr, bytes: &[u8]) -> Option<Object> {
        let (start, length) = (bytes.as_ptr(), bytes.len() as i32);
        let class = call!(self, 5, (name.as_ptr() => *const c_char, Object::NULL => Object, start => *const u8, length => i32) -> Id);
        self.checked(class).map(Object)
    }

    pub fn find_class(self, name: &CStr) -> Option<Object> {
        self.checked(call!(self, 6, (name.as_ptr() => *const c_char) -> Id)).map(Object)
    }

    pub fn superclass(self, class: Object) -> Option<Object> {
        call!(self, 10, (class => Object) -> Object).some()
    }

    /// Runs `work`, and then frees the local references that it made.
    pub fn in_frame<T>(self, capacity: i32, work: impl FnOnce() -> T) -> T {
        let is_pushed = call!(self, 19, (capacity => i32) -> i32) == 0;
        self.checked(null_mut());
        let result = work();
        if is_pushed {
            call!(self, 20, (Object::NULL => Object) -> Object);
        }
        result
    }

    /// Tells the JVM that there are this many local references, of which `-Xcheck:jni` would otherwise warn.
    pub fn allow_locals(self, count: usize) {
        call!(self, 26, (count as i32 => i32) -> i32);
        self.checked(null_mut());
    }

    pub fn global(self, object: Object) -> Option<Object> {
        call!(self, 21, (object => Object) -> Object).some()
    }

    pub fn weak(self, object: Object) -> Option<Object> {
        self.checked(call!(self, 226, (object => Object) -> Id)).map(Object)
    }

    pub fn drop_weak(self, object: Object) {
        call!(self, 227, (object => Object) -> ());
    }

    pub fn drop_local(self, object: Object) {
        call!(self, 23, (object => Object) -> ());
    }

    pub fn is_same(self, one: Object, other: Object) -> bool {
        call!(self, 24, (one => Object, other => Object) -> u8) != 0
    }

    pub fn class_of(self, object: Object) -> Object {
        call!(self, 31, (object => Object) -> Object)
    }

    pub fn is_instance(self, object: Object, class: Object) -> bool {
        call!(self, 32, (object => Object, class => Object) -> u8) != 0
    }

    fn member(self, index: usize, class: Object, name: &CStr, descriptor: &CStr) -> Option<Id> {
        self.checked(call!(self, index, (class => Object, name.as_ptr() => *const c_char, descriptor.as_ptr() => *const c_char) -> Id))
    }

    /// Each argument is a reference, or an integer in the low bytes of one.
    pub fn construct(self, class: Object, descriptor: &CStr, arguments: &[Object]) -> Option<Object> {
        let id = self.member(33, class, c"<init>", descriptor)?;
        self.checked(call!(self, 30, (class => Object, id => Id, arguments.as_ptr() => *const Object) -> Id))
            .map(Object)
    }

    /// Calls a static method that returns an object.
    pub fn call(self, class: Object, name: &CStr, descriptor: &CStr, arguments: &[Object]) -> Option<Object> {
        let id = self.member(113, class, name, descriptor)?;
        self.checked(call!(self, 116, (class => Object, id => Id, arguments.as_ptr() => *const Object) -> Id))
            .map(Object)
    }

    pub fn object_field(self, object: Object, id: Id) -> Object {
        call!(self, 95, (object => Object, id => Id) -> Object)
    }

    /// A field of the primitive type that `letter` stands for, as an `i64` or as the bits of an `f64`.
    pub fn primitive_field(self, object: Object, id: Id, letter: u8) -> u64 {
        match letter {
            b'Z' => call!(self, 96, (object => Object, id => Id) -> u8).into(),
            b'B' => call!(self, 97, (object => Object, id => Id) -> i8) as u64,
            b'C' => call!(self, 98, (object => Object, id => Id) -> u16).into(),
            b'S' => call!(self, 99, (object => Object, id => Id) -> i16) as u64,
            b'I' => call!(self, 100, (object => Object, id => Id) -> i32) as u64,
            b'J' => call!(self, 101, (object => Object, id => Id) -> u64),
            b'F' => f64::from(call!(self, 102, (object => Object, id => Id) -> f32)).to_bits(),
            _ => call!(self, 103, (object => Object, id => Id) -> f64).to_bits(),
        }
    }

    pub fn new_string(self, text: &CStr) -> Option<Object> {
        self.checked(call!(self, 167, (text.as_ptr() => *const c_char) -> Id)).map(Object)
    }

    pub fn string_length(self, string: Object) -> usize {
        call!(self, 164, (string => Object) -> u32) as usize
    }

    /// The string must have as many units from `start` on as there is room for.
    pub fn string_units(self, string: Object, start: usize, into: &mut [core::mem::MaybeUninit<u16>]) -> &[u16] {
        let (to, count) = (into.as_mut_ptr().cast(), into.len());
        call!(self, 220, (string => Object, start as i32 => i32, count as i32 => i32, to => *mut u16) -> ());
        // SAFETY: the call has filled them.
        unsafe { core::slice::from_raw_parts(to, count) }
    }

    pub fn array_length(self, array: Object) -> u64 {
        call!(self, 171, (array => Object) -> u32).into()
    }

    pub fn register(self, class: Object, native: &Native) -> Option<()> {
        let result = call!(self, 215, (class => Object, native => &Native, 1 => i32) -> i32);
        self.checked(null_mut());
        (result == 0).then_some(())
    }
}

/// An array that JVMTI has allocated.
pub struct Given<T>(*mut T, usize);

impl<T> Given<T> {
    pub fn items(&mut self) -> &mut [T] {
        // SAFETY: JVMTI has put this many there.
        if self.0.is_null() { &mut [] } else { unsafe { core::slice::from_raw_parts_mut(self.0, self.1) } }
    }
}

impl Given<u8> {
    fn text(start: *mut u8) -> Option<Given<u8>> {
        // SAFETY: JVMTI ends its texts with a NUL.
        (!start.is_null()).then(|| Given(start, unsafe { CStr::from_ptr(start.cast()) }.count_bytes()))
    }
}

impl<T> Drop for Given<T> {
    fn drop(&mut self) {
        call!(jvmti(), 46, (self.0 => *mut T) -> u32);
    }
}

static JVMTI: Kept = Kept::new();

/// The environment that [`Vm::jvmti`] has made.
pub fn jvmti() -> Jvmti {
    Jvmti(JVMTI.get().0 as Table)
}

#[derive(Clone, Copy)]
pub enum Event {
    VmInit = 50,
    ClassFileLoadHook = 54,
    ClassPrepare = 56,
    SampledObjectAlloc = 86,
}

#[derive(Clone, Copy)]
pub enum Capability {
    Retransform = 37,
    SampleAllocations = 43,
}

/// The error is JVMTI's number for it.
type Outcome = Result<(), u32>;

fn outcome(error: u32) -> Outcome {
    if error == 0 { Ok(()) } else { Err(error) }
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Jvmti(Table);

impl Jvmti {
    pub fn set_callbacks(self, callbacks: &[(Event, *const ())]) -> Outcome {
        let mut table = [core::ptr::null(); Event::SampledObjectAlloc as usize - Event::VmInit as usize + 1];
        callbacks.iter().for_each(|&(event, function)| table[event as usize - Event::VmInit as usize] = function);
        outcome(call!(self, 121, (table.as_ptr() => *const *const (), size_of_val(&table) as i32 => i32) -> u32))
    }

    pub fn notify(self, event: Event, on: bool) -> Outcome {
        // SAFETY: this is `SetEventNotificationMode`, which is variadic.
        let function: extern "C" fn(Table, i32, i32, Object, ...) -> u32 =
            unsafe { core::mem::transmute(*(*self.0).add(1)) };
        outcome(function(self.0, on.into(), event as i32, Object::NULL))
    }

    /// Adds a capability, or gives it up.
    pub fn hold(self, capability: Capability, on: bool) -> Outcome {
        outcome(call!(self, if on { 141 } else { 142 }, (&(1 << capability as u32) => &u128) -> u32))
    }

    pub fn run_thread(self, thread: Object, body: extern "C" fn(Jvmti, Jni, usize), argument: usize) -> Outcome {
        const NORMAL_PRIORITY: i32 = 5;
        outcome(
            call!(self, 11, (thread => Object, body as *const () => *const (), argument => usize, NORMAL_PRIORITY => i32) -> u32),
        )
    }

    /// A copy for the JVM to free.
    pub fn copy(self, bytes: &[u8]) -> Option<*mut u8> {
        let mut memory = null_mut();
        outcome(call!(self, 45, (bytes.len() => usize, &mut memory => &mut *mut u8) -> u32)).ok()?;
        // SAFETY: there is room for them.
        unsafe { memory.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Some(memory)
    }

    /// Such as `Ljava/lang/String;` or `[I`.
    pub fn signature(self, class: Object) -> Option<Given<u8>> {
        let mut text = null_mut();
        call!(self, 47, (class => Object, &mut text => &mut *mut u8, 0 => usize) -> u32);
        Given::text(text)
    }

    pub fn fields(self, class: Object) -> Given<Id> {
        let (mut count, mut ids) = (0, null_mut());
        call!(self, 52, (class => Object, &mut count => &mut u32, &mut ids => &mut *mut Id) -> u32);
        Given(ids, count as usize)
    }

    /// The name and the descriptor of a field, unless it is static.
    pub fn instance_field(self, class: Object, id: Id) -> Option<(Given<u8>, Given<u8>)> {
        const STATIC: u32 = 8;
        let (mut modifiers, mut name, mut descriptor) = (STATIC, null_mut(), null_mut());
        call!(self, 61, (class => Object, id => Id, &mut modifiers => &mut u32) -> u32);
        if modifiers & STATIC == 0 {
            call!(self, 59, (class => Object, id => Id, &mut name => &mut *mut u8, &mut descriptor => &mut *mut u8, 0 => usize) -> u32);
        }
        Given::text(name).zip(Given::text(descriptor))
    }

    pub fn hash(self, object: Object) -> u32 {
        let mut hash = 0;
        call!(self, 57, (object => Object, &mut hash => &mut u32) -> u32);
        hash
    }

    pub fn loaded_classes(self) -> Given<Object> {
        let (mut count, mut classes) = (0, null_mut());
        call!(self, 77, (&mut count => &mut u32, &mut classes => &mut *mut Object) -> u32);
        Given(classes, count as usize)
    }

    pub fn retransform(self, classes: &[Object]) -> Outcome {
        outcome(call!(self, 151, (classes.len() as i32 => i32, classes.as_ptr() => *const Object) -> u32))
    }

    pub fn set_sample_interval(self, bytes: u64) -> Outcome {
        outcome(call!(self, 155, (bytes as i32 => i32) -> u32))
    }

    pub fn error_name(self, error: u32) -> Option<Given<u8>> {
        let mut text = null_mut();
        call!(self, 127, (error => u32, &mut text => &mut *mut u8) -> u32);
        Given::text(text)
    }
}
