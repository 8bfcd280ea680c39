//! Adds windows to a summary, where no rollup has them or they must be cut.

use cgperf_profile::Key;

use super::Summary;
use super::groups::{Known, Origin};
use super::request::Depth;

use super::tasks::Verdict;
use crate::code::{Code, Measurer};
use crate::ids::{Id, StackId};
use crate::rows::Row;
use crate::segment::{Dictionary, Reader, StoredWindow, Writer};
use crate::store::{RunFiles, RunId, Tier};
use crate::sums::Scale;
use crate::tasks::Task;
use crate::{Span, Window};

/// Some selected samples.
struct Taken<'a> {
    row: Row<StackId>,
    counts: &'a [u64],
    span: Span,
}

impl Summary<'_> {
    /// Sums the run's windows that start within `part`.
    pub(super) fn read_segments(&mut self, run: &RunFiles, part: Span) {
        let (span, mut measurer) = (self.span, Measurer::default());
        let is_wanted = |window: Span| part.contains(window.start) && window.overlaps(span);
        for file in run.overlapping(Tier::SEGMENTS, part.overlap(span)) {
            let mut reader = Reader::new(&self.sources.stored.path_of(file));
            self.chooser.begin_file(file.run != RunId::FORMAT_1);
            self.groups.begin_file();
            while self.proceeds() {
                let window = match reader.next(self.sources.disk, file.length, is_wanted) {
                    Ok(Some(window)) => window,
                    Ok(None) => break,
                    Err(error) => {
                        self.note_failure(reader.path(), &error);
                        break;
                    }
                };
                if is_wanted(window.span) {
                    self.add_window(&reader.dictionary, &window, &mut measurer);
                }
                if window.span.end >= part.end.min(span.end) {
                    break;
                }
            }
        }
    }

    pub(super) fn add_unwritten(&mut self, window: &Window) {
        if !window.span.overlaps(self.span) || !self.proceeds() {
            return;
        }
        // Most of the work is for stacks, so those that cannot matter are left out first.
        let mut verdicts = hashbrown::HashMap::new();
        let record = Writer::default().record(window, self.needs.depth != Depth::Tasks, |entry| {
            *verdicts
                .entry(entry.task.clone())
                .or_insert_with(|| self.chooser.of_labels(&entry.task))
                != Verdict::Rejected
        });
        let mut dictionary = Dictionary::default();
        if let Some(stored) = dictionary.decode(record, |_| true) {
            self.chooser.begin_file(true);
            self.groups.begin_file();
            self.add_window(&dictionary, &stored, &mut Measurer::default());
        }
    }

    fn add_window(
        &mut self,
        dictionary: &Dictionary,
        window: &StoredWindow,
        measurer: &mut Measurer,
    ) {
        let (Dictionary { code, tasks }, heading) = (dictionary, &window.heading);
        let read = if window.has_slots { self.span } else { Span::ALL };
        let columns = self.coverage.add_heading(heading, tasks, read, &mut self.chooser);

        let mut taken = Vec::new();
        let cut = window.has_slots.then(|| window.rows.cut_to(read)).flatten();
        for (row, counts) in cut.as_ref().unwrap_or(&window.rows).iter() {
            let verdict = self.chooser.task(tasks, row.task);
            if verdict == Verdict::Rejected || window.has_slots && !read.contains(row.time) {
                continue;
            }
            let mark = code.mark(row.code).in_thread(&tasks.task(row.task).comm);
            if self.coverage.count(verdict, mark, &columns, counts) {
                let span = if window.has_slots { row.span() } else { window.span };
                taken.push(Taken { row, counts, span });
            }
        }
        let is_cut = !window.span.is_within(self.span)
            || self.needs.times
                && !window.span.is_within(self.request.steps.around(window.span.start));
        if is_cut && !window.has_slots && taken.iter().any(|it| it.counts[0] > 0) {
            self.coverage.note_uncut(window.span.length());
        }
        if self.request.has(&Key::EXE_BUILD_ID) {
            for of_task in taken.chunk_by(|a, b| a.row.task == b.row.task) {
                let active = of_task.iter().map(|it| it.span).fold(of_task[0].span, Span::hull);
                self.coverage
                    .add_activity(tasks.labels(tasks.task(of_task[0].row.task).series), active);
            }
        }

        let origin = Origin { code, tasks, columns: &columns, span: window.span };
        let held = code.bytes() + window.rows.bytes() + size_of_val(&taken[..]);
        let weights = self.weights_for_drawing(code, &taken);
        for some in taken.chunks(1 << 14) {
            self.groups.has_slots = window.has_slots;
            match self.needs.depth {
                Depth::Functions => self.add_by_function(origin, some, measurer),
                _ => some.iter().for_each(|it| self.add_row(origin, it, weights.as_deref())),
            }
            self.groups.has_slots = false;
            self.keep_to_budget(held);
        }
        if self.shows_throttling() {
            self.add_throttling_of(dictionary, window, read);
        }
    }

    /// Of each stack with its callees, where there are too many to draw.
    fn weights_for_drawing(&self, code: &Code, taken: &[Taken<'_>]) -> Option<Vec<f32>> {
        self.request
            .drawn_frames
            .filter(|most| self.needs.depth == Depth::Stacks && taken.len() > most / 4)?;
        let (scale, mut weights) =
            (Scale::of(taken.iter().map(|it| it.counts)), vec![0.0; code.stacks()]);
        taken.iter().for_each(|it| weights[it.row.code.index()] += scale.weigh(it.counts));
        code.add_callees(&mut weights);
        Some(weights)
    }

    #[inline]
    fn add_row(&mut self, origin: Origin<'_>, taken: &Taken<'_>, weights: Option<&[f32]>) {
        let (Taken { row, counts, span }, code) = (taken, origin.code);
        let origin = Origin { span: *span, ..origin };
        match self.needs.depth {
            Depth::Stacks => {
                let kept = weights.map_or(row.code, |it| {
                    code.heavy_part(row.code, it, self.request.narrowest_frame())
                });
                let known = if kept == row.code { Known::All } else { Known::Callers };
                self.groups.add_stack(&origin, &Row { code: kept, ..*row }, known, counts);
            }
            Depth::Lines => {
                let leaf = self.groups.leaf_of(&origin, row);
                self.groups.add_line(&origin, &leaf, counts);
            }
            Depth::Tasks | Depth::Functions => self.groups.add_task(&origin, row, counts),
        }
    }

    fn add_by_function(
        &mut self,
        origin: Origin<'_>,
        taken: &[Taken<'_>],
        measurer: &mut Measurer,
    ) {
        let has_times = self.needs.times;
        let are_alike = |a: &Taken<'_>, b: &Taken<'_>| {
            (a.row.task, a.row.event) == (b.row.task, b.row.event)
                && (!has_times || a.span == b.span)
        };
        let mut sum = Vec::new();
        for alike in taken.chunk_by(are_alike) {
            for of_stack in alike.chunk_by(|a, b| a.row.code == b.row.code) {
                sum.clear();
                sum.extend_from_slice(of_stack[0].counts);
                of_stack[1..].iter().for_each(|it| crate::sums::add(&mut sum, it.counts));
                measurer.add_leaf(origin.code, of_stack[0].row.code, &sum);
                if self.needs.totals.is_some() {
                    measurer.add_totals(origin.code, of_stack[0].row.code, &sum);
                }
            }
            let (Taken { row, span, .. }, groups) = (&alike[0], &mut self.groups);
            let origin = Origin { span: *span, ..origin };
            measurer.drain(|measure, frame, counts| {
                groups.add_measure(&origin, measure, &row.with_only(frame), counts);
            });
        }
    }

    /// A window that is cut has its share of it.
    fn add_throttling_of(&mut self, dictionary: &Dictionary, window: &StoredWindow, read: Span) {
        let span = window.span.overlap(read);
        let share = span.length().div_duration_f64(window.span.length());
        // The segment's own tasks must keep their numbers, so these are a file by themselves.
        let (mut tasks, mut throttled) = (crate::tasks::Tasks::default(), Vec::new());
        for (&series, starvation) in &window.heading.starvation {
            if starvation.is_own_throttling() {
                let series = tasks.add_series(dictionary.tasks.labels(series));
                let time = starvation.throttled_ns;
                let time = if span == window.span { time } else { (time as f64 * share) as u64 };
                throttled.push((tasks.add_task(Task::whole(series)), time));
            }
        }
        if throttled.is_empty() {
            return;
        }
        let origin =
            Origin { code: &dictionary.code, tasks: &tasks, columns: &Default::default(), span };
        self.chooser.begin_file(true);
        self.groups.begin_file();
        throttled.into_iter().for_each(|(task, time)| self.add_throttling(origin, task, time));
        self.chooser.begin_file(true);
        self.groups.begin_file();
    }
}
