//! A dictionary of code: texts, files, source lines, frames and stacks, each found by its id.

mod builder;
mod measures;
mod stored;
mod translation;

pub use builder::CodeBuilder;
use cgperf_profile::{Detail, Dso, Frame, FrameKind, Hint, LinkLayout, SourceLine, Stack, Value};
pub use measures::{Measure, Measurer};
pub use stored::{CodeLengths, StoredCode};
pub use translation::{Shape, Translation};

use crate::ids::{FileId, FrameId, Id, SourceId, StackId, TextId};

/// Far more than any unwinder gives.
pub const MAX_DEPTH: usize = 1 << 14;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct File {
    pub path: TextId,
    pub build_id: TextId,
    pub layout: Option<LinkLayout>,
    pub detail: Detail,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Source {
    pub file: TextId,
    pub line: u32,
    pub function_line: u32,
}

/// A function, or for interpreted code a line in one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Function {
    pub name: TextId,
    pub file: FileId,
    pub source: SourceId,
    /// Only one that is named by its offset has one.
    pub offset: u64,
    pub kind: FrameKind,
    pub inlined: bool,
    pub hint: Option<Hint>,
}

/// A stack, as its innermost frame and the stack of that frame's caller.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Call {
    pub caller: StackId,
    pub frame: FrameId,
}

/// What a stack's root says of its samples. The numbers are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Mark {
    #[default]
    None = 0,
    Truncated = 1,
    /// The session had no room for the stack.
    Folded = 2,
    /// Counts that no sample carries.
    Unattributed = 3,
    /// Those that no thread has either.
    Ownerless = 4,
}

impl Mark {
    pub const ALL: [Self; 5] =
        [Self::None, Self::Truncated, Self::Folded, Self::Unattributed, Self::Ownerless];

    /// A stack's own mark is never [`Self::Ownerless`].
    pub fn in_thread(self, comm: &Value) -> Self {
        match comm {
            Value::Text(comm) if self == Self::Unattributed && **comm == *Frame::UNATTRIBUTED => {
                Self::Ownerless
            }
            _ => self,
        }
    }
}

impl Id for Mark {
    fn at(index: usize) -> Self {
        Self::ALL.get(index).copied().unwrap_or_default()
    }

    fn index(self) -> usize {
        self as usize
    }
}

#[derive(Clone, Copy, Default)]
struct StackFacts {
    depth: u16,
    mark: Mark,
}

/// Each table starts with its default item. Ids that are given to it must be its own.
pub struct Code {
    text: String,
    text_ends: Vec<usize>,
    pub files: Vec<File>,
    pub sources: Vec<Source>,
    pub frames: Vec<Function>,
    calls: Vec<Call>,
    facts: Vec<StackFacts>,
}

impl Default for Code {
    fn default() -> Self {
        Self {
            text: String::new(),
            text_ends: vec![0],
            files: vec![File::default()],
            sources: vec![Source::default()],
            frames: vec![Function::default()],
            calls: vec![Call::default()],
            facts: vec![StackFacts::default()],
        }
    }
}

impl Code {
    #[inline]
    pub fn text(&self, id: TextId) -> &str {
        let start = id.index().checked_sub(1).map_or(0, |before| self.text_ends[before]);
        &self.text[start..self.text_ends[id.index()]]
    }

    pub fn file(&self, id: FileId) -> &File {
        &self.files[id.index()]
    }

    #[inline]
    pub fn function(&self, id: FrameId) -> &Function {
        &self.frames[id.index()]
    }

    #[inline]
    pub fn call(&self, id: StackId) -> Call {
        self.calls[id.index()]
    }

    pub fn mark(&self, id: StackId) -> Mark {
        self.facts[id.index()].mark
    }

    pub fn depth(&self, id: StackId) -> usize {
        self.facts[id.index()].depth.into()
    }

    pub fn texts(&self) -> usize {
        self.text_ends.len()
    }

    pub fn stacks(&self) -> usize {
        self.calls.len()
    }

    /// Leaf first.
    #[inline]
    pub fn frames_of(&self, mut stack: StackId) -> impl Iterator<Item = FrameId> {
        std::iter::from_fn(move || {
            let call = (stack != StackId::default()).then(|| self.call(stack))?;
            stack = call.caller;
            Some(call.frame)
        })
    }

    pub fn push_text(&mut self, text: &str) -> TextId {
        self.text.push_str(text);
        self.text_ends.push(self.text.len());
        Id::at(self.text_ends.len() - 1)
    }

    /// `None` if the stack would be too deep.
    #[inline]
    pub fn push_call(&mut self, call: Call) -> Option<StackId> {
        let StackFacts { depth, mut mark } = self.facts[call.caller.index()];
        if usize::from(depth) >= MAX_DEPTH {
            return None;
        }
        if depth == 0 {
            mark = match self.text(self.file(self.function(call.frame).file).path) {
                Frame::TRUNCATED => Mark::Truncated,
                Value::OTHER => Mark::Folded,
                Frame::UNATTRIBUTED => Mark::Unattributed,
                _ => Mark::None,
            };
        }
        self.calls.push(call);
        self.facts.push(StackFacts { depth: depth + 1, mark });
        Some(Id::at(self.calls.len() - 1))
    }

    pub fn items(&self) -> usize {
        self.frames.len() + self.sources.len() + self.calls.len()
    }

    pub fn bytes(&self) -> usize {
        self.text.len()
            + size_of_val(&self.text_ends[..])
            + size_of_val(&self.files[..])
            + size_of_val(&self.sources[..])
            + size_of_val(&self.frames[..])
            + self.calls.len() * (size_of::<Call>() + size_of::<StackFacts>())
    }

    /// Whether debug information could tell more of its code than was stored.
    pub fn is_resolvable(&self, function: &Function) -> bool {
        function.kind == FrameKind::Native
            && !self.text(self.file(function.file).build_id).is_empty()
    }

    pub fn to_dso(&self, id: FileId) -> Dso {
        let File { path, build_id, layout, detail } = *self.file(id);
        let build_id = Some(self.text(build_id)).filter(|id| !id.is_empty());
        Dso { path: self.text(path).into(), build_id: build_id.map(Into::into), layout, detail }
    }

    pub fn to_source(&self, id: SourceId) -> Option<SourceLine> {
        let Source { file, line, function_line } = self.sources[id.index()];
        (id != SourceId::default()).then(|| SourceLine {
            file: self.text(file).into(),
            line,
            function_line,
        })
    }

    /// `dso` must be the function's file.
    pub fn to_frame(&self, function: &Function, dso: Dso) -> Frame {
        Frame::new(dso, function.offset, Some(self.text(function.name).into()), function.kind)
            .with_source(self.to_source(function.source), function.inlined)
            .with_hint(function.hint)
    }

    /// `frames` has those that were made before, by their ids.
    pub fn to_stack(&self, id: StackId, frames: &mut Vec<Option<std::sync::Arc<Frame>>>) -> Stack {
        frames.resize(self.frames.len(), None);
        let shared = |id: FrameId| {
            let function = self.function(id);
            let make = || self.to_frame(function, self.to_dso(function.file)).into();
            frames[id.index()].get_or_insert_with(make).clone()
        };
        Stack::new(&self.frames_of(id).map(shared).collect::<Vec<_>>())
    }

    /// Turns each stack's own weight into that of all stacks that run through it.
    pub fn add_callees(&self, weights: &mut [f32]) {
        for (index, call) in self.calls.iter().enumerate().take(weights.len()).skip(1).rev() {
            weights[call.caller.index()] += weights[index];
        }
    }

    /// The stack, or else the innermost of its callers, that weighs more than `threshold` with its
    /// callees.
    #[inline]
    pub fn heavy_part(&self, mut stack: StackId, weights: &[f32], threshold: f32) -> StackId {
        while stack != StackId::default() && weights[stack.index()] <= threshold {
            stack = self.call(stack).caller;
        }
        stack
    }
}
