//! The state directory, which can fill up or freeze. Nothing that samples or answers waits long for it.

mod reader;
pub mod state;
mod writer;

pub use reader::Reader;
pub use writer::{Disk, StateFile, Write};
