//! What other controllers say of a cgroup's CPUs: which it may use, and how long it waited.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{Cgroup, CgroupPath, Mount};
use crate::{CpuList, read_value};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CpuQuota {
    pub runtime: Duration,
    pub period: Duration,
}

/// Times are totals since the cgroup was made. What the host does not track is `None`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CpuStarvation {
    /// The tightest quota on the cgroup or above it, and where it is set.
    pub quota: Option<(CgroupPath, CpuQuota)>,
    pub throttled: Option<Duration>,
    pub throttled_periods: Option<u64>,
    /// Time in which some task waited for a CPU.
    pub pressure_some: Option<Duration>,
    /// Time in which every runnable task did.
    pub pressure_full: Option<Duration>,
}

impl Cgroup {
    /// This cgroup's counterpart for another controller. Separate hierarchies need not mirror
    /// each other, so where no path matches, it is where all of its processes are.
    fn counterpart(&self, controller: &str) -> Option<(&Mount, CgroupPath)> {
        let mount = self.hierarchy.mount_for(controller)?;
        if mount.directory_of(&self.path).is_dir() {
            return Some((mount, self.path.clone()));
        }
        let mut paths = self.processes().into_iter().filter_map(|pid| mount.path_of(pid));
        let first = paths.next()?;
        paths.all(|path| path == first).then_some((mount, first))
    }

    /// `None` where no cpuset is sure to confine every task that joins the cgroup.
    pub fn cpuset(&self) -> Option<CpuList> {
        let mount = self.hierarchy.mount_for("cpuset")?;
        let read =
            |path: &CgroupPath, file| read_value::<CpuList>(mount.directory_of(path).join(file));
        let cpus = match mount.is_v2() {
            // A partition below takes its CPUs out of its parent's effective set, hence the subtree.
            true => (self.hierarchy.subtree(&self.path).iter())
                .filter_map(|path| {
                    path.ancestry().find_map(|path| read(&path, "cpuset.cpus.effective"))
                })
                .flat_map(|cpus| cpus.iter().collect::<Vec<_>>())
                .collect(),
            false => {
                let confined =
                    |pid| mount.path_of(pid).is_none_or(|path| self.path.contains(&path));
                let cpus = read(&self.path, "cpuset.effective_cpus")?;
                self.processes().into_iter().all(confined).then_some(cpus)?
            }
        };
        Some(cpus).filter(|cpus| !cpus.is_empty())
    }

    pub fn cpu_starvation(&self) -> CpuStarvation {
        let mut starvation = CpuStarvation::default();
        if let Some((mount, path)) = self.counterpart("cpu") {
            let quotas = path
                .ancestry()
                .filter_map(|path| Some((path.clone(), read_quota(&mount.directory_of(&path))?)));
            let share = |quota: &CpuQuota| quota.runtime.div_duration_f64(quota.period);
            starvation.quota = quotas.min_by(|a, b| share(&a.1).total_cmp(&share(&b.1)));
            let throttling = starvation.quota.as_ref().map_or(&path, |(path, _)| path);
            let directory = mount.directory_of(throttling);
            starvation.throttled = read_throttled(&directory);
            starvation.throttled_periods = field(directory.join("cpu.stat"), "nr_throttled ", "");
        }
        // Pressure is no controller, so this finds the v2 mount.
        if let Some((mount, path)) = self.counterpart("pressure") {
            let total =
                |line| field(mount.directory_of(&path).join("cpu.pressure"), line, "total=");
            starvation.pressure_some = total("some ").map(Duration::from_micros);
            starvation.pressure_full = total("full ").map(Duration::from_micros);
        }
        starvation
    }
}

impl super::Hierarchy {
    /// How long this cgroup's own quota has kept it off a CPU, summed over CPUs.
    pub fn throttled(&self, path: &CgroupPath) -> Option<Duration> {
        read_throttled(&self.mount_for("cpu")?.directory_of(path))
    }
}

fn read_throttled(directory: &Path) -> Option<Duration> {
    let stat = |key| field(directory.join("cpu.stat"), key, "");
    stat("throttled_usec ")
        .map(Duration::from_micros)
        .or_else(|| stat("throttled_time ").map(Duration::from_nanos))
}

fn read_quota(directory: &Path) -> Option<CpuQuota> {
    // No quota reads as `max` in v2 and -1 in v1, and neither is a u64.
    let (runtime, period) = match read_value::<String>(directory.join("cpu.max")) {
        Some(text) => {
            text.split_once(' ').and_then(|(a, b)| Some((a.parse().ok()?, b.parse().ok()?)))?
        }
        None => (
            read_value(directory.join("cpu.cfs_quota_us"))?,
            read_value(directory.join("cpu.cfs_period_us"))?,
        ),
    };
    Some(CpuQuota {
        runtime: Duration::from_micros(runtime),
        period: Duration::from_micros(period),
    })
}

/// The number that ends the line starting with `line_start`, after `label`.
fn field(file: PathBuf, line_start: &str, label: &str) -> Option<u64> {
    let text = std::fs::read_to_string(file).ok()?;
    let line = text.lines().find_map(|line| line.strip_prefix(line_start))?;
    line.rsplit(' ').next()?.strip_prefix(label)?.parse().ok()
}
