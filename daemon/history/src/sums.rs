//! Counts by key. Counts are a slice here: the samples, and then a value for each column.

use std::hash::Hash;

use indexmap::IndexSet;

use crate::Hasher;

/// For each place in some counts, its place in others that have more columns or another order.
#[derive(Clone, Default)]
pub struct ColumnMap {
    places: Vec<usize>,
    width: usize,
}

impl ColumnMap {
    /// `columns` has the new index of each column.
    pub fn new(columns: impl Iterator<Item = usize>) -> Self {
        let places: Vec<_> = [0].into_iter().chain(columns.map(|column| column + 1)).collect();
        Self { width: 1 + places.iter().max().unwrap_or(&0), places }
    }

    /// The least that the new counts must have.
    pub fn width(&self) -> usize {
        self.width
    }

    pub fn old_width(&self) -> usize {
        self.places.len()
    }

    /// Each count with its new place.
    #[inline]
    pub fn places(&self, counts: &[u64]) -> impl Iterator<Item = (usize, u64)> {
        self.places.iter().copied().zip(counts.iter().copied())
    }

    pub fn event(&self, event: u16) -> u16 {
        self.places.get(event as usize + 1).map_or(0, |place| *place as u16 - 1)
    }

    /// `moved` must be as wide as the new counts.
    #[inline]
    pub fn apply(&self, counts: &[u64], moved: &mut [u64]) {
        moved.fill(0);
        for (place, count) in self.places(counts) {
            moved[place] = moved[place].wrapping_add(count);
        }
    }
}

#[inline]
pub fn add(sums: &mut [u64], counts: &[u64]) {
    sums.iter_mut().zip(counts).for_each(|(sum, count)| *sum = sum.wrapping_add(*count));
}

pub fn is_zero(counts: &[u64]) -> bool {
    counts.iter().all(|&count| count == 0)
}

pub struct Sums<K> {
    keys: IndexSet<K, Hasher>,
    width: usize,
    counts: Vec<u64>,
}

impl<K> Default for Sums<K> {
    fn default() -> Self {
        Self { keys: IndexSet::default(), width: 1, counts: Vec::new() }
    }
}

impl<K: Hash + Eq + Copy> Sums<K> {
    pub fn len(&self) -> usize {
        self.keys.len()
    }

    pub fn width(&self) -> usize {
        self.width
    }

    pub fn bytes(&self) -> usize {
        self.keys.capacity() * (size_of::<K>() + 18) + 8 * self.counts.capacity()
    }

    #[cold]
    fn widen(&mut self, width: usize) {
        let mut counts = vec![0; self.len() * width];
        for (wide, narrow) in counts.chunks_mut(width).zip(self.counts.chunks(self.width)) {
            wide[..self.width].copy_from_slice(narrow);
        }
        (self.counts, self.width) = (counts, width);
    }

    /// The key's place, which lasts.
    #[inline]
    pub fn place_of(&mut self, key: K) -> usize {
        let (place, is_new) = self.keys.insert_full(key);
        if is_new {
            self.counts.resize(self.counts.len() + self.width, 0);
        }
        place
    }

    pub fn key_at(&self, place: usize) -> Option<&K> {
        self.keys.get_index(place)
    }

    /// At least `width` of them.
    #[inline]
    pub fn counts_at(&mut self, place: usize, width: usize) -> &mut [u64] {
        if width > self.width {
            self.widen(width);
        }
        &mut self.counts[place * self.width..][..self.width]
    }

    #[inline]
    pub fn add(&mut self, key: K, counts: &[u64]) {
        let place = self.place_of(key);
        add(self.counts_at(place, counts.len()), counts);
    }

    pub fn iter(&self) -> impl Iterator<Item = (K, &[u64])> + Clone {
        self.keys.iter().copied().zip(self.counts.chunks(self.width))
    }

    /// Gives each row the key that `key_of` returns, or drops it, and sums rows that then agree.
    pub fn regrouped(&self, mut key_of: impl FnMut(K, &[u64]) -> Option<K>) -> Self {
        let mut regrouped = Self::default();
        for (key, counts) in self.iter() {
            if let Some(key) = key_of(key, counts) {
                regrouped.add(key, counts);
            }
        }
        regrouped
    }
}

/// Tells heavy rows from light ones. A row is heavy if it has much of any column, since a few
/// samples can stand for a long time.
pub struct Scale {
    /// For each column, the weight of a count of one.
    units: Vec<f64>,
}

impl Scale {
    /// The weights of these rows add up to 1.
    pub fn of<'a>(rows: impl Iterator<Item = &'a [u64]>) -> Self {
        let mut totals = Vec::new();
        for counts in rows {
            totals.resize(totals.len().max(counts.len()), 0.0);
            totals.iter_mut().zip(counts).for_each(|(total, &count)| *total += count as f64);
        }
        let columns = totals.iter().filter(|&&total| total > 0.0).count() as f64;
        let unit = |&total: &f64| if total > 0.0 { 1.0 / (total * columns) } else { 0.0 };
        Self { units: totals.iter().map(unit).collect() }
    }

    #[inline]
    pub fn weigh(&self, counts: &[u64]) -> f32 {
        self.units.iter().zip(counts).map(|(unit, &count)| unit * count as f64).sum::<f64>() as f32
    }
}

/// No more than `most` of the weights are above the result. It is negative if there are no more.
pub fn threshold(mut weights: Vec<f32>, most: usize) -> f32 {
    if weights.len() <= most {
        return -1.0;
    }
    *weights.select_nth_unstable_by(most, |a, b| b.total_cmp(a)).1
}
