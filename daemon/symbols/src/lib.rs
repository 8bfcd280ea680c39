//! One binary's symbols, source lines and unwind rules, and the store that holds them.
//!
//! A lookup goes through [`Tables`], which asks the [`Store`] and has its caller load what is not
//! there. Only [`Store::load`] touches a file, so the caller decides where that runs and how long
//! to wait. Binaries are untrusted: they are read, never mapped, and an address without a sure name
//! gets none.

mod binary;
mod cfi;
pub mod confined;
mod debug_file;
mod demangle;
mod elf;
mod epilogue;
mod exports;
mod function_code;
mod go;
mod instructions;
mod interrupts;
mod kallsyms;
mod lines;
mod load;
mod names;
mod packed_names;
mod pages;
mod past;
mod plt;
#[cfg(test)]
mod properties;
mod source;
mod steps;
mod store;
mod table;
mod tables;
#[cfg(test)]
mod tests;
mod text;
mod units;

pub use binary::{Segment, build_id_in_notes, has_build_id};
pub use cfi::{CfaRule, RegisterRule, Rules};
pub use confined::FileError;
pub use debug_file::Roots;
pub use demangle::{demangle, shorten};
pub use exports::{Export, Exports, load_bias};
pub use function_code::{FunctionCode, ProgramCode, find_program};
pub use interrupts::interrupt_code;
pub use kallsyms::KernelSymbols;
pub use lines::Call;
pub use load::{DebugServer, Download, Opener, needs_own_root};
pub use names::{CodeName, Variable};
pub use past::{PastCode, SearchRoot};
pub use source::{Contents, FileIdentity, LayerFile};
pub use steps::Step;
pub use store::{FileKey, Loaded, Need, Scope, Store};
pub use table::name_at;
pub use tables::{Answer, Shortfall, Tables};

/// Why a file has no such table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Missing {
    Absent,
    TooLarge,
}
