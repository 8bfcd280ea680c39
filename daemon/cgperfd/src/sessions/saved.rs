//! The sessions that were started over the API, on disk so that they outlive a restart.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use cgperf_history::UnixMs;
use cgperf_kernel::cgroup::CgroupPath;
use cgperf_proto::SessionSpec;
use cgperf_record::Tid;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Sessions, StartRequest};
use crate::auth::Caller;
use crate::disk::state;
use crate::io_pool::{self, Resource};
use crate::procfs::StartTime;
use crate::session::{Restored, Session};

/// A run that dies sooner may have died of one of its sessions.
const PROBATION: Duration = Duration::from_secs(60);
const CRASH_LOOP: u32 = 3;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct SavedSession {
    name: String,
    spec: SessionSpec,
    owner: String,
    owners_cgroups: Vec<String>,
    start_unix_ms: u64,
}

/// The file's time of modification is when the daemon was last known to run.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Content {
    /// Runs in a row that restored sessions, and neither lasted nor shut down.
    short_runs: u32,
    sessions: Vec<SavedSession>,
}

impl SavedSession {
    /// `None` for one that a restart is not to bring back.
    fn of(session: &Session) -> Option<Self> {
        let published = session.published();
        if !published.is_running() || session.owner.is_config() || session.is_tethered() {
            return None;
        }
        let mut spec = published.session.spec.clone()?;
        // The preset is filled in already, and the pid may be another process's by then.
        spec.preset.clear();
        if spec.pid.take().is_some() {
            spec.cgroup.clone_from(&published.session.cgroup);
        }
        Some(Self {
            name: session.name.clone(),
            spec,
            owner: session.owner.name.clone(),
            owners_cgroups: session.owner.cgroups.iter().map(ToString::to_string).collect(),
            start_unix_ms: session.born.0,
        })
    }

    fn has_lost_its_process(&self) -> bool {
        let Some(id) = self.spec.process.or(self.spec.thread) else { return false };
        let born = SystemTime::UNIX_EPOCH + Duration::from_millis(self.start_unix_ms);
        StartTime::of(Tid(id)).ok().flatten().is_none_or(|started| started.wall() > born)
    }
}

#[derive(Default)]
struct State {
    wanted: Content,
    on_disk: Content,
    /// The last write failed or stalled.
    is_behind: bool,
    /// `None` before the sessions are restored and once they are being shut down.
    open_since: Option<Instant>,
}

pub struct SavedSessions {
    file: PathBuf,
    state: Arc<Mutex<State>>,
}

impl SavedSessions {
    pub(super) fn new(file: PathBuf) -> Self {
        Self { file, state: Arc::default() }
    }

    pub fn is_behind(&self) -> bool {
        self.state.lock().is_behind
    }

    fn write_once(&self) -> Result<(), String> {
        let (file, shared) = (self.file.clone(), self.state.clone());
        let write = move || {
            let state = shared.lock();
            let (wanted, is_current) = (state.wanted.clone(), state.wanted == state.on_disk);
            drop(state);
            if is_current {
                let _ = std::fs::File::open(&file)
                    .and_then(|file| file.set_modified(SystemTime::now()));
                return Ok(());
            }
            state::save(&file, &wanted).map_err(|error| error.to_string())?;
            shared.lock().on_disk = wanted;
            Ok(())
        };
        io_pool::call_once(Resource::StateDirectory, &self.file, write)
            .unwrap_or_else(|stalled| Err(stalled.to_string()))
    }

    fn is_current(&self) -> bool {
        let state = self.state.lock();
        state.wanted == state.on_disk
    }

    fn write(&self) {
        let mut outcome = self.write_once();
        // That may have been another caller's write, of what was wanted before.
        if outcome.is_ok() && !self.is_current() {
            outcome = self.write_once();
        }
        let failure = outcome.err().filter(|_| !self.is_current());
        let was_behind = std::mem::replace(&mut self.state.lock().is_behind, failure.is_some());
        if let (Some(why), false) = (failure, was_behind) {
            tracing::error!(
                "cannot write {}, so for now a restart would not restore the right sessions: {why}",
                self.file.display()
            );
        }
    }

    /// `sessions` is asked under the lock, so that an older list cannot replace a newer one.
    pub(super) fn update(&self, sessions: impl FnOnce() -> Vec<Arc<Session>>) {
        let mut state = self.state.lock();
        let Some(since) = state.open_since else { return };
        if since.elapsed() >= PROBATION {
            state.wanted.short_runs = 0;
        }
        state.wanted.sessions =
            sessions().iter().filter_map(|session| SavedSession::of(session)).collect();
        if state.wanted == state.on_disk && state.wanted.sessions.is_empty() {
            state.is_behind = false;
            return;
        }
        drop(state);
        self.write();
    }

    /// For an orderly shutdown, whose stops are not to be saved.
    pub(super) fn close(&self, sessions: impl FnOnce() -> Vec<Arc<Session>>) {
        self.state.lock().wanted.short_runs = 0;
        self.update(sessions);
        self.state.lock().open_since = None;
    }

    /// Returns the sessions to restore, once the file counts this run.
    fn begin_run(&self) -> Vec<SavedSession> {
        let found: Content = state::load(&self.file);
        let mut sessions = found.sessions.clone();
        if found.short_runs >= CRASH_LOOP {
            let names: Vec<_> = sessions.drain(..).map(|session| session.name).collect();
            tracing::error!(sessions = ?names, "the last {CRASH_LOOP} runs each died within a minute, so these are not restored");
        }
        let short_runs = if sessions.is_empty() { 0 } else { found.short_runs + 1 };
        let wanted = Content { short_runs, sessions: sessions.clone() };
        *self.state.lock() = State { wanted, on_disk: found, ..State::default() };
        if !self.is_current() {
            self.write();
        }
        sessions
    }
}

pub fn restore(sessions: &Arc<Sessions>) {
    let saved = &sessions.saved;
    let modified = saved.file.metadata().and_then(|file| file.modified()).ok();
    let last_alive =
        UnixMs::now().minus(modified.and_then(|time| time.elapsed().ok()).unwrap_or_default());
    for session in saved.begin_run() {
        if session.has_lost_its_process() {
            tracing::warn!(
                session = session.name,
                "cannot be restored, since its process has exited"
            );
            continue;
        }
        let SavedSession { name, spec, owner, owners_cgroups, start_unix_ms } = session;
        let cgroups = owners_cgroups.iter().filter_map(CgroupPath::new).collect();
        let caller = Caller { name: owner, cgroups, ..Caller::config() };
        let restored = Some(Restored { born: UnixMs(start_unix_ms), last_alive });
        if let Err(error) = sessions
            .start(&caller, StartRequest { name: name.clone(), spec, stream: None, restored })
        {
            tracing::warn!(session = name, why = error.message, "cannot be restored");
        }
    }
    saved.state.lock().open_since = Some(Instant::now());
}
