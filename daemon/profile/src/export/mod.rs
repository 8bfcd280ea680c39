//! Formats that other tools read, made from tables.

mod folded;
mod optimizer;
mod pprof;

pub use folded::{flame_graph, folded};
pub use optimizer::{Execution, files};
pub use pprof::{PprofOptions, pprof};
