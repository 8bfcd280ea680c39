//! One session's share of a source: its samples are filtered and added to its batch.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use cgperf_filter::{Context, Quantity};
use cgperf_kernel::cgroup::CgroupPath;
use cgperf_process::Processes;
use cgperf_profile::Counter;
use cgperf_record::tracepoint::Field;
use cgperf_record::{CallChain, CgroupId, Pid, Privilege, RawRecord, Sample, Tid, Timestamp};
use hashbrown::HashMap;

use super::batch::{
    Batch, BatchTask, CgroupCounts, RowKey, SchedulerEvent, TaskSlot, TimedKind, TimedSample,
};
use super::{BoundFilter, Claim, SessionInput, TaskClaim};
use crate::EventLayout;

/// A batch may take this much without asking, and asks for this much at a time.
const GRANT_BYTES: usize = 256 << 10;

/// One decoded sample or reading, on its way to the sessions that claim it.
pub struct Arrival<'a> {
    pub raw: RawRecord<'a>,
    pub sample: &'a Sample<'a>,
    pub layout: &'a EventLayout,
    pub layout_index: u32,
    /// Those of its tracepoint.
    pub fields: &'a [Field],
    pub pid: Pid,
    pub tid: Tid,
    pub time: Timestamp,
    pub cgroup: CgroupId,
    pub cgroup_path: Option<&'a CgroupPath>,
    pub chain: &'a [u8],
    pub companion: Option<&'a [u8]>,
    /// What the group's counters rose by.
    pub rises: &'a [u64],
    /// The same, but empty where a loss has mixed the counts of several threads.
    pub deltas: &'a [u64],
    pub after_loss: bool,
    /// It is of the idle loop, and its event leaves that out.
    pub is_idle: bool,
}

/// How large the present batch may get.
struct Room {
    granted: usize,
    /// Asking again before the next drain would be in vain.
    was_refused: bool,
}

impl Room {
    const NEW: Self = Self { granted: GRANT_BYTES, was_refused: false };

    /// Whether a batch of `size` may grow, and leave a quarter spare if `leaves_spare`.
    #[inline]
    fn allows(&mut self, input: &SessionInput, size: usize, leaves_spare: bool) -> bool {
        let needed = if leaves_spare { size + size / 3 } else { size };
        needed < input.room && (needed < self.granted || self.ask_for_more(input, needed))
    }

    #[cold]
    fn ask_for_more(&mut self, input: &SessionInput, needed: usize) -> bool {
        if self.was_refused {
            return false;
        }
        let more = needed - self.granted + GRANT_BYTES;
        self.was_refused = input.owner.as_ref().is_some_and(|owner| !owner.grant(more));
        if !self.was_refused {
            self.granted += more;
        }
        !self.was_refused
    }
}

pub struct Route {
    pub input: Arc<SessionInput>,
    pub batch: Batch,
    room: Room,
    /// Counts drains. The process table may have changed between two, but not during one.
    drain: u64,
    wants_each_sample: bool,
    needs_credentials: bool,
    needs_comm: bool,
    has_woken: bool,
    /// Which processes are of the claimed family, for this drain.
    relatives: HashMap<Pid, bool>,
}

impl Route {
    pub fn new(input: Arc<SessionInput>) -> Self {
        Self {
            needs_credentials: input
                .filter
                .as_ref()
                .is_some_and(|it| it.filter.needs_credentials()),
            needs_comm: input.filter.as_ref().is_some_and(|it| it.filter.has(Quantity::Comm)),
            input,
            batch: Batch::default(),
            room: Room::NEW,
            drain: 0,
            wants_each_sample: false,
            has_woken: false,
            relatives: HashMap::new(),
        }
    }

    pub fn begin_drain(&mut self) {
        self.drain += 1;
        self.relatives.clear();
        self.room.was_refused = false;
        self.wants_each_sample = self.input.wants_each_sample.load(Ordering::Relaxed);
    }

    pub fn end_drain(&mut self) {
        let is_filling = self.batch.size() > self.input.room / 16 || self.room.was_refused;
        if is_filling
            && !self.has_woken
            && let Some(owner) = &self.input.owner
        {
            self.has_woken = true;
            owner.wake();
        }
    }

    pub fn take(&mut self, empty: Batch) -> Batch {
        self.has_woken = false;
        self.room = Room::NEW;
        std::mem::replace(&mut self.batch, empty)
    }

    #[inline]
    pub fn claims_task(&mut self, pid: Pid, tid: Tid) -> bool {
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
    fn task(&mut self, arrival: &Arrival<'_>, processes: &Processes) -> Option<u32> {
        let known = self.batch.task_slots.get(&(arrival.pid, arrival.tid, arrival.cgroup)).copied();
        if let Some(TaskSlot { index, drain }) = known
            && drain == self.drain
            && self.batch.tasks[index as usize].task.span.contains(arrival.time)
        {
            return Some(index);
        }
        self.look_up_task(arrival, known.map(|slot| slot.index), processes)
    }

    #[cold]
    fn look_up_task(
        &mut self,
        arrival: &Arrival<'_>,
        known: Option<u32>,
        processes: &Processes,
    ) -> Option<u32> {
        let mut task = processes.table().task(arrival.pid, arrival.tid, arrival.time);
        // A row has one task, so this keeps it within one window at no cost for each sample.
        task.span = task.span.overlap(self.input.window_around(arrival.time));
        let wanted = self.needs_credentials || self.input.wants_credentials.load(Ordering::Relaxed);
        let credentials = if wanted { processes.credentials(&task) } else { None };
        if self.needs_comm {
            // The thread remembers it.
            processes.comm(&task);
        }
        let same = known.filter(|&index| {
            let known = &self.batch.tasks[index as usize].task;
            known.span.from == task.span.from
                && Arc::ptr_eq(&known.space, &task.space)
                && Arc::ptr_eq(&known.thread, &task.thread)
        });
        let entry = BatchTask { task, cgroup: arrival.cgroup_path.cloned(), credentials };
        let index = match same {
            Some(index) => {
                self.batch.tasks[index as usize] = entry;
                index
            }
            None if !self.room.allows(&self.input, self.batch.size(), false) => return None,
            None => {
                self.batch.tasks.push(entry);
                self.batch.tasks.len() as u32 - 1
            }
        };
        let slot = TaskSlot { index, drain: self.drain };
        self.batch.task_slots.insert((arrival.pid, arrival.tid, arrival.cgroup), slot);
        Some(index)
    }

    /// What to count a sample under, if it is not kept.
    #[inline]
    fn rejection(&self, arrival: &Arrival<'_>, task: Option<u32>, within: u64) -> Option<Counter> {
        if arrival.is_idle {
            return Some(Counter::Idle);
        }
        let BoundFilter { filter, .. } = self.input.filter.as_ref()?;
        let task = task.map(|task| &self.batch.tasks[task as usize]);
        let credentials = task.and_then(|task| task.credentials);
        let comm = task.and_then(|it| Some(&**it.task.thread.comm.get()?));
        if filter
            .accepts(arrival.sample, Context { comm, fields: arrival.fields, credentials, within })
        {
            None
        } else if credentials.is_none() && self.needs_credentials
            || comm.is_none() && self.needs_comm
        {
            Some(Counter::Undecided)
        } else {
            Some(Counter::Filtered)
        }
    }

    /// Sums the sample into its row, unless the worker is to. `Pass::add_sample` must agree on which
    /// those are.
    #[inline]
    pub fn add(&mut self, arrival: &Arrival<'_>, within: u64, processes: &Processes) {
        let Arrival { sample, layout, .. } = *arrival;
        let task = self.task(arrival, processes);
        if layout.event.is_none() {
            self.batch.readings += 1;
            self.add_timed(TimedKind::Reading, task, arrival);
            return;
        }
        if let Some(counter) = self.rejection(arrival, task, within) {
            self.batch.counters.add(counter, 1);
            if layout.reads_group() {
                self.add_timed(TimedKind::Rejected, task, arrival);
            }
            return;
        }
        let leaf = layout.leaf_beside(sample, arrival.chain);
        let row = task.and_then(|task| {
            let key = RowKey { layout: arrival.layout_index, task, cpu: sample.cpu, leaf };
            let may_grow = |size| self.room.allows(&self.input, size, false);
            self.batch.row(key, arrival.chain, arrival.time, may_grow)
        });
        if layout.has_companions && self.add_with_companion(row, task, arrival) {
            return;
        }
        let is_summed_singly = layout.is_summed_singly();
        if is_summed_singly || self.wants_each_sample || layout.records_branches() {
            let is_timed =
                row.is_some_and(|row| self.add_timed(TimedKind::Sample { row }, task, arrival));
            self.batch.untimed += u64::from(!is_timed);
            if is_timed && is_summed_singly {
                return;
            }
        }
        // A group's counts are in its deltas. Without them they stay unattributed.
        let period = if layout.has_other_values() { 0 } else { sample.period.unwrap_or(1) };
        if let Some(row) = row {
            if let Some(grid) = &self.input.windows {
                let may_grow = |size| self.room.allows(&self.input, size, true);
                self.batch.add_to_slot(row, grid.slot_start(arrival.time), period, may_grow);
            }
            let row = &mut self.batch.rows[row as usize];
            row.samples += 1;
            row.period = row.period.wrapping_add(period);
        } else {
            let window = self.input.window_around(arrival.time).from;
            let overflow = self.batch.overflow.entry((window, arrival.layout_index)).or_default();
            overflow.samples += 1;
            overflow.period = overflow.period.wrapping_add(period);
        }
    }

    /// Companions stop at half of the batch's room, so that samples without one still have their turn.
    fn add_with_companion(
        &mut self,
        row: Option<u32>,
        task: Option<u32>,
        arrival: &Arrival<'_>,
    ) -> bool {
        if let (Some(row), Some(companion)) = (row, arrival.companion)
            && let size = self.batch.size() + companion.len()
            && size < self.input.room / 2
            && self.room.allows(&self.input, size, true)
            && self.add_timed(TimedKind::Sample { row }, task, arrival)
        {
            self.batch.add_companion(companion);
            return true;
        }
        let chain = arrival.sample.call_chain.unwrap_or_default();
        let has_user_stack = chain.0.get(chain.user_start()).is_some_and(|first| first != 0);
        // A census's chain is marked as truncated.
        let is_walked = has_user_stack && !arrival.layout.is_census();
        self.batch.counters.add(Counter::Uncopied, is_walked.into());
        false
    }

    /// These stop short of the batch's room, so that rows can still be added.
    #[inline]
    fn add_timed(&mut self, kind: TimedKind, task: Option<u32>, arrival: &Arrival<'_>) -> bool {
        let Some(task) = task.filter(|_| self.room.allows(&self.input, self.batch.size(), true))
        else {
            return false;
        };
        let write_record = |out: &mut Vec<u8>| match kind {
            TimedKind::Sample { .. } if arrival.layout.unwinding.is_some() => {
                arrival.sample.write_trimmed(arrival.raw, out)
            }
            TimedKind::Sample { .. } => out.extend_from_slice(arrival.raw.bytes()),
            _ => {}
        };
        let timed = TimedSample {
            kind,
            layout: arrival.layout_index,
            task,
            time: arrival.time,
            after_loss: arrival.after_loss,
            record: 0..0,
            companion: 0..0,
            outer_stack: 0..0,
            deltas: 0..0,
        };
        // Mixed counts are still the session's own, unless others share its events.
        let owns_events = matches!(self.input.claim, Claim::All) && self.input.task.is_none();
        self.batch.add_timed(
            timed,
            write_record,
            if owns_events { arrival.rises } else { arrival.deltas },
        );
        true
    }

    pub fn add_scheduler_event(&mut self, tid: Tid, event: SchedulerEvent, time: Timestamp) {
        if !self.room.allows(&self.input, self.batch.size(), false) {
            self.batch.scheduler_events_dropped += 1;
            return;
        }
        self.batch.timed.push(TimedSample {
            kind: TimedKind::Scheduler(tid, event),
            layout: 0,
            task: 0,
            time,
            record: 0..0,
            companion: 0..0,
            outer_stack: 0..0,
            deltas: 0..0,
            after_loss: false,
        });
    }

    pub fn add_counts(&mut self, arrival: &Arrival<'_>, path: &CgroupPath) {
        let window = self.input.window_around(arrival.time).from;
        let entry = self.batch.counts.entry((window, arrival.cgroup));
        let sums = entry.or_insert_with(|| CgroupCounts { path: path.clone(), counts: Vec::new() });
        sum_by_event(&mut sums.counts, arrival);
    }

    pub fn add_foreign(&mut self, arrival: &Arrival<'_>) {
        if arrival.layout.event.is_some() {
            self.batch.counters.add(Counter::Foreign, 1);
        } else {
            self.batch.readings += 1;
        }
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
