//! Syncs, sums up and trims the history, on threads that nobody waits for.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cgperf_history::{Moment, Protection, Roller, Work};

use crate::budget::{Priority, Use};
use crate::session::Environment;

const FIRST_SWEEP: Duration = Duration::from_secs(1);
const INTERVAL: Duration = Duration::from_secs(10);
const SYNC_INTERVAL: Duration = Duration::from_secs(30);
/// Coarsening cannot be undone, so a clock that has jumped must stay put for this long first.
const CLOCK_PROBATION: Duration = Duration::from_hours(1);
/// For each second that it computes, the thread rests this many.
const REST: u32 = 3;
const REST_FROM_UPGRADE: u32 = 50;

struct Sweeper {
    roller: Roller,
    last_sweep: Moment,
    clock_jumped: Option<Instant>,
    next_tidying: Instant,
    next_upgrade: Instant,
}

/// It has its own thread, since a rollup can take long on a starved host.
fn start_syncing(env: &Environment) -> io::Result<()> {
    let store = Arc::downgrade(&env.history);
    let run = move || {
        while store.upgrade().map(|store| store.sync()).is_some() {
            std::thread::sleep(SYNC_INTERVAL);
        }
    };
    std::thread::Builder::new().name("cgperf-sync".into()).spawn(run).map(drop)
}

pub fn start(env: &Arc<Environment>) -> io::Result<()> {
    start_syncing(env)?;
    let (env, now) = (Arc::downgrade(env), Moment::now());
    let mut sweeper = Sweeper {
        roller: Roller::default(),
        last_sweep: now,
        clock_jumped: None,
        next_tidying: now.steady,
        next_upgrade: now.steady,
    };
    let run = move || {
        std::thread::sleep(FIRST_SWEEP);
        while let Some(rest) = env.upgrade().map(|env| sweeper.sweep(&env)) {
            std::thread::sleep(rest.min(INTERVAL));
        }
    };
    std::thread::Builder::new().name("cgperf-sweep".into()).spawn(run).map(drop)
}

impl Sweeper {
    /// Returns how long to rest.
    fn sweep(&mut self, env: &Environment) -> Duration {
        let moment = Moment::now();
        if moment.has_jumped_since(self.last_sweep) {
            self.clock_jumped = Some(moment.steady);
        }
        self.last_sweep = moment;
        if moment.steady >= self.next_tidying {
            self.next_tidying = moment.steady + INTERVAL;
            self.tidy(env, moment);
        }
        // Rollups can wait for a time when there is room.
        let has_room = env.budget.room(Use::History, Priority::Declared) > 0;
        has_room.then(|| self.roll(env)).flatten().unwrap_or_else(|| {
            self.roller.free_memory();
            INTERVAL
        })
    }

    fn tidy(&self, env: &Environment, Moment { wall, .. }: Moment) {
        // A push that is behind needs windows.
        let pushed_from = env.config().push.values().map(|push| wall.minus(push.max_age)).min();
        let protection = Protection {
            windows_from: pushed_from.unwrap_or(cgperf_history::UnixMs::MAX),
            trusts_clock: self.clock_jumped.is_none_or(|time| time.elapsed() >= CLOCK_PROBATION),
        };
        env.history.coarsen(wall, protection);
        env.history.trim(wall);
    }

    /// Returns how long to rest, if there may be more to do.
    fn roll(&mut self, env: &Environment) -> Option<Duration> {
        let before = cgperf_kernel::thread_cpu_time();
        let spent = || cgperf_kernel::thread_cpu_time().saturating_sub(before);
        if self.roller.step(&env.history, Work::Current) {
            return Some(spent() * REST);
        }
        if Instant::now() >= self.next_upgrade {
            self.roller.step(&env.history, Work::Upgrade).then_some(())?;
            self.next_upgrade = Instant::now() + spent() * REST_FROM_UPGRADE;
        }
        Some(self.next_upgrade.saturating_duration_since(Instant::now()))
    }
}
