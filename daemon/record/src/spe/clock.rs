//! From ticks of the CPU's timer to perf's own clock.

use crate::{Timestamp, Words};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TimeConversion {
    pub shift: u16,
    pub multiplier: u32,
    pub zero: u64,
    /// For a timer of under 64 bits: a recent reading, and the mask of its width.
    pub short: Option<(u64, u64)>,
}

impl TimeConversion {
    /// Reads the body of perf's `TIME_CONV` record, whose second half is newer.
    pub fn from_record(body: &[u8]) -> Option<Self> {
        let word = |index| Words::new(body).get(index);
        let short =
            word(3).zip(word(4)).filter(|_| word(5).is_some_and(|flags| flags >> 8 & 1 == 1));
        Some(Self { shift: word(0)? as u16, multiplier: word(1)? as u32, zero: word(2)?, short })
    }

    pub fn time_of(&self, ticks: u64) -> Timestamp {
        let ticks = self.short.map_or(ticks, |(recent, mask)| {
            // That reading is renewed about once an hour, so a record can be older than it.
            let ahead = ticks.wrapping_sub(recent) & mask;
            recent.wrapping_add(if ahead > mask / 2 { ahead | !mask } else { ahead })
        });
        let scaled =
            (u128::from(ticks) * u128::from(self.multiplier)).unbounded_shr(self.shift.into());
        Timestamp(self.zero.wrapping_add(scaled as u64))
    }
}
