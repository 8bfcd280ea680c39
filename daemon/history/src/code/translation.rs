//! Copies frames and stacks from one dictionary into another, each once.

use cgperf_profile::{Detail, SymbolsOnly};

use super::{Call, Code, CodeBuilder, File, Function, Source};
use crate::ids::{FileId, FrameId, Id, Memo, SourceId, StackId, TextId};

/// How much of a frame is copied. Frames that differ in nothing else become one.
#[derive(Clone)]
pub struct Shape {
    pub has_name: bool,
    pub has_path: bool,
    pub has_kind: bool,
    /// Its build id, and all else that is known of it.
    pub has_build: bool,
    pub symbols_only: SymbolsOnly,
}

impl Default for Shape {
    fn default() -> Self {
        Self {
            has_name: true,
            has_path: true,
            has_kind: true,
            has_build: true,
            symbols_only: SymbolsOnly::None,
        }
    }
}

/// What a file has become.
#[derive(Clone, Copy, Default)]
struct TranslatedFile {
    whole: FileId,
    shaped: FileId,
    is_symbols_only: bool,
}

/// It must be cleared when either dictionary is replaced.
#[derive(Default)]
pub struct Translation {
    pub shape: Shape,
    texts: Memo<TextId, TextId>,
    files: Memo<FileId, TranslatedFile>,
    frames: Memo<FrameId, Option<FrameId>>,
    stacks: Memo<StackId, StackId>,
    /// Kept for its memory.
    pending: Vec<StackId>,
}

impl Translation {
    pub fn new(shape: Shape) -> Self {
        Self { shape, ..Self::default() }
    }

    pub fn clear(&mut self) {
        self.texts.clear();
        self.files.clear();
        self.frames.clear();
        self.stacks.clear();
    }

    #[inline]
    fn text(&mut self, from: &Code, id: TextId, to: &mut CodeBuilder) -> TextId {
        self.texts.get(id).unwrap_or_else(|| self.texts.set(id, to.text(from.text(id))))
    }

    #[inline]
    fn file(&mut self, from: &Code, id: FileId, to: &mut CodeBuilder) -> TranslatedFile {
        self.files.get(id).unwrap_or_else(|| self.translate_file(from, id, to))
    }

    fn translate_file(&mut self, from: &Code, id: FileId, to: &mut CodeBuilder) -> TranslatedFile {
        let file = *from.file(id);
        let is_symbols_only = self.shape.symbols_only.covers_path(from.text(file.path));
        let whole = File {
            path: self.text(from, file.path, to),
            build_id: self.text(from, file.build_id, to),
            layout: file.layout,
            detail: match file.detail {
                Detail::Inlined if is_symbols_only => Detail::Symbols,
                detail => detail,
            },
        };
        let shaped = match self.shape {
            Shape { has_build: true, .. } => whole,
            Shape { has_path: true, .. } => File { build_id: Id::at(0), layout: None, ..whole },
            _ => File::default(),
        };
        let (whole, shaped) = (to.file(whole), to.file(shaped));
        self.files.set(id, TranslatedFile { whole, shaped, is_symbols_only })
    }

    /// Whether or not any frame refers to it.
    pub fn keep_file(&mut self, from: &Code, id: FileId, to: &mut CodeBuilder) {
        self.file(from, id, to);
    }

    pub fn source(&mut self, from: &Code, id: SourceId, to: &mut CodeBuilder) -> SourceId {
        if id == SourceId::default() {
            return id;
        }
        let source = from.sources[id.index()];
        let file = self.text(from, source.file, to);
        to.source(Source { file, ..source })
    }

    /// Whether the frame's file is to be without inlined calls and source lines.
    pub fn is_symbols_only(&mut self, from: &Code, id: FrameId, to: &mut CodeBuilder) -> bool {
        self.file(from, from.function(id).file, to).is_symbols_only
    }

    /// `None` for an inlined call that is to count as its caller.
    #[inline]
    pub fn frame(&mut self, from: &Code, id: FrameId, to: &mut CodeBuilder) -> Option<FrameId> {
        self.frames.get(id).unwrap_or_else(|| {
            let translated = self.translate_frame(from, from.function(id), to);
            self.frames.set(id, translated)
        })
    }

    #[inline]
    fn translate_frame(
        &mut self,
        from: &Code,
        function: &Function,
        to: &mut CodeBuilder,
    ) -> Option<FrameId> {
        let file = self.file(from, function.file, to);
        if file.is_symbols_only && function.inlined {
            return None;
        }
        let mut shaped = Function { file: file.shaped, hint: function.hint, ..Function::default() };
        if self.shape.has_name {
            shaped.name = self.text(from, function.name, to);
        }
        if self.shape.has_kind {
            shaped.kind = function.kind;
        }
        // One without a name may yet get one, for which it needs its file.
        if self.shape.has_name && (self.shape.has_build || function.offset != 0) {
            let source = self.source(from, function.source, to);
            shaped = Function { name: shaped.name, file: file.whole, source, ..*function };
        }
        Some(to.function(shaped))
    }

    #[inline]
    pub fn stack(&mut self, from: &Code, id: StackId, to: &mut CodeBuilder) -> StackId {
        let mut at = id;
        let mut translated = loop {
            match self.stacks.get(at) {
                Some(known) => break known,
                None if at == StackId::default() => break at,
                None => self.pending.push(at),
            }
            at = from.call(at).caller;
        };
        while let Some(stack) = self.pending.pop() {
            if let Some(frame) = self.frame(from, from.call(stack).frame, to) {
                translated = to.call(Call { caller: translated, frame });
            }
            self.stacks.set(stack, translated);
        }
        translated
    }
}
