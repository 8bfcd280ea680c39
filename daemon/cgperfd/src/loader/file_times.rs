//! When a file last changed, on the clock that records are stamped with.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

use cgperf_record::Timestamp;
use rustix::time::{ClockId, clock_gettime};

/// Files are stamped with the time of the last tick.
const LONGEST_TICK_NS: u64 = 10_000_000;

pub struct FileTimes {
    /// The last write was no earlier than this.
    pub written: Timestamp,
    /// Nothing has changed after this, not even by a copy that keeps the time of its original.
    pub settled: Timestamp,
}

impl FileTimes {
    pub fn of(stat: &Metadata) -> Self {
        let nanoseconds = |seconds, rest| i128::from(seconds) * 1_000_000_000 + i128::from(rest);
        let [wall, now] = [ClockId::Realtime, ClockId::Monotonic]
            .map(clock_gettime)
            .map(|time| nanoseconds(time.tv_sec, time.tv_nsec));
        // A time in the future is from another clock, and says nothing.
        let convert = |time: i128| {
            if time > wall { 0 } else { u64::try_from(now - (wall - time)).unwrap_or(0) }
        };
        let changed = convert(nanoseconds(stat.ctime(), stat.ctime_nsec()));
        Self {
            written: Timestamp(convert(nanoseconds(stat.mtime(), stat.mtime_nsec()))),
            settled: Timestamp(changed + LONGEST_TICK_NS),
        }
    }
}
