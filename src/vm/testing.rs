//! A host for tests, which does the tracer's work itself.

use super::*;

/// Where the pretended target's only memory starts.
pub const MEMORY: u64 = 0x10_0000;

pub struct TestHost<'a> {
    pub thread: &'a ThreadState,
    pub globals: &'a GlobalState,
    pub registers: [u64; 33],
    pub memory: Vec<u8>,
    pub dynvarsize: u64,
    /// Whether `make_room` refuses.
    pub stalled: bool,
    pub records: Vec<Vec<u8>>,
    pub deltas: Deltas,
    pub requests: Vec<Request>,
    clock: u64,
}

impl<'a> TestHost<'a> {
    pub fn new(thread: &'a ThreadState, globals: &'a GlobalState) -> Self {
        TestHost {
            thread,
            globals,
            registers: [0; 33],
            memory: Vec::new(),
            dynvarsize: DEFAULT_DYNVARSIZE,
            stalled: false,
            records: Vec::new(),
            deltas: Deltas::default(),
            requests: Vec::new(),
            clock: 0,
        }
    }

    pub fn fire(&mut self, linker: &Linker, site: u32) {
        fire(self, self.thread, self.globals, linker.site(site).expect("a site"));
    }

    pub fn drain(&mut self) {
        self.thread.drain_records(|record| self.records.push(record.to_vec()));
        self.thread.drain_aggregations(self.thread.flip(), &mut self.deltas);
    }

    fn byte(&self, address: u64) -> Result<u8, u64> {
        self.memory.get(address.wrapping_sub(MEMORY) as usize).copied().ok_or(address)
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

    fn builtin(&mut self, which: Builtin) -> u64 {
        self.clock += 1000;
        if which == Builtin::Timestamp { self.clock } else { 100 + which as u64 }
    }

    fn name(&mut self, _: Name, into: &mut [u8]) -> usize {
        into.iter_mut().zip(b"target").map(|(to, byte)| *to = *byte).count()
    }

    fn make_room(&mut self, need: Need) -> bool {
        match need {
            _ if self.stalled => false,
            Need::ThreadArrays => self.thread.compact(self.dynvarsize),
            Need::GlobalArrays => self.globals.compact(self.dynvarsize),
            Need::Records | Need::Aggregations => {
                self.drain();
                true
            }
        }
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
