//! The path of each cgroup id.

use std::sync::OnceLock;

use cgperf_kernel::cgroup::{CgroupPath, Hierarchy};
use cgperf_kernel::now;
use cgperf_process::{KnownCgroup, ProcessTable, Processes};
use cgperf_record::{CgroupId, Timestamp};

const KEPT_AFTER_REMOVAL_NS: u64 = 10_000_000_000;

pub struct Cgroups {
    pub hierarchy: Hierarchy,
    /// The host's path for the top of our mount. Records have the host's paths even in a cgroup
    /// namespace, and there the kernel does not say where that starts.
    top: OnceLock<CgroupPath>,
}

impl Cgroups {
    pub fn new(hierarchy: &Hierarchy) -> Self {
        let top = if hierarchy.is_whole() { CgroupPath::root().into() } else { OnceLock::new() };
        Self { hierarchy: hierarchy.clone(), top }
    }

    /// `None` for a cgroup outside our mount.
    fn own_path(&self, id: CgroupId, on_host: &CgroupPath) -> Option<CgroupPath> {
        if self.top.get().is_none() {
            let leads_to_it = |top: &CgroupPath| {
                on_host.below(top).and_then(|path| self.hierarchy.id_of(&path)) == Some(id)
            };
            let _ = self.top.set(on_host.ancestry().find(leads_to_it)?);
        }
        on_host.below(self.top.get()?)
    }

    /// For one that a record tells of.
    pub fn add(&self, table: &mut ProcessTable, id: CgroupId, on_host: &[u8], time: Timestamp) {
        if let Some(path) =
            CgroupPath::from_bytes(on_host).and_then(|path| self.own_path(id, &path))
        {
            table.cgroups.insert(id, KnownCgroup { path, seen: time });
        }
    }

    /// Removal is silent, and a creation record can be lost.
    pub fn scan(&self, processes: &Processes) {
        let seen = now();
        let root = CgroupPath::root();
        let mut found = self.hierarchy.descendants_with_ids(&root);
        found.extend(self.hierarchy.id_of(&root).map(|id| (root, id)));
        let known = &mut processes.table().cgroups;
        let previous_scan =
            known.values().filter(|it| it.path.parent().is_none()).map(|it| it.seen).max();
        known.extend(found.into_iter().map(|(path, id)| (id, KnownCgroup { path, seen })));
        // One that the previous scan saw may have been removed only just now.
        let oldest = previous_scan.unwrap_or_default().0.saturating_sub(KEPT_AFTER_REMOVAL_NS);
        known.retain(|_, it| it.seen.0 >= oldest);
    }
}
