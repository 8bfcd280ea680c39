//! What groups need of a PMU's counters, and whether they can all have that.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use cgperf_kernel::cgroup::CgroupPath;
use cgperf_kernel::{Host, Trials, fit_together};
use cgperf_proto::Attach;
use cgperf_record::{Attr, AttrFlags};

use super::{Group, Planner};
use crate::error::{Cause, Error};

/// The order in which the kernel hands out counters. Groups take turns only within one class.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Class {
    /// On the PMU all the time.
    Pinned,
    OfCpu,
    OfThread,
}

/// Sessions share a host-wide group if this is equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Identity {
    events: u64,
    /// `None` until the plan has chosen it.
    ring_bytes: Option<u64>,
}

/// One group's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Demand {
    pmu: String,
    events: Vec<Attr>,
    class: Class,
    /// It wants its counters while a thread of this cgroup runs.
    cgroup: CgroupPath,
    identity: Option<Identity>,
}

/// A running session.
#[derive(Clone, Debug)]
pub struct PmuUser {
    pub name: String,
    pub demands: Vec<Demand>,
    /// As [`super::Plan::gives_way`].
    pub gives_way: bool,
}

impl Demand {
    fn is_same_group(&self, other: &Self) -> bool {
        let is_shared = self.identity.zip(other.identity).is_some_and(|(own, other)| {
            own.events == other.events
                && own.ring_bytes.zip(other.ring_bytes).is_none_or(|(a, b)| a == b)
        });
        is_shared || std::ptr::eq(self, other)
    }

    fn comes_before(&self, other: &Self) -> bool {
        let overlaps = self.cgroup.contains(&other.cgroup) || other.cgroup.contains(&self.cgroup);
        let is_earlier = matches!(
            (self.class, other.class),
            (Class::Pinned, _) | (Class::OfCpu, Class::OfThread)
        );
        self.pmu == other.pmu && overlaps && is_earlier
    }
}

fn demands_of(users: &[PmuUser]) -> impl Iterator<Item = &Demand> + Clone {
    users.iter().flat_map(|user| &user.demands)
}

/// Foresees which groups the kernel will put on a host's PMUs.
pub struct PmuScheduler<'a> {
    pub host: &'a Host,
    pub trials: &'a dyn Trials,
}

impl PmuScheduler<'_> {
    /// Whether it ever gets on the PMU. It may be among `others`.
    fn runs_beside<'a>(
        &self,
        demand: &'a Demand,
        others: impl Iterator<Item = &'a Demand>,
    ) -> bool {
        let mut together = vec![demand];
        for other in others.filter(|other| other.comes_before(demand)) {
            if !together.iter().any(|known| known.is_same_group(other)) {
                together.push(other);
            }
        }
        let events: Vec<_> = together.iter().flat_map(|demand| &demand.events).collect();
        self.host
            .pmu(&demand.pmu)
            .is_none_or(|pmu| fit_together(&events, pmu, self.host, self.trials))
    }

    fn all_run(&self, added: &[Demand], users: &[PmuUser]) -> bool {
        added.iter().all(|demand| self.runs_beside(demand, demands_of(users).chain(added)))
    }

    /// Whether each of the `added` groups runs, and takes no user's last turn.
    pub fn fits_beside(&self, added: &[Demand], users: &[PmuUser]) -> bool {
        let others = demands_of(users);
        let is_starved = |it| {
            self.runs_beside(it, others.clone())
                && !self.runs_beside(it, others.clone().chain(added))
        };
        self.all_run(added, users) && !others.clone().any(is_starved)
    }
}

impl Planner<'_> {
    fn demand(&self, group: &Group, attach: Attach, ring_bytes: Option<u64>) -> Option<Demand> {
        let pmu = group.members.iter().find_map(|member| member.pmu.clone())?;
        let on_pmu = group.members.iter().filter(|member| member.pmu.is_some());
        let is_shared = attach == Attach::Shared;
        let events: Vec<_> = group
            .members
            .iter()
            .map(|it| (&it.name, it.role, it.attr.config, it.attr.flags, it.attr.rate))
            .collect();
        let events = BuildHasherDefault::<DefaultHasher>::new().hash_one((&group.cpus, events));
        Some(Demand {
            pmu,
            events: on_pmu.map(|member| member.attr.clone()).collect(),
            class: match attach {
                _ if group.members[0].attr.flags.contains(AttrFlags::PINNED) => Class::Pinned,
                Attach::Tasks => Class::OfThread,
                _ => Class::OfCpu,
            },
            cgroup: if is_shared { CgroupPath::root() } else { self.context.target.path.clone() },
            identity: is_shared.then_some(Identity { events, ring_bytes }),
        })
    }

    /// What counts for good can miss a while, where someone's question cannot.
    pub(super) fn gives_way(&self) -> bool {
        self.context.declared && self.spec.counting
    }

    /// Between a session that gives way and one that does not, there is no conflict.
    fn rivals(&self) -> Vec<PmuUser> {
        let users = self.context.load.pmu_users.iter();
        users.filter(|user| user.gives_way == self.gives_way()).cloned().collect()
    }

    /// A cgroup's group may take the turns of a thread's, whose `running` then shows that. A pinned one may take nobody's.
    fn can_run_beside(&self, demands: &[Demand], users: &[PmuUser]) -> bool {
        let scheduler = PmuScheduler { host: self.context.host, trials: self.context.trials };
        if demands.iter().any(|demand| demand.class == Class::Pinned) {
            scheduler.fits_beside(demands, users)
        } else {
            scheduler.all_run(demands, users)
        }
    }

    pub(super) fn can_run(&self, groups: &[Group], attach: Attach) -> bool {
        let demands: Vec<_> =
            groups.iter().filter_map(|group| self.demand(group, attach, None)).collect();
        self.can_run_beside(&demands, &self.rivals())
    }

    /// A group that does not fit would open, and count nothing.
    pub(super) fn check_group_sizes(&self) -> Result<(), Error> {
        let host = self.context.host;
        for group in &self.groups {
            let on_pmu = group.members.iter().filter(|it| it.pmu.is_some());
            let Some(pmu) = group.members.iter().find_map(|it| it.pmu.as_ref()) else { continue };
            let needs = on_pmu.clone().filter_map(|member| member.need(host));
            let Some(capacity) = host.capacities.get(pmu).filter(|it| !it.fits(needs)) else {
                continue;
            };
            let names: Vec<_> = on_pmu.map(|it| format!("`{}`", it.name)).collect();
            let or_else = if self.spec.counting {
                "use --attach cgroup on one cgroup"
            } else {
                "let only the leader sample, with :S"
            };
            let message = format!(
                "{} do not fit on the PMU {pmu} at once, which has {capacity} beside the NMI watchdog and other pinned events; \
                 name fewer, or {or_else}",
                names.join(", "),
            );
            return Err(Cause::Precondition.at("spec.events", message));
        }
        Ok(())
    }

    /// Its demands, if they can be met beside those of other sessions.
    pub(super) fn demands(&self, attach: Attach, ring_bytes: u64) -> Result<Vec<Demand>, Error> {
        let own: Vec<_> = self
            .groups
            .iter()
            .filter_map(|group| self.demand(group, attach, Some(ring_bytes)))
            .collect();
        let mut rivals = self.rivals();
        if self.can_run_beside(&own, &rivals) {
            return Ok(own);
        }

        // Each is left out that is not needed for the conflict.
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
