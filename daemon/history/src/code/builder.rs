//! Adds to a dictionary what it does not have yet.

use std::hash::{BuildHasher, Hash};

use cgperf_profile::{Frame, SourceLine};
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

use super::{Call, Code, File, Function, Source};
use crate::Hasher;
use crate::ids::{FileId, FrameId, Id, Memo, SourceId, StackId, TextId};

const GUESSED_TEXTS: usize = 1 << 13;

#[derive(Default)]
pub struct CodeBuilder {
    code: Code,
    hasher: Hasher,
    texts: HashTable<TextId>,
    files: HashTable<FileId>,
    sources: HashTable<SourceId>,
    frames: HashTable<FrameId>,
    stacks: HashTable<StackId>,
    /// Guesses, which are checked. A large hash table scatters one service's names over all of
    /// memory, and these stay in the CPU's cache while that service is worked on.
    text_by_hash: Vec<TextId>,
    frame_by_name: Memo<TextId, FrameId>,
}

#[inline]
fn intern<I: Id, T: Hash + Eq + Default>(
    hasher: &Hasher,
    ids: &mut HashTable<I>,
    items: &mut Vec<T>,
    item: T,
) -> I {
    if item == T::default() {
        return I::default();
    }
    let is_same = |id: &I| items[id.index()] == item;
    match ids.entry(hasher.hash_one(&item), is_same, |id| hasher.hash_one(&items[id.index()])) {
        Entry::Occupied(known) => *known.get(),
        Entry::Vacant(place) => {
            items.push(item);
            *place.insert(I::at(items.len() - 1)).get()
        }
    }
}

impl CodeBuilder {
    pub fn code(&self) -> &Code {
        &self.code
    }

    /// Growing tables hold more than they use.
    pub fn bytes(&self) -> usize {
        let ids = self.texts.capacity() + self.frames.capacity() + self.stacks.capacity();
        self.code.bytes() / 4 * 5 + 6 * ids + 8 * self.code.texts()
    }

    #[inline]
    pub fn text(&mut self, text: &str) -> TextId {
        if text.is_empty() {
            return TextId::default();
        }
        let Self { code, hasher, texts, text_by_hash, .. } = self;
        let (hash, is_same) = (hasher.hash_one(text), |id: &TextId| code.text(*id) == text);
        text_by_hash.resize(GUESSED_TEXTS, TextId::default());
        let guess = &mut text_by_hash[hash as usize % GUESSED_TEXTS];
        if !is_same(guess) {
            *guess = match texts.entry(hash, is_same, |id| hasher.hash_one(code.text(*id))) {
                Entry::Occupied(known) => *known.get(),
                Entry::Vacant(place) => *place.insert(code.push_text(text)).get(),
            };
        }
        *guess
    }

    pub fn file(&mut self, file: File) -> FileId {
        intern(&self.hasher, &mut self.files, &mut self.code.files, file)
    }

    pub fn source(&mut self, source: Source) -> SourceId {
        intern(&self.hasher, &mut self.sources, &mut self.code.sources, source)
    }

    #[inline]
    pub fn function(&mut self, function: Function) -> FrameId {
        let guess = self.frame_by_name.get(function.name);
        guess.filter(|&id| *self.code.function(id) == function).unwrap_or_else(|| {
            let id = intern(&self.hasher, &mut self.frames, &mut self.code.frames, function);
            self.frame_by_name.set(function.name, id)
        })
    }

    /// A stack that is as deep as one may be stays as it is.
    #[inline]
    pub fn call(&mut self, call: Call) -> StackId {
        let Self { code, hasher, stacks, .. } = self;
        let is_same = |id: &StackId| code.call(*id) == call;
        match stacks.entry(hasher.hash_one(call), is_same, |id| hasher.hash_one(code.call(*id))) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(place) => {
                code.push_call(call).map_or(call.caller, |id| *place.insert(id).get())
            }
        }
    }

    pub fn source_line(&mut self, source: Option<&SourceLine>) -> SourceId {
        let Some(SourceLine { file, line, function_line }) = source else {
            return SourceId::default();
        };
        let file = self.text(file);
        self.source(Source { file, line: *line, function_line: *function_line })
    }

    pub fn frame(&mut self, frame: &Frame) -> FrameId {
        let file = File {
            path: self.text(&frame.dso.path),
            build_id: self.text(frame.dso.build_id.as_deref().unwrap_or_default()),
            layout: frame.dso.layout,
            detail: frame.dso.detail,
        };
        let function = Function {
            name: self.text(&frame.name),
            file: self.file(file),
            source: self.source_line(frame.source.as_ref()),
            offset: frame.offset,
            kind: frame.kind,
            inlined: frame.inlined,
            hint: frame.hint,
        };
        self.function(function)
    }
}
