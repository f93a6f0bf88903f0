//! The instruction that a breakpoint has replaced, and the two ways to run it without putting it back.

use iced_x86::{Code, Decoder, DecoderOptions, Mnemonic, OpKind, Register};

use super::assembler::{Assembler, OutOfReach};
use crate::address::Address;
use crate::arch::registers::Registers;

/// The most bytes that [`Instruction::displace`] returns.
pub const DISPLACED_SIZE: usize = 64;
pub const LONGEST_INSTRUCTION: usize = 15;

/// The stack of a stopped thread.
pub trait Stack {
    fn read(&mut self, address: Address) -> Option<u64>;
    fn write(&mut self, address: Address, value: u64) -> bool;
}

/// One instruction at an address in a process.
#[derive(Clone, Copy, Debug)]
pub struct Instruction {
    pub(super) decoded: iced_x86::Instruction,
    pub(super) displacement_offset: usize,
    bytes: [u8; LONGEST_INSTRUCTION],
}

impl Instruction {
    /// The instruction at the start of `bytes`, which stand at `address`.
    pub fn decode(bytes: &[u8], address: Address) -> Option<Self> {
        let mut decoder = Decoder::with_ip(64, bytes, address.0, DecoderOptions::NONE);
        let decoded = Some(decoder.decode()).filter(|decoded| !decoded.is_invalid())?;
        let displacement_offset = decoder.get_constant_offsets(&decoded).displacement_offset();
        let mut instruction = Self { decoded, displacement_offset, bytes: [0; LONGEST_INSTRUCTION] };
        instruction.bytes[..decoded.len()].copy_from_slice(&bytes[..decoded.len()]);
        Some(instruction)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.decoded.len()]
    }

    /// The address of the next instruction.
    pub fn end(&self) -> Address {
        Address(self.decoded.next_ip())
    }

    /// The low four bits of a `jcc` opcode.
    pub(super) fn condition(&self) -> u8 {
        let displacement = if self.decoded.is_jcc_near() { 4 } else { 1 };
        self.bytes[self.decoded.len() - displacement - 1] & 0xf
    }

    /// Whether a `jcc` would branch with these registers. True of any other instruction.
    pub fn is_taken(&self, registers: &Registers) -> bool {
        if !self.decoded.is_jcc_short_or_near() {
            return true;
        }
        let [carry, parity, zero, sign, overflow] = [0, 2, 6, 7, 11].map(|bit| registers.eflags >> bit & 1 == 1);
        let less = sign != overflow;
        let holds = [overflow, carry, zero, carry || zero, sign, parity, less, less || zero];
        holds[usize::from(self.condition() >> 1)] != (self.condition() & 1 == 1)
    }

    /// Does what the instruction does, `rip` included, if it is one of the simple ones that sites mostly are.
    /// Otherwise returns false, with nothing changed.
    pub fn emulate(&self, registers: &mut Registers, stack: &mut impl Stack) -> bool {
        self.result(*registers, stack).map(|result| *registers = result).is_some()
    }

    /// Code for address `at` that does what the instruction does and then jumps to the one after it.
    pub fn displace(&self, at: Address) -> Result<Vec<u8>, OutOfReach> {
        let mut assembler = Assembler::new(at);
        assembler.relocate(self)?;
        assembler.jump(self.end());
        Ok(assembler.code)
    }

    fn result(&self, mut after: Registers, stack: &mut impl Stack) -> Option<Registers> {
        let decoded = &self.decoded;
        after.rip = decoded.next_ip();
        match decoded.code() {
            _ if matches!(decoded.mnemonic(), Mnemonic::Nop | Mnemonic::Endbr64) => {}
            _ if decoded.is_jmp_short_or_near() || decoded.is_jcc_short_or_near() => {
                after.rip = if self.is_taken(&after) { decoded.near_branch64() } else { after.rip };
            }
            Code::Jmp_rm64 => after.rip = self.operand(0, &mut after)?,
            Code::Retnq => after.rip = pop(&mut after, stack)?,
            Code::Push_r64 => push(self.operand(0, &mut after)?, &mut after, stack)?,
            Code::Pop_r64 => *register(&mut after, decoded.op0_register())? = pop(&mut after, stack)?,
            Code::Call_rel32_64 => {
                push(after.rip, &mut after, stack)?;
                after.rip = decoded.near_branch64();
            }
            _ if decoded.mnemonic() == Mnemonic::Mov && decoded.op0_kind() == OpKind::Register => {
                let value = self.operand(1, &mut after)?;
                let narrow = decoded.op0_register().is_gpr32();
                *register(&mut after, decoded.op0_register())? = if narrow { u64::from(value as u32) } else { value };
            }
            _ => return None,
        }
        Some(after)
    }

    /// The value of a register or immediate operand.
    fn operand(&self, index: u32, registers: &mut Registers) -> Option<u64> {
        match self.decoded.op_kind(index) {
            OpKind::Register => register(registers, self.decoded.op_register(index)).copied(),
            _ => self.decoded.try_immediate(index).ok(),
        }
    }
}

fn push(value: u64, registers: &mut Registers, stack: &mut impl Stack) -> Option<()> {
    registers.rsp = registers.rsp.wrapping_sub(8);
    stack.write(Address(registers.rsp), value).then_some(())
}

fn pop(registers: &mut Registers, stack: &mut impl Stack) -> Option<u64> {
    let value = stack.read(Address(registers.rsp))?;
    registers.rsp = registers.rsp.wrapping_add(8);
    Some(value)
}

/// The whole of a 32-bit or 64-bit general register.
fn register(registers: &mut Registers, name: Register) -> Option<&mut u64> {
    let Registers { rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15, .. } = registers;
    let all = [rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15];
    all.into_iter().nth(name.number()).filter(|_| name.is_gpr32() || name.is_gpr64())
}
