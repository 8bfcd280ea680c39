//! The functions of Python, Java and JavaScript programs, from the memory of their runtimes.
//!
//! A runtime's file gives a [`Build`], which says where things are. Each process has a [`Walker`],
//! which answers a [`Question`] about one sample. Callers read the files and the memory.
//!
//! The process is untrusted, and has run on since the sample. So every read is bounded, and a frame
//! that cannot be verified is [`AppFrame::unverified`].

mod blocked;
mod cache;
pub mod cpython;
mod frame;
pub mod hotspot;
mod jit_names;
mod memory;
mod question;
pub mod v8;
mod walker;

use cgperf_process::AddressSpace;
use cgperf_record::Hint;

pub use blocked::BlockedThread;
pub use frame::{AppFrame, Language};
pub use jit_names::JitFunctions;
pub use memory::Memory;
pub use question::{Answer, Entry, NativeCode, NativeFrame, Next, Question};
pub use walker::{Build, Probe, Walker};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runtime {
    Python,
    Jvm,
    Node,
    DotNet,
    Ruby,
    Php,
}

/// Whether a file's name is `stem`, alone or followed by a version or an ending.
fn has_stem(name: &str, stem: &str) -> bool {
    let starts_suffix = |letter: char| letter.is_ascii_digit() || ".-".contains(letter);
    name.strip_prefix(stem).is_some_and(|rest| rest.is_empty() || rest.starts_with(starts_suffix))
}

impl Runtime {
    const FILES: [(&str, Self); 12] = [
        ("python", Self::Python),
        ("libpython", Self::Python),
        ("platform-python", Self::Python),
        ("libjvm", Self::Jvm),
        ("node", Self::Node),
        ("nodejs", Self::Node),
        ("libnode", Self::Node),
        ("libcoreclr", Self::DotNet),
        ("ruby", Self::Ruby),
        ("libruby", Self::Ruby),
        ("php", Self::Php),
        ("libphp", Self::Php),
    ];

    pub fn of_file(path: &str) -> Option<Self> {
        let name = path.rsplit('/').next()?;
        let runtime = Self::FILES.iter().find(|(stem, _)| has_stem(name, stem))?.1;
        // Many other programs start so, such as node-problem-detector.
        (!name.starts_with("node-")).then_some(runtime)
    }

    /// The starts of the symbols that its [`Build`] is made from. `None` for one without a walker.
    pub fn symbol_prefixes(self) -> Option<&'static [&'static str]> {
        match self {
            Self::Python => Some(cpython::SYMBOLS),
            Self::Jvm => Some(hotspot::SYMBOLS),
            Self::Node => Some(v8::SYMBOLS),
            Self::DotNet | Self::Ruby | Self::Php => None,
        }
    }

    /// The one that would have made code in this process.
    pub fn with_jit_in(space: &AddressSpace) -> Option<Self> {
        let files = space.code_files();
        let mut runtimes = files.iter().filter_map(|file| Self::of_file(&file.path()));
        runtimes.find(|runtime| matches!(runtime, Self::Jvm | Self::Node | Self::DotNet))
    }

    /// What to tell of its functions where they have no names.
    pub fn hint(self) -> Hint {
        match self {
            Self::Python => Hint::PythonMap,
            Self::Jvm => Hint::JvmMap,
            Self::Node => Hint::NodeMap,
            Self::DotNet => Hint::DotNetMap,
            Self::Ruby | Self::Php => Hint::RubyOrPhp,
        }
    }
}
