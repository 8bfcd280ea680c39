//! The answer to a query.

use std::cmp::Reverse;

use indexmap::IndexMap;

use crate::{Hasher, Key, Text, Value};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    pub name: Text,
    /// It counts nanoseconds rather than occurrences.
    pub is_time: bool,
    /// It is there to be divided by or weighted by, and would crowd a table of text.
    pub is_secondary: bool,
}

impl Event {
    pub fn counting(name: &str) -> Self {
        Self { name: name.into(), is_time: false, is_secondary: false }
    }

    pub fn secondary(name: &str) -> Self {
        Self { is_secondary: true, ..Self::counting(name) }
    }
}

/// A derived column, such as instructions per cycle.
#[derive(Clone, Debug, PartialEq)]
pub struct Ratio {
    pub name: Text,
    /// Indexes into the table's events.
    pub numerator: usize,
    pub denominator: usize,
    pub scale: f64,
}

impl Ratio {
    /// `None` where the denominator counted nothing.
    pub fn of(&self, counts: &Counts) -> Option<f64> {
        let value = |event: usize| counts.values.get(event).map(|&value| value as f64);
        Some(
            self.scale * value(self.numerator)?
                / value(self.denominator).filter(|&value| value > 0.0)?,
        )
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub samples: u64,
    /// A sum for each of the table's events.
    pub values: Vec<u64>,
}

impl Counts {
    pub fn add(&mut self, samples: u64, values: &[u64]) {
        self.samples += samples;
        self.values.resize(values.len().max(self.values.len()), 0);
        self.values.iter_mut().zip(values).for_each(|(sum, value)| *sum = sum.wrapping_add(*value));
    }

    /// One event's sum, or without one the samples.
    pub fn weight(&self, event: Option<usize>) -> u64 {
        event.map_or(self.samples, |event| self.values.get(event).copied().unwrap_or(0))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Row {
    /// A value for each of the table's keys.
    pub cells: Vec<Value>,
    pub own: Counts,
    /// With that of everything it calls.
    pub total: Option<Counts>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Table {
    pub keys: Vec<Key>,
    pub events: Vec<Event>,
    pub ratios: Vec<Ratio>,
    pub rows: Vec<Row>,
    /// The sum over all samples, where rows overlap.
    pub whole: Option<Counts>,
}

impl Table {
    /// Heaviest first.
    pub fn sort(&mut self, event: Option<usize>) {
        self.rows.sort_by_cached_key(|row| {
            let total = row.total.as_ref().map(|total| total.weight(event));
            Reverse((row.own.weight(event), row.own.values.first().copied(), total))
        });
    }

    /// Drops the other columns, and the ratios that use them.
    pub fn retain_events(&mut self, keep: impl Fn(usize) -> bool) {
        let kept: Vec<usize> = (0..self.events.len()).filter(|&event| keep(event)).collect();
        self.events = kept.iter().map(|&event| self.events[event].clone()).collect();
        for counts in self
            .rows
            .iter_mut()
            .flat_map(|row| row.total.iter_mut().chain([&mut row.own]))
            .chain(&mut self.whole)
        {
            counts.values = kept.iter().map(|&event| counts.weight(Some(event))).collect();
        }
        let moved = |ratio: &Ratio| {
            let place = |event| kept.binary_search(event).ok();
            Some(Ratio {
                numerator: place(&ratio.numerator)?,
                denominator: place(&ratio.denominator)?,
                ..ratio.clone()
            })
        };
        self.ratios = self.ratios.iter().filter_map(moved).collect();
    }

    pub fn sum(&self) -> Counts {
        let mut sum = Counts { samples: 0, values: vec![0; self.events.len()] };
        let rows = self.rows.iter().filter(|_| self.whole.is_none()).map(|row| &row.own);
        rows.chain(&self.whole).for_each(|counts| sum.add(counts.samples, &counts.values));
        sum
    }

    /// Adds a table that has the same keys and events.
    pub fn merge(&mut self, other: Table) {
        let mut merged: IndexMap<Vec<Value>, Row, Hasher> = IndexMap::default();
        for row in std::mem::take(&mut self.rows).into_iter().chain(other.rows) {
            let empty = || Row { cells: row.cells.clone(), own: Counts::default(), total: None };
            let sum = merged.entry(row.cells.clone()).or_insert_with(empty);
            sum.own.add(row.own.samples, &row.own.values);
            if let Some(total) = row.total {
                sum.total.get_or_insert_default().add(total.samples, &total.values);
            }
        }
        let mut whole = self.whole.take();
        other
            .whole
            .iter()
            .for_each(|counts| whole.get_or_insert_default().add(counts.samples, &counts.values));
        *self = Table { rows: merged.into_values().collect(), whole, ..other };
    }
}
