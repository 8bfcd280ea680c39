//! The spec's events as groups of attrs, each on the CPUs that can count it.

use cgperf_kernel::event::{self, Event, Placement, Software};
use cgperf_kernel::{CLOCK, Need};
use cgperf_proto::{Attach, CallGraph};
use cgperf_record::{Attr, AttrFlags, PmuType, Rate, ReadFormat, SampleFields as F};

use super::{Group, Member, Planner, Role};
use crate::error::{Cause, Error};

const MAX_EVENTS: usize = 256;
const DEFAULT_FREQUENCY: u64 = 99;
/// The kernel's timer never fires more often than this, whatever period a sample claims.
const SHORTEST_CLOCK_PERIOD: u64 = 10_000;
const COUNTED_ANYWHERE: &str = "task-clock,context-switches,cpu-migrations,page-faults";

impl Planner<'_> {
    pub(super) fn add_events(&mut self) -> Result<(), Error> {
        let default = [self.default_events()];
        let lists = if self.spec.events.is_empty() { &default[..] } else { &self.spec.events };
        let mut groups = Vec::new();
        for list in lists {
            let list = match &*list.trim().to_lowercase() {
                super::memory::MEMORY_ACCESSES => self.memory_accesses()?.into(),
                super::topdown::TOP_DOWN => self.top_down_events()?,
                super::off_cpu::OFF_CPU => super::off_cpu::SWITCHES.into(),
                _ if self.is_growth() => self.growth_faults()?,
                _ => list.clone(),
            };
            groups.extend(event::resolve(&list, self.context.host)?);
            if groups.iter().map(|group| group.members.len()).sum::<usize>() > MAX_EVENTS {
                let message = format!("a session may have {MAX_EVENTS} events; name fewer");
                return Err(Cause::Invalid.at("spec.events", message));
            }
        }

        self.keep_supported(&mut groups)?;
        for group in self.regrouped_for_leaders(groups) {
            self.add_in_parts(group)?;
        }
        Ok(())
    }

    fn default_events(&mut self) -> String {
        let host = self.context.host;
        let has_pmu = host.core_pmus().next().is_some();
        match (self.spec.counting, has_pmu) {
            (true, true) => {
                let all = [Need::Cycles, Need::Instructions, Need::General, Need::General];
                if self.spec.attach() == Attach::Shared
                    && !host.capacities.values().all(|it| it.fits(all))
                {
                    self.note("Branches are left out, since shared counting needs a counter for each event and the PMU has too few.");
                    return format!("{COUNTED_ANYWHERE},cycles,instructions");
                }
                format!("{COUNTED_ANYWHERE},cycles,instructions,branches,branch-misses")
            }
            (true, false) => COUNTED_ANYWHERE.into(),
            (false, true) if self.samples_taken_branches() => self.taken_branches(),
            (false, true) => "cycles".into(),
            (false, false) => "cpu-clock".into(),
        }
    }

    /// Whether the member at this place in a group takes no samples.
    pub(super) fn only_counts(&self, group: &event::Group, position: usize) -> bool {
        self.spec.counting || group.leader_reads && position > 0
    }

    fn is_core(&self, pmu: Option<&String>) -> bool {
        self.context.host.core_pmus().any(|core| Some(&core.name) == pmu)
    }

    /// Returns the index of its column.
    fn add_column(&mut self, event: &Event) -> usize {
        let attr = event.placements.first().map(|at| at.attr.clone()).unwrap_or_default();
        let modifiers = event.modifiers.replace('S', "");
        let index = self.schema.add_event(&event.name, &modifiers, &attr, event.tracepoint.clone());
        let core_types = event.placements.iter().filter(|at| self.is_core(at.pmu.as_ref())).count();

        let column = &mut self.schema.events[index];
        column.generic_name.clone_from(&event.generic_name);
        column.scale.clone_from(&event.scale);
        column.is_partial = (1..self.context.host.core_pmus().count()).contains(&core_types);
        if event.placements.is_empty() {
            self.not_supported.push(index);
        }
        index
    }

    /// Each member's place in `group`, and its form on `pmu`. One that only counts can be left out on
    /// a core type that lacks it. `None` if the group cannot be on this PMU.
    fn placed_on<'g>(
        &self,
        group: &'g event::Group,
        pmu: Option<&String>,
    ) -> Option<Vec<(usize, &'g Placement)>> {
        let mut placed = Vec::new();
        for (position, event) in group.members.iter().enumerate() {
            let is_of_other_core =
                |at: &Placement| self.is_core(at.pmu.as_ref()) && self.is_core(pmu);
            match event.placements.iter().find(|at| at.pmu.is_none() || at.pmu.as_ref() == pmu) {
                Some(at) => placed.push((position, at)),
                None if self.only_counts(group, position)
                    && event.placements.iter().all(is_of_other_core) => {}
                None => return None,
            }
        }
        Some(placed)
    }

    /// Returns each member's column.
    pub(super) fn add_group(&mut self, group: &event::Group) -> Result<Vec<usize>, Error> {
        let columns: Vec<_> = group.members.iter().map(|event| self.add_column(event)).collect();
        let placements = group.members.iter().flat_map(|event| &event.placements);
        if placements.clone().next().is_none() {
            return Ok(columns);
        }
        let mut pmus: Vec<_> = placements.filter_map(|at| at.pmu.as_ref()).map(Some).collect();
        pmus.sort();
        pmus.dedup();
        if pmus.is_empty() {
            pmus.push(None);
        }

        let before = self.groups.len();
        for pmu in pmus {
            let Some(placed) = self.placed_on(group, pmu) else { continue };
            let mut planned = Group {
                cpus: self.context.host.cpus.clone(),
                members: Vec::new(),
                branch_counters: None,
            };
            let mut events = Vec::new();
            for (position, at) in placed {
                let role =
                    if self.only_counts(group, position) { Role::Counts } else { Role::Samples }(
                        columns[position],
                    );
                let event = &group.members[position];
                planned.cpus = planned.cpus.intersection(&at.cpus);
                planned.members.push(self.member(event, at, role, group.leader_reads)?);
                events.push(event);
            }
            if planned.cpus.is_empty() {
                continue;
            }
            self.add_branches(&mut planned, &events)?;
            self.settle_precision(&mut planned, &events)?;
            planned.settle_leadership();
            self.groups.push(planned);
        }
        if self.groups.len() == before {
            let names: Vec<_> = group.members.iter().map(|event| event.name.as_str()).collect();
            return Err(Cause::Precondition.at(
                "spec.events",
                format!(
                    "no online CPU has one PMU that counts {}; put events of different PMUs in \
                     different groups",
                    names.join(" and ")
                ),
            ));
        }
        Ok(columns)
    }

    fn member(
        &self,
        event: &Event,
        at: &Placement,
        role: Role,
        reads: bool,
    ) -> Result<Member, Error> {
        let mut attr = self.with_common_settings(at.attr.clone());
        if role.writes() {
            attr.rate = self.rate(event, &attr)?;
            attr.fields = F::IP | F::TID | F::TIME | F::CPU | F::CGROUP;
            // With a fixed period, asking for it makes a sample of every software occurrence. A
            // tracepoint's one occurrence, though, may count for many.
            let counts_each = attr.pmu == PmuType::TRACEPOINT && attr.rate == Rate::Period(1);
            attr.fields.set(F::PERIOD, counts_each || matches!(attr.rate, Rate::Frequency(_)));
            attr.fields.set(F::RAW, event.tracepoint.is_some());
            attr.fields.set(F::READ | F::STREAM_ID, reads);
            let stacks = self.spec.call_graph() != CallGraph::None;
            attr.fields.set(F::CALLCHAIN, event.settings.stacks.unwrap_or(stacks));
        } else {
            attr.precision = 0;
        }
        if u64::from(attr.max_stack) > self.context.host.max_stack {
            let most = self.context.host.max_stack;
            let message =
                format!("max-stack is above kernel.perf_event_max_stack; give at most {most}");
            return Err(Cause::Precondition.at("spec.events", message));
        }
        Ok(Member::new(attr, role, &event.name, at.pmu.clone()))
    }

    pub(super) fn with_common_settings(&self, mut attr: Attr) -> Attr {
        attr.flags |= AttrFlags::USE_CLOCKID | AttrFlags::SAMPLE_ID_ALL;
        attr.clock = CLOCK;
        attr.read_format = ReadFormat::all();
        attr.read_format.set(ReadFormat::LOST, self.context.host.features.exact_loss);
        attr
    }

    /// An event whose samples carry only the group's counts, and whose they are.
    pub(super) fn reader(&self, event: Software, period: u64) -> Member {
        let mut attr = self.with_common_settings(event.attr());
        attr.rate = Rate::Period(period);
        attr.fields = F::TID | F::TIME | F::CGROUP | F::READ | F::STREAM_ID;
        let name = event::generic_name(&attr);
        Member::new(attr, Role::Reads, &name, None)
    }

    /// Likewise, for each hit of a tracepoint.
    pub(super) fn tracepoint_reader(&self, id: u64, name: &str) -> Member {
        let reader = self.reader(Software::Dummy, 1);
        Member {
            attr: Attr { pmu: PmuType::TRACEPOINT, config: [id, 0, 0, 0, 0], ..reader.attr },
            name: name.into(),
            ..reader
        }
    }

    fn rate(&self, event: &Event, attr: &Attr) -> Result<Rate, Error> {
        let asked = self.spec.period.map(Rate::Period).or(self.spec.frequency.map(Rate::Frequency));
        let default = match attr.pmu {
            PmuType::TRACEPOINT => Rate::Period(1),
            // They come in bursts, and a period that adapts would give a burst to whatever follows it.
            PmuType::SOFTWARE if !Software::is_clock(attr) => Rate::Period(1),
            kind if self.context.host.pmus.iter().any(|pmu| pmu.kind == kind && pmu.is_spe()) => {
                Rate::Period(super::spe::DEFAULT_PERIOD)
            }
            _ if self.spec.events.is_empty() && self.samples_taken_branches() => {
                Rate::Period(super::branches::TAKEN_BRANCHES_PERIOD)
            }
            _ => Rate::Frequency(DEFAULT_FREQUENCY),
        };
        let most = self.context.host.max_sample_rate;
        let shortest = (1_000_000_000 / most.max(1)).max(SHORTEST_CLOCK_PERIOD);
        let (field, cause, remedy) = match event.settings.rate.or(asked).unwrap_or(default) {
            Rate::Frequency(hertz) if hertz > most => (
                "spec.frequency",
                format!("{hertz} samples a second"),
                format!("-F {most} or less"),
            ),
            Rate::Period(period) if Software::is_clock(attr) && period < shortest => {
                let cause = format!("a sample of `{}` every {period} ns", event.name);
                ("spec.period", cause, format!("-c {shortest} or more"))
            }
            rate => return Ok(rate),
        };
        Err(Cause::Precondition.at(
            field,
            format!(
                "{cause} is above the kernel's maximum rate (kernel.perf_event_max_sample_rate is \
                 {most}); use {remedy}"
            ),
        ))
    }

    /// Records that share a ring must say which event wrote them.
    pub(super) fn identify_layouts(&mut self) {
        let several = self.members().filter(|member| member.role.writes()).count() > 1
            || self.members().any(|member| member.companion.is_some());
        let members = self.groups.iter_mut().flat_map(|group| &mut group.members);
        for member in members.filter(|member| member.role.writes()) {
            member.attr.fields.set(F::IDENTIFIER, several);
        }
    }
}

impl Member {
    pub(super) fn new(attr: Attr, role: Role, name: &str, pmu: Option<String>) -> Self {
        Self {
            attr,
            role,
            name: name.into(),
            pmu,
            unwinding: None,
            companion: None,
            drops_idle_loop: false,
        }
    }
}

impl Group {
    /// Only a leader may be pinned or exclusive, and enabling it starts the whole group.
    pub(super) fn settle_leadership(&mut self) {
        let scheduling = AttrFlags::PINNED | AttrFlags::EXCLUSIVE;
        let mut of_leader = AttrFlags::DISABLED;
        for member in self.members.iter_mut() {
            of_leader |= member.attr.flags & scheduling;
            member.attr.flags -= scheduling | AttrFlags::DISABLED;
        }
        if let Some(leader) = self.members.first_mut() {
            leader.attr.flags |= of_leader;
        }
    }
}
