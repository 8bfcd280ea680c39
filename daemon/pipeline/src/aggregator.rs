//! The worker's half of the pipeline: names what collectors gathered, sums it, and shows each timed
//! sample to the analyses and the sink.
//!
//! A round is [`Aggregator::begin_round`], one [`Aggregator::advance`] for each window that it
//! reaches into, and [`Aggregator::end_round`].

mod timed;

use cgperf_profile::{Counter, Key, Stack, Value};
use cgperf_record::{Tid, Timestamp};

use timed::Pass;

use crate::analysis::growth::Inspection;
use crate::analysis::{Context, Event};
use crate::backlog::advance_backlog;
use crate::gather::{Batch, SlotCount};
use crate::held::Held;
use crate::totals::Place;
use crate::{Count, NamedTask, Resolver, Sink, Sums, Threads};

const SWEEP_INTERVAL_NS: u64 = 2_000_000_000;
/// What one part of a backlog teaches the resolver serves the threads that unwind the next.
const SAMPLES_AT_ONCE: usize = 8192;

pub struct Aggregator {
    pub resolver: Resolver,
    threads: Box<dyn Threads>,
    held: Vec<Held>,
    /// Emptied batches, for the collectors to fill again.
    spare: Vec<Batch>,
    batches_in_round: usize,
    swept: Option<Timestamp>,
    is_sweep_due: bool,
    has_lost_records: bool,
}

/// Samples that the collector summed.
struct Summed<'a> {
    layout: u32,
    task: &'a NamedTask,
    stack: &'a Stack,
    cpu: Option<cgperf_record::CpuId>,
    samples: u64,
    period: u64,
}

/// Tells every analysis.
fn tell(
    event: &Event<'_>,
    counters: &mut Vec<Count>,
    sums: &mut Sums,
    resolver: &mut Resolver,
    sink: &mut dyn Sink,
) {
    let mut context = Context { schema: &sums.schema, totals: &mut sums.totals, resolver, sink };
    for analysis in &mut sums.analyses {
        analysis.event(event, counters, &mut context);
    }
}

/// `slot_counts` say when they were taken, and may lack some.
fn add_summed<'a>(
    summed: Summed<'_>,
    slot_counts: impl Iterator<Item = &'a SlotCount>,
    sums: &mut Sums,
    resolver: &mut Resolver,
) {
    let layout = &sums.schema.layouts[summed.layout as usize];
    let Some(event) = layout.event else { return };
    // Its stack copies had no room.
    let truncated = layout.unwinding.map(|_| resolver.truncate(summed.stack));
    let stack = truncated.as_ref().unwrap_or(summed.stack);
    sums.remark(summed.task, stack, summed.samples);
    let detail = sums.details[summed.layout as usize].unseen.clone();
    let row = sums.totals.row(Place { event, task: summed.task, stack, cpu: summed.cpu, detail });
    let (mut samples, mut period) = (summed.samples, summed.period);
    for count in slot_counts {
        sums.totals.set_slot(Some(count.slot));
        sums.totals.add(row, count.samples.into(), [Count { event, value: count.period }]);
        samples -= u64::from(count.samples);
        period = period.wrapping_sub(count.period);
    }
    if samples > 0 {
        sums.totals.set_slot(None);
        sums.totals.add(row, samples, [Count { event, value: period }]);
    }
}

/// Takes what the collector summed before `before` out of the batch.
fn add_rows(held: &mut Held, before: Timestamp, sums: &mut Sums, resolver: &mut Resolver) {
    let is_due = |time: Timestamp| time < before || before == Timestamp::MAX;
    for (_, counts) in held.batch.counts.extract_if(|&(window, _), _| is_due(window)) {
        sums.add_counts(&counts.path, &counts.counts);
    }
    for index in 0..held.batch.rows.len() {
        let row = held.batch.rows[index].clone();
        if row.samples == 0 || !is_due(row.time) {
            continue;
        }
        held.batch.rows[index].samples = 0;
        held.name_row(index as u32, &sums.schema.layouts[row.key.layout as usize], resolver);
        if let (Some(task), Some(stack)) = (held.task(row.key.task), held.stack(index as u32)) {
            let summed = Summed {
                layout: row.key.layout,
                task,
                stack,
                cpu: row.key.cpu,
                samples: row.samples,
                period: row.period,
            };
            add_summed(summed, held.batch.slot_counts_of(&row), sums, resolver);
        }
    }
    for ((_, layout), overflow) in held.batch.overflow.extract_if(|&(window, _), _| is_due(window))
    {
        let mut task = NamedTask::placeholder(Value::OTHER, None);
        let keys = [Key::PID, Key::TID, Key::COMM, Key::CGROUP];
        task.labels = keys.into_iter().map(|key| (key, Value::OTHER.into())).collect();
        let stack = Stack::placeholder(Value::OTHER);
        let summed = Summed {
            layout,
            task: &task,
            stack: &stack,
            cpu: None,
            samples: overflow.samples,
            period: overflow.period,
        };
        add_summed(summed, std::iter::empty(), sums, resolver);
    }
}

impl Aggregator {
    pub fn new(resolver: Resolver, threads: Box<dyn Threads>) -> Self {
        Self {
            resolver,
            threads,
            held: Vec::new(),
            spare: Vec::new(),
            batches_in_round: 0,
            swept: None,
            is_sweep_due: false,
            has_lost_records: false,
        }
    }

    /// An empty batch, to give a collector for a full one.
    pub fn spare_batch(&mut self) -> Batch {
        self.spare.pop().unwrap_or_default()
    }

    /// What its batches take, with those that the collectors are filling.
    pub fn batch_bytes(&self) -> usize {
        let held: usize = self.held.iter().map(|held| held.batch.capacity()).sum();
        held + 2 * self.spare.iter().map(Batch::capacity).sum::<usize>()
    }

    fn tell(&mut self, event: &Event<'_>, sums: &mut Sums, sink: &mut dyn Sink) {
        tell(event, &mut Vec::new(), sums, &mut self.resolver, sink);
    }

    /// No record before `complete` is still to come after these batches.
    pub fn begin_round(
        &mut self,
        batches: Vec<Batch>,
        complete: Timestamp,
        sums: &mut Sums,
        sink: &mut dyn Sink,
    ) {
        let swept = self.swept.get_or_insert(complete);
        self.is_sweep_due = complete.0.abs_diff(swept.0) >= SWEEP_INTERVAL_NS;
        if self.is_sweep_due {
            *swept = complete;
        }
        self.tell(
            &Event::RoundBegins { settled: self.is_sweep_due.then_some(complete) },
            sums,
            sink,
        );
        self.resolver.begin_round();
        self.held.iter_mut().for_each(Held::begin_round);
        self.batches_in_round = batches.len();
        for batch in batches {
            self.add_counters(&batch, sums, sink);
            let mut held = Held::new(batch);
            held.begin_round();
            // Tasks before stacks: /proc tells of them only while they live, and symbols take time.
            held.name_sampled_tasks(&mut self.resolver);
            self.held.push(held);
        }
        if self.resolver.names_programs {
            self.held.iter_mut().for_each(|held| held.name_programs(&mut self.resolver));
        }
    }

    fn add_counters(&mut self, batch: &Batch, sums: &mut Sums, sink: &mut dyn Sink) {
        self.has_lost_records |=
            batch.counters[Counter::Lost] > 0 || batch.scheduler_events_dropped > 0;
        sums.counters += batch.counters;
        sums.readings += batch.readings;
        sink.missed(batch.untimed);
        if sums.schema.samplers().any(|layout| layout.has_detail() || layout.records_branches()) {
            sums.unseen += batch.untimed;
        } else {
            sums.unseen += batch.overflow.values().map(|overflow| overflow.samples).sum::<u64>();
        }
        for (sum, count) in sums.foreign_counts.iter_mut().zip(&batch.foreign_counts) {
            *sum += count;
        }
        for (&event, &ns) in &batch.throttled_ns {
            sums.throttled_ns[event] = sums.throttled_ns[event].saturating_add(ns);
        }
    }

    /// Sums what was taken before `window_end`. Timed samples later than `horizon` wait too, since
    /// earlier ones may still come.
    pub fn advance(
        &mut self,
        window_end: Timestamp,
        horizon: Timestamp,
        sums: &mut Sums,
        sink: &mut dyn Sink,
    ) {
        let last_in_window = if window_end == Timestamp::MAX {
            window_end
        } else {
            Timestamp(window_end.0.saturating_sub(1))
        };
        let mut turns = Vec::new();
        for (index, held) in self.held.iter_mut().enumerate() {
            held.forget_rows();
            add_rows(held, window_end, sums, &mut self.resolver);
            held.release(index as u32, horizon.min(last_in_window), &mut turns);
        }
        // Each ring's samples are a sorted run already, which this sort merges.
        turns.sort_by_key(|turn| turn.time);
        let (schema, has_sink) = (sums.schema.clone(), sink.is_open());
        let mut pass = Pass::new(&schema, sums, &mut self.resolver, sink);
        for turns in turns.chunks(SAMPLES_AT_ONCE) {
            let turns = advance_backlog(
                turns,
                &mut self.held,
                pass.sums,
                has_sink,
                pass.resolver,
                &*self.threads,
            );
            for (turn, progress) in turns {
                pass.add(&mut self.held[turn.batch as usize], turn, progress);
            }
        }
    }

    /// Call it before the sums are read or a window closes. It brings in what no sample waits for:
    /// late names, and the time of threads that are still off the CPU. `members` are the target's
    /// threads, if they are known for that time.
    pub fn checkpoint(
        &mut self,
        time: Timestamp,
        members: Option<Vec<Tid>>,
        sums: &mut Sums,
        sink: &mut dyn Sink,
    ) {
        self.resolver.name_late(true, &mut |frame, named| sums.rename(frame, named));
        if std::mem::take(&mut self.has_lost_records) {
            self.tell(&Event::RoundEnds { has_lost_records: true }, sums, sink);
        }
        let members = members.map(hashbrown::HashSet::from_iter);
        self.tell(&Event::Checkpoint { time, members: members.as_ref() }, sums, sink);
    }

    /// For a session that follows growth.
    pub fn inspect(&mut self, inspection: Inspection<'_>, sums: &mut Sums, sink: &mut dyn Sink) {
        self.tell(&Event::Inspection(inspection), sums, sink);
    }

    pub fn end_round(&mut self, sums: &mut Sums, sink: &mut dyn Sink) {
        self.resolver.name_late(false, &mut |frame, named| sums.rename(frame, named));
        let done = self.held.extract_if(.., |held| held.is_done());
        self.spare.extend(done.map(|held| held.batch.recycled()));
        self.spare.truncate(self.batches_in_round + 1);
        let has_lost_records = std::mem::take(&mut self.has_lost_records);
        self.tell(&Event::RoundEnds { has_lost_records }, sums, sink);
        sums.remarks.hints.retain(|(hint, _)| !hint.is_late());
        if self.is_sweep_due || self.resolver.is_full() {
            self.resolver.sweep();
        }
    }

    /// No more records come from these events.
    pub fn close(&mut self, time: Timestamp, sums: &mut Sums, sink: &mut dyn Sink) {
        self.tell(&Event::Closed { time }, sums, sink);
        self.spare = Vec::new();
    }

    /// Gives names to the frames whose files have come since.
    pub fn name_late(&mut self, sums: &mut std::sync::Arc<Sums>) {
        self.resolver.name_late(false, &mut |frame, named| {
            std::sync::Arc::make_mut(sums).rename(frame, named)
        });
    }
}
