//! The answer to a query.

use std::cmp::Reverse;

use indexmap::IndexMap;

use crate::{Hasher, Key, Ratio, Remarks, Text, Value};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    pub name: Text,
    /// It counts nanoseconds rather than occurrences.
    pub is_time: bool,
    /// It is there to be divided by or weighted by, and would crowd a table of text.
    pub is_secondary: bool,
}

impl Event {
    /// The time that a census finds threads off the CPU.
    pub const WAIT: &str = "wait";
    /// The same, timed at each switch.
    pub const OFF_CPU: &str = "off-cpu";
    /// The bytes that were touched in a session, and are still resident.
    pub const RETAINED: &str = "retained";

    pub fn is_waiting(&self) -> bool {
        self.is_time && [Self::WAIT, Self::OFF_CPU].contains(&&*self.name)
    }

    /// As pprof names it.
    pub fn unit(&self) -> &'static str {
        match &*self.name {
            _ if self.is_time => "nanoseconds",
            Self::RETAINED => "bytes",
            _ => "count",
        }
    }

    pub fn counting(name: &str) -> Self {
        Self { name: name.into(), is_time: false, is_secondary: false }
    }

    /// Its name, in the letters that every store of profiles takes.
    pub fn identifier(&self) -> String {
        self.name.replace(|c: char| !c.is_ascii_alphanumeric(), "_")
    }

    pub fn secondary(name: &str) -> Self {
        Self { is_secondary: true, ..Self::counting(name) }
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
    pub remarks: Remarks,
}

impl Table {
    /// About what its rows take, apart from the stacks that they share with their profile.
    pub fn bytes(&self) -> usize {
        let of_cells = self.keys.len() * (size_of::<Value>() + 48);
        self.rows.len() * (size_of::<Row>() + of_cells + 16 * self.events.len() + 48)
    }

    /// Heaviest first.
    pub fn sort(&mut self, event: Option<usize>) {
        self.rows.sort_by_cached_key(|row| {
            let total = row.total.as_ref().map(|total| total.weight(event));
            Reverse((row.own.weight(event), row.own.values.first().copied(), total))
        });
    }

    /// Heaviest first, with all that each row calls.
    pub fn sort_by_total(&mut self, event: Option<usize>) {
        self.sort(event);
        self.rows.sort_by_key(|row| Reverse(row.total.as_ref().unwrap_or(&row.own).weight(event)));
    }

    /// Rows then overlap.
    pub fn take_totals_as_own(&mut self) {
        self.whole = Some(self.sum());
        for row in &mut self.rows {
            row.own = row.total.take().unwrap_or_else(|| row.own.clone());
        }
    }

    /// Drops the other columns, and the ratios that use them.
    pub fn retain_events(&mut self, keep: impl Fn(usize) -> bool) {
        let kept: Vec<usize> = (0..self.events.len()).filter(|&event| keep(event)).collect();
        self.events = kept.iter().map(|&event| self.events[event].clone()).collect();
        for counts in self.all_counts() {
            counts.values = kept.iter().map(|&event| counts.weight(Some(event))).collect();
        }
        let moved = |ratio: &Ratio| ratio.moved(|event| kept.binary_search(&event).ok());
        self.ratios = self.ratios.iter().filter_map(moved).collect();
    }

    pub fn sum(&self) -> Counts {
        let mut sum = Counts { samples: 0, values: vec![0; self.events.len()] };
        let rows = self.rows.iter().filter(|_| self.whole.is_none()).map(|row| &row.own);
        rows.chain(&self.whole).for_each(|counts| sum.add(counts.samples, &counts.values));
        sum
    }

    /// Gives each row the cells that `cells_of` returns, or drops it, and sums rows that then agree.
    /// Totals stay true as long as no sample is in two rows that merge.
    pub fn regroup(
        &mut self,
        keys: Vec<Key>,
        mut cells_of: impl FnMut(Vec<Value>) -> Option<Vec<Value>>,
    ) {
        let mut merged: IndexMap<Vec<Value>, (Counts, Option<Counts>), Hasher> =
            IndexMap::default();
        for Row { cells, own, total } in std::mem::take(&mut self.rows) {
            let Some(cells) = cells_of(cells) else { continue };
            let sums = merged.entry(cells).or_default();
            sums.0.add(own.samples, &own.values);
            total.inspect(|total| sums.1.get_or_insert_default().add(total.samples, &total.values));
        }
        self.rows =
            merged.into_iter().map(|(cells, (own, total))| Row { cells, own, total }).collect();
        self.keys = keys;
    }

    fn all_counts(&mut self) -> impl Iterator<Item = &mut Counts> {
        self.rows
            .iter_mut()
            .flat_map(|row| row.total.iter_mut().chain([&mut row.own]))
            .chain(&mut self.whole)
    }

    /// Gives both tables the columns that either has, matched by name, and their ratios.
    /// A ratio goes if the other table has some of its columns but works it out otherwise or not at all,
    /// since it would mix the events of both with those of one.
    pub fn align_with(&mut self, other: &mut Table) {
        let own_width = self.events.len();
        let place_of = |event: &Event| {
            self.events.iter().position(|known| known.name == event.name).unwrap_or_else(|| {
                self.events.push(event.clone());
                self.events.len() - 1
            })
        };
        let places: Vec<_> = other.events.iter().map(place_of).collect();
        let others =
            other.ratios.iter().filter_map(|ratio| ratio.moved(|event| places.get(event).copied()));
        let mut others: Vec<_> = others.collect();
        self.ratios.retain(|ratio| {
            others.contains(ratio) || !ratio.columns().any(|it| places.contains(&it))
        });
        others.retain(|ratio| {
            ratio.columns().all(|column| column >= own_width)
                && self.ratios.iter().all(|own| own.name != ratio.name)
        });
        self.ratios.extend(others);
        let width = self.events.len();
        self.all_counts().for_each(|counts| counts.values.resize(width, 0));
        for counts in other.all_counts() {
            let before = std::mem::replace(&mut counts.values, vec![0; width]);
            places.iter().zip(before).for_each(|(&place, value)| counts.values[place] = value);
        }
        (other.events, other.ratios) = (self.events.clone(), self.ratios.clone());
    }

    /// Adds a table that has the same keys.
    pub fn merge(&mut self, mut other: Table) {
        self.align_with(&mut other);
        self.remarks.is_exact =
            other.remarks.is_exact && (self.remarks.is_exact || self.rows.is_empty());
        self.remarks.merge(other.remarks);
        other.whole.inspect(|counts| {
            self.whole.get_or_insert_default().add(counts.samples, &counts.values)
        });
        self.rows.append(&mut other.rows);
        self.regroup(other.keys, Some);
    }
}
