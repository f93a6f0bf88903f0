//! The native methods. Each looks up the plan of its token, fetches the values that the plan names, and calls its site.
//!
//! A method that is running when its class is restored keeps its rewritten code, so a token may come long after its run
//! has ended. It then has no plan, and nothing happens.

use core::cell::UnsafeCell;
use core::ffi::CStr;
use core::mem::MaybeUninit;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::fetched::{FAILED_KIND, FAILED_MISSING, FAILED_NULL, is_failure};
use crate::jvm::{Jni, Jvmti, Kept, Native, Object};
use crate::members::{Found, Member};
use crate::protocol::*;
use crate::text::{self, Texts};
use crate::{names, sites};

/// A plan is written only while its token is not in `TOKENS`. Any bytes are a plan that is safe to follow.
struct Plans(UnsafeCell<[MaybeUninit<Plan>; PLAN_COUNT]>);

// SAFETY: see above.
unsafe impl Sync for Plans {}

static PLAN_TABLE: Plans = Plans(UnsafeCell::new([const { MaybeUninit::zeroed() }; _]));
static TOKENS: [AtomicU32; PLAN_COUNT] = [const { AtomicU32::new(0) }; _];
/// The token that a sample of an allocation fires.
pub static SAMPLE_TOKEN: AtomicU32 = AtomicU32::new(0);

static STRING: Kept = Kept::new();
static LOCKS: [(Kept, &CStr); 2] = [
    (Kept::new(), c"java/util/concurrent/locks/AbstractOwnableSynchronizer"),
    (Kept::new(), c"java/util/concurrent/locks/StampedLock"),
];

/// Finds the classes that a firing needs.
pub fn prepare(jni: Jni) -> Option<()> {
    for (kept, name) in LOCKS.iter().map(|(kept, name)| (kept, *name)).chain([(&STRING, c"java/lang/String")]) {
        kept.set(jni.global(jni.find_class(name)?)?.0);
    }
    Some(())
}

/// Binds the native methods of `class`.
pub fn bind(jni: Jni, class: Object) -> Option<()> {
    let functions = [bare as *const (), numbers as _, mixed as _, wide as _];
    let methods = SHAPES.map(|shape| (METHOD, shape.0)).into_iter().zip(functions);
    for ((name, descriptor), function) in methods.chain([(SHORT_STRING, short_string as _), (LONG_STRING, string as _)])
    {
        jni.register(class, &Native { name: name.as_ptr(), descriptor: descriptor.as_ptr(), function })?;
    }
    Some(())
}

pub fn keep_plans(bytes: &[u8]) {
    for bytes in bytes.as_chunks::<{ size_of::<Plan>() }>().0 {
        // SAFETY: any bytes are a plan, and the helper gives each index only one in a run.
        unsafe {
            let plan = bytes.as_ptr().cast::<Plan>().read_unaligned();
            let index = plan.token as usize % PLAN_COUNT;
            PLAN_TABLE.0.get().cast::<Plan>().add(index).write(plan);
            TOKENS[index].store(plan.token, Release);
        }
    }
}

pub fn forget_plans() {
    TOKENS.iter().filter(|token| token.load(Relaxed) != 0).for_each(|token| token.store(0, Release));
}

#[inline(always)]
fn plan(token: u32) -> Option<&'static Plan> {
    let index = token as usize % PLAN_COUNT;
    // SAFETY: the index is within the table, which starts as zeroes.
    (TOKENS[index].load(Acquire) == token).then(|| unsafe { &*PLAN_TABLE.0.get().cast::<Plan>().add(index) })
}

extern "C" fn bare(jni: Jni, _: Object, token: u32) {
    match plan(token) {
        Some(plan) if plan.count == 0 => sites::call(plan.site, []),
        _ => fire(jni, token, &[], &[]),
    }
}

extern "C" fn numbers(jni: Jni, _: Object, token: u32, a: u64, b: u64, c: u64) {
    fire(jni, token, &[a, b, c], &[]);
}

/// The helper chooses this only if the site passes nothing but the string's text.
extern "C" fn string(jni: Jni, _: Object, token: u32, string: Object) {
    let (Some(plan), mut texts) = (plan(token), Texts::new()) else { return };
    let text = string.some().map_or(Some(0), |string| texts.string(jni, string, plan.text_limit as usize));
    sites::call(plan.site, [text.unwrap_or(FAILED_MISSING)]);
}

macro_rules! short_string {
    ($($word:ident)*) => {
        extern "C" fn short_string(_: Jni, _: Object, token: u32, length: u32, skip: u32, $($word: u64),*) {
            if let Some(plan) = plan(token) {
                text::with_short([$($word),*], skip as usize, length as usize, |text| sites::call(plan.site, [text]));
            }
        }
    };
}
short_string!(a b c d e f g h);

extern "C" fn mixed(jni: Jni, _: Object, token: u32, a: u64, b: u64, p: Object, q: Object) {
    fire(jni, token, &[a, b], &[p, q]);
}

macro_rules! wide {
    ($($number:ident)*; $($object:ident)*) => {
        extern "C" fn wide(jni: Jni, _: Object, token: u32, $($number: u64,)* $($object: Object,)*) {
            fire(jni, token, &[$($number),*], &[$($object),*]);
        }
    };
}
wide!(a b c d e f g h i j k l; m n o p q r s t u v w x);

/// Its numbers are the object's size, and the bytes of allocations that the sample stands for.
pub extern "C" fn sampled(_: Jvmti, jni: Jni, _: Object, object: Object, _: Object, size: u64) {
    // An object is sampled with the probability 1 - e^-x, and e^-x is worked out by squaring a series.
    let small = (size as f64 / SAMPLE_INTERVAL as f64).min(64.0) / 1024.0;
    let start = small * (1.0 - small / 2.0 * (1.0 - small / 3.0));
    let probability = (0..10).fold(start, |chance, _| chance * (2.0 - chance));
    match SAMPLE_TOKEN.load(Acquire) {
        0 => {}
        token => fire(jni, token, &[size, (size as f64 / probability) as u64], &[object]),
    }
}

#[inline(never)]
fn fire(jni: Jni, token: u32, numbers: &[u64], objects: &[Object]) {
    let Some(plan) = plan(token) else { return };
    let is_lock = |object: Object| LOCKS.iter().any(|(class, _)| jni.is_instance(object, class.get()));
    if plan.needs_lock != 0 && !objects.first().and_then(|object| object.some()).is_some_and(is_lock) {
        return;
    }
    let (mut words, mut texts) = ([0; VALUES], Texts::new());
    let mut fetcher = Fetcher { jni, numbers, objects, texts: &mut texts, limit: plan.text_limit as usize };
    for (word, value) in words.iter_mut().zip(&plan.values).take(plan.count.into()) {
        *word = match value.source {
            LIST => fetcher.list(plan, value),
            _ => fetcher.value(plan, value),
        };
    }
    // Fetching can wait at a safepoint, and the run may have ended meanwhile.
    if self::plan(token).is_some() {
        sites::call(plan.site, words);
    }
}

/// A method of it that gives `None` means that there is no such value, or no memory for it.
struct Fetcher<'a> {
    jni: Jni,
    numbers: &'a [u64],
    objects: &'a [Object],
    texts: &'a mut Texts,
    limit: usize,
}

impl Fetcher<'_> {
    #[inline(always)]
    fn value(&mut self, plan: &Plan, value: &Value) -> u64 {
        let index = usize::from(value.index);
        let fetched = match (value.source, self.numbers.get(index), self.objects.get(index)) {
            (INTEGER | FLOAT | DOUBLE, Some(&number), _) => self.number(value.source, number, value.reading),
            (OBJECT, _, Some(&object)) => {
                self.follow(object, plan.paths.get(value.path.into()..).unwrap_or_default(), value.reading)
            }
            _ => None,
        };
        fetched.unwrap_or(FAILED_MISSING)
    }

    #[inline(never)]
    fn list(&mut self, plan: &Plan, list: &Value) -> u64 {
        let mut parts = [&b""[..]; VALUES];
        let values = plan.values.iter().skip(list.index.into()).take(list.length.into());
        for (part, value) in parts.iter_mut().zip(values) {
            *part = match self.value(plan, &Value { reading: TEXT, ..*value }) {
                0 => b"null",
                word if is_failure(word) => b"...",
                // SAFETY: it is a text of this firing's.
                word => unsafe { CStr::from_ptr(word as *const _) }.to_bytes(),
            };
        }
        self.texts.joined(parts.get(..list.length.into()).unwrap_or_default()).unwrap_or(FAILED_MISSING)
    }

    #[inline(always)]
    fn number(&mut self, kind: u8, bits: u64, reading: u8) -> Option<u64> {
        match (kind, reading) {
            (INTEGER, TEXT) => self.texts.integer(bits as i64),
            (INTEGER, DOUBLE) => Some((bits as i64 as f64).to_bits()),
            (_, TEXT) => self.texts.float(f64::from_bits(bits), kind == FLOAT),
            (INTEGER, _) | (_, DOUBLE) => Some(bits),
            _ => Some(crate::fetched::fraction::remove(f64::from_bits(bits), reading)),
        }
    }

    #[inline(never)]
    fn follow(&mut self, object: Object, path: &[u8], reading: u8) -> Option<u64> {
        let (jni, name) = (self.jni, names::each(path).next()?);
        // After the last name, the path stays at the empty one.
        let rest = if name.is_empty() { path } else { path.get(name.len() + 1..)? };
        let is_last = rest.first() == Some(&0);
        if object == Object::NULL {
            return Some(if name.is_empty() && reading == TEXT { 0 } else { FAILED_NULL });
        }
        if name.is_empty() && jni.is_instance(object, STRING.get()) {
            return if reading == TEXT { self.texts.string(jni, object, self.limit) } else { Some(FAILED_KIND) };
        }
        let found = Found::of(jni, object, name)?;
        match found.member() {
            Member::Field(id, b'L' | b'[') => {
                let next = jni.object_field(object, id);
                let word = self.follow(next, rest, reading);
                jni.drop_local(next);
                word
            }
            _ if !is_last => None,
            Member::Field(id, b'F') => self.number(FLOAT, jni.primitive_field(object, id, b'F'), reading),
            Member::Field(id, b'D') => self.number(DOUBLE, jni.primitive_field(object, id, b'D'), reading),
            Member::Field(id, letter) => self.number(INTEGER, jni.primitive_field(object, id, letter), reading),
            Member::ArrayLength => self.number(INTEGER, jni.array_length(object), reading),
            Member::StringLength => self.number(INTEGER, jni.string_length(object) as u64, reading),
            Member::None if !matches!(name, b"" | b"class") => None,
            Member::None if reading != TEXT => Some(FAILED_KIND),
            Member::None if found.is_kept() => Some(found.class_name().as_ptr() as u64),
            Member::None => self.texts.bytes(found.class_name()),
        }
    }
}
