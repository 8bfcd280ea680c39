//! From the running totals in group reads to what each rose by.

use cgperf_process::ProcessTable;
use cgperf_record::{AttrFlags, CounterRead, EventId, PmuType, Sample, Tid, Timestamp};
use hashbrown::HashMap;

use super::RingState;
use crate::schema::EventLayout;

/// A group's counters on one CPU, which for an inherited group are one thread's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Instance {
    leader: EventId,
    /// With its time of birth, since tids are reused.
    thread: Option<(Tid, Timestamp)>,
}

#[derive(Debug, Default)]
struct Totals {
    /// The highest that each counter has been read at.
    values: Vec<u64>,
    /// The clones that have read these counters: the leader's, and those that read at a context
    /// switch and at the exit.
    streams: [Option<EventId>; 3],
    /// The thread that they were last read for. A thread that execs can take another's tid.
    thread: (Tid, Timestamp),
    /// The ring's count of losses at the last reading.
    losses: u64,
}

#[derive(Debug, Default)]
pub struct Deltas {
    totals: HashMap<Instance, Totals>,
    /// A stream id is never reused, but each reader of a group has its own.
    by_stream: HashMap<EventId, Instance>,
    /// The result of the last [`Self::read`].
    pub rises: Vec<u64>,
}

impl Deltas {
    /// Returns whether the rises span lost records. `thread` is asked only for inherited groups.
    pub fn read(
        &mut self,
        sample: &Sample<'_>,
        read: CounterRead<'_>,
        layout: &EventLayout,
        ring: &RingState,
        thread: impl FnOnce() -> (Tid, Timestamp),
    ) -> bool {
        let leader = read.values().next().and_then(|value| value.id).or(sample.id);
        let leader = leader.unwrap_or(EventId(sample.cpu.map_or(0, |cpu| cpu.0.into())));
        let thread = layout.attr.flags.contains(AttrFlags::INHERIT).then(thread);
        // Some kernels give a sample the ids of another event that took the same occurrence.
        let has_own_ids = sample.id.is_none()
            || read.values().any(|value| value.id.is_none() || value.id == sample.id);
        let stream = thread.and(sample.stream_id).filter(|_| has_own_ids);
        let mut instance = Instance { leader, thread };
        if let Some(stream) = stream {
            instance = *self.by_stream.entry(stream).or_insert(instance);
        }
        let fresh = || {
            // Its earlier readings may be among those lost, unless it was born after that.
            let unborn = thread.is_some_and(|(_, born)| born > ring.last_loss);
            Totals { losses: if unborn { ring.losses } else { 0 }, ..Totals::default() }
        };
        let totals = self.totals.entry(instance).or_insert_with(fresh);
        let reader = match layout.event {
            Some(_) => 0,
            None if layout.attr.pmu == PmuType::TRACEPOINT => 2,
            None => 1,
        };
        // Where no stream id tells, a reused tid shows as a leader that has started over.
        let started_over = || {
            let leader = read.values().zip(&totals.values).next();
            thread.is_some() && leader.is_some_and(|(now, before)| now.count < before / 2)
        };
        if totals.streams[reader].zip(stream).map_or_else(started_over, |(known, now)| known != now)
        {
            *totals = fresh();
        }
        totals.streams[reader] = stream.or(totals.streams[reader]);
        totals.thread = thread.unwrap_or_default();
        totals.values.resize(read.values().len(), 0);
        self.rises.clear();
        // A total can dip: a clock steps back, or a sample interrupts a reading and overtakes it.
        let rise = |(now, highest): (cgperf_record::CounterValue, &mut u64)| {
            let rise = now.count.wrapping_sub(*highest).cast_signed().max(0).cast_unsigned();
            *highest = highest.wrapping_add(rise);
            rise
        };
        self.rises.extend(read.values().zip(&mut totals.values).map(rise));
        std::mem::replace(&mut totals.losses, ring.losses) != ring.losses
    }

    pub fn forget_exited(&mut self, processes: &ProcessTable, horizon: Timestamp) {
        self.totals.retain(|instance, Totals { thread: (tid, born), .. }| {
            instance.thread.is_none() || !processes.has_exited(*tid, *born, horizon)
        });
        self.by_stream.retain(|_, instance| self.totals.contains_key(instance));
    }

    /// For a group that has been closed.
    pub fn forget_leaders(&mut self, closed: impl Fn(EventId) -> bool) {
        self.totals.retain(|instance, _| !closed(instance.leader));
    }
}
