//! Finds the runtime of a process, tells the BPF programs of it, and has its walker read it.

use std::cell::{Cell, OnceCell};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use cgperf_pipeline::{RuntimeSupport, RuntimeWalker};
use cgperf_process::{AddressSpace, Backing, Layer};
use cgperf_programs::{Interpreters, Registration};
use cgperf_record::companion::NewFrames;
use cgperf_record::{Pid, Tid, Timestamp};
use cgperf_runtimes::{Answer, Build, Language, Memory, Probe, Question, Runtime, Walker};
use cgperf_symbols::{Exports, FileKey, Scope, Segment, load_bias};
use hashbrown::HashMap;
use parking_lot::Mutex;

use super::Holds;
use super::jit::JitAllowance;
use super::open::OpenFile;
use crate::io_pool::{self, Resource};
use crate::procfs;

const MAX_BUILDS: usize = 256;
/// A program's file is mapped a moment before its exec has ended.
const EXEC_TRIES: usize = 20;
const EXEC_PAUSE: Duration = Duration::from_micros(500);

struct KnownFile {
    build: Build,
    segments: Vec<Segment>,
}

/// What all processes' runtimes share.
pub struct Runtimes {
    /// `None` for a file that is no runtime that we know.
    files: Mutex<HashMap<FileKey, Option<Arc<KnownFile>>>>,
    /// It is there once some session copies stacks with BPF.
    interpreters: Mutex<Weak<Interpreters>>,
    allowance: Arc<JitAllowance>,
}

/// A runtime as one exec has loaded it. Forks share it.
struct Loaded {
    file: Arc<KnownFile>,
    bias: u64,
    mapped_at: Option<Timestamp>,
    registration: OnceLock<Arc<Registration>>,
}

pub struct ProcessRuntime {
    loaded: Arc<Loaded>,
    pid: Pid,
    space: Weak<AddressSpace>,
    /// Only jobs of the I/O pool lock it.
    walker: Mutex<Option<Walker>>,
    allowance: Arc<JitAllowance>,
}

#[derive(Clone, Default)]
pub enum HeldRuntime {
    #[default]
    Absent,
    UnknownVersion,
    Known(Arc<ProcessRuntime>),
}

/// It is opened at the first read, since most questions need none.
struct ProcessMemory<'a> {
    runtime: &'a ProcessRuntime,
    thread: Tid,
    file: OnceCell<Option<File>>,
    is_gone: Cell<bool>,
}

impl ProcessMemory<'_> {
    fn open(&self) -> Option<File> {
        let (pid, space) = (self.runtime.pid, self.runtime.space.upgrade()?);
        let thread = if space.has_lost_leader() { self.thread } else { Tid::leader_of(pid) };
        let file =
            File::open(procfs::path(Tid::leader_of(pid), format_args!("task/{thread}/mem"))?);
        file.ok().filter(|_| !space.is_superseded())
    }
}

impl Memory for ProcessMemory<'_> {
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        let outcome = self
            .file
            .get_or_init(|| self.open())
            .as_ref()
            .map(|it| it.read_exact_at(into, address));
        match outcome {
            Some(Ok(())) => return Some(()),
            Some(Err(error)) if error.kind() != std::io::ErrorKind::UnexpectedEof => {}
            _ => self.is_gone.set(true),
        }
        None
    }

    fn is_gone(&self) -> bool {
        self.is_gone.get()
    }
}

impl ProcessRuntime {
    fn new(
        loaded: Arc<Loaded>,
        space: &Arc<AddressSpace>,
        allowance: Arc<JitAllowance>,
    ) -> Arc<Self> {
        let (pid, space) = (space.pid, Arc::downgrade(space));
        Arc::new(Self { loaded, pid, space, walker: Mutex::default(), allowance })
    }

    fn build(&self) -> &Build {
        &self.loaded.file.build
    }

    /// It can block.
    fn with_walker<T>(&self, thread: Tid, work: impl FnOnce(&mut Walker, &dyn Memory) -> T) -> T {
        let mut kept = self.walker.lock();
        let mut walker = kept
            .take()
            .unwrap_or_else(|| Walker::new(self.build(), self.loaded.bias, self.loaded.mapped_at));
        let before = walker.bytes();
        let memory = ProcessMemory {
            runtime: self,
            thread,
            file: OnceCell::new(),
            is_gone: Cell::new(false),
        };
        let outcome = work(&mut walker, &memory);
        // Without room it starts afresh, and reads again what it needs.
        *kept = Some(walker).filter(|it| it.bytes() <= self.allowance.room_for(before));
        self.allowance.note_change(before, kept.as_ref().map_or(0, Walker::bytes));
        outcome
    }

    /// It can block.
    fn register(&self, interpreters: &Arc<Interpreters>) -> Option<()> {
        let probe = self.probe()?;
        let lineage = (0..EXEC_TRIES).find_map(|attempt| {
            std::thread::sleep(EXEC_PAUSE * attempt.min(1) as u32);
            procfs::lineage(self.pid)
        })?;
        self.space.upgrade().filter(|space| !space.is_superseded())?;
        self.loaded.registration.set(interpreters.register(lineage, probe)?).ok()
    }

    fn awaits_registration(&self) -> bool {
        self.loaded.registration.get().is_none() && self.probe().is_some()
    }
}

impl Drop for ProcessRuntime {
    fn drop(&mut self) {
        self.allowance.note_change(self.walker.get_mut().as_ref().map_or(0, Walker::bytes), 0);
    }
}

impl RuntimeWalker for ProcessRuntime {
    fn language(&self) -> Language {
        self.build().language()
    }

    fn stack_bytes(&self) -> usize {
        self.build().stack_bytes()
    }

    fn probe(&self) -> Option<Probe> {
        self.build().probe(self.loaded.bias)
    }

    fn answer(&self, thread: Tid, questions: &[Question]) -> Vec<Answer> {
        self.with_walker(thread, |walker, memory| {
            walker.answer(questions, memory, cgperf_kernel::now())
        })
    }
}

impl HeldRuntime {
    pub(super) fn for_fork(&self, child: &Arc<AddressSpace>) -> Self {
        match self {
            Self::Known(it) => {
                Self::Known(ProcessRuntime::new(it.loaded.clone(), child, it.allowance.clone()))
            }
            other => other.clone(),
        }
    }
}

impl Runtimes {
    pub(super) fn new(allowance: Arc<JitAllowance>) -> Self {
        Self { files: Mutex::default(), interpreters: Mutex::default(), allowance }
    }

    pub fn register_in(&self, interpreters: &Arc<Interpreters>) {
        *self.interpreters.lock() = Arc::downgrade(interpreters);
    }

    fn interpreters(&self) -> Option<Arc<Interpreters>> {
        self.interpreters.lock().upgrade()
    }

    /// The outer `None` is for a file that failed to read. It can block.
    fn read(&self, backing: &Backing, file: &Arc<OpenFile>) -> Option<Option<Arc<KnownFile>>> {
        let key =
            file.in_layer().map_or(FileKey::File(Scope::Live, file.identity), FileKey::InLayer);
        if let Some(known) = self.files.lock().get(&key) {
            return Some(known.clone());
        }
        let runtime = Runtime::of_file(&backing.path())?;
        let exports = Exports::read(file.clone(), runtime.symbol_prefixes()?).ok()?;
        let build =
            Build::new(runtime, &backing.as_path().file_name()?.to_string_lossy(), &exports);
        let known = build.map(|build| Arc::new(KnownFile { build, segments: exports.segments }));
        let mut files = self.files.lock();
        if files.len() >= MAX_BUILDS {
            files.clear();
        }
        files.insert(key, known.clone());
        Some(known)
    }
}

pub(super) fn may_have_walker(backing: &Backing) -> bool {
    Runtime::of_file(&backing.path()).and_then(Runtime::symbol_prefixes).is_some()
}

impl Holds {
    fn held_runtime(&self, space: &AddressSpace) -> HeldRuntime {
        self.state
            .lock()
            .processes
            .get(&space.id)
            .map(|held| held.runtime.clone())
            .unwrap_or_default()
    }

    /// Takes note of a file of the process, if that is a runtime's. It can block.
    pub(super) fn notice_runtime(
        &self,
        space: &Arc<AddressSpace>,
        backing: &Arc<Backing>,
    ) -> Option<()> {
        if !may_have_walker(backing) || matches!(self.held_runtime(space), HeldRuntime::Known(_)) {
            return None;
        }
        let found = match self.runtimes.read(backing, &self.open(space, backing).ok()?.file)? {
            None => HeldRuntime::UnknownVersion,
            Some(file) => {
                let start = backing.addresses.start;
                let region = space.find(Layer::Code, start, Timestamp::MAX);
                let offset =
                    region.filter(|it| Arc::ptr_eq(&it.backing, backing))?.offset_of(start);
                let bias = load_bias(&file.segments, start.0, offset)?;
                let loaded = Arc::new(Loaded {
                    file,
                    bias,
                    mapped_at: backing.mapped_at,
                    registration: OnceLock::new(),
                });
                let runtime = ProcessRuntime::new(loaded, space, self.runtimes.allowance.clone());
                self.runtimes
                    .interpreters()
                    .inspect(|interpreters| _ = runtime.register(interpreters));
                HeldRuntime::Known(runtime)
            }
        };
        self.change(space, |held| {
            if !matches!(held.runtime, HeldRuntime::Known(_)) {
                held.runtime = found;
            }
        });
        Some(())
    }

    /// Without `may_search`, only as far as that is known already.
    pub fn runtime_of(
        self: &Arc<Self>,
        space: &Arc<AddressSpace>,
        may_search: bool,
    ) -> RuntimeSupport {
        if may_search && !matches!(self.held_runtime(space), HeldRuntime::Known(_)) {
            for backing in space.code_files().into_iter().filter(|file| may_have_walker(file)) {
                let Some(mount) = backing.inode.map(Resource::mount_of) else { continue };
                let (holds, own, tag) =
                    (self.clone(), space.clone(), (space.id, backing.addresses.start));
                // If this stalls, a later round finds the runtime.
                let _ =
                    io_pool::call_once(mount, tag, move || holds.notice_runtime(&own, &backing));
            }
        }
        match self.held_runtime(space) {
            HeldRuntime::Absent => RuntimeSupport::Absent,
            HeldRuntime::UnknownVersion => RuntimeSupport::UnknownVersion,
            HeldRuntime::Known(runtime) => {
                // It was found before any session had programs.
                if let Some(interpreters) = self.runtimes.interpreters()
                    && runtime.awaits_registration()
                {
                    let own = runtime.clone();
                    let register = move || _ = own.register(&interpreters);
                    io_pool::spawn_once(Resource::Process(space.pid), "register", register);
                }
                RuntimeSupport::Known(runtime)
            }
        }
    }

    /// Has functions that a program has just met read at once, since they may not live for long.
    pub fn learn(&self, space: &AddressSpace, new: NewFrames) {
        if let HeldRuntime::Known(runtime) = self.held_runtime(space) {
            let learn = move || {
                runtime.with_walker(new.tid, |walker, memory| {
                    walker.learn(&new.frames, memory, cgperf_kernel::now())
                })
            };
            // If it is refused, they are read with their samples.
            let _ = io_pool::spawn(Resource::Process(space.pid), learn);
        }
    }
}
