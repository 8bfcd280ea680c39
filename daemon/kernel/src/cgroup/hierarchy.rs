//! Finding the hierarchy, and cgroups in it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};

use cgperf_record::spelling::suggest;
use cgperf_record::{CgroupId, Pid};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat, openat2};
use rustix::io::Errno;

use super::{Cgroup, CgroupError, CgroupPath};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    V2,
    /// Controllers on v1 mounts, with perf events on the v2 one.
    Hybrid,
    V1,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    pub directory: PathBuf,
    /// The mount options of a v1 hierarchy, which name its controllers. `None` for v2.
    v1_options: Option<Vec<String>>,
    /// How far below its root that of our cgroup namespace is.
    namespace_depth: usize,
}

impl Mount {
    /// Reads a line of `mountinfo`. A mount of a mere subtree is no use for paths from the root.
    fn parse(line: &str) -> Option<Self> {
        let (mount, source) = line.split_once(" - ")?;
        let ([_, _, _, root, directory, ..], [kind, _, options, ..]) =
            (&mount.split(' ').collect::<Vec<_>>()[..], &source.split(' ').collect::<Vec<_>>()[..])
        else {
            return None;
        };
        // From within a cgroup namespace, an outer mount's root reads as `/../..`.
        let steps = root.split('/').filter(|step| !step.is_empty());
        let namespace_depth =
            steps.map(|step| (step == "..").then_some(1)).sum::<Option<usize>>()?;
        let v1_options = match *kind {
            "cgroup2" => None,
            "cgroup" => Some(options.split(',').map(str::to_owned).collect()),
            _ => return None,
        };
        Some(Self {
            directory: directory.replace("\\040", " ").into(),
            v1_options,
            namespace_depth,
        })
    }

    pub fn is_v2(&self) -> bool {
        self.v1_options.is_none()
    }

    fn holds(&self, controller: &str) -> bool {
        self.v1_options.iter().flatten().any(|option| option == controller)
    }

    pub fn directory_of(&self, path: &CgroupPath) -> PathBuf {
        path.below_mount(&self.directory)
    }

    /// Where a process is in this hierarchy, from the root of our cgroup namespace.
    fn path_in_namespace(&self, process: impl std::fmt::Display) -> Option<PathBuf> {
        let lines = std::fs::read(format!("/proc/{process}/cgroup")).ok()?;
        lines.split(|&byte| byte == b'\n').find_map(|line| {
            let mut parts = line.splitn(3, |&byte| byte == b':').skip(1);
            let (controllers, path) = (std::str::from_utf8(parts.next()?).ok()?, parts.next()?);
            let ours = if self.is_v2() {
                controllers.is_empty()
            } else {
                controllers.split(',').any(|name| self.holds(name))
            };
            ours.then(|| OsStr::from_bytes(path).into())
        })
    }

    /// The kernel does not say, so it is found by looking for ourselves.
    fn namespace_root(&self) -> Option<CgroupPath> {
        let mut candidates = vec![CgroupPath::root()];
        if self.namespace_depth == 0 {
            return candidates.pop();
        }
        for _ in 0..self.namespace_depth {
            candidates = candidates.iter().flat_map(|path| self.children(path)).collect();
        }
        let (own, pid) = (self.path_in_namespace("self")?, std::process::id().to_string());
        candidates.into_iter().find(|root| {
            let members = root.resolve(&own).and_then(|path| {
                std::fs::read_to_string(self.directory_of(&path).join("cgroup.procs")).ok()
            });
            members.is_some_and(|members| members.lines().any(|member| member == pid))
        })
    }

    /// Where the process is in this hierarchy.
    pub(super) fn path_of(&self, pid: Pid) -> Result<CgroupPath, CgroupError> {
        let path = self.path_in_namespace(pid).ok_or(CgroupError::NoProcess(pid))?;
        self.namespace_root()
            .and_then(|root| root.resolve(&path))
            .ok_or(CgroupError::OutsideNamespace(pid))
    }

    /// A directory has a link for each that is in it. That is cheaper to ask for than a cgroup's many files.
    fn child_count(&self, path: &CgroupPath) -> Option<usize> {
        let links = std::fs::metadata(self.directory_of(path)).ok()?.nlink();
        (links as usize).checked_sub(2)
    }

    /// The children are counted again, since one may have gone as another's child was counted.
    fn has_only_leaves(&self, path: &CgroupPath, children: usize) -> bool {
        self.descendants(path) == Some(children) && self.child_count(path) == Some(children)
    }

    /// `None` on v1.
    fn descendants(&self, path: &CgroupPath) -> Option<usize> {
        let stat = std::fs::read_to_string(self.directory_of(path).join("cgroup.stat")).ok()?;
        stat.lines().find_map(|line| line.strip_prefix("nr_descendants ")?.parse().ok())
    }

    fn children_with_ids(&self, path: &CgroupPath) -> Vec<(CgroupPath, CgroupId)> {
        let entries = std::fs::read_dir(self.directory_of(path)).into_iter().flatten().flatten();
        let directories = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        directories.map(|entry| (path.child(&entry.file_name()), CgroupId(entry.ino()))).collect()
    }

    fn children(&self, path: &CgroupPath) -> Vec<CgroupPath> {
        self.children_with_ids(path).into_iter().map(|(path, _)| path).collect()
    }
}

#[derive(Clone, Debug)]
pub struct Hierarchy {
    perf: Mount,
    mounts: Vec<Mount>,
}

impl Hierarchy {
    pub fn find() -> Result<Self, CgroupError> {
        let mountinfo = std::fs::read("/proc/self/mountinfo").unwrap_or_default();
        Self::from_mountinfo(&String::from_utf8_lossy(&mountinfo))
    }

    pub fn from_mountinfo(text: &str) -> Result<Self, CgroupError> {
        let mut mounts: Vec<_> = text.lines().filter_map(Mount::parse).collect();
        // The one that shows most comes first.
        mounts.sort_by_key(|mount| std::cmp::Reverse(mount.namespace_depth));
        let perf = mount_for(&mounts, "perf_event").ok_or(CgroupError::NoHierarchy)?.clone();
        Ok(Self { perf, mounts })
    }

    pub fn mount(&self) -> &Mount {
        &self.perf
    }

    /// The v1 mount that has `controller`, or else the v2 one.
    pub fn mount_for(&self, controller: &str) -> Option<&Mount> {
        mount_for(&self.mounts, controller)
    }

    pub fn layout(&self) -> Layout {
        match (self.perf.is_v2(), self.mounts.iter().all(Mount::is_v2)) {
            (true, true) => Layout::V2,
            (true, false) => Layout::Hybrid,
            (false, _) => Layout::V1,
        }
    }

    /// Reads a path from the hierarchy's root, or one in the mounted file system.
    pub fn parse_path(&self, typed: &str) -> Result<CgroupPath, CgroupError> {
        let path = Path::new(typed.trim());
        let mounted = self.mounts.iter().map(|mount| mount.directory.as_path());
        // The longest match, since a hybrid host's mounts lie under /sys/fs/cgroup.
        let inside = mounted.filter_map(|directory| path.strip_prefix(directory).ok());
        let inside = inside.min_by_key(|rest| rest.as_os_str().len());
        let path = inside.or_else(|| path.strip_prefix("/sys/fs/cgroup").ok()).unwrap_or(path);
        CgroupPath::new(path).ok_or_else(|| CgroupError::Escapes(typed.to_owned()))
    }

    pub fn path_of(&self, pid: Pid) -> Result<CgroupPath, CgroupError> {
        self.perf.path_of(pid)
    }

    pub fn open(&self, path: &CgroupPath) -> Result<Cgroup, CgroupError> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let confined = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        let opened = openat(CWD, &self.perf.directory, flags, Mode::empty())
            .and_then(|root| openat2(root, path.relative(), flags, Mode::empty(), confined));
        let unreadable = |source| CgroupError::Unreadable { path: path.clone(), source };
        match opened {
            Ok(fd) => Cgroup::new(self.clone(), path.clone(), fd).map_err(unreadable),
            Err(Errno::XDEV | Errno::LOOP) => Err(CgroupError::Escapes(path.to_string())),
            Err(Errno::NOENT | Errno::NOTDIR | Errno::NAMETOOLONG | Errno::INVAL) => {
                Err(CgroupError::Missing {
                    path: path.clone(),
                    remedy: self.remedy_for_missing(path),
                })
            }
            Err(errno) => Err(unreadable(errno.into())),
        }
    }

    fn remedy_for_missing(&self, path: &CgroupPath) -> String {
        let parent = path.parent().unwrap_or_else(CgroupPath::root);
        let siblings = self.perf.children(&parent).into_iter().map(|sibling| sibling.to_string());
        let typed = path.to_string();
        let name = |path: &str| path.rsplit('/').next().unwrap_or_default().to_owned();
        let close = siblings.filter(|sibling| {
            cgperf_record::spelling::nearest(&name(&typed), [name(sibling)]).is_some()
        });
        suggest(&typed, close, "`perfctl cgroups` lists those that exist")
    }

    /// In no order, and without `top`.
    pub fn descendants_with_ids(&self, top: &CgroupPath) -> Vec<(CgroupPath, CgroupId)> {
        /// From so many children on, it pays to ask whether all of them are leaves.
        const MANY: usize = 4;
        let (mut found, mut unvisited) = (Vec::new(), vec![top.clone()]);
        while let Some(path) = unvisited.pop() {
            if self.perf.child_count(&path) == Some(0) {
                continue;
            }
            let children = self.perf.children_with_ids(&path);
            if children.len() < MANY || !self.perf.has_only_leaves(&path, children.len()) {
                unvisited.extend(children.iter().map(|(path, _)| path.clone()));
            }
            found.extend(children);
        }
        found
    }

    /// `top` and its descendants, sorted.
    pub fn subtree(&self, top: &CgroupPath) -> Vec<CgroupPath> {
        let below = self.descendants_with_ids(top).into_iter().map(|(path, _)| path);
        let mut found: Vec<_> = below.chain([top.clone()]).collect();
        found.sort();
        found
    }
}

fn mount_for<'a>(mounts: &'a [Mount], controller: &str) -> Option<&'a Mount> {
    let v1 = mounts.iter().find(|mount| mount.holds(controller));
    v1.or_else(|| mounts.iter().find(|mount| mount.is_v2()))
}
