//! How long the kernel keeps events stopped for interrupting too often. Their running time goes on meanwhile.

use std::time::Duration;

use cgperf_record::{EventId, Timestamp};

/// One CPU has few events at a time, and a tick releases them all.
const MOST_THROTTLED: usize = 64;

#[derive(Clone, Copy, Debug)]
struct Throttle {
    stream: EventId,
    since: Timestamp,
    layout: u32,
}

/// An event of this layout was stopped for this long.
pub struct Stop {
    pub layout: u32,
    pub ns: u64,
}

/// Those of one ring that have not ended.
#[derive(Clone, Debug, Default)]
pub struct Throttles(Vec<Throttle>);

impl Throttles {
    pub fn begin(&mut self, stream: EventId, since: Timestamp, layout: u32) {
        if self.0.len() < MOST_THROTTLED {
            self.0.push(Throttle { stream, since, layout });
        }
    }

    /// Ends that of `stream`, and any that are over a tick old. An event that leaves its CPU is
    /// released only when it comes back, if it ever does, and it misses nothing in between.
    pub fn end(&mut self, stream: EventId, now: Timestamp, tick: Duration) -> Vec<Stop> {
        let tick = tick.as_nanos() as u64;
        let age = |throttle: &Throttle| now.0.saturating_sub(throttle.since.0);
        let ended = self.0.extract_if(.., |it| it.stream == stream || age(it) > tick);
        ended.map(|it| Stop { layout: it.layout, ns: age(&it).min(tick) }).collect()
    }
}
