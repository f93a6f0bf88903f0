//! The tokens of one top-level item.

use super::Token;
use super::nesting::Nesting;
use crate::lang::diagnostic::Diagnostic;
use crate::lang::limits::MAX_NESTING;
use crate::lang::source::Span;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Clause,
    Declaration,
    Provider,
    /// The whole text, read as the inside of a block.
    Statements,
}

pub struct Item {
    pub kind: Kind,
    pub tokens: Vec<(Token, Span)>,
    /// Errors in single tokens. If there are any, the item is not parsed.
    pub errors: Vec<Diagnostic>,
    /// The text ended before the item did.
    pub unfinished: bool,
    nesting: Nesting,
    too_deep: bool,
}

impl Item {
    pub(super) fn new(kind: Kind) -> Item {
        Item {
            kind,
            tokens: Vec::new(),
            errors: Vec::new(),
            unfinished: false,
            nesting: Nesting::default(),
            too_deep: false,
        }
    }

    pub(super) fn last(&self) -> Option<&'static str> {
        match self.tokens.last() {
            Some((Token::Symbol(symbol), _)) => Some(symbol),
            _ => None,
        }
    }

    pub(super) fn push(&mut self, token: Token, span: Span) {
        self.tokens.push((token, span));
        let commas_separate = self.kind == Kind::Declaration && self.tokens[0].0 != Token::Symbol("inline");
        if !self.too_deep && !self.nesting.admit(self.last(), commas_separate) {
            self.too_deep = true;
            let message = format!("more than {MAX_NESTING} brackets and operators are nested here");
            self.errors.push(Diagnostic::new("D_LIMIT", span, message).remedy("split it into several statements"));
        }
    }

    /// Gives the tokens to `rule`, unless they have errors of their own.
    pub fn parse<T>(
        self,
        rule: impl FnOnce(Vec<(Token, Span)>) -> Result<T, Diagnostic>,
    ) -> Result<T, Vec<Diagnostic>> {
        if self.errors.is_empty() { rule(self.tokens).map_err(|error| vec![error]) } else { Err(self.errors) }
    }
}
