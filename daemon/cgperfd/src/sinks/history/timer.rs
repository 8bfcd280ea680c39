//! When windows open and close, whatever is done to the wall clock meanwhile.

use std::time::Duration;

use cgperf_history::{Moment, Span, UnixMs, WINDOW};
use cgperf_record::Timestamp;

/// One moment on the wall clock, and on the clock that stamps samples.
#[derive(Clone, Copy)]
pub struct Now {
    pub moment: Moment,
    pub stamp: Timestamp,
}

impl Now {
    pub fn read() -> Self {
        Self { moment: Moment::now(), stamp: cgperf_kernel::now() }
    }
}

#[derive(Clone, Copy)]
pub struct WindowTimer {
    start: UnixMs,
    /// It ties the two clocks together.
    reference: Now,
}

impl WindowTimer {
    pub fn new(now: Now) -> Self {
        Self { start: now.moment.wall, reference: now }
    }

    pub fn has_jumped(&self, now: Now) -> bool {
        now.moment.has_jumped_since(self.reference.moment)
    }

    /// Windows end on round times, so that those of all hosts line up.
    fn round_end(&self) -> UnixMs {
        self.start.floor(WINDOW).plus(WINDOW)
    }

    /// When the open window ends, on the samples' clock.
    pub fn end(&self) -> Timestamp {
        let Now { moment, stamp } = self.reference;
        let ahead = self.round_end().nanoseconds().wrapping_sub(moment.wall.nanoseconds());
        Timestamp(stamp.0.wrapping_add(ahead))
    }

    /// The wall clock's time at a moment of the open window.
    pub fn wall_time_of(&self, time: Timestamp) -> UnixMs {
        let before_end = self.end().0.wrapping_sub(time.0) as i64;
        UnixMs(self.round_end().0.saturating_add_signed(-(before_end / 1_000_000)))
    }

    pub fn time_to_close(&self, now: Now) -> Duration {
        if self.has_jumped(now) {
            Duration::ZERO
        } else {
            Duration::from_nanos(self.end().0.saturating_sub(now.stamp.0))
        }
    }

    /// The open window so far. It is as long as it really lasted, so a jump leaves a gap after it.
    pub fn span(&self, now: Now) -> Span {
        let end = if self.has_jumped(now) {
            now.moment.wall_as_of(self.reference.moment)
        } else {
            now.moment.wall
        };
        Span { start: self.start, end: end.max(self.start.plus(Duration::from_millis(1))) }
    }

    /// For a window whose end has passed, however long ago.
    pub fn close_at_end(&mut self, now: Now) -> Span {
        let span = Span { start: self.start, end: self.round_end() };
        self.start = span.end;
        // A new reference moves the ends by up to a millisecond, and what has been gathered for
        // windows that are over was filed by the old ones.
        if !self.has_jumped(now) && self.end() > now.stamp {
            self.reference = now;
        }
        span
    }

    /// For the last window, and for one in which the clock has jumped.
    pub fn close_early(&mut self, now: Now) -> Span {
        let span = self.span(now);
        *self = Self::new(now);
        span
    }
}
