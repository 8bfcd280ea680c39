//! One session, from its start to its removal.
//!
//! A running session is a worker: a thread that owns all of its state. Everyone else has a
//! [`Session`], which sends it commands and gets immutable snapshots back. Once it has ended, its last
//! snapshot is all that is left.

mod dump;
mod environment;
mod import;
mod live;
mod memory_use;
mod ratios;
mod replay;
mod snapshot;
mod starvation;
mod streams;
mod tap;
mod upload;
mod worker;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use cgperf_history::UnixMs;
use cgperf_pipeline::{CgroupTotals, Schema};
use cgperf_profile::Key;
use cgperf_proto::{self as api, State};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};

pub use dump::dump_threads;
pub use environment::Environment;
pub use import::import;
pub use live::Footprint;
pub use memory_use::describe_memory;
pub use ratios::RatioRules;
pub use snapshot::Snapshot;
pub use starvation::describe_starvation;
pub use streams::live_reader;
pub use tap::{Interval, Tap};
pub use upload::Upload;
use worker::Command;
pub use worker::{Pause, Restored, Start};

use crate::auth::Caller;
use crate::budget::Share;
use crate::config::Config;
use crate::error::{Cause, Error};
use crate::plan::Demand;
use crate::sinks::history::{HistoryWriter, Services};
use crate::sinks::recording::Kept;
use crate::sinks::stream::Queue;

/// A worker that takes longer over one thing makes no progress.
const LONGEST_ROUND: Duration = Duration::from_secs(15);
const LONGEST_WAIT: Duration = Duration::from_secs(90);
const WAIT_STEP: Duration = Duration::from_millis(50);

/// The session as its last round left it, for readers that must not wait.
#[derive(Clone)]
pub struct Published {
    pub session: api::Session,
    /// Those of its notes that hold only for some of its samples, or of its time.
    pub passing_notes: Vec<String>,
    pub cgroups: Arc<CgroupTotals>,
    /// With history.
    pub services: Option<Arc<Services>>,
    /// While it runs.
    pub footprint: Option<Footprint>,
    /// While it runs, what its groups need of the PMUs, whether or not they are open.
    pub demands: Vec<Demand>,
    /// As [`crate::plan::Plan::gives_way`].
    pub gives_way: bool,
    /// Its events are closed until their counters are free.
    pub is_suspended: bool,
    pub slowdown: u64,
    pub misses_cpus: bool,
    /// Its sums have only the open window, and the rest is in the history.
    pub keeps_only_open_window: bool,
    /// How many files' names are late.
    pub late_files: usize,
    /// Its new rows fold for want of memory that others have.
    pub is_short_of_memory: bool,
    sums_bytes: usize,
    ended: Option<Ended>,
}

#[derive(Clone)]
struct Ended {
    snapshot: Snapshot,
    kept: Option<Kept>,
}

impl Published {
    pub fn is_running(&self) -> bool {
        self.session.state() == State::Running
    }

    /// About what a query takes, with the copy of the sums that the worker may have to make meanwhile.
    pub fn query_bytes(&self) -> usize {
        self.sums_bytes / 2 + if self.is_running() { self.sums_bytes } else { 0 }
    }
}

/// What a worker lets others see of its work as it goes.
#[derive(Default)]
struct Progress {
    busy_since: Mutex<Option<Instant>>,
    /// Spent on samples, and not on readers.
    sampling_cpu_ns: AtomicU64,
}

pub struct Session {
    pub name: String,
    pub schema: Arc<Schema>,
    pub owner: Caller,
    /// When it first started, which may be before this daemon did.
    pub born: UnixMs,
    /// The keys that its rows have of their own, unlike labels.
    pub own_keys: Vec<Key>,
    /// As it was at the start.
    pub config: Arc<Config>,
    /// Bounds the streams that no subscriber stands for: aggregates, replays and exports.
    readers: Arc<Semaphore>,
    /// It ends with some call, and so is not worth restoring.
    is_tethered: AtomicBool,
    commands: Sender<Command>,
    published: watch::Receiver<Arc<Published>>,
    progress: Arc<Progress>,
    history: Option<Arc<HistoryWriter>>,
    imported: Option<upload::ImportedSamples>,
    stream_queues: Mutex<Vec<Weak<Queue>>>,
    is_removed: watch::Sender<bool>,
    _sums_memory: Arc<Mutex<Share>>,
}

impl Session {
    pub fn published(&self) -> Arc<Published> {
        self.published.borrow().clone()
    }

    /// Why it makes no progress, if it does not.
    pub fn stall(&self) -> Option<String> {
        let busy = self.progress.busy_since.lock().map(|since| since.elapsed());
        if let Some(time) = busy.filter(|time| *time >= LONGEST_ROUND) {
            return Some(format!(
                "It has made no progress for {} s, so its numbers are that old. Lower its rate, \
                 or see the daemon's log.",
                time.as_secs()
            ));
        }
        let time = self.history.as_ref()?.stall()?;
        Some(format!(
            "Its history has made no progress for {} s, and windows wait in memory. Check the \
             disk that holds the state directory.",
            time.as_secs()
        ))
    }

    /// As its last round left it.
    pub fn status(&self) -> api::Session {
        let mut status = self.published().session.clone();
        status.notes.extend(self.stall());
        status
    }

    pub fn sampling_cpu_time(&self) -> Duration {
        Duration::from_nanos(self.progress.sampling_cpu_ns.load(Ordering::Relaxed))
    }

    pub fn tether(&self) {
        self.is_tethered.store(true, Ordering::Relaxed);
    }

    pub fn is_tethered(&self) -> bool {
        self.is_tethered.load(Ordering::Relaxed)
    }

    pub async fn ended(&self) -> api::Session {
        let _ = self.published.clone().wait_for(|published| !published.is_running()).await;
        self.status()
    }

    /// Sends a command, and waits for its reply for as long as `proceeds`. `None` once the session
    /// has ended.
    fn ask<T>(
        &self,
        command: impl FnOnce(Sender<T>) -> Command,
        proceeds: &dyn Fn() -> bool,
    ) -> Result<Option<T>, Error> {
        let (reply, replies) = mpsc::channel();
        if !self.published().is_running() || self.commands.send(command(reply)).is_err() {
            return Ok(None);
        }
        let deadline = Instant::now() + LONGEST_WAIT;
        while Instant::now() < deadline && proceeds() {
            match replies.recv_timeout(WAIT_STEP) {
                Ok(reply) => return Ok(Some(reply)),
                Err(RecvTimeoutError::Disconnected) => return Ok(None),
                Err(RecvTimeoutError::Timeout) => {}
            }
        }
        Err(Cause::Unavailable.at(
            "name",
            format!(
                "the session `{}` makes no progress; try again later, and see the daemon's log",
                self.name
            ),
        ))
    }

    fn last_words(&self) -> Result<Ended, Error> {
        self.published()
            .ended
            .clone()
            .ok_or_else(|| Cause::Internal.at("", crate::error::INTERNAL_ERROR))
    }

    /// With everything that happened before this call.
    pub fn snapshot(&self, proceeds: &dyn Fn() -> bool) -> Result<Snapshot, Error> {
        let mut snapshot = match self.ask(Command::Snapshot, proceeds)? {
            Some(snapshot) => snapshot,
            None => self.last_words()?.snapshot,
        };
        snapshot.status.notes.extend(self.stall());
        Ok(snapshot)
    }

    pub fn is_responsive(&self) -> bool {
        self.progress.busy_since.lock().is_none_or(|since| since.elapsed() < LONGEST_ROUND)
    }

    /// Up to date, unless it makes no progress, which its notes then say.
    pub fn refresh(&self) -> api::Session {
        let _ = self.ask(Command::Refresh, &|| self.is_responsive());
        self.status()
    }

    /// Does not wait for the end.
    pub fn begin_to_stop(&self, reason: &str) {
        let _ =
            self.commands.send(Command::Stop { reason: reason.into(), done: mpsc::channel().0 });
    }

    pub fn stop(&self, reason: &str) -> Result<api::Session, Error> {
        self.ask(|done| Command::Stop { reason: reason.into(), done }, &|| true)?;
        Ok(self.status())
    }

    /// Closes its events until a [`Pause`] is resumed. It goes on answering. `reason` is for the gap.
    pub fn suspend(&self, reason: String) {
        let _ = self.ask(|done| Command::Suspend { reason, done }, &|| self.is_responsive());
    }

    /// Closes its events, so that they can be opened anew. `None` if it has ended, or makes no progress.
    pub fn pause(&self) -> Option<Pause> {
        // The worker ignores the command once this is gone.
        let waiter = Arc::new(());
        let pause = |reply| Command::Pause(Arc::downgrade(&waiter), reply);
        let outcome = self.ask(pause, &|| self.is_responsive());
        outcome
            .inspect_err(|_| {
                tracing::warn!(
                    session = self.name,
                    "makes no progress, so its events stay as they are"
                )
            })
            .ok()?
    }

    /// Ends a while after both its own start and the session's removal. A reader that has taken
    /// nothing in that time is stuck, and must not keep the session's memory and files.
    pub fn outstayed(&self) -> impl Future<Output = ()> + Send + use<> {
        let mut is_removed = self.is_removed.subscribe();
        async move {
            let _ = is_removed.wait_for(|is_removed| *is_removed).await;
            tokio::time::sleep(Queue::PATIENCE).await;
        }
    }

    /// For a session that has been removed: nothing more is kept for readers that are stuck.
    pub fn abandon(&self) {
        let _ = self.commands.send(Command::Abandon);
        self.is_removed.send_replace(true);
        for queue in self.stream_queues.lock().drain(..) {
            tokio::spawn(Queue::discard_once_stuck(queue));
        }
    }
}
