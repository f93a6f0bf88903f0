//! What a reader must know to make sense of events: the clauses that make records, and the probes that fire.

use hashbrown::HashMap;

use super::{ProbeInfo, RecordLayout};
use crate::lang::tree::Aggregator;
use crate::lang::{Source, Span};
use crate::vm::{Histogram, Record};

/// How to read the records of one clause.
#[derive(Clone, Debug)]
pub struct ClauseSchema {
    pub layout: RecordLayout,
    /// The bytes that a string has in this clause, with its NUL.
    pub strsize: u32,
    /// Whether the clause stands for an expression typed at a prompt, whose value is shown without a heading.
    pub is_expression: bool,
    pub source: Source,
    pub span: Span,
}

impl ClauseSchema {
    /// Where the clause starts, as `script:line`.
    pub fn location(&self) -> String {
        self.source.location(self.span)
    }
}

/// The clauses and probes that records refer to by id.
#[derive(Default)]
pub struct Schema {
    /// A clause's id is its index. A deleted clause stays, because its records may still be on their way.
    pub clauses: Vec<ClauseSchema>,
    pub probes: HashMap<u32, ProbeInfo>,
}

/// A record whose clause and probe are known. The clause's layout reads its data.
pub struct Decoded<'s, 'r> {
    pub record: Record<'r>,
    pub clause: &'s ClauseSchema,
    pub probe: &'s ProbeInfo,
}

impl Schema {
    /// Reads the header of a record. Gives `None` if the bytes are no record, or name an unknown clause or probe.
    #[inline(always)]
    pub fn decode<'r>(&self, bytes: &'r [u8]) -> Option<Decoded<'_, 'r>> {
        let record = Record::parse(bytes)?;
        let (clause, probe) = (self.clauses.get(record.clause as usize)?, self.probes.get(&record.probe)?);
        Some(Decoded { record, clause, probe })
    }
}

/// The buckets of an aggregating function, if it has any.
pub fn histogram(function: Aggregator) -> Option<Histogram> {
    match function {
        Aggregator::Quantize => Some(Histogram::Quantize),
        Aggregator::Lquantize { base, step, levels } => Some(Histogram::Lquantize { base, step, levels }),
        Aggregator::Llquantize { factor, low, high, steps } => Some(Histogram::Llquantize { factor, low, high, steps }),
        _ => None,
    }
}

/// The bucket number under which a histogram gathers the sum of its values. It is above every real bucket's.
pub const SUM_BUCKET: i32 = (1 << 23) - 1;
