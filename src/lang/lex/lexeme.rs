//! Cuts bytes into lexemes. It needs no context and never fails: what a lexeme means, if anything, is decided later.

use chumsky::input::InputRef;
use chumsky::prelude::*;

use crate::lang::source::Span;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lexeme {
    Comment,
    /// A comment that has no `*/`. It runs to the end of the text.
    OpenComment,
    /// From `#` to the end of the line.
    Directive,
    Word,
    /// A digit and whatever letters, digits and dots follow it.
    Number,
    /// A string or character constant.
    Quoted,
    /// A string or character constant whose line ends before its closing quote.
    OpenQuote,
    Aggregation,
    Macro,
    Symbol(&'static str),
    Stray,
}

/// The longest symbols come first, so that they are tried before their prefixes.
const SYMBOLS: [&str; 47] = [
    "<<=", ">>=", "...", "->", "++", "--", "<<", ">>", "<=", ">=", "==", "!=", "&&", "||", "^^", "+=", "-=", "*=",
    "/=", "%=", "&=", "|=", "^=", "(", ")", "[", "]", "{", "}", ";", ",", ":", "?", ".", "=", "+", "-", "*", "/", "%",
    "&", "|", "^", "~", "!", "<", ">",
];

pub const NO_BREAK_SPACE: &[u8] = "\u{a0}".as_bytes();

pub fn is_word_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_'
}

fn byte<'a>(wanted: fn(u8) -> bool) -> impl Parser<'a, &'a [u8], u8> + Copy {
    any().filter(move |byte| wanted(*byte))
}

fn lexer<'a>() -> impl Parser<'a, &'a [u8], Vec<(Lexeme, Span)>> {
    let continuation = just(b"\\\n").ignored().or(just(b"\\\r\n").ignored());
    let blank = byte(|b| b.is_ascii_whitespace() || b == 0x0b).ignored().or(continuation);
    // Scripts copied from web pages are indented with no-break spaces.
    let blank = blank.or(just(NO_BREAK_SPACE).ignored()).repeated();
    let word_rest = byte(is_word_byte).repeated();

    let block_comment = just(b"/*")
        .then(any().and_is(just(b"*/").not()).repeated())
        .ignore_then(just(b"*/").to(Lexeme::Comment).or(end().to(Lexeme::OpenComment)));
    let line_comment = just(b"//").then(byte(|b| b != b'\n').repeated()).to(Lexeme::Comment);
    let quoted = |quote: u8| {
        let escape = continuation.or(just(b'\\').then(any()).ignored());
        let plain = any().filter(move |b: &u8| ![quote, b'\n', b'\\'].contains(b)).ignored();
        let close = just(quote).to(Lexeme::Quoted).or(empty().to(Lexeme::OpenQuote));
        just(quote).then(plain.or(escape).repeated()).ignore_then(close)
    };
    let directive_part = choice((
        continuation,
        block_comment.filter(|comment| *comment == Lexeme::Comment).ignored(),
        quoted(b'"').ignored(),
        byte(|b| b != b'\n').and_is(just(b"/*").not()).ignored(),
    ));
    let interpreter = just(b"#!").then(byte(|b| b != b'\n').repeated()).to(Lexeme::Comment);
    let symbol = custom(|input: &mut InputRef<'a, '_, &'a [u8], extra::Default>| {
        let rest = input.slice_from(&input.cursor()..);
        let fits = |symbol: &&&str| rest.first() == symbol.as_bytes().first() && rest.starts_with(symbol.as_bytes());
        let symbol = SYMBOLS.iter().find(fits).ok_or_else(EmptyErr::default)?;
        symbol.bytes().for_each(|_| input.skip());
        Ok(Lexeme::Symbol(symbol))
    });

    // A module's name may have dots in it, and a name within the module may have the `::` of a namespace.
    let module = byte(|b| b.is_ascii_alphabetic() || b == b'_')
        .then(word_rest)
        .then(just(b'.').then(word_rest.at_least(1)).repeated().at_most(5));
    let scoped = module.then(just(b'`')).then(word_rest.at_least(1).separated_by(just(b"::")).at_least(1));

    let lexeme = choice((
        scoped.then(just(b'`').not()).to(Lexeme::Word),
        byte(|b| b.is_ascii_alphabetic() || b == b'_' || b == b'`')
            .then(byte(|b| is_word_byte(b) || b == b'`').repeated())
            .to(Lexeme::Word),
        byte(|b| b.is_ascii_digit()).then(byte(|b| is_word_byte(b) || b == b'.').repeated()).to(Lexeme::Number),
        block_comment,
        line_comment,
        symbol,
        quoted(b'"'),
        quoted(b'\''),
        just(b'@').then(word_rest).to(Lexeme::Aggregation),
        just(b'$').then(just(b'$').or_not()).then(word_rest.at_least(1)).to(Lexeme::Macro),
        interpreter,
        just(b'#').then(directive_part.repeated()).to(Lexeme::Directive),
        any().then(byte(|b| b & 0xc0 == 0x80).repeated()).to(Lexeme::Stray),
    ));
    let spanned = lexeme.map_with(|lexeme, extra| {
        let span: SimpleSpan = extra.span();
        (lexeme, Span::new(span.start, span.end))
    });
    blank.ignore_then(spanned.then_ignore(blank).repeated().collect())
}

pub fn lexemes(text: &[u8]) -> Vec<(Lexeme, Span)> {
    lexer().parse(text).into_output().expect("every byte starts some lexeme")
}
