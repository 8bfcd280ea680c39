//! Adds a rollup to a summary, if it is fine enough or there is nothing finer.

use std::io;

use std::time::Duration;

use cgperf_profile::Key;

use super::Summary;
use super::blocks::Pending;
use super::groups::Origin;
use super::request::Depth;
use super::tasks::{Verdict, cells_of, has_other};
use crate::Span;
use crate::code::{Code, Mark};
use crate::rollup::{BlockEntry, Index, Part, Wanted};
use crate::rows::Row;
use crate::store::{RunFiles, RunId, StoredFile, Tier};
use crate::sums::{ColumnMap, Scale};

/// How a rollup can answer.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    Whole,
    /// Sums by series can be cut within it.
    ByTimeline,
}

impl Summary<'_> {
    /// The better way to read a rollup, and whether that is as exact as the request wants.
    fn way_for(&self, file: &StoredFile, resolution: Duration) -> (Way, bool) {
        let (steps, length) = (self.request.steps, file.tier.facts().block);
        let is_in_one_step = !self.needs.times
            || file.span.is_within(steps.around(file.span.start))
            || steps.is_spread && length <= steps.length / 4;
        if file.span.is_within(self.span) && is_in_one_step {
            return (Way::Whole, true);
        }
        if self.needs.depth != Depth::Tasks || self.needs.threads {
            return (Way::Whole, false);
        }
        let part = file.span.overlap(self.span);
        let is_cut_exactly = part.widened(resolution).overlap(file.span) == part;
        let has_steps = !self.needs.times || steps.suit(resolution);
        (Way::ByTimeline, has_steps && (is_cut_exactly || self.needs.times && steps.is_spread))
    }

    /// Whether it has given up something that the request asks about.
    fn lacks_detail(&mut self, index: &Index, entry: &BlockEntry, has_segments: bool) -> bool {
        let lacks_code = match self.needs.depth {
            // Its stacks have no offsets.
            Depth::Stacks if self.needs.offsets => has_segments,
            Depth::Stacks => entry.lacks_stacks && self.is_short && !self.needs.cut_stacks,
            Depth::Lines => entry.lacks_lines && self.is_short,
            Depth::Functions | Depth::Tasks => false,
        };
        entry.totals.iter().any(|(row, _)| match self.chooser.task(&index.tasks, row.task) {
            Verdict::Rejected => false,
            Verdict::Unknown => index.has_folded_tasks,
            Verdict::Selected if lacks_code => true,
            Verdict::Selected => {
                index.has_folded_tasks
                    && self.request.drawn_frames.is_none()
                    && !self.request.is_by_all_labels
                    && has_other(&cells_of(self.request, &index.tasks, row.task))
            }
        })
    }

    /// Returns false, having added nothing, if finer files should be read instead.
    pub(super) fn read_rollup(
        &mut self,
        run: &RunFiles,
        file: &StoredFile,
        has_finer: bool,
    ) -> bool {
        if !self.proceeds() {
            return true;
        }
        if has_finer && !self.way_for(file, file.tier.facts().resolution).1 {
            return false;
        }
        let path = self.sources.stored.path_of(file);
        let mut index = match Index::read(self.sources.disk, &path, file.length, &mut self.unpacker)
        {
            Ok(index) => index,
            Err(error) if has_finer => {
                tracing::warn!("{}", crate::disk::describe_damage(&path, &error));
                return false;
            }
            Err(error) => {
                self.note_failure(&path, &error);
                return true;
            }
        };
        let has_pids = file.run != RunId::FORMAT_1;
        self.chooser.begin_file(has_pids);
        self.groups.begin_file();
        let (way, is_exact) = self.way_for(file, index.resolution);
        let has_segments = run.finer_from(Tier::MINUTES) < file.span.end;
        let lacks_detail = |entry| self.lacks_detail(&index, entry, has_segments);
        if has_finer && (!is_exact || index.blocks.iter().any(lacks_detail)) {
            return false;
        }

        let read = match way {
            Way::Whole => Span::ALL,
            Way::ByTimeline => self.span.widened(index.resolution),
        };
        if !is_exact {
            let length = if way == Way::Whole { file.tier.facts().block } else { index.resolution };
            self.coverage.note_uncut(length);
        }
        let coarse = file.span.overlap(read);
        let coarse = Span { end: coarse.end.min(run.finer_from(Tier::MINUTES)), ..coarse };
        if coarse.start < coarse.end {
            self.coverage.coarse = Some(self.coverage.coarse.map_or(coarse, |it| it.hull(coarse)));
        }
        let columns = self.add_index(&mut index, read);
        if way == Way::Whole && self.needs.depth != Depth::Tasks {
            let scale = self.count_totals(&index, &columns);
            self.postpone(Pending { index, span: file.span, columns, has_pids, scale });
            return true;
        }
        let no_code = Code::default();
        let origin =
            Origin { code: &no_code, tasks: &index.tasks, columns: &columns, span: file.span };
        if let Err(error) = self.add_tasks(&index, origin, way, read) {
            self.note_failure(&path, &error);
        }
        true
    }

    /// Leaves it only the blocks that may have selected tasks. Returns where its columns go.
    fn add_index(&mut self, index: &mut Index, read: Span) -> ColumnMap {
        let tasks = &index.tasks;
        for &(series, active) in
            index.activity.iter().filter(|_| self.request.has(&Key::EXE_BUILD_ID))
        {
            if self.chooser.series(tasks, series) == Verdict::Selected {
                self.coverage.add_activity(tasks.labels(series), active.overlap(read));
            }
        }
        index.blocks.retain(|entry| {
            entry
                .totals
                .iter()
                .any(|(row, _)| self.chooser.task(tasks, row.task) != Verdict::Rejected)
        });
        self.coverage.add_heading(&index.heading, tasks, read, &mut self.chooser)
    }

    /// Returns the scale of its selected samples.
    fn count_totals(&mut self, index: &Index, columns: &ColumnMap) -> Scale {
        let mut selected = Vec::new();
        for (row, counts) in index.blocks.iter().flat_map(|entry| entry.totals.iter()) {
            let verdict = self.chooser.task(&index.tasks, row.task);
            if self.coverage.count(verdict, row.code, columns, counts) {
                selected.push(counts);
            }
        }
        Scale::of(selected.into_iter())
    }

    /// For a request without a key of the code.
    fn add_tasks(
        &mut self,
        index: &Index,
        origin: Origin<'_>,
        way: Way,
        read: Span,
    ) -> io::Result<()> {
        let Origin { tasks, columns, span, .. } = origin;
        let add = |summary: &mut Self, span: Span, row: Row<Mark>, counts: &[u64]| {
            let verdict = summary.chooser.task(tasks, row.task);
            if summary.coverage.count(verdict, row.code, columns, counts) {
                summary.groups.add_task(&Origin { span, ..origin }, &row, counts);
            }
        };

        match way {
            Way::Whole => {
                for (row, counts) in index.blocks.iter().flat_map(|entry| entry.totals.iter()) {
                    add(self, span, row, counts);
                }
            }
            Way::ByTimeline => {
                let wanted: Vec<_> =
                    index.blocks.iter().map(|entry| Wanted { index, entry }).collect();
                self.for_blocks(&wanted, &[Part::Timeline], |summary, _, block| {
                    for (row, counts) in block.timeline.iter() {
                        let span = Span::around(row.time, index.resolution).overlap(span);
                        if span.overlaps(read) {
                            add(summary, span, row, counts);
                        }
                    }
                });
            }
        }

        if self.shows_throttling() {
            for (row, counts) in
                index.read_throttling(self.sources.disk, &mut self.unpacker)?.iter()
            {
                let span = Span::around(row.time, index.resolution).overlap(span);
                if span.overlaps(read) {
                    self.add_throttling(Origin { span, ..origin }, row.task, counts[0]);
                }
            }
        }
        self.keep_to_budget(0);
        Ok(())
    }

    /// Throttling belongs to a cgroup, and to no function or thread. It is read once in a window.
    pub(super) fn shows_throttling(&self) -> bool {
        let keys = [Key::EVENT, Key::EXE, Key::EXE_BUILD_ID];
        self.needs.depth == Depth::Tasks
            && !self.needs.threads
            && !keys.iter().any(|key| self.request.has(key))
            && (!self.needs.times || self.request.steps.length >= crate::WINDOW)
    }

    /// `task` stands for a whole series.
    pub(super) fn add_throttling(
        &mut self,
        origin: Origin<'_>,
        task: crate::ids::TaskId,
        nanoseconds: u64,
    ) {
        let row = Row { task, code: (), ..Row::default() };
        if self.selects(&origin, &row) {
            let column = crate::heading::column_of("quota_throttled", String::new(), true);
            let columns: ColumnMap = self.coverage.heading.add_columns(&[column]);
            self.groups.add_task(&Origin { columns: &columns, ..origin }, &row, &[0, nanoseconds]);
        }
    }
}
