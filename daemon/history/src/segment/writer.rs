//! Windows to records.

use std::io;
use std::sync::Arc;

use cgperf_profile::{Frame, Labels};
use hashbrown::HashMap;
use prost::Message;

use super::Record;
use crate::code::{Call, CodeBuilder, MAX_DEPTH};
use crate::disk::{self, Packer};
use crate::heading::Heading;
use crate::ids::{FrameId, StackId};
use crate::rows::{MAX_ROWS, Row, StoredRows};
use crate::sums::Sums;
use crate::tasks::Tasks;
use crate::{Entry, Window};

#[derive(Default)]
pub struct Writer {
    code: CodeBuilder,
    tasks: Tasks,
    /// Of all that it has returned.
    pub length: u64,
}

impl Writer {
    /// How many things its dictionary has.
    pub fn items(&self) -> usize {
        // A task takes as much memory as some tens of stacks.
        self.code.code().items() + 32 * self.tasks.tasks.len()
    }

    pub fn bytes(&self) -> usize {
        self.code.bytes() + self.tasks.bytes()
    }

    /// `stack` is leaf first.
    fn stack(
        &mut self,
        stack: &[Arc<Frame>],
        frames: &mut HashMap<*const Frame, FrameId>,
    ) -> StackId {
        let mut caller = StackId::default();
        for frame in stack.iter().take(MAX_DEPTH).rev() {
            let frame = *frames.entry(Arc::as_ptr(frame)).or_insert_with(|| self.code.frame(frame));
            caller = self.code.call(Call { caller, frame });
        }
        caller
    }

    fn rows<'a>(
        &mut self,
        entries: impl Iterator<Item = &'a Entry>,
        has_stacks: bool,
        width: usize,
    ) -> StoredRows {
        let mut tasks = HashMap::<&Labels, _>::new();
        let mut by_task: Vec<_> = entries
            .map(|it| (*tasks.entry(&it.task).or_insert_with(|| self.tasks.add(&it.task)), it))
            .collect();
        // A service's new frames and stacks then get ids that are close together.
        by_task.sort_by_key(|(task, _)| *task);

        let (mut frames, mut rows, mut counts) = (HashMap::new(), Sums::default(), Vec::new());
        for (task, entry) in by_task {
            let stack = entry.stack.frames();
            let stack = if has_stacks { stack } else { &stack[stack.len().saturating_sub(1)..] };
            let row = Row {
                task,
                event: entry.event as u16,
                code: self.stack(stack, &mut frames),
                offset: entry.leaf.offset,
                source: self.code.source_line(entry.leaf.source.as_ref()),
                further_slots: entry.further_slots,
                time: entry.slot.unwrap_or_default(),
            };
            counts.clear();
            counts.push(entry.counts.samples);
            counts.extend(&entry.counts.values);
            counts.resize(width, 0);
            rows.add(row, &counts);
        }
        StoredRows::of(rows.iter())
    }

    /// With just the entries that are wanted, and unless `has_stacks` only the roots of their stacks.
    pub fn record(
        &mut self,
        window: &Window,
        has_stacks: bool,
        mut is_wanted: impl FnMut(&Entry) -> bool,
    ) -> Record {
        let (code_before, tasks_before) = (self.code.code().lengths(), self.tasks.lengths());
        let mut heading = Heading {
            spans: vec![window.span],
            columns: window.columns.clone(),
            losses: window.losses.clone(),
            notes: window.notes.clone(),
            ..Heading::default()
        };
        for (labels, starvation) in &window.starvation {
            heading.add_starvation(self.tasks.add_series(labels), starvation);
        }
        let rows = self.rows(
            window.entries.iter().filter(|it| is_wanted(it)),
            has_stacks,
            heading.width(),
        );
        Record {
            heading: heading.stored(),
            new_tasks: self.tasks.stored_since(tasks_before),
            new_code: self.code.code().stored_since(code_before),
            rows: rows.encode_to_vec(),
            has_slots: window.has_slots(),
        }
    }

    /// The next bytes of the segment. After an error the segment must end.
    pub fn bytes_of(&mut self, window: &Window) -> io::Result<Vec<u8>> {
        if window.entries.len() > MAX_ROWS
            || window.entries.len() * (1 + window.columns.len()) > crate::rows::MAX_COUNTS
        {
            return Err(io::Error::other("one window has more rows than a file may have"));
        }
        let mut bytes = if self.length == 0 { disk::header() } else { Vec::new() };
        bytes.extend(Packer::default().pack(&self.record(window, true, |_| true))?);
        self.length += bytes.len() as u64;
        Ok(bytes)
    }
}
