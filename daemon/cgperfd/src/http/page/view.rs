//! What the page draws. `page.js` describes the fields.

use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::extract::{Query, State};
use axum::response::Response;
use cgperf_history::{Request, Selector, Span, UnixMs, WINDOW};
use cgperf_profile::{Key, export};
use cgperf_proto::text::Named;
use serde_json::{Value as Json, json};

use super::{Parameters, json_response};
use crate::auth::Caller;
use crate::error::{Cause, Error};
use crate::query::{Context, HistoryReader, Queries, Question, Selection};

const BARS: u32 = 120;
/// More than are drawn, and for a search more than most histories have.
const FRAMES: usize = 1 << 15;
const SEARCHED_FRAMES: usize = 1 << 18;

fn range(given: &Parameters) -> Result<Span, Error> {
    let (last, end) =
        (Duration::from_mins(given.number::<u32>("last")?.unwrap_or(15).into()), UnixMs::now());
    let span = Span {
        // A whole minute is read from its rollup, which is far quicker.
        start: given.number("since")?.map_or(end.minus(last).floor(Duration::from_mins(1)), UnixMs),
        end: given.number("until")?.map_or(end, UnixMs).min(end),
    };
    // The timeline's bars are whole windows.
    let span = span.widened(WINDOW);
    (span.start < span.end)
        .then_some(span)
        .ok_or_else(|| Cause::Invalid.at("", "the range is empty; choose another"))
}

fn timeline(
    history: &HistoryReader<'_>,
    span: Span,
    selector: &Selector,
    event: Option<&str>,
) -> Result<Json, Error> {
    let step = WINDOW.mul_f64(span.length().div_duration_f64(WINDOW * BARS).ceil());
    let request =
        Request { selector: selector.clone(), ..history.timeline_request(&[], span, step) };
    let mut values = vec![0.0; span.length().div_duration_f64(step).ceil() as usize];
    for (index, sum) in
        history.timeline(&request, event)?.into_iter().flat_map(|(_, points)| points)
    {
        values.get_mut(index as usize).into_iter().for_each(|value| *value = sum);
    }
    Ok(
        json!({"since": span.start.0, "until": span.end.0, "step": step.as_millis() as u64, "values": values}),
    )
}

fn view(context: &Context<'_>, caller: &Caller, given: &Parameters) -> Result<Json, Error> {
    let sessions = context.sessions;
    let (name, service) = (given.session(sessions, caller)?, given.text("service"));
    let session = sessions.find(&name);
    // An earlier session may have left history under the name.
    let history = HistoryReader::of(context, caller, &name)
        .ok()
        .filter(|_| session.as_ref().is_none_or(|it| it.published().services.is_some()));
    let span = history.as_ref().map(|_| range(given)).transpose()?;
    let has = |key: &Key| {
        span.is_some()
            || session
                .as_ref()
                .is_none_or(|it| it.published().session.keys.contains(&key.to_string()))
    };
    let is_searchable = given.text("searchable") == "true";
    let ask = |keys: &[Key], selector: &Selector| {
        let by = keys.iter().filter(|key| has(key)).map(Key::to_string).collect();
        Question {
            name: name.clone(),
            by,
            callers: keys == [Key::FUNCTION],
            selection: Selection::of_cgroups(selector.clone()),
            span,
            drawn_frames: keys.contains(&Key::STACK).then_some(if is_searchable {
                SEARCHED_FRAMES
            } else {
                FRAMES
            }),
            ..Question::default()
        }
        .ask(context, caller)
    };
    let everything = caller.narrow(Selector::default());
    let chosen = if service.is_empty() {
        everything.clone()
    } else {
        everything.clone().and_equals(Key::SERVICE.as_ref(), service)
    };
    let (table, mut status) =
        ask(&[Key::SERVICE, Key::COMM, Key::STACK][usize::from(!service.is_empty())..], &chosen)?;
    let named = table.events.iter().position(|event| *event.name == *given.text("event"));
    let weight =
        named.or((given.text("event") != "samples" && !table.events.is_empty()).then_some(0));
    let event = weight.map(|event| &*table.events[event].name);

    let mut services =
        if has(&Key::SERVICE) { ask(&[Key::SERVICE], &everything)?.0 } else { Default::default() };
    let of_services = services.events.iter().position(|known| Some(&*known.name) == event);
    services.sort(of_services);
    let stored =
        HistoryReader::all(context, caller).into_iter().map(|history| (history.name, "history"));
    let readable = sessions
        .all()
        .into_iter()
        .map(|it| it.published())
        .filter(|it| caller.check_sums(&it.session).is_ok());
    let states: std::collections::BTreeMap<_, _> = stored
        .chain(readable.map(|it| (it.session.name.clone(), it.session.state().name())))
        .collect();

    status.notes.extend(table.too_few_samples(weight));
    // Stacks that were cut short lack their leaves.
    let is_cut = span.is_some() && table.remarks.folded > 0;
    let by_function = || {
        // Or what the stacks took would add to this query's peak.
        cgperf_kernel::release_free_memory();
        ask(&[Key::FUNCTION], &chosen)
    };
    let functions = is_cut.then(by_function).transpose()?;
    let mut view =
        export::view(&table, functions.as_ref().map(|(it, _)| it), weight, is_searchable);
    drop(functions);
    view["title"] = format!(
        "{} on {}",
        if service.is_empty() { &name } else { service },
        sessions.env.host.name
    )
    .into();
    view["timeline"] = history
        .zip(span)
        .map(|(history, span)| timeline(&history, span, &chosen, event))
        .transpose()?
        .into();
    view["services"] = services
        .rows
        .iter()
        .map(|row| json!([row.cells[0].to_string(), row.own.weight(of_services)]))
        .collect();
    view["events"] = table.events.iter().map(|event| &*event.name).collect();
    view["sessions"] = json!(states.into_iter().collect::<Vec<_>>());
    (view["accounting"], view["notes"], view["session"]) =
        (json!(status.accounting), status.notes.into(), name.into());
    Ok(view)
}

pub async fn show(
    State(queries): State<Arc<Queries>>,
    Extension(caller): Extension<Caller>,
    Query(given): Query<Parameters>,
) -> Result<Response, Error> {
    queries.run(move |context| Ok(json_response(&view(context, &caller, &given)?))).await
}
