//! The operations that the interpreter's loop leaves to a call: their operands, their faults and their results.

use core::ops::Range;
use core::sync::atomic::Ordering::{AcqRel, Relaxed};

use super::bytes::Bytes;
use super::code::{Instruction, Op, TextHandle};
use super::fact::Fact;
use super::host::{Builtin, FaultKind, Host, Name, Request};
use super::machine::{Abandoned, Machine};
use super::region::Region;
use super::state::Loss;
use super::{json, network, strerror, strings};
use crate::arch::abi::THREAD_POINTER;

impl<'a, H: Host> Machine<'a, H> {
    #[inline(never)]
    pub(super) fn perform(&mut self, instruction: &Instruction) -> Result<(), Abandoned> {
        let thread = self.thread;
        let (a, b) = (thread.register(instruction.a), thread.register(instruction.b).get());
        let v = thread.register(instruction.c).get().wrapping_add(instruction.imm);
        let x = thread.register(instruction.x as u8);
        let number = u64::from(instruction.x);
        a.set(match instruction.op {
            Op::Store => return self.store(v, instruction.x, b),
            Op::Copy => return self.copy(a.get(), b, v),
            Op::Clear => return self.own(b, v).map(|memory| memory.clear()),
            Op::StoreGlobalString => return self.store_string(self.globals.memory(), instruction),
            Op::Hole => return self.fail(FaultKind::NotKept, 0),
            Op::CheckIndex if b < v => return Ok(()),
            Op::CheckIndex => return self.fail(FaultKind::BadIndex, b),
            Op::LoadGlobalString => self.load_global_string(instruction)?,
            Op::OpenString => self.open_string(v)?,
            Op::Load => self.load(v, instruction.x as u8)?,
            Op::Snapshot => self.snapshot(b, v)?.0,
            Op::StringAddress => self.string_address(b)?,
            Op::Alloca => self.alloca(v)?,
            Op::AllocaOffset => match Region::of(b) {
                Some((Region::Alloca, offset)) => offset as u64,
                _ => b,
            },
            Op::Copyin => self.copyin(b, v)?,
            Op::SwapBytes => b.swap_bytes(),
            Op::Register => self.host.register(instruction.x as u8),
            Op::Builtin if number == Builtin::Errno as u64 && self.is_in_module() => self.own_errno()?,
            Op::Builtin => Builtin::from_number(number).map_or(0, |which| self.host.builtin(which)),
            Op::Name => self.name(Name::from_number(number).unwrap_or(Name::Execname))?,
            Op::Fact => self.fact(number, v as u32)?,
            Op::SocketAddress => self.socket_address(b, v)?,
            Op::ProbeName => {
                thread.count(Loss::CutString);
                self.cursor.site().name(instruction.x).part(0..instruction.imm as u32 as usize).0
            }
            Op::ProbeId => self.cursor.site().probe().into(),
            Op::Ask => self.ask([number, b, v])?,
            Op::Rand => self.rand(),
            Op::Speculation => self.speculation(instruction.imm),
            Op::Speculate => self.speculation_in_use(b, false),
            Op::EndSpeculation if b > instruction.imm => return self.fail(FaultKind::IllegalOperation, b),
            Op::EndSpeculation => self.speculation_in_use(b, true),
            Op::Strlen => self.text(b)?.len() as u64,
            Op::Strtok => self.strtok(b, v)?,
            Op::Index | Op::Rindex | Op::Strtoll => self.measure(instruction.op, b, v, x.get() as i64)?,
            Op::Strchr | Op::Strrchr | Op::Strstr | Op::Substr => self.select(instruction.op, b, v, x.get() as i64)?,
            Op::Json => self.json(b, v)?,
            op => self.compose(op, b, v)?,
        });
        Ok(())
    }

    #[inline(never)]
    fn ask(&mut self, words: [u64; 3]) -> Result<u64, Abandoned> {
        let Some(request) = Request::from_words(words) else { return self.fail(FaultKind::IllegalOperation, 0) };
        self.host.ask(request).or_else(|fault| self.fail(fault.kind, fault.value))
    }

    #[inline(never)]
    fn name(&mut self, which: Name) -> Result<u64, Abandoned> {
        let strsize = self.strsize;
        // SAFETY: this is scratch memory of the firing thread, and the host is given nothing else of it.
        let len = unsafe { self.spare(strsize + 1)?.lend(|into| self.host.name(which, into)) };
        Ok(self.keep_string(len, len.min(strsize)))
    }

    #[inline(never)]
    fn fact(&mut self, number: u64, descriptor: u32) -> Result<u64, Abandoned> {
        let Some(fact) = Fact::from_number(number) else { return self.fail(FaultKind::IllegalOperation, number) };
        let strsize = self.strsize;
        // SAFETY: this is scratch memory of the firing thread, and the host is given nothing else of it.
        let len = unsafe { self.spare(strsize + 1)?.lend(|into| self.host.fact(fact, descriptor, into)) };
        Ok(self.keep_string(len, len.min(strsize)))
    }

    #[inline(never)]
    fn socket_address(&mut self, address: u64, length: u64) -> Result<u64, Abandoned> {
        let family = if address == 0 { 0 } else { self.load(address, 2)? };
        let mut size = if address == 0 { 0 } else { network::address_size(family, length) };
        if family == network::UNIX && length == 0 {
            // The name may end just before a page that cannot be read. An abstract one begins with a NUL.
            let mut end = 3;
            while end < size && self.load(address.wrapping_add(end), 1)? != 0 {
                end += 1;
            }
            size = end;
        }
        let bytes = self.address_bytes(address, size)?;
        let mut writer = self.writer()?;
        network::socket_address(bytes, &mut writer);
        Ok(self.finish(&writer))
    }

    /// SplitMix64, cut to 31 bits so that the result is never negative.
    /// Whether the probe is in the code of a program or library, and so has a module in its name.
    fn is_in_module(&self) -> bool {
        self.cursor.site().name(1).size() != 0
    }

    /// The C library's `errno` in this thread.
    fn own_errno(&mut self) -> Result<u64, Abandoned> {
        let (pointer, offset) = (self.host.register(THREAD_POINTER), self.host.builtin(Builtin::ErrnoOffset));
        if offset == 0 { Ok(0) } else { self.load(pointer.wrapping_add(offset), 4) }
    }

    fn rand(&mut self) -> u64 {
        let mut state = self.thread.random.get();
        if state == 0 {
            state = self.thread.timestamp(self.host, self.cursor.site()) ^ self.host.builtin(Builtin::Tid) << 40;
        }
        state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        self.thread.random.set(state);
        state = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        (state ^ state >> 27).wrapping_mul(0x94d0_49bb_1331_11eb) >> 33
    }

    fn speculation(&self, count: u64) -> u64 {
        for (id, state) in (1..=count).zip(self.globals.speculations.words()) {
            let uses = state.get();
            if uses % 2 == 0 && state.0.compare_exchange(uses, uses + 1, AcqRel, Relaxed).is_ok() {
                return id;
            }
        }
        self.thread.count(Loss::Speculation);
        0
    }

    /// Tells one use of an id from the next, whose records may reach the front first from another thread.
    fn speculation_in_use(&self, id: u64, end: bool) -> u64 {
        let Some(state) = self.globals.speculations.words().get(id.wrapping_sub(1) as usize) else { return 0 };
        let uses = state.get();
        let ours =
            uses % 2 == 1 && (!end || state.0.compare_exchange(uses, uses.wrapping_add(1), AcqRel, Relaxed).is_ok());
        if ours { uses << 32 | id } else { 0 }
    }

    #[inline(never)]
    pub(super) fn compare_strings(&self, left: u64, right: u64) -> Result<u64, Abandoned> {
        if left == 0 || right == 0 {
            return Ok(left.cmp(&right) as u64);
        }
        Ok(self.text(left)?.compare(self.text(right)?) as u64)
    }

    #[inline(never)]
    pub(super) fn strjoin(&mut self, first: u8, count: u32) -> Result<u64, Abandoned> {
        let mut writer = self.writer()?;
        for position in 0..count {
            writer.append(self.text(self.thread.register(first.wrapping_add(position as u8)).get())?);
        }
        Ok(self.finish(&writer))
    }

    /// The rest of the string, from the delimiter on, is kept for the firing.
    #[inline(never)]
    fn strtok(&mut self, string: u64, delimiters: u64) -> Result<u64, Abandoned> {
        let (delimiters, rest) = (self.text(delimiters)?, &self.thread.strtok);
        if string != 0 {
            rest.set(self.duplicate(self.text(string)?)?.0);
            self.firing.pinned = self.clause.temporaries;
        }
        let text = TextHandle(if self.firing.pinned == 0 { 0 } else { rest.get() });
        let token = strings::token(self.text(text.0)?, delimiters);
        rest.set(text.part(token.end..text.size()).0);
        Ok(if token.is_empty() { 0 } else { text.part(token).0 })
    }

    /// The subroutines that make an integer of a string.
    #[inline(never)]
    fn measure(&self, op: Op, string: u64, second: u64, start: i64) -> Result<u64, Abandoned> {
        let string = self.text(string)?;
        let found = match op {
            Op::Index => strings::index(string, self.text(second)?, start),
            Op::Rindex => strings::rindex(string, self.text(second)?, start),
            _ => return Ok(strings::strtoll(string, self.base(second)?)),
        };
        Ok(found.map_or(u64::MAX, |at| at as u64))
    }

    fn base(&self, base: u64) -> Result<u64, Abandoned> {
        if (2..=36).contains(&base) { Ok(base) } else { self.fail(FaultKind::IllegalOperation, base) }
    }

    /// The subroutines that give part of a string, or null.
    #[inline(never)]
    fn select(&self, op: Op, text: u64, second: u64, third: i64) -> Result<u64, Abandoned> {
        let string = self.text(text)?;
        let from = |start: Option<usize>| start.map(|start| start..string.len());
        let part: Option<Range<usize>> = match op {
            Op::Substr => Some(strings::substr(string.len(), second as i64, third)),
            Op::Strstr => from(strings::index(string, self.text(second)?, 0)),
            _ if second as u8 == 0 => from(Some(string.len())),
            Op::Strchr => from(string.iter().position(|byte| byte == second as u8)),
            _ => from(string.iter().rposition(|byte| byte == second as u8)),
        };
        Ok(part.map_or(0, |part| TextHandle(text).part(part).0))
    }

    #[inline(never)]
    fn json(&self, text: u64, path: u64) -> Result<u64, Abandoned> {
        Ok(json::find(self.text(text)?, self.text(path)?).map_or(0, |part| TextHandle(text).part(part).0))
    }

    /// The subroutines that make a new string.
    #[inline(never)]
    fn compose(&mut self, op: Op, first: u64, second: u64) -> Result<u64, Abandoned> {
        let input = match (op, first) {
            (Op::InetNtop, network::INET) => self.address_bytes(second, 4)?,
            (Op::InetNtop, network::INET6) => self.address_bytes(second, 16)?,
            (Op::InetNtoa6, _) => self.address_bytes(first, 16)?,
            (Op::LinkNtop, network::ETHERNET) => self.address_bytes(second, 6)?,
            (Op::LinkNtop, network::INFINIBAND) => self.address_bytes(second, 20)?,
            (Op::InetNtop | Op::LinkNtop, _) => return self.fail(FaultKind::IllegalOperation, first),
            (Op::Lltostr | Op::Strerror, _) => self.thread.memory().bytes().take(0),
            _ => self.text(first)?,
        };
        let mut writer = self.writer()?;
        let mut map = |change: fn(&u8) -> u8| input.iter().for_each(|byte| writer.push(change(&byte)));
        match op {
            Op::Tolower => map(u8::to_ascii_lowercase),
            Op::Toupper => map(u8::to_ascii_uppercase),
            Op::Basename => strings::basename(input, &mut writer),
            Op::Dirname => strings::dirname(input, &mut writer),
            Op::Cleanpath => strings::cleanpath(input, &mut writer),
            Op::Lltostr => strings::lltostr(first, self.base(second)?, &mut writer),
            Op::Strerror => strerror::strerror(first as i32, &mut writer),
            Op::InetNtop if first == network::INET => network::inet(input, &mut writer),
            Op::InetNtoa6 if second == 0 && network::embeds_inet(input) => network::inet(input.skip(12), &mut writer),
            Op::InetNtop | Op::InetNtoa6 => network::inet6(input, &mut writer),
            _ => network::link(input, &mut writer),
        }
        Ok(self.finish(&writer))
    }

    fn address_bytes(&mut self, address: u64, len: u64) -> Result<Bytes<'a>, Abandoned> {
        let copy = self.snapshot(address, len)?;
        self.text(copy.0)
    }
}
