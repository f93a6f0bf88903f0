//! Reads the C in which catalogue files and the `.rdtrace.probes` section write their types.

use std::collections::HashMap;

use super::check::Checker;
use super::context::Settings;
use super::environment::Environment;
use super::lex::lexeme::lexemes;
use super::lex::{Lexer, TypeNames};
use super::parse::Grammar;
use super::probe_type::{ProbeType, TypeForm};
use super::source::Source;

/// Turns the names of types into [`ProbeType`]s. It reads each spelling once.
#[derive(Default)]
pub struct TypeReader {
    environment: Environment,
    known: HashMap<String, ProbeType>,
}

/// In the name of a type, the only word that is no keyword or tag is a typedef name.
struct EveryName;

impl TypeNames for EveryName {
    fn is_type(&self, _: &str) -> bool {
        true
    }
}

impl TypeReader {
    /// Adds declarations that later types may refer to. Faulty ones are left out.
    pub fn declare(&mut self, text: &str) {
        let _ = self.environment.check(&Source::new("", text), &mut Settings::default());
        self.known.clear();
    }

    /// The type that `text` names. What has not been declared here is left for the script to define.
    pub fn read(&mut self, text: &str) -> ProbeType {
        if let Some(known) = self.known.get(text) {
            return known.clone();
        }
        let ty = self.parse(text).unwrap_or_else(|| match text.trim_end().ends_with('*') {
            true => TypeForm::Pointer(TypeForm::Void.into()).into(),
            false => TypeForm::Named(text.into()).into(),
        });
        self.known.insert(text.into(), ty.clone());
        ty
    }

    fn parse(&mut self, text: &str) -> Option<ProbeType> {
        let (source, grammar) = (Source::new("", text), Grammar::new());
        let mut settings = Settings { foreign_types: true, ..Settings::default() };
        let code = lexemes(source.bytes());
        let names: &dyn TypeNames = if text.contains('{') { &self.environment } else { &EveryName };
        let item = Lexer::new(source.bytes(), &code, &settings).statements(names);
        let written = item.parse(|tokens| grammar.type_name(tokens, &source)).ok()?;
        let ty = Checker::new(&mut self.environment, &source, &grammar, &mut settings).plain_type(&written).ok()?;
        Some(ProbeType::of(&self.environment.types, ty))
    }
}
