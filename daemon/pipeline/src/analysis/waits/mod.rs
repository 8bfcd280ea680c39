//! Times how long threads are off the CPU, by their stacks and by what they wait for.
//!
//! With `off-cpu`, a wait lasts from a switch to the thread's return. With a census, what is found
//! holds until the next one finds something else. A census comes at a random moment, so that is right
//! on average however short the waits are.

mod interval;
mod kinds;

use cgperf_profile::waits::is_in_pthread_lock;
use cgperf_profile::{Key, Labels, Value};
use cgperf_record::census::{Evidence, Weight};
use cgperf_record::{Tid, Timestamp, WaitKind};
use hashbrown::HashMap;

use super::{Analysis, Context, Delivery, Event, Report, Setup};
use crate::NamedSample;
use crate::gather::SchedulerEvent;
use crate::totals::Row;
use interval::Interval;
use kinds::Kinds;

/// For `off-cpu`, which does not always hear of a thread's end. A census does.
const MAX_INTERVALS: usize = 1 << 17;

#[derive(Clone)]
pub struct Waits {
    intervals: HashMap<Tid, Interval>,
    kinds: Kinds,
    is_census: bool,
    /// The sums have been read up to this.
    checkpoint: Timestamp,
    /// Nothing is known of the time after this, until the next census.
    known_until: Timestamp,
}

impl Waits {
    pub fn new(setup: &Setup<'_>) -> Option<Self> {
        setup.schema.is_of_waits().then(|| Self {
            intervals: HashMap::new(),
            kinds: Kinds::new(setup.schema.runtime_frames),
            is_census: setup.schema.is_census(),
            checkpoint: Timestamp(0),
            known_until: Timestamp::MAX,
        })
    }

    fn end(&self, mut interval: Interval, time: Timestamp, context: &mut Context<'_>) {
        interval.sum_until(time.min(self.known_until), context);
        interval.deliver(time, context);
    }

    fn end_all(&mut self, time: Timestamp, context: &mut Context<'_>) {
        for (_, interval) in std::mem::take(&mut self.intervals) {
            self.end(interval, time, context);
        }
    }

    /// For one whose end is not known. It still counts as a sample.
    fn abandon(mut interval: Interval, context: &mut Context<'_>) {
        interval.sum_until(Timestamp(0), context);
        context.sink.missed(1);
    }

    fn begin_census(&mut self, time: Timestamp, holds_ms: u32, context: &mut Context<'_>) {
        if time > self.known_until {
            for interval in self.intervals.values_mut() {
                interval.sum_until(self.known_until, context);
                interval.summed_until = interval.summed_until.max(time);
            }
        }
        self.known_until = Timestamp(time.0.saturating_add(u64::from(holds_ms) * 1_000_000));
    }

    fn follow(
        &mut self,
        tid: Tid,
        event: SchedulerEvent,
        time: Timestamp,
        context: &mut Context<'_>,
    ) {
        match (event, self.intervals.get_mut(&tid)) {
            (SchedulerEvent::Census { holds_ms }, _) => self.begin_census(time, holds_ms, context),
            (SchedulerEvent::CensusForgets, _) => self.end_all(time, context),
            (_, None) => {}
            (SchedulerEvent::Preempted, Some(interval)) => interval.runnable = Some(interval.left),
            (SchedulerEvent::Woken, Some(interval)) => {
                interval.runnable = interval.runnable.or(Some(time));
            }
            (SchedulerEvent::Stayed, Some(interval)) => {
                interval.sum_until(time, context);
                interval.weight = Weight::ONE;
            }
            (SchedulerEvent::Returned, Some(_)) => {
                if let Some(interval) = self.intervals.remove(&tid) {
                    self.end(interval, time, context);
                }
            }
        }
    }

    fn holder_of(named: &NamedSample<'_>, holder: Tid, context: &Context<'_>) -> Option<Labels> {
        let processes = &context.resolver.processes;
        let task = processes.table().task(named.origin.task.pid, holder, named.time);
        Some([(Key::HOLDER, Value::Text(processes.comm(&task)?))].into_iter().collect())
    }

    fn begin(
        &mut self,
        named: &NamedSample<'_>,
        evidence: Option<&Evidence>,
        context: &Context<'_>,
    ) -> Interval {
        let task = &named.origin.task;
        let (kind, stack) = self.kinds.of((task.pid, task.tid), named.stack, evidence);
        let is_for_lock =
            |it: &&Evidence| it.is_certain || is_in_pthread_lock(named.stack.frames());
        let holder =
            evidence.filter(|it| it.holder.is_some()).filter(is_for_lock).and_then(|it| it.holder);
        let is_runnable = [WaitKind::RunQueue, WaitKind::Throttled].contains(&kind.get());
        let mut layouts = context.schema.layouts.iter();
        let layout = layouts.position(|it| it.off_cpu == named.layout.off_cpu).unwrap_or(0);
        Interval {
            origin: named.origin.clone(),
            task: named.task.clone(),
            stack,
            kind,
            holder,
            detail: holder.and_then(|tid| Self::holder_of(named, tid, context)).unwrap_or_default(),
            cpu: named.sample.cpu,
            record: (named.raw.bytes().to_vec(), layout),
            left: named.time,
            runnable: (is_runnable && !self.is_census).then_some(named.time),
            weight: evidence.map_or(Weight::ONE, |it| it.weight),
            summed_until: named.time.max(self.checkpoint),
            summed: None,
        }
    }
}

impl Analysis for Waits {
    fn event(&mut self, event: &Event<'_>, _: &mut Vec<crate::Count>, context: &mut Context<'_>) {
        match *event {
            Event::Scheduler { tid, event, time } => self.follow(tid, event, time, context),
            // Any of them may have returned unseen.
            Event::RoundEnds { has_lost_records: true } => {
                self.intervals.drain().for_each(|(_, interval)| Self::abandon(interval, context));
            }
            Event::Checkpoint { time, members } => {
                // One that has exited, or has been moved out, will not be seen to return.
                if let Some(members) = members {
                    let gone = self.intervals.extract_if(|tid, _| !members.contains(tid));
                    gone.for_each(|(_, interval)| Self::abandon(interval, context));
                }
                self.checkpoint = self.checkpoint.max(time);
                for interval in self.intervals.values_mut() {
                    interval.sum_until(time.min(self.known_until), context);
                }
            }
            Event::Closed { time } => self.end_all(time, context),
            _ => {}
        }
    }

    fn sample(
        &mut self,
        named: &NamedSample<'_>,
        _: Option<Row>,
        context: &mut Context<'_>,
    ) -> Delivery {
        let (tid, is_of_census) = (named.origin.task.tid, named.layout.is_census());
        let evidence = named.sample.raw.filter(|_| is_of_census).and_then(Evidence::parse);
        // In `off-cpu`, a census is only for the threads that have not been seen to leave.
        if is_of_census && !self.is_census && self.intervals.contains_key(&tid) {
            return Delivery::Later;
        }
        let mut interval = self.begin(named, evidence.as_ref(), context);
        let is_full = !self.is_census && self.intervals.len() >= MAX_INTERVALS;
        if let Some(length) = evidence.and_then(|it| it.ended_after_ns) {
            interval.sum_past(length, self.checkpoint, context);
            interval.deliver(named.time, context);
        } else if [Tid(0), Tid::RELEASED].contains(&tid) || is_full {
            Self::abandon(interval, context);
        } else if let Some(earlier) = self.intervals.insert(tid, interval) {
            // That census saw it after this switch, and dated what it saw from its own start.
            let is_repeated =
                context.schema.layouts[earlier.record.1].is_census() && earlier.summed.is_none();
            if !is_repeated {
                Self::abandon(earlier, context);
            }
        }
        Delivery::Later
    }
}

impl Report for Waits {
    fn keys(&self) -> Vec<Key> {
        self.is_census.then_some(Key::HOLDER).into_iter().collect()
    }

    fn bytes(&self) -> usize {
        const RECORD_BYTES: usize = 512;
        self.intervals.len() * (size_of::<Interval>() + RECORD_BYTES) + self.kinds.bytes()
    }
}
