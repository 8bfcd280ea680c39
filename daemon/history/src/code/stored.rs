//! What has been added to a dictionary, as a message.

use cgperf_profile::{Detail, FrameKind, Hint, LinkLayout};
use prost::Message;

use super::{Call, Code, File, Function, Source};
use crate::ids::{Id, TextId};
use crate::packed::{Packed, differences, pack, running_sums, unless_zero, unpack};
use crate::rows::MAX_ROWS;

/// Bounds what a damaged file can make a reader hold. Files of format 1 can come close.
const MAX_ITEMS: usize = 1 << 25;

/// How far each table went at some moment.
#[derive(Clone, Copy)]
pub struct CodeLengths {
    texts: usize,
    files: usize,
    sources: usize,
    frames: usize,
    stacks: usize,
}

impl Default for CodeLengths {
    fn default() -> Self {
        Self { texts: 1, files: 1, sources: 1, frames: 1, stacks: 1 }
    }
}

/// Lists of frames and stacks have a number for each, or none if all would be 0.
#[derive(Clone, Message)]
pub struct StoredCode {
    /// All texts, end to end.
    #[prost(string, tag = "1")]
    text: String,
    #[prost(bytes = "vec", tag = "2")]
    text_lengths: Packed,
    #[prost(message, repeated, tag = "3")]
    files: Vec<StoredFile>,
    /// Three each: the text of the file, the line, and the line where its function starts.
    #[prost(uint64, repeated, tag = "4")]
    sources: Vec<u64>,
    #[prost(uint64, tag = "5")]
    frames: u64,
    /// These two are differences from the frame before.
    #[prost(bytes = "vec", tag = "6")]
    frame_names: Packed,
    #[prost(bytes = "vec", tag = "7")]
    frame_files: Packed,
    #[prost(bytes = "vec", tag = "8")]
    frame_sources: Packed,
    #[prost(bytes = "vec", tag = "9")]
    frame_offsets: Packed,
    /// The number of a `FrameKind`.
    #[prost(bytes = "vec", tag = "10")]
    frame_kinds: Packed,
    #[prost(bytes = "vec", tag = "11")]
    frames_inlined: Packed,
    /// The number of a `Hint`.
    #[prost(bytes = "vec", tag = "12")]
    frame_hints: Packed,
    /// How many stacks ago its caller's was.
    #[prost(bytes = "vec", tag = "13")]
    stack_callers: Packed,
    /// As differences from the stack before.
    #[prost(bytes = "vec", tag = "14")]
    stack_frames: Packed,
}

#[derive(Clone, Message)]
struct StoredFile {
    /// These two are texts.
    #[prost(uint64, tag = "1")]
    path: u64,
    #[prost(uint64, tag = "2")]
    build_id: u64,
    /// The number of a `Detail`.
    #[prost(uint64, tag = "3")]
    detail: u64,
    /// The fields of its `LinkLayout`, if that is known.
    #[prost(uint64, repeated, tag = "4")]
    layout: Vec<u64>,
}

impl StoredCode {
    /// Leaves all but the stacks.
    pub fn split_off_stacks(&mut self) -> Self {
        Self {
            stack_callers: std::mem::take(&mut self.stack_callers),
            stack_frames: std::mem::take(&mut self.stack_frames),
            ..Self::default()
        }
    }
}

impl Code {
    pub fn lengths(&self) -> CodeLengths {
        CodeLengths {
            texts: self.texts(),
            files: self.files.len(),
            sources: self.sources.len(),
            frames: self.frames.len(),
            stacks: self.stacks(),
        }
    }

    pub fn stored_since(&self, before: CodeLengths) -> StoredCode {
        let ends = &self.text_ends[before.texts - 1..];
        let file = |file: &File| StoredFile {
            path: file.path.number(),
            build_id: file.build_id.number(),
            detail: file.detail as u64,
            layout: (file.layout.iter())
                .flat_map(|it| [it.bias, it.code_start, it.image_start])
                .collect(),
        };
        let source = |it: &Source| [it.file.number(), it.line.into(), it.function_line.into()];
        let frames = || self.frames[before.frames..].iter();
        let calls = || (before.stacks..).zip(&self.calls[before.stacks..]);
        StoredCode {
            text: self.text[ends[0]..].to_owned(),
            text_lengths: pack(ends.windows(2).map(|pair| (pair[1] - pair[0]) as u64)),
            files: self.files[before.files..].iter().map(file).collect(),
            sources: self.sources[before.sources..].iter().flat_map(source).collect(),
            frames: frames().len() as u64,
            frame_names: differences(frames().map(|it| it.name.number())),
            frame_files: differences(frames().map(|it| it.file.number())),
            frame_sources: unless_zero(frames().map(|it| it.source.number())),
            frame_offsets: unless_zero(frames().map(|it| it.offset)),
            frame_kinds: unless_zero(frames().map(|it| it.kind as u64)),
            frames_inlined: unless_zero(frames().map(|it| it.inlined.into())),
            frame_hints: unless_zero(frames().map(|it| it.hint.map_or(0, |hint| hint as u64))),
            stack_callers: pack(calls().map(|(index, it)| (index - it.caller.index()) as u64)),
            stack_frames: differences(calls().map(|(_, it)| it.frame.number())),
        }
    }

    fn text_id(&self, number: u64) -> Option<TextId> {
        Id::checked(number, self.texts())
    }

    fn extend_texts(&mut self, stored: &mut StoredCode) -> Option<()> {
        let mut end = self.text.len();
        if self.text.is_empty() {
            self.text = std::mem::take(&mut stored.text);
        } else {
            self.text.push_str(&stored.text);
        }
        self.text_ends.reserve(stored.text_lengths.len());
        for length in unpack(&stored.text_lengths) {
            end =
                end.checked_add(length as usize).filter(|&end| self.text.is_char_boundary(end))?;
            self.text_ends.push(end);
        }
        (end == self.text.len()).then_some(())
    }

    fn extend_frames(&mut self, stored: &StoredCode) -> Option<()> {
        let count = usize::try_from(stored.frames).ok().filter(|&count| count <= MAX_ROWS)?;
        let (texts, files, sources) = (self.texts(), self.files.len(), self.sources.len());
        let first = self.frames.len();
        self.frames.resize(first + count, Function::default());
        let frames = &mut self.frames[first..];
        for (frame, name) in frames.iter_mut().zip(running_sums(&stored.frame_names)) {
            frame.name = Id::checked(name, texts)?;
        }
        for (frame, file) in frames.iter_mut().zip(running_sums(&stored.frame_files)) {
            frame.file = Id::checked(file, files)?;
        }
        for (frame, source) in frames.iter_mut().zip(unpack(&stored.frame_sources)) {
            frame.source = Id::checked(source, sources)?;
        }
        for (frame, offset) in frames.iter_mut().zip(unpack(&stored.frame_offsets)) {
            frame.offset = offset;
        }
        for (frame, kind) in frames.iter_mut().zip(unpack(&stored.frame_kinds)) {
            frame.kind = FrameKind::from_number(kind);
        }
        for (frame, inlined) in frames.iter_mut().zip(unpack(&stored.frames_inlined)) {
            frame.inlined = inlined != 0;
        }
        for (frame, hint) in frames.iter_mut().zip(unpack(&stored.frame_hints)) {
            frame.hint = if hint == 0 { None } else { Hint::from_number(hint) };
        }
        Some(())
    }

    /// `None` if the message contradicts itself. The dictionary is then of no further use.
    pub fn extend(&mut self, mut stored: StoredCode) -> Option<()> {
        self.extend_texts(&mut stored)?;
        for file in &stored.files {
            let layout = match file.layout[..] {
                [bias, code_start, image_start] => {
                    Some(LinkLayout { bias, code_start, image_start })
                }
                _ => None,
            };
            self.files.push(File {
                path: self.text_id(file.path)?,
                build_id: self.text_id(file.build_id)?,
                layout,
                detail: Detail::from_number(file.detail),
            });
        }
        for &[file, line, function_line] in stored.sources.as_chunks().0 {
            let (line, function_line) = (line as u32, function_line as u32);
            self.sources.push(Source { file: self.text_id(file)?, line, function_line });
        }
        self.extend_frames(&stored)?;
        self.calls.reserve(stored.stack_callers.len());
        self.facts.reserve(stored.stack_callers.len());
        for (distance, frame) in
            unpack(&stored.stack_callers).zip(running_sums(&stored.stack_frames))
        {
            self.push_stored_call(distance, frame)?;
        }
        (self.items() <= MAX_ITEMS).then_some(())
    }

    /// Its caller's stack was `distance` stacks ago.
    #[inline]
    pub fn push_stored_call(&mut self, distance: u64, frame: u64) -> Option<()> {
        let caller = Id::checked((self.stacks() as u64).checked_sub(distance)?, self.stacks())?;
        self.push_call(Call { caller, frame: Id::checked(frame, self.frames.len())? }).map(drop)
    }
}
