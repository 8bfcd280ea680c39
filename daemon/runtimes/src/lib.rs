//! What particular language runtimes need: how to tell them, and the names of the code they make.
//!
//! Each runtime has a module. Callers read the files and the memory.

pub mod cpython;
pub mod hotspot;
mod jit_names;

use cgperf_process::AddressSpace;
use cgperf_record::Hint;

pub use jit_names::JitFunctions;

/// One that compiles code as it runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runtime {
    Jvm,
    Node,
    DotNet,
}

impl Runtime {
    pub fn of_file(path: &str) -> Option<Self> {
        match path.rsplit('/').next()? {
            hotspot::LIBRARY => Some(Self::Jvm),
            "libcoreclr.so" => Some(Self::DotNet),
            "node" | "nodejs" => Some(Self::Node),
            name => name.starts_with("libnode.so").then_some(Self::Node),
        }
    }

    /// The one that would have made code in this process.
    pub fn with_jit_in(space: &AddressSpace) -> Option<Self> {
        space.code_files().iter().find_map(|file| Self::of_file(&file.path()))
    }

    /// How to make it name its code.
    pub fn hint(self) -> Hint {
        match self {
            Self::Jvm => Hint::JvmMap,
            Self::Node => Hint::NodeMap,
            Self::DotNet => Hint::DotNetMap,
        }
    }
}
