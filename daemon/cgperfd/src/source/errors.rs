//! What the kernel's error numbers mean, when it will not open something.

use std::io;

use cgperf_kernel::Refused;
use cgperf_kernel::cgroup::Cgroup;
use cgperf_record::CpuId;
use rustix::io::Errno;

use crate::error::{Cause, Error};
use crate::plan::{Member, explain_refusal};

pub struct OpenError {
    /// The thread had exited.
    pub is_gone: bool,
    pub error: Error,
}

impl OpenError {
    /// `position` is the member's place in its group.
    pub(super) fn new(member: &Member, cpu: CpuId, position: usize, error: io::Error) -> Self {
        let errno = Errno::from_io_error(&error);
        // An exit also revokes a leader that was opened a moment before.
        let is_revoked = errno == Some(Errno::NODEV) && cgperf_kernel::online_cpus().contains(cpu);
        Self {
            is_gone: errno == Some(Errno::SRCH) || is_revoked,
            error: explain_refusal(member, cpu, Refused { position, error }),
        }
    }
}

pub(super) fn of_ring(error: io::Error) -> Error {
    let remedy =
        "raise the daemon's LimitMEMLOCK, grant it CAP_IPC_LOCK, or ask for less with --ring-size";
    Cause::Limit.at(
        "spec.ring_bytes",
        format!("the kernel will not lock memory for a ring: {error}; {remedy}"),
    )
}

pub(super) fn of_cgroup(cgroup: &Cgroup, error: io::Error) -> Error {
    let (path, root) = (&cgroup.path, cgroup.hierarchy.mount().directory.display());
    match Errno::from_io_error(&error) {
        Some(Errno::NOENT) if cgroup.is_removed() => Cause::NotFound
            .at("spec.cgroup", format!("the cgroup {path} has just been removed; choose another")),
        Some(Errno::NOENT) => Cause::Precondition.at(
            "spec.cgroup",
            format!(
                "the cgroup {path} takes no perf events until its hierarchy has a controller \
                 enabled; run `echo +pids > {root}/cgroup.subtree_control`"
            ),
        ),
        Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM) => Error::out_of_resources(error),
        Some(Errno::ACCESS | Errno::PERM) => Cause::Privilege.at(
            "",
            format!(
                "the kernel forbids perf events here: {error}; grant the daemon CAP_PERFMON, and \
                 allow perf_event_open in its seccomp profile"
            ),
        ),
        _ => Cause::Precondition.at(
            "spec.cgroup",
            format!(
                "the kernel will not watch the cgroup {path}: {error}; use a kernel with \
                 CONFIG_CGROUP_PERF"
            ),
        ),
    }
}

/// The tracker opens events and maps rings of its own.
pub fn tracker_error(error: io::Error) -> Error {
    match Errno::from_io_error(&error) {
        Some(Errno::PERM | Errno::NOMEM) => of_ring(error),
        _ => Error::out_of_resources(error),
    }
}
