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
use super::scope::{Call, Parameter};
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
    /// The same holds even of the registers in which arguments come.
    is_unoptimised: bool,
}

impl Arriving<'_> {
    fn has_changed(&self, register: u8) -> bool {
        self.is_later && (self.is_unoptimised || !self.entering.call.convention.passes_in(register))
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

/// Whether DWARF puts a number, a pointer or the address of an object somewhere else than the convention does.
fn contradicts(evidence: &Storage, convention: &Storage, ty: &Passed) -> bool {
    let place = |storage: &Storage| match storage.read(0, 1)? {
        Formula::Load(address, _) => Some((true, address.as_offset()?)),
        value => Some((false, value.as_offset().filter(|&(_, offset)| offset == 0)?)),
    };
    let is_pointed_to = matches!(evidence, Storage::Memory(_));
    (ty.leaves.len() == 1 || is_pointed_to) && place(evidence).zip(place(convention)).is_some_and(|(a, b)| a != b)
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
        let (expression, is_fixed) =
            match location::location(&holder, DW_AT_location, self.code, Moment { address: start, view: 0 })? {
                Location::Fixed(expression) => (expression, true),
                Location::Listed(expression) => (expression, false),
                Location::Nowhere => return Ok(Evidence::default()),
            };
        let is_unoptimised = unit.compiler == Compiler::Gcc && !unit.has_marks();
        let frame = Arriving { entering: self, prologue, is_later: is_fixed, is_unoptimised };
        Ok(Evidence { storage: Some(evaluate(expression, &holder, &frame, size)?), is_fixed })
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
        let prologue = Prologue::of(&self.code.decode(range.clone()));
        let evidence =
            parameters.iter().map(|it| self.evidence(it, &prologue, range.start)).collect::<Result<Vec<_>>>()?;
        let [by_convention, _] = places(self.call.convention, parameters, results);
        let each = || parameters.iter().zip(&evidence).zip(&by_convention);
        let is_contradicted = each().any(|((parameter, evidence), convention)| {
            evidence
                .storage
                .as_ref()
                .zip(convention.as_ref())
                .is_some_and(|(a, b)| contradicts(a, b, &parameter.passed))
        });
        let is_c = matches!(unit.language, Language::C | Language::Cpp);
        let is_believed = (is_c || unit.language == Language::Go) && self.is_as_declared()? && !is_contradicted;
        // Without a prototype, a `float` is passed as a `double`.
        let promotes = unit.language == Language::C && !self.function.inherited_flag(DW_AT_prototyped)?;
        let is_optimised_llvm = unit.compiler == Compiler::Llvm && self.function.is_optimised();
        let choose = |((parameter, evidence), convention): ((&Parameter, &Evidence), &Option<Storage>)| {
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
            convention.clone().filter(|_| is_believed && is_kept && !is_promoted).or_else(|| evidence.storage.clone())
        };
        Ok(each().map(choose).collect())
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
        let [_, by_convention] = places(self.call.convention, parameters, results);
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
            Language::C | Language::Cpp | Language::Go => true,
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
        Ok(by_convention.into_iter().zip(results).map(kept).collect())
    }
}

pub fn places(convention: Convention, parameters: &[Parameter], results: &[Parameter]) -> [Vec<Option<Storage>>; 2] {
    let [parameters, results] = [parameters, results].map(|all| Vec::from_iter(all.iter().map(|it| it.passed.clone())));
    convention.places(&parameters, &results)
}
