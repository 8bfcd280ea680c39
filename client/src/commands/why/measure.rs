//! A rate before a range and during it, and whether the two differ by more than noise.

/// In standard deviations, which are themselves estimated from a dozen steps.
const NOISE: f64 = 4.5;
/// With fewer, samples are taken to come at random.
const LEAST_STEPS: usize = 6;
/// A change counts from this part of what there was, or from nearly a whole thread or CPU.
const LEAST_PART: f64 = 0.15;
const NEARLY_ONE: f64 = 0.9;

/// Seconds of CPU or of waiting, in one range.
#[derive(Clone, Debug, Default)]
pub struct Series {
    pub sum: f64,
    /// The time that the history has of the range.
    pub elapsed: f64,
    /// For each whole step, its seconds a second.
    pub steps: Vec<f64>,
    pub step_seconds: f64,
}

impl Series {
    fn rate(&self) -> f64 {
        self.sum / self.elapsed.max(1e-9)
    }

    /// That of a mean over one second.
    fn variance(&self) -> Option<f64> {
        let count = Some(self.steps.len()).filter(|&count| count >= LEAST_STEPS)? as f64;
        let mean = self.steps.iter().sum::<f64>() / count;
        let squares: f64 = self.steps.iter().map(|rate| (rate - mean).powi(2)).sum();
        Some(squares / (count - 1.0) * self.step_seconds)
    }
}

/// How it was sampled.
#[derive(Clone, Copy)]
pub struct Precision {
    /// The seconds that one sample stands for.
    pub quantum: f64,
    /// No smaller change of the rate is worth a word.
    pub least_change: f64,
}

impl Precision {
    pub const OF_CPU: Self = Self { quantum: 0.01, least_change: 0.02 };
    pub const OF_WAITS: Self = Self { quantum: 0.1, least_change: 0.1 };
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Measure {
    pub before: f64,
    pub during: f64,
    pub has_changed: bool,
}

impl Measure {
    /// Noise is how much the rate varied by itself beforehand. An incident's own ups and downs do not count.
    pub fn of([before, during]: &[Series; 2], precision: Precision) -> Self {
        let (rates, pooled) = (
            [before.rate(), during.rate()],
            (before.sum + during.sum) / (before.elapsed + during.elapsed),
        );
        let change = (rates[1] - rates[0]).abs();
        let variance = before.variance().unwrap_or(pooled * precision.quantum);
        let of_means = variance * (1.0 / before.elapsed + 1.0 / during.elapsed);
        // What was steady, or absent, must still be seen in more than a few samples.
        let of_change = change * precision.quantum / during.elapsed;
        let is_large = change >= precision.least_change
            && (change >= LEAST_PART * rates[0] || change >= NEARLY_ONE);
        let has_changed = is_large && change > NOISE * of_means.max(of_change).sqrt();
        Self { before: rates[0], during: rates[1], has_changed }
    }

    pub fn rise(self) -> f64 {
        self.during - self.before
    }

    pub fn has_risen(self) -> bool {
        self.has_changed && self.rise() > 0.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn series(steps: impl Iterator<Item = f64>) -> Series {
        let steps: Vec<_> = steps.take(12).collect();
        Series { sum: 5.0 * steps.iter().sum::<f64>(), elapsed: 60.0, steps, step_seconds: 5.0 }
    }

    #[test]
    fn a_bursty_service_has_not_changed_and_a_steady_one_has_by_one_thread() {
        let mut random = fastrand::Rng::with_seed(3);
        let mut bursty = || series(std::iter::repeat_with(|| 4.0 * random.f64().powi(2)));
        let alarms = (0..1000)
            .filter(|_| Measure::of(&[bursty(), bursty()], Precision::OF_WAITS).has_changed);
        assert!(alarms.count() <= 10);

        let steady = |rate| series(std::iter::repeat(rate));
        assert!(Measure::of(&[steady(100.0), steady(101.0)], Precision::OF_WAITS).has_risen());
        assert!(!Measure::of(&[steady(1.0), steady(1.1)], Precision::OF_CPU).has_changed);
        let spike = series([3.0].into_iter().chain(std::iter::repeat(0.0)));
        assert!(Measure::of(&[steady(0.0), spike], Precision::OF_WAITS).has_risen());
    }
}
