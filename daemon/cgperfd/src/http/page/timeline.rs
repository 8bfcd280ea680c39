//! A subject over time: in lanes, and as a heat map.

use std::collections::BTreeMap;
use std::time::Duration;

use cgperf_history::{Answer, Coverage, Request, Selector, Span, WINDOW};
use cgperf_profile::{Event, Key, Table, Value};
use serde_json::{Value as Json, json};

use super::Parameters;
use super::subject::Subject;
use crate::auth::Caller;
use crate::error::{Cause, Error};
use crate::query::{Context, HistoryReader, always_on};

const BARS: u32 = 120;
/// The census of the shipped config.
const OF_WAITS: &str = "waits";
const THROTTLED: &str = "quota_throttled";
const MOST_BUILDS: usize = 32;
const HEAT_STEP: Duration = Duration::from_millis(20);
const HEAT_LENGTH: Duration = Duration::from_mins(2);

/// A history's sums in equal steps.
struct Course {
    span: Span,
    step: Duration,
    table: Table,
    coverage: Coverage,
}

impl Course {
    fn read(
        history: &HistoryReader<'_>,
        selector: &Selector,
        span: Span,
        step: Duration,
    ) -> Result<Self, Error> {
        let request =
            Request { selector: selector.clone(), ..history.timeline_request(&[], span, step) };
        let Answer { table, coverage, .. } = history.course(&request)?;
        Ok(Self { span, step, table, coverage })
    }

    fn sums(&self, column: Option<usize>) -> Vec<u64> {
        let mut sums = vec![0; self.span.length().div_duration_f64(self.step).ceil() as usize];
        for row in &self.table.rows {
            if let Some(Value::Number(time)) = row.cells.first() {
                let index = time.saturating_sub(self.span.start.0) / self.step.as_millis() as u64;
                sums.get_mut(index as usize)
                    .into_iter()
                    .for_each(|sum| *sum += row.own.weight(column));
            }
        }
        sums
    }

    /// For each second that was recorded of each step. `None` for a step without any.
    fn rates(&self, column: Option<usize>) -> Vec<Option<f64>> {
        let is_time = column.is_some_and(|it| self.table.events[it].is_time);
        let rate = |(index, sum): (u32, u64)| {
            let start = self.span.start.plus(self.step * index);
            let step = Span { start, end: start.plus(self.step) }.overlap(self.coverage.span?);
            let missing: Duration =
                self.coverage.gaps.iter().map(|gap| gap.overlap(step).length()).sum();
            let recorded =
                Some(step.length().saturating_sub(missing)).filter(|it| !it.is_zero())?;
            Some(sum as f64 / if is_time { 1e9 } else { 1.0 } / recorded.as_secs_f64())
        };
        (0..).zip(self.sums(column)).map(rate).collect()
    }

    fn lane(&self, column: Option<usize>) -> Json {
        let (title, unit) = match column.map(|it| &self.table.events[it]) {
            Some(event) if event.is_waiting() => ("Waiting", "threads"),
            Some(Event { is_time: true, .. }) => ("CPU", "CPUs"),
            event => (event.map_or("samples", |it| &it.name), "a second"),
        };
        json!({"title": title, "unit": unit, "values": self.rates(column)})
    }

    fn throttled_steps(&self) -> Vec<usize> {
        let column = self.table.events.iter().position(|event| *event.name == *THROTTLED);
        let sums = column.map(|column| self.sums(Some(column))).unwrap_or_default();
        (0..sums.len()).filter(|&index| sums[index] > 0).collect()
    }
}

fn history_of<'s, 'a>(subject: &'s Subject<'a>) -> Result<(&'s HistoryReader<'a>, Span), Error> {
    let found = subject.history.as_ref().map(|(history, span)| (history, *span));
    found.ok_or_else(|| {
        Cause::Precondition.at("", "the session has no history; start one with --history")
    })
}

/// Those that took over from another of the same program, latest first.
fn new_builds(
    history: &HistoryReader<'_>,
    selector: &Selector,
    span: Span,
) -> Result<Vec<Json>, Error> {
    let request = Request {
        selector: selector.clone(),
        ..history.request(&[Key::EXE, Key::EXE_BUILD_ID], span)
    };
    let mut builds: Vec<_> = history.course(&request)?.coverage.builds.into_iter().collect();
    builds.retain(|(build, _)| !build.build_id.is_empty());
    builds.sort_by_key(|(_, span)| span.start);
    let (mut programs, mut new) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for (build, span) in &builds {
        let known = programs.entry(&build.exe).or_default();
        if !known.contains(&&*build.build_id) {
            new.extend(known.last().map(|earlier| json!({"exe": *build.exe, "id": *build.build_id, "earlier_id": earlier, "since": span.start.0})));
            known.push(&*build.build_id);
        }
    }
    Ok(new.into_iter().rev().take(MOST_BUILDS).collect())
}

pub fn timeline(context: &Context<'_>, caller: &Caller, given: &Parameters) -> Result<Json, Error> {
    let subject = Subject::of(context, caller, given)?;
    let (own, span) = history_of(&subject)?;
    let (span, selector) = (span.widened(WINDOW), subject.selector(&["service", "where"]));
    let step = WINDOW.mul_f64(span.length().div_duration_f64(WINDOW * BARS).ceil());

    // These two are of the whole host, so beside another session they are shown only for a service.
    let usual: Vec<_> = always_on(context.sessions).into_iter().chain([OF_WAITS.into()]).collect();
    let has_usual = usual.contains(&subject.name) || !given.text("service").is_empty();
    let names: indexmap::IndexSet<_> =
        usual.iter().filter(|_| has_usual).chain([&subject.name]).collect();
    let (mut lanes, mut memory, mut throttled) = (Vec::new(), Vec::new(), Vec::new());
    for name in names {
        let Ok(history) = HistoryReader::of(context, caller, name) else { continue };
        let course = Course::read(&history, &selector, span, step)?;
        let first = (!course.table.events.is_empty()).then_some(0);
        lanes.push(course.lane(if *name == subject.name {
            subject.weight(&course.table)
        } else {
            first
        }));
        throttled.extend(course.throttled_steps());
        if memory.is_empty() {
            memory = course.coverage.memory.iter().map(|it| [it.time.0, it.anonymous]).collect();
        }
    }
    memory.sort();
    memory.dedup();
    throttled.sort();
    throttled.dedup();
    Ok(json!({
        "since": span.start.0,
        "until": span.end.0,
        "now": subject.now.0,
        "step": step.as_millis() as u64,
        "lanes": lanes,
        "memory": memory,
        "throttled": throttled,
        "builds": new_builds(own, &selector, span)?,
    }))
}

/// Of the end of the range, or of the time around one that is short.
pub fn heat(context: &Context<'_>, caller: &Caller, given: &Parameters) -> Result<Json, Error> {
    let subject = Subject::of(context, caller, given)?;
    let (history, range) = history_of(&subject)?;
    let end = range
        .end
        .plus(HEAT_LENGTH.saturating_sub(range.length()) / 2)
        .min(subject.now)
        .floor(HEAT_STEP);
    let span = Span { start: end.minus(HEAT_LENGTH).floor(Duration::from_secs(1)), end };
    let course = Course::read(history, &subject.selector(&["service", "where"]), span, HEAT_STEP)?;
    Ok(json!({
        "since": span.start.0,
        "until": span.end.0,
        "step": HEAT_STEP.as_millis() as u64,
        "values": course.rates(subject.weight(&course.table)),
        "is_coarse": course.coverage.uncut.is_some() || course.coverage.coarse.is_some(),
    }))
}
