//! Two tables side by side, with each row as a share of its own table, and as a rate.

use std::time::Duration;

use indexmap::IndexMap;

use crate::{Counts, Hasher, Table, Value};

/// In standard deviations. With two, a table of a hundred unchanged rows would show five changes.
const NOISE: f64 = 3.0;

pub struct Change {
    pub cells: Vec<Value>,
    /// Before, then after.
    pub counts: [Counts; 2],
    /// From 0 to 1.
    pub shares: [f64; 2],
    /// A second.
    pub rates: [f64; 2],
    /// Sampling alone could have made the rates differ that much.
    pub is_noise: bool,
}

impl Change {
    pub fn rise(&self) -> f64 {
        self.shares[1] - self.shares[0]
    }

    pub fn rise_of_rate(&self) -> f64 {
        self.rates[1] - self.rates[0]
    }
}

pub struct Comparison {
    /// The keys, columns and ratios of both.
    pub heading: Table,
    pub sums: [Counts; 2],
    pub rates: [f64; 2],
    /// Those beyond noise first, and then the largest change of share.
    pub changes: Vec<Change>,
}

/// Takes samples to arrive at random, and at one rate on both sides.
fn is_noise(counts: &[Counts; 2], weight: Option<usize>, seconds: [f64; 2]) -> bool {
    let weights = counts.each_ref().map(|it| it.weight(weight) as f64);
    let of_sample = |side: usize| {
        (counts[side].samples > 0).then(|| weights[side] / counts[side].samples as f64)
    };
    let Some(either) = of_sample(0).or(of_sample(1)) else { return false };
    let rate = (weights[0] + weights[1]) / (seconds[0] + seconds[1]);
    let variance: f64 =
        (0..2).map(|side| rate * of_sample(side).unwrap_or(either) / seconds[side]).sum();
    (weights[1] / seconds[1] - weights[0] / seconds[0]).abs() <= NOISE * variance.sqrt()
}

impl Comparison {
    /// The tables must have been aligned. `elapsed` is the time that each covers.
    pub fn of(tables: [Table; 2], weight: Option<usize>, elapsed: [Duration; 2]) -> Self {
        let sums = [0, 1].map(|side| tables[side].sum());
        let is_sampled = tables.iter().any(|table| !table.remarks.is_exact);
        let zero = Counts { samples: 0, values: vec![0; tables[0].events.len()] };
        let (mut rows, mut heading) = (IndexMap::<_, _, Hasher>::default(), Table::default());
        for (side, mut table) in tables.into_iter().enumerate() {
            for row in table.rows.drain(..) {
                rows.entry(row.cells).or_insert_with(|| [zero.clone(), zero.clone()])[side]
                    .add(row.own.samples, &row.own.values);
            }
            heading = table;
        }

        let seconds = elapsed.map(|time| time.as_secs_f64().max(1e-9));
        let rates_of = |counts: &[Counts; 2]| {
            [0, 1].map(|side| counts[side].weight(weight) as f64 / seconds[side])
        };
        let change = |(cells, counts): (_, [Counts; 2])| {
            let shares = [0, 1].map(|side| {
                counts[side].weight(weight) as f64 / sums[side].weight(weight).max(1) as f64
            });
            let is_noise = is_sampled && is_noise(&counts, weight, seconds);
            Change { cells, rates: rates_of(&counts), counts, shares, is_noise }
        };
        let mut changes: Vec<_> = rows.into_iter().map(change).collect();
        changes.sort_by(|a, b| {
            a.is_noise.cmp(&b.is_noise).then(b.rise().abs().total_cmp(&a.rise().abs()))
        });
        Self { heading, rates: rates_of(&sums), sums, changes }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Event, Row};

    /// Each sample stands for 10 ms.
    fn table(rows: &[(&str, u64)]) -> Table {
        let row = |&(name, samples): &(&str, u64)| Row {
            cells: vec![name.into()],
            own: Counts { samples, values: vec![samples * 10_000_000] },
            total: None,
        };
        Table {
            events: vec![Event::counting("cpu")],
            rows: rows.iter().map(row).collect(),
            ..Table::default()
        }
    }

    #[test]
    fn a_function_is_unchanged_when_only_its_neighbour_slows() {
        let before = table(&[("steady", 3000), ("slow", 3000), ("rare", 12)]);
        let after = table(&[("steady", 510), ("slow", 1500), ("new", 40)]);
        let all = Comparison::of([before, after], Some(0), [60, 10].map(Duration::from_secs));
        let described: Vec<_> = (all.changes.iter())
            .map(|it| (it.cells[0].to_string(), (it.rise_of_rate() / 1e6).round(), it.is_noise))
            .collect();
        let expected = [
            ("slow", 1000.0, false),
            ("new", 40.0, false),
            ("steady", 10.0, true),
            ("rare", -2.0, true),
        ];
        assert_eq!(described, expected.map(|(name, ms, is_noise)| (name.to_owned(), ms, is_noise)));
        assert!(all.changes[2].rise() < -0.2);
    }

    #[test]
    fn exact_counts_have_no_noise() {
        let mut tables = [table(&[("f", 100)]), table(&[("f", 101)])];
        tables.iter_mut().for_each(|table| table.remarks.is_exact = true);
        assert!(!Comparison::of(tables, Some(0), [Duration::from_secs(1); 2]).changes[0].is_noise);
    }
}
