//! Turns lexemes into the tokens of one top-level item at a time.
//!
//! D cannot be cut into tokens without context: a probe description is one token, `/` may end a predicate, `>` may end
//! a block, and a name is a type if an earlier item made it one. Working by items also confines a syntax error to one.

mod attribute;
mod interpret;
mod item;
pub mod lexeme;
mod literal;
mod macros;
mod nesting;
pub mod quoting;
mod token;

use std::collections::HashSet;

pub use self::item::{Item, Kind};
use self::lexeme::{Lexeme, NO_BREAK_SPACE, is_word_byte};
use self::macros::Macros;
use self::token::declaration_keyword;
pub use self::token::{QUALIFIERS, RESERVED, STORAGE_CLASSES, TYPE_WORDS, Token, keyword};
use super::ast::Name;
use super::context::{LastField, Settings};
use super::source::Span;

/// What the lexer asks about a name.
pub trait TypeNames {
    fn is_type(&self, name: &str) -> bool;
}

pub struct Lexer<'a> {
    text: &'a [u8],
    /// The lexemes that are still to come, without comments and directives.
    lexemes: &'a [(Lexeme, Span)],
    pub macros: Macros<'a>,
    /// The names of types that the script has assigned to. As in DTrace, that makes them variables.
    shadowed: HashSet<Name>,
}

/// Whether a lexeme is for the parser.
pub fn is_code((lexeme, _): &(Lexeme, Span)) -> bool {
    !matches!(lexeme, Lexeme::Comment | Lexeme::OpenComment | Lexeme::Directive)
}

impl<'a> Lexer<'a> {
    pub fn new(text: &'a [u8], lexemes: &'a [(Lexeme, Span)], settings: &'a Settings) -> Lexer<'a> {
        Lexer { text, lexemes, macros: Macros { settings, used: Default::default() }, shadowed: HashSet::new() }
    }

    pub fn next_item(&mut self, types: &dyn TypeNames) -> Option<Item> {
        loop {
            let (_, first) = *self.lexemes.first()?;
            let mut item = Item::new(self.kind_at(first, types));
            if item.kind == Kind::Clause {
                self.clause(&mut item, types);
            } else if !self.declaration(&mut item, types) {
                continue;
            }
            return Some(item);
        }
    }

    pub fn statements(&mut self, types: &dyn TypeNames) -> Item {
        let mut item = Item::new(Kind::Statements);
        while !self.lexemes.is_empty() {
            self.token(&mut item, types);
        }
        item
    }

    fn kind_at(&self, first: Span, types: &dyn TypeNames) -> Kind {
        let word = self.string(self.description_at(first));
        if word == "provider" && matches!(self.lexemes.get(1), Some((Lexeme::Word, _))) {
            return Kind::Provider;
        }
        if word == attribute::KEYWORD {
            return Kind::Declaration;
        }
        // `int*x` could be either; DTrace takes it for a declaration unless `pspec` is set.
        let may_declare = !self.macros.settings.pspec && !word.contains(':');
        let stem = if may_declare { word.split('*').next().unwrap_or_default() } else { &word };
        if declaration_keyword(stem).is_some() || types.is_type(stem) { Kind::Declaration } else { Kind::Clause }
    }

    /// The run of description characters that starts where `first` does.
    fn description_at(&self, first: Span) -> Span {
        let rest = &self.text[first.start as usize..];
        let is_blank = |at: usize| [b"\\\n", b"\\\r", NO_BREAK_SPACE].iter().any(|blank| rest[at..].starts_with(blank));
        let fits = |at: usize| is_word_byte(rest[at]) || b"-$:.`?*\\[]!+".contains(&rest[at]) || !rest[at].is_ascii();
        let mut length = 0;
        while length < rest.len() {
            let starts_field = length == 0 || rest[length - 1] == b':';
            length += match starts_field.then(|| quoting::quoted_length(&rest[length..])).flatten() {
                // A string with no colon beside it is a description only for `-f`, `-m` and `-P`.
                Some(quoted) if length > 0 || rest.get(quoted) == Some(&b':') || self.takes_lone_field() => quoted,
                _ if fits(length) && !is_blank(length) => 1,
                _ => break,
            };
        }
        Span { start: first.start, end: first.start + length as u32 }
    }

    fn takes_lone_field(&self) -> bool {
        self.macros.settings.last_field != LastField::Name
    }

    fn clause(&mut self, item: &mut Item, types: &dyn TypeNames) {
        while let Some(&(_, first)) = self.lexemes.first() {
            let span = self.description_at(first);
            if span.start == span.end {
                break;
            }
            self.lexemes = &self.lexemes[self.lexemes.iter().take_while(|(_, next)| next.start < span.end).count()..];
            let written = self.string(span);
            let expanded = self.macros.expand(&written, span).unwrap_or_else(|error| {
                item.errors.push(error);
                written.into()
            });
            item.tokens.push((Token::Description(expanded.into()), span));
            if self.peek(0) != Some(",") {
                break;
            }
            self.take_as(Token::Symbol(","), item);
        }
        if self.peek(0) == Some("/") {
            self.take_as(Token::Symbol("/"), item);
            item.unfinished = true;
            while item.unfinished && !self.lexemes.is_empty() && self.peek(0) != Some("{") {
                if self.peek(0) == Some("/")
                    && (self.lexemes.len() == 1 || matches!(self.peek(1), Some("{" | "<" | ";")))
                {
                    self.take_as(Token::PredicateEnd, item);
                    item.unfinished = false;
                } else {
                    self.token(item, types);
                }
            }
        }
        if self.lexemes.is_empty() {
            item.unfinished |= item.last() == Some(",");
        } else {
            self.block(item, types);
        }
    }

    /// Reads an action block. If something else stands there, reads as much as is to be skipped after the error.
    fn block(&mut self, item: &mut Item, types: &dyn TypeNames) {
        let angled = self.peek(0) == Some("<");
        let opened_at = item.tokens.len() + 1;
        let mut depth = 0;
        item.unfinished = false;
        while !self.lexemes.is_empty() {
            let symbol = self.peek(0);
            // No statement starts with `>`, and no expression ends with it.
            let between_statements = matches!(item.last(), Some(";" | "}")) || item.tokens.len() == opened_at;
            if angled && depth == 0 && symbol == Some(">") && (between_statements || self.lexemes.len() == 1) {
                return self.take_as(Token::BlockEnd, item);
            }
            self.token(item, types);
            depth += i32::from(symbol == Some("{")) - i32::from(symbol == Some("}"));
            if symbol == Some("}") && depth < i32::from(!angled) {
                return;
            }
        }
        item.unfinished = angled || depth > 0;
    }

    /// Reads a declaration. Gives false for a C function with a body, which system headers have and which is skipped.
    fn declaration(&mut self, item: &mut Item, types: &dyn TypeNames) -> bool {
        let mut depth = 0;
        let mut is_function = false;
        while !self.lexemes.is_empty() {
            let symbol = self.peek(0);
            let from_header = matches!(item.tokens.first(), Some((Token::Symbol("static" | "extern"), _)));
            is_function |= from_header && depth == 0 && symbol == Some("{") && item.last() == Some(")");
            self.token(item, types);
            depth += i32::from(symbol == Some("{")) - i32::from(symbol == Some("}"));
            let closes =
                symbol == Some("}") && (is_function || item.kind == Kind::Provider && self.peek(0) != Some(";"));
            if depth <= 0 && (symbol == Some(";") || closes) {
                return !is_function;
            }
        }
        item.unfinished = true;
        true
    }

    fn peek(&self, ahead: usize) -> Option<&'static str> {
        match self.lexemes.get(ahead) {
            Some((Lexeme::Symbol(symbol), _)) => Some(symbol),
            _ => None,
        }
    }

    fn string(&self, span: Span) -> std::borrow::Cow<'a, str> {
        String::from_utf8_lossy(&self.text[span.range()])
    }

    fn take_as(&mut self, token: Token, item: &mut Item) {
        item.tokens.extend(self.lexemes.split_off_first().map(|(_, span)| (token, *span)));
    }
}
