//! The agent's image, and what a thread's place in it means. The labels are those of `resident/entry.rs`.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::LazyLock;

use iced_x86::{Decoder, DecoderOptions};
use object::{Object, ObjectSymbol};

use super::abi::GUARDED_LOAD;
use super::registers::{General, PC, Registers};
use crate::elf::Flat;
use crate::os::memory::Memory;

/// The parser wants aligned bytes.
#[repr(C, align(8))]
struct Aligned<T: ?Sized>(T);

static IMAGE: &Aligned<[u8]> = &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/agent.so")));
static FILE: &[u8] = &IMAGE.0;
pub static AGENT: LazyLock<Agent> = LazyLock::new(|| Agent::load().expect("build.rs links a valid image"));

/// The agent as `build.rs` has compiled it, with the offsets of its labels.
pub struct Agent {
    flat: Flat,
    /// Tells this build of the agent from others that a target may hold. Never zero.
    pub version: u64,
    pub enter: u64,
    /// The system call that starts a thread which registers the process with `membarrier`.
    pub enlist: u64,
    /// The system call with which a thread that has been sent aside sets its first timer.
    pub aside: u64,
    handlers: u64,
    gate: u64,
    entered: u64,
    check: u64,
    leave: u64,
    take: u64,
    taken: u64,
    unblocked: u64,
    end: u64,
    /// Where such a thread goes back.
    back: Range<u64>,
}

/// Where a thread stands in relation to the agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Zone {
    Outside,
    /// It is saving or restoring registers, and will not use its slot without checking it first.
    Margin,
    /// It is not in a firing, but is about to use its slot. Moving it to this address puts it in the margin.
    Threshold(u64),
    Firing,
}

impl Agent {
    fn load() -> Option<Agent> {
        let file = object::File::parse(FILE).ok()?;
        let flat = Flat::of(&file)?;
        assert!(flat.bytes.len() <= crate::agent::layout::CONSTANTS, "the agent has outgrown its part of the span");
        let label = |name: &str| Some(file.symbol_by_name(&format!("rdtrace_{name}"))?.address());
        let mut hasher = DefaultHasher::new();
        flat.bytes.hash(&mut hasher);
        Some(Agent {
            flat,
            version: hasher.finish() | 1,
            enter: label("enter")?,
            enlist: label("enlist")?,
            aside: label("aside")?,
            handlers: label("handlers")?,
            gate: label("gate")?,
            entered: label("entered")?,
            check: label("check")?,
            leave: label("leave")?,
            take: label("take")?,
            taken: label("taken")?,
            unblocked: label("unblocked")?,
            end: label("end")?,
            back: label("back")?..label("beyond")?,
        })
    }

    pub fn relocated(&self, base: u64) -> Vec<u8> {
        self.flat.relocated(base)
    }

    /// Where the handler with this number lies from the table of handlers, as a signed distance.
    pub fn handler(&self, number: u16) -> u32 {
        let handler = self.flat.pointer_at(self.handlers as usize + 8 * usize::from(number));
        handler.expect("the linker gives only the numbers in the table").wrapping_sub(self.handlers) as u32
    }

    pub fn extent(&self, base: u64) -> Range<u64> {
        base..base + self.flat.bytes.len() as u64
    }

    /// Says where a thread at `pc` stands. `deferring` says whether the thread's slot holds deferred signals.
    pub fn zone(&self, base: u64, pc: u64, deferring: bool) -> Zone {
        let offset = pc.wrapping_sub(base);
        let within = |range: Range<u64>| range.contains(&offset);
        if !self.extent(base).contains(&pc) {
            Zone::Outside
        } else if within(self.gate + 1..self.entered) {
            Zone::Threshold(base + self.gate)
        } else if within(self.check..self.leave) || within(self.take..self.taken) {
            if deferring { Zone::Firing } else { Zone::Threshold(base + self.leave) }
        } else if within(self.enter..self.entered) || within(self.leave..self.end) || self.is_coming_back(base, pc) {
            Zone::Margin
        } else {
            Zone::Firing
        }
    }

    /// Whether a thread at `pc` has been sent aside, and has only to restore its registers.
    pub fn is_coming_back(&self, base: u64, pc: u64) -> bool {
        self.back.contains(&pc.wrapping_sub(base))
    }

    /// Makes a thread that has faulted in the agent go on without the signal, if the agent is prepared for that fault.
    pub fn recover(&self, base: u64, registers: &mut Registers) -> Option<Recovery> {
        let offset = registers.rip.wrapping_sub(base);
        if (self.gate..self.entered).contains(&offset) {
            registers.rip = base + self.leave;
            return Some(Recovery::Stray);
        }
        let code = self.flat.bytes.get(offset as usize..).filter(|code| code.first() == Some(&GUARDED_LOAD))?;
        registers.rip += Decoder::new(64, code, DecoderOptions::NONE).decode().len() as u64;
        registers.rax = 0;
        Some(Recovery::Load)
    }

    /// Where the address that it will return to may lie, for a thread at `pc` in the margin. It lies nowhere else.
    pub fn return_places(&self, base: u64, pc: u64, sp: u64) -> Vec<u64> {
        const RET: u8 = 0xc3;
        const FRAME: u64 = 136;
        let offset = pc.wrapping_sub(base);
        let distances: &[u64] = match self.zone(base, pc, false) {
            Zone::Outside | Zone::Firing => &[],
            _ if offset == self.enter || self.flat.bytes[offset as usize] == RET => &[0],
            // The deferred signals are pushed on the way.
            _ if (self.taken..=self.unblocked).contains(&offset) => &[FRAME, FRAME + 8],
            _ => &[FRAME],
        };
        distances.iter().map(|&distance| sp.wrapping_add(distance)).collect()
    }

    /// For a thread that has just unblocked its deferred signals: the program's registers, and the hook's index.
    pub fn interrupted_hook(&self, base: u64, registers: &Registers, memory: Memory) -> Option<(General, u32)> {
        if registers.rip != base + self.unblocked {
            return None;
        }
        // The signals and the flags lie below the frame.
        let frame = memory.words(registers.rsp + 16, PC + 2);
        Some((*frame.first_chunk()?, *frame.get(PC + 1)? as u32))
    }
}

/// The faults that the agent is prepared for.
pub enum Recovery {
    /// A load for the script, now skipped.
    Load,
    /// The program has changed its gs base. The firing is skipped.
    Stray,
}

/// Whether a thread can read its thread pointer with no system call and no risk of a fault, as from Linux 5.9 on.
pub fn thread_pointer_is_readable() -> bool {
    const FSGSBASE: u64 = 1 << 1;
    static FEATURES: LazyLock<Option<u64>> =
        LazyLock::new(|| crate::procfs::auxiliary(std::process::id() as i32, libc::AT_HWCAP2));
    FEATURES.is_some_and(|features| features & FSGSBASE != 0)
}

/// Whether the kernel tells the time by the time-stamp counter.
pub fn counter_is_clock() -> bool {
    let source = std::fs::read("/sys/devices/system/clocksource/clocksource0/current_clocksource");
    source.is_ok_and(|name| name == b"tsc\n")
}

/// Where a `jmp rel32` at `address` leads.
pub fn jump_target(address: u64, code: &[u8]) -> Option<u64> {
    let instruction = Decoder::with_ip(64, code, address, DecoderOptions::NONE).decode();
    instruction.is_jmp_near().then(|| instruction.near_branch_target())
}

#[cfg(test)]
mod tests {
    use iced_x86::{InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};
    use object::ObjectSection;

    use super::*;

    fn instructions() -> Vec<iced_x86::Instruction> {
        let file = object::File::parse(FILE).unwrap();
        let text = file.section_by_name(".text").unwrap();
        Decoder::with_ip(64, text.data().unwrap(), text.address(), DecoderOptions::NONE).into_iter().collect()
    }

    #[test]
    fn the_agent_changes_no_vector_register_and_ignores_the_direction_flag() {
        let mut factory = InstructionInfoFactory::new();
        let instructions = instructions();
        assert!(instructions.len() > 1000);
        for instruction in &instructions {
            assert!(!instruction.is_string_instruction(), "at {:#x}", instruction.ip());
            for used in factory.info(instruction).used_registers() {
                let general = used.register().is_gpr() || used.register().is_segment_register();
                assert!(general || used.access() == OpAccess::Read, "at {:#x}", instruction.ip());
            }
        }
    }

    #[test]
    fn operations_jump_to_each_other_and_so_take_no_stack() {
        let file = object::File::parse(FILE).unwrap();
        let named = |part: &str| -> Vec<_> {
            let symbols = file.symbols().filter(|symbol| symbol.name().unwrap().contains(part));
            symbols.map(|symbol| symbol.address()..symbol.address() + symbol.size()).collect()
        };
        let operations = ["3run", "14run_", "13start_machine"].map(|name| named(&format!("8threaded{name}"))).concat();
        let mut callers = ["5clock4read", "11each_clause", "13start_machine"].map(named).concat();
        callers.push(AGENT.entered..AGENT.check);
        assert!(operations.len() > 30);
        for instruction in instructions() {
            let (at, target) = (instruction.ip(), instruction.near_branch_target());
            assert!(
                !instruction.is_call_near_indirect() || callers.iter().any(|code| code.contains(&at)),
                "at {at:#x}"
            );
            assert!(!instruction.is_call_near() || operations.iter().all(|code| code.start != target), "at {at:#x}");
        }
    }

    #[test]
    fn no_function_of_the_agent_has_a_large_frame() {
        let reserves = |instruction: &iced_x86::Instruction| {
            let constant = instruction.op1_kind() != OpKind::Register;
            instruction.mnemonic() == Mnemonic::Sub && instruction.op0_register() == Register::RSP && constant
        };
        let largest = instructions().into_iter().filter(reserves).map(|instruction| instruction.immediate(1)).max();
        assert!(largest.unwrap() <= 400, "{largest:?}");
    }
}
