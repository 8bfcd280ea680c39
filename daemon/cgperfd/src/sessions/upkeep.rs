//! What must be seen to every second or so, whether or not anyone calls.

use std::io;
use std::sync::Arc;

use super::declared::Declared;
use super::rates::Rates;
use super::{Sessions, giving_way, reopen, saved, sweeper};
use crate::config::Config;

const TURNS_PER_REVIVAL: u64 = 2;

pub struct Upkeep {
    sessions: Arc<Sessions>,
    turns: u64,
    declared: Declared,
    rates: Rates,
}

impl Upkeep {
    /// Starts the sessions of the config, and those that an earlier run left.
    pub fn begin(sessions: &Arc<Sessions>) -> io::Result<Self> {
        let mut declared = Declared::new(sessions);
        sessions.env.catalog.read_logs();
        declared.revive_all();
        saved::restore(sessions);
        sweeper::start(&sessions.env)?;
        Ok(Self { sessions: sessions.clone(), turns: 0, declared, rates: Rates::new() })
    }

    pub fn reconfigure(&mut self, config: Config) {
        let old = self.sessions.env.reconfigure(config);
        self.declared.follow_change(&old);
    }

    pub fn turn(&mut self) {
        let sessions = &self.sessions;
        self.turns += 1;
        if sessions.all().iter().any(|session| session.published().is_running()) {
            sessions.env.catalog.read_logs_soon();
            reopen::cover_new_cpus(sessions);
            reopen::cover_wider_cpusets(sessions);
        }
        if sessions.all().iter().any(|session| session.published().is_suspended) {
            giving_way::review(sessions, &mut sessions.capture.lock(), None);
        }
        self.rates.enforce(sessions);
        sessions.save();
        if self.turns.is_multiple_of(TURNS_PER_REVIVAL) {
            self.declared.revive_all();
        }
    }
}
