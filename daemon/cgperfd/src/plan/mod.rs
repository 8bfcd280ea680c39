//! From a spec to exactly what will be asked of the kernel, or to an error.
//!
//! Planning is a function of the spec and [`PlanContext`]. What sysfs does not say of a PMU it asks
//! the context's [`Trials`], which count nothing and leave nothing open.

mod attach;
mod branches;
mod census;
mod companions;
mod counters;
mod describe;
mod events;
mod fields;
mod filter;
mod growth;
mod ibs;
mod idle;
mod leaders;
mod memory;
mod off_cpu;
mod precision;
mod refusals;
mod rings;
mod spe;
mod spec;
mod split;
mod stacks;
mod support;
mod topdown;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use cgperf_kernel::cgroup::CgroupPath;
use cgperf_kernel::event::Software;
use cgperf_kernel::{CpuList, Host, ThisKernel, Trials};
use cgperf_proto::{Attach, Cost, FilterPlace, ImpliedField, SessionSpec};
use cgperf_record::{Attr, BranchCounters, BranchFilter, Rate, SampleFields};

pub use census::{CensusPlan, Pacing, takes_census};
pub use counters::{Demand, PmuScheduler, PmuUser};
pub use filter::check_recorded_fields;
pub use memory::memory_events;
pub use refusals::explain_refusal;
pub use rings::{prompt_ring_bytes, sideband_ring_bytes, tracker_ring_bytes};
pub use spe::TURN_TIMER;
pub use spec::{check_name, with_preset};
pub use split::Part;
pub use topdown::TopDown;

use crate::config::Limits;
use crate::error::{Cause, Error};
use cgperf_pipeline::{EventLayout, GrowthRole, Schema};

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
#[derive(Clone, Debug, Default)]
pub struct Load {
    pub cgroup_sessions: usize,
    pub locked_bytes: u64,
    pub pmu_users: Vec<PmuUser>,
}

#[derive(Clone)]
pub struct PlanContext<'a> {
    pub host: &'a Host,
    pub trials: &'a dyn Trials,
    pub limits: &'a Limits,
    pub target: Target,
    pub load: Load,
    /// The config declares the session, so it is meant to run for good.
    pub declared: bool,
    /// Why filters cannot run in this kernel, if they cannot.
    pub bpf_obstacle: Option<String>,
    /// Likewise for programs that copy stacks.
    pub capture_obstacle: Option<String>,
    /// And for the one that takes a census.
    pub census_obstacle: Option<String>,
    /// As [`Schema::interrupt_code`]. Only the modifier `I` needs it.
    pub interrupt_code: Arc<[Range<u64>]>,
}

impl<'a> PlanContext<'a> {
    /// For the only session of this kernel.
    pub fn new(host: &'a Host, limits: &'a Limits, target: Target) -> Self {
        Self {
            host,
            trials: &ThisKernel,
            limits,
            target,
            load: Load::default(),
            declared: false,
            bpf_obstacle: None,
            capture_obstacle: None,
            census_obstacle: None,
            interrupt_code: Arc::default(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Samples(usize),
    Counts(usize),
    /// Added by the plan: its samples only read the group.
    Reads,
    /// It counts at the head of a sampling group, as the PMU demands, with a column or without.
    /// It has a layout, since the kernel may tell of the group's throttling in its name.
    Leads(Option<usize>),
}

impl Role {
    pub fn event(self) -> Option<usize> {
        match self {
            Self::Samples(event) | Self::Counts(event) => Some(event),
            Self::Leads(event) => event,
            Self::Reads => None,
        }
    }

    pub fn sampled_event(self) -> Option<usize> {
        self.event().filter(|_| matches!(self, Self::Samples(_)))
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
    /// A BPF program copies this much of each of its stacks.
    pub companion: Option<cgperf_programs::Depth>,
    /// As in [`EventLayout::drops_idle_loop`].
    pub drops_idle_loop: bool,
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
    pub census: Option<CensusPlan>,
    pub schema: Schema,
    pub filter_in: FilterPlace,
    pub duration: Option<Duration>,
    pub implied: Vec<ImpliedField>,
    pub cost: Cost,
    /// What its groups need of the PMUs' counters.
    pub demands: Vec<Demand>,
    /// It closes its events for as long as another session needs their counters.
    pub gives_way: bool,
    /// Events that the host lacks, which have columns and no values.
    pub not_supported: Vec<usize>,
    pub notes: Vec<String>,
}

/// A plan in the making.
struct Planner<'a> {
    spec: &'a SessionSpec,
    context: &'a PlanContext<'a>,
    schema: Schema,
    groups: Vec<Group>,
    implied: Vec<ImpliedField>,
    not_supported: Vec<usize>,
    notes: Vec<String>,
}

/// `spec` must have its preset filled in.
pub fn plan(spec: &SessionSpec, context: &PlanContext<'_>) -> Result<Plan, Error> {
    spec::check(spec)?;
    let spared = idle::spared_cpus(spec, context);
    let host = Host { cpus: context.host.cpus.without(&spared), ..context.host.clone() };
    let context = &PlanContext { host: &host, ..context.clone() };
    let architecture = context.host.architecture.clone();
    let schema = Schema {
        counting: spec.counting,
        symbols_only: spec.symbols_only,
        runtime_frames: spec.runtime_frames,
        has_own_pid_namespace: context.host.has_own_pid_namespace,
        architecture,
        nodes: context.host.nodes.clone(),
        interrupt_code: context.interrupt_code.clone(),
        tick: context.host.tick,
        ..Schema::default()
    };
    let (groups, implied, not_supported, notes) = Default::default();
    let mut planner = Planner { spec, context, schema, groups, implied, not_supported, notes };

    let filter = filter::parse(&spec.filter, "spec.filter")?;
    if planner.is_census() {
        planner.add_wait_event()?;
    } else {
        planner.add_events()?;
    }
    let checked = filter.iter().try_for_each(|it| it.check_fields(&planner.schema.fields()));
    checked.map_err(|error| Cause::Invalid.at("spec.filter", error))?;
    let (attach, filter_in) = if planner.is_census() {
        (Attach::Shared, FilterPlace::Unspecified)
    } else if planner.groups.iter().any(Group::is_spe) {
        (Attach::Shared, planner.add_spe(filter.as_ref())?)
    } else {
        planner.add_samplers(filter.as_ref())?
    };
    if attach == Attach::Tasks && !spec.counting {
        planner.note_unread_exits();
    }
    if !planner.is_census() {
        planner.note_isolated_cpus(&spared, attach);
    }
    let census = planner.add_census();
    let cost = planner.cost(attach)?;
    check_privileges(context.host)?;

    let demands = planner.demands(attach, cost.ring_bytes)?;
    let gives_way = planner.gives_way() && !demands.is_empty();
    let Planner { schema, groups, implied, not_supported, notes, .. } = planner;
    Ok(Plan {
        cgroup: context.target.path.clone(),
        event_set: EventSet { groups, ring_bytes: cost.ring_bytes as usize },
        duration: spec.duration_ns.map(Duration::from_nanos),
        attach,
        census,
        schema,
        filter_in,
        implied,
        cost,
        demands,
        gives_way,
        not_supported,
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

    /// As [`EventLayout::stops_with`].
    fn stops_with(&self, member: &Member, host: &Host) -> Vec<usize> {
        if host.kernel_is_at_least(6, 16) {
            return self.members.iter().filter_map(|member| member.role.event()).collect();
        }
        // A clock goes on counting, and the group's next read has that time.
        let is_made_up = Software::is_clock(&member.attr) && self.is_read();
        member.role.sampled_event().filter(|_| !is_made_up).into_iter().collect()
    }

    /// One for each member that writes, in order.
    fn layouts(&self, schema: &Schema, host: &Host) -> Vec<EventLayout> {
        let max_stack = u16::try_from(host.max_stack).unwrap_or(u16::MAX);
        let events = || self.members.iter().map(|member| member.role.event());
        let flagged = |member: &&Member| member.attr.branch_filter.contains(BranchFilter::COUNTERS);
        let slots: Vec<_> =
            self.members.iter().filter(flagged).filter_map(|member| member.role.event()).collect();
        let layout = |member: &Member| {
            let (mut attr, event) = (member.attr.clone(), member.role.sampled_event());
            let counters =
                self.branch_counters.filter(|_| attr.fields.contains(SampleFields::BRANCH_STACK));
            attr.branch_filter.set(BranchFilter::COUNTERS, counters.is_some());
            let limit = if attr.max_stack == 0 { max_stack } else { attr.max_stack };
            let layout = EventLayout {
                reads: events().filter(|_| attr.fields.contains(SampleFields::READ)).collect(),
                branch_counters: counters.map(|packing| (packing, slots.clone())),
                is_tracepoint: event.is_some_and(|event| schema.events[event].tracepoint.is_some()),
                unwinding: member.unwinding,
                has_companions: member.companion.is_some(),
                frame_pointer_limit: None,
                off_cpu: None,
                growth: None,
                drops_idle_loop: member.drops_idle_loop,
                stops_with: self.stops_with(member, host),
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
        let groups = self.event_set.groups.iter_mut().filter(|group| !group.is_watchpoint());
        let planned = groups
            .flat_map(|group| &mut group.members)
            .filter(|member| matches!(member.role, Role::Samples(_)))
            .map(|member| &mut member.attr);
        let decoded = self
            .schema
            .layouts
            .iter_mut()
            .filter(|layout| layout.event.is_some() && layout.growth != Some(GrowthRole::Writes))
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

    /// One for each of a schema's layouts.
    pub fn writers(&self) -> impl Iterator<Item = &Member> {
        self.groups.iter().flat_map(|group| &group.members).filter(|member| member.role.writes())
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
        if self.is_growth() {
            self.add_growth_events();
        }
        self.check_ibs_fields()?;
        self.add_leaders()?;
        self.leave_out_idle_loop();
        self.add_unwinding();
        self.add_spare_word();
        let off_cpu = if self.is_off_cpu() { self.add_off_cpu_events()? } else { Vec::new() };
        let attach = self.attach(filter.is_some())?;
        let filter_in = self.place_filter(filter, attach)?;
        self.note_unknown_skips(filter_in);
        self.identify_layouts();
        self.check_group_sizes()?;
        self.try_groups(attach)?;
        let host = self.context.host;
        self.schema.layouts =
            self.groups.iter().flat_map(|group| group.layouts(&self.schema, host)).collect();
        self.schema
            .layouts
            .iter_mut()
            .zip(off_cpu)
            .for_each(|(layout, role)| layout.off_cpu = Some(role));
        if self.is_growth() {
            let roles: Vec<_> = self.members().map(Member::growth_role).collect();
            self.schema.layouts.iter_mut().zip(roles).for_each(|(it, role)| it.growth = Some(role));
        }
        Ok((attach, filter_in))
    }

    fn members(&self) -> impl Iterator<Item = &Member> {
        self.groups.iter().flat_map(|group| &group.members)
    }

    fn samplers(&self) -> impl Iterator<Item = &Member> {
        self.members().filter(|member| matches!(member.role, Role::Samples(_)))
    }

    fn note(&mut self, note: impl Into<String>) {
        let note = note.into();
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }
}
