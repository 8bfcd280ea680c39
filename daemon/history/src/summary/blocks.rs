//! Adds the code in rollups' blocks, a service at a time.
//!
//! A service has much the same functions in every rollup. Taken together they stay in the CPU's cache,
//! which makes a large host's report twice as fast as going file by file.

use std::ops::ControlFlow;

use cgperf_profile::{Labels, SymbolsOnly};
use indexmap::IndexMap;

use super::Summary;
use super::groups::{Known, Origin};
use super::request::Depth;
use super::tasks::Verdict;
use crate::code::{Mark, Measure, Measurer};
use crate::ids::Id;
use crate::rollup::{Block, BlockEntry, Index, Part, Wanted, read_ahead};
use crate::rows::Row;
use crate::sums::{ColumnMap, Scale};
use crate::tasks::owner_of;
use crate::{Hasher, Span};

const MAX_PENDING_BYTES: usize = 16 << 20;

/// A rollup whose index has been counted, and whose blocks are still to add.
pub struct Pending {
    /// With only the blocks that have selected tasks.
    pub index: Index,
    pub span: Span,
    pub columns: ColumnMap,
    pub has_pids: bool,
    /// Of its selected samples.
    pub scale: Scale,
}

/// All blocks of the first service, then all of the next.
fn by_service(rollups: &[Pending]) -> (Vec<&Pending>, Vec<Wanted<'_>>) {
    let mut services = IndexMap::<Labels, Vec<_>, Hasher>::default();
    for rollup in rollups {
        let index = &rollup.index;
        for entry in &index.blocks {
            let owner = entry.totals.iter().next().map_or_else(Labels::default, |(row, _)| {
                owner_of(index.tasks.labels(index.tasks.task(row.task).series))
            });
            services.entry(owner).or_default().push((rollup, Wanted { index, entry }));
        }
    }
    services.into_values().flatten().unzip()
}

impl Summary<'_> {
    pub(super) fn postpone(&mut self, rollup: Pending) {
        self.pending.push(rollup);
        if self.pending.iter().map(|it| it.index.bytes()).sum::<usize>() > MAX_PENDING_BYTES {
            self.add_pending();
        }
    }

    fn parts(&self) -> &'static [Part] {
        match self.needs.depth {
            Depth::Functions if self.needs.totals.is_some() => {
                &[Part::Code, Part::Leaves, Part::Totals]
            }
            Depth::Tasks | Depth::Functions => &[Part::Code, Part::Leaves],
            Depth::Lines => &[Part::Code, Part::Leaves, Part::Lines],
            Depth::Stacks if self.needs.cut_stacks => &[Part::Code, Part::Stacks],
            Depth::Stacks => &[Part::Code, Part::Leaves, Part::Stacks],
        }
    }

    pub(super) fn add_pending(&mut self) {
        let (pending, mut measurer) = (std::mem::take(&mut self.pending), Measurer::default());
        let (rollups, wanted) = by_service(&pending);
        let stacks: usize = wanted.iter().map(|it| it.entry.stacks).sum();
        let is_crowded = self.request.drawn_frames.is_some_and(|most| stacks > most);
        self.for_blocks(&wanted, self.parts(), |summary, place, block| {
            let Pending { index, span, columns, has_pids, scale } = rollups[place];
            summary.chooser.begin_file(*has_pids);
            summary.groups.begin_file();
            let origin = Origin { code: &block.code, tasks: &index.tasks, columns, span: *span };
            if summary.needs.depth == Depth::Stacks && summary.needs.cut_stacks {
                summary.add_call_tree(block, &origin, is_crowded.then_some(scale));
            } else {
                summary.add_measures(block, wanted[place].entry, &origin, &mut measurer);
                summary.add_lines_and_stacks(block, &origin);
            }
        });
    }

    /// `add` gets each block that can be read, with its place in `wanted`.
    pub(super) fn for_blocks(
        &mut self,
        wanted: &[Wanted<'_>],
        parts: &[Part],
        mut add: impl FnMut(&mut Self, usize, &Block),
    ) {
        read_ahead(self.sources.disk, wanted, parts, |place, block| {
            match block {
                Ok(block) => {
                    add(self, place, &block);
                    self.keep_to_budget(block.code.bytes());
                }
                Err(error) => self.note_failure(wanted[place].index.path(), &error),
            }
            if self.proceeds() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
    }

    #[inline]
    pub(super) fn selects<C>(&mut self, origin: &Origin<'_>, row: &Row<C>) -> bool {
        self.chooser.task(origin.tasks, row.task) == Verdict::Selected
    }

    /// Any of the block's selected rows, if the request tells none of them from the others.
    fn common_row(&mut self, entry: &BlockEntry, origin: &Origin<'_>) -> Option<Row<Mark>> {
        let rows = entry.totals.iter().map(|(row, _)| row);
        let selected: Vec<_> = rows.filter(|row| self.selects(origin, row)).collect();
        let first = self.groups.group_of(origin, selected.first()?);
        selected.iter().all(|row| self.groups.group_of(origin, row) == first).then_some(selected[0])
    }

    fn add_measures(
        &mut self,
        block: &Block,
        entry: &BlockEntry,
        origin: &Origin<'_>,
        measurer: &mut Measurer,
    ) {
        let has_inlined = !matches!(self.request.query.symbols_only, SymbolsOnly::None);
        let common = self.common_row(entry, origin);
        measurer.set_width(origin.columns.old_width());
        // The totals come first, since they meet all frames in the dictionary's order.
        for measure in Measure::ALL.into_iter().rev() {
            if self.needs.effect_of(measure).is_none()
                || measure == Measure::Inlined && !has_inlined
            {
                continue;
            }
            for (row, counts) in block.measure(measure).iter() {
                match common {
                    _ if !self.selects(origin, &row) => {}
                    Some(_) => measurer.count(row.code, measure, counts),
                    None => self.groups.add_measure(origin, measure, &row, counts),
                }
            }
        }
        if let Some(row) = common {
            measurer.drain(|measure, frame, counts| {
                self.groups.add_measure(origin, measure, &row.with_only(frame), counts);
            });
        }
    }

    /// What they leave of a function's sums stays with that function.
    fn add_lines_and_stacks(&mut self, block: &Block, origin: &Origin<'_>) {
        for (row, counts) in block.lines.iter() {
            if self.selects(origin, &row) && self.groups.add_line(origin, &row, counts) {
                self.groups.take_from_leaf(origin, &row, counts);
            }
        }
        for (row, counts) in block.stacks.iter() {
            if self.selects(origin, &row) {
                self.groups.add_stack(origin, &row, Known::All, counts);
                let leaf = self.groups.leaf_of(origin, &row);
                self.groups.take_from_leaf(origin, &leaf, counts);
            }
        }
    }

    /// With a scale, frames that are too narrow to see are cut off.
    fn add_call_tree(&mut self, block: &Block, origin: &Origin<'_>, scale: Option<&Scale>) {
        let whole = block.stacks.iter().map(|it| (it, Known::All));
        let rows = whole.chain(block.cut_stacks.iter().map(|it| (it, Known::Callers)));

        let mut weights = vec![if scale.is_some() { 0.0 } else { 1.0 }; block.code.stacks()];
        if let Some(scale) = scale {
            for ((row, counts), _) in rows.clone().filter(|((row, _), _)| self.selects(origin, row))
            {
                weights[row.code.index()] += scale.weigh(counts);
            }
            block.code.add_callees(&mut weights);
        }
        let narrowest = self.request.narrowest_frame();
        for ((row, counts), known) in rows {
            if !self.selects(origin, &row) {
                continue;
            }
            let code = block.code.heavy_part(row.code, &weights, narrowest);
            let known = if code == row.code { known } else { Known::Callers };
            self.groups.add_stack(origin, &Row { code, ..row }, known, counts);
        }
    }
}
