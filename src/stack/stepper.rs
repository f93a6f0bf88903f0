//! Single frames of one process: each is named, and left by the best means that its code offers.

use std::rc::Rc;

use hashbrown::HashMap;

use super::code_map::{CodeMap, Rule};
use crate::arch::abi::FP;
use crate::arch::unwind::{
    Exits, caller_at_entry, caller_by_frame_pointer, follows_call, frame_height, interrupted_by_signal,
};
use crate::events::Frame;
use crate::runtime::{Detected, GeneratedCode};
use crate::unwind::{Cursor, Detail, Evidence, Reader, Step};

pub struct Stepper {
    pub map: CodeMap,
    generators: Detected<dyn GeneratedCode>,
    /// The results of [`frame_height`], by the address and the reach of its function.
    heights: HashMap<(u64, [u64; 2]), Option<u64>>,
    /// Whether a stack has ever been asked for with its lines.
    pub shows_lines: bool,
}

/// What a frame is running.
pub enum Code {
    /// The frame is named after the function that holds this address.
    Native(u64),
    /// A runtime generated the code from these functions, of which each is inlined in the next.
    Generated(Rc<[Frame]>),
    Unwalkable,
}

impl Stepper {
    pub fn new(map: CodeMap) -> Stepper {
        Stepper {
            map,
            generators: Detected::new(|runtime| runtime.generated_code),
            heights: HashMap::new(),
            shows_lines: false,
        }
    }

    /// Notes that the process may have changed since the last question.
    pub fn begin_walk(&mut self, tid: Option<i32>) {
        self.map.begin_walk(tid);
        self.generators.found().for_each(GeneratedCode::begin_walk);
    }

    /// What the frame is running, and what lies beyond it.
    pub fn step(&mut self, cursor: &Cursor, reader: &Reader) -> (Code, Step) {
        if let Some(code) = self.generator_at(cursor.pc(), reader) {
            return match code.step(cursor, reader) {
                Some((frames, caller)) => (Code::Generated(frames), caller.into()),
                None => (Code::Unwalkable, Step::Lost),
            };
        }
        let (inside, step) = self
            .step_by_tables(cursor, reader)
            .unwrap_or_else(|| (cursor.inside(), self.step_without_tables(cursor, reader)));
        match step {
            Step::Caller(caller) if !caller.interrupted && !self.is_code(caller.pc(), reader) => {
                (Code::Native(inside), Step::Lost)
            }
            step => (Code::Native(inside), step),
        }
    }

    /// The steps that [`Stepper::step`] would consider, before it looks at the code that they return to.
    pub fn possible_steps(&mut self, cursor: &Cursor, reader: &Reader) -> Vec<Step> {
        if let Some(code) = self.known_generator_at(cursor.pc()) {
            return code.possible_callers(cursor, reader).into_iter().map(Step::Caller).collect();
        }
        match self.step_by_tables(cursor, reader) {
            Some((_, step)) => vec![step],
            None => callers_without_tables(cursor, reader).map(Step::Caller).collect(),
        }
    }

    /// The nearest frame above one that could not be left, if a runtime has a record of any.
    pub fn resume(&mut self, cursor: &Cursor, reader: &Reader) -> Option<Cursor> {
        self.generators.refresh(&self.map.shared, reader);
        self.generators.found().find_map(|code| code.resume(cursor, reader))
    }

    /// Whether a walk that is lost in this frame would always be, unless its frame pointer were another.
    pub fn is_dead_end(&mut self, cursor: &Cursor, reader: &Reader) -> bool {
        !cursor.interrupted && self.generators.found().next().is_none() && self.step_by_tables(cursor, reader).is_none()
    }

    /// The one name that a frame at `pc` has in `ustack()`.
    pub fn name(&mut self, pc: u64, code: &Code, reader: &Reader) -> Frame {
        match code {
            Code::Native(inside) => self.map.name(pc, *inside, Detail::Address, reader),
            Code::Generated(methods) => methods.last().cloned().unwrap_or(Frame::Unwalkable),
            Code::Unwalkable => Frame::Unwalkable,
        }
    }

    /// The name of an address.
    pub fn symbol(&mut self, address: u64, detail: Detail, reader: &Reader) -> Frame {
        let generated = self.generator_at(address, reader).and_then(|code| code.symbol(address, detail, reader));
        generated.unwrap_or_else(|| self.map.name(address, address, detail, reader))
    }

    /// Memory that will change if the code at `address` is replaced. Code that belongs to neither a module nor a known
    /// runtime has none, because it can be replaced without any sign.
    pub fn identity(&mut self, address: u64, reader: &Reader) -> Option<Evidence> {
        match self.generator_at(address, reader) {
            Some(code) => code.identity(address, reader),
            None => self.map.identity(address, reader),
        }
    }

    /// Gives the step, and an address in the function after which the frame is named.
    fn step_by_tables(&mut self, cursor: &Cursor, reader: &Reader) -> Option<(u64, Step)> {
        Some(match self.map.rule(cursor, reader) {
            // A signal handler returns to the first instruction of the code that ends it.
            Some(Rule::Cfi(rule)) if rule.signal => (cursor.pc(), rule.step(cursor, reader)),
            Some(Rule::Cfi(rule)) => match (rule.step(cursor, reader), rule.reach) {
                (Step::Lost, reach) if cursor.fp().is_none() => {
                    (cursor.inside(), self.step_without_frame_pointer(cursor, reach, reader).into())
                }
                (step, _) => (cursor.inside(), step),
            },
            Some(Rule::Go(rule)) => (cursor.inside(), rule.step(cursor, reader)),
            None => {
                reader.use_files(&self.map.shared);
                (cursor.pc(), Step::Caller(interrupted_by_signal(cursor, reader)?))
            }
        })
    }

    /// Leaves a frame whose rule needs the frame pointer, in a thread for which that is not known.
    fn step_without_frame_pointer(&mut self, cursor: &Cursor, reach: [u64; 2], reader: &Reader) -> Option<Cursor> {
        reader.use_files(&self.map.shared);
        let (inside, mut cursor) = (cursor.inside(), *cursor);
        let function = inside.wrapping_sub(reach[0])..inside.wrapping_add(reach[1]);
        let height = self.heights.entry((inside, reach)).or_insert_with(|| frame_height(function, inside, reader));
        cursor.registers[FP] = Some(cursor.sp().checked_add((*height)?)?);
        let Rule::Cfi(rule) = self.map.rule(&cursor, reader)? else { return None };
        let Step::Caller(caller) = rule.step(&cursor, reader) else { return None };
        follows_call(reader, caller.pc()).then_some(caller)
    }

    fn step_without_tables(&mut self, cursor: &Cursor, reader: &Reader) -> Step {
        // This is how a handler of SIGSEGV sees a call through a bad pointer.
        let stray = (cursor.interrupted && !self.is_code(cursor.pc(), reader)).then(|| caller_at_entry(cursor, reader));
        let mut candidates = stray.flatten().into_iter().chain(callers_without_tables(cursor, reader));
        let is_sound = |caller: &Cursor| {
            let returns = follows_call(reader, caller.pc()) || interrupted_by_signal(caller, reader).is_some();
            caller.sp() > cursor.sp() && returns && self.is_code(caller.pc(), reader)
        };
        match candidates.find(is_sound) {
            Some(caller) => Step::Caller(caller),
            // The ABI marks the outermost frame with a frame pointer of zero.
            None if cursor.fp() == Some(0) && self.map.is_in_module(cursor.pc(), reader) => Step::End,
            None => Step::Lost,
        }
    }

    fn is_code(&mut self, address: u64, reader: &Reader) -> bool {
        self.known_generator_at(address).is_some() || self.map.is_code(address, reader)
    }

    /// The runtime that generated the code at `address`, among those that have already been found.
    pub fn known_generator_at(&mut self, address: u64) -> Option<&mut (dyn GeneratedCode + 'static)> {
        let code = self.generators.found().find(|code| code.contains(address))?;
        if self.shows_lines {
            code.show_lines();
        }
        Some(code)
    }

    /// The runtime that generated the code at `address`. Runtimes are looked for only when no module holds it.
    pub fn generator_at(&mut self, address: u64, reader: &Reader) -> Option<&mut (dyn GeneratedCode + 'static)> {
        if self.known_generator_at(address).is_none() && !self.map.is_in_module(address, reader) {
            self.generators.refresh(&self.map.shared, reader);
        }
        self.known_generator_at(address)
    }
}

/// The callers that the instructions lead to, and then the one that the frame pointer does.
fn callers_without_tables<'a>(cursor: &'a Cursor, reader: &'a Reader) -> impl Iterator<Item = Cursor> {
    let exits = Exits::new(reader, cursor, 0..u64::MAX).map(|(_, caller)| caller);
    exits.chain(std::iter::once_with(|| caller_by_frame_pointer(cursor, reader)).flatten())
}
