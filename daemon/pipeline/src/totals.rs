//! A session's rows, and the totals that must be at hand without a query.

use std::sync::Arc;

use cgperf_kernel::cgroup::CgroupPath;
use cgperf_profile::{Counts, Labels, Profile, RowId, RowKey, Stack};
use cgperf_record::{CpuId, Scale, Timestamp};
use indexmap::IndexMap;

use crate::slots::SlotLog;
use crate::{Count, NamedEvent, NamedTask};

/// In cycles: 4, 8 and so on, and a last one without a bound.
pub const LATENCY_BUCKETS: usize = 12;

/// Where some samples are summed. It is valid until rows or cgroups are forgotten.
#[derive(Clone, Copy, Debug)]
pub struct Row {
    pub id: RowId,
    cgroup: Option<usize>,
}

/// All that picks a row.
pub struct Place<'a> {
    pub event: usize,
    pub task: &'a NamedTask,
    pub stack: &'a Stack,
    pub cpu: Option<CpuId>,
    pub detail: Labels,
}

impl Place<'_> {
    fn into_key(self) -> RowKey {
        let Self { event, task, stack, cpu, detail } = self;
        RowKey { event, cpu, stack: stack.clone(), task: task.labels.clone(), detail }
    }
}

#[derive(Clone, Debug, Default)]
pub struct CgroupSums {
    pub counts: Counts,
    /// By the event's bit, as far as any was seen.
    pub spe_events: Vec<u64>,
    /// Empty before the first latency.
    pub latency_buckets: Vec<u64>,
    pub latency_sum: u64,
}

impl CgroupSums {
    fn zero(events: usize) -> Self {
        Self { counts: Counts { samples: 0, values: vec![0; events] }, ..Self::default() }
    }
}

/// The totals of as many cgroups as may have series of their own.
#[derive(Clone, Debug, Default)]
pub struct CgroupTotals {
    pub named: IndexMap<CgroupPath, CgroupSums, foldhash::fast::RandomState>,
    /// Those beyond the limit, and samples without a known cgroup.
    pub other: CgroupSums,
}

#[derive(Clone)]
pub struct Totals {
    pub profile: Profile,
    pub all: Counts,
    /// Each event's sum as the kernel counts it.
    pub unscaled: Vec<u64>,
    scales: Vec<Option<Scale>>,
    pub cgroups: Arc<CgroupTotals>,
    pub slots: Option<SlotLog>,
    max_cgroups: usize,
}

impl Totals {
    /// The profile may have further columns after those of `events`.
    pub fn new(profile: Profile, events: &[NamedEvent], max_cgroups: usize) -> Self {
        let other = CgroupSums::zero(events.len());
        Self {
            unscaled: vec![0; events.len()],
            scales: events.iter().map(|event| event.scale.clone()).collect(),
            profile,
            all: other.counts.clone(),
            cgroups: Arc::new(CgroupTotals { other, ..CgroupTotals::default() }),
            slots: None,
            max_cgroups,
        }
    }

    /// That of the samples which are added next. `None` where it is not known.
    pub fn set_slot(&mut self, slot: Option<Timestamp>) {
        self.slots.iter_mut().for_each(|log| log.set_slot(slot));
    }

    #[inline]
    pub fn set_time(&mut self, time: Timestamp) {
        self.slots.iter_mut().for_each(|log| log.set_time(time));
    }

    /// What is added next is spread evenly over that time.
    pub fn set_span(&mut self, from: Timestamp, until: Timestamp) {
        self.slots.iter_mut().for_each(|log| log.set_span(from, until));
    }

    pub fn row(&mut self, place: Place<'_>) -> Row {
        let cgroup = place.task.cgroup.as_ref().and_then(|path| self.cgroup_slot(path));
        Row { id: self.profile.row(&place.into_key()), cgroup }
    }

    /// `None` unless [`Self::row`] would add nothing for it.
    pub fn known_row(&self, place: Place<'_>) -> Option<Row> {
        let cgroup = place.task.cgroup.as_ref().map(|path| self.cgroups.named.get_index_of(path));
        if cgroup == Some(None) && self.cgroups.named.len() < self.max_cgroups {
            return None;
        }
        Some(Row { id: self.profile.known_row(&place.into_key())?, cgroup: cgroup.flatten() })
    }

    pub fn cgroup_slot(&mut self, path: &CgroupPath) -> Option<usize> {
        if let Some(slot) = self.cgroups.named.get_index_of(path) {
            return Some(slot);
        }
        if self.cgroups.named.len() >= self.max_cgroups {
            return None;
        }
        let zero = CgroupSums::zero(self.all.values.len());
        Some(Arc::make_mut(&mut self.cgroups).named.insert_full(path.clone(), zero).0)
    }

    fn sums_in(cgroups: &mut Arc<CgroupTotals>, row: Row) -> &mut CgroupSums {
        let CgroupTotals { named, other } = Arc::make_mut(cgroups);
        row.cgroup.map_or(other, |slot| &mut named[slot])
    }

    pub fn cgroup_sums(&mut self, row: Row) -> &mut CgroupSums {
        Self::sums_in(&mut self.cgroups, row)
    }

    pub fn add(&mut self, row: Row, samples: u64, counts: impl IntoIterator<Item = Count>) {
        let of_cgroup = &mut Self::sums_in(&mut self.cgroups, row).counts;
        self.profile.add_samples(row.id, samples);
        of_cgroup.samples += samples;
        self.all.samples += samples;
        let mut of_slot =
            self.slots.as_mut().and_then(|log| log.counts_for(row.id.index(), samples));
        of_slot.iter_mut().for_each(|counts| counts[0] += samples);
        for Count { event, mut value } in counts {
            self.unscaled[event] = self.unscaled[event].wrapping_add(value);
            if let Some(scale) = &self.scales[event] {
                // From the totals, so that fractions are carried and not lost.
                value = scale.apply(self.unscaled[event]).wrapping_sub(self.all.values[event]);
            }
            self.profile.add_value(row.id, event, value);
            of_slot.iter_mut().for_each(|it| it[1 + event] = it[1 + event].wrapping_add(value));
            of_cgroup.values[event] = of_cgroup.values[event].wrapping_add(value);
            self.all.values[event] = self.all.values[event].wrapping_add(value);
        }
    }

    /// For counts that no sample carries. `values` has one for each event.
    pub fn add_unsampled(&mut self, task: &NamedTask, stack: &Stack, values: &[u64]) {
        for (event, &value) in values.iter().enumerate() {
            if value != 0 {
                let row =
                    self.row(Place { event, task, stack, cpu: None, detail: Labels::default() });
                self.add(row, 0, [Count { event, value }]);
            }
        }
    }

    /// When the slots have run out, frees those of cgroups that are gone.
    pub fn forget_cgroups(&mut self, exists: impl Fn(&CgroupPath) -> bool) {
        if self.cgroups.named.len() >= self.max_cgroups {
            Arc::make_mut(&mut self.cgroups).named.retain(|path, _| exists(path));
        }
    }
}
