//! Says what scripts can produce, so that a format can refuse them before any process is touched.

use super::targets::Targets;
use super::{Clause, Options, Result, Script, Session};
use crate::output::format::Outline;

impl Session {
    /// The outline of these clauses, which must be of this session.
    pub fn outline<'a>(&self, clauses: impl IntoIterator<Item = &'a Clause>) -> Outline {
        let actions =
            clauses.into_iter().flat_map(|clause| &clause.schema.layout.actions).map(|recorded| &recorded.action);
        Outline::new(self.declared.environment.aggregations(), actions)
    }

    /// Compiles scripts as if these processes had been attached, checks the macro arguments, and keeps nothing. Gives the
    /// options after any pragma.
    pub fn preview<'a>(
        &mut self,
        pids: impl Iterator<Item = i32>,
        scripts: impl Iterator<Item = &'a Script>,
    ) -> Result<(Options, Outline)> {
        let mut targets = Targets::default();
        pids.for_each(|pid| targets.name(pid, None));
        let targets = std::mem::replace(&mut self.targets, targets);
        let kept = (self.options.clone(), self.declared.clone(), self.compiler.clone(), targets);
        let compile = |script| {
            let draft = self.draft(script)?;
            (self.options, self.declared, self.compiler) = (draft.options, draft.declared, draft.compiler);
            Ok(draft.clauses)
        };
        let clauses = scripts.map(compile).collect::<Result<Vec<_>>>();
        let clauses = clauses.and_then(|clauses| self.check_arguments().map(|()| clauses));
        let previewed = clauses.map(|clauses| (self.options.clone(), self.outline(clauses.iter().flatten())));
        (self.options, self.declared, self.compiler, self.targets) = kept;
        previewed
    }
}
