//! The sessions that the config declares, which run whenever their cgroups exist.

use std::sync::Arc;

use cgperf_proto::{SessionSpec, State};
use hashbrown::HashMap;

use super::{Sessions, StartRequest};
use crate::auth::Caller;
use crate::config::Config;
use crate::error::{Cause, Error};
use crate::plan::with_preset;
use crate::source::Target;

impl Sessions {
    /// For an optional session that this host goes without.
    pub fn why_forgone(&self, name: &str) -> Option<String> {
        self.forgone.lock().get(name).cloned()
    }
}

pub struct Declared {
    sessions: Arc<Sessions>,
    /// Each session's last trouble, so that it is logged once.
    complaints: HashMap<String, String>,
}

fn spec_in(config: &Config, name: &str) -> Option<SessionSpec> {
    with_preset(config.sessions.get(name)?, &config.presets).ok()
}

impl Declared {
    pub fn new(sessions: &Arc<Sessions>) -> Self {
        Self { sessions: sessions.clone(), complaints: HashMap::new() }
    }

    /// One that was stopped on purpose, or ran its time, stays as it is until it is removed.
    fn revive(&self, name: &str, spec: &SessionSpec) -> Result<(), Error> {
        if let Some(session) = self.sessions.find(name) {
            let status = &session.published().session;
            if !session.owner.is_config() {
                return Err(Cause::Exists.at(
                    "name",
                    format!("{} has a session of that name; remove it", session.owner),
                ));
            }
            if status.state() != State::Failed && status.reason != Target::CGROUP_REMOVED {
                return Ok(());
            }
            // Its data stays for as long as there is nothing to replace it with.
            self.sessions.plan(&Caller::config(), spec)?;
            self.sessions.remove(session);
        }
        let request =
            StartRequest { name: name.to_owned(), spec: spec.clone(), ..StartRequest::default() };
        self.sessions.start(&Caller::config(), request).map(drop)
    }

    pub fn revive_all(&mut self) {
        for (name, spec) in &self.sessions.config().sessions {
            if self.sessions.is_closing() || self.sessions.why_forgone(name).is_some() {
                continue;
            }
            match self.revive(name, spec) {
                Ok(()) => drop(self.complaints.remove(name)),
                Err(Error { cause: Cause::Precondition, message, .. }) if spec.optional => {
                    tracing::info!(session = name, "this host goes without it: {message}");
                    self.sessions.forgone.lock().insert(name.clone(), message);
                }
                Err(Error { message, .. }) if self.complaints.get(name) != Some(&message) => {
                    tracing::warn!(session = name, "cannot start, and will keep trying: {message}");
                    self.complaints.insert(name.clone(), message);
                }
                Err(_) => {}
            }
        }
    }

    /// Sessions that the new config declares as the old one did go on.
    pub fn follow_change(&mut self, old: &Config) {
        let new = self.sessions.config();
        self.sessions.forgone.lock().clear();
        for session in self.sessions.all() {
            if session.owner.is_config()
                && spec_in(old, &session.name) != spec_in(&new, &session.name)
            {
                let _ = session.stop("the config changed");
                self.sessions.remove(session);
            }
        }
        self.revive_all();
    }
}
