//! What a window or a rollup says of all of its time, beside its rows.

use std::collections::BTreeMap;
use std::time::Duration;

use cgperf_profile::Event;
use prost::Message;

use crate::ids::{Id, SeriesId};
use crate::memory::StoredMemory;
use crate::sums::ColumnMap;
use crate::{Column, Losses, MemoryUse, Pressure, Quota, Span, Starvation, UnixMs};

pub const MAX_COLUMNS: usize = 1024;
const MAX_NOTES: usize = 16;

#[derive(Clone, Debug, Default)]
pub struct Heading {
    /// The times that its windows cover.
    pub spans: Vec<Span>,
    pub columns: Vec<Column>,
    pub starvation: BTreeMap<SeriesId, Starvation>,
    pub losses: Losses,
    pub notes: Vec<String>,
}

impl Heading {
    /// From the start of its first window to the end of its last.
    pub fn span(&self) -> Span {
        self.spans.iter().copied().reduce(Span::hull).unwrap_or_default()
    }

    /// How many numbers its counts have.
    pub fn width(&self) -> usize {
        1 + self.columns.len()
    }

    pub fn add_span(&mut self, span: Span) {
        match self.spans.last_mut() {
            Some(last) if last.end == span.start => last.end = span.end,
            _ => self.spans.push(span),
        }
    }

    /// Columns are matched by name.
    pub fn add_columns(&mut self, columns: &[Column]) -> ColumnMap {
        ColumnMap::new(columns.iter().map_while(|column| {
            let known = self.columns.iter().position(|it| it.event.name == column.event.name);
            if known.is_none() && self.columns.len() < MAX_COLUMNS {
                self.columns.push(column.clone());
                return Some(self.columns.len() - 1);
            }
            known
        }))
    }

    pub fn add_note(&mut self, note: &str) {
        if self.notes.len() < MAX_NOTES && self.notes.iter().all(|known| known != note) {
            self.notes.push(note.to_owned());
        }
    }

    pub fn add_losses_and_notes(&mut self, other: &Self) {
        for (name, &count) in &other.losses {
            let sum = self.losses.entry(name.clone()).or_default();
            *sum = sum.saturating_add(count);
        }
        other.notes.iter().for_each(|note| self.add_note(note));
    }

    pub fn add_starvation(&mut self, series: SeriesId, more: &Starvation) {
        self.starvation.entry(series).and_modify(|known| known.add(more)).or_insert(*more);
    }

    pub fn stored(&self) -> StoredHeading {
        let column = |Column { event, generic_name }: &Column| StoredColumn {
            name: event.name.to_string(),
            generic_name: generic_name.clone(),
            is_time: event.is_time,
        };
        let cgroup = |(series, starvation): (&SeriesId, &Starvation)| StoredCgroup {
            series: series.number(),
            throttled_ns: starvation.throttled_ns,
            starvation: StoredStarvation::of(starvation),
            memory: StoredMemory::of(&starvation.memory),
        };
        let span = |span: &Span| [span.start.0, span.length().as_millis() as u64];
        StoredHeading {
            spans: self.spans.iter().flat_map(span).collect(),
            columns: self.columns.iter().map(column).collect(),
            cgroups: self.starvation.iter().map(cgroup).collect(),
            losses: self.losses.clone(),
            notes: self.notes.clone(),
        }
    }
}

#[derive(Clone, Message)]
pub struct StoredHeading {
    /// Two each: a start in milliseconds since 1970, and a length.
    #[prost(uint64, repeated, tag = "1")]
    spans: Vec<u64>,
    #[prost(message, repeated, tag = "2")]
    columns: Vec<StoredColumn>,
    #[prost(message, repeated, tag = "3")]
    cgroups: Vec<StoredCgroup>,
    #[prost(btree_map = "string, uint64", tag = "4")]
    losses: BTreeMap<String, u64>,
    #[prost(string, repeated, tag = "5")]
    notes: Vec<String>,
}

impl StoredHeading {
    /// `None` if it contradicts itself. There are `series` series.
    pub fn into_heading(self, series: usize) -> Option<Heading> {
        let span = |&[start, length]: &[u64; 2]| {
            Some(Span { start: UnixMs(start), end: UnixMs(start.checked_add(length)?) })
        };
        let cgroup = |it: &StoredCgroup| {
            let memory = it.memory.as_ref().map(StoredMemory::to_use).unwrap_or_default();
            let starvation = Starvation { memory, ..it.starvation.with_time(it.throttled_ns) };
            Some((Id::checked(it.series, series)?, starvation))
        };
        (self.columns.len() <= MAX_COLUMNS).then_some(())?;
        let column = |it: StoredColumn| column_of(&it.name, it.generic_name, it.is_time);
        Some(Heading {
            spans: self.spans.as_chunks().0.iter().map(span).collect::<Option<_>>()?,
            starvation: self.cgroups.iter().map(cgroup).collect::<Option<_>>()?,
            columns: self.columns.into_iter().map(column).collect(),
            losses: self.losses,
            notes: self.notes,
        })
    }
}

pub fn column_of(name: &str, generic_name: String, is_time: bool) -> Column {
    Column { event: Event { is_time, ..Event::counting(name) }, generic_name }
}

#[derive(Clone, Message)]
struct StoredColumn {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    generic_name: String,
    #[prost(bool, tag = "3")]
    is_time: bool,
}

/// What was read from a cgroup's own files.
#[derive(Clone, Message)]
struct StoredCgroup {
    #[prost(uint64, tag = "1")]
    series: u64,
    #[prost(uint64, tag = "2")]
    throttled_ns: u64,
    #[prost(message, required, tag = "3")]
    starvation: StoredStarvation,
    #[prost(message, optional, tag = "4")]
    memory: Option<StoredMemory>,
}

#[derive(Clone, Copy, Message)]
pub struct StoredStarvation {
    /// 0 for no quota.
    #[prost(uint64, optional, tag = "1")]
    runtime_us: Option<u64>,
    #[prost(uint64, tag = "2")]
    period_us: u64,
    #[prost(uint64, tag = "3")]
    throttled_periods: u64,
    #[prost(uint64, optional, tag = "4")]
    pressure_some_us: Option<u64>,
    #[prost(uint64, tag = "5")]
    pressure_full_us: u64,
    #[prost(bool, tag = "6")]
    is_above: bool,
}

impl StoredStarvation {
    fn of(starvation: &Starvation) -> Self {
        let (runtime_us, period_us) = match starvation.quota {
            Quota::Unknown => (None, 0),
            Quota::Unlimited => (Some(0), 0),
            Quota::Limited { runtime, period } => {
                (Some(runtime.as_micros() as u64), period.as_micros() as u64)
            }
        };
        Self {
            runtime_us,
            period_us,
            throttled_periods: starvation.throttled_periods,
            pressure_some_us: starvation.pressure.map(|it| it.some_ns / 1000),
            pressure_full_us: starvation.pressure.map_or(0, |it| it.full_ns / 1000),
            is_above: starvation.is_above,
        }
    }

    pub fn with_time(self, throttled_ns: u64) -> Starvation {
        let quota = match self.runtime_us {
            None => Quota::Unknown,
            Some(0) => Quota::Unlimited,
            Some(runtime) => Quota::Limited {
                runtime: Duration::from_micros(runtime),
                period: Duration::from_micros(self.period_us),
            },
        };
        let pressure = self.pressure_some_us.map(|some| Pressure {
            some_ns: some.saturating_mul(1000),
            full_ns: self.pressure_full_us.saturating_mul(1000),
        });
        Starvation {
            quota,
            throttled_ns,
            throttled_periods: self.throttled_periods,
            pressure,
            memory: MemoryUse::default(),
            is_above: self.is_above,
        }
    }
}
