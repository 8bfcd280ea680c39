//! One service's sums while a rollup is made, and what is stored of them.

use hashbrown::HashMap;
use indexmap::IndexMap;

use super::StoredPart;
use super::folding::{Allowance, TaskSize};
use crate::Hasher;
use crate::code::{Code, CodeBuilder, CodeLengths, Mark, Measure, Translation};
use crate::ids::{FrameId, Id, StackId, TaskId};
use crate::rows::{Row, StoredRows};
use crate::sums::{Scale, Sums, is_zero, threshold};

/// A service with more gets a further block.
const MAX_BYTES: usize = 16 << 20;

#[derive(Default)]
pub struct BlockSums {
    pub code: CodeBuilder,
    pub totals: Sums<Row<Mark>>,
    pub measures: [Sums<Row<FrameId>>; Measure::ALL.len()],
    pub lines: Sums<Row<FrameId>>,
    pub stacks: Sums<Row<StackId>>,
    pub cut_stacks: Sums<Row<StackId>>,
    pub timeline: Sums<Row<Mark>>,
    /// Some were dropped before they got here.
    pub lacks_lines: bool,
}

pub struct PackedBlock {
    /// In the order of [`super::Part`].
    pub parts: [StoredPart; 6],
    pub totals: StoredRows,
    pub stacks: usize,
    pub lacks_stacks: bool,
    pub lacks_lines: bool,
}

fn stored<C: Id>(sums: &Sums<Row<C>>) -> StoredRows {
    StoredRows::of(sums.iter().filter(|(_, counts)| !is_zero(counts)))
}

fn tables<const N: usize>(tables: [StoredRows; N]) -> StoredPart {
    StoredPart { code: None, tables: tables.into() }
}

impl BlockSums {
    pub fn is_full(&self) -> bool {
        let of_frames: usize = self.measures.iter().chain([&self.lines]).map(Sums::bytes).sum();
        let of_stacks = self.stacks.bytes() + self.cut_stacks.bytes();
        self.code.bytes() + of_frames + of_stacks + self.timeline.bytes() > MAX_BYTES
    }

    pub fn scale(&self) -> Scale {
        Scale::of(self.totals.iter().map(|(_, counts)| counts))
    }

    pub fn task_sizes(&self) -> IndexMap<TaskId, TaskSize, Hasher> {
        let (scale, mut sizes) = (self.scale(), IndexMap::<_, TaskSize, _>::default());
        for (row, counts) in self.totals.iter() {
            sizes.entry(row.task).or_default().weight += scale.weigh(counts);
        }
        for (row, _) in self.measures[Measure::Total as usize].iter() {
            sizes.entry(row.task).or_default().rows += 1;
        }
        sizes
    }

    /// Sorted names compress best.
    fn frames_in_order(code: &Code) -> Vec<FrameId> {
        let mut frames: Vec<FrameId> = (0..code.frames.len()).map(Id::at).collect();
        frames.sort_unstable_by_key(|&id| {
            let function = code.function(id);
            (function.file, code.text(function.name))
        });
        frames
    }

    /// Keeps what the allowance has room for. `task_of` gives each task its id in the file.
    pub fn pack(
        self,
        allowance: Allowance,
        mut task_of: impl FnMut(TaskId) -> TaskId,
    ) -> PackedBlock {
        let (scale, from) = (self.scale(), self.code.code());
        let mut tasks = HashMap::new();
        let mut task = |id| *tasks.entry(id).or_insert_with(|| task_of(id));
        let (mut to, mut translation) = (CodeBuilder::default(), Translation::default());
        for frame in Self::frames_in_order(from) {
            translation.frame(from, frame, &mut to);
        }

        let mut move_frames = |sums: &Sums<Row<FrameId>>| {
            sums.regrouped(|row, _| {
                let code = translation.frame(from, row.code, &mut to)?;
                Some(Row { task: task(row.task), code, ..row })
            })
        };
        let [own, inlined, total, namesake, file_total] =
            self.measures.each_ref().map(|sums| stored(&move_frames(sums)));
        let all_lines = move_frames(&self.lines);
        let least =
            threshold(all_lines.iter().map(|it| scale.weigh(it.1)).collect(), allowance.lines);
        let lines = all_lines.regrouped(|row, counts| {
            let is_kept = scale.weigh(counts) > least;
            is_kept.then(|| Row { source: translation.source(from, row.source, &mut to), ..row })
        });

        let mut weights = vec![0.0; from.stacks()];
        let all_stacks = self.stacks.iter().map(|it| (it, false));
        let all_stacks = all_stacks.chain(self.cut_stacks.iter().map(|it| (it, true)));
        for ((row, counts), _) in all_stacks.clone() {
            weights[row.code.index()] += scale.weigh(counts);
        }
        from.add_callees(&mut weights);
        let least = threshold(weights.clone(), allowance.stacks);
        let (mut stacks, mut cut_stacks) = (Sums::default(), Sums::default());
        for ((row, counts), was_cut) in all_stacks {
            let kept = from.heavy_part(row.code, &weights, least);
            let code = translation.stack(from, kept, &mut to);
            let table = if was_cut || kept != row.code { &mut cut_stacks } else { &mut stacks };
            table.add(Row { task: task(row.task), code, ..row }, counts);
        }

        let mut move_marks = |sums: &Sums<Row<Mark>>| {
            stored(&sums.regrouped(|row, _| Some(Row { task: task(row.task), ..row })))
        };
        let mut code = to.code().stored_since(CodeLengths::default());
        let of_stacks = StoredPart {
            code: Some(code.split_off_stacks()),
            tables: vec![stored(&stacks), stored(&cut_stacks)],
        };
        PackedBlock {
            totals: move_marks(&self.totals),
            parts: [
                StoredPart { code: Some(code), tables: Vec::new() },
                tables([own, inlined]),
                tables([total, namesake, file_total]),
                tables([stored(&lines)]),
                of_stacks,
                tables([move_marks(&self.timeline)]),
            ],
            stacks: to.code().stacks(),
            lacks_stacks: cut_stacks.len() > 0,
            lacks_lines: self.lacks_lines || lines.len() < all_lines.len(),
        }
    }
}
