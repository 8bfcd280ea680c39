//! Two tables side by side, with each row as a share of its own table.

use indexmap::IndexMap;

use crate::{Counts, Hasher, Table, Value};

pub struct Change {
    pub cells: Vec<Value>,
    /// Before, then after.
    pub counts: [Counts; 2],
    /// From 0 to 1.
    pub shares: [f64; 2],
}

impl Change {
    pub fn rise(&self) -> f64 {
        self.shares[1] - self.shares[0]
    }
}

pub struct Comparison {
    /// The keys, columns and ratios of both.
    pub heading: Table,
    pub sums: [Counts; 2],
    /// The largest change of share first.
    pub changes: Vec<Change>,
}

impl Comparison {
    /// The tables must have been aligned.
    pub fn of(tables: [Table; 2], weight: Option<usize>) -> Self {
        let sums = [0, 1].map(|side| tables[side].sum());
        let zero = Counts { samples: 0, values: vec![0; tables[0].events.len()] };
        let (mut rows, mut heading) = (IndexMap::<_, _, Hasher>::default(), Table::default());
        for (side, mut table) in tables.into_iter().enumerate() {
            for row in table.rows.drain(..) {
                rows.entry(row.cells).or_insert_with(|| [zero.clone(), zero.clone()])[side]
                    .add(row.own.samples, &row.own.values);
            }
            heading = table;
        }
        let change = |(cells, counts): (_, [Counts; 2])| {
            let shares = [0, 1].map(|side| {
                counts[side].weight(weight) as f64 / sums[side].weight(weight).max(1) as f64
            });
            Change { cells, counts, shares }
        };
        let mut changes: Vec<_> = rows.into_iter().map(change).collect();
        changes.sort_by(|a, b| b.rise().abs().total_cmp(&a.rise().abs()));
        Self { heading, sums, changes }
    }
}
