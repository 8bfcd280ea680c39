//! Records to windows.

use std::io;
use std::path::{Path, PathBuf};

use cgperf_profile::{Counts, Labels};
use hashbrown::HashMap;
use prost::Message;

use super::{Record, StoredWindow, version_1};
use crate::code::Code;
use crate::disk::{self, Disk, HEADER_BYTES, PREFIX_BYTES, Unpacker};
use crate::rows::{Bounds, Rows, StoredRows};
use crate::tasks::Tasks;
use crate::{Entry, Place, Span, Window};

/// What a segment's records have defined so far.
#[derive(Default)]
pub struct Dictionary {
    pub code: Code,
    pub tasks: Tasks,
}

impl Dictionary {
    /// `None` if the record contradicts itself. A window that is not wanted gets no rows.
    pub fn decode(
        &mut self,
        record: Record,
        is_wanted: impl Fn(Span) -> bool,
    ) -> Option<StoredWindow> {
        self.tasks.extend(record.new_tasks)?;
        self.code.extend(record.new_code)?;
        let heading = record.heading.into_heading(self.tasks.series.len())?;
        let [span] = heading.spans[..] else { return None };
        let bounds = Bounds {
            tasks: self.tasks.tasks.len(),
            columns: heading.columns.len(),
            codes: self.code.stacks(),
            sources: self.code.sources.len(),
        };
        let rows = match is_wanted(span) {
            true => StoredRows::decode(&record.rows[..]).ok()?.to_rows(bounds)?,
            false => Rows::default(),
        };
        Some(StoredWindow { span, heading, rows, has_slots: record.has_slots })
    }

    pub fn to_window(&self, stored: StoredWindow) -> Window {
        let StoredWindow { span, heading, rows, has_slots } = stored;
        let (mut tasks, mut stacks, mut frames) = (HashMap::new(), HashMap::new(), Vec::new());
        let mut entries = Vec::with_capacity(rows.len());
        for (row, counts) in rows.iter() {
            let task: &Labels =
                tasks.entry(row.task).or_insert_with(|| self.tasks.all_labels(row.task));
            let stack =
                stacks.entry(row.code).or_insert_with(|| self.code.to_stack(row.code, &mut frames));
            let mut values = counts[1..].to_vec();
            values.resize(heading.columns.len(), 0);
            entries.push(Entry {
                task: task.clone(),
                event: row.event as usize,
                stack: stack.clone(),
                leaf: Place { offset: row.offset, source: self.code.to_source(row.source) },
                slot: has_slots.then_some(row.time),
                further_slots: row.further_slots,
                counts: Counts { samples: counts[0], values },
            });
        }
        let starvation = heading.starvation.into_iter();
        Window {
            span,
            columns: heading.columns,
            entries,
            starvation: starvation.map(|(id, it)| (self.tasks.labels(id).clone(), it)).collect(),
            losses: heading.losses,
            notes: heading.notes,
        }
    }
}

pub struct Reader {
    path: PathBuf,
    offset: u64,
    /// Set for a file of that version.
    version_1: Option<version_1::Decoder>,
    pub dictionary: Dictionary,
    unpacker: Unpacker,
}

impl Reader {
    pub fn new(path: &Path) -> Self {
        Self {
            path: path.to_owned(),
            offset: 0,
            version_1: None,
            dictionary: Dictionary::default(),
            unpacker: Unpacker::default(),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    fn read(&self, disk: &dyn Disk, count: u64, length: u64) -> io::Result<Vec<u8>> {
        let range = self.offset..self.offset.saturating_add(count);
        disk.read_one(&self.path, disk::check_range(range, length)?)
    }

    /// The next window in the segment's first `length` bytes. One that is not wanted has no rows.
    /// Nothing can be read after an error.
    pub fn next(
        &mut self,
        disk: &dyn Disk,
        length: u64,
        is_wanted: impl Fn(Span) -> bool,
    ) -> io::Result<Option<StoredWindow>> {
        if self.offset == 0 && length > 0 {
            let version = disk::version_in(&self.read(disk, HEADER_BYTES, length)?)?;
            self.version_1 = (version == 1).then(version_1::Decoder::default);
            self.offset = HEADER_BYTES;
        }
        if self.offset >= length {
            return Ok(None);
        }
        let size = disk::packed_length(&self.read(disk, PREFIX_BYTES, length)?);
        let bytes = self.read(disk, size, length)?;
        self.offset += size;
        let window = match &mut self.version_1 {
            Some(old) => old.decode(self.unpacker.unpack(&bytes)?, &mut self.dictionary, is_wanted),
            None => self.dictionary.decode(self.unpacker.unpack(&bytes)?, is_wanted),
        };
        window.map(Some).ok_or_else(disk::contradiction)
    }
}
