//! Finding the files of a recording, whose paths may be another host's.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use cgperf_record::{Address, BuildId, Inode, Mapping, Timestamp};
use hashbrown::HashMap;
use parking_lot::Mutex;

use crate::binary::Binary;
use crate::confined;
use crate::files::{Backing, OpenFile};

pub const KERNEL_PATH: &str = "[kernel.kallsyms]";
const MAX_KEPT_FILES: usize = 256;
const MAX_KERNEL_PARTS: usize = 4096;

/// The recorded kernel's text, or a module.
#[derive(Clone, Debug)]
pub struct KernelPart {
    pub addresses: Range<u64>,
    pub name: String,
    /// For the text: a symbol, and the address that it had.
    pub reference: Option<(String, Address)>,
}

/// What is known of a recording that has this host's name and kernel.
#[derive(Debug, Default)]
pub struct FromThisHost {
    /// When its file was last written.
    pub written: Option<SystemTime>,
    /// The time of its first sample.
    pub began: OnceLock<Timestamp>,
}

type KeptFile = (Option<BuildId>, Arc<OpenFile>);

#[derive(Debug, Default)]
pub struct RecordedFiles {
    pub(crate) roots: Vec<PathBuf>,
    build_ids: Mutex<HashMap<Box<[u8]>, BuildId>>,
    kernel: Mutex<Vec<KernelPart>>,
    /// The running kernel took the samples.
    pub(crate) of_this_boot: bool,
    pub from_this_host: Option<FromThisHost>,
    /// Files that were open when the samples were taken, and may have no path any more.
    kept: Mutex<HashMap<Inode, KeptFile>>,
}

impl RecordedFiles {
    pub fn new(roots: Vec<PathBuf>) -> Self {
        Self { roots, ..Self::default() }
    }

    pub fn of_this_boot(roots: Vec<PathBuf>) -> Self {
        Self { of_this_boot: true, ..Self::new(roots) }
    }

    pub fn imported(roots: Vec<PathBuf>, from_this_host: Option<FromThisHost>) -> Self {
        Self { from_this_host, ..Self::new(roots) }
    }

    /// The file that has the recorded path, device and inode number, if the recording is this host's.
    pub(crate) fn open_same_inode(&self, backing: &Backing) -> Option<OpenFile> {
        let inode = backing.inode.filter(|_| self.from_this_host.is_some())?;
        self.roots.iter().find_map(|root| {
            let file = confined::open_in(confined::locate(root)?, backing.as_path())?;
            let stat = file.metadata().ok()?;
            // btrfs and overlayfs give `stat` and mappings each a made-up device of their own.
            let is_same_device = stat.dev() == rustix::fs::makedev(inode.major, inode.minor)
                || inode.major == 0 && rustix::fs::major(stat.dev()) == 0;
            (is_same_device && stat.ino() == inode.number).then(|| OpenFile::new(file, None))?
        })
    }

    /// Whether the file has had its present contents since it was mapped.
    pub(crate) fn predates(
        &self,
        open: &OpenFile,
        backing: &Backing,
        is_same_boot: impl FnOnce() -> bool,
    ) -> Option<bool> {
        let FromThisHost { written, began } = self.from_this_host.as_ref()?;
        // perf gives no time to what was mapped before it started.
        let mapped = backing.mapped_at.max(began.get().copied())?.0;
        // perf's clock starts a little apart from ours, and drifts.
        let is_older = open.settled.0 <= mapped.saturating_add(1_000_000_000 + mapped / 10_000);
        let stat = open.file.metadata().ok()?;
        let changed = SystemTime::UNIX_EPOCH
            .checked_add(Duration::new(stat.ctime().try_into().ok()?, stat.ctime_nsec() as u32))?;
        // Times count from a boot, so they show little unless that is this one.
        Some(
            is_older
                && match written {
                    Some(written) => changed <= *written,
                    None => open.settled.0 < 1_000_000_000 || is_same_boot(),
                },
        )
    }

    /// A symbol of the recorded kernel's text, and the address that it had.
    pub(crate) fn kernel_reference(&self) -> Option<(String, Address)> {
        self.kernel.lock().iter().find_map(|part| part.reference.clone())
    }

    pub(crate) fn keep(&self, id: Option<BuildId>, inode: Inode, file: &Arc<OpenFile>) {
        let mut kept = self.kept.lock();
        if kept.len() < MAX_KEPT_FILES {
            kept.entry(inode).or_insert_with(|| (id, file.clone()));
        }
    }

    pub(crate) fn kept(&self, inode: Inode) -> Option<Arc<OpenFile>> {
        self.kept.lock().get(&inode).map(|(_, file)| file.clone())
    }

    pub fn add_build_id(&self, path: &[u8], id: BuildId) {
        self.build_ids.lock().insert(path.into(), id);
    }

    pub(crate) fn build_id(&self, path: &[u8]) -> Option<BuildId> {
        self.build_ids.lock().get(path).cloned()
    }

    pub fn add_kernel_mapping(&self, mapping: &Mapping<'_>) {
        let path = String::from_utf8_lossy(mapping.path);
        let symbol = path.strip_prefix(KERNEL_PATH);
        if let (Some(_), Some(id)) = (symbol, mapping.build_id) {
            self.add_build_id(KERNEL_PATH.as_bytes(), BuildId::new(id));
        }
        let module = path.rsplit('/').next().and_then(|name| name.split('.').next());
        let name = symbol.map_or(module.unwrap_or_default(), |_| "kernel").trim_matches(['[', ']']);
        let mut kernel = self.kernel.lock();
        if kernel.len() < MAX_KERNEL_PARTS {
            kernel.push(KernelPart {
                addresses: mapping.start.0..mapping.start.0.saturating_add(mapping.length),
                name: format!("[{name}]"),
                reference: symbol.map(|symbol| (symbol.to_owned(), Address(mapping.offset.0))),
            });
        }
    }

    pub(crate) fn kernel_part(&self, address: Address) -> Option<KernelPart> {
        let kernel = self.kernel.lock();
        let holding = kernel.iter().filter(|part| part.addresses.contains(&address.0));
        holding.max_by_key(|part| part.addresses.start).cloned()
    }

    /// Looks in each root at the recorded path, at the bare file name, and where perf's cache and
    /// distributions keep files by build id.
    pub(crate) fn find(&self, path: &[u8], id: &BuildId) -> Option<Binary> {
        let path = Path::new(OsStr::from_bytes(path));
        let (first, rest) = id.as_str().split_at_checked(2)?;
        let by_id = Path::new(".build-id").join(first).join(rest);
        let places = [path, path.file_name()?.as_ref(), &by_id, &by_id.join("elf")];
        let files = self.roots.iter().flat_map(|root| places.map(|place| (root, place)));
        let matches =
            |(known, _): &&KeptFile| known.as_ref().is_some_and(|known| known.matches(id));
        let kept = self
            .kept
            .lock()
            .values()
            .find(matches)
            .and_then(|(_, open)| open.file.try_clone().ok());
        let files =
            files.filter_map(|(root, place)| confined::open_in(confined::locate(root)?, place));
        kept.into_iter().chain(files).find_map(|file| Binary::of_build(file, id))
    }
}
