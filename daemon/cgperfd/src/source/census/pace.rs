//! How often a census is taken, and how many stacks it copies.

use std::time::Duration;

use crate::plan::Pacing;

const LONGEST_PERIOD: Duration = Duration::from_secs(10);
/// Of these the median counts, so that a burst of new threads does not slow it down.
const RECENT_SCANS: usize = 7;

pub struct Pace {
    pacing: Pacing,
    costs: [Duration; RECENT_SCANS],
    /// A running mean, for one scan.
    new_waits: f32,
    /// A power of two.
    pub slowdown: u32,
}

impl Pace {
    pub fn new(pacing: Pacing) -> Self {
        Self { pacing, costs: Default::default(), new_waits: 0.0, slowdown: 1 }
    }

    pub fn period(&self) -> Duration {
        self.pacing.period * self.slowdown
    }

    /// That of a thread in a new wait to be copied.
    pub fn chance(&self) -> f32 {
        (self.pacing.copies as f32 / self.new_waits).min(1.0)
    }

    /// `cost` is the scan's CPU time.
    pub fn note_scan(&mut self, cost: Duration, new_waits: usize) {
        self.new_waits += (new_waits as f32 - self.new_waits) / 2.0;
        self.costs.rotate_left(1);
        self.costs[RECENT_SCANS - 1] = cost;
        let mut sorted = self.costs;
        sorted.sort();
        let usage = sorted[RECENT_SCANS / 2].div_duration_f64(self.period()) / self.pacing.budget;
        if usage > 1.0 && self.period() < LONGEST_PERIOD / 2 {
            self.slowdown *= 2;
        } else if usage < 0.4 && self.slowdown > 1 {
            self.slowdown /= 2;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_falls_to_fit_the_budget_and_comes_back() {
        let mut pace =
            Pace::new(Pacing { period: Duration::from_millis(100), budget: 0.01, copies: 10 });
        let mut period_after = |scans, cost_us| {
            (0..scans).for_each(|_| pace.note_scan(Duration::from_micros(cost_us), 0));
            pace.period().as_millis()
        };
        assert_eq!(
            [period_after(20, 900), period_after(2, 50_000), period_after(20, 900)],
            [100; 3]
        );
        assert_eq!([period_after(20, 30_000), period_after(20, 300)], [3200, 100]);
    }
}
