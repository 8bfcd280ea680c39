//! Keeps the daemon within its CPU budget by sampling less often.

use std::time::{Duration, Instant};

use hashbrown::HashMap;
use rustix::time::{ClockId, clock_gettime};

use super::Registry;

const PERIOD: Duration = Duration::from_secs(5);
/// More than any sample costs. A session that would be cheap even so is not what is to blame.
const DEAREST_SAMPLE: Duration = Duration::from_micros(100);
/// Periods well within the budget before a rate goes up again.
const CALM_PERIODS: u32 = 6;
const MAX_SLOWDOWN: u64 = 1 << 16;

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

pub struct Budget {
    since: (Instant, Duration),
    /// Each session's samples at that time.
    samples: HashMap<String, u64>,
    calm_periods: u32,
}

impl Default for Budget {
    fn default() -> Self {
        Self { since: (Instant::now(), cpu_time()), samples: HashMap::new(), calm_periods: 0 }
    }
}

impl Budget {
    pub fn enforce(&mut self, registry: &Registry) {
        if self.since.0.elapsed() < PERIOD {
            return;
        }
        let (began, spent) = std::mem::replace(&mut self.since, (Instant::now(), cpu_time()));
        let allowed = registry
            .config()
            .limits
            .cpu
            .unwrap_or(f64::max(1.0, registry.host.cpus.len() as f64 / 50.0));
        let share_of = |time: Duration| time.div_duration_f64(began.elapsed()) / allowed;
        let (usage, before) = (share_of(self.since.1 - spent), std::mem::take(&mut self.samples));
        let mut sessions = Vec::new();
        for session in registry.all() {
            let published = session.published();
            let samples = published
                .session
                .accounting
                .as_ref()
                .map_or(0, |it| it.samples.saturating_add(it.filtered).saturating_add(it.lost));
            self.samples.insert(session.name.clone(), samples);
            if published.is_running() {
                sessions.push((
                    samples.saturating_sub(*before.get(&session.name).unwrap_or(&0)),
                    published.slowdown,
                    session,
                ));
            }
        }
        sessions.sort_by_key(|(samples, ..)| std::cmp::Reverse(*samples));
        self.calm_periods = if usage < 0.25 { self.calm_periods + 1 } else { 0 };
        if usage > 1.0 {
            let factor = (usage.ceil().min(16.0) as u64).next_power_of_two();
            let busiest = sessions.first().map_or(0, |(samples, ..)| *samples);
            let is_costly = |samples: u64| {
                samples >= busiest / 2 && share_of(DEAREST_SAMPLE.mul_f64(samples as f64)) > 0.25
            };
            for (_, slowdown, session) in sessions
                .iter()
                .filter(|(samples, slowdown, _)| is_costly(*samples) && *slowdown < MAX_SLOWDOWN)
            {
                let outcome = if registry.set_slowdown(session, slowdown * factor) {
                    "its rate is lowered"
                } else {
                    "its rate cannot be lowered"
                };
                tracing::warn!(
                    session = session.name,
                    "the daemon takes {usage:.1} times limits.cpu, and {outcome}"
                );
            }
        } else if self.calm_periods >= CALM_PERIODS {
            self.calm_periods = 0;
            for (_, slowdown, session) in sessions.iter().filter(|(_, slowdown, _)| *slowdown > 1) {
                registry.set_slowdown(session, slowdown / 2);
            }
        }
    }
}
