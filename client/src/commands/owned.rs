//! Sessions that last as long as one command does.

use std::io;
use std::time::Duration;

use cgperf_proto::{self as api, SessionSpec};
use indicatif::{ProgressBar, ProgressStyle};
use rustix::process::Signal;
use tokio::signal::unix::{self, SignalKind};

use crate::failure::Failure;
use crate::fleet::Fleet;

/// While this exists, the signals that would end the process are ours to act on.
pub struct Interrupts([unix::Signal; 2]);

impl Interrupts {
    pub fn catch() -> io::Result<Self> {
        Ok(Self([unix::signal(SignalKind::interrupt())?, unix::signal(SignalKind::terminate())?]))
    }

    pub async fn next(&mut self) -> Signal {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => Signal::INT,
            _ = terminate.recv() => Signal::TERM,
        }
    }

    /// The first stops the session, so that its readers end by themselves. The second gives up.
    pub fn stop(mut self, fleet: &Fleet, name: &str) {
        let (fleet, name) = (fleet.clone(), name.to_owned());
        tokio::spawn(async move {
            self.next().await;
            tokio::spawn(async move { fleet.stop(&name).await });
            std::process::exit(128 + self.next().await.as_raw());
        });
    }
}

/// Shows on standard error, if that is a terminal, until it is dropped.
pub struct Progress(pub ProgressBar);

impl Progress {
    pub fn new(template: &str, length: Option<u64>) -> Self {
        let bar = length.map_or_else(ProgressBar::no_length, ProgressBar::new);
        bar.set_style(
            ProgressStyle::with_template(template)
                .unwrap_or_else(|_| ProgressStyle::default_spinner()),
        );
        if !bar.is_hidden() {
            bar.enable_steady_tick(Duration::from_millis(100));
        }
        Self(bar)
    }

    pub fn of(session: &api::Session, verb: &str) -> Self {
        let duration =
            session.spec.as_ref().and_then(|spec| spec.duration_ns).map(Duration::from_nanos);
        let end = duration.map_or(", until it is stopped".into(), |time| {
            format!(" of {}", humantime::format_duration(time))
        });
        let progress =
            Self::new(&format!("{{spinner}} {verb} {}: {{elapsed}}{end}", session.name), None);
        progress.0.set_elapsed(Duration::from_nanos(session.elapsed_ns));
        progress
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}

/// Starts a session that the daemon stops if this process dies.
pub async fn start(fleet: &Fleet, name: &str, spec: SessionSpec) -> Result<api::Session, Failure> {
    if !name.is_empty() && fleet.get(name).await.is_ok() {
        let message = format!(
            "there is already a session `{name}`, which this would remove; choose another name"
        );
        return Err(Failure::new(tonic::Code::AlreadyExists, message));
    }
    let session = fleet.start(name, spec).await?;
    let (fleet, name) = (fleet.clone(), session.name.clone());
    tokio::spawn(async move { fleet.wait(&name, true).await });
    Ok(session)
}

/// Removes the session whatever the `outcome`, which it passes on.
pub async fn remove_after<T>(
    fleet: &Fleet,
    name: &str,
    outcome: Result<T, Failure>,
) -> Result<T, Failure> {
    let removed = fleet.remove(name).await;
    outcome.and_then(|value| removed.map(|()| value))
}
