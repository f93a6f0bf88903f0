//! One run of rdtrace in a JVM: from the connection to the restoring of the classes. There is one at a time.

use core::ffi::{CStr, c_char};
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Acquire, Release};

use crate::jvm::{Capability, Event, Jni, Jvmti, Object, Vm, jvmti};
use crate::libc::{self, Buffer, Mutex};
use crate::names::{self, Set};
use crate::protocol::*;
use crate::socket::Socket;
use crate::text::Writer;
use crate::{binding, firing};

/// The most seconds for which a thread of the JVM waits for the helper. After that, the run is over.
const PATIENCE: i64 = 20;

/// What a thread that loads a class needs.
struct Offers {
    /// The connections for commands and for offers.
    sockets: Option<(Socket, Socket)>,
    prefixes: Option<Buffer>,
}

static OFFERS: Mutex<Offers> = Mutex::new(Offers { sockets: None, prefixes: None });
/// The classes that have been rewritten in this run, and those that a command has named.
static REWRITTEN: Mutex<Set> = Mutex::new(Set::EMPTY);
static NAMED: Mutex<Set> = Mutex::new(Set::EMPTY);
static IS_RUNNING: AtomicBool = AtomicBool::new(false);
static MAY_START: AtomicBool = AtomicBool::new(false);
/// The start of the socket's path, from `Agent_OnLoad` until the JVM has started.
static STEM: Mutex<[u8; 108]> = Mutex::new([0; _]);

fn prepare(vm: Vm) -> Option<Jvmti> {
    let jvmti = vm.jvmti()?;
    jvmti.hold(Capability::Retransform, true).ok()?;
    let callbacks = [
        (Event::VmInit, started as *const ()),
        (Event::ClassFileLoadHook, offer as _),
        (Event::ClassPrepare, binding::prepared as _),
        (Event::SampledObjectAlloc, firing::sampled as _),
    ];
    jvmti.set_callbacks(&callbacks).ok().and(Some(jvmti))
}

/// It never fails, since that would stop the JVM. One that starts after rdtrace has gone runs as if it had no agent.
#[unsafe(no_mangle)]
extern "C" fn Agent_OnLoad(vm: Vm, stem: *const c_char, _: usize) -> i32 {
    if let Some(jvmti) = prepare(vm) {
        // SAFETY: the option is null or a text, and there is room for as much as the call is told.
        STEM.with(|kept| unsafe { libc::snprintf(kept.as_mut_ptr(), kept.len(), c"%s".as_ptr(), stem) });
        _ = jvmti.notify(Event::VmInit, true);
    }
    0
}

extern "C" fn started(_: Jvmti, jni: Jni, _: Object) {
    let stem = STEM.with(|kept| *kept);
    if CStr::from_bytes_until_nul(&stem).is_ok_and(|stem| begin(jni, stem).is_some()) {
        wait_until(|| MAY_START.load(Acquire) || !IS_RUNNING.load(Acquire));
    }
}

#[unsafe(no_mangle)]
extern "C" fn Agent_OnAttach(vm: Vm, stem: *const c_char, _: usize) -> i32 {
    // SAFETY: the option is a text if it is not null.
    let stem = (!stem.is_null()).then(|| unsafe { CStr::from_ptr(stem) });
    prepare(vm).and_then(|_| begin(vm.jni()?, stem?)).map_or(-1, |()| 0)
}

fn wait_until(mut is_so: impl FnMut() -> bool) -> bool {
    (0..PATIENCE * 1000).any(|_| is_so() || libc::usleep(1000) > 0)
}

fn begin(jni: Jni, stem: &CStr) -> Option<()> {
    // The run before may still be restoring its classes.
    wait_until(|| !IS_RUNNING.swap(true, Acquire)).then_some(())?;
    let begun = Socket::connect(stem, None).and_then(|commands| {
        let offers = Socket::connect(stem, Some(PATIENCE)).or_else(|| {
            commands.close();
            None
        })?;
        OFFERS.with(|it| it.sockets = Some((commands, offers)));
        jni.in_frame(16, || {
            let name = jni.new_string(c"rdtrace")?;
            let thread = jni.construct(jni.find_class(c"java/lang/Thread")?, c"(Ljava/lang/String;)V", &[name])?;
            jvmti().run_thread(thread, serve, commands.0 as usize).ok()
        })
    });
    if begun.is_none() {
        finish(disconnect());
    }
    begun
}

/// Ends the offers. Gives the connection for commands, whose closing tells the helper that all is undone.
fn disconnect() -> Option<Socket> {
    let (commands, offers) = OFFERS.with(|it| {
        it.prefixes = None;
        it.sockets.take()
    })?;
    offers.close();
    Some(commands)
}

fn finish(commands: Option<Socket>) {
    IS_RUNNING.store(false, Release);
    commands.into_iter().for_each(Socket::close);
}

/// The library's own thread.
extern "C" fn serve(_: Jvmti, jni: Jni, socket: usize) {
    let socket = Socket(socket as i32);
    while let Some((kind, message)) = socket.receive() {
        let mut answer = [0; 8192];
        // SAFETY: the writer is finished before the array goes.
        let mut writer = unsafe { Writer::new(answer.as_mut_ptr(), answer.len()) };
        if let Err(error) = jni.in_frame(16, || obey(jni, kind, message, &mut writer)) {
            put_error(&mut writer, error);
        }
        writer.finish();
        if kind != PLANS {
            socket.send(kind, names::each(&answer).next().unwrap_or_default());
        }
    }
    firing::forget_plans();
    _ = sample(0);
    _ = jvmti().notify(Event::ClassFileLoadHook, false);
    let commands = disconnect();
    jni.in_frame(16, || retransform(jni, &REWRITTEN, |_, _| {}));
    finish(commands);
}

fn put_error(writer: &mut Writer, error: u32) {
    writer.put(jvmti().error_name(error).as_mut().map_or(b"an error", |name| name.items()));
}

fn obey(jni: Jni, kind: u32, message: Buffer, answer: &mut Writer) -> Result<(), u32> {
    const INVALID_CLASS: u32 = 21;
    match kind {
        NAME => binding::with_name(b'/', |name| answer.put(name.to_bytes())),
        OPEN => binding::define(jni, message.bytes()).ok_or(INVALID_CLASS)?,
        WATCH => {
            let is_on = !message.bytes().is_empty();
            OFFERS.with(|it| it.prefixes = Some(message));
            jvmti().notify(Event::ClassFileLoadHook, is_on)?;
        }
        RETRANSFORM => {
            NAMED.with(|set| names::each(message.bytes()).for_each(|name| set.insert(name)));
            retransform(jni, &NAMED, |name, error| {
                answer.put(name);
                answer.put(b";");
                put_error(answer, error);
                answer.put(b";");
            });
        }
        SAMPLE => sample(message.bytes().first_chunk().map_or(0, |bytes| u32::from_le_bytes(*bytes)))?,
        GO => MAY_START.store(true, Release),
        PLANS => firing::keep_plans(message.bytes()),
        _ => {}
    }
    Ok(())
}

/// Only one agent at a time can sample, so the capability is held no longer than it is needed.
fn sample(token: u32) -> Result<(), u32> {
    match (firing::SAMPLE_TOKEN.swap(token, Release), token) {
        (0, 0) | (1.., 1..) => Ok(()),
        (_, 0) => {
            jvmti().notify(Event::SampledObjectAlloc, false).and(jvmti().hold(Capability::SampleAllocations, false))
        }
        _ => {
            jvmti().hold(Capability::SampleAllocations, true)?;
            jvmti().set_sample_interval(SAMPLE_INTERVAL)?;
            jvmti().notify(Event::SampledObjectAlloc, true)
        }
    }
}

/// Gives what `work` does with the name of `class`, unless that is an array.
fn with_name<T>(class: Object, work: impl FnOnce(&[u8]) -> T) -> Option<T> {
    match jvmti().signature(class)?.items() {
        [b'L', name @ .., b';'] => Some(work(name)),
        _ => None,
    }
}

/// Retransforms the loaded classes that are in `set`, which it empties.
fn retransform(jni: Jni, set: &Mutex<Set>, mut on_failure: impl FnMut(&[u8], u32)) {
    let mut loaded = jvmti().loaded_classes();
    let (loaded, mut count) = (loaded.items(), 0);
    jni.allow_locals(loaded.len());
    for index in 0..loaded.len() {
        let class = loaded[index];
        match loaded.get_mut(count) {
            Some(place) if with_name(class, |name| set.with(|set| set.contains(name))) == Some(true) => {
                (*place, count) = (class, count + 1);
            }
            _ => jni.drop_local(class),
        }
    }
    set.with(Set::clear);
    retransform_each(loaded.get(..count).unwrap_or_default(), &mut on_failure);
}

/// Each call stops the JVM once, and does all or nothing. So the classes go together, and are halved if that fails.
fn retransform_each(classes: &[Object], on_failure: &mut dyn FnMut(&[u8], u32)) {
    match (classes, (!classes.is_empty()).then(|| jvmti().retransform(classes))) {
        (&[class], Some(Err(error))) => _ = with_name(class, |name| on_failure(name, error)),
        (_, Some(Err(_))) => {
            let (first, second) = classes.split_at(classes.len() / 2);
            retransform_each(first, on_failure);
            retransform_each(second, on_failure);
        }
        _ => {}
    }
}

impl Offers {
    /// The helper's answer. If it gives none, the run ends.
    fn ask(&self, name: Option<&[u8]>, bytes: &[u8]) -> Option<Buffer> {
        let ((commands, offers), prefixes) = self.sockets.zip(self.prefixes.as_ref())?;
        names::each(prefixes.bytes()).find(|prefix| name.is_none_or(|name| name.starts_with(prefix)))?;
        let answer = offers.send(OFFER, bytes).and_then(|()| {
            loop {
                match offers.receive()? {
                    (PLANS, plans) => firing::keep_plans(plans.bytes()),
                    (_, answer) => return Some(answer),
                }
            }
        });
        match &answer {
            Some(answer) => names::each(answer.bytes()).take(1).for_each(|name| REWRITTEN.with(|set| set.insert(name))),
            None => [commands, offers].into_iter().for_each(Socket::shut),
        }
        answer
    }
}

#[allow(clippy::too_many_arguments)]
extern "C" fn offer(
    jvmti: Jvmti,
    jni: Jni,
    _redefined: Object,
    loader: Object,
    name: *const c_char,
    _domain: Object,
    length: u32,
    bytes: *const u8,
    new_length: &mut u32,
    new_bytes: &mut *mut u8,
) {
    // SAFETY: the name is null or a text, and the class has this many bytes.
    let (name, bytes) = unsafe {
        (
            (!name.is_null()).then(|| CStr::from_ptr(name).to_bytes()),
            core::slice::from_raw_parts(bytes, length as usize),
        )
    };
    let Some(answer) = OFFERS.with(|it| it.ask(name, bytes)) else { return };
    let Some(name) = names::each(answer.bytes()).next() else { return };
    let rewritten = answer.bytes().get(name.len() + 1..).unwrap_or_default();
    if !binding::is_seen_by(jni, loader) {
        OFFERS.with(|it| it.sockets.and_then(|(_, offers)| offers.send(BLIND, name)));
    } else if let Some(copy) = jvmti.copy(rewritten) {
        (*new_length, *new_bytes) = (rewritten.len() as u32, copy);
    }
}
