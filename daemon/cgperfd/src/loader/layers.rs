//! Lets the containers of one image share the tables and names of its files.
//!
//! Overlayfs shows each container a file of its own. Only its place on the disk tells that they are one.

use std::time::Instant;

use cgperf_symbols::{FileIdentity, FileKey, LayerFile, Store};
use hashbrown::HashMap;
use parking_lot::Mutex;

use super::open::OpenFile;

const OVERLAYFS_MAGIC: u32 = 0x794c_7630;

impl OpenFile {
    /// `None` outside overlayfs, whose layers do not change: it copies a file that is written to.
    /// It can block.
    pub fn in_layer(&self) -> Option<LayerFile> {
        rustix::fs::fstatfs(&*self.file).ok().filter(|it| it.f_type as u32 == OVERLAYFS_MAGIC)?;
        let place = cgperf_kernel::place_on_disk(&*self.file)?;
        let facts = self.file.metadata().ok()?;
        LayerFile::of(&facts, place).filter(|_| FileIdentity::of(&facts) == self.identity)
    }
}

struct KnownKey {
    key: FileKey,
    used: Instant,
}

/// Under which key each file that may be in a layer has its tables.
#[derive(Default)]
pub struct LayerKeys(Mutex<HashMap<FileIdentity, KnownKey>>);

impl LayerKeys {
    pub fn get(&self, file: &FileIdentity) -> Option<FileKey> {
        let mut all = self.0.lock();
        let known = all.get_mut(file)?;
        known.used = Instant::now();
        Some(known.key.clone())
    }

    pub fn insert(&self, file: FileIdentity, key: FileKey) {
        let mut all = self.0.lock();
        if all.len() >= Store::MAX_FILES {
            all.clear();
        }
        all.insert(file, KnownKey { key, used: Instant::now() });
    }

    pub fn forget_unused(&self) {
        let now = Instant::now();
        self.0.lock().retain(|_, known| now.duration_since(known.used) < Store::UNUSED_TIME);
    }

    pub fn clear(&self) {
        *self.0.lock() = HashMap::new();
    }
}
