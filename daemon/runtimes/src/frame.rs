//! A frame of the application itself.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock};

use cgperf_record::{Address, SourceLine};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Language {
    Python,
    Java,
    JavaScript,
    /// Code that a runtime made for its own use.
    Stub,
}

impl Language {
    const ALL: [Self; 4] = [Self::Python, Self::Java, Self::JavaScript, Self::Stub];

    /// What stands for the file of its code.
    pub fn dso(self) -> &'static str {
        match self {
            Self::Python => "[python]",
            Self::Java => "[java]",
            Self::JavaScript => "[javascript]",
            Self::Stub => "[stub]",
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct AppFrame {
    /// Stands for it in a call chain. It is even, equal for equal frames, and no process can have it.
    pub address: Address,
    pub language: Language,
    pub function: Arc<str>,
    pub source: Option<SourceLine>,
    /// It was inlined into the next frame.
    pub inlined: bool,
}

/// With a secret key, so that no process can give a frame another's address.
static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
const TAG_SHIFT: u32 = 61;
const TAG: u64 = 0b010;
const UNVERIFIED: &str = "[unknown]";

/// Text from a process. Control characters would break [`AppFrame::to_path`].
pub(crate) fn clean(text: &str) -> Arc<str> {
    text.replace(char::is_control, "\u{fffd}").into()
}

impl AppFrame {
    /// With its entries in a cache. Its texts are shared.
    pub(crate) const BYTES: usize = 160;

    /// The texts must be [`clean`].
    pub(crate) fn new(
        language: Language,
        function: Arc<str>,
        source: Option<SourceLine>,
        inlined: bool,
    ) -> Arc<Self> {
        let hash = HASHER.hash_one((language, &function, &source, inlined));
        let address = Address(TAG << TAG_SHIFT | (hash >> (64 - TAG_SHIFT)) & !1);
        Arc::new(Self { address, language, function, source, inlined })
    }

    /// There was a frame, and what described it has gone.
    pub fn unverified(language: Language) -> Arc<Self> {
        Self::new(language, UNVERIFIED.into(), None, false)
    }

    pub(crate) fn stub(name: &str) -> Arc<Self> {
        Self::new(Language::Stub, clean(name), None, false)
    }

    pub fn is_unverified(&self) -> bool {
        *self.function == *UNVERIFIED
    }

    pub fn is_address(word: u64) -> bool {
        word >> TAG_SHIFT == TAG
    }

    /// perf.data has no record for such a frame, so it is kept as the path of a mapping.
    pub fn to_path(&self) -> String {
        let mut path = format!("{} {}", self.language.dso(), self.function);
        if let Some(SourceLine { file, line, function_line }) = &self.source {
            path += &format!("\t{file}\t{line}\t{function_line}");
        }
        path + if self.inlined { "\tinlined" } else { "" }
    }

    pub fn from_path(path: &str) -> Option<Arc<Self>> {
        let (dso, rest) = path.split_once(' ')?;
        let language = Language::ALL.into_iter().find(|language| language.dso() == dso)?;
        let fields: Vec<_> = rest.splitn(5, '\t').collect();
        let source = match fields[..] {
            [_, file, line, function_line, ..] => Some(SourceLine {
                file: clean(file),
                line: line.parse().ok()?,
                function_line: function_line.parse().ok()?,
            }),
            _ => None,
        };
        Some(Self::new(language, clean(fields[0]), source, matches!(fields.len(), 2 | 5)))
    }
}
