//! Expressions, with C's precedence and `^^` between `&&` and `||`.

use chumsky::prelude::*;

use super::declaration::{Types, type_start};
use super::{Rule, any_of, between, ident, symbol};
use crate::lang::ast::{Expr, ExprKind, Ident, Parameter};
use crate::lang::lex::Token;
use crate::lang::source::Span;
use crate::lang::tree::Scope;

/// The binary operators by precedence, from the loosest to the tightest.
const BINARY: [&[&str]; 11] = [
    &["||"],
    &["^^"],
    &["&&"],
    &["|"],
    &["^"],
    &["&"],
    &["==", "!="],
    &["<", "<=", ">", ">="],
    &["<<", ">>"],
    &["+", "-"],
    &["*", "/", "%"],
];
const ASSIGNMENT: [&str; 11] = ["=", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "<<=", ">>="];
const PREFIX: [&str; 9] = ["++", "--", "&", "*", "+", "-", "~", "!", "stringof"];

pub struct Expressions {
    /// An expression that may hold the comma operator.
    pub full: Rule<Expr>,
    pub assignment: Rule<Expr>,
}

enum Prefix {
    Operator(&'static str),
    Cast(Parameter),
}

enum Suffix {
    Call(Vec<Expr>),
    Index(Vec<Expr>),
    Member(&'static str, Ident),
    Operator(&'static str),
}

fn node(kind: ExprKind, span: Span) -> Expr {
    Expr { kind: Box::new(kind), span }
}

fn join(make: fn(&'static str, Expr, Expr) -> ExprKind, left: Expr, operator: &'static str, right: Expr) -> Expr {
    let span = left.span.to(right.span);
    node(make(operator, left, right), span)
}

pub fn expressions() -> Expressions {
    let assignment = recursive(|assignment| {
        let assignment = assignment.boxed();
        let full = with_commas(&assignment);
        let binary = binary(&assignment, &full);
        let conditional = recursive(|conditional| {
            let branches = any_of(&["?"]).ignore_then(full).then_ignore(symbol(":")).then(conditional);
            binary.then(branches.or_not()).map_with(|(condition, branches), extra| match branches {
                Some((then, otherwise)) => node(ExprKind::Conditional(condition, then, otherwise), extra.span()),
                None => condition,
            })
        });
        conditional.then(any_of(&ASSIGNMENT).then(assignment).or_not()).map(|(target, rest)| match rest {
            Some((operator, value)) => join(ExprKind::Assign, target, operator, value),
            None => target,
        })
    })
    .boxed();
    Expressions { full: with_commas(&assignment), assignment }
}

fn with_commas(assignment: &Rule<Expr>) -> Rule<Expr> {
    let more = any_of(&[","]).then(assignment.clone()).repeated();
    assignment.clone().foldl(more, |first, (comma, second)| join(ExprKind::Binary, first, comma, second)).boxed()
}

fn binary(assignment: &Rule<Expr>, full: &Rule<Expr>) -> Rule<Expr> {
    let type_name = Types::new(assignment).type_name;
    let type_follows = any_of(&["("]).then(type_start()).rewind();
    let before = choice((
        any_of(&PREFIX).map(Prefix::Operator),
        any_of(&["sizeof"]).then_ignore(type_follows.clone().not()).map(Prefix::Operator),
        type_follows.ignore_then(between("(", type_name.clone(), ")")).map(Prefix::Cast),
    ));
    let before = before.map_with(|before, extra| (before, extra.span())).boxed().repeated();
    let unary =
        before.foldr(postfix(primary(full, &type_name), assignment), |(before, start): (Prefix, Span), operand| {
            let span = start.to(operand.span);
            match before {
                Prefix::Operator(operator) => node(ExprKind::Prefix(operator, operand), span),
                Prefix::Cast(target) => node(ExprKind::Cast(Box::new(target), operand), span),
            }
        });
    let unary = unary.boxed();
    let operator = select! { Token::Symbol(operator) if level(operator).is_some() => operator };
    unary.clone().then(operator.then(unary).repeated().collect()).map(|(first, rest)| group(first, rest)).boxed()
}

fn level(operator: &str) -> Option<usize> {
    BINARY.iter().position(|operators| operators.contains(&operator))
}

/// Groups a run of operands by precedence. chumsky's `pratt` would parse a faulty operand again at each level, which
/// takes time exponential in the depth of brackets.
fn group(first: Expr, rest: Vec<(&'static str, Expr)>) -> Expr {
    let mut waiting: Vec<(Expr, &'static str)> = Vec::new();
    let mut right = first;
    for (operator, operand) in rest {
        while let Some((left, earlier)) = waiting.pop_if(|(_, earlier)| level(earlier) >= level(operator)) {
            right = join(ExprKind::Binary, left, earlier, right);
        }
        waiting.push((std::mem::replace(&mut right, operand), operator));
    }
    waiting.into_iter().rfold(right, |right, (left, operator)| join(ExprKind::Binary, left, operator, right))
}

fn postfix(primary: Rule<Expr>, assignment: &Rule<Expr>) -> Rule<Expr> {
    let list = assignment.clone().separated_by(symbol(","));
    let suffix = choice((
        any_of(&["("]).ignore_then(list.clone().collect()).then_ignore(symbol(")")).map(Suffix::Call),
        any_of(&["["]).ignore_then(list.at_least(1).collect()).then_ignore(symbol("]")).map(Suffix::Index),
        any_of(&[".", "->"]).then(ident()).map(|(operator, member)| Suffix::Member(operator, member)),
        any_of(&["++", "--"]).map(Suffix::Operator),
    ));
    let suffixes = suffix.map_with(|suffix, extra| (suffix, extra.span())).boxed().repeated();
    let apply = |operand: Expr, (suffix, end): (Suffix, Span)| {
        let span = operand.span.to(end);
        let kind = match suffix {
            Suffix::Call(arguments) => ExprKind::Call(operand, arguments),
            Suffix::Index(keys) => ExprKind::Index(operand, keys),
            Suffix::Member(operator, member) => ExprKind::Member(operator, operand, member),
            Suffix::Operator(operator) => ExprKind::Postfix(operator, operand),
        };
        node(kind, span)
    };
    primary.foldl(suffixes, apply).boxed()
}

fn primary(full: &Rule<Expr>, type_name: &Rule<Parameter>) -> Rule<Expr> {
    let type_name = type_name.clone().map(Box::new).boxed();
    let simple = select! {
        Token::Integer(value, int) => ExprKind::Integer(value, int),
        Token::Name(name) => ExprKind::Name(Scope::Global, name),
        Token::Aggregation(name) => ExprKind::Aggregation(name),
    };
    // Neighbouring strings are one, as in C.
    let strings = select! { Token::String(bytes) => bytes }.repeated().at_least(1).collect::<Vec<_>>();
    let scope = select! { Token::Symbol("self") => Scope::Thread, Token::Symbol("this") => Scope::Clause };
    let member_of = type_name.clone().then_ignore(symbol(",")).then(ident()).boxed();
    choice((
        simple.boxed(),
        scope.then_ignore(symbol("->")).then(ident()).map(|(scope, ident)| ExprKind::Name(scope, ident.name)).boxed(),
        strings.map(|strings| ExprKind::String(strings.concat().into())).boxed(),
        between("(", full.clone(), ")").map(|inner| *inner.kind).boxed(),
        symbol("sizeof").ignore_then(between("(", type_name.clone(), ")")).map(ExprKind::SizeofType).boxed(),
        (symbol("offsetof").ignore_then(between("(", member_of, ")")))
            .map(|(record, member)| ExprKind::Offsetof(record, member))
            .boxed(),
        (symbol("xlate").ignore_then(between("<", type_name, ">")).then(between("(", full.clone(), ")")))
            .map(|(output, input)| ExprKind::Xlate(output, input))
            .boxed(),
    ))
    .map_with(|kind, extra| node(kind, extra.span()))
    .labelled("an expression")
    .boxed()
}
