//! Finds a file's `syscall` instructions, and the numbers that each can be given.
//!
//! The two bytes also occur inside other instructions and in data, so each is checked by decoding its function.

use hashbrown::HashSet;
use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};

use super::{Code, Function, direct_target, ends_flow};
use crate::address::{FileAddress, Point, When};
use crate::arch::registers::SYSCALL;

/// How far before a `syscall` in code that cannot be decoded its number is looked for.
const NUMBER_REACH: u64 = 32;
const PRESERVED_BY_CALLS: [Register; 6] =
    [Register::RBX, Register::RBP, Register::R12, Register::R13, Register::R14, Register::R15];

/// One `syscall` instruction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SyscallSite {
    pub address: FileAddress,
    /// Every number that it can be given, in order. `None` if it can be given any.
    pub numbers: Option<Vec<u32>>,
    /// It unmaps the thread's own stack just before the thread ends, so nothing may be pushed after it.
    pub loses_stack: bool,
}

impl SyscallSite {
    pub fn before(&self) -> Point {
        Point { address: self.address, when: When::Calling }
    }

    /// `when` is [`When::Returned`] or [`When::Interrupted`].
    pub fn after(&self, when: When) -> Point {
        Point { address: self.address + SYSCALL.len() as u64, when }
    }
}

impl Code<'_> {
    /// In the order of their addresses. One in code that cannot be decoded is among them if its number is set just
    /// before it, and no patch can then be planned for it.
    pub fn syscall_sites(&self) -> Vec<SyscallSite> {
        let finder = memchr::memmem::Finder::new(&SYSCALL);
        let mut candidates = self.elf.scan_code(SYSCALL.len() - 1, |start, block, candidates| {
            candidates.extend(finder.find_iter(block).map(|offset| start + offset as u64));
        });
        candidates.dedup();
        self.elf.expect_lookups(candidates.iter().copied());
        let (mut sites, mut rest) = (Vec::new(), &candidates[..]);
        while let Some(&first) = rest.first() {
            let function = self.function_at(first);
            let count = function.as_ref().map_or(1, |function| rest.partition_point(|&at| at < function.range.end));
            let own;
            (own, rest) = rest.split_at(count.max(1));
            sites.extend(function.iter().flat_map(|function| self.sites_in(function, own)));
            self.forget_functions();
        }
        sites
    }

    fn sites_in(&self, function: &Function, candidates: &[FileAddress]) -> Vec<SyscallSite> {
        let flow = std::cell::LazyCell::new(|| Flow::of(self, function));
        let site = |&address: &FileAddress| {
            let undecoded = |number| SyscallSite { address, numbers: Some(vec![number]), loses_stack: false };
            let Some(instruction) = function.holding(address) else {
                return self.number_before(address).map(undecoded);
            };
            let index = function.index_of(address).filter(|_| instruction.mnemonic() == Mnemonic::Syscall)?;
            let numbers = flow.real[index].then(|| flow.numbers(index))?;
            let loses_stack = numbers.as_deref() == Some(&[libc::SYS_munmap as u32]) && flow.ends_thread_next(index);
            // Data that happens to decode gives no number, and never decodes to its end.
            (numbers.is_some() || function.is_whole()).then_some(SyscallSite { address, numbers, loses_stack })
        };
        candidates.iter().filter_map(site).collect()
    }

    /// The constant of what looks like a `mov eax` shortly before `address`.
    fn number_before(&self, address: FileAddress) -> Option<u32> {
        let bytes = self.elf.bytes(FileAddress(address.0.checked_sub(NUMBER_REACH)?), NUMBER_REACH);
        bytes.array_windows().rev().find_map(|&[opcode, low, high, a, b]| {
            (opcode == 0xb8 && high <= 1 && [a, b] == [0, 0]).then_some(u16::from_le_bytes([low, high]).into())
        })
    }
}

/// The ways into each instruction of a function.
struct Flow<'a> {
    instructions: &'a [Instruction],
    real: Vec<bool>,
    /// The target and the index of each direct jump within the function, in order.
    jumps: Vec<(u64, usize)>,
    /// The addresses that are reached with registers of which nothing is known, in order.
    entries: Vec<u64>,
}

impl<'a> Flow<'a> {
    fn of(code: &Code<'_>, function: &'a Function) -> Flow<'a> {
        let (mut jumps, mut entries) = (Vec::new(), vec![function.range.start.0]);
        for (index, instruction) in function.instructions.iter().enumerate() {
            match direct_target(instruction).filter(|target| function.range.contains(target)) {
                Some(target) if instruction.is_call_near() => entries.push(target.0),
                Some(target) => jumps.push((target.0, index)),
                None => {}
            }
        }
        if function.jumps_indirectly() {
            entries.extend(code.table_targets(function).iter().map(|target| target.0));
        }
        jumps.sort_unstable();
        entries.sort_unstable();
        Flow { instructions: &function.instructions, real: code.real_instructions(function), jumps, entries }
    }

    /// The instructions that jump to the one at `index`.
    fn sources(&self, index: usize) -> impl Iterator<Item = usize> {
        let address = self.instructions[index].ip();
        let rest = &self.jumps[self.jumps.partition_point(|&(target, _)| target < address)..];
        rest.iter().take_while(move |&&(target, _)| target == address).map(|&(_, source)| source)
    }

    fn is_entry(&self, index: usize) -> bool {
        self.entries.binary_search(&self.instructions[index].ip()).is_ok()
    }

    /// The instructions that control comes from. `None` if it may come from somewhere unseen.
    fn predecessors(&self, index: usize) -> Option<Vec<usize>> {
        let is_padding =
            |at: usize| self.instructions[at].mnemonic() == Mnemonic::Nop && self.sources(at).next().is_none();
        let above = (0..index).rfind(|&at| !is_padding(at) || self.is_entry(at));
        let above = above.filter(|&above| !ends_flow(&self.instructions[above]));
        let all = Vec::from_iter(self.sources(index).chain(above));
        (!self.is_entry(index) && !all.is_empty()).then_some(all)
    }

    /// The constants that can be in `eax` at the instruction `index`, found by following every path backwards.
    fn numbers(&self, index: usize) -> Option<Vec<u32>> {
        let (mut factory, mut numbers) = (InstructionInfoFactory::new(), Vec::new());
        let (mut pending, mut seen) = (vec![(index, Register::RAX)], HashSet::new());
        while let Some((index, register)) = pending.pop() {
            for before in self.predecessors(index)? {
                let byte = self.byte_in_cleared_eax(before).filter(|_| register == Register::RAX);
                match byte.map(Ok).or_else(|| effect(&self.instructions[before], register, &mut factory))? {
                    Ok(number) => numbers.push(number),
                    Err(source) => pending.extend(seen.insert((before, source)).then_some((before, source))),
                }
            }
        }
        numbers.sort_unstable();
        numbers.dedup();
        (!numbers.is_empty()).then_some(numbers)
    }

    /// The constant that the instruction `index` puts in `al`, if `eax` has just been cleared. musl saves a byte so.
    fn byte_in_cleared_eax(&self, index: usize) -> Option<u32> {
        let is_set = |set: &&Instruction| set.mnemonic() == Mnemonic::Mov && set.op0_register() == Register::AL;
        let set = Some(&self.instructions[index]).filter(is_set)?;
        let &[before] = &self.predecessors(index)?[..] else { return None };
        let clear = &self.instructions[before];
        let is_cleared =
            clear.mnemonic() == Mnemonic::Xor && [clear.op0_register(), clear.op1_register()] == [Register::EAX; 2];
        set.try_immediate(1).ok().filter(|_| is_cleared).map(|byte| byte as u32)
    }

    /// Whether the next thing that the code does after the call at `index` is to call `exit`.
    fn ends_thread_next(&self, index: usize) -> bool {
        let next =
            (index + 1..self.instructions.len()).find(|&at| self.instructions[at].flow_control() != FlowControl::Next);
        next.is_some_and(|next| {
            self.instructions[next].mnemonic() == Mnemonic::Syscall
                && self.numbers(next) == Some(vec![libc::SYS_exit as u32])
        })
    }
}

/// What the low half of `register` holds after `instruction`: a constant, or else what another register or the same
/// one held before it. `None` if that is not known.
fn effect(
    instruction: &Instruction,
    register: Register,
    factory: &mut InstructionInfoFactory,
) -> Option<Result<u32, Register>> {
    let is_written = match instruction.flow_control() {
        _ if instruction.mnemonic() == Mnemonic::Syscall => {
            [Register::RAX, Register::RCX, Register::R11].contains(&register)
        }
        FlowControl::Call | FlowControl::IndirectCall | FlowControl::Interrupt => {
            !PRESERVED_BY_CALLS.contains(&register)
        }
        _ => factory.info(instruction).used_registers().iter().any(|used| {
            used.register().full_register() == register && !matches!(used.access(), OpAccess::Read | OpAccess::CondRead)
        }),
    };
    if !is_written {
        return Some(Err(register));
    }
    let (to, from) = (instruction.op0_register(), instruction.op1_register());
    match instruction.mnemonic() {
        _ if to.full_register() != register || to.size() < 4 => None,
        Mnemonic::Xor if to == from => Some(Ok(0)),
        Mnemonic::Mov | Mnemonic::Movsxd if instruction.op1_kind() == OpKind::Register => {
            Some(Err(from.full_register()))
        }
        Mnemonic::Mov => Some(Ok(instruction.try_immediate(1).ok()? as u32)),
        _ => None,
    }
}
