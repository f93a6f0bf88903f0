//! glibc's mutexes, read-write locks and joins, which keep the id of the thread that is waited for.
//!
//! The kernel tells only which word a thread sleeps on. The words around it show what kind of lock that is, since the
//! layouts are part of glibc's ABI. musl's default mutex keeps no holder.

use super::threads::{Futex, Holder, Lock, Subject, Threads};
use super::{Runtime, Unloadable};
use crate::elf::Module;
use crate::unwind::Reader;

pub const RUNTIME: Runtime = Runtime { threads: Some(Pthreads::load), ..Runtime::PLAIN };

/// The bits that a mutex's kind can have: its type, and whether it is robust, inherits priority, is shared or elides.
const KINDS: u32 = 0x3b3;
const ROBUST_OR_INHERITING: u32 = 0x30;
/// The part of such a mutex's word that is its holder.
const HOLDER: u32 = 0x3fff_ffff;
/// The kernel gives out no id this large.
const MOST_IDS: u32 = 1 << 22;
/// The bits of a read-write lock's first word that are set while a writer has it.
const WRITE_LOCKED: u32 = 3;

struct Pthreads;

impl Pthreads {
    fn load(modules: &[Module], _: &Reader) -> Result<(Module, Box<dyn Threads>), Unloadable> {
        Ok((modules.iter().find(|module| module.is_main).ok_or(Unloadable::Absent)?.clone(), Box::new(Pthreads)))
    }
}

fn words<const N: usize>(address: u64, reader: &Reader) -> Option<[u32; N]> {
    let bytes = reader.bytes(address, 4 * N as u64).filter(|_| address.is_multiple_of(8))?;
    Some(std::array::from_fn(|index| u32::from_ne_bytes(bytes.as_chunks().0[index])))
}

fn mutex(thread: &Subject, Futex { address, value }: Futex, reader: &Reader) -> Option<Lock> {
    let [word, _count, owner, users, kind] = words(address, reader)?;
    let is_contended = if kind & ROBUST_OR_INHERITING == 0 { word == 2 } else { word & HOLDER == owner };
    let is_sound = kind & !KINDS == 0 && (1..MOST_IDS).contains(&owner) && (1..MOST_IDS).contains(&users);
    (is_contended && is_sound && value.is_none_or(|value| value == word)).then(|| {
        let holder = match owner as i32 {
            owner if (thread.roster.has)(owner) => Holder::Thread(owner),
            // So it is with a mutex that was locked when its process was forked, too.
            owner => Holder::Other(format!("thread {owner}, which has ended or is another process's")),
        };
        Lock { name: format!("mutex {address:#x}"), holder }
    })
}

/// Readers sleep on its third word, and writers on its fourth.
fn read_write_lock(thread: &Subject, Futex { address, value }: Futex, reader: &Reader) -> Option<Lock> {
    let start = address.wrapping_sub(8) & !7;
    let [readers, _writers, phase, _, 0, 0, writer] = words(start, reader)? else { return None };
    let is_it = value == Some(3) && readers & WRITE_LOCKED == WRITE_LOCKED && phase & 1 == 1;
    (is_it && (thread.roster.has)(writer as i32))
        .then(|| Lock { name: format!("rwlock {start:#x}"), holder: Holder::Thread(writer as i32) })
}

/// The kernel clears a thread's id in its descriptor when it ends. The descriptor begins with its own address.
fn join(thread: &Subject, Futex { address, value }: Futex, reader: &Reader) -> Option<Lock> {
    const ID_OFFSET: u64 = 0x2d0;
    let (id, descriptor) = (value? as i32, address.wrapping_sub(ID_OFFSET));
    (reader.word(descriptor)? == descriptor && (thread.roster.has)(id))
        .then(|| Lock { name: "the end of a thread".into(), holder: Holder::Thread(id) })
}

impl Threads for Pthreads {
    fn gives_names(&self) -> bool {
        false
    }

    fn lock(&mut self, thread: &Subject, reader: &Reader) -> Option<Lock> {
        let futex = (thread.futex)()?;
        [mutex, read_write_lock, join].into_iter().find_map(|kind| kind(thread, futex, reader))
    }
}
