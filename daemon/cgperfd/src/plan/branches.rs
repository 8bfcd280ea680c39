//! Branch stacks and branch counters, with what each driver would refuse.

use cgperf_kernel::event::{Event, TAKEN_BRANCHES, taken_branches_code};
use cgperf_kernel::{BranchUnit, Pmu};
use cgperf_proto::CallGraph;
use cgperf_record::{AttrFlags, BranchFilter as B, PmuType, Rate, SampleFields as F};

use super::{Group, Member, Planner};
use crate::error::{Cause, Error};

/// A prime, so that sampling does not fall into step with a loop.
pub(super) const TAKEN_BRANCHES_PERIOD: u64 = 400_009;
const FIELD: &str = "spec.branch_filter";
const CALL_STACKS: B = B::USER.union(B::CALL_STACK).union(B::NO_CYCLES).union(B::NO_FLAGS);
const TRANSACTIONS: B = B::ABORT_TX.union(B::IN_TX).union(B::NO_TX);
const AMD_TAKEN_BRANCHES: u64 = 0xc4;

impl<'a> Planner<'a> {
    fn records_branches(&self) -> bool {
        self.context.host.core_pmus().any(Pmu::records_branches)
    }

    /// Optimisers want samples spread evenly over taken branches, rather than over time.
    pub(super) fn samples_taken_branches(&self) -> bool {
        self.spec.branches_optional
            && !self.spec.branch_filter.is_empty()
            && self.records_branches()
    }

    pub(super) fn taken_branches(&mut self) -> String {
        let host = self.context.host;
        if host.core_pmus().any(|pmu| taken_branches_code(pmu, host).is_none()) {
            self.note(format!(
                "It samples all branches, since the event for taken ones is not known for {}.",
                host.processor
            ));
        }
        format!("{TAKEN_BRANCHES}:u")
    }

    /// Before Linux 6.15 the kernel keeps a thread's calls over a context switch only for that thread's own events.
    pub(super) fn needs_own_call_records(&self) -> bool {
        let has_calls =
            self.members().any(|member| member.attr.branch_filter.contains(B::CALL_STACK));
        has_calls && !self.context.host.kernel_is_at_least(6, 15)
    }

    /// What `-j` and `--call-graph lbr` ask of every event.
    fn session_branches(&mut self) -> Result<B, Error> {
        let lbr_stacks = self.spec.call_graph() == CallGraph::Lbr;
        if self.spec.branch_filter.is_empty() {
            return Ok(if lbr_stacks { CALL_STACKS } else { B::empty() });
        }
        let filter = B::from_spellings(&self.spec.branch_filter.join(","));
        let filter = filter.map_err(|why| Cause::Invalid.at(FIELD, why))?;
        if lbr_stacks {
            let message = "the branch records hold either calls or the last branches, not both; \
                           use --call-graph fp";
            return Err(Cause::Invalid.at("spec.call_graph", message));
        }
        if self.spec.branches_optional && !self.records_branches() {
            self.note(
                "This host records no branches, so the profile has only sampled instructions, \
                 which guide an optimiser less well.",
            );
            return Ok(B::empty());
        }
        Ok(filter)
    }

    pub(super) fn add_branches(
        &mut self,
        group: &mut Group,
        events: &[&Event],
    ) -> Result<(), Error> {
        let for_all = self.session_branches()?;
        let mut pmu = None;
        for (member, event) in group.members.iter_mut().zip(events) {
            // A member that only counts needs no branches, unless they are to carry its counts.
            let inherits =
                member.role.writes() || member.pmu.is_some() && for_all.contains(B::COUNTERS);
            let filter =
                event.settings.branches.unwrap_or(if inherits { for_all } else { B::empty() });
            if !filter.is_empty() {
                member.attr.branch_filter = filter;
                member.attr.fields |= F::BRANCH_STACK;
                pmu = Some(self.branch_pmu(member)?);
            }
        }
        let flagged: Vec<_> =
            group.members.iter().filter(|it| it.attr.branch_filter.contains(B::COUNTERS)).collect();
        if let (Some(pmu), false) = (pmu, flagged.is_empty()) {
            check_counters(group, &flagged, pmu)
                .map_err(|why| Cause::Precondition.at(FIELD, why))?;
            group.branch_counters = pmu.branch_counters();
        }
        Ok(())
    }

    fn branch_pmu(&self, member: &Member) -> Result<&'a Pmu, Error> {
        let (host, name, filter) = (self.context.host, &member.name, member.attr.branch_filter);
        let refuse = |message: String| Cause::Precondition.at(FIELD, message);
        let pmu = host.core_pmus().find(|pmu| Some(&pmu.name) == member.pmu.as_ref());
        let pmu = pmu.filter(|pmu| pmu.records_branches()).ok_or_else(|| {
            refuse(match self.records_branches() {
                true => format!(
                    "`{name}` is not an event of the CPU's PMU, so it records no branches; use \
                     one such as `cycles`"
                ),
                false => "this host has no PMU that records branches (most virtual machines hide \
                          that, and many AMD and Arm CPUs lack it); leave out -b, -j and `--call-graph lbr`"
                    .into(),
            })
        })?;
        let (unit, refused) = match host.branch_unit {
            BranchUnit::Lbr => ("", B::empty()),
            BranchUnit::AmdLbr => {
                ("AMD's LBR", TRANSACTIONS | B::CALL_STACK | B::NO_FLAGS | B::NO_CYCLES)
            }
            BranchUnit::AmdBrs => ("AMD's BRS", !(B::PRIVILEGES | B::ANY)),
            BranchUnit::ArmBrbe => ("Arm's BRBE", TRANSACTIONS | B::CALL_STACK | B::COUNTERS),
        };
        if let Some((kind, _)) =
            B::SPELLINGS.iter().find(|(_, bit)| (filter & refused).contains(*bit))
        {
            return Err(refuse(format!(
                "{unit} has no branch filter `{kind}`; leave it out, and use --call-graph fp for \
                 stacks"
            )));
        }
        let depth = pmu.cap("branches").unwrap_or(0);
        let suits_brs = member.attr.pmu != PmuType::HARDWARE
            && member.attr.config[0] == AMD_TAKEN_BRANCHES
            && matches!(member.attr.rate, Rate::Period(period) if period > depth);
        match host.branch_unit {
            BranchUnit::AmdBrs if !suits_brs => Err(refuse(format!(
                "AMD's BRS records branches only for event 0xc4 at a fixed period above {depth}; \
                 use -e rc4 -c {TAKEN_BRANCHES_PERIOD}"
            ))),
            BranchUnit::ArmBrbe if member.attr.flags.contains(AttrFlags::EXCLUDE_HOST) => Err(
                refuse("Arm's BRBE records no branches of guests; leave out the modifier G".into()),
            ),
            _ => Ok(pmu),
        }
    }
}

fn check_counters(group: &Group, flagged: &[&Member], pmu: &Pmu) -> Result<(), String> {
    let slots = (pmu.branch_counters().map(|packing| packing.slots())).ok_or_else(|| {
        format!("the PMU {} has no branch counters; leave out `counter`", pmu.name)
    })?;
    let filters = || group.members.iter().map(|member| member.attr.branch_filter);
    let beyond_umask =
        |member: &&&Member| member.attr.pmu == pmu.kind && member.attr.config[0] > 0xffff;
    if filters().next().is_some_and(|leader| (B::PRIVILEGES | B::COUNTERS).contains(leader)) {
        Err("branch counters ride on the branches of the group's leader, which records none; use \
             -j any,counter, or give the leader branch_type=any"
            .into())
    } else if filters().any(|filter| filter.contains(B::CALL_STACK)) {
        Err("branch counters cannot be combined with call stacks from branches; use --call-graph \
             fp"
        .into())
    } else if flagged.len() > slots {
        Err(format!(
            "{} members ask for a branch counter and the PMU has {slots}; give \
             branch_type=counter to fewer",
            flagged.len()
        ))
    } else if let Some(member) = flagged.iter().find(beyond_umask) {
        Err(format!(
            "a branch counter takes only an event and a umask, and `{}` sets more; leave its \
             other terms out",
            member.name
        ))
    } else {
        Ok(())
    }
}
