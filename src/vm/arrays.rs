//! Keys, and associative arrays.
//!
//! An element's entry holds an integer, or a [`Blob`] that says where its string or structure lies. An element that is
//! zero reads as one that is missing, and stays only until the tracer compacts the table. Compacting moves entries, and
//! may happen during any `make_room`, so nothing found before one is used after it.

use core::sync::atomic::Ordering::{AcqRel, Acquire};

use super::bytes::{Buffer, Word};
use super::code::{Instruction, Op};
use super::host::{FaultKind, Host, Need};
use super::machine::{Abandoned, Machine};
use super::record::{put_integer, put_text};
use super::region::Region;
use super::state::{Loss, ThreadState};
use super::table::{ATTEMPTS, Hasher, Header, IntegerKey, Key, Kind, Table};

/// From the low end: 32 bits of offset in the heap and 31 of size, both in words, and whether the element is set. A
/// freed element keeps its words for the next value.
#[derive(Clone, Copy)]
pub struct Blob(pub u64);

impl Blob {
    const PRESENT: u64 = 1 << 63;

    #[inline(always)]
    pub fn new(offset: usize, words: usize) -> Blob {
        Blob(Blob::PRESENT | (words as u64) << 32 | offset as u64)
    }

    #[inline(always)]
    pub fn is_present(self) -> bool {
        self.0 & Blob::PRESENT != 0
    }

    #[inline(always)]
    pub fn offset(self) -> usize {
        self.0 as u32 as usize
    }

    #[inline(always)]
    pub fn words(self) -> usize {
        ((self.0 & !Blob::PRESENT) >> 32) as usize
    }
}

impl Table {
    /// The integer or the [`Blob`] under a key.
    #[inline(always)]
    fn value(&self, key: Key) -> u64 {
        self.look_up::<true>(key).map_or(0, |cells| cells[0].0.load(Acquire))
    }

    #[inline(always)]
    fn contents(&self, blob: Blob) -> Buffer<'_> {
        self.buffer().skip(blob.offset() * 8).take(blob.words() * 8)
    }

    /// Makes sure that an element has `words` words of its own. They keep its old contents, or are zero if it was not set.
    #[inline(never)]
    fn open(&self, value: &Word, words: usize, shared: bool) -> Option<Blob> {
        let old = Blob(value.0.load(Acquire));
        if old.is_present() && old.words() >= words {
            return Some(old);
        }
        // Other threads may be about to write to a freed element's words, so those of a global one are not reused.
        let reused = !shared && old.words() >= words;
        let new = match reused {
            true => Blob::new(old.offset(), old.words()),
            false => Blob::new(self.allocate(words, shared)?, words),
        };
        self.contents(new).clear();
        if old.is_present() {
            self.contents(new).copy(self.contents(old).bytes());
        }
        match value.0.compare_exchange(old.0, new.0, AcqRel, Acquire) {
            Err(other) if Blob(other).is_present() && Blob(other).words() >= words => Some(Blob(other)),
            _ => Some(new),
        }
    }
}

impl Instruction {
    /// Whether its array is of the commonest kind: one of a thread's integers, with one integer key.
    #[inline(always)]
    pub(super) fn has_plain_array(&self) -> bool {
        Header(self.imm).is(Kind::Sum, 1) && self.x == 0 && self.c == 0
    }
}

impl ThreadState {
    /// An element of a plain array, if it has an entry. Unless it is `THOROUGH`, it gives up if another key has the
    /// first slot.
    #[inline(always)]
    pub(super) fn plain_element<const THOROUGH: bool>(&self, key: IntegerKey) -> Option<Option<&Word>> {
        let table = &self.arrays;
        let cells = table.look_up::<THOROUGH>(key);
        (THOROUGH || cells.is_some() || table.lacks(key)).then(|| cells.map(|cells| &cells[0]))
    }
}

impl<'a, H: Host> Machine<'a, H> {
    /// The key that `Field::Keys` describes. A key that holds only integers is used where it lies, in the registers.
    #[inline(always)]
    pub(super) fn key(&self, header: Header, first: u8, mut texts: u32) -> Result<Key<'a>, Abandoned> {
        let thread = self.thread;
        if texts == 0 {
            return match thread.registers[first.into()..].get(..header.key_words()) {
                Some(words) => Ok(Key::new(header, words)),
                None => self.fail(FaultKind::IllegalOperation, 0),
            };
        }
        let (mut hasher, mut space) = (Hasher::new(header), thread.key.words());
        for position in 0..header.key_words() as u8 {
            let rest = match (texts & 1, thread.register(first.wrapping_add(position)).get()) {
                (0, integer) => put_integer(space, integer, |word| hasher.add(word)),
                (_, text) => put_text(space, self.text(text)?, |word| hasher.add(word)),
            };
            let Some(rest) = rest else { return self.lack(Need::Key, thread.key.bytes.get() as usize + 8, 0) };
            (space, texts) = (rest, texts >> 1);
        }
        let Some(words) = thread.key.words().get(..thread.key.words().len().wrapping_sub(space.len())) else {
            return self.fail(FaultKind::NoScratch, 0);
        };
        Ok(Key { header: header.with_key_words(words.len()), words, hash: hasher.finish() })
    }

    #[inline(never)]
    pub(super) fn load_element(&mut self, instruction: &Instruction) -> Result<u64, Abandoned> {
        let key = self.key(Header(instruction.imm), instruction.b, instruction.x)?;
        if instruction.c == 0 {
            self.load_from(&self.thread.arrays, key)
        } else {
            self.load_from(&self.globals.arrays, key)
        }
    }

    #[inline(always)]
    fn load_from(&mut self, table: &Table, key: Key) -> Result<u64, Abandoned> {
        let value = table.value(key);
        let (blob, size) = (Blob(value), key.header.detail() as usize);
        let contents = table.contents(blob).bytes().take(if blob.is_present() { size } else { 0 });
        match key.header.kind() {
            Kind::String if blob.is_present() => Ok(self.duplicate(contents.until_nul())?.0),
            Kind::String => Ok(0),
            Kind::Structure => {
                let (copy, address) = self.zeroed(size)?;
                copy.copy(contents);
                Ok(address)
            }
            _ => Ok(value),
        }
    }

    #[inline(never)]
    fn zeroed(&mut self, size: usize) -> Result<(Buffer<'a>, u64), Abandoned> {
        let zeroes = self.spare(size)?;
        zeroes.clear();
        Ok((zeroes, Region::Thread.address(self.keep(size).offset())))
    }

    /// Runs `StoreElement`, `AddElement` or `OpenElement`.
    #[inline(never)]
    pub(super) fn change_element(&mut self, instruction: &Instruction) -> Result<(), Abandoned> {
        let (key, global) = (self.key(Header(instruction.imm), instruction.b, instruction.x)?, instruction.c != 0);
        let op = instruction.op;
        let (table, region, need) = match global {
            true => (&self.globals.arrays, Region::GlobalArrays, Need::GlobalArrays),
            false => (&self.thread.arrays, Region::ThreadArrays, Need::ThreadArrays),
        };
        for _ in 0..ATTEMPTS {
            if self.change(op, table, region, key, instruction)?.is_some() {
                return Ok(());
            }
            if let Some(left) = table.refusals().get().checked_sub(1) {
                table.refusals().set(left);
                break;
            }
            // Sweeping may remove the entry that this attempt has added, so there must be room for it again.
            let words = (table.wanted().get() as u32 as usize).max(key.header.entry_words()) + key.words.len();
            if !self.host.make_room(need, 8 * words) {
                break;
            }
        }
        match op {
            Op::AddElement => self.thread.register(instruction.a).set(0),
            Op::OpenElement => self.thread.register(instruction.a).set(self.zeroed(key.header.detail() as usize)?.1),
            _ => {}
        }
        self.thread.count(Loss::DynamicVariable);
        Ok(())
    }

    /// Makes one attempt at a change, and returns `None` if there is no room.
    #[inline(always)]
    fn change(
        &self,
        op: Op,
        table: &Table,
        region: Region,
        key: Key,
        instruction: &Instruction,
    ) -> Result<Option<()>, Abandoned> {
        let (register, shared) = (self.thread.register(instruction.a), region == Region::GlobalArrays);
        let (operand, size) = (register.get(), key.header.detail() as u32 as usize);
        let found = table.look_up::<true>(key);
        if op == Op::StoreElement && operand == 0 {
            if let Some([value, ..]) = found {
                value.set(if key.header.kind() == Kind::Sum { 0 } else { value.get() & !Blob::PRESENT });
                // Once a sixteenth of a full table has been freed, it is worth sweeping again.
                if table.refusals().get() != 0 {
                    table.refusals().set(table.refusals().get().saturating_sub(4));
                }
            }
            return Ok(Some(()));
        }
        let Some([value, ..]) = found.or_else(|| table.insert_zero(key.header, key.words, shared)) else {
            return Ok(None);
        };
        match (op, key.header.kind()) {
            (Op::AddElement, _) if shared => register.set(value.fetch_add(operand)),
            (Op::AddElement, _) => {
                register.set(value.get());
                value.set(value.get().wrapping_add(operand));
            }
            (Op::OpenElement, _) => {
                let Some(blob) = table.open(value, size / 8 + 1, shared) else { return Ok(None) };
                register.set(region.address(blob.offset() * 8));
            }
            (_, Kind::String) => {
                let (string, old) = (self.text(operand)?, Blob(value.get()));
                let words = string.len().min(size) / 8 + 1;
                // A global's string is replaced whole, so that another thread never reads half of each.
                let blob = if !shared && old.words() >= words {
                    Blob::new(old.offset(), old.words())
                } else {
                    let Some(offset) = table.allocate(words, shared) else { return Ok(None) };
                    Blob::new(offset, words)
                };
                self.put_string(table.contents(blob).take(size), string);
                value.0.store(blob.0, core::sync::atomic::Ordering::Release);
            }
            _ => value.set(operand),
        }
        Ok(Some(()))
    }
}
