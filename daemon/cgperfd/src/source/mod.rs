//! A plan's events, open in the kernel, with the rings that they write to.

mod bpf;
mod capture;
mod census;
mod cgroups;
mod definition;
mod errors;
mod follower;
mod inspector;
mod owner;
mod programs;
pub mod recorded;
mod target;
mod threads;

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use cgperf_kernel::cgroup::{Cgroup, CgroupPath};
use cgperf_kernel::event::Software;
use cgperf_kernel::{AuxRing, CLOCK, PerfEvent, Refused, Ring, Scope, ThisKernel, open_group};
use cgperf_record::{Address, Attr, AttrFlags, CpuId, Rate, Tid};
use hashbrown::HashMap;
use parking_lot::Mutex;

use crate::budget::Share;
use crate::collect::{Collectors, CpuRing, RingReader, TracedCpu};
use crate::error::{Cause, Error};
use crate::plan::{EventSet, Group, Member, Role};
use crate::tracker::Tracker;
pub use bpf::Bpf;
pub use capture::{Attachment, Capture, InputHooks};
pub use census::{Census, Findings};
use cgperf_pipeline::Schema;
use cgperf_pipeline::gather::{Batch, SessionInput};
pub use definition::{Definition, bind_filter};
use errors::OpenError;
pub use inspector::PageInspector;
pub use owner::{EventTotal, Totals};
use owner::{OpenGroup, Owner};
use programs::Programs;
pub use target::{Matches, Part, Target, Task};

/// The groups of one cgroup, of one thread and its descendants, or of the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct OwnerId(u64);

#[derive(Default)]
struct Owners {
    open: HashMap<OwnerId, Owner>,
    opened: u64,
    totals: Totals,
}

pub struct Source {
    pub event_set: EventSet,
    pub tracker: Arc<Tracker>,
    schema: Arc<Schema>,
    programs: Option<Programs>,
    owners: Mutex<Owners>,
    readers: Vec<Arc<Mutex<RingReader>>>,
    _ring_memory: Share,
}

/// An event that is never enabled, and only holds a ring or proves that its scope can be opened.
fn placeholder(watermark: usize) -> Attr {
    let flags = AttrFlags::DISABLED | AttrFlags::WATERMARK | AttrFlags::USE_CLOCKID;
    Attr { flags, wakeup_watermark: watermark as u32, clock: CLOCK, ..Software::Dummy.attr() }
}

/// Host-wide events would open anyway, and then credit the cgroup's samples to the root.
pub fn check_takes_events(cgroup: &Cgroup, cpu: CpuId) -> Result<(), Error> {
    let opened = PerfEvent::open(&placeholder(0), Scope::Cgroup(cgroup.as_fd()), cpu, None);
    opened.map(drop).map_err(|error| errors::of_cgroup(cgroup, error))
}

/// SPE's own event must hold its rings. It stays off until the first flush.
fn map_trace(tracer: &Member, cpu: CpuId, bytes: usize) -> Result<CpuRing, Error> {
    let attr = Attr {
        flags: tracer.attr.flags | AttrFlags::WATERMARK,
        wakeup_watermark: bytes as u32 / 4,
        ..tracer.attr.clone()
    };
    let event = PerfEvent::open(&attr, Scope::Host, cpu, None)
        .map_err(|error| OpenError::new(tracer, cpu, 0, error).error)?;
    let ring = Ring::map(event, bytes)
        .and_then(|records| AuxRing::map(records, bytes))
        .map_err(errors::of_ring)?;
    if ring.clock().is_none() {
        let message = "this kernel does not say how SPE's timestamps relate to its clock, so \
                       records could not be told apart by cgroup; use Linux 5.10 or later, with \
                       the architected timer as its clock";
        return Err(Cause::Precondition.at("spec.events", message));
    }
    Ok(CpuRing::Traced(Box::new(TracedCpu::new(cpu, ring, &attr))))
}

impl Source {
    /// Maps the rings. Nothing writes to them before [`Self::attach`].
    fn new(
        event_set: &EventSet,
        schema: &Arc<Schema>,
        programs: Option<Programs>,
        tracker: &Arc<Tracker>,
        collectors: &Collectors,
        ring_memory: Share,
    ) -> Result<Self, Error> {
        let map = |cpu| {
            if let Some(tracer) = event_set.tracer_on(cpu) {
                return map_trace(tracer, cpu, event_set.ring_bytes);
            }
            let holder =
                PerfEvent::open(&placeholder(event_set.ring_bytes / 4), Scope::Host, cpu, None);
            Ok(CpuRing::Sampled(
                cpu,
                Ring::map(holder.map_err(Error::out_of_resources)?, event_set.ring_bytes)
                    .map_err(errors::of_ring)?,
            ))
        };
        let rings = event_set
            .cpus()
            .iter()
            .filter(|_| event_set.ring_bytes > 0)
            .map(map)
            .collect::<Result<_, Error>>()?;
        let totals = Totals {
            events: vec![EventTotal::default(); schema.events.len()],
            ..Totals::default()
        };
        let readers =
            collectors.add_rings(rings, schema, tracker).map_err(Error::out_of_resources)?;
        if let Some(Programs { outputs, tallies, .. }) = &programs {
            for (cpu, event) in outputs {
                let mut readers =
                    readers.iter().map(|reader| reader.lock()).filter(|it| it.has(*cpu));
                readers
                    .try_for_each(|mut it| it.adopt_output(event, *cpu, tallies))
                    .map_err(Error::out_of_resources)?;
            }
        }
        Ok(Self {
            readers,
            owners: Mutex::new(Owners { totals, ..Owners::default() }),
            event_set: event_set.clone(),
            schema: schema.clone(),
            tracker: tracker.clone(),
            programs,
            _ring_memory: ring_memory,
        })
    }

    pub fn join(&self, input: &Arc<SessionInput>) {
        for reader in &self.readers {
            // What is in the rings already is from before this session.
            let mut reader = reader.lock();
            let _ = reader.flush_traces();
            reader.drain();
            reader.router.join(input.clone());
        }
    }

    pub fn leave(&self, input: &Arc<SessionInput>) {
        self.readers.iter().for_each(|reader| reader.lock().router.leave(input));
    }

    /// Drains the rings, and swaps what they held for a session for its spare batches.
    pub fn take(&self, input: &Arc<SessionInput>, mut spare: impl FnMut() -> Batch) -> Vec<Batch> {
        let take = |reader: &Arc<Mutex<RingReader>>| {
            let mut reader = reader.lock();
            // It fails for a CPU that has gone offline, which the session notices by itself.
            let _ = reader.flush_traces();
            reader.drain();
            reader.router.take(input, spare())
        };
        self.readers.iter().map(take).collect()
    }

    /// Changes when records may have been lost, which makes the totals worth reading.
    pub fn close_calls(&self) -> u64 {
        self.readers.iter().map(|reader| reader.lock().close_calls).sum()
    }

    fn adopt(&self, event: &PerfEvent, cpu: CpuId, layout: usize) -> io::Result<()> {
        let reader = self.readers.iter().find(|reader| reader.lock().has(cpu));
        reader.ok_or(io::ErrorKind::NotFound)?.lock().adopt(event, cpu, layout)
    }

    /// Opens every group for `scope`, and then starts them.
    pub fn attach(&self, scope: Scope<'_>) -> Result<OwnerId, OpenError> {
        self.attach_owner(scope, Owner::new(matches!(scope, Scope::Thread(_)), None))
    }

    pub fn attach_to_cgroup(&self, cgroup: &Cgroup) -> Result<OwnerId, OpenError> {
        self.attach_owner(
            Scope::Cgroup(cgroup.as_fd()),
            Owner::new(false, Some(cgroup.path.clone())),
        )
    }

    fn attach_owner(&self, scope: Scope<'_>, owner: Owner) -> Result<OwnerId, OpenError> {
        self.add_owner(owner, |owner| {
            let groups = self.event_set.groups.iter().enumerate();
            for (index, group) in groups.filter(|(_, it)| !it.is_spe() && !it.is_watchpoint()) {
                self.open_on_each_cpu(index, group, scope, owner)?;
            }
            self.start(owner, PerfEvent::enable)
        })
    }

    /// Opens the plan's watchpoint, for so many hits on each CPU.
    pub fn watch(&self, address: Address, cgroup: &Cgroup, hits: u16) -> Option<OwnerId> {
        let index = self.event_set.groups.iter().position(Group::is_watchpoint)?;
        let mut group = self.event_set.groups[index].clone();
        group.members.first_mut()?.attr.config[1] = address.0;
        let open = |owner: &mut Owner| {
            self.open_on_each_cpu(index, &group, Scope::Cgroup(cgroup.as_fd()), owner)?;
            self.start(owner, |event| event.enable_for(hits))
        };
        self.add_owner(Owner::new(false, Some(cgroup.path.clone())), open).ok()
    }

    fn add_owner(
        &self,
        mut owner: Owner,
        open: impl FnOnce(&mut Owner) -> Result<(), OpenError>,
    ) -> Result<OwnerId, OpenError> {
        if let Err(error) = open(&mut owner) {
            self.close(owner);
            return Err(error);
        }
        let mut owners = self.owners.lock();
        owners.opened += 1;
        let id = OwnerId(owners.opened);
        owners.open.insert(id, owner);
        Ok(id)
    }

    fn open_on_each_cpu(
        &self,
        index: usize,
        group: &Group,
        scope: Scope<'_>,
        owner: &mut Owner,
    ) -> Result<(), OpenError> {
        for cpu in group.cpus.iter() {
            let scoped = group.members.iter().map(|member| {
                (&member.attr, if member.hears_wakeups() { Scope::Host } else { scope })
            });
            let events =
                open_group(&ThisKernel, scoped, cpu).map_err(|Refused { position, error }| {
                    OpenError::new(&group.members[position], cpu, position, error)
                })?;
            let mut layout = self.event_set.first_layout(index);
            for (position, (member, event)) in group.members.iter().zip(&events).enumerate() {
                let failed = |error| OpenError::new(member, cpu, position, error);
                if let (Some(programs), Role::Samples(_)) = (&self.programs, member.role)
                    && let Some(program) = programs.of(layout)
                {
                    event.set_program(program).map_err(failed)?;
                }
                if member.role.writes() {
                    self.adopt(event, cpu, layout).map_err(failed)?;
                    owner.layouts.insert(event.id().map_err(failed)?);
                    layout += 1;
                }
            }
            owner.groups.push(OpenGroup::new(index, cpu, events));
        }
        Ok(())
    }

    fn start(
        &self,
        owner: &Owner,
        enable: impl Fn(&PerfEvent) -> io::Result<()>,
    ) -> Result<(), OpenError> {
        owner.groups.iter().try_for_each(|open| {
            let leader = &self.event_set.groups[open.group].members[0];
            enable(open.leader()).map_err(|error| OpenError::new(leader, open.cpu, 0, error))
        })
    }

    /// Stops an owner's groups, and their clones, keeping all that they counted and wrote.
    pub fn detach(&self, id: OwnerId) {
        let owner = self.owners.lock().open.remove(&id);
        owner.into_iter().for_each(|owner| self.close(owner));
    }

    pub fn detach_all(&self) {
        let owners = std::mem::take(&mut self.owners.lock().open);
        // Closing is slow, and all should stop at nearly the same time.
        owners.values().for_each(Owner::disable);
        owners.into_values().for_each(|owner| self.close(owner));
    }

    fn close(&self, mut owner: Owner) {
        owner.disable();
        owner.read(&self.event_set, &self.schema, &mut self.owners.lock().totals);
        // A clone that was being made just now may write until its parent is closed.
        owner.groups.clear();
        self.readers.iter().for_each(|reader| reader.lock().disown(&owner.layouts));
    }

    /// Reads every group. This interrupts each CPU on which one is running.
    pub fn totals(&self) -> Totals {
        let Owners { open, totals, .. } = &mut *self.owners.lock();
        for owner in open.values_mut() {
            owner.read(&self.event_set, &self.schema, totals);
            owner.enable_evicted();
        }
        if let Some(programs) = &self.programs {
            totals.filtered = programs.tallies.rejected();
            totals.unwritten = programs.tallies.unwritten();
            self.count_skipped(programs, totals);
        }
        totals.clone()
    }

    /// The kernel drops a sample whose program would interrupt other BPF work, and counts that
    /// nowhere. It shows as an overflow without a run. Runs are read last, so this never says too much.
    fn count_skipped(&self, programs: &Programs, totals: &mut Totals) {
        let (mut exact, mut at_most) = (0, 0);
        for (layout, member) in self.event_set.writers().enumerate() {
            if programs.of(layout).is_some() {
                let overflows = totals.overflows.get(&layout).copied().unwrap_or(0);
                let missing = overflows.saturating_sub(programs.tallies.runs(layout));
                *(if member.overflows_exactly() { &mut exact } else { &mut at_most }) += missing;
            }
        }
        totals.skipped = totals.skipped.max(exact);
        totals.skipped_at_most = totals.skipped_at_most.max(at_most);
    }

    /// As [`Totals::unwritten`], and without interrupting any CPU.
    pub fn unwritten_companions(&self) -> u64 {
        self.programs.as_ref().map_or(0, |programs| programs.tallies.unwritten())
    }

    /// What a counting session's own events have counted since the last call, as far as they were read.
    pub fn take_counts(&self) -> HashMap<Option<CgroupPath>, Vec<u64>> {
        std::mem::take(&mut self.owners.lock().totals.untaken)
    }

    /// The kernel tells of a loss only with a ring's next record, so this causes one: a thread
    /// goes to the CPU and renames itself.
    pub fn flush_loss_notices(&self) {
        let cpus = self.readers.iter().flat_map(|reader| {
            let mut reader = reader.lock();
            reader.drain();
            reader.cpus_that_may_hide_loss()
        });
        let (cpus, Some(layout)): (Vec<_>, _) = (cpus.collect(), self.schema.layouts.first())
        else {
            return;
        };
        let flags = AttrFlags::COMM | AttrFlags::SAMPLE_ID_ALL | AttrFlags::USE_CLOCKID;
        let fields = layout.attr.fields & cgperf_record::Trailer::FIELDS;
        let attr = Attr { flags, fields, rate: Rate::Period(1), ..placeholder(0) };
        let write_on = |cpu: CpuId| -> io::Result<()> {
            cgperf_kernel::run_only_on(cpu)?;
            let event = PerfEvent::open(&attr, Scope::Thread(Tid(0)), cpu, None)?;
            self.adopt(&event, cpu, 0)?;
            rustix::thread::set_name(c"cgperf-flush")?;
            let written = [event.id()?].into();
            self.readers.iter().for_each(|reader| reader.lock().disown(&written));
            Ok(())
        };
        if !cpus.is_empty() {
            std::thread::scope(|scope| {
                let visit = || cpus.iter().for_each(|&cpu| drop(write_on(cpu)));
                drop(std::thread::Builder::new().spawn_scoped(scope, visit));
            });
        }
    }
}
