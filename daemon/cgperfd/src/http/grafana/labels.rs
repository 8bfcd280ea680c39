//! Labels, their values, and series over time.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use cgperf_history::Selector;
use cgperf_profile::Key;
use hashbrown::HashSet;

use super::querier::v1::*;
use super::types::TypeSelector;
use super::{Querier, span_of};
use crate::error::{Cause, Error};
use crate::query::Timeline;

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
            history.read(span_of(start, end), |window| {
                for task in window.entries.iter().map(|entry| &entry.task).collect::<HashSet<_>>() {
                    for kind in kinds.iter().filter(|kind| {
                        selectors
                            .iter()
                            .any(|(of_type, rest)| of_type.passes(kind) && rest.matches(task))
                    }) {
                        let own =
                            task.iter().map(|(key, value)| (key.to_string(), value.to_string()));
                        let set = reduce(
                            own.chain(
                                kind.labels().map(|(name, value)| (name.into(), value.into())),
                            )
                            .collect(),
                        );
                        sets.extend(Some(set).filter(|_| sets.len() <= MAX_SETS));
                    }
                }
            });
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
        let (span, call_site) = (
            span_of(asked.start, asked.end),
            asked.stack_trace_selector.clone().unwrap_or_default(),
        );
        let mut timeline = Timeline::new(span, step, asked.group_by.iter().map(Key::new).collect());
        history.read(span, |window| {
            timeline.add(&window, kind.event.as_deref(), |entry| {
                selector.matches(&entry.task) && call_site.passes(&entry.stack)
            });
            history.reserve(timeline.bytes());
        });
        let is_average = asked.aggregation() == TimeSeriesAggregationType::Average;
        let one = |(labels, steps): (cgperf_profile::Labels, BTreeMap<u64, f64>)| {
            let value = |sum: f64| {
                if is_average {
                    sum / step.div_duration_f64(crate::sinks::history::WINDOW).max(1.0)
                } else {
                    sum
                }
            };
            let point = |(index, sum): (u64, f64)| Point {
                timestamp: span.start.0.saturating_add((index + 1) * step.as_millis() as u64)
                    as i64,
                value: value(sum),
            };
            Series {
                labels: pairs(
                    labels.iter().map(|(key, value)| (key.to_string(), value.to_string())),
                ),
                points: steps.into_iter().map(point).collect(),
            }
        };
        let limit =
            asked.limit.filter(|limit| *limit > 0).map_or(usize::MAX, |limit| limit as usize);
        Ok(SelectSeriesResponse {
            series: timeline.largest_first()?.into_iter().take(limit).map(one).collect(),
        })
    }
}
