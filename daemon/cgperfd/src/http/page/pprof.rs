//! `/debug/pprof/profile`: what a running session gathers in the next few seconds.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::Extension;
use axum::extract::{Query, State};
use axum::http::header;
use axum::response::IntoResponse;
use cgperf_profile::Key;
use cgperf_profile::export::{self, PprofOptions};

use super::Parameters;
use crate::auth::Caller;
use crate::budget::{Priority, Use};
use crate::error::{Cause, Error, blocking};
use crate::query::{Context, Narrowing, Queries, Selection, session_of};

const MAX_SECONDS: u64 = 600;

pub async fn profile(
    State(queries): State<Arc<Queries>>,
    Extension(caller): Extension<Caller>,
    Query(given): Query<Parameters>,
) -> Result<impl IntoResponse, Error> {
    let seconds = given.number("seconds")?.unwrap_or(30);
    let _slot = queries.admit_stream()?;
    let sessions = queries.sessions.clone();
    if !(1..=MAX_SECONDS).contains(&seconds) {
        return Err(Cause::Invalid
            .at("", format!("`seconds` is out of range; give from 1 to {MAX_SECONDS}")));
    }
    let begin = move || {
        let session = session_of(&sessions, &caller, &given.session(&sessions, &caller)?)?;
        if session.schema.counting || !session.published().is_running() {
            return Err(Cause::Precondition.at(
                "",
                format!(
                    "the session `{}` is taking no samples; name one that is, as in ?session=NAME",
                    session.name
                ),
            ));
        }
        if !given.text("target").is_empty() {
            sessions.targets().check_exists(&caller, given.text("target"))?;
        }
        let (keys, selector) = (
            [Key::SERVICE, Key::COMM, Key::STACK],
            sessions.targets().selector_for(&caller, given.text("target"), None)?,
        );
        let narrowing = Narrowing::new(
            &sessions,
            &caller,
            &session,
            cgperf_profile::Query::by(&keys),
            Selection::of_cgroups(selector),
        )?;
        let memory = sessions.env.budget.share(Use::Streams, Priority::Ordinary);
        Ok((
            session.tap(narrowing.asked.clone(), true, memory)?,
            SystemTime::now(),
            session,
            narrowing,
        ))
    };
    let (tap, start, session, narrowing) = blocking(begin).await?;
    let _ = tokio::time::timeout(Duration::from_secs(seconds), session.ended()).await;
    let finish = move |context: &Context<'_>| {
        let (interval, mut bytes) = (context.next_interval(&session, &tap)?, Vec::new());
        let (table, status) = narrowing.apply((interval.table, interval.within));
        let lost =
            status.accounting.as_ref().map_or(0, |it| it.lost.saturating_add(it.source_lost));
        let comments =
            [status.notes, vec![format!("The session lost {lost} samples in that time.")]].concat();
        let options = PprofOptions {
            weight: Some(0),
            start,
            duration: Duration::from_nanos(status.elapsed_ns),
            comments: &comments,
        };
        export::pprof(&table, &options, &mut bytes)
            .map(|()| bytes)
            .map_err(|error| Cause::Internal.at("", error))
    };
    Ok(([(header::CONTENT_TYPE, "application/octet-stream")], queries.run(finish).await?))
}
