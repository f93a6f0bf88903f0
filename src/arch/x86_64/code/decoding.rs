//! Decodes a file's code one function at a time.
//!
//! x86-64 can be decoded only from a known start. Starts come from `.eh_frame`, then from symbols; code that neither
//! describes is decoded from the end of the last function before it.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use hashbrown::HashMap;
use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind};

use super::frames::Frames;
use crate::address::FileAddress;
use crate::arch::abi::PAGE;
use crate::arch::registers::SYSCALL;
use crate::elf::{Elf, SymbolKind};

/// Nothing beyond this much of one function is decoded.
const LONGEST_FUNCTION: u64 = 8 << 20;
/// How many decoded instructions are kept before [`Code::forget_functions`] has their memory used again.
const KEPT_INSTRUCTIONS: usize = 2048;

/// The code of one file.
pub struct Code<'a> {
    pub elf: &'a Elf,
    pub(super) frames: Frames<'a>,
    pub(super) sequences: OnceCell<Vec<Range<FileAddress>>>,
    /// The functions that have been looked up, by their starts. Guesses at tables ask for the same ones again and again.
    functions: RefCell<BTreeMap<FileAddress, Rc<Function>>>,
    decoded: RefCell<HashMap<Range<FileAddress>, Rc<Function>>>,
    /// How many instructions have been decoded since functions were last forgotten.
    fresh: Cell<usize>,
}

/// A stretch of code, decoded: a function, or a part of one that the compiler placed elsewhere.
pub struct Function {
    pub range: Range<FileAddress>,
    /// Up to the end of the range, or to the first bytes that are no instruction.
    pub instructions: Vec<Instruction>,
    pub(super) table_targets: OnceCell<Vec<FileAddress>>,
}

impl Function {
    /// The index of the instruction that starts at `address`.
    pub fn index_of(&self, address: FileAddress) -> Option<usize> {
        self.instructions.binary_search_by_key(&address.0, Instruction::ip).ok()
    }

    /// The instruction that has a byte at `address`, if decoding got that far.
    pub fn holding(&self, address: FileAddress) -> Option<&Instruction> {
        self.instructions.get(self.instructions.partition_point(|instruction| instruction.next_ip() <= address.0))
    }

    /// Whether `address` lies inside an instruction, past its first byte.
    pub fn splits_instruction(&self, address: FileAddress) -> bool {
        self.holding(address).is_some_and(|instruction| instruction.ip() < address.0)
    }

    /// Whether every byte was decoded.
    pub fn is_whole(&self) -> bool {
        self.instructions.last().is_some_and(|last| last.next_ip() == self.range.end.0)
    }
}

impl<'a> Code<'a> {
    pub fn new(elf: &'a Elf) -> Self {
        Self {
            elf,
            frames: Frames::new(elf),
            sequences: OnceCell::new(),
            functions: RefCell::default(),
            decoded: RefCell::default(),
            fresh: Cell::new(0),
        }
    }

    /// The function that holds `address`, or else the stretch between two functions that does.
    pub fn bounds(&self, address: FileAddress) -> Option<Range<FileAddress>> {
        // glibc ends the frame of `clone` just before its system call, since the child has another stack.
        let goes_on =
            |at: FileAddress| self.elf.bytes(at, SYSCALL.len() as u64) == SYSCALL && !self.starts_function(at);
        let mut range = self.described(address)?;
        if goes_on(range.start) {
            range.start =
                self.described(FileAddress(range.start.0.wrapping_sub(1))).map_or(range.start, |head| head.start);
        } else if goes_on(range.end) {
            range.end = self.described(range.end).map_or(range.end, |tail| tail.end);
        }
        Some(range)
    }

    /// The same, exactly as `.eh_frame` and the symbols have it.
    fn described(&self, address: FileAddress) -> Option<Range<FileAddress>> {
        let (before, after) = self.frames.around(address);
        if let Some(range) = before.clone().filter(|range| range.contains(&address)) {
            // The sites of one of rdtrace's libraries share an entry there. Each is a function, so that enabling one
            // leaves the jumps of the others as they are.
            const SITE: [u8; 8] = [0x0f, 0x1f, 0x44, 0x00, 0x00, 0xc3, 0xcc, 0xcc];
            let is_table = range.end - range.start > PAGE && self.elf.bytes(range.start, 8) == SITE;
            let site = range.start + (address - range.start) / 8 * 8;
            let range = if is_table { site..site + 8 } else { range };
            return self.elf.is_code(address).then_some(range);
        }
        let mut range = self.elf.code_range(address)?;
        range.start = range.start.max(before.map(|range| range.end).unwrap_or_default());
        range.end = range.end.min(after.unwrap_or(range.end));
        let (symbol, next) = self.elf.symbols_around(address);
        range.end = range.end.min(next.unwrap_or(range.end));
        if let Some(symbol) = symbol {
            let end = symbol.address + symbol.size;
            range.start = range.start.max(if address < end { symbol.address } else { end });
            range.end = if address < end { range.end.min(end) } else { range.end };
        }
        range.contains(&address).then_some(range)
    }

    /// The code of the function that starts at `start`, by the size of its symbol if that has one.
    pub fn extent(&self, start: FileAddress) -> Option<Range<FileAddress>> {
        let size = self.elf.aliases(start).map(|alias| alias.size).max().filter(|&size| size > 0);
        let end = size.map(|size| start + size).or_else(|| Some(self.bounds(start)?.end))?;
        (start < end && self.elf.is_code(start)).then_some(start..end)
    }

    /// Whether `.eh_frame` or a symbol says that a function starts at `address`.
    pub fn starts_function(&self, address: FileAddress) -> bool {
        self.frames.around(address).0.is_some_and(|range| range.start == address)
            || self.elf.symbols_around(address).0.is_some_and(|symbol| symbol.address == address)
    }

    /// Whether `.eh_frame` or a symbol says that `address` is part of a function.
    pub fn is_in_known_function(&self, address: FileAddress) -> bool {
        self.frames.around(address).0.is_some_and(|range| range.contains(&address))
            || self.elf.symbol_at(address).is_some_and(|symbol| symbol.kind != SymbolKind::Data)
    }

    /// The function that holds `address`.
    pub fn function_at(&self, address: FileAddress) -> Option<Rc<Function>> {
        let known = self.functions.borrow().range(..=address).next_back().map(|(_, function)| function.clone());
        known.filter(|function| function.range.contains(&address)).or_else(|| {
            let function = self.decode(self.bounds(address)?);
            self.functions.borrow_mut().insert(function.range.start, function.clone());
            Some(function)
        })
    }

    /// The instructions in `range`.
    pub fn decode(&self, range: Range<FileAddress>) -> Rc<Function> {
        let decode = || {
            let bytes = self.elf.bytes(range.start, (range.end - range.start).min(LONGEST_FUNCTION));
            let instructions = decode_all(bytes, range.start);
            self.fresh.set(self.fresh.get() + instructions.len());
            Rc::new(Function { range: range.clone(), instructions, table_targets: OnceCell::new() })
        };
        self.decoded.borrow_mut().entry(range.clone()).or_insert_with(decode).clone()
    }

    /// For a caller that has finished with one part of the file. Fresh memory for each function would cost more than
    /// decoding it does. Long functions are kept, since many others may lead to them.
    pub fn forget_functions(&self) {
        if self.fresh.get() > KEPT_INSTRUCTIONS {
            self.fresh.set(0);
            self.functions.borrow_mut().clear();
            self.decoded.borrow_mut().retain(|_, function| function.instructions.len() > KEPT_INSTRUCTIONS);
        }
    }

    /// Where exceptions land in `function`. `None` if it has a table of them that cannot be read.
    pub fn landing_pads(&self, function: &Function) -> Option<Vec<FileAddress>> {
        self.frames.landing_pads(function.range.start)
    }
}

/// Builds the decoder's tables ahead of its first use, which would otherwise wait for them.
pub fn build_decoder() {
    let _ = Decoder::new(64, &[], DecoderOptions::NONE);
}

/// The instructions in `bytes`, up to the first that is invalid.
fn decode_all(bytes: &[u8], start: FileAddress) -> Vec<Instruction> {
    let mut decoder = Decoder::with_ip(64, bytes, start.0, DecoderOptions::NONE);
    // An instruction has some four bytes.
    let mut instructions = Vec::with_capacity(bytes.len() * 2 / 7 + 2);
    while decoder.can_decode() {
        // It is decoded in place, because copying fields that have just been written stalls the processor.
        let instruction = instructions.push_mut(Instruction::default());
        decoder.decode_out(instruction);
        if instruction.is_invalid() {
            instructions.pop();
            break;
        }
    }
    instructions
}

/// Where a direct jump or call goes.
pub fn direct_target(instruction: &Instruction) -> Option<FileAddress> {
    (instruction.op0_kind() == OpKind::NearBranch64).then(|| FileAddress(instruction.near_branch64()))
}

/// Whether control never passes from `instruction` to the one after it.
pub fn ends_flow(instruction: &Instruction) -> bool {
    use FlowControl::{IndirectBranch, Return, UnconditionalBranch};
    matches!(instruction.flow_control(), UnconditionalBranch | IndirectBranch | Return)
        || matches!(instruction.mnemonic(), Mnemonic::Ud2 | Mnemonic::Hlt)
}
