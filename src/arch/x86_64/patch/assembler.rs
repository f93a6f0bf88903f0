//! Writes code for a known address: hooks, jumps, and instructions that mean what they meant where they came from.

use iced_x86::{Code, Encoder, FlowControl, Mnemonic, Register};

use super::Instruction;
use crate::address::Address;

pub(super) const HOOK_SIZE: u8 = 24;
/// The most bytes that the test before a system call's hook takes.
pub(super) const TEST_SIZE: u8 = 24;
/// How far after the cell with the agent's address lies the filter of system calls. That has a byte for each value of a
/// number's low byte, which is zero if no such call needs its hook.
pub const FILTER_OFFSET: u64 = 16;
pub const FILTER_SIZE: usize = 256;
/// The most that moving an instruction adds to it, with a jump after it, when every target is within 2 GB.
pub(super) const MOST_GROWTH: usize = 24;

/// Code was placed too far from something that it refers to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("code at {from} cannot refer to {to}, which is more than 2 GB away")]
pub struct OutOfReach {
    from: Address,
    to: Address,
}

/// The displacement to `to` in an instruction that ends at `from`.
pub(super) fn displacement(from: Address, to: Address) -> Result<[u8; 4], OutOfReach> {
    i32::try_from((to - from) as i64).map(i32::to_le_bytes).map_err(|_| OutOfReach { from, to })
}

pub(super) struct Assembler {
    start: Address,
    pub code: Vec<u8>,
    /// For each near branch, the offset of its end and its target, so that it can be pointed elsewhere.
    pub branches: Vec<(usize, Address)>,
}

impl Assembler {
    pub fn new(start: Address) -> Self {
        Self { start, code: Vec::new(), branches: Vec::new() }
    }

    pub fn here(&self) -> Address {
        self.start + self.code.len() as u64
    }

    /// Steps over the red zone and calls through `cell` with `index` on the stack. No flag or register changes.
    pub fn hook(&mut self, index: u32, cell: Address) -> Result<(), OutOfReach> {
        self.code.extend([0x48, 0x8d, 0x64, 0x24, 0x80]); // lea rsp, [rsp - 128]
        self.code.push(0x68); // push index
        self.code.extend(index.to_le_bytes());
        self.code.extend([0xff, 0x15]); // call [rip + cell]
        self.code.extend(displacement(self.here() + 4, cell)?);
        self.code.extend([0x48, 0x8d, 0xa4, 0x24, 0x88, 0, 0, 0]); // lea rsp, [rsp + 136]
        Ok(())
    }

    /// A hook before a system call, which the filter can skip. It changes only the registers that the call will.
    pub fn filtered_hook(&mut self, index: u32, cell: Address) -> Result<(), OutOfReach> {
        self.code.extend([0x48, 0x8d, 0x0d]); // lea rcx, [rip + filter]
        self.code.extend(displacement(self.here() + 4, cell + FILTER_OFFSET)?);
        self.code.extend([0x44, 0x0f, 0xb6, 0xd8]); // movzx r11d, al
        self.code.extend([0x42, 0x0f, 0xb6, 0x0c, 0x19]); // movzx ecx, byte [rcx + r11]
        self.code.extend([0xe3, HOOK_SIZE]); // jrcxz past the hook
        self.hook(index, cell)
    }

    /// A hook that runs only if `rax` is `-EINTR`. No flag or register changes.
    pub fn eintr_hook(&mut self, index: u32, cell: Address) -> Result<(), OutOfReach> {
        const EINTR: u8 = libc::EINTR as u8;
        let restore = [0x48, 0x91, 0x48, 0x8d, 0x40, EINTR.wrapping_neg()]; // xchg rcx, rax; lea rax, [rax - EINTR]
        self.code.extend([0x48, 0x8d, 0x40, EINTR, 0x48, 0x91]); // lea rax, [rax + EINTR]; xchg rcx, rax
        self.code.extend([0xe3, 8]); // jrcxz to the second restore
        self.code.extend(restore);
        self.code.extend([0xeb, 6 + HOOK_SIZE]); // jmp past the hook
        self.code.extend(restore);
        self.hook(index, cell)
    }

    pub fn jump(&mut self, target: Address) {
        if !self.near(&[0xe9], target) {
            self.code.extend([0xff, 0x25, 0, 0, 0, 0]); // jmp [rip]
            self.code.extend(target.0.to_le_bytes());
        }
    }

    /// Writes a conditional branch that runs the code of `taken` on its way to the target.
    pub fn branch_through(
        &mut self,
        instruction: &Instruction,
        taken: impl FnOnce(&mut Self) -> Result<(), OutOfReach>,
    ) -> Result<(), OutOfReach> {
        // `loop` and `jrcxz` have no opposite, so every branch hops over a jump that serves the other outcome.
        match instruction.decoded.is_jcc_near() {
            true => self.code.push(0x70 | instruction.condition()),
            false => self.code.extend(&instruction.bytes()[..instruction.bytes().len() - 1]),
        }
        self.code.extend([2, 0xeb, 0]);
        let skipped = self.code.len();
        taken(self)?;
        self.jump(Address(instruction.decoded.near_branch64()));
        self.code[skipped - 1] = (self.code.len() - skipped) as u8;
        Ok(())
    }

    /// Writes code that does what `instruction` does at its own address.
    pub fn relocate(&mut self, instruction: &Instruction) -> Result<(), OutOfReach> {
        let decoded = &instruction.decoded;
        let target = Address(decoded.near_branch64());
        match decoded.flow_control() {
            _ if decoded.mnemonic() == Mnemonic::Nop => {}
            _ if decoded.is_jmp_short_or_near() => self.jump(target),
            FlowControl::ConditionalBranch => {
                if !(decoded.is_jcc_short_or_near() && self.near(&[0x0f, 0x80 | instruction.condition()], target)) {
                    self.branch_through(instruction, |_| Ok(()))?;
                }
            }
            _ if decoded.is_call_near() => {
                self.push(instruction.end());
                self.jump(target);
            }
            _ if decoded.is_call_near_indirect() => self.call_indirectly(instruction)?,
            _ => {
                let start = self.code.len();
                self.code.extend(instruction.bytes());
                if decoded.is_ip_rel_memory_operand() {
                    let moved = displacement(self.here(), Address(decoded.ip_rel_memory_address()))?;
                    self.code[start + instruction.displacement_offset..][..4].copy_from_slice(&moved);
                }
            }
        }
        Ok(())
    }

    /// Whether `target` was within reach.
    fn near(&mut self, opcode: &[u8], target: Address) -> bool {
        let Ok(displacement) = displacement(self.here() + opcode.len() as u64 + 4, target) else { return false };
        self.code.extend(opcode.iter().chain(&displacement));
        self.branches.push((self.code.len(), target));
        true
    }

    /// Pushes a call's original return address, so that unwinders and the callee see the caller where it belongs.
    fn push(&mut self, value: Address) {
        let bytes = value.0.to_le_bytes();
        self.code.extend([0x68].iter().chain(&bytes[..4])); // push low
        self.code.extend([0xc7, 0x44, 0x24, 0x04].iter().chain(&bytes[4..])); // mov dword [rsp + 4], high
    }

    fn call_indirectly(&mut self, instruction: &Instruction) -> Result<(), OutOfReach> {
        self.push(instruction.end());
        let mut jump = instruction.decoded;
        jump.set_code(Code::Jmp_rm64);
        if jump.memory_base() == Register::RSP {
            jump.set_memory_displacement64(jump.memory_displacement64().wrapping_add(8));
            jump.set_memory_displ_size(8);
        }
        let mut encoder = Encoder::new(64);
        let out_of_reach = OutOfReach { from: self.here(), to: Address(jump.memory_displacement64()) };
        encoder.encode(&jump, self.here().0).map_err(|_| out_of_reach)?;
        self.code.extend(encoder.take_buffer());
        Ok(())
    }
}
