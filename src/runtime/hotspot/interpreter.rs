//! The template interpreter, whose code is a list of small pieces called codelets.

use hashbrown::HashMap;

use super::tables::{Field, Tables};
use crate::arch::hotspot::{FrameSlots, Phase};
use crate::unwind::{Cursor, Reader};

const MAX_CODELETS: usize = 4096;
const MAX_CODELET: u64 = 256 << 10;

pub struct TemplateInterpreter {
    queue: Field,
    buffer: Field,
    codelet_size: Field,
    codelet_description: Field,
    codelet_header: u64,
    pub slots: FrameSlots,
    /// How much of the frame exists at each address that has been asked about.
    phases: HashMap<u64, Option<Phase>>,
}

impl TemplateInterpreter {
    pub fn new(tables: &Tables) -> Option<TemplateInterpreter> {
        Some(TemplateInterpreter {
            queue: tables.field("AbstractInterpreter::_code")?,
            buffer: tables.field("StubQueue::_stub_buffer")?,
            codelet_size: tables.field("InterpreterCodelet::_size")?,
            codelet_description: tables.field("InterpreterCodelet::_description")?,
            codelet_header: tables.size("InterpreterCodelet")?,
            slots: FrameSlots::new(|name| tables.constant(name))?,
            phases: HashMap::new(),
        })
    }

    /// The address of the running method, unless it has already returned, and its caller.
    pub fn step(&mut self, cursor: &Cursor, reader: &Reader) -> Option<(Option<u64>, Cursor)> {
        if !self.phases.contains_key(&cursor.pc()) {
            self.phases.insert(cursor.pc(), self.phase(cursor.pc(), reader));
        }
        self.slots.step(self.phases[&cursor.pc()]?, cursor, reader)
    }

    fn phase(&self, pc: u64, reader: &Reader) -> Option<Phase> {
        let first = self.buffer.of(self.queue.get(reader)?, reader)?;
        let next = |codelet: &u64| codelet.checked_add(self.codelet_size.of(*codelet, reader)?);
        let codelets = std::iter::successors(Some(first), next).take(MAX_CODELETS);
        let codelet = codelets.take_while(|&codelet| codelet <= pc).last().filter(|start| pc - start < MAX_CODELET)?;
        let description = reader.name(self.codelet_description.of(codelet, reader)?)?;
        // Zeroes pad the header to the alignment of code.
        let code = (codelet.checked_add(self.codelet_header)?..=pc).find(|&at| reader.array(at) != Some([0]))?;
        self.slots.phase(code, description.contains("method entry"), pc, reader)
    }
}
