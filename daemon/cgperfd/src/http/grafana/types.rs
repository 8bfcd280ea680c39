//! Profile types: one for each event of each session with history, and one for its samples.

use cgperf_history::{Selector, UnixMs};
use cgperf_profile::export::sample_types;
use cgperf_profile::{Key, Labels, Text};

use super::Querier;
use super::querier::v1::*;
use crate::error::{Cause, Error};
use crate::query::{HistoryReader, always_on, profile_name};

pub struct Kind {
    pub described: ProfileType,
    /// `None` for samples.
    pub event: Option<Text>,
    host: Text,
}

impl<'a> Querier<'a> {
    pub fn histories(self) -> Vec<(HistoryReader<'a>, Vec<Kind>)> {
        let always_on = always_on(self.context.sessions);
        let kinds = |history: HistoryReader<'a>| {
            let (columns, is_counting) = history.columns();
            let (name, events) = (
                profile_name(&history.name, always_on.as_ref() == Some(&history.name), &columns),
                columns.into_iter().map(|it| it.event).collect::<Vec<_>>(),
            );
            let types = sample_types(&events);
            let (period_type, period_unit) = types.first()?.clone();
            let kind = |((sample_type, sample_unit), event): ((String, &str), Option<Text>)| {
                let id = format!("{name}:{sample_type}:{sample_unit}:{period_type}:{period_unit}");
                let described = ProfileType {
                    id,
                    name: name.clone(),
                    sample_type,
                    sample_unit: sample_unit.into(),
                    period_type: period_type.clone(),
                    period_unit: period_unit.into(),
                };
                Kind { described, event, host: self.context.sessions.env.host.name.as_str().into() }
            };
            let samples = (!is_counting).then(|| (("samples".to_owned(), "count"), None));
            Some((
                history,
                types
                    .into_iter()
                    .zip(events.into_iter().map(|event| Some(event.name)))
                    .chain(samples)
                    .map(kind)
                    .collect(),
            ))
        };
        HistoryReader::all(self.context, self.caller).into_iter().filter_map(kinds).collect()
    }

    pub fn profile_types(self, _: ProfileTypesRequest) -> ProfileTypesResponse {
        let kinds = self.histories().into_iter().flat_map(|(_, kinds)| kinds);
        ProfileTypesResponse { profile_types: kinds.map(|kind| kind.described).collect() }
    }

    /// Profiles Drilldown shows nothing else until this says that there is data.
    pub fn profile_stats(self, _: GetProfileStatsRequest) -> GetProfileStatsResponse {
        let (stored, now) = (self.context.sessions.env.history.contents(), UnixMs::now());
        let histories = self.histories();
        let start = |name: &str| stored.get(name).map_or(now, |extent| extent.start);
        match histories.iter().map(|(history, _)| start(&history.name)).min() {
            Some(oldest) => GetProfileStatsResponse {
                data_ingested: true,
                oldest_profile_time: oldest.0 as i64,
                newest_profile_time: now.0 as i64,
            },
            None => GetProfileStatsResponse::default(),
        }
    }

    pub fn selector(self, typed: &str) -> Result<Selector, Error> {
        Ok(self.caller.narrow(typed.parse().map_err(|why| Cause::Invalid.at("", why))?))
    }

    /// `None` for a type that this host lacks, since one dashboard serves many hosts.
    pub fn choose(
        self,
        id: &str,
        typed: &str,
    ) -> Result<Option<(HistoryReader<'a>, Kind, Selector)>, Error> {
        if id.split(':').count() != 5 {
            return Err(Cause::Invalid.at(
                "",
                format!(
                    "`{id}` is not a profile type; give one like \
                     process_cpu:cpu:nanoseconds:cpu:nanoseconds"
                ),
            ));
        }
        let mut selector = self.selector(typed)?;
        let of_type = TypeSelector::split_from(&mut selector);
        let find = |(history, kinds): (_, Vec<Kind>)| {
            Some((
                history,
                kinds
                    .into_iter()
                    .find(|kind| kind.described.id == id.trim() && of_type.passes(kind))?,
            ))
        };
        Ok(self
            .histories()
            .into_iter()
            .find_map(find)
            .map(|(history, kind)| (history, kind, selector)))
    }
}

/// Pyroscope's other name for `service_name`.
pub const SERVICE_ALIAS: &str = "__service_name__";
/// The labels that all series of a profile type have.
const KIND_LABELS: [&str; 7] = [
    "host",
    "__name__",
    "__profile_type__",
    "__type__",
    "__unit__",
    "__period_type__",
    "__period_unit__",
];

impl Kind {
    pub fn labels(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let ProfileType { id, name, sample_type, sample_unit, period_type, period_unit } =
            &self.described;
        let values: [&str; 7] =
            [&self.host, name, id, sample_type, sample_unit, period_type, period_unit];
        KIND_LABELS.into_iter().zip(values)
    }
}

/// The matchers of those labels.
pub struct TypeSelector([Selector; KIND_LABELS.len()]);

impl TypeSelector {
    /// What is left is in the history's own labels.
    pub fn split_from(selector: &mut Selector) -> Self {
        selector.rename(SERVICE_ALIAS, Key::SERVICE.as_ref());
        Self(KIND_LABELS.map(|label| selector.split_off(label)))
    }

    pub fn passes(&self, kind: &Kind) -> bool {
        let labels: Labels =
            kind.labels().map(|(name, value)| (Key::fixed(name), value.into())).collect();
        self.0.iter().all(|selector| selector.matches(&labels))
    }
}
