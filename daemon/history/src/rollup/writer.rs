//! Writes a rollup block by block, under another name until it is whole.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use prost::Message;

use super::block::BlockSums;
use super::folding::{Allowance, fold_tasks};
use super::{StoredBlock, StoredIndex, StoredPart};
use crate::code::Mark;
use crate::disk::{self, Packer};
use crate::heading::Heading;
use crate::ids::{Id, SeriesId, TaskId};
use crate::rows::{Row, StoredRows};
use crate::store::UNFINISHED;
use crate::sums::Sums;
use crate::tasks::{TaskLengths, Tasks};
use crate::{Span, UnixMs};

pub struct RollupWriter {
    unfinished: PathBuf,
    /// Made with the first bytes.
    file: Option<BufWriter<File>>,
    length: u64,
    packer: Packer,
    blocks: Vec<StoredBlock>,
    /// Those that the file's rows refer to. It has no series of its own.
    stored_tasks: Tasks,
    /// All that have been met. The ids that callers give are of these.
    pub tasks: Tasks,
    pub heading: Heading,
    pub resolution: Duration,
    pub has_folded_tasks: bool,
    throttling: Sums<Row<Mark>>,
    activity: BTreeMap<SeriesId, Span>,
}

impl Drop for RollupWriter {
    fn drop(&mut self) {
        if self.file.take().is_some() {
            let _ = fs::remove_file(&self.unfinished);
        }
    }
}

impl RollupWriter {
    pub fn new(directory: &Path, resolution: Duration) -> Self {
        Self {
            unfinished: directory.join(UNFINISHED),
            file: None,
            length: 0,
            packer: Packer::default(),
            blocks: Vec::new(),
            stored_tasks: Tasks::default(),
            tasks: Tasks::default(),
            heading: Heading::default(),
            resolution,
            has_folded_tasks: false,
            throttling: Sums::default(),
            activity: BTreeMap::new(),
        }
    }

    fn file(&mut self) -> io::Result<&mut BufWriter<File>> {
        let file = match self.file.take() {
            Some(file) => file,
            None => {
                let mut options = File::options();
                options.write(true).create(true).truncate(true).mode(0o600);
                let mut file = BufWriter::with_capacity(1 << 18, options.open(&self.unfinished)?);
                file.write_all(&disk::header())?;
                self.length = disk::HEADER_BYTES;
                file
            }
        };
        Ok(self.file.insert(file))
    }

    /// Returns where the first starts, and the length of each.
    fn write(&mut self, messages: &[impl Message]) -> io::Result<Vec<u64>> {
        self.file()?;
        let mut extents = vec![self.length];
        for message in messages {
            let bytes = self.packer.pack(message)?;
            self.file()?.write_all(&bytes)?;
            self.length += bytes.len() as u64;
            extents.push(bytes.len() as u64);
        }
        Ok(extents)
    }

    pub fn note_activity(&mut self, series: SeriesId, span: Span) {
        self.activity.entry(series).and_modify(|known| *known = known.hull(span)).or_insert(span);
    }

    /// `task` stands for a whole series.
    pub fn add_throttling(&mut self, task: TaskId, time: UnixMs, nanoseconds: u64) {
        let task = self.stored_tasks.add_task(self.tasks.task(task).clone());
        let row = Row { task, time: time.floor(self.resolution), ..Row::default() };
        self.throttling.add(row, &[nanoseconds]);
    }

    /// `share` is the service's part of the rollup.
    pub fn add_block(&mut self, sums: BlockSums, share: f32) -> io::Result<()> {
        if sums.totals.len() == 0 {
            return Ok(());
        }
        let allowance = Allowance::for_share(share);
        let targets = fold_tasks(&sums.task_sizes(), &mut self.tasks, allowance);
        self.has_folded_tasks |= targets.iter().any(|(task, target)| task != target);
        let packed = sums.pack(allowance, |task| {
            let target = targets.get(&task).copied().unwrap_or(task);
            self.stored_tasks.add_task(self.tasks.task(target).clone())
        });
        let extents = self.write(&packed.parts)?;
        self.blocks.push(StoredBlock {
            extents,
            totals: packed.totals,
            stacks: packed.stacks as u64,
            lacks_stacks: packed.lacks_stacks,
            lacks_lines: packed.lacks_lines,
        });
        Ok(())
    }

    /// Once this returns, a power cut cannot take the file. Returns its length.
    pub fn finish(mut self, path: &Path) -> io::Result<u64> {
        let mut throttling = Vec::new();
        if self.throttling.len() > 0 {
            let tables = vec![StoredRows::of(self.throttling.iter())];
            throttling = self.write(&[StoredPart { code: None, tables }])?;
        }
        self.stored_tasks.series = std::mem::take(&mut self.tasks.series);
        let active = |(series, span): (&SeriesId, &Span)| {
            [series.number(), span.start.0, span.length().as_millis() as u64]
        };
        let index = StoredIndex {
            heading: self.heading.stored(),
            tasks: self.stored_tasks.stored_since(TaskLengths::default()),
            blocks: std::mem::take(&mut self.blocks),
            throttling,
            resolution_ms: self.resolution.as_millis() as u64,
            activity: self.activity.iter().flat_map(active).collect(),
            has_folded_tasks: self.has_folded_tasks,
        };
        let start = self.write(&[index])?[0];
        let file = self.file()?;
        file.write_all(&start.to_le_bytes())?;
        file.flush()?;
        file.get_ref().sync_all()?;
        fs::rename(&self.unfinished, path)?;
        self.file = None;
        File::open(path.parent().unwrap_or(path))?.sync_all()?;
        Ok(self.length + super::TRAILER_BYTES)
    }
}
