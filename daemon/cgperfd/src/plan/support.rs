//! Events that a PMU lacks, or has under another name.

use cgperf_kernel::event::{self, Event, no_pmu, supported_form};
use cgperf_proto::text::PMU_LACKS;

use super::Planner;
use crate::error::{Cause, Error};

impl Planner<'_> {
    /// Leaves each event only the PMUs that have it. One that only counts may have none, and the others go on.
    pub(super) fn keep_supported(&mut self, groups: &mut [event::Group]) -> Result<(), Error> {
        let mut absences = Vec::new();
        for group in groups.iter_mut() {
            for position in 0..group.members.len() {
                let only_counts = self.only_counts(group, position);
                let event = &mut group.members[position];
                self.keep_pmus_that_have(event);
                if !event.placements.is_empty() {
                    self.note_which_cache(event);
                } else if only_counts {
                    absences.push(event.name.clone());
                } else {
                    return Err(self.absence(&event.name));
                }
            }
        }
        let is_any_left = groups
            .iter()
            .flat_map(|group| &group.members)
            .any(|event| !event.placements.is_empty());
        match absences.first() {
            Some(name) if !is_any_left => Err(self.absence(name)),
            _ => Ok(()),
        }
    }

    fn absence(&self, name: &str) -> Error {
        let message = match self.context.host.core_pmus().next() {
            Some(_) => format!(
                "{PMU_LACKS} `{name}`; use one of its own events, which `perfctl events` lists"
            ),
            None => no_pmu(name),
        };
        Cause::Precondition.at("spec.events", message)
    }

    fn keep_pmus_that_have(&mut self, event: &mut Event) {
        let mut lacking = Vec::new();
        for mut at in std::mem::take(&mut event.placements) {
            match supported_form(&at, self.context.host, self.context.trials) {
                Some(attr) => {
                    at.attr = attr;
                    event.placements.push(at);
                }
                None => lacking.push(at.cpus),
            }
        }
        for cpus in lacking.iter().filter(|_| !event.placements.is_empty()) {
            self.note(format!(
                "CPUs {cpus} have no `{}`, so it lacks what runs there, and has no ratios.",
                event.name
            ));
        }
    }

    fn note_which_cache(&mut self, event: &Event) {
        if let ("cache-misses", Some(cache)) =
            (&*event.generic_name, self.context.host.processor.generic_cache())
        {
            self.note(format!("On this CPU `cache-misses` counts misses of {cache}."));
        }
    }
}
