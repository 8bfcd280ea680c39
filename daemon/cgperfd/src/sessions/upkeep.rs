//! What must be seen to every second or so, whether or not anyone calls.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cgperf_history::{Moment, UnixMs};
use hashbrown::HashMap;

use super::Registry;
use super::budget::Budget;
use crate::config::Config;

const TURNS_PER_REVIVAL: u64 = 2;
const TURNS_PER_SWEEP: u64 = 10;
/// Coarsening cannot be undone, so a clock that has jumped must stay put for this long first.
const CLOCK_PROBATION: Duration = Duration::from_hours(1);

pub struct Upkeep {
    registry: Arc<Registry>,
    turns: u64,
    budget: Budget,
    complaints: HashMap<String, String>,
    /// Hours of history that could not be coarsened.
    spared: BTreeSet<(String, UnixMs)>,
    last_sweep: Moment,
    clock_jumped: Option<Instant>,
}

impl Upkeep {
    /// Starts the sessions of the config, and those that an earlier run left.
    pub fn begin(registry: &Arc<Registry>) -> Self {
        let (budget, mut complaints, spared) = Default::default();
        registry.catalog.read_logs();
        registry.revive_all(&mut complaints);
        registry.restore();
        Self {
            registry: registry.clone(),
            turns: 0,
            budget,
            complaints,
            spared,
            last_sweep: Moment::now(),
            clock_jumped: None,
        }
    }

    pub fn reconfigure(&mut self, config: Config) {
        self.registry.reconfigure(config);
        self.registry.revive_all(&mut self.complaints);
    }

    pub fn turn(&mut self) {
        let registry = self.registry.clone();
        self.turns += 1;
        if registry.all().iter().any(|session| session.published().is_running()) {
            registry.catalog.read_logs();
            registry.cover_new_cpus();
            registry.cover_wider_cpusets();
            if registry.check_aggregate_memory().is_err() {
                registry
                    .all()
                    .iter()
                    .for_each(|session| session.work.lock().aggregator.profile().stop_growing());
            }
        }
        self.budget.enforce(&registry);
        registry.save_roster();
        if self.turns.is_multiple_of(TURNS_PER_REVIVAL) {
            registry.revive_all(&mut self.complaints);
        }
        if self.turns % TURNS_PER_SWEEP == 1 {
            self.sweep_history();
        }
    }

    fn sweep_history(&mut self) {
        let moment = Moment::now();
        if moment.has_jumped_since(std::mem::replace(&mut self.last_sweep, moment)) {
            self.clock_jumped = Some(moment.steady);
        }
        let (store, now, mut last_asked) = (&self.registry.history, moment.wall, None);
        store.trim(now);
        if self.clock_jumped.is_some_and(|time| time.elapsed() < CLOCK_PROBATION) {
            return;
        }
        // A push that is behind goes on from a fine window's end.
        let pushed_from = self
            .registry
            .config()
            .push
            .values()
            .map(|push| now.minus(push.max_age))
            .min()
            .unwrap_or(now);
        let outcome = store.coarsen(now, &mut |session, hour| {
            hour.plus(Duration::from_hours(1)) > pushed_from
                || self.spared.contains(last_asked.insert((session.to_owned(), hour)))
        });
        if let Err(error) = outcome {
            tracing::warn!("an hour of history stays as it is: {error}");
            self.spared.extend(last_asked);
        }
    }
}
