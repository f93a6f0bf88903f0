//! The two ways in which a runtime adds frames of its own to a stack, and the search for runtimes in a process.

use std::ops::Range;
use std::rc::Rc;

use super::{RUNTIMES, Runtime};
use crate::elf::Module;
use crate::events::Frame;
use crate::unwind::cache::{FrameList, Source};
use crate::unwind::{Cursor, Detail, Evidence, Reader};

/// The names for one frame, innermost first, and its caller if that could be found.
pub type Stepped = (Rc<[Frame]>, Option<Cursor>);

/// The address and the names of a frame that is kept away from the stack.
pub type Parked = (u64, Rc<[Frame]>);

/// A runtime that generates machine code. Its frames lie on the thread's stack, and no file has tables for them.
pub trait GeneratedCode {
    /// Forgets what was true only during the last walk.
    fn begin_walk(&mut self);

    /// Has it give frames their lines from now on.
    fn show_lines(&mut self);

    /// Whether `address` is in the generated code.
    fn contains(&self, address: u64) -> bool;

    /// The name of the code at `address`.
    fn symbol(&mut self, address: u64, detail: Detail, reader: &Reader) -> Option<Frame>;

    /// Names a frame of generated code, and finds its caller.
    fn step(&mut self, cursor: &Cursor, reader: &Reader) -> Option<Stepped>;

    /// If `cursor` stands in for frames that are kept elsewhere, gives those and the frame on the stack after them.
    fn parked(&mut self, cursor: &Cursor, reader: &Reader) -> Option<(Vec<Parked>, Cursor)>;

    /// The nearest frame above `cursor` that the runtime has a record of. A walk that has lost its way goes on there.
    fn resume(&mut self, cursor: &Cursor, reader: &Reader) -> Option<Cursor>;

    /// The callers that [`GeneratedCode::step`] would consider, before it looks at the code that they return to. There
    /// are none if the choice depends on more than the frame's address and the stack.
    fn possible_callers(&mut self, cursor: &Cursor, reader: &Reader) -> Vec<Cursor>;

    /// Memory that will change if the code at `address` is replaced.
    fn identity(&mut self, address: u64, reader: &Reader) -> Option<Evidence>;

    /// If the frame's address does not decide its names, gives the word in the frame that does. With it comes the memory
    /// from which that word's names are worked out, if they can be.
    fn naming_word(&mut self, cursor: &Cursor, reader: &Reader) -> Option<(Source, Option<Evidence>)>;
}

/// A runtime whose interpreter is a native function, which keeps a list of the frames that it is running.
pub trait Interpreter {
    /// At least the innermost `limit` frames of thread `tid`, whose native frames have these names and extents.
    fn calls(&mut self, tid: i32, names: &[Frame], extents: &[Range<u64>], limit: usize, reader: &Reader) -> Vec<Call>;

    /// Whether a native frame with this name is the interpreter's own function.
    fn is_native_part(&self, name: &Frame) -> bool;

    fn list(&self) -> FrameList;

    /// The name of a frame that is running this instruction of this code, or `Some(None)` if it is not to be shown.
    fn name(&self, code: u64, instruction: u64, reader: &Reader) -> Option<Option<Frame>>;
}

/// The frames that one call of an interpreter's native function is running, innermost first.
pub struct Call<F = Frame> {
    /// An address in that function's own frame.
    pub anchor: u64,
    /// The address of the thread's state, at which the list begins.
    pub state: u64,
    pub frames: Vec<F>,
}

/// Why a process has no runtime of some kind to read.
pub enum Unloadable {
    Absent,
    /// There may be one, but it is too early to read it.
    Starting,
    /// It is of a release whose structures are not known.
    Unknown,
}

/// Looks for a runtime among the modules of a process, and gives it with the module that holds it.
pub type Load<T> = fn(&[Module], &Reader) -> Result<(Module, Box<T>), Unloadable>;

/// The runtimes of one kind that a process has.
pub struct Detected<T: ?Sized> {
    candidates: Vec<Candidate<T>>,
    /// The modules among which they were last looked for.
    modules: Rc<[Module]>,
}

struct Candidate<T: ?Sized> {
    load: Load<T>,
    state: Result<(Module, Box<T>), Unloadable>,
}

impl<T: ?Sized> Detected<T> {
    /// `kind` picks one operation from each runtime's table.
    pub fn new(kind: fn(&Runtime) -> Option<Load<T>>) -> Self {
        let candidate = |load| Candidate { load, state: Err(Unloadable::Absent) };
        Detected { candidates: RUNTIMES.iter().filter_map(kind).map(candidate).collect(), modules: Rc::default() }
    }

    /// Looks again for the runtimes that were still starting, and for those that a change of modules concerns.
    pub fn refresh(&mut self, modules: &Rc<[Module]>, reader: &Reader) {
        let changed = !Rc::ptr_eq(&std::mem::replace(&mut self.modules, modules.clone()), modules);
        for Candidate { load, state } in &mut self.candidates {
            let is_stale = match state {
                Ok((home, _)) => changed && !modules.iter().any(|module| module.same(home)),
                Err(Unloadable::Absent) => changed,
                Err(Unloadable::Starting) => true,
                Err(Unloadable::Unknown) => false,
            };
            if is_stale {
                *state = load(modules, reader);
            }
        }
    }

    pub fn is_any_starting(&self) -> bool {
        self.candidates.iter().any(|candidate| matches!(candidate.state, Err(Unloadable::Starting)))
    }

    /// Those that have been found so far.
    pub fn found(&mut self) -> impl Iterator<Item = &mut T> {
        self.candidates.iter_mut().filter_map(|candidate| Some(&mut *candidate.state.as_mut().ok()?.1))
    }
}
