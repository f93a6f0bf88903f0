//! C's declarations and type names, with D's tuples. Which specifiers go together is left to the checker.

use chumsky::prelude::*;

use super::{Rule, any_of, between, ident, symbol};
use crate::lang::ast::{
    Attribute, Declaration, Declarator, Derivation, Expr, Ident, Parameter, Parameters, Specifier, Specifiers,
};
use crate::lang::lex::{QUALIFIERS, STORAGE_CLASSES, TYPE_WORDS, Token};

pub struct Types {
    pub declaration: Rule<Declaration>,
    /// A type and perhaps a name.
    pub parameter: Rule<Parameter>,
    pub parameters: Rule<Parameters>,
    /// A type with no name.
    pub type_name: Rule<Parameter>,
}

/// A token that starts a type name and no expression.
pub fn type_start() -> Rule<()> {
    let is_start = |word: &str| {
        TYPE_WORDS.contains(&word) || QUALIFIERS.contains(&word) || matches!(word, "struct" | "union" | "enum")
    };
    select! { Token::TypeName(_) => (), Token::Symbol(word) if is_start(word) => () }.labelled("a type").boxed()
}

impl Types {
    pub fn new(expr: &Rule<Expr>) -> Types {
        let specifiers = recursive(|specifiers| {
            let specifiers = specifiers.boxed();
            let declarator = declarator(expr, &parameters(&parameter(expr, &specifiers)), true);
            let width = any_of(&[":"]).ignore_then(expr.clone()).or_not();
            specifier_list(expr, declaration(expr, &specifiers, declarator.then(width).boxed()))
        })
        .boxed();
        let parameter = parameter(expr, &specifiers);
        let parameters = parameters(&parameter);
        let named = declarator(expr, &parameters, true).map(|declarator| (declarator, None)).boxed();
        let type_name = typed(&specifiers, declarator(expr, &parameters, false));
        Types {
            declaration: declaration(expr, &specifiers, named),
            type_name: type_start().rewind().ignore_then(type_name).boxed(),
            parameter,
            parameters,
        }
    }
}

fn attribute(expr: &Rule<Expr>) -> Rule<Attribute> {
    let aligned = any_of(&["aligned"]).ignore_then(between("(", expr.clone(), ")"));
    any_of(&["packed"]).to(Attribute::Packed).or(aligned.map(Attribute::Aligned)).boxed()
}

fn declaration(
    expr: &Rule<Expr>,
    specifiers: &Rule<Specifiers>,
    declarator: Rule<(Declarator, Option<Expr>)>,
) -> Rule<Declaration> {
    let declarator = (declarator.then(attribute(expr).repeated().collect()))
        .map(|((declarator, width), attributes)| (Declarator { attributes, ..declarator }, width))
        .boxed();
    (specifiers.clone().then(declarator.separated_by(symbol(",")).at_least(1).collect()))
        .then_ignore(symbol(";"))
        .map(|(specifiers, declarators)| Declaration { specifiers, declarators })
        .boxed()
}

fn specifier_list(expr: &Rule<Expr>, member: Rule<Declaration>) -> Rule<Specifiers> {
    /// A tag, a body or both.
    fn tagged<T: Clone + 'static>(inside: Rule<T>) -> Rule<(Option<Ident>, Option<T>)> {
        let body = between("{", inside, "}");
        let named = ident().map(Some).then(body.clone().map(Some).or(any_of(&["{"]).not().to(None)));
        named.or(body.map(|body| (None, Some(body)))).boxed()
    }
    let many = |rule: Rule<Specifier>| rule.repeated().collect::<Vec<_>>().boxed();
    let attribute = attribute(expr).map(Specifier::Attribute).boxed();
    // An attribute before the tag means what it would after the body.
    let leading = many(attribute.clone());
    let members = member.repeated().at_least(1).collect().boxed();
    let record = (any_of(&["struct", "union"]).then(leading.clone()).then(tagged(members)))
        .map(|((keyword, leading), (tag, members))| [vec![Specifier::Record(keyword, tag, members)], leading]);
    let enumerator = ident().then(symbol("=").ignore_then(expr.clone()).or_not());
    let enumerators = enumerator.separated_by(symbol(",")).at_least(1).allow_trailing().collect().boxed();
    let enumeration = (any_of(&["enum"]).ignore_then(leading).then(tagged(enumerators)))
        .map(|(leading, (tag, list))| [vec![Specifier::Enum(tag, list)], leading]);

    let modifier = any_of(&STORAGE_CLASSES).or(any_of(&QUALIFIERS)).map(Specifier::Word).or(attribute).boxed();
    let single = any_of(&TYPE_WORDS).map(Specifier::Word).or(modifier.clone()).map(|it| [vec![it], Vec::new()]);
    let basic = choice((single.boxed(), record.boxed(), enumeration.boxed())).repeated().collect::<Vec<_>>();
    let named = select! { Token::TypeName(name) = extra => Specifier::Named(Ident { name, span: extra.span() }) };
    // Once there is a type, a typedef's name is the name being declared.
    let rest = choice((
        named.then(many(modifier.clone())).map(|(first, rest)| [vec![first], rest].concat()),
        basic.map(|parts| parts.into_iter().flatten().flatten().collect()),
    ));
    let start = type_start().or(any_of(&STORAGE_CLASSES).or(any_of(&["packed", "aligned"])).ignored());
    (start.rewind().ignore_then(many(modifier)).then(rest))
        .map_with(|(mut list, rest), extra| {
            list.extend(rest);
            Specifiers { list, span: extra.span() }
        })
        .boxed()
}

fn typed(specifiers: &Rule<Specifiers>, declarator: Rule<Declarator>) -> Rule<Parameter> {
    (specifiers.clone().then(declarator))
        .map_with(|(specifiers, declarator), extra| Parameter { specifiers, declarator, span: extra.span() })
        .boxed()
}

fn parameter(expr: &Rule<Expr>, specifiers: &Rule<Specifiers>) -> Rule<Parameter> {
    recursive(|parameter| typed(specifiers, declarator(expr, &parameters(&parameter.boxed()), true))).boxed()
}

fn parameters(parameter: &Rule<Parameter>) -> Rule<Parameters> {
    let dots = any_of(&["..."]).map_with(|_, extra| extra.span());
    let list = parameter.clone().separated_by(symbol(",")).at_least(1).collect();
    (list.then(symbol(",").ignore_then(dots.clone()).or_not()))
        .or(dots.map(|span| (Vec::new(), Some(span))))
        .map(|(list, variadic)| Parameters { list, variadic })
        .boxed()
}

fn declarator(expr: &Rule<Expr>, parameters: &Rule<Parameters>, may_have_name: bool) -> Rule<Declarator> {
    // `self` and `this` start both a parameter and an expression.
    let tuple_follows = any_of(&["self", "this"]).then(any_of(&["->"])).not();
    let subscript = choice((
        tuple_follows.ignore_then(parameters.clone()).map(Derivation::Tuple),
        expr.clone().or_not().map(Derivation::Array),
    ));
    let signature = parameters.clone().or_not().map(|list| Derivation::Function(list.unwrap_or_default()));
    let suffix = choice((
        any_of(&["["]).ignore_then(subscript).then_ignore(symbol("]")),
        any_of(&["("]).ignore_then(signature).then_ignore(symbol(")")),
    ))
    .boxed();
    recursive(|declarator| {
        let pointers = any_of(&["*"]).then(any_of(&QUALIFIERS).repeated()).repeated().count();
        let name = select! {
            Token::Name(name) | Token::TypeName(name) = extra if may_have_name => Ident { name, span: extra.span() }
        };
        let inner_follows = select! { Token::Symbol("*" | "(") | Token::Name(_) => () }.rewind();
        let nested = any_of(&["("]).then(inner_follows).ignore_then(declarator).then_ignore(symbol(")"));
        let core = name.map(|name| Declarator { name: Some(name), ..Declarator::default() }).or(nested);
        pointers.then(core.or_not()).then(suffix.repeated().collect::<Vec<_>>()).map(|((pointers, core), suffixes)| {
            let core: Declarator = core.unwrap_or_default();
            let outer = std::iter::repeat_n(Derivation::Pointer, pointers).chain(suffixes.into_iter().rev());
            Declarator { derivations: outer.chain(core.derivations).collect(), ..core }
        })
    })
    .boxed()
}
