//! The state that events add to.

use hashbrown::HashMap;

use super::held::Held;
use super::reports::Reports;
use crate::output::{Aggregation, Snapshot, Style, Symbols};

#[derive(Default)]
pub(super) struct Gathered {
    /// An aggregation's id is its index.
    pub aggregations: Vec<Aggregation>,
    pub symbols: Symbols,
    pub reports: Reports,
    pub speculations: HashMap<i64, Held>,
    /// The principal buffer of `bufpolicy=ring` and `fill`.
    pub buffer: Held,
    pub is_full: bool,
    /// The last records that were delivered, if they are kept to be written again.
    pub history: Held,
    /// The name of each thread that has made a record, or `None` if it had ended by then.
    pub threads: HashMap<(i32, i32), Option<String>>,
}

impl Gathered {
    pub fn snapshot<'a>(&'a self, style: &'a Style) -> Snapshot<'a> {
        Snapshot::new(&self.aggregations, &self.symbols, style)
    }
}
