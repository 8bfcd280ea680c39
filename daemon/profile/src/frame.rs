//! Stacks of named code addresses.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

use cgperf_record::{LinkLayout, SourceLine};
use foldhash::fast::FixedState;

use crate::Text;

/// An executable, a library, the kernel, or a kind of memory such as `[vdso]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Dso {
    pub path: Text,
    pub build_id: Option<Text>,
    /// Known where the file could be read.
    pub layout: Option<LinkLayout>,
}

impl Dso {
    pub fn file_name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Frame {
    /// First, so that unequal frames differ at once.
    hash: u64,
    pub dso: Dso,
    pub offset: u64,
    /// The function, or else `dso+0xoffset`.
    pub name: Text,
    pub kernel: bool,
    pub source: Option<SourceLine>,
    /// It was inlined into the next frame, which has the same address.
    pub inlined: bool,
}

impl Frame {
    pub fn new(dso: Dso, offset: u64, function: Option<Text>, kernel: bool) -> Self {
        let name = function.unwrap_or_else(|| format!("{}+{offset:#x}", dso.file_name()).into());
        Self {
            hash: FixedState::default().hash_one((&dso, offset, &name)),
            dso,
            offset,
            name,
            kernel,
            source: None,
            inlined: false,
        }
    }

    pub fn with_source(self, source: Option<SourceLine>, inlined: bool) -> Self {
        Self { source, inlined, ..self }
    }

    /// Stands where there is no code to name, as `[other]` does.
    pub fn placeholder(name: &str) -> Self {
        Self::new(
            Dso { path: name.into(), build_id: None, layout: None },
            0,
            Some(name.into()),
            false,
        )
    }

    fn is_named(&self) -> bool {
        !self.name.ends_with(&format!("+{:#x}", self.offset))
    }

    /// The same for every address in its function, where that is known.
    pub fn whole_function(&self) -> Self {
        let offset = if self.is_named() { 0 } else { self.offset };
        Self::new(
            Dso { layout: None, ..self.dso.clone() },
            offset,
            Some(self.name.clone()),
            self.kernel,
        )
    }

    /// `function (dso+0xoffset)`.
    pub fn place(&self) -> String {
        match self.is_named() && *self.name != *self.dso.path {
            true => format!("{} ({}+{:#x})", self.name, self.dso.file_name(), self.offset),
            false => self.name.to_string(),
        }
    }

    /// `file:line`, or else its place.
    pub fn line(&self) -> String {
        let source = self.source.as_ref().filter(|source| source.line > 0);
        source.map_or_else(|| self.place(), |source| format!("{}:{}", source.file, source.line))
    }

    pub(crate) fn bytes(&self) -> usize {
        size_of::<Self>()
            + 64
            + self.name.len()
            + self.dso.path.len()
            + self.source.as_ref().map_or(0, |source| source.file.len())
    }
}

impl Hash for Frame {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}

/// Leaf first. Cheap to clone, hash and compare.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stack {
    hash: u64,
    frames: Arc<[Arc<Frame>]>,
}

impl Stack {
    pub fn new(frames: &[Arc<Frame>]) -> Self {
        Self { hash: FixedState::default().hash_one(frames), frames: frames.into() }
    }

    pub fn placeholder(name: &str) -> Self {
        Self::new(&[Arc::new(Frame::placeholder(name))])
    }

    pub fn frames(&self) -> &[Arc<Frame>] {
        &self.frames
    }
}

impl Hash for Stack {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}
