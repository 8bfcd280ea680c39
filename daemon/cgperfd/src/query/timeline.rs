//! Sums for each step of time, as graphs need them.

use std::collections::BTreeMap;
use std::time::Duration;

use cgperf_history::{Answer, Request, Span, Steps};
use cgperf_profile::{Key, Labels, Value};
use hashbrown::HashMap;

use super::HistoryReader;
use super::symbols::PastSymbols;
use crate::error::{Cause, Error};

/// By the step's number, from 0.
pub type Points = BTreeMap<u64, f64>;

impl HistoryReader<'_> {
    /// For series by those labels. Their steps start with the range. `step` must be a millisecond or more.
    pub fn timeline_request(&self, labels: &[Key], span: Span, step: Duration) -> Request {
        let labels =
            labels.iter().filter(|key| !key.is_of_code() && ![Key::TIME, Key::EVENT].contains(key));
        let keys: Vec<_> = [Key::TIME].into_iter().chain(labels.cloned()).collect();
        // Sums are shared among the steps that they overlap, or steps of 15 s would get one window and two by turns.
        let steps = Steps { origin: span.start, length: step, is_spread: true };
        Request { steps, ..self.request(&keys, span) }
    }

    /// With what the history has of that time, and of the memory in it.
    pub fn course(&self, request: &Request) -> Result<Answer, Error> {
        self.read(request, &PastSymbols::new(self.context))
    }

    /// Of an event, or else of samples. The largest series comes first.
    pub fn timeline(
        &self,
        request: &Request,
        event: Option<&str>,
    ) -> Result<Vec<(Labels, Points)>, Error> {
        let (table, _) = self.summarize(request)?;
        let column = table.events.iter().position(|known| Some(&*known.name) == event);
        let mut series = HashMap::<Labels, Points>::new();
        for row in table.rows.iter().filter(|_| column.is_some() == event.is_some()) {
            let Some(Value::Number(time)) = row.cells.first() else {
                return Err(Cause::Limit.at(
                    "",
                    "the answer would have too many points; choose a longer step, or fewer series",
                ));
            };
            if row.own.weight(column) > 0 {
                let pairs = table.keys.iter().cloned().zip(row.cells.iter().cloned()).skip(1);
                let labels = pairs.filter(|(_, value)| *value != Value::Absent).collect();
                let step = time.saturating_sub(request.span.start.0)
                    / request.steps.length.as_millis() as u64;
                *series.entry(labels).or_default().entry(step).or_default() +=
                    row.own.weight(column) as f64;
            }
        }
        let mut series: Vec<_> = series.into_iter().collect();
        series.sort_by_cached_key(|(_, points)| {
            std::cmp::Reverse(points.values().sum::<f64>() as u64)
        });
        Ok(series)
    }
}
