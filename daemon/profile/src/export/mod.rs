//! Formats that other tools read, made from tables.

mod folded;
mod optimizer;
mod page;
mod pprof;
mod tree;

pub use folded::{FlameOptions, flame_graph, folded};
pub use optimizer::{Execution, files};
pub use page::{lines_at_leaf, page, saved_view, served_view};
pub use pprof::{PprofOptions, pprof, pprof_message, pprof_messages, sample_types};
pub use tree::{Call, CallTree};
