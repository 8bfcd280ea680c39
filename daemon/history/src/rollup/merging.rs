//! Sums rollups into a coarser one, a service at a time.

use std::io;

use cgperf_profile::Labels;
use indexmap::IndexMap;

use super::block::BlockSums;
use super::folding::fold_series;
use super::writer::RollupWriter;
use super::{Block, BlockEntry, Index};
use crate::code::{Measure, Translation};
use crate::disk::{Unpacker, describe_damage, is_damage};
use crate::ids::{Id, SeriesId, TaskId};
use crate::rows::{Row, Rows};
use crate::sums::{ColumnMap, Scale, Sums};
use crate::tasks::{Task, owner_of};
use crate::{Hasher, PlainDisk};

/// A rollup, and what its ids become.
struct Input<'a> {
    index: &'a Index,
    columns: ColumnMap,
    tasks: Vec<TaskId>,
    width: usize,
}

#[derive(Default)]
struct Service<'a> {
    share: f32,
    blocks: Vec<(&'a Input<'a>, &'a BlockEntry)>,
}

impl Input<'_> {
    /// `change` gets each row with its new task and event.
    fn add<C: Id>(
        &self,
        rows: &Rows<C>,
        to: &mut Sums<Row<C>>,
        mut change: impl FnMut(Row<C>) -> Row<C>,
    ) {
        let mut moved = vec![0; self.width];
        for (row, counts) in rows.iter() {
            self.columns.apply(counts, &mut moved);
            let (task, event) = (self.tasks[row.task.index()], self.columns.event(row.event));
            to.add(change(Row { task, event, ..row }), &moved);
        }
    }

    fn add_block(&self, block: &Block, sums: &mut BlockSums, writer: &RollupWriter) {
        let (from, to, mut translation) = (&block.code, &mut sums.code, Translation::default());
        let mut move_frame = |row: Row<_>| Row {
            code: translation.frame(from, row.code, to).unwrap_or_default(),
            source: translation.source(from, row.source, to),
            ..row
        };
        for measure in Measure::ALL {
            self.add(block.measure(measure), &mut sums.measures[measure as usize], &mut move_frame);
        }
        self.add(&block.lines, &mut sums.lines, move_frame);
        let mut move_stack =
            |row: Row<_>| Row { code: translation.stack(from, row.code, to), ..row };
        self.add(&block.stacks, &mut sums.stacks, &mut move_stack);
        self.add(&block.cut_stacks, &mut sums.cut_stacks, move_stack);
        let floor = |row: Row<_>| Row { time: row.time.floor(writer.resolution), ..row };
        self.add(&block.timeline, &mut sums.timeline, floor);
    }
}

/// Damage is told of in the rollup. Any other error may pass, so the work is tried again.
pub fn noting_damage<T: Default>(
    outcome: io::Result<T>,
    path: &std::path::Path,
    writer: &mut RollupWriter,
) -> io::Result<T> {
    outcome.or_else(|error| {
        if !is_damage(&error) && error.kind() != io::ErrorKind::NotFound {
            return Err(error);
        }
        let sentence = match error.kind() {
            io::ErrorKind::NotFound => format!("The history file {} is missing.", path.display()),
            _ => describe_damage(path, &error),
        };
        tracing::warn!("{sentence}");
        writer.heading.add_note(&sentence);
        Ok(T::default())
    })
}

fn series_weights(indexes: &[Index], scale: &Scale) -> IndexMap<Labels, f32, Hasher> {
    let mut weights = IndexMap::<_, f32, _>::default();
    for Index { tasks, blocks, heading, .. } in indexes {
        for labels in &tasks.series {
            weights.entry(labels.clone()).or_default();
        }
        for (row, counts) in blocks.iter().flat_map(|block| block.totals.iter()) {
            weights[tasks.labels(tasks.task(row.task).series)] += scale.weigh(counts);
        }
        // A quota above holds back all below it, and has no samples of its own.
        for (&series, _) in heading.starvation.iter().filter(|(_, it)| it.throttled_ns > 0) {
            weights[tasks.labels(series)] += 1e-4;
        }
    }
    weights
}

fn add_heading<'a>(
    index: &'a Index,
    series: &[SeriesId],
    writer: &mut RollupWriter,
) -> io::Result<Input<'a>> {
    index.heading.spans.iter().for_each(|span| writer.heading.add_span(*span));
    writer.heading.add_losses_and_notes(&index.heading);
    writer.has_folded_tasks |= index.has_folded_tasks;
    for (id, starvation) in &index.heading.starvation {
        writer.heading.add_starvation(series[id.index()], starvation);
    }
    for (id, span) in &index.activity {
        writer.note_activity(series[id.index()], *span);
    }
    let move_task = |task: &Task| {
        writer.tasks.add_task(Task { series: series[task.series.index()], ..task.clone() })
    };
    let tasks: Vec<_> = index.tasks.tasks.iter().map(move_task).collect();

    let throttling = index.read_throttling(&PlainDisk, &mut Unpacker::default());
    for (row, counts) in noting_damage(throttling, index.path(), writer)?.iter() {
        writer.add_throttling(tasks[row.task.index()], row.time, counts[0]);
    }
    let columns = writer.heading.add_columns(&index.heading.columns);
    Ok(Input { index, columns, tasks, width: writer.heading.width() })
}

/// `indexes` are oldest first.
pub fn merge(writer: &mut RollupWriter, indexes: &[Index]) -> io::Result<()> {
    let blocks = indexes.iter().flat_map(|index| &index.blocks);
    let scale = Scale::of(blocks.flat_map(|block| block.totals.iter()).map(|(_, counts)| counts));
    let folded = fold_series(series_weights(indexes, &scale));
    writer.has_folded_tasks |= !folded.is_empty();
    writer.resolution = indexes.iter().map(|it| it.resolution).fold(writer.resolution, Ord::max);

    let mut inputs = Vec::new();
    for index in indexes {
        let move_series = |labels| writer.tasks.add_series(folded.get(labels).unwrap_or(labels));
        let series: Vec<_> = index.tasks.series.iter().map(move_series).collect();
        inputs.push(add_heading(index, &series, writer)?);
    }

    let mut services = IndexMap::<Labels, Service<'_>, Hasher>::default();
    for input in &inputs {
        for entry in &input.index.blocks {
            let Some((first, _)) = entry.totals.iter().next() else { continue };
            let series = writer.tasks.task(input.tasks[first.task.index()]).series;
            let service = services.entry(owner_of(writer.tasks.labels(series))).or_default();
            service.share += entry.totals.iter().map(|(_, it)| scale.weigh(it)).sum::<f32>();
            service.blocks.push((input, entry));
        }
    }

    let mut unpacker = Unpacker::default();
    for Service { share, blocks } in services.into_values() {
        let mut sums = BlockSums::default();
        for (input, entry) in blocks {
            if sums.is_full() {
                writer.add_block(std::mem::take(&mut sums), share / 2.0)?;
            }
            let outcome = input.index.read_block(&PlainDisk, entry, &mut unpacker).map(Some);
            if let Some(block) = noting_damage(outcome, input.index.path(), writer)? {
                input.add_block(&block, &mut sums, writer);
                input.add(&entry.totals, &mut sums.totals, |row| row);
                sums.lacks_lines |= entry.lacks_lines;
            }
        }
        writer.add_block(sums, share)?;
    }
    Ok(())
}
