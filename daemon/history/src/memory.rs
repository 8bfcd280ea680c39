//! How much memory a cgroup had.

use prost::Message;

use crate::{Pressure, Span, UnixMs};

/// In bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemoryReading {
    pub time: UnixMs,
    pub anonymous: u64,
    pub in_files: u64,
}

/// In some span of time. A cgroup's is without its descendants'.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemoryUse {
    /// The first and the last.
    pub readings: Option<[MemoryReading; 2]>,
    pub pressure: Option<Pressure>,
}

fn first_and_last(all: impl Iterator<Item = MemoryReading> + Clone) -> Option<[MemoryReading; 2]> {
    Some([all.clone().min_by_key(|it| it.time)?, all.max_by_key(|it| it.time)?])
}

impl MemoryUse {
    fn each_reading(self) -> impl Iterator<Item = MemoryReading> + Clone {
        self.readings.into_iter().flatten()
    }

    /// `other` is of the same cgroup, at another time.
    pub(crate) fn add(&mut self, other: &Self) {
        self.readings = first_and_last(self.each_reading().chain(other.each_reading()));
        Pressure::add(&mut self.pressure, other.pressure);
    }

    pub(crate) fn keep_readings_within(&mut self, span: Span) {
        self.readings = first_and_last(self.each_reading().filter(|it| span.contains(it.time)));
    }

    /// All cgroups are read at once, so one that lacks the first or the last reading was not there.
    pub(crate) fn of_cgroups(all: impl Iterator<Item = Self> + Clone) -> Self {
        let ends = first_and_last(all.clone().flat_map(Self::each_reading));
        let sum_at = |end: usize, time| {
            let readings = all.clone().filter_map(|it| Some(it.readings?[end]));
            readings.filter(|it| it.time == time).fold(
                MemoryReading { time, ..Default::default() },
                |sum, it| MemoryReading {
                    time,
                    anonymous: sum.anonymous.saturating_add(it.anonymous),
                    in_files: sum.in_files.saturating_add(it.in_files),
                },
            )
        };
        let readings = ends.map(|[first, last]| [sum_at(0, first.time), sum_at(1, last.time)]);
        let mut pressure = None;
        all.for_each(|it| Pressure::add(&mut pressure, it.pressure));
        Self { readings, pressure }
    }
}

#[derive(Clone, Message)]
pub struct StoredMemory {
    /// For one reading or two: milliseconds since 1970, anonymous KiB, and KiB in files.
    #[prost(uint64, repeated, tag = "1")]
    readings: Vec<u64>,
    /// Of some tasks and of all, in microseconds.
    #[prost(uint64, repeated, tag = "2")]
    pressure: Vec<u64>,
}

impl StoredMemory {
    pub fn of(memory: &MemoryUse) -> Option<Self> {
        let mut readings: Vec<_> = memory.each_reading().collect();
        readings.dedup();
        let numbers = |it: MemoryReading| [it.time.0, it.anonymous >> 10, it.in_files >> 10];
        (*memory != MemoryUse::default()).then(|| Self {
            readings: readings.into_iter().flat_map(numbers).collect(),
            pressure: memory
                .pressure
                .iter()
                .flat_map(|it| [it.some_ns / 1000, it.full_ns / 1000])
                .collect(),
        })
    }

    pub fn to_use(&self) -> MemoryUse {
        let reading = |&[time, anonymous, in_files]: &[u64; 3]| MemoryReading {
            time: UnixMs(time),
            anonymous: anonymous.saturating_mul(1024),
            in_files: in_files.saturating_mul(1024),
        };
        let pressure = self.pressure.first_chunk().map(|times: &[u64; 2]| {
            let [some_ns, full_ns] = times.map(|us| us.saturating_mul(1000));
            Pressure { some_ns, full_ns }
        });
        MemoryUse {
            readings: first_and_last(self.readings.as_chunks().0.iter().map(reading)),
            pressure,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replica_that_has_been_replaced_counts_only_while_it_was_there() {
        let between = |first: (u64, u64), last: (u64, u64)| MemoryUse {
            readings: Some([first, last].map(|(time, anonymous)| MemoryReading {
                time: UnixMs(time),
                anonymous,
                in_files: 0,
            })),
            pressure: None,
        };
        let cgroups =
            [between((10, 1), (50, 2)), between((10, 30), (20, 40)), between((30, 500), (50, 600))];
        assert_eq!(MemoryUse::of_cgroups(cgroups.into_iter()), between((10, 31), (50, 602)));
    }
}
