//! What the kernel's error numbers mean, when it will not open something.

use std::io;

use cgperf_kernel::cgroup::Cgroup;
use cgperf_record::{CpuId, SampleFields};
use rustix::io::Errno;

use crate::error::{Cause, Error};
use crate::plan::Member;

pub struct OpenError {
    /// The thread had exited.
    pub is_gone: bool,
    pub error: Error,
}

impl OpenError {
    /// `position` is the member's place in its group.
    pub(super) fn new(member: &Member, cpu: CpuId, position: usize, error: io::Error) -> Self {
        let (errno, attr) = (Errno::from_io_error(&error), &member.attr);
        let unsupported = matches!(errno, Some(Errno::INVAL | Errno::OPNOTSUPP));
        let (cause, why) = match errno {
            Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM) => {
                return Self { is_gone: false, error: Error::out_of_resources(error) };
            }
            Some(Errno::ACCESS | Errno::PERM) => (
                Cause::Privilege,
                "the daemon needs CAP_PERFMON, and no security module or lockdown may forbid it",
            ),
            Some(Errno::NOENT) => (
                Cause::Precondition,
                "this CPU does not have the event, so choose another from `perfctl events`",
            ),
            Some(Errno::NODEV) => (Cause::Precondition, "the CPU has gone offline, so try again"),
            Some(Errno::BUSY) => {
                (Cause::Precondition, "another program has the PMU to itself, so stop that one")
            }
            Some(Errno::TOOBIG) => (
                Cause::Precondition,
                "the kernel is too old for one of its terms or the group is too large, so ask for \
                 less",
            ),
            _ if unsupported && attr.fields.contains(SampleFields::BRANCH_STACK) => {
                (Cause::Precondition, "the PMU cannot record these branches with it, so try -j any")
            }
            _ if unsupported && attr.precision > 0 => {
                (Cause::Precondition, "the PMU cannot sample it so precisely, so use fewer `p`")
            }
            _ if unsupported && position > 0 => (
                Cause::Precondition,
                "it does not fit on the PMU with the rest of its group, so make the group smaller",
            ),
            Some(Errno::OPNOTSUPP) => (
                Cause::Precondition,
                "its PMU cannot sample, so count it with `perfctl stat` or sample `cpu-clock`",
            ),
            _ => (Cause::Precondition, "check its terms, modifiers and rate with --dry-run"),
        };
        let message =
            format!("the kernel will not open `{}` on CPU {cpu}: {error}; {why}", member.name);
        // An exit also revokes a leader that was opened a moment before.
        let is_revoked = errno == Some(Errno::NODEV) && cgperf_kernel::online_cpus().contains(cpu);
        Self {
            is_gone: errno == Some(Errno::SRCH) || is_revoked,
            error: cause.at("spec.events", message),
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
