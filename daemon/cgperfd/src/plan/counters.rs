//! What groups need of a PMU's counters, and whether they can all have that.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use cgperf_kernel::{Host, Need};
use cgperf_proto::Attach;
use cgperf_record::AttrFlags;

use super::{Group, Planner};
use crate::error::{Cause, Error};

/// One group's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Demand {
    pmu: String,
    needs: Vec<Need>,
    /// For a group that is on every CPU all the time. It is equal where sessions share the group.
    pinned_as: Option<u64>,
}

/// A running session.
#[derive(Clone, Debug)]
pub struct PmuUser {
    pub name: String,
    pub demands: Vec<Demand>,
}

impl Demand {
    pub fn is_pinned(&self) -> bool {
        self.pinned_as.is_some()
    }
}

/// Pinned groups must fit all at once. The others take turns, so each need only fit beside those.
pub fn all_can_run<'a>(host: &Host, demands: impl IntoIterator<Item = &'a Demand>) -> bool {
    let (mut pinned, flexible): (Vec<_>, Vec<_>) =
        demands.into_iter().partition(|it| it.is_pinned());
    pinned.sort_by_key(|demand| demand.pinned_as);
    pinned.dedup();
    host.capacities.iter().all(|(pmu, capacity)| {
        let held =
            pinned.iter().filter(|it| it.pmu == *pmu).flat_map(|it| it.needs.iter().copied());
        let mut others = flexible.iter().filter(|it| it.pmu == *pmu);
        capacity.fits(held.clone())
            && others.all(|it| capacity.fits(held.clone().chain(it.needs.iter().copied())))
    })
}

impl Group {
    fn demand(&self, host: &Host, attach: Attach) -> Option<Demand> {
        let pmu = self.members.iter().find_map(|member| host.pmu(member.pmu.as_deref()?))?;
        let on_pmu = self.members.iter().filter(|member| member.pmu.is_some());
        let is_pinned =
            attach == Attach::Shared && self.members[0].attr.flags.contains(AttrFlags::PINNED);
        let events: Vec<_> = self
            .members
            .iter()
            .map(|it| (&it.name, it.role, it.attr.config, it.attr.flags))
            .collect();
        Some(Demand {
            pmu: pmu.name.clone(),
            needs: on_pmu.map(|member| Need::of(&member.attr, pmu, host.processor)).collect(),
            pinned_as: is_pinned
                .then(|| BuildHasherDefault::<DefaultHasher>::new().hash_one((&self.cpus, events))),
        })
    }
}

impl Planner<'_> {
    pub(super) fn demands(&self, groups: &[Group], attach: Attach) -> Vec<Demand> {
        groups.iter().filter_map(|group| group.demand(self.context.host, attach)).collect()
    }

    /// What counts for good can miss a while, where someone's question cannot.
    pub(super) fn gives_way(&self) -> bool {
        self.context.declared && self.spec.counting
    }

    pub(super) fn can_run(&self, groups: &[Group], attach: Attach) -> bool {
        let demands = self.demands(groups, attach);
        let would_give_way = self.gives_way() && demands.iter().any(Demand::is_pinned);
        let others = self.context.load.pmu_users.iter().filter(|_| !would_give_way);
        all_can_run(self.context.host, others.flat_map(|user| &user.demands).chain(&demands))
    }

    /// A group that does not fit would open, and count nothing.
    pub(super) fn check_counters(&self, attach: Attach) -> Result<(), Error> {
        let host = self.context.host;
        for group in &self.groups {
            let Some(demand) = group.demand(host, attach) else { continue };
            let Some(capacity) =
                host.capacities.get(&demand.pmu).filter(|it| !it.fits(demand.needs))
            else {
                continue;
            };
            let names: Vec<_> = group
                .members
                .iter()
                .filter(|it| it.pmu.is_some())
                .map(|it| format!("`{}`", it.name))
                .collect();
            let or_else = if self.spec.counting {
                "use --attach cgroup on one cgroup"
            } else {
                "let only the leader sample, with :S"
            };
            let message = format!(
                "{} do not fit on the PMU {} at once, which has {capacity} beside the NMI watchdog and other pinned events; \
                 name fewer, or {or_else}",
                names.join(", "),
                demand.pmu
            );
            return Err(Cause::Precondition.at("spec.events", message));
        }
        if self.can_run(&self.groups, attach) {
            return Ok(());
        }

        let own = self.demands(&self.groups, attach);
        let users = self.context.load.pmu_users.iter();
        let rivals = users.filter(|user| {
            user.demands.iter().any(Demand::is_pinned)
                || !all_can_run(host, user.demands.iter().chain(&own))
        });
        let names: Vec<_> = rivals.map(|user| format!("`{}`", user.name)).collect();
        let beside = if names.is_empty() {
            "each other".into()
        } else {
            format!("those of {}", names.join(", "))
        };
        let message = format!(
            "the PMU has too few counters for these events beside {beside}, since shared counting and the modifier D keep theirs \
             all the time; stop a session, or count with --attach cgroup"
        );
        Err(Cause::Limit.at("spec.events", message))
    }
}
