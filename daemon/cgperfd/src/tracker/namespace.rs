//! Paths in cgroup records, which start at the host's root even in a cgroup namespace.

use std::sync::OnceLock;

use cgperf_kernel::cgroup::{CgroupPath, Hierarchy};
use cgperf_record::CgroupId;

/// The part of the host's cgroups that our mount shows.
pub struct MountedPart {
    /// Its path on the host. In a namespace, the kernel does not say.
    top: OnceLock<CgroupPath>,
}

impl MountedPart {
    pub fn new(hierarchy: &Hierarchy) -> Self {
        Self { top: if hierarchy.is_whole() { CgroupPath::root().into() } else { OnceLock::new() } }
    }

    /// `None` for a cgroup outside it.
    pub fn path_of(
        &self,
        hierarchy: &Hierarchy,
        id: CgroupId,
        on_host: &CgroupPath,
    ) -> Option<CgroupPath> {
        if self.top.get().is_none() {
            let leads_to_it = |top: &CgroupPath| {
                on_host.below(top).and_then(|path| hierarchy.id_of(&path)) == Some(id)
            };
            let _ = self.top.set(on_host.ancestry().find(leads_to_it)?);
        }
        on_host.below(self.top.get()?)
    }
}
