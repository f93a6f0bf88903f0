//! Where each release of CPython keeps what a stack walk and the library read.
//!
//! From 3.13 on, `_PyRuntime` begins with `_Py_DebugOffsets`, a list of offsets for debuggers, which stays right when a
//! bug-fix release or a build option moves a member. For older releases, the values are those that `offsetof` gives.

use std::ops::RangeInclusive;

use crate::unwind::Reader;
use crate::unwind::cache::{FrameList, Marks};

/// The `N` of each 3.N whose offsets are known.
pub const RELEASES: RangeInclusive<u64> = 11..=14;

pub struct Offsets {
    /// `_PyRuntimeState.interpreters.head`
    pub interpreters: u64,
    /// `PyInterpreterState.next`
    pub next_interpreter: u64,
    /// `PyInterpreterState.threads.head`
    pub threads: u64,
    /// `PyThreadState.next`
    pub next_thread: u64,
    /// `PyThreadState.native_thread_id`
    pub thread_id: u64,
    /// `PyThreadState.context`
    pub context: u64,
    pub list: FrameList,
    /// `_PyInterpreterFrame.f_globals`
    pub globals: u64,
    /// `_PyInterpreterFrame.localsplus`
    pub locals: u64,
    /// `PyCodeObject.co_argcount`
    pub argument_count: u64,
    /// `PyCodeObject.co_filename`
    pub file: u64,
    /// `PyCodeObject.co_name`
    pub name: u64,
    /// `PyCodeObject.co_linetable`
    pub lines: u64,
    /// `PyCodeObject.co_firstlineno`
    pub first_line: u64,
    /// `PyCodeObject.co_code_adaptive`
    pub instructions: u64,
    /// `PyTupleObject.ob_item`
    pub items: u64,
    /// `sizeof(PyASCIIObject)`
    pub ascii_header: u64,
    /// `sizeof(PyCompactUnicodeObject)`
    pub unicode_header: u64,
}

/// The `owner` of a dummy frame: `FRAME_OWNED_BY_CSTACK`, which 3.14 calls `FRAME_OWNED_BY_INTERPRETER`.
const SHIM: u8 = 3;

const V3_11: Offsets = Offsets {
    interpreters: 40,
    next_interpreter: 0,
    threads: 16,
    next_thread: 8,
    thread_id: 160,
    context: 224,
    // Each call has a `_PyCFrame`, and the last of its frames has `is_entry` set.
    list: FrameList {
        head: 56,
        marks: Marks::Records { frame: 8, next: 16 },
        previous: 48,
        code: 32,
        instruction: 56,
        tag: 68,
        last_tag: 1,
    },
    globals: 8,
    locals: 72,
    argument_count: 56,
    file: 112,
    name: 120,
    lines: 136,
    first_line: 72,
    instructions: 184,
    items: 24,
    ascii_header: 48,
    unicode_header: 72,
};

const V3_12: Offsets = Offsets {
    threads: 72,
    thread_id: 144,
    context: 208,
    // Each call has a dummy `_PyInterpreterFrame`, which its `owner` gives away.
    list: FrameList {
        marks: Marks::Dummies { holder: Some(0) },
        previous: 8,
        code: 0,
        tag: 70,
        last_tag: SHIM,
        ..V3_11.list
    },
    globals: 24,
    argument_count: 52,
    first_line: 68,
    instructions: 192,
    ascii_header: 40,
    unicode_header: 56,
    ..V3_11
};

impl Offsets {
    /// The offsets of CPython 3.`minor`, whose `_PyRuntime` is at `runtime`.
    pub fn find(minor: u64, runtime: u64, reader: &Reader) -> Option<Offsets> {
        match minor {
            11 => Some(V3_11),
            12 => Some(V3_12),
            13 => Offsets::listed(runtime, [19, 28, 34], reader),
            14 => Some(Offsets { items: 32, ..Offsets::listed(runtime, [22, 31, 39], reader)? }),
            _ => None,
        }
    }

    /// Reads `_Py_DebugOffsets`, in which `thread_state`, `interpreter_frame` and `code_object` begin at these words.
    fn listed(list: u64, [thread, frame, code]: [u64; 3], reader: &Reader) -> Option<Offsets> {
        let word = |index: u64| reader.word(list.wrapping_add(index * 8));
        let short = |index| u16::try_from(word(index)?).ok();
        // A free-threaded build's objects have another header.
        let is_default_build = word(0)?.to_le_bytes() == *b"xdebugpy" && word(2)? == 0;
        is_default_build.then_some(Offsets {
            interpreters: word(5)?,
            next_interpreter: word(8)?,
            threads: word(9)?,
            next_thread: word(thread + 2)?,
            thread_id: word(thread + 6)?,
            list: FrameList {
                head: short(thread + 4)?,
                marks: Marks::Dummies { holder: None },
                previous: short(frame + 1)?,
                code: short(frame + 2)?,
                instruction: short(frame + 3)?,
                tag: short(frame + 5)?,
                last_tag: SHIM,
            },
            locals: word(frame + 4)?,
            file: word(code + 1)?,
            name: word(code + 2)?,
            lines: word(code + 4)?,
            first_line: word(code + 5)?,
            instructions: word(code + 9)?,
            ..V3_12
        })
    }
}
