//! A value that changes over time, since samples are read later than they are taken.

use cgperf_record::Timestamp;

/// From `from`, up to but not including `until`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub from: Timestamp,
    pub until: Timestamp,
}

impl Span {
    #[inline]
    pub fn contains(self, time: Timestamp) -> bool {
        self.from <= time && time < self.until
    }

    pub fn overlap(self, other: Span) -> Span {
        Span { from: self.from.max(other.from), until: self.until.min(other.until) }
    }
}

/// A program can rename itself or exec in a loop; beyond this its oldest states are forgotten.
const MAX_STATES: usize = 1024;

#[derive(Debug)]
pub struct History<T>(Vec<(Timestamp, T)>);

impl<T> Default for History<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> History<T> {
    fn after(&self, time: Timestamp) -> usize {
        self.0.partition_point(|(since, _)| *since <= time)
    }

    pub fn set(&mut self, since: Timestamp, value: T) {
        if self.0.len() >= MAX_STATES {
            self.0.drain(..MAX_STATES / 2);
        }
        self.0.insert(self.after(since), (since, value));
    }

    /// Before anything is known, the value is `unknown`, which is told whether a later one exists.
    pub fn at(&mut self, time: Timestamp, unknown: impl FnOnce(bool) -> T) -> (&T, Span) {
        if self.after(time) == 0 {
            self.0.insert(0, (Timestamp(0), unknown(!self.0.is_empty())));
        }
        let next = self.after(time);
        let until = self.0.get(next).map_or(Timestamp::MAX, |(since, _)| *since);
        let (from, value) = &self.0[next - 1];
        (value, Span { from: *from, until })
    }

    pub fn latest(&self) -> Option<&T> {
        self.0.last().map(|(_, value)| value)
    }

    pub fn changes_after(&self, time: Timestamp) -> bool {
        self.after(time) < self.0.len()
    }

    pub fn forget_before(&mut self, time: Timestamp) {
        self.0.drain(..self.after(time).saturating_sub(1));
    }
}
