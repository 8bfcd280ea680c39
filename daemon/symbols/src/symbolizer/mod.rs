//! Names and unwind steps for the addresses in a process's mappings.

mod copies;
mod names;
mod steps;

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use cgperf_record::{BuildId, Inode, Pid, Tid};
use hashbrown::HashMap;
use parking_lot::Mutex;

pub use names::CodeName;

use crate::binary::{Binary, Source};
use crate::cache::{Cache, Missing};
use crate::cfi::UnwindTables;
use crate::debug_file::{DebugFile, Roots};
use crate::elf::Elf;
use crate::files::{OpenFile, OpenFiles};
use crate::jit::Allowance;
use crate::text::CalledFunctions;
use crate::{
    AddressSpace, Backing, FileIdentity, JitCode, KernelNames, RecordedFiles, Runtime, confined,
    procfs,
};

const UNUSED_TABLE_TIME: Duration = Duration::from_secs(300);
const JVM_MAP_INTERVAL: Duration = Duration::from_secs(30);
const MAX_RECORDED_INODES: usize = 1024;

/// Equal for mappings whose offsets have the same names.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum CodeIdentity {
    File(FileIdentity),
    Build(BuildId),
    Vdso,
}

pub type DebugServer = Box<dyn Fn(&BuildId) -> Option<File> + Send + Sync>;

#[derive(Default)]
pub struct Settings {
    pub memory: usize,
    pub open_files: usize,
    pub debug_server: Option<DebugServer>,
    pub attach_to_jvms: bool,
    /// Set for a recording, whose files are not found through /proc.
    pub recorded: Option<Arc<RecordedFiles>>,
}

pub struct Symbolizer {
    pub kernel: KernelNames,
    settings: Settings,
    files: OpenFiles,
    /// For a recording from this host: the file that has each inode now.
    recorded_inodes: Mutex<HashMap<Inode, Option<Arc<OpenFile>>>>,
    tables: Cache,
    jit_allowance: Arc<Allowance>,
}

static VDSO: LazyLock<Option<Vec<u8>>> = LazyLock::new(read_vdso);

impl Symbolizer {
    pub fn new(settings: Settings) -> Self {
        Self {
            kernel: KernelNames::new(settings.recorded.clone()),
            files: OpenFiles::new(settings.open_files),
            recorded_inodes: Mutex::default(),
            tables: Cache::new(settings.memory / 4 * 3),
            jit_allowance: Arc::new(Allowance {
                most: settings.memory / 4,
                ..Allowance::default()
            }),
            settings,
        }
    }

    pub fn cached_bytes(&self) -> usize {
        self.tables.bytes() + self.jit_allowance.used.load(Relaxed)
    }

    pub fn forget_unused(&self) {
        self.tables.forget_unused_for(UNUSED_TABLE_TIME);
    }

    /// Lets a later reading of a recording find a file that this symbolizer has open.
    pub fn lend(&self, backing: &Backing, to: &RecordedFiles) {
        if let (Some(file), Some(inode)) = (self.files.open(backing), backing.inode) {
            to.keep(self.build_id(backing), inode, file);
        }
    }

    pub fn open_early(&self, backing: &Backing) {
        self.files.open_early(backing);
        backing.jvm_keeps_frame_pointers();
    }

    /// `None` for anonymous memory, and for a file that cannot be told from others.
    pub fn identity(&self, backing: &Backing) -> Option<CodeIdentity> {
        match &self.settings.recorded {
            Some(recorded) => match self.recorded_build_id(backing) {
                Some(id) => Some(CodeIdentity::Build(id)),
                None if backing.is_our_vdso() => {
                    recorded.from_this_host.as_ref().map(|_| CodeIdentity::Vdso)
                }
                None => Some(CodeIdentity::File(self.open(backing)?.identity)),
            },
            None if backing.is_our_vdso() => Some(CodeIdentity::Vdso),
            None => self.open(backing).map(|file| CodeIdentity::File(file.identity)),
        }
    }

    fn open(&self, backing: &Backing) -> Option<Arc<OpenFile>> {
        match &self.settings.recorded {
            Some(recorded) => {
                recorded.kept(backing.inode?).or_else(|| self.open_recorded(backing, recorded))
            }
            None => self.files.open(backing).cloned(),
        }
    }

    /// The file that a recording without its build id had mapped, if that can be shown.
    fn open_recorded(&self, backing: &Backing, recorded: &RecordedFiles) -> Option<Arc<OpenFile>> {
        let (inode, mut known) = (backing.inode?, self.recorded_inodes.lock());
        if known.len() >= MAX_RECORDED_INODES && !known.contains_key(&inode) {
            known.clear();
        }
        let open = known
            .entry(inode)
            .or_insert_with(|| recorded.open_same_inode(backing).map(Arc::new))
            .clone()?;
        recorded.predates(&open, backing, || self.kernel.is_recorded_boot())?.then_some(open)
    }

    fn recorded_build_id(&self, backing: &Backing) -> Option<BuildId> {
        let recorded = self.settings.recorded.as_ref()?;
        backing.build_id.clone().or_else(|| recorded.build_id(&backing.path_bytes))
    }

    pub fn build_id(&self, backing: &Backing) -> Option<BuildId> {
        self.elf(backing)
            .and_then(|elf| elf.build_id.clone())
            .or_else(|| self.recorded_build_id(backing))
    }

    fn binary(&self, backing: &Backing) -> Option<Binary> {
        let vdso = || Binary::open(Source::Memory(VDSO.clone()?));
        match self.identity(backing)? {
            CodeIdentity::Vdso => vdso(),
            CodeIdentity::Build(id) if backing.is_our_vdso() => {
                vdso().filter(|ours| ours.build_id.as_ref().is_some_and(|ours| ours.matches(&id)))
            }
            CodeIdentity::Build(id) => {
                self.settings.recorded.as_ref()?.find(&backing.path_bytes, &id)
            }
            CodeIdentity::File(_) => Binary::open(Source::Shared(self.open(backing)?)),
        }
    }

    fn roots(&self, backing: &Backing) -> Roots {
        let recorded = self.settings.recorded.as_ref();
        let given =
            recorded.iter().flat_map(|it| &it.roots).filter_map(confined::locate).map(Arc::new);
        Roots {
            own: self
                .open(backing)
                .and_then(|open| open.root.clone())
                .into_iter()
                .chain(given)
                .collect(),
            host: confined::locate("/").filter(|_| recorded.is_none_or(|it| it.of_this_boot)),
        }
    }

    fn debug_file(&self, backing: &Backing, binary: &Binary) -> Option<DebugFile> {
        self.roots(backing).debug_file(binary, backing.as_path()).or_else(|| {
            let id = binary.build_id.as_ref()?;
            let binary = Binary::of_build(self.settings.debug_server.as_ref()?(id)?, id)?;
            Some(DebugFile { binary, path: backing.as_path().into() })
        })
    }

    /// `read` is given the file, and how many bytes it may take.
    fn table<T: Send + Sync + 'static>(
        &self,
        backing: &Backing,
        read: impl FnOnce(&Binary, u64) -> Result<(T, usize), Missing>,
    ) -> Result<Arc<T>, Missing> {
        self.tables.get(self.identity(backing).ok_or(Missing::Absent)?, || {
            let table = read(
                &self.binary(backing).ok_or(Missing::Absent)?,
                self.tables.budget as u64 / 3 * 2,
            )?;
            // What was read from a file rewritten since it was mapped would be another program's.
            self.open(backing)
                .is_none_or(|open| open.is_unchanged())
                .then_some(table)
                .ok_or(Missing::Absent)
        })
    }

    fn elf(&self, backing: &Backing) -> Option<Arc<Elf>> {
        let read = |binary: &Binary, room| {
            let elf = Elf::read(binary, || Some(self.debug_file(backing, binary)?.binary), room);
            let bytes = elf.bytes();
            Ok((elf, bytes))
        };
        self.table(backing, read).ok()
    }

    fn unwind_tables(&self, backing: &Backing) -> Result<Arc<UnwindTables>, Missing> {
        self.table(backing, |binary, room| {
            UnwindTables::read(binary, || Some(self.debug_file(backing, binary)?.binary), room)
        })
    }

    fn called_functions(&self, backing: &Backing) -> Option<Arc<CalledFunctions>> {
        self.table(backing, |binary, _| CalledFunctions::read(binary)).ok()
    }

    /// The process's own code as its files tell of it now, and a number that changes when that does.
    pub fn jit(&self, space: &AddressSpace) -> Option<(Arc<JitCode>, u64)> {
        let is_live = self.settings.recorded.is_none() && !space.is_superseded();
        let jit = space
            .jit
            .get_or_init(|| {
                is_live.then(|| JitCode::of(space.pid, &self.jit_allowance).map(Arc::new))?
            })
            .clone()?;
        let name = format!("/jit-{}.dump", jit.own_pid);
        let dump = space
            .code_files()
            .iter()
            .find(|file| file.path_bytes.ends_with(name.as_bytes()))
            .and_then(|file| self.open(file));
        if let Some(dump) = dump {
            jit.dump.get_or_init(|| dump);
        }
        let changes = jit.refresh();
        Some((jit, changes))
    }

    /// Some of the process's own code has no name. Returns the runtime that could give it one.
    pub fn miss_jit(&self, space: &AddressSpace, jit: Option<&Arc<JitCode>>) -> Option<Runtime> {
        let runtime = Runtime::with_jit_in(space)?;
        if let Some(jit) = jit
            .filter(|jit| {
                self.settings.attach_to_jvms
                    && runtime == Runtime::Jvm
                    && jit.may_ask(JVM_MAP_INTERVAL)
            })
            .cloned()
        {
            drop(
                std::thread::Builder::new()
                    .name("cgperf-jvm".into())
                    .spawn(move || crate::runtime::ask_jvm_for_map(&jit)),
            );
        }
        Some(runtime)
    }
}

fn read_vdso() -> Option<Vec<u8>> {
    let maps = std::fs::read("/proc/self/maps").ok()?;
    let mut mappings = maps
        .split(|&byte| byte == b'\n')
        .filter_map(|line| procfs::parse_maps_line(line, Pid(0), Tid(0)));
    let vdso = mappings.find(|mapping| mapping.path == b"[vdso]")?;
    let mut image = vec![0; vdso.length as usize];
    File::open("/proc/self/mem").ok()?.read_exact_at(&mut image, vdso.start.0).ok()?;
    Some(image)
}
