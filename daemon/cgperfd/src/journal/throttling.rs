//! How long each cgroup's quota has kept it off a CPU since the last window.

use std::collections::BTreeSet;
use std::time::Duration;

use cgperf_kernel::cgroup::{Cgroup, CgroupPath, Hierarchy};
use cgperf_record::CgroupId;
use hashbrown::HashMap;

pub struct Throttling {
    hierarchy: Hierarchy,
    top: CgroupPath,
    /// Of cgroups that have ever been throttled.
    totals: HashMap<CgroupPath, (CgroupId, Duration)>,
}

impl Throttling {
    pub fn new(top: &Cgroup) -> Self {
        let mut throttling = Self {
            hierarchy: top.hierarchy.clone(),
            top: top.path.clone(),
            totals: HashMap::new(),
        };
        top.hierarchy.subtree(&top.path).iter().for_each(|path| _ = throttling.rise(path));
        throttling
    }

    fn rise(&mut self, path: &CgroupPath) -> Option<Duration> {
        let total = self.hierarchy.throttled(path).filter(|total| !total.is_zero())?;
        let id = self.hierarchy.id_of(path)?;
        let before =
            self.totals.insert(path.clone(), (id, total)).filter(|(known, _)| *known == id);
        Some(total.saturating_sub(before.unwrap_or_default().1)).filter(|rise| !rise.is_zero())
    }

    /// Only a cgroup in which something ran can have been throttled.
    pub fn rises<'a>(
        &mut self,
        busy: impl Iterator<Item = &'a str>,
    ) -> Vec<(CgroupPath, Duration)> {
        let busy: BTreeSet<_> = busy.collect();
        let ancestry =
            busy.into_iter().filter_map(CgroupPath::new).flat_map(|path| path.ancestry());
        let paths: BTreeSet<_> = ancestry.filter(|path| self.top.contains(path)).collect();
        self.totals.retain(|path, _| paths.contains(path) || self.hierarchy.id_of(path).is_some());
        paths.into_iter().filter_map(|path| self.rise(&path).map(|rise| (path, rise))).collect()
    }
}
