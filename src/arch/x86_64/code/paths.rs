//! The ways that control can take through a function, for placing probes on code that the compiler has moved about.

use std::collections::{BTreeMap, BTreeSet};

use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess};

use super::prologue::number_of;
use super::{Code, Function, direct_target, ends_flow};
use crate::address::FileAddress;
use crate::arch::abi::{FP, SP};

const CONVERSIONS: [Mnemonic; 4] = [Mnemonic::Cvtsi2sd, Mnemonic::Cvtsi2ss, Mnemonic::Cvtss2sd, Mnemonic::Cvtsd2ss];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Read,
    /// It is still there when the function returns.
    Returned,
    Lost,
}

fn address(instruction: &Instruction) -> FileAddress {
    FileAddress(instruction.ip())
}

impl Code<'_> {
    /// Whether an instruction that can be run begins at `address`.
    pub fn is_instruction(&self, address: FileAddress) -> bool {
        self.function_at(address)
            .is_some_and(|it| it.index_of(address).is_some_and(|at| self.real_instructions(&it)[at]))
    }

    /// The first instruction from `from` on that is more than padding.
    pub fn past_padding(&self, from: FileAddress) -> FileAddress {
        let Some((index, function)) = self.function_at(from).and_then(|it| Some((it.index_of(from)?, it))) else {
            return from;
        };
        function.instructions[index..].iter().find(|at| at.mnemonic() != Mnemonic::Nop).map_or(from, address)
    }

    /// The branches of its function that lead to `target`.
    pub fn branches_to(&self, target: FileAddress) -> Vec<FileAddress> {
        let leads_there = |at: &&Instruction| direct_target(at) == Some(target) && !at.is_call_near();
        self.function_at(target)
            .map_or(Vec::new(), |it| it.instructions.iter().filter(leads_there).map(address).collect())
    }

    fn successors(&self, function: &Function, at: &Instruction) -> Vec<FileAddress> {
        let cases = if at.flow_control() == FlowControl::IndirectBranch { self.table_targets(function) } else { &[] };
        let next = (!ends_flow(at)).then(|| FileAddress(at.next_ip()));
        cases.iter().copied().chain(next).chain(direct_target(at).filter(|_| !at.is_call_near())).collect()
    }

    /// Whether control can pass from the instruction at `from` to that at `to`.
    pub fn leads(&self, from: FileAddress, to: FileAddress) -> bool {
        let Some(function) = self.function_at(from) else { return false };
        let (mut seen, mut pending) = (vec![false; function.instructions.len()], vec![from]);
        while let Some(next) = pending.pop() {
            let Some(index) = function.index_of(next).filter(|&index| !seen[index]) else { continue };
            seen[index] = true;
            let successors = self.successors(&function, &function.instructions[index]);
            if successors.contains(&to) {
                return true;
            }
            pending.extend(successors);
        }
        false
    }

    /// Whether the instruction before `address` runs on into it.
    pub fn falls_into(&self, address: FileAddress) -> bool {
        let Some((index, function)) = self.function_at(address).and_then(|it| Some((it.index_of(address)?, it))) else {
            return false;
        };
        function.instructions[..index]
            .iter()
            .rfind(|at| at.mnemonic() != Mnemonic::Nop)
            .is_some_and(|at| !ends_flow(at))
    }

    /// The instructions that can be reached, each after all that lead to it, with its successors. The branches that close
    /// loops are left out.
    fn forward(&self, function: &Function) -> Vec<(usize, Vec<usize>)> {
        let successors = |index: usize| {
            Vec::from_iter(
                self.successors(function, &function.instructions[index])
                    .into_iter()
                    .filter_map(|it| function.index_of(it)),
            )
        };
        let (mut is_open, mut is_seen) =
            (vec![false; function.instructions.len()], vec![false; function.instructions.len()]);
        let (mut order, mut path) = (Vec::new(), vec![(0, successors(0), Vec::new())]);
        (is_open[0], is_seen[0]) = (true, true);
        while let Some((index, pending, taken)) = path.last_mut() {
            match pending.pop() {
                Some(next) if is_open[next] => {}
                Some(next) => {
                    taken.push(next);
                    if !std::mem::replace(&mut is_seen[next], true) {
                        is_open[next] = true;
                        path.push((next, successors(next), Vec::new()));
                    }
                }
                None => {
                    is_open[*index] = false;
                    order.extend(path.pop().map(|(index, _, taken)| (index, taken)));
                }
            }
        }
        order.reverse();
        order
    }

    /// Those of `marked` that stand for one pass through them all. No pass meets two of them, and as few as can be meet none.
    pub fn ways_in(&self, marked: &BTreeSet<FileAddress>) -> Vec<FileAddress> {
        let function = marked.first().and_then(|&first| self.function_at(first));
        let Some(function) = function.filter(|it| !it.instructions.is_empty()) else { return Vec::new() };
        let (order, count) = (self.forward(&function), function.instructions.len());
        let is_marked = |index: usize| marked.contains(&address(&function.instructions[index]));
        // Whether every way on from an instruction comes to a marked one that some pass meets first.
        let (mut is_fresh, mut is_deferred) = (vec![false; count], vec![false; count]);
        is_fresh[0] = true;
        for (index, next) in &order {
            let stays_fresh = is_fresh[*index] && !is_marked(*index);
            next.iter().for_each(|&next| is_fresh[next] |= stays_fresh);
        }
        let is_first = |index: usize| is_fresh[index] && is_marked(index);
        for (index, next) in order.iter().rev() {
            is_deferred[*index] = !next.is_empty() && next.iter().all(|&next| is_first(next) || is_deferred[next]);
        }
        let (mut ways, mut is_counted) = (Vec::new(), vec![false; count]);
        for (index, next) in &order {
            let is_way = is_first(*index) && !is_deferred[*index] && !is_counted[*index];
            ways.extend(is_way.then(|| address(&function.instructions[*index])));
            let has_counted = is_way || is_counted[*index];
            next.iter().for_each(|&next| is_counted[next] |= has_counted);
        }
        // Only an exception, or a jump from the function's other part, comes there.
        ways.extend(marked.first().filter(|_| ways.is_empty()));
        ways
    }

    /// If `instructions` are several copies of the same code, as in an unrolled loop, gives one address in each copy. Each
    /// comes with its place in the source.
    ///
    /// Copies are told by their calls and stores, which a compiler can neither share nor split, and which then all occur
    /// the same number of times.
    pub fn copies<T: Ord>(&self, instructions: impl Iterator<Item = (FileAddress, T)>) -> Option<Vec<FileAddress>> {
        let (mut alike, mut factory) = (BTreeMap::<_, Vec<FileAddress>>::new(), InstructionInfoFactory::new());
        for (address, source) in instructions {
            let function = self.function_at(address)?;
            let at = function.instructions[function.index_of(address)?];
            let stores = |access| matches!(access, OpAccess::Write | OpAccess::ReadWrite);
            let has_effect = factory.info(&at).used_memory().iter().any(|used| stores(used.access()));
            alike.entry((has_effect, source, at.code())).or_default().push(address);
        }
        let has_effects = alike.keys().any(|(has_effect, ..)| *has_effect);
        let mut counts = alike.iter().filter(|(key, _)| key.0 == has_effects).map(|(_, addresses)| addresses.len());
        let count = counts.next().filter(|&count| count > 1 && counts.all(|other| other == count))?;
        let repeated = Vec::from_iter(alike.iter().filter(|(_, addresses)| addresses.len() == count));
        let first = repeated.iter().map(|(_, addresses)| *addresses).min()?;
        // One assignment of a structure repeats its instructions too, but at one place and with nothing between them.
        let is_own = |address: &FileAddress| alike.values().any(|addresses| addresses.contains(address));
        let are_apart = !self.instructions_in(&(first[0]..first[1])).iter().all(is_own);
        (are_apart || repeated.iter().any(|(key, _)| key.1 != repeated[0].0.1)).then(|| first.clone())
    }

    /// What becomes of the value that a register has at `from`, on the path that makes most of it.
    pub fn fate(&self, from: FileAddress, register: u8) -> Fate {
        let Some(function) = self.function_at(from) else { return Fate::Lost };
        let (mut seen, mut pending) = (vec![false; function.instructions.len()], vec![from]);
        let (mut fate, mut factory) = (Fate::Lost, InstructionInfoFactory::new());
        while let Some(next) = pending.pop() {
            let Some(index) = function.index_of(next).filter(|&index| !seen[index]) else { continue };
            let at = &function.instructions[index];
            let used =
                factory.info(at).used_registers().iter().filter(|used| number_of(used.register()) == Some(register));
            let accesses = Vec::from_iter(used.map(|used| used.access()));
            seen[index] = true;
            // A push may only be there to align the stack, and a conversion keeps a part of its target that nobody wants.
            let is_replaced = CONVERSIONS.contains(&at.mnemonic()) && number_of(at.op1_register()) != Some(register);
            match at.flow_control() {
                _ if accesses.iter().any(|it| *it != OpAccess::Write)
                    && at.mnemonic() != Mnemonic::Push
                    && !is_replaced =>
                {
                    return Fate::Read;
                }
                FlowControl::Return => fate = Fate::Returned,
                FlowControl::Call | FlowControl::IndirectCall => {}
                _ if accesses.is_empty() || at.mnemonic() == Mnemonic::Push => {
                    pending.extend(self.successors(&function, at))
                }
                _ => {}
            }
        }
        fate
    }

    /// Each instruction in `range` that has an operand above the stack pointer or the frame pointer, with the number of
    /// that register and the displacement.
    pub fn based_operands(&self, range: &std::ops::Range<FileAddress>) -> Vec<(FileAddress, u8, i64)> {
        let operand = |at: &Instruction| {
            let base = number_of(at.memory_base()).filter(|&base| [SP, FP].contains(&base.into()))?;
            Some((address(at), base, i64::from(at.memory_displacement32() as i32))).filter(|it| it.2 > 0)
        };
        self.decode(range.clone()).instructions.iter().filter_map(operand).collect()
    }

    /// The offset of the first field that the function at `start` uses of the structure that is its first argument.
    pub fn first_field(&self, start: FileAddress) -> Option<u64> {
        let function = self.decode(self.extent(start)?);
        let is_field = |at: &&Instruction| at.memory_base() == iced_x86::Register::RDI;
        function.instructions.iter().find(is_field).map(Instruction::memory_displacement64)
    }

    /// The addresses of the instructions in `range`.
    pub fn instructions_in(&self, range: &std::ops::Range<FileAddress>) -> Vec<FileAddress> {
        let Some(function) = self.function_at(range.start) else { return Vec::new() };
        let from = &function.instructions[function.instructions.partition_point(|at| at.ip() < range.start.0)..];
        from.iter().map(address).take_while(|address| range.contains(address)).collect()
    }
}
