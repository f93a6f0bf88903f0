//! Finds where a function's indirect jumps can land: the cases of a `switch`, and the labels of a computed `goto`.
//!
//! No data flow is followed. Every address that the function mentions is tried as a table of each kind that compilers
//! emit, for as long as its entries point at instructions. So the answer may hold too much, but not too little.

use iced_x86::{FlowControl, Instruction, Mnemonic, OpKind, Register};

use super::{Code, Function, direct_target, ends_flow, is_within};
use crate::address::FileAddress;

const LONGEST_TABLE: u64 = 1 << 16;
/// Entries that lead into the middle of more functions than this have run on into the tables of others.
pub(super) const MOST_PARTS: usize = 8;

impl Function {
    /// Whether any instruction jumps to an address that is computed.
    pub fn jumps_indirectly(&self) -> bool {
        self.instructions.iter().any(|instruction| instruction.flow_control() == FlowControl::IndirectBranch)
    }
}

impl Code<'_> {
    /// The addresses that `function` takes or reads from, in order.
    pub fn mentioned(&self, function: &Function) -> Vec<FileAddress> {
        let addresses = function.instructions.iter().filter_map(mention);
        let mut addresses: Vec<_> = addresses.filter(|&address| self.elf.segment_at(address).is_some()).collect();
        addresses.sort_unstable();
        addresses.dedup();
        addresses
    }

    /// For each instruction of `function`, whether it may really be one. Hand-written code keeps constants among its
    /// instructions; where there is a sign of that, only what control can be seen to reach is taken for code.
    pub fn real_instructions(&self, function: &Function) -> Vec<bool> {
        let start = function.range.start;
        let is_inside = |address: FileAddress| is_within(&function.range, address);
        let reads_itself =
            function.instructions.iter().filter(|at| at.is_ip_rel_memory_operand()).filter_map(mention).any(is_inside);
        if function.is_whole() && (!reads_itself || function.jumps_indirectly()) {
            return vec![true; function.instructions.len()];
        }
        let mut real = vec![false; function.instructions.len()];
        let mut pending = [vec![start], self.landing_pads(function).unwrap_or_default()].concat();
        if function.jumps_indirectly() {
            pending.extend(self.table_targets(function));
        }
        while let Some(address) = pending.pop() {
            let Some(index) = function.index_of(address).filter(|&index| !real[index]) else { continue };
            let instruction = &function.instructions[index];
            real[index] = true;
            pending.extend(direct_target(instruction));
            pending.extend((!ends_flow(instruction)).then_some(FileAddress(instruction.next_ip())));
        }
        real
    }

    /// The instructions that the tables of `function` point at.
    pub fn table_targets<'f>(&self, function: &'f Function) -> &'f [FileAddress] {
        function.table_targets.get_or_init(|| self.read_tables(function))
    }

    fn read_tables(&self, function: &Function) -> Vec<FileAddress> {
        let mut targets = Vec::new();
        self.visit_tables(function, |entries| targets.extend(self.cases(function, entries)));
        targets.sort_unstable();
        targets.dedup();
        targets
    }

    /// Shows `visit` the entries of each table that `function` may have. They run on past the table's end.
    pub(super) fn visit_tables(
        &self,
        function: &Function,
        mut visit: impl FnMut(&mut dyn Iterator<Item = FileAddress>),
    ) {
        let mentioned = self.mentioned(function);
        let labels: Vec<_> =
            mentioned.iter().copied().filter(|&address| function.index_of(address).is_some()).collect();
        for &table in &mentioned {
            visit(&mut (0..LONGEST_TABLE).map_while(|index| self.elf.pointer_at(table + index * 8)));
            // Offsets count from the table itself, or from a label, as in `&&label - &&base`.
            for &base in labels.iter().chain([&table]) {
                let offset = |index| self.elf.bytes(table + index * 4, 4).try_into().ok().map(i32::from_le_bytes);
                let entries = (0..LONGEST_TABLE).map_while(offset).map(|offset| base + offset as u64);
                let mut zeroes = 0;
                visit(&mut entries.take_while(|&target| {
                    // Zeroed data would pass for a table that never ends.
                    zeroes = if target == base { zeroes + 1 } else { 0 };
                    zeroes <= 256
                }));
            }
        }
    }

    /// The first `entries`, for as long as a table of `function` could hold them: an instruction of its own or of a
    /// cold part, or the address after its end, which stands for a case that cannot occur.
    fn cases(&self, function: &Function, entries: impl Iterator<Item = FileAddress>) -> Vec<FileAddress> {
        let mut parts = Vec::new();
        let is_case = |&target: &FileAddress| {
            if function.range.contains(&target) {
                return function.index_of(target).is_some();
            } else if target == function.range.end {
                return true;
            }
            let Some(other) = self.elf.is_code(target).then(|| self.function_at(target)).flatten() else {
                return false;
            };
            if target != other.range.start && !parts.contains(&other.range.start) {
                parts.push(other.range.start);
            }
            parts.len() <= MOST_PARTS && other.index_of(target).is_some()
        };
        entries.take_while(is_case).collect()
    }
}

/// The address that `instruction` takes or reads from.
pub(super) fn mention(instruction: &Instruction) -> Option<FileAddress> {
    if instruction.is_ip_rel_memory_operand() {
        return Some(FileAddress(instruction.ip_rel_memory_address()));
    }
    // Code that is not position-independent has addresses as displacements and as immediates, never small ones.
    const LOWEST_ADDRESS: u64 = 0x10000;
    let address = match (instruction.mnemonic(), instruction.op1_kind()) {
        (Mnemonic::Mov, OpKind::Immediate32 | OpKind::Immediate32to64 | OpKind::Immediate64) => {
            instruction.immediate(1)
        }
        _ if instruction.memory_index() != Register::None => instruction.memory_displacement64(),
        _ => return None,
    };
    (address >= LOWEST_ADDRESS).then_some(FileAddress(address))
}
