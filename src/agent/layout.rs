//! What the agent and the tracer agree on: where things lie in a target, and the words they exchange there.
//!
//! The *span* is the one range of addresses in a process that holds the agent's code and its tables. A *hook* is a place
//! in the program's code from which a trampoline calls the agent; it runs the sites of one or more probes. A *slot* is
//! the memory that belongs to one thread.
//!
//! Most of the span is private and read-only to the target, so the agent trusts it. The header and the *pool*, which
//! holds the slots and all variables, are shared and writable, so the tracer does not trust them.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use super::calls::Notes;
use super::facts::Changing;
use super::pulse::Pulse;
use super::task::TaskFinder;
use crate::arch::abi::{PAGE, REGISTERS};
use crate::unwind::cache::{Detail, Question};
use crate::vm::{GlobalState, Name, Request, ThreadState};

const KIB: usize = 1 << 10;

// Offsets in the span, which begins with the agent's code.
pub const CONSTANTS: usize = 256 * KIB;
/// The head of the tracer's journal, which says where the rest is.
pub const JOURNAL: usize = CONSTANTS + 2 * KIB;
/// Room for the journal and for the tables that [`Constants`] points to, while they are small.
pub const SHELVES: usize = CONSTANTS + PAGE as usize;
/// The span is shared with the tracer from here on.
pub const HEADER: usize = 448 * KIB;
pub const GLOBALS: usize = HEADER + 512;
/// The start of the pool, from which the tracer takes slots and the VM's blocks.
pub const POOL: usize = GLOBALS + size_of::<GlobalState>();
pub const SPAN_BYTES: usize = HEADER + 320 * KIB;
const _: () = assert!(HEADER + size_of::<Header>() <= GLOBALS);

/// Facts about the process, which change only while no thread is in a firing.
#[repr(C)]
pub struct Constants {
    /// The vDSO's `clock_gettime`, or 0.
    pub clock: u64,
    /// How many times a thread looks for an answer before it sleeps.
    pub spins: u64,
    /// 1 if the kernel tells the time by the time-stamp counter, and so has found it alike on every CPU.
    pub counter_is_clock: u64,
    /// 1 if a thread can read its thread pointer. Otherwise that reads as 0, and a read through it is a fault.
    pub has_thread_pointer: u64,
    /// The address of the cache of stacks, or 0. It is mapped when a hook first takes a stack or names an address.
    pub stack_cache: u64,
    /// The address of a [`HookHead`] for each hook, by its index. A head is all zeroes if nothing is enabled there.
    pub hooks: u64,
    /// The address of the hooks' lists. Each is a count and then that many numbers, all `u32`. The first is empty.
    pub lists: u64,
    /// The address of the linker's image.
    pub image: u64,
    /// The address of the words of [`super::step_tables::Tables`], and their number.
    pub steps: [u64; 2],
    /// The address of the table of facts, or 0. It is mapped when a hook first asks for one.
    pub facts: u64,
}

/// What a hook runs.
#[repr(C)]
pub struct HookHead {
    /// The address of the instruction that the hook stands before.
    pub pc: u64,
    /// If the hook has the trait `ONE_SITE`, these are the addresses of that site and of its first instruction.
    pub site: u64,
    pub first: u64,
    pub traits: u32,
    /// If the hook lacks the trait `ONE_SITE`, this is the offset of its list of sites among the lists. Otherwise it
    /// says where the handler of its first instruction lies from the table of handlers.
    pub list: u32,
}

/// A trait of every hook, by which the tracer can have all firings handed to it.
pub const ANY: u32 = 1;
/// Its clauses use global variables.
pub const USES_GLOBALS: u32 = 2;
/// The dynamic linker passes it whenever its list of libraries changes.
pub const LOADER: u32 = 4;
/// It stands before a `syscall` instruction, and its list is a table of calls (see [`super::calls`]).
pub const BEFORE_SYSCALL: u32 = 8;
/// It stands before one that has no hook after it, so the tracer is to be told of a call whose return must fire.
pub const LACKS_RETURN: u32 = 512;
/// It stands after one, and its list is such a table too.
pub const AFTER_SYSCALL: u32 = 128;
/// It stands after a wait, and the tracer is to be told if that fails with EINTR.
pub const WATCHES_EINTR: u32 = 256;
/// It has a step (see [`super::tails`]). Such a hook always has a list.
pub const STEP: u32 = 1 << 10;
/// That step stands at a function's entry.
pub const ENTRY_STEP: u32 = 1 << 11;
/// That step stands beside a call instruction.
pub const CALL_STEP: u32 = 1 << 14;
/// That step has no work to do for a frame that has no notes.
pub const PASSIVE_STEP: u32 = 1 << 15;
/// It has exactly one site.
pub const ONE_SITE: u32 = 16;
/// A trait of every hook, by which the tracer can make all firings begin with a fence.
pub const FENCED: u32 = 32;
/// It may read a register that is not in [`ALWAYS_SAVED`], or must run on its slot's stack.
pub const WHOLE_FRAME: u32 = 64;
/// Its clauses read globals other than the elements that belong to its process.
pub const READS_COMMON: u32 = 1 << 12;
/// Its clauses need more of the globals than its process's elements and a copy of the common ones.
pub const NEEDS_ALL_GLOBALS: u32 = 1 << 13;

/// The part of a robust futex that holds its owner, which the kernel clears when the owner dies.
pub const OWNER_MASK: u32 = 0x3fff_ffff;

/// What the tracer shares with all the threads of one process.
#[repr(C)]
pub struct Header {
    /// A robust futex that the tracer holds. Without an owner, nothing fires.
    pub owner: AtomicU32,
    /// The agent hands a hook to the tracer if it has any of these traits, not counting `FENCED`, `ONE_SITE` and
    /// `WHOLE_FRAME`. `FENCED` is set for as long as firings must begin with a fence. The other two are always set, so
    /// that the entry can pick out the simplest firings with one comparison.
    pub divert: AtomicU32,
    /// Not zero before `BEGIN` and after `exit()`.
    pub closed: AtomicU32,
    /// Not zero while the consumer takes no records: they are then dropped without asking.
    pub stalled: AtomicU32,
    /// A number above 0 and below `PAGE`. Changing it makes threads prove their pages again.
    pub epoch: AtomicU64,
    /// The bit of the signal of the threads' pulses, or 0. Without an owner, each thread puts it back in its own mask.
    pub pulse_signal: AtomicU64,
    _own_cache_line: [AtomicU64; 4],
    /// Counts calls to the tracer.
    pub bell: AtomicU32,
    /// Not zero while the tracer watches the bell, so that it need not be woken.
    pub polling: AtomicU32,
    /// Firings in threads that have no slot.
    pub strays: AtomicU64,
}

/// The entry takes its fastest way if a hook's traits equal the slot's readiness, which tests both with one comparison.
pub const READY: u32 = ONE_SITE;
pub const UNREADY: u32 = u32::MAX;

pub const SLOT_MAGIC: u32 = 0x7264_7472;
/// The most pages whose proofs a thread keeps at once.
pub const MOST_PROVED_PAGES: u64 = 4096;

/// What the tracer shares with one thread. A register of the thread points to it: on x86-64, the gs base.
#[repr(C, align(64))]
pub struct Slot {
    pub magic: AtomicU32,
    /// Odd during a firing.
    pub sequence: AtomicU32,
    /// Signals that the tracer has blocked for the length of this firing; the thread unblocks them as it leaves.
    pub deferred: AtomicU64,
    /// The slot's own address in the target.
    pub address: AtomicU64,
    /// The stack pointer for firings, or 0 for the thread's own. A goroutine's stack may have no room to spare.
    pub stack_top: AtomicU64,
    /// [`READY`] once the tracer has given `state` what the hooks need. Otherwise a firing must begin with `CALL_PREPARE`.
    pub readiness: AtomicU32,
    /// Set by the tracer when it has stepped over a load that faulted.
    pub faulted: AtomicU32,
    pub pid: AtomicU32,
    pub tid: AtomicU32,
    /// The error number of the last system call that the script saw return.
    pub errno: AtomicU32,
    /// Where the C library's `errno` lies from the thread pointer, or 0 until the helper has been asked.
    pub errno_offset: AtomicU64,
    /// The handlers of SIGSEGV and SIGBUS when a page was last proved.
    pub handlers: [AtomicU64; 2],
    /// How many pages the thread has proved in an epoch, times `PAGE`, plus that epoch.
    pub proofs: AtomicU64,
    /// The address of the table of pages known to be readable. A cell holds a page's address plus the epoch of its proof.
    pub proved: AtomicU64,
    /// One less than the number of those cells, which is a power of two.
    pub proved_mask: AtomicU64,
    /// The address of a `Trail` for walks of the stack, or 0.
    pub trail: AtomicU64,
    /// The address of the thread's notes of tail calls, or 0, and the number of words there.
    pub notes: AtomicU64,
    pub note_words: AtomicU64,
    pub home: Home,
    /// The address of the first segment of the process's roaming notes, or 0 until the helper has been asked.
    pub roaming_notes: AtomicU64,
    pub clock: Clock,
    pub calls: Notes,
    pub changing: Changing,
    pub task: TaskFinder,
    pub pulse: Pulse,
    pub aside: Aside,
    pub mailbox: Mailbox,
    pub execname: [AtomicU8; 16],
    pub psargs: [AtomicU8; 80],
    /// The table of proved pages, until the thread needs a larger one.
    pub first_proved: [AtomicU64; 16],
    pub state: ThreadState,
}

impl Slot {
    pub fn name_cells(&self, which: Name) -> &[AtomicU8] {
        match which {
            Name::Execname => &self.execname,
            Name::Psargs => &self.psargs,
        }
    }

    /// As `Host::name`.
    pub fn name(&self, which: Name, into: &mut [u8]) -> usize {
        let bytes = self.name_cells(which).iter().map(|byte| byte.load(Relaxed)).take_while(|&byte| byte != 0);
        bytes.zip(into).map(|(byte, to)| *to = byte).count()
    }
}

/// The addresses of the frames whose notes of tail calls a thread keeps for itself. No two threads' homes overlap, so a
/// frame that has come from another thread lies outside, and its step is handed to the tracer.
#[repr(C)]
pub struct Home {
    pub start: AtomicU64,
    pub end: AtomicU64,
}

impl Home {
    /// A home starts here once the thread is to keep all its notes as [`super::roaming`] describes.
    pub const LOST: u64 = u64::MAX;

    #[inline(always)]
    pub fn holds(&self, sp: u64) -> bool {
        self.start.load(Relaxed) <= sp && sp < self.end.load(Relaxed)
    }

    #[inline(always)]
    pub fn is_lost(&self) -> bool {
        self.start.load(Relaxed) == Home::LOST
    }
}

/// What a thread needs to set its two timers after a sample, and to go back to where it was.
#[repr(C)]
pub struct Aside {
    pub registers: [AtomicU64; 8],
    pub settings: [[AtomicU64; 4]; 2],
    /// The first is given in a register.
    pub second_timer: AtomicU64,
}

/// What a thread estimates the time from.
#[repr(C)]
pub struct Clock {
    /// A true reading, and the time-stamp counter just after it.
    pub time: AtomicU64,
    pub count: AtomicU64,
    /// The nanoseconds in a stretch of counts, or 0 if that is not known.
    pub rate: AtomicU64,
    /// The last time that the thread was told.
    pub latest: AtomicU64,
}

// States of a mailbox.
pub const ANSWERED: u32 = 0;
pub const ASKED: u32 = 1;
/// Asked, and the thread waits on the futex.
pub const SLEEPING: u32 = 2;

/// Where a thread leaves a call for the tracer, and waits for the answer.
#[repr(C, align(64))]
pub struct Mailbox {
    pub state: AtomicU32,
    /// One of the `CALL_` numbers.
    pub call: AtomicU32,
    /// The call's arguments. The answer replaces them with the result and then the kind of fault, an `ERRAND_` number
    /// or 0.
    pub words: [AtomicU64; 3],
    /// The thread's registers, by DWARF number.
    pub registers: [AtomicU64; REGISTERS as usize],
}

/// Run the hook with this index; `vtimestamp` and `cpu` follow it.
pub const CALL_FIRE: u32 = 0;
/// `Host::make_room`.
pub const CALL_ROOM: u32 = 1;
/// `Host::ask`.
pub const CALL_ASK: u32 = 2;
/// `Host::builtin`.
pub const CALL_BUILTIN: u32 = 3;
/// Make the slot ready. If the answer is 0, there is no memory for that and the firing must be handed over.
pub const CALL_PREPARE: u32 = 4;
/// Enlarge the table of proved pages.
pub const CALL_PROOFS: u32 = 5;
/// Reports the address that an errand has mapped, or 0.
pub const CALL_MAPPED: u32 = 6;
/// `Host::fact`. The third word is the offset in the text of the part that is wanted.
pub const CALL_FACT: u32 = 7;
/// So many instants of the thread's pulse have come in the system call that it has just left.
pub const CALL_SAMPLE: u32 = 8;
/// The program is about to use the signal of its threads' pulses.
pub const CALL_SIGNAL: u32 = 9;

// The tracer can answer any call with an errand. The thread runs it, and then makes the same call again.
/// Map more of the pool. The result is the address of a page of it, and the third word says how much to map from there.
pub const ERRAND_MAP: u64 = 256;
/// The same, after unlocking that page.
pub const ERRAND_UNLOCK_AND_MAP: u64 = 257;

/// What `request` asks about a stack or a symbol, if it does.
#[inline(always)]
pub fn question(request: Request) -> Option<Question> {
    Some(match request {
        Request::Stack { mixed, hides: false, lines, frames } => Question::stack(mixed, frames).with_lines(lines),
        Request::Stack { hides: true, lines, frames, .. } => Question::without_runtime(frames).with_lines(lines),
        Request::Caller => Question::Caller,
        Request::StackDepth => Question::Depth,
        Request::Address(address) => Question::Symbol { address, detail: Detail::Address },
        Request::Function(address) => Question::Symbol { address, detail: Detail::Function },
        Request::Module(address) => Question::Symbol { address, detail: Detail::Module },
        _ => return None,
    })
}
