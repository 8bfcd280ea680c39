//! The spec's events as groups of attrs, each on the CPUs that can count it.

use cgperf_kernel::CLOCK;
use cgperf_kernel::event::{self, Event, Placement, Software};
use cgperf_proto::CallGraph;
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
        for list in lists {
            let list = match &*list.trim().to_lowercase() {
                super::spe::MEMORY_ACCESSES => self.memory_events()?,
                super::off_cpu::OFF_CPU => super::off_cpu::SWITCHES,
                _ => list,
            };
            for group in event::resolve(list, self.context.host)? {
                if self.schema.events.len() + group.members.len() > MAX_EVENTS {
                    let message = format!("a session may have {MAX_EVENTS} events; name fewer");
                    return Err(Cause::Invalid.at("spec.events", message));
                }
                self.add_group(&group)?;
            }
        }
        Ok(())
    }

    fn default_events(&mut self) -> String {
        let has_pmu = self.context.host.core_pmus().next().is_some();
        match (self.spec.counting, has_pmu) {
            (true, true) => {
                format!("{COUNTED_ANYWHERE},cycles,instructions,branches,branch-misses")
            }
            (true, false) => COUNTED_ANYWHERE.into(),
            (false, true) => self.taken_branches_event().unwrap_or_else(|| "cycles".into()),
            (false, false) => "cpu-clock".into(),
        }
    }

    fn add_group(&mut self, group: &event::Group) -> Result<(), Error> {
        let mut indexes = Vec::new();
        for event in &group.members {
            let attr = event.placements.first().map(|at| at.attr.clone()).unwrap_or_default();
            let modifiers = event.modifiers.replace('S', "");
            indexes.push(self.schema.add_event(
                &event.name,
                &modifiers,
                &attr,
                event.tracepoint.clone(),
            ));
        }
        let placements = group.members.iter().flat_map(|event| &event.placements);
        let mut pmus: Vec<_> = placements.filter_map(|at| at.pmu.as_ref()).map(Some).collect();
        pmus.sort();
        pmus.dedup();
        if pmus.is_empty() {
            pmus.push(None);
        }
        let placed = |pmu: Option<&String>| -> Option<Vec<&Placement>> {
            let fits = |at: &&Placement| at.pmu.is_none() || at.pmu.as_ref() == pmu;
            group.members.iter().map(|event| event.placements.iter().find(fits)).collect()
        };
        let before = self.groups.len();
        for placements in pmus.into_iter().filter_map(placed) {
            let online = self.context.host.cpus.clone();
            let cpus = placements.iter().fold(online, |cpus, at| cpus.intersection(&at.cpus));
            let mut members = Vec::new();
            for (position, (event, at)) in group.members.iter().zip(placements).enumerate() {
                let counts = self.spec.counting || group.leader_reads && position > 0;
                let role = if counts { Role::Counts } else { Role::Samples }(indexes[position]);
                members.push(self.member(event, at, role, group.leader_reads)?);
            }
            let mut planned = Group { cpus, members, branch_counters: None };
            self.add_branches(&mut planned, &group.members)?;
            planned.settle_leadership();
            self.groups.extend(Some(planned).filter(|group| !group.cpus.is_empty()));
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
        Ok(())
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
        Ok(Member { attr, role, name: event.name.clone(), pmu: at.pmu.clone(), unwinding: None })
    }

    fn with_common_settings(&self, mut attr: Attr) -> Attr {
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
        Member {
            name: event::generic_name(&attr),
            attr,
            role: Role::Reads,
            pmu: None,
            unwinding: None,
        }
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
            _ if self.spec.events.is_empty() && self.taken_branches_event().is_some() => {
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
        let several = self.members().filter(|member| member.role.writes()).count() > 1;
        let members = self.groups.iter_mut().flat_map(|group| &mut group.members);
        for member in members.filter(|member| member.role.writes()) {
            member.attr.fields.set(F::IDENTIFIER, several);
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
