//! Finds the files that processes have mapped, and gets their tables into the symbol store.
//!
//! Every read runs on the I/O pool. A session's [`Lookup`] waits for that briefly, and otherwise says
//! that the answer is late.

mod copies;
mod debuginfod;
mod early;
mod file_times;
mod holds;
mod jit;
mod jvm;
mod kernel;
mod layers;
mod live;
mod lookup;
mod open;
mod past;
mod recorded;
mod review;
mod runtimes;

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use cgperf_kernel::Host;
use cgperf_symbols::{DebugServer, Scope, Store};
use parking_lot::Mutex;

use debuginfod::Debuginfod;
pub use early::{EarlyOpener, IsProfiled};
pub use holds::{Holds, Reader};
use jit::JitAllowance;
pub use kernel::RunningKernel;
use layers::LayerKeys;
use live::GoneFiles;
pub use lookup::Lookup;
pub use past::PastLookup;
pub use recorded::{FromThisHost, KERNEL_PATH, RecordedFiles};

use crate::budget::{Budget, Priority, Share, Use};
use crate::config::Config;

const TIDY_INTERVAL: Duration = Duration::from_secs(2);

pub struct Loader {
    pub holds: Arc<Holds>,
    pub kernel: RunningKernel,
    store: Store,
    debuginfod: Option<Arc<Debuginfod>>,
    jit_allowance: Arc<JitAllowance>,
    gone: GoneFiles,
    layer_keys: LayerKeys,
    attach_to_jvms: bool,
    has_own_pid_namespace: bool,
    /// Tables are kept for as long as there is one.
    lookups: AtomicUsize,
    budget: Arc<Budget>,
    memory: Mutex<Share>,
}

impl Loader {
    pub fn start(config: &Config, host: &Host, budget: &Arc<Budget>) -> io::Result<Arc<Self>> {
        let debuginfod = Debuginfod::new(config);
        let server = debuginfod.clone().map(|it| it as Arc<dyn DebugServer>);
        let memory = budget.limits().cap(Use::Symbols);
        let jit_allowance = Arc::new(JitAllowance::new(memory / 4));
        let runtimes = runtimes::Runtimes::new(jit_allowance.clone());
        let loader = Arc::new(Self {
            holds: Arc::new(Holds::new((host.max_descriptors / 4).min(8192) as usize, runtimes)),
            kernel: RunningKernel::new(),
            store: Store::new(memory / 4 * 3, server),
            debuginfod,
            jit_allowance,
            gone: GoneFiles::default(),
            layer_keys: LayerKeys::default(),
            attach_to_jvms: config.attach_to_jvms,
            has_own_pid_namespace: host.has_own_pid_namespace,
            lookups: AtomicUsize::new(0),
            budget: budget.clone(),
            memory: Mutex::new(budget.share(Use::Symbols, Priority::Declared)),
        });
        let (weak, holds) = (Arc::downgrade(&loader), loader.holds.clone());
        std::thread::Builder::new()
            .name("cgperf-files".into())
            .spawn(move || keep_house(&weak, &holds))?;
        Ok(loader)
    }

    /// Also brings its share of the budget up to date.
    pub fn bytes(&self) -> usize {
        let bytes = self.store.bytes() + self.jit_allowance.used() + self.kernel.bytes();
        self.memory.lock().set(bytes);
        bytes
    }

    fn tidy(&self) {
        self.gone.clear();
        if self.lookups.load(Ordering::Relaxed) == 0 && self.store.bytes() == 0 {
            return;
        }
        // When memory is short, symbols give way down to half of what they may have.
        let most = self.budget.limits().cap(Use::Symbols) / 4 * 3;
        self.bytes();
        let available = self.store.bytes() + self.memory.lock().room();
        self.store.tidy(available.clamp(most / 2, most));
        self.layer_keys.forget_unused();
        self.kernel.notice_module_changes();
        self.bytes();
    }

    fn forget_all(&self) {
        self.store.forget(Scope::Live);
        self.layer_keys.clear();
        self.kernel.forget();
        self.bytes();
    }
}

fn keep_house(loader: &Weak<Loader>, holds: &Arc<Holds>) {
    while let Some(()) = loader.upgrade().map(|loader| loader.tidy()) {
        holds.review_all();
        let next_tidy = Instant::now() + TIDY_INTERVAL;
        while holds.wait_for_work(next_tidy) {
            holds.sweep();
        }
    }
}
