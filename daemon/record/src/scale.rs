//! What one count of an event stands for, where its PMU says.

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Scale {
    /// The bits of an `f64`, which would not be `Eq`.
    factor: u64,
    /// Such as `MiB`. It may be empty.
    pub unit: String,
}

impl Scale {
    pub fn new(factor: f64, unit: String) -> Self {
        Self { factor: factor.to_bits(), unit }
    }

    /// Rounds down. A whole factor is exact however large the count.
    pub fn apply(&self, count: u64) -> u64 {
        let factor = f64::from_bits(self.factor);
        let of_fraction = (count as f64 * factor.fract()) as u64;
        count.wrapping_mul(factor as u64).wrapping_add(of_fraction)
    }
}
