//! Where thread-local variables lie from the thread pointer.

use iced_x86::{Instruction, Mnemonic, OpKind, Register};

use super::Code;
use crate::address::FileAddress;

/// Where an executable's block starts, given its segment. The block ends at the thread pointer, or as near below it as its
/// alignment allows.
pub fn thread_block_offset(address: u64, size: u64, align: u64) -> u64 {
    let padding = address.wrapping_add(size).wrapping_neg() % align.max(1);
    size.wrapping_add(padding).wrapping_neg()
}

impl Code<'_> {
    /// What the function at `start` adds to the thread pointer to make its result, as `__errno_location` does. `load` gives
    /// the word that the process has at an address of the file.
    pub fn thread_offset(&self, start: FileAddress, load: impl Fn(FileAddress) -> Option<u64>) -> Option<u64> {
        // The function is run with a thread pointer of 0.
        let source = |instruction: &Instruction| match instruction.op1_kind() {
            OpKind::Memory if instruction.segment_prefix() == Register::FS => Some(0),
            OpKind::Memory if instruction.is_ip_rel_memory_operand() => {
                load(FileAddress(instruction.ip_rel_memory_address()))
            }
            _ => instruction.try_immediate(1).ok(),
        };
        let mut result = 0u64;
        for instruction in &self.decode(self.extent(start)?).instructions {
            result = match (instruction.mnemonic(), instruction.op0_register()) {
                (Mnemonic::Ret, _) => return Some(result),
                (Mnemonic::Endbr64, _) | (Mnemonic::Push | Mnemonic::Pop | Mnemonic::Mov, Register::RBP) => result,
                (Mnemonic::Mov, Register::RAX) => source(instruction)?,
                (Mnemonic::Add, Register::RAX) => result.wrapping_add(source(instruction)?),
                (Mnemonic::Lea, Register::RAX) if instruction.memory_base() == Register::RAX => {
                    result.wrapping_add(instruction.memory_displacement64())
                }
                _ => return None,
            };
        }
        None
    }
}
