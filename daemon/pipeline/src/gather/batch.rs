//! What a collector has gathered for one session since its worker last came by.
//!
//! Samples that agree on task, CPU and raw stack share a row, so the worker names each once.

use std::hash::BuildHasher;
use std::ops::Range;

use cgperf_filter::Credentials;
use cgperf_kernel::cgroup::CgroupPath;
use cgperf_process::Task;
use cgperf_profile::Counters;
use cgperf_record::companion::Companion;
use cgperf_record::{Address, CgroupId, CpuId, Pid, Privilege, Tid, Timestamp};
use hashbrown::{HashMap, HashTable};

use crate::EventLayout;

#[derive(Clone, Debug)]
pub struct BatchTask {
    pub task: Task,
    pub cgroup: Option<CgroupPath>,
    pub credentials: Option<Credentials>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RowKey {
    pub layout: u32,
    /// An index into the batch's tasks.
    pub task: u32,
    pub cpu: Option<CpuId>,
    /// Where the sample was, unless its call chain starts there.
    pub leaf: Option<(Privilege, Address)>,
}

#[derive(Clone, Debug)]
pub struct Row {
    pub key: RowKey,
    /// The call chain's words, in the batch's bytes.
    pub chain: Range<usize>,
    /// That of its first sample.
    pub time: Timestamp,
    /// Of the samples that the collector summed.
    pub samples: u64,
    pub period: u64,
    /// The last of those samples' slot counts, in a session with history.
    pub last_slot_count: Option<u32>,
}

/// Some of a row's summed samples, all from one slot.
#[derive(Clone, Copy, Debug)]
pub struct SlotCount {
    pub slot: Timestamp,
    pub period: u64,
    pub samples: u32,
    /// The same row's.
    earlier: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimedKind {
    Sample {
        row: u32,
    },
    /// The group was read with no sample taken, as at a context switch.
    Reading,
    /// A sample that the filter rejected, whose counts must not go to the next.
    Rejected,
    /// It has no task of its own.
    Scheduler(Tid, SchedulerEvent),
}

/// What happens to a thread that is off the CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SchedulerEvent {
    Preempted,
    Woken,
    Returned,
    /// A census has found it in the same wait again, so it no longer stands for others.
    Stayed,
    /// Of no one thread: a census begins, and what it finds holds for at most so long.
    Census {
        holds_ms: u32,
    },
    /// Likewise: what earlier ones have found no longer holds.
    CensusForgets,
}

/// One record that the worker must see by itself.
#[derive(Clone, Debug)]
pub struct TimedSample {
    pub kind: TimedKind,
    pub layout: u32,
    pub task: u32,
    pub time: Timestamp,
    /// The record, in the batch's bytes.
    pub record: Range<u32>,
    /// Likewise, or empty. A sample that has one is not summed by the collector.
    pub companion: Range<u32>,
    /// The end of its stack, where an earlier companion has the same.
    pub outer_stack: Range<u32>,
    /// What each of the layout's reads rose by, in the batch's deltas.
    pub deltas: Range<u32>,
    /// Records were lost since the previous reading.
    pub after_loss: bool,
}

impl TimedSample {
    /// Whether it has a copy of its stack to unwind: the kernel's, or a companion's.
    pub fn has_copy(&self, layout: &EventLayout) -> bool {
        layout.unwinding.is_some() || !self.companion.is_empty()
    }
}

/// Where a pid, a tid and a cgroup led.
#[derive(Clone, Copy, Debug)]
pub(super) struct TaskSlot {
    pub index: u32,
    /// The drain that last checked it.
    pub drain: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Overflow {
    pub samples: u64,
    pub period: u64,
}

#[derive(Clone, Debug)]
pub struct CgroupCounts {
    pub path: CgroupPath,
    /// One for each event.
    pub counts: Vec<u64>,
}

#[derive(Debug, Default)]
pub struct Batch {
    pub(crate) tasks: Vec<BatchTask>,
    pub(crate) rows: Vec<Row>,
    slot_counts: Vec<SlotCount>,
    pub(crate) timed: Vec<TimedSample>,
    pub(crate) bytes: Vec<u8>,
    pub(crate) deltas: Vec<u64>,
    /// What had no room for a row, by the start of its window and its layout.
    pub(crate) overflow: HashMap<(Timestamp, u32), Overflow>,
    /// In a counting session, by the start of their window and their cgroup.
    pub(crate) counts: HashMap<(Timestamp, CgroupId), CgroupCounts>,
    /// For each event, what threads outside the cgroup counted.
    pub(crate) foreign_counts: Vec<u64>,
    /// By event, as [`crate::Sums::throttled_ns`].
    pub(crate) throttled_ns: HashMap<usize, u64>,
    /// Its `Lost` is what LOST records tell, which is less exact than a read of the event.
    pub(crate) counters: Counters,
    /// Samples that were summed, but had no room to be seen by themselves.
    pub(crate) untimed: u64,
    /// Records that only read a group.
    pub(crate) readings: u64,
    pub(crate) scheduler_events_dropped: u64,
    pub(super) task_slots: HashMap<(Pid, Tid, CgroupId), TaskSlot>,
    /// The last stack that was kept whole.
    whole_stack: Range<u32>,
    row_index: HashTable<(u64, u32)>,
    hasher: foldhash::fast::RandomState,
}

impl Batch {
    /// Those in which something ran, some more than once.
    pub fn cgroups(&self) -> impl Iterator<Item = &CgroupPath> {
        let sampled = self.tasks.iter().filter_map(|task| task.cgroup.as_ref());
        sampled.chain(self.counts.values().map(|it| &it.path))
    }

    /// Whether it had no room for some of what the worker must see in order.
    pub fn is_incomplete(&self) -> bool {
        self.untimed > 0 || self.scheduler_events_dropped > 0
    }

    /// What it takes in memory, used or not.
    pub fn capacity(&self) -> usize {
        self.bytes.capacity()
            + self.deltas.capacity() * size_of::<u64>()
            + self.timed.capacity() * size_of::<TimedSample>()
            + self.slot_counts.capacity() * size_of::<SlotCount>()
            + self.rows.capacity() * (size_of::<Row>() + 16)
            + self.tasks.capacity() * (size_of::<BatchTask>() + 32)
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
            + size_of_val(&self.deltas[..])
            + size_of_val(&self.timed[..])
            + size_of_val(&self.slot_counts[..])
            + size_of_val(&self.rows[..])
            + size_of_val(&self.tasks[..])
    }

    /// Finds the row, or adds it if `may_grow` says so of the batch's size.
    #[inline]
    pub(super) fn row(
        &mut self,
        key: RowKey,
        chain: &[u8],
        time: Timestamp,
        may_grow: impl FnOnce(usize) -> bool,
    ) -> Option<u32> {
        let hash = self.hasher.hash_one((
            key.layout,
            key.task,
            key.cpu,
            key.leaf.map(|leaf| leaf.1),
            chain,
        ));
        let same = |&(_, index): &(u64, u32)| {
            let row = &self.rows[index as usize];
            // An empty slice points nowhere, which makes glibc's masked loads very slow.
            let are_empty = chain.is_empty() && row.chain.is_empty();
            row.key == key && (are_empty || self.bytes[row.chain.clone()] == *chain)
        };
        if let Some(&(_, index)) = self.row_index.find(hash, same) {
            return Some(index);
        }
        let index = may_grow(self.size()).then_some(self.rows.len() as u32)?;
        let start = self.bytes.len();
        self.bytes.extend_from_slice(chain);
        let chain = start..self.bytes.len();
        self.rows.push(Row { key, chain, time, samples: 0, period: 0, last_slot_count: None });
        self.row_index.insert_unique(hash, (hash, index), |(hash, _)| *hash);
        Some(index)
    }

    /// Notes when one of a row's samples was taken, if there is room as for [`Self::row`].
    #[inline]
    pub(super) fn add_to_slot(
        &mut self,
        row: u32,
        slot: Timestamp,
        period: u64,
        may_grow: impl FnOnce(usize) -> bool,
    ) {
        let earlier = self.rows[row as usize].last_slot_count;
        if let Some(count) =
            earlier.map(|it| &mut self.slot_counts[it as usize]).filter(|it| it.slot == slot)
        {
            count.samples += 1;
            count.period = count.period.wrapping_add(period);
        } else if may_grow(self.size()) {
            self.rows[row as usize].last_slot_count = Some(self.slot_counts.len() as u32);
            self.slot_counts.push(SlotCount { slot, period, samples: 1, earlier });
        }
    }

    /// Latest first.
    pub(crate) fn slot_counts_of(&self, row: &Row) -> impl Iterator<Item = &SlotCount> {
        let count = |index: Option<u32>| index.map(|index| &self.slot_counts[index as usize]);
        std::iter::successors(count(row.last_slot_count), move |later| count(later.earlier))
    }

    /// `timed`'s ranges are filled in here.
    #[inline]
    pub(super) fn add_timed(
        &mut self,
        timed: TimedSample,
        write_record: impl FnOnce(&mut Vec<u8>),
        deltas: &[u64],
    ) {
        let record_start = self.bytes.len() as u32;
        let deltas_start = self.deltas.len() as u32;
        write_record(&mut self.bytes);
        if !deltas.is_empty() {
            self.deltas.extend_from_slice(deltas);
        }
        self.timed.push(TimedSample {
            record: record_start..self.bytes.len() as u32,
            deltas: deltas_start..self.deltas.len() as u32,
            ..timed
        });
    }

    /// To the timed sample that was added last.
    pub(super) fn add_companion(&mut self, companion: &[u8]) {
        const BLOCK_BYTES: usize = 256;
        let (Some(timed), Some(Companion { stack, .. })) =
            (self.timed.last_mut(), Companion::parse(companion))
        else {
            return;
        };
        // A thread's outer frames seldom change, and in a burst they would fill the batch.
        let blocks = stack
            .rchunks_exact(BLOCK_BYTES)
            .zip(slice(&self.bytes, &self.whole_stack).rchunks_exact(BLOCK_BYTES));
        let equal = BLOCK_BYTES * blocks.take_while(|(new, old)| new == old).count();
        let is_shared = equal > stack.len() / 4 * 3 && stack.len().is_multiple_of(8);
        let (shared, start) = (if is_shared { equal } else { 0 }, self.bytes.len() as u32);
        self.bytes.extend_from_slice(&companion[..companion.len() - shared]);
        timed.companion = start..self.bytes.len() as u32;
        timed.outer_stack = self.whole_stack.end - shared as u32..self.whole_stack.end;
        if !is_shared {
            self.whole_stack = timed.companion.end - stack.len() as u32..timed.companion.end;
        }
    }

    pub(crate) fn companion_of(&self, timed: &TimedSample) -> Option<Companion<'_>> {
        let mut companion = Companion::parse(slice(&self.bytes, &timed.companion))?;
        companion.outer_stack = slice(&self.bytes, &timed.outer_stack);
        Some(companion)
    }

    /// Empties it for another round, in which the collector then need not allocate. Memory that
    /// this round hardly used is given back.
    pub fn recycled(mut self) -> Self {
        fn emptied<T>(mut items: Vec<T>) -> Vec<T> {
            let used = items.len();
            items.clear();
            items.shrink_to((used * 4).max(items.capacity() / 2));
            items
        }
        self.row_index.clear();
        self.row_index.shrink_to(self.rows.len() * 4, |(hash, _)| *hash);
        self.task_slots.clear();
        self.task_slots.shrink_to(self.tasks.len() * 4);
        Self {
            tasks: emptied(self.tasks),
            rows: emptied(self.rows),
            slot_counts: emptied(self.slot_counts),
            timed: emptied(self.timed),
            bytes: emptied(self.bytes),
            deltas: emptied(self.deltas),
            task_slots: self.task_slots,
            row_index: self.row_index,
            ..Self::default()
        }
    }
}

pub fn slice<'a, T>(items: &'a [T], range: &Range<u32>) -> &'a [T] {
    &items[range.start as usize..range.end as usize]
}
