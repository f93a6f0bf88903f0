//! Turns lexemes into the tokens of one top-level item at a time.
//!
//! D cannot be cut into tokens without context: a probe description is one token, `/` may end a predicate, `>` may end
//! a block, and a name is a type if an earlier item made it one. Working by items also confines a syntax error to one.

pub mod lexeme;
mod literal;
pub mod macros;
mod nesting;

use std::collections::HashSet;
use std::sync::Arc;

use self::lexeme::{Lexeme, NO_BREAK_SPACE, is_word_byte};
use self::macros::Macros;
use self::nesting::Nesting;
use super::ast::Name;
use super::diagnostic::Diagnostic;
use super::limits::MAX_NESTING;
use super::source::Span;
use super::tree::Int;

#[derive(Clone, Debug, PartialEq)]
pub enum Token {
    /// Punctuation or a keyword.
    Symbol(&'static str),
    Name(Name),
    TypeName(Name),
    Aggregation(Name),
    Integer(u64, Int),
    String(Arc<[u8]>),
    /// With its macros expanded.
    Description(Name),
    /// The `/` after a predicate.
    PredicateEnd,
    /// The `>` after a block.
    BlockEnd,
}

pub const STORAGE_CLASSES: [&str; 7] = ["auto", "extern", "register", "self", "static", "this", "typedef"];
pub const QUALIFIERS: [&str; 4] = ["const", "restrict", "userland", "volatile"];
pub const TYPE_WORDS: [&str; 9] = ["char", "double", "float", "int", "long", "short", "signed", "unsigned", "void"];
const DECLARATION_WORDS: [&str; 5] = ["enum", "inline", "struct", "translator", "union"];
const OTHER_WORDS: [&str; 6] = ["else", "if", "offsetof", "sizeof", "stringof", "xlate"];
/// C's, which D reserves and does not have.
pub const RESERVED: [&str; 10] =
    ["break", "case", "continue", "default", "do", "for", "goto", "return", "switch", "while"];

fn declaration_keyword(word: &str) -> Option<&'static str> {
    let mut words = STORAGE_CLASSES.iter().chain(&QUALIFIERS).chain(&TYPE_WORDS).chain(&DECLARATION_WORDS);
    words.find(|keyword| **keyword == word).copied()
}

pub fn keyword(word: &str) -> Option<&'static str> {
    declaration_keyword(word).or_else(|| OTHER_WORDS.iter().chain(&RESERVED).find(|keyword| **keyword == word).copied())
}

/// What the lexer asks about a name.
pub trait TypeNames {
    fn is_type(&self, name: &str) -> bool;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Clause,
    Declaration,
    Provider,
    /// All of the text, as the inside of a block.
    Statements,
}

pub struct Item {
    pub kind: Kind,
    pub tokens: Vec<(Token, Span)>,
    /// If there are any, `tokens` is not worth parsing.
    pub errors: Vec<Diagnostic>,
    /// The text ended before the item did.
    pub unfinished: bool,
    nesting: Nesting,
    too_deep: bool,
}

pub struct Lexer<'a> {
    text: &'a [u8],
    /// Those still to come, without comments and directives.
    lexemes: &'a [(Lexeme, Span)],
    pub macros: Macros<'a>,
    /// Names of types that have been assigned to, which as in DTrace makes variables of them.
    shadowed: HashSet<Name>,
}

/// Whether a lexeme is for the parser.
pub fn is_code((lexeme, _): &(Lexeme, Span)) -> bool {
    !matches!(lexeme, Lexeme::Comment | Lexeme::OpenComment | Lexeme::Directive)
}

impl<'a> Lexer<'a> {
    pub fn new(text: &'a [u8], lexemes: &'a [(Lexeme, Span)], macros: Macros<'a>) -> Lexer<'a> {
        Lexer { text, lexemes, macros, shadowed: HashSet::new() }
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
        let length = (0..rest.len()).take_while(|at| fits(*at) && !is_blank(*at)).count();
        Span { start: first.start, end: first.start + length as u32 }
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

    /// An action block; or, where there is something else, as much as will be skipped after the error.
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

    /// False for a C function with a body, as system headers have: it is skipped.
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

    fn token(&mut self, item: &mut Item, types: &dyn TypeNames) {
        let Some(&(lexeme, span)) = self.lexemes.split_off_first() else { return };
        match self.interpret(lexeme, span, item, types) {
            Ok(token) => item.push(token, span),
            Err(error) if item.errors.is_empty() || error.tag == "D_MACRO_UNDEF" => item.errors.push(error),
            Err(_) => {}
        }
    }

    fn interpret(
        &mut self,
        lexeme: Lexeme,
        span: Span,
        item: &Item,
        types: &dyn TypeNames,
    ) -> Result<Token, Diagnostic> {
        let bytes = &self.text[span.range()];
        let integer = |(value, int)| Token::Integer(value, int);
        match lexeme {
            Lexeme::Symbol(symbol) => Ok(Token::Symbol(symbol)),
            Lexeme::Word => Ok(self.word(&self.string(span), item, types)),
            Lexeme::Number => literal::integer(&self.string(span), span).map(integer),
            Lexeme::Aggregation => Ok(Token::Aggregation(self.string(span)[1..].into())),
            Lexeme::Quoted if bytes[0] == b'"' => Ok(string(&bytes[1..bytes.len() - 1])),
            Lexeme::Quoted => literal::character(&bytes[1..bytes.len() - 1], span).map(integer),
            Lexeme::OpenQuote => {
                let (tag, what) =
                    if bytes[0] == b'"' { ("D_STR_NL", "string") } else { ("D_CHR_NL", "character constant") };
                let remedy = format!("close it with {}, and write a newline as \\n", char::from(bytes[0]));
                Err(Diagnostic::new(tag, span, format!("the line ends inside a {what}")).remedy(remedy))
            }
            Lexeme::Macro => self.macro_token(span, item, types),
            Lexeme::Stray | Lexeme::Comment | Lexeme::OpenComment | Lexeme::Directive => {
                let shown = std::str::from_utf8(bytes)
                    .map_or(bytes.escape_ascii().to_string(), |c| c.escape_debug().to_string());
                Err(Diagnostic::new("D_SYNTAX", span, format!("`{shown}` has no meaning in D")))
            }
        }
    }

    fn word(&mut self, word: &str, item: &Item, types: &dyn TypeNames) -> Token {
        let last = item.last();
        if item.kind == Kind::Provider {
            // A provider is written for C, where D's own words are ordinary names and its types are unknown to us.
            match (word, last) {
                ("provider", _) if item.tokens.is_empty() => return Token::Symbol("provider"),
                ("probe", Some("{" | ";")) => return Token::Symbol("probe"),
                (_, Some("provider" | "probe")) | ("self" | "this" | "translator", _) => {
                    return Token::Name(word.into());
                }
                (_, Some("(" | "," | "const" | "volatile")) if keyword(word).is_none() => {
                    return Token::TypeName(word.into());
                }
                _ => {}
            }
        }
        if matches!(last, Some("." | "->")) {
            return Token::Name(word.into());
        }
        if let Some(keyword) = keyword(word) {
            return Token::Symbol(keyword);
        }
        if !types.is_type(word) || self.shadowed.contains(word) {
            return Token::Name(word.into());
        }
        if item.kind != Kind::Declaration && matches!(self.peek(0), Some("=" | "++" | "--")) {
            self.shadowed.insert(word.into());
            return Token::Name(word.into());
        }
        Token::TypeName(word.into())
    }

    /// `$$x` is a string. `$x` is an integer or a name if it looks like one, and otherwise a string too.
    fn macro_token(&mut self, span: Span, item: &Item, types: &dyn TypeNames) -> Result<Token, Diagnostic> {
        let written = self.string(span);
        let value = self.macros.value(&written, span)?;
        if written.starts_with("$$") {
            return Ok(string(value.as_bytes()));
        }
        match literal::integer(value.strip_prefix(['-', '+']).unwrap_or(&value), span) {
            Ok((number, int)) if value.starts_with('-') => {
                return Ok(Token::Integer(int.wrap(number.wrapping_neg()), int));
            }
            Ok((number, int)) => return Ok(Token::Integer(number, int)),
            Err(error) if error.tag == "D_INT_OFLOW" => return Err(Diagnostic { tag: "D_MACRO_OFLOW", ..error }),
            Err(_) => {}
        }
        let is_name = value.starts_with(|c: char| !c.is_ascii_digit()) && value.bytes().all(is_word_byte);
        if is_name && written != "$0" {
            return Ok(self.word(&value, item, types));
        }
        Ok(string(value.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(&value).as_bytes()))
    }
}

fn string(escaped: &[u8]) -> Token {
    Token::String(literal::unescape(escaped, b'"').into())
}

impl Item {
    fn new(kind: Kind) -> Item {
        Item {
            kind,
            tokens: Vec::new(),
            errors: Vec::new(),
            unfinished: false,
            nesting: Nesting::default(),
            too_deep: false,
        }
    }

    fn last(&self) -> Option<&'static str> {
        match self.tokens.last() {
            Some((Token::Symbol(symbol), _)) => Some(symbol),
            _ => None,
        }
    }

    fn push(&mut self, token: Token, span: Span) {
        self.tokens.push((token, span));
        let commas_separate = self.kind == Kind::Declaration && self.tokens[0].0 != Token::Symbol("inline");
        if !self.too_deep && !self.nesting.admit(self.last(), commas_separate) {
            self.too_deep = true;
            let message = format!("more than {MAX_NESTING} brackets and operators are nested here");
            self.errors.push(Diagnostic::new("D_LIMIT", span, message).remedy("split it into several statements"));
        }
    }
}
