//! Keeps a query within its memory. The lightest groups lose their finest key, and no count is lost.

use std::collections::BTreeMap;

use hashbrown::HashMap;

use super::groups::{Group, Groups, Known};
use super::request::Depth;
use crate::code::{Code, Translation};
use crate::ids::{CellsId, FileId, Id, StackId};
use crate::sums::{Scale, is_zero, threshold};

/// What a table's row, each of its cells, and each of its frames take.
const ROW_BYTES: usize = 128;
const CELL_BYTES: usize = 48;
const FRAME_BYTES: usize = 256;
const LABELS_BYTES: usize = 384;

impl Groups<'_> {
    /// With the table that is to be made of them.
    pub fn bytes(&self) -> usize {
        let of_counts = self.lanes() * 32 + 8 * self.sums.width();
        let of_row = ROW_BYTES + CELL_BYTES * self.request.query.keys.len() + of_counts;
        let of_stacks = match self.needs.depth {
            Depth::Stacks => {
                let leaves = if self.needs.offsets { self.sums.len() } else { 0 };
                (self.code.code().frames.len() + leaves) * FRAME_BYTES + 8 * self.stack_frames
            }
            _ => 0,
        };
        let of_labels = (self.cells.len() + self.owners.len()) * LABELS_BYTES;
        self.sums.bytes() + self.code.bytes() + self.sums.len() * of_row + of_stacks + of_labels
    }

    /// Gives each group the key that `change` returns, and forgets all that is then unused.
    fn rebuild(&mut self, mut change: impl FnMut(Group, &[u64]) -> Group) {
        let old = std::mem::replace(self, Groups::new(self.request, self.needs));
        let (from, mut translation) = (old.code.code(), Translation::default());
        let mut of_leaves = Translation::new(self.request.shape_of_leaves());
        // They say how finely each file was named.
        for file in (0..from.files.len().min(1 << 12)).map(FileId::at) {
            translation.keep_file(from, file, &mut self.code);
        }
        self.sums = old.sums.regrouped(|group, counts| {
            let group = (!is_zero(counts)).then(|| change(group, counts))?;
            let of_frame =
                if group.known == Known::Leaf { &mut of_leaves } else { &mut translation };
            let frame = of_frame.frame(from, group.frame, &mut self.code).unwrap_or_default();
            Some(Group {
                cells: Id::at(self.cells.insert_full(old.cells[group.cells.index()].clone()).0),
                owner: Id::at(self.owners.insert_full(old.owners[group.owner.index()].clone()).0),
                stack: translation.stack(from, group.stack, &mut self.code),
                frame,
                source: translation.source(from, group.source, &mut self.code),
                ..group
            })
        });
        self.stack_frames = self.sums.iter().map(|(it, _)| self.code.code().depth(it.stack)).sum();
    }

    fn scale(&self) -> Scale {
        Scale::of(self.sums.iter().map(|(_, counts)| counts))
    }

    /// Keeps the `most` heaviest stacks, callers included. The others end at a caller that is kept.
    fn cut_stacks(&mut self, most: usize) {
        let (code, scale) = (self.code.code(), self.scale());
        let mut weights = vec![0.0; code.stacks()];
        for (group, counts) in self.sums.iter() {
            weights[group.stack.index()] += scale.weigh(counts);
        }
        code.add_callees(&mut weights);
        let least = threshold(weights.clone(), most);
        self.end_stacks_at(|code, group| code.heavy_part(group.stack, &weights, least));
    }

    /// `kept_of` gives a group's own stack, or that of one of its callers.
    fn end_stacks_at(&mut self, kept_of: impl Fn(&Code, Group) -> StackId) {
        let used = self.sums.iter().filter(|(_, counts)| !is_zero(counts));
        let mut kept: Vec<_> = used.map(|(group, _)| kept_of(self.code.code(), group)).collect();
        kept.reverse();
        self.rebuild(|group, _| match kept.pop() {
            Some(stack) if stack != group.stack => {
                Group { stack, known: Known::Callers, offset: 0, source: Id::at(0), ..group }
            }
            _ => group,
        });
    }

    /// Leaves just the frames that are wide enough to see, and no more than `most`. Those under other
    /// labels are drawn apart, and so count apart.
    pub(super) fn cut_for_drawing(&mut self, most: usize) {
        let (code, scale) = (self.code.code(), self.scale());
        // Callees have higher ids, so each frame's width is whole by the time that it is taken.
        let mut unsummed = BTreeMap::<(StackId, CellsId), f32>::new();
        for (group, counts) in self.sums.iter() {
            *unsummed.entry((group.stack, group.cells)).or_default() += scale.weigh(counts);
        }
        let mut widths = HashMap::new();
        while let Some(((stack, cells), width)) =
            unsummed.pop_last().filter(|it| it.0.0 != Id::at(0))
        {
            widths.insert((stack, cells), width);
            *unsummed.entry((code.call(stack).caller, cells)).or_default() += width;
        }

        let least =
            threshold(widths.values().copied().collect(), most).max(self.request.narrowest_frame());
        self.end_stacks_at(|code, Group { mut stack, cells, .. }| {
            while widths.get(&(stack, cells)).is_some_and(|&width| width <= least) {
                stack = code.call(stack).caller;
            }
            stack
        });
    }

    /// The same samples, with less that is known of them.
    fn blurred(&self, group: Group, known: Known) -> Group {
        let Group { cells, owner, event, time, .. } = group;
        let plain = Group { cells, event, time, known, ..Group::default() };
        match known {
            Known::Leaf if self.needs.depth == Depth::Stacks => {
                Group { owner, frame: self.code.code().call(group.stack).frame, ..plain }
            }
            Known::Leaf => Group { owner, frame: group.frame, ..plain },
            Known::NoKeys => Group { known, ..Group::default() },
            _ => plain,
        }
    }

    /// Of the groups that are still `from` and no better, the lighter half becomes `to`.
    fn blur(&mut self, from: &[Known], to: Known) {
        let scale = self.scale();
        let used = || self.sums.iter().filter(|(_, counts)| !is_zero(counts));
        let mut ranked: Vec<_> = (used().enumerate())
            .filter(|(_, (group, _))| from.contains(&group.known))
            .map(|(place, (_, counts))| (scale.weigh(counts), place))
            .collect();
        ranked.sort_unstable_by(|a, b| b.0.total_cmp(&a.0));
        let mut changed: Vec<_> = used().map(|(group, _)| group).collect();
        for &(_, place) in &ranked[ranked.len() / 2..] {
            changed[place] = self.blurred(changed[place], to);
        }
        let mut changed = changed.into_iter();
        self.rebuild(|group, _| changed.next().unwrap_or(group));
    }

    fn shrink(&mut self) {
        // A few heavy groups are worth keeping whole while there are many coarser ones.
        let are_many = |known: &[Known]| {
            self.sums.iter().filter(|(it, _)| known.contains(&it.known)).count()
                > self.sums.len() / 8
        };
        let stacks = self.code.code().stacks();
        match self.needs.depth {
            Depth::Stacks if self.needs.cut_stacks && stacks > 64 => self.cut_stacks(stacks / 2),
            Depth::Stacks | Depth::Lines if !self.needs.cut_stacks && are_many(&[Known::All]) => {
                self.blur(&[Known::All], Known::Leaf);
            }
            _ if self.request.query.has_code()
                && are_many(&[Known::All, Known::Callers, Known::Leaf]) =>
            {
                self.blur(&[Known::All, Known::Callers, Known::Leaf], Known::Nothing);
            }
            _ => {
                self.blur(&[Known::All, Known::Callers, Known::Leaf, Known::Nothing], Known::NoKeys)
            }
        }
    }

    pub fn keep_to_budget(&mut self) {
        if let Some(most) = self.request.drawn_frames
            && self.code.code().stacks() / 16 > most
        {
            self.cut_stacks(4 * most);
        }
        if self.bytes() > self.request.budget {
            // With room to spare, or the next rows would bring it on again.
            while self.bytes() > self.request.budget / 4 * 3 && self.sums.len() > 16 {
                self.shrink();
            }
        }
    }
}
