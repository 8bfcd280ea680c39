//! Early notice that a task may have been moved into a cgroup.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use super::Cgroup;

/// Becomes readable on a write to `cgroup.procs` or its like, and when a cgroup is made. It misses
/// `CLONE_INTO_CGROUP`, and cgroups beyond the inotify limit, so callers must also look regularly.
#[derive(Debug)]
pub struct MembershipWatch(OwnedFd);

impl MembershipWatch {
    pub fn new() -> io::Result<Self> {
        Ok(Self(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?))
    }

    /// Clears pending notices, and watches the subtree as it is now.
    pub fn rearm(&self, cgroup: &Cgroup) {
        while rustix::io::read(&self.0, &mut [0; 4096]).is_ok_and(|size| size > 0) {}
        for path in cgroup.hierarchy.subtree(&cgroup.path) {
            let directory = cgroup.hierarchy.mount().directory_of(&path);
            let _ = inotify::add_watch(&self.0, directory, WatchFlags::MODIFY | WatchFlags::CREATE);
        }
    }
}

impl AsFd for MembershipWatch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
