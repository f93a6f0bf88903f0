//! The parser, from the tokens of one item to its syntax tree. `grammar/d.ebnf` says what it accepts.
//!
//! Every choice is settled by its first token or two, so a failure is never retried and time stays linear.

mod declaration;
mod error;
mod expression;

use chumsky::input::{MappedInput, Stream};
use chumsky::prelude::*;

use self::declaration::Types;
use self::error::Miss;
use self::expression::{Expressions, expressions};
use super::ast::{Ident, Item, Parameter, ParsedClause, Probe, Statement};
use super::diagnostic::Diagnostic;
use super::lex::Token;
use super::source::{Source, Span};

type Spanned = (Token, Span);
/// The input owns its tokens, so that one parser can serve item after item.
type Tokens = MappedInput<'static, Token, Span, Stream<std::vec::IntoIter<Spanned>>, fn(Spanned) -> Spanned>;
type Extra = extra::Err<Miss>;
/// Rules are boxed to keep the compiler's work small.
type Rule<T> = Boxed<'static, 'static, Tokens, T, Extra>;

impl chumsky::span::Span for Span {
    type Context = ();
    type Offset = u32;

    fn new((): (), range: std::ops::Range<u32>) -> Span {
        Span { start: range.start, end: range.end }
    }

    fn context(&self) {}

    fn start(&self) -> u32 {
        self.start
    }

    fn end(&self) -> u32 {
        self.end
    }
}

pub struct Grammar {
    item: Rule<Item>,
    statements: Rule<Vec<Statement>>,
    type_name: Rule<Parameter>,
}

impl Grammar {
    pub fn new() -> Grammar {
        let expressions = expressions();
        let types = Types::new(&expressions.assignment);
        let statements = statements(&expressions);
        let item = choice((
            clause(&expressions, &statements),
            inline(&expressions, &types),
            translator(&expressions, &types),
            provider(&types),
            types.declaration.clone().map(Item::Declaration).boxed(),
        ));
        Grammar {
            item: item.labelled("a probe description or a declaration").boxed(),
            statements,
            type_name: types.type_name,
        }
    }

    pub fn item(&self, tokens: Vec<Spanned>, source: &Source) -> Result<Item, Diagnostic> {
        parse(&self.item, tokens, source)
    }

    pub fn type_name(&self, tokens: Vec<Spanned>, source: &Source) -> Result<Parameter, Diagnostic> {
        parse(&self.type_name, tokens, source)
    }

    pub fn statements(&self, tokens: Vec<Spanned>, source: &Source) -> Result<Vec<Statement>, Diagnostic> {
        parse(&self.statements, tokens, source)
    }
}

fn parse<T>(rule: &Rule<T>, tokens: Vec<Spanned>, source: &Source) -> Result<T, Diagnostic> {
    let end = tokens.last().map_or(0, |(_, span)| span.end);
    let input =
        Stream::from_iter(tokens.clone()).map(Span { start: end, end }, (|token| token) as fn(Spanned) -> Spanned);
    rule.parse(input).into_result().map_err(|misses| misses[0].explain(&tokens, source))
}

fn symbol(text: &'static str) -> impl Parser<'static, Tokens, Token, Extra> + Clone {
    just(Token::Symbol(text))
}

/// Any of `texts`. Unlike [`symbol`], it is not listed as expected in an error.
fn any_of(texts: &'static [&'static str]) -> impl Parser<'static, Tokens, &'static str, Extra> + Clone {
    select! { Token::Symbol(text) if texts.contains(&text) => text }
}

/// A name, in a place where it does not matter that a type has the same one.
fn ident() -> Rule<Ident> {
    select! { Token::Name(name) | Token::TypeName(name) = extra => Ident { name, span: extra.span() } }
        .labelled("a name")
        .boxed()
}

fn between<T: 'static>(open: &'static str, inside: Rule<T>, close: &'static str) -> Rule<T> {
    inside.delimited_by(symbol(open), symbol(close)).boxed()
}

fn statements(expressions: &Expressions) -> Rule<Vec<Statement>> {
    let list = |statement: Rule<Vec<Statement>>| {
        let each = statement.repeated().collect::<Vec<_>>();
        each.map(|lists| lists.into_iter().flatten().collect::<Vec<_>>()).boxed()
    };
    let statement = recursive(|statement| {
        let statement = statement.boxed();
        let branch = between("{", list(statement.clone()), "}").or(statement).boxed();
        let otherwise = any_of(&["else"]).ignore_then(branch.clone()).or(any_of(&["else"]).not().to(Vec::new()));
        let conditional = any_of(&["if"])
            .ignore_then(between("(", expressions.full.clone(), ")"))
            .then(branch)
            .then(otherwise)
            .map(|((condition, then), otherwise)| vec![Statement::If { condition, then, otherwise }]);
        // The last statement of a block needs no semicolon.
        let block_end = select! { Token::Symbol("}") | Token::BlockEnd => () }.rewind().or(end());
        let simple = expressions.full.clone().then_ignore(symbol(";").ignored().or(block_end));
        choice((simple.map(|expr| vec![Statement::Expr(expr)]), conditional, any_of(&[";"]).to(Vec::new())))
            .labelled("a statement")
    });
    list(statement.boxed())
}

fn clause(expressions: &Expressions, statements: &Rule<Vec<Statement>>) -> Rule<Item> {
    let description = select! { Token::Description(name) = extra => Ident { name, span: extra.span() } };
    let descriptions = description.labelled("a probe description").separated_by(symbol(",")).at_least(1).collect();
    let predicate = expressions.full.clone().delimited_by(symbol("/"), just(Token::PredicateEnd));
    let angled = statements.clone().delimited_by(any_of(&["<"]), just(Token::BlockEnd));
    (descriptions.then(predicate.or_not()))
        .then(between("{", statements.clone(), "}").or(angled).or_not())
        .map_with(|((descriptions, predicate), body), extra| {
            Item::Clause(ParsedClause { descriptions, predicate, body, span: extra.span() })
        })
        .boxed()
}

fn inline(expressions: &Expressions, types: &Types) -> Rule<Item> {
    symbol("inline")
        .ignore_then(types.parameter.clone())
        .then(between("=", expressions.assignment.clone(), ";"))
        .map(|(declared, value)| Item::Inline { declared, value })
        .boxed()
}

fn translator(expressions: &Expressions, types: &Types) -> Rule<Item> {
    let member = ident().then(between("=", expressions.assignment.clone(), ";"));
    symbol("translator")
        .ignore_then(types.type_name.clone())
        .then(between("<", types.parameter.clone(), ">"))
        .then(between("{", member.repeated().collect().boxed(), "}"))
        .then_ignore(symbol(";"))
        .map(|((output, input), members)| Item::Translator { output, input, members })
        .boxed()
}

fn provider(types: &Types) -> Rule<Item> {
    let parameters = between("(", types.parameters.clone().or_not().map(Option::unwrap_or_default).boxed(), ")");
    let probe = symbol("probe")
        .ignore_then(ident())
        .then(parameters.clone())
        .then(symbol(":").ignore_then(parameters).or_not())
        .then_ignore(symbol(";"))
        .map_with(|((name, parameters), translated), extra| Probe { name, parameters, translated, span: extra.span() });
    symbol("provider")
        .ignore_then(ident())
        .then(between("{", probe.repeated().collect().boxed(), "}"))
        .then_ignore(symbol(";").or_not())
        .map(|(name, probes)| Item::Provider { name, probes })
        .boxed()
}
