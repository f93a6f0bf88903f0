//! Unwinding by the call frame information in `.eh_frame`, or else in `.debug_frame`.
//!
//! Every register is followed, as lazy binding and stack realignment keep the frame's address in unusual ones. An
//! address that the tables do not cover gets no rule, rather than a guess.

use gimli::{
    BaseAddresses, CfaRule, CieOrFde, DebugFrame, EhFrame, EhFrameHdr, Encoding, EndianSlice, EvaluationResult,
    Expression, FrameDescriptionEntry, LittleEndian, Location, RegisterRule, UnwindContext, UnwindExpression,
    UnwindSection, Value,
};

use super::cursor::Known;
use super::{Cursor, Reader, Step};
use crate::address::FileAddress;
use crate::arch::abi::{PC, SP};
use crate::arch::unwind::CALLEE_SAVED;
use crate::elf::Elf;

/// How to find the caller at one address.
pub struct Rule {
    /// The canonical frame address: the stack pointer before the call.
    frame: Source,
    registers: Vec<(usize, Source)>,
    /// The frame is the kernel's, beneath a signal handler.
    pub signal: bool,
    /// How far its function reaches before the rule's address, and after it.
    pub reach: [u64; 2],
}

enum Source {
    Undefined,
    Register(usize, i64),
    /// The canonical frame address plus an offset.
    Frame(i64),
    AtFrame(i64),
    Computed(Box<[u8]>),
    AtComputed(Box<[u8]>),
}

type Slice<'a> = EndianSlice<'a, LittleEndian>;

/// A file's `.debug_frame`, which code that is built without `.eh_frame` may have. The linker makes no index for it.
#[derive(Default)]
pub struct DebugFrames {
    data: Vec<u8>,
    /// The first address of each entry, in order, and its offset in the section.
    index: Vec<(u64, usize)>,
}

impl DebugFrames {
    pub fn read(elf: &Elf) -> DebugFrames {
        let data = elf.debug_section(".debug_frame").unwrap_or_default().into_owned();
        let (section, bases) = (DebugFrame::new(&data, LittleEndian), BaseAddresses::default());
        let mut entries = section.entries(&bases);
        let mut index: Vec<_> = std::iter::from_fn(|| entries.next().ok()?)
            .filter_map(|entry| match entry {
                CieOrFde::Fde(partial) => partial.parse(DebugFrame::cie_from_offset).ok(),
                CieOrFde::Cie(_) => None,
            })
            .map(|entry| (entry.initial_address(), entry.offset()))
            // The entry of a function that the linker has discarded stays, with an address of 0 or -1.
            .filter(|&(start, _)| start != 0 && elf.is_code(FileAddress(start)))
            .collect();
        index.sort_unstable();
        DebugFrames { data, index }
    }

    pub fn rule(&self, address: FileAddress) -> Option<Rule> {
        let (section, bases) = (DebugFrame::new(&self.data, LittleEndian), BaseAddresses::default());
        let (_, offset) = self.index[self.index.partition_point(|&(start, _)| start <= address.0).checked_sub(1)?];
        let entry = section.fde_from_offset(&bases, offset.into(), DebugFrame::cie_from_offset).ok()?;
        Rule::in_entry(&entry, &section, &bases, address)
    }
}

impl Rule {
    /// The rule in the file's `.eh_frame`.
    pub fn find(elf: &Elf, address: FileAddress) -> Option<Rule> {
        let section = elf.section(".eh_frame")?;
        let eh_frame = EhFrame::new(section.data, LittleEndian);
        let bases = BaseAddresses::default().set_eh_frame(section.address.0);
        let entry = match elf.section(".eh_frame_hdr") {
            Some(header) => {
                let bases = bases.clone().set_eh_frame_hdr(header.address.0);
                let header = EhFrameHdr::new(header.data, LittleEndian).parse(&bases, 8).ok()?;
                header.table()?.fde_for_address(&eh_frame, &bases, address.0, EhFrame::cie_from_offset)
            }
            // Static executables have no index.
            None => eh_frame.fde_for_address(&bases, address.0, EhFrame::cie_from_offset),
        }
        .ok()?;
        Rule::in_entry(&entry, &eh_frame, &bases, address)
    }

    fn in_entry<'a>(
        entry: &FrameDescriptionEntry<Slice<'a>>,
        section: &impl UnwindSection<Slice<'a>>,
        bases: &BaseAddresses,
        address: FileAddress,
    ) -> Option<Rule> {
        let mut context = UnwindContext::new();
        let row = entry.unwind_info_for_address(section, bases, &mut context, address.0).ok()?;
        let code = |expression: &UnwindExpression<usize>| Some(Box::from(expression.get(section).ok()?.0.slice()));
        let frame = match row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => Source::Register(register.0.into(), *offset),
            CfaRule::Expression(expression) => Source::Computed(code(expression)?),
        };
        let mut registers = Vec::new();
        for (register, rule) in row.registers().filter(|(register, _)| usize::from(register.0) <= PC) {
            let source = match rule {
                RegisterRule::SameValue => Source::Register(register.0.into(), 0),
                RegisterRule::Register(other) => Source::Register(other.0.into(), 0),
                RegisterRule::Offset(offset) => Source::AtFrame(*offset),
                RegisterRule::ValOffset(offset) => Source::Frame(*offset),
                RegisterRule::Expression(expression) => Source::AtComputed(code(expression)?),
                RegisterRule::ValExpression(expression) => Source::Computed(code(expression)?),
                _ => Source::Undefined,
            };
            registers.push((register.0.into(), source));
        }
        let reach = [address.0.wrapping_sub(entry.initial_address()), entry.end_address().wrapping_sub(address.0)];
        Some(Rule { frame, registers, signal: entry.is_signal_trampoline(), reach })
    }

    /// The register and the offset whose sum is the stack pointer before the call, if it is as plain as that.
    pub fn frame_address(&self) -> Option<(u8, i64)> {
        if let Source::Register(number @ ..PC, offset) = self.frame { Some((number as u8, offset)) } else { None }
    }

    pub fn step(&self, cursor: &Cursor, reader: &Reader) -> Step {
        if !self.registers.iter().any(|(number, source)| *number == PC && !matches!(source, Source::Undefined)) {
            return Step::End;
        }
        let Some(frame) = self.frame.value(cursor, None, reader) else { return Step::Lost };
        let mut caller = Cursor { registers: Known::default(), interrupted: self.signal };
        for number in CALLEE_SAVED {
            caller.registers[number] = cursor.registers[number];
        }
        caller.registers[SP] = Some(frame);
        for (number, source) in &self.registers {
            caller.registers[*number] = source.value(cursor, Some(frame), reader);
        }
        match caller.registers[PC] {
            None => Step::Lost,
            // Coroutines and hand-made threads mark their outermost frame with a return address of zero.
            Some(0) if !self.signal => Step::End,
            Some(_) => Step::Caller(caller),
        }
    }
}

impl Source {
    fn value(&self, cursor: &Cursor, frame: Option<u64>, reader: &Reader) -> Option<u64> {
        match self {
            Source::Undefined => None,
            Source::Register(number, offset) => Some((*cursor.registers.get(*number)?)?.wrapping_add_signed(*offset)),
            Source::Frame(offset) => Some(frame?.wrapping_add_signed(*offset)),
            Source::AtFrame(offset) => reader.word(frame?.wrapping_add_signed(*offset)),
            Source::Computed(code) => evaluate(code, cursor, frame, reader),
            Source::AtComputed(code) => reader.word(evaluate(code, cursor, frame, reader)?),
        }
    }
}

fn evaluate(code: &[u8], cursor: &Cursor, frame: Option<u64>, reader: &Reader) -> Option<u64> {
    let encoding = Encoding { address_size: 8, format: gimli::Format::Dwarf32, version: 4 };
    let mut evaluation = Expression(EndianSlice::new(code, LittleEndian)).evaluation(encoding);
    evaluation.set_max_iterations(256);
    if let Some(frame) = frame {
        evaluation.set_initial_value(frame);
    }
    let mut state = evaluation.evaluate().ok()?;
    loop {
        state = match state {
            EvaluationResult::Complete => break,
            EvaluationResult::RequiresRegister { register, .. } => {
                evaluation.resume_with_register(Value::Generic((*cursor.registers.get(usize::from(register.0))?)?))
            }
            EvaluationResult::RequiresMemory { address, size, .. } => {
                evaluation.resume_with_memory(Value::Generic(reader.unsigned(address, size.into())?))
            }
            _ => return None,
        }
        .ok()?;
    }
    match evaluation.as_result().first()?.location {
        Location::Address { address } => Some(address),
        _ => None,
    }
}
