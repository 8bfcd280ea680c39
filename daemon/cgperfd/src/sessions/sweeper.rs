//! Trims and coarsens the history, on a thread that nobody waits for.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cgperf_history::{Moment, UnixMs};

use crate::budget::{Priority, Use};
use crate::session::Environment;

const FIRST_SWEEP: Duration = Duration::from_secs(1);
const INTERVAL: Duration = Duration::from_secs(10);
/// Coarsening cannot be undone, so a clock that has jumped must stay put for this long first.
const CLOCK_PROBATION: Duration = Duration::from_hours(1);

struct Sweeper {
    /// Hours of history that could not be coarsened.
    spared: BTreeSet<(String, UnixMs)>,
    last_sweep: Moment,
    clock_jumped: Option<Instant>,
}

pub fn start(env: &Arc<Environment>) -> io::Result<()> {
    let env = Arc::downgrade(env);
    let mut sweeper =
        Sweeper { spared: BTreeSet::new(), last_sweep: Moment::now(), clock_jumped: None };
    let run = move || {
        std::thread::sleep(FIRST_SWEEP);
        while env.upgrade().map(|env| sweeper.sweep(&env)).is_some() {
            std::thread::sleep(INTERVAL);
        }
    };
    std::thread::Builder::new().name("cgperf-sweep".into()).spawn(run).map(drop)
}

impl Sweeper {
    fn sweep(&mut self, env: &Environment) {
        let moment = Moment::now();
        if moment.has_jumped_since(self.last_sweep) {
            self.clock_jumped = Some(moment.steady);
        }
        self.last_sweep = moment;
        env.history.trim(moment.wall);
        let trusts_clock = self.clock_jumped.is_none_or(|time| time.elapsed() >= CLOCK_PROBATION);
        // Coarsening can wait for a time when there is room.
        if trusts_clock && env.budget.room(Use::History, Priority::Ordinary) > 0 {
            self.coarsen(env, moment.wall);
        }
    }

    fn coarsen(&mut self, env: &Environment, now: UnixMs) {
        // A push that is behind goes on from a fine window's end.
        let pushed_from =
            env.config().push.values().map(|push| now.minus(push.max_age)).min().unwrap_or(now);
        let mut last_asked = None;
        let outcome = env.history.coarsen(now, &mut |session, hour| {
            hour.plus(Duration::from_hours(1)) > pushed_from
                || self.spared.contains(last_asked.insert((session.to_owned(), hour)))
        });
        if let Err(error) = outcome {
            tracing::warn!("an hour of history stays as it is: {error}");
            self.spared.extend(last_asked);
        }
    }
}
