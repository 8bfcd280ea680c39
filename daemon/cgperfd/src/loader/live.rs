//! Loads the tables of files that running processes have mapped.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::{Duration, Instant};

use cgperf_process::{AddressSpace, Backing, SpaceId, parse_maps_line};
use cgperf_record::{Inode, Pid, Tid, Timestamp};
use cgperf_symbols::{
    Contents, FileError, FileKey, Loaded, Need, Opener, Roots, Scope, Shortfall, needs_own_root,
};
use hashbrown::HashSet;
use parking_lot::Mutex;

use super::Loader;
use super::open::Opened;
use crate::io_pool::{self, Resource};

/// A job that took this long may have been given up on, so samples wait for what it found.
const SLOW: Duration = Duration::from_millis(100);

static VDSO: LazyLock<Mutex<Option<Arc<Vec<u8>>>>> = LazyLock::new(Mutex::default);

/// Our own, which every 64-bit process has too.
pub struct Vdso;

impl Vdso {
    fn read() -> Result<Vec<u8>, FileError> {
        let maps = std::fs::read("/proc/self/maps")?;
        let lines = maps.split(|&byte| byte == b'\n');
        let mut mappings = lines.filter_map(|line| parse_maps_line(line, Pid(0), Tid(0)));
        let vdso = mappings.find(|mapping| mapping.path == b"[vdso]").ok_or(FileError::Absent)?;
        let mut image = vec![0; vdso.length as usize];
        File::open("/proc/self/mem")?.read_exact_at(&mut image, vdso.start.0)?;
        Ok(image)
    }
}

impl Opener for Vdso {
    fn open(&self) -> Result<Arc<dyn Contents>, FileError> {
        let mut known = VDSO.lock();
        let image = match known.take() {
            Some(image) => image,
            None => Arc::new(Self::read()?),
        };
        Ok(known.insert(image).clone())
    }

    fn path(&self) -> &Path {
        Path::new("[vdso]")
    }

    fn roots(&self) -> Roots {
        Roots { own: Vec::new(), includes_host: true }
    }
}

/// Mappings whose file could not be reached a moment ago, so that each sample need not try again.
#[derive(Default)]
pub struct GoneFiles(Mutex<HashSet<(SpaceId, Inode, Option<Timestamp>)>>);

impl GoneFiles {
    pub fn clear(&self) {
        *self.0.lock() = HashSet::new();
    }
}

struct MappedFile {
    loader: Arc<Loader>,
    space: Arc<AddressSpace>,
    backing: Arc<Backing>,
    opened: OnceLock<Opened>,
}

impl MappedFile {
    fn opened(&self) -> Result<&Opened, FileError> {
        if let Some(opened) = self.opened.get() {
            return Ok(opened);
        }
        let opened = self.loader.holds.open(&self.space, &self.backing)?;
        Ok(self.opened.get_or_init(|| opened))
    }

    /// Containers share a file's tables unless one has debug files of its own for it.
    fn key(&self) -> Result<FileKey, Shortfall> {
        let file = &self.opened()?.file;
        if let Some(key) = self.loader.layer_keys.get(&file.identity) {
            return Ok(key);
        }
        let key = match file.in_layer() {
            Some(in_layer) if !needs_own_root(self)? => FileKey::InLayer(in_layer),
            _ => FileKey::File(Scope::Live, file.identity),
        };
        self.loader.layer_keys.insert(file.identity, key.clone());
        Ok(key)
    }

    /// Keeps the file until the sessions have come back for the names that were late.
    fn hold_for_late_names(&self) {
        if let Some(opened) = self.opened.get() {
            self.loader.holds.hold(&self.space, &self.backing, opened, true);
        }
    }
}

impl Opener for MappedFile {
    fn open(&self) -> Result<Arc<dyn Contents>, FileError> {
        Ok(self.opened()?.file.clone())
    }

    fn path(&self) -> &Path {
        self.backing.as_path()
    }

    fn roots(&self) -> Roots {
        let root = self.opened.get().and_then(|opened| opened.root.clone());
        Roots { own: root.into_iter().map(|root| root as _).collect(), includes_host: true }
    }
}

/// For tables that containers share, to which none of them may add.
struct WithoutOwnRoot<'a>(&'a MappedFile);

impl Opener for WithoutOwnRoot<'_> {
    fn open(&self) -> Result<Arc<dyn Contents>, FileError> {
        self.0.open()
    }

    fn path(&self) -> &Path {
        self.0.path()
    }

    fn roots(&self) -> Roots {
        Roots { own: Vec::new(), includes_host: true }
    }
}

impl Loader {
    /// Runs `work` on the I/O pool. Jobs with equal tags must give equal results.
    fn with_file<T: Clone + Send + 'static>(
        self: &Arc<Self>,
        space: &Arc<AddressSpace>,
        backing: &Arc<Backing>,
        tag: impl std::hash::Hash,
        work: impl FnOnce(&Arc<MappedFile>) -> Result<T, Shortfall> + Send + 'static,
    ) -> Result<T, Shortfall> {
        let inode = backing.inode.ok_or(Shortfall::Gone)?;
        let mapping = (space.id, inode, backing.mapped_at);
        if self.gone.0.lock().contains(&mapping) {
            return Err(Shortfall::Gone);
        }
        let file = Arc::new(MappedFile {
            loader: self.clone(),
            space: space.clone(),
            backing: backing.clone(),
            opened: OnceLock::new(),
        });
        let submitted = Instant::now();
        io_pool::call_once(Resource::mount_of(inode), tag, move || {
            let outcome = work(&file);
            if matches!(outcome, Err(Shortfall::Gone)) {
                file.loader.gone.0.lock().insert(mapping);
            } else if submitted.elapsed() >= SLOW {
                file.hold_for_late_names();
            }
            outcome
        })?
    }

    pub(super) fn open_live(
        self: &Arc<Self>,
        space: &Arc<AddressSpace>,
        backing: &Arc<Backing>,
    ) -> Result<Arc<super::open::OpenFile>, Shortfall> {
        self.with_file(space, backing, Arc::as_ptr(backing).addr(), |file| {
            Ok(file.opened()?.file.clone())
        })
    }

    pub(super) fn live_key(
        self: &Arc<Self>,
        space: &Arc<AddressSpace>,
        backing: &Arc<Backing>,
    ) -> Result<FileKey, Shortfall> {
        if backing.is_our_vdso() {
            return Ok(FileKey::Vdso(Scope::Live));
        }
        // Overlayfs is among the file systems that have no device of their own.
        if backing.inode.is_some_and(|inode| inode.major == 0) {
            return match backing.identity.get().and_then(|file| self.layer_keys.get(file)) {
                Some(key) => Ok(key),
                None => {
                    let tag = ("key", Arc::as_ptr(backing).addr());
                    self.with_file(space, backing, tag, |file| file.key())
                }
            };
        }
        let identity = match backing.identity.get() {
            Some(identity) => *identity,
            None => self.open_live(space, backing)?.identity,
        };
        Ok(FileKey::File(Scope::Live, identity))
    }

    pub(super) fn load_live(
        self: &Arc<Self>,
        space: &Arc<AddressSpace>,
        backing: &Arc<Backing>,
        key: &FileKey,
        need: Need,
    ) -> Result<Loaded, Shortfall> {
        let own_key = key.clone();
        if matches!(key, FileKey::Vdso(_)) {
            // Its debug file is on the host.
            let loader = self.clone();
            return io_pool::call_once(Resource::Config, (key, need), move || {
                loader.store.load(&own_key, need, &Vdso)
            })?;
        }
        self.with_file(space, backing, (key, need), move |file| {
            let store = &file.loader.store;
            let loaded = match own_key {
                FileKey::InLayer(_) => store.load(&own_key, need, &WithoutOwnRoot(file))?,
                _ => store.load(&own_key, need, &**file)?,
            };
            if let (Some(id), Some(debuginfod)) = (&loaded.awaits, &file.loader.debuginfod) {
                let file = file.clone();
                debuginfod.when_done(id, Box::new(move || file.hold_for_late_names()));
            }
            Ok(loaded)
        })
    }
}
