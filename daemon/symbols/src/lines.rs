//! Source lines and inlined calls, from DWARF.

use std::sync::Arc;

use cgperf_record::SourceLine;
use gimli::{EndianReader, LittleEndian, Reader as _, SectionId};
use parking_lot::Mutex;

use crate::binary::Binary;
use crate::cache::Missing;
use crate::demangle::demangle;

const MAX_INLINED: usize = 64;
const MAX_PATH_BYTES: usize = 4096;

/// Each section that is read, and how many times its size it takes once it is parsed as well.
const SECTIONS: [(SectionId, u64); 10] = [
    (SectionId::DebugInfo, 2),
    (SectionId::DebugLine, 6),
    (SectionId::DebugAbbrev, 4),
    (SectionId::DebugStr, 1),
    (SectionId::DebugLineStr, 1),
    (SectionId::DebugStrOffsets, 1),
    (SectionId::DebugAddr, 1),
    (SectionId::DebugAranges, 3),
    (SectionId::DebugRanges, 2),
    (SectionId::DebugRngLists, 4),
];

/// A function that an address is in, and the line there.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Call {
    pub function: Option<String>,
    pub source: Option<SourceLine>,
}

pub struct Lines(Mutex<addr2line::Context<EndianReader<LittleEndian, Arc<[u8]>>>>);

impl Lines {
    /// Returns them with their size.
    pub fn read(binary: &Binary, room: u64) -> Result<(Self, usize), Missing> {
        binary.section(".debug_info").ok_or(Missing::Absent)?;
        let size_of = |&(id, times): &(SectionId, u64)| {
            binary
                .section(id.name())
                .map_or(0, |section| binary.size_of(section).saturating_mul(times))
        };
        let size = Some(SECTIONS.iter().map(size_of).fold(0, u64::saturating_add))
            .filter(|&size| size <= room)
            .ok_or(Missing::TooLarge)?;
        let load = |id: SectionId| {
            let section = binary
                .section(id.name())
                .filter(|_| SECTIONS.iter().any(|(wanted, _)| *wanted == id));
            let bytes = section
                .map_or(Some(Vec::new()), |section| binary.read(section))
                .ok_or(Missing::Absent)?;
            Ok(EndianReader::new(Arc::from(bytes), LittleEndian))
        };
        let context = addr2line::Context::from_dwarf(gimli::Dwarf::load(load)?)
            .map_err(|_| Missing::Absent)?;
        Ok((Self(Mutex::new(context)), size as usize))
    }

    /// Innermost first. The last is the function that the others were inlined into.
    pub fn calls_at(&self, address: u64) -> Vec<Call> {
        let context = self.0.lock();
        let line = |at: addr2line::Location<'_>| {
            let file = at.file?;
            Some(SourceLine {
                file: file[..file.floor_char_boundary(MAX_PATH_BYTES)].into(),
                line: at.line?,
                function_line: 0,
            })
        };
        let all = || {
            let (mut frames, mut calls) =
                (context.find_frames(address).skip_all_loads().ok()?, Vec::new());
            while let Some(frame) = frames.next().ok()? {
                let function = frame
                    .function
                    .and_then(|function| Some(demangle(&function.name.to_slice().ok()?)));
                calls.push(Call { function, source: frame.location.and_then(line) });
            }
            (calls.len() <= MAX_INLINED).then_some(calls)
        };
        // A file that dwz has packed keeps some names elsewhere, and still has its lines.
        all().unwrap_or_else(|| {
            vec![Call {
                function: None,
                source: context.find_location(address).ok().flatten().and_then(line),
            }]
        })
    }
}
