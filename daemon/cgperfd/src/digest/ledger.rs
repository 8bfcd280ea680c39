//! A session's sums: every row, and the totals that must be at hand without a query.

use std::sync::Arc;

use cgperf_kernel::cgroup::CgroupPath;
use cgperf_profile::{Counts, Labels, Profile, RowId, RowKey, Stack};
use cgperf_record::CpuId;
use indexmap::IndexMap;

use super::NamedTask;
use crate::shape::Shape;

/// Valid until the next [`Ledger::forget_cgroups`].
#[derive(Clone, Copy, Debug)]
pub struct Account {
    row: RowId,
    cgroup: Option<usize>,
}

/// The totals of as many cgroups as may have series of their own.
#[derive(Clone, Debug, Default)]
pub struct CgroupTotals {
    pub named: IndexMap<CgroupPath, Counts, foldhash::fast::RandomState>,
    /// Those beyond the limit, and samples without a known cgroup.
    pub other: Counts,
}

pub struct Ledger {
    pub profile: Profile,
    pub total: Counts,
    pub cgroups: Arc<CgroupTotals>,
    max_cgroups: usize,
}

impl Ledger {
    pub fn new(shape: &Shape, budget: usize, max_cgroups: usize) -> Self {
        let total = Counts { samples: 0, values: vec![0; shape.events.len()] };
        let cgroups = Arc::new(CgroupTotals { other: total.clone(), ..CgroupTotals::default() });
        Self { profile: Profile::new(shape.columns(), budget), total, cgroups, max_cgroups }
    }

    pub fn account(
        &mut self,
        event: usize,
        task: &NamedTask,
        stack: &Stack,
        cpu: Option<CpuId>,
        detail: Labels,
    ) -> Account {
        let row = self.profile.row(&RowKey {
            event,
            cpu,
            stack: stack.clone(),
            task: task.labels.clone(),
            detail,
        });
        Account { row, cgroup: task.cgroup.as_ref().and_then(|path| self.cgroup_slot(path)) }
    }

    pub fn cgroup_slot(&mut self, path: &CgroupPath) -> Option<usize> {
        self.cgroups.named.get_index_of(path).or_else(|| {
            let zero = Counts { samples: 0, values: vec![0; self.total.values.len()] };
            let has_room = self.cgroups.named.len() < self.max_cgroups;
            has_room
                .then(|| Arc::make_mut(&mut self.cgroups).named.insert_full(path.clone(), zero).0)
        })
    }

    pub fn add(
        &mut self,
        account: Account,
        samples: u64,
        values: impl IntoIterator<Item = (usize, u64)>,
    ) {
        let CgroupTotals { named, other } = Arc::make_mut(&mut self.cgroups);
        let of_cgroup = account.cgroup.map_or(other, |slot| &mut named[slot]);
        self.profile.add_samples(account.row, samples);
        of_cgroup.samples += samples;
        self.total.samples += samples;
        for (event, value) in values {
            self.profile.add_value(account.row, event, value);
            of_cgroup.values[event] = of_cgroup.values[event].wrapping_add(value);
            self.total.values[event] = self.total.values[event].wrapping_add(value);
        }
    }

    /// When the slots have run out, frees those of cgroups that are gone.
    pub fn forget_cgroups(&mut self, exists: impl Fn(&CgroupPath) -> bool) {
        if self.cgroups.named.len() >= self.max_cgroups {
            Arc::make_mut(&mut self.cgroups).named.retain(|path, _| exists(path));
        }
    }
}
