//! One thread's time off the CPU.

use std::sync::Arc;

use cgperf_profile::{Labels, Stack};
use cgperf_record::census::Weight;
use cgperf_record::{CpuId, RawRecord, Sample, Tid, Timestamp, WaitKind};

use super::kinds::Kind;
use crate::analysis::Context;
use crate::gather::BatchTask;
use crate::totals::Place;
use crate::{Count, DataPlace, NamedSample, NamedTask};

/// The columns of `off-cpu`. A census has only the first.
const ALL: usize = 0;
const SLEEPING: usize = 1;
const WAITING: usize = 2;

#[derive(Clone)]
pub struct Interval {
    pub origin: BatchTask,
    pub task: Arc<NamedTask>,
    pub stack: Stack,
    pub kind: Kind,
    pub holder: Option<Tid>,
    /// It has the holder's name.
    pub detail: Labels,
    pub cpu: Option<CpuId>,
    /// The sample that began it, with the index of its layout.
    pub record: (Vec<u8>, usize),
    pub left: Timestamp,
    /// From then on it waits for a CPU. Only `off-cpu` knows.
    pub runnable: Option<Timestamp>,
    pub weight: Weight,
    /// What is before this is in the sums, or is to be left out.
    pub summed_until: Timestamp,
    /// By column, once it is in the sums as a sample.
    pub summed: Option<[u64; 3]>,
}

impl Interval {
    /// A thread that was preempted has had no other kind.
    fn first_kind(&self) -> WaitKind {
        match self.kind.get() {
            WaitKind::Throttled => WaitKind::Throttled,
            _ if self.runnable == Some(self.left) => WaitKind::RunQueue,
            kind => kind,
        }
    }

    /// `part` is the column that has it besides the first, in `off-cpu`.
    pub fn add(
        &mut self,
        kind: WaitKind,
        part: usize,
        nanoseconds: u64,
        context: &mut Context<'_>,
    ) {
        let samples = self.summed.is_none().into();
        let place = Place {
            event: ALL,
            task: &self.task.waiting(kind),
            stack: &self.stack,
            cpu: self.cpu,
            detail: self.detail.clone(),
        };
        let row = context.totals.row(place);
        let columns = [ALL, part].into_iter().filter(|&it| it < context.schema.events.len());
        let summed = self.summed.get_or_insert_default();
        columns.clone().for_each(|column| summed[column] += nanoseconds);
        context.totals.add(row, samples, columns.map(|event| Count { event, value: nanoseconds }));
    }

    pub fn sum_until(&mut self, time: Timestamp, context: &mut Context<'_>) {
        let (from, until) = (self.summed_until, time.max(self.summed_until));
        let woken = self.runnable.map_or(until, |time| time.clamp(from, until));
        self.summed_until = until;
        context.totals.set_span(from, until);
        if woken > from || self.summed.is_none() {
            let part = if self.runnable == Some(self.left) { WAITING } else { SLEEPING };
            self.add(self.first_kind(), part, self.weight.apply(woken.0 - from.0), context);
        }
        if until > woken {
            let was_preempted = self.runnable == Some(self.left);
            let kind = if was_preempted { self.first_kind() } else { WaitKind::RunQueue };
            self.add(kind, WAITING, until.0 - woken.0, context);
        }
    }

    /// For a wait that was over when it was found. What has been summed of its time stays as it is.
    pub fn sum_past(&mut self, nanoseconds: u64, earliest: Timestamp, context: &mut Context<'_>) {
        let from = Timestamp(self.left.0.saturating_sub(nanoseconds)).max(earliest);
        context.totals.set_span(from.min(self.left), self.left);
        self.add(self.kind.get(), WAITING, nanoseconds, context);
    }

    /// Sinks get its sample now that its length is known.
    pub fn deliver(self, time: Timestamp, context: &mut Context<'_>) {
        if !context.sink.is_open() {
            return;
        }
        let layout = &context.schema.layouts[self.record.1];
        let Ok((raw, _)) = RawRecord::split(&self.record.0) else { return };
        let Ok(sample) = Sample::parse(raw, &layout.kept_attr()) else { return };
        let summed = self.summed.unwrap_or_default();
        let columns = summed.into_iter().enumerate().take(context.schema.events.len());
        let times: Vec<_> = columns.map(|(event, value)| Count { event, value }).collect();
        let named = NamedSample {
            raw,
            sample: &Sample { time: Some(time), period: Some(summed[ALL]), raw: None, ..sample },
            time,
            layout,
            event: ALL,
            task: &Arc::new(self.task.waiting(self.first_kind())),
            origin: &self.origin,
            image: context.resolver.image_of(&self.origin.task, self.left),
            stack: &self.stack,
            counters: &times,
            data: DataPlace::default(),
            holder: self.holder,
        };
        context.sink.sample(&named, context.resolver);
    }
}
