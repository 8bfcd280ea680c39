//! Names for the addresses of the running kernel.

use std::fs::File;
use std::io::{self, BufReader};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use cgperf_record::{Address, BuildId};
use cgperf_symbols::{
    Answer, Call, CodeName, FileError, KernelSymbols, Shortfall, build_id_in_notes, demangle,
};
use parking_lot::Mutex;

pub struct RunningKernel {
    pub build_id: Option<BuildId>,
    /// Read when first needed, with the list of modules that they go with.
    symbols: Mutex<Option<(Arc<KernelSymbols>, String)>>,
    bytes: AtomicUsize,
    version: AtomicU64,
}

/// /proc/modules without the use counts, which change all the time.
fn loaded_modules() -> io::Result<String> {
    let text = match std::fs::read_to_string("/proc/modules") {
        Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
        text => text?,
    };
    let steady = |line: &str| {
        let fields = line.split(' ').enumerate();
        let fields = fields.map(|(index, field)| if (2..5).contains(&index) { "-" } else { field });
        fields.collect::<Vec<_>>().join(" ") + "\n"
    };
    Ok(text.lines().map(steady).collect())
}

impl RunningKernel {
    pub fn new() -> Self {
        Self {
            build_id: std::fs::read("/sys/kernel/notes")
                .ok()
                .and_then(|notes| build_id_in_notes(&notes)),
            symbols: Mutex::default(),
            bytes: AtomicUsize::new(0),
            version: AtomicU64::new(0),
        }
    }

    /// It fails only for a reason that will pass.
    pub fn symbols(&self) -> Result<Arc<KernelSymbols>, Shortfall> {
        let mut known = self.symbols.lock();
        if let Some((symbols, _)) = &*known {
            return Ok(symbols.clone());
        }
        let modules = loaded_modules().unwrap_or_default();
        let symbols = Arc::new(match File::open("/proc/kallsyms").map_err(FileError::from) {
            Ok(file) => KernelSymbols::read(BufReader::with_capacity(1 << 16, file), &modules),
            Err(FileError::Absent) => KernelSymbols::default(),
            Err(FileError::Passing) => return Err(Shortfall::Failing),
        });
        self.bytes.store(symbols.bytes(), Relaxed);
        *known = Some((symbols.clone(), modules));
        Ok(symbols)
    }

    pub fn name(&self, address: Address) -> Answer<CodeName> {
        let symbols = self.symbols();
        let none = KernelSymbols::default();
        let (dso, offset, function) = symbols.as_deref().unwrap_or(&none).name(address);
        let calls = vec![Call { function: function.as_deref().map(demangle), source: None }];
        let name = CodeName { dso: dso.to_owned(), offset, calls, ..CodeName::default() };
        Answer { value: name, shortfall: symbols.err() }
    }

    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    /// Changes when names that were given for kernel addresses are outdated.
    pub fn version(&self) -> u64 {
        self.version.load(Relaxed)
    }

    pub fn forget(&self) {
        *self.symbols.lock() = None;
        self.bytes.store(0, Relaxed);
        self.version.fetch_add(1, Relaxed);
    }

    pub fn notice_module_changes(&self) {
        let Ok(now) = loaded_modules() else { return };
        // Whoever has the lock is reading them anew.
        let is_outdated = self
            .symbols
            .try_lock()
            .is_some_and(|known| known.as_ref().is_some_and(|(_, modules)| *modules != now));
        if is_outdated {
            self.forget();
        }
    }
}
