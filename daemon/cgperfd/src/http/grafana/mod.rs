//! Answers what Grafana asks of a Pyroscope data source, from the history.

mod connect;
mod flames;
mod labels;
mod querier;
mod render;
mod types;

use std::sync::Arc;

use axum::Router;
use axum::routing::{get, post};
use cgperf_history::{Span, UnixMs};

use crate::auth::Caller;
use crate::query::{Context, Queries};

/// One caller's view of the history.
#[derive(Clone, Copy)]
struct Querier<'a> {
    context: &'a Context<'a>,
    caller: &'a Caller,
}

/// Calls without times get the last hour.
fn span_of(start: i64, end: i64) -> Span {
    let an_hour_ago = UnixMs::now().minus(std::time::Duration::from_hours(1));
    Span {
        start: if start <= 0 && end <= 0 { an_hour_ago } else { UnixMs(start.max(0) as u64) },
        end: if end > 0 { UnixMs(end as u64) } else { crate::query::present() },
    }
}

pub fn routes() -> Router<Arc<Queries>> {
    Router::new()
        .route(
            "/querier.v1.QuerierService/{method}",
            post(connect::call).layer(tower_http::decompression::RequestDecompressionLayer::new()),
        )
        .route("/settings.v1.SettingsService/Get", post(connect::empty_answer))
        .route("/capabilities.v1.FeatureFlagsService/GetFeatureFlags", post(connect::empty_answer))
        .route("/pyroscope/render", get(render::single))
        .route("/pyroscope/render-diff", get(render::double))
}
