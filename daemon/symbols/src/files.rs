//! Opening the very file that a process mapped, whatever has happened to its path since.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, OnceLock, Weak};

use cgperf_record::{Address, BuildId, Inode, Mapping, Tid};
use hashbrown::HashMap;
use parking_lot::Mutex;
use rustix::fs::{FileType, Mode, OFlags, ResolveFlags};

/// Changes when a file is rewritten in place, or its inode number is used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileIdentity {
    device: u64,
    inode: u64,
    size: u64,
    modified: (i64, i64),
}

impl FileIdentity {
    fn of(file: &File) -> Option<Self> {
        let stat = file.metadata().ok()?;
        let modified = (stat.mtime(), stat.mtime_nsec());
        Some(Self { device: stat.dev(), inode: stat.ino(), size: stat.len(), modified })
    }
}

/// Held open while some process maps it.
#[derive(Debug)]
pub struct OpenFile {
    pub identity: FileIdentity,
    pub file: File,
}

impl OpenFile {
    pub fn is_unchanged(&self) -> bool {
        FileIdentity::of(&self.file) == Some(self.identity)
    }
}

/// What lies behind a mapping: a file, or a name such as `[vdso]`.
#[derive(Debug)]
pub struct Backing {
    pub path_bytes: Box<[u8]>,
    pub inode: Option<Inode>,
    /// Only recordings have one.
    pub build_id: Option<BuildId>,
    /// Who mapped it and where, which is how /proc names it.
    mapped: (Tid, Address, Address),
    file: OnceLock<Option<Arc<OpenFile>>>,
}

impl Backing {
    pub(crate) fn new(mapping: &Mapping<'_>, end: Address) -> Self {
        let path = match mapping.path {
            b"" | b"//anon" => b"[anon]",
            path => path.strip_suffix(b" (deleted)").unwrap_or(path),
        };
        let mapped = (mapping.tid, mapping.start, end);
        let build_id = mapping.build_id.map(BuildId::new);
        Self {
            path_bytes: path.into(),
            inode: mapping.inode,
            build_id,
            mapped,
            file: OnceLock::new(),
        }
    }

    pub fn path(&self) -> std::borrow::Cow<'_, str> {
        String::from_utf8_lossy(&self.path_bytes)
    }

    pub fn is_file(&self) -> bool {
        self.path_bytes.starts_with(b"/")
    }

    pub(crate) fn is_same_source(&self, other: &Self) -> bool {
        self.inode == other.inode
            && self.path_bytes == other.path_bytes
            && self.build_id == other.build_id
    }

    /// A 32-bit process has another vDSO than ours, and maps it low.
    pub(crate) fn is_our_vdso(&self) -> bool {
        &*self.path_bytes == b"[vdso]" && self.mapped.1.0 > u32::MAX.into()
    }

    fn open(&self, inode: Inode) -> Option<File> {
        // O_PATH opens nothing yet, so a FIFO or a device at the path has no effect.
        let (locate, path) = (OFlags::PATH | OFlags::CLOEXEC, OsStr::from_bytes(&self.path_bytes));
        let (tid, start, end) = self.mapped;
        let locate_in = |root: &str| {
            let root = rustix::fs::open(root, locate, Mode::empty()).ok()?;
            let confined = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
            rustix::fs::openat2(root, path, locate, Mode::empty(), confined).ok()
        };
        // Overlayfs and btrfs give `stat` another device than they give mappings, so the device
        // is compared only where we look outside the process's own view.
        let verified = |located: OwnedFd, same_device: bool| {
            let stat = rustix::fs::fstat(&located).ok()?;
            let matches = FileType::from_raw_mode(stat.st_mode).is_file()
                && stat.st_ino == inode.number
                && (!same_device || stat.st_dev == rustix::fs::makedev(inode.major, inode.minor));
            matches.then(|| File::open(format!("/proc/self/fd/{}", located.as_raw_fd())).ok())?
        };
        let mapped = format!("/proc/{tid}/map_files/{:x}-{:x}", start.0, end.0);
        (rustix::fs::open(mapped, locate, Mode::empty()).ok().and_then(|fd| verified(fd, false)))
            .or_else(|| verified(locate_in(&format!("/proc/{tid}/root"))?, false))
            .or_else(|| verified(locate_in("/")?, true))
    }
}

/// Shares one descriptor among all mappings of a file.
#[derive(Debug)]
pub struct OpenFiles {
    by_inode: Mutex<HashMap<Inode, Weak<OpenFile>>>,
    limit: usize,
}

impl OpenFiles {
    pub fn new(limit: usize) -> Self {
        Self { by_inode: Mutex::default(), limit }
    }

    /// Opens ahead of need, unless half of the limit is in use: the rest is for sampled files.
    pub fn open_early(&self, backing: &Backing) {
        if self.has_room(self.limit / 2) {
            self.open(backing);
        }
    }

    fn has_room(&self, limit: usize) -> bool {
        let mut by_inode = self.by_inode.lock();
        if by_inode.len() >= limit {
            by_inode.retain(|_, file| file.strong_count() > 0);
        }
        by_inode.len() < limit
    }

    pub fn open<'b>(&self, backing: &'b Backing) -> Option<&'b Arc<OpenFile>> {
        let open = || {
            let inode = backing.inode?;
            let shared = self.by_inode.lock().get(&inode).and_then(Weak::upgrade);
            shared.filter(|file| file.is_unchanged()).or_else(|| {
                let file = self.has_room(self.limit).then(|| backing.open(inode))??;
                let file = Arc::new(OpenFile { identity: FileIdentity::of(&file)?, file });
                self.by_inode.lock().insert(inode, Arc::downgrade(&file));
                Some(file)
            })
        };
        backing.file.get_or_init(open).as_ref()
    }
}
