//! Every session of the daemon, by name. A start goes through `start`, `targets` and `admission`.

mod admission;
mod declared;
mod giving_way;
mod memory;
mod rates;
mod reopen;
mod saved;
mod start;
mod sweeper;
mod table;
mod targets;
mod upkeep;

use std::collections::BTreeMap;
use std::sync::Arc;

use cgperf_proto as api;
use cgperf_record::spelling::suggest;
use parking_lot::Mutex;

pub use memory::MemoryWatch;
use saved::SavedSessions;
pub use start::StartRequest;
use table::SessionTable;
pub use targets::Targets;
pub use upkeep::Upkeep;

use crate::auth::Caller;
use crate::config::Config;
use crate::error::{Cause, Error};
use crate::session::{Environment, Session};
use crate::source::{Bpf, Capture};

pub struct Sessions {
    pub env: Arc<Environment>,
    pub bpf: Arc<Bpf>,
    pub saved: SavedSessions,
    table: SessionTable,
    /// Also makes starts take turns, so that a name and the limits are checked once. No reader takes it.
    capture: Mutex<Capture>,
    dumping: Mutex<()>,
    /// Sessions in the config that this host goes without, and why.
    forgone: Mutex<BTreeMap<String, String>>,
}

impl Sessions {
    pub fn new(env: Arc<Environment>) -> Arc<Self> {
        let bpf = Arc::<Bpf>::default();
        Arc::new(Self {
            capture: Mutex::new(Capture::new(&bpf, &env.catalog, &env.loader.holds, &env.budget)),
            dumping: Mutex::default(),
            saved: SavedSessions::new(env.config().state_dir.join("sessions.json")),
            table: SessionTable::default(),
            forgone: Mutex::default(),
            bpf,
            env,
        })
    }

    pub fn config(&self) -> Arc<Config> {
        self.env.config()
    }

    pub fn targets(&self) -> Targets<'_> {
        Targets(&self.env)
    }

    pub fn all(&self) -> Vec<Arc<Session>> {
        self.table.all()
    }

    pub fn find(&self, name: &str) -> Option<Arc<Session>> {
        self.table.find(name)
    }

    pub fn visible_to(&self, caller: &Caller) -> Vec<Arc<Session>> {
        let mut sessions = self.all();
        sessions.retain(|session| caller.check_session(&session.published().session).is_ok());
        sessions
    }

    pub fn no_such_session(&self, caller: &Caller, name: &str) -> Error {
        let name = &name.trim()[..name.trim().floor_char_boundary(100)];
        let remedy = if let Some(why) = self.why_forgone(name) {
            format!("the config declares it, but {why}")
        } else if self.config().sessions.contains_key(name) {
            "the config declares it, and the daemon's log says what it waits for".into()
        } else {
            let names: Vec<_> = self.visible_to(caller).iter().map(|it| it.name.clone()).collect();
            let label = if name.contains('.') { "unit" } else { "service_name" };
            let otherwise = format!(
                "`perfctl list` shows those that exist, and a service is written {label}={name}"
            );
            suggest(name, &names, &otherwise)
        };
        Cause::NotFound.at("name", format!("there is no session `{name}`; {remedy}"))
    }

    pub fn get(&self, caller: &Caller, name: &str) -> Result<Arc<Session>, Error> {
        let session = self.find(name).ok_or_else(|| self.no_such_session(caller, name))?;
        caller.check_session(&session.published().session)?;
        Ok(session)
    }

    /// A name for one more session: `wanted`, or if that is empty a new one.
    pub fn free_name(&self, wanted: &str) -> Result<String, Error> {
        let stored = self.env.history.contents();
        self.table
            .free_name(wanted, self.config().limits.sessions, |name| stored.contains_key(name))
    }

    /// It stays until it is removed, or has been stopped for `limits.expiry`.
    fn add(self: &Arc<Self>, session: &Arc<Session>) {
        let (sessions, expiring) = (Arc::downgrade(self), session.clone());
        let expiry = async move {
            expiring.ended().await;
            tokio::time::sleep(expiring.config.limits.expiry).await;
            if let Some(sessions) = sessions.upgrade() {
                tokio::task::spawn_blocking(move || sessions.remove(expiring));
            }
        };
        self.table.insert(session, expiry);
    }

    pub fn stop(&self, session: &Session) -> Result<api::Session, Error> {
        let stopped = session.stop("it was stopped");
        self.save();
        stopped
    }

    pub fn remove(&self, session: Arc<Session>) {
        // One that makes no progress goes all the same, and its worker ends when it can.
        let _ = session.stop("it was removed");
        session.abandon();
        self.table.remove(&session);
        drop(session);
        self.save();
        cgperf_kernel::release_free_memory();
    }

    fn save(&self) {
        self.saved.update(|| self.all());
    }

    /// Refuses new sessions, and drains and stops the others.
    pub fn close(&self) {
        const REASON: &str = "the daemon is shutting down";
        self.table.close();
        // A start that is under way ends first.
        drop(self.capture.lock());
        self.saved.close(|| self.all());
        let sessions = self.all();
        for session in &sessions {
            session.begin_to_stop(REASON);
        }
        for session in &sessions {
            let _ = session.stop(REASON);
        }
    }

    pub fn is_closing(&self) -> bool {
        self.table.is_closed()
    }
}
