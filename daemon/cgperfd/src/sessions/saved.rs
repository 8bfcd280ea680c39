//! The sessions that were started over the API, on disk so that they outlive a restart.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant, SystemTime};

use cgperf_history::UnixMs;
use cgperf_kernel::cgroup::CgroupPath;
use cgperf_proto::SessionSpec;
use cgperf_record::Tid;
use cgperf_symbols::procfs::StartTime;
use serde::{Deserialize, Serialize};

use super::{Registry, StartRequest};
use crate::auth::Caller;
use crate::disk::state;
use crate::plan::Plan;
use crate::session::{Session, Work};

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
struct Saved {
    /// Runs in a row that restored sessions, and neither lasted nor shut down.
    short_runs: u32,
    sessions: Vec<SavedSession>,
}

#[derive(Default)]
pub struct Roster {
    saved: Saved,
    is_unsaved: bool,
    /// `None` before the sessions are restored and once they are being shut down.
    open_since: Option<Instant>,
}

pub struct Resumed {
    born: UnixMs,
    last_alive: UnixMs,
}

impl Resumed {
    /// Returns when the session first started.
    pub(super) fn apply(self, plan: &mut Plan, work: &mut Work) -> UnixMs {
        plan.duration =
            plan.duration.map(|duration| duration.saturating_sub(UnixMs::now().since(self.born)));
        work.has_rolled = work.journal.is_some();
        work.note_gap(self.last_alive, "the daemon restarted");
        if !work.has_rolled {
            plan.notes.push(format!("What it gathered from {} to {} went with the daemon; --history keeps sums across restarts.", self.born, self.last_alive));
        }
        self.born
    }
}

impl Session {
    pub fn tether(&self) {
        self.is_tethered.store(true, Ordering::Relaxed);
    }

    fn to_saved(&self) -> Option<SavedSession> {
        let status = &self.published().session;
        let is_lasting = status.state() == cgperf_proto::State::Running
            && !self.owner.is_config()
            && !self.is_tethered.load(Ordering::Relaxed);
        let mut spec = status.spec.clone().filter(|_| is_lasting)?;
        // The preset is filled in already, and the pid may be another process's by then.
        spec.preset.clear();
        if spec.pid.take().is_some() {
            spec.cgroup = status.cgroup.clone();
        }
        let owners_cgroups = self.owner.cgroups.iter().map(ToString::to_string).collect();
        Some(SavedSession {
            name: self.name.clone(),
            spec,
            owner: self.owner.name.clone(),
            owners_cgroups,
            start_unix_ms: self.born.0,
        })
    }
}

impl Registry {
    fn roster_file(&self) -> PathBuf {
        self.config().state_dir.join("sessions.json")
    }

    fn write_roster(&self, roster: &mut Roster, saved: Saved) {
        let outcome = if saved == roster.saved && !roster.is_unsaved {
            Ok(())
        } else {
            state::save(&self.roster_file(), &saved)
        };
        if let (Err(error), false) = (&outcome, roster.is_unsaved) {
            tracing::error!(
                "cannot write {}, so for now a restart would not restore the right sessions: {error}",
                self.roster_file().display()
            );
        }
        (roster.saved, roster.is_unsaved) = (saved, outcome.is_err());
    }

    pub fn save_roster(&self) {
        let roster = &mut *self.roster.lock();
        let Some(since) = roster.open_since else { return };
        let short_runs = if since.elapsed() < PROBATION { roster.saved.short_runs } else { 0 };
        self.write_roster(
            roster,
            Saved {
                short_runs,
                sessions: self.all().iter().filter_map(|session| session.to_saved()).collect(),
            },
        );
        if !roster.saved.sessions.is_empty() {
            let _ = std::fs::File::open(self.roster_file())
                .and_then(|file| file.set_modified(SystemTime::now()));
        }
    }

    pub(super) fn close_roster(&self) {
        self.roster.lock().open_since = Instant::now().checked_sub(PROBATION);
        self.save_roster();
        self.roster.lock().open_since = None;
    }

    pub(super) fn restore(self: &Arc<Self>) {
        let modified = self.roster_file().metadata().and_then(|file| file.modified()).ok();
        let last_alive =
            UnixMs::now().minus(modified.and_then(|time| time.elapsed().ok()).unwrap_or_default());
        let found: Saved = state::load(&self.roster_file());
        let mut sessions = found.sessions.clone();
        if found.short_runs >= CRASH_LOOP {
            let names: Vec<_> = sessions.drain(..).map(|session| session.name).collect();
            tracing::error!(sessions = ?names, "the last {CRASH_LOOP} runs each died within a minute, so these are not restored");
        }
        let short_runs = if sessions.is_empty() { 0 } else { found.short_runs + 1 };
        self.roster.lock().saved = found;
        self.write_roster(
            &mut self.roster.lock(),
            Saved { short_runs, sessions: sessions.clone() },
        );
        for SavedSession { name, spec, owner, owners_cgroups, start_unix_ms } in sessions {
            let started =
                spec.process.or(spec.thread).map(|id| StartTime::of(Tid(id)).map(StartTime::wall));
            let born = SystemTime::UNIX_EPOCH + Duration::from_millis(start_unix_ms);
            if started.is_some_and(|time| time.is_none_or(|time| time > born)) {
                tracing::warn!(session = name, "cannot be restored, since its process has exited");
                continue;
            }
            let caller = Caller {
                name: owner,
                cgroups: owners_cgroups.iter().filter_map(CgroupPath::new).collect(),
                ..Caller::config()
            };
            let resumed = Some(Resumed { born: UnixMs(start_unix_ms), last_alive });
            if let Err(error) = self
                .start(&caller, StartRequest { name: name.clone(), spec, stream: None, resumed })
            {
                tracing::warn!(session = name, why = error.message, "cannot be restored");
            }
        }
        self.roster.lock().open_since = Some(Instant::now());
    }
}
