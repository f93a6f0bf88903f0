//! What a line editor needs to know about text that is still being typed.

use std::ops::Range;

use super::context::Settings;
use super::environment::Environment;
use super::lex::lexeme::{Lexeme, lexemes};
use super::lex::{self, Item, Lexer, Token, TypeNames};
use super::library::{self, functions};
use super::parse::Grammar;
use super::source::{Source, Span};

/// What a stretch of text is, for highlighting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Highlight {
    /// `/* ... */` or `// ...`.
    Comment,
    /// A probe description.
    Description,
    /// A reserved word.
    Keyword,
    /// An action, a subroutine or an aggregating function.
    Function,
    /// A built-in variable.
    Builtin,
    /// `@name`.
    Aggregation,
    /// A numeric constant.
    Number,
    /// A string constant.
    String,
    /// `$target`, `$1` and the like.
    Macro,
}

/// The top-level items of `text`. There are none if it is an expression or a list of statements.
fn items(text: &str, all: &[(Lexeme, Span)], environment: &Environment) -> Vec<Item> {
    let code: Vec<_> = all.iter().copied().filter(lex::is_code).collect();
    let settings = Settings { defaultargs: true, target: Some(1), ..Settings::default() };
    let lexer = || Lexer::new(text.as_bytes(), &code, &settings);
    // `BEGIN < trace(1);` is a comparison too, but one that nobody would write.
    let opens_block = matches!(code[..], [_, (Lexeme::Symbol("<"), _), .., (Lexeme::Symbol(";"), _)]);
    if !opens_block
        && lexer()
            .statements(environment)
            .parse(|tokens| Grammar::new().statements(tokens, &Source::new("", text)))
            .is_ok()
    {
        return Vec::new();
    }
    let mut lexer = lexer();
    std::iter::from_fn(|| lexer.next_item(environment)).collect()
}

/// Whether `text` ends inside a block, predicate, declaration, bracket or comment, so that a prompt should read another
/// line.
pub fn is_incomplete(text: &str) -> bool {
    let all = lexemes(text.as_bytes());
    let mut open = 0;
    for (lexeme, _) in &all {
        match lexeme {
            Lexeme::OpenComment => return true,
            Lexeme::OpenQuote => return false,
            Lexeme::Symbol("(" | "[" | "{") => open += 1,
            Lexeme::Symbol(")" | "]" | "}") => open -= 1,
            _ => {}
        }
    }
    // No further line can mend `f(x }`.
    let closed = matches!(all.last(), Some((Lexeme::Symbol("}"), _)));
    let unfinished = items(text, &all, &Environment::default()).last().is_some_and(|item| item.unfinished);
    unfinished || open > 0 && !closed
}

/// Follows the braces and comments of a text that grows line by line. While one is open, [`is_incomplete`], which reads
/// the whole text, need not be asked.
#[derive(Default)]
pub struct Braces {
    open: isize,
    /// The text that the next line continues: the opening of a comment, or lines that end in a backslash.
    start: Vec<u8>,
}

impl Braces {
    /// Takes in the next line, and says whether the text now ends inside braces or a comment.
    pub fn is_open_after(&mut self, line: &[u8]) -> bool {
        self.start.extend(line);
        if line.trim_ascii_end().ends_with(b"\\") {
            return true;
        }
        for (lexeme, _) in lexemes(&std::mem::take(&mut self.start)) {
            match lexeme {
                Lexeme::Symbol("{") => self.open += 1,
                Lexeme::Symbol("}") => self.open -= 1,
                Lexeme::OpenComment => self.start.extend(b"/* "),
                _ => {}
            }
        }
        self.open > 0 || !self.start.is_empty()
    }
}

/// The stretches of `text` to colour, in order.
pub fn highlight(text: &str) -> Vec<(Range<usize>, Highlight)> {
    let environment = Environment::default();
    let all = lexemes(text.as_bytes());
    let items = items(text, &all, &environment);
    // The first word of an unfinished `strlen(` is not a probe description.
    let is_call = |span: &Span| text[span.end as usize..].starts_with('(');
    let tokens = items.iter().flat_map(|item| &item.tokens);
    let mut descriptions =
        tokens.filter(|(token, span)| matches!(token, Token::Description(_)) && !is_call(span)).peekable();
    let mut stretches: Vec<(Range<usize>, Highlight)> = Vec::new();
    for (lexeme, span) in all {
        if let Some((_, description)) = descriptions.next_if(|(_, description)| description.start == span.start) {
            stretches.push((description.range(), Highlight::Description));
        }
        if stretches.last().is_some_and(|(last, _)| last.end > span.start as usize) {
            continue;
        }
        let word = text.get(span.range()).unwrap_or_default();
        let kind = match lexeme {
            Lexeme::Comment | Lexeme::OpenComment => Highlight::Comment,
            Lexeme::Directive | Lexeme::Macro => Highlight::Macro,
            Lexeme::Number => Highlight::Number,
            Lexeme::Quoted | Lexeme::OpenQuote => Highlight::String,
            Lexeme::Aggregation => Highlight::Aggregation,
            Lexeme::Word if lex::keyword(word).is_some() || environment.is_type(word) => Highlight::Keyword,
            Lexeme::Word if functions::find(word).is_some() => Highlight::Function,
            Lexeme::Word if library::is_reserved(word) => Highlight::Builtin,
            Lexeme::Word | Lexeme::Symbol(_) | Lexeme::Stray => continue,
        };
        stretches.push((span.range(), kind));
    }
    stretches
}
