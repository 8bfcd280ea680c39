//! What each process had mapped at each moment, and names for addresses in those mappings.
//!
//! [`Processes`] is fed side-band records and never touches a file, so a collector can ask it.
//! [`Symbolizer`] reads files and may be slow. Profiled programs are untrusted: their files are
//! read, never mapped, and an address without a sure name gets none.

mod demangle;
mod elf;
mod files;
mod go;
mod history;
mod kallsyms;
mod processes;
pub mod procfs;
#[cfg(test)]
mod properties;
mod recorded;
mod space;
mod symbolizer;
mod table;

pub use files::{Backing, FileIdentity};
pub use history::Span;
pub use processes::{Processes, Task, Thread};
pub use recorded::{KERNEL_PATH, RecordedFiles};
pub use space::{AddressSpace, Layer, Region};
pub use symbolizer::{CodeIdentity, CodeName, Symbolizer};
