//! One session's share of a lane: its samples are filtered and added to its batch.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cgperf_filter::{Context, Filter};
use cgperf_kernel::cgroup::CgroupPath;
use cgperf_record::{CallChain, CgroupId, Pid, Privilege, RawRecord, Sample, Tid, Timestamp};
use hashbrown::HashMap;
use parking_lot::Mutex;

use super::batch::{Batch, BatchTask, Point, PointKind, RowKey, Turn};
use crate::discovery::Membership;
use crate::schema::EventLayout;
use crate::tracker::{Family, ProcessTable};

/// A filter, with the cgroups that it names.
#[derive(Clone, Debug)]
pub struct BoundFilter {
    pub filter: Filter,
    pub cgroups: Vec<CgroupPath>,
}

impl BoundFilter {
    pub fn within(&self, path: Option<&CgroupPath>) -> u64 {
        let inside = |named: &CgroupPath| path.is_some_and(|path| named.contains(path));
        self.cgroups.iter().enumerate().map(|(bit, named)| u64::from(inside(named)) << bit).sum()
    }
}

/// Which samples of a source are a session's.
#[derive(Clone, Debug)]
pub enum Claim {
    /// The kernel has already chosen them.
    All,
    /// Those of a cgroup and its descendants. The others are some other session's.
    Share(CgroupPath, CgroupId),
    /// Likewise, but the others are from threads that left, and must be accounted for.
    UnlessForeign(CgroupPath, CgroupId),
}

/// The part of a source's samples that is one process's or thread's.
#[derive(Clone, Debug)]
pub enum TaskClaim {
    Process(Arc<Family>),
    Thread(Tid),
}

/// What a session tells the collectors.
pub struct SessionInput {
    pub claim: Claim,
    /// Narrows the claim.
    pub membership: Option<Membership>,
    pub task: Option<TaskClaim>,
    pub filter: Option<BoundFilter>,
    /// Someone wants to see each sample.
    pub wants_points: AtomicBool,
    /// Some stream's filter asks about users.
    pub wants_credentials: AtomicBool,
    /// The most that one batch may hold.
    pub room: usize,
    /// Asks the worker to come early.
    pub wake: Box<dyn Fn() + Send + Sync>,
}

/// One decoded sample or reading, on its way to the sessions that claim it.
pub struct Arrival<'a> {
    pub raw: RawRecord<'a>,
    pub sample: &'a Sample<'a>,
    pub layout: &'a EventLayout,
    pub layout_index: u32,
    pub task: (Pid, Tid),
    pub time: Timestamp,
    pub cgroup: (CgroupId, Option<&'a CgroupPath>),
    pub chain: &'a [u8],
    /// Empty where a loss has mixed the counts of several threads.
    pub deltas: &'a [u64],
    pub rises: &'a [u64],
    pub after_loss: bool,
}

pub struct Route {
    pub input: Arc<SessionInput>,
    pub batch: Batch,
    /// Counts drains. The world may have changed between two, but not during one.
    drain: u64,
    wants_points: bool,
    needs_credentials: bool,
    woke: bool,
    /// Which processes are of the claimed family, for this drain.
    relatives: HashMap<Pid, bool>,
}

impl Route {
    pub fn new(input: Arc<SessionInput>) -> Self {
        let needs_credentials =
            input.filter.as_ref().is_some_and(|it| it.filter.needs_credentials());
        Self {
            input,
            batch: Batch::default(),
            drain: 0,
            wants_points: false,
            needs_credentials,
            woke: false,
            relatives: HashMap::new(),
        }
    }

    pub fn begin_drain(&mut self) {
        self.drain += 1;
        self.relatives.clear();
        self.wants_points = self.input.wants_points.load(Ordering::Relaxed);
    }

    pub fn end_drain(&mut self) {
        if self.batch.size() > self.input.room / 16 && !std::mem::replace(&mut self.woke, true) {
            (self.input.wake)();
        }
    }

    pub fn take(&mut self, empty: Batch) -> Batch {
        self.woke = false;
        std::mem::replace(&mut self.batch, empty)
    }

    #[inline]
    pub fn claims_task(&mut self, (pid, tid): (Pid, Tid)) -> bool {
        match &self.input.task {
            None => true,
            Some(TaskClaim::Thread(own)) => tid == *own,
            Some(TaskClaim::Process(family)) => {
                *self.relatives.entry(pid).or_insert_with(|| family.contains(pid))
            }
        }
    }

    /// The arrival's task among the batch's, or `None` if the batch has no room for it.
    #[inline]
    fn task(&mut self, arrival: &Arrival<'_>, world: &Mutex<ProcessTable>) -> Option<u32> {
        let key = (arrival.task.0, arrival.task.1, arrival.cgroup.0);
        let known = self.batch.task_slots.get(&key).copied();
        match known {
            Some((index, drain))
                if drain == self.drain
                    && self.batch.tasks[index as usize].task.span.contains(arrival.time) =>
            {
                Some(index)
            }
            _ => self.look_up_task(arrival, known.map(|(index, _)| index), world),
        }
    }

    #[cold]
    fn look_up_task(
        &mut self,
        arrival: &Arrival<'_>,
        known: Option<u32>,
        world: &Mutex<ProcessTable>,
    ) -> Option<u32> {
        let ((pid, tid), mut world) = (arrival.task, world.lock());
        let task = world.processes.task(pid, tid, arrival.time);
        let wanted = self.needs_credentials || self.input.wants_credentials.load(Ordering::Relaxed);
        let credentials = wanted.then(|| world.credentials(&task)).flatten();
        drop(world);
        let is_same = |&index: &u32| {
            let known = &self.batch.tasks[index as usize].task;
            known.span.from == task.span.from
                && Arc::ptr_eq(&known.space, &task.space)
                && Arc::ptr_eq(&known.thread, &task.thread)
        };
        let same = known.filter(is_same);
        let entry = BatchTask { task, cgroup: arrival.cgroup.1.cloned(), credentials };
        let index = match same {
            Some(index) => {
                self.batch.tasks[index as usize] = entry;
                index
            }
            None if self.batch.size() >= self.input.room => return None,
            None => {
                self.batch.tasks.push(entry);
                self.batch.tasks.len() as u32 - 1
            }
        };
        self.batch.task_slots.insert((pid, tid, arrival.cgroup.0), (index, self.drain));
        Some(index)
    }

    /// `None` where the filter asks about a user that could not be learnt.
    #[inline]
    fn passes(&self, arrival: &Arrival<'_>, task: Option<u32>, within: u64) -> Option<bool> {
        let Some(BoundFilter { filter, .. }) = &self.input.filter else { return Some(true) };
        let credentials = task.and_then(|task| self.batch.tasks[task as usize].credentials);
        let accepted = filter.accepts(arrival.sample, Context { credentials, within });
        (accepted || credentials.is_some() || !self.needs_credentials).then_some(accepted)
    }

    #[inline]
    pub fn add(&mut self, arrival: &Arrival<'_>, within: u64, world: &Mutex<ProcessTable>) {
        let (sample, layout, room) = (arrival.sample, arrival.layout, self.input.room);
        let task = self.task(arrival, world);
        if layout.event.is_none() {
            self.batch.tally.readings += 1;
            self.add_point(PointKind::Reading, task, arrival);
            return;
        }
        let verdict = self.passes(arrival, task, within);
        if verdict != Some(true) {
            let tally = &mut self.batch.tally;
            *(if verdict.is_some() { &mut tally.filtered } else { &mut tally.undecided }) += 1;
            if layout.reads_group() {
                self.add_point(PointKind::Rejected, task, arrival);
            }
            return;
        }
        // A chain starts with a marker.
        let has_frames = arrival.chain.len() > size_of::<u64>();
        let leaf = sample.ip.filter(|_| !has_frames).map(|ip| (sample.privilege, ip));
        let row = task.and_then(|task| {
            let key = RowKey { layout: arrival.layout_index, task, cpu: sample.cpu, leaf };
            self.batch.row(key, arrival.chain, arrival.time, room)
        });
        let singly = layout.is_summed_singly();
        if singly || self.wants_points || layout.records_branches() {
            let pointed =
                row.is_some_and(|row| self.add_point(PointKind::Sample { row }, task, arrival));
            self.batch.tally.without_point += u64::from(!pointed);
            if pointed && singly {
                return;
            }
        }
        // A group's counts are in its deltas. Without them they stay unattributed.
        let period = if layout.has_other_values() { 0 } else { sample.period.unwrap_or(1) };
        let (samples, sum) = match row {
            Some(row) => {
                let row = &mut self.batch.rows[row as usize];
                (&mut row.samples, &mut row.period)
            }
            None => {
                let (samples, sum) = self.batch.overflow.entry(arrival.layout_index).or_default();
                (samples, sum)
            }
        };
        *samples += 1;
        *sum = sum.wrapping_add(period);
    }

    /// Points stop short of the batch's room, so that rows can still be added.
    #[inline]
    fn add_point(&mut self, kind: PointKind, task: Option<u32>, arrival: &Arrival<'_>) -> bool {
        let Some(task) = task.filter(|_| self.batch.size() < self.input.room / 4 * 3) else {
            return false;
        };
        let record = |out: &mut Vec<u8>| match kind {
            PointKind::Sample { .. } if arrival.layout.unwinding.is_some() => {
                arrival.sample.write_trimmed(arrival.raw, out)
            }
            PointKind::Sample { .. } => out.extend_from_slice(arrival.raw.bytes()),
            _ => {}
        };
        let (layout, time, after_loss) = (arrival.layout_index, arrival.time, arrival.after_loss);
        let point = Point { kind, layout, task, time, after_loss, record: 0..0, deltas: 0..0 };
        // Mixed counts are still the session's own, unless others share its events.
        let deltas = if matches!(self.input.claim, Claim::All) && self.input.task.is_none() {
            arrival.rises
        } else {
            arrival.deltas
        };
        self.batch.add_point(point, record, deltas);
        true
    }

    pub fn add_turn(&mut self, tid: Tid, turn: Turn, time: Timestamp) {
        if self.batch.size() >= self.input.room {
            return self.batch.tally.turns_dropped += 1;
        }
        self.batch.points.push(Point {
            kind: PointKind::Absence(tid, turn),
            layout: 0,
            task: 0,
            time,
            record: 0..0,
            deltas: 0..0,
            after_loss: false,
        });
    }

    pub fn add_counts(&mut self, arrival: &Arrival<'_>, path: &CgroupPath) {
        let entry = self.batch.counts.entry(arrival.cgroup.0);
        sum_by_event(&mut entry.or_insert_with(|| (path.clone(), Vec::new())).1, arrival);
    }

    pub fn add_foreign(&mut self, arrival: &Arrival<'_>) {
        let tally = &mut self.batch.tally;
        *(if arrival.layout.event.is_some() { &mut tally.foreign } else { &mut tally.readings }) +=
            1;
        sum_by_event(&mut self.batch.foreign_counts, arrival);
    }
}

fn sum_by_event(sums: &mut Vec<u64>, arrival: &Arrival<'_>) {
    for (event, delta) in arrival.layout.reads.iter().zip(arrival.deltas) {
        if let Some(event) = *event {
            sums.resize(sums.len().max(event + 1), 0);
            sums[event] += delta;
        }
    }
}

/// The kernel's part of the chain and the user's instruction, then each call that the branch
/// records hold.
pub fn chain_from_branches(sample: &Sample<'_>, chain: &mut Vec<u8>) {
    chain.clear();
    let mut words = sample.call_chain.unwrap_or_default().0.iter();
    let kernel = words.by_ref().take_while(|&word| word != CallChain::USER_MARKER);
    chain.extend(kernel.flat_map(u64::to_le_bytes));
    let in_user = sample.ip.filter(|_| sample.privilege == Privilege::User).map(|ip| ip.0);
    if let Some(instruction) = words.next().or(in_user) {
        let calls = sample.branches.unwrap_or_default().iter().filter(|call| !call.is_blank());
        // Callers are looked up one byte before their address.
        let callers = calls.map(|call| call.from.0.wrapping_add(1));
        let user = [CallChain::USER_MARKER, instruction].into_iter().chain(callers);
        chain.extend(user.flat_map(u64::to_le_bytes));
    }
}
