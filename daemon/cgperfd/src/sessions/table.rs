//! The sessions' names.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::task::AbortHandle;

use crate::error::{Cause, Error};
use crate::plan;
use crate::session::Session;

struct Entry {
    session: Arc<Session>,
    expiry: AbortHandle,
}

#[derive(Default)]
struct State {
    by_name: BTreeMap<String, Entry>,
    names_made: u64,
    is_closed: bool,
}

#[derive(Default)]
pub struct SessionTable(Mutex<State>);

impl SessionTable {
    pub fn all(&self) -> Vec<Arc<Session>> {
        self.0.lock().by_name.values().map(|entry| entry.session.clone()).collect()
    }

    pub fn find(&self, name: &str) -> Option<Arc<Session>> {
        self.0.lock().by_name.get(name.trim()).map(|entry| entry.session.clone())
    }

    pub fn free_name(
        &self,
        wanted: &str,
        most: usize,
        has_history: impl Fn(&str) -> bool,
    ) -> Result<String, Error> {
        let wanted = wanted.trim();
        let mut state = self.0.lock();
        if state.is_closed {
            return Err(Cause::Unavailable
                .at("", "the daemon is shutting down; try again once it has restarted"));
        }
        if state.by_name.contains_key(wanted) {
            let message = format!(
                "there is already a session `{wanted}`, with another spec; choose another name, \
                 or `perfctl rm {wanted}`"
            );
            return Err(Cause::Exists.at("name", message));
        }
        if state.by_name.len() >= most {
            let message = format!(
                "the daemon has {most} sessions; remove one with `perfctl rm`, or raise \
                 limits.sessions"
            );
            return Err(Cause::Limit.at("", message));
        }
        if !wanted.is_empty() {
            plan::check_name(wanted)?;
            return Ok(wanted.to_owned());
        }
        loop {
            state.names_made += 1;
            let name = format!("session-{}", state.names_made);
            if !state.by_name.contains_key(&name) && !has_history(&name) {
                return Ok(name);
            }
        }
    }

    /// `expiry` runs until the session is removed.
    pub fn insert(
        &self,
        session: &Arc<Session>,
        expiry: impl Future<Output = ()> + Send + 'static,
    ) {
        let mut state = self.0.lock();
        let entry = Entry { session: session.clone(), expiry: tokio::spawn(expiry).abort_handle() };
        state.by_name.insert(session.name.clone(), entry);
    }

    /// Leaves alone a later session of the same name.
    pub fn remove(&self, session: &Arc<Session>) {
        let mut state = self.0.lock();
        if let Some(entry) = state.by_name.get(&session.name)
            && Arc::ptr_eq(&entry.session, session)
        {
            entry.expiry.abort();
            state.by_name.remove(&session.name);
        }
    }

    pub fn close(&self) {
        self.0.lock().is_closed = true;
    }

    pub fn is_closed(&self) -> bool {
        self.0.lock().is_closed
    }
}
