//! Arm SPE.

use std::time::Duration;

use cgperf_filter::{Filter, Quantity};
use cgperf_kernel::event::Software;
use cgperf_kernel::{CpuList, Pmu};
use cgperf_proto::{Attach, CallGraph, FilterPlace, ImpliedField};
use cgperf_record::spe::decoded_attr;
use cgperf_record::{Attr, AttrFlags, Rate};

use super::{Group, Member, Planner, check_recorded_fields};

use crate::error::{Cause, Error};
use cgperf_pipeline::EventLayout;

/// Some thousands of records a second from a busy CPU.
pub(super) const DEFAULT_PERIOD: u64 = 1 << 20;
/// What each record on SPE's own ring has, so that it tells whose turn on the CPU has ended.
const TURN_FIELDS: cgperf_record::SampleFields = cgperf_record::SampleFields::TID
    .union(cgperf_record::SampleFields::TIME)
    .union(cgperf_record::SampleFields::CGROUP);
/// How long a record can wait to be told whose it is, where its task is never switched out.
pub const TURN_TIMER: Duration = Duration::from_millis(10);
const PERIOD_STEP: u64 = 256;

impl Member {
    pub(super) fn is_spe(&self) -> bool {
        self.pmu.as_ref().is_some_and(|pmu| pmu.starts_with("arm_spe"))
    }
}

impl Group {
    pub fn is_spe(&self) -> bool {
        self.members.iter().any(Member::is_spe)
    }
}

impl Planner<'_> {
    fn refuse_what_spe_lacks(&self) -> Result<(), Error> {
        let spec = self.spec;
        let has_extras = spec.data_page_size
            || spec.code_page_size
            || spec.transaction
            || spec.user_stack_bytes.is_some()
            || spec.user_regs.len() + spec.intr_regs.len() > 0;
        let mistakes = [
            (
                self.schema.events.len() > 1,
                "spec.events",
                "SPE must be a session's only event; start another session for the others",
            ),
            (
                spec.counting,
                "spec.counting",
                "SPE samples and counts nothing; leave out --counting",
            ),
            (
                matches!(spec.attach(), Attach::Cgroup | Attach::Tasks),
                "spec.attach",
                "a CPU's SPE has one owner, so all cgroups share it; use --attach shared",
            ),
            (
                matches!(spec.call_graph(), CallGraph::Fp | CallGraph::Dwarf),
                "spec.call_graph",
                "an SPE record has no call stack; leave out --call-graph",
            ),
            (
                has_extras,
                "spec",
                "an SPE record has no page sizes, registers, stack or transaction flags; leave \
                 them out",
            ),
            (
                spec.filter_in() == FilterPlace::Kernel,
                "spec.filter_in",
                "SPE's records never meet a BPF program; use its own terms, such as load_filter \
                 and min_latency, or --filter-in daemon",
            ),
        ];
        mistakes
            .into_iter()
            .find(|(made, ..)| *made)
            .map_or(Ok(()), |(_, field, message)| Err(Cause::Invalid.at(field, message)))
    }

    /// The driver would change a period that it cannot use, and not say so.
    fn spe_period(&mut self, pmus: &[&Pmu]) -> Result<u64, Error> {
        let least =
            pmus.iter().filter_map(|pmu| pmu.cap("min_interval")).fold(PERIOD_STEP, u64::max);
        let most = (1 << 32) - PERIOD_STEP;
        let Rate::Period(asked) = self.groups[0].members[0].attr.rate else {
            return Err(Cause::Invalid.at(
                "spec.frequency",
                format!(
                    "SPE has no frequency, only a period in operations; use -c {DEFAULT_PERIOD} \
                     or the like"
                ),
            ));
        };
        if !(least..=most).contains(&asked) {
            return Err(Cause::Precondition.at(
                "spec.period",
                format!(
                    "this SPE cannot sample every {asked} operations; give -c from {least} to \
                     {most}"
                ),
            ));
        }
        let period = asked - asked % PERIOD_STEP;
        if period != asked {
            self.note(format!(
                "The period is {period}, since SPE counts in steps of {PERIOD_STEP}."
            ));
        }
        Ok(period)
    }

    /// Leaves a group for each SPE PMU, and two whose samples tell who had each CPU.
    pub(super) fn add_spe(&mut self, filter: Option<&Filter>) -> Result<FilterPlace, Error> {
        self.refuse_what_spe_lacks()?;
        let (host, spec) = (self.context.host, self.spec);
        let pmus: Vec<_> =
            self.members().filter_map(|member| host.pmu(member.pmu.as_deref()?)).collect();
        let period = self.spe_period(&pmus)?;
        let asks_physical = filter
            .iter()
            .flat_map(|filter| filter.comparisons())
            .any(|it| it.term.quantity == Quantity::PhysicalAddress);
        let terms = [
            ("ts_enable", true, "a record is given to a cgroup by its time"),
            ("pa_enable", spec.phys_data || asks_physical, "the physical address was asked for"),
        ];
        let mut implied = Vec::new();
        for (member, pmu) in self.groups.iter_mut().flat_map(|group| &mut group.members).zip(pmus) {
            // Sessions share a source if they ask for the same, however they spell it.
            member.name = pmu.name.clone();
            member.attr = Attr { rate: Rate::Period(period), ..on_default_clock(&member.attr) };
            for (term, _, reason) in terms.into_iter().filter(|(_, wanted, _)| *wanted) {
                let before = member.attr.config;
                pmu.formats.get(term).inspect(|format| format.store(1, &mut member.attr.config));
                implied.extend(
                    (member.attr.config != before)
                        .then(|| ImpliedField { field: term.into(), reason: reason.into() }),
                );
            }
        }
        implied.truncate(implied.len() / self.groups.len());
        self.implied = implied;

        let cpus: CpuList = self.groups.iter().flat_map(|group| group.cpus.iter()).collect();
        let others: CpuList = host.cpus.iter().filter(|&cpu| !cpus.contains(cpu)).collect();
        if !others.is_empty() {
            self.note(format!(
                "CPUs {others} do not have this SPE, and what runs there is not sampled."
            ));
        }
        for (event, period) in
            [(Software::ContextSwitches, 1), (Software::CpuClock, TURN_TIMER.as_nanos() as u64)]
        {
            let mut reader = self.reader(event, period);
            reader.attr = on_default_clock(&reader.attr);
            // Exit records say whose the last switch is, which no longer carries a tid.
            reader.attr.flags.set(AttrFlags::TASK, period == 1);
            let mut group =
                Group { cpus: cpus.clone(), members: vec![reader], branch_counters: None };
            group.settle_leadership();
            self.groups.push(group);
        }
        self.schema.layouts = vec![EventLayout {
            attr: decoded_attr(period),
            event: Some(0),
            ..EventLayout::default()
        }];
        let Some(filter) = filter else { return Ok(FilterPlace::Unspecified) };
        check_recorded_fields(filter, &self.schema, true)
            .map_err(|error| Error { field: "spec.filter", ..error })?;
        Ok(FilterPlace::Daemon)
    }
}

fn on_default_clock(attr: &Attr) -> Attr {
    Attr {
        fields: TURN_FIELDS,
        // The driver refuses `I`, and an idle CPU has no operations to sample.
        flags: attr.flags - AttrFlags::USE_CLOCKID - AttrFlags::EXCLUDE_IDLE,
        clock: 0,
        ..attr.clone()
    }
}
