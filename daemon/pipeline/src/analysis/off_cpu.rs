//! Times how long threads are off the CPU, under the stack at which each left.

use std::sync::Arc;

use cgperf_profile::{Labels, Stack};
use cgperf_record::{CpuId, RawRecord, Sample, Tid, Timestamp};
use hashbrown::HashMap;

use super::{Analysis, Context, Delivery, Event, Report, Setup};
use crate::gather::{BatchTask, SchedulerEvent};
use crate::totals::{Place, Row, Totals};
use crate::{Count, DataPlace, NamedSample, NamedTask};

const MAX_INTERVALS: usize = 1 << 17;

/// A thread that has left the CPU, and not yet returned.
#[derive(Clone)]
struct Interval {
    origin: BatchTask,
    task: Arc<NamedTask>,
    stack: Stack,
    cpu: Option<CpuId>,
    record: Vec<u8>,
    left: Timestamp,
    runnable: Option<Timestamp>,
    /// How much of [`Self::times`] is in the sums already.
    summed: [u64; 3],
}

impl Interval {
    /// In all, sleeping, and waiting to run, which is the order of the session's events.
    fn times(&self, until: Timestamp) -> [Count; 3] {
        let all = until.0.saturating_sub(self.left.0);
        let sleeping =
            self.runnable.map_or(all, |time| time.0.saturating_sub(self.left.0).min(all));
        [
            Count { event: 0, value: all },
            Count { event: 1, value: sleeping },
            Count { event: 2, value: all - sleeping },
        ]
    }

    fn sum_until(&mut self, time: Timestamp, totals: &mut Totals) {
        let mut rises = self.times(time);
        for (rise, summed) in rises.iter_mut().zip(&mut self.summed) {
            rise.value = rise.value.saturating_sub(*summed);
            *summed += rise.value;
        }
        let place = Place {
            event: 0,
            task: &self.task,
            stack: &self.stack,
            cpu: self.cpu,
            detail: Labels::default(),
        };
        let row = totals.row(place);
        totals.add(row, 0, rises);
    }

    /// Sinks get its sample now that its length is known.
    fn end(mut self, time: Timestamp, context: &mut Context<'_>) {
        self.sum_until(time, context.totals);
        if !context.sink.is_open() {
            return;
        }
        let layout = &context.schema.layouts[0];
        let Ok((raw, _)) = RawRecord::split(&self.record) else { return };
        let Ok(sample) = Sample::parse(raw, &layout.kept_attr()) else { return };
        let times = self.times(time);
        let named = NamedSample {
            raw,
            sample: &Sample { time: Some(time), period: Some(times[0].value), ..sample },
            time,
            layout,
            event: 0,
            task: &self.task,
            origin: &self.origin,
            image: context.resolver.image_of(&self.origin.task, self.left),
            stack: &self.stack,
            counters: &times,
            data: DataPlace::default(),
        };
        context.sink.sample(&named, context.resolver);
    }
}

#[derive(Clone, Default)]
pub struct OffCpu {
    intervals: HashMap<Tid, Interval>,
}

impl OffCpu {
    pub fn new(setup: &Setup<'_>) -> Option<Self> {
        setup.schema.is_off_cpu().then(Self::default)
    }

    fn follow(
        &mut self,
        tid: Tid,
        event: SchedulerEvent,
        time: Timestamp,
        context: &mut Context<'_>,
    ) {
        let Some(interval) = self.intervals.get_mut(&tid) else { return };
        match event {
            SchedulerEvent::Preempted => interval.runnable = Some(interval.left),
            SchedulerEvent::Woken => interval.runnable = interval.runnable.or(Some(time)),
            SchedulerEvent::Returned => {
                if let Some(interval) = self.intervals.remove(&tid) {
                    interval.end(time, context);
                }
            }
        }
    }
}

impl Analysis for OffCpu {
    fn event(&mut self, event: &Event<'_>, _: &mut Vec<Count>, context: &mut Context<'_>) {
        match *event {
            Event::Scheduler { tid, event, time } => self.follow(tid, event, time, context),
            // Any of them may have returned unseen.
            Event::RoundEnds { has_lost_records: true } => {
                context.sink.missed(std::mem::take(&mut self.intervals).len() as u64);
            }
            Event::Checkpoint { time, members } => {
                // One that has exited, or has been moved out, will not be seen to return.
                if let Some(members) = members {
                    let gone = self.intervals.extract_if(|tid, _| !members.contains(tid));
                    context.sink.missed(gone.count() as u64);
                }
                for interval in self.intervals.values_mut() {
                    interval.sum_until(time, context.totals);
                }
            }
            Event::Closed { time } => {
                for (_, interval) in self.intervals.drain() {
                    interval.end(time, context);
                }
            }
            _ => {}
        }
    }

    fn sample(
        &mut self,
        named: &NamedSample<'_>,
        _: Option<Row>,
        context: &mut Context<'_>,
    ) -> Delivery {
        if named.layout.off_cpu.is_none() {
            return Delivery::Now;
        }
        let tid = named.origin.task.tid;
        if [Tid(0), Tid::RELEASED].contains(&tid) || self.intervals.len() >= MAX_INTERVALS {
            context.sink.missed(1);
            return Delivery::Later;
        }
        let interval = Interval {
            origin: named.origin.clone(),
            task: named.task.clone(),
            stack: named.stack.clone(),
            cpu: named.sample.cpu,
            record: named.raw.bytes().to_vec(),
            left: named.time,
            runnable: None,
            summed: [0; 3],
        };
        if self.intervals.insert(tid, interval).is_some() {
            context.sink.missed(1);
        }
        Delivery::Later
    }
}

impl Report for OffCpu {
    fn bytes(&self) -> usize {
        const RECORD_BYTES: usize = 512;
        self.intervals.len() * (size_of::<Interval>() + RECORD_BYTES)
    }
}
