//! One open cgroup, and who is in it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use cgperf_record::{CgroupId, Pid, Tid};
use rustix::fs::{Access, AtFlags, accessat};
use rustix::io::Errno;

use super::{CgroupPath, Hierarchy};

#[derive(Debug)]
pub struct Cgroup {
    pub hierarchy: Hierarchy,
    pub path: CgroupPath,
    pub id: CgroupId,
    directory: OwnedFd,
}

impl Cgroup {
    pub(super) fn new(
        hierarchy: Hierarchy,
        path: CgroupPath,
        directory: OwnedFd,
    ) -> io::Result<Self> {
        let id = CgroupId(rustix::fs::fstat(&directory)?.st_ino);
        Ok(Self { hierarchy, path, id, directory })
    }

    /// True even if another cgroup has taken its path since.
    pub fn is_removed(&self) -> bool {
        let probe = accessat(&self.directory, "cgroup.procs", Access::EXISTS, AtFlags::empty());
        matches!(probe, Err(Errno::NOENT | Errno::NODEV))
    }

    /// Those of its descendants too.
    pub fn processes(&self) -> Vec<Pid> {
        let subtree = self.hierarchy.subtree(&self.path);
        subtree.iter().flat_map(|path| self.hierarchy.processes_in(path)).collect()
    }

    /// Those of its descendants too.
    pub fn threads(&self) -> Vec<Tid> {
        let subtree = self.hierarchy.subtree(&self.path);
        subtree.iter().flat_map(|path| self.hierarchy.threads_in(path)).collect()
    }
}

impl AsFd for Cgroup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.directory.as_fd()
    }
}

impl Hierarchy {
    /// On 64-bit kernels the id that samples carry is the directory's inode number.
    pub fn id_of(&self, path: &CgroupPath) -> Option<CgroupId> {
        std::fs::metadata(self.mount().directory_of(path))
            .ok()
            .map(|metadata| CgroupId(metadata.ino()))
    }

    /// False where the mount starts at the root of a cgroup namespace, and not at the host's.
    pub fn is_whole(&self) -> bool {
        self.id_of(&CgroupPath::root()) == Some(CgroupId(1))
    }

    pub fn processes_in(&self, path: &CgroupPath) -> Vec<Pid> {
        self.members(path, "cgroup.procs").into_iter().map(Pid).collect()
    }

    pub fn threads_in(&self, path: &CgroupPath) -> Vec<Tid> {
        let file = if self.mount().is_v2() { "cgroup.threads" } else { "tasks" };
        self.members(path, file).into_iter().map(Tid).collect()
    }

    fn members(&self, path: &CgroupPath, file: &str) -> Vec<u32> {
        let text =
            std::fs::read_to_string(self.mount().directory_of(path).join(file)).unwrap_or_default();
        // 0 stands for a task outside our pid namespace.
        text.lines().filter_map(|line| line.parse().ok()).filter(|&id| id != 0).collect()
    }
}
