//! Threads that are off the CPU, each with the stack at which it left.

use std::sync::Arc;

use cgperf_profile::{Labels, Stack};
use cgperf_record::{CpuId, RawRecord, Sample, Tid, Timestamp};
use hashbrown::HashMap;

use super::{Aggregator, DataPlace, NamedSample, NamedTask, Resolver, Sink};
use crate::collect::batch::{BatchTask, Turn};

const MAX_ABSENT: usize = 1 << 17;

struct Absence {
    origin: BatchTask,
    task: Arc<NamedTask>,
    stack: Stack,
    cpu: Option<CpuId>,
    record: Vec<u8>,
    left: Timestamp,
    runnable: Option<Timestamp>,
    /// How much of [`Self::times`] is in the sums already.
    booked: [u64; 3],
}

impl Absence {
    /// In all, sleeping, and waiting to run, which is the order of the session's events.
    fn times(&self, until: Timestamp) -> [u64; 3] {
        let all = until.0.saturating_sub(self.left.0);
        let sleeping =
            self.runnable.map_or(all, |runnable| runnable.0.saturating_sub(self.left.0).min(all));
        [all, sleeping, all - sleeping]
    }

    fn book(&mut self, until: Timestamp, aggregator: &mut Aggregator) {
        let account =
            aggregator.ledger.account(0, &self.task, &self.stack, self.cpu, Labels::default());
        let (times, before) = (self.times(until), self.booked);
        self.booked = std::array::from_fn(|event| times[event].max(before[event]));
        aggregator.ledger.add(
            account,
            0,
            (0..3).map(|event| (event, self.booked[event] - before[event])),
        );
    }

    /// Streams get its sample now that its length is known.
    fn end(
        mut self,
        time: Timestamp,
        aggregator: &mut Aggregator,
        resolver: &mut Resolver,
        sink: &mut dyn Sink,
    ) -> Option<()> {
        self.book(time, aggregator);
        let (layout, raw) = (
            &aggregator.schema.layouts[0],
            RawRecord::split(&self.record).ok().filter(|_| sink.is_open())?.0,
        );
        let [all, sleeping, waiting] = self.times(time);
        let sample = Sample {
            time: Some(time),
            period: Some(all),
            ..Sample::parse(raw, &layout.kept_attr()).ok()?
        };
        let (image, counters) = (
            resolver.image_of(&self.origin.task, self.left),
            &[(0, all), (1, sleeping), (2, waiting)],
        );
        let (task, stack, credentials) = (&self.task, &self.stack, self.origin.credentials);
        sink.sample(
            &NamedSample {
                raw,
                sample: &sample,
                time,
                layout,
                event: 0,
                task,
                credentials,
                image,
                stack,
                counters,
                data: DataPlace::default(),
            },
            resolver,
        );
        Some(())
    }
}

#[derive(Default)]
pub struct Absences(HashMap<Tid, Absence>);

impl Absences {
    pub fn begin(&mut self, named: &NamedSample<'_>, origin: &BatchTask, sink: &mut dyn Sink) {
        let tid = origin.task.tid;
        if [Tid(0), Tid::RELEASED].contains(&tid) || self.0.len() >= MAX_ABSENT {
            return sink.missed(1);
        }
        let (task, stack, record) =
            (named.task.clone(), named.stack.clone(), named.raw.bytes().to_vec());
        let absence = Absence {
            origin: origin.clone(),
            task,
            stack,
            cpu: named.sample.cpu,
            record,
            left: named.time,
            runnable: None,
            booked: [0; 3],
        };
        sink.missed(self.0.insert(tid, absence).is_some().into());
    }

    pub fn turn(
        &mut self,
        (tid, turn): (Tid, Turn),
        time: Timestamp,
        aggregator: &mut Aggregator,
        resolver: &mut Resolver,
        sink: &mut dyn Sink,
    ) -> Option<()> {
        let absence = self.0.get_mut(&tid)?;
        match (turn, absence.runnable) {
            (Turn::Preempted, _) => absence.runnable = Some(absence.left),
            (Turn::Woken, None) => absence.runnable = Some(time),
            (Turn::Woken, Some(_)) => {}
            (Turn::Returned, _) => {
                return self.0.remove(&tid)?.end(time, aggregator, resolver, sink);
            }
        }
        Some(())
    }

    /// After a loss, any of them may have returned unseen.
    pub fn forget(&mut self, sink: &mut dyn Sink) {
        sink.missed(std::mem::take(&mut self.0).len() as u64);
    }

    /// Sums the time so far of those that are still away. One that has exited, or has been moved out
    /// of the cgroup, will not be seen to return.
    pub fn book(
        &mut self,
        until: Timestamp,
        is_gone: impl Fn(&BatchTask) -> bool,
        aggregator: &mut Aggregator,
        sink: &mut dyn Sink,
    ) {
        sink.missed(self.0.extract_if(|_, absence| is_gone(&absence.origin)).count() as u64);
        self.0.values_mut().for_each(|absence| absence.book(until, aggregator));
    }

    pub fn end(
        &mut self,
        time: Timestamp,
        aggregator: &mut Aggregator,
        resolver: &mut Resolver,
        sink: &mut dyn Sink,
    ) {
        self.0.drain().for_each(|(_, absence)| _ = absence.end(time, aggregator, resolver, sink));
    }
}
