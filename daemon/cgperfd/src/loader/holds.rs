//! Which files are held open, for which process.
//!
//! A file must outlive its process until that process's last samples are named, since it may have no
//! path by then. But a held file keeps its volume from being unmounted, and the kernel does not tell
//! of unmapping. So every hold is short, unless its review finds a reason to keep it.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Instant;

use cgperf_process::{AddressSpace, Backing, SpaceId};
use cgperf_record::{Pid, Timestamp};
use cgperf_symbols::FileError;
use hashbrown::{HashMap, HashSet};
use parking_lot::{Condvar, Mutex};

use super::jit::JitFiles;
use super::open::{OpenFile, OpenFiles, Opened, Root};
use super::review::REVIEW_INTERVAL;
use super::runtimes::{HeldRuntime, Runtimes};
use crate::io_pool::{self, Resource, Stalled};

/// A session that may have samples in held files.
pub struct Reader {
    named_until: AtomicU64,
    /// Asks it to name all of its samples so far. It must not block.
    pub(super) hurry: Box<dyn Fn() + Send + Sync>,
}

impl Reader {
    pub fn has_named(&self, until: Timestamp) {
        self.named_until.store(until.0, Ordering::Release);
    }

    pub(super) fn named_until(&self) -> Timestamp {
        Timestamp(self.named_until.load(Ordering::Acquire))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Term {
    /// It is reviewed then.
    Until(Instant),
    /// Only its mapping leads to it, so that is checked again then.
    WhileMapped(Instant),
    UnderReview,
    UntilExit,
    /// It goes once all readers have named their samples up to that time.
    Leaving(Timestamp),
}

#[derive(Clone)]
pub(super) struct HeldFile {
    pub backing: Arc<Backing>,
    pub file: Arc<OpenFile>,
    pub term: Term,
    /// Samples may be waiting for it.
    pub is_awaited: bool,
}

pub(super) struct HeldProcess {
    pub pid: Pid,
    pub space: Weak<AddressSpace>,
    pub root: Option<Arc<Root>>,
    pub files: Vec<HeldFile>,
    pub jit: Option<Arc<JitFiles>>,
    pub runtime: HeldRuntime,
    /// When it was found to have ended.
    pub ended: Option<Timestamp>,
}

#[derive(Default)]
pub(super) struct State {
    pub processes: HashMap<SpaceId, HeldProcess>,
    /// Those that the next sweep looks at.
    pub due: HashSet<SpaceId>,
    /// Those that have ended and keep no mount busy, with when. They go as their samples are named.
    pub lingering: VecDeque<(Timestamp, SpaceId)>,
    pub readers: Vec<Weak<Reader>>,
    pub last_hurried: Option<Instant>,
}

pub struct Holds {
    pub runtimes: Runtimes,
    pub(super) files: OpenFiles,
    pub(super) state: Mutex<State>,
    pub(super) has_work: Condvar,
    /// Of open descriptors.
    limit: usize,
}

impl Holds {
    pub(super) fn new(limit: usize, runtimes: Runtimes) -> Self {
        Self {
            runtimes,
            files: OpenFiles::default(),
            state: Mutex::default(),
            has_work: Condvar::new(),
            limit,
        }
    }

    /// It counts for as long as the result is kept.
    pub fn add_reader(&self, hurry: impl Fn() + Send + Sync + 'static) -> Arc<Reader> {
        let reader = Arc::new(Reader {
            named_until: AtomicU64::new(cgperf_kernel::now().0),
            hurry: Box::new(hurry),
        });
        let readers = &mut self.state.lock().readers;
        readers.retain(|reader| reader.strong_count() > 0);
        readers.push(Arc::downgrade(&reader));
        reader
    }

    fn mark_due(&self, state: &mut State, id: SpaceId) {
        if state.due.is_empty() {
            self.has_work.notify_one();
        }
        state.due.insert(id);
    }

    /// Changes a process's entry, which is made if there is none.
    pub(super) fn change<T>(
        &self,
        space: &Arc<AddressSpace>,
        change: impl FnOnce(&mut HeldProcess) -> T,
    ) -> T {
        let mut state = self.state.lock();
        self.mark_due(&mut state, space.id);
        change(state.processes.entry(space.id).or_insert_with(|| HeldProcess {
            pid: space.pid,
            space: Arc::downgrade(space),
            root: None,
            files: Vec::new(),
            jit: None,
            runtime: HeldRuntime::Absent,
            ended: None,
        }))
    }

    pub(super) fn root_of(&self, space: &AddressSpace) -> Option<Arc<Root>> {
        self.state.lock().processes.get(&space.id)?.root.clone()
    }

    pub(super) fn hold(
        &self,
        space: &Arc<AddressSpace>,
        backing: &Arc<Backing>,
        opened: &Opened,
        is_awaited: bool,
    ) {
        self.change(space, |process| {
            process.root = process.root.take().or(opened.root.clone());
            if is_awaited && process.ended.is_some() {
                process.ended = Some(cgperf_kernel::now());
            }
            process.files.retain(|held| !Arc::ptr_eq(&held.backing, backing));
            let term = Term::Until(Instant::now() + REVIEW_INTERVAL);
            process.files.push(HeldFile {
                backing: backing.clone(),
                file: opened.file.clone(),
                term,
                is_awaited,
            });
        });
    }

    fn held(&self, space: &AddressSpace, backing: &Arc<Backing>) -> Option<Opened> {
        let state = self.state.lock();
        let process = state.processes.get(&space.id)?;
        let held = process.files.iter().find(|held| Arc::ptr_eq(&held.backing, backing))?;
        Some(Opened { file: held.file.clone(), root: process.root.clone() })
    }

    /// For a file that a sample needs now. It can block.
    pub(super) fn open(
        &self,
        space: &Arc<AddressSpace>,
        backing: &Arc<Backing>,
    ) -> Result<Opened, FileError> {
        if let Some(opened) = self.held(space, backing) {
            return Ok(opened);
        }
        let opened = self.files.open(space.pid, self.root_of(space), backing)?;
        if self.files.has_fewer_than(self.limit) {
            self.hold(space, backing, &opened, false);
        }
        Ok(opened)
    }

    /// For a file that samples may come to need. It can block.
    pub fn open_early(&self, space: &Arc<AddressSpace>, backing: &Arc<Backing>) {
        // Half of the limit is kept for files that are sampled.
        if self.files.has_fewer_than(self.limit / 2)
            && let Ok(opened) = self.files.open(space.pid, self.root_of(space), backing)
        {
            self.hold(space, backing, &opened, true);
        }
        self.notice_runtime(space, backing);
        super::jvm::read_options_early(space, backing);
    }

    /// Opens the files of a process that was there first, and waits for that.
    pub fn open_all(self: &Arc<Self>, space: &Arc<AddressSpace>) -> Result<(), Stalled> {
        let mut by_mount = HashMap::<Resource, Vec<Arc<Backing>>>::new();
        for backing in space.code_files() {
            if let Some(inode) = backing.inode {
                by_mount.entry(Resource::mount_of(inode)).or_default().push(backing);
            }
        }
        let mut outcome = Ok(());
        for (mount, files) in by_mount {
            let (holds, space) = (self.clone(), space.clone());
            let open = move || files.iter().for_each(|backing| holds.open_early(&space, backing));
            outcome = outcome.and(io_pool::call(mount, open));
        }
        outcome
    }

    pub fn knows(&self, space: &AddressSpace) -> bool {
        self.state.lock().processes.contains_key(&space.id)
    }

    /// A child may outlive its parent, as a daemon does.
    pub fn inherit(&self, parent: &AddressSpace, child: &Arc<AddressSpace>) {
        let mut state = self.state.lock();
        let Some(from) = state.processes.get(&parent.id) else { return };
        let mut files = Vec::new();
        let mut needs_review = false;
        for held in &from.files {
            match held.term {
                Term::UntilExit => files.push(held.clone()),
                Term::Until(_) | Term::UnderReview => {
                    files.push(HeldFile {
                        term: Term::Until(Instant::now() + REVIEW_INTERVAL),
                        ..held.clone()
                    });
                    needs_review = true;
                }
                Term::WhileMapped(_) | Term::Leaving(_) => {}
            }
        }
        let process = HeldProcess {
            pid: child.pid,
            space: Arc::downgrade(child),
            root: from.root.clone(),
            files,
            jit: None,
            runtime: from.runtime.for_fork(child),
            ended: None,
        };
        state.processes.insert(child.id, process);
        if needs_review {
            self.mark_due(&mut state, child.id);
        }
    }

    pub fn may_have_ended(&self, space: &AddressSpace) {
        let mut state = self.state.lock();
        if state.processes.contains_key(&space.id) {
            self.mark_due(&mut state, space.id);
        }
    }

    /// Nothing will tell of their exits any more.
    pub fn end_all(&self) {
        let mut state = self.state.lock();
        for id in state.processes.keys().copied().collect::<Vec<_>>() {
            self.mark_due(&mut state, id);
        }
        let now = cgperf_kernel::now();
        for process in state.processes.values_mut() {
            process.ended.get_or_insert(now);
        }
    }
}
