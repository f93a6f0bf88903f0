//! The clauses that a session holds.

use super::{Error, Result, Session};
use crate::events::{ClauseSchema, Recorded};
use crate::lang::tree::{self, AggregationId, Description, Statement};
use crate::vm;

/// A clause of a script that was added.
#[derive(Debug)]
pub struct Clause {
    /// Counts from 0 through the session. Clauses on one probe run in this order.
    pub id: u32,
    /// How many probes it matched when it was added.
    pub probes: usize,
    /// If a description had no probe when it was added: why, and what would match.
    pub hint: Option<String>,
    pub(super) schema: ClauseSchema,
    /// The aggregations that it adds to or acts on.
    pub(super) aggregations: Vec<AggregationId>,
    pub(super) code: vm::Bytecode,
    pub(super) descriptions: Vec<Description>,
    /// These four are as in [`tree::CheckedClause`].
    pub(super) floats: u16,
    pub(super) fetches: Vec<crate::lang::Fetch>,
    pub(super) is_optional: bool,
    pub(super) tool: Option<String>,
    pub(super) is_deleted: bool,
}

impl Clause {
    /// The clause as it was written.
    pub fn text(&self) -> String {
        self.schema.source.text(self.schema.span).into()
    }

    /// Its bytecode, one instruction to a line.
    pub fn bytecode(&self) -> String {
        self.code.to_string()
    }

    /// Whether it can print anything before tracing ends.
    pub fn prints_while_tracing(&self) -> bool {
        let prints = |recorded: &Recorded| !matches!(recorded.action, tree::Action::Exit(_));
        self.schema.layout.actions.iter().any(prints)
            && self.descriptions.iter().any(|it| !["END", "ERROR"].contains(&&*it.name))
    }
}

/// Every aggregation that these statements name.
pub(super) fn aggregations_in(statements: &[Statement]) -> Vec<AggregationId> {
    use tree::Action::{Clear, Denormalize, Normalize, Printa, Trunc};
    let named = |statement: &Statement| match statement {
        Statement::If { then, otherwise, .. } => [aggregations_in(then), aggregations_in(otherwise)].concat(),
        Statement::Action(Printa { aggregations, .. }) => aggregations.clone(),
        Statement::Aggregate { aggregation, .. }
        | Statement::Action(
            Clear(aggregation) | Denormalize(aggregation) | Trunc { aggregation, .. } | Normalize { aggregation, .. },
        ) => vec![*aggregation],
        _ => Vec::new(),
    };
    statements.iter().flat_map(named).collect()
}

impl Session {
    /// The clauses that are enabled.
    pub fn clauses(&self) -> impl Iterator<Item = &Clause> {
        self.clauses.iter().filter(|clause| !clause.is_deleted)
    }

    /// Disables a clause. What it has gathered stays.
    pub fn delete(&mut self, id: u32) -> Result<()> {
        self.delete_all(&[id])
    }

    /// Disables several clauses at one moment.
    pub fn delete_all(&mut self, ids: &[u32]) -> Result<()> {
        if let Some(id) = ids.iter().find(|&&id| self.clauses.get(id as usize).is_none_or(|clause| clause.is_deleted)) {
            return Err(Error::Input(format!("there is no clause {id}")));
        }
        self.tracer.disable(ids)?;
        ids.iter().for_each(|&id| self.clauses[id as usize].is_deleted = true);
        Ok(())
    }
}
