//! Enables a script's clauses.

use super::draft::{Draft, unmatched};
use super::targets::to_probe;
use super::{Clause, Result, Script, Session, config, saving};
use crate::lang::{Diagnostic, Environment, Input};
use crate::tracer;

/// What a script added.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Added {
    /// The ids of its clauses.
    pub clauses: std::ops::Range<u32>,
    /// How many probes they matched, each counted once for each description.
    pub probes: usize,
    /// Whether a description has no probe yet, but may get one from a library or process that comes later.
    pub pending: bool,
}

/// What a line typed at a prompt turned out to be.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Entered {
    /// Clauses or declarations, which have been added.
    Script(Added),
    /// An expression. Once the session has started, its value arrives as a record.
    Expression,
    /// The name of an aggregation, without its `@`.
    Aggregation(String),
}

impl Session {
    /// Compiles a script and enables its clauses, before tracing starts or during it. Variables, types and aggregations
    /// carry over from earlier scripts.
    pub fn add(&mut self, script: &Script) -> Result<Added> {
        let draft = self.draft(script)?;
        self.enable(draft)
    }

    /// As [`add`](Self::add), but the text may also be an expression or the name of an aggregation.
    pub fn enter(&mut self, script: &Script) -> Result<Entered> {
        let mut draft = self.open(script)?;
        match self.parse(&mut draft, script, false, Environment::check_input)? {
            Input::Aggregation(id) => {
                Ok(Entered::Aggregation(self.declared.environment.aggregations()[id as usize].name.clone()))
            }
            Input::Program(program) => {
                self.generate(&mut draft, program)?;
                self.enable(draft).map(Entered::Script)
            }
            Input::Expression(program) => {
                self.generate(&mut draft, program)?;
                draft.clauses.iter_mut().for_each(|clause| clause.schema.is_expression = true);
                let added = self.enable(draft)?;
                added.clauses.for_each(|id| self.clauses[id as usize].is_deleted = true);
                Ok(Entered::Expression)
            }
        }
    }

    fn enable(&mut self, mut draft: Draft) -> Result<Added> {
        let added = self.hand_over(&mut draft).inspect_err(|_| self.restore_tracer())?;
        let declares = draft.declared.environment.name_count() > self.declared.environment.name_count();
        self.inputs.push(saving::Input { source: draft.source.clone(), clauses: added.clauses.clone(), declares });
        self.commit(draft);
        Ok(added)
    }

    /// Gives the helper a draft's settings, declarations and clauses. It enables either all of the clauses or none.
    fn hand_over(&mut self, draft: &mut Draft) -> Result<Added> {
        let for_tracer = |clause: &Clause| tracer::TracedClause {
            id: clause.id,
            descriptions: clause.descriptions.iter().map(to_probe).collect(),
            code: clause.code.clone(),
            floats: clause.floats,
            fetches: clause.fetches.clone(),
            is_optional: clause.is_optional,
            tool: clause.tool.clone(),
        };
        self.tracer.configure(config(&draft.options, self.targets.is_system_wide()))?;
        if !draft.declared.signatures.is_empty() {
            self.tracer.declare(draft.declared.signatures.clone())?;
        }
        let matches = self.tracer.enable(draft.clauses.iter().map(for_tracer).collect())?;

        let first = self.clauses.len() as u32;
        let mut added = Added { clauses: first..first + draft.clauses.len() as u32, probes: 0, pending: false };
        let mut errors = Vec::new();
        for found in matches {
            let clause = &mut draft.clauses[(found.clause - first) as usize];
            clause.probes += found.probes;
            added.probes += found.probes;
            let span = clause.descriptions[found.description].span;
            errors.extend(found.objection.map(|why| {
                let (cause, remedy) = why.split_once("; ").unwrap_or((&why, ""));
                Diagnostic::new("D_UNKNOWN", span, cause).help(remedy.to_owned())
            }));
            if clause.is_optional {
                continue;
            }
            added.pending |= found.probes == 0;
            clause.hint = clause.hint.take().or(found.hint.clone());
            if found.probes == 0 && !found.pending && !draft.options.zdefs {
                errors.push(unmatched(&clause.descriptions[found.description], found.hint));
            }
        }
        if errors.is_empty() { Ok(added) } else { Err(draft.error(errors)) }
    }
}
