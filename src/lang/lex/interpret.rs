//! What a lexeme means where it stands: a constant's value, a macro's, or whether a word is a keyword, a type or a name.

use super::lexeme::{Lexeme, is_word_byte};
use super::{Item, Kind, Lexer, Token, TypeNames, attribute, keyword, literal};
use crate::lang::diagnostic::Diagnostic;
use crate::lang::source::Span;

impl Lexer<'_> {
    pub(super) fn token(&mut self, item: &mut Item, types: &dyn TypeNames) {
        match self.lexemes {
            [(Lexeme::Word, span), rest @ ..] if self.text[span.range()] == *attribute::KEYWORD.as_bytes() => {
                self.lexemes = rest;
                self.attributes(item, types);
            }
            _ => self.plain_token(item, types),
        }
    }

    pub(super) fn plain_token(&mut self, item: &mut Item, types: &dyn TypeNames) {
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
                let help = "“”‘’".contains(&shown).then(|| "an editor has curled this quote; type it straight".into());
                Err(Diagnostic::new("D_SYNTAX", span, format!("`{shown}` has no meaning in D")).help(help))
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
        if word.contains('`') && self.stands_as_type(item) {
            return Token::TypeName(word.into());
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

    /// Whether the word just read can only be a type where it stands. The lexer cannot ask what ``module`name`` is.
    fn stands_as_type(&self, item: &Item) -> bool {
        let stars = (0..).take_while(|&ahead| self.peek(ahead) == Some("*")).count();
        let is_operand = |ahead| {
            matches!(
                self.lexemes.get(ahead),
                Some((Lexeme::Word | Lexeme::Number | Lexeme::Macro | Lexeme::Symbol("("), _))
            )
        };
        let before = item.tokens.iter().rev().nth(1).map(|(token, _)| token);
        match item.last() {
            Some("typedef" | "const" | "volatile" | "self" | "this" | "inline") => true,
            Some("(") if before == Some(&Token::Symbol("offsetof")) => true,
            Some("(") => self.peek(stars) == Some(")") && (stars > 0 || is_operand(1)),
            _ => false,
        }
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
