//! The sessions that the config declares, which run whenever their cgroups exist.

use std::sync::Arc;

use cgperf_proto::{SessionSpec, State};
use hashbrown::HashMap;

use super::{Registry, StartRequest};
use crate::auth::Caller;
use crate::config::Config;
use crate::error::{Cause, Error};
use crate::plan::with_preset;
use crate::source::Target;

impl Registry {
    /// One that was stopped on purpose, or ran its time, stays as it is until it is removed.
    fn revive(self: &Arc<Self>, name: &str, spec: &SessionSpec) -> Result<(), Error> {
        if let Some(session) = self.find(name) {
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
            self.plan(&Caller::config(), spec)?;
            self.remove(session);
        }
        self.start(
            &Caller::config(),
            StartRequest { name: name.to_owned(), spec: spec.clone(), ..StartRequest::default() },
        )
        .map(drop)
    }

    /// `complaints` keeps the same trouble from being logged again.
    pub(super) fn revive_all(self: &Arc<Self>, complaints: &mut HashMap<String, String>) {
        for (name, spec) in self
            .config()
            .sessions
            .iter()
            .filter(|(name, _)| !self.is_closing() && !self.forgone.lock().contains_key(*name))
        {
            match self.revive(name, spec) {
                Ok(()) => drop(complaints.remove(name)),
                Err(Error { cause: Cause::Precondition, message, .. }) if spec.optional => {
                    tracing::info!(session = name, "this host goes without it: {message}");
                    self.forgone.lock().insert(name.clone(), message);
                }
                Err(Error { message, .. }) if complaints.get(name) != Some(&message) => {
                    tracing::warn!(session = name, "cannot start, and will keep trying: {message}");
                    complaints.insert(name.clone(), message);
                }
                Err(_) => {}
            }
        }
    }

    /// Sessions that the new config declares as the old one did go on.
    pub(super) fn reconfigure(&self, config: Config) {
        let new = Arc::new(config);
        let old = std::mem::replace(&mut *self.config.write(), new.clone());
        self.catalog.configure(&new.discovery);
        *self.history.retention.lock() = new.history.retention();
        self.forgone.lock().clear();
        let declared = |config: &Config, name: &str| {
            with_preset(config.sessions.get(name)?, &config.presets).ok()
        };
        for session in self.all() {
            if session.owner.is_config()
                && declared(&old, &session.name) != declared(&new, &session.name)
            {
                session.stop("the config changed");
                self.remove(session);
            }
        }
    }
}
