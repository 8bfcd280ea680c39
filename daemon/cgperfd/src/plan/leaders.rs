//! The leaders that Intel's driver demands: `slots` for top-down events, and `mem-loads-aux` for
//! loads with a data source.

use cgperf_kernel::event::{self, Event, alias_attr};
use cgperf_kernel::{Host, Need, Pmu};
use cgperf_record::{Attr, AttrFlags as A, SampleFields as F};

use super::{Group, Member, Planner, Role};
use crate::error::{Cause, Error};

const SLOTS: &str = "slots";
const AUX: &str = "mem-loads-aux";
const EVENT_AND_UMASK: u64 = 0xffff;

fn is_alias(attr: &Attr, pmu: &Pmu, alias: &str, host: &Host) -> bool {
    alias_attr(pmu, alias, host).is_some_and(|it| {
        it.pmu == attr.pmu && (it.config[0] ^ attr.config[0]) & EVENT_AND_UMASK == 0
    })
}

/// Whether `test` holds for the event on some PMU.
fn is_somewhere(event: &Event, host: &Host, test: impl Fn(&Attr, &Pmu) -> bool) -> bool {
    event.placements.iter().any(|at| {
        at.pmu.as_deref().and_then(|name| host.pmu(name)).is_some_and(|pmu| test(&at.attr, pmu))
    })
}

impl Member {
    pub(super) fn need(&self, host: &Host) -> Option<Need> {
        Some(Need::of(&self.attr, host.pmu(self.pmu.as_deref()?)?, host.processor))
    }
}

impl Group {
    /// Returns whether it has `slots`.
    pub(super) fn put_slots_first(&mut self, host: &Host) -> bool {
        let place = self.members.iter().position(|member| member.need(host) == Some(Need::Slots));
        if let Some(place) = place {
            self.members[..=place].rotate_right(1);
        }
        place.is_some()
    }
}

impl Planner<'_> {
    /// Takes out the `mem-loads-aux` that users write as perf taught them, and brings counted
    /// top-down events into one group, since there is one `slots` counter to lead them.
    pub(super) fn regrouped_for_leaders(&self, groups: Vec<event::Group>) -> Vec<event::Group> {
        let host = self.context.host;
        let is = |event: &Event, alias| {
            is_somewhere(event, host, |attr, pmu| is_alias(attr, pmu, alias, host))
        };
        let is_of_slots = |event: &Event| {
            is_somewhere(event, host, |attr, pmu| {
                matches!(Need::of(attr, pmu, host.processor), Need::Slots | Need::PartOfSlots)
            })
        };
        let has_slots = |group: &event::Group| group.members.iter().any(is_of_slots);

        let mut regrouped: Vec<event::Group> = Vec::new();
        for mut group in groups {
            if !self.spec.counting && group.members.iter().any(|event| is(event, "mem-loads")) {
                group.members.retain(|event| !is(event, AUX));
            }
            let joins = self.spec.counting && has_slots(&group);
            match regrouped.iter_mut().find(|earlier| joins && has_slots(earlier)) {
                Some(earlier) => earlier.members.append(&mut group.members),
                None => regrouped.push(group),
            }
        }
        if !self.spec.counting {
            // As in perf, the next member samples in the place of `slots`.
            for group in
                regrouped.iter_mut().filter(|it| it.leader_reads && is(&it.members[0], SLOTS))
            {
                if let Some(sampler) = group.members.iter().position(|event| !is_of_slots(event)) {
                    group.members[..=sampler].rotate_right(1);
                }
            }
        }
        regrouped
    }

    /// It counts at the same privileges as `member`.
    fn leader_for(&self, member: &Member, alias: &str, role: Role) -> Option<Member> {
        let host = self.context.host;
        let attr = alias_attr(host.pmu(member.pmu.as_deref()?)?, alias, host)?;
        let attr =
            self.with_common_settings(Attr { flags: member.attr.flags & A::EXCLUSIONS, ..attr });
        Some(Member::new(attr, role, alias, member.pmu.clone()))
    }

    fn add_aux(&self, group: &mut Group) -> bool {
        let host = self.context.host;
        let is_load = |member: &&Member| {
            let pmu = member.pmu.as_deref().and_then(|name| host.pmu(name));
            member.attr.fields.contains(F::DATA_SRC)
                && pmu.is_some_and(|pmu| is_alias(&member.attr, pmu, "mem-loads", host))
        };
        let aux = group
            .members
            .iter()
            .find(is_load)
            .and_then(|load| self.leader_for(load, AUX, Role::Leads(None)));
        aux.map(|aux| group.members.insert(0, aux)).is_some()
    }

    fn add_slots(&mut self, group: &mut Group) -> Result<bool, Error> {
        let host = self.context.host;
        let Some(part) =
            group.members.iter().find(|it| it.need(host) == Some(Need::PartOfSlots)).cloned()
        else {
            return Ok(false);
        };
        let is_sampled_wrongly = |it: &&Member| {
            it.role.sampled_event().is_some()
                && matches!(it.need(host), Some(Need::Slots | Need::PartOfSlots))
        };
        if let Some(member) = group.members.iter().find(is_sampled_wrongly) {
            let message = format!(
                "`{}` cannot take samples beside top-down events, which only count; let another event sample, as in \
                 `{{cycles,{}}}:S`, or use --preset topdown",
                member.name, part.name
            );
            return Err(Cause::Precondition.at("spec.events", message));
        }

        if !group.put_slots_first(host)
            && let Some(mut slots) = self.leader_for(&part, SLOTS, Role::Reads)
        {
            let column = self.schema.add_event(SLOTS, "", &slots.attr, None);
            self.schema.events[column].is_partial = host.core_pmus().count() > 1;
            slots.role = Role::Counts(column);
            group.members.insert(0, slots);
        }
        if !self.spec.counting {
            group.members[0].role = Role::Leads(group.members[0].role.event());
        }
        Ok(true)
    }

    pub(super) fn add_leaders(&mut self) -> Result<(), Error> {
        let mut groups = std::mem::take(&mut self.groups);
        for group in &mut groups {
            let (has_aux, has_slots) = (self.add_aux(group), self.add_slots(group)?);
            if has_aux || has_slots {
                group.settle_leadership();
            }
            for member in group.members.iter_mut().filter(|it| matches!(it.role, Role::Leads(_))) {
                member.attr.fields |= F::TID | F::TIME | F::CPU;
            }
        }
        self.groups = groups;
        Ok(())
    }
}
