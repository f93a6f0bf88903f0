//! What the helper and the library agree on. Both are compiled with this file.

use core::ffi::{c_char, c_int};

/// How many sites the library has. Each probe that is switched on takes one.
pub const SITE_COUNT: usize = 1 << 16;
/// The site at which questions are asked. In an answer, its number stands for no site.
pub const QUESTION_SITE: u16 = 0;
/// The most values that one site passes, and the most attributes on the way to one of them.
pub const MOST_VALUES: usize = 12;
pub const MOST_ATTRIBUTES: usize = 7;
pub const MOST_NAME_BYTES: usize = 2048;

/// The library's one exported variable. The helper writes to it only while the threads are parked, or while the one
/// that holds the GIL waits for an answer.
#[repr(C)]
pub struct Control {
    /// The helper raises this whenever the script has changed.
    pub generation: u64,
    /// The generation that the library has carried out.
    pub met: u64,
    /// One of the `CANNOT_` numbers, or 0.
    pub problem: u64,
    /// Where the helper's next run is to start taking sites, so that none means two things to a firing under way.
    pub next_site: u64,
    /// Not zero while the helper is to look for tasks. It is for the helper alone.
    pub has_tasks: u64,
    pub question: Question,
    /// Not zero once the helper has written `wishes` or `choice`, whichever was asked for.
    pub is_answered: u64,
    pub wishes: Wishes,
    pub choice: Choice,
    pub layout: Layout,
    pub api: Api,
}

/// The interpreter is still starting, or has ended.
pub const CANNOT_RUN_YET: u64 = 1;
pub const CANNOT_START_THREAD: u64 = 2;
pub const CANNOT_GET_TOOL_ID: u64 = 3;
/// A call of CPython's has failed, for want of memory or because an audit hook has refused it.
pub const CANNOT_SET_UP: u64 = 4;

#[repr(C)]
pub struct Question {
    /// One of the `ASKS_` numbers.
    pub kind: u64,
    /// The `str` that names a module, or 0 for one without a name.
    pub module: u64,
    pub code: u64,
}

/// What is wanted of the process? The answer is in `wishes`.
pub const ASKS_WISHES: u64 = 1;
/// Could a function of this module have a probe? It could if `is_answered` is [`MODULE_MATTERS`].
pub const ASKS_MODULE: u64 = 2;
/// Which probes does this code have? The answer is in `choice`.
pub const ASKS_CODE: u64 = 3;
/// A probe is about to fire in a task. Until the first does, clauses keep their cheaper form for threads.
pub const ASKS_TASKS: u64 = 4;
pub const MODULE_MATTERS: u64 = 2;

/// The probes of the `python` provider that the library can supply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Supplied {
    FunctionEntry,
    FunctionReturn,
    GcStart,
    GcDone,
    ImportStart,
    ImportDone,
    Exception,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Wishes {
    /// The site of each [`Supplied`] probe.
    pub supplied: [u16; 8],
    pub strsize: u32,
    /// 1 if any `py` probe is wanted.
    pub has_functions: u16,
    /// 1 if tasks must be told apart.
    pub follows_tasks: u16,
}

/// What fires at the entry and at the return of one function.
#[repr(C)]
pub struct Choice(pub [Order; 2]);

#[repr(C)]
pub struct Order {
    pub site: u16,
    pub count: u16,
    pub values: [Wanted; MOST_VALUES],
    /// The names that the values need, in order, each with a NUL after it.
    pub names: [u8; MOST_NAME_BYTES],
}

/// The way to one value.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Wanted {
    /// The position of a parameter, or one of the `FROM_` numbers.
    pub source: u8,
    /// How many attributes are followed from there.
    pub attributes: u8,
    /// One of the `AS_` numbers.
    pub reading: u8,
}

/// The parameter with the next of the names.
pub const FROM_NAME: u8 = 255;
pub const FROM_RESULT: u8 = 254;
pub const FROM_EXCEPTION: u8 = 253;
pub const FROM_NOWHERE: u8 = 252;

/// How a value is read. An integer is read in one of the ways in `fetched::fraction`.
pub const AS_TEXT: u8 = 0;
pub const AS_FLOAT: u8 = 2;

/// `co_flags`: the code is a function's, and not a module's or a class's.
pub const CO_OPTIMIZED: u32 = 1;

/// A `Context` keeps whether it is entered in the low half of this word. The high half is padding, where the library
/// stamps a number on each context in which a probe fires: that half then has [`STAMPED`] under [`STAMP_MASK`].
pub const CONTEXT_WORD: u64 = 40;
pub const STAMP_MASK: u64 = 0xc000_0000_ffff_ffff;
pub const STAMPED: u64 = 0x8000_0000_0000_0000;

/// The offsets that differ between releases.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Layout {
    /// The `N` of 3.N.
    pub minor: u64,
    /// `PyThreadState.current_frame`, or before 3.13 `cframe`.
    pub thread_frame: u64,
    pub thread_context: u64,
    /// In `_PyInterpreterFrame`.
    pub frame_code: u64,
    pub frame_globals: u64,
    pub frame_previous: u64,
    pub frame_instruction: u64,
    pub frame_locals: u64,
    /// In `PyCodeObject`. `co_extra` and `_co_firsttraceable` are the two words before the instructions.
    pub code_argument_count: u64,
    pub code_instructions: u64,
    pub tuple_items: u64,
    /// `sizeof(PyASCIIObject)`
    pub ascii_header: u64,
}

/// The address of a Python object or of one of the interpreter's structures, or 0.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Object(pub usize);

type Text = *const c_char;
type O = Object;

macro_rules! api {
    ($($field:ident $symbols:literal $type:ty;)*) => {
        /// The symbol for each member of [`Api`]. Where releases differ, `|` parts the names.
        pub const SYMBOLS: &[&str] = &[$($symbols),*];

        /// The addresses of what the library uses of CPython and of the C library.
        #[repr(C)]
        pub struct Api {
            $(pub $field: $type,)*
        }
    };
}

api! {
    runtime "_PyRuntime" O;
    none "_Py_NoneStruct" O;
    bool_type "PyBool_Type" O;
    bytes_type "PyBytes_Type" O;
    code_type "PyCode_Type" O;
    context_type "PyContext_Type" O;
    cell_type "PyCell_Type" O;
    dict_type "PyDict_Type" O;
    ellipsis "_Py_EllipsisObject" O;
    float_type "PyFloat_Type" O;
    function_type "PyFunction_Type" O;
    generator_type "PyGen_Type" O;
    coroutine_type "PyCoro_Type" O;
    async_generator_type "PyAsyncGen_Type" O;
    int_type "PyLong_Type" O;
    member_type "PyMemberDescr_Type" O;
    generator_exit "PyExc_GeneratorExit" O;
    built_in_modules "PyImport_Inittab" O;

    pthread_create "pthread_create" extern "C" fn(&mut usize, usize, extern "C" fn(usize) -> usize, usize) -> c_int;
    pthread_detach "pthread_detach" extern "C" fn(usize) -> c_int;
    errno "__errno_location" extern "C" fn() -> O;
    calloc "PyMem_RawCalloc" extern "C" fn(usize, usize) -> O;
    realloc "PyMem_RawRealloc" extern "C" fn(O, usize) -> O;
    free "PyMem_RawFree" extern "C" fn(O);

    is_initialized "Py_IsInitialized" extern "C" fn() -> c_int;
    is_finalizing "Py_IsFinalizing|_Py_IsFinalizing" extern "C" fn() -> c_int;
    at_exit "Py_AtExit" extern "C" fn(extern "C" fn()) -> c_int;
    main_interpreter "PyInterpreterState_Main" extern "C" fn() -> O;
    lock "PyThread_acquire_lock" extern "C" fn(O, c_int) -> c_int;
    unlock "PyThread_release_lock" extern "C" fn(O);
    first_thread "PyInterpreterState_ThreadHead" extern "C" fn(O) -> O;
    next_thread "PyThreadState_Next" extern "C" fn(O) -> O;
    thread "PyThreadState_Get" extern "C" fn() -> O;
    new_thread "PyThreadState_New" extern "C" fn(O) -> O;
    take_gil "PyEval_RestoreThread" extern "C" fn(O);
    clear_thread "PyThreadState_Clear" extern "C" fn(O);
    delete_thread "PyThreadState_DeleteCurrent" extern "C" fn();
    evaluate "_PyEval_EvalFrameDefault" extern "C" fn(O, O, c_int) -> O;
    disable_gc "PyGC_Disable" extern "C" fn() -> c_int;
    enable_gc "PyGC_Enable" extern "C" fn() -> c_int;
    take_error "PyErr_Fetch" extern "C" fn(&mut O, &mut O, &mut O);
    restore_error "PyErr_Restore" extern "C" fn(O, O, O);
    has_error "PyErr_Occurred" extern "C" fn() -> O;
    clear_error "PyErr_Clear" extern "C" fn();

    keep "Py_IncRef" extern "C" fn(O);
    release "Py_DecRef" extern "C" fn(O);
    is_subtype "PyType_IsSubtype" extern "C" fn(O, O) -> c_int;
    class_attribute "_PyType_Lookup" extern "C" fn(O, O) -> O;
    plain_attribute "_PyObject_GenericGetAttrWithDict" extern "C" fn(O, O, O, c_int) -> O;
    dict_place "_PyObject_GetDictPtr" extern "C" fn(O) -> O;
    attribute "PyObject_GetAttrString" extern "C" fn(O, Text) -> O;
    call "PyObject_CallNoArgs" extern "C" fn(O) -> O;
    call_method "PyObject_CallMethod" extern "C" fn(O, Text, Text, ...) -> O;
    new_function "PyCMethod_New" extern "C" fn(O, O, O, O) -> O;
    new_module "PyModule_New" extern "C" fn(Text) -> O;
    fill_module "PyModule_ExecDef" extern "C" fn(O, O) -> c_int;
    system_object "PySys_GetObject" extern "C" fn(Text) -> O;
    item "PyDict_GetItem" extern "C" fn(O, O) -> O;
    item_named "PyDict_GetItemString" extern "C" fn(O, Text) -> O;
    append "PyList_Append" extern "C" fn(O, O) -> c_int;
    set_slice "PyList_SetSlice" extern "C" fn(O, isize, isize, O) -> c_int;
    copy_context "PyContext_CopyCurrent" extern "C" fn() -> O;
    new_tuple "PyTuple_New" extern "C" fn(usize) -> O;
    new_bytes "PyBytes_FromStringAndSize" extern "C" fn(*const u8, usize) -> O;
    intern "PyUnicode_InternFromString" extern "C" fn(*const u8) -> O;
    equals "PyUnicode_CompareWithASCIIString" extern "C" fn(O, Text) -> c_int;
    compare "PyUnicode_Compare" extern "C" fn(O, O) -> c_int;
    substring "PyUnicode_Substring" extern "C" fn(O, usize, usize) -> O;
    encode "PyUnicode_AsEncodedString" extern "C" fn(O, Text, Text) -> O;
    decode "PyUnicode_DecodeUTF8" extern "C" fn(*const u8, usize, Text) -> O;
    signed "PyLong_AsLongLongAndOverflow" extern "C" fn(O, &mut c_int) -> i64;
    unsigned "PyLong_AsUnsignedLongLong" extern "C" fn(O) -> u64;
    double "PyLong_AsDouble" extern "C" fn(O) -> f64;

    line "PyCode_Addr2Line" extern "C" fn(O, c_int) -> c_int;
    instructions "PyCode_GetCode" extern "C" fn(O) -> O;
    variables "PyCode_GetVarnames" extern "C" fn(O) -> O;
    free_variables "PyCode_GetFreevars" extern "C" fn(O) -> O;
    cell_variables "PyCode_GetCellvars" extern "C" fn(O) -> O;
    new_code "PyUnstable_Code_NewWithPosOnlyArgs|PyCode_NewWithPosOnlyArgs"
        extern "C" fn(u32, u32, u32, u32, u32, u32, O, O, O, O, O, O, O, O, O, u32, O, O) -> O;
    new_extra "PyUnstable_Eval_RequestCodeExtraIndex|_PyEval_RequestCodeExtraIndex"
        extern "C" fn(extern "C" fn(O)) -> isize;
    set_extra "PyUnstable_Code_SetExtra|_PyCode_SetExtra" extern "C" fn(O, usize, O) -> c_int;
}
