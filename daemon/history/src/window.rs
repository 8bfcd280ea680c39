//! What a session gathered in a few seconds.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, SystemTime};

use cgperf_profile::{Counts, Event, Labels, SourceLine, Stack};

use crate::Starvation;

/// Windows end on multiples of this.
pub const WINDOW: Duration = Duration::from_secs(10);
/// How finely a sample's time is kept.
pub const SLOT: Duration = Duration::from_millis(10);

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

    pub fn ceil(self, step: Duration) -> Self {
        if self.floor(step) == self { self } else { self.floor(step).plus(step) }
    }

    pub fn nanoseconds(self) -> u64 {
        self.0.saturating_mul(1_000_000)
    }
}

impl fmt::Display for UnixMs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time =
            i64::try_from(self.0).ok().and_then(|ms| jiff::Timestamp::from_millisecond(ms).ok());
        time.unwrap_or(jiff::Timestamp::MAX).fmt(f)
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
        self.start.max(other.start) < self.end.min(other.end)
    }

    pub fn contains(self, time: UnixMs) -> bool {
        (self.start..self.end).contains(&time)
    }

    pub fn is_within(self, other: Self) -> bool {
        other.start <= self.start && self.end <= other.end
    }

    /// It has no length if they do not overlap.
    pub fn overlap(self, other: Self) -> Self {
        Self { start: self.start.max(other.start), end: self.end.min(other.end) }
    }

    /// The shortest that holds both.
    pub fn hull(self, other: Self) -> Self {
        Self { start: self.start.min(other.start), end: self.end.max(other.end) }
    }

    /// The one of that length, on a multiple of it, that holds `time`.
    pub fn around(time: UnixMs, length: Duration) -> Self {
        let start = time.floor(length);
        Self { start, end: start.plus(length) }
    }

    /// The shortest that holds it, and starts and ends on multiples of `step`.
    pub fn widened(self, step: Duration) -> Self {
        Self { start: self.start.floor(step), end: self.end.ceil(step) }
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

/// Where in its function a leaf was.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Place {
    /// In its file. 0 where it is not known.
    pub offset: u64,
    pub source: Option<SourceLine>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// The cgroup, its labels, the program, the pid and the thread's name.
    pub task: Labels,
    /// The column of the event that took the samples.
    pub event: usize,
    /// Its native frames are whole functions.
    pub stack: Stack,
    pub leaf: Place,
    /// The start of the slot in which its samples were taken.
    pub slot: Option<UnixMs>,
    /// A wait lasts, and its values are spread evenly over so many slots after the first.
    pub further_slots: u16,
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

    /// Without them it can only be read whole.
    pub fn has_slots(&self) -> bool {
        self.entries.iter().all(|entry| entry.slot.is_some())
    }
}
