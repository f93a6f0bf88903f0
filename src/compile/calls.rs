//! Built-in variables and subroutines.

use crate::lang::tree::{Builtin, Expr, ExprKind, Int, Repr, Subroutine, SymbolStyle};
use crate::vm::{self, Op, Request};

use super::assembler::{Label, Operand};
use super::{Generator, Result};

const NO_LIMIT: u64 = i64::MAX as u64;
/// How many registers one joining of strings may hold.
const MOST_PARTS: usize = 8;

/// The number of the argument that `expr` is, if it is all 64 bits of one.
pub(super) fn whole_argument(expr: &Expr) -> Option<u8> {
    match &expr.kind {
        _ if !matches!(expr.repr, Repr::Int(Int { bytes: 8, .. })) => None,
        ExprKind::Argument(number) => Some(*number),
        ExprKind::Convert(inner) => whole_argument(inner),
        _ => None,
    }
}

/// The number of the argument whose whole string `expr` is.
pub(super) fn argument_string(expr: &Expr) -> Option<u8> {
    match &expr.kind {
        ExprKind::Call(Subroutine::Copyinstr, arguments) if arguments.len() == 1 => whole_argument(&arguments[0]),
        _ => None,
    }
}

impl Generator<'_> {
    /// Makes the kind of request that `like` is, with these words.
    pub(super) fn ask(&mut self, mark: u8, like: Request, first: Operand, second: Operand) -> Result<Operand> {
        let first = self.code.register(first)?;
        self.code.result(mark, Op::Ask, first, second, like.to_words()[0] as u32)
    }

    pub(super) fn ask_for(&mut self, request: Request) -> Result<Operand> {
        let [_, first, second] = request.to_words().map(Operand::constant);
        self.ask(self.code.top, request, first, second)
    }

    pub(super) fn stack(&mut self, mixed: bool, frames: Option<u32>) -> Result<Operand> {
        self.ask_for(Request::Stack {
            mixed,
            hides: mixed && self.options.hideruntime,
            lines: self.options.stacklines,
            frames: frames.unwrap_or(0),
        })
    }

    pub(super) fn symbol(&mut self, address: &Expr, repr: Repr) -> Result<Operand> {
        let like = match repr {
            Repr::Symbol(SymbolStyle::Function) => Request::Function(0),
            Repr::Symbol(SymbolStyle::Module) => Request::Module(0),
            _ => Request::Address(0),
        };
        let (mark, address) = (self.code.top, self.value(address)?);
        self.ask(mark, like, address, Operand::ZERO)
    }

    pub(super) fn builtin(&mut self, builtin: Builtin) -> Result<Operand> {
        let known = |which: vm::Builtin| (Op::Builtin, which as u32);
        let (op, number) = match builtin {
            Builtin::Epid => return Ok(Operand::constant(u64::from(self.id) + 1)),
            Builtin::Ucaller => return self.ask_for(Request::Caller),
            Builtin::Ustackdepth => return self.ask_for(Request::StackDepth),
            Builtin::Timestamp => (Op::Timestamp, 0),
            Builtin::Walltimestamp => known(vm::Builtin::Walltimestamp),
            Builtin::Vtimestamp => known(vm::Builtin::Vtimestamp),
            Builtin::Pid => known(vm::Builtin::Pid),
            Builtin::Tid => known(vm::Builtin::Tid),
            Builtin::Ppid => known(vm::Builtin::Ppid),
            Builtin::Uid => known(vm::Builtin::Uid),
            Builtin::Gid => known(vm::Builtin::Gid),
            Builtin::Cpu => known(vm::Builtin::Cpu),
            Builtin::Errno => known(vm::Builtin::Errno),
            Builtin::Euid => known(vm::Builtin::Euid),
            Builtin::Egid => known(vm::Builtin::Egid),
            Builtin::Pgid => known(vm::Builtin::Pgid),
            Builtin::Sid => known(vm::Builtin::Sid),
            Builtin::Nlwp => known(vm::Builtin::Nlwp),
            Builtin::Size => known(vm::Builtin::Size),
            Builtin::Rssize => known(vm::Builtin::Rssize),
            Builtin::Argc => known(vm::Builtin::Argc),
            Builtin::Argv => known(vm::Builtin::Argv),
            Builtin::Execname => (Op::Name, vm::Name::Execname as u32),
            Builtin::Psargs => (Op::Name, vm::Name::Psargs as u32),
            Builtin::ProbeProvider => (Op::ProbeName, 0),
            Builtin::ProbeModule => (Op::ProbeName, 1),
            Builtin::ProbeFunction => (Op::ProbeName, 2),
            Builtin::ProbeName => (Op::ProbeName, 3),
            Builtin::Id => (Op::ProbeId, 0),
        };
        let most = Operand::constant(if op == Op::ProbeName { self.strsize.into() } else { 0 });
        self.code.result(self.code.top, op, 0, most, number)
    }

    pub(super) fn call(&mut self, subroutine: Subroutine, arguments: &[Expr], result: Int) -> Result<Operand> {
        let mark = self.code.top;
        if let (Subroutine::Copyinstr, Some(number)) = (subroutine, arguments.first().and_then(whole_argument)) {
            let limit = arguments.get(1).map_or(Ok(Operand::constant(NO_LIMIT)), |limit| self.value(limit))?;
            return self.code.result(mark, Op::ArgumentString, 0, limit, number.into());
        }
        // `strjoin` evaluates its own arguments.
        let evaluated = if subroutine == Subroutine::Strjoin { &[] } else { arguments };
        let values = evaluated.iter().map(|argument| self.value(argument)).collect::<Result<Vec<_>>>()?;
        let or = |position: usize, default| values.get(position).copied().unwrap_or(Operand::constant(default));
        let (none, first, second, third) = (Operand::ZERO, or(0, 0), or(1, 0), or(2, 0));
        let (op, b, last, x) = match subroutine {
            Subroutine::Bcopy => return self.copy(first, second, third),
            Subroutine::Copyinto => return self.copy(first, third, second),
            Subroutine::Copyout => return self.copyout(mark, first, second, third),
            Subroutine::Copyoutstr => return self.copyoutstr(mark, first, second, third),
            Subroutine::Progenyof => return self.ask(mark, Request::ProgenyOf(0), first, none),
            Subroutine::Strjoin => return self.strjoin(arguments),
            Subroutine::Fact(fact) => return self.code.result(mark, Op::Fact, 0, first, fact as u32),
            Subroutine::Alloca => (Op::Alloca, none, first, none),
            Subroutine::Basename => (Op::Basename, first, none, none),
            Subroutine::Cleanpath => (Op::Cleanpath, first, none, none),
            Subroutine::Copyin => (Op::Copyin, first, second, none),
            Subroutine::Copyinstr => (Op::ReadString, first, or(1, NO_LIMIT), none),
            Subroutine::Dirname => (Op::Dirname, first, none, none),
            Subroutine::Index => (Op::Index, first, second, third),
            Subroutine::InetNtoa => (Op::InetNtop, Operand::constant(libc::AF_INET as u64), first, none),
            Subroutine::InetNtoa6 => (Op::InetNtoa6, first, or(1, 0), none),
            Subroutine::InetNtop => (Op::InetNtop, first, second, none),
            Subroutine::Json => (Op::Json, first, second, none),
            Subroutine::LinkNtop => (Op::LinkNtop, first, second, none),
            Subroutine::Lltostr => (Op::Lltostr, first, or(1, 10), none),
            Subroutine::Rand => (Op::Rand, none, none, none),
            Subroutine::Rindex => (Op::Rindex, first, second, or(2, NO_LIMIT)),
            Subroutine::Speculation => (Op::Speculation, none, Operand::constant(self.options.nspec.into()), none),
            Subroutine::SocketAddress => (Op::SocketAddress, first, second, none),
            Subroutine::Strchr => (Op::Strchr, first, second, none),
            Subroutine::Strerror => (Op::Strerror, first, none, none),
            Subroutine::Strlen => (Op::Strlen, first, none, none),
            Subroutine::Strrchr => (Op::Strrchr, first, second, none),
            Subroutine::Strstr => (Op::Strstr, first, second, none),
            Subroutine::Strtok => (Op::Strtok, first, second, none),
            Subroutine::Strtoll => (Op::Strtoll, first, or(1, 10), none),
            Subroutine::Substr => (Op::Substr, first, second, or(2, NO_LIMIT)),
            Subroutine::SwapBytes => (Op::SwapBytes, first, none, none),
            Subroutine::Tolower => (Op::Tolower, first, none, none),
            Subroutine::Toupper => (Op::Toupper, first, none, none),
        };
        self.uses_alloca |= op == Op::Alloca;
        let (b, x) = (self.code.register(b)?, self.code.register(x)?);
        let value = self.code.result(mark, op, b, last, x.into())?;
        if op != Op::SwapBytes {
            return Ok(value);
        }
        self.code.result(mark, Op::ShiftRight, value.register, Operand::constant(64 - 8 * u64::from(result.bytes)), 0)
    }

    /// Nested calls become one, which copies each part once.
    fn strjoin(&mut self, arguments: &[Expr]) -> Result<Operand> {
        let (mark, mut waiting) = (self.code.top, arguments.iter().rev().collect::<Vec<_>>());
        while let Some(part) = waiting.pop() {
            let top = self.code.top;
            match &part.kind {
                ExprKind::Call(Subroutine::Strjoin, parts) if usize::from(top - mark) + waiting.len() < MOST_PARTS => {
                    waiting.extend(parts.iter().rev());
                }
                _ => {
                    let value = self.value(part)?;
                    self.code.settle(top, value)?;
                }
            }
        }
        self.code.result(mark, Op::Strjoin, mark + 1, Operand::ZERO, (self.code.top - mark).into())
    }

    fn copy(&mut self, from: Operand, to: Operand, size: Operand) -> Result<Operand> {
        let (from, to) = (self.code.register(from)?, self.code.register(to)?);
        self.code.emit(Op::Copy, to, from, size, 0);
        Ok(Operand::ZERO)
    }

    fn copyout(&mut self, mark: u8, from: Operand, to: Operand, size: Operand) -> Result<Operand> {
        let from = self.code.register(from)?;
        let data = self.code.result(self.code.top, Op::Snapshot, from, size, 0)?;
        self.ask(mark, Request::CopyOut { address: 0, data: 0 }, to, data)
    }

    fn copyoutstr(&mut self, mark: u8, string: Operand, to: Operand, most: Operand) -> Result<Operand> {
        let string = self.code.register(string)?;
        let (from, size) = self.string_bytes(string)?;
        let (size, mut fits) = (self.code.settle(self.code.top, size)?, Label::default());
        self.code.jump(Op::JumpBelowOrEqual, size, most, &mut fits);
        self.code.emit(Op::Move, size, 0, most, 0);
        self.code.place(fits);
        self.copyout(mark, Operand::register(from), to, Operand::register(size))
    }
}
