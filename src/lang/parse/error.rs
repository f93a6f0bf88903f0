//! Syntax errors. The parser makes one for every alternative that it passes over, so making one allocates nothing.

use chumsky::DefaultExpected;
use chumsky::label::LabelError;
use chumsky::util::MaybeRef;

use super::{Spanned, Tokens};
use crate::lang::diagnostic::Diagnostic;
use crate::lang::lex::{RESERVED, STORAGE_CLASSES, TYPE_WORDS, Token};
use crate::lang::source::{Source, Span};

#[derive(Clone, Copy)]
pub struct Miss {
    span: Span,
    /// Symbols, and phrases such as "a name".
    expected: [Option<&'static str>; 4],
}

impl Miss {
    fn expecting(mut self, more: impl IntoIterator<Item = &'static str>) -> Miss {
        for text in more {
            if let Some(slot) = self.expected.iter_mut().find(|slot| slot.is_none_or(|held| held == text)) {
                *slot = Some(text);
            }
        }
        self
    }

    pub fn explain(&self, tokens: &[Spanned], source: &Source) -> Diagnostic {
        let at = tokens.partition_point(|(_, span)| span.start < self.span.start);
        let Some((found, span)) = tokens.get(at) else {
            let end = tokens.last().map_or(0, |(_, span)| span.end);
            return Diagnostic::new("D_SYNTAX", Span { start: end, end }, "syntax error: the script ends too soon")
                .help(self.wanted());
        };
        let previous = at.checked_sub(1).map(|before| &tokens[before].0);
        let in_clause = matches!(tokens[0].0, Token::Description(_));
        let starts_statement = in_clause && matches!(previous, Some(Token::Symbol("{" | "<" | ";")));
        let declares = |word| TYPE_WORDS.contains(word) || STORAGE_CLASSES.contains(word) || *word == "struct";
        let help = match (found, previous) {
            (Token::Symbol("for" | "while" | "do"), _) => "D has no loops, so that every clause ends",
            (Token::Symbol(word), _) if RESERVED.contains(word) => "D reserves this word of C, and does not have it",
            (Token::Symbol(word), _) if starts_statement && declares(word) => "declare variables outside the clause",
            (Token::TypeName(_), _) if starts_statement => "declare variables outside the clause",
            (Token::Symbol("="), _) if !in_clause && self.expected.contains(&Some(";")) => {
                "a declaration gives no value; assign one in a `BEGIN` clause"
            }
            (_, Some(Token::Description(_))) => {
                "expected `,`, a /predicate/ or { actions } after the probe description"
            }
            _ => &self.wanted().unwrap_or("not expected here".into()),
        };
        Diagnostic::new("D_SYNTAX", *span, format!("syntax error near `{}`", source.text(*span))).remedy(help)
    }

    fn wanted(&self) -> Option<String> {
        let quoted = |text: &&str| if text.contains(' ') { text.to_string() } else { format!("`{text}`") };
        let texts: Vec<String> = self.expected.iter().flatten().map(quoted).collect();
        Some(match texts.split_last()? {
            (only, []) => format!("expected {only}"),
            (last, others) => format!("expected {} or {last}", others.join(", ")),
        })
    }
}

impl chumsky::error::Error<'static, Tokens> for Miss {
    fn merge(self, other: Miss) -> Miss {
        self.expecting(other.expected.into_iter().flatten())
    }
}

impl LabelError<'static, Tokens, DefaultExpected<'static, Token>> for Miss {
    fn expected_found<E>(expected: E, _: Option<MaybeRef<'static, Token>>, span: Span) -> Miss
    where
        E: IntoIterator<Item = DefaultExpected<'static, Token>>,
    {
        let text = |expected| match expected {
            DefaultExpected::Token(token) => match *token {
                Token::Symbol(text) => Some(text),
                Token::PredicateEnd => Some("/"),
                Token::BlockEnd => Some(">"),
                _ => None,
            },
            _ => None,
        };
        Miss { span, expected: [None; 4] }.expecting(expected.into_iter().filter_map(text))
    }
}

impl LabelError<'static, Tokens, &'static str> for Miss {
    fn expected_found<E>(expected: E, _: Option<MaybeRef<'static, Token>>, span: Span) -> Miss
    where
        E: IntoIterator<Item = &'static str>,
    {
        Miss { span, expected: [None; 4] }.expecting(expected)
    }

    fn label_with(&mut self, label: &'static str) {
        self.expected = [Some(label), None, None, None];
    }
}
