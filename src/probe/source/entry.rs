//! Where a function's arguments are at its first instruction, and its results at its last.
//!
//! DWARF is made for a debugger, which stops after the prologue, and it says nothing of results. So two sources are
//! weighed. One is DWARF, traced back through the prologue. The other is the calling convention, which is believed only
//! where the compiler had to keep to it, and only if DWARF does not contradict it.

use std::ops::Range;

use gimli::constants::*;

use super::Program;
use super::expression::{Frame, evaluate};
use super::location::{self, Location};
use super::scope::Call;
use super::variables::Parameter;
use crate::address::FileAddress;
use crate::arch::abi::{FP, SP};
use crate::arch::code::{ALIGNED_STACK, Class, Code, Convention, Fate, Passed, Prologue};
use crate::elf::Module;
use crate::elf::dwarf::{Compiler, Entry, Language, Moment, Result};
use crate::unwind::cfi::Rule;
use crate::vm::{Formula, Piece, Storage};

pub struct Entering<'a> {
    pub program: &'a Program,
    pub code: &'a Code<'a>,
    pub function: &'a Entry,
    pub call: &'a Call,
}

/// The frame in which one location is understood.
struct Arriving<'a> {
    entering: &'a Entering<'a>,
    prologue: &'a Prologue,
    /// The location is for the body of the function, and not for its first instruction.
    is_later: bool,
    /// The same holds even of the registers in which arguments come, as it does with gcc.
    is_gcc: bool,
    is_unoptimised: bool,
}

impl Arriving<'_> {
    fn has_changed(&self, register: u8) -> bool {
        self.is_later && (self.is_gcc || !self.entering.call.convention.passes_in(register))
    }
}

impl Frame for Arriving<'_> {
    fn module(&self) -> &Module {
        &self.entering.program.module
    }

    fn register(&self, number: u8) -> Option<Formula> {
        match usize::from(number) {
            SP | FP if self.is_later => self.prologue.frame(number),
            _ => Storage::Pieces(self.in_register(number, 8)).read(0, 8),
        }
    }

    fn base_register(&self, number: u8) -> Option<Formula> {
        self.prologue.frame(number)
    }

    fn in_register(&self, number: u8, size: u32) -> Vec<Piece> {
        let prologue = if self.has_changed(number) { self.prologue } else { &Prologue::default() };
        prologue.put_in_register(number, size)
    }

    fn in_memory(&self, address: Formula, size: u32) -> Storage {
        match address.as_offset() {
            Some(at @ (base, offset)) if base == ALIGNED_STACK || base == SP as u8 && offset < 8 => {
                Storage::Pieces(self.prologue.put_in_frame(at, size))
            }
            Some(at) if self.is_unoptimised && self.prologue.is_home(at) => {
                Storage::Pieces(self.prologue.put_in_frame(at, size))
            }
            _ => Storage::Memory(address),
        }
    }

    fn frame_base(&self) -> Option<Formula> {
        let Entering { function, code, call, .. } = self.entering;
        location::frame_base(function, code, Moment { address: call.code.start, view: 0 }, self)
    }

    fn frame_address(&self) -> Option<Formula> {
        Some(Formula::Register(SP as u8).plus(8))
    }

    fn on_entry(&self, number: u8) -> Option<Formula> {
        Some(Formula::Register(number))
    }
}

/// What DWARF says of one parameter.
#[derive(Default)]
struct Evidence {
    storage: Option<Storage>,
    /// It has one place throughout the function.
    is_fixed: bool,
}

/// Whether DWARF and the convention put a value in the same place, if both say where a byte of it is.
fn agrees(evidence: &Storage, convention: &Storage, ty: &Passed) -> Option<bool> {
    let place = |storage: &Storage, offset| match storage.read(offset, 1)? {
        Formula::Load(address, _) => Some((true, address.as_offset()?)),
        value => Some((false, value.as_offset().filter(|&(_, offset)| offset == 0)?)),
    };
    let offsets = ty.leaves.iter().map(|leaf| leaf.offset).chain([0]);
    offsets.filter_map(|at| Some(place(evidence, at)? == place(convention, at)?)).reduce(|a, b| a && b)
}

impl Entering<'_> {
    /// Whether it has the parameters and the result that it is declared with.
    fn is_as_declared(&self) -> Result<bool> {
        let convention = self.function.inherited_number(DW_AT_calling_convention)?;
        Ok(!self.call.is_clone && convention.is_none_or(|convention| convention == u64::from(DW_CC_normal.0)))
    }

    fn evidence(&self, parameter: &Parameter, prologue: &Prologue, start: FileAddress) -> Result<Evidence> {
        let Some(entry) = &parameter.concrete else { return Ok(Evidence::default()) };
        let (size, unit) = (parameter.passed.size, &self.function.unit);
        let Some(holder) = entry.holder(DW_AT_location)? else {
            return Ok(Evidence { storage: location::constant(entry, size)?, is_fixed: false });
        };
        let at = |address| location::location(&holder, DW_AT_location, self.code, Moment { address, view: 0 });
        let is_gcc = unit.compiler == Compiler::Gcc;
        let is_unoptimised = if is_gcc { !unit.has_marks() } else { !self.function.is_optimised() };
        let storage = |expression, is_later| {
            evaluate(
                expression,
                &holder,
                &Arriving { entering: self, prologue, is_later, is_gcc, is_unoptimised },
                size,
            )
        };
        match at(start)? {
            Location::Fixed(expression) => {
                return Ok(Evidence { storage: Some(storage(expression, true)?), is_fixed: true });
            }
            Location::Listed(expression) => {
                return Ok(Evidence { storage: Some(storage(expression, false)?), is_fixed: false });
            }
            Location::Nowhere => {}
        }
        // LLVM begins to describe an object that is passed by its address once it has saved that address.
        for &(address, register) in prologue.spills.iter().filter(|_| is_unoptimised) {
            let pointed_to = Storage::Memory(Formula::Register(register));
            if let Location::Listed(expression) = at(address)?
                && storage(expression, false)? == pointed_to
            {
                return Ok(Evidence { storage: Some(pointed_to), is_fixed: false });
            }
        }
        Ok(Evidence::default())
    }

    /// What DWARF says of each parameter, and whether that agrees with `by_convention`.
    fn weigh(
        &self,
        parameters: &[Parameter],
        by_convention: &[Option<Storage>],
    ) -> Result<Vec<(Evidence, Option<bool>)>> {
        let (prologue, is_go) =
            (Prologue::of(&self.code.decode(self.call.code.clone())), self.function.unit.language == Language::Go);
        let weigh = |(parameter, convention): (&Parameter, &Option<Storage>)| {
            let evidence = self.evidence(parameter, &prologue, self.call.code.start)?;
            // What optimised C first stores in a structure of its frame need not be what was passed.
            let counts =
                |it: &&Storage| is_go || parameter.passed.leaves.len() == 1 || matches!(it, Storage::Memory(_));
            let both = evidence.storage.as_ref().filter(counts).zip(convention.as_ref());
            let verdict = both.and_then(|(evidence, convention)| agrees(evidence, convention, &parameter.passed));
            Ok((evidence, verdict))
        };
        parameters.iter().zip(by_convention).map(weigh).collect()
    }

    /// Whether the function uses any of the bytes at these distances from the stack pointer of its entry.
    fn reads_stack(&self, bytes: Range<i64>) -> bool {
        self.code.based_operands(&self.call.code).into_iter().any(|(address, base, displacement)| {
            let frame = Rule::find(self.code.elf, address).and_then(|rule| rule.frame_address());
            frame.is_some_and(|(register, offset)| register == base && bytes.contains(&(displacement - offset + 8)))
        })
    }

    pub fn arguments(&self, parameters: &[Parameter], results: &[Parameter]) -> Result<Vec<Option<Storage>>> {
        let (range, unit) = (&self.call.code, &self.function.unit);
        let [by_convention, _] = places(self.call.convention, parameters, results);
        let weighed = self.weigh(parameters, &by_convention)?;
        let believed = match unit.language {
            _ if !self.is_as_declared()? || weighed.iter().any(|(_, verdict)| *verdict == Some(false)) => 0,
            Language::C | Language::Cpp => parameters.len(),
            // Go leaves a parameter called `_` out of DWARF, so the convention is good only as far as it is borne out.
            Language::Go => weighed.iter().rposition(|(_, verdict)| verdict.is_some()).map_or(0, |last| last + 1),
            _ => 0,
        };
        // Without a prototype, a `float` is passed as a `double`.
        let promotes = unit.language == Language::C && !self.function.inherited_flag(DW_AT_prototyped)?;
        let is_optimised_llvm = unit.compiler == Compiler::Llvm && self.function.is_optimised();
        let choose = |(index, parameter): (usize, &Parameter)| {
            let (evidence, convention) = (&weighed[index].0, &by_convention[index]);
            // LLVM passes anything at all for what a function does not use, and changes a local function as it likes.
            let is_used = |place: &Storage| match place {
                Storage::Memory(address) => {
                    let is_read = |(register, offset)| match usize::from(register) {
                        SP => self.reads_stack(offset..offset + i64::from(parameter.passed.size)),
                        _ => self.code.fate(range.start, register) == Fate::Read,
                    };
                    evidence.is_fixed || address.as_offset().is_some_and(is_read)
                }
                Storage::Pieces(pieces) => pieces.iter().all(|piece| {
                    let is_read = |(register, _)| self.code.fate(range.start, register) == Fate::Read;
                    evidence.is_fixed || piece.value.as_offset().is_some_and(is_read)
                }),
            };
            let is_kept = !is_optimised_llvm || self.call.is_global && convention.as_ref().is_some_and(is_used);
            let is_promoted = promotes
                && parameter.passed.size == 4
                && parameter.passed.leaves.iter().any(|it| it.class == Class::Float);
            let by_convention = convention.clone().filter(|_| index < believed && is_kept);
            by_convention.or_else(|| evidence.storage.clone()).filter(|_| !is_promoted)
        };
        Ok(parameters.iter().enumerate().map(choose).collect())
    }

    /// Whether any caller of the function at `start` reads what that leaves in a register, or may do so.
    fn is_read(&self, start: FileAddress, register: u8, depth: u32) -> bool {
        const DEEPEST: u32 = 2;
        const MOST_CALLERS: usize = 4;
        let returns_value = || {
            self.function.dwarf.function_at(start).is_ok_and(|it| it.is_some_and(|it| matches!(it.ty(), Ok(Some(_)))))
        };
        let is_exported = self.code.elf.aliases(start).any(|symbol| symbol.global);
        let Some(calls) = self.code.callers(&[start]).remove(&start).filter(|_| !is_exported) else {
            return returns_value();
        };
        let fates = Vec::from_iter(
            calls
                .iter()
                .map(|call| if call.pushes_return { self.code.fate(call.next, register) } else { Fate::Returned }),
        );
        let passing_on = calls.iter().zip(&fates).filter(|(_, fate)| **fate == Fate::Returned && depth < DEEPEST);
        let mut callers = passing_on.filter_map(|(call, _)| self.code.bounds(call.point.address)).take(MOST_CALLERS);
        fates.contains(&Fate::Read) || callers.any(|caller| self.is_read(caller.start, register, depth + 1))
    }

    pub fn results(&self, parameters: &[Parameter], results: &[Parameter]) -> Result<Vec<Option<Storage>>> {
        let [arguments, by_convention] = places(self.call.convention, parameters, results);
        let is_usual = self.weigh(parameters, &arguments)?.iter().all(|(_, verdict)| *verdict != Some(false));
        let unit = &self.function.unit;
        let (language, is_llvm) = (unit.language, unit.compiler == Compiler::Llvm);
        let is_promised =
            if is_llvm { self.call.is_global || !self.function.is_optimised() } else { self.call.keeps_result };
        let is_promised = is_promised && (self.call.is_clone || self.is_as_declared()?);
        // A compiler that sees all the callers drops a result that none of them reads.
        let is_returned = |place: &Storage| {
            let mut registers = match place {
                Storage::Memory(address) => vec![address.as_offset()],
                Storage::Pieces(pieces) => pieces.iter().map(|piece| piece.value.as_offset()).collect(),
            };
            is_promised
                || registers
                    .drain(..)
                    .all(|it| it.is_some_and(|(register, _)| self.is_read(self.call.code.start, register, 0)))
        };
        let is_sure = |ty: &Passed| match language {
            // Every convention returns a number alike. Go's further results are in registers unless they do not fit.
            Language::C | Language::Cpp => {
                is_usual || self.call.is_clone || !is_promised || ty.leaves.len() == 1 && ty.size <= 8
            }
            Language::Go => is_usual || by_convention.iter().all(|place| matches!(place, Some(Storage::Pieces(_)))),
            // Rust promises nothing, but returns one number, or two words, as C does.
            Language::Rust => match ty.leaves[..] {
                [only] => only.size == ty.size,
                [first, second] => first.size == 8 && second.size == 8 && ty.size == 16,
                _ => false,
            },
            _ => false,
        };
        let kept = |(place, result): (Option<Storage>, &Parameter)| {
            place.filter(|place| is_sure(&result.passed) && is_returned(place))
        };
        Ok(by_convention.iter().cloned().zip(results).map(kept).collect())
    }
}

pub fn places(convention: Convention, parameters: &[Parameter], results: &[Parameter]) -> [Vec<Option<Storage>>; 2] {
    let [parameters, results] = [parameters, results].map(|all| Vec::from_iter(all.iter().map(|it| it.passed.clone())));
    convention.places(&parameters, &results)
}
