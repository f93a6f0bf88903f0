//! What a function's first instructions do with its arguments.
//!
//! DWARF says where an unoptimised function keeps an argument once it has stored it in its frame. To find the argument
//! at the entry, the code is followed up to its first branch, noting where each byte has come from.

use hashbrown::{HashMap, HashSet};
use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};

use super::Function;
use super::jumps::number;
use crate::address::FileAddress;
use crate::arch::abi::{FIRST_VECTOR, SP};
use crate::vm::{Formula, Op, Piece};

/// Stands for the stack pointer after a function has aligned it. It is the number of no register.
pub const ALIGNED_STACK: u8 = u8::MAX;
const LONGEST: usize = 400;

/// The stack pointer at the entry or after it is aligned, and a distance from that.
type StackAddress = (u8, i64);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Byte {
    Unknown,
    /// One of the bytes that a register had at the entry.
    Of(u8, u8),
    /// What the caller left at this distance from the entry's stack pointer.
    Given(i64),
    /// The register has an address in the stack. Its other bytes are unknown.
    Points(StackAddress),
}

type Bytes = [Byte; 16];
const UNKNOWN: Bytes = [Byte::Unknown; 16];

#[derive(Default)]
pub struct Prologue {
    /// Those that have been written.
    registers: HashMap<u8, Bytes>,
    first_in_register: HashMap<u8, Bytes>,
    memory: HashMap<StackAddress, Byte>,
    /// Any later store may be the function's own work.
    first_in_memory: HashMap<StackAddress, Byte>,
    /// What it has stored above its return address before reading anything back. Microsoft's convention keeps arguments there.
    homes: HashMap<StackAddress, Byte>,
    has_loaded: bool,
    /// The registers that the rest of the function writes.
    written_later: HashSet<u8>,
    /// The address after each instruction that stores a whole register as it was at the entry, with that register.
    pub spills: Vec<(FileAddress, u8)>,
    /// Where the stack pointer stands once the frame is complete.
    stack: Option<StackAddress>,
}

pub(super) fn number_of(register: Register) -> Option<u8> {
    let is_vector = register.is_vector_register() && register.number() < 16;
    if is_vector { Some(FIRST_VECTOR + register.number() as u8) } else { number(register.full_register()) }
}

fn writes(access: OpAccess) -> bool {
    !matches!(access, OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess)
}

fn moves_stack(at: &Instruction, mnemonic: Mnemonic) -> bool {
    at.mnemonic() == mnemonic && at.op0_register() == Register::RSP
}

/// How many bytes the instruction copies from its last operand to its first, if that is all it does.
fn copied(at: &Instruction) -> Option<usize> {
    use Mnemonic::*;
    let size = |operand| match at.op_kind(operand) {
        OpKind::Register if !(Register::AH..=Register::BH).contains(&at.op_register(operand)) => {
            Some(at.op_register(operand).size())
        }
        OpKind::Memory => Some(at.memory_size().size()),
        _ => None,
    };
    let most = match at.mnemonic() {
        Mov | Movzx | Movsx | Movsxd | Movaps | Movups | Movapd | Movupd | Movdqa | Movdqu => 16,
        Vmovaps | Vmovups | Vmovapd | Vmovupd | Vmovdqa | Vmovdqu => 16,
        Movq | Movsd | Movlpd | Movlps | Vmovq | Vmovsd | Vmovlpd | Vmovlps => 8,
        Movd | Movss | Vmovd | Vmovss => 4,
        _ => return None,
    };
    (at.op_count() == 2).then(|| Some(size(0)?.min(size(1)?).min(most)))?
}

impl Prologue {
    pub fn of(function: &Function) -> Prologue {
        let (mut state, mut factory) = (Prologue::default(), InstructionInfoFactory::new());
        state.point(SP as u8, Some((SP as u8, 0)));
        state.stack = state.pointer(SP as u8);
        let is_plain = |at: &&Instruction| at.flow_control() == FlowControl::Next;
        let (run, rest) =
            function.instructions.split_at(function.instructions.iter().take(LONGEST).take_while(is_plain).count());
        let (mut has_size, mut is_complete) = (false, false);
        for at in run {
            // Once the frame has its size, a push passes an argument and a move begins the epilogue.
            is_complete |= has_size && (at.mnemonic() == Mnemonic::Push || moves_stack(at, Mnemonic::Mov));
            has_size |= moves_stack(at, Mnemonic::Sub);
            state.step(at, &mut factory);
            if !is_complete {
                state.stack = state.pointer(SP as u8);
            }
        }
        for at in rest {
            let written = factory.info(at).used_registers().iter().filter(|used| writes(used.access()));
            state.written_later.extend(written.filter_map(|used| number_of(used.register())));
        }
        // An optimised function may put off making its frame until it has branched.
        let has_none = state.stack == Some((SP as u8, 0));
        if rest.iter().any(|at| moves_stack(at, Mnemonic::Sub) || has_none && at.mnemonic() == Mnemonic::Push) {
            state.stack = None;
        }
        state
    }

    fn bytes_of(&self, register: u8) -> Bytes {
        let untouched =
            || std::array::from_fn(|index| if index < 8 { Byte::Of(register, index as u8) } else { Byte::Unknown });
        self.registers.get(&register).copied().unwrap_or_else(untouched)
    }

    fn set(&mut self, register: u8, bytes: Bytes) {
        self.registers.insert(register, bytes);
        self.first_in_register.entry(register).or_insert(bytes);
    }

    fn pointer(&self, register: u8) -> Option<StackAddress> {
        if let Byte::Points(address) = self.bytes_of(register)[0] { Some(address) } else { None }
    }

    fn point(&mut self, register: u8, address: Option<StackAddress>) {
        let mut bytes = UNKNOWN;
        bytes[0] = address.map_or(Byte::Unknown, Byte::Points);
        self.set(register, bytes);
    }

    fn moved(&self, register: u8, distance: i64) -> Option<StackAddress> {
        self.pointer(register).map(|(base, offset)| (base, offset.wrapping_add(distance)))
    }

    fn address(&self, at: &Instruction) -> Option<StackAddress> {
        let base = number(at.memory_base()).filter(|_| at.memory_index() == Register::None)?;
        self.moved(base, at.memory_displacement64() as i64)
    }

    fn byte_at(&self, address: StackAddress) -> Byte {
        let given = if address.0 == SP as u8 && address.1 >= 8 { Byte::Given(address.1) } else { Byte::Unknown };
        self.memory.get(&address).copied().unwrap_or(given)
    }

    fn store(&mut self, address: Option<StackAddress>, bytes: &[Byte]) {
        let Some((base, offset)) = address else { return };
        for (&byte, index) in bytes.iter().zip(0..) {
            self.memory.insert((base, offset.wrapping_add(index)), byte);
            self.first_in_memory.entry((base, offset.wrapping_add(index))).or_insert(byte);
            self.homes.extend(
                (!self.has_loaded && base == SP as u8 && offset >= 8).then_some(((base, offset + index), byte)),
            );
        }
    }

    fn step(&mut self, at: &Instruction, factory: &mut InstructionInfoFactory) {
        let (sp, target) = (SP as u8, number_of(at.op0_register()));
        let immediate = at.try_immediate(1).ok().map(|value| value as i64);
        match (at.mnemonic(), target, immediate) {
            _ if let Some(size) = copied(at) => {
                let mut bytes = match (number_of(at.op1_register()), self.address(at)) {
                    (Some(source), _) => self.bytes_of(source),
                    (None, Some((base, offset))) => std::array::from_fn(|it| self.byte_at((base, offset + it as i64))),
                    (None, None) => UNKNOWN,
                };
                bytes[size..].fill(Byte::Unknown);
                self.has_loaded |= at.op1_kind() == OpKind::Memory;
                if let (None, Byte::Of(register, 7)) = (target, bytes[7]) {
                    self.spills.push((FileAddress(at.next_ip()), register));
                }
                match target {
                    Some(target) => self.set(target, bytes),
                    None => self.store(self.address(at), &bytes[..size]),
                }
            }
            // Neither what a push saves nor what it passes is a variable.
            (Mnemonic::Push, ..) => self.point(sp, self.moved(sp, -8)),
            (Mnemonic::Lea, Some(target), _) => self.point(target, self.address(at)),
            (Mnemonic::Sub, Some(target), Some(amount)) => {
                self.point(target, self.moved(target, amount.wrapping_neg()))
            }
            (Mnemonic::Add, Some(target), Some(amount)) if target != sp || amount < 0 => {
                self.point(target, self.moved(target, amount));
            }
            (Mnemonic::And, ..) if moves_stack(at, Mnemonic::And) => self.point(sp, Some((ALIGNED_STACK, 0))),
            // This is how a `bool` is stored. The epilogue of a function with no branch leaves its frame as it was.
            (Mnemonic::And, Some(_), Some(1)) if at.op0_register().is_gpr8() => {}
            (Mnemonic::Pop | Mnemonic::Leave, ..) => {}
            (Mnemonic::Add, ..) if target == Some(sp) => {}
            _ => {
                let info = factory.info(at);
                if info.used_memory().iter().any(|used| writes(used.access())) {
                    self.store(self.address(at), &UNKNOWN[..at.memory_size().size().min(16)]);
                }
                for used in info.used_registers().iter().filter(|used| writes(used.access())) {
                    number_of(used.register()).into_iter().for_each(|number| self.set(number, UNKNOWN));
                }
            }
        }
    }

    /// The address in the stack that a register has in the function's body, from the registers at its entry.
    pub fn frame(&self, register: u8) -> Option<Formula> {
        let first = || {
            self.first_in_register.get(&register).and_then(|bytes| match bytes[0] {
                Byte::Points(address) => Some(address),
                _ => None,
            })
        };
        let (base, offset) = if register == SP as u8 { self.stack } else { first() }?;
        Some(Formula::Register(base).plus(offset as u64))
    }

    /// Where the first `size` bytes that the function puts in a register are at its entry.
    pub fn put_in_register(&self, register: u8, size: u32) -> Vec<Piece> {
        let untouched = || if self.written_later.contains(&register) { UNKNOWN } else { self.bytes_of(register) };
        let bytes = self.first_in_register.get(&register).copied().unwrap_or_else(untouched);
        pieces(bytes.into_iter().take(size as usize))
    }

    /// Whether an unoptimised function moves an argument to this address, which is in its caller's frame.
    pub fn is_home(&self, address: StackAddress) -> bool {
        matches!(self.homes.get(&address), Some(Byte::Of(..)))
    }

    /// Where the first bytes that the function puts at an address in its frame are at its entry.
    pub fn put_in_frame(&self, (base, offset): StackAddress, size: u32) -> Vec<Piece> {
        let byte = |index| self.first_in_memory.get(&(base, offset.wrapping_add(index))).copied();
        pieces((0..i64::from(size).min(16 * LONGEST as i64)).map(|index| byte(index).unwrap_or(Byte::Unknown)))
    }
}

fn pieces(bytes: impl Iterator<Item = Byte>) -> Vec<Piece> {
    let bytes = Vec::from_iter(bytes.zip(0..));
    let follows = |(a, _): &(Byte, u32), (b, _): &(Byte, u32)| match *a {
        Byte::Of(register, index) => *b == Byte::Of(register, index + 1),
        Byte::Given(offset) => *b == Byte::Given(offset + 1),
        _ => false,
    };
    let run = |run: &[(Byte, u32)]| match run[0] {
        (Byte::Of(register, index), offset) => {
            let value = Formula::Register(register).with(Op::ShiftRight, 8 * u64::from(index));
            vec![Piece { offset, size: run.len() as u8, value }]
        }
        (Byte::Given(from), offset) => {
            Piece::in_memory(offset, run.len() as u32, &Formula::Register(SP as u8).plus(from as u64)).collect()
        }
        _ => Vec::new(),
    };
    bytes.chunk_by(follows).flat_map(run).collect()
}
