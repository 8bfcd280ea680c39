//! The cgroup hierarchy that perf events attach to, on v2, hybrid and v1 hosts.

mod directory;
mod hierarchy;
mod path;
mod resources;
mod watch;

pub use directory::Cgroup;
pub use hierarchy::{Hierarchy, Layout, Mount};
pub use path::CgroupPath;
pub use resources::{CpuQuota, Pressure, ResidentMemory, Throttling};
pub use watch::MembershipWatch;

#[derive(Debug, thiserror::Error)]
pub enum CgroupError {
    #[error(
        "no mounted cgroup hierarchy has the perf_event controller; mount cgroup2, or on a v1 \
         host `mount -t cgroup -o perf_event none /sys/fs/cgroup/perf_event`. In a container, \
         mount the host's /sys/fs/cgroup whole, or give it a cgroup namespace"
    )]
    NoHierarchy,
    #[error(
        "`{0}` leaves the cgroup hierarchy; give a path from its root, such as /system.slice, \
         without `..` or links"
    )]
    Escapes(String),
    #[error("there is no cgroup {path}; {remedy}")]
    Missing { path: CgroupPath, remedy: String },
    #[error(
        "there is no process {0}; give the pid of a running process, as the daemon's host numbers \
         it"
    )]
    NoProcess(cgperf_record::Pid),
    #[error(
        "the process {0} is in a cgroup that the daemon's cgroup namespace does not show; run the \
         daemon in the host's"
    )]
    OutsideNamespace(cgperf_record::Pid),
    #[error(
        "cannot open the cgroup {path}: {source}; check that the daemon may read the hierarchy, \
         and that no seccomp filter forbids openat2"
    )]
    Unreadable { path: CgroupPath, source: std::io::Error },
}
