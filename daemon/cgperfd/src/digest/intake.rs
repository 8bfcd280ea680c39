//! Takes batches into a digest, with their points in time order.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cgperf_profile::{Access, Labels, Stack};
use cgperf_record::{AttrFlags, RawRecord, Sample, SampleFields, Tid, Timestamp};
use hashbrown::{HashMap, HashSet};

use super::absences::Absences;
use super::branches::KnownRows;
use super::carries::{Carry, FILTERED, ThreadKey, UNATTRIBUTED};
use super::detail::words_of;
use super::held::Held;
use super::ledger::Account;
use super::{DataPlace, Digest, NamedSample, NamedTask, Namer, Outlet, field_value};
use crate::collect::batch::{Batch, Point, PointKind, slice};
use crate::shape::Writer;

const SWEEP_INTERVAL: Duration = Duration::from_secs(2);
/// A thread is still counted for a moment after its exit record.
const AFTERLIFE_NS: u64 = 100_000_000;

pub struct Intake {
    pub namer: Namer,
    /// Emptied batches, for the collectors to fill again.
    pub spare: Vec<Batch>,
    held: Vec<Held>,
    absences: Absences,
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
    pub fn new(namer: Namer) -> Self {
        Self {
            namer,
            spare: Vec::new(),
            held: Vec::new(),
            absences: Absences::default(),
            swept: Instant::now(),
            filtered: Stack::placeholder(FILTERED),
        }
    }

    /// Points later than `horizon` wait for the next call, since earlier ones may still come.
    pub fn absorb(
        &mut self,
        batches: Vec<Batch>,
        horizon: Timestamp,
        digest: &mut Digest,
        outlet: &mut dyn Outlet,
    ) {
        // Asked first: naming can take so long that the world forgets threads whose points are yet to come.
        let exited = (self.swept.elapsed() >= SWEEP_INTERVAL).then(|| self.exited(horizon, digest));
        let (mut held, wanted_spares) = (std::mem::take(&mut self.held), batches.len());
        held.iter_mut().for_each(Held::begin_round);
        self.namer.begin_round();
        let losses = |digest: &Digest| digest.tally.lost.wrapping_add(digest.tally.turns_dropped);
        let earlier_losses = losses(digest);
        let first_new = held.len();
        // Tasks before stacks: /proc tells of them only while they live, and symbols can take seconds.
        for batch in batches {
            let mut new = Held::new(batch);
            new.begin_round();
            new.name_sampled_tasks(&mut self.namer);
            held.push(new);
        }
        held[first_new..].iter_mut().for_each(|new| self.add_sums(new, digest, outlet));
        let mut order = Vec::new();
        for (index, held) in held.iter_mut().enumerate() {
            held.release(horizon, |time, point| order.push((time, index as u32, point)));
        }
        // Each ring's points are a sorted run already, which this sort merges.
        order.sort_by_key(|(time, ..)| *time);
        let (shape, mut round) = (digest.shape.clone(), Round::default());
        for (_, index, point) in order {
            let held = &mut held[index as usize];
            let point = held.batch.points[point as usize].clone();
            self.add_point(
                held,
                (&point, &shape.writers[point.writer as usize]),
                &mut round,
                digest,
                outlet,
            );
        }
        self.spare.extend(
            held.extract_if(.., |held| held.waiting.is_empty()).map(|held| held.batch.recycled()),
        );
        self.spare.truncate(wanted_spares + 1);
        self.held = held;
        if losses(digest) != earlier_losses {
            self.absences.forget(outlet);
        }
        if exited.is_some() || self.namer.is_full() {
            self.namer.sweep();
        }
        if let Some(exited) = exited {
            self.swept = Instant::now();
            digest.carries.abandon(&mut digest.ledger, |thread| exited.contains(&thread));
        }
    }

    /// Brings in what no sample waits for: late names, and the time of threads that are still away.
    pub fn catch_up(
        &mut self,
        (until, is_last): (Timestamp, bool),
        members: impl FnOnce() -> Vec<Tid>,
        digest: &mut Digest,
        outlet: &mut dyn Outlet,
    ) {
        self.namer.name_late(|frame, named| digest.ledger.profile.rename(frame, named));
        if digest.shape.samplers().any(|writer| writer.absences.is_some()) {
            let members: HashSet<_> = members().into_iter().collect();
            self.absences.book(until, |origin| !members.contains(&origin.task.tid), digest, outlet);
        }
        if is_last {
            self.absences.end(until, digest, &mut self.namer, outlet);
        }
    }

    /// The threads with a carry that have no point after `horizon`.
    fn exited(&self, horizon: Timestamp, digest: &Digest) -> HashSet<ThreadKey> {
        let (world, before) =
            (self.namer.world.lock(), Timestamp(horizon.0.saturating_sub(AFTERLIFE_NS)));
        let has_exited = |&(tid, born): &ThreadKey| world.processes.has_exited(tid, born, before);
        digest.carries.threads().filter(has_exited).collect()
    }

    /// Takes in what the collector summed.
    fn add_sums(&mut self, held: &mut Held, digest: &mut Digest, outlet: &mut dyn Outlet) {
        let tally = held.batch.tally;
        digest.tally += tally;
        outlet.missed(tally.without_point);
        if digest.shape.samplers().any(|writer| writer.has_detail() || writer.records_branches()) {
            digest.unseen += tally.without_point;
        } else {
            digest.unseen += held.batch.overflow.values().map(|(samples, _)| samples).sum::<u64>();
        }
        digest
            .foreign_counts
            .iter_mut()
            .zip(&held.batch.foreign_counts)
            .for_each(|(sum, count)| *sum += count);
        held.batch
            .counts
            .values()
            .for_each(|(cgroup, counts)| digest.add_counts(cgroup, counts.iter().copied()));
        let shape = digest.shape.clone();
        let mut add = |writer: u32,
                       task: &NamedTask,
                       stack: &Stack,
                       cpu,
                       (samples, period),
                       namer: &mut Namer| {
            let Writer { event: Some(event), unwinding, .. } =
                digest.shape.writers[writer as usize]
            else {
                return;
            };
            let truncated = unwinding.map(|_| namer.truncate(stack));
            let stack = truncated.as_ref().unwrap_or(stack);
            digest.remark(task, stack, samples);
            let account =
                digest.ledger.account(event, task, stack, cpu, digest.other_detail(writer));
            digest.ledger.add(account, samples, [(event, period)]);
        };
        for index in 0..held.batch.rows.len() as u32 {
            let row = held.batch.rows[index as usize].clone();
            if row.samples > 0 {
                held.name_row(index, &shape.writers[row.key.writer as usize], &mut self.namer);
            }
            if let (Some(task), Some(stack)) = (held.task(row.key.task), held.stack(index)) {
                add(
                    row.key.writer,
                    task,
                    stack,
                    row.key.cpu,
                    (row.samples, row.period),
                    &mut self.namer,
                );
            }
        }
        for (&writer, &sums) in &held.batch.overflow {
            let (task, stack) = Digest::other_task();
            add(writer, &task, &stack, None, sums, &mut self.namer);
        }
    }

    /// Leaves in `counters` what the point's sample carries, if it has one and that is known.
    fn follow_counts(
        held: &Held,
        (point, writer): (&Point, &Writer),
        task: &Arc<NamedTask>,
        digest: &mut Digest,
        counters: &mut Vec<(usize, u64)>,
    ) {
        let raw = &held.batch.tasks[point.task as usize].task;
        let thread = (raw.tid, raw.thread.born);
        let rises = writer.reads.iter().zip(slice(&held.batch.deltas, &point.deltas));
        let rises = rises.filter_map(|(event, rise)| Some(((*event)?, *rise)));
        if point.after_loss {
            // A CPU's counters have mixed several threads by now, and any thread's next sample
            // may be among the lost.
            let is_threads_own = writer.attr.flags.contains(AttrFlags::INHERIT);
            let nobody = || Arc::new(NamedTask::placeholder(UNATTRIBUTED, digest.cgroup.clone()));
            let owner = if is_threads_own { task.clone() } else { nobody() };
            digest.carries.abandon(&mut digest.ledger, |_| true);
            digest.carries.add(thread, &owner, rises);
            digest.carries.abandon(&mut digest.ledger, |_| true);
        } else if point.kind == PointKind::Reading {
            digest.carries.add(thread, task, rises);
        } else {
            counters.extend(rises);
            digest.carries.claim(thread, counters);
        }
    }

    fn add_point(
        &mut self,
        held: &mut Held,
        (point, writer): (&Point, &Writer),
        round: &mut Round,
        digest: &mut Digest,
        outlet: &mut dyn Outlet,
    ) -> Option<()> {
        if let PointKind::Absence(tid, turn) = point.kind {
            return self.absences.turn((tid, turn), point.time, digest, &mut self.namer, outlet);
        }
        let image = held.name_task(point.task, point.time, &mut self.namer);
        round.counters.clear();
        if writer.reads_group() {
            Self::follow_counts(
                held,
                (point, writer),
                held.task(point.task)?,
                digest,
                &mut round.counters,
            );
        }
        let row = match point.kind {
            PointKind::Sample { row } => row,
            PointKind::Reading | PointKind::Absence(..) => return None,
            PointKind::Rejected => {
                let mut values = vec![0; digest.shape.events.len()];
                round.counters.iter().for_each(|&(event, count)| values[event] = count);
                Carry { task: held.task(point.task)?.clone(), values }
                    .book(&mut digest.ledger, &self.filtered);
                return None;
            }
        };
        if writer.unwinding.is_none() {
            held.name_row(row, writer, &mut self.namer);
        }
        let (mut raw, _) = RawRecord::split(slice(&held.batch.bytes, &point.record)).ok()?;
        let mut sample = Sample::parse(raw, &writer.attr).ok()?;
        let mut unwound = None;
        if let Some(discarded) = writer.unwinding {
            let chain = self.namer.unwind(image, &sample, writer.attr.user_stack_bytes, point.time);
            let leaf = sample
                .ip
                .filter(|_| chain.len() <= size_of::<u64>())
                .map(|ip| (sample.privilege, ip));

            if discarded.contains(SampleFields::STACK_USER)
                && (outlet.is_open() || writer.absences.is_some())
            {
                round.unwound.clear();
                sample.write_unwound(raw, &chain, discarded, &mut round.unwound);
                raw = RawRecord::split(&round.unwound).ok()?.0;
                sample = Sample::parse(raw, &writer.kept_attr()).ok()?;
            }
            let mut name = |(image, _, chain): &(_, _, Vec<u8>)| {
                self.namer.stack(*image, leaf, chain, point.time)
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
            writer,
            event: writer.event?,
            task: held.task(point.task)?,
            credentials: origin.credentials,
            image,
            stack: unwound.as_ref().or(held.stack(row))?,
            counters: &round.counters,
            data: address.map_or_else(DataPlace::default, |at| {
                self.namer.data(image, origin.task.tid, at, point.time)
            }),
        };
        let mut account = held.accounts[row as usize];
        let words = (writer.has_detail()
            && unwound.is_none()
            && digest.details[point.writer as usize].is_told_by_words())
        .then(|| (row, words_of(&sample)));
        let mut new_detailed = None;
        if writer.is_summed_singly() {
            let known = account.or_else(|| held.detailed_accounts.get(&words?).copied());
            let own = known.unwrap_or_else(|| {
                let detail = digest.detail_of(&named, point.writer);
                *new_detailed.insert(digest.ledger.account(
                    named.event,
                    named.task,
                    named.stack,
                    sample.cpu,
                    detail,
                ))
            });
            digest.add_sample(own, &named);
            digest.remark(named.task, named.stack, 1);
            account = Some(own).filter(|_| !writer.has_detail() && unwound.is_none());
        }
        if let (Some(branches), true) = (&mut digest.branches, writer.records_branches()) {
            branches.add(&named, &mut self.namer, &mut round.branch_rows);
        }
        if writer.absences.is_some() {
            self.absences.begin(&named, origin, outlet);
        } else if outlet.is_open() {
            outlet.sample(&named, &mut self.namer);
        }
        held.accounts[row as usize] = account;
        if let (Some(key), Some(account)) = (words, new_detailed) {
            held.remember_account(key, account);
        }
        Some(())
    }
}

impl Digest {
    fn detail_of(&mut self, named: &NamedSample<'_>, writer: u32) -> Labels {
        let fields =
            self.shape.events[named.event].tracepoint.iter().flat_map(|format| &format.fields);
        let payload = fields.map(|field| field.read(named.sample.raw?).map(field_value));
        self.details[writer as usize].labels(named.sample, payload)
    }

    fn add_sample(&mut self, account: Account, named: &NamedSample<'_>) {
        let (sample, writer) = (named.sample, named.writer);
        let period =
            (!writer.has_other_values()).then(|| (named.event, sample.period.unwrap_or(1)));
        let values = named.counters.iter().copied().chain(period);
        self.ledger.add(account, 1, values.clone());
        if writer.has_accesses() {
            let access = Access {
                address: sample.address.map(|address| address.0),
                physical: sample.physical_address,
                node: sample.physical_address.and_then(|address| self.shape.nodes.node_of(address)),
                mapping: named.data.mapping.as_ref(),
                variable: named.data.variable.as_ref().map(|(name, _)| name),
                weights: sample.weights(),
            };
            self.ledger.add_access(account, sample, &access, values);
        }
    }
}
