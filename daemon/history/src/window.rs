//! What a session gathered in a few seconds.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, SystemTime};

use cgperf_profile::{Counts, Event, Labels, Stack};
use indexmap::IndexMap;

use crate::{Hasher, Starvation};

/// Milliseconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct UnixMs(pub u64);

impl UnixMs {
    pub const MAX: Self = Self(u64::MAX);

    pub fn now() -> Self {
        Self::of(SystemTime::now())
    }

    pub fn of(time: SystemTime) -> Self {
        Self::default().plus(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default())
    }

    pub fn plus(self, time: Duration) -> Self {
        Self(self.0.saturating_add(time.as_millis() as u64))
    }

    pub fn minus(self, time: Duration) -> Self {
        Self(self.0.saturating_sub(time.as_millis() as u64))
    }

    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }

    pub fn floor(self, step: Duration) -> Self {
        Self(self.0 - self.0 % step.as_millis() as u64)
    }

    pub fn nanoseconds(self) -> u64 {
        self.0.saturating_mul(1_000_000)
    }
}

impl fmt::Display for UnixMs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        jiff::Timestamp::from_second((self.0 / 1000) as i64).unwrap_or(jiff::Timestamp::MAX).fmt(f)
    }
}

/// From `start`, up to but without `end`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    pub start: UnixMs,
    pub end: UnixMs,
}

impl Span {
    pub const ALL: Self = Self { start: UnixMs(0), end: UnixMs::MAX };

    pub fn length(self) -> Duration {
        self.end.since(self.start)
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.start < other.end && other.start < self.end
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Column {
    pub event: Event,
    /// The name by which ratios find it under any spelling.
    pub generic_name: String,
}

impl Column {
    pub fn is_cpu_clock(&self) -> bool {
        ["cpu-clock", "task-clock"].contains(&self.generic_name.as_str())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// The cgroup, its labels, and the thread's name.
    pub task: Labels,
    /// The column of the event that took the samples.
    pub event: usize,
    pub stack: Stack,
    pub counts: Counts,
}

/// What became of the samples that are in no entry, by the names of the API's accounting.
pub type Losses = BTreeMap<String, u64>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Window {
    pub span: Span,
    pub columns: Vec<Column>,
    pub entries: Vec<Entry>,
    /// Of each cgroup in which something ran, and of those above.
    pub starvation: Vec<(Labels, Starvation)>,
    pub losses: Losses,
    pub notes: Vec<String>,
}

impl Window {
    pub fn samples(&self) -> u64 {
        self.entries.iter().map(|entry| entry.counts.samples).sum()
    }

    /// Sums the entries that agree.
    pub fn compact(&mut self) {
        let mut sums = IndexMap::<_, Counts, Hasher>::default();
        for Entry { task, event, stack, counts } in self.entries.drain(..) {
            sums.entry((task, event, stack)).or_default().add(counts.samples, &counts.values);
        }
        self.entries.extend(sums.into_iter().map(|((task, event, stack), counts)| Entry {
            task,
            event,
            stack,
            counts,
        }));
    }
}
