//! Names and unwind steps for the addresses in a process's mappings.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use cgperf_record::{Address, BuildId, LinkLayout, Pid, Tid, Timestamp};

use crate::binary::{Binary, Source};
use crate::cache::{Cache, Missing};
use crate::cfi::{Recovery, UnwindTables};
use crate::demangle::demangle;
use crate::elf::Elf;
use crate::files::{OpenFile, OpenFiles};
use crate::jit::Allowance;
use crate::lines::Lines;
use crate::{
    AddressSpace, Backing, Call, FileIdentity, JitCode, KernelNames, Layer, RecordedFiles, Region,
    Runtime, Step, confined, debug_file, procfs,
};

const UNUSED_TABLE_TIME: Duration = Duration::from_secs(300);
const JVM_MAP_INTERVAL: Duration = Duration::from_secs(30);
/// `rt_sigreturn` on x86-64 and on arm64.
const SIGNAL_RETURNS: [&[u8]; 2] = [b"\x48\xc7\xc0\x0f\0\0\0\x0f", b"\x68\x11\x80\xd2\x01\0\0\xd4"];
const GO_ENTRIES: [&[u8]; 5] = [
    b"runtime.goexit",
    b"runtime.mstart",
    b"runtime.rt0_go",
    b"runtime.clone",
    b"runtime.morestack",
];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CodeName {
    pub dso: String,
    pub build_id: Option<BuildId>,
    pub layout: Option<LinkLayout>,
    /// In the file; or in the kernel's text, the module or the anonymous mapping.
    pub offset: u64,
    /// Innermost first. All but the last were inlined.
    pub calls: Vec<Call>,
    /// The file has more to tell than there is memory for.
    pub is_incomplete: bool,
}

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
    tables: Cache,
    jit_allowance: Arc<Allowance>,
}

static VDSO: LazyLock<Option<Vec<u8>>> = LazyLock::new(read_vdso);

impl Symbolizer {
    pub fn new(settings: Settings) -> Self {
        Self {
            kernel: KernelNames::new(settings.recorded.clone()),
            files: OpenFiles::new(settings.open_files),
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
    }

    /// `None` for anonymous memory, and for a file that cannot be told from others.
    pub fn identity(&self, backing: &Backing) -> Option<CodeIdentity> {
        match &self.settings.recorded {
            Some(_) => (self.recorded_build_id(backing).map(CodeIdentity::Build))
                .or_else(|| Some(CodeIdentity::File(self.open(backing)?.identity))),
            None if backing.is_our_vdso() => Some(CodeIdentity::Vdso),
            None => self.open(backing).map(|file| CodeIdentity::File(file.identity)),
        }
    }

    fn open(&self, backing: &Backing) -> Option<Arc<OpenFile>> {
        match &self.settings.recorded {
            Some(recorded) => recorded.kept(backing.inode?),
            None => self.files.open(backing).cloned(),
        }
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
            CodeIdentity::File(_) => {
                Binary::open(Source::File(self.open(backing)?.file.try_clone().ok()?))
            }
        }
    }

    fn debug_file(&self, backing: &Backing, binary: &Binary) -> Option<Binary> {
        let (open, host) = (
            self.open(backing),
            confined::locate("/")
                .filter(|_| self.settings.recorded.as_ref().is_none_or(|it| it.of_this_boot)),
        );
        let roots: Vec<_> = self
            .settings
            .recorded
            .iter()
            .flat_map(|recorded| &recorded.roots)
            .filter_map(confined::locate)
            .collect();
        let own: Vec<_> = open
            .iter()
            .filter_map(|open| open.root.as_deref())
            .chain(&roots)
            .map(AsFd::as_fd)
            .collect();
        debug_file::find(
            binary,
            &backing.path_bytes,
            &own,
            host.as_ref().map(AsFd::as_fd).as_slice(),
        )
        .or_else(|| {
            let id = binary.build_id.as_ref()?;
            Binary::of_build(self.settings.debug_server.as_ref()?(id)?, id)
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
            let elf = Elf::read(binary, || self.debug_file(backing, binary), room);
            let bytes = elf.bytes();
            Ok((elf, bytes))
        };
        self.table(backing, read).ok()
    }

    fn lines(&self, backing: &Backing) -> Result<Arc<Lines>, Missing> {
        self.table(backing, |binary, room| match Lines::read(binary, room) {
            Err(Missing::Absent) => {
                Lines::read(&self.debug_file(backing, binary).ok_or(Missing::Absent)?, room)
            }
            read => read,
        })
    }

    /// Without `lines`, no DWARF is read.
    pub fn user_code(&self, region: &Region, address: Address, lines: bool) -> CodeName {
        let (backing, offset) = (&region.backing, region.offset_of(address));
        let mut name = CodeName {
            dso: backing.path().into_owned(),
            build_id: self.build_id(backing),
            offset: offset.0,
            ..CodeName::default()
        };
        let Some(elf) = self.elf(backing) else { return name };
        (name.layout, name.is_incomplete) = (elf.layout(), elf.is_incomplete);
        let Some(address) = elf.link_address(offset) else { return name };
        if let Some(function) = elf.go.as_ref().and_then(|go| go.function_at(address)) {
            name.calls.push(Call { function: None, source: function.line() });
        } else if lines {
            let lines = self.lines(backing);
            name.is_incomplete |= matches!(lines, Err(Missing::TooLarge));
            name.calls = lines.map(|lines| lines.calls_at(address)).unwrap_or_default();
        }
        let outer = name.calls.pop().unwrap_or_default();
        let function = elf
            .function_at(address)
            .map(demangle)
            .filter(|name| !name.is_empty())
            .or(outer.function);
        name.calls.push(Call { function, ..outer });
        name
    }

    pub fn step(&self, region: &Region, address: Address) -> Step {
        let (backing, offset, by_frame_pointer) = (
            &region.backing,
            region.offset_of(address),
            Step::FramePointer { ends_at_null: false },
        );
        let Some((elf, address)) = self
            .elf(backing)
            .and_then(|elf| elf.link_address(offset).map(|address| (elf, address)))
        else {
            return if backing.may_hold_jit() { by_frame_pointer } else { Step::Unknown };
        };
        match elf.go.as_ref().and_then(|go| go.function_at(address)) {
            Some(function) if GO_ENTRIES.contains(&function.name()) => return Step::Entry,
            Some(function) if function.name().starts_with(b"runtime.sigreturn") => {
                return Step::SignalReturn;
            }
            Some(function) if function.has_frame() => {
                return Step::FramePointer { ends_at_null: true };
            }
            Some(_) => return Step::Frameless,
            None => {}
        }
        let Ok(tables) = self.table(backing, |binary, room| {
            UnwindTables::read(binary, || self.debug_file(backing, binary), room)
        }) else {
            return Step::Unknown;
        };
        // A return address is looked up one byte early.
        let is_signal_return = || {
            self.binary(backing).and_then(|binary| binary.source.read(offset.0, 9)).is_some_and(
                |code| {
                    SIGNAL_RETURNS
                        .iter()
                        .any(|known| code.starts_with(known) || code.ends_with(known))
                },
            )
        };
        match tables.rules_at(address) {
            Some(rules) if rules.registers.contains(&(rules.return_address, Recovery::Lost)) => {
                Step::Entry
            }
            Some(rules) if !(rules.is_signal_frame && backing.is_our_vdso()) => {
                Step::Rules(Arc::new(rules))
            }
            _ if is_signal_return() => Step::SignalReturn,
            _ if elf.is_entry(address) => Step::Entry,
            _ if elf.function_at(address).is_some_and(|name| name.ends_with(b"@plt")) => {
                Step::Frameless
            }
            _ => by_frame_pointer,
        }
    }

    /// For a global or static variable at `address`: where its file's code is, its name, and how
    /// far into it that address is.
    pub fn variable(
        &self,
        space: &AddressSpace,
        address: Address,
        time: Timestamp,
    ) -> Option<(Address, String, u64)> {
        space.files_around(address, time).into_iter().flatten().find_map(|region| {
            let elf = self.elf(&region.backing)?;
            elf.object_at(region.offset_of(address))
                .map(|(name, inside)| (region.start, demangle(name), inside))
        })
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
    let pid = Pid(std::process::id());
    let regions = procfs::regions(pid, Tid::leader_of(pid), Layer::Code)?;
    let vdso = regions.iter().find(|region| region.backing.is_our_vdso())?;
    let mut image = vec![0; (vdso.end.0 - vdso.start.0) as usize];
    File::open("/proc/self/mem").ok()?.read_exact_at(&mut image, vdso.start.0).ok()?;
    Some(image)
}
