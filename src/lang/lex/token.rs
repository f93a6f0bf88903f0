//! Tokens and keywords.

use std::sync::Arc;

use crate::lang::ast::Name;
use crate::lang::tree::Int;

#[derive(Clone, Debug, PartialEq)]
pub enum Token {
    /// Punctuation or a keyword.
    Symbol(&'static str),
    Name(Name),
    TypeName(Name),
    Aggregation(Name),
    Integer(u64, Int),
    String(Arc<[u8]>),
    /// A probe description, with its macros expanded.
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
/// The keywords of C that D reserves but does not use.
pub const RESERVED: [&str; 10] =
    ["break", "case", "continue", "default", "do", "for", "goto", "return", "switch", "while"];

pub(super) fn declaration_keyword(word: &str) -> Option<&'static str> {
    let mut words = STORAGE_CLASSES.iter().chain(&QUALIFIERS).chain(&TYPE_WORDS).chain(&DECLARATION_WORDS);
    words.find(|keyword| **keyword == word).copied()
}

pub fn keyword(word: &str) -> Option<&'static str> {
    declaration_keyword(word).or_else(|| OTHER_WORDS.iter().chain(&RESERVED).find(|keyword| **keyword == word).copied())
}
