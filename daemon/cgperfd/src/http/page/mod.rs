//! The page, its data, and profiles for scrapers.

mod pprof;
mod subject;
mod timeline;
mod view;

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::Arc;

use axum::extract::{Query, State};
use axum::http::header;
use axum::response::{Html, IntoResponse, Response};
use axum::routing::{MethodRouter, get};
use axum::{Extension, Router};
use serde_json::Value as Json;

use crate::auth::Caller;
use crate::error::{Cause, Error};
use crate::query::{Context, Queries};
use crate::sessions::Sessions;

#[derive(serde::Deserialize)]
#[serde(transparent)]
pub struct Parameters(BTreeMap<String, String>);

impl Parameters {
    pub fn text(&self, name: &str) -> &str {
        self.0.get(name).map_or("", |value| value.trim())
    }

    pub fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>, Error> {
        let parsed =
            Some(self.text(name)).filter(|text| !text.is_empty()).map(str::parse).transpose();
        parsed.map_err(|_| {
            Cause::Invalid.at("", format!("`{name}` is out of range; give a whole number"))
        })
    }

    /// The one named, or the always-on session, or any that the caller may see, running ones first.
    fn session(&self, sessions: &Sessions, caller: &Caller) -> Result<String, Error> {
        let any = || {
            sessions
                .visible_to(caller)
                .iter()
                .min_by_key(|it| (it.schema.counting, !it.published().is_running()))
                .map(|it| it.name.clone())
        };
        crate::query::name_of(sessions, self.text("session")).or_else(|error| any().ok_or(error))
    }
}

pub fn json_response(json: &Json) -> Response {
    (
        [(header::CONTENT_TYPE, "application/json"), (header::CACHE_CONTROL, "no-store")],
        json.to_string(),
    )
        .into_response()
}

async fn page() -> impl IntoResponse {
    let policy = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; \
                  connect-src 'self'; img-src data:; form-action 'none'; frame-ancestors 'none'";
    (
        [(header::CONTENT_SECURITY_POLICY, policy), (header::REFERRER_POLICY, "no-referrer")],
        Html(cgperf_profile::export::page(&Json::Null)),
    )
}

/// `page/api.d.ts` in the profile crate has the type of each answer.
fn api(
    answer: fn(&Context<'_>, &Caller, &Parameters) -> Result<Json, Error>,
) -> MethodRouter<Arc<Queries>> {
    get(
        move |State(queries): State<Arc<Queries>>,
              Extension(caller): Extension<Caller>,
              Query(given): Query<Parameters>| async move {
            queries.run(move |context| Ok(json_response(&answer(context, &caller, &given)?))).await
        },
    )
}

pub fn routes() -> Router<Arc<Queries>> {
    Router::new()
        .route("/", get(page))
        .route("/api/sessions", api(view::sessions))
        .route("/api/view", api(view::view))
        .route("/api/function", api(view::function))
        .route("/api/timeline", api(timeline::timeline))
        .route("/api/heat", api(timeline::heat))
        .route("/debug/pprof/profile", get(pprof::profile))
}
