//! Reads a code object, if it is still the one that was sampled.

use std::sync::Arc;

use cgperf_record::companion::CapturedFrame;

use super::{Layout, lines};
use crate::cache::Positions;
use crate::frame::clean;
use crate::memory::{Bytes, Reader};

const MAX_CHARACTERS: u64 = 512;
const MAX_LINE_TABLE_BYTES: u64 = 1 << 20;

pub(super) struct Code {
    pub name: Arc<str>,
    pub file: Arc<str>,
    pub first_line: u32,
    pub lines: Positions<u32>,
}

impl Layout {
    /// A freed object keeps most of its bytes. Its count of references becomes 0, or the
    /// allocator's pointer to another.
    fn is_freed(&self, object: &Bytes) -> Option<bool> {
        if self.is_free_threaded {
            let (own, shared) = (object.u32(12)?, object.word(16)? >> 2);
            return Some(own == 0 && shared == 0);
        }
        let count = object.word(0)?;
        Some(count == 0 || (1 << 32..1 << 48).contains(&count))
    }

    fn string(&self, address: u64, reader: &Reader<'_>) -> Option<Arc<str>> {
        let start = self.header_bytes();
        let header = reader.bytes(address, start + 20)?;
        // From 3.14, a free-threaded build gives the first bit field a whole byte.
        let state = header.u32(start + 16)? >> if self.code_copies.is_some() { 8 } else { 2 };
        let (width, is_compact, is_ascii) = (state as usize & 7, state & 8 != 0, state & 16 != 0);
        if !is_compact || ![1, 2, 4].contains(&width) || self.is_freed(&header)? {
            return None;
        }
        let characters = address + self.string_sizes[usize::from(!is_ascii)] as u64;
        let length = header.word(start)?.min(MAX_CHARACTERS) as usize;
        Some(clean(&reader.bytes(characters, length * width)?.text(width)))
    }

    /// The object's first bytes, if its stamp is the frame's.
    fn verified(&self, frame: &CapturedFrame, reader: &Reader<'_>) -> Option<Bytes> {
        let probe = &self.probe;
        let code = reader.bytes(frame.function.0, usize::from(probe.code_lines) + 8)?;
        (probe.stamp_of(&code, reader)? == frame.stamp && !self.is_freed(&code)?).then_some(code)
    }

    /// `code_type` is the address of the type of code objects, once one has been seen.
    pub(super) fn read_code(
        &self,
        frame: &CapturedFrame,
        code_type: &mut Option<u64>,
        reader: &Reader<'_>,
    ) -> Option<Code> {
        let (object, start) = (self.verified(frame, reader)?, self.header_bytes());
        let own_type = object.word(start - 8)?;
        if *code_type != Some(own_type) {
            let name = reader.c_string(reader.word(own_type, start + 8)?)?;
            *code_type = Some((name == "code").then_some(own_type)?);
        }
        let first_line = object.u32(self.probe.code_first_line.into())?;
        let table = object.word(self.probe.code_lines.into())?;
        let size = reader.word(table, start).filter(|&size| size <= MAX_LINE_TABLE_BYTES);
        let table = size.and_then(|size| reader.bytes(table + start as u64 + 16, size as usize));
        let code = Code {
            name: self.string(object.word(self.code_name)?, reader)?,
            file: self.string(object.word(self.probe.code_file.into())?, reader)?,
            first_line,
            lines: table.map(|it| lines::decode(self.minor, &it.0, first_line)).unwrap_or_default(),
        };
        // It may have been freed while its strings were read.
        self.verified(frame, reader).map(|_| code)
    }

    /// How many bytes into its bytecode a frame is.
    pub(super) fn offset_of(&self, frame: &CapturedFrame, reader: &Reader<'_>) -> Option<u32> {
        // These have an index, which is -1 before the first instruction.
        if self.minor <= 10 {
            let index = (frame.position as i32).max(0) as u32;
            return Some(if self.minor == 9 { index } else { 2 * index });
        }
        let start = match self.code_copies {
            Some(copies) if frame.extra != 0 => {
                let array = reader.word(frame.function.0, copies)?;
                reader.word(array, 8 + 8 * frame.extra as usize)?
            }
            _ => frame.function.0.wrapping_add(self.code_bytecode as u64),
        };
        // Up to 3.12 it points to the previous instruction.
        u32::try_from((frame.position.wrapping_sub(start) as i64).max(0)).ok()
    }
}
