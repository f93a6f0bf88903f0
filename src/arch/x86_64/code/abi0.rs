//! Go's older convention, ABI0, which its assembly still has: parameters and then results lie on the stack, each as wide
//! as its type. The linker adds `.abi0` to the names of such functions, but a stripped program has lost that mark.

use std::ops::Range;

use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register, UsedMemory};

use super::convention::{ARGUMENTS, on_stack};
use super::{Code, Convention, Function, direct_target};
use crate::address::FileAddress;
use crate::elf::GoArguments;
use crate::vm::{Location, Operand};

const WORD: u64 = 8;
/// A read beyond so many bytes is not taken for that of a parameter.
const LONGEST: u64 = 4096;
/// Only the assembly of these packages may take its arguments in registers.
const PRIVILEGED: [&str; 5] = ["runtime.", "runtime/", "reflect.", "syscall.", "internal/"];

/// An instruction's use of its function's arguments.
#[derive(Clone, Copy)]
struct Access {
    offset: u64,
    size: u64,
    kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Read,
    Write,
    Address,
}

/// The first read or write of each place, in the order of the places. It reads a parameter, and writes a result.
fn first_uses(accesses: &[Access], kind: Kind) -> Vec<Access> {
    let mut first = Vec::from_iter(accesses.iter().copied().filter(|it| it.kind != Kind::Address));
    first.sort_by_key(|it| it.offset);
    first.dedup_by_key(|it| it.offset);
    first.retain(|it| it.kind == kind);
    first
}

/// The offset and the size of each scalar in the parameters, as far as they are `described` or else read.
fn scalars(described: &GoArguments, accesses: &[Access]) -> Vec<(u64, u64)> {
    let mut all = Vec::from_iter(described.parts.iter().map(|&(offset, size)| (offset, u64::from(size))));
    for read in first_uses(accesses, Kind::Read).into_iter().filter(|it| !described.is_complete && it.offset < LONGEST)
    {
        if read.offset >= end(&all) {
            // What is never read is taken to be as wide as it can be.
            let unread = (end(&all).next_multiple_of(WORD)..read.offset).step_by(WORD as usize);
            all.extend(unread.map(|offset| (offset, (read.offset - offset).min(WORD))));
            all.push((read.offset, read.size.clamp(1, WORD)));
        }
    }
    all
}

fn end(scalars: &[(u64, u64)]) -> u64 {
    scalars.last().map_or(0, |(offset, size)| offset + size)
}

fn value(offset: u64, size: u64) -> Operand {
    Operand { size: 1 << size.clamp(1, WORD).ilog2(), signed: size >= WORD, ..on_stack(offset) }
}

impl Code<'_> {
    fn accesses(&self, function: &Function) -> Vec<Access> {
        let mut factory = InstructionInfoFactory::new();
        let access = |at: &Instruction| {
            (at.memory_base() == Register::RSP && at.op_kinds().any(|kind| kind == OpKind::Memory)).then_some(())?;
            let frame = self.elf.go_frame(FileAddress(at.ip()))?.size + WORD;
            let offset = at.memory_displacement64().checked_sub(frame).filter(|&offset| offset < 1 << 31)?;
            let kind = match factory.info(at).used_memory().first().map(UsedMemory::access) {
                None | Some(OpAccess::NoMemAccess) => Kind::Address,
                Some(OpAccess::Write) => Kind::Write,
                Some(_) => Kind::Read,
            };
            Some(Access { offset, size: at.memory_size().size() as u64, kind })
        };
        function.instructions.iter().filter_map(access).collect()
    }

    /// The other functions that `function` calls or jumps to.
    fn callees(function: &Function) -> impl Iterator<Item = FileAddress> {
        function.instructions.iter().filter_map(direct_target).filter(|to| !function.range.contains(to))
    }

    /// Whether the Go function `name` at `start` has this convention.
    pub(super) fn is_abi0(&self, name: &str, start: FileAddress) -> bool {
        if self.elf.has_all_symbols() {
            return name.ends_with(".abi0");
        }
        let Some(function) = self.function_at(start) else { return false };
        if !self.elf.is_go_assembly(start) {
            // The newer convention keeps zero in xmm15, so only a function that lacks it clears that before its first call.
            let mut head =
                function.instructions.iter().take_while(|at| !at.is_call_near() && !at.is_call_near_indirect());
            return head.any(|at| at.mnemonic() == Mnemonic::Xorps && at.op0_register() == Register::XMM15);
        }
        // Any function may take the address of the first word, which is its caller's stack pointer.
        let uses_stack =
            |function: &Function| self.accesses(function).iter().any(|it| it.kind != Kind::Address || it.offset > 0);
        let first = function.instructions.first().filter(|at| at.is_jmp_short_or_near()).and_then(direct_target);
        let passed_to = first.filter(|&to| self.elf.is_go_assembly(to)).and_then(|to| self.function_at(to));
        name.contains('.') && !PRIVILEGED.iter().any(|package| name.starts_with(package))
            || uses_stack(&function)
            || passed_to.is_some_and(|it| uses_stack(&it))
    }

    /// Whether the function `name` at `start` only passes its calls on to its namesake of the other convention.
    pub fn is_abi_wrapper(&self, name: &str, start: FileAddress) -> bool {
        if !self.elf.is_go() || self.elf.has_all_symbols() || self.elf.is_go_assembly(start) {
            return false;
        }
        let is_wrapped = |to| {
            (self.elf.is_go_assembly(to) || self.is_abi0(name, start))
                && self.elf.aliases(to).any(|alias| alias.name == name)
        };
        self.function_at(start).is_some_and(|function| Code::callees(&function).any(is_wrapped))
    }

    /// `arg0` to `arg9` of such a function: the scalars in its parameters, and then whole words.
    pub fn abi0_arguments(&self, range: &Range<FileAddress>) -> Vec<Operand> {
        let described = self.elf.go_arguments(range.start).unwrap_or_default();
        let scalars = scalars(&described, &self.accesses(&self.decode(range.clone())));
        let rest = Convention::GoAssembly.all_arguments().skip(end(&scalars).div_ceil(WORD) as usize);
        scalars.iter().map(|&(offset, size)| value(offset, size)).chain(rest).take(ARGUMENTS).collect()
    }

    /// The first result of such a function, when it returns. It is 0 if there is none.
    pub fn abi0_result(&self, range: &Range<FileAddress>) -> Operand {
        let (described, function) =
            (self.elf.go_arguments(range.start).unwrap_or_default(), self.decode(range.clone()));
        let accesses = self.accesses(&function);
        let start = end(&scalars(&described, &accesses)).next_multiple_of(WORD);
        let written = first_uses(&accesses, Kind::Write).into_iter().find(|it| it.offset >= start);
        // Other code can write the result if it is given the address, or the whole frame by a jump.
        let leaves = |at: &Instruction| !at.is_call_near() && direct_target(at).is_some_and(|to| !range.contains(&to));
        let delegates = accesses.iter().any(|it| it.kind == Kind::Address)
            || function.instructions.iter().any(|at| at.is_jmp_near_indirect() || leaves(at));
        match (written, described.size) {
            (Some(it), _) if it.offset == start || !described.is_complete => value(it.offset, it.size),
            (_, Some(size)) if size > start && described.is_complete => value(start, size - start),
            (_, size) if delegates && size.is_none_or(|size| size > start) => Operand::word(Location::Unreadable),
            _ => Operand::word(Location::Constant(0)),
        }
    }
}
