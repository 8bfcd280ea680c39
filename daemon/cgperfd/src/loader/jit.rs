//! Follows the perf map and the jitdump of one process as they grow.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};

use cgperf_pipeline::JitNames;
use cgperf_process::AddressSpace;
use cgperf_record::{Address, Pid, Tid};
use cgperf_runtimes::JitFunctions;
use cgperf_symbols::confined;
use parking_lot::Mutex;
use rustix::fs::OFlags;

use super::open::Root;
use super::{Holds, Loader};
use crate::io_pool::{self, Resource};
use crate::procfs::{self, StartTime};

const PART_BYTES: u64 = 256 << 10;
/// The most that one refresh reads, and the most that a file is read in all.
const STEP_BYTES: u64 = 32 << 20;
const MAX_FILE_BYTES: u64 = 1 << 30;
const TAIL_BYTES: u64 = 64;

/// What all processes' names may take together. One may take half.
pub struct JitAllowance {
    used: AtomicUsize,
    most: usize,
}

impl JitAllowance {
    pub fn new(most: usize) -> Self {
        Self { used: AtomicUsize::new(0), most }
    }

    /// The most that a process may have, which has `own` now.
    pub fn room_for(&self, own: usize) -> usize {
        own + self.most.saturating_sub(self.used()).min((self.most / 2).saturating_sub(own))
    }

    /// One process's part has changed.
    pub fn note_change(&self, before: usize, after: usize) {
        self.used.fetch_add(after.wrapping_sub(before), Relaxed);
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }
}

/// How far a file has been read.
#[derive(Default)]
struct Progress {
    position: u64,
    /// Its inode, size and time when it was last read to its end.
    seen: Option<(u64, u64, SystemTime)>,
    /// What came just before the position, which tells a file that grew from one written anew.
    tail: Vec<u8>,
}

/// Each has its own names, which go if it is written anew.
#[derive(Default)]
struct NameFile {
    /// Never locked during a read, so that a lookup cannot wait for one.
    functions: Mutex<JitFunctions>,
    progress: Mutex<Progress>,
}

fn read_range(file: &File, range: Range<u64>) -> Option<Vec<u8>> {
    let mut bytes = vec![0; range.end.saturating_sub(range.start) as usize];
    file.read_exact_at(&mut bytes, range.start).ok().map(|()| bytes)
}

impl NameFile {
    fn bytes(&self) -> usize {
        self.functions.lock().bytes()
    }

    /// Returns whether anything was read. `add` parses a part, and says how much of it was whole.
    fn follow(
        &self,
        file: &File,
        spare_bytes: usize,
        add: fn(&mut JitFunctions, &[u8]) -> u64,
    ) -> Option<bool> {
        let progress = &mut *self.progress.lock();
        let facts = file.metadata().ok()?;
        let seen = Some((facts.ino(), facts.len(), facts.modified().ok()?));
        if progress.seen == seen {
            return Some(false);
        }
        let room = self.bytes() + spare_bytes;
        self.functions.lock().room = room;
        let tail = progress.position - progress.tail.len() as u64..progress.position;
        if !tail.is_empty() && read_range(file, tail).as_ref() != Some(&progress.tail) {
            *progress = Progress::default();
            *self.functions.lock() = JitFunctions::with_room(room);
        }
        let first = progress.position;
        let end = facts.len().min(MAX_FILE_BYTES);
        let stop = end.min(first + STEP_BYTES);
        while progress.position < stop {
            let part =
                read_range(file, progress.position..end.min(progress.position + PART_BYTES))?;
            match add(&mut self.functions.lock(), &part) {
                0 if (part.len() as u64) < PART_BYTES => break,
                0 => progress.position += PART_BYTES,
                taken => progress.position += taken,
            }
        }
        progress.tail =
            read_range(file, progress.position.saturating_sub(TAIL_BYTES)..progress.position)
                .unwrap_or_default();
        progress.seen = seen.filter(|_| stop == end);
        Some(progress.position != first)
    }
}

/// Who a process is, as far as its files need it.
#[derive(Clone, Copy)]
pub struct Identity {
    pub pid: Pid,
    /// As the process itself knows it.
    pub own_pid: Pid,
    pub started: StartTime,
    uid: u32,
}

impl Identity {
    fn read(pid: Pid) -> Option<Self> {
        let status = procfs::threads(pid).into_iter().rev().find_map(procfs::status)?;
        Some(Self {
            pid,
            own_pid: status.own_pid,
            uid: status.uid,
            started: StartTime::read(Tid::leader_of(pid))?,
        })
    }
}

pub struct JitFiles {
    pub process: Identity,
    /// It is held for as long as the process's other files are.
    pub root: Weak<Root>,
    /// When the process was last asked to write its map, and the thread that did.
    pub asked: Mutex<Option<(Instant, std::thread::JoinHandle<()>)>>,
    own: Weak<Self>,
    space: Weak<AddressSpace>,
    holds: Weak<Holds>,
    allowance: Arc<JitAllowance>,
    map: NameFile,
    dump: NameFile,
    version: AtomicU64,
    has_ended: AtomicBool,
}

impl Drop for JitFiles {
    fn drop(&mut self) {
        self.allowance.note_change(self.bytes(), 0);
    }
}

impl JitFiles {
    pub fn end(&self) {
        self.has_ended.store(true, Relaxed);
    }

    fn bytes(&self) -> usize {
        self.map.bytes() + self.dump.bytes()
    }

    /// Anyone can leave a file in /tmp, and so can an earlier process with this id.
    fn open_map(&self, root: &Root) -> Option<File> {
        let path = format!("/tmp/perf-{}.map", self.process.own_pid);
        let file =
            confined::open_regular(confined::locate_in(root, path, OFlags::NOFOLLOW).ok()?).ok()?;
        let facts = file.metadata().ok()?;
        let is_current =
            facts.modified().ok()? + Duration::from_secs(1) >= self.process.started.wall();
        (is_current && facts.nlink() == 1 && [0, self.process.uid].contains(&facts.uid()))
            .then_some(file)
    }

    fn open_dump(&self) -> Option<super::open::Opened> {
        let space = self.space.upgrade()?;
        let name = format!("/jit-{}.dump", self.process.own_pid);
        let backing = space
            .code_files()
            .into_iter()
            .find(|file| file.path_bytes.ends_with(name.as_bytes()))?;
        self.holds.upgrade()?.open(&space, &backing).ok()
    }

    /// It can block.
    fn read(&self) {
        let Some(root) = self.root.upgrade() else { return };
        let before = self.bytes();
        let room = self.allowance.room_for(before);
        let spare = || room.saturating_sub(self.bytes());
        let of_map = self
            .open_map(&root)
            .and_then(|file| self.map.follow(&file, spare(), JitFunctions::add_map));
        let of_dump = self
            .open_dump()
            .and_then(|it| self.dump.follow(&it.file.file, spare(), JitFunctions::add_dump));
        self.allowance.note_change(before, self.bytes());
        if of_map == Some(true) || of_dump == Some(true) {
            self.version.fetch_add(1, Relaxed);
        }
    }
}

impl JitNames for JitFiles {
    fn refresh(&self) -> u64 {
        if let Some(own) = self.own.upgrade() {
            // If this stalls, a later refresh finds the names.
            let _ = io_pool::call_once(
                Resource::Process(self.process.pid),
                Arc::as_ptr(&own).addr(),
                move || own.read(),
            );
        }
        self.version.load(Relaxed)
    }

    /// The jitdump comes first, since it follows code that moves.
    fn name(&self, address: Address) -> Option<Arc<str>> {
        [&self.dump, &self.map]
            .into_iter()
            .find_map(|file| file.functions.lock().name(address.0).cloned())
    }

    fn is_incomplete(&self) -> bool {
        self.map.functions.lock().is_full || self.dump.functions.lock().is_full
    }

    fn has_ended(&self) -> bool {
        self.has_ended.load(Relaxed)
    }
}

impl Loader {
    fn find_jit_files(&self, space: &Arc<AddressSpace>) -> Option<Arc<JitFiles>> {
        let process = Identity::read(space.pid)?;
        // It may have changed its root since it started.
        let root = self.holds.files.root_of(space.pid).ok()?;
        let files = Arc::new_cyclic(|own| JitFiles {
            process,
            root: Arc::downgrade(&root),
            asked: Mutex::default(),
            own: own.clone(),
            space: Arc::downgrade(space),
            holds: Arc::downgrade(&self.holds),
            allowance: self.jit_allowance.clone(),
            map: NameFile::default(),
            dump: NameFile::default(),
            version: AtomicU64::new(0),
            has_ended: AtomicBool::new(false),
        });
        Some(self.holds.change(space, |held| {
            held.root = Some(root);
            held.jit.get_or_insert(files).clone()
        }))
    }

    /// `None` for a process that was gone before anyone asked.
    pub(super) fn jit_files(self: &Arc<Self>, space: &Arc<AddressSpace>) -> Option<Arc<JitFiles>> {
        let known =
            self.holds.state.lock().processes.get(&space.id).and_then(|held| held.jit.clone());
        if known.is_some() || space.is_superseded() {
            return known;
        }
        let (loader, own) = (self.clone(), space.clone());
        io_pool::call_once(Resource::Process(space.pid), space.id, move || {
            loader.find_jit_files(&own)
        })
        .ok()?
    }
}
