//! What a reader of the sums should know about them.

use std::collections::BTreeMap;
use std::time::Duration;

use cgperf_profile::{Key, Labels, Table, Text};
use hashbrown::HashSet;

use super::tasks::{Chooser, Verdict};
use crate::code::Mark;
use crate::heading::Heading;
use crate::sums::ColumnMap;
use crate::tasks::Tasks;
use crate::{Column, Losses, MemoryReading, Span, Starvations};

/// Shorter holes are not worth a note.
const SHORTEST_GAP: Duration = Duration::from_secs(1);
const MAX_READINGS: usize = 2048;
const MAX_BUILDS: usize = 4096;

/// One build of a program, in one image.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Build {
    pub exe: Text,
    pub build_id: Text,
    pub image: Text,
}

#[derive(Default)]
pub struct Coverage {
    /// From the start of the first window to the end of the last.
    pub span: Option<Span>,
    /// The same, without its gaps.
    pub profiled: Duration,
    pub gaps: Vec<Span>,
    pub samples: u64,
    pub starvation: Starvations,
    /// Some readings of the selected cgroups' memory along it, in no order.
    pub memory: Vec<MemoryReading>,
    /// The part of it that has only rollups left.
    pub coarse: Option<Span>,
    /// The longest sums that had to be read whole, though the range or a step cuts through them.
    pub uncut: Option<Duration>,
    /// Samples that were left out, since they lack a label or a pid that the request asks about.
    pub unselectable: u64,
    /// Samples that lost some key for want of the query's memory, or in a rollup.
    pub folded: u64,
    /// From the first sample of each to its last, where the request has the key `exe_build_id`.
    pub builds: BTreeMap<Build, Span>,
    pub(super) heading: Heading,
    /// For each mark, the counts of the samples that have it.
    marked: [Vec<u64>; Mark::ALL.len()],
}

impl Coverage {
    pub fn columns(&self) -> &[Column] {
        &self.heading.columns
    }

    pub fn losses(&self) -> &Losses {
        &self.heading.losses
    }

    pub fn notes(&self) -> &[String] {
        &self.heading.notes
    }

    /// `read` is the time that is taken from it. Returns where its columns go.
    pub(super) fn add_heading(
        &mut self,
        heading: &Heading,
        tasks: &Tasks,
        read: Span,
        chooser: &mut Chooser,
    ) -> ColumnMap {
        let (mut whole, mut taken) = (0.0, 0.0);
        for span in &heading.spans {
            let part = span.overlap(read);
            whole += span.length().as_secs_f64();
            taken += part.length().as_secs_f64();
            if part.start < part.end {
                self.heading.add_span(part);
            }
        }
        self.heading.add_losses_and_notes(heading);

        let (mut all, mut selected) = (Starvations::default(), HashSet::new());
        for (&series, starvation) in &heading.starvation {
            let cgroup = tasks.labels(series).text(Key::CGROUP.as_ref());
            all.add(cgroup, starvation);
            selected.extend((chooser.series(tasks, series) == Verdict::Selected).then_some(cgroup));
        }
        let mut narrowed = all.narrowed(|cgroup| selected.contains(cgroup));
        if taken < whole {
            narrowed = narrowed.split_off(taken / whole);
        }
        narrowed.keep_readings_within(read);
        if self.memory.len() >= MAX_READINGS {
            self.memory = self.memory.iter().step_by(2).copied().collect();
        }
        self.memory.extend(narrowed.memory().readings.into_iter().flatten());
        self.starvation.merge(&narrowed);
        self.heading.add_columns(&heading.columns)
    }

    /// Returns whether the samples are selected.
    #[inline]
    pub(super) fn count(
        &mut self,
        verdict: Verdict,
        mark: Mark,
        columns: &ColumnMap,
        counts: &[u64],
    ) -> bool {
        match verdict {
            Verdict::Rejected => {}
            Verdict::Unknown => self.unselectable = self.unselectable.saturating_add(counts[0]),
            Verdict::Selected => {
                let sums = &mut self.marked[mark as usize];
                sums.resize(sums.len().max(columns.width()), 0);
                columns
                    .places(counts)
                    .for_each(|(at, count)| sums[at] = sums[at].wrapping_add(count));
            }
        }
        verdict == Verdict::Selected
    }

    pub(super) fn add_activity(&mut self, series: &Labels, span: Span) {
        let text = |key: Key| Text::from(series.text(key.as_ref()));
        let build = Build {
            exe: text(Key::EXE),
            build_id: text(Key::EXE_BUILD_ID),
            image: text(Key::IMAGE),
        };
        if span.start < span.end
            && (self.builds.len() < MAX_BUILDS || self.builds.contains_key(&build))
        {
            self.builds.entry(build).and_modify(|known| *known = known.hull(span)).or_insert(span);
        }
    }

    pub(super) fn note_uncut(&mut self, length: Duration) {
        self.uncut = self.uncut.max(Some(length));
    }

    pub(super) fn finish(&mut self, table: &mut Table, has_code: bool) {
        self.heading.spans.sort_by_key(|span| span.start);
        for &next in &self.heading.spans {
            let so_far = self.span.unwrap_or(next);
            let gap = Span { start: so_far.end, end: next.start };
            self.gaps.extend(Some(gap).filter(|gap| gap.length() >= SHORTEST_GAP));
            self.span = Some(so_far.hull(next));
            self.profiled = self.profiled.saturating_add(next.length());
        }

        let count =
            |mark: Mark, place: usize| self.marked[mark as usize].get(place).copied().unwrap_or(0);
        self.samples = Mark::ALL.into_iter().fold(0, |sum, it| sum.saturating_add(count(it, 0)));
        let remarks = &mut table.remarks;
        self.folded = remarks.folded.min(self.samples);
        remarks.folded = self.folded.saturating_add(count(Mark::Folded, 0)).min(self.samples);
        remarks.truncated = count(Mark::Truncated, 0);
        for (place, column) in (1..).zip(&self.heading.columns) {
            let of_threads = if has_code { count(Mark::Unattributed, place) } else { 0 };
            let sum = of_threads.wrapping_add(count(Mark::Ownerless, place));
            remarks.unattributed.extend((sum > 0).then(|| (column.event.name.clone(), sum)));
        }
    }
}
