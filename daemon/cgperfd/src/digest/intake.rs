//! Takes batches into a digest, with their points in time order.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cgperf_profile::{Access, Labels, Stack};
use cgperf_record::{AttrFlags, RawRecord, Sample, SampleFields, Tid, Timestamp};
use hashbrown::{HashMap, HashSet};

use super::branches::KnownRows;
use super::carries::{Carry, FILTERED, ThreadKey, UNATTRIBUTED};
use super::detail::words_of;
use super::held::Held;
use super::ledger::Account;
use super::off_cpu::Absences;
use super::{Aggregator, DataPlace, NamedSample, NamedTask, Resolver, Sink, field_value};
use crate::collect::batch::{Batch, Point, PointKind, slice};
use crate::schema::EventLayout;

const SWEEP_INTERVAL: Duration = Duration::from_secs(2);
/// A thread is still counted for a moment after its exit record.
const AFTERLIFE_NS: u64 = 100_000_000;

pub struct Intake {
    pub resolver: Resolver,
    /// Emptied batches, for the collectors to fill again.
    pub spare: Vec<Batch>,
    held: Vec<Held>,
    off_cpu: Absences,
    swept: Instant,
    filtered: Stack,
}

/// What one round's points share.
#[derive(Default)]
struct Round {
    branch_rows: KnownRows,
    counters: Vec<(usize, u64)>,
    unwound: Vec<u8>,
    /// By the chain that unwinding found, and since when its addresses have had their meanings.
    stacks: HashMap<(super::ImageId, Timestamp, Vec<u8>), Stack>,
}

impl Intake {
    pub fn new(resolver: Resolver) -> Self {
        Self {
            resolver,
            spare: Vec::new(),
            held: Vec::new(),
            off_cpu: Absences::default(),
            swept: Instant::now(),
            filtered: Stack::placeholder(FILTERED),
        }
    }

    /// Points later than `horizon` wait for the next call, since earlier ones may still come.
    pub fn absorb(
        &mut self,
        batches: Vec<Batch>,
        horizon: Timestamp,
        aggregator: &mut Aggregator,
        sink: &mut dyn Sink,
    ) {
        // Asked first: naming can take so long that the world forgets threads whose points are yet to come.
        let exited =
            (self.swept.elapsed() >= SWEEP_INTERVAL).then(|| self.exited(horizon, aggregator));
        let (mut held, wanted_spares) = (std::mem::take(&mut self.held), batches.len());
        held.iter_mut().for_each(Held::begin_round);
        self.resolver.begin_round();
        let losses = |aggregator: &Aggregator| {
            aggregator.tally.lost.wrapping_add(aggregator.tally.turns_dropped)
        };
        let earlier_losses = losses(aggregator);
        let first_new = held.len();
        // Tasks before stacks: /proc tells of them only while they live, and symbols can take seconds.
        for batch in batches {
            let mut new = Held::new(batch);
            new.begin_round();
            new.name_sampled_tasks(&mut self.resolver);
            held.push(new);
        }
        held[first_new..].iter_mut().for_each(|new| self.add_sums(new, aggregator, sink));
        let mut order = Vec::new();
        for (index, held) in held.iter_mut().enumerate() {
            held.release(horizon, |time, point| order.push((time, index as u32, point)));
        }
        // Each ring's points are a sorted run already, which this sort merges.
        order.sort_by_key(|(time, ..)| *time);
        let (schema, mut round) = (aggregator.schema.clone(), Round::default());
        for (_, index, point) in order {
            let held = &mut held[index as usize];
            let point = held.batch.points[point as usize].clone();
            self.add_point(
                held,
                (&point, &schema.layouts[point.layout as usize]),
                &mut round,
                aggregator,
                sink,
            );
        }
        self.spare.extend(
            held.extract_if(.., |held| held.waiting.is_empty()).map(|held| held.batch.recycled()),
        );
        self.spare.truncate(wanted_spares + 1);
        self.held = held;
        if losses(aggregator) != earlier_losses {
            self.off_cpu.forget(sink);
        }
        if exited.is_some() || self.resolver.is_full() {
            self.resolver.sweep();
        }
        if let Some(exited) = exited {
            self.swept = Instant::now();
            aggregator.carries.abandon(&mut aggregator.ledger, |thread| exited.contains(&thread));
        }
    }

    /// Brings in what no sample waits for: late names, and the time of threads that are still away.
    pub fn catch_up(
        &mut self,
        (until, is_last): (Timestamp, bool),
        members: impl FnOnce() -> Vec<Tid>,
        aggregator: &mut Aggregator,
        sink: &mut dyn Sink,
    ) {
        self.resolver.name_late(|frame, named| aggregator.ledger.profile.rename(frame, named));
        if aggregator.schema.samplers().any(|layout| layout.off_cpu.is_some()) {
            let members: HashSet<_> = members().into_iter().collect();
            self.off_cpu.book(
                until,
                |origin| !members.contains(&origin.task.tid),
                aggregator,
                sink,
            );
        }
        if is_last {
            self.off_cpu.end(until, aggregator, &mut self.resolver, sink);
        }
    }

    /// The threads with a carry that have no point after `horizon`.
    fn exited(&self, horizon: Timestamp, aggregator: &Aggregator) -> HashSet<ThreadKey> {
        let (world, before) =
            (self.resolver.world.lock(), Timestamp(horizon.0.saturating_sub(AFTERLIFE_NS)));
        let has_exited = |&(tid, born): &ThreadKey| world.processes.has_exited(tid, born, before);
        aggregator.carries.threads().filter(has_exited).collect()
    }

    /// Takes in what the collector summed.
    fn add_sums(&mut self, held: &mut Held, aggregator: &mut Aggregator, sink: &mut dyn Sink) {
        let tally = held.batch.tally;
        aggregator.tally += tally;
        sink.missed(tally.without_point);
        if aggregator
            .schema
            .samplers()
            .any(|layout| layout.has_detail() || layout.records_branches())
        {
            aggregator.unseen += tally.without_point;
        } else {
            aggregator.unseen +=
                held.batch.overflow.values().map(|(samples, _)| samples).sum::<u64>();
        }
        aggregator
            .foreign_counts
            .iter_mut()
            .zip(&held.batch.foreign_counts)
            .for_each(|(sum, count)| *sum += count);
        held.batch
            .counts
            .values()
            .for_each(|(cgroup, counts)| aggregator.add_counts(cgroup, counts.iter().copied()));
        let schema = aggregator.schema.clone();
        let mut add = |layout: u32,
                       task: &NamedTask,
                       stack: &Stack,
                       cpu,
                       (samples, period),
                       resolver: &mut Resolver| {
            let EventLayout { event: Some(event), unwinding, .. } =
                aggregator.schema.layouts[layout as usize]
            else {
                return;
            };
            let truncated = unwinding.map(|_| resolver.truncate(stack));
            let stack = truncated.as_ref().unwrap_or(stack);
            aggregator.remark(task, stack, samples);
            let account =
                aggregator.ledger.account(event, task, stack, cpu, aggregator.other_detail(layout));
            aggregator.ledger.add(account, samples, [(event, period)]);
        };
        for index in 0..held.batch.rows.len() as u32 {
            let row = held.batch.rows[index as usize].clone();
            if row.samples > 0 {
                held.name_row(index, &schema.layouts[row.key.layout as usize], &mut self.resolver);
            }
            if let (Some(task), Some(stack)) = (held.task(row.key.task), held.stack(index)) {
                add(
                    row.key.layout,
                    task,
                    stack,
                    row.key.cpu,
                    (row.samples, row.period),
                    &mut self.resolver,
                );
            }
        }
        for (&layout, &sums) in &held.batch.overflow {
            let (task, stack) = Aggregator::other_task();
            add(layout, &task, &stack, None, sums, &mut self.resolver);
        }
    }

    /// Leaves in `counters` what the point's sample carries, if it has one and that is known.
    fn follow_counts(
        held: &Held,
        (point, layout): (&Point, &EventLayout),
        task: &Arc<NamedTask>,
        aggregator: &mut Aggregator,
        counters: &mut Vec<(usize, u64)>,
    ) {
        let raw = &held.batch.tasks[point.task as usize].task;
        let thread = (raw.tid, raw.thread.born);
        let rises = layout.reads.iter().zip(slice(&held.batch.deltas, &point.deltas));
        let rises = rises.filter_map(|(event, rise)| Some(((*event)?, *rise)));
        if point.after_loss {
            // A CPU's counters have mixed several threads by now, and any thread's next sample
            // may be among the lost.
            let is_threads_own = layout.attr.flags.contains(AttrFlags::INHERIT);
            let nobody =
                || Arc::new(NamedTask::placeholder(UNATTRIBUTED, aggregator.cgroup.clone()));
            let owner = if is_threads_own { task.clone() } else { nobody() };
            aggregator.carries.abandon(&mut aggregator.ledger, |_| true);
            aggregator.carries.add(thread, &owner, rises);
            aggregator.carries.abandon(&mut aggregator.ledger, |_| true);
        } else if point.kind == PointKind::Reading {
            aggregator.carries.add(thread, task, rises);
        } else {
            counters.extend(rises);
            aggregator.carries.claim(thread, counters);
        }
    }

    fn add_point(
        &mut self,
        held: &mut Held,
        (point, layout): (&Point, &EventLayout),
        round: &mut Round,
        aggregator: &mut Aggregator,
        sink: &mut dyn Sink,
    ) -> Option<()> {
        if let PointKind::Absence(tid, turn) = point.kind {
            return self.off_cpu.turn(
                (tid, turn),
                point.time,
                aggregator,
                &mut self.resolver,
                sink,
            );
        }
        let image = held.name_task(point.task, point.time, &mut self.resolver);
        round.counters.clear();
        if layout.reads_group() {
            Self::follow_counts(
                held,
                (point, layout),
                held.task(point.task)?,
                aggregator,
                &mut round.counters,
            );
        }
        let row = match point.kind {
            PointKind::Sample { row } => row,
            PointKind::Reading | PointKind::Absence(..) => return None,
            PointKind::Rejected => {
                let mut values = vec![0; aggregator.schema.events.len()];
                round.counters.iter().for_each(|&(event, count)| values[event] = count);
                Carry { task: held.task(point.task)?.clone(), values }
                    .book(&mut aggregator.ledger, &self.filtered);
                return None;
            }
        };
        if layout.unwinding.is_none() {
            held.name_row(row, layout, &mut self.resolver);
        }
        let (mut raw, _) = RawRecord::split(slice(&held.batch.bytes, &point.record)).ok()?;
        let mut sample = Sample::parse(raw, &layout.attr).ok()?;
        let mut unwound = None;
        if let Some(discarded) = layout.unwinding {
            let chain =
                self.resolver.unwind(image, &sample, layout.attr.user_stack_bytes, point.time);
            let leaf = sample
                .ip
                .filter(|_| chain.len() <= size_of::<u64>())
                .map(|ip| (sample.privilege, ip));

            if discarded.contains(SampleFields::STACK_USER)
                && (sink.is_open() || layout.off_cpu.is_some())
            {
                round.unwound.clear();
                sample.write_unwound(raw, &chain, discarded, &mut round.unwound);
                raw = RawRecord::split(&round.unwound).ok()?.0;
                sample = Sample::parse(raw, &layout.kept_attr()).ok()?;
            }
            let mut name = |(image, _, chain): &(_, _, Vec<u8>)| {
                self.resolver.stack(*image, leaf, chain, point.time)
            };
            let key = (image, held.batch.tasks[point.task as usize].task.span.from, chain);
            unwound = Some(match leaf {
                Some(_) => name(&key),
                None => round.stacks.entry(key).or_insert_with_key(name).clone(),
            });
        }
        let (origin, address) = (
            &held.batch.tasks[point.task as usize],
            sample.address.filter(|address| address.0 != 0),
        );
        let named = NamedSample {
            raw,
            sample: &sample,
            time: point.time,
            layout,
            event: layout.event?,
            task: held.task(point.task)?,
            credentials: origin.credentials,
            image,
            stack: unwound.as_ref().or(held.stack(row))?,
            counters: &round.counters,
            data: address.map_or_else(DataPlace::default, |at| {
                self.resolver.data(image, origin.task.tid, at, point.time)
            }),
        };
        let mut account = held.accounts[row as usize];
        let words = (layout.has_detail()
            && unwound.is_none()
            && aggregator.details[point.layout as usize].is_told_by_words())
        .then(|| (row, words_of(&sample)));
        let mut new_detailed = None;
        if layout.is_summed_singly() {
            let known = account.or_else(|| held.detailed_accounts.get(&words?).copied());
            let own = known.unwrap_or_else(|| {
                let detail = aggregator.detail_of(&named, point.layout);
                *new_detailed.insert(aggregator.ledger.account(
                    named.event,
                    named.task,
                    named.stack,
                    sample.cpu,
                    detail,
                ))
            });
            aggregator.add_sample(own, &named);
            aggregator.remark(named.task, named.stack, 1);
            account = Some(own).filter(|_| !layout.has_detail() && unwound.is_none());
        }
        if let (Some(branches), true) = (&mut aggregator.branches, layout.records_branches()) {
            branches.add(&named, &mut self.resolver, &mut round.branch_rows);
        }
        if layout.off_cpu.is_some() {
            self.off_cpu.begin(&named, origin, sink);
        } else if sink.is_open() {
            sink.sample(&named, &mut self.resolver);
        }
        held.accounts[row as usize] = account;
        if let (Some(key), Some(account)) = (words, new_detailed) {
            held.remember_account(key, account);
        }
        Some(())
    }
}

impl Aggregator {
    fn detail_of(&mut self, named: &NamedSample<'_>, layout: u32) -> Labels {
        let fields =
            self.schema.events[named.event].tracepoint.iter().flat_map(|format| &format.fields);
        let payload = fields.map(|field| field.read(named.sample.raw?).map(field_value));
        self.details[layout as usize].labels(named.sample, payload)
    }

    fn add_sample(&mut self, account: Account, named: &NamedSample<'_>) {
        let (sample, layout) = (named.sample, named.layout);
        let period =
            (!layout.has_other_values()).then(|| (named.event, sample.period.unwrap_or(1)));
        let values = named.counters.iter().copied().chain(period);
        self.ledger.add(account, 1, values.clone());
        if layout.has_accesses() {
            let access = Access {
                address: sample.address.map(|address| address.0),
                physical: sample.physical_address,
                node: sample
                    .physical_address
                    .and_then(|address| self.schema.nodes.node_of(address)),
                mapping: named.data.mapping.as_ref(),
                variable: named.data.variable.as_ref().map(|(name, _)| name),
                weights: sample.weights(),
            };
            self.ledger.add_access(account, sample, &access, values);
        }
    }
}
