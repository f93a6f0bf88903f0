//! The class that holds the native methods. It is in `java.lang`, which every loader and every module can see.

use core::ffi::CStr;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Acquire, Release};

use crate::jvm::{Event, Jni, Jvmti, Kept, Object, jvmti};
use crate::{firing, libc, names};

static CLASS: Kept = Kept::new();
static IS_BOUND: AtomicBool = AtomicBool::new(false);

/// Gives what `work` does with the class's name, whose parts have `separator` between them.
pub fn with_name<T>(separator: u8, work: impl FnOnce(&CStr) -> T) -> T {
    let (mut name, separator) = ([0; 40], i32::from(separator));
    let copy = names::hash(&(&raw const CLASS).addr().to_ne_bytes()) as u32;
    // SAFETY: the name has the size that the call is told.
    unsafe {
        libc::snprintf(
            name.as_mut_ptr(),
            name.len(),
            c"java%clang%cRdtraceProbes%08x".as_ptr(),
            separator,
            separator,
            copy,
        )
    };
    work(CStr::from_bytes_until_nul(&name).unwrap_or_default())
}

/// Has `loader` find the class, which makes the JVM remember the answer.
fn find(jni: Jni, loader: Object) -> Option<()> {
    const INITIALIZE: Object = Object(core::ptr::without_provenance_mut(1));
    jni.in_frame(16, || {
        let (class, name) = (jni.find_class(c"java/lang/Class")?, with_name(b'.', |name| jni.new_string(name))?);
        let descriptor = c"(Ljava/lang/String;ZLjava/lang/ClassLoader;)Ljava/lang/Class;";
        jni.call(class, c"forName", descriptor, &[name, INITIALIZE, loader]).map(drop)
    })
}

/// Whether code of this loader's can call the native methods.
pub fn is_seen_by(jni: Jni, loader: Object) -> bool {
    loader == Object::NULL || find(jni, loader).is_some()
}

/// Defines the class and binds its methods, unless an earlier run has.
///
/// The JVM prints a warning if methods of `java.lang` are bound by a thread that is not running the JDK's own code. So
/// they are bound in the event that the JVM sends while `Class.forName` is linking the class.
pub fn define(jni: Jni, bytes: &[u8]) -> Option<()> {
    if CLASS.get() == Object::NULL {
        firing::prepare(jni)?;
        jvmti().notify(Event::ClassPrepare, true).ok()?;
        if let Some(class) = with_name(b'/', |name| jni.define_boot_class(name, bytes)).and_then(|it| jni.global(it)) {
            CLASS.set(class.0);
            find(jni, Object::NULL);
        }
        _ = jvmti().notify(Event::ClassPrepare, false);
    }
    IS_BOUND.load(Acquire).then_some(())
}

pub extern "C" fn prepared(_: Jvmti, jni: Jni, _: Object, class: Object) {
    if jni.is_same(class, CLASS.get()) {
        IS_BOUND.store(firing::bind(jni, class).is_some(), Release);
    }
}
