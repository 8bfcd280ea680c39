//! Pyroscope's older GET queries, which Profiles Drilldown still makes.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Query, State};
use axum::response::Response;
use cgperf_history::UnixMs;
use serde_json::{Value as Json, json};

use super::Querier;
use super::querier::v1::{DiffRequest, Level, SelectMergeStacktracesRequest, SelectSeriesRequest};
use crate::auth::Caller;
use crate::error::{Cause, Error};
use crate::http::page::{Parameters, json_response};
use crate::query::Queries;

/// `now`, `now-1h`, or seconds or milliseconds since 1970.
fn time_of(typed: &str) -> Result<i64, Error> {
    let relative = || {
        Some(
            UnixMs::now()
                .minus(cgperf_proto::text::duration::parse(typed.strip_prefix("now-")?).ok()?)
                .0 as i64,
        )
    };
    match typed.parse() {
        Ok(seconds @ 0..10_000_000_000) => Ok(1000 * seconds),
        Ok(milliseconds) => Ok(milliseconds),
        Err(_) if ["", "now"].contains(&typed) => Ok(0),
        Err(_) => relative().ok_or_else(|| {
            Cause::Invalid.at(
                "",
                format!(
                    "`{typed}` is not a time; give milliseconds since 1970, or one like now-1h"
                ),
            )
        }),
    }
}

fn request(
    given: &Parameters,
    [query, from, until]: [&str; 3],
) -> Result<SelectMergeStacktracesRequest, Error> {
    if !["", "json"].contains(&given.text("format")) {
        return Err(Cause::Invalid.at("", "cgperfd does not write that format; use format=json"));
    }
    let (id, selector) =
        given.text(query).split_at(given.text(query).find('{').unwrap_or(given.text(query).len()));
    let (start, end, max_nodes) = (
        time_of(given.text(from))?,
        time_of(given.text(until))?,
        given.number("max-nodes")?.or(given.number("maxNodes")?),
    );
    Ok(SelectMergeStacktracesRequest {
        profile_type_id: id.into(),
        label_selector: selector.into(),
        start,
        end,
        max_nodes,
        ..Default::default()
    })
}

fn flamebearer(
    id: &str,
    format: &str,
    (names, levels): (Vec<String>, Vec<Level>),
    total: i64,
    max_self: i64,
) -> Json {
    let levels: Vec<_> = levels.into_iter().map(|level| level.values).collect();
    let (units, rate) = match id.split(':').nth(2).unwrap_or_default() {
        "nanoseconds" => ("samples", 1_000_000_000),
        other => (other, 100),
    };
    json!({
        "version": 1,
        "flamebearer": {"names": names, "levels": levels, "numTicks": total, "maxSelf": max_self},
        "metadata": {"format": format, "name": id.split(':').nth(1), "units": units, "sampleRate": rate, "spyName": "cgperf"},
    })
}

/// A sum for each step, the empty ones too.
fn timeline(querier: Querier<'_>, asked: &SelectMergeStacktracesRequest) -> Result<Json, Error> {
    const SHORTEST_STEP_SECONDS: u64 = 15;
    const MAX_STEPS: u64 = 1500;
    let span = super::span_of(asked.start, asked.end);
    let (start, end) = (span.start.0 / 1000, span.end.0.div_ceil(1000));
    let step = end.saturating_sub(start).div_ceil(MAX_STEPS).max(SHORTEST_STEP_SECONDS);
    let answer = querier.select_series(SelectSeriesRequest {
        profile_type_id: asked.profile_type_id.clone(),
        label_selector: asked.label_selector.clone(),
        start: 1000 * start as i64,
        end: span.end.0 as i64,
        step: step as f64,
        ..Default::default()
    })?;
    let mut sums = vec![0; end.saturating_sub(start).div_ceil(step) as usize];
    for point in answer.series.iter().flat_map(|series| &series.points) {
        // A point is at the end of its step.
        let steps = (point.timestamp as u64 / 1000).saturating_sub(start) / step;
        if let Some(sum) = sums.get_mut(steps.saturating_sub(1) as usize) {
            *sum = point.value.round() as u64;
        }
    }
    Ok(json!({"startTime": start, "durationDelta": step, "samples": sums}))
}

pub async fn single(
    State(queries): State<Arc<Queries>>,
    Extension(caller): Extension<Caller>,
    Query(given): Query<Parameters>,
) -> Result<Response, Error> {
    let asked = request(&given, ["query", "from", "until"])?;
    let render = move |querier: Querier<'_>| {
        let (id, timeline) = (asked.profile_type_id.clone(), timeline(querier, &asked)?);
        let graph = querier.merge_stacktraces(asked)?.flamegraph.unwrap_or_default();
        let mut json =
            flamebearer(&id, "single", (graph.names, graph.levels), graph.total, graph.max_self);
        json["timeline"] = timeline;
        Ok(json_response(&json))
    };
    queries.run(move |context| render(Querier { context, caller: &caller })).await
}

pub async fn double(
    State(queries): State<Arc<Queries>>,
    Extension(caller): Extension<Caller>,
    Query(given): Query<Parameters>,
) -> Result<Response, Error> {
    let (left, right) = (
        request(&given, ["leftQuery", "leftFrom", "leftUntil"])?,
        request(&given, ["rightQuery", "rightFrom", "rightUntil"])?,
    );
    let id = left.profile_type_id.clone();
    let answer = queries.run(move |context| {
        Querier { context, caller: &caller }
            .diff(DiffRequest { left: Some(left), right: Some(right) })
    });
    let graph = answer.await?.flamegraph.unwrap_or_default();
    let mut json =
        flamebearer(&id, "double", (graph.names, graph.levels), graph.total, graph.max_self);
    (json["leftTicks"], json["rightTicks"]) = (graph.left_ticks.into(), graph.right_ticks.into());
    Ok(json_response(&json))
}
