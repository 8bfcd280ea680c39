//! Opening a path that someone else chose, without leaving their root or setting anything off.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;

use rustix::fs::{FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

/// proc, sysfs, debugfs and tracefs, whose regular files act when they are read.
const ACTIVE_FILE_SYSTEMS: [i64; 4] = [0x9fa0, 0x6265_6572, 0x6462_6720, 0x7472_6163];
/// O_PATH opens nothing yet, so a FIFO or a device at the path has no effect.
const LOCATE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);
const CONFINED: ResolveFlags = ResolveFlags::IN_ROOT.union(ResolveFlags::NO_MAGICLINKS);
const PASSING_ERRORS: [Errno; 7] = [
    Errno::MFILE,
    Errno::NFILE,
    Errno::NOMEM,
    Errno::IO,
    Errno::AGAIN,
    Errno::INTR,
    Errno::TIMEDOUT,
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileError {
    /// It is not there, is another file, or is not for us to read.
    Absent,
    /// Another try may work, as after a shortage of descriptors.
    Passing,
}

impl From<Errno> for FileError {
    fn from(errno: Errno) -> Self {
        if PASSING_ERRORS.contains(&errno) { Self::Passing } else { Self::Absent }
    }
}

impl From<io::Error> for FileError {
    fn from(error: io::Error) -> Self {
        Errno::from_io_error(&error).map_or(Self::Absent, Self::from)
    }
}

/// The first attempt that works. If none does, a passing failure of any of them is the outcome.
pub fn first_found<T>(
    attempts: impl IntoIterator<Item = Result<T, FileError>>,
) -> Result<T, FileError> {
    let mut failure = FileError::Absent;
    for attempt in attempts {
        match attempt {
            Ok(found) => return Ok(found),
            Err(FileError::Passing) => failure = FileError::Passing,
            Err(FileError::Absent) => {}
        }
    }
    Err(failure)
}

pub fn locate(path: impl AsRef<Path>) -> Result<OwnedFd, FileError> {
    Ok(rustix::fs::open(path.as_ref(), LOCATE, Mode::empty())?)
}

/// Symbolic links and `..` lead nowhere outside `root`.
pub fn locate_in(
    root: impl AsFd,
    path: impl AsRef<Path>,
    flags: OFlags,
) -> Result<OwnedFd, FileError> {
    Ok(rustix::fs::openat2(root, path.as_ref(), LOCATE | flags, Mode::empty(), CONFINED)?)
}

/// Likewise, for a file on the same mount as `root`.
pub fn locate_on_mount_of(root: impl AsFd, path: &Path) -> Result<OwnedFd, FileError> {
    Ok(rustix::fs::openat2(root, path, LOCATE, Mode::empty(), CONFINED | ResolveFlags::NO_XDEV)?)
}

/// A path by which to open the very same thing.
pub fn path_of(located: impl AsFd) -> String {
    format!("/proc/self/fd/{}", located.as_fd().as_raw_fd())
}

pub fn open_regular(located: impl AsFd) -> Result<File, FileError> {
    let is_regular = FileType::from_raw_mode(rustix::fs::fstat(&located)?.st_mode).is_file();
    if !is_regular || ACTIVE_FILE_SYSTEMS.contains(&rustix::fs::fstatfs(&located)?.f_type) {
        return Err(FileError::Absent);
    }
    // Without O_NONBLOCK, the file's owner could make us wait with a lease.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path_of(&located), flags, Mode::empty())?.into())
}

pub fn open_in(root: impl AsFd, path: impl AsRef<Path>) -> Result<File, FileError> {
    open_regular(locate_in(root, path, OFlags::empty())?)
}
