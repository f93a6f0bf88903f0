//! The *quick* operations, which need no [`Machine`](super::machine::Machine) as long as nothing goes wrong.
//!
//! Most predicates and most aggregations use no others. If a quick operation would fault, or has to make room or call
//! the tracer, it *declines* before it has changed anything that a script can see, and the machine runs it instead.

use super::aggregate::{quantize, update};
use super::bytes::{Buffer, Bytes, Word};
use super::code::{NARROW, Op, TextHandle};
use super::fetched::is_failure;
use super::host::{Builtin, Host};
use super::image::{Counter, Site, Source, SourceKind};
use super::state::{GlobalState, ThreadState};
use super::table::{Header, IntegerKey, Key, Kind, TextKey};
use crate::arch::abi::general;

/// What came of trying an instruction.
pub enum Step<'a> {
    /// Go on to the next instruction.
    Next,
    /// Put this value in register `a`, and go on to the next instruction.
    Result(u64),
    Jump(Counter<'a>),
    /// The clause is over.
    End,
    /// This was not the commonest case, so nothing has been done. A thorough `step` may still succeed.
    Rare,
    /// The instruction needs the machine, and nothing has been done.
    Declined,
}

/// What the caller already knows about an instruction and its registers, so that `step` need not read it.
#[derive(Clone, Copy)]
pub struct Known {
    pub op: Op,
    /// The values of registers `a`, `b` and `c`.
    pub inputs: [Option<u64>; 3],
    pub kind: Option<Kind>,
    pub has_plain_array: bool,
    /// The operation of the instruction after it.
    pub next: Option<Op>,
    /// Whether its commonest case has just been tried.
    pub is_retry: bool,
}

impl Known {
    #[inline(always)]
    pub fn only(op: Op) -> Known {
        Known { op, inputs: [None; 3], kind: None, has_plain_array: false, next: None, is_retry: false }
    }
}

/// Cuts a value to a width and extends it, as `Field::Width` describes.
#[inline(always)]
fn extend(value: u64, shift: u8, mask: u64) -> u64 {
    (value as i64).wrapping_shl(shift.into()).wrapping_shr(shift.into()) as u64 & mask
}

impl ThreadState {
    /// The bytes of a text that is not null.
    #[inline(always)]
    pub(super) fn text<'a>(&'a self, site: Site<'a>, text: TextHandle) -> Option<Bytes<'a>> {
        let memory = if text.is_constant() { site.constants() } else { self.memory().bytes() };
        memory.part(text.offset(), text.size()).filter(|_| text.0 != 0)
    }

    /// The `len` free bytes after the `temporaries` in use. They stay free unless `Machine::keep` takes them.
    #[inline(always)]
    pub(super) fn spare(&self, temporaries: u32, len: usize) -> Option<Buffer<'_>> {
        self.memory().part(self.variable_bytes.get() as usize + temporaries as usize, len)
    }

    /// Starts a firing.
    #[inline(always)]
    pub(super) fn begin(&self) {
        self.time.set(0);
    }

    /// The firing's time. Unless it is `THOROUGH`, it gives up if it would have to read the true clock.
    #[inline(always)]
    fn try_timestamp<const THOROUGH: bool>(&self, host: &mut impl Host, site: Site) -> Option<u64> {
        let time = match self.time.get() {
            0 if site.keeps_time_private() => {
                host.try_estimate_time().or_else(|| THOROUGH.then(|| host.estimate_time()))?
            }
            0 => THOROUGH.then(|| host.builtin(Builtin::Timestamp))?,
            time => {
                // Few clauses read it twice.
                core::hint::cold_path();
                time
            }
        };
        self.time.set(time);
        Some(time)
    }

    #[inline(always)]
    pub(super) fn timestamp(&self, host: &mut impl Host, site: Site) -> u64 {
        self.try_timestamp::<true>(host, site).unwrap_or(0)
    }
}

impl Source {
    #[inline(always)]
    pub(super) fn sized(&self, value: u64) -> u64 {
        (value & self.mask ^ self.sign).wrapping_sub(self.sign)
    }

    /// Where an argument in memory lies.
    #[inline(always)]
    pub(super) fn address(&self, mut register: impl FnMut(u8) -> u64) -> u64 {
        let mut times = |number, factor: u8| register(number).wrapping_mul(factor.into());
        times(self.index, self.scale).wrapping_add(times(self.base, self.has_base)).wrapping_add(self.value)
    }

    #[inline(always)]
    fn try_read(&self, host: &mut impl Host) -> Option<u64> {
        if self.kind == SourceKind::Register {
            return Some(self.sized(host.register(general(self.base))));
        }
        if self.kind == SourceKind::Memory {
            let address = self.address(|number| host.register(general(number)));
            return Some(self.sized(host.try_load(address, self.size)?));
        }
        core::hint::cold_path();
        (self.kind == SourceKind::Constant && self.single == 0).then(|| self.sized(self.value))
    }

    /// The address of the string that it points to, and the most that may be read there.
    #[inline(always)]
    pub(super) fn try_string(&self, host: &mut impl Host, site: Site) -> Option<(u64, u64)> {
        let limit = site.length_of(self).map_or(Some(u64::MAX), |length| length.try_read(host))?;
        Some((self.try_read(host)?, limit))
    }
}

/// How much of a string to read. One byte more than fits tells a string that is cut from one that just fits.
#[inline(always)]
pub(super) fn string_limit(strsize: usize, limit: u64) -> usize {
    (strsize + 1).min(limit as usize)
}

/// Copies a string to the spare bytes after the `temporaries` in use. Gives up if it is longer than `strsize`.
#[inline(always)]
pub fn try_read_string<'a>(
    host: &mut impl Host,
    thread: &'a ThreadState,
    address: u64,
    limit: u64,
    strsize: usize,
    temporaries: u32,
) -> Option<Bytes<'a>> {
    let limit = string_limit(strsize, limit);
    let spare = thread.spare(temporaries, limit + 8)?;
    // SAFETY: this is scratch memory of the firing thread, and the host is given nothing else of it.
    let len = unsafe { spare.lend(|into| host.try_read_string(address, limit, into)) }?;
    (len <= strsize).then(|| spare.bytes().take(len))
}

/// Runs the instruction at `counter`, in one of the clauses of `site`. Unless it is `THOROUGH`, it takes only the
/// commonest case of each operation, which needs fewer registers.
#[cfg_attr(not(any(test, fuzzing)), inline(always))]
pub fn step<'a, const THOROUGH: bool, H: Host>(
    known: Known,
    host: &mut H,
    thread: &ThreadState,
    globals: &GlobalState,
    site: Site<'a>,
    counter: Counter<'a>,
    temporaries: u32,
) -> Step<'a> {
    let instruction = counter.instruction();
    let a = || known.inputs[0].unwrap_or_else(|| thread.register(instruction.a).get());
    let b = || known.inputs[1].unwrap_or_else(|| thread.register(instruction.b).get());
    let c = || known.inputs[2].unwrap_or_else(|| thread.register(instruction.c).get());
    let v = || c().wrapping_add(instruction.imm);
    let out = Step::Result;
    let sized = |value: u64| extend(value, instruction.c, instruction.imm);
    let header = || Header(instruction.imm).with_detail(c());
    // SAFETY: only the operations that name an argument call this.
    let source = || unsafe { counter.source(site) };
    // Clauses often end after these operations, and testing for `End` here is cheaper than dispatching to it.
    // SAFETY: `End` does not call this.
    let next = || known.next.unwrap_or_else(|| unsafe { counter.skip(1) }.instruction().op);
    let done = || if next() == Op::End { Step::End } else { Step::Next };
    let store = |cell: &Word, value: u64| {
        cell.set(value);
        done()
    };
    macro_rules! jump_if {
        ($condition:expr) => {
            match $condition {
                false => Step::Next,
                true if instruction.x == 0 => Step::End,
                // SAFETY: this is a jump, and `x` is its target.
                true => Step::Jump(unsafe { counter.skip(instruction.x) }),
            }
        };
    }
    macro_rules! or_decline {
        ($attempt:expr) => {
            or_decline!($attempt, Step::Declined)
        };
        ($attempt:expr, $otherwise:expr) => {{
            let Some(value) = ($attempt) else {
                core::hint::cold_path();
                return $otherwise;
            };
            value
        }};
    }
    let rare = if THOROUGH { Step::Declined } else { Step::Rare };
    macro_rules! aggregate {
        ($cells:expr) => {{
            let (cells, header) = (or_decline!($cells, rare), Header(instruction.imm));
            if !known.kind.unwrap_or(header.kind()).add(cells, a) {
                or_decline!(THOROUGH.then(|| update(header, cells, a())), rare);
            }
            done()
        }};
    }
    macro_rules! element {
        () => {{
            or_decline!((known.has_plain_array || instruction.has_plain_array()).then_some(()));
            or_decline!(thread.plain_element::<THOROUGH>(IntegerKey(Header(instruction.imm), b())), rare)
        }};
    }
    match known.op {
        Op::End => Step::End,
        Op::Jump => jump_if!(true),
        Op::JumpEqual => jump_if!(b() == v()),
        Op::JumpNotEqual => jump_if!(b() != v()),
        Op::JumpLess => jump_if!((b() as i64) < v() as i64),
        Op::JumpLessOrEqual => jump_if!(b() as i64 <= v() as i64),
        Op::JumpGreater => jump_if!(b() as i64 > v() as i64),
        Op::JumpGreaterOrEqual => jump_if!(b() as i64 >= v() as i64),
        Op::JumpBelow => jump_if!(b() < v()),
        Op::JumpBelowOrEqual => jump_if!(b() <= v()),
        Op::JumpAbove => jump_if!(b() > v()),
        Op::JumpAboveOrEqual => jump_if!(b() >= v()),

        Op::Move => out(v()),
        Op::Extend => out(sized(b())),
        Op::Add => out(b().wrapping_add(v())),
        Op::Subtract => out(b().wrapping_sub(v())),
        Op::Multiply => out(b().wrapping_mul(v())),
        Op::And => out(b() & v()),
        Op::Or => out(b() | v()),
        Op::Xor => out(b() ^ v()),
        Op::ShiftLeft => out(b().wrapping_shl(v() as u32)),
        Op::ShiftRight => out(b().wrapping_shr(v() as u32)),
        Op::ShiftRightSigned => out((b() as i64).wrapping_shr(v() as u32) as u64),

        Op::Argument => out(or_decline!(source().try_read(host).filter(|&word| !is_failure(word)))),
        Op::ArgumentRegister => {
            if let whole @ ..NARROW = instruction.x {
                return out(host.register(whole as u8));
            }
            core::hint::cold_path();
            out(sized(host.register((instruction.x % NARROW) as u8)))
        }
        Op::String => out(instruction.imm),
        Op::ProbeName if site.name(instruction.x).size() as u64 <= instruction.imm => out(site.name(instruction.x).0),
        Op::Timestamp => out(or_decline!(thread.try_timestamp::<THOROUGH>(host, site), rare)),
        Op::Quantize => out(quantize::<H>(b() as i64) as u64),

        Op::LoadVariable => out(sized(thread.variable(instruction.x).get())),
        Op::StoreVariable => store(thread.variable(instruction.x), v()),
        Op::LoadGlobal => out(sized(globals.variable(instruction.x).get())),
        Op::StoreGlobal => store(globals.variable(instruction.x), v()),
        Op::AddGlobal => out(globals.variable(instruction.x).fetch_add(v())),

        Op::LoadElement => out(element!().map_or(0, Word::get)),
        // A full table keeps count of the elements that are freed.
        Op::StoreElement if thread.arrays.refusals().get() == 0 => match element!() {
            Some(element) => store(element, a()),
            None if a() == 0 => done(),
            None => Step::Declined,
        },
        Op::AddElement => {
            let element = or_decline!(element!());
            let old = element.get();
            element.set(old.wrapping_add(a()));
            out(old)
        }

        Op::AggregateUnkeyed => {
            aggregate!(thread.gathered::<THOROUGH>(Key::none(Header(instruction.imm), counter.linked().home, c())))
        }
        Op::AggregateByInteger => aggregate!(thread.gathered::<THOROUGH>(IntegerKey(header(), b()))),
        Op::AggregateByText => {
            let text = TextHandle(b());
            let key = TextKey(header(), or_decline!(thread.text(site, text)));
            aggregate!(thread.table().look_up_text::<THOROUGH>(key, text.is_constant().then_some(text.0)))
        }
        Op::AggregateByArgument => {
            let ((address, limit), strsize) = (or_decline!(source().try_string(host, site)), counter.linked().strsize);
            let recalled = match known.is_retry && header().kind().is_added() {
                true => None,
                false => thread.table().recall(host, header(), address, limit, strsize),
            };
            aggregate!(match recalled {
                None if THOROUGH => {
                    let string =
                        or_decline!(try_read_string(host, thread, address, limit, strsize as usize, temporaries));
                    thread.table().look_up_and_hint(address, TextKey(header(), string))
                }
                recalled => recalled,
            })
        }
        _ => Step::Declined,
    }
}
