//! Facts about a file of code that both its reader and its consumers need.

use std::sync::Arc;

/// A GNU build id, in lower-case hex.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct BuildId(Arc<str>);

impl BuildId {
    pub fn new(bytes: &[u8]) -> Self {
        Self(hex::encode(bytes).into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        hex::decode(self.as_str()).unwrap_or_default()
    }

    /// perf.data holds 20 bytes of an id, and older files pad a shorter one with zeros.
    pub fn matches(&self, other: &Self) -> bool {
        let digits = |id: &Self| format!("{:0<40.40}", id.as_str());
        digits(self) == digits(other)
    }
}

/// Where the linker put a file's code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LinkLayout {
    /// Added to a file offset, with wraparound, it gives a link-time address.
    pub bias: u64,
    /// The page where the first executable segment starts.
    pub code_start: u64,
    /// Where the first segment of a position-independent file starts, and else 0.
    pub image_start: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SourceLine {
    pub file: Arc<str>,
    /// 0 where only the function is known.
    pub line: u32,
    pub function_line: u32,
}

/// How finely a file's code is named. The numbers are in stored histories.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Detail {
    /// Each function that the linker saw.
    #[default]
    Symbols = 0,
    /// Only those that the file exports, if any.
    Stripped = 1,
    /// Those that were inlined too.
    Inlined = 2,
}

impl Detail {
    pub fn from_number(number: u64) -> Self {
        [Self::Stripped, Self::Inlined]
            .into_iter()
            .find(|it| *it as u64 == number)
            .unwrap_or_default()
    }
}
