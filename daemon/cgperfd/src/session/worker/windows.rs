//! Closes the windows of history that a round has passed the end of.

use std::sync::Arc;
use std::time::Duration;

use cgperf_history::Starvations;

use cgperf_record::Timestamp;

use super::Worker;
use crate::session::live::OwnCounts;
use crate::sinks::history::Now;

/// A window that closes later than this was held up.
const LATE: Duration = Duration::from_secs(2);
const LATE_NOTE: &str = "The daemon was held up, and read some of this time late. Samples are \
                         filed under the time when they were taken. Counts and throttling are \
                         spread evenly over the delay, and losses filed at its start.";

/// What was read from running totals, and is known only to have happened between two times.
pub struct Unstamped {
    pub from: Timestamp,
    pub until: Timestamp,
    pub counts: Vec<OwnCounts>,
    pub starvation: Starvations,
}

impl Unstamped {
    /// Takes out the part from before `time`, as if all had happened at a steady rate.
    fn split_off(&mut self, time: Timestamp) -> Self {
        let whole = self.until.0.saturating_sub(self.from.0).max(1);
        let elapsed = time.0.saturating_sub(self.from.0).min(whole);
        let mut counts = Vec::new();
        for OwnCounts { cgroup, counts: all } in &mut self.counts {
            let part: Vec<_> = all
                .iter()
                .map(|&it| (u128::from(it) * u128::from(elapsed) / u128::from(whole)) as u64)
                .collect();
            all.iter_mut().zip(&part).for_each(|(left, taken)| *left -= taken);
            counts.push(OwnCounts { cgroup: cgroup.clone(), counts: part });
        }
        // Some of this was read less often than every round, so it is split only for a long delay.
        let starvation = if self.until.0.saturating_sub(time.0) > LATE.as_nanos() as u64 {
            self.starvation.split_off(elapsed as f64 / whole as f64)
        } else {
            std::mem::take(&mut self.starvation)
        };
        let part = Self { from: self.from, until: time, counts, starvation };
        self.from = self.from.max(time);
        part
    }
}

impl Worker {
    pub(super) fn add_unstamped(&mut self, unstamped: Unstamped) {
        for OwnCounts { cgroup, counts } in &unstamped.counts {
            Arc::make_mut(&mut self.sums).add_counts(cgroup, counts);
        }
        self.add_starvation(&unstamped.starvation);
    }

    /// Each that ends by `complete`. After a stall there are several.
    pub(super) fn close_windows(
        &mut self,
        complete: Timestamp,
        horizon: Timestamp,
        unstamped: &mut Unstamped,
    ) {
        self.env.catalog.catch_up();
        while let Some(end) =
            self.windows.as_ref().map(|it| it.timer.end()).filter(|end| *end <= complete)
        {
            let is_late = complete.0 - end.0 > LATE.as_nanos() as u64;
            self.add_unstamped(unstamped.split_off(end));
            let members = (!is_late && self.sums.schema.is_off_cpu())
                .then(|| self.live.definition.target.threads());
            self.sampling(|worker| {
                let sums = Arc::make_mut(&mut worker.sums);
                worker.aggregator.advance(end, horizon, sums, &mut worker.sinks);
                worker.aggregator.checkpoint(end, members, sums, &mut worker.sinks);
            });
            self.update_status();
            if let Some(windows) = &mut self.windows {
                if is_late {
                    windows.note(LATE_NOTE.into());
                }
                windows.close_at_end(Arc::make_mut(&mut self.sums), &self.accounts, Now::read());
            }
            self.forget_closed_windows();
        }
    }

    pub(super) fn close_window_if_clock_jumped(&mut self) {
        let now = Now::read();
        if !self.windows.as_ref().is_some_and(|windows| windows.timer.has_jumped(now)) {
            return;
        }
        self.update_status();
        if let Some(windows) = &mut self.windows {
            let span = windows.close_early(Arc::make_mut(&mut self.sums), &self.accounts, now);
            tracing::warn!(
                session = self.status.name,
                "the clock jumped from {} to {}, which is a gap in the history",
                span.end,
                now.moment.wall
            );
        }
        self.forget_closed_windows();
    }

    /// Forgets what the history has: from the start in a declared or restored session, and in others
    /// once the sums are half full.
    pub(super) fn forget_closed_windows(&mut self) {
        let Some(windows) = &mut self.windows else { return };
        self.keeps_only_open_window |=
            self.sums.is_half_full() && windows.writer.outcome().trouble.is_none();
        if self.keeps_only_open_window {
            self.taps.retain(|tap| {
                tap.upgrade().map(|tap| tap.add_forgotten(self.generation, &self.sums)).is_some()
            });
            self.generation += 1;
            let sums = Arc::make_mut(&mut self.sums);
            sums.forget_rows();
            self.aggregator.resolver.forget_late_frames();
            self.memory.limit(sums);
            windows.start_from_nothing();
        }
    }
}

#[cfg(test)]
mod tests {
    use cgperf_kernel::cgroup::CgroupPath;

    use super::*;

    #[test]
    fn counts_that_were_read_late_are_spread_over_their_windows_and_add_up() {
        const SECOND: u64 = 1_000_000_000;
        let counts = vec![OwnCounts { cgroup: CgroupPath::root(), counts: vec![1001] }];
        let mut rest = Unstamped {
            from: Timestamp(5 * SECOND),
            until: Timestamp(30 * SECOND),
            counts,
            starvation: Starvations::default(),
        };
        let parts = [10, 20].map(|end| rest.split_off(Timestamp(end * SECOND)).counts[0].counts[0]);
        assert_eq!((parts, rest.counts[0].counts[0]), ([200, 400], 401));
    }
}
