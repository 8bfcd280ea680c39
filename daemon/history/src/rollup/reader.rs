//! Reads a rollup's index, and then some parts of some blocks.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{Part, StoredBlock, StoredIndex, StoredPart, TRAILER_BYTES};
use crate::code::{Code, Mark, Measure};
use crate::disk::{self, Disk, HEADER_BYTES, Unpacker};
use crate::heading::Heading;
use crate::ids::{FrameId, Id, SeriesId, StackId};
use crate::rows::{Bounds, Rows, StoredRows};
use crate::tasks::Tasks;
use crate::{Span, UnixMs};

pub struct BlockEntry {
    parts: Vec<Range<u64>>,
    pub totals: Rows<Mark>,
    pub stacks: usize,
    pub lacks_stacks: bool,
    pub lacks_lines: bool,
}

impl BlockEntry {
    pub fn ranges(&self, parts: &[Part]) -> impl Iterator<Item = Range<u64>> {
        parts.iter().map(|&part| self.parts[part as usize].clone())
    }
}

pub struct Index {
    path: PathBuf,
    pub heading: Heading,
    pub tasks: Tasks,
    pub blocks: Vec<BlockEntry>,
    throttling: Option<Range<u64>>,
    pub resolution: Duration,
    /// From each series's first sample to its last.
    pub activity: Vec<(SeriesId, Span)>,
    pub has_folded_tasks: bool,
}

/// The parts that were not read are empty.
#[derive(Default)]
pub struct Block {
    pub code: Code,
    measures: [Rows<FrameId>; Measure::ALL.len()],
    pub lines: Rows<FrameId>,
    pub stacks: Rows<StackId>,
    /// The samples of lighter stacks, each under the innermost of its callers that was kept.
    pub cut_stacks: Rows<StackId>,
    pub timeline: Rows<Mark>,
}

impl Block {
    pub fn measure(&self, measure: Measure) -> &Rows<FrameId> {
        &self.measures[measure as usize]
    }

    fn add(&mut self, part: Part, stored: StoredPart, of_marks: Bounds) -> Option<()> {
        if let Some(code) = stored.code {
            self.code.extend(code)?;
        }
        let sources = self.code.sources.len();
        let of_frames = Bounds { codes: self.code.frames.len(), sources, ..of_marks };
        let of_stacks = Bounds { codes: self.code.stacks(), ..of_frames };
        let mut fill = |measures: &[Measure]| {
            measures.iter().enumerate().try_for_each(|(table, &measure)| {
                self.measures[measure as usize] = stored.tables.get(table)?.to_rows(of_frames)?;
                Some(())
            })
        };
        match part {
            Part::Code => {}
            Part::Leaves => fill(&Measure::ALL[..2])?,
            Part::Totals => fill(&Measure::ALL[2..])?,
            Part::Lines => self.lines = stored.tables.first()?.to_rows(of_frames)?,
            Part::Stacks => {
                self.stacks = stored.tables.first()?.to_rows(of_stacks)?;
                self.cut_stacks = stored.tables.get(1)?.to_rows(of_stacks)?;
            }
            Part::Timeline => self.timeline = stored.tables.first()?.to_rows(of_marks)?,
        }
        Some(())
    }
}

/// From a start and some lengths.
fn ranges_of(extents: &[u64], file_length: u64) -> Option<Vec<Range<u64>>> {
    let (&(mut start), lengths) = extents.split_first()?;
    let next = |&length: &u64| {
        let end = start.checked_add(length)?;
        disk::check_range(std::mem::replace(&mut start, end)..end, file_length).ok()
    };
    lengths.iter().map(next).collect()
}

impl Index {
    pub fn read(
        disk: &dyn Disk,
        path: &Path,
        length: u64,
        unpacker: &mut Unpacker,
    ) -> io::Result<Self> {
        let end = disk::check_range(HEADER_BYTES..HEADER_BYTES + TRAILER_BYTES, length)
            .map(|_| length - TRAILER_BYTES)?;
        let ends = disk.read(path, &[0..HEADER_BYTES, end..length])?;
        disk::version_in(&ends[0])?;
        let start = ends[1].first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes));
        let stored =
            unpacker.unpack(&disk.read_one(path, disk::check_range(start..end, length)?)?)?;
        Self::decode(stored, path, length).ok_or_else(disk::contradiction)
    }

    fn decode(stored: StoredIndex, path: &Path, length: u64) -> Option<Self> {
        let mut tasks = Tasks::default();
        tasks.extend(stored.tasks)?;
        let active = |&[series, start, length]: &[u64; 3]| {
            let span = Span { start: UnixMs(start), end: UnixMs(start.checked_add(length)?) };
            Some((Id::checked(series, tasks.series.len())?, span))
        };
        let mut index = Self {
            path: path.to_owned(),
            heading: stored.heading.into_heading(tasks.series.len())?,
            blocks: Vec::new(),
            throttling: ranges_of(&stored.throttling, length).and_then(|mut it| it.pop()),
            resolution: Duration::from_millis(stored.resolution_ms.clamp(1, u32::MAX.into())),
            activity: stored.activity.as_chunks().0.iter().map(active).collect::<Option<_>>()?,
            has_folded_tasks: stored.has_folded_tasks,
            tasks,
        };
        let (bounds, mut rows) = (index.bounds(), 0);
        for StoredBlock { extents, totals, stacks, lacks_stacks, lacks_lines } in stored.blocks {
            let parts = ranges_of(&extents, length).filter(|it| it.len() >= Part::ALL.len())?;
            let (totals, stacks) = (totals.to_rows(bounds)?, stacks.min(u32::MAX.into()) as usize);
            rows += totals.bytes();
            (rows < 1 << 27).then_some(())?;
            index.blocks.push(BlockEntry { parts, totals, stacks, lacks_stacks, lacks_lines });
        }
        Some(index)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn bytes(&self) -> usize {
        self.tasks.bytes() + self.blocks.iter().map(|it| 256 + it.totals.bytes()).sum::<usize>()
    }

    fn bounds(&self) -> Bounds {
        Bounds {
            tasks: self.tasks.tasks.len(),
            columns: self.heading.columns.len(),
            codes: Mark::ALL.len(),
            sources: 1,
        }
    }

    /// `parts` must be in their order, and have [`Part::Code`] if any needs it.
    pub fn unpack_block(
        &self,
        parts: &[Part],
        packed: &[Vec<u8>],
        unpacker: &mut Unpacker,
    ) -> io::Result<Block> {
        let mut block = Block::default();
        for (&part, bytes) in parts.iter().zip(packed) {
            block
                .add(part, unpacker.unpack(bytes)?, self.bounds())
                .ok_or_else(disk::contradiction)?;
        }
        Ok(block)
    }

    pub fn read_block(
        &self,
        disk: &dyn Disk,
        entry: &BlockEntry,
        unpacker: &mut Unpacker,
    ) -> io::Result<Block> {
        let ranges: Vec<_> = entry.ranges(&Part::ALL).collect();
        self.unpack_block(&Part::ALL, &disk.read(&self.path, &ranges)?, unpacker)
    }

    /// Each row's one count is in nanoseconds.
    pub fn read_throttling(
        &self,
        disk: &dyn Disk,
        unpacker: &mut Unpacker,
    ) -> io::Result<Rows<Mark>> {
        let Some(range) = self.throttling.clone() else { return Ok(Rows::default()) };
        let stored: StoredPart = unpacker.unpack(&disk.read_one(&self.path, range)?)?;
        let rows = |table: &StoredRows| table.to_rows(self.bounds());
        stored.tables.first().and_then(rows).ok_or_else(disk::contradiction)
    }
}
