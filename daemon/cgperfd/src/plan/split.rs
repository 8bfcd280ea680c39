//! Splits a group that needs more counters than the PMU has. The parts then take turns.
//!
//! Each part of a `:S` group samples on a copy of the leader, whose column tells how much of a row
//! that part saw. Ratios are scaled by it.

use cgperf_kernel::event::{self, Event};
use cgperf_kernel::fit_together;
use cgperf_record::{Attr, AttrFlags, BranchFilter};

use super::Planner;
use crate::error::Error;

/// What the name of such a column says, as in `cycles@branches+branch-misses`. A history has only names.
pub struct Part<'a> {
    pub leader: &'a str,
    pub members: Vec<&'a str>,
}

impl<'a> Part<'a> {
    pub fn of_column(name: &'a str) -> Option<Self> {
        let (leader, members) = name.split_once('@')?;
        Some(Self { leader, members: members.split('+').collect() })
    }

    fn column(&self) -> String {
        format!("{}@{}", self.leader, self.members.join("+"))
    }
}

impl Planner<'_> {
    fn fit_together(&self, events: &[Event]) -> bool {
        let host = self.context.host;
        host.core_pmus().all(|pmu| {
            let placed = events
                .iter()
                .flat_map(|event| &event.placements)
                .filter(|at| at.pmu.as_ref() == Some(&pmu.name));
            // Their precision is chosen later.
            let attrs: Vec<_> = placed.map(|at| Attr { precision: 0, ..at.attr.clone() }).collect();
            fit_together(&attrs.iter().collect::<Vec<_>>(), pmu, host, self.context.trials)
        })
    }

    /// Each part but the last is full, so no two are ever on the PMU at once.
    fn parts_of(&self, group: event::Group) -> Vec<event::Group> {
        let counts_branches = |event: &Event| {
            event.settings.branches.is_some_and(|it| it.contains(BranchFilter::COUNTERS))
        };
        let mut placements = group.members.iter().flat_map(|event| &event.placements);
        let is_indivisible = !self.spec.counting && !group.leader_reads
            || placements.any(|at| at.attr.flags.contains(AttrFlags::PINNED))
            || group.members.iter().any(counts_branches)
            || self.spec.branch_filter.iter().any(|kinds| kinds.to_lowercase().contains("counter"));
        if is_indivisible || self.fit_together(&group.members) {
            return vec![group];
        }

        let (leader, members) = group.members.split_at(usize::from(!self.spec.counting));
        let mut parts: Vec<Vec<Event>> = Vec::new();
        for member in members {
            let with_member = |part: &[Event]| [part, std::slice::from_ref(member)].concat();
            match parts.last_mut().filter(|part| self.fit_together(&with_member(part))) {
                Some(part) => part.push(member.clone()),
                None => parts.push(with_member(leader)),
            }
        }
        parts
            .into_iter()
            .map(|members| event::Group { members, leader_reads: group.leader_reads })
            .collect()
    }

    pub(super) fn add_in_parts(&mut self, group: event::Group) -> Result<(), Error> {
        let parts = self.parts_of(group);
        let mut first_leader = None;
        for part in &parts {
            let columns = self.add_group(part)?;
            let leader = *first_leader.get_or_insert(columns[0]);
            if leader != columns[0] && !self.spec.counting {
                let name = |&column: &usize| &*self.schema.events[column].name;
                let name = Part {
                    leader: name(&leader),
                    members: columns[1..].iter().map(name).collect(),
                }
                .column();
                let copy = &mut self.schema.events[columns[0]];
                copy.name = name.into();
                copy.generic_name.clear();
            }
        }
        if parts.len() > 1 {
            let scaled = if self.spec.counting { "Counts" } else { "Each row's ratios" };
            self.note(format!(
                "The PMU has too few counters for the group, so it is split into {} parts that take turns. {scaled} are scaled for that.",
                parts.len()
            ));
        }
        Ok(())
    }
}
