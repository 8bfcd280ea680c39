//! What other controllers say of a cgroup: which CPUs it may use, how long it waited, and its memory.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use super::{Cgroup, CgroupPath, Mount};
use crate::{CpuList, read_value};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CpuQuota {
    pub runtime: Duration,
    pub period: Duration,
}

/// What a cgroup's own quota has done to it since it was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Throttling {
    pub quota: Option<CpuQuota>,
    /// Summed over CPUs.
    pub time: Duration,
    pub periods: u64,
}

/// Since the cgroup was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pressure {
    /// Time in which some task waited for the resource.
    pub some: Duration,
    /// Time in which every task that was not asleep did.
    pub full: Duration,
}

/// In bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ResidentMemory {
    pub anonymous: u64,
    pub in_files: u64,
}

impl Cgroup {
    /// This cgroup's counterpart for another controller. Separate hierarchies need not mirror
    /// each other, so where no path matches, it is where all of its processes are.
    fn counterpart(&self, controller: &str) -> Option<(&Mount, CgroupPath)> {
        let mount = self.hierarchy.mount_for(controller)?;
        if mount.directory_of(&self.path).is_dir() {
            return Some((mount, self.path.clone()));
        }
        let mut paths = self.processes().into_iter().filter_map(|pid| mount.path_of(pid).ok());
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
                    |pid| mount.path_of(pid).ok().is_none_or(|path| self.path.contains(&path));
                let cpus = read(&self.path, "cpuset.effective_cpus")?;
                self.processes().into_iter().all(confined).then_some(cpus)?
            }
        };
        Some(cpus).filter(|cpus| !cpus.is_empty())
    }

    /// Where its quota is, which with separate hierarchies may be at another path.
    pub fn path_for_cpu_controller(&self) -> Option<CgroupPath> {
        self.counterpart("cpu").map(|(_, path)| path)
    }
}

impl super::Hierarchy {
    /// `None` where the CPU controller does not have the cgroup.
    pub fn throttling(&self, path: &CgroupPath) -> Option<Throttling> {
        let directory = self.mount_for("cpu")?.directory_of(path);
        let stat = std::fs::read_to_string(directory.join("cpu.stat")).ok()?;
        let in_v2 = field(&stat, "throttled_usec ", "").map(Duration::from_micros);
        Some(Throttling {
            time: in_v2
                .or_else(|| field(&stat, "throttled_time ", "").map(Duration::from_nanos))?,
            periods: field(&stat, "nr_throttled ", "")?,
            quota: read_quota(&directory),
        })
    }

    /// The tightest limit on this process's memory, on its own cgroup or above.
    pub fn own_memory_limit(&self) -> Option<u64> {
        let mount = self.mount_for("memory")?;
        let file = if mount.is_v2() { "memory.max" } else { "memory.limit_in_bytes" };
        let own = mount.path_of(cgperf_record::Pid(std::process::id())).ok()?;
        // No limit reads as `max` in v2, and as a huge number in v1.
        own.ancestry().filter_map(|path| read_value(mount.directory_of(&path).join(file))).min()
    }

    /// Whether a quota applies to the thread. That is assumed where its cgroup cannot be seen.
    pub fn is_under_quota(&self, tid: cgperf_record::Tid) -> bool {
        let Some(mount) = self.mount_for("cpu") else { return false };
        let Ok(own) = mount.path_of(cgperf_record::Pid(tid.0)) else { return true };
        !self.is_whole()
            || own.ancestry().any(|path| read_quota(&mount.directory_of(&path)).is_some())
    }

    /// `None` unless the memory controller counts just what is in that cgroup itself.
    pub fn memory_of(&self, path: &CgroupPath) -> Option<ResidentMemory> {
        let mount = self.mount_for("memory").filter(|_| path.parent().is_some())?;
        let directory = mount.directory_of(path);
        // A directory has a link for each that is in it.
        let has_children = std::fs::metadata(&directory).ok()?.nlink() > 2;
        let (anonymous, in_files) = match mount.is_v2() {
            true if has_children => return None,
            true => ("anon ", "file "),
            false => ("rss ", "cache "),
        };
        let stat = std::fs::read_to_string(directory.join("memory.stat")).ok()?;
        let anonymous = field(&stat, anonymous, "").filter(|&bytes| bytes > 0)?;
        Some(ResidentMemory { anonymous, in_files: field(&stat, in_files, "")? })
    }

    pub fn cpu_pressure(&self, path: &CgroupPath) -> Option<Pressure> {
        self.pressure(path, "cpu.pressure")
    }

    pub fn memory_pressure(&self, path: &CgroupPath) -> Option<Pressure> {
        self.pressure(path, "memory.pressure")
    }

    fn pressure(&self, path: &CgroupPath, file: &str) -> Option<Pressure> {
        // Pressure is no controller, so this finds the v2 mount.
        let file = self.mount_for("pressure")?.directory_of(path).join(file);
        let text = std::fs::read_to_string(file).ok()?;
        let total = |line| field(&text, line, "total=").map(Duration::from_micros);
        Some(Pressure { some: total("some ")?, full: total("full ").unwrap_or_default() })
    }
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
fn field(text: &str, line_start: &str, label: &str) -> Option<u64> {
    let line = text.lines().find_map(|line| line.strip_prefix(line_start))?;
    line.rsplit(' ').next()?.strip_prefix(label)?.parse().ok()
}
