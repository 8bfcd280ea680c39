//! A session's sums: every row, and the totals that must be at hand without a query.

use std::sync::Arc;

use cgperf_kernel::cgroup::CgroupPath;
use cgperf_profile::{Access, Counts, Event, Labels, Profile, Ratio, RowId, RowKey, Stack};
use cgperf_record::{CpuId, Sample};
use indexmap::IndexMap;

use super::NamedTask;
use super::memory::{self, Latencies};
use crate::schema::{EventLayout, Schema};

/// In cycles: 4, 8 and so on, and a last one without a bound.
pub const LATENCY_BUCKETS: usize = 12;

/// Valid until the next [`Ledger::forget_cgroups`].
#[derive(Clone, Copy, Debug)]
pub struct Account {
    row: RowId,
    latencies: Option<RowId>,
    cgroup: Option<usize>,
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

/// The totals of as many cgroups as may have series of their own.
#[derive(Clone, Debug, Default)]
pub struct CgroupTotals {
    pub named: IndexMap<CgroupPath, CgroupSums, foldhash::fast::RandomState>,
    /// Those beyond the limit, and samples without a known cgroup.
    pub other: CgroupSums,
}

pub struct Ledger {
    pub profile: Profile,
    pub latencies: Option<Latencies>,
    pub total: Counts,
    pub cgroups: Arc<CgroupTotals>,
    max_cgroups: usize,
}

impl Ledger {
    pub fn new(schema: &Schema, budget: usize, max_cgroups: usize) -> Self {
        let total = Counts { samples: 0, values: vec![0; schema.events.len()] };
        let other = CgroupSums { counts: total.clone(), ..CgroupSums::default() };
        let latencies = schema
            .samplers()
            .any(EventLayout::has_weights)
            .then(|| Latencies::new(schema.columns(), budget / 8));
        let of_latency =
            latencies.iter().flat_map(|_| ["latency", "with_latency"].map(Event::secondary));
        let mut profile =
            Profile::new(schema.columns().into_iter().chain(of_latency).collect(), budget);
        profile.tallies = memory::tallies(schema);
        Self {
            profile: if schema.samplers().any(EventLayout::has_accesses) {
                profile.with_accesses()
            } else {
                profile
            },
            cgroups: Arc::new(CgroupTotals { other, ..CgroupTotals::default() }),
            latencies,
            total,
            max_cgroups,
        }
    }

    pub fn average_latency(&self) -> Option<Ratio> {
        let numerator = self.total.values.len();
        self.latencies.as_ref().map(|_| Ratio {
            name: "avg_latency".into(),
            numerator,
            denominator: numerator + 1,
            scale: 1.0,
        })
    }

    pub fn account(
        &mut self,
        event: usize,
        task: &NamedTask,
        stack: &Stack,
        cpu: Option<CpuId>,
        detail: Labels,
    ) -> Account {
        let key = RowKey { event, cpu, stack: stack.clone(), task: task.labels.clone(), detail };
        Account {
            row: self.profile.row(&key),
            latencies: self.latencies.as_mut().map(|latencies| latencies.row(&key)),
            cgroup: task.cgroup.as_ref().and_then(|path| self.cgroup_slot(path)),
        }
    }

    pub fn cgroup_slot(&mut self, path: &CgroupPath) -> Option<usize> {
        self.cgroups.named.get_index_of(path).or_else(|| {
            let zero = CgroupSums {
                counts: Counts { samples: 0, values: vec![0; self.total.values.len()] },
                ..CgroupSums::default()
            };
            let has_room = self.cgroups.named.len() < self.max_cgroups;
            has_room
                .then(|| Arc::make_mut(&mut self.cgroups).named.insert_full(path.clone(), zero).0)
        })
    }

    fn sums_of(cgroups: &mut Arc<CgroupTotals>, account: Account) -> &mut CgroupSums {
        let CgroupTotals { named, other } = Arc::make_mut(cgroups);
        account.cgroup.map_or(other, |slot| &mut named[slot])
    }

    pub fn add(
        &mut self,
        account: Account,
        samples: u64,
        values: impl IntoIterator<Item = (usize, u64)>,
    ) {
        let of_cgroup = &mut Self::sums_of(&mut self.cgroups, account).counts;
        self.profile.add_samples(account.row, samples);
        of_cgroup.samples += samples;
        self.total.samples += samples;
        for (event, value) in values {
            self.profile.add_value(account.row, event, value);
            of_cgroup.values[event] = of_cgroup.values[event].wrapping_add(value);
            self.total.values[event] = self.total.values[event].wrapping_add(value);
        }
    }

    /// Tells more of one sample that has been added with these values.
    pub fn add_access(
        &mut self,
        account: Account,
        sample: &Sample<'_>,
        access: &Access<'_>,
        values: impl Iterator<Item = (usize, u64)>,
    ) {
        let (sums, [latency, ..], column) = (
            Self::sums_of(&mut self.cgroups, account),
            sample.latencies(),
            self.total.values.len(),
        );
        let mut events = sample.spe.map_or(0, |spe| spe.events());
        while events != 0 {
            let bit = events.trailing_zeros() as usize;
            sums.spe_events.resize(sums.spe_events.len().max(bit + 1), 0);
            sums.spe_events[bit] += 1;
            events &= events - 1;
        }
        let of_latency = latency.into_iter().flat_map(|cycles| [(column, cycles), (column + 1, 1)]);
        of_latency
            .clone()
            .for_each(|(column, value)| self.profile.add_value(account.row, column, value));
        self.profile.add_access(account.row, access, values.chain(of_latency));
        if let (Some(cycles), Some(latencies), Some(row)) =
            (latency, &mut self.latencies, account.latencies)
        {
            latencies.add(row, cycles);
            sums.latency_buckets.resize(LATENCY_BUCKETS, 0);
            sums.latency_buckets
                [((cycles.max(4) - 1).ilog2() as usize - 1).min(LATENCY_BUCKETS - 1)] += 1;
            sums.latency_sum = sums.latency_sum.wrapping_add(cycles);
        }
    }

    /// When the slots have run out, frees those of cgroups that are gone.
    pub fn forget_cgroups(&mut self, exists: impl Fn(&CgroupPath) -> bool) {
        if self.cgroups.named.len() >= self.max_cgroups {
            Arc::make_mut(&mut self.cgroups).named.retain(|path, _| exists(path));
        }
    }
}
