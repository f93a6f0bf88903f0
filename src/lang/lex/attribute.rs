//! GCC's `__attribute__((...))`, which headers put nearly anywhere.
//!
//! Only what bears on layout reaches the parser, as `packed` and as `aligned ( size )`.

use super::lexeme::Lexeme;
use super::{Item, Lexer, Token, TypeNames};
use crate::lang::diagnostic::Diagnostic;
use crate::lang::source::Span;
use crate::lang::tree::Int;

pub const KEYWORD: &str = "__attribute__";

/// What a bare `aligned` means on x86-64.
const LARGEST_ALIGNMENT: u64 = 16;

impl Lexer<'_> {
    /// Reads what follows the keyword.
    pub(super) fn attributes(&mut self, item: &mut Item, types: &dyn TypeNames) {
        let mut depth = 0;
        while (depth > 0 || self.peek(0) == Some("("))
            && let Some(&(lexeme, span)) = self.lexemes.split_off_first()
        {
            match lexeme {
                Lexeme::Symbol("(") => depth += 1,
                Lexeme::Symbol(")") if depth == 1 => return,
                Lexeme::Symbol(")") => depth -= 1,
                Lexeme::Word if depth == 2 => self.attribute(span, item, types),
                _ => {}
            }
        }
    }

    fn attribute(&mut self, span: Span, item: &mut Item, types: &dyn TypeNames) {
        match self.string(span).trim_matches('_') {
            "packed" => item.push(Token::Symbol("packed"), span),
            "aligned" if self.peek(0) == Some("(") => {
                item.push(Token::Symbol("aligned"), span);
                let mut depth = 0;
                while !self.lexemes.is_empty() {
                    depth += i32::from(self.peek(0) == Some("(")) - i32::from(self.peek(0) == Some(")"));
                    self.plain_token(item, types);
                    if depth == 0 {
                        break;
                    }
                }
            }
            "aligned" => {
                let size = Token::Integer(LARGEST_ALIGNMENT, Int::I32);
                for token in [Token::Symbol("aligned"), Token::Symbol("("), size, Token::Symbol(")")] {
                    item.push(token, span);
                }
            }
            name @ ("mode" | "vector_size" | "ms_struct" | "scalar_storage_order") => {
                let message = format!("the attribute `{name}` changes a type in a way that D cannot follow");
                item.errors.push(Diagnostic::new("D_SYNTAX", span, message).remedy("declare the type without it"));
            }
            _ => {}
        }
    }
}
