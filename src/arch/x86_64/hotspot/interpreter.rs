//! Frames of HotSpot's template interpreter.
//!
//! The frame pointer locates a frame that is whole. While a frame is being built or taken down, some of its parts are
//! in registers. To learn where they are at an address, the interpreter's code is read from the start of the piece
//! that holds the address, which HotSpot calls a codelet.

use iced_x86::{FlowControl, Instruction, Mnemonic, OpKind, Register};

use crate::arch::abi::{FP, SP};
use crate::arch::unwind::{LINKAGE, R13, RBX, caller_by_frame_pointer, decode, number};
use crate::unwind::cache::{Base, Source};
use crate::unwind::{Cursor, Reader};

/// Where an interpreted frame keeps its parts, as offsets from its frame pointer.
#[derive(Clone, Copy)]
pub struct FrameSlots {
    sender_sp: i64,
    method: i64,
}

/// An interpreted frame that a virtual thread has left in the heap.
pub struct FrozenFrame {
    pub method: u64,
    /// The address of the instruction that it is running.
    pub instruction: u64,
    /// The address after the frame's return address, and the one after its first local variable.
    pub end: u64,
    pub locals_end: u64,
    /// The caller's stack pointer, before this frame lengthened the caller's frame by its own local variables.
    pub sender_sp: u64,
}

/// How much of the frame exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// There is no frame yet. The method is in `rbx` and the caller's stack pointer in `r13`.
    Entering(Link),
    /// The frame pointer is set, but the method is still only in `rbx`.
    Building {
        saved_sp: bool,
    },
    Whole,
    /// There is no frame any more. The caller's stack pointer is in this register.
    Leaving(Link, usize),
    Unknown,
}

/// Where the return address is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    Stack(u64),
    Register(usize),
}

impl FrameSlots {
    /// `constant` gives the value of one of the constants that the JVM exports.
    pub fn new(constant: impl Fn(&str) -> Option<i64>) -> Option<FrameSlots> {
        Some(FrameSlots {
            sender_sp: constant("frame::interpreter_frame_sender_sp_offset")? * 8,
            // The method's slot is not exported, but it is defined as the one after this.
            method: (constant("frame::interpreter_frame_last_sp_offset")? - 1) * 8,
        })
    }

    /// Where a whole frame keeps the address of its method.
    pub fn method_source(self) -> Source {
        Source::word_at(Base::FramePointer, self.method as i32)
    }

    /// The class's mirror, the profile, the pool's cache and the local variables lie between the method and this slot.
    fn instruction(self) -> i64 {
        self.method - 5 * 8
    }

    /// Where a frame that has made a call keeps the address of its instruction.
    pub fn instruction_source(self) -> Source {
        Source::word_at(Base::FramePointer, self.instruction() as i32)
    }

    /// That address. A frame that has been interrupted has it in a register, if anywhere.
    pub fn instruction_of(self, cursor: &Cursor, reader: &Reader) -> Option<u64> {
        reader.word(cursor.fp().filter(|_| !cursor.interrupted)?.wrapping_add_signed(self.instruction()))
    }

    /// The address of the running method, unless it has already returned, and its caller.
    pub fn step(self, phase: Phase, cursor: &Cursor, reader: &Reader) -> Option<(Option<u64>, Cursor)> {
        let slot = |offset| reader.word(cursor.fp()?.wrapping_add_signed(offset));
        let framed = |sp: Option<u64>| {
            caller_by_frame_pointer(cursor, reader).and_then(|at| Some(Cursor::new(at.pc(), sp?, at.fp())))
        };
        let frameless = |link, sp: usize| {
            let pc = match link {
                Link::Stack(offset) => reader.word(cursor.sp().wrapping_add(offset)),
                Link::Register(number) => cursor.registers[number],
            };
            Some(Cursor::new(pc?, cursor.registers[sp]?, cursor.fp()))
        };
        Some(match phase {
            Phase::Whole => (Some(slot(self.method)?), framed(slot(self.sender_sp))?),
            Phase::Entering(link) => (cursor.registers[RBX], frameless(link, R13)?),
            Phase::Building { saved_sp: false } => (cursor.registers[RBX], framed(cursor.registers[R13])?),
            Phase::Building { saved_sp: true } => (cursor.registers[RBX], framed(slot(self.sender_sp))?),
            Phase::Leaving(link, sp) => (None, frameless(link, sp)?),
            Phase::Unknown => return None,
        })
    }

    /// The frame in a stack chunk whose stack pointer is `sp`. Its pointers are stored as distances in words.
    pub fn frozen(self, sp: u64, reader: &Reader) -> Option<FrozenFrame> {
        let relative = |base: u64, slot| Some(base.wrapping_add(reader.word(slot)?.wrapping_mul(8)));
        let fp = relative(sp.wrapping_sub(LINKAGE), sp.wrapping_sub(LINKAGE))?;
        // The class's mirror, the profile and the pool's cache lie between the method and this slot.
        let locals = self.method - 4 * 8;
        Some(FrozenFrame {
            method: reader.word(fp.wrapping_add_signed(self.method))?,
            instruction: reader.word(fp.wrapping_add_signed(self.instruction()))?,
            end: fp.wrapping_add(LINKAGE),
            locals_end: relative(fp, fp.wrapping_add_signed(locals))?.wrapping_add(8),
            sender_sp: relative(fp, fp.wrapping_add_signed(self.sender_sp))?,
        })
    }

    /// The phase at `pc`, in a codelet whose code starts at `at`. `is_entry` says that methods are entered there.
    pub fn phase(self, mut at: u64, is_entry: bool, pc: u64, reader: &Reader) -> Option<Phase> {
        let mut phase = if is_entry { Phase::Entering(Link::Stack(0)) } else { Phase::Whole };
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
            (Link::Stack(_), Mnemonic::Add | Mnemonic::Sub | Mnemonic::And | Mov, Some(SP)) => None,
            (Link::Register(held), Push, Some(register)) if held == register => Some(Link::Stack(0)),
            _ => Some(link),
        };
        match (self, instruction.mnemonic(), operand) {
            (Entering(_), ..) if ends => Entering(Link::Stack(0)),
            (Entering(Link::Stack(8)), Mov, Some(FP)) => Building { saved_sp: false },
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
