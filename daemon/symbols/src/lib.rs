//! What each process had mapped at each moment, and names for addresses in those mappings.
//!
//! [`Processes`] is fed side-band records and never touches a file, so a collector can ask it.
//! [`Symbolizer`] reads files and may be slow. Profiled programs are untrusted: their files are
//! read, never mapped, and an address without a sure name gets none.

mod binary;
mod cache;
mod cfi;
mod confined;
mod debug_file;
mod demangle;
mod elf;
mod epilogue;
mod file_times;
mod files;
mod go;
mod history;
mod instructions;
mod jit;
mod jvm_options;
mod kallsyms;
mod kernel;
mod kernel_code;
mod lines;
mod plt;
mod processes;
pub mod procfs;
#[cfg(test)]
mod properties;
mod recorded;
mod runtime;
mod space;
mod symbolizer;
mod table;
#[cfg(test)]
mod tests;
mod text;
mod unwind;

pub use files::{Backing, FileIdentity};
pub use history::Span;
pub use jit::JitCode;
pub use kernel::KernelNames;
pub use kernel_code::{KernelCode, KernelFunction};
pub use lines::Call;
pub use processes::{Processes, Task, Thread};
pub use recorded::{FromThisHost, KERNEL_PATH, RecordedFiles};
pub use runtime::Runtime;
pub use space::{AddressSpace, Layer, Region};
pub use symbolizer::{CodeIdentity, CodeName, DebugServer, Settings, Symbolizer};
pub use unwind::{Architecture, Step, Steps, check_chain, uncopied_stack, unwind};
