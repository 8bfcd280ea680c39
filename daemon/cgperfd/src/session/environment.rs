//! What all sessions work with.

use std::io;
use std::sync::Arc;

use cgperf_history::Store;
use cgperf_kernel::Host;
use cgperf_kernel::cgroup::Hierarchy;
use parking_lot::RwLock;

use crate::budget::{Budget, MemoryLimits};
use crate::config::Config;
use crate::discovery::Catalog;
use crate::disk::Disk;
use crate::loader::Loader;

pub struct Environment {
    pub host: Host,
    pub catalog: Arc<Catalog>,
    pub history: Arc<Store>,
    pub disk: Arc<Disk>,
    pub budget: Arc<Budget>,
    pub loader: Arc<Loader>,
    config: RwLock<Arc<Config>>,
}

fn memory_limits(config: &Config) -> MemoryLimits {
    MemoryLimits::of(config, Hierarchy::find().ok().and_then(|all| all.own_memory_limit()))
}

impl Environment {
    pub fn new(config: Config, host: Host) -> io::Result<Arc<Self>> {
        let catalog = Arc::<Catalog>::default();
        catalog.configure(&config.discovery);
        let budget = Budget::new(memory_limits(&config));
        Ok(Arc::new(Self {
            loader: Loader::start(&config, &host, &budget)?,
            history: Arc::new(Store::open(
                &config.state_dir.join("history"),
                config.history.retention(),
            )),
            disk: Arc::new(Disk::new(&config.state_dir)),
            config: RwLock::new(Arc::new(config)),
            host,
            catalog,
            budget,
        }))
    }

    pub fn config(&self) -> Arc<Config> {
        self.config.read().clone()
    }

    /// Returns the one that it had.
    pub fn reconfigure(&self, config: Config) -> Arc<Config> {
        self.catalog.configure(&config.discovery);
        *self.history.retention.lock() = config.history.retention();
        self.budget.set_limits(memory_limits(&config));
        std::mem::replace(&mut *self.config.write(), Arc::new(config))
    }

    /// The limit on the daemon's cgroup can change while it runs.
    pub fn review_memory_limit(&self) {
        if let Ok(all) = Hierarchy::find() {
            self.budget.set_limits(MemoryLimits::of(&self.config(), all.own_memory_limit()));
        }
    }
}
