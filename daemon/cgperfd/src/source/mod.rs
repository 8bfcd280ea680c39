//! A plan's events, open in the kernel, with the rings that they write to.

mod bpf;
mod cgroups;
mod errors;
mod follower;
mod owner;
mod target;
mod threads;

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use cgperf_kernel::cgroup::{Cgroup, CgroupPath};
use cgperf_kernel::event::Software;
use cgperf_kernel::{AuxRing, CLOCK, PerfEvent, Ring, Scope};
use cgperf_record::{Attr, AttrFlags, CpuId, Rate, Tid};
use hashbrown::HashMap;
use parking_lot::Mutex;

pub use bpf::{Bpf, KernelFilter};
pub use cgroups::CgroupCoverage;
pub use errors::{OpenError, tracker_refusal};
pub use follower::Follower;
pub use owner::{EventTotal, Totals};
use owner::{OpenGroup, Owner};
pub use target::{Matches, Part, Target, Task};
pub use threads::ThreadCoverage;

use crate::collect::batch::Batch;
use crate::collect::{Collectors, CpuRing, Inlet, Lane, TracedCpu};
use crate::plan::{Layout, Member, Role};
use crate::refusal::{Cause, Refusal};
use crate::shape::Shape;
use crate::tracker::Tracker;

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
    pub layout: Layout,
    pub tracker: Arc<Tracker>,
    shape: Arc<Shape>,
    filter: Option<KernelFilter>,
    owners: Mutex<Owners>,
    lanes: Vec<Arc<Mutex<Lane>>>,
}

/// An event that is never enabled, and only holds a ring or proves that its scope can be opened.
fn placeholder(watermark: usize) -> Attr {
    let flags = AttrFlags::DISABLED | AttrFlags::WATERMARK | AttrFlags::USE_CLOCKID;
    Attr { flags, wakeup_watermark: watermark as u32, clock: CLOCK, ..Software::Dummy.attr() }
}

/// Host-wide events would open anyway, and then credit the cgroup's samples to the root.
pub fn check_takes_events(cgroup: &Cgroup, cpu: CpuId) -> Result<(), Refusal> {
    let opened = PerfEvent::open(&placeholder(0), Scope::Cgroup(cgroup.as_fd()), cpu, None);
    opened.map(drop).map_err(|error| errors::of_cgroup(cgroup, error))
}

/// SPE's own event must hold its rings. It stays off until the first flush.
fn map_trace(tracer: &Member, cpu: CpuId, bytes: usize) -> Result<CpuRing, Refusal> {
    let attr = Attr {
        flags: tracer.attr.flags | AttrFlags::WATERMARK,
        wakeup_watermark: bytes as u32 / 4,
        ..tracer.attr.clone()
    };
    let event = PerfEvent::open(&attr, Scope::Host, cpu, None)
        .map_err(|error| OpenError::new(tracer, cpu, 0, error).refusal)?;
    let ring = Ring::map(event, bytes)
        .and_then(|records| AuxRing::map(records, bytes))
        .map_err(errors::of_ring)?;
    if ring.clock().is_none() {
        let message = "this kernel does not say how SPE's timestamps relate to its clock, so records could not be told apart by cgroup; use Linux 5.10 or later, with the architected timer as its clock";
        return Err(Cause::Precondition.at("spec.events", message));
    }
    Ok(CpuRing::Traced(Box::new(TracedCpu::new(cpu, ring, &attr))))
}

impl Source {
    /// Maps the rings. Nothing writes to them before [`Self::attach`].
    pub fn new(
        layout: &Layout,
        shape: &Arc<Shape>,
        filter: Option<KernelFilter>,
        tracker: &Arc<Tracker>,
        collectors: &Collectors,
    ) -> Result<Self, Refusal> {
        let map = |cpu| {
            if let Some(tracer) = layout.tracer_on(cpu) {
                return map_trace(tracer, cpu, layout.ring_bytes);
            }
            let holder =
                PerfEvent::open(&placeholder(layout.ring_bytes / 4), Scope::Host, cpu, None);
            Ok(CpuRing::Sampled(
                cpu,
                Ring::map(holder.map_err(Refusal::starved)?, layout.ring_bytes)
                    .map_err(errors::of_ring)?,
            ))
        };
        let rings = layout
            .cpus()
            .iter()
            .filter(|_| layout.ring_bytes > 0)
            .map(map)
            .collect::<Result<_, Refusal>>()?;
        let totals =
            Totals { events: vec![EventTotal::default(); shape.events.len()], ..Totals::default() };
        Ok(Self {
            lanes: collectors.drain(rings, shape, tracker).map_err(Refusal::starved)?,
            owners: Mutex::new(Owners { totals, ..Owners::default() }),
            layout: layout.clone(),
            shape: shape.clone(),
            tracker: tracker.clone(),
            filter,
        })
    }

    pub fn join(&self, inlet: &Arc<Inlet>) {
        for lane in &self.lanes {
            // What is in the rings already is from before this session.
            let mut lane = lane.lock();
            let _ = lane.flush_traces();
            lane.drain();
            lane.router.join(inlet.clone());
        }
    }

    pub fn leave(&self, inlet: &Arc<Inlet>) {
        self.lanes.iter().for_each(|lane| lane.lock().router.leave(inlet));
    }

    /// Drains the rings, and swaps what they held for a session for its spare batches.
    pub fn take(&self, inlet: &Arc<Inlet>, spare: &mut Vec<Batch>) -> Vec<Batch> {
        let take = |lane: &Arc<Mutex<Lane>>| {
            let mut lane = lane.lock();
            // It fails for a CPU that has gone offline, which the session notices by itself.
            let _ = lane.flush_traces();
            lane.drain();
            lane.router.take(inlet, spare.pop().unwrap_or_default())
        };
        self.lanes.iter().map(take).collect()
    }

    /// Changes when records may have been lost, which makes the totals worth reading.
    pub fn close_calls(&self) -> u64 {
        self.lanes.iter().map(|lane| lane.lock().close_calls).sum()
    }

    fn adopt(&self, event: &PerfEvent, cpu: CpuId, writer: usize) -> io::Result<()> {
        let lane = self.lanes.iter().find(|lane| lane.lock().has(cpu));
        lane.ok_or(io::ErrorKind::NotFound)?.lock().adopt(event, cpu, writer)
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

    fn attach_owner(&self, scope: Scope<'_>, mut owner: Owner) -> Result<OwnerId, OpenError> {
        if let Err(error) = self.open_groups(scope, &mut owner) {
            self.close(owner);
            return Err(error);
        }
        let mut owners = self.owners.lock();
        owners.opened += 1;
        let id = OwnerId(owners.opened);
        owners.open.insert(id, owner);
        Ok(id)
    }

    fn open_groups(&self, scope: Scope<'_>, owner: &mut Owner) -> Result<(), OpenError> {
        for (index, group) in
            self.layout.groups.iter().enumerate().filter(|(_, group)| !group.is_spe())
        {
            for cpu in group.cpus.iter() {
                let (mut events, mut writer) = (Vec::new(), self.layout.first_writer(index));
                for member in &group.members {
                    let failed = |error| OpenError::new(member, cpu, events.len(), error);
                    let event = PerfEvent::open(
                        &member.attr,
                        if member.hears_wakeups() { Scope::Host } else { scope },
                        cpu,
                        events.first(),
                    )
                    .map_err(failed)?;
                    if let (Some(filter), Role::Samples(_)) = (&self.filter, member.role) {
                        event.set_filter(filter.program(writer)).map_err(failed)?;
                    }
                    if member.role.writes() {
                        self.adopt(&event, cpu, writer).map_err(failed)?;
                        owner.writers.insert(event.id().map_err(failed)?);
                        writer += 1;
                    }
                    events.push(event);
                }
                owner.groups.push(OpenGroup::new(index, cpu, events));
            }
        }
        owner.groups.iter().try_for_each(|open| {
            let failed = |error| {
                OpenError::new(&self.layout.groups[open.group].members[0], open.cpu, 0, error)
            };
            open.leader().enable().map_err(failed)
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
        owner.read(&self.layout, self.shape.counting, &mut self.owners.lock().totals);
        // A clone that was being made just now may write until its parent is closed.
        owner.groups.clear();
        self.lanes.iter().for_each(|lane| lane.lock().disown(&owner.writers));
    }

    /// Reads every group. This interrupts each CPU on which one is running.
    pub fn totals(&self) -> Totals {
        let Owners { open, totals, .. } = &mut *self.owners.lock();
        open.values_mut().for_each(|owner| owner.read(&self.layout, self.shape.counting, totals));
        if let Some(rejected) = self.filter.as_ref().and_then(KernelFilter::rejected) {
            totals.filtered = rejected;
        }
        totals.clone()
    }

    /// What a counting session's own events have counted since the last call, as far as they were read.
    pub fn take_counts(&self) -> HashMap<Option<CgroupPath>, Vec<u64>> {
        std::mem::take(&mut self.owners.lock().totals.untaken)
    }

    /// The kernel tells of a loss only with a ring's next record, so this causes one: a thread
    /// goes to the CPU and renames itself.
    pub fn flush_loss_notices(&self) {
        let cpus = self.lanes.iter().flat_map(|lane| {
            let mut lane = lane.lock();
            lane.drain();
            lane.cpus_that_may_hide_loss()
        });
        let (cpus, Some(writer)): (Vec<_>, _) = (cpus.collect(), self.shape.writers.first()) else {
            return;
        };
        let flags = AttrFlags::COMM | AttrFlags::SAMPLE_ID_ALL | AttrFlags::USE_CLOCKID;
        let fields = writer.attr.fields & cgperf_record::Trailer::FIELDS;
        let attr = Attr { flags, fields, rate: Rate::Period(1), ..placeholder(0) };
        let write_on = |cpu: CpuId| -> io::Result<()> {
            cgperf_kernel::run_only_on(cpu)?;
            let event = PerfEvent::open(&attr, Scope::Thread(Tid(0)), cpu, None)?;
            self.adopt(&event, cpu, 0)?;
            rustix::thread::set_name(c"cgperf-flush")?;
            let written = [event.id()?].into();
            self.lanes.iter().for_each(|lane| lane.lock().disown(&written));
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
