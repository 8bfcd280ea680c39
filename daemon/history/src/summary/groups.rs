//! Sums by the keys that were asked for, and by nothing else.

use cgperf_profile::{Key, Labels};
use indexmap::IndexSet;

use super::request::{Depth, Effect, Needs, Request};
use super::tasks::cells_of;
use crate::code::{Code, CodeBuilder, Measure, Translation};
use crate::ids::{CellsId, FrameId, Id, Memo, OwnerId, SourceId, StackId, TaskId};
use crate::rows::Row;
use crate::sums::{ColumnMap, Sums};
use crate::tasks::{Tasks, owner_of};
use crate::{Hasher, Span, UnixMs};

/// Sums of a time that has more steps than this all go to the first.
const MAX_SPREAD: u32 = 1 << 14;
const GUESSES: usize = 1 << 15;

/// How much is known of a group's code.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Known {
    #[default]
    All,
    /// Its stack is that of some caller.
    Callers,
    /// Only its leaf's function.
    Leaf,
    Nothing,
    /// It has lost the other keys too.
    NoKeys,
}

/// What the request has no key for keeps its default.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Group {
    pub cells: CellsId,
    /// Set where debug information may yet be needed.
    pub owner: OwnerId,
    pub event: u16,
    pub time: UnixMs,
    pub stack: StackId,
    /// Where it has no stack.
    pub frame: FrameId,
    pub offset: u64,
    pub source: SourceId,
    pub known: Known,
}

/// What the rows that are being added refer to.
#[derive(Clone, Copy)]
pub struct Origin<'a> {
    pub code: &'a Code,
    pub tasks: &'a Tasks,
    pub columns: &'a ColumnMap,
    /// The time that they stand for.
    pub span: Span,
}

pub struct Groups<'a> {
    pub(super) request: &'a Request,
    pub(super) needs: Needs,
    /// With totals, each count is followed by its total.
    pub(super) sums: Sums<Group>,
    pub(super) code: CodeBuilder,
    pub(super) cells: IndexSet<Labels, Hasher>,
    pub(super) owners: IndexSet<Labels, Hasher>,
    /// The frames of all groups' stacks.
    pub(super) stack_frames: usize,
    /// The rows that are being added have slots, so one that has several is spread evenly over them.
    pub(super) has_slots: bool,
    is_by_event: bool,
    translation: Translation,
    of_leaves: Translation,
    tasks: Memo<TaskId, (CellsId, OwnerId)>,
    /// Places in `sums`, which are checked. Unlike its hash table they stay in the CPU's cache.
    guesses: Vec<u32>,
    /// For each stack, whether it has a frame that may yet get a name.
    has_unnamed: Vec<bool>,
}

impl<'a> Groups<'a> {
    pub fn new(request: &'a Request, needs: Needs) -> Self {
        Self {
            request,
            needs,
            sums: Sums::default(),
            code: CodeBuilder::default(),
            cells: IndexSet::from_iter([Labels::default()]),
            owners: IndexSet::from_iter([Labels::default()]),
            stack_frames: 0,
            has_slots: false,
            is_by_event: request.has(&Key::EVENT),
            translation: Translation::new(request.shape()),
            of_leaves: Translation::new(request.shape_of_leaves()),
            tasks: Memo::default(),
            guesses: vec![0; GUESSES],
            has_unnamed: vec![false],
        }
    }

    /// The next rows have other tasks, and another dictionary.
    pub fn begin_file(&mut self) {
        self.tasks.clear();
        self.translation.clear();
        self.of_leaves.clear();
    }

    pub(super) fn lanes(&self) -> usize {
        1 + usize::from(self.needs.totals.is_some())
    }

    #[inline]
    pub fn group_of<C>(&mut self, origin: &Origin<'_>, row: &Row<C>) -> Group {
        let (cells, owner) = self.tasks.get(row.task).unwrap_or_else(|| {
            let cells = self.cells.insert_full(cells_of(self.request, origin.tasks, row.task)).0;
            let series = origin.tasks.labels(origin.tasks.task(row.task).series);
            let owner = match self.translation.shape.has_name {
                true => self.owners.insert_full(owner_of(series)).0,
                false => 0,
            };
            self.tasks.set(row.task, (Id::at(cells), Id::at(owner)))
        });
        let event = if self.is_by_event { origin.columns.event(row.event) } else { 0 };
        Group { cells, owner, event, ..Group::default() }
    }

    fn is_unnamed(&self, frame: FrameId) -> bool {
        let function = self.code.code().function(frame);
        function.offset != 0 && self.code.code().is_resolvable(function)
    }

    #[inline]
    fn needs_owner(&mut self, group: &Group) -> bool {
        while self.has_unnamed.len() <= group.stack.index() {
            let call = self.code.code().call(Id::at(self.has_unnamed.len()));
            self.has_unnamed
                .push(self.has_unnamed[call.caller.index()] || self.is_unnamed(call.frame));
        }
        self.needs.lines && group.offset != 0
            || self.has_unnamed[group.stack.index()]
            || self.is_unnamed(group.frame)
    }

    #[inline]
    fn place_of(&mut self, group: Group) -> usize {
        // One service's ids are close together, and so are the guesses for them.
        let variant = 2 * group.cells.index() + usize::from(group.known == Known::All);
        let slot = (group.frame.index() + group.stack.index() + 4099 * variant) % GUESSES;
        let guess = self.guesses[slot] as usize;
        if self.sums.key_at(guess) == Some(&group) {
            return guess;
        }
        let (before, place) = (self.sums.len(), self.sums.place_of(group));
        if place == before {
            self.stack_frames += self.code.code().depth(group.stack);
        }
        self.guesses[slot] = place as u32;
        place
    }

    #[inline]
    fn apply(&mut self, group: Group, columns: &ColumnMap, effect: Effect, counts: &[u64]) {
        let (lanes, place) = (self.lanes(), self.place_of(group));
        let sums = self.sums.counts_at(place, lanes * columns.width());
        let lane = usize::from(matches!(effect, Effect::AddToTotal | Effect::SubtractFromTotal));
        let is_added = matches!(effect, Effect::AddToOwn | Effect::AddToTotal);
        for (place, count) in columns.places(counts) {
            let sum = &mut sums[place * lanes + lane];
            *sum = if is_added { sum.wrapping_add(count) } else { sum.wrapping_sub(count) };
        }
    }

    /// The parts add up to the whole, but for those outside the request's range.
    fn spread(&mut self, group: Group, origin: &Origin<'_>, effect: Effect, counts: &[u64]) {
        let (Origin { span, .. }, whole) = (*origin, origin.span.length().as_millis());
        let until = |count: u64, time: UnixMs| {
            (u128::from(count) * time.since(span.start).as_millis() / whole) as u64
        };
        let mut left = span.overlap(self.request.span);
        while left.start < left.end {
            let step = self.request.steps.around(left.start);
            let part = step.overlap(left);
            let parts: Vec<_> =
                counts.iter().map(|&it| until(it, part.end) - until(it, part.start)).collect();
            self.apply(Group { time: step.start, ..group }, origin.columns, effect, &parts);
            left.start = part.end;
        }
    }

    #[inline]
    fn add(&mut self, mut group: Group, origin: &Origin<'_>, effect: Effect, counts: &[u64]) {
        if !self.needs_owner(&group) {
            group.owner = OwnerId::default();
        }
        if self.needs.times {
            let (steps, span) = (self.request.steps, origin.span);
            let step = steps.around(span.start);
            let is_split = !span.is_within(step.overlap(self.request.span));
            let lasts = self.has_slots && span.length() > crate::SLOT;
            if (steps.is_spread || lasts) && is_split && span.length() / MAX_SPREAD < steps.length {
                return self.spread(group, origin, effect, counts);
            }
            group.time = step.start;
        }
        self.apply(group, origin.columns, effect, counts);
    }

    /// For a request without a key of the code.
    #[inline]
    pub fn add_task<C>(&mut self, origin: &Origin<'_>, row: &Row<C>, counts: &[u64]) {
        let group = self.group_of(origin, row);
        self.add(group, origin, Effect::AddToOwn, counts);
    }

    /// Where lines or stacks are asked for, it counts as samples of which only the leaf is known.
    #[inline]
    pub fn add_measure(
        &mut self,
        origin: &Origin<'_>,
        measure: Measure,
        row: &Row<FrameId>,
        counts: &[u64],
    ) {
        let Some(effect) = self.needs.effect_of(measure) else { return };
        if measure != Measure::Inlined
            || self.translation.is_symbols_only(origin.code, row.code, &mut self.code)
        {
            self.add_frame(origin, row, effect, counts);
        }
    }

    #[inline]
    fn add_frame(
        &mut self,
        origin: &Origin<'_>,
        row: &Row<FrameId>,
        effect: Effect,
        counts: &[u64],
    ) {
        let Some(frame) = self.of_leaves.frame(origin.code, row.code, &mut self.code) else {
            return;
        };
        let known = if self.needs.depth == Depth::Functions { Known::All } else { Known::Leaf };
        let group = Group { frame, known, ..self.group_of(origin, row) };
        self.add(group, origin, effect, counts);
    }

    fn with_place<C>(
        &mut self,
        group: Group,
        origin: &Origin<'_>,
        row: &Row<C>,
        leaf: FrameId,
    ) -> Group {
        if !self.needs.offsets {
            return group;
        }
        let source = match self.translation.is_symbols_only(origin.code, leaf, &mut self.code) {
            true => SourceId::default(),
            false => self.translation.source(origin.code, row.source, &mut self.code),
        };
        Group { offset: row.offset, source, ..group }
    }

    /// Returns whether its frame is shown.
    pub fn add_line(&mut self, origin: &Origin<'_>, row: &Row<FrameId>, counts: &[u64]) -> bool {
        let Some(frame) = self.translation.frame(origin.code, row.code, &mut self.code) else {
            return false;
        };
        let group = Group { frame, ..self.group_of(origin, row) };
        let group = self.with_place(group, origin, row, row.code);
        self.add(group, origin, Effect::AddToOwn, counts);
        true
    }

    /// The innermost frame that is shown.
    pub fn leaf_of(&mut self, origin: &Origin<'_>, row: &Row<StackId>) -> Row<FrameId> {
        let is_shown =
            |&it: &FrameId| self.translation.frame(origin.code, it, &mut self.code).is_some();
        let leaf = origin.code.frames_of(row.code).find(is_shown).unwrap_or_default();
        Row { offset: row.offset, source: row.source, ..row.with_only(leaf) }
    }

    /// For samples that were added by their function, and then again by their line or stack.
    pub fn take_from_leaf(&mut self, origin: &Origin<'_>, row: &Row<FrameId>, counts: &[u64]) {
        self.add_frame(origin, row, Effect::SubtractFromOwn, counts);
    }

    #[inline]
    pub fn add_stack(
        &mut self,
        origin: &Origin<'_>,
        row: &Row<StackId>,
        known: Known,
        counts: &[u64],
    ) {
        if !self.request.call_site.is_empty()
            && !starts_with(origin.code, row.code, &self.request.call_site)
        {
            return;
        }
        let mut group = self.group_of(origin, row);
        if self.translation.shape.has_name {
            group.stack = self.translation.stack(origin.code, row.code, &mut self.code);
            group.known = known;
        }
        if known == Known::All {
            group = self.with_place(group, origin, row, origin.code.call(row.code).frame);
        }
        self.add(group, origin, Effect::AddToOwn, counts);
    }
}

fn starts_with(code: &Code, stack: StackId, names: &[String]) -> bool {
    let Some(inner) = code.depth(stack).checked_sub(names.len()) else { return false };
    let name_of = |frame| cgperf_profile::printable(code.text(code.function(frame).name));
    code.frames_of(stack).skip(inner).map(name_of).eq(names.iter().rev().map(String::as_str))
}
