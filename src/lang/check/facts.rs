//! `threadname`, `cwd`, `root` and `fds[]`, and socket addresses as text.
//!
//! Those names are built in only where the script has no variable of the same name. A predicate's first check does
//! not see them, since the body may yet declare one.

use super::fold;
use super::value::{Form, Value};
use super::{Checked, Checker};
use crate::lang::ast::{Ident, Name};
use crate::lang::environment::Symbol;
use crate::lang::library::facts::{DESCRIPTORS, VARIABLES};
use crate::lang::source::Span;
use crate::lang::tree::{Expr, ExprKind, Int, Repr, Scope, Subroutine};
use crate::lang::types::Type;

const SOCKET_ADDRESSES: [&str; 5] =
    ["struct sockaddr", "struct sockaddr_in", "struct sockaddr_in6", "struct sockaddr_un", "struct sockaddr_storage"];

fn is_argument(expr: &Expr) -> bool {
    match &expr.kind {
        ExprKind::Convert(inner) => is_argument(inner),
        kind => matches!(kind, ExprKind::Argument(_)),
    }
}

impl Checker<'_> {
    pub(super) fn fact_variable(&self, name: &str, span: Span) -> Option<Checked<Value>> {
        let (_, fact) = VARIABLES.iter().find(|(known, _)| *known == name && !self.tentative)?;
        let text = fold::call(Subroutine::Fact(*fact), Vec::new(), Repr::String);
        Some(Ok(Value::new(text, Type::STRING, span).with(Form::ReadOnly)))
    }

    /// What `name` means before a `[`.
    pub(super) fn array_symbol(&mut self, scope: Scope, name: &Name) -> Option<Symbol> {
        let (written, inline) = DESCRIPTORS;
        if let own @ Some(_) = self.env.symbol(scope, name) {
            return own.cloned();
        } else if scope != Scope::Global || &**name != written || self.tentative {
            return None;
        }
        self.env.read_preludes(b"fileinfo_t", self.grammar, self.settings.strsize);
        self.env.symbol(scope, &inline.into()).cloned()
    }

    /// The text of the address, if `value` points to a socket's. Any other value stays as it is.
    pub(super) fn shown(&mut self, value: Value) -> Value {
        let target = self.types().element(value.ty).filter(|_| self.types().is_pointer(value.ty));
        if !target.is_some_and(|target| SOCKET_ADDRESSES.contains(&&*self.types().name(target))) {
            return value;
        }
        // The name of a Unix socket need not end in a NUL.
        let name = Ident { name: "addrlen".into(), span: value.span };
        let given = is_argument(&value.expr).then(|| self.named_argument(&name).ok()).flatten();
        let length = given.filter(|length| self.types().integer(length.ty).is_some());
        let length = length.map_or(fold::constant(0, Int::U64), |length| fold::to_int(length.expr, Int::U64));
        let arguments = vec![fold::convert(value.expr, fold::ADDRESS), length];
        Value::new(fold::call(Subroutine::SocketAddress, arguments, Repr::String), Type::STRING, value.span)
    }
}
