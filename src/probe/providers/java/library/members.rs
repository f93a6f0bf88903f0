//! What the library knows of a class: where a field is, and how an instance reads. Answers are kept in a table that
//! needs no lock. It holds classes weakly, never frees an entry, and stops growing when it is full.

use core::ptr::null_mut;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::{Acquire, Release};

use crate::jvm::{Id, Jni, Object, jvmti};
use crate::text::Writer;
use crate::{libc, names};

const CELLS: usize = 8192;
const TRIES: usize = 8;
const BOXES: [&[u8]; 8] =
    [b"Boolean;", b"Byte;", b"Character;", b"Short;", b"Integer;", b"Long;", b"Float;", b"Double;"];

#[derive(Clone, Copy)]
pub enum Member {
    /// With the first letter of its descriptor. A boxed value and an enum read as one of their fields.
    Field(Id, u8),
    ArrayLength,
    StringLength,
    /// There is no such field, or the instance reads as the name of its class.
    None,
}

/// The bytes of the key's name follow it, and then those of the class's name and a NUL.
struct Entry {
    class: Object,
    hash: u64,
    name_length: usize,
    member: Member,
}

static TABLE: [AtomicPtr<Entry>; CELLS] = [const { AtomicPtr::new(null_mut()) }; CELLS];

/// A field of `object`, or with an empty name, how the object itself reads.
pub struct Found {
    entry: *mut Entry,
    /// Set if the table had no room.
    owner: Option<Jni>,
}

impl Found {
    /// `None` if memory has run out.
    pub fn of(jni: Jni, object: Object, name: &[u8]) -> Option<Found> {
        let class = jni.class_of(object);
        let found = Found::in_class(jni, class, name);
        jni.drop_local(class);
        found
    }

    fn in_class(jni: Jni, class: Object, name: &[u8]) -> Option<Found> {
        let hash = names::hash(name) ^ u64::from(jvmti().hash(class));
        let cells = (0..TRIES).map(|step| &TABLE[(hash as usize).wrapping_add(step) % CELLS]);
        for entry in cells.clone().map(|cell| cell.load(Acquire)).take_while(|entry| !entry.is_null()) {
            let found = Found { entry, owner: None };
            if found.entry().hash == hash && found.name() == name && jni.is_same(found.entry().class, class) {
                return Some(found);
            }
        }
        let entry = learn(jni, class, name, hash)?;
        let is_kept = cells.into_iter().any(|cell| cell.compare_exchange(null_mut(), entry, Release, Acquire).is_ok());
        Some(Found { entry, owner: (!is_kept).then_some(jni) })
    }

    fn entry(&self) -> &Entry {
        // SAFETY: an entry is freed only by its owner.
        unsafe { &*self.entry }
    }

    fn name(&self) -> &[u8] {
        // SAFETY: `learn` has put it there.
        unsafe { core::slice::from_raw_parts(self.entry.add(1).cast(), self.entry().name_length) }
    }

    pub fn member(&self) -> Member {
        self.entry().member
    }

    /// As Java's source spells it.
    pub fn class_name(&self) -> &[u8] {
        // SAFETY: `learn` has put it there.
        unsafe { core::ffi::CStr::from_ptr(self.name().as_ptr_range().end.cast()) }.to_bytes()
    }

    /// Whether [`Found::class_name`] stays where it is.
    pub fn is_kept(&self) -> bool {
        self.owner.is_none()
    }
}

impl Drop for Found {
    fn drop(&mut self) {
        if let Some(jni) = self.owner {
            jni.drop_weak(self.entry().class);
            // SAFETY: no one else has seen it.
            unsafe { libc::free(self.entry.cast()) };
        }
    }
}

#[cold]
fn learn(jni: Jni, class: Object, name: &[u8], hash: u64) -> Option<*mut Entry> {
    let mut signature = jvmti().signature(class)?;
    let signature = &*signature.items();
    let is_box = signature.strip_prefix(b"Ljava/lang/").is_some_and(|rest| BOXES.contains(&rest));
    let member = jni.in_frame(64, || match (name, signature) {
        (b"length", [b'[', ..]) => Member::ArrayLength,
        (b"length", b"Ljava/lang/String;") => Member::StringLength,
        (b"", _) if is_box => field(jni, class, b"value"),
        (b"", _) => {
            let is_enum =
                |class: &Object| jvmti().signature(*class).is_some_and(|mut it| it.items() == b"Ljava/lang/Enum;");
            lineage(jni, class).find(is_enum).map_or(Member::None, |base| field(jni, base, b"name"))
        }
        _ => field(jni, class, name),
    });
    let room = name.len() + 2 * signature.len() + 16;
    let class = jni.weak(class)?;
    let entry = libc::malloc(size_of::<Entry>() + room).cast::<Entry>();
    if entry.is_null() {
        jni.drop_weak(class);
        return None;
    }
    // SAFETY: there is room for the entry and the bytes after it.
    let mut writer = unsafe {
        entry.write(Entry { class, hash, name_length: name.len(), member });
        Writer::new(entry.add(1).cast(), room)
    };
    writer.put(name);
    writer.put_class_name(signature);
    writer.finish();
    Some(entry)
}

fn lineage(jni: Jni, class: Object) -> impl Iterator<Item = Object> {
    core::iter::successors(Some(class), move |&class| jni.superclass(class))
}

fn field(jni: Jni, class: Object, wanted: &[u8]) -> Member {
    let declared = |class| {
        jvmti().fields(class).items().iter().find_map(|&id| {
            let (mut name, mut descriptor) = jvmti().instance_field(class, id)?;
            (name.items() == wanted).then_some(Member::Field(id, *descriptor.items().first()?))
        })
    };
    lineage(jni, class).find_map(declared).unwrap_or(Member::None)
}
