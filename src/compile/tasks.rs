//! The form of a clause for a process that has *tasks*: goroutines or virtual threads, which move between threads.
//!
//! In that form a task's `self->x` is an element of a global array, whose first keys are the pid and the task's id, and
//! a record says which task made it. The form begins by asking for the task. With none, it runs the usual code.

use crate::lang::tree::{Place, Scope};
use crate::vm::{self, Builtin, Instruction, Op};

use super::assembler::{Operand, TASK};
use super::{Generator, Result};

impl Generator<'_> {
    /// Whether `place` belongs to the task in the code that is being generated.
    pub(super) fn is_the_task_s(&mut self, place: &Place) -> bool {
        let is_self = matches!(place, Place::Variable(it) | Place::Element(it, _) if it.scope == Scope::Thread);
        self.uses_self |= is_self;
        is_self && self.for_task
    }

    /// Evaluates the keys that come before a task's own, and gives their count.
    pub(super) fn task_keys(&mut self) -> Result<usize> {
        self.code.result(self.code.top, Op::Builtin, 0, Operand::ZERO, Builtin::Pid as u32)?;
        self.code.settle(self.code.top, Operand::register(TASK))?;
        Ok(2)
    }
}

/// Joins the `usual` code of a clause to that `for_task`, if it has any. Both have the same constants.
pub(super) fn join(usual: &vm::Bytecode, for_task: Option<vm::Bytecode>) -> vm::Bytecode {
    let instruction = |op, a, b, x| Instruction { op, a, b, c: 0, x, imm: 0 };
    let mut code = vec![instruction(Op::Builtin, TASK, 0, Builtin::Task as u32)];
    code.extend(for_task.iter().map(|it| instruction(Op::JumpEqual, 0, TASK, it.code.len() as u32 + 1)));
    let mut statements = vec![0; code.len()];
    for part in for_task.iter().chain([usual]) {
        code.extend(part.code.iter().map(|&at| if at.op == Op::Emit { Instruction { b: TASK, ..at } } else { at }));
        statements.extend(&part.statements);
    }
    let indexings = for_task.map_or_else(|| usual.indexings.clone(), |it| it.indexings);
    vm::Bytecode { code, statements, indexings, is_for_tasks: true, ..usual.clone() }
}
