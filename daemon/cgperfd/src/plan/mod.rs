//! From a spec to exactly what will be asked of the kernel, or to an error.
//!
//! Planning is a pure function of the spec and [`PlanContext`]: it opens nothing.

mod attach;
mod branches;
mod describe;
mod events;
mod fields;
mod filter;
mod off_cpu;
mod rings;
mod spe;
mod spec;
mod stacks;

use std::time::Duration;

use cgperf_kernel::cgroup::CgroupPath;
use cgperf_kernel::{CpuList, Host};
use cgperf_proto::{Attach, Cost, FilterPlace, ImpliedField, SessionSpec};
use cgperf_record::{Attr, BranchCounters, BranchFilter, Rate, SampleFields};

pub use filter::check_recorded_fields;
pub use rings::{prompt_ring_bytes, sideband_ring_bytes, tracker_ring_bytes};
pub use spe::TURN_TIMER;
pub use spec::{check_name, with_preset};

use crate::config::Limits;
use crate::error::{Cause, Error};
use cgperf_pipeline::{EventLayout, Schema};

/// What is to be profiled, as it was when the plan was asked for.
#[derive(Clone, Debug)]
pub struct Target {
    pub path: CgroupPath,
    pub threads: usize,
    pub has_children: bool,
    pub cpuset: Option<CpuList>,
    pub is_v2: bool,
    /// How many CPUs its quota lets it keep busy.
    pub quota_cpus: Option<f64>,
    pub kind: TargetKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TargetKind {
    Cgroup,
    /// Labels that are likely to match more cgroups, which shared events cover from their start.
    Replicas,
    Process,
    Thread,
}

impl Target {
    /// For a plan that is not for any particular cgroup.
    pub fn whole_host() -> Self {
        Self {
            path: CgroupPath::root(),
            threads: 1,
            has_children: false,
            cpuset: None,
            is_v2: true,
            quota_cpus: None,
            kind: TargetKind::Cgroup,
        }
    }
}

impl TargetKind {
    pub fn is_task(self) -> bool {
        matches!(self, Self::Process | Self::Thread)
    }
}

/// What other sessions already take.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub cgroup_sessions: usize,
    pub locked_bytes: u64,
}

pub struct PlanContext<'a> {
    pub host: &'a Host,
    pub limits: &'a Limits,
    pub target: Target,
    pub load: Load,
    /// The config declares the session, so it is meant to run for good.
    pub declared: bool,
    /// Why filters cannot run in this kernel, if they cannot.
    pub bpf_obstacle: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Samples(usize),
    Counts(usize),
    /// Added by the plan: its samples only read the group.
    Reads,
}

impl Role {
    pub fn event(self) -> Option<usize> {
        match self {
            Self::Samples(event) | Self::Counts(event) => Some(event),
            Self::Reads => None,
        }
    }

    pub fn writes(self) -> bool {
        !matches!(self, Self::Counts(_))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Member {
    pub attr: Attr,
    pub role: Role,
    pub name: String,
    /// Its hardware PMU.
    pub pmu: Option<String>,
    /// As in [`EventLayout::unwinding`].
    pub unwinding: Option<SampleFields>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Group {
    pub cpus: CpuList,
    pub members: Vec<Member>,
    pub branch_counters: Option<BranchCounters>,
}

/// What is opened. Sessions with equal layouts can share a source.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct EventSet {
    pub groups: Vec<Group>,
    /// 0 where nothing writes records.
    pub ring_bytes: usize,
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub cgroup: CgroupPath,
    pub attach: Attach,
    pub event_set: EventSet,
    pub schema: Schema,
    pub filter_in: FilterPlace,
    pub duration: Option<Duration>,
    pub implied: Vec<ImpliedField>,
    pub cost: Cost,
    pub notes: Vec<String>,
}

/// A plan in the making.
struct Planner<'a> {
    spec: &'a SessionSpec,
    context: &'a PlanContext<'a>,
    schema: Schema,
    groups: Vec<Group>,
    implied: Vec<ImpliedField>,
    notes: Vec<String>,
}

/// `spec` must have its preset filled in.
pub fn plan(spec: &SessionSpec, context: &PlanContext<'_>) -> Result<Plan, Error> {
    spec::check(spec)?;
    let architecture = context.host.architecture.clone();
    let schema = Schema {
        counting: spec.counting,
        symbols_only: spec.symbols_only,
        architecture,
        nodes: context.host.nodes.clone(),
        ..Schema::default()
    };
    let (groups, implied, notes) = Default::default();
    let mut planner = Planner { spec, context, schema, groups, implied, notes };

    let filter = filter::parse(&spec.filter, "spec.filter")?;
    planner.add_events()?;
    let (attach, filter_in) = if planner.groups.iter().any(Group::is_spe) {
        (Attach::Shared, planner.add_spe(filter.as_ref())?)
    } else {
        planner.add_samplers(filter.as_ref())?
    };
    if attach == Attach::Tasks && !spec.counting {
        planner.note_unread_exits();
    }
    let cost = planner.cost(attach)?;
    check_privileges(context.host)?;

    let Planner { schema, groups, implied, mut notes, .. } = planner;

    notes.dedup();
    Ok(Plan {
        cgroup: context.target.path.clone(),
        event_set: EventSet { groups, ring_bytes: cost.ring_bytes as usize },
        duration: spec.duration_ns.map(Duration::from_nanos),
        attach,
        schema,
        filter_in,
        implied,
        cost,
        notes,
    })
}

pub use filter::parse as parse_filter;

fn check_privileges(host: &Host) -> Result<(), Error> {
    let needed = if host.paranoid > 2 { "CAP_SYS_ADMIN" } else { "CAP_PERFMON" };
    host.privileges.profile.then_some(()).ok_or_else(|| {
        let level = host.paranoid;
        Cause::Privilege.at(
            "",
            format!(
                "the daemon may not profile a cgroup: kernel.perf_event_paranoid is {level} and \
                 it lacks {needed}; run it as root, or grant it that capability"
            ),
        )
    })
}

impl Group {
    pub fn has_hardware(&self) -> bool {
        self.members.iter().any(|member| member.pmu.is_some())
    }

    fn is_read(&self) -> bool {
        self.members.iter().any(|member| member.attr.fields.contains(SampleFields::READ))
    }

    /// One for each member that writes, in order.
    fn layouts(&self, schema: &Schema, max_stack: u16) -> Vec<EventLayout> {
        let events = || self.members.iter().map(|member| member.role.event());
        let flagged = |member: &&Member| member.attr.branch_filter.contains(BranchFilter::COUNTERS);
        let slots: Vec<_> =
            self.members.iter().filter(flagged).filter_map(|member| member.role.event()).collect();
        let layout = |member: &Member| {
            let (mut attr, event) = (member.attr.clone(), member.role.event());
            let counters =
                self.branch_counters.filter(|_| attr.fields.contains(SampleFields::BRANCH_STACK));
            attr.branch_filter.set(BranchFilter::COUNTERS, counters.is_some());
            let limit = if attr.max_stack == 0 { max_stack } else { attr.max_stack };
            let layout = EventLayout {
                reads: events().filter(|_| attr.fields.contains(SampleFields::READ)).collect(),
                branch_counters: counters.map(|packing| (packing, slots.clone())),
                is_tracepoint: event.is_some_and(|event| schema.events[event].tracepoint.is_some()),
                unwinding: member.unwinding,
                frame_pointer_limit: None,
                off_cpu: None,
                attr,
                event,
            };
            EventLayout {
                frame_pointer_limit: layout.walks_frame_pointers().then_some(limit),
                ..layout
            }
        };
        self.members.iter().filter(|member| member.role.writes()).map(layout).collect()
    }
}

impl Plan {
    /// Samples a second with every CPU busy, as far as that is known beforehand.
    pub fn sample_rate(&self) -> u64 {
        let of_group = |group: &Group| {
            let samplers =
                group.members.iter().filter(|member| matches!(member.role, Role::Samples(_)));
            samplers.filter_map(Member::frequency).sum::<u64>() * group.cpus.len() as u64
        };
        self.event_set.groups.iter().map(of_group).sum()
    }

    /// Fewer samples, each of which then stands for more. Where a sample's weight is not its
    /// period, or a recording's header has the period already, the sums would go wrong.
    pub fn can_slow_down(&self, keeps_samples: bool) -> bool {
        let can = |layout: &EventLayout| {
            let carries_period = matches!(layout.attr.rate, Rate::Frequency(_));
            !layout.is_spe()
                && layout.off_cpu.is_none()
                && (carries_period || !keeps_samples)
                && layout.attr.rate != Rate::Frequency(1)
        };
        !self.schema.counting && self.schema.samplers().all(can)
    }

    pub fn slow_down(&mut self, factor: u64) {
        let members = self.event_set.groups.iter_mut().flat_map(|group| &mut group.members);
        let planned = members
            .filter(|member| matches!(member.role, Role::Samples(_)))
            .map(|member| &mut member.attr);
        let decoded = self
            .schema
            .layouts
            .iter_mut()
            .filter(|layout| layout.event.is_some())
            .map(|layout| &mut layout.attr);
        for attr in planned.chain(decoded).filter(|_| factor > 1) {
            match &mut attr.rate {
                Rate::Frequency(hertz) => *hertz = hertz.div_ceil(factor),
                Rate::Period(period) => {
                    *period = period.saturating_mul(factor);
                    // With this field, the kernel samples every occurrence of a tracepoint.
                    attr.fields.remove(SampleFields::PERIOD);
                }
                Rate::Never => {}
            }
        }
    }
}

impl EventSet {
    pub fn tracer_on(&self, cpu: cgperf_record::CpuId) -> Option<&Member> {
        self.groups.iter().find(|group| group.is_spe() && group.cpus.contains(cpu))?.members.first()
    }

    pub fn cpus(&self) -> CpuList {
        self.groups.iter().flat_map(|group| group.cpus.iter()).collect()
    }

    /// The index, among a schema's layouts, of the first that belongs to `group`.
    pub fn first_layout(&self, group: usize) -> usize {
        let earlier = self.groups[..group].iter().flat_map(|group| &group.members);
        earlier.filter(|member| member.role.writes()).count()
    }
}

impl Planner<'_> {
    fn add_samplers(
        &mut self,
        filter: Option<&cgperf_filter::Filter>,
    ) -> Result<(Attach, FilterPlace), Error> {
        self.add_fields(filter)?;
        self.add_unwinding();
        self.add_spare_word();
        let off_cpu = if self.is_off_cpu() { self.add_off_cpu_events()? } else { Vec::new() };
        let attach = self.attach(filter.is_some())?;
        let filter_in = self.place_filter(filter, attach)?;
        self.identify_layouts();
        let max_stack = u16::try_from(self.context.host.max_stack).unwrap_or(u16::MAX);
        self.schema.layouts =
            self.groups.iter().flat_map(|group| group.layouts(&self.schema, max_stack)).collect();
        self.schema
            .layouts
            .iter_mut()
            .zip(off_cpu)
            .for_each(|(layout, role)| layout.off_cpu = Some(role));
        Ok((attach, filter_in))
    }

    fn members(&self) -> impl Iterator<Item = &Member> {
        self.groups.iter().flat_map(|group| &group.members)
    }

    fn samplers(&self) -> impl Iterator<Item = &Member> {
        self.members().filter(|member| matches!(member.role, Role::Samples(_)))
    }

    fn note(&mut self, note: impl Into<String>) {
        self.notes.push(note.into());
    }
}
