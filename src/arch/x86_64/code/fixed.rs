//! Code whose address or bytes matter to something other than the processor, and which must therefore stay as it is.

use std::ops::Range;

use iced_x86::{Code as Opcode, Instruction};

use super::Code;
use crate::address::FileAddress;

/// The size of a `struct rseq_cs`: a version and flags, the start, the length, and the address to abort to.
const DESCRIPTOR: u64 = 32;
/// The kernel checks this many bytes before the abort address, and kills the process if they have changed.
const SIGNATURE: u64 = 4;
/// `rt_sigreturn` as the C libraries and Go make it. Unwinders and debuggers know a signal frame by these bytes.
const SIGNAL_RETURN: [u8; 9] = [0x48, 0xc7, 0xc0, 15, 0, 0, 0, 0x0f, 0x05];
/// HotSpot's loads that may fault. Its signal handler knows each by its address.
const SAFE_FETCH: [&str; 3] = ["SafeFetch32_impl", "SafeFetchN_impl", "_SafeFetch"];

/// Why some code must stay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fixed {
    /// The kernel restarts a thread that is preempted or stopped there. Not even a breakpoint may stand in it.
    Restartable,
    /// Not even a breakpoint may stand there either.
    SignalReturn,
    /// A breakpoint is safe, since the helper shows a fault in its copy at this address.
    KnownFault,
}

impl Code<'_> {
    /// The restartable sequences of the file and the signatures before their abort addresses, in order.
    pub(super) fn read_sequences(&self) -> Vec<Range<FileAddress>> {
        let section = self.elf.section_range("__rseq_cs").unwrap_or_default();
        let descriptors = (section.start.0..section.end.0).step_by(DESCRIPTOR as usize).map(FileAddress);
        let read = |at: FileAddress| {
            let length = u64::from_le_bytes(self.elf.bytes(at + 16, 8).try_into().ok()?);
            let (start, abort) = (self.elf.pointer_at(at + 8)?, self.elf.pointer_at(at + 24)?);
            Some([start..start + length, FileAddress(abort.0.checked_sub(SIGNATURE)?)..abort])
        };
        let mut ranges = Vec::from_iter(
            descriptors.map_while(|at| (self.elf.bytes(at, 1).len() == 1).then(|| read(at))).flatten().flatten(),
        );
        ranges.sort_by_key(|range| range.start);
        ranges
    }

    /// Whether a byte of `range` belongs to a restartable sequence or to its signature.
    pub fn is_restartable(&self, range: &Range<FileAddress>) -> bool {
        let sequences = self.sequences.get_or_init(|| self.read_sequences());
        let before = &sequences[..sequences.partition_point(|sequence| sequence.start < range.end)];
        // Sequences may nest, but only in the shortest of ways.
        before.iter().rev().take(8).any(|sequence| sequence.end > range.start)
    }

    /// Why `instruction` must stay as it is, if it must. `function` is where its function starts.
    pub fn fixed(&self, instruction: &Instruction, function: FileAddress) -> Option<Fixed> {
        let range = &(FileAddress(instruction.ip())..FileAddress(instruction.next_ip()));
        let starts_signal_return = |at: u64| {
            matches!(instruction.code(), Opcode::Mov_rm64_imm32 | Opcode::Syscall)
                && self.elf.bytes(FileAddress(at), SIGNAL_RETURN.len() as u64) == SIGNAL_RETURN
        };
        let is_safe_fetch =
            || self.elf.aliases(range.start).any(|it| SAFE_FETCH.iter().any(|name| it.name.starts_with(name)));
        match range.end - range.start {
            _ if self.is_restartable(range) => Some(Fixed::Restartable),
            7 if starts_signal_return(range.start.0) => Some(Fixed::SignalReturn),
            2 if starts_signal_return(range.start.0.wrapping_sub(7)) => Some(Fixed::SignalReturn),
            // Such a load is `mov (%rdi), %eax` or `%rax`, and begins its function.
            2 | 3
                if range.start == function
                    && self.elf.bytes(range.start, range.end - range.start).ends_with(&[0x8b, 0x07]) =>
            {
                is_safe_fetch().then_some(Fixed::KnownFault)
            }
            _ => None,
        }
    }
}
