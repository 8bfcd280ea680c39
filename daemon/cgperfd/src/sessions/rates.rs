//! Keeps sampling within its CPU budget by sampling less often.
//!
//! Only what a lower rate would save counts: the collectors' time, and the workers' time on samples.

use std::time::{Duration, Instant};

use hashbrown::HashMap;

use super::{Sessions, reopen};

const PERIOD: Duration = Duration::from_secs(5);
/// More than any sample costs. A session that would be cheap even so is not what is to blame.
const DEAREST_SAMPLE: Duration = Duration::from_micros(100);
/// Periods well within the budget before a rate goes up again.
const CALM_PERIODS: u32 = 6;
const MAX_SLOWDOWN: u64 = 1 << 16;

/// What one running session did in a period.
#[derive(Clone, Copy)]
struct Activity {
    samples: u64,
    slowdown: u64,
}

#[derive(Default)]
struct Policy {
    calm_periods: u32,
}

impl Policy {
    /// Each session's next slowdown, after a period in which sampling could have `allowed` of CPU time.
    fn decide(&mut self, spent: Duration, allowed: Duration, sessions: &[Activity]) -> Vec<u64> {
        let usage = spent.div_duration_f64(allowed);
        self.calm_periods = if usage < 0.25 { self.calm_periods + 1 } else { 0 };
        let may_recover = self.calm_periods >= CALM_PERIODS;
        if may_recover {
            self.calm_periods = 0;
        }
        let busiest = sessions.iter().map(|it| it.samples).max().unwrap_or(0);
        let mut slowdowns = Vec::new();
        for &Activity { samples, slowdown } in sessions {
            let is_costly =
                samples >= busiest / 2 && DEAREST_SAMPLE.mul_f64(samples as f64) > allowed / 4;
            slowdowns.push(if usage > 1.0 && is_costly && slowdown < MAX_SLOWDOWN {
                slowdown * (usage.ceil().min(16.0) as u64).next_power_of_two()
            } else if may_recover {
                (slowdown / 2).max(1)
            } else {
                slowdown
            });
        }
        slowdowns
    }
}

/// A session's running totals.
#[derive(Clone, Copy, Default)]
struct Reading {
    samples: u64,
    cpu_time: Duration,
}

pub struct Rates {
    policy: Policy,
    /// The start of the period. The rest is as it was then.
    since: Instant,
    collectors_time: Duration,
    readings: HashMap<String, Reading>,
}

impl Rates {
    pub fn new() -> Self {
        Self {
            policy: Policy::default(),
            since: Instant::now(),
            collectors_time: Duration::ZERO,
            readings: HashMap::new(),
        }
    }

    pub fn enforce(&mut self, sessions: &Sessions) {
        let period = self.since.elapsed();
        if period < PERIOD {
            return;
        }
        self.since = Instant::now();
        let collectors_time = sessions.capture.lock().collectors_cpu_time();
        let mut spent = collectors_time.saturating_sub(self.collectors_time);
        self.collectors_time = collectors_time;

        let earlier = std::mem::take(&mut self.readings);
        let mut running = sessions.all();
        running.retain(|session| session.published().is_running());
        let mut activities = Vec::new();
        for session in &running {
            let published = session.published();
            let accounting = published.session.accounting.as_ref();
            let samples = accounting
                .map_or(0, |it| it.samples.saturating_add(it.filtered).saturating_add(it.lost));
            let now = Reading { samples, cpu_time: session.sampling_cpu_time() };
            let before = earlier.get(&session.name).copied().unwrap_or_default();
            self.readings.insert(session.name.clone(), now);
            spent += now.cpu_time.saturating_sub(before.cpu_time);
            activities.push(Activity {
                samples: samples.saturating_sub(before.samples),
                slowdown: published.slowdown,
            });
        }

        let cpus = sessions
            .config()
            .limits
            .cpu
            .unwrap_or(f64::max(1.0, sessions.env.host.cpus.len() as f64 / 50.0));
        let allowed =
            Duration::try_from_secs_f64(period.as_secs_f64() * cpus).unwrap_or(Duration::MAX);
        for (session, slowdown) in
            running.iter().zip(self.policy.decide(spent, allowed, &activities))
        {
            let published = session.published();
            if slowdown > published.slowdown {
                let can_slow_down = published.footprint.is_some_and(|it| it.can_slow_down);
                let outcome = if can_slow_down {
                    "its rate is lowered"
                } else {
                    "its rate cannot be lowered"
                };
                let usage = spent.div_duration_f64(allowed);
                tracing::warn!(
                    session = session.name,
                    "sampling takes {usage:.1} times limits.cpu, and {outcome}"
                );
                if !can_slow_down {
                    continue;
                }
            }
            if slowdown != published.slowdown {
                reopen::set_slowdown(sessions, session, slowdown);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALLOWED: Duration = Duration::from_secs(1);

    fn at_full_rate(samples: u64) -> Activity {
        Activity { samples, slowdown: 1 }
    }

    #[test]
    fn only_the_busiest_sessions_are_slowed_and_by_enough() {
        let sessions = [1_000_000, 500_000, 499_999].map(at_full_rate);
        assert_eq!(Policy::default().decide(ALLOWED, ALLOWED, &sessions), [1, 1, 1]);
        assert_eq!(Policy::default().decide(ALLOWED * 3, ALLOWED, &sessions), [4, 4, 1]);
        assert_eq!(Policy::default().decide(ALLOWED * 99, ALLOWED, &sessions), [16, 16, 1]);
    }

    #[test]
    fn a_session_with_too_few_samples_to_be_the_cause_keeps_its_rate() {
        assert_eq!(Policy::default().decide(ALLOWED * 2, ALLOWED, &[at_full_rate(2400)]), [1]);
        assert_eq!(Policy::default().decide(ALLOWED * 2, ALLOWED, &[at_full_rate(2600)]), [2]);
    }

    #[test]
    fn a_rate_doubles_after_six_calm_periods_in_a_row() {
        let mut policy = Policy::default();
        let slowed = [Activity { samples: 10, slowdown: 8 }];
        let percents = [1, 1, 1, 50, 1, 1, 1, 1, 1, 1, 1];
        let decided =
            percents.map(|percent| policy.decide(ALLOWED * percent / 100, ALLOWED, &slowed)[0]);
        assert_eq!(decided, [8, 8, 8, 8, 8, 8, 8, 8, 8, 4, 8]);
    }
}
