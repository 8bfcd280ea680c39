//! When the samples of the open window of history were taken.

use std::sync::Arc;

use cgperf_record::Timestamp;

use crate::gather::WindowGrid;

/// The starts of the first and the last slot that some counts are spread over. A sample has one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slots {
    pub first: Timestamp,
    pub last: Timestamp,
}

impl Slots {
    fn one(start: Timestamp) -> Self {
        Self { first: start, last: start }
    }
}

/// What was added to one row at one time.
#[derive(Clone, Copy)]
struct Entry {
    row: u32,
    slot: Slots,
}

#[derive(Clone)]
pub struct SlotLog {
    grid: Arc<WindowGrid>,
    /// That of what is being added. Counts that no sample carries go with the last sample.
    slot: Option<Slots>,
    entries: Vec<Entry>,
    /// For each entry its samples, and then a value for each event.
    counts: Vec<u64>,
    width: usize,
    /// By row.
    last_entries: Vec<u32>,
    max_bytes: usize,
    /// It has all that was added since it was cleared.
    is_whole: bool,
}

impl SlotLog {
    pub fn new(grid: &Arc<WindowGrid>, events: usize, max_bytes: usize) -> Self {
        Self {
            grid: grid.clone(),
            slot: None,
            entries: Vec::new(),
            counts: Vec::new(),
            width: 1 + events,
            last_entries: Vec::new(),
            max_bytes,
            is_whole: true,
        }
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&self.entries[..])
            + size_of_val(&self.counts[..])
            + size_of_val(&self.last_entries[..])
    }

    pub fn clear(&mut self) {
        *self = Self::new(&self.grid, self.width - 1, self.max_bytes);
    }

    pub fn set_slot(&mut self, slot: Option<Timestamp>) {
        self.slot = slot.map(Slots::one);
    }

    pub fn set_time(&mut self, time: Timestamp) {
        self.slot = Some(Slots::one(self.grid.slot_start(time)));
    }

    /// Each end goes to the nearest boundary, so that two spans which meet share no slot.
    pub fn set_span(&mut self, from: Timestamp, until: Timestamp) {
        let half = self.grid.slot_ns / 2;
        let first = self.grid.slot_start(Timestamp(from.0.saturating_add(half)));
        let last = self.grid.slot_start(Timestamp(until.0.saturating_sub(half)));
        self.slot = Some(Slots { first, last: last.max(first) });
    }

    /// The counts to add to, for a row in the present slot.
    pub fn counts_for(&mut self, row: usize, samples: u64) -> Option<&mut [u64]> {
        let slot = self.slot.or((samples == 0).then_some(Slots::one(Timestamp(0))));
        let Some(slot) = slot.filter(|_| self.is_whole && self.bytes() < self.max_bytes) else {
            self.clear();
            self.is_whole = false;
            return None;
        };
        if row >= self.last_entries.len() {
            self.last_entries.resize(row + 1, u32::MAX);
        }
        let last = &mut self.last_entries[row];
        if self.entries.get(*last as usize).is_none_or(|entry| entry.slot != slot) {
            *last = self.entries.len() as u32;
            self.entries.push(Entry { row: row as u32, slot });
            self.counts.resize(self.entries.len() * self.width, 0);
        }
        Some(&mut self.counts[*last as usize * self.width..][..self.width])
    }

    /// Each entry's row, slot and counts, by row. `None` if some are missing.
    pub fn entries(&self) -> Option<Vec<(usize, Slots, &[u64])>> {
        let all = self.entries.iter().zip(self.counts.chunks(self.width));
        let mut all: Vec<_> = all.map(|(it, counts)| (it.row as usize, it.slot, counts)).collect();
        all.sort_by_key(|&(row, ..)| row);
        self.is_whole.then_some(all)
    }
}
