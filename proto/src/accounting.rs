//! Sums and differences of accountings.

use crate::Accounting;

impl Accounting {
    fn counts(&mut self) -> [&mut u64; 21] {
        let Self {
            samples,
            lost,
            source_lost,
            filtered,
            pmu_throttled,
            pmu_dropped,
            stream_dropped,
            folded,
            foreign,
            undecided,
            malformed,
            sideband_lost,
            late_threads,
            readings_lost,
            spool_dropped,
            aux_truncated,
            aux_collisions,
            aux_partial,
            aux_unknown_packets,
            truncated_stacks,
            history_dropped,
            counted: _,
            unattributed: _,
            running: _,
            not_counted: _,
            streams: _,
        } = self;
        [
            samples,
            lost,
            source_lost,
            filtered,
            pmu_throttled,
            pmu_dropped,
            stream_dropped,
            folded,
            foreign,
            undecided,
            malformed,
            sideband_lost,
            late_threads,
            readings_lost,
            spool_dropped,
            aux_truncated,
            aux_collisions,
            aux_partial,
            aux_unknown_packets,
            truncated_stacks,
            history_dropped,
        ]
    }

    fn combine(&mut self, other: &Self, combine: fn(u64, u64) -> u64) {
        for (count, others) in self.counts().into_iter().zip(other.clone().counts()) {
            *count = combine(*count, *others);
        }
        for (counts, others) in
            [(&mut self.counted, &other.counted), (&mut self.unattributed, &other.unattributed)]
        {
            for (event, others) in others {
                let count = counts.entry(event.clone()).or_default();
                *count = combine(*count, *others);
            }
        }
    }

    /// Leaves what has been counted since `earlier`.
    pub fn subtract(&mut self, earlier: &Self) {
        self.combine(earlier, u64::saturating_sub);
    }

    /// Adds another host's, or another interval's. Of two shares of time on the PMU, the less stays.
    pub fn add(&mut self, other: &Self) {
        self.combine(other, u64::saturating_add);
        for (event, &share) in &other.running {
            self.running.entry(event.clone()).and_modify(|it| *it = it.min(share)).or_insert(share);
        }
        for event in &other.not_counted {
            if !self.not_counted.contains(event) {
                self.not_counted.push(event.clone());
            }
        }
    }
}
