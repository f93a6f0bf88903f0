//! The frames of a virtual thread that are in the Java heap.
//!
//! A virtual thread that has been parked gets its frames back a few at a time. The rest stay in a list of `StackChunk`
//! objects, laid out as on a stack except that an interpreted frame's pointers are relative. The collector may move a
//! chunk while it is read, so the frames count only if they lead all the way to the thread's first.

use std::iter::successors;
use std::rc::Rc;

use super::fields::field_offset;
use super::heap::References;
use super::lines::Position;
use super::methods::Methods;
use super::tables::{Field, Tables};
use super::{INTERPRETER, Jvm, stub};
use crate::arch::unwind::{LINKAGE, return_address_below};
use crate::runtime::Parked;
use crate::unwind::Reader;

const MAX_CLASSES: usize = 1 << 16;
const MAX_CHUNKS: usize = 4096;
const MAX_FRAMES: usize = 1 << 16;

/// How to get from a `JavaThread` to the chunks of the virtual thread that it carries.
pub struct Chunks {
    handle: Field,
    references: References,
    continuation: u64,
    tail: u64,
    parent: u64,
    sp: u64,
    bottom: u64,
    /// Where a chunk's words begin, after its fields.
    words: u64,
}

impl Chunks {
    pub fn new(tables: &Tables, methods: &Methods, reader: &Reader) -> Option<Chunks> {
        let class = |name| boot_class(name, tables, methods, reader);
        let field = |class, name| field_offset(class, name, tables, methods, reader);
        let chunk = class("jdk/internal/vm/StackChunk")?;
        Some(Chunks {
            handle: tables.field("OopHandle::_obj")?.within(tables.offset("JavaThread::_vthread")?),
            references: References::new(tables, reader),
            continuation: field(class("java/lang/VirtualThread")?, "cont")?,
            tail: field(class("jdk/internal/vm/Continuation")?, "tail")?,
            parent: field(chunk, "parent")?,
            sp: field(chunk, "sp")?,
            bottom: field(chunk, "bottom")?,
            words: tables.field("Klass::_layout_helper")?.of(chunk, reader)? & !7,
        })
    }

    /// Where the frames begin and end in each chunk, innermost first.
    pub fn stacks(&self, thread: u64, reader: &Reader) -> Option<Vec<(u64, u64)>> {
        let virtual_thread = self.references.of_handle(self.handle.of(thread, reader)?, reader)?;
        let tail = self.references.of_field(
            self.references.of_field(virtual_thread, self.continuation, reader)?,
            self.tail,
            reader,
        );
        let place = |chunk: u64, field| {
            Some(chunk.wrapping_add(self.words).wrapping_add(reader.unsigned(chunk.wrapping_add(field), 4)? * 8))
        };
        (successors(tail, |&chunk| self.references.of_field(chunk, self.parent, reader)).take(MAX_CHUNKS))
            .map(|chunk| place(chunk, self.sp).zip(place(chunk, self.bottom)))
            .collect()
    }
}

/// A class of the JDK's own, if it has been loaded.
pub fn boot_class(name: &str, tables: &Tables, methods: &Methods, reader: &Reader) -> Option<u64> {
    let thread = tables.value("vmClasses::_klasses[static_cast<int>(vmClassID::Thread_klass_knum)]", reader)?;
    let loader = tables.field("Klass::_class_loader_data")?.of(thread, reader)?;
    let next = tables.offset("Klass::_next_link")?;
    let first = reader.pointer(loader, tables.offset("ClassLoaderData::_klasses")?);
    let mut classes = successors(first, |&class| reader.pointer(class, next)).take(MAX_CLASSES);
    classes.find(|&class| methods.class_name(class, reader).as_deref() == Some(name))
}

impl Jvm {
    /// The frames in `stacks`, innermost first.
    pub(super) fn walk_chunks(&mut self, stacks: &[(u64, u64)], reader: &Reader) -> Option<Vec<Parked>> {
        let mut frames = Vec::new();
        for &(mut sp, end) in stacks {
            // An interpreted callee lengthens its caller's frame by its own locals.
            let mut unextended_sp = sp;
            while sp < end {
                let pc = return_address_below(sp, reader).filter(|_| frames.len() < MAX_FRAMES)?;
                let blob = self.code.blob_at(pc, reader)?;
                if blob.name == INTERPRETER {
                    let frame = self.interpreter.slots.frozen(sp, reader)?;
                    frames.push((
                        pc,
                        Rc::from([self.methods.frame_at(
                            frame.method,
                            Some(Position::Address(frame.instruction)),
                            reader,
                        )?]),
                    ));
                    sp = if frame.locals_end >= end { end } else { frame.end };
                    unextended_sp = frame.sender_sp;
                } else {
                    let names = match &blob.nmethod {
                        // A thread that waits for a lock or in `Object.wait` was frozen inside a call to the JVM.
                        None if frames.is_empty() && blob.frame_size > 0 => stub(&blob.name),
                        Some(nmethod) if nmethod.is_wrapper => nmethod.frames(None, &mut self.methods, reader)?,
                        Some(nmethod) => {
                            let scope = nmethod.scope_at(nmethod.true_pc(pc, unextended_sp, reader)?)?;
                            nmethod.frames(Some(scope), &mut self.methods, reader)?
                        }
                        None => return None,
                    };
                    frames.push((pc, names));
                    unextended_sp = unextended_sp.wrapping_add(blob.frame_size);
                    sp = if unextended_sp.wrapping_add(LINKAGE) >= end { end } else { unextended_sp };
                }
            }
        }
        let first = frames.last()?.1.last()?;
        (first.function().to_string() == "jdk/internal/vm/Continuation.enter").then_some(frames)
    }
}
