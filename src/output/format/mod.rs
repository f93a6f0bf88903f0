//! The formats other than DTrace's own, and the choice among them.
//!
//! All are fed the same records. What a format has no place for goes to standard error, and a script that it would
//! misrepresent is refused beforehand.

mod aside;
mod calls;
mod document;
mod encoding;
mod fit;
mod flame;
mod grid;
mod jfr;
pub(crate) mod json;
mod pprof;
mod prometheus;
mod slices;
pub(crate) mod spelling;
mod summary;
mod table;
pub mod terminal;
mod timeline;
mod top;
mod trace;

use std::path::Path;

pub use fit::Outline;
pub use grid::Look;
pub use prometheus::Metrics;
pub use table::Tables;
pub use top::Top;

use self::document::{Document, Kind};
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
    /// A JDK Flight Recorder file
    Jfr,
    /// A profile for pprof
    Pprof,
}

/// The endings of file names, and the formats that they stand for. The first that fits is taken.
const ENDINGS: [(&str, Format); 12] = [
    (".txt", Format::Text),
    (".table", Format::Table),
    (".trace.json", Format::Trace),
    (".trace", Format::Trace),
    (".json", Format::Json),
    (".jsonl", Format::Json),
    (".folded", Format::Folded),
    (".svg", Format::Flamegraph),
    (".prom", Format::Prometheus),
    (".jfr", Format::Jfr),
    (".pprof", Format::Pprof),
    (".pb.gz", Format::Pprof),
];

impl Format {
    /// The format that the end of a file's name stands for. The error lists the endings that are known.
    pub fn of_file(path: &Path) -> Result<Format, String> {
        let name = path.to_string_lossy().to_lowercase();
        ENDINGS.iter().find(|(ending, _)| name.ends_with(ending)).map(|&(_, format)| format).ok_or_else(|| {
            let endings = ENDINGS.map(|(ending, _)| ending).join(", ");
            format!("the name {} does not say which format to write; end it in one of {endings}", path.display())
        })
    }

    /// Whether the output is one whole, which nothing can be appended to.
    pub fn is_document(self) -> bool {
        !matches!(self, Format::Text | Format::Table | Format::Json)
    }

    /// Whether single firings have a place in the output.
    pub(crate) fn shows_records(self) -> bool {
        !matches!(self, Format::Folded | Format::Flamegraph | Format::Prometheus | Format::Pprof)
    }

    /// Whether a program reads the output, so that nothing else may be mixed into it.
    pub fn is_for_programs(self) -> bool {
        !matches!(self, Format::Text | Format::Table)
    }

    /// What writes this format to `out`.
    pub fn consumer(self, out: Output, outline: &Outline) -> Box<dyn Consumer> {
        match self {
            Format::Text => Box::new(Text::new(out)),
            Format::Table => Box::new(Tables::new(out)),
            Format::Json => Box::new(json::Json::new(out, outline)),
            Format::Folded => Box::new(Document::new(out, Kind::Folded, outline)),
            Format::Flamegraph => Box::new(Document::new(out, Kind::Flamegraph, outline)),
            Format::Prometheus => Box::new(Document::new(out, Kind::Prometheus, outline)),
            Format::Pprof => Box::new(Document::new(out, Kind::Pprof, outline)),
            Format::Trace => Box::new(trace::Trace::new(out)),
            Format::Jfr => Box::new(jfr::Jfr::new(out)),
        }
    }
}
