//! Early notice that a task may have been moved into a cgroup.

use std::collections::HashMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use super::{CgroupPath, Hierarchy};

/// Becomes readable on a write to `cgroup.procs` or its like, and when a cgroup is made. It misses
/// `CLONE_INTO_CGROUP`, and cgroups beyond the inotify limit, so callers must also look regularly.
#[derive(Debug)]
pub struct MembershipWatch {
    inotify: OwnedFd,
    watched: HashMap<i32, CgroupPath>,
}

impl MembershipWatch {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            inotify: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?,
            watched: HashMap::new(),
        })
    }

    /// Watches just these. The kernel would keep the watch on a removed cgroup for good.
    pub fn watch(&mut self, hierarchy: &Hierarchy, paths: impl IntoIterator<Item = CgroupPath>) {
        let add = |path| {
            let directory = hierarchy.mount().directory_of(&path);
            Some((
                inotify::add_watch(
                    &self.inotify,
                    directory,
                    WatchFlags::MODIFY | WatchFlags::CREATE,
                )
                .ok()?,
                path,
            ))
        };
        let before =
            std::mem::replace(&mut self.watched, paths.into_iter().filter_map(add).collect());
        for stale in before.into_keys().filter(|watch| !self.watched.contains_key(watch)) {
            let _ = inotify::remove_watch(&self.inotify, stale);
        }
    }

    /// The cgroups in which something has happened since the last call.
    pub fn take_notices(&self) -> Vec<CgroupPath> {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut events = inotify::Reader::new(&self.inotify, &mut buffer);
        let watches = std::iter::from_fn(|| events.next().ok().map(|event| event.wd()));
        let mut paths: Vec<_> =
            watches.take(1 << 14).filter_map(|watch| self.watched.get(&watch).cloned()).collect();
        paths.sort();
        paths.dedup();
        paths
    }
}

impl AsFd for MembershipWatch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inotify.as_fd()
    }
}
