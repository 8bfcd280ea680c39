use cgperf_proto as api;

use crate::source::Target;

/// All that it takes to open a session's events, at its start or again.
#[derive(Clone)]
pub struct Recipe {
    pub spec: api::SessionSpec,
    pub target: Target,
    pub is_declared: bool,
    /// By how much the CPU budget has divided the rate.
    pub slowdown: u64,
}

impl Recipe {
    pub fn slowdown_note(&self) -> Option<String> {
        let factor = self.slowdown;
        (factor > 1).then(|| format!("To keep within limits.cpu, it samples at 1/{factor} of the rate asked for. Sums of events stay right; counts of samples do not compare."))
    }
}
