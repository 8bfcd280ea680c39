//! Names for addresses, from symbol tables kept within a byte budget.

use std::fs::File;
use std::io::BufReader;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use cgperf_record::{Address, Pid, Tid, Timestamp};
use hashbrown::HashMap;
use parking_lot::Mutex;

use crate::demangle::demangle;
use crate::elf::Elf;
use crate::files::{OpenFile, OpenFiles};
use crate::kallsyms::KernelSymbols;
use crate::{AddressSpace, Backing, FileIdentity, Layer, Region, procfs};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CodeName {
    pub dso: String,
    pub build_id: Option<Arc<str>>,
    /// In the file; or in the kernel's text, the module or the anonymous mapping.
    pub offset: u64,
    pub function: Option<String>,
}

/// Filled outside the cache's lock, so that one large file delays only those who need it.
type Slot = Arc<OnceLock<Option<Arc<Elf>>>>;

#[derive(Debug)]
pub struct Symbolizer {
    files: OpenFiles,
    tables: Mutex<HashMap<FileIdentity, (Slot, Instant)>>,
    table_budget: usize,
    vdso: OnceLock<Option<Arc<Elf>>>,
    kernel: Mutex<Option<Arc<KernelSymbols>>>,
    modules: Mutex<String>,
}

impl Symbolizer {
    pub fn new(table_budget: usize, open_file_limit: usize) -> Self {
        Self {
            files: OpenFiles::new(open_file_limit),
            tables: Mutex::default(),
            table_budget,
            vdso: OnceLock::new(),
            kernel: Mutex::default(),
            modules: Mutex::new(loaded_modules()),
        }
    }

    pub fn open_early(&self, backing: &Backing) {
        self.files.open_early(backing);
    }

    /// `None` for anonymous memory, and for a file that could not be opened.
    pub fn identity(&self, backing: &Backing) -> Option<FileIdentity> {
        self.files.open(backing).map(|file| file.identity)
    }

    pub fn user_code(&self, region: &Region, address: Address) -> CodeName {
        let (elf, offset) = (self.elf(&region.backing), region.offset_of(address));
        CodeName {
            dso: region.backing.path().into_owned(),
            build_id: elf.as_ref().and_then(|elf| elf.build_id.clone()),
            offset: offset.0,
            function: elf
                .and_then(|elf| elf.function_at(offset).map(demangle))
                .filter(|name| !name.is_empty()),
        }
    }

    /// The global or static variable at `address`, and how far into it that is.
    pub fn variable(
        &self,
        space: &AddressSpace,
        address: Address,
        time: Timestamp,
    ) -> Option<(String, u64)> {
        space.files_around(address, time).into_iter().flatten().find_map(|region| {
            let elf = self.elf(&region.backing)?;
            elf.object_at(region.offset_of(address)).map(|(name, inside)| (demangle(name), inside))
        })
    }

    pub fn kernel_code(&self, address: Address) -> CodeName {
        let read = || match File::open("/proc/kallsyms") {
            Ok(file) => KernelSymbols::read(
                BufReader::with_capacity(1 << 16, file),
                &self.modules.lock().clone(),
            ),
            Err(_) => KernelSymbols::default(),
        };
        let kernel = self.kernel.lock().get_or_insert_with(|| Arc::new(read())).clone();
        let (dso, offset, function) = kernel.name(address);
        CodeName { dso: dso.to_owned(), build_id: None, offset, function: function.map(demangle) }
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
            return self.vdso.get_or_init(read_vdso).clone();
        }
        let file = self.files.open(backing)?;
        let slot = {
            let mut tables = self.tables.lock();
            let (slot, used) =
                tables.entry(file.identity).or_insert_with(|| (Slot::default(), Instant::now()));
            *used = Instant::now();
            slot.clone()
        };
        let loaded = slot.get().is_some();
        let elf = slot.get_or_init(|| read_elf(file)).clone();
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
        let mut by_use: Vec<_> =
            tables.iter().map(|(identity, (slot, used))| (*used, *identity, size(slot))).collect();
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
    let elf = Elf::read(&object::ReadCache::new(&open.file))?;
    // Names from a file rewritten since it was mapped would be another program's.
    open.is_unchanged().then(|| Arc::new(elf))
}

fn read_vdso() -> Option<Arc<Elf>> {
    let pid = Pid(std::process::id());
    let regions = procfs::regions(pid, Tid::leader_of(pid), Layer::Code)?;
    let vdso = regions.iter().find(|region| region.backing.is_our_vdso())?;
    let mut image = vec![0; (vdso.end.0 - vdso.start.0) as usize];
    File::open("/proc/self/mem").ok()?.read_exact_at(&mut image, vdso.start.0).ok()?;
    Elf::read(&image[..]).map(Arc::new)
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
