//! Whether a filter can mean anything for the events, and where it runs.

use cgperf_filter::{Filter, Quantity};
use cgperf_proto::{Attach, FilterPlace};
use cgperf_record::{PmuType, Rate, SampleFields as F};

use super::{Group, Planner};
use crate::error::{Cause, Error};
use cgperf_pipeline::Schema;

/// `None` for blank text. Its fields are yet to be checked.
pub fn parse(text: &str, field: &'static str) -> Result<Option<Filter>, Error> {
    let parsed = (!text.trim().is_empty()).then(|| Filter::parse_with_fields(text));
    parsed.transpose().map_err(|error| Cause::Invalid.at(field, error))
}

/// For a filter over samples whose fields are already settled. `live` ones have a thread to ask
/// for its user.
pub fn check_recorded_fields(filter: &Filter, schema: &Schema, live: bool) -> Result<(), Error> {
    filter.check_fields(&schema.fields()).map_err(|error| Cause::Invalid.at("filter", error))?;
    for comparison in filter.comparisons() {
        let term = comparison.term;
        let lacking = schema.samplers().find(|layout| {
            let fields = layout.attr.fields;
            !match term.quantity {
                Quantity::Uid | Quantity::Gid => live,
                Quantity::SpeEvents | Quantity::SpeOperation => layout.is_spe(),
                Quantity::Weight => fields.intersects(F::WEIGHT | F::WEIGHT_STRUCT),
                Quantity::Id => fields.intersects(F::ID | F::IDENTIFIER),
                Quantity::Period if matches!(layout.attr.rate, Rate::Period(_)) => true,
                _ => fields.contains(term.needs),
            }
        });
        if let Some(event) = lacking.and_then(|layout| schema.events.get(layout.event?)) {
            let message = format!(
                "the samples of `{}` do not have `{}`; sample that field, or leave the term out",
                event.name, term.name
            );
            return Err(Cause::Invalid.at("filter", filter.error_at(&comparison.place, &message)));
        }
    }
    Ok(())
}

impl Planner<'_> {
    pub(super) fn place_filter(
        &mut self,
        filter: Option<&Filter>,
        attach: Attach,
    ) -> Result<FilterPlace, Error> {
        let Some(filter) = filter else { return Ok(FilterPlace::Unspecified) };
        for comparison in filter.comparisons() {
            let term = comparison.term;
            let of_spe = term.is_of_spe().then_some("only Arm SPE has it, so use --preset spe");
            let unable = |member| {
                Some((member, of_spe.or(super::Member::cannot_supply(member, term.needs))?))
            };
            if let Some((member, why)) = self.samplers().find_map(unable) {
                let message = format!("`{}` cannot supply `{}`: {why}", member.name, term.name);
                return Err(
                    Cause::Invalid.at("spec.filter", filter.error_at(&comparison.place, &message))
                );
            }
        }
        let reads_group = self.groups.iter().any(Group::is_read);
        let (place, note) = match (self.spec.filter_in(), self.bpf_obstacle(filter, attach)) {
            (FilterPlace::Kernel, Some(obstacle)) => {
                let message = format!(
                    "the filter cannot run in the kernel: {obstacle}; use --filter-in daemon"
                );
                return Err(Cause::Precondition.at("spec.filter_in", message));
            }
            (FilterPlace::Daemon, _) => (FilterPlace::Daemon, None),
            (_, Some(obstacle)) => {
                (FilterPlace::Daemon, Some(format!("The filter runs in the daemon: {obstacle}.")))
            }
            (FilterPlace::Unspecified, None) if reads_group => {
                let why = "The filter runs in the daemon, so that the counts of rejected samples \
                           go to [filtered] and not to the next sample that is kept.";
                (FilterPlace::Daemon, Some(why.into()))
            }
            (_, None) => {
                let why = "With the filter in the kernel, the counts of a rejected sample are \
                           part of the thread's next sample that is kept.";
                (FilterPlace::Kernel, reads_group.then(|| why.into()))
            }
        };
        self.notes.extend(note);
        if place == FilterPlace::Daemon && filter.needs_credentials() {
            self.note(
                "uid and gid are read from /proc after the sample, so a change of user shows a \
                 little early.",
            );
        }
        Ok(place)
    }

    fn bpf_obstacle(&self, filter: &Filter, attach: Attach) -> Option<String> {
        let obstacles = [
            (attach == Attach::Shared, "other sessions may share its events"),
            (
                self.samplers().any(|member| member.attr.pmu == PmuType::TRACEPOINT),
                "a tracepoint takes no sample filter",
            ),
            (filter.has(Quantity::Comm), "only the daemon compares `comm`"),
            (!filter.cgroups.is_empty() && !self.context.target.is_v2, "BPF sees only v2 cgroups"),
        ];
        let own =
            obstacles.into_iter().find(|(applies, _)| *applies).map(|(_, why)| why.to_owned());
        own.or_else(|| self.context.bpf_obstacle.clone())
    }
}
