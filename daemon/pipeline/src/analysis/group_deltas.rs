//! Gives each sample of a `:S` group what its thread has counted since its previous one.
//!
//! Counts that are read between two samples, as at a context switch, are pending until the next.

use std::sync::Arc;

use cgperf_kernel::cgroup::CgroupPath;
use cgperf_profile::{Frame, Stack};
use cgperf_record::{AttrFlags, Tid, Timestamp};
use hashbrown::HashMap;

use super::{Analysis, Context, Event, GroupRead, ReadCause, Report, Setup};
use crate::totals::Totals;
use crate::{Count, EventLayout, NamedTask, Schema};

const FILTERED: &str = "[filtered]";
/// A thread is still counted for a moment after its exit record.
const AFTERLIFE_NS: u64 = 100_000_000;

/// Tids are reused.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct ThreadKey {
    tid: Tid,
    born: Timestamp,
}

#[derive(Clone)]
struct PendingDeltas {
    task: Arc<NamedTask>,
    /// One for each of the session's events.
    values: Vec<u64>,
}

#[derive(Clone)]
pub struct GroupDeltas {
    schema: Arc<Schema>,
    pending: HashMap<ThreadKey, PendingDeltas>,
    /// For each event, all that samples have carried, whether or not the filter kept them.
    carried: Vec<u64>,
    /// Threads that have nothing to come after this round.
    exited: Vec<ThreadKey>,
    /// For counts whose thread is not known.
    nobody: Arc<NamedTask>,
    unattributed: Stack,
    filtered: Stack,
}

fn counts_in(read: &GroupRead<'_>) -> impl Iterator<Item = Count> {
    let events = read.layout.reads.iter();
    events.zip(read.deltas).filter_map(|(event, &value)| Some(Count { event: (*event)?, value }))
}

impl GroupDeltas {
    pub fn new(setup: &Setup<'_>) -> Option<Self> {
        let cgroup: Option<CgroupPath> = setup.cgroup.cloned();
        setup.schema.layouts.iter().any(EventLayout::reads_group).then(|| Self {
            schema: setup.schema.clone(),
            pending: HashMap::new(),
            carried: vec![0; setup.schema.events.len()],
            exited: Vec::new(),
            nobody: Arc::new(NamedTask::placeholder(Frame::UNATTRIBUTED, cgroup)),
            unattributed: Stack::placeholder(Frame::UNATTRIBUTED),
            filtered: Stack::placeholder(FILTERED),
        })
    }

    fn by_event(&self, counts: impl Iterator<Item = Count>) -> Vec<u64> {
        let mut values = vec![0_u64; self.carried.len()];
        for Count { event, value } in counts {
            values[event] = values[event].wrapping_add(value);
        }
        values
    }

    fn give_up_on_all(&mut self, totals: &mut Totals) {
        for (_, pending) in self.pending.drain() {
            totals.add_unsampled(&pending.task, &self.unattributed, &pending.values);
        }
    }

    fn keep_pending(&mut self, thread: ThreadKey, read: &GroupRead<'_>) {
        let empty =
            || PendingDeltas { task: read.task.clone(), values: vec![0; self.carried.len()] };
        let pending = self.pending.entry(thread).or_insert_with(empty);
        if !Arc::ptr_eq(&pending.task, read.task) {
            pending.task = read.task.clone();
        }
        for Count { event, value } in counts_in(read) {
            pending.values[event] = pending.values[event].wrapping_add(value);
        }
    }

    /// Adds the read's counts to `counters`, with what its thread has pending.
    fn take_pending(&mut self, thread: ThreadKey, read: &GroupRead<'_>, counters: &mut Vec<Count>) {
        let mut pending = self.pending.get_mut(&thread);
        for Count { event, mut value } in counts_in(read) {
            if let Some(pending) = &mut pending {
                value = value.wrapping_add(std::mem::take(&mut pending.values[event]));
            }
            self.carried[event] = self.carried[event].wrapping_add(value);
            counters.push(Count { event, value });
        }
    }

    fn read(&mut self, read: &GroupRead<'_>, counters: &mut Vec<Count>, totals: &mut Totals) {
        let thread = ThreadKey { tid: read.origin.task.tid, born: read.origin.task.thread.born };
        if read.after_loss {
            // Any thread's next sample may be among the lost, and a CPU's counters have mixed
            // several threads by now.
            self.give_up_on_all(totals);
            let is_threads_own = read.layout.attr.flags.contains(AttrFlags::INHERIT);
            let owner = if is_threads_own { read.task } else { &self.nobody };
            totals.add_unsampled(owner, &self.unattributed, &self.by_event(counts_in(read)));
            return;
        }
        match read.cause {
            ReadCause::NoSample => self.keep_pending(thread, read),
            ReadCause::Sample => self.take_pending(thread, read, counters),
            ReadCause::RejectedSample => {
                self.take_pending(thread, read, counters);
                totals.add_unsampled(read.task, &self.filtered, &self.by_event(counters.drain(..)));
            }
        }
    }
}

impl Analysis for GroupDeltas {
    fn event(&mut self, event: &Event<'_>, counters: &mut Vec<Count>, context: &mut Context<'_>) {
        match event {
            Event::GroupRead(read) => self.read(read, counters, context.totals),
            // Asked first, since the table may forget a thread while a long round names its samples.
            Event::RoundBegins { settled: Some(settled) } => {
                let before = Timestamp(settled.0.saturating_sub(AFTERLIFE_NS));
                let table = context.resolver.processes.table();
                let has_exited = |it: &&ThreadKey| table.has_exited(it.tid, it.born, before);
                self.exited = self.pending.keys().filter(has_exited).copied().collect();
            }
            Event::RoundEnds { .. } => {
                for thread in std::mem::take(&mut self.exited) {
                    if let Some(pending) = self.pending.remove(&thread) {
                        context.totals.add_unsampled(
                            &pending.task,
                            &self.unattributed,
                            &pending.values,
                        );
                    }
                }
            }
            _ => {}
        }
    }
}

impl Report for GroupDeltas {
    fn bytes(&self) -> usize {
        const TASK_BYTES: usize = 384;
        self.pending.len() * (TASK_BYTES + size_of_val(&self.carried[..]))
    }

    /// The rows are made to add up to the kernel's totals.
    fn settle(&mut self, totals: &mut Totals, counted: &[Option<u64>]) {
        self.give_up_on_all(totals);
        let mut never_read = vec![0; counted.len()];
        for (event, counted) in counted.iter().enumerate() {
            if self.schema.is_read(event) {
                never_read[event] = counted.unwrap_or(0).saturating_sub(totals.unscaled[event]);
            }
        }
        totals.add_unsampled(&self.nobody, &self.unattributed, &never_read);
    }

    fn unattributed(&self, totals: &Totals, event: usize, counted: Option<u64>) -> Option<u64> {
        let pending = self.pending.values().map(|pending| pending.values[event]);
        let read = pending.fold(totals.unscaled[event], u64::wrapping_add);
        Some(read.max(counted.unwrap_or(0)).saturating_sub(self.carried[event]))
    }
}
