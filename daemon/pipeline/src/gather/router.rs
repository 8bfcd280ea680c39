//! The hot path: decodes each record in place and hands it to the sessions that claim it.
//!
//! Live rings and recordings both come through here.

use std::sync::Arc;

use cgperf_kernel::cgroup::CgroupPath;
use cgperf_kernel::event::Software;
use cgperf_process::Processes;
use cgperf_profile::{Counter, Counters};
use cgperf_record::companion::{self, Companion, Part};
use cgperf_record::tracepoint::FieldValue;
use cgperf_record::{
    AttrFlags, CgroupId, DecodeError, EventId, Pid, RawRecord, Record, RecordKind, Sample, Tid,
    Timestamp,
};
use hashbrown::HashMap;

use super::batch::{Batch, SchedulerEvent};
use super::companions::Companions;
use super::deltas::Deltas;
use super::route::{Arrival, Route, chain_from_branches};
use super::throttles::{Stop, Throttles};
use super::{Claim, SessionInput};
use crate::{EventLayout, OffCpuRole, Schema};

const MAX_CACHED_CGROUPS: usize = 4096;
pub(super) const UNKNOWN_TASK: (Pid, Tid) = (Pid(u32::MAX), Tid::RELEASED);

/// What one ring's earlier records say about its later ones.
#[derive(Clone, Debug, Default)]
pub struct RingState {
    pub losses: u64,
    pub last_loss: Timestamp,
    /// It was nearly full when last drained, and the kernel tells of a loss only with its next record.
    pub may_hide_loss: bool,
    last_exit: Option<(Pid, Tid)>,
    throttles: Throttles,
    companions: Companions,
}

#[derive(Clone, Copy)]
enum Verdict {
    /// With the cgroups of the route's filter that it is within.
    Claimed(u64),
    Foreign,
    Undecided,
}

/// Where the samples of one cgroup go.
struct Destination {
    path: Option<CgroupPath>,
    routes: Vec<(usize, Verdict)>,
}

pub struct Router {
    schema: Arc<Schema>,
    processes: Processes,
    routes: Vec<Route>,
    destinations: HashMap<CgroupId, Destination>,
    has_unknown_cgroups: bool,
    selection_version: Option<u64>,
    deltas: Deltas,
    chain: Vec<u8>,
}

impl Router {
    pub fn new(schema: Arc<Schema>, processes: Processes) -> Self {
        Self {
            schema,
            processes,
            routes: Vec::new(),
            destinations: HashMap::new(),
            has_unknown_cgroups: false,
            selection_version: None,
            deltas: Deltas::default(),
            chain: Vec::new(),
        }
    }

    pub fn join(&mut self, input: Arc<SessionInput>) {
        self.routes.push(Route::new(input));
        self.destinations.clear();
    }

    pub fn leave(&mut self, input: &Arc<SessionInput>) {
        self.routes.retain(|route| !Arc::ptr_eq(&route.input, input));
        self.destinations.clear();
    }

    pub fn take(&mut self, input: &Arc<SessionInput>, empty: Batch) -> Batch {
        let route = self.routes.iter_mut().find(|route| Arc::ptr_eq(&route.input, input));
        route.map(|route| route.take(empty)).unwrap_or_default()
    }

    /// The process table must be up to date for every record until [`Self::end_drain`].
    pub fn begin_drain(&mut self) {
        let version =
            self.routes.iter().find_map(|route| Some(route.input.selection.as_ref()?.version()));
        if self.has_unknown_cgroups
            || self.selection_version != version
            || self.destinations.len() > MAX_CACHED_CGROUPS
        {
            self.has_unknown_cgroups = false;
            self.selection_version = version;
            self.destinations.clear();
        }
        self.routes.iter_mut().for_each(Route::begin_drain);
    }

    pub fn end_drain(&mut self) {
        self.routes.iter_mut().for_each(Route::end_drain);
    }

    pub fn forget_exited(&mut self, horizon: Timestamp) {
        self.deltas.forget_exited(&self.processes.table(), horizon);
    }

    /// For groups that have been closed.
    pub fn forget_leaders(&mut self, is_closed: impl Fn(EventId) -> bool) {
        self.deltas.forget_leaders(is_closed);
    }

    /// For what belongs to no one cgroup.
    pub fn count(&mut self, counter: Counter, count: u64) {
        self.count_all(Counters::of(counter, count));
    }

    pub fn count_all(&mut self, counters: Counters) {
        for route in &mut self.routes {
            route.batch.counters += counters;
        }
    }

    /// `layout` is an index into the schema's layouts, or `None` if the record's id is not known.
    #[inline]
    pub fn record(&mut self, raw: RawRecord<'_>, layout: Option<u32>, ring: &mut RingState) {
        let understood = match (raw.kind, layout) {
            (RecordKind::SAMPLE, Some(layout)) => {
                let understood = self.sample(raw, layout, ring);
                ring.companions.discard(layout);
                understood
            }
            (_, Some(layout)) => self.notice(raw, layout, ring),
            (_, None) => None,
        };
        if understood.is_none() {
            self.count(Counter::Malformed, 1);
        }
    }

    /// For a record of the event that programs write through. Returns a companion's position.
    pub fn output_record(&mut self, raw: RawRecord<'_>, ring: &mut RingState) -> Option<u64> {
        let attr = companion::output_attr(0);
        if let Ok((Record::Lost { count }, trailer)) = Record::parse(raw, &attr) {
            self.note_loss(count, trailer.time, ring);
            return None;
        }
        let part = Sample::parse(raw, &attr).ok().and_then(|sample| Part::parse(sample.raw?));
        let Some(part) = part.filter(|part| (part.layout as usize) < self.schema.layouts.len())
        else {
            self.count(Counter::Malformed, 1);
            return None;
        };
        ring.companions.add(&part);
        Some(part.position)
    }

    fn note_loss(&mut self, count: u64, time: Option<Timestamp>, ring: &mut RingState) {
        let (losses, last_loss) = (ring.losses + 1, time.unwrap_or_default());
        let companions = std::mem::take(&mut ring.companions).after_loss();
        *ring = RingState { losses, last_loss, companions, ..RingState::default() };
        self.count(Counter::Lost, count);
    }

    /// For a record that a census has made.
    pub fn census_sample(&mut self, record: &[u8], companion: Option<Vec<u8>>) {
        let layout = self.schema.layouts.iter().position(EventLayout::is_census);
        let mut ring = RingState::default();
        if let (Some(layout), Some(companion)) = (layout, companion) {
            ring.companions = Companions::of_one(layout, companion);
        }
        if let Ok((raw, _)) = RawRecord::split(record) {
            self.record(raw, layout.map(|layout| layout as u32), &mut ring);
        }
    }

    /// What the fullest batch holds.
    pub fn largest_batch(&self) -> usize {
        self.routes.iter().map(|route| route.batch.size()).max().unwrap_or(0)
    }

    pub fn scheduler_event(&mut self, tid: Tid, scheduler_event: SchedulerEvent, time: Timestamp) {
        self.routes
            .iter_mut()
            .for_each(|route| route.add_scheduler_event(tid, scheduler_event, time));
    }

    fn end_throttles(&mut self, stream: EventId, now: Timestamp, ring: &mut RingState) {
        for Stop { layout, ns } in ring.throttles.end(stream, now, self.schema.tick) {
            for route in &mut self.routes {
                for &event in &self.schema.layouts[layout as usize].stops_with {
                    *route.batch.throttled_ns.entry(event).or_default() += ns;
                }
            }
        }
    }

    #[cold]
    fn notice(&mut self, raw: RawRecord<'_>, layout: u32, ring: &mut RingState) -> Option<()> {
        let writer = self.schema.layouts.get(layout as usize)?;
        let (record, trailer) = Record::parse(raw, &writer.attr).ok()?;

        match record {
            Record::Lost { count } => self.note_loss(count, trailer.time, ring),
            Record::LostSamples { count } => self.count(Counter::PmuDropped, count),
            Record::Throttle { stream, time } => {
                // An idle CPU has no tick to reset the kernel's count of interrupts, so in the end any
                // timer is throttled there. Nothing is missed by that, nor by a reader's pause.
                // Since Linux 6.16 the record is in the name of the group's leader.
                let is_idle = (Software::is_clock(&writer.attr) || writer.event.is_none())
                    && trailer.task.is_some_and(|(_, tid)| tid == Tid(0));
                if !is_idle && (writer.event.is_some() || !writer.stops_with.is_empty()) {
                    self.end_throttles(stream, time, ring);
                    ring.throttles.begin(stream, time, layout);
                    self.count(Counter::PmuThrottled, 1);
                }
            }
            Record::Unthrottle { stream, time } => self.end_throttles(stream, time, ring),
            Record::SwitchIn => {
                self.scheduler_event(trailer.task?.1, SchedulerEvent::Returned, trailer.time?)
            }
            Record::SwitchOut { preempted: true, .. } => {
                self.scheduler_event(trailer.task?.1, SchedulerEvent::Preempted, trailer.time?)
            }
            Record::Exit(task) => ring.last_exit = Some((task.pid, task.tid)),
            _ => {}
        }
        Some(())
    }

    #[cold]
    #[inline(never)]
    fn mended_sample(&mut self, record: &[u8], layout: u32, ring: &RingState) -> Option<()> {
        self.sample(RawRecord::split(record).ok()?.0, layout, ring)
    }

    #[inline]
    fn sample(&mut self, raw: RawRecord<'_>, layout_index: u32, ring: &RingState) -> Option<()> {
        let layout = self.schema.layouts.get(layout_index as usize)?;
        let mut sample = Sample::default();
        match sample.parse_in_place(raw, &layout.attr) {
            Ok(()) => {}
            Err(DecodeError::StrayWord { rest }) => {
                let mut realigned = Vec::new();
                raw.write_realigned(&layout.attr, rest, &mut realigned)?;
                return self.mended_sample(&realigned, layout_index, ring);
            }
            // Some kernels count in the size what another event took of the same occurrence.
            Err(DecodeError::Oversized(excess)) if layout.is_software_occurrence() => {
                let mut shortened = Vec::new();
                raw.write_shortened(excess, &mut shortened);
                return self.mended_sample(&shortened, layout_index, ring);
            }
            Err(_) => return None,
        }
        let time = sample.time.unwrap_or_default();
        if let Some(OffCpuRole::Wakes(field)) = &layout.off_cpu {
            let FieldValue::Signed(tid) = field.read(sample.raw?)? else { return None };
            self.scheduler_event(Tid(tid as u32), SchedulerEvent::Woken, time);
            return Some(());
        }
        let mut task = sample.task.unwrap_or(UNKNOWN_TASK);
        if task.1 == Tid::RELEASED {
            let same_process = |exited: &(Pid, Tid)| task.0 == exited.0 || task.0 == UNKNOWN_TASK.0;
            task = ring.last_exit.filter(same_process).unwrap_or(task);
        }
        let (mut deltas, mut rises, mut after_loss) = (&[][..], &[][..], false);
        if let Some(read) = sample.read {
            let thread = || (task.1, self.processes.table().born(task.0, task.1, time));
            after_loss = self.deltas.read(&sample, read, layout, ring, thread);
            rises = &self.deltas.rises;
            // Counters that belong to a CPU have mixed several threads' counts by now.
            if !after_loss || layout.attr.flags.contains(AttrFlags::INHERIT) {
                deltas = rises;
            }
        }
        let mut chain = sample.call_chain.unwrap_or_default().0.as_bytes();
        if layout.stacks_from_branches() {
            chain_from_branches(&sample, &mut self.chain);
            chain = &self.chain;
        } else if layout.unwinding.is_some() {
            // Its callers are for the worker to find.
            chain = &chain
                [..chain.len().min(8 * (sample.call_chain.unwrap_or_default().user_start() + 1))];
        }
        // A tracepoint's program also runs for threads that the event is not on.
        let is_own = |bytes: &&[u8]| {
            Companion::parse(bytes)
                .is_some_and(|it| it.tid == task.1 || self.schema.has_own_pid_namespace)
        };
        let companion = ring.companions.of(layout_index).filter(is_own);
        let id = sample.cgroup.unwrap_or_default();
        let destination = self.destinations.entry(id).or_insert_with(|| {
            let path = self.processes.table().cgroups.get(&id).map(|known| known.path.clone());
            self.has_unknown_cgroups |= path.is_none();
            Destination::of(id, path, &self.routes)
        });

        let arrival = Arrival {
            raw,
            sample: &sample,
            layout,
            fields: self.schema.fields_of(layout.event),
            layout_index,
            pid: task.0,
            tid: task.1,
            time,
            cgroup: id,
            cgroup_path: destination.path.as_ref(),
            chain,
            companion,
            deltas,
            rises,
            after_loss,
            is_idle: layout.drops_idle_loop && self.schema.is_idle_loop(&sample),
        };
        for &(route, verdict) in &destination.routes {
            let route = &mut self.routes[route];
            if !route.claims_task(arrival.pid, arrival.tid) {
                continue;
            }
            match (verdict, arrival.cgroup_path) {
                (Verdict::Claimed(_), Some(path)) if self.schema.counting => {
                    route.add_counts(&arrival, path)
                }
                (Verdict::Claimed(within), _) => route.add(&arrival, within, &self.processes),
                (Verdict::Foreign, _) => route.add_foreign(&arrival),
                (Verdict::Undecided, _) => route.batch.counters.add(Counter::Undecided, 1),
            }
        }
        Some(())
    }
}

impl Destination {
    fn of(id: CgroupId, path: Option<CgroupPath>, routes: &[Route]) -> Self {
        let verdict = |input: &SessionInput| {
            let SessionInput { claim, filter, .. } = input;
            match input.wants_cgroup(id, path.as_ref()) {
                Some(true) => {
                    Some(Verdict::Claimed(filter.as_ref().map_or(0, |it| it.within(path.as_ref()))))
                }
                Some(false) => (!matches!(claim, Claim::Share(..))).then_some(Verdict::Foreign),
                None => Some(Verdict::Undecided),
            }
        };
        let routes = routes
            .iter()
            .enumerate()
            .filter_map(|(index, route)| Some((index, verdict(&route.input)?)));
        Self { routes: routes.collect(), path }
    }
}
