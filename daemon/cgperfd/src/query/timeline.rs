//! Sums for each step of time.

use std::collections::BTreeMap;
use std::time::Duration;

use cgperf_history::{Entry, Span, Window};
use cgperf_profile::{Key, Labels};
use hashbrown::HashMap;

use crate::error::{Cause, Error};

const MAX_POINTS: usize = 1 << 20;

/// By the step's number, from 0.
type Steps = BTreeMap<u64, f64>;

pub struct Timeline {
    span: Span,
    step_ms: u64,
    keys: Vec<Key>,
    series: HashMap<Labels, Steps>,
    points: usize,
}

impl Timeline {
    /// `step` must be a millisecond or more.
    pub fn new(span: Span, step: Duration, keys: Vec<Key>) -> Self {
        Self { span, step_ms: step.as_millis() as u64, keys, series: HashMap::new(), points: 0 }
    }

    /// A window is shared among the steps that it overlaps, or steps of 15 s would get one and two by turns.
    pub fn add(
        &mut self,
        window: &Window,
        event: Option<&str>,
        is_wanted: impl Fn(&Entry) -> bool,
    ) {
        let column = window.columns.iter().position(|column| Some(&*column.event.name) == event);
        let mut sums = HashMap::<Labels, f64>::new();
        for entry in window.entries.iter().filter(|entry| {
            column.is_some() == event.is_some()
                && entry.counts.weight(column) > 0
                && is_wanted(entry)
        }) {
            *sums
                .entry(
                    entry.task.iter().filter(|(key, _)| self.keys.contains(key)).cloned().collect(),
                )
                .or_default() += entry.counts.weight(column) as f64;
        }
        let [from, to] = [window.span.start, window.span.end.min(self.span.end)]
            .map(|time| time.0.saturating_sub(self.span.start.0));
        for (labels, sum) in sums {
            let steps = self.series.entry(labels).or_default();
            for index in from / self.step_ms..to.div_ceil(self.step_ms) {
                self.points += usize::from(!steps.contains_key(&index));
                if self.points > MAX_POINTS {
                    return;
                }
                let overlap = to.min((index + 1).saturating_mul(self.step_ms))
                    - from.max(index * self.step_ms);
                *steps.entry(index).or_default() +=
                    sum * overlap as f64 / window.span.length().as_millis().max(1) as f64;
            }
        }
    }

    /// With the answer that is made of it.
    pub fn bytes(&self) -> usize {
        const POINT_BYTES: usize = 64;
        self.points * POINT_BYTES
    }

    pub fn largest_first(self) -> Result<Vec<(Labels, Steps)>, Error> {
        if self.points > MAX_POINTS {
            return Err(Cause::Limit.at(
                "",
                format!(
                    "the answer would have over {MAX_POINTS} points; choose a longer step, or \
                     fewer series"
                ),
            ));
        }
        let mut series: Vec<_> = self.series.into_iter().collect();
        series
            .sort_by_cached_key(|(_, steps)| std::cmp::Reverse(steps.values().sum::<f64>() as u64));
        Ok(series)
    }
}
