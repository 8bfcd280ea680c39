//! Labels, their values, and series over time.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use cgperf_history::{Request, Selector, WINDOW};
use cgperf_profile::{Key, Value};

use super::querier::v1::*;
use super::types::{Kind, SERVICE_ALIAS, TypeSelector};
use super::{Querier, span_of};
use crate::error::{Cause, Error};
use crate::query::Points;

const MAX_SETS: usize = 50_000;

type Set = BTreeMap<String, String>;

/// Each is compared with every label of every series.
fn check_label_count(names: &[String]) -> Result<(), Error> {
    const MAX_LABELS: usize = 256;
    if names.len() > MAX_LABELS {
        return Err(
            Cause::Invalid.at("", format!("a request may name {MAX_LABELS} labels; name fewer"))
        );
    }
    Ok(())
}

fn pairs(set: impl IntoIterator<Item = (String, String)>) -> Vec<LabelPair> {
    set.into_iter().map(|(name, value)| LabelPair { name, value }).collect()
}

impl Querier<'_> {
    /// What `reduce` makes of the labels of each series that some matcher passes.
    fn sets(
        self,
        matchers: &[String],
        (start, end): (i64, i64),
        reduce: impl Fn(Set) -> Set,
    ) -> Result<BTreeSet<Set>, Error> {
        let mut parsed = Selector::parse_all(matchers).map_err(|why| Cause::Invalid.at("", why))?;
        if parsed.is_empty() {
            parsed.push(Selector::default());
        }
        let selectors: Vec<_> = parsed
            .into_iter()
            .map(|mut it| (TypeSelector::split_from(&mut it), self.caller.narrow(it)))
            .collect();
        let mut sets = BTreeSet::new();
        for (history, kinds) in self.histories() {
            let request = Request {
                selector: self.caller.narrow(Selector::default()),
                is_by_all_labels: true,
                ..history.request(&[], span_of(start, end))
            };
            let (table, _) = history.summarize(&request)?;
            for row in &table.rows {
                let pairs = table.keys.iter().cloned().zip(row.cells.iter().cloned());
                let task: cgperf_profile::Labels =
                    pairs.filter(|(_, value)| *value != Value::Absent).collect();
                let is_wanted = |kind: &&Kind| {
                    selectors
                        .iter()
                        .any(|(of_type, rest)| of_type.passes(kind) && rest.matches(&task))
                };
                for kind in kinds.iter().filter(is_wanted) {
                    let own = task.iter().map(|(key, value)| (key.to_string(), value.to_string()));
                    let of_kind = kind.labels().map(|(name, value)| (name.into(), value.into()));
                    let service = task.get(&Key::SERVICE);
                    let alias = service.map(|name| (SERVICE_ALIAS.into(), name.to_string()));
                    let set = reduce(own.chain(of_kind).chain(alias).collect());
                    sets.extend(Some(set).filter(|_| sets.len() <= MAX_SETS));
                }
            }
        }
        let message = || {
            format!("over {MAX_SETS} series match; choose a shorter range, or a narrower selector")
        };
        (sets.len() <= MAX_SETS).then_some(sets).ok_or_else(|| Cause::Limit.at("", message()))
    }

    pub fn label_names(self, asked: LabelNamesRequest) -> Result<LabelNamesResponse, Error> {
        let sets = self.sets(&asked.matchers, (asked.start, asked.end), |set| {
            set.into_keys().map(|name| (name, String::new())).collect()
        })?;
        Ok(LabelNamesResponse {
            names: sets
                .into_iter()
                .flat_map(Set::into_keys)
                .collect::<BTreeSet<_>>()
                .into_iter()
                .collect(),
        })
    }

    pub fn label_values(self, asked: LabelValuesRequest) -> Result<LabelValuesResponse, Error> {
        let sets = self.sets(&asked.matchers, (asked.start, asked.end), |mut set| {
            set.remove_entry(&asked.name).into_iter().collect()
        })?;
        Ok(LabelValuesResponse { names: sets.into_iter().flat_map(Set::into_values).collect() })
    }

    pub fn series(self, asked: SeriesRequest) -> Result<SeriesResponse, Error> {
        check_label_count(&asked.label_names)?;
        let is_wanted = |(name, _): &(String, String)| {
            asked.label_names.is_empty() || asked.label_names.contains(name)
        };
        let sets = self.sets(&asked.matchers, (asked.start, asked.end), |set| {
            set.into_iter().filter(is_wanted).collect()
        })?;
        Ok(SeriesResponse {
            labels_set: sets.into_iter().map(|set| Labels { labels: pairs(set) }).collect(),
        })
    }

    pub fn select_series(self, asked: SelectSeriesRequest) -> Result<SelectSeriesResponse, Error> {
        check_label_count(&asked.group_by)?;
        let step = Duration::try_from_secs_f64(asked.step).ok().filter(|step| {
            (Duration::from_millis(1)..Duration::from_hours(1 << 20)).contains(step)
        });
        let step = step.ok_or_else(|| {
            Cause::Invalid.at("", "the step is out of range; give one in seconds, such as 15")
        })?;
        let Some((history, kind, selector)) =
            self.choose(&asked.profile_type_id, &asked.label_selector)?
        else {
            return Ok(SelectSeriesResponse::default());
        };
        let (span, keys) = (span_of(asked.start, asked.end), asked.group_by.iter().map(Key::new));
        let request = Request {
            selector,
            call_site: super::flames::call_site(asked.stack_trace_selector.as_ref()),
            ..history.timeline_request(&keys.collect::<Vec<_>>(), span, step)
        };
        let timeline = history.timeline(&request, kind.event.as_deref())?;
        let is_average = asked.aggregation() == TimeSeriesAggregationType::Average;
        let one = |(labels, steps): (cgperf_profile::Labels, Points)| {
            let value = |sum: f64| {
                if is_average { sum / step.div_duration_f64(WINDOW).max(1.0) } else { sum }
            };
            let point = |(index, sum): (u64, f64)| Point {
                timestamp: span.start.0.saturating_add((index + 1) * step.as_millis() as u64)
                    as i64,
                value: value(sum),
            };
            let own = labels.iter().map(|(key, value)| (key.to_string(), value.to_string()));
            let of_kind = kind.labels().map(|(name, value)| (name.to_owned(), value.to_owned()));
            let of_kind = of_kind.filter(|(name, _)| asked.group_by.contains(name));
            Series {
                labels: pairs(own.chain(of_kind).collect::<Set>()),
                points: steps.into_iter().map(point).collect(),
            }
        };
        let limit =
            asked.limit.filter(|limit| *limit > 0).map_or(usize::MAX, |limit| limit as usize);
        Ok(SelectSeriesResponse { series: timeline.into_iter().take(limit).map(one).collect() })
    }
}
