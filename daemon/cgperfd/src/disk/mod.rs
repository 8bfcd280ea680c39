//! The state directory, which can fill up or freeze. Nothing that samples or answers waits long for it.

pub mod state;
mod writer;

pub use writer::{Disk, StateFile, Write};
