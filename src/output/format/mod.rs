//! The formats other than DTrace's own.

mod grid;
mod spelling;
mod summary;
mod table;
pub(crate) mod terminal;
mod top;

pub use grid::Look;
pub use table::Tables;
pub use top::Top;
