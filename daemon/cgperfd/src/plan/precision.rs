//! The modifiers `p` and `P`, which each PMU takes in its own way.

use cgperf_kernel::event::Event;
use cgperf_kernel::{Pmu, Scope};
use cgperf_record::{Attr, AttrFlags};

use super::ibs::IBS_OP;
use super::{Group, Planner};
use crate::error::{Cause, Error};

const HIGHEST: u8 = 3;

/// Why an event cannot be as precise as was asked.
pub(super) struct Obstacle {
    pub cause: String,
    pub remedy: &'static str,
}

impl Obstacle {
    pub fn refuse(self, event: &str) -> Error {
        Cause::Precondition.at(
            "spec.events",
            format!("`{event}` cannot be sampled so: {}; {}", self.cause, self.remedy),
        )
    }
}

impl Planner<'_> {
    pub(super) fn settle_precision(
        &mut self,
        group: &mut Group,
        events: &[&Event],
    ) -> Result<(), Error> {
        let host = self.context.host;
        for (position, event) in events.iter().enumerate() {
            let member = &group.members[position];
            let Some(pmu) = member.pmu.as_deref().and_then(|name| host.pmu(name)) else { continue };
            if pmu.is_ibs() {
                self.settle_ibs(group, position, event, pmu)?;
                continue;
            }
            let takes_best = event.settings.is_most_precise;
            if !pmu.is_core || !member.role.writes() || member.attr.precision == 0 && !takes_best {
                continue;
            }

            let outcome = match host.pmu(IBS_OP) {
                Some(ibs) => self.forward_to_ibs(group, position, event, ibs)?,
                None if host.processor.is_arm() => Err(Obstacle {
                    cause: "Arm's counters have no precise mode".into(),
                    remedy: "use --preset spe for exact instructions",
                }),
                None => self.choose_level(group, position, pmu, takes_best),
            };
            match outcome {
                Ok(()) => {}
                // Arm's driver takes `p` and ignores it, so programs that pass it must go on working.
                Err(Obstacle { cause, remedy }) if takes_best || host.processor.is_arm() => {
                    group.members[position].attr.precision = 0;
                    self.note(format!("`{}` is not precise, and its samples can land some instructions late: {cause}; {remedy}.", event.name));
                }
                Err(obstacle) => return Err(obstacle.refuse(&event.name)),
            }
        }
        Ok(())
    }

    /// The highest level differs from event to event, and depends on the period and on other precise members.
    fn choose_level(
        &self,
        group: &mut Group,
        position: usize,
        pmu: &Pmu,
        takes_best: bool,
    ) -> Result<(), Obstacle> {
        let most = pmu.cap("max_precise").map_or(HIGHEST, |level| level.min(HIGHEST.into()) as u8);
        if most == 0 {
            return Err(Obstacle {
                cause: "this host's PMU has no precise mode (most virtual machines hide it)".into(),
                remedy: "leave out the modifier",
            });
        }
        let Some(cpu) = self.context.host.cpu_for_trials(&group.cpus) else { return Ok(()) };
        let attr = &group.members[position].attr;
        let opens = |precision| {
            let earlier = group.members[..position]
                .iter()
                .filter(|it| it.pmu.is_some() && it.attr.precision > 0);
            let attrs =
                earlier.map(|it| it.attr.clone()).chain([Attr { precision, ..attr.clone() }]);
            let mut attrs: Vec<_> = attrs
                .map(|it| Attr { flags: it.flags - AttrFlags::PINNED - AttrFlags::EXCLUSIVE, ..it })
                .collect();
            attrs[0].flags |= AttrFlags::DISABLED;
            self.context.trials.refusal(&attrs, Scope::Host, cpu).is_none()
        };

        let asked = if takes_best { most } else { attr.precision };
        match (0..=asked.min(most)).rev().find(|&level| opens(level)) {
            Some(0) => Err(Obstacle {
                cause: format!("the PMU {} has no precise mode for it", pmu.name),
                remedy: "choose another event",
            }),
            Some(level) if level < asked && !takes_best => Err(Obstacle {
                cause: format!(
                    "the PMU {} takes at most `{}` for it at this rate",
                    pmu.name,
                    "p".repeat(level.into())
                ),
                remedy: "write `P` for the highest level that opens",
            }),
            // If no level opens the cause is another, which the trial of the whole group names.
            level => {
                group.members[position].attr.precision = level.unwrap_or(0).max(1);
                Ok(())
            }
        }
    }
}
