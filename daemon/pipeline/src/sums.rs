//! What a session has summed. A clone is a snapshot, which any thread can query.

use std::sync::Arc;

use cgperf_kernel::cgroup::CgroupPath;
use cgperf_profile::{
    Counter, Counters, Frame, Key, Profile, Query, Remarked, Remarks, RowKey, Snapshot, Stack,
    Table,
};
use indexmap::IndexSet;

use crate::analysis::{self, Analysis, Setup, query_since};
use crate::detail::DetailKeys;
use crate::gather::WindowGrid;
use crate::slots::{SlotLog, Slots};
use crate::totals::Totals;
use crate::{CgroupTotals, EventLayout, NamedTask, Schema};

const COMMON_KEYS: [Key; 14] = [
    Key::FUNCTION,
    Key::LINE,
    Key::INSTRUCTION,
    Key::DSO,
    Key::BUILD_ID,
    Key::STACK,
    Key::LEAF,
    Key::FRAME_KIND,
    Key::PID,
    Key::TID,
    Key::COMM,
    Key::CPU,
    Key::CGROUP,
    Key::EVENT,
];

#[derive(Clone, Copy)]
pub struct SumLimits {
    /// Beyond this, rows fold into `[other]`.
    pub bytes: usize,
    /// How many cgroups may have totals of their own.
    pub cgroups: usize,
}

#[derive(Clone)]
pub struct Sums {
    /// It changes with the rate.
    pub schema: Arc<Schema>,
    pub(crate) totals: Totals,
    pub(crate) analyses: Vec<Box<dyn Analysis>>,
    /// One for each layout.
    pub(crate) details: Vec<DetailKeys>,
    pub(crate) counters: Counters,
    /// Records that only read a group.
    pub readings: u64,
    /// For each event, what threads outside the cgroup counted.
    pub foreign_counts: Vec<u64>,
    /// For each event, how long the kernel had it stopped for interrupting too often, over all CPUs.
    pub throttled_ns: Vec<u64>,
    /// The truncated stacks and the lasting hints of all of its samples.
    pub remarks: Remarks,
    /// Folded samples that the profile does not know of: those of forgotten rows, and those whose
    /// fields or branches there was no room to look at.
    pub(crate) unseen: u64,
    has_history: bool,
}

impl Sums {
    pub fn new(schema: &Arc<Schema>, cgroup: Option<&CgroupPath>, limits: SumLimits) -> Self {
        // Branches and basic blocks each have a profile of their own.
        let profiles = if schema.samplers().any(EventLayout::records_branches) { 3 } else { 1 };
        let budget = limits.bytes / profiles;
        let analyses = analysis::for_schema(&Setup { schema, cgroup, budget });
        let mut profile = Profile::new(schema.columns(), budget);
        for analysis in &analyses {
            profile = analysis.prepare(profile);
        }
        let mut totals = Totals::new(profile, &schema.events, limits.cgroups);
        // So that its series exist before anything happens.
        if let Some(path) = cgroup {
            totals.cgroup_slot(path);
        }
        Self {
            schema: schema.clone(),
            totals,
            analyses,
            details: schema.layouts.iter().map(|layout| DetailKeys::new(schema, layout)).collect(),
            counters: Counters::default(),
            readings: 0,
            foreign_counts: vec![0; schema.events.len()],
            throttled_ns: vec![0; schema.events.len()],
            remarks: Remarks::default(),
            unseen: 0,
            has_history: false,
        }
    }

    /// They then keep the slots of the open window, in up to `max_bytes`, and its resolver must name programs.
    pub fn with_history(mut self, grid: &Arc<WindowGrid>, max_bytes: usize) -> Self {
        self.has_history = true;
        // A count is not of a moment, and a session that times each switch would have too many.
        if !self.schema.counting && !self.schema.is_off_cpu() {
            self.totals.slots = Some(SlotLog::new(grid, self.schema.events.len(), max_bytes));
        }
        self
    }

    /// Visits what each row has had since the window opened, which was at `since`: slot by slot where
    /// that is known, and else as a whole. The counts are the samples, and then each event's value.
    pub fn visit_window(
        &self,
        since: &Snapshot,
        mut visit: impl FnMut(&RowKey, Option<Slots>, &[u64]),
    ) {
        let profile = &self.totals.profile;
        let Some(entries) = self.totals.slots.as_ref().and_then(SlotLog::entries) else {
            return profile.visit_rises(since, |key, counts| visit(key, None, counts));
        };
        for of_row in entries.chunk_by(|a, b| a.0 == b.0) {
            let key = profile.key_of(of_row[0].0);
            of_row.iter().for_each(|&(_, slot, counts)| visit(&key, Some(slot), counts));
        }
    }

    /// As [`Profile::ranked_frames`].
    pub fn ranked_frames<'a>(&self, stack: &'a Stack) -> &'a [Arc<Frame>] {
        self.totals.profile.ranked_frames(stack)
    }

    /// Returns the sums as they are when the next window opens.
    pub fn close_window(&mut self) -> Snapshot {
        self.totals.slots.iter_mut().for_each(SlotLog::clear);
        self.snapshot()
    }

    fn profiles(&mut self) -> Vec<&mut Profile> {
        let of_analyses = self.analyses.iter_mut().flat_map(|analysis| analysis.profiles());
        of_analyses.chain([&mut self.totals.profile]).collect()
    }

    pub fn bytes(&self) -> usize {
        let of_slots = self.totals.slots.as_ref().map_or(0, SlotLog::bytes);
        self.totals.profile.bytes()
            + of_slots
            + self.analyses.iter().map(|it| it.bytes()).sum::<usize>()
    }

    /// Until the next call they may grow by `room` at most. Returns whether that makes rows fold.
    pub fn limit_growth(&mut self, room: usize) -> bool {
        let profiles = self.profiles();
        let share = room / profiles.len();
        let mut is_short = false;
        for profile in profiles {
            profile.limit_growth(share);
            is_short |= profile.is_short_of_room();
        }
        is_short
    }

    /// A little more, and rows will begin to fold.
    pub fn is_half_full(&self) -> bool {
        self.totals.profile.is_half_full()
    }

    /// Forgets every row, and keeps the totals. Earlier [`Snapshot`]s mean nothing afterwards.
    pub fn forget_rows(&mut self) {
        self.unseen += self.totals.profile.folded_samples();
        self.totals.slots.iter_mut().for_each(SlotLog::clear);
        for profile in self.profiles() {
            *profile = profile.emptied();
        }
    }

    pub fn forget_cgroups(&mut self, exists: impl Fn(&CgroupPath) -> bool) {
        self.totals.forget_cgroups(exists);
    }

    /// `named` is innermost first, and empty for a frame that another's new name covers.
    pub(crate) fn rename(&mut self, frame: &Arc<Frame>, named: &[Arc<Frame>]) {
        self.totals.profile.rename(frame, named);
        // Their frames stand by themselves, as the ends of a branch do.
        let outermost = &named[named.len().saturating_sub(1)..];
        for profile in self.analyses.iter_mut().flat_map(|analysis| analysis.profiles()) {
            profile.rename(frame, outermost);
        }
    }

    pub(crate) fn remark(&mut self, task: &NamedTask, stack: &Stack, samples: u64) {
        let row = Remarked { task: &task.labels, stack, samples, values: &[] };
        self.remarks.add(&row, std::iter::empty(), true);
    }

    pub fn notes(&self) -> impl Iterator<Item = String> {
        self.analyses.iter().flat_map(|analysis| analysis.notes()).cloned()
    }

    pub fn samples(&self) -> u64 {
        self.totals.all.samples
    }

    /// The sum of an event over all rows, without its scale.
    pub fn sum(&self, event: usize) -> u64 {
        self.totals.unscaled[event]
    }

    /// As far as the records themselves tell.
    pub fn counters(&self) -> Counters {
        let mut counters = self.counters;
        counters[Counter::Folded] =
            (self.totals.profile.folded_samples() + self.unseen).min(self.samples());
        counters[Counter::TruncatedStacks] = self.remarks.truncated;
        counters
    }

    pub fn cgroup_totals(&self) -> Arc<CgroupTotals> {
        self.totals.cgroups.clone()
    }

    /// For a counting session. `counts` has one for each event.
    pub fn add_counts(&mut self, cgroup: &CgroupPath, counts: &[u64]) {
        let task = NamedTask::placeholder("", Some(cgroup.clone()));
        self.totals.add_unsampled(&task, &Stack::new(&[]), counts);
    }

    /// The part of a group member's count that no sample carries. `counted` is the kernel's total.
    pub fn unattributed(&self, event: usize, counted: Option<u64>) -> u64 {
        let of = |analysis: &dyn Analysis| analysis.unattributed(&self.totals, event, counted);
        self.analyses.iter().find_map(|analysis| of(&**analysis)).unwrap_or(0)
    }

    /// No sample is to come, so the rows are made to add up to the kernel's totals.
    pub fn settle(&mut self, counted: &[Option<u64>]) {
        for analysis in &mut self.analyses {
            analysis.settle(&mut self.totals, counted);
        }
    }

    /// The default comes first.
    pub fn keys(&self) -> Vec<Key> {
        if self.schema.counting {
            return vec![Key::CGROUP, Key::EVENT];
        }
        let mut keys = IndexSet::<Key>::new();
        if self.schema.samplers().any(EventLayout::is_spe) {
            keys.extend([Key::SPE_OPERATION, Key::SPE_EVENT]);
        }
        if self.schema.is_of_waits() {
            keys.extend([Key::FUNCTION, Key::WAIT_KIND]);
        }
        keys.extend(COMMON_KEYS);
        keys.extend([Key::EXE, Key::EXE_BUILD_ID].into_iter().filter(|_| self.has_history));
        keys.extend(self.analyses.iter().flat_map(|analysis| analysis.keys()));
        if !self.schema.is_of_growth() {
            keys.extend(self.details.iter().flat_map(DetailKeys::all));
        }
        keys.into_iter().collect()
    }

    /// From which a later query of the session's own rows can count.
    pub fn snapshot(&self) -> Snapshot {
        self.totals.profile.snapshot()
    }

    /// `since` is that of an earlier call with the same keys, and is brought up to date.
    pub fn query(&self, query: &Query, mut since: Option<&mut Snapshot>) -> Table {
        let answer = self
            .analyses
            .iter()
            .find_map(|it| it.answer(&self.totals, query, since.as_deref_mut()));
        let mut table = answer.unwrap_or_else(|| query_since(&self.totals.profile, query, since));
        table.remarks.is_exact = self.schema.is_exact(query.has_code());
        table
    }
}
