//! A host for tests, which does the tracer's work itself.

use super::*;
use crate::arch::abi::REGISTERS;

/// Where the pretended target's only memory starts.
pub const MEMORY: u64 = 0x10_0000;

pub struct TestHost<'a> {
    pub thread: &'a ThreadStore,
    pub globals: &'a GlobalStore,
    pub registers: [u64; REGISTERS as usize],
    pub memory: Vec<u8>,
    pub dynvarsize: u64,
    /// Whether `make_room` refuses to drain.
    pub stalled: bool,
    /// Whether it fires as the agent does, through `threaded`.
    pub threaded: bool,
    /// Whether the methods that may give up ever succeed. Without them there are no hints and no quick reads.
    pub short_cuts: bool,
    /// How many times `try_scan` has read a whole string that a hint named.
    pub scans: usize,
    pub records: Vec<Vec<u8>>,
    pub deltas: Deltas,
    pub requests: Vec<Request>,
    clock: u64,
}

impl<'a> TestHost<'a> {
    pub fn new(thread: &'a ThreadStore, globals: &'a GlobalStore) -> Self {
        TestHost {
            thread,
            globals,
            registers: [0; _],
            memory: Vec::new(),
            dynvarsize: DEFAULT_DYNVARSIZE,
            stalled: false,
            threaded: false,
            short_cuts: true,
            scans: 0,
            records: Vec::new(),
            deltas: Deltas::default(),
            requests: Vec::new(),
            clock: 0,
        }
    }

    pub fn fire(&mut self, linker: &Linker, site: u32) {
        let (thread, site) = (self.thread, linker.site(site).expect("a site"));
        thread.fit(linker.sizes(), &Private).and(self.globals.fit(linker.sizes(), &Private)).expect("memory");
        match self.threaded {
            true => threaded::fire(self, thread.state(), site.into()),
            false => fire(self, thread, self.globals, site),
        }
    }

    pub fn drain(&mut self) {
        self.thread.drain_records(|record| self.records.push(record.to_vec()));
        self.thread.drain_aggregations(self.thread.flip(&Private), &mut self.deltas);
    }

    fn byte(&self, address: u64) -> Result<u8, u64> {
        self.memory.get(address.wrapping_sub(MEMORY) as usize).copied().ok_or(address)
    }
}

impl threaded::Resident for TestHost<'_> {
    fn globals<'a>(&self) -> &'a GlobalState
    where
        Self: 'a,
    {
        self.globals.state()
    }
}

impl Host for TestHost<'_> {
    fn register(&mut self, number: u8) -> u64 {
        self.registers[usize::from(number)]
    }

    fn given(&mut self, index: u8) -> u64 {
        0x1_0000_0100 + u64::from(index)
    }

    fn structure(&mut self, into: &mut [u8; STRUCTURE_BYTES]) {
        into[..12].copy_from_slice(b"\x07\0\0\0a name\0\0");
    }

    fn read(&mut self, address: u64, into: &mut [u8]) -> Result<(), u64> {
        for (offset, to) in (0..).zip(into) {
            *to = self.byte(address.wrapping_add(offset))?;
        }
        Ok(())
    }

    fn read_string(&mut self, address: u64, limit: usize, into: &mut [u8]) -> Result<usize, u64> {
        // What follows the string must not matter.
        into[..limit.min(256) + 8].fill(0xff);
        for (offset, to) in into[..limit].iter_mut().enumerate() {
            match self.byte(address.wrapping_add(offset as u64))? {
                0 => return Ok(offset),
                byte => *to = byte,
            }
        }
        Ok(limit)
    }

    fn try_load(&mut self, address: u64, size: u8) -> Option<u64> {
        self.load(address, size).ok().filter(|_| self.short_cuts)
    }

    fn try_read_string(&mut self, address: u64, limit: usize, into: &mut [u8]) -> Option<usize> {
        self.read_string(address, limit, into).ok().filter(|_| self.short_cuts)
    }

    fn try_scan(&mut self, address: u64, count: usize, accept: impl Fn(usize, u64) -> bool) -> Option<u64> {
        let mut word = |index: usize| self.try_load(address.wrapping_add(8 * index as u64), 8);
        let last = (0..count).all(|index| word(index).is_some_and(|word| accept(index, word))).then(|| word(count))?;
        self.scans += 1;
        last
    }

    fn try_estimate_time(&mut self) -> Option<u64> {
        (self.short_cuts && !self.clock.is_multiple_of(3)).then(|| self.builtin(Builtin::Timestamp))
    }

    fn builtin(&mut self, which: Builtin) -> u64 {
        self.clock += 1000;
        if which == Builtin::Timestamp { self.clock } else { 100 + which as u64 }
    }

    fn name(&mut self, _: Name, into: &mut [u8]) -> usize {
        into.iter_mut().zip(b"target").map(|(to, byte)| *to = *byte).count()
    }

    fn make_room(&mut self, need: Need, bytes: usize) -> bool {
        match need {
            Need::Records | Need::Aggregations if self.stalled => return false,
            Need::Records | Need::Aggregations => self.drain(),
            Need::GlobalArrays => return self.globals.compact(bytes, self.dynvarsize, &Private).is_ok(),
            _ => {}
        }
        self.thread.make_room(need, bytes, self.dynvarsize, &Private).is_ok()
    }

    fn ask(&mut self, request: Request) -> Result<u64, Fault> {
        self.requests.push(request);
        Ok(0)
    }
}

/// `code` and an `End`, with some constants and variables to use.
pub fn clause(id: u32, mut code: Vec<Instruction>) -> Bytecode {
    code.push(Instruction { op: Op::End, a: 0, b: 0, c: 0, x: 0, imm: 0 });
    Bytecode {
        id,
        statements: vec![1; code.len()],
        code,
        constants: br#"{"a":[1,{"b":"/x/../y"}]} a[1].b 0x1f"#.to_vec(),
        strsize: 40,
        scratchsize: 256,
        variable_bytes: 512,
        global_bytes: 512,
        ..Bytecode::default()
    }
}

/// A site whose arguments are registers 0 to 5.
pub fn add_site(linker: &mut Linker, clauses: &[&Bytecode], error_clauses: &[&Bytecode], lengths: &[(u8, u8)]) -> u32 {
    let operands: Vec<_> = (0..6).map(|number| Operand::word(Location::Register { number, shift: 0 })).collect();
    let names = ["provider", "module", "function", "name"];
    linker
        .add_site(&SiteSpec {
            probe: 7,
            names,
            operands: &operands,
            lengths,
            clauses,
            error_clauses,
            exact_time: false,
        })
        .expect("valid")
}
