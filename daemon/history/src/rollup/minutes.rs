//! Sums a segment's windows into a rollup.

use std::io;

use cgperf_profile::Labels;
use indexmap::IndexSet;

use super::block::BlockSums;
use super::writer::RollupWriter;
use crate::code::{Measurer, Translation};
use crate::ids::{FrameId, Id, StackId, TaskId};
use crate::rows::Row;
use crate::segment::{Dictionary, StoredWindow};
use crate::store::Tier;
use crate::sums::{ColumnMap, Scale};
use crate::tasks::{Task, owner_of};
use crate::{Hasher, Span, WINDOW};

/// One of a segment's tasks, as the rollup knows it.
#[derive(Clone, Copy)]
struct KnownTask {
    owner: u32,
    task: TaskId,
    /// Stands for its whole series.
    whole: TaskId,
}

/// Where a row is. Sorted, they bring each service's rows together, and equal stacks within those.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct RowPlace {
    owner: u32,
    task: TaskId,
    event: u16,
    stack: StackId,
    window: u32,
    index: u32,
}

struct Summing<'a> {
    dictionary: &'a Dictionary,
    windows: &'a [StoredWindow],
    columns: Vec<ColumnMap>,
    /// By their ids in the segment.
    tasks: Vec<Option<KnownTask>>,
    writer: &'a mut RollupWriter,
    sums: BlockSums,
    translation: Translation,
    measurer: Measurer,
}

impl Summing<'_> {
    fn add_heading(&mut self, window: &StoredWindow) -> ColumnMap {
        let writer = &mut *self.writer;
        if window.span.length() > WINDOW {
            let blocks = Tier::rollups().map(|tier| tier.facts().block);
            let holding = blocks.into_iter().find(|block| *block >= window.span.length());
            writer.resolution = writer.resolution.max(holding.unwrap_or(writer.resolution));
        }
        writer.heading.add_span(window.span);
        writer.heading.add_losses_and_notes(&window.heading);
        for (&series, starvation) in &window.heading.starvation {
            let series = writer.tasks.add_series(self.dictionary.tasks.labels(series));
            writer.heading.add_starvation(series, starvation);
            if starvation.is_own_throttling() {
                let whole = writer.tasks.add_task(Task::whole(series));
                writer.add_throttling(whole, window.span.start, starvation.throttled_ns);
            }
        }
        writer.heading.add_columns(&window.heading.columns)
    }

    fn places(&mut self) -> Vec<RowPlace> {
        let mut owners = IndexSet::<Labels, Hasher>::default();
        let (from, to) = (&self.dictionary.tasks, &mut self.writer.tasks);
        let mut places = Vec::with_capacity(self.windows.iter().map(|it| it.rows.len()).sum());
        for (window, stored) in (0..).zip(self.windows) {
            for (index, (row, _)) in (0..).zip(stored.rows.iter()) {
                let known = self.tasks[row.task.index()].get_or_insert_with(|| {
                    let labels = from.labels(from.task(row.task).series);
                    let series = to.add_series(labels);
                    KnownTask {
                        owner: owners.insert_full(owner_of(labels)).0 as u32,
                        task: to.add_task(Task { series, ..from.task(row.task).clone() }),
                        whole: to.add_task(Task::whole(series)),
                    }
                });
                let event = self.columns[window as usize].event(row.event);
                let (owner, task, stack) = (known.owner, row.task, row.code);
                places.push(RowPlace { owner, task, event, stack, window, index });
            }
        }
        places.sort_unstable();
        places
    }

    /// They agree on task, event and stack.
    fn add_stack(&mut self, places: &[RowPlace], known: KnownTask) {
        let (code, RowPlace { task, event, stack, .. }) = (&self.dictionary.code, places[0]);
        let mark = code.mark(stack).in_thread(&self.dictionary.tasks.task(task).comm);
        let translated = self.translation.stack(code, stack, &mut self.sums.code);
        let key = Row { task: known.task, event, code: translated, ..Row::default() };
        let leaf = key.with_only(self.sums.code.code().call(translated).frame);

        let width = self.writer.heading.width();
        let mut numbers = vec![0; 2 * width];
        let (counts, sum) = numbers.split_at_mut(width);
        let mut active: Option<Span> = None;
        for place in places {
            let window = &self.windows[place.window as usize];
            let (row, stored_counts) = window.rows.get(place.index as usize);
            self.columns[place.window as usize].apply(stored_counts, counts);
            crate::sums::add(sum, counts);

            let source = self.translation.source(code, row.source, &mut self.sums.code);
            self.sums.lines.add(Row { offset: row.offset, source, ..leaf }, counts);
            let time = window.span.start.floor(self.writer.resolution);
            self.sums.timeline.add(Row { task: known.whole, time, ..key.with_only(mark) }, counts);
            let span = if window.has_slots { row.span() } else { window.span };
            active = Some(active.map_or(span, |known| known.hull(span)));
        }
        let series = self.writer.tasks.task(known.task).series;
        self.writer.note_activity(series, active.unwrap_or_default());
        self.sums.totals.add(key.with_only(mark), sum);
        self.sums.stacks.add(key, sum);
        self.measurer.add_leaf(self.sums.code.code(), translated, sum);
        self.measurer.add_totals(self.sums.code.code(), translated, sum);
    }

    fn end_task(&mut self, task: TaskId, event: u16) {
        self.measurer.drain(|measure, code: FrameId, counts| {
            self.sums.measures[measure as usize]
                .add(Row { task, event, code, ..Row::default() }, counts);
        });
    }

    fn end_block(&mut self, share: f32) -> io::Result<()> {
        self.translation.clear();
        self.writer.add_block(std::mem::take(&mut self.sums), share)
    }

    fn add_service(&mut self, places: &[RowPlace], share: f32) -> io::Result<()> {
        for of_task in places.chunk_by(|a, b| (a.task, a.event) == (b.task, b.event)) {
            let RowPlace { task, event, .. } = of_task[0];
            let Some(known) = self.tasks[task.index()] else { continue };
            for of_stack in of_task.chunk_by(|a, b| a.stack == b.stack) {
                self.add_stack(of_stack, known);
                if self.sums.is_full() {
                    self.end_task(known.task, event);
                    self.end_block(share / 2.0)?;
                }
            }
            self.end_task(known.task, event);
        }
        self.end_block(share)
    }
}

/// Each service in the windows gets a block.
pub fn add_windows(
    writer: &mut RollupWriter,
    dictionary: &Dictionary,
    windows: &[StoredWindow],
) -> io::Result<()> {
    let mut summing = Summing {
        dictionary,
        windows,
        columns: Vec::new(),
        tasks: vec![None; dictionary.tasks.tasks.len()],
        writer,
        sums: BlockSums::default(),
        translation: Translation::default(),
        measurer: Measurer::default(),
    };
    summing.columns = windows.iter().map(|window| summing.add_heading(window)).collect();
    let counts_at =
        |place: &RowPlace| windows[place.window as usize].rows.get(place.index as usize).1;
    let places = summing.places();
    let scale = Scale::of(places.iter().map(counts_at));
    for of_service in places.chunk_by(|a, b| a.owner == b.owner) {
        let share =
            of_service.iter().map(|place| f64::from(scale.weigh(counts_at(place)))).sum::<f64>();
        summing.add_service(of_service, share as f32)?;
    }
    Ok(())
}
