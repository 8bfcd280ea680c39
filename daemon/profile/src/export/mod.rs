//! Formats that other tools read. Each takes a table with the key `stack`.

mod folded;
mod pprof;

pub use folded::{flame_graph, folded};
pub use pprof::{PprofOptions, pprof};
