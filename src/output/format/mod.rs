//! The formats other than DTrace's own, and the choice among them.
//!
//! All are fed the same records. What a format has no place for goes to standard error, and a script that it would
//! misrepresent is refused beforehand.

mod aside;
mod calls;
mod encoding;
mod fit;
mod flame;
mod grid;
mod json;
mod prometheus;
mod slices;
mod spelling;
mod summary;
mod table;
pub mod terminal;
mod top;
mod trace;

pub use fit::Outline;
pub use grid::Look;
pub use prometheus::Metrics;
pub use table::Tables;
pub use top::Top;

use super::{Consumer, Output, Text};

/// An output format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// DTrace's own output
    Text,
    /// Aggregations as aligned tables
    Table,
    /// A JSON object on each line
    Json,
    /// Folded stacks
    Folded,
    /// A flame graph in SVG
    Flamegraph,
    /// A timeline for Perfetto
    Trace,
    /// Prometheus's text exposition
    Prometheus,
}

impl Format {
    /// Whether the output is one whole, which nothing can be appended to.
    pub fn is_document(self) -> bool {
        !matches!(self, Format::Text | Format::Table | Format::Json)
    }

    /// Whether a program reads the output, so that nothing else may be mixed into it.
    pub fn is_for_programs(self) -> bool {
        !matches!(self, Format::Text | Format::Table)
    }

    /// What writes this format to `out`.
    ///
    /// # Panics
    ///
    /// For `Folded` and `Flamegraph`, if the script has not passed [`Outline::check`].
    pub fn consumer(self, out: Output, outline: &Outline) -> Box<dyn Consumer> {
        match self {
            Format::Text => Box::new(Text::new(out)),
            Format::Table => Box::new(Tables::new(out)),
            Format::Json => Box::new(json::Json::new(out)),
            Format::Folded | Format::Flamegraph => {
                let drawn = outline.drawn().expect("the script was checked");
                Box::new(flame::Flame::new(out, drawn.id, self == Format::Flamegraph))
            }
            Format::Trace => Box::new(trace::Trace::new(out)),
            Format::Prometheus => Box::new(prometheus::Prometheus::new(out)),
        }
    }
}
