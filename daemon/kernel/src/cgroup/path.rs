use std::ffi::OsStr;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

/// A cgroup's place, from the hierarchy's root, without `.` or `..`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CgroupPath(Arc<Path>);

impl Hash for CgroupPath {
    /// It has one spelling, so this need not go by components as `Path` does. It runs for each sample.
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.as_os_str().hash(state);
    }
}

impl CgroupPath {
    pub fn root() -> Self {
        Self(Path::new("/").into())
    }

    /// `None` for a path with `..`.
    pub fn new(path: impl AsRef<Path>) -> Option<Self> {
        let mut clean = PathBuf::from("/");
        for component in path.as_ref().components() {
            match component {
                Component::Normal(name) => clean.push(name),
                Component::ParentDir => return None,
                _ => {}
            }
        }
        Some(Self(clean.into()))
    }

    pub fn from_bytes(path: &[u8]) -> Option<Self> {
        Self::new(OsStr::from_bytes(path))
    }

    /// Whether `other` is this cgroup or a descendant.
    pub fn contains(&self, other: &Self) -> bool {
        other.0.starts_with(&self.0)
    }

    pub fn parent(&self) -> Option<Self> {
        self.0.parent().map(|parent| Self(parent.into()))
    }

    /// This cgroup, then each that contains it.
    pub fn ancestry(&self) -> impl Iterator<Item = Self> + use<> {
        std::iter::successors(Some(self.clone()), Self::parent)
    }

    /// Where a path from here leads, unless that is above the root.
    pub(super) fn resolve(&self, path: &Path) -> Option<Self> {
        path.components().try_fold(self.clone(), |reached, step| match step {
            Component::Normal(name) => Some(reached.child(name)),
            Component::ParentDir => reached.parent(),
            _ => Some(reached),
        })
    }

    /// Its path from `top`, as if that were the root.
    pub fn below(&self, top: &Self) -> Option<Self> {
        Self::new(self.0.strip_prefix(&top.0).ok()?)
    }

    /// The innermost cgroup that contains both.
    pub fn common_ancestor(&self, other: &Self) -> Self {
        self.ancestry().find(|ancestor| ancestor.contains(other)).unwrap_or_else(Self::root)
    }

    pub(super) fn child(&self, name: &OsStr) -> Self {
        Self(self.0.join(name).into())
    }

    /// Where it is in a hierarchy that is mounted at `mount`.
    pub(super) fn below_mount(&self, mount: &Path) -> PathBuf {
        let mut joined = mount.as_os_str().to_owned();
        if self.0.as_os_str() != "/" {
            joined.push(&*self.0);
        }
        joined.into()
    }

    /// Without the leading slash; `.` for the root.
    pub(super) fn relative(&self) -> PathBuf {
        Path::new(".").join(self.0.strip_prefix("/").unwrap_or(&self.0))
    }
}

impl fmt::Display for CgroupPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.display().fmt(f)
    }
}
