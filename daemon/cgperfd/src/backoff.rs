//! Ever longer waits between attempts.

use std::time::Duration;

const FIRST: Duration = Duration::from_millis(500);
const LONGEST: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Backoff {
    failures: u32,
}

impl Backoff {
    pub fn has_failed(&self) -> bool {
        self.failures > 0
    }

    /// Counts a failure, and returns how long to wait after it.
    pub fn fail(&mut self) -> Duration {
        let wait = LONGEST.min(FIRST.saturating_mul(2_u32.saturating_pow(self.failures)));
        self.failures = self.failures.saturating_add(1);
        // A fleet's hosts all close their windows at once, and should not all retry at once.
        wait.mul_f64(0.5 + fastrand::f64() / 2.0)
    }
}
