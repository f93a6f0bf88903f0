//! One function and the padding around it, with every way in which control can arrive at each instruction.

use std::ops::Range;
use std::rc::Rc;

use iced_x86::{Code as Opcode, Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register};

use super::Refusal;
use super::inbound::Inbound;
use crate::address::{FileAddress, Point, When};
use crate::arch::code::{Code, Convention, Function, direct_target, ends_flow};

/// Functions are aligned to at most this.
pub(super) const MOST_PADDING: u64 = 64;

/// Instructions in the order of their addresses.
#[derive(Default)]
pub(super) struct Body {
    pub pieces: Vec<Piece>,
}

/// One instruction.
pub(super) struct Piece {
    pub instruction: Instruction,
    /// Padding that never runs.
    pub dead: bool,
    /// Control arrives in a way that cannot be redirected: a return, a table, an exception, another function.
    pub pinned: bool,
    /// A goroutine that was preempted may resume here, so its first byte can be overwritten only by a jump of its own.
    pub resumable: bool,
    /// It is a system call that stays in place, so that only its hook moves, with all that leads to it.
    pub anchored: bool,
    /// Some point lies here.
    pub is_site: bool,
    /// The instruction before it runs into it.
    pub falls_in: bool,
    /// The pieces that jump to it directly.
    pub sources: Vec<usize>,
    /// It is one of the `sources` of another piece.
    pub stays_in_function: bool,
    /// How much better it is to leave it in place. `None` if it must stay.
    pub cost: Option<u32>,
}

impl Piece {
    fn new(instruction: Instruction) -> Self {
        Self {
            instruction,
            dead: false,
            pinned: false,
            resumable: false,
            anchored: false,
            is_site: false,
            falls_in: false,
            sources: Vec::new(),
            stays_in_function: false,
            cost: cost(&instruction),
        }
    }

    pub fn start(&self) -> FileAddress {
        FileAddress(self.instruction.ip())
    }

    pub fn end(&self) -> FileAddress {
        FileAddress(self.instruction.next_ip())
    }

    pub fn is_target(&self) -> bool {
        self.pinned || !self.sources.is_empty()
    }
}

impl Body {
    /// Reads the function in `range`, with such padding as lies within `available`.
    pub fn read(
        code: &Code<'_>,
        inbound: &Inbound<'_>,
        range: Range<FileAddress>,
        available: Range<FileAddress>,
        points: &[Point],
    ) -> Result<Self, Refusal> {
        let function = code.decode(range.clone());
        if !function.is_whole() {
            return Err(Refusal::Undecodable);
        }
        let before = padding_before(code, range.start, available.start);
        let after = padding_after(code, range.end, available.end);
        let instructions = before.iter().chain(&function.instructions).chain(&after);
        let mut body = Self { pieces: instructions.copied().map(Piece::new).collect() };
        for (piece, real) in body.pieces[before.len()..].iter_mut().zip(code.real_instructions(&function)) {
            if !real && !is_filler(&piece.instruction) {
                (piece.pinned, piece.cost) = (true, None);
            }
        }
        for piece in body.pieces.iter_mut().filter(|piece| code.fixed(&piece.instruction, range.start).is_some()) {
            (piece.pinned, piece.cost) = (true, None);
        }
        body.pin(range.start);
        for pad in code.landing_pads(&function).ok_or(Refusal::LandingPads)? {
            body.pin(pad);
        }
        // Go gives each goroutine a return address one byte into `runtime.goexit`, which starts with `nop; call`.
        if code.elf.bytes(range.start, 2) == [0x90, 0xe8] && code.elf.is_go() {
            body.pin(range.start + 1);
        }
        body.link_branches();
        body.pin_inbound(code, inbound, &function);
        body.hold_syscalls(points);
        body.follow_flow();
        Ok(body)
    }

    /// Allows for goroutines that were preempted in the Go function in `range`. Their addresses cannot be changed as a
    /// thread's are, since the collector must find a function at each.
    pub fn allow_for_preemption(&mut self, code: &Code<'_>, range: &Range<FileAddress>) {
        // Go never preempts its runtime or its assembly, nor a stack check.
        let name = code.elf.symbol_at(range.start).map_or("", |symbol| symbol.name);
        if code.convention_in_go(name, range.start) == Convention::Go && !name.starts_with("runtime.") {
            let entry = code.entry(range, Convention::Go).address;
            self.pieces.iter_mut().for_each(|piece| piece.resumable |= !piece.dead && piece.start() >= entry);
        }
    }

    /// Adds a function that lies further on.
    pub fn append(&mut self, mut function: Self) {
        if self.pieces.is_empty() {
            return *self = function;
        }
        let sources = function.pieces.iter_mut().flat_map(|piece| &mut piece.sources);
        sources.for_each(|source| *source += self.pieces.len());
        self.pieces.append(&mut function.pieces);
    }

    pub fn end(&self) -> FileAddress {
        self.pieces.last().map(Piece::end).unwrap_or_default()
    }

    /// Whether there is a piece `index`, and it starts where the one before it ends.
    pub fn adjoins(&self, index: usize) -> bool {
        self.pieces.get(index).is_some_and(|piece| piece.start() == self.pieces[index - 1].end())
    }

    /// The pieces that have to move for `point` to be hooked.
    pub fn must_move(&self, point: Point) -> Result<Vec<usize>, Refusal> {
        let index = self.containing(point.address).filter(|&index| self.pieces[index].start() == point.address);
        let mut pieces = vec![index.ok_or(Refusal::Undecodable)?];
        let (index, piece) = (pieces[0], &self.pieces[pieces[0]]);
        match point.when {
            When::Entered => pieces.extend(&piece.sources),
            When::Calling if !piece.anchored => return Err(Refusal::Immovable),
            // Every way to it must lead through the trampoline.
            _ if piece.anchored => {
                pieces.extend(piece.sources.iter().copied().chain(piece.falls_in.then(|| index - 1)))
            }
            _ => {}
        }
        if pieces[1..].iter().any(|&other| self.pieces[other].anchored) || piece.anchored && piece.pinned {
            return Err(Refusal::Immovable);
        }
        Ok(pieces)
    }

    /// Keeps in place the instructions on which `point` needs breakpoints.
    pub fn fix(&mut self, point: Point) {
        if point.when.is_at_syscall() {
            let unhooked = self.containing(point.address).filter(|_| point.when == When::Calling);
            let Some(piece) = unhooked.map(|index| &mut self.pieces[index]) else { return };
            (piece.pinned, piece.cost) = (true, None);
            return;
        }
        for index in self.must_move(point).unwrap_or_default().into_iter().chain(self.containing(point.address)) {
            self.pieces[index].cost = None;
        }
    }

    /// The piece that has a byte at `address`.
    pub fn containing(&self, address: FileAddress) -> Option<usize> {
        let index = self.pieces.partition_point(|piece| piece.end() <= address);
        self.pieces.get(index).is_some_and(|piece| piece.start() <= address).then_some(index)
    }

    fn pin(&mut self, address: FileAddress) {
        let Some(index) = self.containing(address) else { return };
        self.pieces[index].pinned = true;
        // glibc skips a `lock` prefix by jumping into the instruction, which then runs on into the next.
        if self.pieces[index].start() != address {
            self.pieces[index].cost = None;
        }
    }

    fn link_branches(&mut self) {
        for index in 0..self.pieces.len() {
            let instruction = self.pieces[index].instruction;
            if is_call(&instruction) {
                self.pin(self.pieces[index].end());
            }
            let Some(target) = direct_target(&instruction) else { continue };
            match self.containing(target) {
                Some(to) if self.pieces[to].start() == target && !is_call(&instruction) => {
                    self.pieces[to].sources.push(index);
                    self.pieces[index].stays_in_function = true;
                }
                _ => self.pin(target),
            }
        }
    }

    fn pin_inbound(&mut self, code: &Code<'_>, inbound: &Inbound<'_>, function: &Rc<Function>) {
        let range = self.pieces[0].start()..self.end();
        let mut targets = inbound.labels(&range).to_vec();
        // The hot and cold parts of a function hold tables and labels for each other.
        let mut family = vec![function.clone()];
        for branch in inbound.branches(code, function, &range) {
            targets.push(branch.target);
            family.extend(branch.relative);
        }
        family.sort_by_key(|part| part.range.start);
        family.dedup_by_key(|part| part.range.start);
        let mut guesses: Vec<_> = family.iter().flat_map(|part| code.mentioned(part)).collect();
        if family.iter().any(|part| part.jumps_indirectly()) {
            guesses.extend(family.iter().flat_map(|part| code.table_targets(part)));
            targets.extend(inbound.pointers(&range));
        }
        targets.extend(guesses.into_iter().filter(|&guess| function.index_of(guess).is_some()));
        for target in targets {
            self.pin(target);
        }
    }

    /// Marks the sites, and keeps each system call where it is as far as `points` allow.
    fn hold_syscalls(&mut self, points: &[Point]) {
        let has_syscall_point = points.iter().any(|point| point.when.is_at_syscall());
        for index in 0..self.pieces.len() {
            let piece = &mut self.pieces[index];
            piece.is_site = points.binary_search_by_key(&piece.start(), |point| point.address).is_ok();
            if piece.instruction.mnemonic() != Mnemonic::Syscall {
                continue;
            }
            let end = piece.end();
            if points.binary_search(&Point { address: piece.start(), when: When::Calling }).is_ok() {
                (piece.anchored, piece.resumable, piece.cost) = (true, true, piece.cost.map(|_| 0));
                self.pin(end);
            } else {
                // The kernel restarts an interrupted call by stepping back to it.
                piece.pinned = true;
                piece.cost = piece.cost.filter(|_| !has_syscall_point);
            }
            // The signal handler with which a C library cancels a call sends the thread to what follows its `ret`.
            if let [ret, next, ..] = &mut self.pieces[index + 1..] {
                let is_cancellable =
                    ret.instruction.flow_control() == FlowControl::Return && !is_filler(&next.instruction);
                next.pinned |= is_cancellable;
                // That handler also asks whether the thread stands at the call.
                let piece = &mut self.pieces[index];
                piece.cost = piece.cost.filter(|_| piece.anchored || !is_cancellable);
            }
        }
    }

    /// Works out which instructions are run into, and which are padding.
    fn follow_flow(&mut self) {
        let (mut index, mut flowing) = (0, false);
        while index < self.pieces.len() {
            if !flowing {
                let unused = |piece: &&Piece| is_filler(&piece.instruction) && !piece.is_target() && !piece.is_site;
                let run = self.pieces[index..].iter().take_while(unused).count();
                // Padding ends where something known begins. Other no-ops may be code that is reached unseen.
                let ends_well = |next: &Piece| next.is_target() || next.start().0.is_multiple_of(8);
                if run > 0 && self.pieces.get(index + run).is_none_or(ends_well) {
                    self.pieces[index..index + run].iter_mut().for_each(|piece| piece.dead = true);
                    index += run;
                    continue;
                }
            }
            let piece = &mut self.pieces[index];
            piece.falls_in = flowing;
            piece.pinned |= !flowing && piece.sources.is_empty();
            flowing = !ends_flow(&piece.instruction);
            index += 1;
        }
    }
}

/// The padding from the end of the function before up to `start`, if that function does not run into it.
fn padding_before(code: &Code<'_>, start: FileAddress, floor: FileAddress) -> Vec<Instruction> {
    let before = |address: FileAddress| code.function_at(FileAddress(address.0.checked_sub(1)?));
    let find = || {
        let gap = before(start).filter(|gap| gap.range.end == start && gap.is_whole())?;
        let fillers = gap.instructions.iter().rev().take_while(|instruction| is_filler(instruction)).count();
        let (rest, padding) = gap.instructions.split_at(gap.instructions.len() - fillers);
        let earlier = || before(gap.range.start).filter(|earlier| earlier.is_whole())?.instructions.last().copied();
        let last = rest.last().copied().or_else(earlier)?;
        let usable = padding.iter().filter(|filler| filler.ip() >= floor.0);
        (ends_flow(&last) && start.0 - last.next_ip() <= MOST_PADDING).then(|| usable.copied().collect())
    };
    find().unwrap_or_default()
}

/// The padding from `end` to the next function.
fn padding_after(code: &Code<'_>, end: FileAddress, ceiling: FileAddress) -> Vec<Instruction> {
    let Some(gap) = code.bounds(end).filter(|gap| gap.start == end && !code.starts_function(end)) else {
        let unused = (0..MOST_PADDING).map(|offset| end + offset).take_while(|&at| code.elf.is_between_sections(at));
        return unused.map(|at| Decoder::with_ip(64, &[0xcc], at.0, DecoderOptions::NONE).decode()).collect();
    };
    let decoded = code.decode(end..gap.end.min(end + MOST_PADDING).min(ceiling));
    let mut padding: Vec<_> = decoded.instructions.iter().copied().take_while(is_filler).collect();
    // An unnamed function may begin with a no-op, but only at an aligned address.
    if padding.last().is_some_and(|last| last.next_ip() != gap.end.0) {
        padding.retain(|filler| filler.next_ip() <= end.0.next_multiple_of(16));
    }
    padding
}

fn is_filler(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Int3)
}

fn is_call(instruction: &Instruction) -> bool {
    instruction.is_call_near() || instruction.is_call_near_indirect()
}

fn cost(instruction: &Instruction) -> Option<u32> {
    match instruction.mnemonic() {
        Mnemonic::Nop => return Some(0),
        // An indirect branch must land on it, so it moves only if it is the site itself.
        Mnemonic::Endbr64 => return Some(u32::from(u16::MAX)),
        // Threads wait in it, and are cancelled from it by unwinding.
        Mnemonic::Syscall => return Some(24),
        // The trap is reported at another address, but these are the ends of paths that should never run.
        Mnemonic::Int | Mnemonic::Int3 | Mnemonic::Ud2 | Mnemonic::Hlt => return Some(30),
        _ => {}
    }
    // A fault in a trampoline shows the program an address that it does not know, and some programs handle faults.
    let reads_memory = instruction.mnemonic() != Mnemonic::Lea && instruction.op_kinds().any(|op| op == OpKind::Memory);
    let may_fault = reads_memory && !matches!(instruction.memory_base(), Register::RSP | Register::RIP);
    match instruction.flow_control() {
        _ if instruction.memory_base() == Register::EIP => None,
        FlowControl::Next => Some(if may_fault { 4 } else { 1 }),
        FlowControl::Return | FlowControl::IndirectBranch => Some(1),
        FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch => direct_target(instruction).map(|_| 2),
        // A call that is a push and a jump makes its return mispredicted.
        _ if matches!(instruction.code(), Opcode::Call_rel32_64 | Opcode::Call_rm64) => Some(8),
        _ => None,
    }
}
