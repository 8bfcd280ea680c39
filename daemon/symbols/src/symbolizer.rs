//! Names for addresses, from symbol tables kept within a byte budget.

use std::fs::File;
use std::io::BufReader;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use cgperf_record::{Address, BuildId, LinkLayout, Pid, SourceLine, Tid, Timestamp};
use hashbrown::HashMap;
use parking_lot::Mutex;

use crate::demangle::demangle;
use crate::elf::{Elf, running_kernel_build_id};
use crate::files::{OpenFile, OpenFiles};
use crate::kallsyms::KernelSymbols;
use crate::{
    AddressSpace, Backing, FileIdentity, KERNEL_PATH, Layer, RecordedFiles, Region, procfs,
};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CodeName {
    pub dso: String,
    pub build_id: Option<BuildId>,
    pub layout: Option<LinkLayout>,
    /// In the file; or in the kernel's text, the module or the anonymous mapping.
    pub offset: u64,
    pub function: Option<String>,
    pub source: Option<SourceLine>,
}

/// Equal for mappings whose offsets have the same names.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum CodeIdentity {
    File(FileIdentity),
    Build(BuildId),
}

/// Filled outside the cache's lock, so that one large file delays only those who need it.
type Slot = Arc<OnceLock<Option<Arc<Elf>>>>;

#[derive(Debug)]
pub struct Symbolizer {
    files: OpenFiles,
    /// Set for a recording, whose files are not found through /proc.
    recorded: Option<Arc<RecordedFiles>>,
    kernel_build_id: Option<BuildId>,
    tables: Mutex<HashMap<CodeIdentity, (Slot, Instant)>>,
    table_budget: usize,
    vdso: OnceLock<Option<Arc<Elf>>>,
    kernel: Mutex<Option<Arc<KernelSymbols>>>,
    modules: Mutex<String>,
}

impl Symbolizer {
    pub fn new(table_budget: usize, open_file_limit: usize) -> Self {
        Self {
            files: OpenFiles::new(open_file_limit),
            recorded: None,
            kernel_build_id: running_kernel_build_id(),
            tables: Mutex::default(),
            table_budget,
            vdso: OnceLock::new(),
            kernel: Mutex::default(),
            modules: Mutex::new(loaded_modules()),
        }
    }

    pub fn of_recording(table_budget: usize, files: Arc<RecordedFiles>) -> Self {
        Self { recorded: Some(files), ..Self::new(table_budget, 0) }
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
        match &self.recorded {
            Some(recorded) => (self.recorded_build_id(backing).map(CodeIdentity::Build))
                .or_else(|| Some(CodeIdentity::File(recorded.kept(backing.inode?)?.identity))),
            None => self.files.open(backing).map(|file| CodeIdentity::File(file.identity)),
        }
    }

    fn recorded_build_id(&self, backing: &Backing) -> Option<BuildId> {
        let recorded = self.recorded.as_ref()?;
        backing.build_id.clone().or_else(|| recorded.build_id(&backing.path_bytes))
    }

    pub fn build_id(&self, backing: &Backing) -> Option<BuildId> {
        self.elf(backing)
            .and_then(|elf| elf.build_id.clone())
            .or_else(|| self.recorded_build_id(backing))
    }

    pub fn user_code(&self, region: &Region, address: Address) -> CodeName {
        let (elf, offset) = (self.elf(&region.backing), region.offset_of(address));
        let elf = elf.as_deref();
        CodeName {
            dso: region.backing.path().into_owned(),
            build_id: self.build_id(&region.backing),
            layout: elf.and_then(Elf::layout),
            offset: offset.0,
            function: elf
                .and_then(|elf| elf.function_at(offset).map(demangle))
                .filter(|name| !name.is_empty()),
            source: elf.and_then(|elf| elf.line_at(offset)),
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

    fn running_kernel(&self) -> Arc<KernelSymbols> {
        let read = || match File::open("/proc/kallsyms") {
            Ok(file) => KernelSymbols::read(
                BufReader::with_capacity(1 << 16, file),
                &self.modules.lock().clone(),
            ),
            Err(_) => KernelSymbols::default(),
        };
        self.kernel.lock().get_or_insert_with(|| Arc::new(read())).clone()
    }

    /// The running kernel's text and modules, each with its name.
    pub fn kernel_parts(&self) -> Vec<(Range<u64>, String)> {
        self.running_kernel().parts.clone()
    }

    pub fn kernel_build_id(&self) -> Option<&BuildId> {
        self.kernel_build_id.as_ref()
    }

    pub fn kernel_code(&self, address: Address) -> CodeName {
        let running = |address| {
            let kernel = self.running_kernel();
            let (dso, offset, function) = kernel.name(address);
            CodeName {
                dso: dso.to_owned(),
                offset,
                function: function.map(demangle),
                ..CodeName::default()
            }
        };
        let Some(recorded) = self.recorded.as_ref().filter(|recorded| !recorded.of_this_boot)
        else {
            return running(address);
        };
        let Some(part) = recorded.kernel_part(address) else {
            return CodeName { dso: "[kernel]".into(), offset: address.0, ..CodeName::default() };
        };
        // The running kernel's names fit a recording of the same build, wherever that was loaded.
        let moved = part.reference.and_then(|(symbol, was)| {
            let id = recorded.build_id(KERNEL_PATH.as_bytes())?;
            self.kernel_build_id.as_ref().filter(|running| running.matches(&id))?;
            let is = self.running_kernel().reference(&symbol)?;
            Some(running(Address(address.0.wrapping_sub(was.0).wrapping_add(is))))
        });
        moved.filter(|name| name.dso == part.name).unwrap_or_else(|| CodeName {
            dso: part.name,
            offset: address.0 - part.addresses.start,
            ..CodeName::default()
        })
    }

    /// Returns whether a module has come or gone, which outdates names given for kernel addresses.
    pub fn notice_module_changes(&self) -> bool {
        let now = loaded_modules();
        let changed = std::mem::replace(&mut *self.modules.lock(), now.clone()) != now;
        if changed {
            *self.kernel.lock() = None;
        }
        changed
    }

    fn elf(&self, backing: &Backing) -> Option<Arc<Elf>> {
        if backing.is_our_vdso() {
            let vdso = self.vdso.get_or_init(read_vdso).clone();
            let recorded_here = |vdso: &Arc<Elf>| {
                let ids = vdso.build_id.as_ref().zip(self.recorded_build_id(backing));
                ids.is_some_and(|(ours, theirs)| ours.matches(&theirs))
            };
            return vdso.filter(|vdso| self.recorded.is_none() || recorded_here(vdso));
        }
        let identity = self.identity(backing)?;
        let slot = {
            let mut tables = self.tables.lock();
            let (slot, used) =
                tables.entry(identity.clone()).or_insert_with(|| (Slot::default(), Instant::now()));
            *used = Instant::now();
            slot.clone()
        };
        let loaded = slot.get().is_some();
        let read = || match (&self.recorded, &identity) {
            (Some(recorded), CodeIdentity::Build(id)) => {
                recorded.find(&backing.path_bytes, id).map(Arc::new)
            }
            (Some(recorded), CodeIdentity::File(_)) => read_elf(&*recorded.kept(backing.inode?)?),
            (None, _) => read_elf(self.files.open(backing)?),
        };
        let elf = slot.get_or_init(read).clone();
        if !loaded {
            self.keep_to_budget();
        }
        elf
    }

    /// The newest table stays even if it alone is over the budget.
    fn keep_to_budget(&self) {
        const ENTRY_BYTES: usize = 512;
        let mut tables = self.tables.lock();
        let size = |slot: &Slot| {
            ENTRY_BYTES + slot.get().and_then(Option::as_ref).map_or(0, |elf| elf.bytes())
        };
        let mut by_use: Vec<_> = tables
            .iter()
            .map(|(identity, (slot, used))| (*used, identity.clone(), size(slot)))
            .collect();
        by_use.sort_by_key(|(used, ..)| std::cmp::Reverse(*used));
        let mut total = 0;
        for (newer, (_, identity, size)) in by_use.into_iter().enumerate() {
            total += size;
            if newer > 0 && total > self.table_budget {
                tables.remove(&identity);
            }
        }
    }
}

fn read_elf(open: &OpenFile) -> Option<Arc<Elf>> {
    let elf = Elf::read(&object::ReadCache::new(&open.file), None)?;
    // Names from a file rewritten since it was mapped would be another program's.
    open.is_unchanged().then(|| Arc::new(elf))
}

fn read_vdso() -> Option<Arc<Elf>> {
    let pid = Pid(std::process::id());
    let regions = procfs::regions(pid, Tid::leader_of(pid), Layer::Code)?;
    let vdso = regions.iter().find(|region| region.backing.is_our_vdso())?;
    let mut image = vec![0; (vdso.end.0 - vdso.start.0) as usize];
    File::open("/proc/self/mem").ok()?.read_exact_at(&mut image, vdso.start.0).ok()?;
    Elf::read(&image[..], None).map(Arc::new)
}

/// /proc/modules without the use counts, which change all the time.
fn loaded_modules() -> String {
    let text = std::fs::read_to_string("/proc/modules").unwrap_or_default();
    let steady = |line: &str| {
        let fields = line
            .split(' ')
            .enumerate()
            .map(|(index, field)| if (2..5).contains(&index) { "-" } else { field });
        fields.collect::<Vec<_>>().join(" ") + "\n"
    };
    text.lines().map(steady).collect()
}
