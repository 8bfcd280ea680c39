//! The sessions that the config declares, which run whenever their cgroups exist.

use std::sync::Arc;
use std::time::Duration;

use cgperf_proto::{SessionSpec, State};
use hashbrown::HashMap;

use super::{CGROUP_REMOVED, Registry, StartRequest};
use crate::refusal::Refusal;

const RETRY_INTERVAL: Duration = Duration::from_secs(5);

impl Registry {
    /// One that was stopped on purpose, or ran its time, stays as it is until it is removed.
    fn revive(self: &Arc<Self>, name: &str, spec: &SessionSpec) -> Result<(), Refusal> {
        if let Ok(session) = self.get(name) {
            let status = &session.published().session;
            if status.state() != State::Failed && status.reason != CGROUP_REMOVED {
                return Ok(());
            }
            // Its data stays for as long as there is nothing to replace it with.
            self.plan(spec)?;
            self.remove(session);
        }
        self.start(StartRequest {
            name: name.to_owned(),
            spec: spec.clone(),
            declared: true,
            stream: None,
        })
        .map(drop)
    }

    /// `complaints` keeps the same trouble from being logged again.
    fn revive_all(self: &Arc<Self>, complaints: &mut HashMap<String, String>) {
        for (name, spec) in self.config.sessions.iter().filter(|_| !self.is_closing()) {
            match self.revive(name, spec) {
                Ok(()) => drop(complaints.remove(name)),
                Err(Refusal { message, .. }) if complaints.get(name) != Some(&message) => {
                    tracing::warn!(session = name, "cannot start, and will keep trying: {message}");
                    complaints.insert(name.clone(), message);
                }
                Err(_) => {}
            }
        }
    }

    /// Returns after the first attempt, and goes on trying in the background.
    pub async fn run_declared(self: &Arc<Self>) {
        let registry = self.clone();
        let attempt = move |mut complaints| {
            let registry = registry.clone();
            tokio::task::spawn_blocking(move || {
                registry.revive_all(&mut complaints);
                complaints
            })
        };
        if !self.config.sessions.is_empty() {
            let mut complaints = attempt(HashMap::new()).await;
            tokio::spawn(async move {
                loop {
                    tokio::time::sleep(RETRY_INTERVAL).await;
                    complaints = attempt(complaints.unwrap_or_default()).await;
                }
            });
        }
    }
}
