//! Copies of the files that kept samples refer to, which may have no path by the time of a replay.
//! Holding the files themselves would keep their volumes busy.

use std::sync::Arc;

use cgperf_record::{BuildId, Inode};
use cgperf_symbols::{Contents, FileIdentity};
use hashbrown::HashMap;
use parking_lot::Mutex;

use crate::disk::{Disk, StateFile};
use crate::io_pool::{self, Resource};
use crate::loader::open::OpenFile;

const MAX_FILES: usize = 256;
const COPIED_AT_ONCE: u64 = 1 << 20;

#[derive(Clone)]
pub struct KeptFile {
    pub build_id: Option<BuildId>,
    pub identity: FileIdentity,
    /// The original until its copy is whole, and `None` if there can be no copy.
    pub contents: Option<Arc<dyn Contents>>,
}

pub struct KeptFiles {
    disk: Arc<Disk>,
    most_bytes: u64,
    files: Mutex<HashMap<Inode, KeptFile>>,
}

struct Copy(StateFile);

impl Contents for Copy {
    fn size(&self) -> std::io::Result<u64> {
        self.0.size()
    }

    fn read_exact(&self, into: &mut [u8], offset: u64) -> std::io::Result<()> {
        self.0.read_exact(into, offset)
    }
}

impl KeptFiles {
    pub fn new(disk: &Arc<Disk>, most_bytes: u64) -> Arc<Self> {
        Arc::new(Self { disk: disk.clone(), most_bytes, files: Mutex::default() })
    }

    pub fn wants(&self, inode: Inode) -> bool {
        let files = self.files.lock();
        files.len() < MAX_FILES && !files.contains_key(&inode)
    }

    pub fn of_inode(&self, inode: Inode) -> Option<KeptFile> {
        self.files.lock().get(&inode).filter(|it| it.contents.is_some()).cloned()
    }

    pub fn of_build(&self, id: &BuildId) -> Option<Arc<dyn Contents>> {
        let files = self.files.lock();
        let mut matching =
            files.values().filter(|it| it.build_id.as_ref().is_some_and(|own| own.matches(id)));
        matching.find_map(|it| it.contents.clone())
    }

    fn copy(&self, original: &OpenFile) -> Option<Copy> {
        let copy = self.disk.create().ok()?;
        let size = original.identity.size;
        for offset in (0..size).step_by(COPIED_AT_ONCE as usize) {
            let mut part = vec![0; COPIED_AT_ONCE.min(size - offset) as usize];
            original.read_exact(&mut part, offset).ok()?;
            self.disk.write(&copy, offset, part).wait_briefly()?.ok()?;
        }
        original.is_unchanged().then_some(Copy(copy))
    }

    fn replace(&self, inode: Inode, copy: Option<Copy>) {
        if let Some(kept) = self.files.lock().get_mut(&inode) {
            kept.contents = copy.map(|copy| Arc::new(copy) as _);
        }
    }

    pub fn keep(self: &Arc<Self>, inode: Inode, build_id: Option<BuildId>, file: Arc<OpenFile>) {
        let mut files = self.files.lock();
        let taken: u64 =
            files.values().filter(|it| it.contents.is_some()).map(|it| it.identity.size).sum();
        let fits = taken.saturating_add(file.identity.size) <= self.most_bytes;
        let contents = fits.then(|| file.clone() as _);
        files.insert(inode, KeptFile { build_id, identity: file.identity, contents });
        drop(files);
        let own = self.clone();
        if fits
            && io_pool::spawn(Resource::mount_of(inode), move || {
                own.replace(inode, own.copy(&file))
            })
            .is_err()
        {
            self.replace(inode, None);
        }
    }
}
