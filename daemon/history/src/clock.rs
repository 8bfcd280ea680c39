//! The wall clock beside the steady one, which tells when the wall clock has been set.

use std::time::{Duration, Instant};

use crate::UnixMs;

/// Less than this is drift, or the time between reading the two clocks.
const SMALLEST_JUMP: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub struct Moment {
    pub wall: UnixMs,
    pub steady: Instant,
}

impl Moment {
    pub fn now() -> Self {
        Self { wall: UnixMs::now(), steady: Instant::now() }
    }

    /// What the wall clock would read now, had nobody set it since `earlier`.
    pub fn wall_as_of(self, earlier: Self) -> UnixMs {
        earlier.wall.plus(self.steady.duration_since(earlier.steady))
    }

    /// A host that was suspended looks the same.
    pub fn has_jumped_since(self, earlier: Self) -> bool {
        Duration::from_millis(self.wall.0.abs_diff(self.wall_as_of(earlier).0)) >= SMALLEST_JUMP
    }
}
