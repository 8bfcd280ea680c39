//! The state directory.

pub mod state;
mod writer;

pub use writer::{Disk, Written, outcome};
