//! What groups need of a PMU's counters, and whether they can all have that.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use cgperf_kernel::cgroup::CgroupPath;
use cgperf_kernel::{Host, Need};
use cgperf_proto::Attach;
use cgperf_record::AttrFlags;

use super::{Group, Planner};
use crate::error::{Cause, Error};

/// The order in which the kernel hands out counters. Groups take turns only within one class.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Class {
    /// Host-wide, and on the PMU all the time.
    Pinned,
    OfCpu,
    OfThread,
}

/// One group's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Demand {
    pmu: String,
    needs: Vec<Need>,
    class: Class,
    /// It wants its counters while a thread of this cgroup runs.
    cgroup: CgroupPath,
    /// For a host-wide group, equal where sessions share it.
    identity: Option<u64>,
}

/// A running session.
#[derive(Clone, Debug)]
pub struct PmuUser {
    pub name: String,
    pub demands: Vec<Demand>,
}

impl Demand {
    fn comes_before(&self, other: &Self) -> bool {
        let overlaps = self.cgroup.contains(&other.cgroup) || other.cgroup.contains(&self.cgroup);
        let is_shared = self.identity.is_some() && self.identity == other.identity;
        let is_earlier = matches!(
            (self.class, other.class),
            (Class::Pinned, _) | (Class::OfCpu, Class::OfThread)
        );
        self.pmu == other.pmu && overlaps && is_earlier && !is_shared
    }

    /// Whether it ever gets on the PMU. It may be among `others`.
    fn runs_beside<'a>(&self, others: impl Iterator<Item = &'a Demand>, host: &Host) -> bool {
        let mut earlier: Vec<_> = others.filter(|other| other.comes_before(self)).collect();
        earlier.sort_by_key(|demand| demand.identity);
        earlier.dedup_by(|a, b| a.identity.is_some() && a.identity == b.identity);
        let needs =
            earlier.into_iter().chain([self]).flat_map(|demand| demand.needs.iter().copied());
        host.capacities.get(&self.pmu).is_none_or(|capacity| capacity.fits(needs))
    }
}

fn demands_of(users: &[PmuUser]) -> impl Iterator<Item = &Demand> + Clone {
    users.iter().flat_map(|user| &user.demands)
}

fn all_run(added: &[Demand], users: &[PmuUser], host: &Host) -> bool {
    added.iter().all(|demand| demand.runs_beside(demands_of(users).chain(added), host))
}

/// Whether each of the `added` groups runs, and takes no user's last turn.
pub fn fits_beside(added: &[Demand], users: &[PmuUser], host: &Host) -> bool {
    let others = demands_of(users);
    let is_starved = |it: &Demand| {
        it.runs_beside(others.clone(), host) && !it.runs_beside(others.clone().chain(added), host)
    };
    all_run(added, users, host) && !others.clone().any(is_starved)
}

impl Planner<'_> {
    fn demand(&self, group: &Group, attach: Attach) -> Option<Demand> {
        let host = self.context.host;
        let pmu = group.members.iter().find_map(|member| host.pmu(member.pmu.as_deref()?))?;
        let on_pmu = group.members.iter().filter(|member| member.pmu.is_some());
        let is_shared = attach == Attach::Shared;
        let events: Vec<_> = group
            .members
            .iter()
            .map(|it| (&it.name, it.role, it.attr.config, it.attr.flags, it.attr.rate))
            .collect();
        Some(Demand {
            pmu: pmu.name.clone(),
            needs: on_pmu.map(|member| Need::of(&member.attr, pmu, host.processor)).collect(),
            class: match (attach, group.members[0].attr.flags.contains(AttrFlags::PINNED)) {
                (Attach::Shared, true) => Class::Pinned,
                (Attach::Tasks, false) => Class::OfThread,
                _ => Class::OfCpu,
            },
            cgroup: if is_shared { CgroupPath::root() } else { self.context.target.path.clone() },
            identity: is_shared.then(|| {
                BuildHasherDefault::<DefaultHasher>::new().hash_one((&group.cpus, events))
            }),
        })
    }

    pub(super) fn demands(&self, groups: &[Group], attach: Attach) -> Vec<Demand> {
        groups.iter().filter_map(|group| self.demand(group, attach)).collect()
    }

    /// What counts for good can miss a while, where someone's question cannot.
    pub(super) fn gives_way(&self) -> bool {
        self.context.declared && self.spec.counting
    }

    /// A cgroup's group may take the turns of a thread's, whose `running` then shows that. A pinned one may take nobody's.
    fn can_run_beside(&self, demands: &[Demand], users: &[PmuUser]) -> bool {
        let is_pinned = demands.iter().any(|demand| demand.class == Class::Pinned);
        let users = if self.gives_way() { &[] } else { users };
        if is_pinned {
            fits_beside(demands, users, self.context.host)
        } else {
            all_run(demands, users, self.context.host)
        }
    }

    pub(super) fn can_run(&self, groups: &[Group], attach: Attach) -> bool {
        self.can_run_beside(&self.demands(groups, attach), &self.context.load.pmu_users)
    }

    /// A group that does not fit would open, and count nothing.
    pub(super) fn check_counters(&self, attach: Attach) -> Result<(), Error> {
        let host = self.context.host;
        for group in &self.groups {
            let Some(demand) = self.demand(group, attach) else { continue };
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

        // Each is left out that is not needed for the conflict.
        let (own, mut rivals) =
            (self.demands(&self.groups, attach), self.context.load.pmu_users.clone());
        for place in (0..rivals.len()).rev() {
            let user = rivals.remove(place);
            if self.can_run_beside(&own, &rivals) {
                rivals.push(user);
            }
        }
        let names: Vec<_> = rivals.iter().map(|user| format!("`{}`", user.name)).collect();
        let beside = if names.is_empty() {
            "each other".into()
        } else {
            format!("those of {}", names.join(", "))
        };
        let message = format!(
            "the PMU has too few counters for these events beside {beside}, and they cannot take turns; name fewer, stop a \
             session, or start each with --attach cgroup"
        );
        Err(Cause::Limit.at("spec.events", message))
    }
}
