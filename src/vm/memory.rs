//! D's view of memory: addresses, temporaries and string variables.
//!
//! The VM's own memory has addresses that no process can have, tagged with their [`Region`], and each access to it is
//! checked against that region's bounds. Any other address is the target's, which is only ever read.

use super::bytes::{Buffer, Bytes, Writer};
use super::code::{Instruction, TextHandle};
use super::host::{FaultKind, Host, Need};
use super::image::{Source, SourceKind};
use super::machine::{Abandoned, Machine};
use super::quick::{string_limit, try_read_string};
use super::region::Region;
use super::state::Loss;

/// Keeps the first address that `alloca` gives from looking like null when it is cut to an `int`.
const ALLOCA_START: usize = 8;

/// The first word of a string variable, before its characters.
const NEVER_SET: u64 = 0;
const SET: u64 = 1;
const NULL: u64 = 2;

/// The characters of the string variable that an instruction names, or `None` if it reads as null.
#[inline(always)]
fn string_variable<'a>(memory: Buffer<'a>, instruction: &Instruction) -> Option<Bytes<'a>> {
    let variable = memory.bytes().part(instruction.x as usize, 8 + instruction.imm as u32 as usize)?;
    match variable.word(0) {
        SET => Some(variable.skip(8).until_nul()),
        NEVER_SET if instruction.c != 0 => Some(variable.take(0)),
        _ => None,
    }
}

impl<'a, H: Host> Machine<'a, H> {
    /// The bytes of a [`TextHandle`]. Null is a fault.
    #[inline(always)]
    pub(super) fn text(&self, text: u64) -> Result<Bytes<'a>, Abandoned> {
        self.thread.text(self.cursor.site(), TextHandle(text)).map_or_else(|| self.fail(FaultKind::BadAddress, 0), Ok)
    }

    #[inline(always)]
    pub(super) fn spare(&self, len: usize) -> Result<Buffer<'a>, Abandoned> {
        let spare = self.thread.spare(self.clause.temporaries, len);
        spare.map_or_else(|| self.lack_temporaries(len), Ok)
    }

    #[inline(always)]
    fn lack_temporaries<T>(&self, len: usize) -> Result<T, Abandoned> {
        // A script may index a string anywhere below `strsize`, however short it is.
        let bytes = self.temporaries_end().saturating_add(len.max(self.strsize)).saturating_add(8);
        self.lack(Need::Temporaries, bytes, len as u64)
    }

    #[inline(always)]
    fn temporaries_end(&self) -> usize {
        self.thread.variable_bytes.get() as usize + self.clause.temporaries as usize
    }

    /// Takes the first `len` spare bytes, and the NUL after them.
    #[inline(always)]
    pub(super) fn keep(&mut self, len: usize) -> TextHandle {
        let text = TextHandle::new(self.temporaries_end(), len);
        self.clause.temporaries += (len as u32 + 8) & !7;
        text
    }

    /// Copies bytes that may change, or move, before they are used.
    #[inline(always)]
    pub(super) fn duplicate(&mut self, bytes: Bytes) -> Result<TextHandle, Abandoned> {
        self.spare(bytes.len())?.put(bytes);
        Ok(self.keep(bytes.len()))
    }

    #[inline(always)]
    pub(super) fn writer(&self) -> Result<Writer<'a>, Abandoned> {
        self.spare(self.strsize).map(Writer::new)
    }

    /// Keeps what was written to the last `writer`.
    #[inline(always)]
    pub(super) fn finish(&mut self, writer: &Writer) -> u64 {
        self.keep_string(writer.wanted, writer.written().len())
    }

    #[inline(always)]
    pub(super) fn keep_string(&mut self, wanted: usize, len: usize) -> u64 {
        if wanted > len {
            self.thread.count(Loss::CutString);
        }
        self.keep(len).0
    }

    /// The memory from `address` to the end of its region, or `None` if the address is the target's.
    #[inline(never)]
    fn reach(&self, address: u64) -> Option<Buffer<'a>> {
        let (region, offset) = Region::of(address)?;
        let memory = match region {
            Region::Thread => self.thread.memory(),
            Region::Globals => self.globals.memory(),
            Region::Alloca if offset < ALLOCA_START => self.thread.memory().take(0),
            Region::Alloca => self.thread.alloca.buffer().take(ALLOCA_START + self.clause.alloca as usize),
            Region::Copyin => self.thread.copyin.buffer().take(self.firing.copyin as usize),
            Region::ThreadArrays => self.thread.arrays.buffer(),
            Region::GlobalArrays => self.globals.arrays.buffer(),
        };
        Some(memory.skip(offset))
    }

    /// Memory that may be written.
    #[inline(always)]
    pub(super) fn own(&self, address: u64, len: u64) -> Result<Buffer<'a>, Abandoned> {
        let own = self.reach(address).and_then(|memory| memory.part(0, len as usize));
        own.map_or_else(|| self.fail(FaultKind::BadAddress, address), Ok)
    }

    /// Fills `into` from any address.
    ///
    /// # Safety
    /// `into` is scratch memory of the firing thread.
    #[inline(never)]
    unsafe fn read(&mut self, address: u64, into: Buffer) -> Result<(), Abandoned> {
        if Region::of(address).is_some() {
            into.copy(self.own(address, into.len() as u64)?.bytes());
        } else if into.len() != 0 {
            // SAFETY: the caller has promised that the bytes are the thread's own.
            let result = unsafe { into.lend(|into| self.host.read(address, into)) };
            return result.or_else(|address| self.fail(FaultKind::BadAddress, address));
        }
        Ok(())
    }

    #[inline(never)]
    pub(super) fn load(&mut self, address: u64, size: u8) -> Result<u64, Abandoned> {
        let word = match Region::of(address) {
            Some(_) => self.own(address, size.into())?.bytes().word(0),
            None => self.host.load(address, size).or_else(|address| self.fail(FaultKind::BadAddress, address))?,
        };
        Ok(word & u64::MAX.wrapping_shr(64 - 8 * u32::from(size)))
    }

    #[inline(never)]
    pub(super) fn store(&mut self, address: u64, size: u32, value: u64) -> Result<(), Abandoned> {
        let to = self.own(address, size.into())?;
        if size == 8 {
            to.set_word(0, value);
        } else {
            value.to_le_bytes().into_iter().enumerate().for_each(|(index, byte)| to.set(index, byte));
        }
        Ok(())
    }

    #[inline(never)]
    pub(super) fn copy(&mut self, to: u64, from: u64, len: u64) -> Result<(), Abandoned> {
        let destination = self.own(to, len)?;
        if Region::of(from).is_some() {
            destination.copy(self.own(from, len)?.bytes());
            return Ok(());
        }
        // A host is lent only this thread's buffers, and a read that fails halfway must leave variables as they were.
        let spare = self.spare(destination.len())?;
        // SAFETY: spare bytes are the thread's scratch.
        unsafe { self.read(from, spare) }?;
        // A host may wait for the tracer while it reads, and the global arrays may move meanwhile.
        self.own(to, len)?.copy(spare.bytes());
        Ok(())
    }

    #[inline(never)]
    pub(super) fn snapshot(&mut self, address: u64, len: u64) -> Result<TextHandle, Abandoned> {
        // SAFETY: spare bytes are the thread's scratch.
        unsafe { self.read(address, self.spare(len as usize)?) }?;
        Ok(self.keep(len as usize))
    }

    #[inline(never)]
    pub(super) fn alloca(&mut self, len: u64) -> Result<u64, Abandoned> {
        let (used, limit) = (u64::from(self.clause.alloca), self.cursor.clause().scratchsize);
        if used.saturating_add(len) > limit {
            return self.fail(FaultKind::NoScratch, len);
        }
        let (start, len) = (ALLOCA_START + used as usize, (len as usize + 7) & !7);
        let Some(memory) = self.thread.alloca.buffer().part(start, len) else {
            return self.lack(Need::Alloca, start + len, len as u64);
        };
        memory.clear();
        self.clause.alloca += len as u32;
        Ok(Region::Alloca.address(start))
    }

    #[inline(never)]
    pub(super) fn copyin(&mut self, address: u64, len: u64) -> Result<u64, Abandoned> {
        let start = self.firing.copyin as usize;
        let Some(to) = self.thread.copyin.buffer().part(start, len as usize) else {
            return self.lack(Need::Copyin, start.saturating_add(len as usize), len);
        };
        // SAFETY: `to` is part of the thread's scratch for `copyin`.
        unsafe { self.read(address, to) }?;
        // Scripts take `stringof` of such a copy, which must not run on into the next one.
        to.set_word(to.len(), 0);
        self.firing.copyin += (len as u32 + 8) & !7;
        Ok(Region::Copyin.address(start))
    }

    /// The string of at most `limit` bytes at any address.
    #[inline(never)]
    pub(super) fn read_string(&mut self, address: u64, limit: u64) -> Result<u64, Abandoned> {
        if Region::of(address).is_some() {
            return self.read_own_string(address, limit);
        }
        let sources = self.cursor.site().sources();
        for source in sources.iter().filter(|source| usize::from(source.length) < sources.len()) {
            if self.argument(source).is_ok_and(|pointer| pointer == address) {
                return self.argument_string(source, limit);
            }
        }
        self.read_target_string(address, limit)
    }

    /// Does what `argument_string` does, but gives up if the string would be cut or the read would be slow.
    #[inline(always)]
    pub(super) fn try_argument_string(&mut self, source: &Source, limit: u64) -> Option<u64> {
        let (address, length) = source.try_string(self.host, self.cursor.site())?;
        let (limit, temporaries) = (limit.min(length), self.clause.temporaries);
        let string = try_read_string(self.host, self.thread, address, limit, self.strsize, temporaries)?;
        Some(self.keep(string.len()).0)
    }

    /// The string that an argument points to, which ends at the length that the site passes with it, if it does.
    #[inline(never)]
    pub(super) fn argument_string(&mut self, source: &Source, mut limit: u64) -> Result<u64, Abandoned> {
        if let Some(length) = self.cursor.site().length_of(source) {
            limit = limit.min(self.argument(length)?);
        }
        let address = self.argument(source)?;
        if source.kind == SourceKind::Structure {
            return self.read_own_string(address, limit);
        }
        // Null text reads as the empty string. The script tests its address to tell the two apart.
        self.read_target_string(address, if address == 0 && source.is_fetched() { 0 } else { limit })
    }

    #[inline(always)]
    fn read_target_string(&mut self, address: u64, limit: u64) -> Result<u64, Abandoned> {
        let strsize = self.strsize;
        let limit = string_limit(strsize, limit);
        // SAFETY: this is scratch memory of the firing thread, and the host is given nothing else of it.
        match unsafe { self.spare(limit + 8)?.lend(|into| self.host.read_string(address, limit, into)) } {
            Ok(len) => Ok(self.keep_string(len, len.min(strsize))),
            Err(address) => self.fail(FaultKind::BadAddress, address),
        }
    }

    #[inline(never)]
    fn read_own_string(&mut self, address: u64, limit: u64) -> Result<u64, Abandoned> {
        let Some(memory) = self.reach(address).filter(|memory| memory.len() != 0) else {
            return self.fail(FaultKind::BadAddress, address);
        };
        let mut writer = self.writer()?;
        writer.append(memory.bytes().take(limit as usize).take(self.strsize + 1).until_nul());
        Ok(self.finish(&writer))
    }

    #[inline(never)]
    pub(super) fn string_address(&mut self, string: u64) -> Result<u64, Abandoned> {
        if string == 0 {
            return Ok(0);
        }
        let (text, bytes) = (TextHandle(string), self.text(string)?);
        let ends = !text.is_constant() && bytes.word(bytes.len()) as u8 == 0;
        Ok(Region::Thread.address(if ends { text } else { self.duplicate(bytes)? }.offset()))
    }

    #[inline(always)]
    pub(super) fn load_variable_string(&self, instruction: &Instruction) -> u64 {
        let characters = string_variable(self.thread.memory(), instruction);
        characters.map_or(0, |characters| TextHandle::new(instruction.x as usize + 8, characters.len()).0)
    }

    #[inline(never)]
    pub(super) fn load_global_string(&mut self, instruction: &Instruction) -> Result<u64, Abandoned> {
        string_variable(self.globals.memory(), instruction)
            .map_or(Ok(0), |characters| Ok(self.duplicate(characters)?.0))
    }

    #[inline(never)]
    pub(super) fn store_string(&self, memory: Buffer, instruction: &Instruction) -> Result<(), Abandoned> {
        let (variable, string) = (memory.skip(instruction.x as usize), self.thread.register(instruction.b).get());
        if string != 0 {
            self.put_string(variable.skip(8).take(instruction.imm as usize), self.text(string)?);
        }
        variable.set_word(0, if string == 0 { NULL } else { SET });
        Ok(())
    }

    #[inline(always)]
    pub(super) fn put_string(&self, to: Buffer, string: Bytes) {
        if string.len() > to.len() {
            self.thread.count(Loss::CutString);
        }
        to.put(string);
    }

    pub(super) fn open_string(&self, address: u64) -> Result<u64, Abandoned> {
        let variable = self.own(address, 16)?;
        if variable.bytes().word(0) != SET {
            variable.set_word(8, 0);
            variable.set_word(0, SET);
        }
        Ok(address + 8)
    }
}
