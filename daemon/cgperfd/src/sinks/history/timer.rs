//! When windows open and close, whatever is done to the wall clock meanwhile.

use std::time::Duration;

use cgperf_history::{Moment, Span, UnixMs};

pub const WINDOW: Duration = Duration::from_secs(10);

pub struct WindowTimer {
    start: UnixMs,
    /// A little after `start`, where that is a round time.
    opened: Moment,
}

impl WindowTimer {
    pub fn new(now: Moment) -> Self {
        Self { start: now.wall, opened: now }
    }

    pub fn has_jumped(&self, now: Moment) -> bool {
        now.has_jumped_since(self.opened)
    }

    /// Windows end on round times, so that those of all hosts line up, and when the clock jumps.
    pub fn time_to_close(&self, now: Moment) -> Duration {
        if self.has_jumped(now) {
            return Duration::ZERO;
        }
        self.start.floor(WINDOW).plus(WINDOW).since(now.wall)
    }

    /// The open window so far. It is as long as it really lasted, so a jump leaves a gap after it.
    pub fn span(&self, now: Moment) -> Span {
        let end = if self.has_jumped(now) { now.wall_as_of(self.opened) } else { now.wall };
        Span { start: self.start, end: end.max(self.start.plus(Duration::from_millis(1))) }
    }

    /// Opens the next window, and returns the span of the one that ends.
    pub fn close(&mut self, now: Moment, is_last: bool) -> Span {
        let mut span = self.span(now);
        if self.has_jumped(now) {
            *self = Self::new(now);
            return span;
        }
        if !is_last && now.wall.floor(WINDOW) > span.start {
            span.end = now.wall.floor(WINDOW);
        }
        *self = Self { start: span.end, opened: now };
        span
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jump_of_the_clock_ends_the_window_and_is_in_none() {
        const START: u64 = 1_800_000_000_000;
        let origin = std::time::Instant::now();
        let at = |steady_ms, wall_ms| Moment {
            steady: origin + Duration::from_millis(steady_ms),
            wall: UnixMs(wall_ms),
        };
        let span = |start, end| Span { start: UnixMs(start), end: UnixMs(end) };
        let mut timer = WindowTimer::new(at(0, START + 4000));
        assert_eq!(timer.time_to_close(at(1000, START + 5000)), Duration::from_secs(5));
        assert_eq!(
            timer.close(at(6002, START + 10_002), false),
            span(START + 4000, START + 10_000)
        );

        let ahead = START + 7_200_000;
        assert_eq!(timer.time_to_close(at(8000, ahead + 12_000)), Duration::ZERO);
        assert_eq!(
            timer.close(at(8000, ahead + 12_000), false),
            span(START + 10_000, START + 12_000)
        );

        assert_eq!(timer.time_to_close(at(11_000, START + 15_000)), Duration::ZERO);
        assert_eq!(
            timer.close(at(11_000, START + 15_000), false),
            span(ahead + 12_000, ahead + 15_000)
        );
        assert_eq!(
            timer.close(at(16_001, START + 20_001), false),
            span(START + 15_000, START + 20_000)
        );
    }
}
