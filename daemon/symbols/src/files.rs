//! Opening the very file that a process mapped, whatever has happened to its path since.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, OnceLock, Weak};

use cgperf_record::{Address, BuildId, Inode, Mapping, Tid, Timestamp};
use hashbrown::HashMap;
use parking_lot::Mutex;
use rustix::fs::{AtFlags, OFlags, StatxFlags};

use crate::file_times::FileTimes;
use crate::{Region, confined, procfs};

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
    /// Where it was first found, and where its debug file may be.
    pub root: Option<Arc<OwnedFd>>,
    /// Mappings from this time on had its present contents.
    pub settled: Timestamp,
}

impl OpenFile {
    pub fn new(file: File, root: Option<Arc<OwnedFd>>) -> Option<Self> {
        let (identity, settled) = (FileIdentity::of(&file)?, FileTimes::of(&file)?.settled);
        Some(Self { identity, file, root, settled })
    }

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
    /// `None` where the file's present contents are wanted, as for a mapping that /proc lists.
    pub(crate) mapped_at: Option<Timestamp>,
    file: OnceLock<Option<Arc<OpenFile>>>,
    /// For memory that holds a copy of a file's code: that file, as if it were mapped here.
    pub(crate) original: OnceLock<Option<Region>>,
    /// For a JVM's library.
    keeps_frame_pointers: OnceLock<bool>,
}

impl Backing {
    pub(crate) fn new(mapping: &Mapping<'_>, end: Address, mapped_at: Option<Timestamp>) -> Self {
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
            // A jitdump file is mapped only to announce it, and grows afterwards.
            mapped_at: mapped_at.filter(|_| !path.ends_with(b".dump")),
            file: OnceLock::new(),
            original: OnceLock::new(),
            keeps_frame_pointers: OnceLock::new(),
        }
    }

    pub fn path(&self) -> std::borrow::Cow<'_, str> {
        String::from_utf8_lossy(&self.path_bytes)
    }

    pub(crate) fn as_path(&self) -> &std::path::Path {
        OsStr::from_bytes(&self.path_bytes).as_ref()
    }

    /// `None` unless this is a JVM's library. Only a living process can tell.
    pub(crate) fn jvm_keeps_frame_pointers(&self) -> Option<bool> {
        let ask = || crate::jvm_options::preserves_frame_pointer(self.mapped.0);
        self.path_bytes
            .ends_with(b"/libjvm.so")
            .then(|| *self.keeps_frame_pointers.get_or_init(ask))
    }

    pub fn is_file(&self) -> bool {
        self.path_bytes.starts_with(b"/")
    }

    /// Memory that a runtime may have filled with code itself.
    pub fn may_hold_jit(&self) -> bool {
        [&b"[anon"[..], b"[heap]", b"/memfd:", b"/dev/zero", b"/anon_hugepage"]
            .iter()
            .any(|start| self.path_bytes.starts_with(start))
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

    /// With the root that it lies in: the process's, or ours if the process is gone and the file is ours.
    fn open(&self, inode: Inode) -> Option<(File, Option<OwnedFd>)> {
        let ((tid, start, end), path) = (self.mapped, OsStr::from_bytes(&self.path_bytes));
        let locate_in = |root: &OwnedFd| confined::locate_in(root, path, OFlags::empty());
        // Overlayfs and btrfs give `stat` another device than they give mappings, so the device
        // is compared only where we look outside the process's own view.
        let verified = |located: OwnedFd, same_device: bool| {
            let stat = rustix::fs::fstat(&located).ok()?;
            let matches = stat.st_ino == inode.number
                && (!same_device || stat.st_dev == rustix::fs::makedev(inode.major, inode.minor));
            matches.then(|| confined::open_regular(located))?
        };
        // The root comes first, so that an exit cannot leave us the file without it.
        let its_root = procfs::path(tid, "root").and_then(confined::locate);
        let mapped = procfs::path(tid, format_args!("map_files/{:x}-{:x}", start.0, end.0));
        if let Some(file) = mapped.and_then(confined::locate).and_then(|fd| verified(fd, false)) {
            return self.is_since(FileTimes::of(&file)?.written).then_some((file, its_root));
        }
        // Once it is unmapped, a file can be rewritten, or its number given to the next at its path.
        let by_path = |root: &OwnedFd, same_device: bool| {
            let file = verified(locate_in(root)?, same_device)?;
            self.is_since(FileTimes::of(&file)?.settled).then_some(file)
        };
        if let Some(file) = its_root.as_ref().and_then(|root| by_path(root, false)) {
            return Some((file, its_root));
        }
        let our_root = confined::locate("/")?;
        Some((by_path(&our_root, true)?, its_root.or(Some(our_root))))
    }

    fn is_since(&self, time: Timestamp) -> bool {
        self.mapped_at.is_none_or(|mapped_at| time <= mapped_at)
    }
}

/// Shares one descriptor among all mappings of a file.
#[derive(Debug)]
pub struct OpenFiles {
    by_inode: Mutex<HashMap<Inode, Weak<OpenFile>>>,
    /// By mount and inode.
    roots: Mutex<HashMap<(u64, u64), Weak<OwnedFd>>>,
    limit: usize,
}

impl OpenFiles {
    pub fn new(limit: usize) -> Self {
        Self { by_inode: Mutex::default(), roots: Mutex::default(), limit }
    }

    /// Opens ahead of need, unless half of the limit is in use: the rest is for sampled files.
    pub fn open_early(&self, backing: &Backing) {
        if self.has_room(self.limit / 2) {
            self.open(backing);
        }
    }

    fn share_root(&self, root: OwnedFd) -> Option<Arc<OwnedFd>> {
        let place =
            rustix::fs::statx(&root, "", AtFlags::EMPTY_PATH, StatxFlags::INO | StatxFlags::MNT_ID)
                .ok()?;
        let (key, mut roots) = ((place.stx_mnt_id, place.stx_ino), self.roots.lock());
        roots.get(&key).and_then(Weak::upgrade).or_else(|| {
            let root = Arc::new(root);
            roots.retain(|_, root| root.strong_count() > 0);
            roots.insert(key, Arc::downgrade(&root));
            Some(root)
        })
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
            shared.filter(|file| backing.is_since(file.settled) && file.is_unchanged()).or_else(
                || {
                    let (file, root) = self.has_room(self.limit).then(|| backing.open(inode))??;
                    let mut file =
                        OpenFile::new(file, root.and_then(|root| self.share_root(root)))?;
                    file.settled = file.settled.min(backing.mapped_at.unwrap_or(Timestamp::MAX));
                    let file = Arc::new(file);
                    self.by_inode.lock().insert(inode, Arc::downgrade(&file));
                    Some(file)
                },
            )
        };
        backing.file.get_or_init(open).as_ref()
    }
}
