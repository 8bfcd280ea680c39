//! Finding the files of a recording, whose paths are another host's, by their build ids.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cgperf_record::{Address, BuildId, Inode, Mapping};
use hashbrown::HashMap;
use parking_lot::Mutex;

use crate::binary::Binary;
use crate::confined;
use crate::files::OpenFile;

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

type KeptFile = (Option<BuildId>, Arc<OpenFile>);

#[derive(Debug, Default)]
pub struct RecordedFiles {
    pub(crate) roots: Vec<PathBuf>,
    build_ids: Mutex<HashMap<Box<[u8]>, BuildId>>,
    kernel: Mutex<Vec<KernelPart>>,
    /// The running kernel took the samples.
    pub(crate) of_this_boot: bool,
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
