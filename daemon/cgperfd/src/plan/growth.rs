//! The events behind `retained`: some of the page faults, and a watchpoint that is opened as needed.

use cgperf_pipeline::GrowthRole;
use cgperf_profile::Event;
use cgperf_proto::{Attach, CallGraph, SessionSpec};
use cgperf_record::{Attr, AttrFlags, PmuType, Rate, SampleFields as F};

use super::{Group, Member, Planner, Role};
use crate::error::{Cause, Error};

/// A prime, so that it does not keep step with blocks of a few pages.
const USUAL_PERIOD: u64 = 61;
const WATCHPOINT: &str = "watched-writes";

impl Group {
    /// It is opened for one address at a time, and not with the others.
    pub fn is_watchpoint(&self) -> bool {
        self.members.iter().any(Member::is_watchpoint)
    }
}

impl Member {
    fn is_watchpoint(&self) -> bool {
        self.attr.pmu == PmuType::BREAKPOINT && self.name == WATCHPOINT
    }

    pub(super) fn growth_role(&self) -> GrowthRole {
        if self.is_watchpoint() { GrowthRole::Writes } else { GrowthRole::Touches }
    }
}

impl Planner<'_> {
    pub(super) fn is_growth(&self) -> bool {
        super::spec::names_event(self.spec, Event::RETAINED)
    }

    /// Returns the event that it stands for.
    pub(super) fn growth_faults(&self) -> Result<String, Error> {
        let spec = self.spec;
        let suitable = SessionSpec {
            period: spec.period,
            ring_bytes: spec.ring_bytes,
            unwind_bytes: spec.unwind_bytes,
            ..super::spec::target_and_stacks(spec)
        };
        let mistakes = [
            (
                spec.events.len() > 1
                    || spec.events.iter().any(|it| it.contains(','))
                    || spec.counting,
                "spec.events",
                "`retained` must be a sampling session's only event; start another session for the others",
            ),
            (
                spec.history,
                "spec.history",
                "`retained` is a level, which windows cannot add up; leave out --history. The \
                 history has each service's memory without it",
            ),
            (
                matches!(spec.attach(), Attach::Shared | Attach::Tasks),
                "spec.attach",
                "`retained` watches a cgroup's faults; leave out --attach",
            ),
            (
                *spec != suitable,
                "spec",
                "`retained` takes a period, but no frequency, filter, sample fields or kept \
                 samples; leave those out, or use -e minor-faults",
            ),
        ];
        match mistakes.into_iter().find(|(made, ..)| *made) {
            Some((_, field, message)) => Err(Cause::Invalid.at(field, message)),
            None => Ok(format!(
                "minor-faults/name=minor-faults,period={}/",
                spec.period.unwrap_or(USUAL_PERIOD)
            )),
        }
    }

    /// Before Linux 6.6, arm64 does not step over a watched write whose event has a BPF program.
    fn has_watchpoints(&self) -> bool {
        let host = self.context.host;
        host.pmus.iter().any(|pmu| pmu.kind == PmuType::BREAKPOINT)
            && (host.architecture == "x86_64" || host.kernel_is_at_least(6, 6))
    }

    pub(super) fn add_growth_events(&mut self) {
        let has_page_sizes = self.context.host.features.page_sizes;
        let Some(faults) = self.groups.iter_mut().flat_map(|group| &mut group.members).next()
        else {
            return;
        };
        let attr = Attr {
            pmu: PmuType::BREAKPOINT,
            // The address, which is filled in for each watch, and the length.
            config: [0, 0, 1, 0, 0],
            rate: Rate::Period(1),
            fields: faults.attr.fields | F::ADDR,
            flags: faults.attr.flags | AttrFlags::EXCLUDE_KERNEL | AttrFlags::EXCLUDE_HV,
            ..faults.attr.clone()
        };
        faults.attr.fields |= F::ADDR | F::PHYS_ADDR;
        faults.attr.fields.set(F::DATA_PAGE_SIZE, has_page_sizes);
        self.note(
            "`retained` is what was touched during the session and is still resident, under the \
             code that touched it first. Growth that no sample explains is [unattributed].",
        );
        if !self.has_watchpoints() || self.spec.call_graph() == CallGraph::None {
            return self
                .note("Without watchpoints, who keeps small blocks of one heap cannot be told.");
        }
        let event = self.schema.add_event(WATCHPOINT, "", &attr, None);
        let members = vec![Member::new(attr, Role::Samples(event), WATCHPOINT, None)];
        self.groups.push(Group { members, ..self.groups[0].clone() });
    }
}
