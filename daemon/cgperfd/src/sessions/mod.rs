//! Every session of the daemon, by name. A start goes through `start`, `target`, `admission` and `open`.

mod admission;
mod budget;
mod declared;
mod import;
mod open;
mod reopen;
mod saved;
mod start;
mod target;
mod upkeep;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use cgperf_history::Store;
use cgperf_kernel::Host;
use cgperf_record::spelling::suggest;
use parking_lot::{Mutex, RwLock};
use tokio::sync::Semaphore;
use tokio::task::{AbortHandle, spawn_blocking};

pub use admission::Footprint;
use open::Machinery;
use saved::Roster;
pub use start::StartRequest;
use target::bind_filter;
pub use upkeep::Upkeep;

use crate::auth::Caller;
use crate::config::Config;
use crate::discovery::Catalog;
use crate::error::{Cause, Error};
use crate::plan;
use crate::session::{SampleStream, Session};
use crate::sinks::recording::Disk;
use crate::source::Bpf;

/// Each may take a CPU, and as much memory as a session.
const QUERIES_AT_ONCE: usize = 4;

struct Entry {
    session: Arc<Session>,
    driver: AbortHandle,
}

pub struct Registry {
    config: RwLock<Arc<Config>>,
    pub host: Host,
    pub instance: String,
    pub bpf: Bpf,
    pub disk: Arc<Disk>,
    pub catalog: Arc<Catalog>,
    pub history: Arc<Store>,
    pub queries: Arc<Semaphore>,
    /// Files of the history that a query could not read to their end.
    pub damaged_reads: AtomicU64,
    /// Each open stream holds a clone.
    streams: Arc<()>,
    roster: Mutex<Roster>,
    /// Sessions in the config that this host goes without, and why.
    pub forgone: Mutex<BTreeMap<String, String>>,
    /// Also makes starts take turns, so that a name and the limits are checked once.
    machinery: Mutex<Machinery>,
    tracker: Mutex<Weak<crate::tracker::Tracker>>,
    sessions: Mutex<BTreeMap<String, Entry>>,
    names_made: AtomicU64,
    is_closing: AtomicBool,
}

/// Does a session's rounds, and removes it when it expires.
async fn drive(session: Arc<Session>, registry: Weak<Registry>) {
    let mut wait = Some(Duration::ZERO);
    while let Some(time) = wait {
        let is_woken = tokio::time::timeout(time, session.wake.notified()).await.is_ok();
        let (ticked, aborted) = (session.clone(), session.clone());
        wait = match spawn_blocking(move || ticked.tick(is_woken)).await {
            Ok(wait) => wait,
            Err(_) => spawn_blocking(move || aborted.abort()).await.ok().and(None),
        };
    }
    tokio::time::sleep(session.config.limits.expiry).await;
    if let Some(registry) = registry.upgrade() {
        spawn_blocking(move || registry.remove(session));
    }
}

impl Registry {
    pub fn new(config: Config, host: Host) -> Arc<Self> {
        let (bpf, machinery, sessions, names_made, is_closing) = Default::default();
        let (streams, roster, forgone, damaged_reads) = Default::default();
        let catalog = Arc::<Catalog>::default();
        catalog.configure(&config.discovery);
        Arc::new(Self {
            disk: Arc::new(Disk::new(&config.state_dir)),
            history: Arc::new(Store::open(
                &config.state_dir.join("history"),
                config.history.retention(),
            )),
            queries: Arc::new(Semaphore::new(QUERIES_AT_ONCE)),
            config: RwLock::new(Arc::new(config)),
            instance: format!("{:016x}", fastrand::u64(..)),
            catalog,
            streams,
            roster,
            forgone,
            damaged_reads,
            host,
            bpf,
            machinery,
            tracker: Mutex::default(),
            sessions,
            names_made,
            is_closing,
        })
    }

    pub fn config(&self) -> Arc<Config> {
        self.config.read().clone()
    }

    pub fn all(&self) -> Vec<Arc<Session>> {
        self.sessions.lock().values().map(|entry| entry.session.clone()).collect()
    }

    pub fn find(&self, name: &str) -> Option<Arc<Session>> {
        self.sessions.lock().get(name.trim()).map(|entry| entry.session.clone())
    }

    pub fn visible_to(&self, caller: &Caller) -> Vec<Arc<Session>> {
        self.all()
            .into_iter()
            .filter(|session| caller.check_session(&session.published().session).is_ok())
            .collect()
    }

    pub fn no_such_session(&self, caller: &Caller, name: &str) -> Error {
        let name = &name.trim()[..name.trim().floor_char_boundary(100)];
        let names: Vec<_> =
            self.visible_to(caller).iter().map(|session| session.name.clone()).collect();
        let label = if name.contains('.') { "unit" } else { "service_name" };
        let remedy = match self.forgone.lock().get(name) {
            Some(why) => format!("the config declares it, but {why}"),
            None if self.config().sessions.contains_key(name) => {
                "the config declares it, and the daemon's log says what it waits for".into()
            }
            None => suggest(
                name,
                &names,
                &format!(
                    "`perfctl list` shows those that exist, and a service is written {label}={name}"
                ),
            ),
        };
        Cause::NotFound.at("name", format!("there is no session `{name}`; {remedy}"))
    }

    pub fn get(&self, caller: &Caller, name: &str) -> Result<Arc<Session>, Error> {
        let session = self.find(name).ok_or_else(|| self.no_such_session(caller, name))?;
        caller.check_session(&session.published().session).map(|()| session)
    }

    pub fn symbol_bytes(&self) -> usize {
        let tracker = self.tracker.lock().upgrade();
        tracker.map_or(0, |tracker| tracker.symbolizer.cached_bytes())
    }

    /// A name for one more session: `wanted`, or if that is empty a new one.
    pub fn free_name(&self, wanted: &str) -> Result<String, Error> {
        let (wanted, sessions, most) =
            (wanted.trim(), self.sessions.lock(), self.config().limits.sessions);
        if self.is_closing.load(Ordering::Relaxed) {
            return Err(Cause::ShuttingDown
                .at("", "the daemon is shutting down; try again once it has restarted"));
        }
        if sessions.contains_key(wanted) {
            let message = format!(
                "there is already a session `{wanted}`, with another spec; choose another name, or `perfctl rm {wanted}`"
            );
            return Err(Cause::Exists.at("name", message));
        }
        if sessions.len() >= most {
            return Err(Cause::Limit.at("", format!("the daemon has {most} sessions; remove one with `perfctl rm`, or raise limits.sessions")));
        }
        if !wanted.is_empty() {
            return plan::check_name(wanted).map(|()| wanted.to_owned());
        }
        let stored = self.history.contents();
        let mut names = std::iter::repeat_with(|| {
            format!("session-{}", self.names_made.fetch_add(1, Ordering::Relaxed) + 1)
        });
        Ok(names
            .find(|name| !sessions.contains_key(name) && !stored.contains_key(name))
            .unwrap_or_default())
    }

    fn add(self: &Arc<Self>, session: &Arc<Session>) {
        let mut sessions = self.sessions.lock();
        let driver = tokio::spawn(drive(session.clone(), Arc::downgrade(self))).abort_handle();
        sessions.insert(session.name.clone(), Entry { session: session.clone(), driver });
    }

    pub fn remove(&self, session: Arc<Session>) {
        session.stop("it was removed");
        let mut sessions = self.sessions.lock();
        if sessions.get(&session.name).is_some_and(|entry| Arc::ptr_eq(&entry.session, &session)) {
            sessions.remove(&session.name).inspect(|entry| entry.driver.abort());
        }
        drop((sessions, session));
        self.save_roster();
        cgperf_kernel::release_free_memory();
    }

    pub fn stream(&self, caller: &Caller, name: &str, filter: &str) -> Result<SampleStream, Error> {
        let session = self.get(caller, name)?;
        caller.check_filter(filter, "filter")?;
        session.stream(bind_filter(filter, "filter", session.published().is_running())?)
    }

    /// Refuses new sessions, and drains and stops the others.
    pub fn close(&self) {
        self.is_closing.store(true, Ordering::Relaxed);
        drop(self.machinery.lock());
        self.close_roster();
        self.all().iter().for_each(|session| drop(session.stop("the daemon is shutting down")));
    }

    pub fn is_closing(&self) -> bool {
        self.is_closing.load(Ordering::Relaxed)
    }
}
