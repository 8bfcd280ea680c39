use std::time::{Duration, Instant};

use cgperf_history::{Moment, Span, UnixMs};
use cgperf_record::Timestamp;

use super::timer::{Now, WindowTimer};

const HOUR_MS: u64 = 3_600_000;

/// The host booted when the wall clock read 1000 s.
struct Clocks(Instant);

impl Clocks {
    fn at(&self, uptime_ms: u64) -> Now {
        self.set_ahead(uptime_ms, 0)
    }

    fn set_ahead(&self, uptime_ms: u64, by_ms: u64) -> Now {
        let moment = Moment {
            wall: UnixMs(1_000_000 + uptime_ms + by_ms),
            steady: self.0 + Duration::from_millis(uptime_ms),
        };
        Now { moment, stamp: Timestamp(uptime_ms * 1_000_000) }
    }
}

fn span(start_ms: u64, end_ms: u64) -> Span {
    Span { start: UnixMs(1_000_000 + start_ms), end: UnixMs(1_000_000 + end_ms) }
}

#[test]
fn the_first_window_ends_on_a_round_time() {
    let clocks = Clocks(Instant::now());
    let timer = WindowTimer::new(clocks.at(3_500));
    assert_eq!(timer.end(), Timestamp(10_000_000_000));
    assert_eq!(timer.time_to_close(clocks.at(4_000)), Duration::from_secs(6));
    assert_eq!(timer.span(clocks.at(4_000)), span(3_500, 4_000));
}

#[test]
fn after_a_stall_each_window_that_was_missed_closes_at_its_own_end() {
    let clocks = Clocks(Instant::now());
    // The wall clock has only whole milliseconds.
    let woken = Now { stamp: Timestamp(38_000_900_000), ..clocks.at(38_000) };
    let mut timer = WindowTimer::new(clocks.at(5_000));
    let mut closed = Vec::new();
    while timer.time_to_close(woken).is_zero() {
        closed.push((timer.end().0 as f64 / 1e9, timer.close_at_end(woken)));
    }
    assert_eq!(
        closed,
        [(10.0, span(5_000, 10_000)), (20.0, span(10_000, 20_000)), (30.0, span(20_000, 30_000))]
    );
    assert_eq!(timer.span(woken), span(30_000, 38_000));
}

#[test]
fn a_jump_of_the_clock_leaves_a_gap_and_no_long_window() {
    let clocks = Clocks(Instant::now());
    let (mut timer, jumped) =
        (WindowTimer::new(clocks.at(1_000)), clocks.set_ahead(4_000, HOUR_MS));
    assert_eq!(timer.time_to_close(jumped), Duration::ZERO);
    assert_eq!(timer.close_early(jumped), span(1_000, 4_000));
    assert_eq!(timer.end(), Timestamp(10_000_000_000));
    assert_eq!(
        timer.close_at_end(clocks.set_ahead(10_001, HOUR_MS)),
        span(HOUR_MS + 4_000, HOUR_MS + 10_000)
    );
}
