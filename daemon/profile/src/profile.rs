//! A session's aggregate: sums for each distinct row, within a memory budget.

use std::sync::Arc;

use cgperf_record::CpuId;
use indexmap::IndexSet;

use crate::access::Accesses;
use crate::{Access, Event, Frame, Hasher, Key, Labels, Stack, Value};

/// Everything by which a row's samples are alike.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RowKey {
    /// The event that took the samples, as an index into [`Profile::events`].
    pub event: usize,
    pub cpu: Option<CpuId>,
    pub stack: Stack,
    /// The cgroup, and the thread where there is one.
    pub task: Labels,
    /// What other sampled fields said.
    pub detail: Labels,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RowId {
    index: usize,
    folded: bool,
}

impl RowId {
    /// Rows are numbered from 0.
    pub fn index(self) -> usize {
        self.index
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct StoredRow {
    pub event: u32,
    pub cpu: StoredCpu,
    pub stack: u32,
    pub task: u32,
    pub detail: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum StoredCpu {
    Known(CpuId),
    Absent,
    Other,
}

/// How much of its stack a row keeps when memory is short.
#[derive(Clone, Copy)]
enum KeptCode {
    Stack,
    /// Its function, under the root `[other]`.
    Leaf,
    Nothing,
}

/// A profile's sums at one moment, from which a later query can count.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub(crate) rows: Vec<u64>,
    pub(crate) accesses: Vec<u64>,
    pub(crate) folded: Vec<u64>,
}

impl Snapshot {
    pub fn bytes(&self) -> usize {
        8 * (self.rows.len() + self.accesses.len() + self.folded.len())
    }
}

/// A column that counts the samples whose number for `key` has some bit of `mask`.
#[derive(Clone, Debug)]
pub struct Tally {
    pub name: crate::Text,
    pub key: Key,
    pub mask: u64,
}

#[derive(Clone, Debug)]
pub struct Profile {
    pub events: Vec<Event>,
    /// These columns follow the events.
    pub tallies: Vec<Tally>,
    pub(crate) accesses: Accesses,
    pub(crate) rows: IndexSet<StoredRow, Hasher>,
    /// For each row its samples, then a value for each event.
    pub(crate) sums: Vec<u64>,
    /// For each row, how many of its samples lost some key.
    pub(crate) folded: Vec<u64>,
    pub(crate) stacks: IndexSet<Stack, Hasher>,
    pub(crate) labels: IndexSet<Labels, Hasher>,
    frames: IndexSet<Arc<Frame>, Hasher>,
    late_names: indexmap::IndexMap<Arc<Frame>, Box<[Arc<Frame>]>, Hasher>,
    other_stack: Stack,
    bytes: usize,
    /// What its rows may take now: its own limit, or less while memory is short.
    budget: usize,
    own_limit: usize,
    has_accesses: bool,
    folded_samples: u64,
}

impl Profile {
    pub fn new(events: Vec<Event>, budget: usize) -> Self {
        Self {
            events,
            tallies: Vec::new(),
            accesses: Accesses::default(),
            rows: IndexSet::default(),
            sums: Vec::new(),
            folded: Vec::new(),
            stacks: IndexSet::default(),
            labels: IndexSet::default(),
            frames: IndexSet::default(),
            late_names: Default::default(),
            other_stack: Stack::placeholder(Value::OTHER),
            bytes: 0,
            budget,
            own_limit: budget,
            has_accesses: false,
            folded_samples: 0,
        }
    }

    /// Gives half of the budget to [`Self::add_access`].
    pub fn with_accesses(mut self) -> Self {
        self.own_limit /= 2;
        self.has_accesses = true;
        self.limit_growth(usize::MAX);
        self
    }

    /// The same columns and limits, without rows.
    pub fn emptied(&self) -> Self {
        let mut empty = Self::new(self.events.clone(), self.own_limit);
        empty.tallies.clone_from(&self.tallies);
        empty.has_accesses = self.has_accesses;
        empty.limit_growth(usize::MAX);
        empty
    }

    /// Adds a column to a profile without accesses, and returns its index.
    pub fn add_event(&mut self, event: Event) -> usize {
        self.sums = self
            .sums
            .chunks(self.stride())
            .flat_map(|sums| sums.iter().copied().chain([0]))
            .collect();
        self.events.push(event);
        self.events.len() - 1
    }

    pub fn bytes(&self) -> usize {
        self.bytes + self.accesses.bytes
    }

    /// A little more, and rows will begin to fold.
    pub fn is_half_full(&self) -> bool {
        self.bytes > self.budget / 2
    }

    /// Until the next call it may grow by `room` at most. Rows that do not fit then fold.
    pub fn limit_growth(&mut self, room: usize) {
        // Enough for cgroups to keep their rows.
        const LEAST_ROOM: usize = 16 << 10;
        let room = if self.has_accesses { room / 2 } else { room };
        self.budget = self.own_limit.min(self.bytes.max(LEAST_ROOM).saturating_add(room));
        if self.has_accesses {
            self.accesses.budget = self.own_limit.min(self.accesses.bytes.saturating_add(room));
        }
    }

    /// New rows fold, which its own limit would not make them do.
    pub fn is_short_of_room(&self) -> bool {
        let of_rows = (self.budget / 10 * 6..self.own_limit / 10 * 6).contains(&self.bytes);
        let of_accesses =
            (self.accesses.budget / 2..self.own_limit / 2).contains(&self.accesses.bytes);
        of_rows || self.has_accesses && of_accesses
    }

    /// Those that a key of the code is taken from, leaf first. For a wait they start at its site.
    pub fn ranked_frames<'a>(&self, stack: &'a Stack) -> &'a [Arc<Frame>] {
        let is_of_waits = self.events.first().is_some_and(Event::is_waiting);
        &stack.frames()[if is_of_waits { crate::waits::site_of(stack.frames()) } else { 0 }..]
    }

    pub(crate) fn stride(&self) -> usize {
        1 + self.events.len()
    }

    /// As the budget runs out, a new row keeps less of its key, the least useful parts going
    /// first. Its sums are always kept, so totals stay true.
    pub fn row(&mut self, key: &RowKey) -> RowId {
        let cpu = key.cpu.map_or(StoredCpu::Absent, StoredCpu::Known);
        if let Some(index) = self.find_or_add(key, cpu, self.budget / 10 * 6) {
            return RowId { index, folded: false };
        }
        // Addresses are what fill a profile, and the other details stay useful without them.
        let detail = key.detail.folded(|_, value| !matches!(value, Value::Address(_)));
        if detail != key.detail {
            let coarse = RowKey { detail, ..key.clone() };
            if let Some(index) = self.find_or_add(&coarse, cpu, self.budget / 10 * 8) {
                return RowId { index, folded: true };
            }
        }
        let of_thread = &[Key::CGROUP, Key::COMM, Key::EXE, Key::EXE_BUILD_ID, Key::WAIT_KIND][..];
        let stages = [
            (of_thread, KeptCode::Stack, self.budget / 100 * 85),
            (of_thread, KeptCode::Leaf, self.budget / 100 * 95),
            (&[Key::CGROUP, Key::WAIT_KIND], KeptCode::Nothing, self.budget),
            (&[Key::WAIT_KIND], KeptCode::Nothing, usize::MAX),
        ];
        let index = stages.into_iter().find_map(|(kept, code, room)| {
            let stack = match (code, self.ranked_frames(&key.stack)) {
                (KeptCode::Stack, _) => key.stack.clone(),
                (KeptCode::Leaf, [leaf, _, _, ..]) => {
                    // A name that is late is found by its frame, so that stays as it is.
                    let leaf = if leaf.hint.is_some() {
                        leaf.clone()
                    } else {
                        leaf.whole_function().into()
                    };
                    Stack::new(&[leaf, self.other_stack.frames()[0].clone()])
                }
                (KeptCode::Leaf, _) => return None,
                (KeptCode::Nothing, _) => self.other_stack.clone(),
            };
            let folded = RowKey {
                stack,
                task: key.task.folded(|key, _| kept.contains(key)),
                detail: key.detail.folded(|_, _| false),
                ..*key
            };
            self.find_or_add(&folded, StoredCpu::Other, room)
        });
        RowId { index: index.unwrap_or_default(), folded: true }
    }

    /// The row that has just this key, if there is one.
    pub fn known_row(&self, key: &RowKey) -> Option<RowId> {
        let row = StoredRow {
            event: key.event as u32,
            cpu: key.cpu.map_or(StoredCpu::Absent, StoredCpu::Known),
            stack: self.stacks.get_index_of(&key.stack)? as u32,
            task: self.labels.get_index_of(&key.task)? as u32,
            detail: self.labels.get_index_of(&key.detail)? as u32,
        };
        Some(RowId { index: self.rows.get_index_of(&row)?, folded: false })
    }

    fn find_or_add(&mut self, key: &RowKey, cpu: StoredCpu, room: usize) -> Option<usize> {
        let may_grow = self.bytes < room;
        let stack = self
            .stacks
            .get_index_of(&key.stack)
            .or_else(|| may_grow.then(|| self.add_stack(&key.stack)))?;
        let mut intern = |labels: &Labels| {
            self.labels.get_index_of(labels).or_else(|| {
                self.bytes += may_grow.then(|| labels.bytes())?;
                Some(self.labels.insert_full(labels.clone()).0)
            })
        };
        let (task, detail) = (intern(&key.task)? as u32, intern(&key.detail)? as u32);
        let row = StoredRow { event: key.event as u32, cpu, stack: stack as u32, task, detail };
        self.rows.get_index_of(&row).or_else(|| {
            // Growing tables hold up to twice what they use.
            self.bytes +=
                may_grow.then(|| 2 * (size_of::<StoredRow>() + 24 + 8 * self.stride()))?;
            self.sums.resize(self.sums.len() + self.stride(), 0);
            self.folded.push(0);
            Some(self.rows.insert_full(row).0)
        })
    }

    fn add_stack(&mut self, stack: &Stack) -> usize {
        let mut is_shared_already = true;
        for frame in stack.frames() {
            match self.frames.get(frame) {
                Some(known) => is_shared_already &= Arc::ptr_eq(known, frame),
                None => {
                    self.bytes += frame.bytes();
                    self.frames.insert(frame.clone());
                }
            }
        }
        self.bytes += 96 + size_of_val(stack.frames());
        let stack = if is_shared_already {
            stack.clone()
        } else {
            let shared = stack.frames().iter().map(|frame| self.frames.get(frame).unwrap_or(frame));
            Stack::from(shared.cloned().collect::<Vec<_>>())
        };
        self.stacks.insert_full(stack).0
    }

    /// For code whose name became known only after it was sampled.
    pub fn rename(&mut self, frame: &Arc<Frame>, named: &[Arc<Frame>]) {
        if self.frames.contains(frame) {
            self.bytes += named.iter().map(|frame| frame.bytes()).sum::<usize>();
            self.late_names.insert(frame.clone(), named.into());
        }
    }

    /// Several, where calls turned out to be inlined there.
    pub(crate) fn named<'a>(&'a self, frame: &'a Arc<Frame>) -> &'a [Arc<Frame>] {
        self.late_names.get(frame).map_or(std::slice::from_ref(frame), |frames| frames)
    }

    /// With the names that its frames have by now.
    pub fn key_of(&self, row: usize) -> RowKey {
        let StoredRow { event, cpu, stack, task, detail } = self.rows[row];
        let mut stack = self.stacks[stack as usize].clone();
        if self.has_late_names() {
            let named = stack.frames().iter().flat_map(|frame| self.named(frame));
            stack = Stack::new(&named.cloned().collect::<Vec<_>>());
        }
        let [task, detail] = [task, detail].map(|labels| self.labels[labels as usize].clone());
        let cpu = if let StoredCpu::Known(cpu) = cpu { Some(cpu) } else { None };
        RowKey { event: event as usize, cpu, stack, task, detail }
    }

    /// Visits each row that has risen since then, with its samples and then its values.
    pub fn visit_rises(&self, since: &Snapshot, mut visit: impl FnMut(&RowKey, &[u64])) {
        let rises = crate::query::rises(&self.sums, &since.rows);
        for (row, counts) in rises.chunks(self.stride()).enumerate() {
            if counts.iter().any(|&count| count != 0) {
                visit(&self.key_of(row), counts);
            }
        }
    }

    pub(crate) fn has_late_names(&self) -> bool {
        !self.late_names.is_empty()
    }

    fn add_folded(&mut self, row: RowId, samples: u64) {
        self.folded[row.index] += samples;
        self.folded_samples += samples;
    }

    pub fn add_samples(&mut self, row: RowId, samples: u64) {
        let at = row.index * self.stride();
        self.sums[at] += samples;
        if row.folded {
            self.add_folded(row, samples);
        }
    }

    pub fn add_value(&mut self, row: RowId, event: usize, value: u64) {
        let at = row.index * self.stride() + 1 + event;
        self.sums[at] = self.sums[at].wrapping_add(value);
    }

    /// Tells more of one sample that has been added to `row` with these values.
    pub fn add_access(
        &mut self,
        row: RowId,
        access: &Access<'_>,
        values: impl IntoIterator<Item = (usize, u64)>,
    ) {
        let stride = self.stride();
        let found = self.accesses.find_or_add(row.index as u32, access, stride);
        if !row.folded && found.is_none_or(|(_, whole)| !whole) {
            self.add_folded(row, 1);
        }
        if let Some((index, _)) = found {
            let sums = &mut self.accesses.sums[index * stride..][..stride];
            sums[0] += 1;
            values
                .into_iter()
                .for_each(|(event, value)| sums[1 + event] = sums[1 + event].wrapping_add(value));
        }
    }

    /// Samples with some key that reads `[other]`.
    pub fn folded_samples(&self) -> u64 {
        self.folded_samples
    }

    pub fn snapshot(&self) -> Snapshot {
        Snapshot {
            rows: self.sums.clone(),
            accesses: self.accesses.sums.clone(),
            folded: self.folded.clone(),
        }
    }
}
