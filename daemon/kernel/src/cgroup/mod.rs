//! The cgroup hierarchy that perf events attach to, on v2, hybrid and v1 hosts.

mod directory;
mod hierarchy;
mod path;
mod resources;
mod watch;

pub use directory::Cgroup;
pub use hierarchy::{Hierarchy, Layout, Mount};
pub use path::CgroupPath;
pub use resources::{CpuQuota, CpuStarvation};
pub use watch::MembershipWatch;

#[derive(Debug, thiserror::Error)]
pub enum CgroupError {
    #[error(
        "no mounted cgroup hierarchy has the perf_event controller; mount cgroup2, \
         or on a v1 host `mount -t cgroup -o perf_event none /sys/fs/cgroup/perf_event`"
    )]
    NoHierarchy,
    #[error(
        "`{0}` leaves the cgroup hierarchy; give a path from its root, such as /system.slice, without `..` or links"
    )]
    Escapes(String),
    #[error("there is no cgroup {path}; {remedy}")]
    Missing { path: CgroupPath, remedy: String },
    #[error(
        "there is no process {0}; give the pid of a running process, as the daemon's host numbers it"
    )]
    NoProcess(cgperf_record::Pid),
    #[error(
        "cannot open the cgroup {path}: {source}; check that the daemon may read the hierarchy, and that no seccomp filter forbids openat2"
    )]
    Unreadable { path: CgroupPath, source: std::io::Error },
}
