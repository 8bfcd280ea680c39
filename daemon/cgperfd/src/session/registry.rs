//! Every session of the daemon, by name.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use cgperf_kernel::Host;
use cgperf_proto::{self as api, Attach, FilterPlace, State};
use cgperf_record::spelling::suggest;
use parking_lot::Mutex;
use tokio::task::{AbortHandle, spawn_blocking};

use super::outlets::Outlets;
use super::start::{Machinery, bind_filter};
use super::{SampleStream, Session, Work};
use crate::config::Config;
use crate::plan::{self, Load};
use crate::recording::{Disk, Import};
use crate::refusal::{Cause, Refusal};
use crate::source::Bpf;

struct Entry {
    session: Arc<Session>,
    driver: AbortHandle,
}

pub struct Registry {
    pub config: Arc<Config>,
    pub host: Host,
    pub bpf: Bpf,
    pub disk: Arc<Disk>,
    /// Also makes starts take turns, so that a name and the limits are checked once.
    pub(super) machinery: Mutex<Machinery>,
    pub(super) tracker: Mutex<Weak<crate::tracker::Tracker>>,
    sessions: Mutex<BTreeMap<String, Entry>>,
    names_made: AtomicU64,
    is_closing: AtomicBool,
}

/// Does a session's rounds, and removes it when it expires.
async fn drive(session: Arc<Session>, registry: Weak<Registry>) {
    let mut wait = Some(Duration::ZERO);
    while let Some(time) = wait {
        let _ = tokio::time::timeout(time, session.wake.notified()).await;
        let (ticked, aborted) = (session.clone(), session.clone());
        wait = match spawn_blocking(move || ticked.tick()).await {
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
        Arc::new(Self {
            disk: Arc::new(Disk::new(&config.state_dir)),
            config: Arc::new(config),
            host,
            bpf,
            machinery,
            tracker: Mutex::default(),
            sessions,
            names_made,
            is_closing,
        })
    }

    pub fn all(&self) -> Vec<Arc<Session>> {
        self.sessions.lock().values().map(|entry| entry.session.clone()).collect()
    }

    pub fn get(&self, name: &str) -> Result<Arc<Session>, Refusal> {
        let (name, sessions) = (name.trim(), self.sessions.lock());
        sessions.get(name).map(|entry| entry.session.clone()).ok_or_else(|| {
            let name = &name[..name.floor_char_boundary(100)];
            let remedy = suggest(name, sessions.keys(), "`perfctl list` shows those that exist");
            Cause::NotFound.at("name", format!("there is no session `{name}`; {remedy}"))
        })
    }

    pub(super) fn load(&self) -> Load {
        let published: Vec<_> = self.all().iter().map(|session| session.published()).collect();
        let by_source: BTreeMap<_, _> = published
            .iter()
            .filter_map(|it| it.rings)
            .map(|(bytes, source)| (source, bytes))
            .collect();
        let own_events =
            published.iter().filter(|it| it.is_running() && it.session.attach() == Attach::Cgroup);
        Load { cgroup_sessions: own_events.count(), locked_bytes: by_source.values().sum() }
    }

    pub fn symbol_bytes(&self) -> usize {
        let tracker = self.tracker.lock().upgrade();
        tracker.map_or(0, |tracker| tracker.symbolizer.cached_bytes())
    }

    pub fn locked_bytes(&self) -> u64 {
        self.load().locked_bytes
    }

    /// A name for one more session: `wanted`, or if that is empty a new one.
    pub fn free_name(&self, wanted: &str) -> Result<String, Refusal> {
        let (wanted, sessions, most) =
            (wanted.trim(), self.sessions.lock(), self.config.limits.sessions);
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
        let mut names = std::iter::repeat_with(|| {
            format!("session-{}", self.names_made.fetch_add(1, Ordering::Relaxed) + 1)
        });
        Ok(names.find(|name| !sessions.contains_key(name)).unwrap_or_default())
    }

    pub(super) fn add(self: &Arc<Self>, session: &Arc<Session>) {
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
        cgperf_kernel::release_free_memory();
    }

    pub fn stream(&self, name: &str, filter: &str) -> Result<SampleStream, Refusal> {
        let session = self.get(name)?;
        session.stream(bind_filter(filter, "filter", session.published().is_running())?)
    }

    pub fn import(
        self: &Arc<Self>,
        name: &str,
        filter: &str,
        file: &File,
        is_abandoned: impl Fn() -> bool,
    ) -> Result<api::Session, Refusal> {
        let (filter, import) =
            (bind_filter(filter, "filter", false)?, Import::open(file, &self.config.limits)?);
        let shape = import.shape.clone();
        filter
            .iter()
            .try_for_each(|bound| plan::check_recorded_fields(&bound.filter, &shape, false))?;
        let filter_in =
            if filter.is_some() { FilterPlace::Daemon } else { FilterPlace::Unspecified };
        let imported = import.run(filter, &self.config, &self.disk, || {
            is_abandoned() || self.is_closing.load(Ordering::Relaxed)
        })?;
        let read = shape.events.iter().enumerate().filter(|(index, _)| shape.is_read(*index));
        let unattributed = read
            .map(|(index, event)| {
                (event.name.to_string(), imported.digest.unattributed(index, None))
            })
            .collect();
        let _turn = self.machinery.lock();
        let status = api::Session {
            name: self.free_name(name)?,
            state: State::Stopped.into(),
            reason: imported.damage.unwrap_or("it was imported".into()),
            filter_in: filter_in.into(),
            elapsed_ns: imported.elapsed_ns,
            notes: imported.notes,
            accounting: Some(api::Accounting {
                lost: imported.lost,
                unattributed,
                ..api::Accounting::default()
            }),
            ..api::Session::default()
        };
        let work = Work {
            digest: imported.digest,
            outlets: Outlets::with_spool(Some(imported.spool)),
            live: None,
            status,
        };
        let session = Session::new(shape, &self.config, work, Arc::default());
        self.add(&session);
        cgperf_kernel::release_free_memory();
        Ok(session.published().session.clone())
    }

    /// Refuses new sessions, and drains and stops the others.
    pub fn close(&self) {
        self.is_closing.store(true, Ordering::Relaxed);
        drop(self.machinery.lock());
        self.all().iter().for_each(|session| drop(session.stop("the daemon is shutting down")));
    }

    pub fn is_closing(&self) -> bool {
        self.is_closing.load(Ordering::Relaxed)
    }
}
