//! Sums and differences of accountings.

use crate::Accounting;

include!(concat!(env!("OUT_DIR"), "/counts.rs"));

impl Accounting {
    /// 0 for a name that is not among [`Self::COUNTS`].
    pub fn count(&self, name: &str) -> u64 {
        let place = Self::COUNTS.iter().position(|known| *known == name);
        place.map_or(0, |place| self.counts()[place])
    }

    pub fn set_count(&mut self, name: &str, count: u64) {
        if let Some(place) = Self::COUNTS.iter().position(|known| *known == name) {
            *self.counts_mut()[place] = count;
        }
    }

    fn combine(&mut self, other: &Self, combine: fn(u64, u64) -> u64) {
        for (count, others) in self.counts_mut().into_iter().zip(other.counts()) {
            *count = combine(*count, others);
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
        for (events, others) in [
            (&mut self.not_counted, &other.not_counted),
            (&mut self.not_supported, &other.not_supported),
        ] {
            for event in others {
                if !events.contains(event) {
                    events.push(event.clone());
                }
            }
        }
    }
}
