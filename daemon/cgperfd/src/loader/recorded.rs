//! Finding the files of a recording, whose paths may be another host's.

mod kept;
mod kernel;

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use cgperf_process::Backing;
use cgperf_record::{BuildId, Hint, Inode, Timestamp};
use cgperf_symbols::confined::{self, first_found};
use cgperf_symbols::{
    Contents, FileError, FileKey, Loaded, Need, Opener, Roots, Scope, Shortfall, Store,
    has_build_id,
};
use hashbrown::{HashMap, HashSet};
use parking_lot::Mutex;

use kept::KeptFiles;
pub use kernel::KERNEL_PATH;
use kernel::KernelPart;

use super::RunningKernel;
use super::file_times::FileTimes;
use super::live::Vdso;
use super::open::OpenFile;
use crate::disk::Disk;

const MAX_REMEMBERED: usize = 1024;
const MAX_FOUND_BUILD_IDS: usize = 1 << 15;

/// What is known of a recording that has this host's name and kernel.
#[derive(Debug, Default)]
pub struct FromThisHost {
    /// When its file was last written.
    pub written: Option<SystemTime>,
    /// The time of its first sample.
    pub began: OnceLock<Timestamp>,
}

#[derive(Default)]
pub struct RecordedFiles {
    pub from_this_host: Option<FromThisHost>,
    roots: Vec<PathBuf>,
    build_ids: Mutex<HashMap<Box<[u8]>, BuildId>>,
    kernel: Mutex<Vec<KernelPart>>,
    /// For samples that this daemon took.
    kept: Option<Arc<KeptFiles>>,
    /// For a recording from this host: the file that has each inode now.
    inodes: Mutex<HashMap<Inode, Option<std::fs::Metadata>>>,
    /// Of the files that such a recording has no id for, as they were when it was imported.
    found_build_ids: Mutex<HashMap<(Inode, Option<Timestamp>), BuildId>>,
    /// Those that were looked for in vain.
    missing: Mutex<HashSet<FileKey>>,
}

/// One mapping's file.
struct RecordedFile<'a> {
    files: &'a RecordedFiles,
    key: &'a FileKey,
    backing: &'a Backing,
}

impl Opener for RecordedFile<'_> {
    fn open(&self) -> Result<Arc<dyn Contents>, FileError> {
        let Self { files, backing, key } = *self;
        match key {
            FileKey::Vdso(_) => Vdso.open(),
            FileKey::InLayer(_) => Err(FileError::Absent),
            FileKey::Build(_, id) if backing.is_our_vdso() => of_build(Vdso.open()?, id),
            FileKey::Build(_, id) => files.find_build(backing.as_path(), id),
            FileKey::File(_, identity) => {
                let inode = backing.inode.ok_or(FileError::Absent)?;
                if let Some(kept) =
                    files.kept.as_ref().and_then(|kept| kept.of_inode(inode)?.contents)
                {
                    return Ok(kept);
                }
                let file = OpenFile::new(files.open_same_inode(backing, inode)?, inode)?;
                if file.identity == *identity { Ok(Arc::new(file)) } else { Err(FileError::Absent) }
            }
        }
    }

    fn path(&self) -> &Path {
        self.backing.as_path()
    }

    fn roots(&self) -> Roots {
        let located = self.files.roots.iter().flat_map(confined::locate);
        Roots {
            own: located.map(|root| Arc::new(root) as _).collect(),
            includes_host: self.files.is_of_this_boot(),
        }
    }
}

fn of_build(contents: Arc<dyn Contents>, id: &BuildId) -> Result<Arc<dyn Contents>, FileError> {
    if has_build_id(contents.clone(), id) { Ok(contents) } else { Err(FileError::Absent) }
}

impl RecordedFiles {
    /// For samples that this daemon keeps. Copies of their files may take `most_bytes` on disk.
    pub fn of_this_boot(roots: Vec<PathBuf>, disk: &Arc<Disk>, most_bytes: u64) -> Self {
        Self { roots, kept: Some(KeptFiles::new(disk, most_bytes)), ..Self::default() }
    }

    pub fn imported(roots: Vec<PathBuf>, from_this_host: Option<FromThisHost>) -> Self {
        Self { roots, from_this_host, ..Self::default() }
    }

    fn is_of_this_boot(&self) -> bool {
        self.kept.is_some()
    }

    pub(super) fn wants(&self, inode: Inode) -> bool {
        self.kept.as_ref().is_some_and(|kept| kept.wants(inode))
    }

    pub(super) fn keep(&self, inode: Inode, build_id: Option<BuildId>, file: Arc<OpenFile>) {
        if let Some(kept) = &self.kept {
            kept.keep(inode, build_id, file);
        }
    }

    pub fn add_build_id(&self, path: &[u8], id: BuildId) {
        self.build_ids.lock().insert(path.into(), id);
    }

    fn listed_build_id(&self, path: &[u8]) -> Option<BuildId> {
        self.build_ids.lock().get(path).cloned()
    }

    pub(super) fn build_id_of(&self, backing: &Backing) -> Option<BuildId> {
        backing.build_id.clone().or_else(|| self.listed_build_id(&backing.path_bytes))
    }

    pub(super) fn note_found_build_id(&self, backing: &Backing, id: BuildId) {
        let mut found = self.found_build_ids.lock();
        if let Some(inode) = backing.inode.filter(|_| found.len() < MAX_FOUND_BUILD_IDS) {
            found.insert((inode, backing.mapped_at), id);
        }
    }

    pub(super) fn found_build_id(&self, backing: &Backing) -> Option<BuildId> {
        self.found_build_ids.lock().get(&(backing.inode?, backing.mapped_at)).cloned()
    }

    /// `earlier` are those of another reading of the same recording.
    pub fn adopt_found_build_ids(&self, earlier: &Self) {
        *self.found_build_ids.lock() = earlier.found_build_ids.lock().clone();
    }

    /// Why a file could not be read.
    pub(super) fn hint_for_missing(&self, backing: &Backing) -> Option<Hint> {
        if self.is_of_this_boot() || !backing.is_file() || backing.may_hold_jit() {
            return None;
        }
        Some(if self.build_id_of(backing).is_some() {
            Hint::BuildNotFound
        } else {
            Hint::NoBuildId
        })
    }

    /// `None` for a file that cannot be shown to be the one that was mapped.
    pub(super) fn key(
        &self,
        backing: &Backing,
        scope: Scope,
        running: &RunningKernel,
    ) -> Option<FileKey> {
        if let Some(id) = self.build_id_of(backing) {
            return Some(FileKey::Build(scope, id));
        }
        if backing.is_our_vdso() {
            return self.from_this_host.as_ref().map(|_| FileKey::Vdso(scope));
        }
        if let Some(identity) = backing.identity.get() {
            return Some(FileKey::File(scope, *identity));
        }
        let inode = backing.inode?;
        let identity = match &self.kept {
            Some(kept) => kept.of_inode(inode)?.identity,
            None => {
                let facts = self
                    .facts_of(backing, inode)
                    .filter(|it| self.predates(it, backing, running) == Some(true))?;
                cgperf_symbols::FileIdentity::of(&facts)
            }
        };
        Some(FileKey::File(scope, *backing.identity.get_or_init(|| identity)))
    }

    pub(super) fn load(
        &self,
        store: &Store,
        key: &FileKey,
        need: Need,
        backing: &Backing,
    ) -> Result<Loaded, Shortfall> {
        if self.missing.lock().contains(key) {
            return Err(Shortfall::Gone);
        }
        let loaded = store.load(key, need, &RecordedFile { files: self, key, backing });
        if matches!(loaded, Err(Shortfall::Gone)) {
            let mut missing = self.missing.lock();
            if missing.len() >= MAX_REMEMBERED {
                missing.clear();
            }
            missing.insert(key.clone());
        }
        loaded
    }

    fn facts_of(&self, backing: &Backing, inode: Inode) -> Option<std::fs::Metadata> {
        self.from_this_host.as_ref()?;
        if let Some(known) = self.inodes.lock().get(&inode) {
            return known.clone();
        }
        let facts = self.open_same_inode(backing, inode).ok().and_then(|file| file.metadata().ok());
        let mut inodes = self.inodes.lock();
        if inodes.len() >= MAX_REMEMBERED {
            inodes.clear();
        }
        inodes.entry(inode).or_insert(facts).clone()
    }

    /// The file that has the recorded path, device and inode number.
    fn open_same_inode(&self, backing: &Backing, inode: Inode) -> Result<std::fs::File, FileError> {
        first_found(self.roots.iter().map(|root| {
            let file = confined::open_in(confined::locate(root)?, backing.as_path())?;
            let stat = file.metadata()?;
            // btrfs and overlayfs give `stat` and mappings each a made-up device of their own.
            let is_same_device = stat.dev() == rustix::fs::makedev(inode.major, inode.minor)
                || inode.major == 0 && rustix::fs::major(stat.dev()) == 0;
            if is_same_device && stat.ino() == inode.number {
                Ok(file)
            } else {
                Err(FileError::Absent)
            }
        }))
    }

    /// Whether the file has had its present contents since it was mapped.
    fn predates(
        &self,
        facts: &std::fs::Metadata,
        backing: &Backing,
        running: &RunningKernel,
    ) -> Option<bool> {
        const SECOND_NS: u64 = 1_000_000_000;
        let FromThisHost { written, began } = self.from_this_host.as_ref()?;
        let settled = FileTimes::of(facts).settled.0;
        // perf gives no time to what was mapped before it started.
        let mapped = backing.mapped_at.max(began.get().copied())?.0;
        // perf's clock starts a little apart from ours, and drifts.
        if settled > mapped.saturating_add(SECOND_NS + mapped / 10_000) {
            return Some(false);
        }
        let since_1970 = Duration::new(facts.ctime().try_into().ok()?, facts.ctime_nsec() as u32);
        let changed = SystemTime::UNIX_EPOCH.checked_add(since_1970)?;
        // Times count from a boot, so they show little unless that is this one.
        Some(match written {
            Some(written) => changed <= *written,
            None => settled < SECOND_NS || self.is_of_running_boot(running),
        })
    }

    /// Looks in each root at the recorded path, at the bare file name, and where perf's cache and
    /// distributions keep files by build id.
    pub(super) fn find_build(
        &self,
        path: &Path,
        id: &BuildId,
    ) -> Result<Arc<dyn Contents>, FileError> {
        if let Some(kept) = self.kept.as_ref().and_then(|kept| kept.of_build(id)) {
            return Ok(kept);
        }
        let (first, rest) = id.as_str().split_at_checked(2).ok_or(FileError::Absent)?;
        let by_id = Path::new(".build-id").join(first).join(rest);
        let name = path.file_name().ok_or(FileError::Absent)?;
        let places = [path, name.as_ref(), &by_id, &by_id.join("elf")];
        let candidates = self.roots.iter().flat_map(|root| places.map(|place| (root, place)));
        first_found(candidates.map(|(root, place)| {
            of_build(Arc::new(confined::open_in(confined::locate(root)?, place)?), id)
        }))
    }
}
