//! Where each release of CPython keeps what a stack walk reads. A new release is a new row of [`LAYOUTS`], with the
//! values that `offsetof` gives for the members named here.

pub struct Layout {
    /// The `N` of 3.N.
    pub minor: u64,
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
    pub entries: Entries,
    /// `_PyInterpreterFrame.f_code` or `.f_executable`
    pub code: u64,
    /// `_PyInterpreterFrame.previous`
    pub previous: u64,
    /// `_PyInterpreterFrame.prev_instr` or `.instr_ptr`
    pub instruction: u64,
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
    /// `sizeof(PyASCIIObject)`
    pub ascii_header: u64,
    /// `sizeof(PyCompactUnicodeObject)`
    pub unicode_header: u64,
}

/// How each call of the interpreter's C function marks its place, with something that lies in its own C frame.
pub enum Entries {
    /// A list of `_PyCFrame`s, each with the frames down to one that `is_entry`.
    CFrames {
        /// `PyThreadState.cframe`
        first: u64,
        /// `_PyCFrame.previous`
        next: u64,
        /// `_PyCFrame.current_frame`
        frame: u64,
        /// `_PyInterpreterFrame.is_entry`
        is_entry: u64,
    },
    /// A dummy frame among the real ones.
    Shims {
        /// The pointers that lead from a `PyThreadState` to its `current_frame`.
        path: &'static [u64],
        /// `_PyInterpreterFrame.owner`
        owner: u64,
        /// `FRAME_OWNED_BY_CSTACK`
        shim: u64,
    },
}

const V3_11: Layout = Layout {
    minor: 11,
    interpreters: 40,
    next_interpreter: 0,
    threads: 16,
    next_thread: 8,
    thread_id: 160,
    entries: Entries::CFrames { first: 56, next: 16, frame: 8, is_entry: 68 },
    code: 32,
    previous: 48,
    instruction: 56,
    file: 112,
    name: 120,
    lines: 136,
    first_line: 72,
    instructions: 184,
    ascii_header: 48,
    unicode_header: 72,
};

const V3_12: Layout = Layout {
    minor: 12,
    threads: 72,
    thread_id: 144,
    entries: Entries::Shims { path: &[56, 0], owner: 70, shim: 3 },
    code: 0,
    previous: 8,
    first_line: 68,
    instructions: 192,
    ascii_header: 40,
    unicode_header: 56,
    ..V3_11
};

const V3_13: Layout = Layout {
    minor: 13,
    interpreters: 632,
    next_interpreter: 7264,
    threads: 7344,
    thread_id: 160,
    entries: Entries::Shims { path: &[72], owner: 70, shim: 3 },
    instructions: 200,
    ..V3_12
};

pub const LAYOUTS: [Layout; 3] = [V3_11, V3_12, V3_13];
