//! What a collector has gathered for one session since its worker last came by.
//!
//! Samples that agree on task, CPU and raw stack share a row, so the worker names each once.

use std::hash::BuildHasher;
use std::ops::Range;

use cgperf_filter::Credentials;
use cgperf_kernel::cgroup::CgroupPath;
use cgperf_record::{Address, CgroupId, CpuId, Pid, Privilege, Tid, Timestamp};
use cgperf_symbols::Task;
use hashbrown::{HashMap, HashTable};

/// Everything that is counted instead of kept.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub filtered: u64,
    pub foreign: u64,
    pub undecided: u64,
    pub malformed: u64,
    pub throttles: u64,
    pub pmu_dropped: u64,
    /// As LOST records tell it, which is less exact than a read of the event.
    pub lost: u64,
    /// Samples that are in a row, but had no room for the point that they needed.
    pub without_point: u64,
    /// Records that only read a group.
    pub readings: u64,
    /// Turns in absences that there was no room for.
    pub turns_dropped: u64,
    pub aux_truncated: u64,
    pub aux_collisions: u64,
    pub aux_partial: u64,
    pub aux_unknown_packets: u64,
}

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.filtered = self.filtered.saturating_add(other.filtered);
        self.foreign += other.foreign;
        self.undecided += other.undecided;
        self.malformed += other.malformed;
        self.throttles += other.throttles;
        // A recording can claim any numbers.
        self.pmu_dropped = self.pmu_dropped.saturating_add(other.pmu_dropped);
        self.lost = self.lost.saturating_add(other.lost);
        self.without_point += other.without_point;
        self.readings += other.readings;
        self.turns_dropped += other.turns_dropped;
        self.aux_truncated += other.aux_truncated;
        self.aux_collisions += other.aux_collisions;
        self.aux_partial += other.aux_partial;
        self.aux_unknown_packets += other.aux_unknown_packets;
    }
}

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
    /// Where the sample was, for one without a call chain.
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
pub enum PointKind {
    Sample {
        row: u32,
    },
    /// The group was read with no sample taken, as at a context switch.
    Reading,
    /// A sample that the filter rejected, whose counts must not go to the next.
    Rejected,
    /// A turn in a thread's absence from the CPU. The point has no task.
    Absence(Tid, Turn),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    Preempted,
    Woken,
    Returned,
}

/// One record that the worker must see by itself.
#[derive(Clone, Debug)]
pub struct Point {
    pub kind: PointKind,
    pub layout: u32,
    pub task: u32,
    pub time: Timestamp,
    /// The record, in the batch's bytes.
    pub record: Range<u32>,
    /// What each of the writer's reads rose by, in the batch's deltas.
    pub deltas: Range<u32>,
    /// Records were lost since the previous reading.
    pub after_loss: bool,
}

/// The task that a pid, a tid and a cgroup led to, and the drain that last checked it.
pub type TaskSlots = HashMap<(Pid, Tid, CgroupId), (u32, u64)>;

#[derive(Debug, Default)]
pub struct Batch {
    pub tasks: Vec<BatchTask>,
    pub rows: Vec<Row>,
    pub points: Vec<Point>,
    pub bytes: Vec<u8>,
    pub deltas: Vec<u64>,
    /// For each writer, the samples and periods that had no room for a row.
    pub overflow: HashMap<u32, (u64, u64)>,
    /// In a counting session, each cgroup's count of each event.
    pub counts: HashMap<CgroupId, (CgroupPath, Vec<u64>)>,
    /// For each event, what threads outside the cgroup counted.
    pub foreign_counts: Vec<u64>,
    pub tally: Tally,
    pub(super) task_slots: TaskSlots,
    row_index: HashTable<(u64, u32)>,
    hasher: foldhash::fast::RandomState,
}

impl Batch {
    pub fn size(&self) -> usize {
        self.bytes.len()
            + size_of_val(&self.deltas[..])
            + size_of_val(&self.points[..])
            + size_of_val(&self.rows[..])
            + size_of_val(&self.tasks[..])
    }

    /// Finds the row, or adds it if the batch is smaller than `room`.
    #[inline]
    pub(super) fn row(
        &mut self,
        key: RowKey,
        chain: &[u8],
        time: Timestamp,
        room: usize,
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
        let index = (self.size() < room).then_some(self.rows.len() as u32)?;
        let start = self.bytes.len();
        self.bytes.extend_from_slice(chain);
        self.rows.push(Row { key, chain: start..self.bytes.len(), time, samples: 0, period: 0 });
        self.row_index.insert_unique(hash, (hash, index), |(hash, _)| *hash);
        Some(index)
    }

    /// `point`'s ranges are filled in here.
    #[inline]
    pub(super) fn add_point(
        &mut self,
        point: Point,
        write_record: impl FnOnce(&mut Vec<u8>),
        deltas: &[u64],
    ) {
        let starts = (self.bytes.len() as u32, self.deltas.len() as u32);
        write_record(&mut self.bytes);
        if !deltas.is_empty() {
            self.deltas.extend_from_slice(deltas);
        }
        self.points.push(Point {
            record: starts.0..self.bytes.len() as u32,
            deltas: starts.1..self.deltas.len() as u32,
            ..point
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
            points: emptied(self.points),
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
