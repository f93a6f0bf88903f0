//! Loads from and stores to variables, the elements of associative arrays, and memory.

use crate::lang::tree::{BinaryOp, Builtin, Expr, ExprKind, Int, Place, Repr, Scope, Variable};
use crate::vm::{self, Header, Indexing, Kind, Op, OwnId, OwnKey, Region};

use super::assembler::{Label, Operand};
use super::expressions::{deeper, int_of};
use super::storage::Slot;
use super::{Generator, Result, TooLarge};

/// Keys that have been evaluated into consecutive registers.
#[derive(Clone, Copy)]
pub(super) struct Keys {
    pub first: u8,
    pub count: usize,
    /// A bit for each that is a string or a structure.
    pub texts: u32,
}

/// A place whose keys or address have been evaluated.
#[derive(Clone, Copy)]
enum Located {
    Variable(Scope, Slot),
    /// `last` holds the scope and the header.
    Element {
        keys: Keys,
        last: Operand,
    },
    Memory(Operand),
}

/// Whether an integer expression has an assignment among its operands.
fn stores(expr: &Expr) -> bool {
    deeper(|| match &expr.kind {
        ExprKind::Store { .. } | ExprKind::Update { .. } => true,
        ExprKind::Unary(_, operand) | ExprKind::Convert(operand) => stores(operand),
        ExprKind::Binary(_, left, right)
        | ExprKind::Compare(_, left, right)
        | ExprKind::Logical(_, left, right)
        | ExprKind::Let { value: left, body: right, .. } => stores(left) || stores(right),
        ExprKind::Conditional(condition, then, otherwise) => stores(condition) || stores(then) || stores(otherwise),
        ExprKind::Call(_, operands) | ExprKind::Load(Place::Element(_, operands)) => operands.iter().any(stores),
        _ => false,
    })
}

/// Which of `pid` and `tid` a key is, if it is the whole of one.
fn own_id(mut key: &Expr) -> Option<OwnId> {
    while matches!(key.repr, Repr::Int(Int { bytes: 4.., .. })) {
        match &key.kind {
            ExprKind::Builtin(Builtin::Pid) => return Some(OwnId::Pid),
            ExprKind::Builtin(Builtin::Tid) => return Some(OwnId::Tid),
            ExprKind::Convert(inner) => key = inner,
            _ => break,
        }
    }
    None
}

impl Generator<'_> {
    /// A value in the form that keys and records take, in which a structure is a copy of its bytes.
    pub(super) fn datum(&mut self, expr: &Expr) -> Result<Operand> {
        let (mark, Repr::Bytes(size)) = (self.code.top, expr.repr) else { return self.value(expr) };
        let address = self.register(expr)?;
        self.code.result(mark, Op::Snapshot, address, Operand::constant(size.into()), 0)
    }

    pub(super) fn keys(&mut self, keys: &[Expr]) -> Result<Keys> {
        self.keys_after(0, keys)
    }

    /// The first `leading` keys are integers in the topmost registers.
    fn keys_after(&mut self, leading: usize, keys: &[Expr]) -> Result<Keys> {
        let most = vm::MAX_KEYS - leading;
        if keys.len() > most {
            let cause = format!("a tuple in this clause has {} keys, and the most is {most}", keys.len());
            return Err(TooLarge { cause, remedy: "join some of them into one" });
        }
        let (first, mut texts) = (self.code.top + 1 - leading as u8, 0);
        for (position, key) in (leading..).zip(keys) {
            let (mark, value) = (self.code.top, self.datum(key)?);
            self.code.settle(mark, value)?;
            texts |= u32::from(matches!(key.repr, Repr::String | Repr::Bytes(_))) << position;
        }
        Ok(Keys { first, count: leading + keys.len(), texts })
    }

    /// `reads` is false for a store that replaces the whole value.
    fn locate(&mut self, place: &Place, reads: bool) -> Result<Located> {
        let of_task = self.is_the_task_s(place);
        Ok(match place {
            Place::Variable(variable) if of_task => self.element(variable, &[], true)?,
            Place::Variable(variable) => {
                let slot = self.storage.slot(variable, self.strsize)?;
                if variable.scope == Scope::Clause {
                    self.note_local(variable, slot, reads);
                }
                Located::Variable(variable.scope, slot)
            }
            Place::Element(array, keys) => self.element(array, keys, of_task)?,
            Place::Memory(address) => Located::Memory(self.value(address)?),
        })
    }

    fn element(&mut self, array: &Variable, written: &[Expr], of_task: bool) -> Result<Located> {
        let leading = if of_task { self.task_keys()? } else { 0 };
        let (slot, keys) = (self.storage.slot(array, self.strsize)?, self.keys_after(leading, written)?);
        if of_task {
            let own_keys = vec![OwnKey { id: OwnId::Pid, position: 0, texts: keys.texts }];
            self.code.note_indexing(Indexing { array: array.id, own_keys });
        } else if array.scope == Scope::Global {
            let own = |(key, position)| Some(OwnKey { id: own_id(key)?, position, texts: keys.texts });
            let own_keys = written.iter().zip(0..).filter_map(own).collect();
            self.code.note_indexing(Indexing { array: array.id, own_keys });
        }
        let kind = match array.repr {
            Repr::String => Kind::String,
            Repr::Bytes(_) => Kind::Structure,
            _ => Kind::Sum,
        };
        let header = Header::new(array.id, kind, keys.count, slot.size);
        let last = Operand { register: (of_task || array.scope == Scope::Global).into(), constant: header.0 };
        Ok(Located::Element { keys, last })
    }

    /// Has a `this->` variable start each firing as zero, unless this clause has surely set it by now.
    fn note_local(&mut self, variable: &Variable, slot: Slot, reads: bool) {
        if !reads && self.branches == 0 {
            self.assigned.insert(variable.id);
        } else if reads && self.assigned.insert(variable.id) {
            let bytes = if let Repr::Bytes(size) = variable.repr { size.next_multiple_of(8) } else { 8 };
            self.locals.push(slot.offset..slot.offset + bytes);
        }
    }

    fn variable_address(&mut self, scope: Scope, slot: Slot) -> Operand {
        self.addresses_globals |= scope == Scope::Global;
        let region = if scope == Scope::Global { Region::Globals } else { Region::Thread };
        Operand::constant(region.address(slot.offset as usize))
    }

    /// With `as_text`, a global or `this->` string that was never set is empty and not null, as in DTrace.
    pub(super) fn load(&mut self, place: &Place, repr: Repr, as_text: bool) -> Result<Operand> {
        // A variable of the program's may be in registers, or be kept only in part.
        if let (Place::Memory(address), Repr::Int(_) | Repr::Float) = (place, repr)
            && let Some((vm::Hole::Variable { selector, digest, part: vm::Part::Bytes }, offset)) = address.as_hole()
            && let Ok(offset) = offset.try_into()
        {
            let part = vm::Part::Word { offset, size: int_of(repr).bytes };
            let hole = vm::Hole::Variable { selector: selector.clone(), digest: *digest, part };
            return self.code.hole(self.code.top, hole, int_of(repr));
        }
        let (mark, located) = (self.code.top, self.locate(place, true)?);
        self.load_located(mark, located, repr, as_text)
    }

    fn load_located(&mut self, mark: u8, located: Located, repr: Repr, as_text: bool) -> Result<Operand> {
        let int = int_of(repr);
        match (located, repr) {
            (Located::Variable(scope, slot), Repr::Bytes(_)) => Ok(self.variable_address(scope, slot)),
            (Located::Variable(scope, slot), Repr::String) => {
                let op = if scope == Scope::Global { Op::LoadGlobalString } else { Op::LoadVariableString };
                let last = Operand { register: (as_text && scope != Scope::Thread).into(), constant: slot.size.into() };
                self.code.result(mark, op, 0, last, slot.offset)
            }
            (Located::Variable(scope, slot), _) => {
                let op = if scope == Scope::Global { Op::LoadGlobal } else { Op::LoadVariable };
                self.code.result(mark, op, 0, Operand::width(int), slot.offset)
            }
            (Located::Element { keys, last }, _) => {
                let value = self.code.result(mark, Op::LoadElement, keys.first, last, keys.texts)?;
                self.code.wrap(mark, value, int)
            }
            (Located::Memory(address), Repr::Bytes(_) | Repr::Void) => Ok(address),
            (Located::Memory(address), Repr::String) => {
                let address = self.code.register(address)?;
                self.code.result(mark, Op::ReadString, address, Operand::constant(self.strsize.into()), 0)
            }
            (Located::Memory(address), _) => {
                let value = self.code.result(mark, Op::Load, 0, address, int.bytes.into())?;
                self.convert_int(mark, value, Int { signed: false, ..int }, int)
            }
        }
    }

    pub(super) fn address(&mut self, place: &Place) -> Result<Operand> {
        let (mark, located) = (self.code.top, self.locate(place, true)?);
        let address = self.address_of(mark, located)?;
        match (place, located) {
            (Place::Variable(variable), Located::Variable(..)) if variable.repr == Repr::String => {
                self.code.result(mark, Op::OpenString, 0, address, 0)
            }
            _ => Ok(address),
        }
    }

    fn address_of(&mut self, mark: u8, located: Located) -> Result<Operand> {
        match located {
            Located::Variable(scope, slot) => Ok(self.variable_address(scope, slot)),
            Located::Element { keys, last } => self.code.result(mark, Op::OpenElement, keys.first, last, keys.texts),
            Located::Memory(address) => Ok(address),
        }
    }

    /// `wanted` says whether the result is used.
    pub(super) fn store(&mut self, place: &Place, value: &Expr, repr: Repr, wanted: bool) -> Result<Operand> {
        let (mark, stored) = (self.code.top, self.value(value)?);
        let located = self.locate(place, false)?;
        let repr = match place {
            Place::Variable(variable) | Place::Element(variable, _) => variable.repr,
            Place::Memory(_) => repr,
        };
        match (located, repr) {
            (Located::Element { .. }, _) if stored == Operand::ZERO => self.store_located(located, stored, repr)?,
            (_, Repr::Bytes(size)) => {
                let (from, size) = (self.code.register(stored)?, Operand::constant(size.into()));
                let to = self.address_of(self.code.top, located)?;
                let to = self.code.register(to)?;
                match value.repr {
                    Repr::Bytes(_) => self.code.emit(Op::Copy, to, from, size, 0),
                    _ => self.code.emit(Op::Clear, 0, to, size, 0),
                }
            }
            _ => self.store_located(located, stored, repr)?,
        }
        // The value may have been a part of the variable that it has now replaced.
        if wanted && repr == Repr::String && matches!(located, Located::Variable(..)) {
            return self.load_located(mark, located, repr, true);
        }
        Ok(stored)
    }

    fn store_located(&mut self, located: Located, value: Operand, repr: Repr) -> Result {
        if let (Located::Variable(scope, slot), false) = (located, repr == Repr::String) {
            let op = if scope == Scope::Global { Op::StoreGlobal } else { Op::StoreVariable };
            self.code.emit(op, 0, 0, value, slot.offset);
            return Ok(());
        }
        let value = self.code.register(value)?;
        match located {
            Located::Variable(scope, slot) => {
                let op = if scope == Scope::Global { Op::StoreGlobalString } else { Op::StoreVariableString };
                self.code.emit(op, 0, value, Operand::constant(slot.size.into()), slot.offset);
            }
            Located::Element { keys, last } => self.code.emit(Op::StoreElement, value, keys.first, last, keys.texts),
            Located::Memory(address) if repr == Repr::String => self.store_member_string(address, value)?,
            Located::Memory(address) => self.code.emit(Op::Store, 0, value, address, int_of(repr).bytes.into()),
        }
        Ok(())
    }

    /// A string in a structure has no way to be null but to be empty.
    fn store_member_string(&mut self, address: Operand, string: u8) -> Result {
        let (mut null, mut end) = (Label::default(), Label::default());
        let to = self.code.register(address)?;
        self.code.jump(Op::JumpEqual, string, Operand::ZERO, &mut null);
        let most = self.code.register(Operand::constant(self.strsize.into()))?;
        let cut = self.code.result(self.code.top, Op::Substr, string, Operand::ZERO, most.into())?;
        let (from, size) = self.string_bytes(cut.register)?;
        self.code.emit(Op::Copy, to, from, size, 0);
        self.code.jump(Op::Jump, 0, Operand::ZERO, &mut end);
        self.code.place(null);
        self.code.emit(Op::Store, 0, 0, address, 1);
        self.code.place(end);
        Ok(())
    }

    /// The address of a string, and its size with the NUL.
    pub(super) fn string_bytes(&mut self, string: u8) -> Result<(u8, Operand)> {
        let length = self.code.result(self.code.top, Op::Strlen, string, Operand::ZERO, 0)?;
        let address = self.code.result(self.code.top, Op::StringAddress, string, Operand::ZERO, 0)?;
        Ok((address.register, length.plus(1)))
    }

    /// Adding to a global or to an element is atomic, so that counters are exact however many threads fire.
    pub(super) fn update(&mut self, expr: &Expr, wanted: bool) -> Result<Operand> {
        let ExprKind::Update { ref place, op, ref value, within, yields_old } = expr.kind else {
            return self.value(expr);
        };
        let (int, adds) = (int_of(expr.repr), matches!(op, BinaryOp::Add | BinaryOp::Subtract));
        // As in DTrace, the old value is read before a right side that may change it.
        let (located, value, early) = if stores(value) && !matches!(place, Place::Memory(_)) {
            let located = self.locate(place, true)?;
            let old = self.load_located(self.code.top, located, expr.repr, true)?;
            (located, self.value(value)?, Some(old))
        } else {
            let value = self.value(value)?;
            (self.locate(place, true)?, value, None)
        };
        let shared = matches!(located, Located::Variable(Scope::Global, _) | Located::Element { .. });
        let atomic = adds && shared && early.is_none();
        let mark = self.code.top;
        let old = if atomic {
            let addend = self.binary(mark, op, Operand::ZERO, value, Int::U64)?;
            let old = match located {
                Located::Element { keys, last } => {
                    let register = self.code.settle(mark, addend)?;
                    self.code.emit(Op::AddElement, register, keys.first, last, keys.texts);
                    Operand::register(register)
                }
                Located::Variable(_, slot) => self.code.result(mark, Op::AddGlobal, 0, addend, slot.offset)?,
                Located::Memory(address) => address,
            };
            if !wanted {
                return Ok(old);
            }
            self.code.wrap(mark, old, int)?
        } else if let Some(old) = early {
            old
        } else {
            self.load_located(mark, located, expr.repr, true)?
        };
        let mark = self.code.top;
        let new = if adds {
            // The low bits of a sum do not depend on the width in which it is done.
            self.binary(mark, op, old, value, Int::U64)?
        } else {
            let widened = self.convert_int(mark, old, int, within)?;
            self.binary(mark, op, widened, value, within)?
        };
        // A variable is wrapped when it is read, and a store to memory cuts its value.
        let raw = !wanted && !matches!(located, Located::Element { .. });
        let new = if raw { new } else { self.code.wrap(mark, new, int)? };
        if !atomic {
            self.store_located(located, new, expr.repr)?;
        }
        Ok(if yields_old { old } else { new })
    }
}
