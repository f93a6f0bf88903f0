//! The order of the passes over one source: control lines, then declarations as they come, then clauses.

use bstr::ByteSlice;

use super::Input;
use super::ast;
use super::check::Checker;
use super::context::{Context, Settings};
use super::diagnostic::{Diagnostic, Diagnostics};
use super::environment::Environment;
use super::lex::lexeme::{Lexeme, lexemes};
use super::lex::{self, Kind, Lexer, Token};
use super::library::PRELUDES;
use super::limits::{MAX_ERRORS, MAX_SCRIPT_BYTES};
use super::namespaces::Namespace;
use super::parse::Grammar;
use super::pragma::{self, Pragmas};
use super::source::{Source, Span};
use super::tree::{Program, Scope};

/// A source cut into lexemes, with its control lines obeyed.
struct Scanned<'a> {
    source: &'a Source,
    code: Vec<(Lexeme, Span)>,
    comments: Vec<Span>,
    pragmas: Pragmas,
    errors: Vec<Diagnostic>,
    has_pragma: bool,
}

impl<'a> Scanned<'a> {
    fn new(source: &'a Source, context: &mut dyn Context) -> Scanned<'a> {
        let (code, comments, pragmas, errors) = Default::default();
        let mut it = Scanned { source, code, comments, pragmas, errors, has_pragma: false };
        if source.bytes().len() > MAX_SCRIPT_BYTES {
            let message = format!("the script is larger than the limit of {} MB", MAX_SCRIPT_BYTES >> 20);
            it.errors.push(Diagnostic::new("D_LIMIT", Span::default(), message).remedy("is this the right file?"));
            return it;
        }
        it.code = lexemes(source.bytes());
        for &(lexeme, span) in &it.code {
            match lexeme {
                _ if it.errors.len() >= MAX_ERRORS => break,
                Lexeme::Comment => it.comments.push(span),
                Lexeme::OpenComment => it
                    .errors
                    .push(Diagnostic::new("D_SYNTAX", span, "this comment has no end").remedy("close it with `*/`")),
                Lexeme::Directive => it.errors.extend(pragma::obey(source, span, context, &mut it.pragmas).err()),
                _ => {}
            }
            it.has_pragma |= lexeme == Lexeme::Directive;
        }
        it.code.retain(lex::is_code);
        it
    }

    fn lexer(&'a self, settings: &'a Settings) -> Lexer<'a> {
        Lexer::new(self.source.bytes(), &self.code, settings)
    }
}

impl Environment {
    /// Parses and checks a program.
    pub fn check(&mut self, source: &Source, context: &mut dyn Context) -> Result<Program, Diagnostics> {
        self.transaction(source, context, |environment, scanned, grammar, context| {
            let settings = context.settings();
            if scanned.code.is_empty() && scanned.errors.is_empty() && !settings.allow_empty {
                let remedy = "write a clause, such as `BEGIN { trace(\"hello\"); }`";
                return Err(vec![Diagnostic::new("D_EMPTY", Span::default(), "the script is empty").remedy(remedy)]);
            }
            environment.program(scanned, grammar, context)
        })
    }

    /// Parses and checks an expression or statements, or else a program.
    pub fn check_input(&mut self, source: &Source, context: &mut dyn Context) -> Result<Input, Diagnostics> {
        self.transaction(source, context, |environment, scanned, grammar, context| {
            let settings = context.settings();
            let mut lexer = scanned.lexer(&settings);
            let item = lexer.statements(environment);
            let syntax_errors = match item.parse(|tokens| grammar.statements(tokens, source)) {
                Ok(statements) if !statements.is_empty() && scanned.errors.is_empty() => {
                    environment.used_arguments.extend(lexer.macros.used);
                    let mut checker = Checker::new(environment, source, grammar, context);
                    let input = checker.until_widths_settle(|it| it.bare_statements(&statements));
                    return if checker.errors.is_empty() { Ok(input) } else { Err(checker.errors) };
                }
                Ok(_) => Vec::new(),
                Err(errors) => errors,
            };
            let declares =
                scanned.lexer(&settings).next_item(environment).is_some_and(|item| item.kind != Kind::Clause);
            let has_clause = scanned.code.iter().any(|(lexeme, _)| matches!(lexeme, Lexeme::Symbol("{" | ":" | ";")));
            let meant_a_program = declares || has_clause || scanned.has_pragma || syntax_errors.is_empty();
            let program = environment.program(scanned, grammar, context);
            program.map(Input::Program).map_err(|errors| if meant_a_program { errors } else { syntax_errors })
        })
    }

    /// Runs `work` on a copy, which is kept only if there is no error.
    fn transaction<T>(
        &mut self,
        source: &Source,
        context: &mut dyn Context,
        work: impl FnOnce(&mut Environment, &Scanned, &Grammar, &mut dyn Context) -> Result<T, Vec<Diagnostic>>,
    ) -> Result<T, Diagnostics> {
        let scanned = Scanned::new(source, context);
        let grammar = Grammar::new();
        let mut next = self.clone();
        next.types.set_strsize(context.settings().strsize);
        next.read_preludes(source.bytes(), &grammar, context.settings().strsize);
        let result = work(&mut next, &scanned, &grammar, context).map_err(|mut errors| {
            errors.sort_by_key(|error| error.span.start);
            errors.truncate(MAX_ERRORS);
            Diagnostics { source: source.clone(), errors }
        })?;
        *self = next;
        Ok(result)
    }

    /// Reads those preludes of the library that define a word of `text`.
    pub(super) fn read_preludes(&mut self, text: &[u8], grammar: &Grammar, strsize: u32) {
        for (index, (words, prelude)) in PRELUDES.into_iter().enumerate() {
            if !self.preludes_read[index] && words.iter().any(|word| text.contains_str(word)) {
                self.preludes_read[index] = true;
                self.read_preludes(prelude.as_bytes(), grammar, strsize);
                let source = Source::new("library", prelude);
                let settings = &mut Settings { strsize, ..Settings::default() };
                let (typedefs, tags) = (self.typedefs.clone(), self.tags.clone());
                let outer = std::mem::replace(&mut self.namespace, Namespace::LIBRARY);
                // A prelude fails only if an earlier input has taken one of its names. That input's meaning is then
                // kept.
                let _ = self.program(&Scanned::new(&source, settings), grammar, settings);
                self.namespace = outer;
                for (now, before) in [(&mut self.typedefs, typedefs), (&mut self.tags, tags)] {
                    now.values_mut().for_each(|named| named.predefined = true);
                    now.extend(before);
                }
            }
        }
    }

    fn program(
        &mut self,
        scanned: &Scanned,
        grammar: &Grammar,
        context: &mut dyn Context,
    ) -> Result<Program, Vec<Diagnostic>> {
        let settings = context.settings();
        let mut lexer = scanned.lexer(&settings);
        let outer = self.namespace;
        let open =
            |(start, name): &(u32, Option<String>)| (*start, name.as_ref().map_or(outer, |it| self.add_namespace(it)));
        let namespaces: Vec<_> = scanned.pragmas.namespaces.iter().map(open).collect();
        let namespace_at = |offset| {
            namespaces[..namespaces.partition_point(|(start, _)| *start < offset)].last().map_or(outer, |it| it.1)
        };
        let mut checker = Checker::new(self, scanned.source, grammar, context);
        let mut program = Program::default();
        let mut clauses = Vec::new();
        while checker.errors.len() < MAX_ERRORS
            && let Some(item) = lexer.next_item(checker.env)
        {
            checker.pack = item.tokens.first().and_then(|(_, span)| scanned.pragmas.pack_at(span.start));
            checker.env.namespace = item.tokens.first().map_or(outer, |(_, span)| namespace_at(span.start));
            let unquoted = lex::quoting::missing_quotes(&item, scanned.source);
            let redefinition = translator_without_input(&item, checker.env);
            match item.parse(|tokens| grammar.item(tokens, scanned.source)) {
                Ok(ast::Item::Clause(clause)) => clauses.push(clause),
                Ok(ast::Item::Declaration(declaration)) => checker.attempt(|it| it.declaration(&declaration)),
                Ok(ast::Item::Inline { declared, value }) => checker.attempt(|it| it.define_inline(&declared, value)),
                Ok(ast::Item::Translator { output, input, members }) => {
                    checker.attempt(|it| it.define_translator(&output, &input, members))
                }
                Ok(ast::Item::Provider { name, probes }) => {
                    program.providers.push(checker.provider(&name, &probes, &scanned.comments))
                }
                Err(_) if unquoted.is_some() => checker.errors.extend(unquoted),
                Err(errors) => checker.errors.extend(errors.into_iter().chain(redefinition)),
            }
        }
        // After a faulty declaration, the clauses that depend on it would give errors that only confuse.
        if checker.errors.is_empty() {
            program.clauses = checker.until_widths_settle(|checker| {
                let check = |clause: &ast::ParsedClause| {
                    checker.env.namespace = namespace_at(clause.span.start);
                    (checker.errors.len() < MAX_ERRORS).then(|| checker.clause(clause))
                };
                clauses.iter().map_while(check).collect()
            });
            checker.fix_recorded_widths();
        }
        for &pragma in &scanned.pragmas.optional {
            let next = program.clauses.partition_point(|clause| clause.span.start < pragma);
            program.clauses.get_mut(next).into_iter().for_each(|clause| clause.is_optional = true);
        }
        let mut errors = checker.errors;
        self.namespace = outer;
        let is_declared = |name: &str, span: &Span| {
            self.externals.contains(name)
                || self.symbols.contains_key(&(namespace_at(span.start), Scope::Global, name.into()))
                || self.symbol(Scope::Global, &name.into()).is_some()
        };
        let unused = scanned.pragmas.annotated.iter().filter(|(name, span)| !is_declared(name, span));
        errors.extend(unused.map(|(name, span)| {
            Diagnostic::new("D_PRAGMA_UNUSED", *span, format!("the pragma is about `{name}`, which is not declared"))
        }));
        errors.extend(scanned.errors.iter().cloned());
        self.used_arguments.extend(lexer.macros.used);
        if errors.is_empty() { Ok(program) } else { Err(errors) }
    }
}

/// `translator struct s {` lacks its input, but it also reads as a second definition of the structure. This gives that
/// error, which is the one that DTrace reports.
fn translator_without_input(item: &lex::Item, environment: &Environment) -> Option<Diagnostic> {
    let [
        (Token::Symbol("translator"), _),
        (Token::Symbol(keyword), _),
        (Token::Name(tag), span),
        (Token::Symbol("{"), _),
        ..,
    ] = &item.tokens[..]
    else {
        return None;
    };
    let name = format!("{keyword} {tag}");
    let error = Diagnostic::new("D_DECL_TYPERED", *span, format!("`{name}` is defined again"));
    environment
        .tags
        .contains_key(name.as_str())
        .then(|| error.remedy("a translator's `< input >` comes before its body"))
}
