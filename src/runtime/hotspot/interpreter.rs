//! Frames of the template interpreter.
//!
//! The frame pointer locates a whole frame. While one is being built or taken down, its parts are in registers: where
//! they are at an address is learnt by reading the interpreter's code from the start of its codelet up to there.

use hashbrown::HashMap;
use iced_x86::{FlowControl, Instruction, Mnemonic, OpKind, Register};

use super::tables::{Field, Tables};
use crate::unwind::cursor::{R13, RBP, RBX, RSP};
use crate::unwind::emulate::{decode, number};
use crate::unwind::{Cursor, Reader};

const MAX_CODELETS: usize = 4096;
const MAX_CODELET: u64 = 256 << 10;

pub struct Interpreter {
    queue: Field,
    buffer: Field,
    codelet_size: Field,
    codelet_description: Field,
    codelet_header: u64,
    /// Offsets from the frame pointer.
    sender_sp: i64,
    method: i64,
    phases: HashMap<u64, Option<Phase>>,
}

/// How much of the frame exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// None yet. The method is in `rbx` and the caller's stack pointer in `r13`.
    Entering(Link),
    /// The frame pointer is set, but the method is still only in `rbx`.
    Building {
        saved_sp: bool,
    },
    Whole,
    /// None any more. The caller's stack pointer is in this register.
    Leaving(Link, usize),
    Unknown,
}

/// Where the return address is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Link {
    Stack(u64),
    Register(usize),
}

impl Interpreter {
    pub fn new(tables: &Tables) -> Option<Interpreter> {
        Some(Interpreter {
            queue: tables.field("AbstractInterpreter::_code")?,
            buffer: tables.field("StubQueue::_stub_buffer")?,
            codelet_size: tables.field("InterpreterCodelet::_size")?,
            codelet_description: tables.field("InterpreterCodelet::_description")?,
            codelet_header: tables.size("InterpreterCodelet")?,
            sender_sp: tables.constant("frame::interpreter_frame_sender_sp_offset")? * 8,
            // Not exported, but defined as the slot after this one.
            method: (tables.constant("frame::interpreter_frame_last_sp_offset")? - 1) * 8,
            phases: HashMap::new(),
        })
    }

    /// The address of the running method, unless it has already returned, and its caller.
    pub fn step(&mut self, cursor: &Cursor, reader: &Reader) -> Option<(Option<u64>, Cursor)> {
        if !self.phases.contains_key(&cursor.pc()) {
            self.phases.insert(cursor.pc(), self.phase(cursor.pc(), reader));
        }
        let slot = |offset| reader.word(cursor.fp()?.wrapping_add_signed(offset));
        let framed =
            |sp: Option<u64>| cursor.by_frame_pointer(reader).and_then(|at| Some(Cursor::new(at.pc(), sp?, at.fp())));
        let frameless = |link, sp: usize| {
            let pc = match link {
                Link::Stack(offset) => reader.word(cursor.sp().wrapping_add(offset)),
                Link::Register(number) => cursor.registers[number],
            };
            Some(Cursor::new(pc?, cursor.registers[sp]?, cursor.fp()))
        };
        Some(match self.phases[&cursor.pc()]? {
            Phase::Whole => (Some(slot(self.method)?), framed(slot(self.sender_sp))?),
            Phase::Entering(link) => (cursor.registers[RBX], frameless(link, R13)?),
            Phase::Building { saved_sp: false } => (cursor.registers[RBX], framed(cursor.registers[R13])?),
            Phase::Building { saved_sp: true } => (cursor.registers[RBX], framed(slot(self.sender_sp))?),
            Phase::Leaving(link, sp) => (None, frameless(link, sp)?),
            Phase::Unknown => return None,
        })
    }

    /// The method, the caller's stack pointer and the first local of a frame in a stack chunk.
    pub fn frozen(&self, fp: u64, reader: &Reader) -> Option<(u64, u64, u64)> {
        let slot = |offset| reader.word(fp.wrapping_add_signed(offset));
        let relative = |offset| Some(fp.wrapping_add(slot(offset)?.wrapping_mul(8)));
        // The mirror, the profile and the pool's cache lie between.
        let locals = self.method - 4 * 8;
        Some((slot(self.method)?, relative(self.sender_sp)?, relative(locals)?))
    }

    fn phase(&self, pc: u64, reader: &Reader) -> Option<Phase> {
        let first = self.buffer.of(self.queue.get(reader)?, reader)?;
        let next = |codelet: &u64| codelet.checked_add(self.codelet_size.of(*codelet, reader)?);
        let codelets = std::iter::successors(Some(first), next).take(MAX_CODELETS);
        let codelet = codelets.take_while(|&codelet| codelet <= pc).last().filter(|start| pc - start < MAX_CODELET)?;
        let description = reader.name(self.codelet_description.of(codelet, reader)?)?;
        let mut phase =
            if description.contains("method entry") { Phase::Entering(Link::Stack(0)) } else { Phase::Whole };
        // Zeroes pad the header to the alignment of code.
        let mut at = (codelet.checked_add(self.codelet_header)?..=pc).find(|&at| reader.array(at) != Some([0]))?;
        let mut sender_sp = None;
        while at < pc {
            let instruction = decode(reader, at)?;
            let loads_sender_sp = instruction.mnemonic() == Mnemonic::Mov
                && instruction.op1_kind() == OpKind::Memory
                && (instruction.memory_base(), instruction.memory_index()) == (Register::RBP, Register::None)
                && instruction.memory_displacement64() as i64 == self.sender_sp;
            if loads_sender_sp {
                sender_sp = number(instruction.op0_register());
            }
            phase = phase.after(&instruction, sender_sp);
            at = instruction.next_ip();
        }
        Some(phase)
    }
}

impl Phase {
    /// The phase at the address after `instruction`. `sender_sp` is the register last loaded from that slot.
    fn after(self, instruction: &Instruction, sender_sp: Option<usize>) -> Phase {
        use Mnemonic::{Call, Leave, Mov, Pop, Push};
        use Phase::{Building, Entering, Leaving, Unknown, Whole};
        let operand = number(instruction.op0_register());
        let flow = instruction.flow_control();
        let ends = matches!(flow, FlowControl::UnconditionalBranch | FlowControl::IndirectBranch | FlowControl::Return);
        let moved = |link| match (link, instruction.mnemonic(), operand) {
            (Link::Stack(0), Pop, Some(register)) => Some(Link::Register(register)),
            (Link::Stack(offset), Pop, _) => Some(Link::Stack(offset.checked_sub(8)?)),
            (Link::Stack(offset), Push, _) => Some(Link::Stack(offset + 8)),
            (Link::Stack(_), Mnemonic::Add | Mnemonic::Sub | Mnemonic::And | Mov, Some(RSP)) => None,
            (Link::Register(held), Push, Some(register)) if held == register => Some(Link::Stack(0)),
            _ => Some(link),
        };
        match (self, instruction.mnemonic(), operand) {
            (Entering(_), ..) if ends => Entering(Link::Stack(0)),
            (Entering(Link::Stack(8)), Mov, Some(RBP)) => Building { saved_sp: false },
            (Entering(link), ..) => moved(link).map_or(Unknown, Entering),
            (Building { saved_sp: false }, Push, _) => Building { saved_sp: true },
            (Building { .. }, Push, Some(RBX)) => Whole,
            (Whole, Leave, _) => sender_sp.map_or(Unknown, |register| Leaving(Link::Stack(0), register)),
            (Leaving(..), ..) if ends => Whole,
            (Leaving(..), Call, _) => Unknown,
            (Leaving(link, register), ..) => moved(link).map_or(Unknown, |link| Leaving(link, register)),
            (Unknown, ..) if flow == FlowControl::IndirectBranch => Whole,
            _ => self,
        }
    }
}
