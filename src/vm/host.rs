//! What the VM needs from whoever runs it: the agent inside a target, or the tracer for a stopped thread.

/// The size of the block that [`Host::structure`] fills.
pub const STRUCTURE_BYTES: usize = 512;

/// The firing thread and its process.
pub trait Host {
    /// The value of a register or of the thread pointer, or the low half of a vector register. `number` is below `abi::REGISTERS`.
    fn register(&mut self, number: u8) -> u64;

    /// The value of an argument at `Location::Given(index)`.
    fn given(&mut self, _index: u8) -> u64 {
        0
    }

    /// Writes the bytes that arguments at `Location::Structure` point into. `into` is all zeroes to begin with, and the
    /// VM asks at most once in a firing.
    fn structure(&mut self, _into: &mut [u8; STRUCTURE_BYTES]) {}

    /// Fills `into` from the target's memory, or gives the address that could not be read.
    fn read(&mut self, address: u64, into: &mut [u8]) -> Result<(), u64>;

    /// Reads an integer of 1, 2, 4 or 8 bytes. The bytes of the result above `size` may hold anything.
    #[inline]
    fn load(&mut self, address: u64, size: u8) -> Result<u64, u64> {
        let mut bytes = [0; 8];
        self.read(address, &mut bytes[..usize::from(size).min(8)])?;
        Ok(u64::from_le_bytes(bytes))
    }

    /// Copies the string at `address` and gives its length: up to its NUL, and at most `limit`. `into` has eight bytes
    /// more than `limit`, so that whole words can be stored; what follows the string there does not matter. Only a
    /// byte of the string, or its NUL within the limit, may fail.
    fn read_string(&mut self, address: u64, limit: usize, into: &mut [u8]) -> Result<usize, u64>;

    /// Does what `load` does, but may return `None` instead of doing anything slow.
    #[inline]
    fn try_load(&mut self, address: u64, size: u8) -> Option<u64> {
        self.load(address, size).ok()
    }

    /// Does what `read_string` does, but may return `None` instead of doing anything slow.
    #[inline]
    fn try_read_string(&mut self, address: u64, limit: usize, into: &mut [u8]) -> Option<usize> {
        self.read_string(address, limit, into).ok()
    }

    /// Shows `accept` each of the `count` words at `address` with its index. If it accepts them all, returns the word
    /// that follows them. May return `None` instead of doing anything slow.
    #[inline]
    fn try_scan(&mut self, _address: u64, _count: usize, _accept: impl Fn(usize, u64) -> bool) -> Option<u64> {
        None
    }

    /// Computes `ilog2` of a word that is not zero.
    #[inline]
    fn logarithm(word: u64) -> u32 {
        word.checked_ilog2().unwrap_or(0)
    }

    fn builtin(&mut self, which: Builtin) -> u64;

    /// Estimates `Builtin::Timestamp`. It may be out by a fraction of a microsecond, but never goes back in one thread.
    #[inline]
    fn estimate_time(&mut self) -> u64 {
        self.builtin(Builtin::Timestamp)
    }

    /// Does what `estimate_time` does, but may return `None` instead of reading the true clock.
    #[inline]
    fn try_estimate_time(&mut self) -> Option<u64> {
        None
    }

    /// Copies as much of a name as fits, without a NUL, and gives the length copied.
    fn name(&mut self, which: Name, into: &mut [u8]) -> usize;

    /// Does the same for a fact, which may be about a `descriptor`. What follows it in `into` does not matter.
    fn fact(&mut self, _fact: super::Fact, _descriptor: u32, _into: &mut [u8]) -> usize {
        0
    }

    /// Has the tracer make room for `bytes` while this thread waits. It may move the block that `need` names. On `true`
    /// the VM looks everything up again and retries; on `false` it counts a drop or faults.
    fn make_room(&mut self, need: Need, bytes: usize) -> bool;

    /// Has the tracer serve a request while this thread waits.
    fn ask(&mut self, request: Request) -> Result<u64, Fault>;
}

/// Declares an enumeration that crosses shared memory as a number.
macro_rules! numbered {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $number:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(u8)]
        pub enum $name { $($(#[$variant_doc])* $variant = $number,)* }

        impl $name {
            /// The inverse of `as u64`.
            #[inline(always)]
            pub fn from_number(number: u64) -> Option<Self> {
                match number { $($number => Some(Self::$variant),)* _ => None }
            }
        }
    };
}
pub(super) use numbered;

numbered! {
    /// An integer that the host provides.
    Builtin {
        /// `CLOCK_MONOTONIC`, in nanoseconds. The VM reads it at most once in a firing.
        Timestamp = 0,
        Walltimestamp = 1,
        Vtimestamp = 2,
        Pid = 3,
        Tid = 4,
        Ppid = 5,
        Uid = 6,
        Gid = 7,
        Cpu = 8,
        Errno = 9,
        Euid = 10,
        Egid = 11,
        Pgid = 12,
        Sid = 13,
        Nlwp = 14,
        Size = 15,
        Rssize = 16,
        Argc = 17,
        Argv = 18,
        /// Where the C library keeps `errno`, from the thread pointer. It is 0 until that library has started.
        ErrnoOffset = 19,
        /// The id of the goroutine or the virtual thread that is running, or 0.
        Task = 20,
    }
}

numbered! {
    /// A string that the host knows without asking the tracer.
    Name {
        Execname = 0,
        Psargs = 1,
    }
}

numbered! {
    /// What has run out. The bytes asked for are those of one more record or entry, or of all the scratch of that kind.
    Need {
        Records = 0,
        Aggregations = 1,
        ThreadArrays = 2,
        GlobalArrays = 3,
        /// Scratch for the strings that a clause makes. The variables lie before it, and count among the bytes.
        Temporaries = 4,
        /// Scratch for a tuple of keys.
        Key = 5,
        /// Scratch for the record being made.
        Record = 6,
        Copyin = 7,
        Alloca = 8,
    }
}

numbered! {
    /// Why a clause was abandoned. The numbers are DTrace's, which `ERROR` sees in `arg4`.
    FaultKind {
        BadAddress = 1,
        IllegalOperation = 3,
        DivideByZero = 4,
        NoScratch = 5,
        BadStack = 9,
        BadSize = 10,
        BadIndex = 11,
        /// The site does not say, in a form that is understood, where this argument is.
        UnreadableArgument = 32,
        /// These three are the failures of a runtime to fetch a value.
        NullOnTheWay = 33,
        NoSuchMember = 34,
        NotANumber = 35,
        /// The site does not have one of the program's variables.
        NotKept = 40,
        /// The process does not have the file of a global.
        NotLoaded = 41,
    }
}

/// A run-time error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fault {
    pub kind: FaultKind,
    /// The address, size, index or argument number at fault.
    pub value: u64,
}

/// Work that only the tracer can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    /// Gives the id of the thread's stack. With 0 `frames`, the default applies.
    Stack {
        mixed: bool,
        /// Whether the runtimes' own frames are left out.
        hides: bool,
        /// Whether frames have their files and lines.
        lines: bool,
        frames: u32,
    },
    /// Gives the id of a one-frame stack. Addresses that print alike must get one id, since ids serve as keys.
    Address(u64),
    /// Like `Address`, but all the addresses in a function share one id.
    Function(u64),
    /// Like `Address`, but all the addresses in a module share one id.
    Module(u64),
    Caller,
    StackDepth,
    /// Gives 1 if the process is this one or descends from it.
    ProgenyOf(i32),
    /// Made after the clause's record is in the ring. Gives 0 if the firing's other clauses are to be skipped, and 1
    /// if they are to run, as `END`'s do.
    Exit(i32),
    /// Gives the address of a global, by the identity of its file and its address there.
    Global {
        file: u64,
        place: u64,
    },
    Raise(i32),
    Stop,
    /// Writes `ThreadState::bytes(data)` to the target.
    CopyOut {
        address: u64,
        data: u64,
    },
}

impl Request {
    /// Whether it is answered by walking the thread's stack.
    pub fn is_walk(&self) -> bool {
        matches!(self, Request::Stack { .. } | Request::Caller | Request::StackDepth)
    }

    /// The form in which a request crosses shared memory.
    pub fn to_words(self) -> [u64; 3] {
        match self {
            Request::Stack { mixed, hides, lines, frames } => {
                [0, 0, (frames as u64) << 3 | (lines as u64) << 2 | (hides as u64) << 1 | mixed as u64]
            }
            Request::Address(address) => [1, address, 0],
            Request::Function(address) => [2, address, 0],
            Request::Module(address) => [3, address, 0],
            Request::Caller => [4, 0, 0],
            Request::StackDepth => [5, 0, 0],
            Request::ProgenyOf(pid) => [6, pid as u64, 0],
            Request::Exit(status) => [7, status as u64, 0],
            Request::Global { file, place } => [20, file, place],
            Request::Raise(signal) => [8, signal as u64, 0],
            Request::Stop => [9, 0, 0],
            Request::CopyOut { address, data } => [10, address, data],
        }
    }

    pub fn from_words([kind, first, second]: [u64; 3]) -> Option<Request> {
        Some(match kind {
            0 => Request::Stack {
                mixed: second & 1 != 0,
                hides: second & 2 != 0,
                lines: second & 4 != 0,
                frames: (second >> 3) as u32,
            },
            1 => Request::Address(first),
            2 => Request::Function(first),
            3 => Request::Module(first),
            4 => Request::Caller,
            5 => Request::StackDepth,
            6 => Request::ProgenyOf(first as i32),
            7 => Request::Exit(first as i32),
            20 => Request::Global { file: first, place: second },
            8 => Request::Raise(first as i32),
            9 => Request::Stop,
            10 => Request::CopyOut { address: first, data: second },
            _ => return None,
        })
    }
}
