//! Opening the very file that a process mapped, whatever has happened to its path since. All of
//! this can block.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use cgperf_process::Backing;
use cgperf_record::{Inode, Pid, Tid, Timestamp};
use cgperf_symbols::confined::{self, first_found};
use cgperf_symbols::{Contents, FileError, FileIdentity};
use hashbrown::HashMap;
use parking_lot::Mutex;
use rustix::fs::{AtFlags, OFlags, StatxFlags};

use super::file_times::FileTimes;
use crate::io_pool::{Closing, Resource};
use crate::procfs;

/// Ours, and the host's where we run in a container.
pub const HOST_ROOTS: [&str; 2] = ["/", "/proc/1/root"];

/// A file that has not changed for this long is not one that a build rewrites from run to run.
const OLD_NS: u64 = 10_000_000_000;

const BTRFS_MAGIC: u32 = 0x9123_683e;

/// The kernel's number for a mount, which no other has while something in it is open.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct MountId(u64);

/// A process's root directory.
pub struct Root {
    directory: Closing<OwnedFd>,
    pub mount: MountId,
    /// When a process with this root last ended, another was still running.
    pub is_in_use: AtomicBool,
}

impl AsFd for Root {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.directory.as_fd()
    }
}

/// Equal for processes that have one root.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct RootPlace {
    mount: MountId,
    inode: u64,
    device: Resource,
}

pub fn place_of(root: impl AsFd) -> Result<RootPlace, FileError> {
    // A network file system need not be asked for these.
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let place = rustix::fs::statx(root, "", flags, StatxFlags::INO | StatxFlags::MNT_ID)?;
    let device = Resource::Mount { major: place.stx_dev_major, minor: place.stx_dev_minor };
    Ok(RootPlace { mount: MountId(place.stx_mnt_id), inode: place.stx_ino, device })
}

pub struct OpenFile {
    pub identity: FileIdentity,
    pub file: Closing<File>,
    pub mount: MountId,
    /// Btrfs gives mappings one device for all subvolumes, whose inode numbers repeat.
    has_unique_inode: bool,
    /// Mappings from this time on had its present contents.
    pub settled: Timestamp,
    /// Where it was first found, and where its debug file may be.
    pub root: Weak<Root>,
}

impl OpenFile {
    pub fn new(file: File, inode: Inode) -> Result<Self, FileError> {
        let facts = file.metadata()?;
        Ok(Self {
            identity: FileIdentity::of(&facts),
            has_unique_inode: inode.major != 0
                || rustix::fs::fstatfs(&file).is_ok_and(|it| it.f_type as u32 != BTRFS_MAGIC),
            settled: FileTimes::of(&facts).settled,
            mount: place_of(&file)?.mount,
            file: Closing::new(Resource::mount_of(inode), file),
            root: Weak::new(),
        })
    }
}

impl Contents for OpenFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.identity.size)
    }

    fn read_exact(&self, into: &mut [u8], offset: u64) -> io::Result<()> {
        self.file.read_exact_at(into, offset)
    }

    fn is_unchanged(&self) -> bool {
        self.file.metadata().is_ok_and(|facts| FileIdentity::of(&facts) == self.identity)
    }
}

/// How a file was reached, which says how much must be checked.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    Mapping,
    PathInItsRoot,
    PathInOurs,
}

fn open_if_mapped(
    located: OwnedFd,
    way: Way,
    backing: &Backing,
    inode: Inode,
) -> Result<File, FileError> {
    // Overlayfs and btrfs give `stat` another device than they give mappings, so the device is
    // compared only where we look outside the process's own view.
    let stat = rustix::fs::fstat(&located)?;
    let device = backing
        .identity
        .get()
        .map_or(rustix::fs::makedev(inode.major, inode.minor), |it| it.device);
    if stat.st_ino != inode.number || way == Way::PathInOurs && stat.st_dev != device {
        return Err(FileError::Absent);
    }
    let file = confined::open_regular(located)?;
    let facts = file.metadata()?;
    let times = FileTimes::of(&facts);
    let is_same = match backing.identity.get() {
        Some(known) => *known == FileIdentity::of(&facts),
        None if way == Way::Mapping => backing.is_since(times.written),
        // Once it is unmapped, a file can be rewritten, or its number given to the next at its path.
        None => backing.is_since(times.settled),
    };
    if is_same { Ok(file) } else { Err(FileError::Absent) }
}

/// Its entry in `map_files`, which is there for as long as the thread has the mapping.
fn mapping_path(tid: Tid, backing: &Backing) -> Result<String, FileError> {
    let (start, end) = (backing.addresses.start.0, backing.addresses.end.0);
    procfs::path(tid, format_args!("map_files/{start:x}-{end:x}")).ok_or(FileError::Absent)
}

pub fn is_still_mapped(pid: Pid, backing: &Backing) -> bool {
    mapping_path(Tid::leader_of(pid), backing).is_ok_and(|path| {
        std::fs::read_link(path).is_ok_and(|target| {
            // Another file may have taken its addresses. A deleted one has a suffix.
            let name = backing.as_path().file_name().unwrap_or_default();
            target
                .file_name()
                .is_some_and(|it| it.as_encoded_bytes().starts_with(name.as_encoded_bytes()))
        })
    })
}

pub fn is_executable_of(pid: Pid, file: FileIdentity) -> bool {
    let facts =
        procfs::path(Tid::leader_of(pid), "exe").and_then(|path| std::fs::metadata(path).ok());
    facts.is_some_and(|facts| (facts.dev(), facts.ino()) == (file.device, file.inode))
}

/// Whether its path will lead to it even after its process's mounts are gone.
pub fn is_reachable(root: Option<&Root>, backing: &Backing, file: FileIdentity) -> bool {
    let is_it = |located: Result<OwnedFd, FileError>| {
        let stat = located.and_then(|located| Ok(rustix::fs::fstat(located)?));
        stat.is_ok_and(|stat| (stat.st_dev, stat.st_ino) == (file.device, file.inode))
    };
    let in_host_root =
        |root| confined::locate_in(confined::locate(root)?, backing.as_path(), OFlags::empty());
    root.is_some_and(|root| is_it(confined::locate_on_mount_of(root, backing.as_path())))
        || HOST_ROOTS.into_iter().any(|root| is_it(in_host_root(root)))
}

pub struct Opened {
    pub file: Arc<OpenFile>,
    /// The process's, or ours if the process is gone and the file is ours.
    pub root: Option<Arc<Root>>,
}

/// Shares one descriptor among all mappings of a file, and one among all processes with a root.
#[derive(Default)]
pub struct OpenFiles {
    by_inode: Mutex<HashMap<Inode, Weak<OpenFile>>>,
    roots: Mutex<HashMap<RootPlace, Weak<Root>>>,
}

impl OpenFiles {
    /// It may count some that have been closed, unless `limit` is reached.
    pub fn has_fewer_than(&self, limit: usize) -> bool {
        if self.by_inode.lock().len() + self.roots.lock().len() >= limit {
            self.forget_closed();
        }
        self.by_inode.lock().len() + self.roots.lock().len() < limit
    }

    pub fn forget_closed(&self) {
        self.by_inode.lock().retain(|_, file| file.strong_count() > 0);
        self.roots.lock().retain(|_, root| root.strong_count() > 0);
    }

    fn share_root(&self, root: OwnedFd) -> Result<Arc<Root>, FileError> {
        let place = place_of(&root)?;
        let mut roots = self.roots.lock();
        let known = roots.entry(place).or_default();
        if let Some(shared) = known.upgrade() {
            return Ok(shared);
        }
        let shared = Arc::new(Root {
            directory: Closing::new(place.device, root),
            mount: place.mount,
            is_in_use: false.into(),
        });
        *known = Arc::downgrade(&shared);
        Ok(shared)
    }

    pub fn root_of(&self, pid: Pid) -> Result<Arc<Root>, FileError> {
        // A main thread that has exited has none.
        let others = std::iter::once_with(|| procfs::threads(pid)).flatten().take(4);
        let attempts = [Tid::leader_of(pid)]
            .into_iter()
            .chain(others)
            .map(|tid| confined::locate(procfs::path(tid, "root").ok_or(FileError::Absent)?));
        self.share_root(first_found(attempts)?)
    }

    fn already_open(&self, backing: &Backing, inode: Inode) -> Option<Arc<OpenFile>> {
        let file = self.by_inode.lock().get(&inode)?.upgrade()?;
        let is_same = match backing.identity.get() {
            Some(known) => *known == file.identity,
            None => file.has_unique_inode && backing.is_since(file.settled),
        };
        (is_same && file.is_unchanged()).then_some(file)
    }

    /// The mapping's file, if that is open already and keeps no mount busy. It does not block, and so
    /// cannot tell whether the file has just been rewritten.
    pub fn familiar(&self, backing: &Backing) -> Option<Opened> {
        let file = self.by_inode.lock().get(&backing.inode?)?.upgrade()?;
        let root = file.root.upgrade()?;
        let is_familiar = file.has_unique_inode
            && file.settled.0.saturating_add(OLD_NS) < backing.mapped_at?.0
            && file.mount == root.mount
            && root.is_in_use.load(Ordering::Relaxed);
        is_familiar.then_some(Opened { file, root: Some(root) })
    }

    fn share(&self, file: OpenFile, inode: Inode) -> Arc<OpenFile> {
        let known = self.by_inode.lock().get(&inode).and_then(Weak::upgrade);
        if let Some(equal) = known.filter(|it| !it.has_unique_inode && it.identity == file.identity)
        {
            return equal;
        }
        let file = Arc::new(file);
        self.by_inode.lock().insert(inode, Arc::downgrade(&file));
        file
    }

    fn find(
        &self,
        pid: Pid,
        root: &mut Option<Arc<Root>>,
        backing: &Backing,
        inode: Inode,
    ) -> Result<File, FileError> {
        let by_mapping = |tid| {
            open_if_mapped(
                confined::locate(mapping_path(tid, backing)?)?,
                Way::Mapping,
                backing,
                inode,
            )
        };
        let by_path = |root: BorrowedFd<'_>, way| {
            open_if_mapped(
                confined::locate_in(root, backing.as_path(), OFlags::empty())?,
                way,
                backing,
                inode,
            )
        };
        let by_mappings = [Tid::leader_of(pid), backing.mapped_by].into_iter().map(by_mapping);
        let in_its_root = root.iter().map(|root| by_path(root.as_fd(), Way::PathInItsRoot));
        match first_found(by_mappings.chain(in_its_root)) {
            Err(FileError::Absent) => {}
            outcome => return outcome,
        }
        first_found(HOST_ROOTS.into_iter().map(|path| {
            let host_root = confined::locate(path)?;
            let file = by_path(host_root.as_fd(), Way::PathInOurs)?;
            if root.is_none() {
                *root = Some(self.share_root(host_root)?);
            }
            Ok(file)
        }))
    }

    /// `root` is the process's, if that is at hand.
    pub fn open(
        &self,
        pid: Pid,
        root: Option<Arc<Root>>,
        backing: &Backing,
    ) -> Result<Opened, FileError> {
        let inode = backing.inode.ok_or(FileError::Absent)?;
        // The root comes first, so that an exit cannot leave us the file without it.
        let mut root = match root.map_or_else(|| self.root_of(pid), Ok) {
            Ok(root) => Some(root),
            Err(FileError::Absent) => None,
            Err(FileError::Passing) => return Err(FileError::Passing),
        };
        let file = match self.already_open(backing, inode) {
            Some(file) => file,
            None => {
                let mut file = OpenFile::new(self.find(pid, &mut root, backing, inode)?, inode)?;
                file.settled = file.settled.min(backing.mapped_at.unwrap_or(Timestamp::MAX));
                file.root = root.as_ref().map_or_else(Weak::new, Arc::downgrade);
                self.share(file, inode)
            }
        };
        if !backing.is_jitdump() {
            backing.identity.get_or_init(|| file.identity);
        }
        Ok(Opened { root: root.or_else(|| file.root.upgrade()), file })
    }
}
