//! Opening a path that someone else chose, without leaving their root or setting anything off.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;

use rustix::fs::{FileType, Mode, OFlags, ResolveFlags};

/// proc, sysfs, debugfs and tracefs, whose regular files act when they are read.
const ACTIVE_FILE_SYSTEMS: [i64; 4] = [0x9fa0, 0x6265_6572, 0x6462_6720, 0x7472_6163];
/// O_PATH opens nothing yet, so a FIFO or a device at the path has no effect.
const LOCATE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

pub fn locate(path: impl AsRef<Path>) -> Option<OwnedFd> {
    rustix::fs::open(path.as_ref(), LOCATE, Mode::empty()).ok()
}

/// Symbolic links and `..` lead nowhere outside `root`.
pub fn locate_in(root: impl AsFd, path: impl AsRef<Path>, flags: OFlags) -> Option<OwnedFd> {
    let confined = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
    rustix::fs::openat2(root, path.as_ref(), LOCATE | flags, Mode::empty(), confined).ok()
}

/// A path by which to open the very same thing.
pub fn path_of(located: impl AsFd) -> String {
    format!("/proc/self/fd/{}", located.as_fd().as_raw_fd())
}

pub fn open_regular(located: impl AsFd) -> Option<File> {
    let regular = FileType::from_raw_mode(rustix::fs::fstat(&located).ok()?.st_mode).is_file();
    let inert = !ACTIVE_FILE_SYSTEMS.contains(&rustix::fs::fstatfs(&located).ok()?.f_type);
    // Without O_NONBLOCK, the file's owner could make us wait with a lease.
    let open = || {
        rustix::fs::open(
            path_of(&located),
            OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC,
            Mode::empty(),
        )
    };
    (regular && inert).then(open)?.ok().map(File::from)
}

pub fn open_in(root: impl AsFd, path: impl AsRef<Path>) -> Option<File> {
    open_regular(locate_in(root, path, OFlags::empty())?)
}
