//! Keeps `grammar/d.ebnf` true: the parser accepts its sentences, and of their mutations exactly those that it does.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use fastrand::Rng;

use crate::lang::lex::Token;
use crate::lang::parse::Grammar;
use crate::lang::source::{Source, Span};
use crate::lang::tree::Int;

const EBNF: &str = include_str!("../../../grammar/d.ebnf");

enum Term {
    /// A quoted symbol, or a token's name in capitals.
    Token(&'static str),
    Rule(&'static str),
    Sequence(Vec<Term>),
    Choice(Vec<Term>),
    Optional(Box<Term>),
    Repeated(Box<Term>),
}

struct Ebnf(BTreeMap<&'static str, Term>);

/// The words of a choice, up to and with the one that closes it. The file puts spaces around every word.
fn choice(words: &mut dyn Iterator<Item = &'static str>) -> Term {
    let mut alternatives = vec![Vec::new()];
    loop {
        let term = match words.next().expect("every rule ends") {
            ";" | ")" | "]" | "}" => return Term::Choice(alternatives.into_iter().map(Term::Sequence).collect()),
            "|" => {
                alternatives.push(Vec::new());
                continue;
            }
            "(" => choice(words),
            "[" => Term::Optional(Box::new(choice(words))),
            "{" => Term::Repeated(Box::new(choice(words))),
            word if word.starts_with(|c: char| c.is_ascii_lowercase()) => Term::Rule(word),
            word => Term::Token(word),
        };
        alternatives.last_mut().unwrap().push(term);
    }
}

type Memo = HashMap<(&'static str, usize), BTreeSet<usize>>;

impl Ebnf {
    fn read() -> Ebnf {
        let outside_comments = EBNF.split("(*").filter_map(|part| part.split_once("*)")).map(|(_, after)| after);
        let mut words = outside_comments.flat_map(str::split_whitespace);
        let mut rules = BTreeMap::new();
        while let Some(name) = words.next() {
            assert_eq!(words.next(), Some("="));
            rules.insert(name, choice(&mut words));
        }
        Ebnf(rules)
    }

    /// Past `fuel`, takes the first alternative and nothing optional, which the file orders so as to end.
    fn generate(&self, term: &Term, rng: &mut Rng, fuel: usize, out: &mut Vec<&'static str>) {
        let is_free = out.len() < fuel;
        match term {
            Term::Token(token) => out.push(token),
            Term::Rule(name) => self.generate(&self.0[name], rng, fuel, out),
            Term::Sequence(terms) => terms.iter().for_each(|term| self.generate(term, rng, fuel, out)),
            Term::Choice(terms) => {
                self.generate(&terms[if is_free { rng.usize(..terms.len()) } else { 0 }], rng, fuel, out)
            }
            Term::Optional(term) if is_free && rng.u8(..5) < 2 => self.generate(term, rng, fuel, out),
            Term::Optional(_) => {}
            Term::Repeated(term) => {
                // Each level of precedence repeats, so operators would crowd out everything else.
                let is_operator =
                    matches!(&**term, Term::Choice(c) if matches!(&c[..], [Term::Sequence(s)] if s.len() == 2));
                while out.len() < fuel && rng.u8(..if is_operator { 16 } else { 3 }) == 0 {
                    self.generate(term, rng, fuel, out);
                }
            }
        }
    }

    /// Every position at which `term` can end, starting at one of `starts`.
    fn ends(&self, term: &Term, words: &[&str], starts: BTreeSet<usize>, memo: &mut Memo) -> BTreeSet<usize> {
        if starts.is_empty() {
            return starts;
        }
        match term {
            Term::Token(token) => {
                starts.into_iter().filter(|at| words.get(*at) == Some(token)).map(|at| at + 1).collect()
            }
            Term::Rule(name) => {
                let from = |at: usize| {
                    if !memo.contains_key(&(*name, at)) {
                        let ends = self.ends(&self.0[name], words, [at].into(), memo);
                        memo.insert((name, at), ends);
                    }
                    memo[&(*name, at)].clone()
                };
                starts.into_iter().flat_map(from).collect()
            }
            Term::Sequence(terms) => terms.iter().fold(starts, |starts, term| self.ends(term, words, starts, memo)),
            Term::Choice(terms) => terms.iter().flat_map(|term| self.ends(term, words, starts.clone(), memo)).collect(),
            Term::Optional(term) => &self.ends(term, words, starts.clone(), memo) | &starts,
            Term::Repeated(once) => {
                &self.ends(term, words, self.ends(once, words, starts.clone(), memo), memo) | &starts
            }
        }
    }
}

fn token(word: &'static str) -> Token {
    match word {
        "NAME" => Token::Name("x".into()),
        "TYPE_NAME" => Token::TypeName("size_t".into()),
        "AGGREGATION" => Token::Aggregation("a".into()),
        "INTEGER" => Token::Integer(1, Int::I32),
        "STRING" => Token::String([b's'].into()),
        "DESCRIPTION" => Token::Description("BEGIN".into()),
        "PREDICATE_END" => Token::PredicateEnd,
        "BLOCK_END" => Token::BlockEnd,
        quoted => Token::Symbol(quoted.trim_matches('"')),
    }
}

/// Seeded sentences of `item`, as the words of the grammar.
pub fn sentences(count: usize) -> Vec<Vec<&'static str>> {
    let (ebnf, mut rng) = (Ebnf::read(), Rng::with_seed(7));
    let sentence = |_| {
        // A whole item seldom gets as far as the rarer statements.
        let (rule, before, after): (_, &[_], &[_]) = match rng.u8(..4) {
            0 => ("statement", &["DESCRIPTION", "\"{\""], &["\"}\""]),
            _ => ("item", &[], &[]),
        };
        let (mut words, fuel) = (before.to_vec(), rng.usize(4..30));
        ebnf.generate(&Term::Rule(rule), &mut rng, fuel, &mut words);
        words.extend(after);
        words
    };
    (0..count).map(sentence).collect()
}

#[test]
fn the_parser_and_the_grammar_accept_the_same() {
    let (ebnf, grammar, mut rng) = (Ebnf::read(), Grammar::new(), Rng::with_seed(8));
    let parses = |words: &[&'static str]| {
        let tokens = words.iter().enumerate().map(|(at, word)| (token(word), Span::new(at, at + 1)));
        grammar.item(tokens.collect(), &Source::new("", "")).is_ok()
    };
    let sentences = sentences(2500);
    let used: Vec<&str> = sentences.iter().flatten().copied().collect::<BTreeSet<_>>().into_iter().collect();
    let mut refused = 0;
    for mut words in sentences {
        assert!(parses(&words), "the parser refuses {}", words.join(" "));
        let (at, other) = (rng.usize(..words.len()), used[rng.usize(..used.len())]);
        match rng.u8(..3) {
            0 => words.insert(at, other),
            1 => words[at] = other,
            _ => drop(words.remove(at)),
        }
        let in_grammar = ebnf.ends(&Term::Rule("item"), &words, [0].into(), &mut Memo::new()).contains(&words.len());
        assert_eq!(parses(&words), in_grammar, "the parser (left) and the grammar differ on {}", words.join(" "));
        refused += usize::from(!in_grammar);
    }
    assert!((1000..2400).contains(&refused), "{refused} mutations were refused");
    let rules = &EBNF[EBNF.find("program =").unwrap()..];
    for quoted in rules.split_whitespace().filter(|word| word.starts_with('"')) {
        assert!(used.contains(&quoted), "no sentence has {quoted}");
    }
}
