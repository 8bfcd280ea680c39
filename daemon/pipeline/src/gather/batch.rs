//! What a collector has gathered for one session since its worker last came by.
//!
//! Samples that agree on task, CPU and raw stack share a row, so the worker names each once.

use std::hash::BuildHasher;
use std::ops::Range;

use cgperf_filter::Credentials;
use cgperf_kernel::cgroup::CgroupPath;
use cgperf_process::Task;
use cgperf_profile::Counters;
use cgperf_record::{Address, CgroupId, CpuId, Pid, Privilege, Tid, Timestamp};
use hashbrown::{HashMap, HashTable};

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
    /// What each of the layout's reads rose by, in the batch's deltas.
    pub deltas: Range<u32>,
    /// Records were lost since the previous reading.
    pub after_loss: bool,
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
    row_index: HashTable<(u64, u32)>,
    hasher: foldhash::fast::RandomState,
}

impl Batch {
    /// Those in which something ran, some more than once.
    pub fn cgroups(&self) -> impl Iterator<Item = &CgroupPath> {
        let sampled = self.tasks.iter().filter_map(|task| task.cgroup.as_ref());
        sampled.chain(self.counts.values().map(|it| &it.path))
    }

    /// What it takes in memory, used or not.
    pub fn capacity(&self) -> usize {
        self.bytes.capacity()
            + self.deltas.capacity() * size_of::<u64>()
            + self.timed.capacity() * size_of::<TimedSample>()
            + self.rows.capacity() * (size_of::<Row>() + 16)
            + self.tasks.capacity() * (size_of::<BatchTask>() + 32)
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
            + size_of_val(&self.deltas[..])
            + size_of_val(&self.timed[..])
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
        self.rows.push(Row { key, chain: start..self.bytes.len(), time, samples: 0, period: 0 });
        self.row_index.insert_unique(hash, (hash, index), |(hash, _)| *hash);
        Some(index)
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
